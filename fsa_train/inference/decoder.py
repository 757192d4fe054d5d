"""Decoding of a scorer's output into word lattices, and forced alignment of transcripts."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.text import remove_unwritten_spaces
from fsa_train.evaluation.word_times import TimedWord, get_path_word_times
from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.lang import Lang
from fsa_train.graphs.lexicon import UNKNOWN
from fsa_train.inference.greedy import add_greedy_paths, can_decode_greedily, find_greedy_words
from fsa_train.inference.process_group import SINGLE_PROCESS, ProcessGroup
from fsa_train.lattice.host.confusion_network import ConfusionNetwork
from fsa_train.lattice.hypothesis import Hypothesis
from fsa_train.lattice.lattice import Lattice
from fsa_train.lattice.search import intersect

log = logging.getLogger(__name__)

# The B utterance ids of a batch, its scores (B, T, C), and its lengths (B,) in frames.
type ScoredBatch = tuple[list[str], Tensor, Tensor]
# The timed symbols of one utterance, under the tier names "words" and "phones".
type Alignment = dict[str, list[TimedWord]]

# A value of `DecodingOptions.method` that tuning can select, but that a user cannot request.
GREEDY = "greedy"

# A lattice is pruned to this many arcs per frame before word alignment, because the size of the
# word lattice grows with the square of the density.
_MAX_DENSITY = 20
# The numbers of active states per frame for forced alignment. The second is tried only if the
# search with the first reaches no final state.
_ALIGNMENT_ACTIVE_STATE_COUNTS = (1000, 20000)
# A fast search, which only guides tuning or adaptation, has this fraction of the search beam, and
# at most this many active states. On a large graph, it is ten times faster than the default beams.
_FAST_BEAM_FRACTION = 0.6
_FAST_MAX_ACTIVE = 1000
_POSTERIOR_BEAM = 4.0  # The output beam of the lattices that class posteriors are estimated from.
# The keys are part of the model format, and must not change when a field is renamed.
_OPTION_FIELDS_BY_KEY = {
    "lm_scale": "lm_scale",
    "word_penalty": "word_penalty",
    "search_beam": "search_beam",
    "output_beam": "output_beam",
    "max_active": "max_active",
    "method": "method",
    "adaptation": "adaptation",
    "first_pass_lm_scale": "first_pass_lm_scale",
    "first_pass_word_penalty": "first_pass_word_penalty",
}
# Older models lack these keys.
_OPTIONAL_HEADER_VALUES = {
    "adaptation": False,
    "first_pass_lm_scale": None,
    "first_pass_word_penalty": None,
}


class DecodingOptions(NamedTuple):
    """The weights, beams and decision rule of decoding.

    A path's score is `acoustic_score + lm_scale * graph_score - word_penalty * word_count`. If
    `lm_scale` is above 1, the sum is divided by it, so that the posteriors are not too sharp.

    Attributes:
        lm_scale: The weight of the graph's scores.
        word_penalty: The cost of each word, in nats.
        search_beam: The beam that prunes the active states of each frame, in nats.
        output_beam: The beam that prunes the lattice, in nats.
        max_active: The maximum number of active states per frame.
        method: "best-path", "consensus" or "greedy". With "greedy", the best path of each lattice
            is the scorer's greedy CTC output.
        adaptation: Whether a `Recognizer` adapts its scorer to each speaker before decoding.
        first_pass_lm_scale: The `lm_scale` of adaptation's first pass, if it has its own.
        first_pass_word_penalty: The `word_penalty` of that pass, if it has its own.
    """

    lm_scale: float = 1.0
    word_penalty: float = 0.0
    search_beam: float = 20.0
    output_beam: float = 8.0
    max_active: int = 10000
    method: str = "best-path"
    adaptation: bool = False
    first_pass_lm_scale: float | None = None
    first_pass_word_penalty: float | None = None

    @staticmethod
    def from_header(header: Mapping[str, Any]) -> "DecodingOptions":
        """Return the options that `to_header` stored."""
        header = {**_OPTIONAL_HEADER_VALUES, **header}
        return DecodingOptions(
            **{field: header[key] for key, field in _OPTION_FIELDS_BY_KEY.items()}
        )

    def to_header(self) -> dict[str, Any]:
        """Return the options under their storage keys."""
        return {key: getattr(self, field) for key, field in _OPTION_FIELDS_BY_KEY.items()}

    def __str__(self) -> str:
        """Return the name that identifies these weights in the WER summary files."""
        name = f"lm_scale_{self.lm_scale}_word_penalty_{self.word_penalty}"
        if self.method == GREEDY:
            name = GREEDY
        elif self.method == "consensus":
            name += "_consensus"
        return f"{name}_adapted" if self.adaptation else name

    def get_beams(self, fast: bool = False) -> dict[str, Any]:
        """Return `search_beam` and `max_active` by name, narrowed for a fast search if `fast`."""
        if not fast:
            return {"search_beam": self.search_beam, "max_active": self.max_active}
        return {
            "search_beam": _FAST_BEAM_FRACTION * self.search_beam,
            "max_active": min(self.max_active, _FAST_MAX_ACTIVE),
        }

    @property
    def scales(self) -> tuple[float, float, float]:
        """The acoustic scale, graph scale and word penalty to pass to `Lattice.scale`."""
        divisor = max(self.lm_scale, 1.0)
        return 1 / divisor, self.lm_scale / divisor, self.word_penalty / divisor


class _ScaledGraphCache(NamedTuple):
    """`scaled_graph` is `graph` with the graph scale and word penalty of `scales` applied."""

    scales: tuple[float, float, float]
    graph: Fsa
    scaled_graph: Fsa


@dataclasses.dataclass
class Decoder:
    """A decoding graph with the options that it is searched with.

    Attributes:
        lang: The Lang whose classes are the graph's input labels.
        graph: The unscaled decoding graph, on the device of the scores. It may be reassigned.
        options: The weights, beams and decision rule. They may be reassigned.
        frame_shift: The duration of one frame of scores, in seconds.
    """

    lang: Lang
    graph: Fsa
    options: DecodingOptions
    frame_shift: float
    _cache: _ScaledGraphCache | None = dataclasses.field(default=None, init=False)

    @contextmanager
    def override_options(self, **changes: Any) -> Iterator[None]:
        """Replace the given fields of `options` during the block."""
        original_options = self.options
        self.options = original_options._replace(**changes)
        try:
            yield
        finally:
            self.options = original_options

    def generate_lattices(
        self, batches: Iterable[ScoredBatch], process_group: ProcessGroup = SINGLE_PROCESS
    ) -> Lattice:
        """Decode batches of scores into word lattices.

        Args:
            batches: The batches of this rank.
            process_group: The ranks that decode the other batches. All must make the call.

        Returns:
            The lattices of all ranks' utterances, on the CPU and sorted by utterance id.

        Raises:
            InputError: If the scores of an utterance contain NaN or +inf.
        """
        local_lattices = [self._decode_batch(*batch) for batch in batches]
        lattices_by_rank = process_group.all_gather_objects(local_lattices)
        lattice = Lattice.stack(itertools.chain(*lattices_by_rank))
        partial_ids = list(itertools.compress(lattice.ids, lattice.partial))
        if partial_ids and process_group.get_rank() == 0:
            log.warning(
                "the search reached no final state for utterances %s", format_name_list(partial_ids)
            )
        return lattice[sorted(range(len(lattice)), key=lattice.ids.__getitem__)]

    def select_hypotheses(self, lattice: Lattice) -> dict[str, str]:
        """Return the hypothesis that `options.method` selects in each lattice, by utterance id."""
        hypotheses: Sequence[ConfusionNetwork | Hypothesis] = (
            lattice.consensus() if self.options.method == "consensus" else lattice.best_path()
        )
        return {
            utterance_id: remove_unwritten_spaces(hypothesis.text or "")
            for utterance_id, hypothesis in zip(lattice.ids, hypotheses, strict=True)
        }

    def estimate_class_posteriors(self, batch: ScoredBatch) -> Tensor:
        """Return (B, T, C) the class posteriors from a fast search, with 0 in the padding."""
        _, scores, _ = batch
        options = self.options
        weights = {
            "lm_scale": options.first_pass_lm_scale,
            "word_penalty": options.first_pass_word_penalty,
        }
        with self.override_options(
            **{name: weight for name, weight in weights.items() if weight is not None},
            **options.get_beams(fast=True),
            output_beam=_POSTERIOR_BEAM,
        ):
            lattice = self._search_graph(*batch)
        has_class = lattice.labels >= 0
        arc_indices = (lattice.owners, lattice.start, lattice.labels)
        return torch.zeros_like(scores).index_put_(
            tuple(indices[has_class].long() for indices in arc_indices),
            lattice.arc_posteriors()[has_class].to(scores.dtype),
            accumulate=True,
        )

    def compute_alignments(
        self, batches: Iterable[ScoredBatch], transcripts: Mapping[str, str]
    ) -> Iterator[tuple[str, Alignment | str]]:
        """Compute the forced alignment of each utterance.

        Args:
            batches: The scores to align.
            transcripts: The transcript of each utterance, by id.

        Yields:
            Each utterance's id with its alignment, or with an error message if it has none.
        """
        for utterance_ids, batch_scores, lengths in batches:
            for utterance_id, scores, length in zip(
                utterance_ids, batch_scores, lengths, strict=True
            ):
                transcript = transcripts[utterance_id]
                try:
                    alignment = self._align_utterance(utterance_id, scores[:length], transcript)
                except InputError as error:
                    yield utterance_id, str(error)
                else:
                    yield utterance_id, alignment

    def decode_greedily(self, batch: ScoredBatch) -> dict[str, str]:
        """Return the greedy CTC hypotheses by utterance id, or {} if the Lang allows none."""
        if not can_decode_greedily(self.lang):
            return {}
        utterance_ids, scores, lengths = batch
        hypotheses = {}
        for utterance_id, classes, length in zip(
            utterance_ids, scores.argmax(2).tolist(), lengths.tolist(), strict=True
        ):
            words = find_greedy_words(self.lang, classes[:length])
            hypotheses[utterance_id] = " ".join(word.text for word in words)
        return hypotheses

    def _get_scaled_graph(self) -> Fsa:
        """Return the graph with the LM scale and the word penalty applied to its scores."""
        cache = self._cache
        if cache is not None and (cache.scales, cache.graph) == (self.options.scales, self.graph):
            return cache.scaled_graph
        _, graph_scale, word_penalty = self.options.scales
        scaled_graph = self.graph.replace(scores=graph_scale * self.graph.scores)
        scaled_graph.scores -= word_penalty * self.graph.get_arc_words().offsets.diff()
        if "lm_scores" in scaled_graph.attributes:
            scaled_graph.lm_scores = graph_scale * scaled_graph.lm_scores
        if scaled_graph.word_symbols is not None:
            scaled_graph.word_symbols = self.lang.lexicon.convert_table(scaled_graph.word_symbols)
        self._cache = _ScaledGraphCache(self.options.scales, self.graph, scaled_graph)
        return scaled_graph

    def _search_graph(self, utterance_ids: list[str], scores: Tensor, lengths: Tensor) -> Lattice:
        """Return the frame lattices of `scores` (B, T, C), on their device."""
        options = self.options
        acoustic_scale, _, _ = options.scales
        frame_lattice = intersect(
            self._get_scaled_graph(),
            acoustic_scale * scores,
            lengths,
            search_beam=options.search_beam,
            output_beam=options.output_beam,
            max_active=options.max_active,
            ids=utterance_ids,
            frame_shift=self.frame_shift,
        )
        _check_lattice_scores(frame_lattice)
        return frame_lattice.declare_scales(*options.scales)

    def _decode_batch(self, utterance_ids: list[str], scores: Tensor, lengths: Tensor) -> Lattice:
        """Return the word lattices of `scores` (B, T, C), on the CPU."""
        options = self.options
        frame_lattice = self._search_graph(utterance_ids, scores, lengths)
        word_lattice = frame_lattice.prune(torch.inf, _MAX_DENSITY).words(self.lang)
        word_lattice = word_lattice.prune(options.output_beam).to("cpu")
        if options.method == GREEDY and can_decode_greedily(self.lang):
            acoustic_scale, _, _ = options.scales
            return add_greedy_paths(word_lattice, self.lang, acoustic_scale * scores, lengths)
        return word_lattice

    def _align_utterance(self, utterance_id: str, scores: Tensor, transcript: str) -> Alignment:
        """Align `scores` (T, C) with `transcript`, or raise an InputError."""
        lexicon = self.lang.lexicon
        word_ids = self.lang.word_ids(transcript, utterance_id)
        graph, _, (min_frame_count,) = self.lang.expand_transcripts([word_ids])
        words = lexicon.split_transcript(transcript)
        if unknown_words := [word for word in words if lexicon.find_word(word) is None]:
            log.warning(
                "utterance %s: these unknown words are aligned as %s: %s",
                utterance_id,
                UNKNOWN,
                format_name_list(unknown_words),
            )
        if len(scores) < min_frame_count:
            raise InputError(
                f"its {len(scores)} frames are too few for its transcript, "
                f"which requires {min_frame_count}"
            )
        for active_state_count in _ALIGNMENT_ACTIVE_STATE_COUNTS:
            # With min_active equal to max_active, the count alone prunes, and not the search beam.
            lattice = intersect(
                graph.to(scores.device),
                scores[None],
                torch.tensor([len(scores)]),
                search_beam=1,
                output_beam=0,
                max_active=active_state_count,
                min_active=active_state_count,
                ids=[utterance_id],
                frame_shift=self.frame_shift,
            )
            _check_lattice_scores(lattice)
            if lattice.partial[0]:
                continue
            timed_words = _get_best_path_times(lattice.words(self.lang))
            return {
                # The transcript's form of each word replaces the lexicon's normalized form.
                "words": [
                    timed_word._replace(text=word)
                    for timed_word, word in zip(timed_words, words, strict=True)
                ],
                "phones": _get_best_path_times(lattice.phones(self.lang)),
            }
        raise InputError(
            f"the search reached no final state of its transcript's graph, "
            f"even with {_ALIGNMENT_ACTIVE_STATE_COUNTS[-1]} active states"
        )


def _check_lattice_scores(lattice: Lattice) -> None:
    """Raise an InputError that names the first utterance whose lattice has a NaN score."""
    nan_mask = lattice.scores.isnan()
    if nan_mask.any():
        utterance_id = lattice.ids[int(lattice.owners[nan_mask][0])]
        raise InputError(f"utterance {utterance_id}: its scores contain NaN or +inf")


def _get_best_path_times(lattice: Lattice) -> list[TimedWord]:
    """Return the timed symbols on the best path of a single word or phone lattice."""
    return get_path_word_times(lattice, lattice.best_path()[0])
