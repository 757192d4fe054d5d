"""Pruning the links of the GPU beam search, and joining them into lattices.

`search_kernels` defines tokens, links and a link's extra cost. A token's extra cost is how far the
best path through it trails the best path into whichever of the latest tokens it reaches.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsa_train.engine.search_types import SearchResult
from fsa_train.fsa.ragged import compute_row_splits
from fsa_train.jit.triton_launch import launch_kernel


class LinkChunk(NamedTuple):
    """The L links of F consecutive frames of B utterances.

    Attributes:
        links: (L, 4) int32 source token, destination token, graph arc, and the bits of the float32
            extra cost.
        link_splits: (B, F + 1) frame k of utterance b has the links from `link_splits[b, k]` up to
            `link_splits[b, k + 1]`.
    """

    links: Tensor
    link_splits: Tensor


def prune_chunks(
    chunks: list[LinkChunk], beam: float, token_capacity: int, block_size: int
) -> list[LinkChunk]:
    """Keep the links that lie within `beam` of the best path into one of the latest tokens.

    Args:
        chunks: consecutive chunks that end with the latest one.
        beam: the output beam, in nats.
        token_capacity: the largest number of tokens in one frame.
        block_size: the number of links that a program processes at once.

    Returns:
        The pruned chunks, in the same order. Tokens keep their numbers.
    """
    B, split_count = chunks[0].link_splits.shape
    frame_count = split_count - 1
    token_extra_costs = chunks[0].links.new_zeros(B, 2, token_capacity)
    pruned_chunks = []
    for links, link_splits in reversed(chunks):
        keep_mask = links.new_zeros(len(links), dtype=torch.bool)
        launch_kernel(
            mark_links_within_beam,
            (B,),
            *(links, link_splits, token_extra_costs, keep_mask),
            *(beam, frame_count, token_capacity),
            BLOCK=block_size,
        )
        indices = keep_mask.nonzero()[:, 0]
        pruned_chunks.append(LinkChunk(links[indices], torch.searchsorted(indices, link_splits)))
    return pruned_chunks[::-1]


def join_chunks(chunks: list[LinkChunk], token_capacity: int) -> SearchResult:
    """Sort all the links by utterance and frame, and number their tokens as lattice states.

    Args:
        chunks: every chunk of a finished search, pruned.
        token_capacity: the largest number of tokens in one frame.

    Returns:
        One lattice per utterance.
    """
    link_counts = torch.stack([chunk.link_splits.diff() for chunk in chunks])
    chunk_count, B, frames_per_chunk = link_counts.shape
    device = link_counts.device
    # A step identifies an utterance and a frame: it is `b * step_count + t`.
    step_count = chunk_count * frames_per_chunk + 1
    steps = torch.arange(B * step_count, device=device).view(B, step_count)
    chunk_steps = steps[:, :-1].unflatten(1, (-1, frames_per_chunk)).transpose(0, 1)
    link_steps = chunk_steps.flatten().repeat_interleave(link_counts.flatten())
    link_steps, order = link_steps.sort(stable=True)
    src, dst, arcs, _ = torch.cat([chunk.links for chunk in chunks])[order].T

    # Give each token an id that is unique in the batch. After pruning, each remaining token is the
    # source of a link, except the final one, which is the destination of the lattice's last link.
    src = link_steps * token_capacity + src
    dst = (link_steps + 1) * token_capacity + dst
    arc_counts = link_counts.sum((0, 2))
    last_links = compute_row_splits(arc_counts)[1:] - 1
    token_ids = torch.cat([src, dst[last_links]]).unique()
    first_token_ids = torch.arange(B + 1, device=device) * step_count * token_capacity
    state_offsets = torch.searchsorted(token_ids, first_token_ids)
    link_state_offsets = state_offsets[link_steps // step_count]
    src = torch.searchsorted(token_ids, src) - link_state_offsets
    dst = torch.searchsorted(token_ids, dst) - link_state_offsets
    frames = (link_steps % step_count).int()
    state_counts = state_offsets.diff()
    return SearchResult(src.int(), dst.int(), arcs, frames, arc_counts.cpu(), state_counts.cpu())


@triton.jit(do_not_specialize=["frame_count", "token_capacity"])
def mark_links_within_beam(
    links: tl.tensor,
    link_splits: tl.tensor,
    token_extra_costs: tl.tensor,
    keep_mask: tl.tensor,
    beam: tl.float32,
    frame_count: tl.int32,
    token_capacity: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Mark the links of one chunk that survive pruning, last frame first. The grid is (B,).

        path_extra_cost(link) = extra_cost(link) + extra_cost(destination token)
        extra_cost(token) = min of path_extra_cost over the token's surviving links

    A link survives if its path extra cost is at most `beam`. A frame with no links lies past the
    end of the utterance, and gives its tokens an extra cost of 0.

    Args:
        links, link_splits: see `LinkChunk`.
        token_extra_costs: (B, 2, token_capacity) int32 bits of float32 costs, which sort like the
            costs because those are never negative. Row 0 holds those of the chunk's last tokens on
            entry, and of its first tokens on exit. Row 1 is scratch space.
        keep_mask: (L,) bool output.
        beam: in nats.
        frame_count: F, which must be even, because the two rows alternate.
        token_capacity: the largest number of tokens in one frame.
        BLOCK: the number of links or tokens that the program processes at once.
    """
    b = tl.program_id(0).to(tl.int64)
    link_splits = link_splits + b * (frame_count + 1)
    token_extra_costs = token_extra_costs + 2 * b * token_capacity
    k = frame_count + 0 * b
    while k > 0:
        dst_extra_costs = token_extra_costs + (k % 2) * token_capacity
        src_extra_costs = token_extra_costs + ((k + 1) % 2) * token_capacity
        link_start = tl.load(link_splits + k - 1)
        link_end = tl.load(link_splits + k)
        token_start = 0 * token_capacity
        while token_start < token_capacity:
            token = token_start + tl.arange(0, BLOCK)
            initial_bits = tl.where(link_start < link_end, 0x7F800000, 0)  # Infinity, or 0.
            tl.store(src_extra_costs + token, initial_bits, token < token_capacity)
            token_start += BLOCK
        tl.debug_barrier()
        while link_start < link_end:
            link = link_start + tl.arange(0, BLOCK)
            row = links + 4 * link
            mask = link < link_end
            dst_bits = tl.load(dst_extra_costs + tl.load(row + 1, mask, 0), volatile=True)
            link_extra_cost = tl.load(row + 3, mask, 0).to(tl.float32, bitcast=True)
            # The absolute value clears the sign bit of -0.0, which would sort below every cost.
            extra_cost = tl.abs(dst_bits.to(tl.float32, bitcast=True) + link_extra_cost)
            survives = mask & (extra_cost <= beam)
            tl.store(keep_mask + link, survives, mask)
            src_entry = src_extra_costs + tl.load(row, survives, 0)
            tl.atomic_min(src_entry, extra_cost.to(tl.int32, bitcast=True), survives, sem="relaxed")
            link_start += BLOCK
        tl.debug_barrier()
        k -= 1
