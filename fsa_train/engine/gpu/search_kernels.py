"""The beam search in Triton, with one program per utterance and many frames per launch.

As in the CPU's search, a token is an active state at one frame, numbered within that frame, and a
link is a lattice arc between two tokens. A link's extra cost is how far it trails the best link
into the same token. A candidate is an arc that leaves a token, before pruning. Token scores are
relative to the best token of their frame, so they are never positive.

A key packs a candidate's score and then its index into one int64 that sorts as that pair does, so
one atomic maximum finds the best candidate into a state. The only atomic operations of the search
are maxima and minima, whose results do not depend on their order.

The helpers take these arguments in common, each for one utterance:

    candidates        a tuple of the candidates' source tokens, arcs, scores, `best_keys` and
                      destination tokens, each (candidate_capacity,)
    best_keys         for each candidate, the key of the best candidate into the same state, or
                      EMPTY_KEY if it was pruned; a best candidate thus holds its own index
    candidate_count   the number of candidates in this frame
    row_splits, arcs  the graphs; see `PackedArcs`
    BLOCK             the number of tokens or candidates that the program processes at once
"""

import triton
import triton.language as tl

EMPTY_KEY = tl.constexpr(-(2**63) + 1)  # It is below every key.

# The statuses that replace an utterance's token count when its search stops.
FINISHED = tl.constexpr(0)
CANDIDATE_OVERFLOW = tl.constexpr(-1)
LINK_OVERFLOW = tl.constexpr(-2)


@triton.jit
def _make_key(score: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return the int64 key of a float32 `score` and an `index` that is not negative."""
    bits = score.to(tl.int32, bitcast=True)
    ordered_bits = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # From sign and magnitude.
    return (ordered_bits.to(tl.int64) << 32) | index.to(tl.int64)


@triton.jit
def _get_score(key: tl.tensor) -> tl.tensor:
    """Return the float32 score in `key`. That score must not be positive."""
    return -((-(key >> 32)).to(tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def _count_candidates(
    row_splits: tl.tensor,
    token_states: tl.tensor,
    token_count: tl.tensor,
    candidate_offsets: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Write each token's first candidate to `candidate_offsets`, and return the total count."""
    candidate_count = 0 * token_count
    block_start = 0 * token_count
    while block_start < token_count:
        token = block_start + tl.arange(0, BLOCK)
        state = tl.load(token_states + token, token < token_count, 0)
        mask = token < token_count
        degree = tl.where(mask, tl.load(row_splits + state + 1) - tl.load(row_splits + state), 0)
        tl.store(candidate_offsets + token, candidate_count + tl.cumsum(degree, 0) - degree, mask)
        candidate_count += tl.sum(degree, 0)
        block_start += BLOCK
    tl.debug_barrier()
    return candidate_count


@triton.jit
def _expand_tokens(
    graph: tl.tuple,
    tokens: tl.tuple,
    frame: tl.tensor,
    is_final_frame: tl.tensor,
    candidates: tl.tuple,
    candidate_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Write each candidate's source token, arc and score, and return the best score.

    Args:
        graph: `row_splits` and `arcs`.
        tokens: the tokens' states, scores and first candidates, and their count.
        frame: (C,) the frame's scores.
        is_final_frame: 1 if only final arcs apply, or 0 if only emitting arcs do. A candidate of
            the other kind scores -inf.
    """
    row_splits, arcs = graph
    token_states, token_scores, candidate_offsets, token_count = tokens
    src_tokens, candidate_arcs, candidate_scores, _, _ = candidates
    max_scores = tl.full([BLOCK], float("-inf"), tl.float32)
    block_start = 0 * candidate_count
    while block_start < candidate_count:
        index = block_start + tl.arange(0, BLOCK)
        # A binary search finds each candidate's token, so that every thread handles one arc.
        token = tl.zeros([BLOCK], tl.int32)
        range_size = token_count
        while range_size > 1:
            probe = token + range_size // 2
            token = tl.where(tl.load(candidate_offsets + probe) <= index, probe, token)
            range_size -= range_size // 2
        first_arc = tl.load(row_splits + tl.load(token_states + token))
        arc = first_arc + index - tl.load(candidate_offsets + token)
        row = arcs + 3 * arc.to(tl.int64)
        mask = index < candidate_count
        label = tl.load(row + 1, mask, 0) - 1
        is_valid = mask & (tl.where(label < 0, 1, 0) == is_final_frame)
        score = tl.load(token_scores + token)
        score += tl.load(row + 2, is_valid, 0).to(tl.float32, bitcast=True)
        score += tl.load(frame + label, is_valid & (label >= 0), 0.0).to(tl.float32)
        score = tl.where(is_valid, score, float("-inf"))
        tl.store(src_tokens + index, token, mask)
        tl.store(candidate_arcs + index, arc, mask)
        tl.store(candidate_scores + index, score, mask)
        max_scores = tl.maximum(max_scores, score)
        block_start += BLOCK
    tl.debug_barrier()
    return tl.max(max_scores, 0)


@triton.jit
def _recombine_candidates(
    arcs: tl.tensor,
    state_keys: tl.tensor,
    candidates: tl.tuple,
    candidate_count: tl.tensor,
    max_score: tl.tensor,
    beam: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `best_keys`, pruning the candidates that are more than `beam` below `max_score`.

    The three phases write each state's best key to `state_keys`, read it back for each candidate,
    and reset `state_keys` to EMPTY_KEY.
    """
    _, candidate_arcs, candidate_scores, best_keys, _ = candidates
    for phase in tl.static_range(3):
        block_start = 0 * candidate_count
        while block_start < candidate_count:
            index = block_start + tl.arange(0, BLOCK)
            score = tl.load(candidate_scores + index, index < candidate_count, float("-inf"))
            score -= max_score
            is_within_beam = score >= -beam
            arc = tl.load(candidate_arcs + index, is_within_beam, 0).to(tl.int64)
            entry = state_keys + tl.load(arcs + 3 * arc, is_within_beam, 0)
            if phase == 0:
                tl.atomic_max(entry, _make_key(score, index), is_within_beam, sem="relaxed")
            elif phase == 1:
                key = tl.load(entry, is_within_beam, EMPTY_KEY, volatile=True)
                tl.store(best_keys + index, key, index < candidate_count)
            else:
                tl.store(entry, EMPTY_KEY, is_within_beam)
            block_start += BLOCK
        tl.debug_barrier()


@triton.jit
def _count_states(
    best_keys: tl.tensor, candidate_count: tl.tensor, min_key: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return the number of states whose best key is at least `min_key`, which exceeds EMPTY_KEY."""
    counts = tl.zeros([BLOCK], tl.int32)
    block_start = 0 * candidate_count
    while block_start < candidate_count:
        index = block_start + tl.arange(0, BLOCK)
        key = tl.load(best_keys + index, index < candidate_count, EMPTY_KEY)
        counts += ((key >= min_key) & (key.to(tl.int32) == index)).to(tl.int32)
        block_start += BLOCK
    return tl.sum(counts, 0)


@triton.jit
def _write_next_tokens(
    arcs: tl.tensor,
    candidates: tl.tuple,
    candidate_count: tl.tensor,
    min_key: tl.tensor,
    token_states: tl.tensor,
    token_scores: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Replace the tokens with the states whose best key is at least `min_key`.

    Each new token's number is also written as the destination token of its best candidate.

    Returns:
        The number of new tokens, and the lowest of their scores.
    """
    _, candidate_arcs, _, best_keys, dst_tokens = candidates
    min_scores = tl.zeros([BLOCK], tl.float32)
    token_count = 0 * candidate_count
    block_start = 0 * candidate_count
    while block_start < candidate_count:
        index = block_start + tl.arange(0, BLOCK)
        key = tl.load(best_keys + index, index < candidate_count, EMPTY_KEY)
        is_token = (key >= min_key) & (key.to(tl.int32) == index)
        token = token_count + tl.cumsum(is_token.to(tl.int32), 0) - 1
        arc = tl.load(candidate_arcs + index, is_token, 0).to(tl.int64)
        tl.store(dst_tokens + index, token, is_token)
        tl.store(token_states + token, tl.load(arcs + 3 * arc, is_token, 0), is_token)
        tl.store(token_scores + token, _get_score(key), is_token)
        min_scores = tl.minimum(min_scores, tl.where(is_token, _get_score(key), 0.0))
        token_count += tl.sum(is_token.to(tl.int32), 0)
        block_start += BLOCK
    tl.debug_barrier()
    return token_count, tl.min(min_scores, 0)


@triton.jit
def _write_links(
    links: tl.tensor,
    mask: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    arc: tl.tensor,
    extra_cost: tl.tensor,
) -> tl.tensor:
    """Write the links that `mask` (BLOCK,) selects to consecutive rows, and return their count."""
    row = links + 4 * (tl.cumsum(mask.to(tl.int32), 0) - 1)
    tl.store(row, src, mask)
    tl.store(row + 1, dst, mask)
    tl.store(row + 2, arc, mask)
    tl.store(row + 3, extra_cost.to(tl.int32, bitcast=True), mask)
    return tl.sum(mask.to(tl.int32), 0)


@triton.jit(
    do_not_specialize=[
        *("min_active", "max_active", "first_frame", "frame_count", "T", "C"),
        *("table_stride", "token_capacity", "candidate_capacity", "link_capacity"),
    ]
)
def search_frames(
    row_splits: tl.tensor,
    arcs: tl.tensor,
    scores: tl.tensor,
    lengths: tl.tensor,
    state_keys: tl.tensor,
    token_states: tl.tensor,
    token_scores: tl.tensor,
    token_counts: tl.tensor,
    scratch_indices: tl.tensor,
    candidate_scores: tl.tensor,
    best_keys: tl.tensor,
    links: tl.tensor,
    link_splits: tl.tensor,
    search_beam: tl.float32,
    output_beam: tl.float32,
    min_active: tl.int32,
    max_active: tl.int32,
    first_frame: tl.int32,
    frame_count: tl.int32,
    T: tl.int32,
    C: tl.int32,
    table_stride: tl.int32,
    token_capacity: tl.int32,
    candidate_capacity: tl.int32,
    link_capacity: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Advance each utterance's search by `frame_count` frames from `first_frame`. The grid is (B,).

    Each frame t is a pruned Viterbi step, over the arcs a that leave a token:

        candidate(a) = token_score[src(a)] + arc score + scores[t, label(a)]
        next token_score[s] = max over a into s of candidate(a) - max over all a of candidate(a)

    Args:
        row_splits, arcs: the graphs; see `PackedArcs`.
        scores: (B, T, C).
        lengths: (B,) in frames. Frame `lengths[b]` takes the final arcs.
        state_keys: int64, with state s of utterance b at `b * table_stride + s`. Every entry is
            EMPTY_KEY before and after the launch.
        token_states, token_scores: (B, token_capacity) the tokens, updated in place.
        token_counts: (B,) their numbers, updated in place, or replaced with FINISHED,
            CANDIDATE_OVERFLOW or LINK_OVERFLOW.
        scratch_indices: (B, 4, candidate_capacity) int32 scratch space.
        candidate_scores, best_keys: (B, candidate_capacity) float32 and int64 scratch space.
        links: (B, link_capacity, 4) output, with the columns of `LinkChunk.links`.
        link_splits: (B, frame_count + 1) output: where each frame's links start.
        search_beam, output_beam, min_active, max_active: see `BeamOptions`.
    """
    b = tl.program_id(0).to(tl.int64)
    token_count = tl.load(token_counts + b)
    length = tl.load(lengths + b)
    token_states += b * token_capacity
    token_scores += b * token_capacity
    state_keys += b * table_stride
    src_tokens = scratch_indices + 4 * b * candidate_capacity
    candidate_offsets = scratch_indices + (4 * b + 3) * candidate_capacity
    candidate_scores += b * candidate_capacity
    best_keys += b * candidate_capacity
    candidate_arcs = src_tokens + candidate_capacity
    dst_tokens = src_tokens + 2 * candidate_capacity
    candidates = src_tokens, candidate_arcs, candidate_scores, best_keys, dst_tokens
    links += 4 * b * link_capacity
    link_splits += b * (frame_count + 1)
    link_count = 0 * token_count
    k = 0 * token_count
    while k < frame_count:
        tl.store(link_splits + k, link_count)
        if token_count > candidate_capacity:
            token_count = 0 * token_count + CANDIDATE_OVERFLOW
        candidate_count = _count_candidates(
            row_splits, token_states, token_count, candidate_offsets, BLOCK
        )
        if candidate_count > candidate_capacity:
            token_count = 0 * token_count + CANDIDATE_OVERFLOW
        if (token_count > 0) & (
            link_count + tl.maximum(candidate_count, token_count) > link_capacity
        ):
            token_count = 0 * token_count + LINK_OVERFLOW
        if token_count > 0:
            is_final_frame = tl.where(first_frame + k == length, 1, 0)
            frame = scores + (b * T + first_frame + k) * C
            graph = row_splits, arcs
            tokens = token_states, token_scores, candidate_offsets, token_count
            max_score = _expand_tokens(
                graph, tokens, frame, is_final_frame, candidates, candidate_count, BLOCK
            )
            block_start = 0 * token_count
            if max_score == float("-inf"):
                # No arc can consume the frame, so link every token to the final state by arc -1.
                while block_start < token_count:
                    token = block_start + tl.arange(0, BLOCK)
                    extra_cost = -tl.load(token_scores + token, token < token_count, 0.0)
                    zeros = 0 * token
                    link_count += _write_links(
                        links + 4 * link_count,
                        token < token_count,
                        token,
                        zeros,
                        zeros - 1,
                        extra_cost,
                    )
                    block_start += BLOCK
                token_count = 0 * token_count + FINISHED
            else:
                beam = search_beam + tl.zeros([], tl.float32)
                _recombine_candidates(
                    arcs, state_keys, candidates, candidate_count, max_score, beam, BLOCK
                )
                # Choose `min_key`, the lowest key that becomes a token. It is below `key_limit`.
                min_key = _make_key(-beam, 0 * candidate_count)
                key_limit = (0 * candidate_count + 1).to(tl.int64) << 32
                active_count = _count_states(best_keys, candidate_count, min_key, BLOCK)
                target_count = tl.minimum(tl.maximum(active_count, min_active), max_active)
                if active_count < min_active:
                    max_beam = 3e38 + tl.zeros([], tl.float32)
                    _recombine_candidates(
                        arcs, state_keys, candidates, candidate_count, max_score, max_beam, BLOCK
                    )
                    min_key = _make_key(-max_beam, 0 * candidate_count)
                    active_count = _count_states(best_keys, candidate_count, min_key, BLOCK)
                while active_count > target_count:  # Keys are distinct, so the bisection ends.
                    probe_key = min_key + ((key_limit - min_key) >> 1)
                    probe_count = _count_states(best_keys, candidate_count, probe_key, BLOCK)
                    min_key = tl.where(probe_count >= target_count, probe_key, min_key)
                    key_limit = tl.where(probe_count >= target_count, key_limit, probe_key)
                    active_count = tl.where(probe_count >= target_count, probe_count, active_count)
                token_count, min_score = _write_next_tokens(
                    arcs, candidates, candidate_count, min_key, token_states, token_scores, BLOCK
                )
                # A candidate becomes a link if it enters a token, and is within both beams.
                # `min_active` may have widened the search beam down to `min_score`.
                while block_start < candidate_count:
                    index = block_start + tl.arange(0, BLOCK)
                    key = tl.load(best_keys + index, index < candidate_count, EMPTY_KEY)
                    score = tl.load(candidate_scores + index, key >= min_key, 0.0) - max_score
                    extra_cost = _get_score(key) - score
                    is_link = (key >= min_key) & (extra_cost <= output_beam)
                    is_link &= score >= tl.minimum(min_score, -beam)
                    src = tl.load(src_tokens + index, is_link, 0)
                    arc = tl.load(candidate_arcs + index, is_link, 0)
                    dst = tl.load(dst_tokens + key.to(tl.int32), is_link, 0)
                    link_count += _write_links(
                        links + 4 * link_count, is_link, src, dst, arc, extra_cost
                    )
                    block_start += BLOCK
                token_count *= 1 - is_final_frame  # FINISHED is 0.
            tl.debug_barrier()
        k += 1
    tl.store(link_splits + frame_count, link_count)
    tl.store(token_counts + b, token_count)
