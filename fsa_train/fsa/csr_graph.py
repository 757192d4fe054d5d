"""Graphs in compressed sparse row (CSR) form: the numpy counterpart of `Fsa`, for numba kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import compute_host_row_splits


class CsrGraph(NamedTuple):
    """G graphs with S states and A arcs in total. The states are numbered across all the graphs.

    Each state has a row, which lists the arcs that leave it. In a transposed graph, the row lists
    the arcs that enter the state, and `dst` holds their source states.

    The function that builds a graph chooses its integer and floating-point types, and what its
    labels mean; numba compiles a kernel once for each combination of types. The graph compilers
    and the functions of this module use int64 and float64, and these conventions:

    - An arc labelled -1 is the final weight of its source state, and its `dst` is ignored.
    - Label 0 is epsilon. Only word graphs have it, and their rows are sorted by label.

    Attributes:
        starts: (G,) integers, the start state of each graph.
        row_splits: (S + 1,) integers. State s has the arcs `row_splits[s]:row_splits[s + 1]`.
        dst: (A,) integers, the state at the other end of each arc.
        labels: (A,) integers, such as words, units or classes.
        scores: (A,) floating point, log-probabilities unless the builder says otherwise.
    """

    starts: np.ndarray
    row_splits: np.ndarray
    dst: np.ndarray
    labels: np.ndarray
    scores: np.ndarray


def from_fsa(fsas: Fsa) -> CsrGraph:
    """Copy an FSA or a stack to the CPU, with each row sorted by label and without attributes."""
    state_offsets = compute_host_row_splits(fsas.num_states)
    state_shifts = np.repeat(state_offsets[:-1], np.diff(fsas.arc_offsets))
    src = fsas.src.cpu().long().numpy() + state_shifts
    dst = fsas.dst.cpu().long().numpy() + state_shifts
    labels = fsas.labels.cpu().long().numpy()
    scores = fsas.scores.detach().cpu().double().numpy()
    row_splits = compute_host_row_splits(np.bincount(src, minlength=state_offsets[-1]))
    arc_map = np.lexsort((labels, src))
    return CsrGraph(state_offsets[:-1], row_splits, dst[arc_map], labels[arc_map], scores[arc_map])


def to_fsa(graph: CsrGraph) -> Fsa:
    """Convert the first graph to an `Fsa` with float32 scores.

    Its start state swaps numbers with state 0, and a new state S becomes the final state.
    """
    state_map = np.arange(len(graph.row_splits))
    state_map[[0, graph.starts[0]]] = graph.starts[0], 0
    src = np.repeat(state_map[:-1], np.diff(graph.row_splits))
    dst = state_map[np.where(graph.labels < 0, -1, graph.dst)]
    return Fsa.from_arcs(src, dst, graph.labels, graph.scores.astype(np.float32))


def from_strings(strings: Sequence[Sequence[int]]) -> CsrGraph:
    """Build a linear graph with zero scores for each label sequence. Each state has one arc."""
    labels = np.array([label for string in strings for label in (*string, -1)], np.int64)
    starts = compute_host_row_splits([len(string) + 1 for string in strings])[:-1]
    states = np.arange(len(labels) + 1)
    return CsrGraph(starts, states, states[1:], labels, np.zeros(len(labels)))
