"""Tests of report.html in a real browser."""

import shutil

import pytest
from reference import make_sentence_lattice
from tone_corpus import run_command

import fsa_train as ft


@pytest.fixture(scope="module")
def browser():
    """A headless Chromium."""
    sync_api = pytest.importorskip("playwright.sync_api")
    executable_path = shutil.which("chromium")
    if executable_path is None:
        pytest.skip("needs chromium")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable_path, args=["--disable-background-networking"]
        )


def open_report(browser, path, viewport_width=1100):
    """Open a report, and check that it is self-contained, renders its images and fits the width."""
    page = browser.new_page(viewport={"width": viewport_width, "height": 800}, offline=True)
    console_messages = []
    requested_urls = []
    page.on("console", lambda message: console_messages.append(message.text))
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(path.as_uri())
    assert console_messages == []
    assert [url for url in requested_urls if not url.startswith(("data:", path.as_uri()))] == []
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width
    return page


@pytest.mark.parametrize("viewport_width", [400, 1100])
def test_report_of_a_run_shows_its_wer_charts_and_timelines(browser, trained, viewport_width):
    page = open_report(browser, trained / "report.html", viewport_width)
    assert page.inner_text("#wer") == "0.00% WER"
    assert page.locator("img").count() == 3
    last_utterance = page.locator("details").last
    assert not last_utterance.locator(".timeline").is_visible()
    last_utterance.locator("summary").click()
    assert last_utterance.locator(".timeline rect").first.is_visible()


def test_markup_in_words_ids_and_speakers_is_escaped(browser, tmp_path):
    words = ["<s>", "<b>", "a&b", "$x^$", "<script>alert(1)</script>"]
    lattice = make_sentence_lattice([" ".join(words), "<s> a&b a&b"], [0.7, 0.3], words)
    ft.Lattice(lattice.fsa, ["<i>u"], [False], 0.3).save(tmp_path / "a.slf")
    (tmp_path / "ref.txt").write_text("<i>u &amp; a&b\n")
    (tmp_path / "utt2spk").write_text("<i>u <u>who\n")
    assert run_command("analyze", tmp_path / "a.slf", "--out", tmp_path) == 0
    page = open_report(browser, tmp_path / "report.html")
    assert page.locator("script, u, b b, bdi b, b i").count() == 0
    assert set(page.locator(".timeline g text").all_text_contents()) == set(words)
    assert set(words) <= set(page.locator(".network bdi").all_inner_texts())
    assert "&amp; → <b>" in page.inner_text("#confusions")
    assert "<u>who" in page.inner_text("#speakers")
    assert page.inner_text("summary b") == "<i>u"
