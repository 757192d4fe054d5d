"""The manual's Python examples run, its links resolve, and its generated pages are current."""

import importlib
import re
from pathlib import Path

import pytest

import fsa_train as ft

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("egs/*/README.md")])
PAGES_WITH_CODE = [p for p in PAGES if p.parent.name == "docs" and "```python" in p.read_text()]


@pytest.fixture
def generator(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "local")
    return importlib.import_module("generate_docs")


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_the_examples_run(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


def test_the_api_reference_has_every_public_name(generator):
    assert sorted(" ".join(generator.NAMES_BY_SECTION.values()).split()) == sorted(ft.__all__)


def test_the_generated_pages_are_current(generator):
    assert (ROOT / "docs/api.md").read_text() == generator.generate_api_reference(), "run make docs"
    assert (ROOT / "docs/cli.md").read_text() == generator.generate_command_reference()


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
