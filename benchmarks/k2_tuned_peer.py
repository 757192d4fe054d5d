"""The MMI loss in k2 on one thread, with the fastest pruning that keeps its totals accurate.

`measure_tuned_losses` is called through `k2_process.call_in_process`. An argument whose name ends
in `parts` is the result of `Fsa.to_parts`. This file keeps to Python 3.11.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import k2
import torch
from torch import Tensor

from benchmarks.k2_peer import make_graph_copies
from benchmarks.k2_process import load_k2_conversion
from benchmarks.measure import Measurement, time_job_on_processor

BEAMS = (4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16, 20, 25, 30, 40, 60)
MIN_INITIAL_OUTPUT_BEAM = 14
MIN_ACTIVE_CANDIDATES = (1, 30)
MAX_ACTIVE_CANDIDATES = (10, 30, 50, 100, 300, 10_000)
# The search drops an intersection function that is this many times slower than the other one.
MAX_SLOWDOWN = 3


class Setting(NamedTuple):
    """The options of `intersect_dense_pruned`, or of `intersect_dense` without a `search_beam`.

    The default limits on the number of active states are icefall's.
    """

    output_beam: float
    search_beam: float | None = None
    min_active: int = 30
    max_active: int = 10_000

    def __str__(self) -> str:
        if self.search_beam is None:
            return f"intersect_dense, beam {self.output_beam}"
        return (
            f"intersect_dense_pruned, beams {self.search_beam} and {self.output_beam}, "
            f"{self.min_active} to {self.max_active:,} states"
        )


class Intersection(NamedTuple):
    """The inputs and the expected result of one batch's numerator or denominator.

    Attributes:
        graphs: An FsaVec of B graphs, or of one that all utterances share.
        scores: (B, T, C) scores.
        lengths: (B,) numbers of frames, in decreasing order.
        exact_totals: (B,) the total scores without pruning.
    """

    graphs: k2.Fsa
    scores: Tensor
    lengths: Tensor
    exact_totals: Tensor


def _compute_totals(graphs: k2.Fsa, scores: Tensor, lengths: Tensor, setting: Setting) -> Tensor:
    """Return the (B,) log-semiring totals. The other arguments are as in `Intersection`."""
    segments = torch.stack([torch.arange(len(lengths)), torch.zeros_like(lengths), lengths], 1)
    dense_fsas = k2.DenseFsaVec(scores, segments.int())
    if setting.search_beam is None:
        if graphs.shape[0] != len(lengths):
            graphs = make_graph_copies(graphs, len(lengths))
        lattices = k2.intersect_dense(graphs, dense_fsas, setting.output_beam)
    else:
        beams = (setting.search_beam, setting.output_beam)
        lattices = k2.intersect_dense_pruned(
            graphs, dense_fsas, *beams, setting.min_active, setting.max_active
        )
    return lattices.get_tot_scores(use_double_scores=True, log_semiring=True)


def _run_forward_backward(intersection: Intersection, setting: Setting) -> Tensor:
    """Compute the totals and their gradient, and return the (B,) absolute errors of the totals."""
    graphs, scores, lengths, exact_totals = intersection
    totals = _compute_totals(graphs, scores.detach().requires_grad_(), lengths, setting)
    totals.sum().backward()
    return (totals.detach() - exact_totals).abs()


class SettingSearch:
    """A search for the fastest settings whose mean absolute error is at most `tolerance` nats.

    Attributes:
        intersections: The batches on which each setting is evaluated.
        tolerance: The limit of the error per utterance.
        seconds_by_setting: The processor time of each accurate setting that has been evaluated.
        errors_by_setting: The absolute error of each utterance, for the same settings.
    """

    def __init__(self, intersections: list[Intersection], tolerance: float) -> None:
        self.intersections = intersections
        self.tolerance = tolerance
        self.seconds_by_setting: dict[Setting, float] = {}
        self.errors_by_setting: dict[Setting, Tensor] = {}

    def evaluate_setting(self, setting: Setting) -> bool:
        """Return whether `setting` is accurate, and if so record its time and its errors.

        Raises:
            TimeoutError: It takes over `MAX_SLOWDOWN` times as long as the fastest setting so far.
        """
        timeout = MAX_SLOWDOWN * min(self.seconds_by_setting.values(), default=math.inf)
        utterance_count = sum(len(intersection.lengths) for intersection in self.intersections)
        errors = torch.zeros(0)
        start = time.process_time()
        for intersection in self.intersections:
            errors = torch.cat([errors, _run_forward_backward(intersection, setting)])
            seconds = time.process_time() - start
            if seconds > timeout:
                raise TimeoutError(f"{setting} took over {timeout:.3g} seconds")
            if not errors.sum() <= self.tolerance * utterance_count:
                return False
        self.seconds_by_setting[setting] = seconds
        self.errors_by_setting[setting] = errors
        return True

    def evaluate_until_accurate(self, settings: list[Setting]) -> Setting | None:
        """Return the first accurate one of `settings`, or None if there is none or on a timeout."""
        try:
            return next(filter(self.evaluate_setting, settings), None)
        except TimeoutError:
            return None

    def lower_field(self, setting: Setting, field: str, candidates: tuple[int, ...]) -> Setting:
        """Lower a field of `setting` through the sorted `candidates` while it stays accurate."""
        for value in reversed(candidates[: candidates.index(getattr(setting, field))]):
            neighbor = setting._replace(**{field: value})
            if neighbor.min_active >= neighbor.max_active:
                break
            if not self.evaluate_until_accurate([neighbor]):
                break
            setting = neighbor
        return setting

    def find_settings(self) -> list[Setting]:
        """Return the fastest accurate setting of each intersection function that has one.

        For each `min_active`, the search beam of `intersect_dense_pruned` is raised until the
        totals are accurate, with a wide output beam. Then the other options are lowered.
        """
        search_beams = BEAMS
        output_beams = BEAMS
        for min_active in MIN_ACTIVE_CANDIDATES:
            initial_settings = [
                Setting(max(beam, MIN_INITIAL_OUTPUT_BEAM), beam, min_active)
                for beam in search_beams
            ]
            if setting := self.evaluate_until_accurate(initial_settings):
                setting = self.lower_field(setting, "output_beam", BEAMS)
                self.lower_field(setting, "max_active", MAX_ACTIVE_CANDIDATES)
                # A higher min_active can be faster only with a narrower search beam.
                search_beams = BEAMS[: BEAMS.index(setting.search_beam)]
                # Without search errors, intersect_dense is accurate with this output beam too.
                output_beams = BEAMS[BEAMS.index(setting.output_beam) :]
        if setting := self.evaluate_until_accurate([Setting(beam) for beam in output_beams]):
            self.lower_field(setting, "output_beam", BEAMS)
        slowest_first = sorted(self.seconds_by_setting, key=self.seconds_by_setting.get)[::-1]
        return list({setting.search_beam is None: setting for setting in slowest_first}.values())

    def select_fastest(self, settings: list[Setting]) -> Setting:
        """Return the fastest accurate one of `settings`.

        Raises:
            ValueError: None of them is accurate, as when k2's graphs differ from ours.
        """
        for setting in settings:
            if setting not in self.seconds_by_setting:
                self.evaluate_until_accurate([setting])
        if not self.seconds_by_setting:
            raise ValueError(f"no setting of k2 is within tolerance={self.tolerance} nats")
        return min(self.seconds_by_setting, key=self.seconds_by_setting.get)


def _make_numerator_compiler(
    denominator: k2.Fsa, lexicon: k2.Fsa
) -> Callable[[list[list[int]]], k2.Fsa]:
    """Return a function that compiles the numerators of transcripts, given as word ids.

    It follows icefall, but inverts and sorts `denominator` only once, where `k2.compose` would do
    so for each batch. `lexicon` maps words to units, and `denominator` maps classes to units.
    """
    inverse_denominator = k2.arc_sort(k2.create_fsa_vec([denominator.invert()]))
    lexicon = k2.arc_sort(lexicon)

    def compile_numerators(word_ids: list[list[int]]) -> k2.Fsa:
        transcripts = k2.add_epsilon_self_loops(k2.linear_fsa(word_ids))
        units = k2.intersect(lexicon, transcripts, treat_epsilons_specially=False).invert_()
        del units.aux_labels
        units = k2.add_epsilon_self_loops(units)
        b_to_a_map = torch.zeros(len(word_ids), dtype=torch.int32)
        numerators = k2.intersect_device(
            inverse_denominator, units, b_to_a_map, sorted_match_a=True
        ).invert_()
        del numerators.aux_labels
        return k2.arc_sort(numerators)

    return compile_numerators


def measure_tuned_losses(
    denominator_parts: tuple, lexicon_parts: tuple, workloads: list[list[dict]], tolerance: float
) -> list[Measurement]:
    """Choose k2's settings for each workload, and time its MMI loss and its denominator with them.

    The search runs on the first workload. The others must have the same utterances, and each gets
    the faster of the search's results for `intersect_dense` and for `intersect_dense_pruned`.

    Args:
        denominator_parts: The denominator, whose `aux_labels` are units.
        lexicon_parts: A transducer from words to units.
        workloads: Lists of batches, each of which has the fields of `trained_losses.ScoredBatch`.
        tolerance: The limit of the mean absolute error of an utterance's total, in nats. It applies
            to the numerator and to the denominator separately.

    Returns:
        For each workload, the "seconds" of the loss, and the "settings" of the "numerator" and the
        "denominator", each as a description and the absolute error of each utterance. The first
        also has the "denominator_seconds". Each time is for all batches, and includes the gradient.
    """
    convert_to_k2 = load_k2_conversion().convert_to_k2
    transducer = convert_to_k2(*denominator_parts)
    compile_numerators = _make_numerator_compiler(transducer, convert_to_k2(*lexicon_parts))
    denominator = k2.arc_sort(k2.create_fsa_vec([k2.Fsa(transducer.arcs)]))
    graph_getters = {
        "numerator": lambda batch: compile_numerators(batch["word_ids"]),
        "denominator": lambda batch: denominator,
    }

    def run_job(batches: list[dict], settings: dict[str, Setting]) -> None:
        for batch in batches:
            scores = batch["scores"].detach().requires_grad_()
            totals = {
                name: _compute_totals(graph_getters[name](batch), scores, batch["lengths"], setting)
                for name, setting in settings.items()
            }
            (totals["denominator"] - totals.get("numerator", 0)).sum().backward()

    candidates: dict[str, list[Setting]] = {}
    measurements = []
    for batches in workloads:
        settings = {}
        measurement = {"settings": {}}
        for name, get_graphs in graph_getters.items():
            intersections = [
                Intersection(
                    get_graphs(batch), batch["scores"], batch["lengths"], batch[f"{name}_totals"]
                )
                for batch in batches
            ]
            search = SettingSearch(intersections, math.inf if name in candidates else tolerance)
            if name not in candidates:
                candidates[name] = search.find_settings()
            settings[name] = setting = search.select_fastest(candidates[name])
            measurement["settings"][name] = (str(setting), search.errors_by_setting[setting])
        measurement["seconds"] = time_job_on_processor(
            functools.partial(run_job, batches, settings)
        )
        if not measurements:
            del settings["numerator"]
            job = functools.partial(run_job, batches, settings)
            measurement["denominator_seconds"] = time_job_on_processor(job)
        measurements.append(measurement)
    return measurements
