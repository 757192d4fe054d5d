"""Weighted disambiguation (Mohri and Riley, 2015): one path for each word sequence and alignment.

A back-off LM gives a decoding graph several routes for the same words, so its lattices have
duplicate paths that differ only in their LM scores. Two paths have the same alignment if their arcs
have the same alignment keys.

A node of the result is a lattice state together with a set of competitors. A competitor is another
partial path that has the same alignment so far, and is described by three integers:

- Its state.
- Its delay. A graph can output a word at different frames on two routes. The delay encodes the
  words that only the competitor has output or, if it is negative, those that only the current path
  has. The words are digits in the base `word_base`, with the oldest as the least significant.
- Its advantage: twice the amount by which its weight exceeds the current path's, plus 1 if it wins
  a tie.

A path is removed where a competitor with a positive advantage reaches the same state with no delay.
Every arc of the result is a copy of an input arc, so attributes and gradients are preserved.
"""

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.jit.decorators import compile_inline, compile_inline_without_refcount, compile_kernel
from fsa_train.jit.hash_table import find_hash_slot
from fsa_train.lattice.host.alignment_keys import EPSILON_KEY, compute_alignment_keys, mix_hash
from fsa_train.lattice.host.transfer import ArcWords, get_state_range, to_numpy

# Scores are quantised to integer weights, so that rounding errors cannot split one node into two.
_SCORE_RESOLUTION = 0.01
_NON_LM_FACTOR = 1 << 24  # It makes the LM's score matter only where the other scores tie.
_MISMATCH = 1 << 62  # the delay of a competitor whose words differ, or are too many to encode
_STATE, _DELAY, _ADVANTAGE = range(3)  # the columns of an array of competitors
_MAX_COMPETITORS = 16384  # for one node. It also limits the number of nodes of one state.


def remove_duplicate_paths(
    fsa: Fsa, graph: CsrGraph, words: ArcWords, lm_scores: Tensor, ids: list[str]
) -> tuple[CsrGraph, ArcWords, np.ndarray]:
    """Remove duplicate paths, and arcs whose score is -inf.

    Of a set of duplicates, the path with the best graph score apart from `lm_scores` is kept. Ties
    go to the best `lm_scores`, since pruning has affected that path the least.

    Args:
        fsa: B lattices with A arcs.
        graph, words: The same lattices on the CPU, with any numbering of the words from 1.
        lm_scores: (A,) the LM's part of the graph scores.
        ids: B utterance ids, for error messages.

    Returns:
        The new lattices with N arcs, their words, and (N,) the arc of `fsa` that each one copies.

    Raises:
        InputError: A lattice exceeds `_MAX_COMPETITORS`.
    """
    score_parts = torch.stack([fsa.graph_scores - lm_scores, lm_scores])
    finite_parts = np.nan_to_num(to_numpy(score_parts).astype(np.float64)).clip(-1e5, 1e5)
    non_lm_weights, lm_weights = np.rint(finite_parts / _SCORE_RESOLUTION).astype(np.int64)
    weights = 2 * (non_lm_weights * _NON_LM_FACTOR + lm_weights)  # The lowest bit breaks ties.
    is_usable = to_numpy(fsa.scores != -torch.inf)
    word_base = int(words.ids.max(initial=0)) + 1
    keys = compute_alignment_keys(fsa, graph, words)
    starts, row_splits, dst, arc_map = _disambiguate_lattices(
        graph, words, keys, weights, is_usable, word_base
    )
    if len(starts) < len(ids):
        raise InputError(
            f"the lattice of {ids[len(starts)]} is too ambiguous to rescore: prune it first"
        )
    new_graph = CsrGraph(starts, row_splits, dst, graph.labels[arc_map], graph.scores[arc_map])
    word_rows = words.to_ragged()[torch.from_numpy(arc_map)]
    return new_graph, ArcWords(word_rows.offsets.numpy(), word_rows.values.long().numpy()), arc_map


@compile_inline_without_refcount
def _update_delay(delay: int, words: ArcWords, arc: int, other_arc: int, word_base: int) -> int:
    """Return the delay after the current path takes `arc` and its competitor takes `other_arc`."""
    index = words.row_splits[arc]
    other_index = words.row_splits[other_arc]
    if (
        delay == 0
        and words.row_splits[arc + 1] - index == 1
        and words.row_splits[other_arc + 1] - other_index == 1
    ):  # This is the common case in word lattices.
        return 0 if words.ids[index] == words.ids[other_index] else _MISMATCH
    delay = _push_words(delay, words, arc, -1, word_base)
    return _push_words(delay, words, other_arc, 1, word_base)


@compile_inline_without_refcount
def _push_words(delay: int, words: ArcWords, arc: int, sign: int, word_base: int) -> int:
    """Return the delay after the competitor (`sign` 1) or the current path (-1) takes `arc`."""
    for index in range(words.row_splits[arc], words.row_splits[arc + 1]):
        word = words.ids[index]
        pending_words = abs(delay)
        is_lagging = delay * sign < 0
        if delay == _MISMATCH or (is_lagging and pending_words % word_base != word):
            return _MISMATCH
        if is_lagging:  # The word matches the other path's oldest pending word.
            delay = -sign * (pending_words // word_base)
            continue
        digit_value = 1
        while digit_value <= pending_words:
            digit_value *= word_base
        if digit_value >= _MISMATCH // word_base:
            return _MISMATCH
        delay = sign * (pending_words + word * digit_value)
    return delay


@compile_inline_without_refcount
def _add_competitor(
    competitors: np.ndarray, count: int, state: int, delay: int, advantage: int
) -> int:
    """Add to the first `count` rows of `competitors`, and return the new count.

    Only the best advantage is kept for a state and delay. A full array is left as it is.
    """
    for index in range(count):
        if competitors[index, _STATE] == state and competitors[index, _DELAY] == delay:
            competitors[index, _ADVANTAGE] = max(competitors[index, _ADVANTAGE], advantage)
            return count
    if count == _MAX_COMPETITORS:
        return count
    competitors[count, _STATE] = state
    competitors[count, _DELAY] = delay
    competitors[count, _ADVANTAGE] = advantage
    return count + 1


@compile_inline_without_refcount
def _add_epsilon_closure(
    competitors: np.ndarray,
    count: int,
    epsilon_arcs: np.ndarray,
    next_same_key: np.ndarray,
    dst: np.ndarray,
    weights: np.ndarray,
) -> int:
    """Extend the competitors along epsilon arcs, in topological order, and return the new count."""
    state_count = len(epsilon_arcs)
    state = -1
    while True:
        previous_state = state
        state = state_count
        for index in range(count):
            candidate = competitors[index, _STATE]
            if previous_state < candidate < state and epsilon_arcs[candidate] >= 0:
                state = candidate
        if state == state_count:
            return count
        for index in range(count):
            arc = epsilon_arcs[state] if competitors[index, _STATE] == state else -1
            while arc >= 0:
                delay = competitors[index, _DELAY]
                advantage = competitors[index, _ADVANTAGE] + weights[arc]
                count = _add_competitor(competitors, count, dst[arc], delay, advantage)
                arc = next_same_key[arc]


@compile_inline_without_refcount
def _hash_competitors(competitors: np.ndarray, count: int, state: int) -> int:
    """Return a hash of the competitors that can still beat a path at `state`, or -1 if one has.

    The hash does not depend on the order of the competitors.
    """
    set_hash = 0
    for index in range(count):
        if competitors[index, _STATE] != state or competitors[index, _DELAY] != 0:
            row_hash = mix_hash(mix_hash(0, competitors[index, _STATE]), competitors[index, _DELAY])
            set_hash ^= mix_hash(row_hash, competitors[index, _ADVANTAGE])
        elif competitors[index, _ADVANTAGE] > 0:
            return -1
    return set_hash


@compile_inline
def _index_arcs(
    row_splits: np.ndarray, keys: np.ndarray, is_usable: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Put the usable arcs that have the same source state and key into linked lists.

    Returns:
        (A,) each arc's source; (A,) the first arc of its list; (A,) the next arc in its list, or
        -1; a hash table from a source and a key to the first arc of their list; and (S,) the first
        arc of each state's list of epsilon arcs, or -1.
    """
    first_same_key = np.empty(len(keys), np.int64)
    src = np.empty(len(keys), np.int64)
    next_same_key = np.full(len(keys), -1)
    arc_table = np.full(3 * len(keys) + 1, -1, np.int32)
    epsilon_arcs = np.full(len(row_splits) - 1, -1)
    for state in range(len(row_splits) - 1):
        for arc in range(row_splits[state], row_splits[state + 1]):
            src[arc] = state
            if is_usable[arc]:
                bucket = find_hash_slot(arc_table, src, keys, state, keys[arc])
                next_same_key[arc] = arc_table[bucket]
                arc_table[bucket] = arc
                first_same_key[arc] = np.int64(bucket)  # The next loop replaces it with the arc.
                if keys[arc] == EPSILON_KEY:
                    epsilon_arcs[state] = arc
        for arc in range(row_splits[state], row_splits[state + 1]):
            first_same_key[arc] = arc_table[first_same_key[arc]] if is_usable[arc] else -1
    return src, first_same_key, next_same_key, arc_table, epsilon_arcs


@compile_kernel
def _disambiguate_lattices(
    graph: CsrGraph,
    words: ArcWords,
    keys: np.ndarray,
    weights: np.ndarray,
    is_usable: np.ndarray,
    word_base: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Build the nodes and arcs of the unambiguous lattices, in topological order.

    When the current path takes an arc, each competitor takes every arc with the same key out of its
    own state, and its advantage grows by the difference in weight. The other arcs with that key out
    of the current state become new competitors.

    Args:
        graph, words: B lattices with A arcs.
        keys: (A,) the alignment keys.
        weights: (A,) the quantised scores, which are even.
        is_usable: (A,) whether an arc's score is not -inf.
        word_base: A number greater than every word id.

    Returns:
        The new `starts`, `row_splits` and `dst`, and the index in `graph` of each new arc. If
        lattice b exceeds `_MAX_COMPETITORS`, the first array has length b and the rest are invalid.
    """
    starts, row_splits, dst, labels, _ = graph
    src, first_same_key, next_same_key, arc_table, epsilon_arcs = _index_arcs(
        row_splits, keys, is_usable
    )
    has_epsilons = (epsilon_arcs >= 0).any()
    # A node has the hash of its competitors, the start and end of their range in `stored`, and the
    # next node in its state's linked list.
    nodes = [(0, 0, 0, 0)][:0]
    stored = [(0, 0, 0)][:0]
    newest_nodes = np.full(len(row_splits) - 1, -1)
    node_counts = np.zeros(len(row_splits) - 1, np.int64)
    node_order = [0][:0]
    node_offsets = np.zeros(len(starts) + 1, np.int64)
    edges = [(0, 0, 0)][:0]  # source node, destination node and arc
    # These hold the competitors before and after an arc.
    sources = np.empty((_MAX_COMPETITORS, 3), np.int64)
    targets = np.empty((_MAX_COMPETITORS, 3), np.int64)
    for lattice in range(len(starts)):
        start, end = get_state_range(graph, lattice)
        for state in (start, end - 1):
            newest_nodes[state] = len(nodes)
            nodes.append((0, 0, 0, -1))
        for state in range(start, end):
            node = newest_nodes[state]
            while node >= 0:
                _, stored_start, stored_end, next_node = nodes[node]
                # Competitor 0 is the current path itself, for the arcs that it does not take.
                source_count = _add_competitor(sources, 0, state, 0, 0)
                for index in range(stored_start, stored_end):
                    other_state, delay, advantage = stored[index]
                    source_count = _add_competitor(
                        sources, source_count, other_state, delay, advantage
                    )
                if has_epsilons:
                    arc = epsilon_arcs[state]
                    while arc >= 0:
                        advantage = weights[arc] + 1  # An epsilon arc wins a tie.
                        source_count = _add_competitor(
                            sources, source_count, dst[arc], 0, advantage
                        )
                        arc = next_same_key[arc]
                    source_count = _add_epsilon_closure(
                        sources, source_count, epsilon_arcs, next_same_key, dst, weights
                    )

                for arc in range(row_splits[state], row_splits[state + 1]):
                    if not is_usable[arc]:
                        continue
                    target_count = 0
                    advancing_count = source_count
                    if keys[arc] == EPSILON_KEY:  # The competitors stay in their states.
                        advancing_count = 1
                        target_count = _add_competitor(targets, 0, state, 0, -weights[arc])
                        for index in range(stored_start, stored_end):
                            other_state, delay, advantage = stored[index]
                            target_count = _add_competitor(
                                targets, target_count, other_state, delay, advantage - weights[arc]
                            )
                    for index in range(advancing_count):
                        other_arc = first_same_key[arc]
                        if index > 0:
                            other_state = sources[index, _STATE]
                            bucket = find_hash_slot(arc_table, src, keys, other_state, keys[arc])
                            other_arc = arc_table[bucket]
                        while other_arc >= 0:
                            if other_arc != arc or index > 0:
                                delay = _update_delay(
                                    sources[index, _DELAY], words, arc, other_arc, word_base
                                )
                                advantage = sources[index, _ADVANTAGE]
                                advantage += weights[other_arc] - weights[arc]
                                if index == 0 and other_arc < arc:  # The lower arc wins a tie.
                                    advantage += 1
                                if delay != _MISMATCH:
                                    target_count = _add_competitor(
                                        targets, target_count, dst[other_arc], delay, advantage
                                    )
                            other_arc = next_same_key[other_arc]
                    if has_epsilons:
                        target_count = _add_epsilon_closure(
                            targets, target_count, epsilon_arcs, next_same_key, dst, weights
                        )
                    if max(target_count, source_count, node_counts[dst[arc]]) >= _MAX_COMPETITORS:
                        return node_offsets[:lattice], row_splits, dst, dst

                    set_hash = _hash_competitors(targets, target_count, dst[arc])
                    if set_hash < 0:
                        continue
                    # The final state has only one node, whatever the competitors are.
                    dst_node = newest_nodes[dst[arc]]
                    while dst_node >= 0 and labels[arc] >= 0 and nodes[dst_node][0] != set_hash:
                        dst_node = nodes[dst_node][3]
                    if dst_node < 0:
                        first_stored = len(stored)
                        for index in range(target_count):
                            other_state = targets[index, _STATE]
                            delay = targets[index, _DELAY]
                            if other_state != dst[arc] or delay != 0:
                                stored.append((other_state, delay, targets[index, _ADVANTAGE]))
                        dst_node = len(nodes)
                        nodes.append((set_hash, first_stored, len(stored), newest_nodes[dst[arc]]))
                        newest_nodes[dst[arc]] = dst_node
                        node_counts[dst[arc]] += 1
                    edges.append((node, dst_node, arc))
                node_order.append(node)
                node = next_node
        node_offsets[lattice + 1] = len(node_order)
    return _connect_nodes(np.array(node_order), node_offsets, edges)


@compile_inline
def _connect_nodes(
    node_order: np.ndarray, node_offsets: np.ndarray, edges: list[tuple[int, int, int]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Remove the nodes that cannot reach a final node, and number the others as states.

    Args:
        node_order: (N,) the nodes in topological order.
        node_offsets: (B + 1,) the index in `node_order` of each lattice's start node.
        edges: The source node, destination node and arc of each edge, in the order of the sources.

    Returns:
        The result of `_disambiguate_lattices`.
    """
    is_coaccessible = np.zeros(len(node_order), np.bool_)
    is_coaccessible[node_order[node_offsets[:-1]]] = True  # A start node is always kept.
    is_coaccessible[node_order[node_offsets[1:] - 1]] = True
    arc_count = 0
    for index in range(len(edges) - 1, -1, -1):
        src_node, dst_node, _ = edges[index]
        is_coaccessible[src_node] |= is_coaccessible[dst_node]
        arc_count += is_coaccessible[dst_node]
    new_states = np.empty(len(node_order), np.int64)
    state_counts = np.zeros(len(node_order) + 1, np.int64)  # for each prefix of `node_order`
    for index, node in enumerate(node_order):
        new_states[node] = state_counts[index]
        state_counts[index + 1] = state_counts[index] + is_coaccessible[node]
    out_degrees = np.zeros(state_counts[-1] + 1, np.int64)  # shifted by 1, to give `row_splits`
    dst = np.empty(arc_count, np.int64)
    arc_map = np.empty(arc_count, np.int64)
    new_arc = 0
    for src_node, dst_node, arc in edges:
        if is_coaccessible[dst_node]:
            out_degrees[new_states[src_node] + 1] += 1
            dst[new_arc] = new_states[dst_node]
            arc_map[new_arc] = arc
            new_arc += 1
    return state_counts[node_offsets[:-1]], out_degrees.cumsum(), dst, arc_map
