"""Forward-backward for graphs of any size, as sparse matrices that the host builds once per Fsa.

A frame takes two matrix-vector products in the semiring: from states to arc groups, after which
the frame's scores are added, and from arc groups back to states. `sparse_kernels` has the kernel.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.transfers import upload_tensor
from fsa_train.engine.factoring import FactoredGraph, compute_positions_in_rows, factor_graphs
from fsa_train.engine.gpu.forward_backward import LogDomainForwardBackward
from fsa_train.engine.gpu.sparse_kernels import UNROLL_FACTOR, fill_trellis_by_sparse_products
from fsa_train.engine.gpu.trellis import ArcGroupsByLabel, Trellis
from fsa_train.engine.inputs import IntersectionInputs, PreparedGraphs
from fsa_train.fsa.ragged import compute_host_row_splits
from fsa_train.jit.triton_launch import launch_kernel


class SparseMatrices(NamedTuple):
    """Four sparse matrices for each of G graphs, with R rows and E entries in total.

    Matrix `k * G + g` belongs to graph g. The forward pass maps states to arc groups (k = 0) and
    arc groups to states (k = 1), and the backward pass does the same with k = 2 and k = 3.

    The format is jagged diagonal storage: a matrix's rows are sorted by decreasing length, and
    diagonal j holds entry j of every row that has one. Adjacent threads therefore read adjacent
    addresses, and there is no padding.

    Attributes:
        row_offsets: (4 G + 1,) the first row of each matrix.
        row_outputs: (R,) the arc group or state that each row computes.
        row_lengths: (R,) the number of entries in each row.
        row_labels, row_costs: (R,) the label and the cost of an arc group's row; 0 for a state's.
        diagonal_offsets: (4 G, D) the first entry of each of a matrix's D diagonals.
        columns: (E,) the state or arc group that each entry reads.
        weights: (E,) the score that each entry adds.
    """

    row_offsets: Tensor
    row_outputs: Tensor
    row_lengths: Tensor
    row_labels: Tensor
    row_costs: Tensor
    diagonal_offsets: Tensor
    columns: Tensor
    weights: Tensor


@dataclass(frozen=True, eq=False)
class SparseForwardBackward(LogDomainForwardBackward):
    """The `ForwardBackward` by sparse matrices, for G graphs of at most S states.

    Attributes:
        matrices: see `SparseMatrices`.
        initial_values: (4, G, S) the scores that start the forward and the backward pass, followed
            by their mean costs.
    """

    matrices: SparseMatrices
    initial_values: Tensor

    def fill_trellis(
        self, inputs: IntersectionInputs, trellis: Trellis, totals: Tensor | None
    ) -> None:
        """See `LogDomainForwardBackward.fill_trellis`."""
        _, T, C = inputs.scores.shape
        graph_count = self.initial_values.shape[1]
        diagonal_count = self.matrices.diagonal_offsets.shape[1]
        row_block = 1024 if max(self.max_states, self.max_groups) > 512 else 256
        launch_kernel(
            fill_trellis_by_sparse_products,
            trellis.grid,
            *(*self.matrices, self.initial_values),
            *trellis.batch_tensors,
            *(trellis.state_scores, trellis.group_scores),
            *trellis.launch_offsets,
            *(graph_count, diagonal_count, T, C, self.max_states, self.max_groups),
            TROPICAL=totals is None,
            WITH_COSTS=inputs.costs is not None,
            ROW_BLOCK=row_block,
            # One thread per row, or half as many with costs, as each then needs more registers.
            num_warps=row_block // 32 // inputs.component_count,
        )
        if totals is not None:
            self._fill_totals(inputs, trellis, totals)

    def _fill_totals(self, inputs: IntersectionInputs, trellis: Trellis, totals: Tensor) -> None:
        """Combine the last alphas of `trellis` with the final arcs, and write `totals` (K, B)."""
        first_utterance = trellis.launch_offsets.first_utterance
        utterances = slice(first_utterance, first_utterance + trellis.utterance_count)
        initial_values = self.initial_values
        if not inputs.graphs.is_shared:
            initial_values = initial_values[:, utterances]
        _, final_scores, _, final_costs = initial_values
        trellis_indices = torch.arange(trellis.utterance_count, device=totals.device)
        last_rows = 0, trellis_indices, inputs.lengths[utterances]
        path_scores = trellis.state_scores[last_rows] + final_scores
        # The columns beyond a graph's own states are uninitialized, and may hold NaN.
        path_scores = path_scores.where(final_scores > -torch.inf, -torch.inf)
        totals[0, utterances] = path_scores.logsumexp(1)
        if inputs.costs is not None:
            weighted_costs = path_scores.softmax(1) * (trellis.state_costs[last_rows] + final_costs)
            totals[1, utterances] = weighted_costs.where(path_scores > -torch.inf, 0).sum(1)


class _Numbering(NamedTuple):
    """The numbering, within each graph, of a `FactoredGraph`'s states or of its arc groups.

    Attributes:
        graph_indices: the graph of each item.
        local_indices: the index of each item within that graph.
    """

    graph_indices: np.ndarray
    local_indices: np.ndarray


def make_sparse_forward_backward(
    graphs: PreparedGraphs, merge_states: bool
) -> SparseForwardBackward:
    """Build the tables of this implementation.

    Args:
        graphs: a shared graph or a stack.
        merge_states: whether to merge equivalent states; see `factor_graphs`.

    Returns:
        The implementation, with its tables on the graphs' device.
    """
    factored = factor_graphs(graphs, merge_states)
    device = graphs.scores.device
    graph_count = len(graphs.num_states)
    state_counts = np.diff(factored.state_offsets)
    group_counts = np.diff(factored.group_offsets)
    state_graphs = np.repeat(np.arange(graph_count), state_counts)
    group_graphs = np.repeat(np.arange(graph_count), group_counts)
    local_states = np.arange(len(state_graphs)) - factored.state_offsets[state_graphs]

    # Within a graph, the arc groups are numbered in order of label.
    sort_keys = group_graphs * graphs.num_classes + factored.group_labels
    label_order = np.argsort(sort_keys, kind="stable")
    local_groups = np.empty_like(label_order)
    local_groups[label_order] = np.arange(len(label_order)) - factored.group_offsets[group_graphs]
    _, run_starts, run_lengths = np.unique(
        sort_keys[label_order], return_index=True, return_counts=True
    )
    first_groups = label_order[run_starts]
    run_splits = np.searchsorted(group_graphs[first_groups], np.arange(graph_count + 1))
    local_starts = local_groups[first_groups]
    runs = np.stack(
        [factored.group_labels[first_groups], local_starts, local_starts + run_lengths], 1
    )
    group_dst_states = np.zeros((graph_count, group_counts.max(initial=1)), np.int64)
    group_dst_states[group_graphs, local_groups] = local_states[factored.group_dst]

    max_states = int(state_counts.max(initial=1))
    initial_values = np.zeros((4, graph_count, max_states))
    initial_values[:2] = -np.inf
    initial_values[0, :, 0] = 0
    initial_values[1, state_graphs, local_states] = factored.final_scores
    initial_values[3, state_graphs, local_states] = factored.final_costs

    states = _Numbering(state_graphs, local_states)
    groups = _Numbering(group_graphs, local_groups)
    return SparseForwardBackward(
        max_states=max_states,
        arc_groups=ArcGroupsByLabel(
            run_splits=_copy_to_device(run_splits, device),
            runs=_copy_to_device(runs, device),
            dst_states=_copy_to_device(group_dst_states, device),
        ),
        matrices=_make_matrices(graphs, factored, states, groups),
        initial_values=_copy_to_device(initial_values, device, torch.float64),
    )


def _make_matrices(
    graphs: PreparedGraphs, factored: FactoredGraph, states: _Numbering, groups: _Numbering
) -> SparseMatrices:
    graph_count = len(graphs.num_states)
    matrix_count = 4 * graph_count
    local_states = states.local_indices
    local_groups = groups.local_indices
    state_count = len(local_states)
    group_count = len(local_groups)

    # First list the entries as (row, column, weight). The unsorted rows are all the arc groups and
    # all the states for the forward pass, and then both again for the backward pass.
    first_rows = compute_host_row_splits([group_count, state_count, group_count])
    zero_weights = np.zeros(group_count)
    arc_groups = factored.arc_group_indices
    entries = [
        (first_rows[0] + arc_groups, local_states[factored.arc_src], factored.arc_scores),
        (first_rows[1] + factored.group_dst, local_groups, zero_weights),
        (first_rows[2] + np.arange(group_count), local_states[factored.group_dst], zero_weights),
        (first_rows[3] + factored.arc_src, local_groups[arc_groups], factored.arc_scores),
    ]
    rows, columns, weights = map(np.concatenate, zip(*entries, strict=True))
    row_graphs = [groups.graph_indices, states.graph_indices] * 2
    row_matrices = np.concatenate([k * graph_count + row_graphs[k] for k in range(4)])
    row_offsets = compute_host_row_splits(np.bincount(row_matrices, minlength=matrix_count))
    row_lengths = np.bincount(rows, minlength=len(row_matrices))

    # Sort each matrix's rows by decreasing length. The kernel's unrolled loop reads the offsets of
    # a few diagonals past the longest row.
    diagonal_count = int(row_lengths.max(initial=0)) + UNROLL_FACTOR
    row_order = np.argsort(row_matrices * diagonal_count - row_lengths, kind="stable")
    row_ranks = np.empty_like(row_order)
    row_ranks[row_order] = np.arange(len(row_order)) - row_offsets[row_matrices]

    # Sort the entries by diagonal, and within a diagonal by the rank of their row.
    diagonals = row_matrices[rows] * diagonal_count + compute_positions_in_rows(rows, row_lengths)
    diagonal_lengths = np.bincount(diagonals, minlength=matrix_count * diagonal_count)
    diagonal_offsets = compute_host_row_splits(diagonal_lengths)[:-1]
    entry_order = np.empty_like(rows)
    entry_order[diagonal_offsets[diagonals] + row_ranks[rows]] = np.arange(len(rows))

    def sort_row_values(group_values: np.ndarray, state_values: np.ndarray) -> np.ndarray:
        return np.concatenate([group_values, state_values] * 2)[row_order]

    device = graphs.scores.device
    state_zeros = np.zeros_like(local_states)
    row_costs = sort_row_values(factored.group_costs, state_zeros)
    return SparseMatrices(
        row_offsets=_copy_to_device(row_offsets, device),
        row_outputs=_copy_to_device(sort_row_values(local_groups, local_states), device),
        row_lengths=_copy_to_device(row_lengths[row_order], device),
        row_labels=_copy_to_device(sort_row_values(factored.group_labels, state_zeros), device),
        row_costs=_copy_to_device(row_costs, device, torch.float64),
        diagonal_offsets=_copy_to_device(
            diagonal_offsets.reshape(matrix_count, diagonal_count), device
        ),
        columns=_copy_to_device(columns[entry_order], device),
        weights=_copy_to_device(weights[entry_order], device, graphs.scores.dtype),
    )


def _copy_to_device(
    array: np.ndarray, device: torch.device, dtype: torch.dtype = torch.int32
) -> Tensor:
    return upload_tensor(torch.from_numpy(array).to(dtype), device)
