"""Word error rates, with bootstrap confidence intervals.

An alignment is a list of pairs of a reference word and a hypothesis word, with the minimum number
of errors. A side is one of the two positions in a pair.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import kaldialign

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.text import (
    get_word_key,
    is_unspaced,
    normalize_word,
    split_words,
    strip_punctuation,
)

# The reference word is None for an insertion, and the hypothesis word is None for a deletion.
type WordPair = tuple[str | None, str | None]

REFERENCE = 0
HYPOTHESIS = 1

_GAP = " "  # kaldialign's symbol for a missing word. No word contains a space.


class _ExactPair(tuple[str | None, str | None]):
    """A pair whose words are compared with their case and punctuation."""


@dataclass(frozen=True)
class WordErrors:
    """The word alignments of a set of utterances, and their error counts.

    In a script that is written without spaces, each character counts as a word.

    Attributes:
        alignments: The alignment of each utterance by id, in order of id.
    """

    alignments: dict[str, list[WordPair]]

    @staticmethod
    def from_texts(
        references: Mapping[str, str], hypotheses: Mapping[str, str], *, keep_case: bool = False
    ) -> "WordErrors":
        """Align each hypothesis with its reference.

        Args:
            references: The reference texts by utterance id.
            hypotheses: The hypothesis texts by utterance id.
            keep_case: Whether differences in letter case and punctuation count as errors.

        Raises:
            InputError: The two mappings have different ids.
        """
        if extra_ids := sorted(hypotheses.keys() - references.keys()):
            raise InputError(f"these hypotheses have no reference: {format_name_list(extra_ids)}")
        if missing_ids := sorted(references.keys() - hypotheses.keys()):
            raise InputError(
                f"these references have no hypothesis: {format_name_list(missing_ids)}. "
                "For an empty hypothesis, write its id alone on a line"
            )
        return WordErrors(
            {
                utterance_id: _align_texts(
                    references[utterance_id], hypotheses[utterance_id], keep_case
                )
                for utterance_id in sorted(references)
            }
        )

    @functools.cached_property
    def pairs(self) -> list[WordPair]:
        """The concatenated alignments of all utterances."""
        return [pair for alignment in self.alignments.values() for pair in alignment]

    @property
    def words(self) -> int:
        """The number of reference words."""
        return len(self.pairs) - self.insertions

    @property
    def insertions(self) -> int:
        """The number of hypothesis words that are aligned with no reference word."""
        return sum(reference is None for reference, _ in self.pairs)

    @property
    def deletions(self) -> int:
        """The number of reference words that are aligned with no hypothesis word."""
        return sum(hypothesis is None for _, hypothesis in self.pairs)

    @property
    def substitutions(self) -> int:
        """The number of reference words that are aligned with a different word."""
        return self.errors - self.insertions - self.deletions

    @property
    def errors(self) -> int:
        """The total number of insertions, deletions and substitutions."""
        return sum(not is_correct(pair) for pair in self.pairs)

    @property
    def percent(self) -> float:
        """The error rate in percent. It raises InputError if the references have no words."""
        if not self.words:
            raise InputError("the references have no words, so there is no error rate")
        return 100 * self.errors / self.words

    @property
    def unit(self) -> str:
        """The name of the rate: "CER" if most reference words are characters, or else "WER"."""
        character_count = sum(is_unspaced(word) for word in get_side_words(REFERENCE, self.pairs))
        return "CER" if 2 * character_count > self.words else "WER"

    def compute_confidence_interval(self) -> tuple[float, float]:
        """Return the 95% confidence interval of `percent`, from a bootstrap over utterances."""
        bootstrap_result = kaldialign.bootstrap_wer_ci(
            self._list_word_keys(REFERENCE), self._list_word_keys(HYPOTHESIS)
        )
        half_width = 100 * bootstrap_result["ci95"]
        return max(0.0, self.percent - half_width), self.percent + half_width

    def estimate_improvement_probability(self, other: "WordErrors") -> float:
        """Return the fraction of paired bootstrap samples with fewer errors here than in `other`.

        Both must have the same references.
        """
        bootstrap_result = kaldialign.bootstrap_wer_ci(
            self._list_word_keys(REFERENCE),
            other._list_word_keys(HYPOTHESIS),
            self._list_word_keys(HYPOTHESIS),
        )
        return bootstrap_result["p_s2_improv_over_s1"]

    def _list_word_keys(self, side: int) -> list[list[str]]:
        """Return each utterance's words on `side`, as strings that kaldialign can compare."""
        return [
            [_get_comparison_key(pair, side) for pair in pairs if pair[side] is not None]
            for pairs in self.alignments.values()
        ]

    def __str__(self) -> str:
        counts = f"{self.insertions} ins, {self.deletions} del, {self.substitutions} sub"
        line = f"%{self.unit} {self.percent:.2f}% [{self.errors} / {self.words}, {counts} ]"
        low, high = self.compute_confidence_interval()
        has_interval = high < float("inf") and len(self.alignments) > 1
        return f"{line}, 95% interval {low:.2f} to {high:.2f}" if has_interval else line


def is_correct(pair: WordPair) -> bool:
    """Return whether the pair has both a reference and a hypothesis word, and they match."""
    reference, hypothesis = pair
    if reference is None or hypothesis is None:
        return False
    if isinstance(pair, _ExactPair):
        return normalize_word(reference, keep_case=True) == normalize_word(
            hypothesis, keep_case=True
        )
    return (
        get_word_key(reference) == get_word_key(hypothesis)
        or _is_capitalized_form(reference, hypothesis)
        or _is_capitalized_form(hypothesis, reference)
    )


def _is_capitalized_form(word: str, other: str) -> bool:
    """Return whether `word` is `other` in capitals that lower-casing cannot undo.

    An example is SS for the German sharp s.
    """
    if other.isascii():
        return False
    capitals = normalize_word(strip_punctuation(word), keep_case=True).replace("\u0130", "I")
    return capitals in (get_word_key(other).upper(), get_word_key(other).capitalize())


def _get_comparison_key(pair: WordPair, side: int) -> str:
    """Return a key for the word on `side`. The two keys of a correct pair are equal."""
    word = pair[REFERENCE if is_correct(pair) else side]
    assert word is not None
    return normalize_word(word, isinstance(pair, _ExactPair))


def get_side_words(side: int, pairs: list[WordPair]) -> list[str]:
    """Return the words of an alignment on one `side`, `REFERENCE` or `HYPOTHESIS`, without gaps."""
    words = (pair[side] for pair in pairs)
    return [word for word in words if word is not None]


def _align_texts(reference: str, hypothesis: str, keep_case: bool) -> list[WordPair]:
    """Align two texts by their normalised words, and return pairs of the words as written."""

    def get_alignment_key(word: str) -> str:
        return normalize_word(word, keep_case=True) if keep_case else get_word_key(word).upper()

    reference_words = split_words(reference, keep_case=keep_case)
    hypothesis_words = split_words(hypothesis, keep_case=keep_case)
    aligned_keys = kaldialign.align(
        list(map(get_alignment_key, reference_words)),
        list(map(get_alignment_key, hypothesis_words)),
        _GAP,
    )
    reference_iterator = iter(reference_words)
    hypothesis_iterator = iter(hypothesis_words)
    pairs = [
        (
            None if reference_key == _GAP else next(reference_iterator),
            None if hypothesis_key == _GAP else next(hypothesis_iterator),
        )
        for reference_key, hypothesis_key in aligned_keys
    ]
    return [_ExactPair(pair) for pair in pairs] if keep_case else pairs
