"""The groups of files that the stages of a run write, and the input hash of each group.

A group is written again when its input hash changes. The hashes of the model and of the test
results omit the settings that determine the checkpoints, because a trained run rejects any change
to those.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fsa_train.common.files import walk_files
from fsa_train.data.feature_store import FeatureStore
from fsa_train.evaluation.result_files import list_result_files
from fsa_train.graphs.lang_parts import LANG_FILE
from fsa_train.inference.recognizer import GRAPH_FILE, MODEL_FILE
from fsa_train.recipe.decoding import list_decoding_files
from fsa_train.recipe.defaults import select_settings
from fsa_train.recipe.stage_cache import (
    StageCache,
    hash_file_contents,
    hash_file_metadata,
    hash_values,
)

SPLITS = ("train", "dev", "test")
CONFIG_FILE = "config.toml"
OBJECTIVE_FILE = "objective.safetensors"
LANG_PATH = f"lang/{LANG_FILE}"
_FEATURE_STORE_FILES = ("cuts.jsonl", "features.f32", "index.npz", "digest")
# The keys are stored in the directory's output record, and must not change. The file names are
# listed so that a conflict with a user's file is reported before any work starts.
FILES_BY_GROUP = {
    "config": [CONFIG_FILE],
    **{
        f"features/{split}": [f"features/{split}/{name}" for name in _FEATURE_STORE_FILES]
        for split in SPLITS
    },
    "lang": [LANG_PATH, "lang/words.txt", "lang/classes.txt", "lang/generated_lexicon.txt"],
    "model": [MODEL_FILE, GRAPH_FILE, OBJECTIVE_FILE, *list_result_files("dev")],
    "test": list_decoding_files("native", has_references=True, has_speakers=True),
}


def hash_lang_inputs(
    run_directory: Path, settings: Mapping[str, Any], source_runs: list[Path]
) -> str:
    """Return the input hash of stage 2, which builds the Lang.

    Args:
        run_directory: The run's directory.
        settings: The result of `get_settings`.
        source_runs: The result of `get_source_runs`.
    """
    stage_cache = StageCache(run_directory)
    return hash_values(
        select_settings(settings, "lang.", "scorer."),
        [stage_cache[name] for name in ("train", "sources", "modules")],
        [_hash_if_present(run / LANG_PATH) for run in source_runs[:1]],
    )


def hash_model_inputs(run_directory: Path, settings: Mapping[str, Any]) -> str:
    """Return the input hash of stage 4, which averages checkpoints and tunes the decoder."""
    # With no epochs to train, the weights come directly from a pretrained model's directory.
    is_untrained = not (settings["train.num_epochs"] or settings["pretrain"])
    pretrained_path = settings.get("scorer.model") if is_untrained else None
    return hash_values(
        select_settings(settings, "decode.", "train.average", "engine"),
        StageCache(run_directory)["training"],
        FeatureStore(run_directory / "features" / "dev").read_digest(),
        hash_file_contents(settings.get("decode.lm")),
        _hash_if_present(run_directory / LANG_PATH),
        hash_file_metadata(walk_files(Path(str(pretrained_path)))) if pretrained_path else None,
    )


def hash_test_inputs(run_directory: Path, settings: Mapping[str, Any]) -> str:
    """Return the input hash of stage 5, which decodes the test set."""
    return hash_values(
        hash_model_inputs(run_directory, settings),
        [_hash_if_present(run_directory / name) for name in (MODEL_FILE, GRAPH_FILE)],
        FeatureStore(run_directory / "features" / "test").read_digest(),
    )


def _hash_if_present(path: Path) -> str | None:
    return hash_file_contents(path) if path.is_file() else None
