"""Confusion networks, and minimum Bayes risk decoding (Xu, Povey, Mangu and Zhu, 2011).

A lattice is aligned with a sequence of N words, padded to 2 N + 1 positions with an empty position
before and after each word. A position and the words that are aligned with it form a bin.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.jit.decorators import compile_kernel
from fsa_train.jit.hash_table import find_hash_slot
from fsa_train.jit.thread_pool import run_tasks
from fsa_train.lattice.host.transfer import to_numpy
from fsa_train.lattice.host.word_distance import (
    BAND_WIDTH,
    choose_band_width,
    compute_expected_alignment,
    transpose_lattices,
)

_MAX_ITERATIONS = 100
_MIN_POSTERIOR = 1e-6  # `bins` omits the alternatives that do not exceed this.
_TIE_MARGIN = 1e-9  # A position's current word wins a tie, so that the iteration converges.
_POSTERIOR, _START, _END = range(3)  # the columns of a choice's statistics


class Choice(NamedTuple):
    """One of the alternatives in a bin of a confusion network.

    Attributes:
        word: The word id, or 0 for no word.
        posterior: The probability of the word in this bin.
        start: The word's mean start time, in frames.
        end: The word's mean end time, in frames.
    """

    word: int
    posterior: float
    start: float
    end: float


@dataclass(frozen=True, eq=False)
class ConfusionNetwork:
    """The words of one lattice, aligned into a sequence of bins whose posteriors each sum to 1.

    `Lattice.consensus` and `Lattice.confusion_networks` create confusion networks. Each has a
    hypothesis, which is the word sequence that the lattice was aligned with.

    Attributes:
        best_choices: A `(word, posterior, start, end)` for each word of the hypothesis. The
            posterior is the word's confidence, and the times are means, in frames.
        risk: An upper bound on the expected number of word errors in the hypothesis.
        table: The lattice's word table, or None if it has none.
    """

    best_choices: list[Choice]
    risk: float
    table: SymbolTable | None
    # These describe all the choices, as `_accumulate_choices` returns them.
    _keys: np.ndarray = field(repr=False)
    _statistics: np.ndarray = field(repr=False)

    @functools.cached_property
    def bins(self) -> list[list[Choice]]:
        """The bins in order, each a list of `(word, posterior, start, end)`, most probable first.

        Word 0 means no word. Alternatives to the hypothesis with a posterior of at most 1e-6 are
        omitted, and so are bins that have no word.
        """
        positions, words = self._keys.T
        posteriors = self._statistics[:, _POSTERIOR]
        is_in_hypothesis = np.arange(len(words)) <= 2 * len(self.best_choices)
        sort_keys = np.where(is_in_hypothesis, posteriors + _TIE_MARGIN, posteriors)
        order = np.lexsort((words, -sort_keys, positions))
        is_listed = (posteriors > _MIN_POSTERIOR) | is_in_hypothesis
        order = order[is_listed[order]]
        bins = defaultdict[int, list[Choice]](list)
        for (position, word), statistics in zip(
            self._keys[order].tolist(), self._statistics[order].tolist(), strict=True
        ):
            bins[position].append(Choice(word, *statistics))
        return [choices for choices in bins.values() if any(choice.word for choice in choices)]

    def __eq__(self, other: object) -> bool:
        get_fields = operator.attrgetter("best_choices", "risk", "bins")
        return isinstance(other, ConfusionNetwork) and get_fields(self) == get_fields(other)

    @property
    def words(self) -> list[int]:
        """The word ids of the hypothesis."""
        return [choice.word for choice in self.best_choices]

    @property
    def confidences(self) -> list[float]:
        """The posterior of each of `words`, from 0 to 1."""
        return [choice.posterior for choice in self.best_choices]

    @property
    def text(self) -> str | None:
        """The words of the hypothesis separated by spaces, or None if there is no word table."""
        return None if self.table is None else " ".join(self.table.get_symbols(self.words))


def make_confusion_networks(
    fsa: Fsa, sequences: Sequence[Sequence[int]], minimize_risk: bool
) -> list[ConfusionNetwork]:
    """Align each lattice with a word sequence.

    Args:
        fsa: B lattices with at most one word on an arc.
        sequences: B lists of word ids.
        minimize_risk: Whether to replace each position's word with the most probable one in its
            bin, and to realign, until the sequence converges. `sequences` must then be paths.

    Returns:
        B confusion networks.
    """
    graph, arc_map = transpose_lattices(fsa)
    start_frames = to_numpy(fsa.start.long())
    end_frames = to_numpy(fsa.end.long())
    iteration_count = _MAX_ITERATIONS if minimize_risk else 1
    networks = {}

    def align_lattice(lattice: int) -> None:
        words = np.array([word for word in sequences[lattice] if word], np.int64)
        for iteration in range(1, iteration_count + 1):
            sequence = np.zeros(2 * len(words) + 1, np.int64)
            sequence[1::2] = words
            # Risk minimisation starts from a path of the lattice, which the default band contains.
            width = BAND_WIDTH if minimize_risk else choose_band_width(graph, lattice, sequence)
            risk, arcs, positions, masses = compute_expected_alignment(
                graph, lattice, sequence, width
            )
            keys, statistics, best_sequence = _accumulate_choices(
                sequence, arcs, positions, masses, graph.labels, arc_map, start_frames, end_frames
            )
            if iteration == iteration_count or np.array_equal(best_sequence, sequence):
                break
            words = best_sequence[best_sequence > 0]
        word_statistics = statistics[1 : len(sequence) : 2].T.tolist()
        choices = list(map(Choice, words.tolist(), *word_statistics))
        networks[lattice] = ConfusionNetwork(choices, risk, fsa.word_symbols, keys, statistics)

    run_tasks(align_lattice, range(len(fsa)))
    return [networks[lattice] for lattice in range(len(fsa))]


@compile_kernel
def _accumulate_choices(
    sequence: np.ndarray,
    arcs: np.ndarray,
    positions: np.ndarray,
    masses: np.ndarray,
    words: np.ndarray,
    arc_map: np.ndarray,
    start_frames: np.ndarray,
    end_frames: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sum a soft alignment by position and word, to give the choices in each bin.

    A word's posterior is the sum of its masses at the position, and its times are means weighted by
    those masses. Word 0 has the probability that the position's words leave over.

    Args:
        sequence: (L,) the padded word ids.
        arcs, positions, masses: (P,) the aligned pairs, from `compute_expected_alignment`.
        words, arc_map: The word of each arc of the transposed graph, and its index in the `Fsa`.
        start_frames, end_frames: (A,) the times of the arcs of the `Fsa`.

    Returns:
        (N, 2) the position and word of each choice; (N, 3) its posterior, start and end; and (L,)
        the most probable word at each position. The first L choices are those of `sequence`.
    """
    length = len(sequence)
    capacity = 2 * length + len(arcs)
    keys = np.empty((capacity, 2), np.int64)
    statistics = np.zeros((capacity, 3))
    position_totals = np.zeros((length, 3))
    hash_table = np.full(2 * capacity, -1)
    choice_count = 0
    # Insert the words of `sequence`, then word 0 at every position, and then the aligned pairs.
    for index in range(capacity):
        pair = index - 2 * length
        if pair >= 0:
            position = positions[pair]
            word = words[arcs[pair]]
        else:
            position = index % length
            word = sequence[index] if index < length else 0
        bucket = find_hash_slot(hash_table, keys[:, 0], keys[:, 1], position, word)
        if hash_table[bucket] < 0:
            hash_table[bucket] = choice_count
            keys[choice_count, 0] = position
            keys[choice_count, 1] = word
            choice_count += 1
        if pair >= 0:
            arc = arc_map[arcs[pair]]
            for column, value in enumerate((1, start_frames[arc], end_frames[arc])):
                statistics[hash_table[bucket], column] += masses[pair] * value
                position_totals[position, column] += masses[pair] * value

    best_sequence = sequence.copy()
    max_posteriors = np.empty(length)
    for choice in range(choice_count):
        position = keys[choice, 0]
        word = keys[choice, 1]
        mass = statistics[choice, _POSTERIOR]
        position_mass = position_totals[position, _POSTERIOR]
        for column in (_START, _END):
            if mass > 0:
                statistics[choice, column] /= mass
            else:  # A choice that no arc supports has the mean times of its position.
                total = position_totals[position, column]
                statistics[choice, column] = total / max(position_mass, 1e-300)
        posterior = min(max(mass if word else 1 - position_mass, 0), 1)
        statistics[choice, _POSTERIOR] = posterior
        if choice < length:
            max_posteriors[position] = posterior + _TIE_MARGIN
        elif posterior > max_posteriors[position]:
            best_sequence[position] = word
            max_posteriors[position] = posterior
    return keys[:choice_count], statistics[:choice_count], best_sequence
