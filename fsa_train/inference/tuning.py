"""Tuning of the decoding weights, the decision rule and the use of adaptation on the dev set."""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fsa_train.evaluation.wer import WordErrors
from fsa_train.fsa.fsa import Fsa
from fsa_train.inference.decoder import GREEDY, Decoder, DecodingOptions, ScoredBatch
from fsa_train.inference.process_group import SINGLE_PROCESS, ProcessGroup
from fsa_train.inference.settings import DecodeSettings
from fsa_train.inference.weight_grid import WeightGrid, WeightPair
from fsa_train.lattice.lattice import Lattice

log = logging.getLogger(__name__)

_MAX_SEARCH_COUNT = 4  # The number of times that the dev set may be decoded with one set of beams.
_UNKNOWN_COSTS = (1.0, 2.0, 4.0, 8.0, 16.0)
# A further search, or adaptation, must remove more than this fraction of the errors.
_MIN_RELATIVE_GAIN = 0.01
# If rescaling removes a larger fraction of the errors, the fast search is repeated too.
_MAX_ESTIMATED_GAIN = 0.1
# With more arcs than this, a graph's weights are first tuned with a fast search.
_LARGE_GRAPH_ARC_COUNT = 200_000


class _Candidate(NamedTuple):
    """One point of the grid. `unknown_cost` is None if that cost is not being tuned."""

    options: DecodingOptions
    unknown_cost: float | None


def tune_decoder(
    decoder: Decoder,
    batches: Sequence[ScoredBatch],
    references: Mapping[str, str],
    settings: DecodeSettings,
    process_group: ProcessGroup = SINGLE_PROCESS,
    compute_adapted_scores: Callable[[], Iterable[ScoredBatch]] | None = None,
) -> dict[DecodingOptions, WordErrors]:
    """Set `decoder.options` and `decoder.graph` to the candidate with the fewest word errors.

    Fast searches find approximate weights and decide on adaptation, so that one search with the
    full beams usually suffices. Consensus decoding is selected if `settings.method` is "auto" and
    it has fewer errors than the best path. If the units allow greedy decoding, that is selected
    when it has fewer errors than either.

    Args:
        decoder: The decoder to tune in place. Its beams are kept.
        batches: This rank's scores of the dev set.
        references: The transcripts of the whole dev set, by utterance id.
        settings: The method, and the grid of LM scales and word penalties. The cost of an unknown
            word is tuned too, if the graph has one and `settings.unknown_cost` is None.
        process_group: The ranks that have the other batches. All must make the call.
        compute_adapted_scores: Returns this rank's scores after adaptation with `decoder`. If it is
            given, adaptation is selected if it helps or if `settings.adaptation` is "on".

    Returns:
        The errors under each set of options that was evaluated with the full beams, and with the
        selected adaptation and cost of an unknown word.
    """
    method = "best-path" if settings.method == "auto" else settings.method
    decoder.options = decoder.options._replace(method=method)
    tuner = _WeightTuner(decoder, references, settings, process_group)
    is_graph_large = decoder.graph.num_arcs > _LARGE_GRAPH_ARC_COUNT
    if tuner.has_choices and (is_graph_large or compute_adapted_scores):
        tuner.estimate_weights(batches)
    if compute_adapted_scores:
        adapted_batches = list(compute_adapted_scores())
        if settings.adaptation == "on" or _is_adaptation_better(
            decoder, batches, adapted_batches, references, process_group
        ):
            batches = adapted_batches
            # An adapted scorer learns the bias of the first pass, so the weights that are tuned
            # next hold only for a first pass with the present ones.
            decoder.options = decoder.options._replace(
                adaptation=True,
                first_pass_lm_scale=decoder.options.lm_scale,
                first_pass_word_penalty=decoder.options.word_penalty,
            )
    errors_by_options, lattice = tuner.tune_weights(batches)
    if tuner.unknown_cost:
        log.info("the tuned cost of an unknown word is %g", tuner.unknown_cost)

    hypotheses_by_method = {}
    if settings.method == "auto" and errors_by_options[decoder.options].errors:
        with decoder.override_options(method="consensus"):
            hypotheses_by_method["consensus"] = decoder.select_hypotheses(lattice)
    if greedy_hypotheses := _gather_greedy_hypotheses(decoder, batches, process_group):
        hypotheses_by_method[GREEDY] = greedy_hypotheses
    for name, hypotheses in hypotheses_by_method.items():
        options = decoder.options._replace(method=name)
        errors_by_options[options] = _align_hypotheses(decoder, references, hypotheses)
        if errors_by_options[options].errors < errors_by_options[decoder.options].errors:
            decoder.options = options
    return errors_by_options


def estimate_error_count(
    decoder: Decoder,
    batches: Sequence[ScoredBatch],
    references: Mapping[str, str],
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> int:
    """Count the word errors of a fast search, or of the greedy output if that has fewer.

    The search keeps few states and no alternative paths, so the count serves to compare two sets of
    scores, and is slightly above that of full decoding. `tune_decoder` describes the arguments.
    """
    beams = decoder.options.get_beams(fast=True)
    with decoder.override_options(**beams, output_beam=0.0, method="best-path"):
        results = [decoder.select_hypotheses(decoder.generate_lattices(batches, process_group))]
    if greedy_hypotheses := _gather_greedy_hypotheses(decoder, batches, process_group):
        results.append(greedy_hypotheses)
    return min(_align_hypotheses(decoder, references, result).errors for result in results)


def _is_adaptation_better(
    decoder: Decoder,
    batches: Sequence[ScoredBatch],
    adapted_batches: Sequence[ScoredBatch],
    references: Mapping[str, str],
    process_group: ProcessGroup,
) -> bool:
    """Compare the errors before and after adaptation, and log the result."""
    error_count = estimate_error_count(decoder, batches, references, process_group)
    adapted_count = estimate_error_count(decoder, adapted_batches, references, process_group)
    is_better = _is_substantial_gain(error_count, adapted_count)
    log.info(
        "speaker adaptation is %s: a fast search of dev has %d errors with it, and %d without",
        "on" if is_better else "off",
        adapted_count,
        error_count,
    )
    return is_better


def _is_substantial_gain(
    old_error_count: int, new_error_count: int, min_gain: float = _MIN_RELATIVE_GAIN
) -> bool:
    return new_error_count < (1 - min_gain) * old_error_count


def _align_hypotheses(
    decoder: Decoder, references: Mapping[str, str], hypotheses: Mapping[str, str]
) -> WordErrors:
    return WordErrors.from_texts(references, hypotheses, keep_case=decoder.lang.keep_case)


class _WeightTuner:
    """Tunes the LM scale, the word penalty and the cost of an unknown word of a decoder, in place.

    Each method starts from the weights that the previous call selected. `tune_decoder` describes
    the arguments.

    Attributes:
        unknown_cost: The current cost of an unknown word, or None if it is not being tuned.
        has_choices: Whether there is more than one candidate.
    """

    def __init__(
        self,
        decoder: Decoder,
        references: Mapping[str, str],
        settings: DecodeSettings,
        process_group: ProcessGroup,
    ) -> None:
        self._decoder = decoder
        self._references = references
        self._process_group = process_group
        self._grid = WeightGrid(settings.lm_scales, settings.word_penalties)
        self._initial_graph = decoder.graph
        self._initial_cost = None
        if settings.unknown_cost is None and "unknown_scores" in decoder.graph.attributes:
            self._initial_cost = -float(decoder.graph.unknown_scores.min()) or None
        self.unknown_cost = self._initial_cost
        self.has_choices = len(self._grid) > 1 or self.unknown_cost is not None
        decoder.options = _replace_weights(decoder.options, self._grid.get_initial_pair())

    def estimate_weights(self, batches: Sequence[ScoredBatch]) -> None:
        """Select the candidate that is best for the rescaled lattices of a fast search."""
        decoder = self._decoder
        full_beams = decoder.options.get_beams()
        decoder.options = decoder.options._replace(**decoder.options.get_beams(fast=True))
        for _ in range(_MAX_SEARCH_COUNT):
            searched = _Candidate(decoder.options, self.unknown_cost)
            lattice = decoder.generate_lattices(batches, self._process_group)
            best, errors = self._rescale_candidates(searched, lattice, {})
            self._apply_candidate(best)
            if not _is_substantial_gain(
                errors[searched].errors, errors[best].errors, _MAX_ESTIMATED_GAIN
            ):
                break
        decoder.options = decoder.options._replace(**full_beams)

    def tune_weights(
        self, batches: Sequence[ScoredBatch]
    ) -> tuple[dict[DecodingOptions, WordErrors], Lattice]:
        """Select the best of the candidates that `batches` are searched with.

        The lattices of a search are rescaled for other candidates. That gives only an estimate,
        because pruning depends on the weights, so the search is repeated with a candidate whose
        estimate is substantially better.

        Returns:
            The errors under each set of options that was evaluated with the selected cost of an
            unknown word, and the lattices of the selected candidate.
        """
        decoder = self._decoder
        searched_errors: dict[_Candidate, WordErrors] = {}
        all_errors: dict[_Candidate, WordErrors] = {}
        candidate = _Candidate(decoder.options, self.unknown_cost)
        best = candidate
        while candidate not in searched_errors and len(searched_errors) < _MAX_SEARCH_COUNT:
            self._apply_candidate(candidate)
            lattice = decoder.generate_lattices(batches, self._process_group)
            searched_errors[candidate] = self._score_lattice(lattice)
            if candidate == best or searched_errors[candidate].errors < all_errors[best].errors:
                best = candidate
                best_lattice = lattice
            candidate, errors = self._rescale_candidates(candidate, lattice, searched_errors)
            all_errors |= errors
            if not _is_substantial_gain(all_errors[best].errors, errors[candidate].errors):
                break
        self._apply_candidate(best)
        errors_by_options = {
            options: errors
            for (options, cost), errors in all_errors.items()
            if cost == best.unknown_cost
        }
        return errors_by_options, best_lattice

    def _rescale_candidates(
        self,
        searched: _Candidate,
        lattice: Lattice,
        searched_errors: Mapping[_Candidate, WordErrors],
    ) -> tuple[_Candidate, dict[_Candidate, WordErrors]]:
        """Return the best candidate for the `lattice` of `searched`, and the errors of each."""
        unscaled_lattice = _remove_scales(lattice, searched.options)
        errors = dict(searched_errors)

        def count_errors(candidate: _Candidate) -> int:
            if candidate not in errors:
                rescaled = _rescale_lattice(unscaled_lattice, searched.unknown_cost, candidate)
                errors[candidate] = self._score_lattice(rescaled)
            return errors[candidate].errors

        def make_candidate(pair: WeightPair) -> _Candidate:
            return searched._replace(options=_replace_weights(searched.options, pair))

        start = (searched.options.lm_scale, searched.options.word_penalty)
        best = make_candidate(
            self._grid.find_best_pair(start, lambda pair: count_errors(make_candidate(pair)))
        )
        if best.unknown_cost:
            costs = (best.unknown_cost, *_UNKNOWN_COSTS)
            best = min((_Candidate(best.options, cost) for cost in costs), key=count_errors)
        return best, errors

    def _score_lattice(self, lattice: Lattice) -> WordErrors:
        hypotheses = self._decoder.select_hypotheses(lattice)
        return _align_hypotheses(self._decoder, self._references, hypotheses)

    def _apply_candidate(self, candidate: _Candidate) -> None:
        self._decoder.options = candidate.options
        if (
            self._initial_cost
            and candidate.unknown_cost
            and candidate.unknown_cost != self.unknown_cost
        ):
            factor = candidate.unknown_cost / self._initial_cost
            self._decoder.graph = _scale_unknown_cost(self._initial_graph, factor)
            self.unknown_cost = candidate.unknown_cost


def _replace_weights(options: DecodingOptions, pair: WeightPair) -> DecodingOptions:
    lm_scale, word_penalty = pair
    return options._replace(lm_scale=lm_scale, word_penalty=word_penalty)


def _gather_greedy_hypotheses(
    decoder: Decoder, batches: Sequence[ScoredBatch], process_group: ProcessGroup
) -> dict[str, str]:
    """Return the greedy hypotheses of all ranks, or {} if the Lang has no greedy output."""
    local_results = [decoder.decode_greedily(batch) for batch in batches]
    hypotheses: dict[str, str] = {}
    for batch_hypotheses in itertools.chain(*process_group.all_gather_objects(local_results)):
        hypotheses |= batch_hypotheses
    return hypotheses


def _remove_scales(lattice: Lattice, options: DecodingOptions) -> Lattice:
    """Return a lattice that was generated with `options`, with scales of 1 and no word penalty."""
    acoustic_scale, graph_scale, word_penalty = options.scales
    return lattice.scale(word_penalty=-word_penalty).scale(1 / acoustic_scale, 1 / graph_scale)


def _rescale_lattice(
    lattice: Lattice, searched_cost: float | None, candidate: _Candidate
) -> Lattice:
    """Apply `candidate` to an unscaled lattice, in which an unknown word costs `searched_cost`."""
    if searched_cost and candidate.unknown_cost and candidate.unknown_cost != searched_cost:
        factor = candidate.unknown_cost / searched_cost
        lattice = lattice.add_scores((factor - 1) * lattice.unknown_scores)
    return lattice.scale(*candidate.options.scales)


def _scale_unknown_cost(graph: Fsa, factor: float) -> Fsa:
    """Return `graph` with the cost of an unknown word multiplied by `factor`."""
    score_changes = (factor - 1) * graph.unknown_scores
    scaled_graph = graph.replace(scores=graph.scores + score_changes)
    scaled_graph.lm_scores = graph.lm_scores + score_changes
    scaled_graph.unknown_scores = graph.unknown_scores + score_changes
    return scaled_graph
