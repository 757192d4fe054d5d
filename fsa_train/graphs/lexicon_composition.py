"""Composition of the lexicon with word graphs (L o G), which gives unit graphs with no epsilons.

The pronunciations of the words that leave a state form a prefix tree, whose scores are pushed
towards its root. Once a branch holds a single pronunciation, it joins a suffix chain: a linear
path that all arcs with that pronunciation and destination share.

A word is output on the arc of its last unit. Homophones therefore need no disambiguation symbols,
and the result is never larger than one linear path for each word. That last arc is copied to each
state in the epsilon closure of its destination, so back-off adds only a few arcs for each state,
whatever the number of units.

With W word graph states and G graphs, the output states are numbered as follows:

    2 q             word state q, before the optional silence
    2 q + 1         word state q, after the silence
    2 (W + g) + i   the same pair for a copy of graph g's start state. No word arc enters this
                    copy, so its outgoing arcs cover the start state's epsilon closure.
    2 (W + G) ...   the states of the prefix trees and the suffix chains
"""

from typing import NamedTuple

import numpy as np

from fsa_train.common.errors import InputError
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.graphs.prefix_trees import (
    DST,
    LEXICON_SCORE,
    SCORE,
    SRC,
    UNIT,
    WORD,
    PrefixTrees,
    build_prefix_trees,
)
from fsa_train.graphs.pronunciations import Pronunciations
from fsa_train.jit.decorators import compile_kernel


class UnitGraph(NamedTuple):
    """Unit graphs with S states and A arcs, and their relation to the word graphs.

    Attributes:
        graph: The graphs, whose labels are units.
        words: (A,) the word that each arc completes, or 0.
        lexicon_scores: (A,) the part of each score that comes from pronunciation and silence
            probabilities. Along a path, the rest sums to the word graph's score.
        word_states: (S,) the last word graph state on the way to each state.
    """

    graph: CsrGraph
    words: np.ndarray
    lexicon_scores: np.ndarray
    word_states: np.ndarray


def compose_lexicon(
    graph: CsrGraph,
    pronunciations: Pronunciations,
    silence: int,
    silence_probability: float | np.ndarray | None,
) -> UnitGraph:
    """Replace each word of the word graphs by its pronunciations, and remove epsilons.

    Args:
        graph: Word graphs, in which each state's arcs are sorted by label.
        pronunciations: The pronunciations of their labels.
        silence: The unit that is optional before and after each word, or 0 for none.
        silence_probability: The probability of that unit at each word boundary, or (W,) at each
            word state. With None, both its presence and its absence score 0.

    Returns:
        The unit graphs.

    Raises:
        InputError: A word graph has an epsilon cycle with a positive score.
    """
    word_state_count = len(graph.row_splits) - 1
    silence_scores, no_silence_scores = np.zeros((2, word_state_count))
    if silence and silence_probability is not None:
        silence_scores[:] = np.log(silence_probability)
        no_silence_scores[:] = np.log1p(-silence_probability)
    trees = build_prefix_trees(graph, pronunciations)
    has_converged, closures = _compute_epsilon_closures(graph, trees.root_splits)
    if not has_converged:
        raise InputError("the word graph has a cycle of epsilons with a positive score")

    # The first pass counts each state's arcs, and the second writes them in order of state.
    inputs = trees, closures, silence, silence_scores, no_silence_scores
    row_splits = np.zeros(len(trees.word_states) + 1, np.int64)
    _connect_trees(*inputs, False, row_splits[1:], np.empty((3, 0), np.int64), np.empty((2, 0)))
    row_splits = row_splits.cumsum()
    arcs = np.empty((3, row_splits[-1]), np.int64)
    arc_scores = np.empty((2, row_splits[-1]))
    _connect_trees(*inputs, True, row_splits[:-1].copy(), arcs, arc_scores)

    starts = 2 * (word_state_count + np.arange(len(graph.starts)))
    unit_graph = CsrGraph(starts, row_splits, arcs[DST], arcs[UNIT], arc_scores[SCORE])
    return UnitGraph(unit_graph, arcs[WORD], arc_scores[LEXICON_SCORE], trees.word_states)


@compile_kernel
def _compute_epsilon_closures(
    graph: CsrGraph, root_splits: np.ndarray
) -> tuple[bool, tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Find the states that each word state reaches through epsilons, with the best scores.

    From each state q, the Bellman-Ford algorithm with a queue computes:

        best[q] = 0
        best[r'] = max of best[r] + arc.score, over the epsilon arcs r -> r'

    A closure omits the states whose prefix tree is empty. If it includes q, q comes first.

    Args:
        graph: Word graphs with W states.
        root_splits: (W + 1,) as in `PrefixTrees`.

    Returns:
        False if a cycle with a positive score prevents convergence, and otherwise True; and the
        closures as a ragged array: its row splits (W + 1,), its states and their scores.
    """
    state_count = len(graph.row_splits) - 1
    best_scores = np.full(state_count, -np.inf)
    row_splits = np.zeros(state_count + 1, np.int64)
    # An empty slice of a list tells numba the type of the items.
    closure_states = [0][:0]
    closure_scores = [0.0][:0]
    queue = [(0, 0)]  # Each item is a state and the number of arcs on the path to it.
    for source in range(state_count):
        best_scores[source] = 0.0
        queue[0] = (source, 0)
        queue_begin = 0
        queue_end = 1
        while queue_begin < queue_end:
            state, path_length = queue[queue_begin]
            queue_begin += 1
            if path_length > state_count:
                return False, (row_splits, row_splits, best_scores)
            for arc in range(graph.row_splits[state], graph.row_splits[state + 1]):
                if graph.labels[arc] > 0:
                    break  # Epsilons are sorted before words.
                dst = graph.dst[arc]
                score = best_scores[state] + graph.scores[arc]
                if graph.labels[arc] == 0 and score > best_scores[dst]:
                    if queue_end == len(queue):
                        queue.append((0, 0))
                    best_scores[dst] = score
                    queue[queue_end] = (dst, path_length + 1)
                    queue_end += 1
        for index in range(queue_end):
            state = queue[index][0]
            if best_scores[state] > -np.inf and root_splits[state] < root_splits[state + 1]:
                closure_states.append(state)
                closure_scores.append(best_scores[state])
            best_scores[state] = -np.inf  # This also skips the state if it was queued twice.
        row_splits[source + 1] = len(closure_states)
    return True, (row_splits, np.array(closure_states), np.array(closure_scores))


@compile_kernel
def _connect_trees(
    trees: PrefixTrees,
    closures: tuple[np.ndarray, np.ndarray, np.ndarray],
    silence: int,
    silence_scores: np.ndarray,
    no_silence_scores: np.ndarray,
    should_write: bool,
    next_arcs: np.ndarray,
    output_arcs: np.ndarray,
    output_scores: np.ndarray,
) -> None:
    """Count or write the arcs of the unit graphs, which have S states and A arcs.

    The arcs of word state q's root leave both 2 q, with q's no-silence score added, and 2 q + 1. A
    silence arc leads from 2 q to 2 q + 1. Each arc that outputs a word and enters 2 q is replaced
    by one arc to 2 r for each r in q's epsilon closure, with the closure's score added.

    Args:
        trees: The prefix trees.
        closures: The ragged array from `_compute_epsilon_closures`.
        silence: The silence unit, or 0 for none.
        silence_scores: (W,) the score of a silence at each word state.
        no_silence_scores: (W,) the score of a word boundary without silence.
        should_write: Whether to write the arcs, or only count them.
        next_arcs: (S,) the index for each state's next arc, which is incremented for each arc.
        output_arcs: (3, A) receives the rows `DST`, `UNIT` and `WORD`.
        output_scores: (2, A) receives the rows `SCORE` and `LEXICON_SCORE`.
    """
    arcs, scores, root_splits, first_internal_arc, boundary_count, word_states = trees
    closure_splits, closure_states, closure_scores = closures
    word_state_count = len(root_splits) - 1

    def write_arc(
        arc: int, dst: int, unit: int, word: int, score: float, lexicon_score: float
    ) -> None:
        output_arcs[DST, arc] = dst
        output_arcs[UNIT, arc] = unit
        output_arcs[WORD, arc] = word
        output_scores[SCORE, arc] = score
        output_scores[LEXICON_SCORE, arc] = lexicon_score

    def add_arcs(
        src: int, dst: int, unit: int, word: int, score: float, lexicon_score: float
    ) -> None:
        if word:
            begin = closure_splits[dst // 2]
            end = closure_splits[dst // 2 + 1]
            if should_write:
                for index in range(begin, end):
                    arc = next_arcs[src] + index - begin
                    closure_dst = 2 * closure_states[index]
                    total_score = score + closure_scores[index]
                    write_arc(arc, closure_dst, unit, word, total_score, lexicon_score)
            next_arcs[src] += end - begin
        else:
            if should_write:
                write_arc(next_arcs[src], dst, unit, word, score, lexicon_score)
            next_arcs[src] += 1

    def copy_arc(arc: int, src: int, score: float, lexicon_score: float) -> None:
        add_arcs(src, arcs[arc, DST], arcs[arc, UNIT], arcs[arc, WORD], score, lexicon_score)

    for arc in range(first_internal_arc, len(arcs)):
        copy_arc(arc, arcs[arc, SRC], scores[arc, SCORE], scores[arc, LEXICON_SCORE])

    for boundary in range(boundary_count):
        before_silence = 2 * boundary
        after_silence = 2 * boundary + 1
        word_state = word_states[before_silence]
        silence_score = silence_scores[word_state]
        no_silence_score = no_silence_scores[word_state]
        begin = closure_splits[word_state]
        end = closure_splits[word_state + 1]
        if boundary < word_state_count:
            # The incoming arcs already cover the closure, so only this state's root is needed.
            has_root = begin < end and closure_states[begin] == word_state
            end = begin + 1 if has_root else begin
        for index in range(begin, end):
            root = closure_states[index]
            for arc in range(root_splits[root], root_splits[root + 1]):
                score = scores[arc, SCORE] + closure_scores[index]
                lexicon_score = scores[arc, LEXICON_SCORE]
                copy_arc(
                    arc, before_silence, score + no_silence_score, lexicon_score + no_silence_score
                )
                if silence:
                    copy_arc(arc, after_silence, score, lexicon_score)
        if silence:
            add_arcs(before_silence, after_silence, silence, 0, silence_score, silence_score)
