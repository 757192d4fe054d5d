"""The memory of a log-domain forward-backward on the GPU.

A trellis holds the forward score (alpha) and the backward score (beta) of every state at every
frame. They are float64 logarithms, which need no rescaling and never underflow. Only differences
between them are exponentiated, in the dtype of the network's scores.

In the expectation semiring each score has a mean cost: the posterior mean of the summed costs of
the partial paths that the score sums over.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fsa_train.engine.inputs import MAX_TRELLIS_BYTES, IntersectionInputs, check_trellis_size

# Triton would compile a kernel again whenever one of these arguments became 1 or a multiple of 16.
# They change with every batch, so kernels list them under `do_not_specialize`.
RUNTIME_SIZE_ARGUMENTS = [
    "cost_offset",
    "first_utterance",
    "graph_stride",
    "B",
    "T",
    "C",
    "graph_count",
    "diagonal_count",
    "max_states",
    "max_groups",
    "max_arcs",
]
_MAX_GRID_SIZE = 65535  # CUDA's limit on the second axis of a grid.


class ArcGroupsByLabel(NamedTuple):
    """The arc groups of G graphs, at most N per graph, sorted by label within each graph.

    A run is a range of consecutive arc groups with the same label. There are R runs in total.

    Attributes:
        run_splits: (G + 1,) the runs of graph g are `run_splits[g]:run_splits[g + 1]`.
        runs: (R, 3) each run's label, its first arc group, and one past its last arc group.
        dst_states: (G, N) the destination state of each arc group.
    """

    run_splits: Tensor
    runs: Tensor
    dst_states: Tensor


class LaunchOffsets(NamedTuple):
    """The scalar kernel arguments that locate a trellis's mean costs, utterances and graphs.

    Attributes:
        cost_offset: the number of elements from each score in the trellis to its mean cost, or 0
            outside the expectation semiring.
        first_utterance: utterance b of the trellis is `first_utterance + b` of the batch.
        graph_stride: utterance i of the batch has graph `i * graph_stride`. It is 0 for a shared
            graph and 1 for a stack.
    """

    cost_offset: int
    first_utterance: int
    graph_stride: int


class Trellis(NamedTuple):
    """The scores of U consecutive utterances, on graphs with at most S states and N arc groups.

    Attributes:
        batch_tensors: the scores (B, T, C), frame costs (B, T, C) and lengths (B,) of the batch.
        state_scores: (directions, U, T + 1, S) the alphas and, with two directions, the betas.
            Row i of either direction is the result of i steps, so the betas are in reverse order.
        group_scores: (U, T + 1, N) the forward score of each arc group at each frame, including
            that frame's score. The last row is scratch space.
        state_costs: the mean costs of `state_scores`, valid only in the expectation semiring.
        launch_offsets: see `LaunchOffsets`.
    """

    batch_tensors: tuple[Tensor, Tensor, Tensor]
    state_scores: Tensor
    group_scores: Tensor
    state_costs: Tensor
    launch_offsets: LaunchOffsets

    @property
    def utterance_count(self) -> int:
        return self.state_scores.shape[1]

    @property
    def grid(self) -> tuple[int, int]:
        """The launch grid with one program for each utterance and direction."""
        return self.utterance_count, len(self.state_scores)


def split_batch_to_fit(scores: Tensor, values_per_frame: int) -> Iterator[slice]:
    """Split a batch into ranges of utterances that each fit the device's memory budget.

    Args:
        scores: (B, T, C) the batch.
        values_per_frame: the number of float64 values stored for each frame of an utterance.

    Returns:
        Consecutive slices of the batch axis, each with at least one utterance.

    Raises:
        InputError: if one utterance needs more than `MAX_TRELLIS_BYTES`.
    """
    B, T, _ = scores.shape
    check_trellis_size(T, values_per_frame)
    bytes_per_utterance = 8 * (T + 1) * values_per_frame
    slice_size = _get_memory_budget(scores.device) // bytes_per_utterance
    slice_size = min(max(1, slice_size), _MAX_GRID_SIZE)
    return (slice(start, min(start + slice_size, B)) for start in range(0, B, slice_size))


def allocate_trellises(
    inputs: IntersectionInputs, direction_count: int, max_states: int, max_groups: int
) -> Iterator[Trellis]:
    """Yield uninitialized trellises that cover the batch, each within the memory budget.

    Args:
        inputs: the batch.
        direction_count: 1 for a forward pass only, or 2 for forward and backward passes.
        max_states, max_groups: the largest numbers of states and arc groups in one graph.
    """
    scores = inputs.scores
    component_count = inputs.component_count
    row_count = scores.shape[1] + 1
    graph_stride = 0 if inputs.graphs.is_shared else 1
    # Kernels take a pointer to the frame costs even when they do not read it.
    frame_costs = scores if inputs.costs is None else inputs.costs
    values_per_frame = component_count * (direction_count * max_states + max_groups)
    for utterances in split_batch_to_fit(scores, values_per_frame):
        utterance_count = utterances.stop - utterances.start
        states_size = direction_count * utterance_count * row_count * max_states
        # An even offset aligns the arc groups' scores to 16 bytes, like the states' scores.
        groups_start = states_size + states_size % 2
        component_size = groups_start + utterance_count * row_count * max_groups
        buffer = scores.new_empty((component_count, component_size), dtype=torch.float64)
        state_values = buffer[:, :states_size].view(
            component_count, direction_count, utterance_count, row_count, max_states
        )
        cost_offset = (component_count - 1) * component_size
        yield Trellis(
            batch_tensors=(scores, frame_costs, inputs.lengths),
            state_scores=state_values[0],
            group_scores=buffer[0, groups_start:].view(utterance_count, row_count, max_groups),
            state_costs=state_values[-1],
            launch_offsets=LaunchOffsets(cost_offset, utterances.start, graph_stride),
        )


def _get_memory_budget(device: torch.device) -> int:
    """Return the number of bytes that one trellis may use on `device`."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 4
    return MAX_TRELLIS_BYTES
