"""Forward-backward by one matrix product per frame, for a nearly dense graph such as a bigram.

The values are the float64 probabilities of the graph's arc groups, rescaled at each frame. A path
that trails the best by hundreds of nats can underflow, so the two passes bound the error. The
forward pass can only lose probability, so its total is a lower bound. The backward pass keeps its
weights and values above a floor, so nothing underflows and its total is an upper bound. If the two
totals differ by more than rounding, the utterance is outside the underflow bound and gets NaN.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import triton
from torch import Tensor

from fsa_train.engine.factoring import factor_graphs
from fsa_train.engine.gpu import matmul_kernels
from fsa_train.engine.gpu.transition_matrices import TransitionMatrices, make_transition_matrices
from fsa_train.engine.gpu.trellis import split_batch_to_fit
from fsa_train.engine.inputs import IntersectionInputs, PreparedGraphs
from fsa_train.jit.triton_launch import launch_kernel

_RELATIVE_TOLERANCE = 2.0**-44  # The allowance for rounding in a total score.
_MIN_ARC_COUNT = 30_000  # With fewer arcs, the sparse kernel is fast, and it needs no fallback.
_MAX_GROUP_COUNT = 8192
_MAX_ELEMENTS_PER_ARC = 32  # The lowest density of the transition matrix is the reciprocal.
# The float64 values stored per utterance and frame, for each node and for each class.
_VALUES_PER_NODE = 2
_VALUES_PER_CLASS = 3

# With one utterance per program, a batch of 40 would exceed the bandwidth of an H100's L2 cache.
_UTTERANCE_BLOCK = 2
# Each thread reads four consecutive weights of a tile of the core.
_WARP_COUNT = 16
_TILE_SIZE = 4 * 32 * _WARP_COUNT
_MAX_COLUMN_BLOCK = 512
_MAX_NODE_BLOCK = 1024
# Without this, ptxas halves the registers for occupancy, and serializes the loads of the core.
_MAX_REGISTER_COUNT = 128


@dataclass(frozen=True, eq=False)
class MatmulForwardBackward:
    """The `ForwardBackward` by matrix products. It takes no costs, and at least one frame."""

    can_underflow: ClassVar[bool] = True

    transitions: TransitionMatrices

    def fill_results(
        self, inputs: IntersectionInputs, totals: Tensor, gradients: Tensor | None
    ) -> None:
        """See `ForwardBackward.fill_results`."""
        values_per_frame = _VALUES_PER_NODE * len(self.transitions.labels)
        values_per_frame += _VALUES_PER_CLASS * inputs.scores.shape[2]
        for utterances in split_batch_to_fit(inputs.scores, values_per_frame):
            totals[0, utterances] = compute_forward_backward(
                self.transitions,
                inputs.scores[utterances],
                inputs.max_scores[utterances],
                inputs.lengths[utterances],
                None if gradients is None else gradients[0, utterances],
            )


def make_matmul_forward_backward(
    graphs: PreparedGraphs, dtype: torch.dtype
) -> MatmulForwardBackward | None:
    """Return this implementation for scores of `dtype`, or None if it would not be faster."""
    if not graphs.is_shared or len(graphs.src) < _MIN_ARC_COUNT:
        return None
    # Every destination state except the final state has at least one arc group. Counting them
    # rejects a large graph much faster than factoring it would.
    if np.count_nonzero(np.bincount(graphs.host.dst.numpy())) > _MAX_GROUP_COUNT + 1:
        return None
    graph = factor_graphs(graphs, False)
    group_count = len(graph.group_dst)
    if not 0 < group_count <= _MAX_GROUP_COUNT:
        return None
    if group_count**2 > _MAX_ELEMENTS_PER_ARC * len(graph.arc_map):
        return None
    transitions = make_transition_matrices(graph, graphs.num_classes, dtype, graphs.device)
    return None if transitions is None else MatmulForwardBackward(transitions)


def compute_forward_backward(
    transitions: TransitionMatrices,
    scores: Tensor,
    max_scores: Tensor,
    lengths: Tensor,
    posteriors: Tensor | None,
) -> Tensor:
    """Run the forward and the backward pass, in a number of launches that does not depend on T.

    Args:
        transitions: the graph.
        scores: (B, T, C) contiguous log-domain scores, with T > 0.
        max_scores: (B, T) the highest score of each frame, and 0 in padding.
        lengths: (B,) in frames.
        posteriors: (B, T, C) zero-filled output for the frame posteriors, or None.

    Returns:
        (B,) float64 total scores. An utterance that is outside the underflow bound gets NaN, and
        its posteriors are not valid.
    """
    emissions = (scores - max_scores[..., None].double()).exp_()
    trellis, value_sums = _run_passes(transitions, emissions, lengths)
    if posteriors is not None:
        occupancies = trellis[0].mul_(trellis[1]) @ transitions.label_one_hot
        occupancies /= occupancies.sum(2, keepdim=True)
        is_padding = torch.arange(scores.shape[1], device=scores.device) >= lengths[:, None]
        posteriors[..., : occupancies.shape[2]] = occupancies.masked_fill_(is_padding[..., None], 0)

    lower_bound, upper_bound = value_sums.log_().sum(2)
    is_within_bound = upper_bound - lower_bound <= _RELATIVE_TOLERANCE * (1 + upper_bound.abs())
    offsets = (
        max_scores.sum(1, dtype=torch.float64) + transitions.log_scale * (lengths + 1).double()
    )
    return (lower_bound + offsets).where(is_within_bound, torch.nan)


def _run_passes(
    transitions: TransitionMatrices, emissions: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the kernel's `trellis`, uninitialized in padding, and `value_sums`, padded with 1."""
    B, T, C = emissions.shape
    width = len(transitions.labels)
    core_size = transitions.tables.core.shape[1]
    column_block = min(triton.next_power_of_2(core_size), _MAX_COLUMN_BLOCK)
    block_count = triton.cdiv(B, _UTTERANCE_BLOCK)
    vectors = emissions.new_zeros(2, block_count * _UTTERANCE_BLOCK, 2 * (width + core_size))
    vectors[..., transitions.boundary_node].fill_(1)
    trellis = emissions.new_empty(2, B, T, width)
    value_sums = emissions.new_ones(2, B, T + 1)
    launch_kernel(
        matmul_kernels.fill_trellis_by_dense_products,
        (block_count, 2),
        *transitions.tables,
        *(transitions.labels, emissions, lengths, vectors, trellis, value_sums),
        *(transitions.boundary_node, B, T, C),
        WIDTH=width,
        CORE_SIZE=core_size,
        UTTERANCE_BLOCK=_UTTERANCE_BLOCK,
        NODE_BLOCK=min(triton.next_power_of_2(width), _MAX_NODE_BLOCK),
        ROW_BLOCK=math.gcd(_TILE_SIZE // column_block, core_size),
        COLUMN_BLOCK=column_block,
        num_warps=_WARP_COUNT,
        maxnreg=_MAX_REGISTER_COUNT,
    )
    return trellis, value_sums
