"""The CPU back end's entry points, which divide a batch among the kernels and the threads.

Utterances that share a graph run together in SIMD batches where that is faster. All others run one
at a time. Both use rescaled probabilities, and fall back to the log domain.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fsa_train.engine.cpu import (
    beam_search,
    log_domain,
    rescaled_forward_backward,
    simd_forward_backward,
    viterbi,
)
from fsa_train.engine.cpu.acyclic import backpropagate_state_scores, compute_state_scores
from fsa_train.engine.cpu.graph_layout import make_graph_layout
from fsa_train.engine.cpu.incoming_arcs import IncomingArcs, make_incoming_arcs
from fsa_train.engine.cpu.simd_batch import SimdBatch, choose_simd_width
from fsa_train.engine.fallbacks import record_utterances
from fsa_train.engine.inputs import (
    MAX_TRELLIS_BYTES,
    IntersectionInputs,
    PreparedGraphs,
    check_trellis_size,
)
from fsa_train.engine.search_types import (
    BeamOptions,
    SearchResult,
    make_link_limit_error,
    pack_arcs,
)
from fsa_train.jit.simd import SIMD_WIDTH
from fsa_train.jit.subnormals import flush_subnormals
from fsa_train.jit.thread_pool import run_tasks

__all__ = [
    "backpropagate_state_scores",
    "compute_arc_gradients",
    "compute_forward_backward",
    "compute_state_scores",
    "find_best_path_arcs",
    "run_beam_search",
]

# The SIMD kernels run only if batch_size * num_arcs / num_states is at least this. Sparser graphs
# are usually numerators: their layout is not reused, and they often exceed the underflow bound.
_MIN_SIMD_ARCS_PER_STATE = 8
# Viterbi has no underflow bound, and uses SIMD batches on any graph with more states than this.
_SIMD_VITERBI_STATE_THRESHOLD = 10_000


def compute_forward_backward(
    inputs: IntersectionInputs, with_posteriors: bool
) -> tuple[Tensor, Tensor | None]:
    """Run forward-backward on each utterance.

    On a shared graph the SIMD kernel runs first, in the dtype of the scores, and utterances outside
    its underflow bound run again in float64. Other graphs run on float64 probabilities if there are
    no costs. Any utterance that is still without a result runs in the log domain.

    Args:
        inputs: The graphs and scores, and any costs.
        with_posteriors: Whether to compute the gradients with respect to the scores.

    Returns:
        (K, B) float64 total scores in row 0 and, with costs, expected costs in row 1; and their
        gradients (K, B, T, C) or None. Row 0 of the gradients holds the frame posteriors.
    """
    batches = _make_simd_batches(inputs, tropical=False)
    totals, gradients = _run_simd_kernel(inputs, batches, with_posteriors)
    if batches:
        record_utterances("attempted", totals.shape[1])
        fallback_indices = np.flatnonzero(np.isnan(totals[0]))
        if len(fallback_indices) and inputs.scores.dtype != torch.float64:
            float64_inputs = inputs.select_utterances(
                torch.from_numpy(fallback_indices), torch.float64
            )
            if float64_batches := _make_simd_batches(float64_inputs, tropical=False):
                record_utterances("float64", len(fallback_indices))
                totals[:, fallback_indices], float64_gradients = _run_simd_kernel(
                    float64_inputs, float64_batches, with_posteriors
                )
                if with_posteriors:
                    gradients[:, fallback_indices] = float64_gradients
        record_utterances("log domain", int(np.isnan(totals[0]).sum()))
    elif inputs.costs is None:
        _run_rescaled_kernel(inputs, totals[0], gradients[0])

    def process_utterance(utterance: int) -> None:
        utterance_gradients = None
        if with_posteriors:
            utterance_gradients = gradients[:, utterance]
            utterance_gradients[:] = 0  # Discard any inaccurate result.
        totals[:, utterance], _ = _run_log_domain_kernels(
            inputs, utterance, utterance_gradients, with_arc_gradients=False
        )

    is_pending = np.isnan(totals[0]).tolist()
    if any(is_pending):
        run_tasks(process_utterance, filter(is_pending.__getitem__, _sort_by_length(inputs)))
    return torch.from_numpy(totals), torch.from_numpy(gradients) if with_posteriors else None


def _run_simd_kernel(
    inputs: IntersectionInputs, batches: list[SimdBatch], with_posteriors: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return totals (K, B) and gradients (K, B, T, C), which are empty unless `with_posteriors`.

    A total is NaN if its utterance is in none of `batches`, or is outside the underflow bound.
    """
    scores = inputs.scores.numpy()
    costs = None if inputs.costs is None else inputs.costs.numpy()
    totals = np.full((inputs.component_count, len(scores)), np.nan)
    gradient_shape = scores.shape if with_posteriors else (0, 0, 0)
    gradients = np.zeros((inputs.component_count, *gradient_shape), scores.dtype)
    if not batches:
        return totals, gradients
    layout, csr_graphs = inputs.graphs.get_table(make_graph_layout, scores.dtype, False)

    def process_batch(batch: SimdBatch) -> None:
        totals[:, batch.utterance_indices] = simd_forward_backward.compute_forward_backward(
            layout, csr_graphs, batch, costs, gradients
        )

    run_tasks(process_batch, batches)
    return totals, gradients


def _run_rescaled_kernel(
    inputs: IntersectionInputs, totals: np.ndarray, posteriors: np.ndarray
) -> None:
    """Fill `totals` (B,), and add to `posteriors` (B, T, C) unless it is empty.

    A total is NaN if its utterance is outside the underflow bound.
    """
    graphs = inputs.graphs
    scores = inputs.scores.numpy()
    max_scores = inputs.max_scores.numpy()
    lengths = inputs.lengths.tolist()
    src, dst, labels, arc_scores = graphs.get_table(_get_host_arc_arrays)
    no_posteriors = np.empty((0, 0), scores.dtype)

    def process_utterance(utterance: int) -> None:
        arcs = _get_arc_range(inputs, utterance)
        num_states = int(graphs.num_states[0 if graphs.is_shared else utterance])
        check_trellis_size(lengths[utterance], num_states)
        with flush_subnormals():
            totals[utterance] = rescaled_forward_backward.compute_forward_backward(
                *(src[arcs], dst[arcs], labels[arcs], arc_scores[arcs]),
                num_states,
                scores[utterance, : lengths[utterance]],
                max_scores[utterance],
                posteriors[utterance] if posteriors.size else no_posteriors,
            )

    run_tasks(process_utterance, _sort_by_length(inputs))


def _run_log_domain_kernels(
    inputs: IntersectionInputs,
    utterance: int,
    frame_gradients: np.ndarray | None,
    with_arc_gradients: bool,
) -> tuple[list[float], np.ndarray]:
    """Run forward-backward on one utterance in the log domain.

    Args:
        inputs: The whole batch.
        utterance: The utterance's index.
        frame_gradients: (K, T, C) to which the gradients for the scores are added, or None.
        with_arc_gradients: Whether the caller needs the second result.

    Returns:
        The K totals, and (A,) the gradient of the last of them for the arcs of this graph.
    """
    incoming = _get_incoming_arcs(inputs, utterance)
    num_states = len(incoming.transposed.row_splits) - 1
    scores = inputs.scores.numpy()[utterance, : inputs.lengths.numpy()[utterance]]
    check_trellis_size(len(scores), num_states * inputs.component_count**2)
    alphas = np.empty((len(scores) + 2, num_states))
    log_domain.run_forward_pass(incoming, scores, alphas)
    total = alphas[-1, -1]
    totals = [total] if inputs.costs is None else [total, 0.0]
    arc_gradients = np.zeros(len(incoming.arc_map))
    needs_backward = with_arc_gradients or frame_gradients is not None or inputs.costs is not None
    if not (total > -np.inf and needs_backward):
        return totals, arc_gradients
    if frame_gradients is None:
        frame_gradients = np.zeros((inputs.component_count, *scores.shape), scores.dtype)
    if inputs.costs is None:
        log_domain.run_backward_pass(incoming, scores, alphas, frame_gradients[0], arc_gradients)
    else:
        all_arc_costs = inputs.graphs.get_table(PreparedGraphs.get_host_costs)
        totals[1] = log_domain.compute_expectation(
            incoming,
            scores,
            alphas,
            inputs.costs.numpy()[utterance],
            all_arc_costs[_get_arc_range(inputs, utterance)],
            frame_gradients[0],
            frame_gradients[1],
            arc_gradients,
        )
    return totals, arc_gradients


def compute_arc_gradients(inputs: IntersectionInputs, grad_output: Tensor) -> Tensor:
    """Compute the gradient of the total scores, or with costs the expected costs, for the arcs.

    Args:
        inputs: The graphs, with A arcs in all, the scores and any costs.
        grad_output: (B,) the gradient with respect to each utterance's result.

    Returns:
        (A,) the float64 gradient with respect to the arcs' scores.
    """
    arc_gradients = np.zeros(inputs.graphs.num_arcs)
    utterance_gradients: dict[int, np.ndarray] = {}

    def process_utterance(utterance: int) -> None:
        _, utterance_gradients[utterance] = _run_log_domain_kernels(
            inputs, utterance, None, with_arc_gradients=True
        )

    # Chunks of utterances bound the memory. Their gradients are summed in a fixed order, so that
    # the result does not depend on the number of threads.
    utterances = _sort_by_length(inputs)
    chunk_size = 4 * torch.get_num_threads()
    for start in range(0, len(utterances), chunk_size):
        chunk = utterances[start : start + chunk_size]
        run_tasks(process_utterance, chunk)
        for utterance in chunk:
            arc_range = _get_arc_range(inputs, utterance)
            weight = float(grad_output[utterance])
            arc_gradients[arc_range] += weight * utterance_gradients.pop(utterance)
    return torch.from_numpy(arc_gradients)


def find_best_path_arcs(inputs: IntersectionInputs) -> Tensor:
    """Find each utterance's best path by the Viterbi algorithm.

    Returns:
        (B, T + 1) int64 indices of each path's arcs, including its final arc, padded with -1. The
        row of an utterance with no path is all -1.
    """
    graphs = inputs.graphs
    scores = inputs.scores.numpy()
    paths = np.full((len(scores), scores.shape[1] + 1), -1)

    if batches := _make_simd_batches(inputs, tropical=True):
        layout, _ = graphs.get_table(make_graph_layout, scores.dtype, True)
        incoming = _get_incoming_arcs(inputs, 0)

        def process_batch(batch: SimdBatch) -> None:
            alphas = viterbi.compute_tropical_alphas(layout, batch)
            for lane, utterance in enumerate(batch.utterance_indices):
                frames = scores[utterance, : batch.lengths[lane]]
                viterbi.trace_back(incoming, frames, alphas[..., lane], 0, paths[utterance])

        run_tasks(process_batch, batches)
        return torch.from_numpy(paths)

    lengths = inputs.lengths.tolist()
    arc_offsets = graphs.arc_offsets.tolist()
    num_states = graphs.num_states.tolist()
    src, dst, labels, arc_scores = graphs.host.get_arc_arrays()

    def process_utterance(utterance: int) -> None:
        index = 0 if graphs.is_shared else utterance
        frames = scores[utterance, : lengths[utterance]]
        check_trellis_size(len(frames), num_states[index])
        arcs = src, dst, labels, arc_scores, arc_offsets[index], arc_offsets[index + 1]
        viterbi.find_best_path(*arcs, num_states[index], frames, paths[utterance])

    run_tasks(process_utterance, _sort_by_length(inputs))
    return torch.from_numpy(paths)


def run_beam_search(inputs: IntersectionInputs, beams: BeamOptions) -> SearchResult:
    """Return the lattice of a beam search for each utterance. No lattice is empty.

    Raises:
        InputError: If a search exceeds `MAX_LINKS`.
    """
    starts, row_splits, arcs = (column.numpy() for column in inputs.graphs.get_table(pack_arcs))
    scores = inputs.scores.numpy()
    lengths = inputs.lengths.numpy()
    lattice_by_utterance: dict[int, np.ndarray] = {}

    def process_utterance(utterance: int) -> None:
        start_state = starts[0 if inputs.graphs.is_shared else utterance]
        frames = scores[utterance, : lengths[utterance]]
        lattice = beam_search.search_utterance(row_splits, arcs, start_state, frames, beams)
        if not lattice.size:
            raise make_link_limit_error()
        lattice_by_utterance[utterance] = lattice

    run_tasks(process_utterance, _sort_by_length(inputs))
    lattices = [lattice_by_utterance[utterance] for utterance in range(len(scores))]
    src, dst, arc_map, frames = torch.from_numpy(np.concatenate(lattices, 1))
    # The last arc of a lattice enters its final state, which has the highest number.
    sizes = torch.tensor([[lattice.shape[1], lattice[1, -1] + 1] for lattice in lattices])
    num_arcs, num_states = sizes.T
    return SearchResult(src, dst, arc_map, frames, num_arcs, num_states)


def _sort_by_length(inputs: IntersectionInputs) -> list[int]:
    """Return the indices of the utterances, longest first."""
    lengths = inputs.lengths.tolist()
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)


def _make_simd_batches(inputs: IntersectionInputs, tropical: bool) -> list[SimdBatch]:
    """Divide the utterances into batches of similar length, of up to `SIMD_WIDTH` each.

    The list is empty if the graph is not shared, if the SIMD kernel would be slower than the log
    domain, or if its trellis would exceed `MAX_TRELLIS_BYTES`.
    """
    graphs = inputs.graphs
    if not graphs.is_shared or not graphs.num_classes:
        return []
    scores = inputs.scores.numpy()
    lengths = inputs.lengths.numpy()
    num_states = int(graphs.num_states[0])
    has_enough_arcs = len(scores) * graphs.num_arcs >= _MIN_SIMD_ARCS_PER_STATE * num_states
    is_large_viterbi = tropical and num_states > _SIMD_VITERBI_STATE_THRESHOLD
    vector_count = int(lengths.max(initial=0)) * (num_states + graphs.num_classes)
    trellis_bytes = inputs.component_count * vector_count * SIMD_WIDTH * scores.itemsize
    if not (has_enough_arcs or is_large_viterbi) or trellis_bytes > MAX_TRELLIS_BYTES:
        return []
    width = choose_simd_width(math.ceil(len(scores) / torch.get_num_threads()))
    max_scores = inputs.max_scores.numpy()
    order = np.array(_sort_by_length(inputs))
    index_groups = (order[start : start + width] for start in range(0, len(order), width))
    return [SimdBatch(scores, max_scores, indices, lengths[indices]) for indices in index_groups]


def _get_arc_range(inputs: IntersectionInputs, utterance: int) -> slice:
    """Return the indices of the arcs that belong to an utterance's graph."""
    graph_index = 0 if inputs.graphs.is_shared else utterance
    return slice(*inputs.graphs.arc_offsets[graph_index : graph_index + 2])


def _get_incoming_arcs(inputs: IntersectionInputs, utterance: int) -> IncomingArcs:
    """Return the arcs of an utterance's graph sorted by destination, from the graphs' cache."""
    graph_index = 0 if inputs.graphs.is_shared else utterance
    return inputs.graphs.get_table(_transpose_graph, graph_index)


def _transpose_graph(graphs: PreparedGraphs, graph_index: int) -> IncomingArcs:
    src, dst, labels, scores = graphs.get_table(_get_host_arc_arrays)
    arcs = slice(graphs.arc_offsets[graph_index], graphs.arc_offsets[graph_index + 1])
    num_states = graphs.num_states[graph_index]
    return make_incoming_arcs(src[arcs], dst[arcs], labels[arcs], scores[arcs], num_states)


def _get_host_arc_arrays(graphs: PreparedGraphs) -> tuple[np.ndarray, ...]:
    """Return numpy views of the arcs. Making them for each of many small graphs would be slow."""
    return graphs.host.get_arc_arrays()
