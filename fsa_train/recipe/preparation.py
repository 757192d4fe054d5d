"""Stage 1 of a run, which validates the corpora and writes a feature store for each split.

A store's digest identifies its contents. It depends on the utterances, their audio and the feature
settings, so a store is computed again only if one of those changes, and no peer run has it.
"""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from lhotse.cut import Cut

from fsa_train.common.errors import InputError
from fsa_train.common.files import read_text, write_text
from fsa_train.common.output_directory import OutputDirectory
from fsa_train.corpus.audio import list_audio_files
from fsa_train.corpus.reading import list_corpus_files, split_train_dev
from fsa_train.corpus.sample_cache import cache_decoded_samples
from fsa_train.corpus.sounds import list_sound_files, read_sounds
from fsa_train.corpus.tracks import list_source_types
from fsa_train.data.audio_augmentation import AudioAugmenter
from fsa_train.data.feature_store import FeatureStore, hash_cuts
from fsa_train.data.features import FeatureExtractor
from fsa_train.recipe import version_1
from fsa_train.recipe.config import Config
from fsa_train.recipe.corpus_validation import validate_corpora
from fsa_train.recipe.defaults import get_settings, select_settings
from fsa_train.recipe.dependencies import (
    CommandHashes,
    find_commands,
    hash_commands,
    list_storage_files,
)
from fsa_train.recipe.devices import find_rank_device
from fsa_train.recipe.model import get_source_runs
from fsa_train.recipe.run_directory import (
    OUTPUT_NAMES,
    SAMPLE_CACHE_DIRECTORY,
    describe_changed_input,
    is_trained,
    is_version_1,
)
from fsa_train.recipe.sharing import AudioValidationCache, find_peer_stores, list_peer_runs
from fsa_train.recipe.stage_cache import (
    StageCache,
    hash_file_contents,
    hash_file_metadata,
    hash_values,
)
from fsa_train.recipe.stage_outputs import FILES_BY_GROUP, SPLITS
from fsa_train.scorers.registry import find_scorer

log = logging.getLogger(__name__)

_AUDIO_LIST_FILE = "features/audio.json"
# The prefixes of the settings of noise and reverberation, which apply before feature extraction.
_SOUND_PREFIXES = ("augment.noise", "augment.impulse_responses", "augment.reverberation")
# The prefixes of the settings that stage 1 depends on. It uses `[lang]` to validate transcripts.
_SETTING_PREFIXES = (
    "data.train",
    "data.dev",
    "data.test",
    "data.max_utterance",
    "augment.speeds",
    "augment.gain",
    *_SOUND_PREFIXES,
    "features.",
    "lang.",
)


def get_feature_store(run_directory: Path, split: str) -> FeatureStore:
    """Return the run's feature store of the split "train", "dev" or "test". It need not exist."""
    return FeatureStore(run_directory / "features" / split)


def prepare_corpora(
    config: Config, outputs: OutputDirectory, before_writing: Callable[[], None]
) -> bool:
    """Bring the feature stores up to date.

    If the metadata of every input file is unchanged and no audio comes from a command, no file of
    the corpora is opened.

    Args:
        config: The run's resolved settings.
        outputs: The locked run directory.
        before_writing: A callback, which runs after the stale stores are removed and before any
            store is computed.

    Returns:
        Whether the corpora had to be read.

    Raises:
        InputError: If a corpus is invalid, or the training corpus of a trained run has changed.
    """
    run_directory = outputs.path
    stage_cache = StageCache(run_directory)
    audio_list_path = run_directory / _AUDIO_LIST_FILE
    corpora = {
        split: getattr(config.data, split) for split in SPLITS if getattr(config.data, split)
    }
    corpora_hash = _hash_corpora(config, corpora, run_directory)
    if (
        audio_list_path.exists()
        and not _read_command_hashes(stage_cache)
        and all(_read_stored_digest(outputs, split) for split in SPLITS)
    ):
        audio_files = json.loads(read_text(audio_list_path))
        if stage_cache["corpora"] == hash_values(corpora_hash, hash_file_metadata(audio_files)):
            return False
    with cache_decoded_samples(run_directory / SAMPLE_CACHE_DIRECTORY):
        _update_stores(config, outputs, corpora, corpora_hash, before_writing)
    return True


def _update_stores(
    config: Config,
    outputs: OutputDirectory,
    corpora: Mapping[str, Path],
    corpora_hash: str,
    before_writing: Callable[[], None],
) -> None:
    """Validate the corpora, write the stale stores, and record the stage's input hash."""
    run_directory = outputs.path
    stage_cache = StageCache(run_directory)
    peer_runs = list_peer_runs(run_directory, get_source_runs(config))
    cuts, report = validate_corpora(config, corpora, AudioValidationCache(run_directory, peer_runs))
    for warning in report.warnings:
        log.warning("%s", warning)
    report.raise_errors()
    all_cuts = [cut for split_cuts in cuts.values() for cut in split_cuts]
    sounds = [
        sound for path in config.augment.get_sound_paths().values() for sound in read_sounds(path)
    ]
    audio_files = sorted({path for cut in all_cuts + sounds for path in list_audio_files(cut)})
    audio_files += list_storage_files(all_cuts)
    input_hash = hash_values(corpora_hash, hash_file_metadata(audio_files))
    command_hashes = hash_commands(find_commands(all_cuts), _read_command_hashes(stage_cache))
    if not config.data.dev:
        cuts["train"], cuts["dev"] = split_train_dev(cuts["train"], config.data.dev_share)
    digests = {
        split: _compute_store_digest(config, run_directory, split, cuts[split], command_hashes)
        for split in SPLITS
    }
    if stage_cache["train"] not in (None, digests["train"]) and is_trained(run_directory):
        input_name = "the training corpus"
        if sounds:
            input_name += ", a noise or an impulse response"
        raise InputError(f"{run_directory}: {describe_changed_input(input_name)}")

    stale_splits = [
        split for split in SPLITS if _read_stored_digest(outputs, split) != digests[split]
    ]
    outputs.check_writable(
        name for split in stale_splits for name in FILES_BY_GROUP[f"features/{split}"]
    )
    stage_cache["corpora"] = ""  # The stage counts as incomplete until the hash is written below.
    stage_cache["commands"] = json.dumps(command_hashes)
    stage_cache["train"] = digests["train"]
    for split in stale_splits:
        outputs.remove_group(f"features/{split}")
    before_writing()
    for split in SPLITS:
        minutes = sum(cut.duration for cut in cuts[split]) / 60
        log.info("%s: %d utterances, %.1f minutes", split, len(cuts[split]), minutes)
        if split in stale_splits:
            with outputs.replace_group(f"features/{split}") as staging_directory:
                _write_store(
                    config, staging_directory, split, cuts[split], digests[split], peer_runs
                )
    write_text(run_directory / _AUDIO_LIST_FILE, json.dumps(audio_files))
    stage_cache["corpora"] = input_hash


def _read_command_hashes(stage_cache: StageCache) -> CommandHashes:
    return dict(json.loads(stage_cache["commands"] or "{}"))


def _read_stored_digest(outputs: OutputDirectory, split: str) -> str | None:
    """Return the digest of a split's feature store, or None if the store is incomplete."""
    is_complete = outputs.is_current(f"features/{split}", "")
    return get_feature_store(outputs.path, split).read_digest() if is_complete else None


def _get_input_kind(config: Config) -> str:
    scorer_class, _ = find_scorer(config.scorer.name, {})
    return scorer_class.input_kind


def _get_speeds(config: Config, split: str) -> list[float]:
    return config.augment.speeds if split == "train" else [1.0]


def _hash_corpora(config: Config, corpora: Mapping[str, Path], run_directory: Path) -> str:
    """Return a hash of stage 1's settings and of the metadata of its input files."""
    # A corpus may be the run directory itself. The run's outputs are then not part of it.
    output_paths = {run_directory.resolve() / name for name in OUTPUT_NAMES}
    input_files = [
        path
        for corpus in corpora.values()
        for path in list_corpus_files(corpus)
        if corpus != run_directory.resolve() or output_paths.isdisjoint([path, *path.parents])
    ]
    if config.lang.lexicon:
        input_files.append(config.lang.lexicon)
    for path in config.augment.get_sound_paths().values():
        input_files += list_sound_files(path)
    return hash_values(
        select_settings(get_settings(config), *_SETTING_PREFIXES),
        _get_input_kind(config),
        hash_file_metadata(input_files),
    )


def _hash_sounds(config: Config) -> list[str]:
    """Return a hash for each of the noises and the impulse responses, if set, with the settings."""
    settings = select_settings(get_settings(config), *_SOUND_PREFIXES)
    return [
        hash_values(settings, hash_cuts(read_sounds(path)))
        for path in config.augment.get_sound_paths().values()
    ]


def _compute_store_digest(
    config: Config, run_directory: Path, split: str, cuts: list[Cut], command_hashes: CommandHashes
) -> str:
    """Return the digest of a split's store. An unchanged version 1 store keeps its old digest."""
    speeds = _get_speeds(config, split)
    input_kind = _get_input_kind(config)
    stage_cache = StageCache(run_directory)
    new_digest = hash_values(
        hash_cuts(cuts),
        [hash_file_contents(path) for path in list_storage_files(cuts)],
        [command_hashes[command][0] for command in find_commands(cuts)],
        speeds,
        select_settings(get_settings(config), "features."),
        input_kind,
        *(_hash_sounds(config) if split == "train" else []),
    )
    if split == "train":
        stored_digest = stage_cache["train"]
    else:
        stored_digest = get_feature_store(run_directory, split).read_digest()
    if stored_digest in (None, new_digest) or not is_version_1(run_directory):
        return new_digest
    # A version 1 digest does not cover commands or stored features. When it first matches, it is
    # linked to the new digest, and it remains valid for as long as the new digest is unchanged.
    link_key = f"version-1-{split}"
    link_hash = hash_values(stored_digest, new_digest)
    if stage_cache[link_key] is None and stored_digest == version_1.compute_store_digest(
        cuts, speeds, config, input_kind
    ):
        stage_cache[link_key] = link_hash
    return stored_digest if stored_digest and stage_cache[link_key] == link_hash else new_digest


def _write_store(
    config: Config, directory: Path, split: str, cuts: list[Cut], digest: str, peer_runs: list[Path]
) -> None:
    """Write a split's feature store, with the features of a peer run if one has them."""
    has_features = _get_input_kind(config) == "features"
    feature_extractor = FeatureExtractor(**config.features.model_dump()) if has_features else None
    if "url" in list_source_types(cuts):
        peer_runs = get_source_runs(config)  # The digest does not cover the audio at a URL.
    transform = None
    # A scorer of samples reads the audio in every epoch, so `SpeechDataset` augments its input.
    if has_features and split == "train" and config.augment.get_sound_paths():
        settings = config.augment.model_copy(update={"gain": 0.0})
        transform = AudioAugmenter(settings, config.features.sampling_rate).augment_samples
    device = find_rank_device(config.device)
    get_feature_store(directory, split).write_split(
        cuts,
        _get_speeds(config, split),
        feature_extractor,
        config.data.num_workers,
        digest,
        peer_stores=find_peer_stores(peer_runs, split, digest),
        transform=transform,
        device=None if device.type == "cpu" else device,
    )
