"""Measures of a set of lattices: error rates, oracle error rates, density and calibration."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.text import split_words
from fsa_train.evaluation.wer import HYPOTHESIS, WordErrors, WordPair, is_correct
from fsa_train.evaluation.word_times import TimedWord, get_network_word_times
from fsa_train.lattice.host.confusion_network import ConfusionNetwork
from fsa_train.lattice.hypothesis import Hypothesis
from fsa_train.lattice.lattice import Lattice

_ORACLE_BEAMS = (0, 1, 2, 4, 6, 8, 12, np.inf)
_CONFIDENCE_BIN_EDGES = (0.2, 0.4, 0.6, 0.8, 0.9)


class OraclePoint(NamedTuple):
    """The result of pruning the lattices with one beam.

    Attributes:
        beam: The pruning beam.
        density: The density of the pruned lattices, from `Analysis.compute_density`.
        wer: The error rate in percent of their oracle paths, which are those with the fewest
            errors.
    """

    beam: float
    density: float
    wer: float


class ConfidenceBin(NamedTuple):
    """The hypothesis words whose confidences lie in one interval.

    Attributes:
        words: Their number.
        confidence: Their mean confidence, from 0 to 1.
        accuracy: The fraction of them that are correct.
    """

    words: int
    confidence: float
    accuracy: float


@dataclass
class Analysis:
    """The hypotheses and measures of a stack of lattices, each computed on first use.

    `methods`, `oracle_curve`, `by_speaker` and `calibration` require that `errors` is not None.

    Attributes:
        lattice: The lattices, one for each utterance.
        references: The transcripts by utterance id, or None if there are none.
        speakers: The speakers by utterance id.
        method: How the hypotheses are decoded: "best-path" or "consensus".
        other_hypotheses: The texts of further methods to compare, by method name and then by id.
        keep_case: Whether differences in letter case and punctuation count as errors.
        unscored: The ids of the references that have no lattice.

    Raises:
        InputError: An id is repeated or has no reference, or there are references and the lattices
            have no word symbol table.
    """

    lattice: Lattice
    references: Mapping[str, str] | None = None
    speakers: Mapping[str, str] = field(default_factory=dict)
    method: str = "best-path"
    other_hypotheses: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    keep_case: bool = False
    unscored: list[str] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        ids = self.lattice.ids
        repeated_ids = sorted(
            utterance_id for utterance_id, count in Counter(ids).items() if count > 1
        )
        if repeated_ids:
            raise InputError(f"these lattices' ids are repeated: {format_name_list(repeated_ids)}")
        if self.references is None:
            return
        missing_ids = [utterance_id for utterance_id in ids if utterance_id not in self.references]
        if missing_ids:
            raise InputError(f"these lattices have no reference: {format_name_list(missing_ids)}")
        if self.lattice.word_symbols is None:
            raise InputError(
                "the lattices have word ids but no symbol table: name them with --words"
            )
        self.unscored = sorted(self.references.keys() - set(ids))
        self.references = {utterance_id: self.references[utterance_id] for utterance_id in ids}

    @functools.cached_property
    def best_paths(self) -> list[Hypothesis]:
        """The best path of each lattice."""
        return self.lattice.best_path()

    @functools.cached_property
    def consensus(self) -> list[ConfusionNetwork]:
        """The confusion network of each lattice, aligned with its consensus hypothesis."""
        return self.lattice.consensus()

    @functools.cached_property
    def networks(self) -> list[ConfusionNetwork]:
        """The confusion network of each lattice, aligned with the hypothesis of `method`."""
        if self.method == "consensus":
            return self.consensus
        return self.lattice.confusion_networks(self.best_paths)

    @functools.cached_property
    def timed_words(self) -> dict[str, list[TimedWord]]:
        """The words of each hypothesis with their times and confidences, by utterance id."""
        return {
            utterance_id: get_network_word_times(network, self.lattice.frame_shift)
            for utterance_id, network in zip(self.lattice.ids, self.networks, strict=True)
        }

    @functools.cached_property
    def hypotheses(self) -> dict[str, str]:
        """The text of each hypothesis, by utterance id."""
        return {
            utterance_id: " ".join(word.text for word in timed_words)
            for utterance_id, timed_words in self.timed_words.items()
        }

    @functools.cached_property
    def errors(self) -> WordErrors | None:
        """The errors of `hypotheses`, or None if there are no references or they have no words."""
        if self.references is None:
            return None
        errors = self._score_texts(self.hypotheses)
        return errors if errors.words else None

    def _score_hypotheses(self, hypotheses: Sequence[Hypothesis | ConfusionNetwork]) -> WordErrors:
        texts = [hypothesis.text or "" for hypothesis in hypotheses]
        return self._score_texts(dict(zip(self.lattice.ids, texts, strict=True)))

    def _score_texts(self, texts: Mapping[str, str]) -> WordErrors:
        return WordErrors.from_texts(self.references or {}, texts, keep_case=self.keep_case)

    def _score_oracle_paths(self, lattice: Lattice) -> WordErrors:
        references = list((self.references or {}).values())
        return self._score_hypotheses(lattice.oracle(references, self.keep_case))

    @functools.cached_property
    def methods(self) -> dict[str, WordErrors]:
        """The errors of each decoding method and of the oracle paths, by name."""
        return {
            **{name: self._score_texts(texts) for name, texts in self.other_hypotheses.items()},
            "best-path": self._score_hypotheses(self.best_paths),
            "consensus": self._score_hypotheses(self.consensus),
            "oracle": self._score_oracle_paths(self.lattice),
        }

    @functools.cached_property
    def oracle_curve(self) -> list[OraclePoint]:
        """The oracle error rate at increasing beams, omitting any beam that adds no arcs."""
        assert self.errors is not None
        point_by_arc_count = {}
        for beam in _ORACLE_BEAMS:
            pruned = self.lattice.prune(beam)
            if pruned.num_arcs not in point_by_arc_count:
                is_complete = pruned.num_arcs == self.lattice.num_arcs
                errors = self.methods["oracle"] if is_complete else self._score_oracle_paths(pruned)
                wer = 100 * errors.errors / self.errors.words
                density = self.compute_density(pruned)
                point_by_arc_count[pruned.num_arcs] = OraclePoint(beam, density, wer)
                if is_complete:
                    break
        return list(point_by_arc_count.values())

    def compute_density(self, lattice: Lattice) -> float:
        """Return the mean number of arcs that cross a frame of `lattice`.

        If the lattices have no times, return the number of word arcs per word of the best paths.
        """
        frame_count = int(lattice.lengths.sum())
        if frame_count:
            return float((lattice.density() * lattice.lengths).sum()) / frame_count
        word_count = sum(len(path.words) for path in self.best_paths)
        return len(lattice.get_arc_words().values) / max(word_count, 1)

    @functools.cached_property
    def by_speaker(self) -> dict[str, WordErrors]:
        """The errors of each speaker whose references have words, in order of name."""
        assert self.errors is not None
        alignments: dict[str, dict[str, list[WordPair]]] = defaultdict(dict)
        for utterance_id, pairs in self.errors.alignments.items():
            if utterance_id in self.speakers:
                alignments[self.speakers[utterance_id]][utterance_id] = pairs
        all_errors = {speaker: WordErrors(alignments[speaker]) for speaker in sorted(alignments)}
        return {speaker: errors for speaker, errors in all_errors.items() if errors.words}

    @functools.cached_property
    def calibration(self) -> list[ConfidenceBin]:
        """The non-empty bins of hypothesis words, in order of increasing confidence."""
        assert self.errors is not None
        correct_flags = []
        word_confidences = []
        for utterance_id, pairs in self.errors.alignments.items():
            correct_flags += [is_correct(pair) for pair in pairs if pair[HYPOTHESIS]]
            for word in self.timed_words[utterance_id]:
                # Scoring may split a word, for example into characters, or drop it.
                scored_words = split_words(word.text, keep_case=self.keep_case)
                word_confidences += [word.confidence] * len(scored_words)
        correct_mask = np.array(correct_flags)
        confidences = np.array(word_confidences)
        bin_indices = np.digitize(confidences, _CONFIDENCE_BIN_EDGES)
        bins = []
        for bin_index in np.unique(bin_indices):
            bin_mask = bin_indices == bin_index
            mean_confidence = float(confidences[bin_mask].mean())
            accuracy = float(correct_mask[bin_mask].mean())
            bins.append(ConfidenceBin(int(bin_mask.sum()), mean_confidence, accuracy))
        return bins

    def compute_measures(self) -> dict[str, float]:
        """Return the rounded summary values by name, as stored in `measures.json`.

        If there are references, they include each method's error rate in percent, and the
        calibration error: the mean over words of their bin's |confidence - accuracy|.
        """
        expected_errors = sum(network.risk for network in self.networks if network.risk < np.inf)
        measures = {
            "utterances": len(self.lattice),
            "partial": sum(self.lattice.partial),
            "density": round(self.compute_density(self.lattice), 2),
            "expected errors": round(expected_errors, 1),
        }
        if self.errors is not None:
            for name, errors in self.methods.items():
                measures[f"{errors.unit}, {name}"] = round(errors.percent, 2)
            total_deviation = sum(
                word_count * abs(confidence - accuracy)
                for word_count, confidence, accuracy in self.calibration
            )
            word_count = sum(confidence_bin.words for confidence_bin in self.calibration)
            measures["calibration error"] = round(total_deviation / max(1, word_count), 4)
        return measures
