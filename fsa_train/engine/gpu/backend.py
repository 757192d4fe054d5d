"""The GPU back end. It provides the functions of `engine.backends.Backend`.

Forward-backward runs on the first of three implementations that accepts the inputs: matrix
products for a large and nearly dense shared graph, registers for small graphs, and sparse matrices
for any graph.
"""

import dataclasses

import numpy as np
import torch
import triton
from torch import Tensor

from fsa_train.common.transfers import upload_tensor
from fsa_train.engine.fallbacks import record_utterances
from fsa_train.engine.gpu import trellis_kernels
from fsa_train.engine.gpu.acyclic import backpropagate_state_scores, compute_state_scores
from fsa_train.engine.gpu.beam_search import run_beam_search
from fsa_train.engine.gpu.forward_backward import ForwardBackward, LogDomainForwardBackward
from fsa_train.engine.gpu.matmul_forward_backward import make_matmul_forward_backward
from fsa_train.engine.gpu.register_forward_backward import (
    make_register_forward_backward,
    make_register_host_table,
)
from fsa_train.engine.gpu.sparse_forward_backward import make_sparse_forward_backward
from fsa_train.engine.inputs import IntersectionInputs, PreparedGraphs
from fsa_train.fsa.ragged import compute_host_row_splits
from fsa_train.jit.triton_launch import launch_kernel

__all__ = [
    "backpropagate_state_scores",
    "build_host_tables",
    "compute_arc_gradients",
    "compute_forward_backward",
    "compute_state_scores",
    "find_best_path_arcs",
    "run_beam_search",
]

_ARC_BLOCK = 128  # The number of arcs that a program processes at once.


def compute_forward_backward(
    inputs: IntersectionInputs, with_posteriors: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute each utterance's total score and, if `inputs` has costs, its expected cost.

    Args:
        inputs: the graphs and the scores (B, T, C).
        with_posteriors: whether to compute the gradients too.

    Returns:
        The totals (K, B) in float64, and their gradients (K, B, T, C) with respect to the scores,
        or None. Component 0 of the gradients is the frame posteriors.
    """
    implementation = _choose_implementation(inputs)
    totals, gradients = _run_implementation(implementation, inputs, with_posteriors)
    if not implementation.can_underflow:
        return totals, gradients

    record_utterances("attempted", len(inputs.scores))
    needs_fallback = totals[0].isnan()
    record_utterances("log domain", needs_fallback.sum())
    # Selecting those utterances would take a host read, so the others get a length of 0 instead.
    fallback_inputs = dataclasses.replace(inputs, lengths=inputs.lengths.where(needs_fallback, 0))
    fallback = _choose_log_domain_implementation(fallback_inputs, merge_states=True)
    fallback_totals, fallback_gradients = _run_implementation(
        fallback, fallback_inputs, with_posteriors
    )
    if gradients is not None and fallback_gradients is not None:
        torch.where(needs_fallback[:, None, None], fallback_gradients, gradients, out=gradients)
    return fallback_totals.where(needs_fallback, totals), gradients


def build_host_tables(graphs: PreparedGraphs) -> None:
    """Build the host tables of forward-backward in registers and of best paths."""
    graphs.get_host_table(make_register_host_table)
    graphs.get_host_table(_sort_incoming_arcs)


def compute_arc_gradients(inputs: IntersectionInputs, grad_output: Tensor) -> Tensor:
    """Backpropagate to the arcs' scores from the total scores, or from any expected costs.

    Args:
        inputs: the graphs, with A arcs in total, and the scores (B, T, C).
        grad_output: (B,) float64 gradient with respect to the last component of the totals.

    Returns:
        (A,) the gradient with respect to the arcs' scores.
    """
    graphs = inputs.graphs
    device = inputs.scores.device
    B, T, C = inputs.scores.shape
    arc_counts = np.diff(graphs.arc_offsets)
    max_arcs = int(arc_counts.max(initial=1))
    totals = grad_output.new_empty(inputs.component_count, B)
    gradients = grad_output.new_zeros(B, max_arcs)
    arc_offsets = upload_tensor(graphs.arc_offsets, device)
    arc_costs = grad_output.new_zeros(len(graphs.src)) if graphs.costs is None else graphs.costs
    implementation = _choose_log_domain_implementation(inputs, merge_states=False)
    for trellis in implementation.compute_trellises(inputs, totals, direction_count=2):
        alphas, betas = trellis.state_scores
        launch_kernel(
            trellis_kernels.accumulate_arc_gradients,
            (triton.cdiv(max_arcs, _ARC_BLOCK), trellis.utterance_count),
            *(arc_offsets, graphs.src, graphs.dst, graphs.labels, graphs.scores, arc_costs),
            *trellis.batch_tensors,
            *(totals[0], totals[-1], alphas, betas, gradients),
            *trellis.launch_offsets,
            *(T, C, implementation.max_states, max_arcs),
            WITH_COSTS=inputs.costs is not None,
            ARC_BLOCK=_ARC_BLOCK,
        )
    gradients *= grad_output[:, None]
    if graphs.is_shared:
        return gradients.sum(0)[: arc_counts[0]]
    unpadded_indices = np.flatnonzero(np.arange(max_arcs) < arc_counts[:, None])
    return gradients.flatten()[upload_tensor(unpadded_indices, device)]


def find_best_path_arcs(inputs: IntersectionInputs) -> Tensor:
    """Return (B, T + 1) the arcs of each best path, including its final arc, padded with -1."""
    graphs = inputs.graphs
    B, T, C = inputs.scores.shape
    paths = inputs.scores.new_full((B, T + 1), -1, dtype=torch.int64)
    implementation = _choose_log_domain_implementation(inputs, merge_states=False)
    for trellis in implementation.compute_trellises(inputs, totals=None, direction_count=1):
        launch_kernel(
            trellis_kernels.trace_best_paths,
            (trellis.utterance_count,),
            *graphs.get_table(_upload_incoming_arcs),
            *(graphs.src, graphs.labels, graphs.scores),
            *(inputs.scores, inputs.lengths, trellis.state_scores, paths),
            *(trellis.launch_offsets.first_utterance, trellis.launch_offsets.graph_stride),
            *(T, C, implementation.max_states),
            ARC_BLOCK=_ARC_BLOCK,
        )
    return paths


def _choose_implementation(inputs: IntersectionInputs) -> ForwardBackward:
    """Return the fastest implementation of totals and frame posteriors that accepts `inputs`."""
    if inputs.costs is None and inputs.scores.numel() > 0:
        implementation = inputs.graphs.get_table(make_matmul_forward_backward, inputs.scores.dtype)
        if implementation is not None:
            return implementation
    return _choose_log_domain_implementation(inputs, merge_states=True)


def _choose_log_domain_implementation(
    inputs: IntersectionInputs, merge_states: bool
) -> LogDomainForwardBackward:
    """Return the register implementation if the graphs fit it, and otherwise the sparse one.

    `merge_states` allows equivalent states to be merged. That renumbers the trellis's states, so
    it must be False wherever the trellis is indexed by the graph's own arcs.
    """
    implementation = inputs.graphs.get_table(make_register_forward_backward, inputs.component_count)
    if implementation is not None:
        return implementation
    return inputs.graphs.get_table(make_sparse_forward_backward, merge_states)


def _run_implementation(
    implementation: ForwardBackward, inputs: IntersectionInputs, with_posteriors: bool
) -> tuple[Tensor, Tensor | None]:
    scores = inputs.scores
    totals = scores.new_empty(inputs.component_count, len(scores), dtype=torch.float64)
    gradients = scores.new_zeros(inputs.component_count, *scores.shape) if with_posteriors else None
    implementation.fill_results(inputs, totals, gradients)
    return totals, gradients


def _upload_incoming_arcs(graphs: PreparedGraphs) -> list[Tensor]:
    host_table = graphs.get_host_table(_sort_incoming_arcs)
    return [upload_tensor(tensor, graphs.device) for tensor in host_table]


def _sort_incoming_arcs(graphs: PreparedGraphs) -> tuple[Tensor, ...]:
    """Return the `state_offsets`, `row_splits` and `arc_map` that `trace_best_paths` takes."""
    state_offsets = compute_host_row_splits(graphs.num_states)
    shifts = np.repeat(state_offsets[:-1], np.diff(graphs.arc_offsets))
    dst_states = graphs.host.dst.numpy() + shifts
    row_splits = compute_host_row_splits(np.bincount(dst_states, minlength=state_offsets[-1]))
    arc_map = np.argsort(dst_states, kind="stable")
    arrays = state_offsets, row_splits, arc_map
    return tuple(torch.from_numpy(array).int() for array in arrays)
