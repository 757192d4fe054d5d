"""A nearly dense graph, such as a bigram, in the form that `matmul_kernels` multiplies by.

The graph becomes a matrix of transition probabilities between nodes. Its N arc groups are nodes 0
to N - 1. Node N is the boundary: its row leaves the start state, and its column has the final arcs.

The kernel's time is that of reading this matrix once per frame, so the matrix is factored. Two
nodes are partners if their rows are equal outside their own two columns, as are those of a unit
and of the blank after it. Self-loops and transitions between partners are stored as vectors. The
other transitions form the core, which has one row for both partners and no empty row or column.
For a bigram under the CTC or the chain topology, the core is a quarter of the matrix.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.engine.factoring import FactoredGraph

PROBABILITY_FLOOR = 1e-150  # Its square is still a normal float64.
_SIZE_MULTIPLE = 32


class DirectionTables(NamedTuple):
    """The factored matrix for the forward pass, and its transpose for the backward pass.

    The first axis of each tensor is the direction. W is the number of nodes and H is the size of
    the core, both with padding. An index of -1 selects the value 0.

    Attributes:
        core: (2, H, H) the weight from each input of the core to each output.
        input_nodes: (2, 2, H) the two nodes whose values are summed into each input.
        output_indices: (2, W) the output of the core that each node receives.
        partners: (2, W) the partner of each node.
        local_weights: (2, 2, W) float64 weights into each node from itself and from its partner.
    """

    core: Tensor
    input_nodes: Tensor
    output_indices: Tensor
    partners: Tensor
    local_weights: Tensor


class TransitionMatrices(NamedTuple):
    """A graph as transition probabilities between W nodes.

    Attributes:
        tables: the probabilities.
        labels: (W,) the label of each node, or -1 for the boundary and for padding.
        label_one_hot: (W, graph's class count) the same labels as one-hot rows.
        boundary_node: N.
        log_scale: the logarithm of the factor by which all weights were divided.
    """

    tables: DirectionTables
    labels: Tensor
    label_one_hot: Tensor
    boundary_node: int
    log_scale: float


def make_transition_matrices(
    graph: FactoredGraph, num_classes: int, dtype: torch.dtype, device: torch.device
) -> TransitionMatrices | None:
    """Return the matrices of one graph with the core in `dtype`, or None if all weights are 0."""
    log_weights = _compute_log_weights(graph)
    log_scale = float(log_weights.max())
    if log_scale == -np.inf:
        return None
    log_weights -= log_scale
    tables = _factor_matrix(log_weights, dtype)
    labels = _pad_array(graph.group_labels, tables.partners.shape[1:], -1)
    return TransitionMatrices(
        tables=DirectionTables(*(tensor.to(device) for tensor in tables)),
        labels=labels.int().to(device),
        label_one_hot=(labels[:, None] == torch.arange(num_classes)).double().to(device),
        boundary_node=len(graph.group_labels),
        log_scale=log_scale,
    )


def _compute_log_weights(graph: FactoredGraph) -> np.ndarray:
    """Return (N + 1, N + 1) the log-weight from each node to each."""
    # Only the arc groups' destinations and the start state are reachable.
    states, state_rows = np.unique(np.r_[graph.group_dst, 0], return_inverse=True)
    is_reachable = np.isin(graph.arc_src, states)
    arc_rows = np.searchsorted(states, graph.arc_src[is_reachable])
    arc_columns = graph.arc_group_indices[is_reachable]
    log_weights = np.full((len(states), len(state_rows)), -np.inf)
    np.logaddexp.at(log_weights, (arc_rows, arc_columns), graph.arc_scores[is_reachable])
    log_weights[:, -1] = graph.final_scores[states]
    return log_weights[state_rows]


def _find_partners(log_weights: np.ndarray) -> np.ndarray:
    """Return (N + 1,) the partner of each node, or the node itself if it has none."""
    nodes = np.arange(len(log_weights))
    multipliers = np.random.default_rng(0).integers(2**64, size=len(nodes), dtype=np.uint64)
    hashes = log_weights.astype(np.float32).view(np.uint32) * multipliers
    # Element (i, j) becomes the hash of row i without columns i and j.
    np.subtract((hashes.sum(1) - hashes.diagonal())[:, None], hashes, out=hashes)
    has_arc = log_weights > -np.inf
    # Requiring an arc between partners keeps units with equal successors in separate pairs.
    is_candidate = (hashes == hashes.T) & (has_arc | has_arc.T)
    np.fill_diagonal(is_candidate, False)
    partners = np.where(is_candidate.any(1), is_candidate.argmax(1), nodes)
    is_different = log_weights != log_weights[partners]  # Equal hashes are no proof of equality.
    is_different[nodes, nodes] = is_different[nodes, partners] = False
    return np.where((partners[partners] == nodes) & ~is_different.any(1), partners, nodes)


def _factor_matrix(log_weights: np.ndarray, dtype: torch.dtype) -> DirectionTables:
    """Return the tables, on the CPU, of `log_weights` (N + 1, N + 1), which are at most 0."""
    nodes = np.arange(len(log_weights))
    partners = _find_partners(log_weights)
    is_in_core = log_weights > -np.inf
    is_in_core[nodes, nodes] = is_in_core[nodes, partners] = False
    rows = np.flatnonzero(is_in_core.any(1) & (nodes <= partners))
    columns = np.flatnonzero(is_in_core.any(0))
    core_indices = np.ix_(rows, columns)
    core = np.where(is_in_core[core_indices], log_weights[core_indices], -np.inf)
    width = _round_up_size(len(nodes))
    core_size = _round_up_size(max(len(rows), len(columns), 1))
    partners = np.where(partners == nodes, -1, partners)

    def make_direction(
        matrix: np.ndarray,
        core: np.ndarray,
        inputs: np.ndarray,
        outputs: np.ndarray,
        is_upper: bool,
    ) -> DirectionTables:
        """`inputs` and `outputs` are the (2, count) nodes of the core's rows and columns."""
        output_indices = np.full(len(nodes), -1)
        output_indices[outputs[outputs >= 0]] = np.nonzero(outputs >= 0)[1]
        partner_weights = np.where(partners >= 0, matrix[partners, nodes], -np.inf)
        local_weights = _pad_array(np.stack([matrix.diagonal(), partner_weights]), (2, width))
        return DirectionTables(
            core=_exponentiate_weights(_pad_array(core, (core_size, core_size)), dtype, is_upper),
            input_nodes=_pad_array(inputs, (2, core_size), -1).int(),
            output_indices=_pad_array(output_indices, (width,), -1).int(),
            partners=_pad_array(partners, (width,), -1).int(),
            local_weights=_exponentiate_weights(local_weights, torch.float64, is_upper),
        )

    row_nodes = np.stack([rows, partners[rows]])
    column_nodes = np.stack([columns, np.full_like(columns, -1)])
    forward = make_direction(log_weights, core, row_nodes, column_nodes, is_upper=False)
    backward = make_direction(log_weights.T, core.T, column_nodes, row_nodes, is_upper=True)
    return DirectionTables(*(torch.stack(pair) for pair in zip(forward, backward, strict=True)))


def _exponentiate_weights(log_weights: Tensor, dtype: torch.dtype, is_upper: bool) -> Tensor:
    """Return the weights in `dtype`.

    A positive weight below the floor is raised to it if `is_upper`, and otherwise becomes 0.
    """
    floor = max(PROBABILITY_FLOOR, torch.finfo(dtype).tiny)
    weights = log_weights.exp()
    is_below_floor = (weights < floor) & (log_weights > -torch.inf)
    return weights.masked_fill_(is_below_floor, floor if is_upper else 0).to(dtype)


def _round_up_size(size: int) -> int:
    return size + -size % _SIZE_MULTIPLE


def _pad_array(array: np.ndarray, shape: tuple[int, ...], value: float = -np.inf) -> Tensor:
    """Return `array` as a tensor of `shape`, with `value` appended along each axis."""
    padding = [(0, size - old_size) for size, old_size in zip(shape, array.shape, strict=True)]
    return torch.from_numpy(np.pad(array, padding, constant_values=value))
