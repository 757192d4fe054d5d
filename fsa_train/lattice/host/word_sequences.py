"""Word sequences in the form that the kernels take, and the edit distances between them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fsa_train.fsa.ragged import compute_host_row_splits
from fsa_train.jit.decorators import compile_inline, compile_inline_without_refcount, compile_kernel

_RISK_TOLERANCE = 1e-9  # This exceeds the relative rounding error of a risk, in any order of sums.


class WordSequences(NamedTuple):
    """N word sequences with W words in total, each of which belongs to one of B lattices.

    Attributes:
        lattice_splits: (B + 1,) int64, the first sequence of each lattice.
        row_splits: (N + 1,) int64. Sequence n has the words `ids[row_splits[n]:row_splits[n + 1]]`.
        ids: (W,) int64, the word ids.
    """

    lattice_splits: np.ndarray
    row_splits: np.ndarray
    ids: np.ndarray


def pack_sequences(sequences: Sequence[Sequence[Sequence[int]]]) -> WordSequences:
    """Convert B lists of sequences of word ids to arrays."""
    rows = list(itertools.chain.from_iterable(sequences))
    return WordSequences(
        compute_host_row_splits(list(map(len, sequences))),
        compute_host_row_splits(list(map(len, rows))),
        np.fromiter(itertools.chain.from_iterable(rows), np.int64),
    )


@compile_inline
def get_sequence(sequences: WordSequences, index: int) -> np.ndarray:
    """Return the word ids of sequence number `index`."""
    return sequences.ids[sequences.row_splits[index] : sequences.row_splits[index + 1]]


@compile_inline_without_refcount
def _compute_edit_distance(first: np.ndarray, second: np.ndarray, frontier: np.ndarray) -> int:
    """Return the Levenshtein distance D of two sequences, by Ukkonen's diagonal algorithm (1985).

    Diagonal k pairs the first i words of `first` with the first i + k of `second`. Round d finds,
    on each diagonal from -d to d, the largest i whose distance is at most d. For similar sequences,
    the time is proportional to their length plus D squared. `edit_distance` uses kaldialign
    instead, which a kernel cannot call.

    Args:
        first, second: (L,) and (M,) word ids.
        frontier: Scratch memory of at least L + M + 2 integers. Entry L + k is i for diagonal k.
    """
    first_length = len(first)
    second_length = len(second)
    frontier[first_length] = -1
    distance = 0
    while True:
        first_diagonal = max(-distance, -first_length)
        last_diagonal = min(distance, second_length)
        # The diagonals that earlier rounds did not reach must not win the maximum below.
        if distance <= first_length:
            frontier[np.uint64(first_length - distance)] = -1
        if distance <= second_length:
            frontier[np.uint64(first_length + distance)] = -1
        frontier[np.uint64(first_length + last_diagonal + 1)] = -1
        inserted = -1
        for diagonal in range(first_diagonal, last_diagonal + 1):
            index = np.uint64(first_length + diagonal)
            previous = frontier[index]
            end = min(first_length, second_length - diagonal)
            position = min(max(inserted, previous + 1, frontier[index + np.uint64(1)] + 1), end)
            while (
                position < end
                and first[np.uint64(position)] == second[np.uint64(position + diagonal)]
            ):
                position += 1
            frontier[index] = position
            inserted = previous
        if distance >= abs(second_length - first_length) and (
            frontier[second_length] == first_length
        ):
            return distance
        distance += 1


@compile_kernel
def count_word_errors(hypotheses: WordSequences, references: WordSequences) -> np.ndarray:
    """Return (N,) int64: each hypothesis's edit distance from the one reference of its lattice."""
    error_counts = np.empty(len(hypotheses.row_splits) - 1, np.int64)
    frontier = np.empty(len(hypotheses.ids) + len(references.ids) + 2, np.int64)
    lattice_splits = hypotheses.lattice_splits
    for lattice in range(len(lattice_splits) - 1):
        reference = get_sequence(references, lattice)
        for index in range(lattice_splits[lattice], lattice_splits[lattice + 1]):
            hypothesis = get_sequence(hypotheses, index)
            error_counts[index] = _compute_edit_distance(hypothesis, reference, frontier)
    return error_counts


@compile_kernel
def compute_candidate_distances(candidates: WordSequences, posteriors: np.ndarray) -> np.ndarray:
    """Compute the edit distances that decide which candidate has the minimum Bayes risk.

    Args:
        candidates: N word sequences. It is fastest if the most probable come first.
        posteriors: (N,) their probabilities.

    Returns:
        (N, N) float64 distances, whose product with `posteriors` is the risks. Once the risk of a
        row exceeds that of a complete row, it cannot be the minimum, and the rest of the row is 0.
    """
    count = len(posteriors)
    distances = np.zeros((count, count))
    row_lengths = np.zeros(count, np.int64)
    frontier = np.empty(2 * len(candidates.ids) + 2, np.int64)
    max_risk = np.inf
    for row in range(count):
        candidate = get_sequence(candidates, row)
        risk = 0.0
        column = 0
        while column < count and risk <= max_risk:
            if row < row_lengths[column]:
                distances[row, column] = distances[column, row]
            else:
                other = get_sequence(candidates, column)
                distances[row, column] = _compute_edit_distance(candidate, other, frontier)
            risk += posteriors[column] * distances[row, column]
            column += 1
        row_lengths[row] = column
        max_risk = min(max_risk, risk * (1 + _RISK_TOLERANCE))
    return distances
