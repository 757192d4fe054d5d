"""`Lattice`, a batch of lattices. Its methods validate their arguments and delegate the work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fsa_train.common.autograd import exclude_methods_from_compilation
from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike
from fsa_train.fsa.fsa import ArrayLike, Fsa
from fsa_train.graphs.lang import Lang, Transcript
from fsa_train.lattice import arcs, stacking, word_ids
from fsa_train.lattice.batch import LatticeBatch
from fsa_train.lattice.host import (
    mpe_accuracy,
    path_risks,
    path_search,
    rescoring,
    sequence_composition,
    word_alignment,
    word_arcs,
    word_distance,
)
from fsa_train.lattice.host.confusion_network import ConfusionNetwork, make_confusion_networks
from fsa_train.lattice.host.path_risks import ScoredHypotheses
from fsa_train.lattice.host.transfer import copy_arcs_to_host
from fsa_train.lattice.host.word_sequences import pack_sequences
from fsa_train.lattice.hypothesis import Hypothesis, edit_distance
from fsa_train.lattice.scales import UNKNOWN_SCALES, scale_lattices, store_lm_scores
from fsa_train.lm.language_model import LanguageModel


@exclude_methods_from_compilation
class Lattice(LatticeBatch):
    """A batch of B lattices, which are acyclic automata, with A arcs in total.

    `intersect` and `Lattice.load` create lattices. Operations return new ones, and their scores and
    posteriors are differentiable once. Every attribute of `fsa`, including those that came from the
    graph, can be read from the lattice. To edit one, assign to it on `fsa`.

    Attributes:
        fsa: The lattices as a stack of B automata.
        ids: The B utterance ids.
        partial: For each lattice, whether its paths end before the graph's final state.
        frame_shift: The duration of a frame, in seconds.
        level: What an arc spans: "frames" (one frame), "phones" (one unit) or "words" (one word).
        scales: For each lattice, the weights that its scores include: `acoustic`, `graph`,
            `word_penalty` and `lm`. The default is unweighted.
        labels: (A,) each arc's class, unit or word, according to `level`; -1 on final arcs.
        aux_labels: (A,) each arc's word id, or 0. It is ragged if an arc can have several words.
        scores: (A,) the sum of `acoustic_scores` and `graph_scores`, in the log domain.
        acoustic_scores: (A,) the part of `scores` that came from the scorer.
        graph_scores: (A,) the part of `scores` that came from the graph.
        start: (A,) the first frame of each arc.
        end: (A,) the frame after the last frame of each arc.
        classes: In word and phone lattices, A rows with the classes of each arc's best alignment.
    """

    def total_score(self) -> Tensor:
        """Return (B,) the log-sum of the scores of each lattice's paths, or -inf if it has none."""
        return arcs.compute_total_scores(self._get_fsa()).to(self.fsa.scores.dtype)

    def arc_posteriors(self) -> Tensor:
        """Return (A,) the posterior of each arc: the probability that a path goes through it."""
        fsa = self._get_fsa()
        return arcs.compute_arc_posteriors(fsa).to(fsa.scores.dtype) + arcs.mark_undefined_arcs(fsa)

    def expected(self, arc_values: ArrayLike) -> Tensor:
        """Compute the expectation, over paths, of a quantity that is a sum over a path's arcs.

        Args:
            arc_values: (A,) the value of each arc, such as its accuracy.

        Returns:
            (B,) the sum of `arc_posteriors() * arc_values` in each lattice. It is differentiable
            with respect to both the scores and `arc_values`.
        """
        fsa = self._get_fsa()
        posteriors = arcs.compute_arc_posteriors(fsa) + arcs.mark_undefined_arcs(fsa)
        weighted_values = posteriors * self._convert_arc_values(arc_values)
        return arcs.sum_per_lattice(fsa, weighted_values).to(fsa.scores.dtype)

    def gather(self, frame_values: Tensor) -> Tensor:
        """Look up a value for each arc of a frame lattice, by its utterance, frame and class.

        Args:
            frame_values: (B, T, C) values indexed like the `scores` given to `intersect`.

        Returns:
            (A,) the entry of each arc, with 0 on final arcs.
        """
        fsa = self._get_frame_fsa("gather")
        shape = tuple(frame_values.shape)
        if (
            len(shape) != 3
            or shape[0] != len(self)
            or (fsa.end > shape[1]).any()
            or (fsa.labels >= shape[2]).any()
        ):
            raise InputError(
                f"frame_values must be shaped like the scores, (B, T, C) with B = {len(self)}, "
                f"and cover the lattices' frames and classes, but has shape {shape}"
            )
        return arcs.gather_arc_scores(frame_values, self.owners, fsa.start, fsa.labels)

    def accuracies(self, reference: "Lattice", silence: int = 0) -> Tensor:
        """Compute Povey's approximate accuracy of each word or phone, as MPE and MWE training use.

        Args:
            reference: B lattices of the transcripts, at the same level: words or phones.
            silence: The label of silence. Arcs labelled 0 or `silence` have an accuracy of 0.

        Returns:
            (A,) the maximum over the reference's arcs of `2 e - 1` if the labels are equal, and
            `e - 1` otherwise, where `e` is the fraction of the reference arc that the arc overlaps.
        """
        if self.level == "frames" or reference.level != self.level or len(reference) != len(self):
            raise InputError(
                "accuracies requires two batches of equal size, both of words or both of phones, "
                f"but the lattice is {self!r} and reference is {reference!r}"
            )
        return mpe_accuracy.compute_accuracies(self.fsa, reference.fsa, silence)

    def density(self) -> Tensor:
        """Return (B,) the mean number of arcs that cross a frame (Kaldi's lattice depth)."""
        durations = (self.end - self.start).float()
        return arcs.sum_per_lattice(self.fsa, durations) / self.lengths.clamp(min=1)

    def best_path(self) -> list[Hypothesis]:
        """Return each lattice's best path. With no path, it is empty and has a score of -inf."""
        paths = path_search.find_shortest_paths(self._get_fsa())
        return path_search.convert_single_paths(self.fsa, paths, self.partial)

    def nbest(self, n: int) -> list[list[Hypothesis]]:
        """Find the best distinct word sequences of each lattice.

        Args:
            n: The maximum number of hypotheses for a lattice.

        Returns:
            B lists, in descending order of score, with the best path of each word sequence.
        """
        graph, words = copy_arcs_to_host(self._get_fsa())
        path_lists = path_search.find_nbest_paths(self.fsa, graph, words, _validate_count(n))
        return path_search.convert_path_lists(self.fsa, path_lists, self.partial)

    def sample(self, n: int, generator: torch.Generator | None = None) -> list[list[Hypothesis]]:
        """Sample paths independently from the posterior distribution of each lattice.

        Args:
            n: The number of samples for each lattice.
            generator: A random number generator on the CPU. The default is torch's global one.

        Returns:
            B lists of `n` hypotheses, which can repeat. A lattice with no path gives an empty list.
        """
        graph, _ = copy_arcs_to_host(self._get_fsa())
        path_lists = path_search.sample_paths(self.fsa, graph, _validate_count(n), generator)
        return path_search.convert_path_lists(self.fsa, path_lists, self.partial)

    def score_nbest(self, transcripts: Sequence[Transcript], n: int) -> ScoredHypotheses:
        """Compute the scores and word errors of the `nbest` lists, as tensors for an objective.

        Args:
            transcripts: B strings, lists of words, or lists of word ids, matched as in `without`.
            n: The maximum number of hypotheses for a lattice.

        Returns:
            `scores`, `errors` and `mask`, each (B, N), where N is the length of the longest list,
            or 1 if all are empty. The scores are those of `sequence_scores`. Padding has the score
            -inf, 0 errors and a false mask.
        """
        references = self._convert_transcripts(transcripts, prefer_exact=True)
        return path_risks.score_nbest(self._get_fsa(), references, _validate_count(n))

    def score_samples(
        self, transcripts: Sequence[Transcript], n: int, generator: torch.Generator | None = None
    ) -> ScoredHypotheses:
        """Compute the scores and word errors of the paths that `sample` draws, as tensors.

        Args:
            transcripts: B strings, lists of words, or lists of word ids, matched as in `without`.
            n: The number of samples for each lattice.
            generator: A random number generator on the CPU. The default is torch's global one.

        Returns:
            The same tensors as `score_nbest`, except that each score is that of a single path.
        """
        references = self._convert_transcripts(transcripts, prefer_exact=True)
        return path_risks.score_samples(self._get_fsa(), references, _validate_count(n), generator)

    def prune(self, beam: float, max_density: float | None = None) -> "Lattice":
        """Remove the arcs that are on no path close to the best one.

        Args:
            beam: An arc is kept if it is on a path whose score is within `beam` of the best path's.
            max_density: If given, each lattice's beam is narrowed until it has at most about this
                many arcs for each frame.

        Returns:
            The pruned lattices.
        """
        if not beam >= 0:
            raise InputError(f"beam must not be negative, but is {beam}")
        max_arc_counts = None
        if max_density is not None:
            max_arc_counts = (max_density * (self.lengths + 1)).long().clamp(min=1)
        return self._replace_fields(arcs.prune_lattice(self._get_fsa(), beam, max_arc_counts))

    def scale(
        self, acoustic: float = 1.0, graph: float = 1.0, word_penalty: float = 0.0
    ) -> "Lattice":
        """Weight the scores. A score of -inf stays -inf for any factor.

        Args:
            acoustic: The factor for `acoustic_scores`.
            graph: The factor for `graph_scores` and `lm_scores`.
            word_penalty: The amount to subtract from `graph_scores` for each word, after scaling.

        Returns:
            The weighted lattices, with `scales` updated.
        """
        fsa, scales = scale_lattices(self._get_fsa(), self.scales, acoustic, graph, word_penalty)
        return self._replace_fields(fsa, scales=scales)

    def add_scores(self, arc_values: ArrayLike) -> "Lattice":
        """Return the lattices with `arc_values` (A,) added to `graph_scores` and `scores`."""
        fsa = self._get_fsa().replace()
        store_lm_scores(fsa, self.scales)
        graph_scores = fsa.graph_scores + self._convert_arc_values(arc_values)
        return self._replace_fields(arcs.with_scores(fsa, fsa.acoustic_scores, graph_scores))

    def words(self, lang: Lang, outline: bool = False) -> "Lattice":
        """Convert frame lattices to word lattices, like Kaldi's `lattice-align-words`.

        Args:
            lang: The `Lang` that compiled the graph. Its lexicon determines the word boundaries.
            outline: If true, a word includes the blanks that follow it, and its arc has only a
                label, times and a score. That is several times faster.

        Returns:
            Lattices with an arc for each word and pair of boundaries, whose score is the log-sum of
            its alignments. Silence and blanks between words have the label 0. Word lattices are
            returned unchanged.

        Raises:
            InputError: The units of a path match no pronunciations of its words.
        """
        if self.level == "words":
            return self
        frame_fsa = self._get_frame_fsa("words")
        if not outline:
            fsa = word_arcs.make_word_lattices(frame_fsa, lang, self.ids, self.partial)
            return self._replace_fields(fsa, level="words")
        fsa = word_alignment.align_words(frame_fsa, lang, self.ids, self.partial, outline=True)
        # An outline does not separate the acoustic and graph scores, so no scales describe it.
        return self._replace_fields(fsa, level="words", scales=[UNKNOWN_SCALES] * len(self))

    def phones(self, lang: Lang, outline: bool = False) -> "Lattice":
        """Convert frame lattices to lattices with an arc for each unit (phone, character or piece).

        Args:
            lang: The `Lang` that compiled the graph.
            outline: If true, a unit includes the blanks that follow it, and its arc has only a
                label, times and a score. That is several times faster.

        Returns:
            Lattices labelled with ids of `lang.units`, and 0 for blanks. An arc's score is the
            log-sum of its alignments. Phone lattices are returned unchanged.
        """
        if self.level == "phones":
            return self
        frame_fsa = self._get_frame_fsa("phones")
        fsa = word_alignment.align_phones(frame_fsa, lang, self.ids, self.partial, outline)
        return self._replace_fields(fsa, level="phones")

    def rescore(
        self,
        lm: LanguageModel | PathLike,
        lm_scale: float | None = None,
        *,
        old_lm: LanguageModel | PathLike | None = None,
    ) -> "Lattice":
        """Replace the first-pass LM's scores in frame or word lattices with an n-gram model's.

        Args:
            lm: The new model, or the path of its ARPA file.
            lm_scale: The factor for its scores. The default is the first-pass LM's, from `scales`.
            old_lm: The first-pass LM, for lattices with no `lm_scores`, such as Kaldi's. Its scores
                are subtracted with the same factor.

        Returns:
            The rescored lattices. Each word sequence and alignment has one path, however many the
            back-off arcs of the first-pass LM gave it.

        Raises:
            InputError: The lattices have no word table, share no word with `lm`, or are too large;
                or `old_lm` is required and missing, or is given for lattices with `lm_scores`.
        """
        if self.level == "phones":
            raise InputError("a phone arc can sum several words, so call rescore before phones")
        fsa, scales = rescoring.rescore_lattices(
            self._get_fsa(), self.ids, self.scales, lm, lm_scale, old_lm
        )
        return self._replace_fields(fsa, scales=scales)

    def without(self, transcripts: Sequence[Transcript], keep_case: bool = False) -> "Lattice":
        """Remove from each lattice the paths whose words are its transcript.

        Args:
            transcripts: B strings, lists of words, or lists of word ids.
            keep_case: If false, a word that the table lacks in exactly its form matches an entry
                that differs from it in case or punctuation.

        Returns:
            The lattices of the remaining paths.
        """
        id_lists = self._convert_transcripts(transcripts, keep_case, prefer_exact=True)
        return self._replace_fields(
            sequence_composition.remove_sequences(self._get_fsa(), id_lists)
        )

    def union(self, other: "Lattice") -> "Lattice":
        """Merge each lattice with the corresponding lattice of another batch.

        Args:
            other: B lattices with the same `level` and `frame_shift`.

        Returns:
            B lattices with the paths of both. A path that is in both occurs twice.
        """
        if len(other) != len(self):
            raise InputError(f"other must have {len(self)} lattices, but has {len(other)}")
        partial = [any(pair) for pair in zip(self.partial, other.partial, strict=True)]
        stacked = Lattice.stack([self, other])
        scales = [
            first if first == second else first._replace(is_known=False)
            for first, second in zip(stacked.scales, stacked.scales[len(self) :], strict=False)
        ]
        fsa = stacking.compute_union(stacked.fsa)
        return self._replace_fields(fsa, partial=partial, scales=scales)

    def sequence_scores(
        self, sequences: Sequence[Sequence[Hypothesis | Sequence[int]]]
    ) -> list[Tensor]:
        """Compute the total score of given word sequences.

        Args:
            sequences: For each of the B lattices, any number N of hypotheses or lists of word ids.

        Returns:
            B tensors (N,) with the log-sum of the paths that have each sequence, or -inf for none.
        """
        if len(sequences) != len(self):
            raise InputError(
                f"sequences must have {len(self)} lists of word sequences, one per utterance, "
                f"but has {len(sequences)}"
            )
        id_lists = [list(map(self._convert_word_ids, row)) for row in sequences]
        graph, words = copy_arcs_to_host(self._get_fsa())
        scores = sequence_composition.compute_sequence_scores(
            self.fsa.scores, graph, words, pack_sequences(id_lists)
        )
        return list(scores.split([len(row) for row in id_lists]))

    def oracle(
        self, transcripts: Sequence[Transcript], keep_case: bool = False
    ) -> list[Hypothesis]:
        """Find the path of each lattice that has the fewest word errors, regardless of its score.

        Args:
            transcripts: The B references, as strings, lists of words, or lists of word ids.
            keep_case: Whether a difference in case or punctuation counts as an error.

        Returns:
            B hypotheses. A lattice with no path gives an empty one with a score of -inf.
        """
        fsa = arcs.split_multiword_arcs(self._get_fsa())
        references = self._convert_transcripts(transcripts, keep_case)
        paths = word_distance.find_oracle_paths(fsa, references, keep_case)
        return path_search.convert_single_paths(fsa, paths, self.partial)

    def oracle_errors(self, transcripts: Sequence[Transcript]) -> Tensor:
        """Count the word errors of each lattice's `oracle` path, ignoring case and punctuation.

        Args:
            transcripts: The B references, as strings, lists of words, or lists of word ids.

        Returns:
            (B,) int64, on the CPU.
        """
        return edit_distance(self.oracle(transcripts), transcripts)

    def consensus(self) -> list[ConfusionNetwork]:
        """Decode for minimum Bayes risk, like Kaldi's `lattice-mbr-decode`.

        Returns:
            B confusion networks, whose `words` minimise a bound on the expected word errors. Those
            words need not be on any one path of the lattice.
        """
        best_words = path_search.find_best_words(self._get_fsa())
        fsa = arcs.split_multiword_arcs(self.fsa)
        return make_confusion_networks(fsa, best_words, minimize_risk=True)

    def confusion_networks(
        self, hypotheses: Sequence[Hypothesis] | None = None
    ) -> list[ConfusionNetwork]:
        """Align each lattice with a hypothesis, to obtain the confidence of each of its words.

        Args:
            hypotheses: B hypotheses. The default is the best path of each lattice.

        Returns:
            B confusion networks, whose `words` are those of the hypotheses.
        """
        id_lists = list(map(self._convert_word_ids, hypotheses or self.best_path()))
        sequences = self._convert_transcripts(id_lists)
        fsa = arcs.split_multiword_arcs(self._get_fsa())
        return make_confusion_networks(fsa, sequences, minimize_risk=False)

    def mbr(self, n: int = 100) -> list[Hypothesis]:
        """Select the hypothesis of minimum Bayes risk from each lattice's n-best list.

        Args:
            n: The maximum length of the n-best list.

        Returns:
            B hypotheses, each with the fewest expected word errors against the others in its list.
        """
        paths = path_risks.find_min_risk_paths(self._get_fsa(), _validate_count(n))
        return path_search.convert_single_paths(self.fsa, paths, self.partial)

    def _get_frame_fsa(self, operation: str) -> Fsa:
        if self.level != "frames":
            raise InputError(f"{operation} needs a lattice of frames, but level is {self.level!r}")
        return self._get_fsa()

    def _convert_arc_values(self, arc_values: ArrayLike) -> Tensor:
        values = torch.as_tensor(arc_values, device=self.fsa.device)
        if values.shape != self.fsa.scores.shape:
            raise InputError(
                f"arc_values must have a value per arc, shape ({self.num_arcs},), "
                f"not {tuple(values.shape)}"
            )
        return values

    def _convert_transcripts(
        self, transcripts: Sequence[Transcript], keep_case: bool = False, prefer_exact: bool = False
    ) -> list[list[int]]:
        if isinstance(transcripts, str) or len(transcripts) != len(self):
            actual = "a string" if isinstance(transcripts, str) else len(transcripts)
            raise InputError(
                f"expected a list of {len(self)} transcripts, one per utterance, but got {actual}"
            )
        return word_ids.convert_transcripts(self.fsa, transcripts, keep_case, prefer_exact)

    def _convert_word_ids(self, sequence: Hypothesis | Sequence[int]) -> Sequence[int]:
        return word_ids.convert_word_ids(sequence, self.fsa.word_symbols, self.level == "words")


def _validate_count(count: int) -> int:
    if count < 1:
        raise InputError(f"n must be at least 1, not {count}")
    return int(count)
