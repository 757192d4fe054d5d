"""Decoding of out-of-vocabulary words: `<unk>` as any well-formed sequence of characters or pieces.

Before composition, `<unk>` gets one pronunciation for each possible first unit, followed by a
placeholder label. It thus shares its first arc with the known words, and only one node of one
prefix tree grows with the number of units. After composition, the placeholder arcs are replaced by
a bigram over units, which is estimated from the pronunciations in the lexicon.
"""

import re
from typing import NamedTuple

import numpy as np

from fsa_train.common.errors import InputError
from fsa_train.common.text import is_unspaced
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.ragged import compute_host_row_splits
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.graphs.lexicon import OPEN_WORDS, SILENCE, Lexicon
from fsa_train.graphs.lexicon_composition import UnitGraph, compose_lexicon
from fsa_train.graphs.pronunciations import Pronunciations
from fsa_train.graphs.tokenizers import WORD_MARK
from fsa_train.graphs.word_graphs import WordGraph

# The states of the automaton that accepts one well-formed word. Only the last is final.
WORD_START, WORD_INCOMPLETE, WORD_COMPLETE = range(3)
DEFAULT_UNKNOWN_COST = 4.0
# This replaces a cost of 0 in `unknown_scores`, whose nonzero entries mark the unknown words.
_NEGLIGIBLE_COST = 1e-30
_BIGRAM_PSEUDOCOUNT = 0.1
_SPECIAL_TOKEN = re.compile(r"<(?!0x[0-9A-F]{2}>).+>|\[.+\]")  # It does not match byte pieces.


class OpenVocabularyGraph(NamedTuple):
    """A unit graph with A arcs that accepts any word.

    Attributes:
        unit_graph: The graph.
        words: The word table, including the symbol that is output for an unknown word.
        unknown_scores: (A,) minus the unknown word cost on the first or second arc of each unknown
            word, and 0 on all other arcs.
    """

    unit_graph: UnitGraph
    words: SymbolTable
    unknown_scores: np.ndarray


class _UnitBigram(NamedTuple):
    """A bigram over the U units within a word. Of its R states, state 0 is the word's start.

    Attributes:
        state_units: (R,) the unit that precedes each state, or 0 for state 0.
        unit_states: (U + 1,) the state after each unit, or 0 if no unit can follow it in a word.
        next_scores: (R, U + 1) the log-probability of the next unit in each state.
        end_scores: (U + 1,) the log-probability that the word ends after each unit.
    """

    state_units: np.ndarray
    unit_states: np.ndarray
    next_scores: np.ndarray
    end_scores: np.ndarray


class _ArcList(NamedTuple):
    """The arcs of a `UnitGraph` in any order. `is_marked` selects those for `unknown_scores`."""

    src: np.ndarray
    dst: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    words: np.ndarray
    lexicon_scores: np.ndarray
    is_marked: np.ndarray


def make_word_transitions(lexicon: Lexicon, unspaced_are_words: bool = True) -> np.ndarray:
    """Build the automaton that accepts the unit sequences that form one well-formed word.

    Args:
        lexicon: Its U units are characters or pieces. With phones, no transition is allowed.
        unspaced_are_words: Whether each character of a script without spaces is a complete word.

    Returns:
        (3, U + 1) the next state by state (`WORD_START`, `WORD_INCOMPLETE` or `WORD_COMPLETE`)
        and unit. It is 0 where the unit is not allowed.
    """
    unit_names = list(lexicon.units)
    transitions = np.zeros((3, len(unit_names)), np.int64)
    has_mark = np.array([name.startswith(WORD_MARK) for name in unit_names])
    is_speech = np.array([unit > 0 and name != SILENCE for unit, name in enumerate(unit_names)])
    is_word_internal = is_speech & ~has_mark
    if lexicon.tokenizer_kind == "characters":
        is_word = np.array([unspaced_are_words and is_unspaced(name) for name in unit_names])
        transitions[WORD_START, is_word] = WORD_COMPLETE
        if has_mark.any():
            is_letter = is_word_internal & ~is_word
            transitions[WORD_START, is_letter] = WORD_INCOMPLETE
            transitions[WORD_INCOMPLETE, is_letter] = WORD_INCOMPLETE
            transitions[WORD_INCOMPLETE, has_mark] = WORD_COMPLETE
    elif lexicon.tokenizer_kind == "pieces":
        transitions[WORD_START, has_mark] = WORD_COMPLETE
        transitions[WORD_COMPLETE, is_word_internal] = WORD_COMPLETE
    return transitions


def compose_open_lexicon(
    word_graph: WordGraph,
    lexicon: Lexicon,
    silence: int,
    silence_probability: float | np.ndarray,
    unknown_cost: float,
) -> OpenVocabularyGraph:
    """Compose like `compose_lexicon`, with a self-loop for unknown words at state 0.

    Args:
        word_graph: One word graph. In the graph of an n-gram, state 0 is the unigram state.
        lexicon: It supplies the units and the tokenizer.
        silence: The unit that is optional before and after each word, or 0 for none.
        silence_probability: The probability of that unit, as for `compose_lexicon`.
        unknown_cost: The cost of each unknown word in nats, in addition to the unit bigram's.

    Returns:
        The unit graph, with its word table and its unknown word scores.

    Raises:
        InputError: The units are neither characters nor pieces.
    """
    if not lexicon.is_open_vocabulary:
        raise InputError(
            f"unknown_cost={unknown_cost} requires character or sentencepiece units, but the "
            "units of this Lang are phones"
        )
    transitions = make_word_transitions(lexicon)
    transitions[:, [bool(_SPECIAL_TOKEN.fullmatch(name)) for name in lexicon.units]] = 0
    bigram = _estimate_bigram(word_graph.pronunciations, transitions)
    words = word_graph.words.make_extension()
    unknown_word = words.add(next(word for word in OPEN_WORDS if lexicon.find_word(word) is None))

    placeholder_word = len(word_graph.pronunciations.word_splits) - 1
    unit_graph = compose_lexicon(
        _add_self_loop(word_graph.graph, placeholder_word, -unknown_cost),
        word_graph.pronunciations.concatenate_words(_make_placeholder_word(bigram)),
        silence,
        silence_probability,
    )
    arcs = _replace_placeholders(unit_graph, bigram, placeholder_word, unknown_word)

    word_states = np.pad(unit_graph.word_states, (0, len(bigram.state_units)))
    order = np.argsort(arcs.src, kind="stable")
    graph = CsrGraph(
        unit_graph.graph.starts,
        compute_host_row_splits(np.bincount(arcs.src, minlength=len(word_states))),
        arcs.dst[order],
        arcs.labels[order],
        arcs.scores[order],
    )
    return OpenVocabularyGraph(
        UnitGraph(graph, arcs.words[order], arcs.lexicon_scores[order], word_states),
        words,
        np.where(arcs.is_marked[order], -(unknown_cost or _NEGLIGIBLE_COST), 0),
    )


def _estimate_bigram(pronunciations: Pronunciations, transitions: np.ndarray) -> _UnitBigram:
    """Estimate a bigram that gives every word that `transitions` accepts a nonzero probability."""
    # A unit leads to the same state of the word automaton from every state that allows it.
    word_states = transitions.max(0)
    can_continue = (word_states != WORD_START) & transitions.any(1)[word_states]
    state_units = np.r_[0, np.flatnonzero(can_continue)]
    unit_states = np.zeros(len(word_states), np.int64)
    unit_states[state_units] = np.arange(len(state_units))
    is_allowed = transitions[word_states[state_units]] > 0
    is_allowed[:, 0] = word_states[state_units] == WORD_COMPLETE

    # Unit 0 stands for the word's start as a previous unit, and for its end as a next unit.
    previous_units = np.roll(pronunciations.units, 1)
    previous_units[pronunciations.row_splits[:-1]] = 0
    last_units = pronunciations.units[pronunciations.row_splits[1:] - 1]
    previous_units = np.r_[previous_units, last_units]
    next_units = np.r_[pronunciations.units, np.zeros_like(last_units)]
    has_state = (previous_units == 0) | (unit_states[previous_units] > 0)
    counts = np.full(is_allowed.shape, _BIGRAM_PSEUDOCOUNT)
    np.add.at(counts, (unit_states[previous_units[has_state]], next_units[has_state]), 1)
    counts[~is_allowed] = 0
    with np.errstate(divide="ignore"):
        next_scores = np.log(counts / counts.sum(1, keepdims=True).clip(_BIGRAM_PSEUDOCOUNT))

    end_scores = np.where(word_states == WORD_COMPLETE, 0.0, -np.inf)
    end_scores[state_units] = next_scores[:, 0]
    next_scores[:, 0] = -np.inf
    return _UnitBigram(state_units, unit_states, next_scores, end_scores)


def _add_self_loop(graph: CsrGraph, label: int, score: float) -> CsrGraph:
    """Return `graph` with a self-loop as the last arc of state 0."""
    arc_index = graph.row_splits[1]
    return CsrGraph(
        graph.starts,
        np.r_[0, graph.row_splits[1:] + 1],
        np.insert(graph.dst, arc_index, 0),
        np.insert(graph.labels, arc_index, label),
        np.insert(graph.scores, arc_index, score),
    )


def _make_placeholder_word(bigram: _UnitBigram) -> Pronunciations:
    """Return one word: each first unit u alone, or followed by the placeholder U + 1 + u."""
    first_placeholder = len(bigram.unit_states)
    first_unit_scores = bigram.next_scores[0]
    one_unit_scores = first_unit_scores + bigram.end_scores
    single_units = np.flatnonzero(np.isfinite(one_unit_scores))
    prefix_units = np.flatnonzero(np.isfinite(first_unit_scores) & (bigram.unit_states > 0))
    return Pronunciations(
        np.array([0, len(single_units) + len(prefix_units)]),
        compute_host_row_splits([1] * len(single_units) + [2] * len(prefix_units)),
        np.r_[single_units, np.c_[prefix_units, first_placeholder + prefix_units].ravel()],
        np.r_[one_unit_scores[single_units], first_unit_scores[prefix_units]],
    )


def _replace_placeholders(
    unit_graph: UnitGraph, bigram: _UnitBigram, placeholder_word: int, unknown_word: int
) -> _ArcList:
    """Return the arcs of `unit_graph`, with the bigram's arcs instead of the placeholder arcs.

    With S states in `unit_graph`, state r of the bigram becomes state S + r.
    """
    _, row_splits, dst, labels, scores = unit_graph.graph
    state_count = len(row_splits) - 1
    src = np.repeat(np.arange(state_count), np.diff(row_splits))
    first_placeholder = len(bigram.unit_states)
    is_placeholder = labels >= first_placeholder
    # Apart from the placeholder arcs, only the unknown words of one unit output this word.
    is_unknown = unit_graph.words == placeholder_word
    words = np.where(is_unknown, unknown_word, unit_graph.words)
    columns = src, dst, labels, scores, words, unit_graph.lexicon_scores, is_unknown
    arc_lists = [_ArcList(*(column[~is_placeholder] for column in columns))]

    # The bigram's arcs leave the sources of the placeholder arcs, and its own states except 0.
    bigram_states = np.arange(1, len(bigram.state_units))
    sources = np.r_[src[is_placeholder], state_count + bigram_states]
    previous_units = np.r_[labels[is_placeholder] - first_placeholder, bigram.state_units[1:]]
    source_scores = np.r_[scores[is_placeholder], np.zeros(len(bigram_states))]
    next_scores = bigram.next_scores[bigram.unit_states[previous_units]]

    def make_bigram_arcs(unit_scores: np.ndarray, unit_dst: np.ndarray, word: int) -> _ArcList:
        bigram_scores = next_scores + unit_scores
        source_indices, units = np.nonzero(np.isfinite(bigram_scores))
        arc_scores = bigram_scores[source_indices, units]
        is_second_unit = sources[source_indices] < state_count
        first_unit_scores = bigram.next_scores[0, previous_units[source_indices]]
        return _ArcList(
            src=sources[source_indices],
            dst=unit_dst[units],
            labels=units,
            scores=source_scores[source_indices] + arc_scores,
            words=np.full_like(units, word),
            # The bigram acts as the pronunciation model, so rescoring must keep its scores.
            lexicon_scores=arc_scores + np.where(is_second_unit, first_unit_scores, 0),
            is_marked=is_second_unit,
        )

    # Each unit either continues the word, or ends it and returns to state 0.
    continue_scores = np.where(bigram.unit_states > 0, 0, -np.inf)
    arc_lists += [
        make_bigram_arcs(continue_scores, state_count + bigram.unit_states, 0),
        make_bigram_arcs(bigram.end_scores, np.zeros_like(bigram.unit_states), unknown_word),
    ]
    return _ArcList(*map(np.concatenate, zip(*arc_lists, strict=True)))
