"""Determinization of unit graphs, combined with their intersection with the unit n-gram.

Two choices of pronunciations can give the same unit sequence. A numerator that counted such a
sequence twice could score higher than the denominator. Weighted subset construction in the
tropical semiring (Mohri, 1997) keeps each sequence once, with its best score.

An output state is a state of the unit n-gram together with a subset. A subset is a set of
elements, each of which is an input state with a residual: the score of the best path to that
state, minus the score that the output arcs have already carried. Residuals are at most 0.
"""

from typing import NamedTuple

import numpy as np

from fsa_train.common.errors import InputError
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.jit.decorators import compile_inline_without_refcount, compile_kernel
from fsa_train.lm.estimation import UnitNgram

# The limit on the elements of all subsets. With weighted cycles, the construction may not end.
MAX_SUBSET_ELEMENTS = 5_000_000
_RESIDUAL_TOLERANCE = 1e-6  # Residuals that differ by no more than this are equal.
_MIN_HASHED_RESIDUAL = -1e9  # Lower residuals are clamped, so that quantizing cannot overflow.
# Capacity for a final arc, for the next graph's start state, and for the last row split.
_RESERVED_CAPACITY = 3


class _Subsets(NamedTuple):
    """The output states, in arrays with a capacity of N states and N elements.

    Attributes:
        ngram_states: (N,) the n-gram state of each output state.
        min_word_states: (N,) the lowest word graph state among each output state's elements.
        row_splits: (N,) output state s has the elements `row_splits[s]:row_splits[s + 1]`.
        input_states: (N,) the input state of each element.
        residuals: (N,) the residual of each element.
        hash_table: (2 N,) output states, or -1 in an empty slot. N is a power of 2.
    """

    ngram_states: np.ndarray
    min_word_states: np.ndarray
    row_splits: np.ndarray
    input_states: np.ndarray
    residuals: np.ndarray
    hash_table: np.ndarray


def determinize_numerators(
    graph: CsrGraph, word_states: np.ndarray, ngram: UnitNgram
) -> tuple[CsrGraph, np.ndarray]:
    """Determinize unit graphs, and add the unit n-gram's scores to them.

    Args:
        graph: Unit graphs with S states in total, and no epsilons.
        word_states: (S,) the word graph state that each state derives from.
        ngram: The unit n-gram.

    Returns:
        The deterministic graphs, and for each of their states the minimum of `word_states` over
        its subset.

    Raises:
        InputError: The subsets would exceed `MAX_SUBSET_ELEMENTS`.
    """
    capacity = 1 << (len(graph.row_splits) + len(graph.dst)).bit_length()
    # Restarting with larger arrays is several times faster than appending to lists.
    while True:
        subsets, output = _allocate_buffers(len(graph.starts), capacity)
        graph_count, state_count, element_count = _run_subset_construction(
            graph, word_states, ngram, subsets, output
        )
        if graph_count == len(graph.starts):
            break
        if element_count > MAX_SUBSET_ELEMENTS:
            raise InputError(
                f"word graph {graph_count} cannot be determinized within "
                f"{MAX_SUBSET_ELEMENTS:,} states: prune it, or remove the scores from its cycles"
            )
        capacity *= 4
    arc_count = output.row_splits[state_count]
    deterministic_graph = CsrGraph(
        output.starts,
        output.row_splits[: state_count + 1],
        output.dst[:arc_count],
        output.labels[:arc_count],
        output.scores[:arc_count],
    )
    return deterministic_graph, subsets.min_word_states[:state_count]


def _allocate_buffers(graph_count: int, capacity: int) -> tuple[_Subsets, CsrGraph]:
    """Return empty subsets and output graphs for `capacity` states, elements and arcs."""
    ngram_states, min_word_states, subset_splits, input_states, arc_splits, dst, labels = np.empty(
        (7, capacity), np.int64
    )
    residuals, scores = np.empty((2, capacity))
    hash_table = np.full(2 * capacity, -1, np.int32)
    return (
        _Subsets(ngram_states, min_word_states, subset_splits, input_states, residuals, hash_table),
        CsrGraph(np.empty(graph_count, np.int64), arc_splits, dst, labels, scores),
    )


@compile_kernel
def _run_subset_construction(
    graph: CsrGraph, word_states: np.ndarray, ngram: UnitNgram, subsets: _Subsets, output: CsrGraph
) -> tuple[int, int, int]:
    """Determinize each graph breadth first, until all are complete or the capacity is exhausted.

    A start state has the n-gram's start state, and one element: the input's start state, with
    residual 0. An output state with n-gram state h and elements (q, residual[q]) has one arc for
    each unit u that leaves any q:

        best[q'] = max of residual[q] + arc.score, over the arcs q -> q' with label u
        score = max(best) + ngram.scores[h, u]
        destination = ngram.next_states[h, u], with the elements (q', best[q'] - max(best))

    The score of its final arc is computed in the same way from the input's final arcs.

    Args:
        graph: The input unit graphs, with S states.
        word_states: (S,) the word graph state that each input state derives from.
        ngram: The unit n-gram.
        subsets: Receives the output states.
        output: Receives the output arcs.

    Returns:
        The numbers of complete graphs, of output states and of subset elements.
    """
    ngram_states, min_word_states, subset_splits, input_states, residuals, hash_table = subsets
    capacity = len(input_states)
    # The input arcs that leave the current subset form one linked list for each unit.
    list_heads = np.full(ngram.scores.shape[1], -1)
    next_in_list = np.empty(len(graph.dst), np.int64)
    active_units = np.empty(ngram.scores.shape[1], np.int64)  # those whose list is not empty
    path_scores = np.empty(len(graph.dst))  # each input arc's score plus its source's residual
    best_scores = np.full(len(graph.row_splits), -np.inf)
    state = 0
    state_count = 0
    arc_count = 0
    subset_splits[0] = 0
    output.row_splits[0] = 0

    for graph_index in range(len(graph.starts)):
        output.starts[graph_index] = state_count
        ngram_states[state_count] = ngram.start
        input_states[subset_splits[state_count]] = graph.starts[graph_index]
        residuals[subset_splits[state_count]] = 0.0
        subset_splits[state_count + 1] = subset_splits[state_count] + 1
        state_count += 1

        while state < state_count:
            # Group the arcs that leave the subset by unit.
            ngram_state = ngram_states[state]
            final_score = -np.inf
            active_unit_count = 0
            required_capacity = _RESERVED_CAPACITY
            min_word_state = word_states[input_states[subset_splits[state]]]
            for element in range(subset_splits[state], subset_splits[state + 1]):
                input_state = input_states[element]
                min_word_state = min(min_word_state, word_states[input_state])
                for arc in range(graph.row_splits[input_state], graph.row_splits[input_state + 1]):
                    unit = graph.labels[arc]
                    path_scores[arc] = residuals[element] + graph.scores[arc]
                    if unit < 0:
                        final_score = max(final_score, path_scores[arc])
                    elif path_scores[arc] > -np.inf:
                        if list_heads[unit] < 0:
                            active_units[active_unit_count] = unit
                            active_unit_count += 1
                        next_in_list[arc] = list_heads[unit]
                        list_heads[unit] = arc
                        required_capacity += 1
            min_word_states[state] = min_word_state

            element_count = subset_splits[state_count]
            is_full = max(arc_count, element_count) + required_capacity > capacity
            if is_full or element_count > MAX_SUBSET_ELEMENTS:
                return graph_index, state_count, element_count

            if final_score > -np.inf:
                output.dst[arc_count] = 0
                output.labels[arc_count] = -1
                output.scores[arc_count] = final_score + ngram.scores[ngram_state, 0]
                arc_count += 1

            for unit_index in range(active_unit_count):
                # Write the destination's elements after the last subset. They are kept if the
                # destination is a new state, and are overwritten otherwise.
                unit = active_units[unit_index]
                begin = subset_splits[state_count]
                end = begin
                max_score = -np.inf
                while list_heads[unit] >= 0:
                    arc = list_heads[unit]
                    list_heads[unit] = next_in_list[arc]
                    input_dst = graph.dst[arc]
                    if best_scores[input_dst] == -np.inf:
                        input_states[end] = input_dst
                        end += 1
                    best_scores[input_dst] = max(best_scores[input_dst], path_scores[arc])
                    max_score = max(max_score, path_scores[arc])
                for element in range(begin, end):
                    residuals[element] = best_scores[input_states[element]] - max_score

                next_ngram_state = ngram.next_states[ngram_state, unit]
                slot = _find_subset_slot(
                    subsets, next_ngram_state, begin, end, best_scores, max_score
                )
                if hash_table[slot] < 0:
                    hash_table[slot] = state_count
                    ngram_states[state_count] = next_ngram_state
                    subset_splits[state_count + 1] = end
                    state_count += 1
                output.dst[arc_count] = hash_table[slot]
                output.labels[arc_count] = unit
                output.scores[arc_count] = max_score + ngram.scores[ngram_state, unit]
                arc_count += 1
                for element in range(begin, end):
                    best_scores[input_states[element]] = -np.inf

            state += 1
            output.row_splits[state] = arc_count
    return len(graph.starts), state_count, subset_splits[state_count]


@compile_inline_without_refcount
def _find_subset_slot(
    subsets: _Subsets,
    ngram_state: int,
    begin: int,
    end: int,
    best_scores: np.ndarray,
    max_score: float,
) -> int:
    """Look up a candidate output state in the hash table, by linear probing.

    Args:
        subsets: The existing output states.
        ngram_state: The candidate's n-gram state.
        begin: The index of the candidate's first element in `subsets`.
        end: The index after its last element.
        best_scores: By input state, the candidate's residual plus `max_score`, or -inf for a
            state that it lacks. This lets subsets be compared without sorting their elements.
        max_score: The maximum of `best_scores`.

    Returns:
        The slot that holds an equal state, or else the empty slot in which to insert this one.
    """
    ngram_states, _, subset_splits, input_states, residuals, hash_table = subsets
    # The hash is a sum over the elements, so it does not depend on their order.
    subset_hash = ngram_state
    for element in range(begin, end):
        residual = max(residuals[element], _MIN_HASHED_RESIDUAL)
        quantized_residual = np.int64(0.5 - residual / _RESIDUAL_TOLERANCE)
        element_hash = (input_states[element] + quantized_residual * 1000003) * 0x2545F4914F6CDD1D
        subset_hash += element_hash ^ (element_hash >> 29)
    slot_mask = len(hash_table) - 1
    slot = subset_hash & slot_mask
    while hash_table[slot] >= 0:
        state = hash_table[slot]
        element_count = subset_splits[state + 1] - subset_splits[state]
        if ngram_states[state] == ngram_state and element_count == end - begin:
            is_equal = True
            for element in range(subset_splits[state], subset_splits[state + 1]):
                residual = best_scores[input_states[element]] - max_score
                is_equal &= abs(residual - residuals[element]) <= _RESIDUAL_TOLERANCE
            if is_equal:
                break
        slot = (slot + 1) & slot_mask
    return slot


@compile_kernel
def assign_words_to_arcs(
    unit_graph: CsrGraph, word_positions: np.ndarray, word_ids: np.ndarray, arc_map: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the output words of each arc of the numerators of transcripts.

    An arc outputs the words that it completes under every segmentation of the units into words.
    For an arc from s to s', those are `word_ids[word_positions[s]:word_positions[s']]`. A final
    arc outputs the rest of its transcript.

    Args:
        unit_graph: Determinized unit graphs, with S states.
        word_positions: (S,) for each state, the index in `word_ids` of the first word that may
            be incomplete.
        word_ids: The concatenated transcripts, each of which ends with -1.
        arc_map: (A,) the arc of `unit_graph` for each arc of the class graphs, or -1 for none.

    Returns:
        The row splits (A + 1,) and the values of a ragged array of each arc's word ids.
    """
    # Each has one more entry than there are arcs, so that index -1 selects an empty range.
    word_begins = np.zeros(len(unit_graph.dst) + 1, np.int64)
    word_ends = np.zeros(len(unit_graph.dst) + 1, np.int64)
    for state in range(len(word_positions)):
        for arc in range(unit_graph.row_splits[state], unit_graph.row_splits[state + 1]):
            if unit_graph.labels[arc] >= 0:
                end = word_positions[unit_graph.dst[arc]]
            else:
                end = word_positions[state]
                while word_ids[end] >= 0:
                    end += 1
            word_begins[arc] = word_positions[state]
            word_ends[arc] = end
    row_splits = np.zeros(len(arc_map) + 1, np.int64)
    for row, arc in enumerate(arc_map):
        row_splits[row + 1] = row_splits[row] + word_ends[arc] - word_begins[arc]
    output_words = np.empty(row_splits[-1], np.int32)
    for row, arc in enumerate(arc_map):
        for offset in range(row_splits[row + 1] - row_splits[row]):
            output_words[row_splits[row] + offset] = word_ids[word_begins[arc] + offset]
    return row_splits, output_words
