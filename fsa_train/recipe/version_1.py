"""Migration of a version 1 run directory, which has input hashes but no record of its outputs.

The hashes in this module reproduce those that version 1 stored, and must not change.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lhotse.cut import Cut

from fsa_train.common.output_directory import OutputDirectory
from fsa_train.corpus.audio import has_audio, list_audio_files
from fsa_train.data.feature_store import FeatureStore, describe_cut
from fsa_train.recipe.config import Config
from fsa_train.recipe.stage_cache import (
    STAGE_CACHE_DIRECTORY,
    StageCache,
    hash_file_contents,
    hash_values,
)
from fsa_train.recipe.stage_outputs import FILES_BY_GROUP, hash_model_inputs, hash_test_inputs

# Version 1 hashed these settings even if they were None, in which case config.toml omits them.
_NULLABLE_KEYS = (
    "lang.lexicon",
    "lang.units",
    "lang.biphone_classes",
    "lang.silence_probability",
    "train.init",
    "experts.seed_epochs",
    "experts.num_epochs",
)
# Version 1 did not count these among the settings that determine the checkpoints.
_EXCLUDED_KEY_PREFIXES = (
    "device",
    "engine",
    "data.test",
    "data.num_workers",
    "data.max_utterance",
    "train.average",
    "train.checkpoint_seconds",
    "decode.",
)
# The fields of version 1's `[decode]` table, in the order in which they were hashed.
_DECODE_FIELDS = (
    "lm",
    "lm_scales",
    "word_penalties",
    "unknown_cost",
    "search_beam",
    "output_beam",
    "max_active",
    "method",
)
# Copying a run directory can leave a file this much newer than the input hash of its stage.
_MTIME_TOLERANCE_SECONDS = 60


def register_outputs(outputs: OutputDirectory, settings: Mapping[str, Any]) -> None:
    """Create the output record, with the files of every stage that was started.

    Results that are current under version 1's hashes remain current. A file that is newer than the
    end of its stage was modified by the user, and is not recorded.

    Args:
        outputs: The locked run directory.
        settings: The contents of its `config.toml`, by dotted key.
    """
    run_directory = outputs.path
    old_hashes = StageCache(run_directory)
    new_hashes = dict.fromkeys(FILES_BY_GROUP, "")
    old_model_hash = old_hashes["model"]
    if old_model_hash and old_model_hash == _hash_old_model_inputs(run_directory, settings):
        new_hashes["model"] = hash_model_inputs(run_directory, settings)
        test_digest = FeatureStore(run_directory / "features" / "test").read_digest()
        if old_hashes["test"] == hash_values([old_model_hash, test_digest, settings["engine"]]):
            new_hashes["test"] = hash_test_inputs(run_directory, settings)
    groups = {}
    for group, names in FILES_BY_GROUP.items():
        max_mtime = math.inf
        if group in ("lang", "model", "test"):
            # The hash is absent before its stage starts, and empty until the stage finishes.
            if old_hashes[group] is None:
                continue
            if old_hashes[group]:
                hash_path = run_directory / STAGE_CACHE_DIRECTORY / group
                max_mtime = hash_path.stat().st_mtime + _MTIME_TOLERANCE_SECONDS
        paths = [run_directory / name for name in names]
        files = [path for path in paths if path.is_file() and path.stat().st_mtime < max_mtime]
        groups[group] = (files, new_hashes[group])
    outputs.register_files(groups)


def compute_store_digest(
    cuts: Sequence[Cut], speeds: list[float], config: Config, input_kind: str
) -> str:
    """Return the digest that version 1 gave to a feature store.

    Args:
        cuts: The store's utterances, before speed perturbation.
        speeds: The speed factors of their copies.
        config: The run's settings, of which only `features` is used.
        input_kind: The scorer's input, "features" or "waveform".
    """
    features_repr = (
        f"FeatureSettings(sampling_rate={config.features.sampling_rate}, "
        f"num_bins={config.features.num_bins}, extractor={config.features.extractor!r})"
    )
    hasher = hashlib.sha256(f"({speeds!r}, {features_repr}, {input_kind!r})".encode())
    for cut in cuts:
        hasher.update(json.dumps(describe_cut(cut), default=repr).encode())
    for path in sorted({path for cut in cuts if has_audio(cut) for path in list_audio_files(cut)}):
        hasher.update(str(hash_file_contents(path)).encode())
    return hasher.hexdigest()


def _hash_old_model_inputs(run_directory: Path, settings: Mapping[str, Any]) -> str | None:
    """Return version 1's input hash of stage 4, or None if the LM file no longer exists."""
    lm_path = Path(settings["decode.lm"]) if "decode.lm" in settings else None
    if lm_path is not None and not lm_path.is_file():
        return None
    checkpoint_settings = dict.fromkeys(_NULLABLE_KEYS) | {
        key: value
        for key, value in settings.items()
        if key != "data.dev" and not key.startswith(_EXCLUDED_KEY_PREFIXES)
    }
    decode_settings = {name: settings.get(f"decode.{name}") for name in _DECODE_FIELDS}
    decode_settings["lm"] = lm_path
    stage_cache = StageCache(run_directory)
    return hash_values(
        [
            stage_cache["lang"],
            stage_cache["sources"],
            checkpoint_settings,
            settings["train.average"],
            " ".join(f"{name}={value!r}" for name, value in decode_settings.items()),
            settings["engine"],
            FeatureStore(run_directory / "features" / "dev").read_digest(),
            hash_file_contents(lm_path),
        ]
    )
