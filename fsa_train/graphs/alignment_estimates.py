"""The parts of a Lang that are estimated from alignments of the training data.

These are the decision trees, and the probabilities of pronunciations and of silences (Chen, Xu, Wu,
Povey and Khudanpur, 2015).
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fsa_train.common.errors import InputError
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.graphs.context_tree import STATES_BY_TOPOLOGY, build_context_trees
from fsa_train.graphs.lang_parts import LangParts
from fsa_train.graphs.lexicon import SILENCE, Lexicon
from fsa_train.graphs.pronunciations import Pronunciations
from fsa_train.graphs.topology import make_topology
from fsa_train.lm.estimation import UnitNgram

log = logging.getLogger(__name__)

ALIGNMENT_STATE_COUNT = 3  # the states of a unit under the topology "hmm"
_SILENCE_PRIOR_COUNT = 2  # the weight of the overall probability in each word's, in occurrences
_MIN_SILENCE_PROBABILITY = 0.01  # This also bounds the probability of no silence.


class FrameAlignment(NamedTuple):
    """The alignment of one utterance of T frames, under the Lang of `make_alignment_parts`.

    Attributes:
        word_ids: The transcript.
        classes: (T,) the class of each frame.
        observations: (T, D) features, which diagonal Gaussians should be able to model.
    """

    word_ids: list[int]
    classes: np.ndarray
    observations: np.ndarray


def make_alignment_parts(parts: LangParts) -> LangParts:
    """Return the parts of a Lang for aligning, which has the word and unit ids of `parts`.

    It has three-state HMMs, optional silence and no scores. Its word-final units have classes of
    their own, so that an alignment shows the word boundaries.
    """
    lexicon = parts.lexicon
    if SILENCE not in lexicon.units:
        units = SymbolTable([*lexicon.units, SILENCE])
        lexicon = Lexicon(
            lexicon.words, units, lexicon.pronunciations, lexicon.tokenizer, lexicon.letter_case
        )
    shape = (1, 2 * len(lexicon.units) - 1)
    unit_lm = UnitNgram(np.zeros(shape, np.int64), np.zeros(shape), 0)
    return LangParts(lexicon, "hmm", 0, 0.5, unit_lm, word_position=True)


def estimate_from_alignments(
    parts: LangParts,
    alignments: Iterable[FrameAlignment],
    biphone_classes: int | None,
    estimates_silence: bool,
) -> LangParts:
    """Estimate pronunciation probabilities, and optionally trees and silence probabilities.

    Args:
        parts: The parts of the Lang that is being built.
        alignments: Alignments of training utterances. They are read once, after the other
            arguments have been validated.
        biphone_classes: The maximum number of classes, or None for context-independent units.
        estimates_silence: Whether to replace a `parts.silence_probability` that is above 0.

    Returns:
        The updated parts.

    Raises:
        InputError: `biphone_classes` is too small, or there are no alignments.
    """
    lexicon = parts.lexicon
    unit_count = len(lexicon.units) - 1
    min_class_count = len(make_topology(parts.topology, list(lexicon.units)[1:], parts.blank)[1])
    if biphone_classes is not None and biphone_classes < min_class_count:
        raise InputError(
            f"biphone_classes must be at least {min_class_count}, the number of classes that "
            f"{unit_count} units have without context, not {biphone_classes}"
        )
    counts = _AlignmentCounts(parts)
    for alignment in alignments:
        counts.add_alignment(alignment)
    if not counts.statistics_by_biphone:
        raise InputError(
            f"no training utterance has the {ALIGNMENT_STATE_COUNT} frames for each unit that an "
            "alignment needs; tie the biphones by frequency instead"
        )

    scores = _estimate_pronunciations(lexicon.pronunciations, counts.pronunciation_counts)
    parts = parts._replace(lexicon=lexicon.with_pronunciation_scores(scores))
    if estimates_silence and parts.silence_probability:
        boundary_counts = counts.boundary_counts
        bounds = _MIN_SILENCE_PROBABILITY, 1 - _MIN_SILENCE_PROBABILITY
        probability = float(np.clip(boundary_counts[:, 1].sum() / boundary_counts.sum(), *bounds))
        probabilities = (boundary_counts[:, 1] + _SILENCE_PRIOR_COUNT * probability) / (
            boundary_counts.sum(1) + _SILENCE_PRIOR_COUNT
        )
        parts = parts._replace(
            silence_probability=probability, word_silence_probabilities=probabilities.clip(*bounds)
        )
        log.info("%.0f%% of the aligned word boundaries have a silence", 100 * probability)
    if biphone_classes is None:
        return parts
    blank_count = min_class_count - unit_count * len(STATES_BY_TOPOLOGY[parts.topology])
    tree_leaves = build_context_trees(
        counts.statistics_by_biphone,
        unit_count,
        parts.word_position,
        lexicon.units.id(SILENCE) if parts.silence_probability else 0,
        parts.topology,
        biphone_classes - blank_count,
    )
    if (class_count := tree_leaves.max() + 1 + blank_count) < biphone_classes:
        log.info("the alignments support only %d of %d classes", class_count, biphone_classes)
    return parts._replace(tree_leaves=tree_leaves)


class _AlignmentCounts:
    """Accumulates alignments for the Lang `parts`, which has V words.

    Attributes:
        statistics_by_biphone: As for `build_context_trees`.
        pronunciation_counts: The number of occurrences of each word id with each unit sequence.
        boundary_counts: (V, 2) how often each word is followed by no silence, and by a silence.
            Row 0 is for the start of an utterance.
    """

    def __init__(self, parts: LangParts) -> None:
        units = parts.lexicon.units
        self._parts = parts
        self._unit_count = len(units) - 1
        self._silence = units.id(SILENCE) if SILENCE in units else len(units)
        self._aligned_unit_count = max(self._unit_count, self._silence)
        self.statistics_by_biphone: dict[tuple[int, int], np.ndarray] = {}
        self.pronunciation_counts = defaultdict[int, Counter[tuple[int, ...]]](Counter)
        self.boundary_counts = np.zeros((len(parts.lexicon.words), 2))

    def add_alignment(self, alignment: FrameAlignment) -> None:
        """Add the counts of one utterance."""
        word_ids, classes, observations = alignment
        state_starts = np.flatnonzero(np.diff(classes, prepend=-1))
        label_indices = classes[state_starts[::ALIGNMENT_STATE_COUNT]] // ALIGNMENT_STATE_COUNT
        word_end_flags, unit_indices = np.divmod(label_indices, self._aligned_unit_count)
        frames = observations.astype(np.float64)
        frame_statistics = np.hstack([np.ones((len(frames), 1)), frames, frames**2])
        unit_statistics = np.add.reduceat(frame_statistics, state_starts).reshape(
            len(label_indices), ALIGNMENT_STATE_COUNT, -1
        )

        left_label = 0
        word_index = 0
        word_units: list[int] = []
        silence_flags = np.zeros(len(word_ids) + 1, np.int64)
        for unit, is_word_end, statistics in zip(
            (unit_indices + 1).tolist(), word_end_flags.tolist(), unit_statistics, strict=True
        ):
            if unit == self._silence and not (word_units or is_word_end):
                silence_flags[word_index] = 1
                if not self._parts.silence_probability:
                    continue
            else:
                word_units.append(unit)
            if is_word_end:
                self.pronunciation_counts[word_ids[word_index]][tuple(word_units)] += 1
                word_index += 1
                word_units = []
            label = unit + self._unit_count * (is_word_end and self._parts.word_position)
            biphone = left_label, label
            self.statistics_by_biphone[biphone] = statistics + self.statistics_by_biphone.get(
                biphone, 0
            )
            left_label = label
        previous_words = np.array([0, *word_ids])
        is_listed = previous_words < len(self.boundary_counts)
        np.add.at(self.boundary_counts, (previous_words[is_listed], silence_flags[is_listed]), 1)


def _estimate_pronunciations(
    prior: Pronunciations, counts_by_word: dict[int, Counter[tuple[int, ...]]]
) -> np.ndarray:
    """Return the new scores (P,) of the pronunciations `prior`.

    A pronunciation's weight is its count plus its prior probability relative to the word's best.
    As in Kaldi, the word's best score is unchanged, so a word loses nothing by having variants.
    """
    scores = prior.scores.copy()
    for word_id, counts in counts_by_word.items():
        if word_id >= len(prior.word_splits) - 1:
            continue
        begin, end = prior.word_splits[word_id : word_id + 2]
        best_score = scores[begin:end].max()
        weights = np.exp(scores[begin:end] - best_score)
        for index in range(begin, end):
            units = prior.units[prior.row_splits[index] : prior.row_splits[index + 1]]
            weights[index - begin] += counts[tuple(units.tolist())]
        scores[begin:end] = best_score + np.log(weights / weights.max())
    return scores
