"""A graph's arcs sorted by destination state, for the kernels that take one utterance at a time."""

from typing import NamedTuple

import numpy as np

from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.jit.decorators import compile_inline, compile_kernel


class IncomingArcs(NamedTuple):
    """The transpose of one graph with S states and A arcs. All indices are uint32.

    Attributes:
        transposed: Row s has the arcs that enter state s, and `transposed.dst` holds their source
            states. Final arcs have label 0, and scores are float64.
        row_ids: (A,) the row of each arc of `transposed`, which is its destination state.
        arc_map: (A,) the index in the original graph of each arc of `transposed`.
        dst_limits: (S + 1,) emitting arcs from the states below s enter only states below
            `dst_limits[s]`.
        min_src: (S + 1,) arcs into the states from s upward leave only states from `min_src[s]`
            upward.
    """

    transposed: CsrGraph
    row_ids: np.ndarray
    arc_map: np.ndarray
    dst_limits: np.ndarray
    min_src: np.ndarray


@compile_kernel
def make_incoming_arcs(
    src: np.ndarray, dst: np.ndarray, labels: np.ndarray, scores: np.ndarray, num_states: int
) -> IncomingArcs:
    """Transpose one graph by a stable counting sort of its arcs on their destination states.

    Args:
        src, dst, labels, scores: (A,) the arcs, as in an Fsa.
        num_states: S, which includes the final state.
    """
    row_splits, dst_limits, min_src = np.empty((3, num_states + 2), np.uint32)
    arc_map, sorted_src, sorted_dst, sorted_labels = np.empty((4, len(src)), np.uint32)
    sorted_scores = np.empty(len(src), np.float64)
    for state in range(num_states + 2):
        row_splits[state] = 0
        dst_limits[state] = 0
        min_src[state] = num_states - 1
    # Counts are stored two entries late. After the prefix sum, `row_splits[s + 1]` is therefore the
    # start of row s, and the last loop advances it to the end of that row.
    for arc in range(len(src)):
        row_splits[dst[arc] + 2] += 1
        min_src[dst[arc]] = min(min_src[dst[arc]], src[arc])
        if labels[arc] >= 0:
            dst_limits[src[arc] + 1] = max(dst_limits[src[arc] + 1], dst[arc] + 1)
    for state in range(num_states):
        row_splits[state + 2] += row_splits[state + 1]
        dst_limits[state + 1] = max(dst_limits[state + 1], dst_limits[state])
        reversed_state = num_states - 1 - state
        min_src[reversed_state] = min(min_src[reversed_state], min_src[reversed_state + 1])
    for arc in range(len(src)):
        position = row_splits[dst[arc] + 1]
        row_splits[dst[arc] + 1] += 1
        arc_map[position] = arc
        sorted_src[position] = src[arc]
        sorted_dst[position] = dst[arc]
        sorted_labels[position] = max(labels[arc], 0)
        sorted_scores[position] = scores[arc]
    starts = np.empty(1, np.uint32)
    starts[0] = num_states - 1  # The transpose starts at the final state.
    transposed = CsrGraph(starts, row_splits[:-1], sorted_src, sorted_labels, sorted_scores)
    return IncomingArcs(transposed, sorted_dst, arc_map, dst_limits[:-1], min_src[:-1])


@compile_inline
def compute_state_bands(incoming: IncomingArcs, num_frames: int) -> np.ndarray:
    """Compute the range of states that a complete path can enter at each frame.

    States above the range cannot be reached from the start state so early, and states below it
    cannot reach the final state in the remaining frames:

        end[t] = dst_limits[end[t - 1]], where end[0] = dst_limits[1]
        begin[t] = min_src[begin[t + 1]], where begin[T] is the final state

    Returns:
        (T + 1, 2) uint32 begin and exclusive end of each range. Row T is for the final arcs.
    """
    bands = np.empty((num_frames + 1, 2), np.uint32)
    final_state = len(incoming.transposed.row_splits) - 2
    bands[num_frames, 0] = final_state
    bands[num_frames, 1] = final_state + 1
    end_state = 1
    for t in range(num_frames):
        end_state = incoming.dst_limits[end_state]
        bands[t, 1] = end_state
        bands[num_frames - 1 - t, 0] = incoming.min_src[bands[num_frames - t, 0]]
    return bands
