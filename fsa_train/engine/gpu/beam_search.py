"""The host's side of the GPU beam search. `search_kernels` defines its terms.

The search advances by chunks of `_FRAMES_PER_CHUNK` frames, with one launch per chunk. The host
synchronizes with the device only between chunks: to check for overflow, and to prune.
"""

import torch

from fsa_train.engine.gpu import search_kernels
from fsa_train.engine.gpu.link_chunks import LinkChunk, join_chunks, prune_chunks
from fsa_train.engine.inputs import IntersectionInputs
from fsa_train.engine.search_types import (
    MAX_LINKS,
    BeamOptions,
    SearchResult,
    make_link_limit_error,
    pack_arcs,
)
from fsa_train.jit.triton_launch import launch_kernel

_FRAMES_PER_CHUNK = 32  # `mark_links_within_beam` requires an even number.
# Each utterance has buffers for the candidates of one frame, and for the links of one chunk.
_INITIAL_CANDIDATE_CAPACITY = 4096
_MIN_LINKS_PER_CANDIDATE = 8  # The lowest ratio of the two buffers' capacities.
_GROWTH_FACTOR = 4  # A buffer that overflows grows by this factor.
_PRUNED_CHUNK_COUNT = 3  # The latest chunks, which are pruned after each launch.
_MAX_WARP_COUNT = 16


def run_beam_search(inputs: IntersectionInputs, beams: BeamOptions) -> SearchResult:
    """Search each utterance, as `search_types` specifies.

    Args:
        inputs: the graphs and the scores (B, T, C).
        beams: the beams, and the limits on the number of active states.

    Returns:
        B lattices, none of them empty.

    Raises:
        InputError: if the lattices would exceed `MAX_LINKS` arcs per utterance.
    """
    scores = inputs.scores
    B, T, C = scores.shape
    graph = inputs.graphs.get_table(pack_arcs)
    max_states = int(inputs.graphs.num_states.max())
    token_capacity = min(beams.max_active, max_states)
    block_size = 2048 if token_capacity > 512 else 256
    # The graphs of a stack have no state in common, so their utterances can share one table.
    table_stride = max_states if inputs.graphs.is_shared else 0
    table_size = max(B * table_stride, len(graph.row_splits))
    state_keys = inputs.lengths.new_full((table_size,), search_kernels.EMPTY_KEY.value)

    # Each utterance begins with one token, in the start state.
    token_states = graph.row_splits.new_zeros(B, token_capacity)
    token_states[:, 0] = graph.starts
    token_scores = scores.new_zeros(B, token_capacity, dtype=torch.float32)
    token_counts = graph.row_splits.new_ones(B)

    candidate_capacity = _INITIAL_CANDIDATE_CAPACITY
    link_capacity = _MIN_LINKS_PER_CANDIDATE * candidate_capacity
    chunks: list[LinkChunk] = []
    while True:
        # The kernel updates copies of the tokens, so that a chunk can be searched again.
        next_states = token_states.clone()
        next_scores = token_scores.clone()
        next_counts = token_counts.clone()
        scratch_indices = token_states.new_empty(B, 4, candidate_capacity)
        candidate_scores = token_scores.new_empty(B, candidate_capacity)
        best_keys = state_keys.new_empty(B, candidate_capacity)
        links = token_states.new_empty(B, link_capacity, 4)
        link_splits = state_keys.new_empty(B, _FRAMES_PER_CHUNK + 1)
        launch_kernel(
            search_kernels.search_frames,
            (B,),
            *(graph.row_splits, graph.arcs, scores, inputs.lengths, state_keys),
            *(next_states, next_scores, next_counts),
            *(scratch_indices, candidate_scores, best_keys),
            *(links, link_splits),
            *beams,
            *(_FRAMES_PER_CHUNK * len(chunks), _FRAMES_PER_CHUNK, T, C),
            *(table_stride, token_capacity, candidate_capacity, link_capacity),
            BLOCK=block_size,
            num_warps=min(block_size // 32, _MAX_WARP_COUNT),
        )
        statuses = set(next_counts.tolist())
        if min(statuses) < 0:
            candidate_capacity, link_capacity = _grow_capacities(
                statuses, candidate_capacity, link_capacity
            )
            continue

        token_states, token_scores, token_counts = next_states, next_scores, next_counts
        utterance_offsets = link_capacity * torch.arange(B, device=scores.device)[:, None]
        chunks.append(LinkChunk(links.flatten(0, 1), link_splits + utterance_offsets))
        is_finished = statuses == {search_kernels.FINISHED.value}
        first_pruned = 0 if is_finished else max(0, len(chunks) - _PRUNED_CHUNK_COUNT)
        chunks[first_pruned:] = prune_chunks(
            chunks[first_pruned:], beams.output_beam, token_capacity, block_size
        )
        if sum(len(chunk.links) for chunk in chunks) > B * MAX_LINKS:
            raise make_link_limit_error()
        if is_finished:
            return join_chunks(chunks, token_capacity)


def _grow_capacities(
    statuses: set[int], candidate_capacity: int, link_capacity: int
) -> tuple[int, int]:
    """Return the candidate and link capacities with which to repeat a chunk that overflowed."""
    if search_kernels.CANDIDATE_OVERFLOW.value in statuses:
        candidate_capacity *= _GROWTH_FACTOR
    if search_kernels.LINK_OVERFLOW.value in statuses:
        link_capacity *= _GROWTH_FACTOR
    link_capacity = max(link_capacity, _MIN_LINKS_PER_CANDIDATE * candidate_capacity)
    if link_capacity > _GROWTH_FACTOR * MAX_LINKS:
        raise make_link_limit_error()
    return candidate_capacity, link_capacity
