"""The beam search of one utterance, by token passing, in the terms of Kaldi's lattice decoders.

A token is a state that is active at a frame, and tokens are numbered within their frame. A link is
an arc between the tokens of two consecutive frames. A link's extra cost is how far its score is
below that of the best link into the same token. A path's score is below the best path's by the sum
of its links' extra costs. Pruning therefore needs only the links, and only the tokens of the
current frame are stored.

Links and tokens are rows of int32 arrays. Their scores are accessed through float32 views.
"""

import numpy as np

from fsa_train.engine.search_types import MAX_LINKS, BeamOptions
from fsa_train.jit.decorators import compile_inline, compile_kernel
from fsa_train.jit.simd import prefetch

# The columns of a link: two tokens, the arc's index in the graph, and a score. When the frame is
# complete, the link's extra cost replaces its score.
_SRC, _DST, _ARC, _SCORE = range(4)
# The columns of a token: the range of its state's arcs, and its score relative to the frame's best.
_BEGIN_ARC, _END_ARC, _ALPHA = range(3)
# The columns of `PackedArcs.arcs`.
_ARC_DST, _ARC_LABEL, _ARC_SCORE = range(3)

_PRUNE_INTERVAL_FRAMES = 24
_PRUNE_WINDOW_FRAMES = 72  # Periodic pruning covers only this many of the latest frames.
_LOG_ZERO = np.float32(-np.inf)
_FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@compile_kernel
def search_utterance(
    row_splits: np.ndarray,
    arcs: np.ndarray,
    start_state: int,
    scores: np.ndarray,
    beams: BeamOptions,
) -> np.ndarray:
    """Generate the lattice of one utterance, pruning as search_types.py describes.

    The score of a token follows the Viterbi recursion over the active states:

        alpha[t + 1, dst] = max over arcs of (alpha[t, src] + arc_score + scores[t, label])

    Args:
        row_splits, arcs: (S + 1,) and (A, 3), the fields of `PackedArcs`.
        start_state: The start state of the utterance's graph.
        scores: (T, C) the utterance's scores.
        beams: The beams, and the limits on the number of tokens.

    Returns:
        (4, L) int32 rows with the `src`, `dst`, `arc_map` and `frames` of a `SearchResult`. L is 0
        only if the search exceeds `MAX_LINKS`.
    """
    num_frames = len(scores)
    frame = np.empty(scores.shape[1] + 1, np.float32)  # Indexed by label + 1; final arcs have -1.
    # Frame t has `token_counts[t]` tokens, and the links `link_splits[t] : link_splits[t + 1]`.
    token_counts = np.ones(num_frames + 2, np.int64)
    link_splits = np.zeros(num_frames + 2, np.int64)
    links = np.empty((1024, 4), np.int32)
    tokens = np.empty((1, 3), np.int32)
    # These four arrays are scratch space for one frame, and grow as needed.
    candidates = np.empty((0, 4), np.int32)
    next_states = np.empty(0, np.int32)
    next_alphas = np.empty(0, np.float32)
    hash_table = np.empty(0, np.int32)

    tokens[0, _BEGIN_ARC] = row_splits[start_state]
    tokens[0, _END_ARC] = row_splits[start_state + 1]
    tokens[0, _ALPHA] = 0
    outgoing_count = np.int64(row_splits[start_state + 1] - row_splits[start_state]).item()
    adaptive_beam = np.float32(beams.search_beam)
    t = 0
    while True:
        capacity = max(outgoing_count, token_counts[t])
        if link_splits[t] + capacity >= len(links):
            if link_splits[t] + capacity > MAX_LINKS:
                return np.empty((4, 0), np.int32)
            links = _grow_rows(links, link_splits[t], 2 * (link_splits[t] + capacity))
        if capacity >= len(candidates):
            tokens = _grow_rows(tokens, token_counts[t], 2 * capacity)
            candidates = _grow_rows(candidates, 0, 2 * capacity)
            next_states = np.empty(2 * capacity, np.int32)
            next_alphas = np.empty(2 * capacity, np.float32)
            hash_table = np.empty(16 * capacity, np.int32)
        frame[0] = _LOG_ZERO if t < num_frames else 0
        for label in range(scores.shape[1]):
            frame[label + 1] = scores[t, label] if t < num_frames else _LOG_ZERO

        new_links = links[link_splits[t] :]
        candidate_count, best_score = _expand_tokens(
            tokens[: token_counts[t]], arcs, frame, candidates
        )
        if best_score == _LOG_ZERO:
            # No arc can consume the frame, so each token gets a final arc that is not in the graph.
            for token in range(token_counts[t]):
                new_links[token, _SRC] = token
                new_links[token, _DST] = 0
                new_links[token, _ARC] = -1
                new_links.view(np.float32)[token, _SCORE] = -tokens.view(np.float32)[token, _ALPHA]
            link_splits[t + 1] = link_splits[t] + token_counts[t]
            break

        # Widen the beam until it admits `min_active` states, or every candidate.
        while True:
            link_count = _filter_candidates(
                candidates[:candidate_count], best_score, adaptive_beam, new_links
            )
            has_all_candidates = link_count == candidate_count
            # Some links share a destination, so recombining only `min_active` would be wasted work.
            if 4 * link_count >= 5 * beams.min_active or has_all_candidates:
                state_count = _recombine_links(
                    new_links[:link_count], arcs, hash_table, next_states, next_alphas
                )
                if state_count >= beams.min_active or has_all_candidates:
                    break
            adaptive_beam = adaptive_beam * np.float32(1.125) + np.float32(1)

        within_beam_count = _count_at_least(
            next_alphas[:state_count], np.float32(-beams.search_beam)
        )
        token_count = min(max(within_beam_count, beams.min_active), beams.max_active, state_count)
        token_map = hash_table  # The table is no longer needed, so its memory is reused.
        min_alpha = _select_tokens(
            next_alphas[:state_count], token_count, -adaptive_beam, token_map
        )
        outgoing_count = _write_tokens(
            next_states[:state_count], next_alphas, token_map, row_splits, arcs, tokens
        )
        token_counts[t + 1] = token_count
        # The next frame will probably need an equally wide beam to have `min_active` tokens.
        adaptive_beam = max(np.float32(beams.search_beam), -min_alpha)
        link_splits[t + 1] = link_splits[t] + _finalize_links(
            new_links[:link_count], next_alphas, token_map, adaptive_beam, beams.output_beam
        )
        if t == num_frames:
            break
        t += 1
        if t % _PRUNE_INTERVAL_FRAMES == 0:
            begin_frame = max(0, t - _PRUNE_WINDOW_FRAMES)
            _prune_links(links, link_splits, token_counts, begin_frame, t, beams.output_beam)
    _prune_links(links, link_splits, token_counts, 0, t + 1, beams.output_beam)
    return _build_lattice(links, link_splits[: t + 2], int(token_counts.max()))


@compile_inline
def _grow_rows(rows: np.ndarray, used_count: int, capacity: int) -> np.ndarray:
    """Return a new array of `capacity` rows that starts with the first `used_count` of `rows`."""
    new_rows = np.empty((capacity, rows.shape[1]), rows.dtype)
    for row in range(used_count):
        for column in range(rows.shape[1]):
            new_rows[row, column] = rows[row, column]
    return new_rows


# The functions below compact arrays without branches, which would often be mispredicted. They write
# every row, and advance the count by a boolean that says whether to retain it.


@compile_inline
def _expand_tokens(
    tokens: np.ndarray, arcs: np.ndarray, frame: np.ndarray, candidates: np.ndarray
) -> tuple[int, np.float32]:
    """Write a candidate link for each arc of `tokens` that can consume `frame` (C + 1,).

    Returns:
        The number of candidates, and their best score. Their `_DST` column is not set.
    """
    token_floats = tokens.view(np.float32)
    arc_floats = arcs.view(np.float32)
    candidate_floats = candidates.view(np.float32)
    count = np.uint64(0)
    best_score = _LOG_ZERO
    for token in range(len(tokens)):
        alpha = token_floats[token, _ALPHA]
        for arc in range(np.uint32(tokens[token, _BEGIN_ARC]), np.uint32(tokens[token, _END_ARC])):
            score = alpha + arc_floats[arc, _ARC_SCORE] + frame[np.uint32(arcs[arc, _ARC_LABEL])]
            candidates[count, _SRC] = token
            candidates[count, _ARC] = arc
            candidate_floats[count, _SCORE] = score
            count += np.uint64(score > _LOG_ZERO)
            best_score = score if score > best_score else best_score
    return np.int64(count).item(), best_score


@compile_inline
def _filter_candidates(
    candidates: np.ndarray, best_score: np.float32, beam: np.float32, links: np.ndarray
) -> int:
    """Copy the candidates within `beam` of `best_score` to `links`, and return their number.

    The scores in `links` are relative to `best_score`.
    """
    candidate_floats = candidates.view(np.float32)
    link_floats = links.view(np.float32)
    count = np.uint64(0)
    for index in range(len(candidates)):
        score = candidate_floats[index, _SCORE] - best_score
        src_token = candidates[index, _SRC]
        arc = candidates[index, _ARC]
        links[count, _SRC] = src_token
        links[count, _ARC] = arc
        link_floats[count, _SCORE] = score
        count += np.uint64(score >= -beam)
    return np.int64(count).item()


@compile_inline
def _recombine_links(
    links: np.ndarray,
    arcs: np.ndarray,
    hash_table: np.ndarray,
    states: np.ndarray,
    alphas: np.ndarray,
) -> int:
    """Create one token for each distinct destination state of `links`, and return their number.

    This sets each link's `_DST`, and writes each token's state to `states` and its best score to
    `alphas`. `hash_table` is scratch space for a map from states to tokens, with linear probing.
    """
    hash_bits = 2
    while 1 << hash_bits < 4 * len(links):
        hash_bits += 1
    slot_mask = np.uint64((1 << hash_bits) - 1)
    for index in range(1 << hash_bits):
        hash_table[index] = -1
    link_floats = links.view(np.float32)
    token_count = 0
    for link in range(len(links)):
        state = arcs[np.uint32(links[link, _ARC]), _ARC_DST]
        slot = (np.uint64(state) * _FIBONACCI_HASH_MULTIPLIER) >> np.uint64(64 - hash_bits)
        # The next unused token is a sentinel for this state. The unsigned minimum maps an empty
        # slot (-1) to it, so no branch has to distinguish an empty slot from a match.
        states[np.uint64(token_count)] = state
        alphas[np.uint64(token_count)] = _LOG_ZERO
        token = min(np.uint32(hash_table[slot]), np.uint32(token_count))
        while states[token] != state:
            slot = (slot + np.uint64(1)) & slot_mask
            token = min(np.uint32(hash_table[slot]), np.uint32(token_count))
        hash_table[slot] = links[link, _DST] = token
        token_count += token == token_count
        alphas[token] = max(alphas[token], link_floats[link, _SCORE])
    return token_count


@compile_inline
def _count_at_least(values: np.ndarray, threshold: np.float32) -> int:
    """Return the number of `values` that are at least `threshold`."""
    count = 0
    for index in range(len(values)):
        count += values[index] >= threshold
    return count


@compile_inline
def _select_tokens(
    alphas: np.ndarray, target_count: int, cutoff: np.float32, token_map: np.ndarray
) -> np.float32:
    """Select the best `target_count` tokens, by a binary search for the cutoff score.

    Args:
        alphas: (N,) the tokens' scores, all between `cutoff` and 0.
        target_count: The number of tokens to select, at most N.
        cutoff: The lower end of the search.
        token_map: (N,) or longer, to receive each token's new index, or -1 if it is pruned.

    Returns:
        The lowest score of a selected token.
    """
    upper_cutoff = np.float32(1)
    count_at_cutoff = len(alphas)
    while count_at_cutoff > target_count:
        middle = np.float32(0.5) * max(cutoff, np.float32(-3e38)) + np.float32(0.5) * upper_cutoff
        if not cutoff < middle < upper_cutoff:
            break
        count_at_middle = _count_at_least(alphas, middle)
        if count_at_middle >= target_count:
            cutoff = middle
            count_at_cutoff = count_at_middle
        else:
            upper_cutoff = middle
    excess_count = count_at_cutoff - target_count  # Any excess tokens are tied at `cutoff`.
    selected_count = 0
    min_alpha = np.float32(0)
    for token in range(len(alphas)):
        is_selected = alphas[token] >= cutoff
        if excess_count and alphas[token] == cutoff:
            is_selected = False
            excess_count -= 1
        token_map[token] = selected_count if is_selected else -1
        min_alpha = min(min_alpha, alphas[token] if is_selected else np.float32(0))
        selected_count += is_selected
    return min_alpha


@compile_inline
def _write_tokens(
    states: np.ndarray,
    alphas: np.ndarray,
    token_map: np.ndarray,
    row_splits: np.ndarray,
    arcs: np.ndarray,
    tokens: np.ndarray,
) -> int:
    """Write the tokens that `token_map` selects to `tokens`; return how many arcs leave them."""
    token_floats = tokens.view(np.float32)
    outgoing_count = 0
    for index in range(len(states)):
        if token_map[index] >= 0:
            token = np.uint32(token_map[index])
            state = np.uint32(states[index])
            begin_arc = row_splits[state]
            end_arc = row_splits[state + np.uint32(1)]
            token_floats[token, _ALPHA] = alphas[index]
            tokens[token, _BEGIN_ARC] = begin_arc
            tokens[token, _END_ARC] = end_arc
            prefetch(arcs, 3 * begin_arc)
            outgoing_count += end_arc - begin_arc
    return outgoing_count


@compile_inline
def _finalize_links(
    links: np.ndarray,
    alphas: np.ndarray,
    token_map: np.ndarray,
    search_beam: np.float32,
    output_beam: float,
) -> int:
    """Replace the scores of one frame's `links` by extra costs, and return how many links remain.

    A link is removed if its destination token was pruned, its extra cost exceeds `output_beam`, or
    its score is outside `search_beam`. The others are renumbered by `token_map` and compacted.
    """
    link_floats = links.view(np.float32)
    count = np.uint64(0)
    for link in range(len(links)):
        src_token = links[link, _SRC]
        old_dst_token = np.uint32(links[link, _DST])
        arc = links[link, _ARC]
        score = link_floats[link, _SCORE]
        extra_cost = alphas[old_dst_token] - score
        dst_token = token_map[old_dst_token]
        links[count, _SRC] = src_token
        links[count, _DST] = dst_token
        links[count, _ARC] = arc
        link_floats[count, _SCORE] = extra_cost
        count += np.uint64((dst_token >= 0) & (extra_cost <= output_beam) & (score >= -search_beam))
    return np.int64(count).item()


@compile_inline
def _prune_links(
    links: np.ndarray,
    link_splits: np.ndarray,
    token_counts: np.ndarray,
    begin_frame: int,
    end_frame: int,
    beam: float,
) -> None:
    """Prune the links of the frames from `begin_frame` up to `end_frame`, and update `link_splits`.

    A link remains if it is on a path within `beam` of the best path to some token of `end_frame`.
    Those tokens have extra cost 0, and each earlier token has

        extra_cost[t, src] = min over links of (link_extra_cost + extra_cost[t + 1, dst])
    """
    link_floats = links.view(np.float32)
    max_token_count = token_counts[begin_frame : end_frame + 1].max()
    token_extra_costs = np.zeros((2, max_token_count), np.float32)
    # The remaining links are first compacted toward the end of the range.
    write_position = end_link = link_splits[end_frame]
    for t in range(end_frame - 1, begin_frame - 1, -1):
        current_costs = token_extra_costs[t % 2]
        next_costs = token_extra_costs[(t + 1) % 2]
        for token in range(token_counts[t]):
            current_costs[token] = np.inf
        for link in range(end_link - 1, link_splits[t] - 1, -1):
            dst_token = np.uint32(links[np.uint64(link), _DST])
            extra_cost = next_costs[dst_token] + link_floats[np.uint64(link), _SCORE]
            if extra_cost <= beam:
                src_token = links[link, _SRC]
                current_costs[src_token] = min(current_costs[src_token], extra_cost)
                write_position -= 1
                for column in range(4):
                    links[write_position, column] = links[link, column]
        end_link = link_splits[t]
        link_splits[t] = write_position
    # They are then moved back to close the gap at the start of the range.
    removed_count = write_position - end_link
    for link in range(write_position, link_splits[end_frame]):
        for column in range(4):
            links[link - removed_count, column] = links[link, column]
    for t in range(begin_frame, end_frame + 1):
        link_splits[t] -= removed_count


@compile_inline
def _build_lattice(links: np.ndarray, link_splits: np.ndarray, max_token_count: int) -> np.ndarray:
    """Number the tokens that still have links as states; return `search_utterance`'s result."""
    link_count = link_splits[-1]
    lattice = np.empty((4, link_count), np.int32)
    state_of_token = np.zeros((2, max_token_count), np.int32)
    # States are numbered backward from the final state, and the last loop reverses the numbers.
    state = 0
    for t in range(len(link_splits) - 2, -1, -1):
        for link in range(link_splits[t + 1] - 1, link_splits[t] - 1, -1):
            token = links[link, _SRC]
            is_last_of_token = link + 1 == link_splits[t + 1] or links[link + 1, _SRC] != token
            state += is_last_of_token
            lattice[0, link] = state_of_token[t % 2, token] = state
            lattice[1, link] = state_of_token[(t + 1) % 2, links[link, _DST]]
            lattice[2, link] = links[link, _ARC]
            lattice[3, link] = t
    for link in range(link_count):
        lattice[0, link] = state - lattice[0, link]
        lattice[1, link] = state - lattice[1, link]
    return lattice
