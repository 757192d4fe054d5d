"""The prefix trees of the pronunciations that leave each state of a word graph.

This is the first step of `compose_lexicon`, whose module defines the terms and numbers the states.
"""

from typing import NamedTuple

import numpy as np

from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.graphs.pronunciations import Pronunciations
from fsa_train.jit.decorators import compile_inline_without_refcount, compile_kernel
from fsa_train.jit.hash_table import find_hash_slot

DST, UNIT, WORD, SRC = range(4)  # the columns of `PrefixTrees.arcs`
SCORE, LEXICON_SCORE = range(2)  # the columns of `PrefixTrees.scores`
_ROOT_ARCS, _INTERNAL_ARCS = range(2)  # the two sections of the rows of those arrays
_ROOT = -1  # the source of the arcs that leave a root, which has no state number of its own


class PrefixTrees(NamedTuple):
    """The trees and suffix chains of W word states, with A arcs among S output states.

    Attributes:
        arcs: (A, 4) the columns `DST`, `UNIT`, `WORD` and `SRC`. The arcs that leave roots come
            first, and include the word graph's final arcs.
        scores: (A, 2) the columns `SCORE` and `LEXICON_SCORE`, as in `UnitGraph`.
        root_splits: (W + 1,) word state q's root has the arcs `root_splits[q]:root_splits[q + 1]`.
        first_internal_arc: The first arc that does not leave a root. The rows from
            `root_splits[W]` up to it are not initialized.
        boundary_count: The number of word states plus the number of copied start states.
        word_states: (S,) the last word state on the way to each output state.
    """

    arcs: np.ndarray
    scores: np.ndarray
    root_splits: np.ndarray
    first_internal_arc: int
    boundary_count: int
    word_states: np.ndarray


@compile_inline_without_refcount
def _compute_capacities(
    graph: CsrGraph, pronunciations: Pronunciations
) -> tuple[int, int, int, int]:
    """Return the sizes that the arrays of `build_prefix_trees` need.

    Returns:
        Upper bounds on the arcs that leave roots, on the other arcs (which also bounds the states
        of the trees and chains), on the entries of one tree, and on the unit ids plus 1.
    """
    word_splits, unit_splits, units, _ = pronunciations
    root_arc_capacity = 0
    total_unit_count = 0
    entry_capacity = 0
    unit_id_limit = 0
    for state in range(len(graph.row_splits) - 1):
        unit_count = 0
        for arc in range(graph.row_splits[state], graph.row_splits[state + 1]):
            word = max(graph.labels[arc], 0)
            root_arc_capacity += 1 + word_splits[word + 1] - word_splits[word]
            for index in range(unit_splits[word_splits[word]], unit_splits[word_splits[word + 1]]):
                unit_count += 1
                unit_id_limit = max(unit_id_limit, units[index] + 1)
        total_unit_count += unit_count
        entry_capacity = max(entry_capacity, unit_count + 1)
    # Each unit of each pronunciation can add an arc and a state to a tree, and again to a chain:
    # a chain holds all units after the first, since another tree may join it at any depth.
    return root_arc_capacity, 2 * total_unit_count, entry_capacity, unit_id_limit


@compile_kernel
def build_prefix_trees(graph: CsrGraph, pronunciations: Pronunciations) -> PrefixTrees:
    """Build the prefix tree of each word state, depth first.

    An entry is a word arc with one pronunciation of its word, and its score is the sum of theirs.
    A node at depth d holds the entries that share their first d units. Its potential is the best
    score among them, or 0 for a root. Its entries are partitioned by their next unit, and each
    part gives these arcs:

    - An entry that ends with this unit gets an arc to the word arc's destination, which outputs
      the word. The arc's score is the entry's score minus the node's potential.
    - Two or more remaining entries form a child node. The arc to it has the child's potential
      minus the node's potential.
    - A single remaining entry gets the same arc, but to state d of its suffix chain, whose own
      arcs have score 0.

    Args:
        graph: Word graphs. Their epsilon arcs are ignored.
        pronunciations: The pronunciations of their labels.

    Returns:
        The trees and the suffix chains.
    """
    word_splits, unit_splits, units, pronunciation_scores = pronunciations
    root_arc_capacity, internal_capacity, entry_capacity, unit_id_limit = _compute_capacities(
        graph, pronunciations
    )
    word_state_count = len(graph.row_splits) - 1
    boundary_count = word_state_count + len(graph.starts)

    arcs = np.empty((root_arc_capacity + internal_capacity, 4), np.int64)
    scores = np.empty((len(arcs), 2))
    root_splits = np.zeros(word_state_count + 1, np.int64)
    # numba's closures cannot reassign outer variables, so `add_arc` keeps its indices in an array.
    next_rows = np.array([0, root_arc_capacity])

    state_count = 2 * boundary_count
    word_states = np.empty(state_count + internal_capacity, np.int64)
    for state in range(2 * word_state_count):
        word_states[state] = state // 2
    for state in range(2 * word_state_count, state_count):
        word_states[state] = graph.starts[state // 2 - word_state_count]

    # The entries of the current tree. A node's entries form one linked list for each next unit.
    entry_arcs, entry_pronunciations, next_in_list = np.empty((3, entry_capacity), np.int64)
    list_heads = np.full(unit_id_limit, -1, np.int32)
    # The stack of the nodes to expand, each with a range of the entries.
    node_states, node_depths, node_begins, node_ends = np.empty((4, entry_capacity), np.int64)
    node_potentials = np.empty(entry_capacity)
    # A hash table from a word arc's destination and a pronunciation to their chain's first state.
    chain_table = np.full(2 * root_arc_capacity + 1, -1, np.int32)
    chain_dst, chain_pronunciations = np.empty((2, len(word_states)), np.int64)

    def add_arc(
        src: int, dst: int, unit: int, word: int, score: float, lexicon_score: float
    ) -> None:
        section = _ROOT_ARCS if src == _ROOT else _INTERNAL_ARCS
        row = next_rows[section]
        next_rows[section] += 1
        arcs[row, DST] = dst
        arcs[row, UNIT] = unit
        arcs[row, WORD] = word
        arcs[row, SRC] = src
        scores[row, SCORE] = score
        scores[row, LEXICON_SCORE] = lexicon_score

    def add_word_end(src: int, unit: int, word_arc: int, pronunciation: int, score: float) -> None:
        dst = 2 * graph.dst[word_arc]
        add_arc(src, dst, unit, graph.labels[word_arc], score, pronunciation_scores[pronunciation])

    def add_chain(state: int, word_state: int, word_arc: int, pronunciation: int) -> int:
        """Add a chain that begins at the new `state`, and return the next unused state."""
        last_index = unit_splits[pronunciation + 1] - 1
        for index in range(unit_splits[pronunciation] + 1, last_index + 1):
            word_states[state] = word_state
            if index < last_index:
                add_arc(state, state + 1, units[index], 0, 0.0, 0.0)
            else:
                add_word_end(state, units[index], word_arc, pronunciation, 0.0)
            state += 1
        return state

    def set_node(node: int, state: int, depth: int, begin: int, end: int, potential: float) -> None:
        node_states[node] = state
        node_depths[node] = depth
        node_begins[node] = begin
        node_ends[node] = end
        node_potentials[node] = potential

    for word_state in range(word_state_count):
        entry_count = 0
        for word_arc in range(graph.row_splits[word_state], graph.row_splits[word_state + 1]):
            word = graph.labels[word_arc]
            if word < 0:
                add_arc(_ROOT, 0, -1, 0, graph.scores[word_arc], 0.0)
            elif graph.scores[word_arc] > -np.inf:
                for pronunciation in range(word_splits[word], word_splits[word + 1]):
                    # A stored lexicon can have an empty pronunciation.
                    if unit_splits[pronunciation] < unit_splits[pronunciation + 1]:
                        entry_arcs[entry_count] = word_arc
                        entry_pronunciations[entry_count] = pronunciation
                        entry_count += 1
        set_node(0, _ROOT, 0, 0, entry_count, 0.0)
        node_count = 1

        while node_count:
            node_count -= 1
            src = node_states[node_count]
            depth = node_depths[node_count]
            begin = node_begins[node_count]
            end = node_ends[node_count]
            potential = node_potentials[node_count]
            for entry in range(end - 1, begin - 1, -1):
                unit = units[unit_splits[entry_pronunciations[entry]] + depth]
                next_in_list[entry] = list_heads[unit]
                list_heads[unit] = entry

            for entry in range(begin, end):
                # The first entry with a unit consumes its list, so each unit is handled once.
                unit = units[unit_splits[entry_pronunciations[entry]] + depth]
                child_begin = entry_count
                child_potential = -np.inf
                while list_heads[unit] >= 0:
                    word_arc = entry_arcs[list_heads[unit]]
                    pronunciation = entry_pronunciations[list_heads[unit]]
                    list_heads[unit] = next_in_list[list_heads[unit]]
                    score = graph.scores[word_arc] + pronunciation_scores[pronunciation]
                    if unit_splits[pronunciation] + depth + 1 == unit_splits[pronunciation + 1]:
                        add_word_end(src, unit, word_arc, pronunciation, score - potential)
                    else:
                        entry_arcs[entry_count] = word_arc
                        entry_pronunciations[entry_count] = pronunciation
                        entry_count += 1
                        child_potential = max(child_potential, score)

                if entry_count > child_begin + 1:
                    add_arc(src, state_count, unit, 0, child_potential - potential, 0.0)
                    set_node(
                        node_count,
                        state_count,
                        depth + 1,
                        child_begin,
                        entry_count,
                        child_potential,
                    )
                    node_count += 1
                    word_states[state_count] = word_state
                    state_count += 1
                elif entry_count == child_begin + 1:
                    word_arc = entry_arcs[child_begin]
                    pronunciation = entry_pronunciations[child_begin]
                    dst = graph.dst[word_arc]
                    slot = find_hash_slot(
                        chain_table, chain_dst, chain_pronunciations, dst, pronunciation
                    )
                    if chain_table[slot] < 0:
                        chain_table[slot] = state_count
                        chain_dst[state_count] = dst
                        chain_pronunciations[state_count] = pronunciation
                        state_count = add_chain(state_count, word_state, word_arc, pronunciation)
                    chain_state = chain_table[slot] + depth
                    add_arc(src, chain_state, unit, 0, child_potential - potential, 0.0)
        root_splits[word_state + 1] = next_rows[_ROOT_ARCS]

    arc_count = next_rows[_INTERNAL_ARCS]
    return PrefixTrees(
        arcs[:arc_count],
        scores[:arc_count],
        root_splits,
        root_arc_capacity,
        boundary_count,
        word_states[:state_count],
    )
