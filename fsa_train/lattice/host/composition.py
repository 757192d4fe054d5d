"""Composing the words of lattices with a deterministic acceptor, such as an n-gram model.

The acceptor is a `CsrGraph` whose arcs are sorted by label within each state. An epsilon arc is a
back-off arc, which is taken only if the state has no arc for the word.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import compute_host_row_splits, make_row_gatherer
from fsa_train.jit.decorators import compile_inline_without_refcount, compile_kernel
from fsa_train.jit.hash_table import compute_hash_bucket, find_hash_slot
from fsa_train.lattice.host.transfer import ArcWords, get_state_range

BACKOFF_ONLY_LABEL = 2**31 - 1  # No acceptor has this word. It gets only the back-off scores.
_CACHE_SIZE = 16384  # entries in each direct-mapped cache of the kernel
_MAX_ARCS = 400_000_000  # The kernel's indices are 32-bit.
_SRC, _DST, _ARC = range(3)  # the rows of the kernel's output
_START_NODE, _FINAL_NODE = range(2)


def compose_acceptor(
    fsa: Fsa,
    graph: CsrGraph,
    words: ArcWords,
    acceptor: CsrGraph,
    missing_word_score: float,
    arc_map: np.ndarray | None = None,
) -> tuple[Fsa, Tensor]:
    """Split each lattice state by the states of `acceptor` that the words before it lead to.

    Args:
        fsa: B lattices, which supply the labels, scores and attributes.
        graph: The lattices on the CPU.
        words: The words on the arcs of `graph`, as labels of `acceptor`.
        acceptor: A deterministic acceptor with a start state for each lattice.
        missing_word_score: The score of a word that `acceptor` lacks, which leads to its state 0.
        arc_map: The index in `fsa` of each arc of `graph`, if the two differ.

    Returns:
        The new lattices, with A arcs and their old scores, and (A,) the acceptor's score for each.

    Raises:
        InputError: The result would have more than `_MAX_ARCS` arcs.
    """

    def run_kernel(capacity: int) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        result = _compose_arcs(graph, words, acceptor, missing_word_score, capacity)
        return result if len(result[0]) else None

    (arc_counts, state_counts), columns, acceptor_scores = run_with_capacity(graph, run_kernel)
    if arc_map is not None:
        columns[_ARC] = arc_map.astype(np.int32).take(columns[_ARC])
    result = copy_composed_arcs(fsa, arc_counts, state_counts, columns)
    return result, torch.from_numpy(acceptor_scores).to(fsa.device)


def run_with_capacity[T](graph: CsrGraph, run_kernel: Callable[[int], T | None]) -> T:
    """Run a composition of the lattices `graph` with a growing capacity, until its result fits.

    Args:
        graph: The lattices, whose size sets the first capacity.
        run_kernel: Takes the maximum number of arcs, and returns None if that is too small.

    Raises:
        InputError: The result would have more than `_MAX_ARCS` arcs.
    """
    capacity = len(graph.dst) + len(graph.row_splits)
    while capacity < _MAX_ARCS:
        # The capacity can be generous, as pages that are never written use no physical memory.
        growth_factor = 16 if capacity < 2**20 else 4
        capacity = min(capacity * growth_factor, _MAX_ARCS)
        if (result := run_kernel(capacity)) is not None:
            return result
    raise InputError(f"the result would have over {_MAX_ARCS:,} arcs: prune the lattices first")


def copy_composed_arcs(
    fsa: Fsa, arc_counts: np.ndarray, state_counts: np.ndarray, columns: np.ndarray
) -> Fsa:
    """Build B lattices from A copies of the arcs of `fsa`.

    Args:
        fsa: The lattices that supply the labels, scores and attributes.
        arc_counts, state_counts: (B,) the size of each new lattice.
        columns: (3, A) int32: each new arc's source, destination, and index in `fsa`.
    """
    src, dst, copied_arcs = torch.from_numpy(columns).to(fsa.device)
    # Several columns can be one tensor, as labels and words are. The cache gathers it only once.
    gather_column = functools.cache(make_row_gatherer(copied_arcs))
    return fsa.replace(
        src=src.clone(),
        dst=dst.clone(),
        labels=gather_column(fsa.labels),
        scores=gather_column(fsa.scores),
        attributes={name: gather_column(column) for name, column in fsa.attributes.items()},
        arc_offsets=compute_host_row_splits(arc_counts),
        num_states=state_counts,
    )


@compile_inline_without_refcount
def _find_transition(
    acceptor: CsrGraph, state: int, word: int, missing_word_score: float, arc_cache: np.ndarray
) -> tuple[int, float]:
    """Read one word from a state, backing off until a state has an arc for it.

    Args:
        acceptor: The acceptor.
        state: Its current state.
        word: The label to read, or -1 for the final score.
        missing_word_score: The score to add if no state on the back-off path has the word.
        arc_cache: (_CACHE_SIZE, 3) recent binary searches: a state, a word, and its arc or -1.

    Returns:
        The next state, which is 0 for a missing word, and the score of the transition.
    """
    _, row_splits, dst, labels, scores = acceptor
    one = np.uint64(1)
    score = 0.0
    while True:
        first_arc = np.uint64(row_splits[np.uint64(state)])
        end_arc = np.uint64(row_splits[np.uint64(state + 1)])
        bucket = np.uint64(compute_hash_bucket(state, word, _CACHE_SIZE))
        if arc_cache[bucket, 0] != state or arc_cache[bucket, 1] != word:
            # A branchless binary search finds the last label that does not exceed `word`.
            arc = first_arc
            candidate_count = end_arc - first_arc
            while candidate_count > 1:
                half = candidate_count >> one
                arc = arc + half if labels[arc + half] <= word else arc
                candidate_count -= half
            arc_cache[bucket, 0] = state
            arc_cache[bucket, 1] = word
            arc_cache[bucket, 2] = np.int64(arc) if candidate_count and labels[arc] == word else -1
        if arc_cache[bucket, 2] >= 0:
            arc = np.uint64(arc_cache[bucket, 2])
            return dst[arc], score + scores[arc]
        # The back-off arc is the state's first, or its second if it has a final arc.
        has_final_arc = first_arc < end_arc and labels[first_arc] < 0
        arc = first_arc + np.uint64(has_final_arc)
        if arc == end_arc or labels[arc] != 0:
            return 0, score if word == BACKOFF_ONLY_LABEL else score + missing_word_score
        state = dst[arc]
        score += scores[arc]


@compile_inline_without_refcount
def _find_cached_transition(
    acceptor: CsrGraph,
    state: int,
    word: int,
    missing_word_score: float,
    arc_cache: np.ndarray,
    transition_cache: np.ndarray,
    score_cache: np.ndarray,
) -> tuple[Any, float]:
    """Call `_find_transition`, unless its result is cached.

    `transition_cache` (_CACHE_SIZE, 3) holds a state, a word and the next state, and `score_cache`
    (_CACHE_SIZE,) holds the score of that transition.
    """
    bucket = np.uint64(compute_hash_bucket(state, word, _CACHE_SIZE))
    if transition_cache[bucket, 0] != state or transition_cache[bucket, 1] != word:
        transition_cache[bucket, 0] = state
        transition_cache[bucket, 1] = word
        transition_cache[bucket, 2], score_cache[bucket] = _find_transition(
            acceptor, state, word, missing_word_score, arc_cache
        )
    return np.int64(transition_cache[bucket, 2]), score_cache[bucket]


@compile_kernel
def _compose_arcs(
    graph: CsrGraph, words: ArcWords, acceptor: CsrGraph, missing_word_score: float, capacity: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compose B lattices with the acceptor, visiting their states in topological order.

    A node is a pair (lattice state s, acceptor state q). Each arc from s to t gives an arc from
    that node to (t, r), where r is the state that the arc's words lead to from q. It is omitted if
    the acceptor scores it -inf. All the final arcs of a lattice lead to one node.

    The first four arguments are those of `compose_acceptor`. `capacity` limits the number of arcs.

    Returns:
        (2, B) the numbers of arcs and of states in each new lattice; (3, A) int32 with each new
        arc's source, destination and arc in `graph`; and (A,) the acceptor's scores. The first
        array is empty if `capacity` is too small.
    """
    starts, row_splits, dst, labels, _ = graph
    word_splits, word_ids = words
    sizes = np.empty((2, len(starts)), np.int64)
    columns = np.empty((3, capacity), np.int32)
    acceptor_scores = np.empty(capacity)
    arc_count = 0
    arc_cache = np.full((_CACHE_SIZE, 3), -1, np.int32)
    transition_cache = np.full((_CACHE_SIZE, 3), -1, np.int32)
    score_cache = np.empty(_CACHE_SIZE)
    # For each arc's latest copy, this has r and the destination node. Back-off often repeats them.
    last_destinations = np.full((len(dst), 2), -1, np.int32)
    # The nodes of a lattice state form a linked list, which starts from the newest.
    next_nodes, lattice_states, acceptor_states, new_states = np.empty((4, capacity + 2), np.int32)
    newest_nodes = np.full(len(row_splits) - 1, -1, np.int32)
    for lattice in range(len(starts)):
        start, end = get_state_range(graph, lattice)
        first_new_arc = arc_count
        node_table = np.full(4 * (end - start), -1, np.int32)
        for node, state in ((_START_NODE, start), (_FINAL_NODE, end - 1)):
            lattice_states[node] = state
            next_nodes[node] = -1
            newest_nodes[state] = node
        acceptor_states[_START_NODE] = acceptor.starts[lattice]
        acceptor_states[_FINAL_NODE] = -1
        node_count = 2
        state_count = 0
        for state in range(start, end):
            first_arc = row_splits[state]
            end_arc = row_splits[state + 1]
            out_degree = end_arc - first_arc
            node = newest_nodes[state]
            while node >= 0:
                if arc_count + out_degree > capacity:
                    return sizes[:0], columns, acceptor_scores
                if 2 * (node_count + out_degree) > len(node_table):  # Keep it at most half full.
                    node_table = np.full(8 * (node_count + out_degree), -1, np.int32)
                    for old_node in range(2, node_count):
                        bucket = find_hash_slot(
                            node_table,
                            lattice_states,
                            acceptor_states,
                            lattice_states[old_node],
                            acceptor_states[old_node],
                        )
                        node_table[bucket] = old_node
                for arc in range(np.uint64(first_arc), np.uint64(end_arc)):
                    acceptor_state = acceptor_states[node]
                    score = 0.0
                    for index in range(word_splits[arc], word_splits[arc + np.uint64(1)]):
                        if word_ids[index]:
                            acceptor_state, word_score = _find_cached_transition(
                                acceptor,
                                acceptor_state,
                                word_ids[index],
                                missing_word_score,
                                arc_cache,
                                transition_cache,
                                score_cache,
                            )
                            score += word_score
                    if labels[arc] < 0:
                        _, final_score = _find_transition(
                            acceptor, acceptor_state, -1, missing_word_score, arc_cache
                        )
                        score += final_score
                    if score == -np.inf:
                        continue
                    dst_node = _FINAL_NODE
                    if last_destinations[arc, 0] == acceptor_state:
                        dst_node = last_destinations[arc, 1]
                    elif labels[arc] >= 0:
                        bucket = find_hash_slot(
                            node_table, lattice_states, acceptor_states, dst[arc], acceptor_state
                        )
                        if node_table[bucket] < 0:
                            node_table[bucket] = node_count
                            lattice_states[node_count] = dst[arc]
                            acceptor_states[node_count] = acceptor_state
                            next_nodes[node_count] = newest_nodes[dst[arc]]
                            newest_nodes[dst[arc]] = node_count
                            node_count += 1
                        dst_node = node_table[bucket]
                        last_destinations[arc, 0] = acceptor_state
                        last_destinations[arc, 1] = dst_node
                    new_arc = np.uint64(arc_count)
                    columns[_SRC, new_arc] = state_count
                    columns[_DST, new_arc] = dst_node
                    columns[_ARC, new_arc] = arc
                    acceptor_scores[new_arc] = score
                    arc_count += 1
                new_states[node] = state_count
                state_count += 1
                node = next_nodes[node]
        # A node gets its state number when it is visited, which is after the arcs into it are made.
        for added_arc in range(np.uint64(first_new_arc), np.uint64(arc_count)):
            columns[_DST, added_arc] = new_states[np.uint32(columns[_DST, added_arc])]
        sizes[0, lattice] = arc_count - first_new_arc
        sizes[1, lattice] = state_count
    return sizes, columns[:, :arc_count], acceptor_scores[:arc_count]
