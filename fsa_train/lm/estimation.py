"""Estimating n-gram models of words, and the unit n-gram of MMI's numerator and denominator.

A unit is a phone, a character or a word piece.
"""

import contextlib
import graphlib
import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from kaldingram.train import NgramCounts

from fsa_train.common.errors import InputError
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.lm.arpa import SENTENCE_START, Ngrams, make_ngram_graph, parse_arpa

MAX_UNIT_NGRAM_ARCS = 20_000_000
_UNSEEN_UNIT_SCORE = -25.0  # The log-probability of a unit that a given model lacks.


def estimate_ngrams(
    sentences: Iterable[Sequence[str]], vocabulary: Iterable[str], order: int
) -> Ngrams:
    """Return the n-grams of the model that `estimate_arpa` estimates from the same arguments."""
    return parse_arpa(estimate_arpa(sentences, vocabulary, order), "the estimated model")


def discard_progress_bars() -> contextlib.AbstractContextManager[object]:
    """Return a context that discards standard error, where kaldingram draws progress bars."""
    return contextlib.redirect_stderr(io.StringIO())


def estimate_arpa(sentences: Iterable[Sequence[str]], vocabulary: Iterable[str], order: int) -> str:
    """Estimate an interpolated Kneser-Ney model.

    Args:
        sentences: The training text, as sequences of words without `<s>` and `</s>`.
        vocabulary: Words that get a unigram even if they do not occur in `sentences`. Every
            sequence of them has a nonzero probability.
        order: The length of the longest n-grams, at least 1.

    Returns:
        The model in ARPA format.
    """
    if order < 1:
        raise InputError(f"the n-gram order must be at least 1, not {order}")
    estimator = NgramCounts(order)
    for sentence in sentences:
        estimator.add_raw_counts_from_line(" ".join(sentence))
    for word in vocabulary:
        # Lower orders count a word's distinct left contexts, so it gets the dummy context "".
        estimator.add_count((), word, "", 1)
    if order == 1:
        # <s> is never predicted. In higher-order models it has no left context, and so no count.
        unigrams = estimator.counts[0][()]
        unigrams.total_count -= unigrams.word_to_count.get(SENTENCE_START, 0)
        unigrams.word_to_count[SENTENCE_START] = 0
    arpa_file = io.StringIO()
    with discard_progress_bars():
        estimator.cal_discounting_constants()
        # A small text can give a discount of 1, which leaves its n-grams no probability.
        estimator.d[1:] = np.clip(estimator.d[1:], 0.1, 0.9).tolist()
        estimator.cal_f()
        estimator.cal_bow()
        _interpolate_orders(estimator, order)
        estimator.print_as_arpa(arpa_file)
    return arpa_file.getvalue()


def _interpolate_orders(estimator: NgramCounts, order: int) -> None:
    """Turn a back-off model into an interpolated one, in place.

    A graph also has a back-off path beside each explicit n-gram. After interpolation, that path
    never scores higher than the n-gram.
    """
    for history_length in range(1, order):
        lower_order = estimator.counts[history_length - 1]
        for history, entry in estimator.counts[history_length].items():
            probabilities = entry.word_to_f
            backoff_weight = 1 - sum(probabilities.values())
            lower_order[history[:-1]].word_to_bow[history[-1]] = backoff_weight
            for word in probabilities:
                probabilities[word] += backoff_weight * lower_order[history[1:]].word_to_f[word]


class UnitNgram(NamedTuple):
    """An n-gram model over the units 1 to U, as a dense transition table with H history states.

    It is deterministic and has no back-off arcs: every state has an arc for every unit.

    Attributes:
        next_states: (H, U + 1) the destination state, by state and unit. Column 0 is ignored.
        scores: (H, U + 1) log-probabilities. Column 0 is that of ending the utterance.
        start: The start state.
    """

    next_states: np.ndarray
    scores: np.ndarray
    start: int


def estimate_unit_ngram(
    unit_sequences: Iterable[Sequence[int]], num_units: int, order: int
) -> UnitNgram:
    """Estimate a Kneser-Ney model of this `order` from sequences of the units 1 to `num_units`."""
    unit_names = [str(unit) for unit in range(num_units + 1)]
    sentences = ([unit_names[unit] for unit in sequence] for sequence in unit_sequences)
    ngrams = estimate_ngrams(sentences, unit_names[1:], order)
    units_by_name = {name: unit for unit, name in enumerate(unit_names)}
    model = remove_backoff(make_ngram_graph(ngrams, units_by_name.get), num_units)
    # Renormalize: if every unit has followed a history, no unit receives its back-off mass.
    model.scores[:] -= np.logaddexp.reduce(model.scores, 1, keepdims=True)
    return model


def remove_backoff(graph: CsrGraph, num_units: int) -> UnitNgram:
    """Expand the back-off arcs of an n-gram graph into an arc for every state and unit.

    Args:
        graph: One graph over the units 1 to `num_units`, whose epsilon arcs back off. A unit that
            it lacks gets the unigram score `_UNSEEN_UNIT_SCORE`.
        num_units: The number of units, U.

    Raises:
        InputError: The result would have more than `MAX_UNIT_NGRAM_ARCS` arcs.
    """
    num_states = len(graph.row_splits) - 1
    num_arcs = num_states * (num_units + 1)
    if num_arcs > MAX_UNIT_NGRAM_ARCS:
        raise InputError(
            f"the n-gram over {num_units} units has {num_arcs:,} arcs, and the "
            f"limit is {MAX_UNIT_NGRAM_ARCS:,}: lower unit_order"
        )
    next_states = np.zeros((num_states, num_units + 1), np.int64)
    scores = np.full(next_states.shape, _UNSEEN_UNIT_SCORE)

    # The row of a state starts as a copy of its back-off state's, which must therefore come first.
    src = np.repeat(np.arange(num_states), np.diff(graph.row_splits))
    is_backoff_arc = graph.labels == 0
    dependencies: dict[int, list[int]] = {state: [] for state in range(num_states)}
    for state, backoff_state in zip(
        src[is_backoff_arc].tolist(), graph.dst[is_backoff_arc].tolist(), strict=True
    ):
        dependencies[state] = [backoff_state]
    for state in graphlib.TopologicalSorter(dependencies).static_order():
        arcs = np.arange(graph.row_splits[state], graph.row_splits[state + 1])
        for backoff_arc in arcs[is_backoff_arc[arcs]]:
            next_states[state] = next_states[graph.dst[backoff_arc]]
            scores[state] = scores[graph.dst[backoff_arc]] + graph.scores[backoff_arc]
        explicit_arcs = arcs[~is_backoff_arc[arcs]]
        columns = np.maximum(graph.labels[explicit_arcs], 0)  # The final weight goes to column 0.
        next_states[state, columns] = graph.dst[explicit_arcs]
        scores[state, columns] = graph.scores[explicit_arcs]
    return UnitNgram(next_states, scores, int(graph.starts[0]))


def make_unit_graph(model: UnitNgram) -> CsrGraph:
    """Return the model as a graph in which each state has a final weight and U unit arcs."""
    num_states, arcs_per_state = model.scores.shape
    labels = np.tile(np.r_[-1, 1:arcs_per_state], num_states)
    row_splits = np.arange(num_states + 1) * arcs_per_state
    return CsrGraph(
        np.array([model.start]), row_splits, model.next_states.ravel(), labels, model.scores.ravel()
    )
