"""Factoring of one frame of the forward recursion into two sparse steps.

An arc group is the set of arcs that have the same destination state, label and cost. The first
step sums the arcs of each group, which is a plain sparse matrix product from states to groups. The
second applies the frame's score once for each group, and adds the result to its destination.
"""

from dataclasses import dataclass

import numpy as np

from fsa_train.engine.inputs import PreparedGraphs
from fsa_train.fsa.ragged import compute_host_row_splits


@dataclass(frozen=True)
class FactoredGraph:
    """The N arc groups of G graphs, from which the back ends build their sparse matrices.

    The S states and N groups are numbered across the graphs. The A arcs here are the emitting ones,
    which consume a frame. Final arcs are summed into `final_scores`.

    Attributes:
        state_offsets: (G + 1,) each graph's first state, which is its start state.
        group_offsets: (G + 1,) each graph's first arc group.
        arc_map: (A,) each arc's index in the Fsa.
        arc_src, arc_group_indices, arc_scores: (A,) each arc's source state, group and score.
        group_dst, group_labels, group_costs: (N,) each group's destination state, label and cost.
        final_scores: (S,) the log-sum of the scores of each state's final arcs.
        final_costs: (S,) the expected cost of each state's final arcs.
    """

    state_offsets: np.ndarray
    group_offsets: np.ndarray
    arc_map: np.ndarray
    arc_src: np.ndarray
    arc_group_indices: np.ndarray
    arc_scores: np.ndarray
    group_dst: np.ndarray
    group_labels: np.ndarray
    group_costs: np.ndarray
    final_scores: np.ndarray
    final_costs: np.ndarray


def factor_graphs(graphs: PreparedGraphs, merge: bool) -> FactoredGraph:
    """Partition the emitting arcs of `graphs` into arc groups.

    Args:
        graphs: The graphs to factor.
        merge: Whether to merge the states of a shared graph that have identical outgoing arcs.
            This preserves total scores and frame posteriors, and halves the size of a denominator
            graph from Kaldi.
    """
    src, dst, labels, scores = graphs.host.get_arc_arrays()
    scores = scores.astype(np.float64)
    costs = graphs.get_host_costs()
    state_offsets = compute_host_row_splits(graphs.num_states)
    start_state_of_arc = np.repeat(state_offsets[:-1], np.diff(graphs.arc_offsets))
    src = src + start_state_of_arc
    dst = dst + start_state_of_arc
    is_retained = np.ones(len(src), bool)
    if merge and graphs.is_shared:
        representatives = find_equivalent_states(
            src, (dst, labels, scores, costs), state_offsets[1]
        )
        retained_states, state_map = np.unique(representatives, return_inverse=True)
        is_retained = representatives[src] == src
        src = state_map[src]
        dst = state_map[dst]
        state_offsets = np.array([0, len(retained_states)])

    is_final_arc = is_retained & (labels < 0)
    final_scores, final_costs = _sum_final_arcs(
        src[is_final_arc], scores[is_final_arc], costs[is_final_arc], state_offsets[-1]
    )

    arc_map = np.flatnonzero(is_retained & (labels >= 0))
    label_count = max(graphs.num_classes, 1)
    arc_keys = dst[arc_map] * label_count + labels[arc_map]
    group_keys, arc_group_indices = np.unique(arc_keys, return_inverse=True)
    group_costs = np.zeros(len(group_keys))
    if graphs.costs is not None:
        # Split each group by cost.
        distinct_costs, cost_indices = np.unique(costs, return_inverse=True)
        arc_keys = arc_group_indices * len(distinct_costs) + cost_indices[arc_map]
        split_keys, arc_group_indices = np.unique(arc_keys, return_inverse=True)
        group_keys = group_keys[split_keys // len(distinct_costs)]
        group_costs = distinct_costs[split_keys % len(distinct_costs)]
    group_dst, group_labels = np.divmod(group_keys, label_count)
    return FactoredGraph(
        state_offsets=state_offsets,
        group_offsets=np.searchsorted(group_dst, state_offsets),
        arc_map=arc_map,
        arc_src=src[arc_map],
        arc_group_indices=arc_group_indices,
        arc_scores=scores[arc_map],
        group_dst=group_dst,
        group_labels=group_labels,
        group_costs=group_costs,
        final_scores=final_scores,
        final_costs=final_costs,
    )


def _sum_final_arcs(
    src: np.ndarray, scores: np.ndarray, costs: np.ndarray, num_states: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each state's final score (S,) and expected final cost (S,), given the final arcs."""
    final_scores = np.full(num_states, -np.inf)
    np.logaddexp.at(final_scores, src, scores)
    is_finite = scores > -np.inf
    posteriors = np.exp(scores[is_finite] - final_scores[src[is_finite]])
    final_costs = np.bincount(src[is_finite], posteriors * costs[is_finite], num_states)
    return final_scores, final_costs.astype(float)


def find_equivalent_states(
    src: np.ndarray, columns: tuple[np.ndarray, ...], num_states: int
) -> np.ndarray:
    """Find the states whose outgoing arcs are identical.

    Args:
        src: (A,) the arcs' source states, in ascending order.
        columns: Two or more arrays (A,) with the values by which arcs are compared.
        num_states: S.

    Returns:
        (S,) for each state, the lowest-numbered state that has the same outgoing arcs.
    """
    rows = np.stack(columns, 1)[np.lexsort((columns[1], columns[0], src))]
    data = rows.tobytes()
    row_bytes = len(columns) * rows.itemsize
    byte_offsets = (row_bytes * np.searchsorted(src, np.arange(num_states + 1))).tolist()
    state_by_arcs: dict[bytes, int] = {}
    representatives = [
        state_by_arcs.setdefault(data[byte_offsets[state] : byte_offsets[state + 1]], state)
        for state in range(num_states)
    ]
    return np.array(representatives)


def compute_positions_in_rows(rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Compute the position of each entry of a sparse matrix within its row.

    Args:
        rows: (E,) the row of each entry, in any order.
        sizes: (R,) the number of entries in each row.

    Returns:
        (E,) for each entry, the number of earlier entries in the same row.
    """
    positions = np.empty(len(rows), np.int64)
    row_starts = np.repeat(compute_host_row_splits(sizes)[:-1], sizes)
    positions[np.argsort(rows, kind="stable")] = np.arange(len(rows)) - row_starts
    return positions
