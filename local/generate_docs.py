"""Generate the API reference, the command reference and the tutorial's pictures in docs/."""

import html
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

import fsa_train as ft
from fsa_train.objectives.lattice_generation import LatticeOptions
from fsa_train.objectives.registry import OBJECTIVES

ROOT = Path(__file__).parent.parent
DOCS_DIRECTORY = ROOT / "docs"
GENERATED_NOTICE = "<!-- `make docs` generates this page from the code. -->"

NAMES_BY_SECTION = {
    "Intersections": "total_score frame_posteriors expected_cost best_path intersect use_engine",
    "Automata": "Fsa Ragged SymbolTable linear union concat compose invert",
    "Graphs and losses": "Lang SequenceLoss compile_transcripts LatticeStore Batch check_objective",
    "Lattices": "Lattice Hypothesis ConfusionNetwork edit_distance LanguageModel make_lm",
    "Recognition": "Recognizer",
    "Scorer interfaces": "Scorer Encoder Mixture ScorerOutput Context",
    "Scorers": "Tdnn Conformer Lstm Sru SruLayer Vsru Rppu Rrn Rtn Radmm Lhi Hatmm Gmm",
    "Errors": "InputError",
}
# Only these methods and properties are public. Later releases keep them working.
PUBLIC_ATTRIBUTES_BY_CLASS = {
    "Fsa": "from_arcs from_str from_openfst from_k2 load stack to_str to_openfst to_k2 save to "
    "replace aux_labels get_arc_words draw",
    "Ragged": "from_lists tolist",
    "SymbolTable": "load id add to_str",
    "Lang": "build load save num_classes word_ids with_words unit_lm denominator numerator compile "
    "decoding_graph",
    "SequenceLoss": "forward",
    "Batch": "denominator mask alignment frame_accuracy lattice reference_lattice",
    "Lattice": "load save stack to lengths frames owners total_score arc_posteriors expected "
    "gather best_path nbest sample sequence_scores score_nbest score_samples prune scale "
    "add_scores declare_scales without union words phones accuracies rescore oracle "
    "oracle_errors density consensus confusion_networks mbr",
    "ConfusionNetwork": "words text confidences bins",
    "LanguageModel": "load",
    "Recognizer": "load save transcribe lattices",
    "Scorer": "forward",
    "Encoder": "encode",
    "Mixture": "mix",
    "SruLayer": "forward",
}
# Users get instances of these classes from functions, and do not call their constructors.
RETURNED_CLASSES = "Fsa Lang Batch Lattice Hypothesis ConfusionNetwork LanguageModel Recognizer"
MAX_SIGNATURE_WIDTH = 100
OBJECTIVES_INTRODUCTION = (
    "`SequenceLoss` takes an objective by name, and its options as keyword arguments. The fields "
    "of `LatticeOptions` are keyword arguments of `SequenceLoss` too."
)


def escape_text(text: str) -> str:
    """Return `text` with the characters outside its code spans escaped for Markdown."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(
        part if part.startswith("`") else part.replace("<", "&lt;").replace("*", r"\*")
        for part in parts
    )


def format_docstring(definition: Any) -> Iterator[str]:
    """Yield the paragraphs of a Google-style docstring as Markdown."""
    if definition.docstring is None:
        raise ValueError(f"{definition.path} is public, but has no docstring")
    options = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
    for section in definition.docstring.parse("google", **options):
        kind = section.kind.value
        if kind == "text":
            for paragraph in section.value.split("\n\n"):
                yield paragraph if paragraph.startswith("    ") else escape_text(paragraph)
        elif kind == "admonition":
            yield f"**{section.title}:** {escape_text(section.value.description)}"
        elif kind in ("returns", "yields", "raises") and len(section.value) == 1:
            item = format_item(section.value[0], kind).removeprefix("- ")
            yield f"**{kind.capitalize()}:** {item}"
        else:
            yield f"**{kind.capitalize()}:**"
            yield "\n".join(format_item(item, kind) for item in section.value)


def format_item(item: Any, kind: str) -> str:
    """Return a list item for one parameter, attribute, result or exception."""
    description = escape_text(" ".join(item.description.split()))
    name = item.annotation if kind == "raises" else item.name
    return f"- `{name}`: {description}" if name else f"- {description}"


def format_signature(name: str, definition: Any) -> str:
    """Return a code block with the parameters, defaults and types of a function or constructor."""
    parameters = []
    for parameter in definition.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parameters:
            parameters.append("*")
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        text = f"{stars}{parameter.name}"
        if parameter.annotation is not None:
            text += f": {parameter.annotation}"
        if parameter.default is not None and not stars:
            text += f" = {resolve_default(parameter.default, definition)}"
        parameters.append(text)
    result = f" -> {definition.returns}" if definition.is_function else ""
    signature = f"{name}({', '.join(parameters)}){result}"
    if len(signature) > MAX_SIGNATURE_WIDTH:
        signature = f"{name}(\n" + "".join(f"    {text},\n" for text in parameters) + f"){result}"
    return f"```text\n{signature}\n```"


def resolve_default(default: Any, definition: Any) -> str:
    """Return the source of a default value, with a module's constant replaced by its value."""
    if isinstance(default, griffe.ExprName) and default.name in definition.module.attributes:
        return str(definition.module.attributes[default.name].value)
    return str(default)


def format_definition(name: str, definition: Any, level: int) -> Iterator[str]:
    """Yield the paragraphs on a function or class, and on the public members of a class."""
    yield f"{'#' * level} {name}"
    has_constructor = definition.is_class and name not in RETURNED_CLASSES.split()
    if definition.is_function or (has_constructor and len(definition.parameters) > 1):
        yield format_signature(name, definition)
    yield from format_docstring(definition)
    for member in PUBLIC_ATTRIBUTES_BY_CLASS.get(name, "").split():
        yield from format_definition(f"{name}.{member}", definition.all_members[member], level + 1)


def generate_api_reference() -> str:
    """Return the Markdown page on every public name and built-in objective."""
    package = griffe.load("fsa_train", search_paths=[ROOT], allow_inspection=False)

    def find_definition(value: Any) -> Any:
        return package[f"{value.__module__.removeprefix('fsa_train.')}.{value.__name__}"]

    paragraphs = [
        GENERATED_NOTICE,
        "# API reference",
        "These names are available after `import fsa_train as ft`. In shapes, B is the number of "
        "utterances, T of frames, C of classes and A of arcs.",
        "\n".join(
            f"- {section}: " + ", ".join(f"[`{name}`](#{name.lower()})" for name in names.split())
            for section, names in NAMES_BY_SECTION.items()
        ),
    ]
    for section, names in NAMES_BY_SECTION.items():
        paragraphs.append(f"## {section}")
        for name in names.split():
            paragraphs += format_definition(name, find_definition(getattr(ft, name)), 3)
    paragraphs += ["## Objectives", OBJECTIVES_INTRODUCTION]
    paragraphs += format_definition("LatticeOptions", find_definition(LatticeOptions), 3)
    for name, objective in OBJECTIVES.items():
        paragraphs += format_definition(name, find_definition(objective), 3)
    return "\n\n".join(paragraphs) + "\n"


def generate_command_reference() -> str:
    """Return the Markdown page on every command, from typer's own generator."""
    arguments = "fsa_train.cli.main", "utils", "docs", "--name", "fsa-train"
    command = [sys.executable, "-m", "typer", *arguments, "--title", "Command reference"]
    page = subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    # typer truncates the summaries in its list of commands, so they are taken from the sections.
    for name, summary in re.findall(r"^## `fsa-train (\w+)`\n\n(.*)", page, re.MULTILINE):
        entry = f"* [`{name}`](#fsa-train-{name}): {summary}"
        page = re.sub(rf"^\* `{name}`: .*", entry, page, flags=re.MULTILINE)
    return f"{GENERATED_NOTICE}\n\n{escape_commands(page).rstrip()}\n"


def escape_commands(page: str) -> str:
    """Return typer's page with the angle brackets outside its code escaped."""
    parts = re.split(r"(```.*?```|`[^`]*`)", html.unescape(page), flags=re.DOTALL)
    return "".join(part if part.startswith("`") else part.replace("<", "&lt;") for part in parts)


def draw_tutorial_pictures() -> None:
    """Run the tutorial's code, and write the pictures of its graphs and of its gradient."""
    import matplotlib.pyplot as plt

    text = (DOCS_DIRECTORY / "tutorial.md").read_text(encoding="utf-8")
    variables: dict[str, Any] = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), variables)
    for name in ("numerator", "denominator", "lattice"):
        (DOCS_DIRECTORY / "images" / f"{name}.svg").write_text(variables[name].draw(), "utf-8")
    matrices = {
        "Denominator posteriors": variables["denominator_posteriors"],
        "Numerator posteriors": variables["numerator_posteriors"],
        "Gradient of the loss": variables["scores"].grad,
    }
    classes = list(variables["lang"].classes)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tutorial"})
    figure, panels = plt.subplots(1, 3, figsize=(10, 2.6), sharey=True, layout="constrained")
    for panel, (title, matrix) in zip(panels, matrices.items(), strict=True):
        values = matrix[0].T
        panel.pcolormesh(
            range(values.shape[1]), classes, values, cmap="RdBu_r", vmin=-1.5, vmax=1.5
        )
        panel.set(title=title, xlabel="Frame")
        for row, row_values in enumerate(values.tolist()):
            for frame, value in enumerate(row_values):
                panel.text(frame, row, f"{value:z.2f}", ha="center", va="center", size=9)
    panels[0].set_ylabel("Class")
    metadata = {"Date": None, "Creator": None}
    figure.savefig(DOCS_DIRECTORY / "images" / "gradient.svg", metadata=metadata)


def main() -> None:
    (DOCS_DIRECTORY / "api.md").write_text(generate_api_reference(), "utf-8")
    (DOCS_DIRECTORY / "cli.md").write_text(generate_command_reference(), "utf-8")
    draw_tutorial_pictures()


if __name__ == "__main__":
    main()
