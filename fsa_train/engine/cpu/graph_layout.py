"""The layout of a shared graph for the SIMD kernels.

A hub is an extra state that holds the arcs which several states have in common. Each of those
states reaches its hub by an epsilon transition, so the common arcs are evaluated only once.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fsa_train.engine.cpu.block_matrix import BLOCK_ROWS, BlockMatrix, make_block_matrix
from fsa_train.engine.cpu.csr_steps import CsrGraphPair, make_csr_graph_pair
from fsa_train.engine.cpu.dense_block import DenseBlock, find_dense_entries, make_dense_block
from fsa_train.engine.factoring import FactoredGraph, factor_graphs, find_equivalent_states
from fsa_train.engine.inputs import PreparedGraphs

# A group of up to two arcs, such as a self-loop and the arc before it, is never moved to a hub.
_MAX_PRIVATE_GROUP_SIZE = 2
_MIN_HUB_ARCS = 8
_MAX_CACHED_GROUPS = 8192  # About this many SIMD vectors fit in one core's private cache.


class ArcGroups(NamedTuple):
    """The N arc groups of a graph, as factoring.py defines them.

    Attributes:
        dst: (N,) each group's destination state.
        class_indices: (N,) the index of each group's label in `GraphLayout.classes`.
        costs: (N,) each group's arc cost.
    """

    dst: np.ndarray
    class_indices: np.ndarray
    costs: np.ndarray


class GraphLayout(NamedTuple):
    """A factored graph with S states, including hubs, and N arc groups.

    S and N are padded to multiples of `BLOCK_ROWS`. Arc weights are probabilities, except in the
    tropical semiring, where they remain scores.

    Attributes:
        to_arc_groups: (N, S) the arc weights from states to groups, for the forward pass.
        arc_groups: The N groups.
        to_states: (S, N) the transpose of `to_arc_groups`, for the backward pass.
        dense_to_arc_groups, dense_to_states: The dense part of each of those two matrices, whose
            entries are stored only here. Both are empty in the tropical semiring.
        hubs: (H, 2) pairs of a state and its hub.
        classes: (U,) the used classes. These are the graph's labels or, if they are more than half
            of the classes up to the highest label, all of those classes.
        final_weights: (S,) the probability of each state's final arcs.
        final_costs: (S,) the expected cost of each state's final arcs.
        log_arc_scale: The logarithm of the factor by which the arc weights were divided. As
            probabilities, the weights of the arcs that leave a state then sum to at most 1.
        log_final_scale: The logarithm of the factor by which `final_weights` were divided.
        flushed_weight: An upper bound on the sum of the arc weights that underflow.
    """

    to_arc_groups: BlockMatrix
    arc_groups: ArcGroups
    to_states: BlockMatrix
    dense_to_arc_groups: DenseBlock
    dense_to_states: DenseBlock
    hubs: np.ndarray
    classes: np.ndarray
    final_weights: np.ndarray
    final_costs: np.ndarray
    log_arc_scale: float
    log_final_scale: float
    flushed_weight: float


def make_graph_layout(
    graphs: PreparedGraphs, dtype: np.dtype, tropical: bool
) -> tuple[GraphLayout, CsrGraphPair | None]:
    """Lay out a graph for the SIMD kernels.

    Args:
        graphs: One shared graph.
        dtype: The dtype of the scores, float32 or float64.
        tropical: Whether the layout is for Viterbi, in which case states keep their numbers.

    Returns:
        The layout; and the graph in CSR form if it is faster arc by arc than by groups, or None.
    """
    factored = factor_graphs(graphs, merge=not tropical)
    num_states = len(factored.final_scores)
    group_count = len(factored.group_dst)

    log_arc_scale = _compute_max_score(factored.arc_scores)
    log_final_scale = _compute_max_score(factored.final_scores)
    weights = factored.arc_scores - log_arc_scale
    flushed_weight = 0.0
    if not tropical:
        weights = np.exp(weights)
        max_outgoing_sum = np.bincount(factored.arc_src, weights).max(initial=1.0)
        weights /= max_outgoing_sum
        log_arc_scale += math.log(max_outgoing_sum)
        smallest_normal = float(np.finfo(dtype).tiny)
        is_flushed = (weights < smallest_normal) & (factored.arc_scores > -np.inf)
        flushed_weight = smallest_normal * int(is_flushed.sum())
    weights = weights.astype(dtype)

    classes, group_classes = np.unique(factored.group_labels, return_inverse=True)
    if 2 * len(classes) > graphs.num_classes:
        # `read_frame` transposes contiguous classes by tiles, which is faster than gathering.
        classes = np.arange(graphs.num_classes)
        group_classes = factored.group_labels

    use_csr = not tropical and group_count > max(_MAX_CACHED_GROUPS, len(weights) // 2)
    if tropical or use_csr:
        arc_src = factored.arc_src
        hubs = np.zeros((0, 2), np.uint32)
    else:
        arc_src, hubs = _extract_hubs(factored)
    hub_count = len(np.unique(hubs[:, 1]))

    is_retained = arc_src >= 0
    is_dense = np.zeros_like(is_retained)
    if not (tropical or use_csr):
        is_dense[is_retained] = find_dense_entries(
            arc_src[is_retained], factored.arc_group_indices[is_retained]
        )
    entries = arc_src, factored.arc_group_indices, weights
    dense_states, dense_groups, dense_weights = (column[is_dense] for column in entries)
    is_sparse = is_retained & ~is_dense
    entry_states, entry_groups, entry_weights = (column[is_sparse] for column in entries)
    padding_weight = -np.inf if tropical else 0.0
    final_weights = np.exp(factored.final_scores - log_final_scale)
    layout = GraphLayout(
        to_arc_groups=make_block_matrix(
            entry_groups, entry_states, entry_weights, group_count, padding_weight
        ),
        arc_groups=ArcGroups(
            dst=_pad_to_blocks(factored.group_dst, np.uint32),
            class_indices=_pad_to_blocks(group_classes, np.uint32),
            costs=_pad_to_blocks(factored.group_costs, dtype),
        ),
        to_states=make_block_matrix(
            entry_states, entry_groups, entry_weights, num_states + hub_count, padding_weight
        ),
        dense_to_arc_groups=make_dense_block(dense_groups, dense_states, dense_weights),
        dense_to_states=make_dense_block(dense_states, dense_groups, dense_weights),
        hubs=hubs,
        classes=classes.astype(np.uint32),
        final_weights=_pad_to_blocks(np.pad(final_weights, (0, hub_count)), dtype),
        final_costs=_pad_to_blocks(np.pad(factored.final_costs, (0, hub_count)), dtype),
        log_arc_scale=log_arc_scale,
        log_final_scale=log_final_scale,
        flushed_weight=flushed_weight,
    )
    if not use_csr:
        return layout, None
    csr_graphs = make_csr_graph_pair(
        src=factored.arc_src,
        dst=factored.group_dst[factored.arc_group_indices],
        labels=group_classes[factored.arc_group_indices],
        weights=weights,
        num_states=len(layout.final_weights),
    )
    return layout, csr_graphs


def _compute_max_score(scores: np.ndarray) -> float:
    """Return the highest of `scores`, or 0 if none is finite."""
    return float(np.nan_to_num(scores.max(initial=-np.inf), neginf=0))


def _pad_to_blocks(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return `values` in `dtype`, padded with zeros to a multiple of `BLOCK_ROWS`."""
    return np.pad(values, (0, -len(values) % BLOCK_ROWS)).astype(dtype)


def _find_common_arcs(factored: FactoredGraph) -> np.ndarray:
    """Return (A,) true for the arcs that may be moved to a hub.

    Under CTC, a unit's state and the blank state after it have the same arcs to all other units.
    They differ in the arc that repeats the unit's label, which therefore stays with each state.
    """
    src = factored.arc_src
    arc_groups = factored.arc_group_indices
    dst = factored.group_dst[arc_groups]
    labels = factored.group_labels[arc_groups]
    is_common = np.bincount(arc_groups)[arc_groups] > _MAX_PRIVATE_GROUP_SIZE
    loop_labels = np.full(len(factored.final_scores), -1)
    is_common_loop = is_common & (src == dst)
    loop_labels[src[is_common_loop]] = labels[is_common_loop]
    shares_group_with_loop = np.isin(arc_groups, arc_groups[src == dst]) & (src != dst)
    enters_blank = ~is_common & shares_group_with_loop & (loop_labels[src] >= 0)
    repeated_labels = np.full_like(loop_labels, -1)
    for states in (src, dst):
        repeated_labels[states[enters_blank]] = loop_labels[src[enters_blank]]
    return is_common & (labels != repeated_labels[src])


def _extract_hubs(factored: FactoredGraph) -> tuple[np.ndarray, np.ndarray]:
    """Move the arcs that several states have in common to a hub.

    The biphones of one phone differ only in their self-loops, so most of their arcs are common.
    Under CTC, so are those of a unit's state and the blank state after it.

    Returns:
        (A,) each arc's new source state, or -1 if the arc duplicates one that was moved to the hub;
        and (H, 2) the pairs for `GraphLayout.hubs`.
    """
    src = factored.arc_src
    arc_groups = factored.arc_group_indices
    num_states = len(factored.final_scores)
    is_common = _find_common_arcs(factored)
    common_columns = arc_groups[is_common], factored.arc_scores[is_common]
    representatives = find_equivalent_states(src[is_common], common_columns, num_states)
    has_hub = np.bincount(representatives)[representatives] > 1
    has_hub &= np.bincount(src[is_common], minlength=num_states) >= _MIN_HUB_ARCS
    _, hub_indices = np.unique(representatives[has_hub], return_inverse=True)
    hub_of_state = np.full(num_states, -1)
    hub_of_state[has_hub] = num_states + hub_indices
    hubs = np.stack([np.flatnonzero(has_hub), hub_of_state[has_hub]], 1).astype(np.uint32)
    # The hub takes the representative's common arcs, and the other states' copies are removed.
    moved_src = np.where(representatives[src] == src, hub_of_state[src], -1)
    return np.where(is_common & has_hub[src], moved_src, src), hubs
