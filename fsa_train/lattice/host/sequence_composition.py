"""Composing lattices with word sequences, to score those sequences or to remove them.

The composition runs backwards, from the final state, through a trie of the reversed sequences. Each
sequence then has its own copy of the start state, whose backward score is its total. A frame
lattice has each word on an arc of its last unit, so this direction also rejects wrong words early.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.engine.acyclic import compute_state_scores
from fsa_train.engine.inputs import Dag
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import compute_host_row_splits, gather_rows, make_row_gatherer
from fsa_train.jit.decorators import compile_inline, compile_inline_without_refcount, compile_kernel
from fsa_train.jit.hash_table import find_hash_slot
from fsa_train.lattice.host.composition import copy_composed_arcs, run_with_capacity
from fsa_train.lattice.host.transfer import ArcWords, copy_arcs_to_host, get_state_range, to_numpy
from fsa_train.lattice.host.word_sequences import WordSequences, get_sequence, pack_sequences

_SRC, _DST, _ARC = range(3)  # the rows of the composition's arcs
_UNMATCHED = 0  # the trie state of the suffixes that no sequence has
# A word mask is a set of words, hashed to 62 bits. This bit stands for the start of a sequence.
_START_BIT = 1 << 62


class _SuffixTries(NamedTuple):
    """A trie of the reversed sequences of each lattice, with Q states in total.

    A state stands for a suffix. The states of a lattice are consecutive, and start with its root.

    Attributes:
        table: A hash table of the states, whose keys are `parents` and `words`.
        parents: (Q,) the suffix without its first word.
        words: (Q,) the first word of the suffix, or 0 for a root.
        previous_words: (Q,) the mask of the words that precede the suffix in some sequence.
        roots: (B,) the state of each lattice's empty suffix.
        end_states: (N,) the state of each whole sequence.
    """

    table: np.ndarray
    parents: np.ndarray
    words: np.ndarray
    previous_words: np.ndarray
    roots: np.ndarray
    end_states: np.ndarray


class _Composition(NamedTuple):
    """B composed lattices, with S states and A arcs in total.

    Attributes:
        arc_counts, state_counts: (B,) the size of each lattice.
        columns: (3, A) int32: each arc's source, destination, and index in the original lattices.
        suffixes: (S,) int32, the trie state of the words between each state and the final state.
        start_counts: (B,) how many of each lattice's first states are copies of its start state.
    """

    arc_counts: np.ndarray
    state_counts: np.ndarray
    columns: np.ndarray
    suffixes: np.ndarray
    start_counts: np.ndarray


def remove_sequences(fsa: Fsa, sequences: Sequence[Sequence[int]]) -> Fsa:
    """Remove from each of B lattices the paths that have one word sequence.

    Args:
        fsa: The lattices.
        sequences: B lists of word ids.

    Returns:
        The arcs that are on the other paths. A path with a NaN score is never removed, so that the
        NaN stays visible.
    """
    graph, words = copy_arcs_to_host(fsa)
    graph = graph._replace(scores=to_numpy(fsa.scores.double()))
    tries = _build_tries(pack_sequences([[ids] for ids in sequences]))
    composition = _compose_tries(graph, words, tries, _find_suffix_ranges(graph, words, tries))
    arc_counts, state_counts, columns = _remove_start_states(composition, tries.end_states)
    return copy_composed_arcs(fsa, arc_counts, state_counts, columns)


def compute_sequence_scores(
    scores: Tensor, graph: CsrGraph, words: ArcWords, sequences: WordSequences
) -> Tensor:
    """Compute the log-sum of the paths that have each word sequence.

    Args:
        scores: (A,) the arc scores of B lattices, on any device.
        graph, words: The same lattices, from `copy_arcs_to_host`.
        sequences: N word sequences.

    Returns:
        (N,) in the dtype of `scores`, differentiable; -inf for a sequence that its lattice lacks.
    """
    tries = _build_tries(sequences)
    composition = _compose_tries(graph, words, tries, np.empty((0, 2), np.int32))
    src, dst, arc_map = (torch.from_numpy(row).to(scores.device) for row in composition.columns)
    state_offsets = compute_host_row_splits(composition.state_counts)
    dag = Dag((src, dst), state_offsets, compute_host_row_splits(composition.arc_counts))
    betas = compute_state_scores(dag, make_row_gatherer(arc_map)(scores), reverse=True)
    states = torch.from_numpy(_find_start_states(composition, tries)).to(scores.device)
    return gather_rows(betas, states).where(states >= 0, -torch.inf).to(scores.dtype)


def split_by_sequences(
    fsa: Fsa, graph: CsrGraph, words: ArcWords, sequences: WordSequences
) -> tuple[Fsa, Tensor]:
    """Build lattices whose start state has one arc for each word sequence, leading to its paths.

    Args:
        fsa: B lattices, which supply the labels, scores and attributes of the arcs.
        graph, words: Lattices with the same arcs, from `copy_arcs_to_host`.
        sequences: Word sequences, each of which is on a path of its lattice.

    Returns:
        The new lattices with A arcs, and (A,) a mask of the arcs that leave a start state. Those
        are in the order of `sequences`, and all their values are 0.
    """
    tries = _build_tries(sequences)
    composition = _compose_tries(graph, words, tries, np.empty((0, 2), np.int32))
    sequence_counts = np.diff(sequences.lattice_splits)
    state_offsets = compute_host_row_splits(composition.state_counts)[:-1].repeat(sequence_counts)
    first_arcs = np.zeros((3, len(state_offsets)), np.int32)
    first_arcs[_DST] = _find_start_states(composition, tries) - state_offsets + 1
    first_arcs[_ARC] = -1
    composition.columns[[_SRC, _DST]] += 1  # The new start state is 0.
    positions = compute_host_row_splits(composition.arc_counts)[:-1].repeat(sequence_counts)
    columns = np.insert(composition.columns, positions, first_arcs, axis=1)
    src, dst, arc_map = torch.from_numpy(columns).to(fsa.device)
    result = fsa.take_arcs(arc_map).replace(
        src=src,
        dst=dst,
        arc_offsets=compute_host_row_splits(composition.arc_counts + sequence_counts),
        num_states=composition.state_counts + 1,
    )
    return result, arc_map < 0


def _compose_tries(
    graph: CsrGraph, words: ArcWords, tries: _SuffixTries, suffix_ranges: np.ndarray
) -> _Composition:
    def run_kernel(capacity: int) -> _Composition | None:
        composition = _compose_arcs(graph, words, tries, suffix_ranges, capacity)
        return composition if len(composition.arc_counts) else None

    return run_with_capacity(graph, run_kernel)


@compile_inline_without_refcount
def _compute_word_bit(word: int) -> int:
    """Return the word mask that holds only `word`."""
    return 1 << (word % 62)


@compile_inline
def _find_previous_words(graph: CsrGraph, words: ArcWords) -> np.ndarray:
    """Return (S,) the mask of the last words of the paths that lead to each state."""
    starts, row_splits, dst, _, _ = graph
    masks = np.zeros(len(row_splits) - 1, np.int64)
    for start in starts:
        masks[start] = _START_BIT
    for state in range(len(masks)):
        for arc in range(np.uint64(row_splits[state]), np.uint64(row_splits[state + 1])):
            end_index = words.row_splits[arc + np.uint64(1)]
            has_words = words.row_splits[arc] < end_index
            mask = _compute_word_bit(words.ids[end_index - 1]) if has_words else masks[state]
            masks[np.uint64(dst[arc])] |= mask
    return masks


@compile_kernel
def _build_tries(sequences: WordSequences) -> _SuffixTries:
    """Return the tries of the reversed `sequences`."""
    lattice_splits = sequences.lattice_splits
    parents = np.empty(len(lattice_splits) + len(sequences.ids), np.int32)
    words = np.zeros(len(parents), np.int64)
    previous_words = np.zeros(len(parents), np.int64)
    table = np.full(2 * len(parents), -1, np.int32)
    roots = np.empty(len(lattice_splits) - 1, np.int64)
    end_states = np.empty(lattice_splits[-1], np.int64)
    state_count = _UNMATCHED + 1
    for lattice in range(len(roots)):
        roots[lattice] = state_count
        state_count += 1
        for index in range(lattice_splits[lattice], lattice_splits[lattice + 1]):
            state = roots[lattice]
            for word in get_sequence(sequences, index)[::-1]:
                slot = find_hash_slot(table, parents, words, state, word)
                if table[slot] < 0:
                    table[slot] = state_count
                    parents[state_count] = state
                    words[state_count] = word
                    state_count += 1
                previous_words[state] |= _compute_word_bit(word)
                state = table[slot]
            previous_words[state] |= _START_BIT
            end_states[index] = state
    return _SuffixTries(table, parents[:state_count], words, previous_words, roots, end_states)


@compile_kernel
def _find_suffix_ranges(graph: CsrGraph, words: ArcWords, tries: _SuffixTries) -> np.ndarray:
    """Find the suffixes of a sequence that can remain after a path from the start to each state.

    Other suffixes cannot complete the sequence, so they need no copy of the state. In particular,
    a lattice that lacks the sequence is hardly split at all.

    Args:
        graph, words: B lattices with S states.
        tries: One sequence for each lattice, so that the parent of state q is q - 1.

    Returns:
        (S, 2) int32, the least and the greatest such trie state. With none, the range is empty.
    """
    starts, row_splits, dst, _, _ = graph
    ranges = np.zeros((len(row_splits) - 1, 2), np.int32)
    ranges[:, 0] = len(tries.parents)
    for lattice, start in enumerate(starts):
        ranges[start] = tries.end_states[lattice]
    for state in range(len(ranges)):
        for suffix in range(ranges[state, 0], ranges[state, 1] + 1):
            for arc in range(np.uint64(row_splits[state]), np.uint64(row_splits[state + 1])):
                remainder = suffix
                for index in range(words.row_splits[arc], words.row_splits[arc + np.uint64(1)]):
                    is_match = tries.words[remainder] == words.ids[index]
                    remainder = remainder - 1 if is_match else _UNMATCHED
                if remainder != _UNMATCHED:
                    dst_state = np.uint64(dst[arc])
                    ranges[dst_state, 0] = min(ranges[dst_state, 0], remainder)
                    ranges[dst_state, 1] = max(ranges[dst_state, 1], remainder)
    return ranges


@compile_inline_without_refcount
def _prepend_words(tries: _SuffixTries, suffix: int, words: ArcWords, arc: int) -> int:
    """Return the trie state of the words of `arc` followed by `suffix`, or `_UNMATCHED`."""
    for index in range(words.row_splits[arc + np.uint64(1)] - 1, words.row_splits[arc] - 1, -1):
        slot = find_hash_slot(tries.table, tries.parents, tries.words, suffix, words.ids[index])
        suffix = max(tries.table[slot], _UNMATCHED)
    return suffix


@compile_kernel
def _compose_arcs(
    graph: CsrGraph, words: ArcWords, tries: _SuffixTries, suffix_ranges: np.ndarray, capacity: int
) -> _Composition:
    """Split each lattice state by the suffixes that the paths from it to the final state have.

    A node is a pair (lattice state s, suffix q). An arc from s to t and a node (t, r) give an arc
    from (s, q), where q is the arc's words followed by r. The states are visited in reverse order,
    and the outputs are filled from their ends, so that the result is topologically sorted.

    Args:
        graph: B lattices. Arcs whose score is -inf are omitted, and those with NaN match no suffix.
        words: The words on their arcs.
        tries: The suffixes.
        suffix_ranges: (S, 2) from `_find_suffix_ranges`: any other suffix becomes `_UNMATCHED`. If
            it is empty, nodes are omitted instead, unless the same word can precede their state
            and their suffix.
        capacity: The maximum number of arcs.

    Returns:
        The composition. Its `arc_counts` is empty if `capacity` is too small.
    """
    starts, row_splits, dst, _, scores = graph
    previous_words = _find_previous_words(graph, words)
    arc_counts, state_counts, start_counts = np.empty((3, len(starts)), np.int64)
    columns = np.empty((3, capacity), np.int32)
    first_arc = capacity
    suffixes = np.empty(capacity + 2 * len(starts), np.int32)
    first_node = len(suffixes)
    # State s has the nodes `first_nodes[s]:first_nodes[s + 1]`.
    first_nodes = np.full(len(row_splits), first_node, np.int64)
    newest_nodes = np.full(len(tries.parents), first_node, np.int32)  # by suffix
    # These serve to sort one state's new arcs by source node. The rank of its first new node is 0.
    unsorted_arcs = np.empty((capacity, 3), np.int32)
    positions = np.empty(len(tries.parents), np.int64)
    for lattice in range(len(starts) - 1, -1, -1):
        start, end = get_state_range(graph, lattice)
        end_arc = first_arc
        first_node -= 1
        suffixes[first_node] = tries.roots[lattice]
        first_nodes[end - 1] = first_node
        for state in range(end - 2, start - 1, -1):
            end_node = first_node
            arc_count = 0
            for arc in range(np.uint64(row_splits[state]), np.uint64(row_splits[state + 1])):
                dst_state = np.uint64(dst[arc])
                first_dst_node = first_nodes[dst_state]
                end_dst_node = first_nodes[dst_state + np.uint64(1)]
                if first_dst_node == end_dst_node or scores[arc] == -np.inf:
                    continue
                if arc_count + end_dst_node - first_dst_node > first_arc:
                    return _Composition(
                        arc_counts[:0], state_counts, columns[:, :0], suffixes, start_counts
                    )
                has_words = words.row_splits[arc] < words.row_splits[arc + np.uint64(1)]
                is_undefined = np.isnan(scores[arc])
                for dst_node in range(np.uint64(first_dst_node), np.uint64(end_dst_node)):
                    suffix = _UNMATCHED if is_undefined else suffixes[dst_node]
                    if has_words:
                        suffix = _prepend_words(tries, suffix, words, arc)
                    if len(suffix_ranges):
                        if not suffix_ranges[state, 0] <= suffix <= suffix_ranges[state, 1]:
                            suffix = _UNMATCHED
                    elif not previous_words[state] & tries.previous_words[np.uint64(suffix)]:
                        continue
                    node = newest_nodes[np.uint64(suffix)]
                    if node >= end_node:
                        first_node -= 1
                        node = first_node
                        newest_nodes[np.uint64(suffix)] = node
                        suffixes[np.uint64(node)] = suffix
                        positions[np.uint64(end_node - 1 - node)] = 0
                    positions[np.uint64(end_node - 1 - node)] += 1
                    unsorted_arcs[np.uint64(arc_count), _SRC] = node
                    unsorted_arcs[np.uint64(arc_count), _DST] = dst_node
                    unsorted_arcs[np.uint64(arc_count), _ARC] = arc
                    arc_count += 1
            # This is a counting sort: `positions` holds the out-degrees until now.
            for rank in range(np.uint64(end_node - first_node)):
                first_arc -= positions[rank]
                positions[rank] = first_arc
            for index in range(np.uint64(arc_count)):
                src_rank = np.uint64(end_node - 1 - unsorted_arcs[index, _SRC])
                for row in range(3):
                    columns[row, np.uint64(positions[src_rank])] = unsorted_arcs[index, row]
                positions[src_rank] += 1
            first_nodes[state] = first_node
        if first_node == first_nodes[start + 1]:  # A lattice with no path still has a start state.
            first_node -= 1
            suffixes[first_node] = _UNMATCHED
            first_nodes[start] = first_node
        for row in (_SRC, _DST):
            for arc in range(np.uint64(first_arc), np.uint64(end_arc)):
                columns[row, arc] -= first_node
        arc_counts[lattice] = end_arc - first_arc
        state_counts[lattice] = first_nodes[end] - first_node
        start_counts[lattice] = first_nodes[start + 1] - first_node
    return _Composition(
        arc_counts, state_counts, columns[:, first_arc:], suffixes[first_node:], start_counts
    )


@compile_kernel
def _find_start_states(composition: _Composition, tries: _SuffixTries) -> np.ndarray:
    """Return (N,) the global state from which the paths of each sequence start, or -1 for none."""
    states_by_suffix = np.full(len(tries.parents), -1, np.int64)
    start = 0
    for lattice, start_count in enumerate(composition.start_counts):
        for state in range(start, start + start_count):
            states_by_suffix[composition.suffixes[state]] = state
        start += composition.state_counts[lattice]
    return states_by_suffix[tries.end_states]


@compile_kernel
def _remove_start_states(
    composition: _Composition, removed_suffixes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Remove one start state of each lattice, merge the others, and keep what they can reach.

    Args:
        composition: B lattices. Its arrays are overwritten.
        removed_suffixes: (B,) the suffix of each start state to remove.

    Returns:
        The new `arc_counts`, `state_counts` and `columns`.
    """
    arc_counts, state_counts, columns, suffixes, start_counts = composition
    first_arc = 0
    first_state = 0
    kept_count = 0
    for lattice, start_count in enumerate(start_counts):
        state_count = state_counts[lattice]
        is_reachable = np.zeros(state_count, np.bool_)
        for state in range(start_count):
            is_reachable[state] = suffixes[first_state + state] != removed_suffixes[lattice]
        first_kept_arc = kept_count
        for arc in range(np.uint64(first_arc), np.uint64(first_arc + arc_counts[lattice])):
            if is_reachable[np.uint32(columns[_SRC, arc])]:
                is_reachable[np.uint32(columns[_DST, arc])] = True
                for row in range(3):
                    columns[row, np.uint64(kept_count)] = columns[row, arc]
                kept_count += 1
        is_reachable[:start_count] = False  # They all become state 0.
        is_reachable[-1] = True
        new_states = np.cumsum(is_reachable)
        for row in (_SRC, _DST):
            for arc in range(np.uint64(first_kept_arc), np.uint64(kept_count)):
                columns[row, arc] = new_states[np.uint32(columns[row, arc])]
        first_arc += arc_counts[lattice]
        first_state += state_count
        arc_counts[lattice] = kept_count - first_kept_arc
        state_counts[lattice] = new_states[-1] + 1
    return arc_counts, state_counts, columns[:, :kept_count]
