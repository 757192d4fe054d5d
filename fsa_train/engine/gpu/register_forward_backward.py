"""Forward-backward for graphs whose arcs fit one program's registers, such as numerators.

Such graphs are new in every batch, so their tables must be fast to build: they take three counting
sorts, and each emitting arc is treated as an arc group of its own.

A program holds its graph as a tile with one column per state. A column has the state's incoming
arcs in the forward pass, and its outgoing arcs in the backward pass.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fsa_train.common.transfers import upload_tensor
from fsa_train.engine.gpu.forward_backward import LogDomainForwardBackward
from fsa_train.engine.gpu.trellis import RUNTIME_SIZE_ARGUMENTS, ArcGroupsByLabel, Trellis
from fsa_train.engine.inputs import IntersectionInputs, PreparedGraphs
from fsa_train.jit.decorators import compile_kernel
from fsa_train.jit.triton_launch import launch_kernel

# The limit on the number of states times the largest degree, each rounded up to a power of two.
# The expectation semiring has two values per element, so it halves the limit.
_MAX_TILE_SIZE = 4096


@dataclass(frozen=True, eq=False)
class RegisterForwardBackward(LogDomainForwardBackward):
    """The `ForwardBackward` in registers, for G graphs of at most S states, with A arcs in total.

    Attributes:
        row_splits: (2, G, S + 1) where each state's incoming arcs (index 0) and outgoing arcs
            (index 1) start in `arc_map`.
        arc_map: (2 A,) the arcs sorted by destination state, and then again by source state.
        arc_group_indices: (A,) the arc group of each emitting arc, within its graph.
        arc_block, state_block: the rows and the columns of the tile.
    """

    row_splits: Tensor
    arc_map: Tensor
    arc_group_indices: Tensor
    arc_block: int
    state_block: int

    def fill_trellis(
        self, inputs: IntersectionInputs, trellis: Trellis, totals: Tensor | None
    ) -> None:
        """See `LogDomainForwardBackward.fill_trellis`."""
        graphs = inputs.graphs
        graph_count = self.row_splits.shape[1]
        # The kernel takes these two pointers even when it does not use them.
        arc_costs = graphs.scores if graphs.costs is None else graphs.costs
        totals_output = trellis.group_scores if totals is None else totals
        launch_kernel(
            fill_trellis_in_registers,
            trellis.grid,
            *(self.row_splits, self.arc_map, self.arc_group_indices),
            *(graphs.src, graphs.dst, graphs.labels, graphs.scores, arc_costs),
            *trellis.batch_tensors,
            *(trellis.state_scores, trellis.group_scores, totals_output),
            *trellis.launch_offsets,
            *(graph_count, *inputs.scores.shape, self.max_states, self.max_groups),
            TROPICAL=totals is None,
            WITH_COSTS=inputs.costs is not None,
            WITH_ARC_COSTS=graphs.costs is not None,
            ARC_BLOCK=self.arc_block,
            STATE_BLOCK=self.state_block,
            num_warps=min(self.arc_block * self.state_block // 128, 16),
        )


def make_register_forward_backward(
    graphs: PreparedGraphs, component_count: int
) -> RegisterForwardBackward | None:
    """Build the tables of this implementation.

    Args:
        graphs: a shared graph or a stack.
        component_count: 2 in the expectation semiring, and otherwise 1.

    Returns:
        The implementation, or None if any graph is too large for a tile.
    """
    host_table = graphs.get_host_table(make_register_host_table)
    if not host_table:
        return None
    host_buffer, table_slices, max_states, max_arcs, max_degree = host_table
    graph_count = len(graphs.num_states)
    arc_block = triton.next_power_of_2(max(max_degree, 4))
    state_block = triton.next_power_of_2(max(max_states, 64))
    if component_count * arc_block * state_block > _MAX_TILE_SIZE:
        return None

    device_buffer = upload_tensor(host_buffer, graphs.device)
    row_splits, arc_map, arc_group_indices, run_splits, group_dst_states, runs = (
        device_buffer[table_slice] for table_slice in table_slices
    )
    return RegisterForwardBackward(
        max_states=max_states,
        arc_groups=ArcGroupsByLabel(run_splits, runs, group_dst_states.view(graph_count, max_arcs)),
        row_splits=row_splits.view(2, graph_count, max_states + 1),
        arc_map=arc_map,
        arc_group_indices=arc_group_indices,
        arc_block=arc_block,
        state_block=state_block,
    )


def make_register_host_table(graphs: PreparedGraphs) -> tuple[Any, ...]:
    """Sort the arcs of `graphs` on the host.

    Returns:
        An int32 buffer with the outputs of `_sort_arcs`, the slice of each output, and the largest
        state count, arc count and degree. The tuple is empty if a graph is too large for a tile.
    """
    graph_count = len(graphs.num_states)
    arc_count = len(graphs.src)
    max_states = int(graphs.num_states.max(initial=1))
    max_arcs = int(np.diff(graphs.arc_offsets).max(initial=1))
    if max(max_states, max_arcs) > _MAX_TILE_SIZE:
        return ()

    # The tables share one buffer, so that they take one copy to the device.
    table_sizes = [
        2 * graph_count * (max_states + 1),  # row_splits
        2 * arc_count,  # arc_map
        arc_count,  # arc_group_indices
        graph_count + 1,  # run_splits
        graph_count * max_arcs,  # group_dst_states
        3 * min(arc_count, graph_count * graphs.num_classes),  # runs
    ]
    table_slices = []
    buffer_size = 0
    for size in table_sizes:
        table_slices.append(slice(buffer_size, buffer_size + size))
        buffer_size += size + 4 - size % 4  # Each table starts at a multiple of 16 bytes.
    host_buffer = np.zeros(buffer_size, np.int32)
    src, dst, labels, _ = graphs.host.get_arc_arrays()
    max_degree = _sort_arcs(
        *(src, dst, labels, graphs.arc_offsets, graphs.num_classes, max_states, max_arcs),
        *(host_buffer[table_slice] for table_slice in table_slices),
    )
    return torch.from_numpy(host_buffer), table_slices, max_states, max_arcs, max_degree


@compile_kernel
def _sort_arcs(
    src: np.ndarray,
    dst: np.ndarray,
    labels: np.ndarray,
    arc_offsets: np.ndarray,
    num_classes: int,
    max_states: int,
    max_arcs: int,
    row_splits: np.ndarray,
    arc_map: np.ndarray,
    arc_group_indices: np.ndarray,
    run_splits: np.ndarray,
    group_dst_states: np.ndarray,
    runs: np.ndarray,
) -> int:
    """Counting-sort each graph's arcs by destination state, by source state and by label.

    Args:
        src, dst, labels: (A,) the arcs, with states numbered within each graph.
        arc_offsets: (G + 1,) the first arc of each graph.
        num_classes: one more than the highest label.
        max_states, max_arcs: the largest numbers of states and arcs in one graph.
        row_splits, arc_map, arc_group_indices: flat outputs; see `RegisterForwardBackward`.
        run_splits, group_dst_states, runs: flat outputs; see `ArcGroupsByLabel`.

    Returns:
        The largest in-degree or out-degree of any state.
    """
    graph_count = len(arc_offsets) - 1
    max_degree = 0
    run = 0
    # In each sort, a key's cursor first counts its arcs, and then is its next output index.
    cursors = np.empty(max(max_states, num_classes), np.int64)
    for graph in range(graph_count):
        graph_arcs = range(arc_offsets[graph], arc_offsets[graph + 1])
        for direction, states in enumerate((dst, src)):
            splits = row_splits[(direction * graph_count + graph) * (max_states + 1) :]
            cursors[:] = 0
            for arc in graph_arcs:
                cursors[states[arc]] += 1
            splits[0] = direction * len(src) + arc_offsets[graph]
            for state in range(max_states):
                max_degree = max(max_degree, cursors[state])
                splits[state + 1] = splits[state] + cursors[state]
                cursors[state] = splits[state]
            for arc in graph_arcs:
                arc_map[cursors[states[arc]]] = arc
                cursors[states[arc]] += 1

        cursors[:] = 0
        for arc in graph_arcs:
            if labels[arc] >= 0:
                cursors[labels[arc]] += 1
        run_start = 0
        for label in range(num_classes):
            if cursors[label]:
                run_end = run_start + cursors[label]
                runs[3 * run] = label
                runs[3 * run + 1] = run_start
                runs[3 * run + 2] = run_end
                cursors[label] = run_start
                run_start = run_end
                run += 1
        run_splits[graph + 1] = run
        for arc in graph_arcs:
            if labels[arc] >= 0:
                arc_group_indices[arc] = cursors[labels[arc]]
                group_dst_states[graph * max_arcs + arc_group_indices[arc]] = dst[arc]
                cursors[labels[arc]] += 1
    return max_degree


@triton.jit
def _reduce_columns(
    terms: tl.tensor,
    costs: tl.tensor,
    compute_dtype: tl.constexpr,
    TROPICAL: tl.constexpr,
    ARC_BLOCK: tl.constexpr,
) -> tl.tuple:
    """Reduce each state's column of the tile.

    Args:
        terms, costs: (ARC_BLOCK * STATE_BLOCK,) the flattened tile of scores, and their costs.
        compute_dtype: the dtype of the exponentials.
        TROPICAL: whether to take the maximum instead of the log-sum-exp.
        ARC_BLOCK: the number of rows in the tile.

    Returns:
        (STATE_BLOCK,) the reduced terms, and the mean of the costs under the terms' softmax.
    """
    terms = tl.reshape(terms, [ARC_BLOCK, terms.numel // ARC_BLOCK])
    costs = tl.reshape(costs, terms.shape)
    score = tl.max(terms, 0)
    shift = tl.where(score > float("-inf"), score, 0.0)
    weights = tl.exp((terms - shift[None, :]).to(compute_dtype))
    # The weights sum to at least 1, or to 0 for a state with no path, which the clamps handle.
    if not TROPICAL:
        score += tl.log(tl.maximum(tl.sum(weights, 0), 1.0)).to(tl.float64)
    cost_sum = tl.sum(tl.where(weights > 0, weights * costs, 0.0), 0)
    return score, cost_sum / tl.maximum(tl.sum(weights.to(tl.float64), 0), 0.5)


@triton.jit(do_not_specialize=RUNTIME_SIZE_ARGUMENTS)
def fill_trellis_in_registers(
    row_splits: tl.tensor,
    arc_map: tl.tensor,
    arc_group_indices: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    labels: tl.tensor,
    arc_scores: tl.tensor,
    arc_costs: tl.tensor,
    scores: tl.tensor,
    frame_costs: tl.tensor,
    lengths: tl.tensor,
    state_scores: tl.tensor,
    group_scores: tl.tensor,
    totals: tl.tensor,
    cost_offset: tl.int64,
    first_utterance: tl.int32,
    graph_stride: tl.int32,
    graph_count: tl.int32,
    B: tl.int32,
    T: tl.int32,
    C: tl.int32,
    max_states: tl.int32,
    max_groups: tl.int32,
    TROPICAL: tl.constexpr,
    WITH_COSTS: tl.constexpr,
    WITH_ARC_COSTS: tl.constexpr,
    ARC_BLOCK: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
) -> None:
    """Run one pass over all frames of one utterance. The grid is (utterances, directions).

    With w(a, t) = arc_scores[a] + scores[t, label(a)], and a ranging over emitting arcs:

        alpha[t + 1, s] = logsumexp over a into s of alpha[t, src(a)] + w(a, t)
        beta[t, s] = logsumexp over a out of s of beta[t + 1, dst(a)] + w(a, t)

    alpha[0] is 0 at the start state and -inf elsewhere. beta[length] sums each state's final arcs.

    Args:
        row_splits, arc_map, arc_group_indices: see `RegisterForwardBackward`.
        src, dst, labels, arc_scores, arc_costs: (A,) the arcs.
        scores, frame_costs: (B, T, C).
        lengths: (B,) in frames.
        state_scores, group_scores: outputs; see `Trellis`.
        totals: (K, B) output for the total scores and any expected costs, unless TROPICAL.
        cost_offset, first_utterance, graph_stride: see `LaunchOffsets`.
        graph_count, max_states, max_groups: G, S and N.
        TROPICAL: whether the maximum replaces logsumexp.
        WITH_COSTS: whether to compute a mean cost with each score.
        WITH_ARC_COSTS: whether to read `arc_costs`.
        ARC_BLOCK, STATE_BLOCK: the rows and the columns of the tile.
    """
    b = tl.program_id(0).to(tl.int64)
    is_backward = tl.program_id(1) == 1
    graph = (first_utterance + b) * graph_stride
    length = tl.load(lengths + first_utterance + b)
    state_scores += (tl.program_id(1) * tl.num_programs(0) + b) * (T + 1) * max_states
    group_scores += b * (T + 1) * max_groups
    compute_dtype = scores.dtype.element_ty
    state = tl.arange(0, STATE_BLOCK)

    # Load the tile. It is kept flat, so that one thread holds all the arcs of a state.
    element = tl.arange(0, ARC_BLOCK * STATE_BLOCK)
    column = element % STATE_BLOCK
    row_splits += (tl.program_id(1) * graph_count + graph) * (max_states + 1) + column
    index = tl.load(row_splits, column < max_states, 0) + element // STATE_BLOCK
    arc_mask = index < tl.load(row_splits + 1, column < max_states, 0)
    arc = tl.load(arc_map + index, arc_mask, 0)
    neighbor = tl.where(
        is_backward, tl.load(dst + arc, arc_mask, 0), tl.load(src + arc, arc_mask, 0)
    )
    label = tl.load(labels + arc, arc_mask, 0)
    group = tl.load(arc_group_indices + arc, arc_mask, 0)
    is_emitting = arc_mask & (label >= 0)
    is_final = arc_mask & (label < 0)
    arc_score = tl.load(arc_scores + arc, arc_mask, 0.0).to(tl.float64)
    arc_cost = tl.zeros([ARC_BLOCK * STATE_BLOCK], tl.float64)
    if WITH_ARC_COSTS:
        arc_cost += tl.load(arc_costs + arc, arc_mask, 0.0)

    # Row 0 of the trellis.
    final_terms = tl.where(is_final, arc_score, float("-inf"))
    score, mean_cost = _reduce_columns(final_terms, arc_cost, compute_dtype, TROPICAL, ARC_BLOCK)
    score = tl.where(is_backward, score, tl.where(state == 0, 0.0, float("-inf")))
    tl.store(state_scores + state, score, state < max_states)
    if WITH_COSTS:
        tl.store(
            state_scores + cost_offset + state,
            tl.where(is_backward, mean_cost, 0.0),
            state < max_states,
        )

    # Only posteriors need the arc groups' scores, so only the forward pass of a launch with both
    # directions stores them.
    group_mask = tl.where(is_emitting, tl.program_id(1) + 1, 2) < tl.num_programs(1)
    step = 0 * length
    while step < length:
        tl.debug_barrier()  # A step reads what other threads wrote in the previous step.
        frame_offset = (
            (first_utterance + b) * T + tl.where(is_backward, length - 1 - step, step)
        ) * C
        terms = tl.load(state_scores + neighbor, is_emitting, float("-inf")) + arc_score
        terms += tl.load(scores + frame_offset + label, is_emitting, 0.0).to(tl.float64)
        path_cost = arc_cost
        if WITH_COSTS:
            path_cost += tl.load(state_scores + cost_offset + neighbor, is_emitting, 0.0)
            path_cost += tl.load(frame_costs + frame_offset + label, is_emitting, 0.0)
            tl.store(group_scores + cost_offset + step * max_groups + group, path_cost, group_mask)
        tl.store(group_scores + step * max_groups + group, terms, group_mask)
        score, mean_cost = _reduce_columns(terms, path_cost, compute_dtype, TROPICAL, ARC_BLOCK)
        state_scores += max_states
        tl.store(state_scores + state, score, state < max_states)
        if WITH_COSTS:
            tl.store(state_scores + cost_offset + state, mean_cost, state < max_states)
        step += 1

    if not TROPICAL:
        tl.debug_barrier()
        terms = tl.load(state_scores + neighbor, is_final, float("-inf")) + arc_score
        if WITH_COSTS:
            arc_cost += tl.load(state_scores + cost_offset + neighbor, is_final, 0.0)
        # Only the final state's column has any terms, so a maximum and a sum select its results.
        score, mean_cost = _reduce_columns(terms, arc_cost, compute_dtype, TROPICAL, ARC_BLOCK)
        tl.store(totals + first_utterance + b, tl.max(score, 0), tl.program_id(1) == 0)
        if WITH_COSTS:
            tl.store(totals + B + first_utterance + b, tl.sum(mean_cost, 0), tl.program_id(1) == 0)
