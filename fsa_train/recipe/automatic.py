"""The settings that a run with no recipe chooses from its corpus, its lexicon and its device.

A trained run keeps the choices that it was started with, so these rules may change in any release.
"""

import json
import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fsa_train.corpus.audio import has_audio
from fsa_train.corpus.reading import get_transcript, read_corpus
from fsa_train.corpus.validation_report import ValidationReport
from fsa_train.graphs.lexicon_formats import read_entries
from fsa_train.recipe.config import Config
from fsa_train.recipe.devices import find_rank_device
from fsa_train.recipe.model import get_source_runs
from fsa_train.recipe.run_directory import is_trained
from fsa_train.recipe.stage_cache import StageCache

log = logging.getLogger(__name__)

type Choices = dict[str, Any]  # Values of settings, by dotted key.

_CHOICES_KEY = "automatic"  # The key of a run's choices, as JSON, in its `StageCache`.

_SCORER = "conformer"
# The rules are scaled from the settings that were tuned on a corpus of this many hours.
_REFERENCE_HOURS = 5.0
# Each row has the minimum hours, and the scorer's width, depth and number of heads.
_CPU_SIZES = ((0, 96, 2, 2), (1.5, 144, 3, 2), (20, 192, 4, 3))
_GPU_SIZES = ((0, 96, 2, 2), (1.5, 192, 6, 3), (20, 256, 12, 4), (300, 384, 16, 6))
_MIN_CONTEXT_HOURS = 1.5  # With less speech, units do not depend on their left neighbours.
_MIN_PIECE_HOURS = 50.0  # With more speech and no lexicon, the units are pieces under CTC.
_MAX_CONTEXT_UNITS = 100  # With more units, a denominator of biphones is too large.
_MAX_ISOLATED_WORD_SECONDS = 2.0  # The mean of a shorter utterance depends on its words.
_TELEPHONE_RATE = 8000
_DEFAULT_RATE = 16000
_MAX_WORKER_COUNT = 8
# If the user gives any setting of one of these groups, none of the group is chosen.
_DEPENDENT_GROUPS = (
    (
        "lang.topology",
        "lang.units",
        "lang.num_pieces",
        "lang.biphone_classes",
        "lang.word_position",
        "lang.unit_order",
    ),
    ("features.sampling_rate", "features.num_bins"),
)
# A run with `train.init` takes that run's choices, except for these.
_FROM_SCRATCH_KEYS = ("train.learning_rate", "data.num_workers")


class CorpusSummary(NamedTuple):
    """What the choices depend on.

    Attributes:
        hours: The duration of the training corpus.
        mean_seconds: The mean duration of its utterances.
        sampling_rate: The highest rate of its audio, or None if it has stored features only.
        unit_count: The number of phones in the lexicon, or else of characters in the transcripts.
        has_lexicon: Whether there is a lexicon.
    """

    hours: float
    mean_seconds: float
    sampling_rate: int | None
    unit_count: int
    has_lexicon: bool


def find_automatic_settings(
    config: Config, overrides: Mapping[str, Any], run_directory: Path | None
) -> Choices:
    """Return the choices for a run with no recipe.

    Args:
        config: The settings that `overrides` alone give.
        overrides: The user's settings by dotted key, which take precedence over the result.
        run_directory: The run's directory, if there is one.

    Returns:
        The choices. There are none for another scorer than the `conformer`, for scorer options
        without a scorer's name, or for an unreadable corpus, which stage 1 reports.
    """
    if run_directory is not None and is_trained(run_directory):
        return _read_choices(run_directory)
    if any(key.startswith("scorer.") for key in overrides) and config.scorer.name != _SCORER:
        return {}
    if source_runs := get_source_runs(config):
        choices = _read_choices(source_runs[0])
        return {key: value for key, value in choices.items() if key not in _FROM_SCRATCH_KEYS}
    summary = _summarize_corpus(config)
    if summary is None:
        return {}
    choices = choose_settings(summary, find_rank_device(config.device).type != "cpu")
    excluded_keys = {key for keys in _DEPENDENT_GROUPS if overrides.keys() & keys for key in keys}
    if config.objective.name == "ml":  # Only the default topology, CTC, can be trained with it.
        excluded_keys.update(_DEPENDENT_GROUPS[0])
    if overrides.keys() & {"train.optimizer", "pretrain"}:
        excluded_keys.add("train.learning_rate")
    return {key: value for key, value in choices.items() if key not in excluded_keys}


def _read_choices(run_directory: Path) -> Choices:
    return dict(json.loads(StageCache(run_directory)[_CHOICES_KEY] or "{}"))


def _summarize_corpus(config: Config) -> CorpusSummary | None:
    """Return the summary of the training corpus, or None if it has no valid utterance."""
    cuts = read_corpus(config.data.train, shared_report=ValidationReport())
    seconds = sum(cut.duration for cut in cuts)
    if not seconds:
        return None
    lexicon = config.lang.lexicon
    if lexicon and lexicon.is_file():
        units = {phone for entry in read_entries(lexicon) for phone in entry.units}
    else:
        units = {character for cut in cuts for character in get_transcript(cut).lower()}
    sampling_rate = max(cut.sampling_rate for cut in cuts) if all(map(has_audio, cuts)) else None
    return CorpusSummary(
        seconds / 3600, seconds / len(cuts), sampling_rate, len(units), lexicon is not None
    )


def choose_settings(summary: CorpusSummary, has_gpu: bool) -> Choices:
    """Choose the features, the units, the model, its regularization and its training."""
    hours = summary.hours
    size_ratio = math.sqrt(hours / _REFERENCE_HOURS)
    sizes = _GPU_SIZES if has_gpu else _CPU_SIZES
    _, width, depth, heads = max(size for size in sizes if size[0] <= hours)
    if has_gpu:
        max_duration = _round_into_range(120 * size_ratio, 10, 800)
        num_epochs = _round_into_range(60 / size_ratio, 15, 100)
    else:
        max_duration = _round_into_range(60 * size_ratio, 10, 120)
        num_epochs = _round_into_range(10 / size_ratio, 4, 60)
    is_overfitting_likely = num_epochs > 15 and hours < _MIN_PIECE_HOURS
    choices = {
        "data.max_duration": max_duration,
        **_choose_features(summary),
        **_choose_units(summary),
        "augment.speeds": [1.0],
        "augment.frequency_warp": 0.1,
        "augment.time_stretch": 0.15,
        "augment.frequency_mask_bins": 6,
        "augment.time_mask_share": 0.2 if is_overfitting_likely else 0.1,
        "scorer.name": _SCORER,
        "scorer.width": width,
        "scorer.depth": depth,
        "scorer.heads": heads,
        "scorer.dropout": 0.15 if is_overfitting_likely else 0.1,
        "train.num_epochs": num_epochs,
        "train.optimizer": "muon",
        "train.learning_rate": 0.006 if width < 256 else 0.003,
        "train.schedule": "linear",
        "train.warmup": 0.05,
        "train.average": 1,  # The linear schedule ends at 0, which has the effect of averaging.
    }
    if has_gpu:
        choices["data.num_workers"] = min(_MAX_WORKER_COUNT, (os.cpu_count() or 1) // 2)
        choices["scorer.expansion"] = 2
    return choices


def _choose_features(summary: CorpusSummary) -> Choices:
    choices: Choices = {}
    if summary.sampling_rate is None:
        return choices
    if summary.sampling_rate < _DEFAULT_RATE:
        choices |= {"features.sampling_rate": _TELEPHONE_RATE, "features.num_bins": 32}
    if summary.mean_seconds < _MAX_ISOLATED_WORD_SECONDS:
        choices["features.normalization"] = "level"
    return choices


def _choose_units(summary: CorpusSummary) -> Choices:
    if summary.unit_count > _MAX_CONTEXT_UNITS:
        return {"lang.topology": "chain" if summary.has_lexicon else "ctc"}
    if summary.hours >= _MIN_PIECE_HOURS and not summary.has_lexicon:
        return {"lang.topology": "ctc", "lang.units": "sentencepiece"}
    choices: Choices = {"lang.topology": "chain"}
    if summary.hours >= _MIN_CONTEXT_HOURS:
        class_count = 400 * (summary.hours / _REFERENCE_HOURS) ** 0.25
        choices["lang.biphone_classes"] = _round_into_range(class_count, 300, 1000)
        choices["lang.word_position"] = summary.has_lexicon
    return choices


def _round_into_range(value: float, minimum: int, maximum: int) -> int:
    return min(max(round(value), minimum), maximum)


def record_choices(run_directory: Path, choices: Choices, overrides: Mapping[str, Any]) -> None:
    """Store `choices` with an untrained run, and log those that `overrides` does not replace."""
    if not is_trained(run_directory):
        StageCache(run_directory)[_CHOICES_KEY] = json.dumps(choices)
    assignments = [
        f"{key} = {json.dumps(value)}" for key, value in choices.items() if key not in overrides
    ]
    if assignments:
        log.info("with no recipe, these settings were chosen: %s", ", ".join(assignments))
