"""Validation of a run's corpora, which finds every problem that can be detected before training.

A leak is an utterance whose audio also occurs in a split that is used for evaluation.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lhotse.cut import Cut

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.text import split_words
from fsa_train.corpus.audio import has_audio
from fsa_train.corpus.audio_cache import clear_cache
from fsa_train.corpus.audio_validation import validate_audio
from fsa_train.corpus.copies import Link, assign_audio_groups, find_duplicate_links, find_leaks
from fsa_train.corpus.overlaps import Source, hash_segmented_sources
from fsa_train.corpus.reading import get_transcript, read_corpus, split_train_dev
from fsa_train.corpus.sounds import read_sounds
from fsa_train.corpus.validation_report import ValidationReport
from fsa_train.data.features import FeatureExtractor
from fsa_train.recipe.config import Config
from fsa_train.recipe.sharing import AudioValidationCache
from fsa_train.recipe.transcript_validation import MAX_LISTED_NAMES, check_transcripts
from fsa_train.scorers.registry import find_scorer


class ValidatedCorpora(NamedTuple):
    """The result of `validate_corpora`.

    Attributes:
        cuts: The valid utterances of each split, without the leaks.
        problems: The errors and warnings.
    """

    cuts: dict[str, list[Cut]]
    problems: ValidationReport


def validate_corpora(
    config: Config, corpora: Mapping[str, Path], cache: AudioValidationCache | None = None
) -> ValidatedCorpora:
    """Read the corpora, and check their audio, their transcripts and their overlap.

    Args:
        config: The resolved settings of the run.
        corpora: The path of each split. The keys are "train", and optionally "dev" and "test".
        cache: The earlier results of validating audio, or None to decode all of it.
    """
    clear_cache()
    report = ValidationReport()
    cuts = {}
    audio_digests = {}
    for split, path in corpora.items():
        cuts[split] = read_corpus(path, shared_report=report)
        validate = validate_audio if cache is None else partial(cache.validate_audio, split)
        audio_digests[split] = validate(cuts[split], config.data.num_workers, report)
        _check_stored_features(config, cuts[split], report)
        if empty_ids := [cut.id for cut in cuts[split] if not split_words(get_transcript(cut))]:
            report.warnings.append(
                f"{path}: empty transcripts: {format_name_list(empty_ids, MAX_LISTED_NAMES)}"
            )
    all_cuts = [cut for split_cuts in cuts.values() for cut in split_cuts]
    source_digests = hash_segmented_sources(all_cuts, config.data.num_workers)
    cuts = _remove_leaks(corpora, cuts, audio_digests, source_digests, report)
    if "dev" not in corpora:
        links = find_duplicate_links(cuts["train"], audio_digests["train"], source_digests)
        with suppress(InputError):  # A corpus that cannot be split may be meant as a test set.
            _group_duplicate_audio(cuts["train"], links, config.data.dev_share)
    max_seconds = config.data.max_utterance
    if long_ids := [cut.id for cut in cuts["train"] if cut.duration > max_seconds]:
        report.errors.append(
            f"{corpora['train']}: these utterances are longer than {max_seconds:g} s; segment them,"
            f" or raise data.max_utterance: {format_name_list(long_ids, MAX_LISTED_NAMES)}"
        )
    with report.catch_errors():
        trainable_cuts = [cut for cut in cuts["train"] if cut.duration <= max_seconds]
        check_transcripts(config, trainable_cuts, report)
    _check_augmentation(config, cuts["train"], cache, report)
    return ValidatedCorpora(cuts, report)


def _check_augmentation(
    config: Config,
    train_cuts: list[Cut],
    cache: AudioValidationCache | None,
    report: ValidationReport,
) -> None:
    """Check the noises and the impulse responses, and warn of settings that have no effect."""
    sound_paths = config.augment.get_sound_paths()
    for name, path in sound_paths.items():
        sound_report = ValidationReport()
        with sound_report.catch_errors():
            sounds = read_sounds(path)
            validate = validate_audio if cache is None else partial(cache.validate_audio, name)
            digests = validate(sounds, config.data.num_workers, sound_report)
            silent_ids = [sound_id for sound_id, digest in digests.items() if not digest]
            if silent_ids and not sound_report.errors:
                raise InputError(f"empty or all zeros: {format_name_list(silent_ids)}")
        report.errors += [f"augment.{name}: {error}" for error in sound_report.errors]
    if sound_paths and (ids := [cut.id for cut in train_cuts if not has_audio(cut)]):
        report.warnings.append(
            "these utterances have no audio, so they get no noise or reverberation: "
            f"{format_name_list(ids, MAX_LISTED_NAMES)}"
        )
    if config.augment.gain and find_scorer(config.scorer.name, {})[0].input_kind == "features":
        report.warnings.append("augment.gain has no effect, because features are gain-normalised")


def _check_stored_features(config: Config, cuts: list[Cut], report: ValidationReport) -> None:
    """Report the first cut that has only stored features, if they do not match the settings."""
    if cuts_without_audio := [cut for cut in cuts if cut.has_features and not has_audio(cut)]:
        extractor = FeatureExtractor(config.features.sampling_rate, config.features.num_bins)
        with report.catch_errors():
            for cut in cuts_without_audio:
                extractor.check_stored_features(cut)


def _group_duplicate_audio(cuts: list[Cut], links: list[Link], dev_fraction: float) -> None:
    """Assign audio groups to the cuts, if `split_train_dev` would otherwise separate duplicates.

    That function reads no audio, so it recognises duplicates only by their group. Each of `links`
    holds the indices of two cuts that have audio in common.
    """
    if not links:
        return
    _, dev_cuts = split_train_dev(cuts, dev_fraction)
    dev_ids = {cut.id for cut in dev_cuts}
    if any((cuts[i].id in dev_ids) != (cuts[j].id in dev_ids) for i, j in links):
        assign_audio_groups(cuts, links)


def _remove_leaks(
    corpora: Mapping[str, Path],
    cuts: Mapping[str, list[Cut]],
    audio_digests: Mapping[str, Mapping[str, bytes]],
    source_digests: Mapping[Source, bytes],
    report: ValidationReport,
) -> dict[str, list[Cut]]:
    """Remove the copies of dev and test utterances from train, and of test utterances from dev.

    A path that is given for two splits is taken to be deliberate, and is left unchanged.
    """
    leaked_ids = {split: set[str]() for split in corpora}
    for split, evaluation_split in (("train", "dev"), ("train", "test"), ("dev", "test")):
        if split not in corpora or evaluation_split not in corpora:
            continue
        if corpora[split].resolve() == corpora[evaluation_split].resolve():
            if split == "train":
                report.warnings.append(
                    f"{evaluation_split} is all of train, so the {evaluation_split} WER is on "
                    "training data"
                )
            continue
        leaks = find_leaks(
            cuts[split],
            cuts[evaluation_split],
            audio_digests[split],
            audio_digests[evaluation_split],
            source_digests,
        )
        if not leaks:
            continue
        if split == "dev" and len(leaks) == len(cuts["dev"]):
            consequence = "all of dev, so the settings are tuned on test data"
        else:
            consequence = "left out of training" if split == "train" else "left out of tuning"
            leaked_ids[split].update(leaks)
        pairs = (f"{leaked_id} = {evaluation_id}" for leaked_id, evaluation_id in leaks.items())
        report.warnings.append(
            f"audio shared by {split} and {evaluation_split} ({consequence}): "
            f"{format_name_list(pairs, MAX_LISTED_NAMES)}"
        )
    remaining_cuts = {
        split: [cut for cut in cuts[split] if cut.id not in leaked_ids[split]] for split in corpora
    }
    if cuts["train"] and not remaining_cuts["train"]:
        report.errors.append(
            f"{corpora['train']}: all of train shares its audio with dev or test; to measure the "
            "WER on training data, give the same path for both splits"
        )
    return remaining_cuts
