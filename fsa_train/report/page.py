"""Rendering of `report.html`, a single page that loads no other file and runs no script."""

import base64
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from fsa_train.common.files import write_text
from fsa_train.evaluation.analysis import Analysis
from fsa_train.evaluation.wer import WordErrors, is_correct
from fsa_train.evaluation.word_times import get_word_symbol
from fsa_train.inference.diagnostics import ScorerDiagnostics
from fsa_train.lattice.host.confusion_network import ConfusionNetwork
from fsa_train.report import plots
from fsa_train.report.timeline import Timeline, build_timeline

_MAX_UTTERANCES = 10  # The number of utterances that are shown in detail.
_MAX_CONFUSIONS = 12  # The number of rows in each table of errors.
_MAX_CHOICES_PER_BIN = 5
_MIN_POSTERIOR = 0.005  # A smaller posterior would be printed as 0.00.
_GRAPH_ROW_HEIGHT = 22  # The height of one node of a relation graph, in pixels.

# A reference word and the hypothesis word that is aligned with it. None is a gap.
type _WordPair = tuple[str | None, str | None]
# A word of a confusion network's bin, or None for epsilon, and its posterior.
type _Choice = tuple[str | None, float]


class _Edge(NamedTuple):
    """An edge of a relation graph, between an earlier utterance and a later one.

    `relative_weight` is 0 for the graph's smallest weight, and 1 for its largest.
    """

    earlier_index: int
    later_index: int
    weight: float
    relative_weight: float


class _UtteranceDetails(NamedTuple):
    """What the page shows of one utterance. `word_pairs` is None if there are no references."""

    id: str
    is_partial: bool
    error_count: int
    expected_error_count: float
    word_pairs: list[_WordPair] | None
    hypothesis: str
    bins: list[list[_Choice]]
    timeline: Timeline
    curve_charts: dict[str, str]
    graph_edges: dict[str, list[_Edge]]


def write_report(
    path: Path,
    title: str,
    analysis: Analysis,
    curves_by_phase: Mapping[str, plots.TrainingCurves],
    diagnostics: ScorerDiagnostics,
) -> None:
    """Write the report.

    Args:
        path: The HTML file to write.
        title: The page's title and heading.
        analysis: The lattices, with their references if there are any.
        curves_by_phase: The loss curves of each phase of training, by caption. It may be empty.
        diagnostics: The scorer's diagnostics for the same utterances. They may be empty.
    """
    charts = {}
    confusions = {}
    if analysis.errors is not None:
        charts["oracle"] = plots.plot_oracle_curve(analysis.oracle_curve)
        charts["calibration"] = plots.plot_calibration(analysis.calibration)
        confusions = _count_confusions(analysis.errors)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["data_url"] = _make_data_url
    page = environment.get_template("page.html").render(
        title=title,
        analysis=analysis,
        measures=analysis.compute_measures(),
        charts=charts,
        training_charts={
            caption: plots.plot_training_curves(curves)
            for caption, curves in curves_by_phase.items()
            if curves
        },
        confusions=confusions,
        utterances=_describe_worst_utterances(analysis, diagnostics),
        diagnostics=diagnostics,
        graph_row_height=_GRAPH_ROW_HEIGHT,
        is_correct=is_correct,
    )
    write_text(path, page)


def _make_data_url(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _count_confusions(errors: WordErrors) -> dict[str, list[tuple[_WordPair, int]]]:
    """Return the most frequent errors of each type, with their counts, by table heading."""
    confusions: dict[str, list[tuple[_WordPair, int]]] = {
        "Substitution": [],
        "Deletion": [],
        "Insertion": [],
    }
    for pair, count in Counter(pair for pair in errors.pairs if not is_correct(pair)).most_common():
        reference, hypothesis = pair
        if reference and hypothesis:
            error_type = "Substitution"
        elif reference:
            error_type = "Deletion"
        else:
            error_type = "Insertion"
        confusions[error_type].append((pair, count))
    return {error_type: rows[:_MAX_CONFUSIONS] for error_type, rows in confusions.items()}


def _describe_worst_utterances(
    analysis: Analysis, diagnostics: ScorerDiagnostics
) -> list[_UtteranceDetails]:
    """Describe the utterances with the most errors. The expected errors break ties."""
    lattice = analysis.lattice
    networks = analysis.networks
    word_pairs_by_id = analysis.errors.alignments if analysis.errors else {}
    error_counts = [
        WordErrors({utterance_id: word_pairs_by_id.get(utterance_id, [])}).errors
        for utterance_id in lattice.ids
    ]
    ranking = sorted(range(len(lattice)), key=lambda i: (-error_counts[i], -networks[i].risk))
    utterances = []
    for index in ranking[:_MAX_UTTERANCES]:
        utterance_id = lattice.ids[index]
        details = _UtteranceDetails(
            id=utterance_id,
            is_partial=lattice.partial[index],
            error_count=error_counts[index],
            expected_error_count=networks[index].risk,
            word_pairs=word_pairs_by_id.get(utterance_id),
            hypothesis=analysis.hypotheses[utterance_id],
            bins=_list_visible_bins(networks[index]),
            timeline=build_timeline(lattice[index]),
            curve_charts=_plot_utterance_curves(diagnostics, utterance_id),
            graph_edges={
                name: _list_edges(graphs[utterance_id])
                for name, graphs in diagnostics.graphs.items()
                if utterance_id in graphs
            },
        )
        utterances.append(details)
    return utterances


def _list_visible_bins(network: ConfusionNetwork) -> list[list[_Choice]]:
    """Return the most probable choices of each bin, except in bins that are almost all epsilon."""
    return [
        [
            (get_word_symbol(choice.word, network) if choice.word else None, choice.posterior)
            for choice in choices[:_MAX_CHOICES_PER_BIN]
            if choice.posterior >= _MIN_POSTERIOR
        ]
        for choices in network.bins
        if choices[0].word or choices[0].posterior < 1 - _MIN_POSTERIOR
    ]


def _plot_utterance_curves(diagnostics: ScorerDiagnostics, utterance_id: str) -> dict[str, str]:
    """Return an SVG chart of each diagnostic curve of the utterance, by the curve's name."""
    charts = {}
    for name, curves in diagnostics.curves.items():
        if utterance_id in curves:
            curve = curves[utterance_id]
            column_names = diagnostics.get_column_names(curve.shape[1])
            charts[name] = plots.plot_frame_values(curve, column_names, diagnostics.frame_shift)
    return charts


def _list_edges(graph: np.ndarray) -> list[_Edge]:
    """Return the upper triangle of `graph` (N, N) in drawing order, by increasing weight."""
    earlier_indices, later_indices = np.triu_indices(len(graph), 1)
    weights = graph[earlier_indices, later_indices].astype(float)
    if weight_range := np.ptp(weights):
        relative_weights = (weights - weights.min()) / weight_range
    else:
        relative_weights = np.ones_like(weights)
    columns = (earlier_indices, later_indices, weights, relative_weights)
    edges = map(_Edge, *(column.tolist() for column in columns))
    return sorted(edges, key=lambda edge: edge.relative_weight)
