"""Pronunciations as ragged arrays, for the graph compilers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fsa_train.fsa.ragged import compute_host_row_splits
from fsa_train.fsa.symbols import SymbolTable

# The pronunciation variants of one word: a dict from their unit names to their probabilities.
type Variants = dict[tuple[str, ...], float]


class Pronunciations(NamedTuple):
    """P pronunciations of V words, including epsilon, with L units in total.

    Attributes:
        word_splits: (V + 1,) word w has the pronunciations `word_splits[w]:word_splits[w + 1]`.
        row_splits: (P + 1,) pronunciation p has the units `row_splits[p]:row_splits[p + 1]`.
        units: (L,) unit ids.
        scores: (P,) the natural logarithm of each pronunciation's probability.
    """

    word_splits: np.ndarray
    row_splits: np.ndarray
    units: np.ndarray
    scores: np.ndarray

    def select_words(self, word_ids: np.ndarray) -> "Pronunciations":
        """Return a copy of the pronunciations of `word_ids` (N,), as words 0 to N - 1."""
        word_splits, pronunciation_indices = _select_rows(self.word_splits, word_ids)
        row_splits, unit_indices = _select_rows(self.row_splits, pronunciation_indices)
        return Pronunciations(
            word_splits, row_splits, self.units[unit_indices], self.scores[pronunciation_indices]
        )

    def concatenate_words(self, other: "Pronunciations") -> "Pronunciations":
        """Return the pronunciations of these words, followed by those of the words of `other`."""
        return Pronunciations(
            np.concatenate([self.word_splits, self.word_splits[-1] + other.word_splits[1:]]),
            np.concatenate([self.row_splits, self.row_splits[-1] + other.row_splits[1:]]),
            np.concatenate([self.units, other.units]),
            np.concatenate([self.scores, other.scores]),
        )


def _select_rows(row_splits: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row splits of these rows of a ragged array, and the indices of their values."""
    row_sizes = row_splits[rows + 1] - row_splits[rows]
    new_row_splits = compute_host_row_splits(row_sizes)
    index_shifts = np.repeat(row_splits[rows] - new_row_splits[:-1], row_sizes)
    return new_row_splits, index_shifts + np.arange(row_sizes.sum())


def make_pronunciations(word_variants: Sequence[Variants], units: SymbolTable) -> Pronunciations:
    """Convert each word's variants, in order of word id, to arrays of ids in the table `units`."""
    variants = [variant for word in word_variants for variant in word.items()]
    return Pronunciations(
        compute_host_row_splits([len(word) for word in word_variants]),
        compute_host_row_splits([len(unit_names) for unit_names, _ in variants]),
        np.array([units.id(name) for unit_names, _ in variants for name in unit_names], np.int64),
        np.array([math.log(probability) for _, probability in variants]),
    )
