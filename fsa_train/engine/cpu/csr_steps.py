"""One frame of SIMD forward-backward, arc by arc, for a large graph with small arc groups.

In such a graph the arc groups would only add to the memory traffic of each frame, so each arc reads
the emission of its class directly. simd_forward_backward.py defines the terms and the scaling.
"""

from typing import NamedTuple

import numpy as np

from fsa_train.engine.cpu.block_matrix import choose_index_type
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.ragged import compute_host_row_splits
from fsa_train.jit.decorators import compile_inline_without_refcount
from fsa_train.jit.simd import SimdVector, broadcast_scalar, fma, load, maximum, prefetch, store

_PREFETCH_DISTANCE = 16  # The number of arcs between the prefetch of a state's vector and its use.


class CsrGraphPair(NamedTuple):
    """The emitting arcs of one graph, in both directions.

    `labels` are indices into the U used classes, and `scores` are probabilities. The arrays of arcs
    have `_PREFETCH_DISTANCE` entries of padding. `starts` is not used.

    Attributes:
        outgoing: The graph, for the backward pass.
        incoming: Its transpose, for the forward pass. Its `dst` holds source states.
    """

    outgoing: CsrGraph
    incoming: CsrGraph


def make_csr_graph_pair(
    src: np.ndarray, dst: np.ndarray, labels: np.ndarray, weights: np.ndarray, num_states: int
) -> CsrGraphPair:
    """Sort a graph's arcs by source and by destination.

    Args:
        src, dst: (A,) the states of the emitting arcs.
        labels: (A,) indices into the used classes.
        weights: (A,) the arcs' probabilities.
        num_states: The number of rows of each result.
    """

    def make_csr_graph(rows: np.ndarray, columns: np.ndarray) -> CsrGraph:
        order = np.pad(np.argsort(rows, kind="stable"), (0, _PREFETCH_DISTANCE))
        row_splits = compute_host_row_splits(np.bincount(rows, minlength=num_states))
        return CsrGraph(
            starts=np.zeros(1, np.uint32),
            row_splits=row_splits.astype(np.uint32),
            dst=columns.astype(choose_index_type(columns))[order],
            labels=labels.astype(choose_index_type(labels))[order],
            scores=weights[order],
        )

    return CsrGraphPair(outgoing=make_csr_graph(src, dst), incoming=make_csr_graph(dst, src))


@compile_inline_without_refcount
def run_backward_step(
    outgoing: CsrGraph,
    emissions: np.ndarray,
    next_betas: np.ndarray,
    beta_scale: SimdVector,
    floor: float,
    betas: np.ndarray,
) -> SimdVector:
    """Compute the backward probabilities of one frame:

        betas[src] = floor + sum over arcs of weight * emissions[label] * next_betas[dst]

    Args:
        outgoing: The graph, with S states.
        emissions: (U,) vectors, the frame's emissions.
        next_betas: (S,) vectors, the backward probabilities after the frame.
        beta_scale: The factor by which `next_betas` is multiplied.
        floor: The bound on what underflow can remove from a state.
        betas: (S,) vectors, the output.

    Returns:
        The largest sum over a state's arcs, or `floor` if that is larger.
    """
    _, row_splits, dst, labels, weights = outgoing
    max_beta = broadcast_scalar(betas, floor)
    for state in range(len(betas)):
        beta = broadcast_scalar(betas, 0.0)
        for arc in range(row_splits[state], row_splits[state + 1]):
            prefetch(next_betas, dst[np.uint64(arc + _PREFETCH_DISTANCE)])
            next_beta = load(next_betas, dst[arc]) * beta_scale
            beta = fma(weights[arc], next_beta * load(emissions, labels[arc]), beta)
        store(betas, state, beta + floor)
        max_beta = maximum(max_beta, beta)
    return max_beta


@compile_inline_without_refcount
def run_forward_step(
    incoming: CsrGraph,
    emissions: np.ndarray,
    alphas: np.ndarray,
    next_betas: np.ndarray,
    scales: tuple[SimdVector, SimdVector, float],
    next_alphas: np.ndarray,
    occupancy: np.ndarray,
) -> SimdVector:
    """Compute the forward probabilities and the unnormalised posteriors of one frame:

        arc_alpha = weight * alphas[src] * emissions[label]
        next_alphas[dst] = sum over arcs of arc_alpha
        occupancy[label] = sum over arcs of arc_alpha * next_betas[dst]

    Args:
        incoming: The transposed graph, with S states.
        emissions: (U,) vectors, the frame's emissions.
        alphas: (S,) vectors, the forward probabilities before the frame.
        next_betas: (S,) vectors, the backward probabilities after the frame.
        scales: The factors for `alphas`, for `next_betas`, and for `arc_alpha` in `occupancy`.
        next_alphas: (S,) vectors, an output.
        occupancy: (U,) vectors, an output that must be zero on entry.

    Returns:
        The sum of `next_alphas`.
    """
    _, row_splits, src, labels, weights = incoming
    alpha_scale, beta_scale, occupancy_scale = scales
    alpha_sum = broadcast_scalar(alphas, 0.0)
    for state in range(len(alphas)):
        next_alpha = broadcast_scalar(alphas, 0.0)
        next_beta = load(next_betas, state) * beta_scale
        for arc in range(row_splits[state], row_splits[state + 1]):
            prefetch(alphas, src[np.uint64(arc + _PREFETCH_DISTANCE)])
            label = labels[arc]
            arc_alpha = weights[arc] * load(alphas, src[arc]) * alpha_scale * load(emissions, label)
            next_alpha = next_alpha + arc_alpha
            label_occupancy = fma(arc_alpha * occupancy_scale, next_beta, load(occupancy, label))
            store(occupancy, label, label_occupancy)
        store(next_alphas, state, next_alpha)
        alpha_sum = alpha_sum + next_alpha
    return alpha_sum
