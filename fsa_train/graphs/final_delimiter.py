"""An optional last word delimiter, for tokenizers that write the delimiter only between words."""

import numpy as np

from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.ragged import compute_host_row_splits
from fsa_train.graphs.lexicon_composition import UnitGraph


def make_delimiter_optional(unit_graph: UnitGraph, delimiter: int) -> tuple[UnitGraph, np.ndarray]:
    """Add a final arc in parallel with each delimiter arc whose destination has a final arc.

    The new arc outputs the delimiter arc's word, and has the sum of the two arcs' scores.

    Args:
        unit_graph: The graphs to extend.
        delimiter: The unit of the word delimiter.

    Returns:
        The new graphs, with A arcs; and (A,) the arc of `unit_graph` that each of those copies.
    """
    starts, row_splits, dst, labels, scores = unit_graph.graph
    state_count = len(row_splits) - 1
    src = np.repeat(np.arange(state_count), np.diff(row_splits))
    # The last assignment to an index takes effect, so each state keeps its best final arc.
    all_final_arcs = np.flatnonzero(labels < 0)
    all_final_arcs = all_final_arcs[np.argsort(scores[all_final_arcs], kind="stable")]
    final_arc_by_state = np.full(state_count, -1)
    final_arc_by_state[src[all_final_arcs]] = all_final_arcs
    delimiter_arcs = np.flatnonzero(labels == delimiter)
    delimiter_arcs = delimiter_arcs[final_arc_by_state[dst[delimiter_arcs]] >= 0]
    final_arcs = final_arc_by_state[dst[delimiter_arcs]]

    new_src = np.r_[src, src[delimiter_arcs]]
    order = np.argsort(new_src, kind="stable")

    def extend_scores(values: np.ndarray) -> np.ndarray:
        return np.r_[values, values[delimiter_arcs] + values[final_arcs]][order]

    graph = CsrGraph(
        starts,
        compute_host_row_splits(np.bincount(new_src, minlength=state_count)),
        np.r_[dst, dst[final_arcs]][order],
        np.r_[labels, labels[final_arcs]][order],
        extend_scores(scores),
    )
    arc_map = np.r_[np.arange(len(dst)), delimiter_arcs][order]
    words = unit_graph.words[arc_map]
    lexicon_scores = extend_scores(unit_graph.lexicon_scores)
    return UnitGraph(graph, words, lexicon_scores, unit_graph.word_states), arc_map
