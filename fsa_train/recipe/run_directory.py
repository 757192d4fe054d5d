"""The directory of a run: locking it, and ensuring that a different run never overwrites it.

Two runs differ if their checkpoints would differ. A directory that has no weights yet may be taken
over by any run.
"""

import json
import re
import shutil
import sys
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from fsa_train.common import distributed
from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import TEMPORARY_PREFIX, read_text, write_text
from fsa_train.common.output_directory import OutputDirectory
from fsa_train.inference.recognizer import MODEL_FILE
from fsa_train.recipe import version_1
from fsa_train.recipe.config import Config, ScorerSettings, flatten_tables, load_config
from fsa_train.recipe.defaults import apply_version_1_defaults, get_baseline_settings, get_settings
from fsa_train.recipe.model import get_source_runs
from fsa_train.recipe.stage_cache import (
    STAGE_CACHE_DIRECTORY,
    StageCache,
    hash_file_contents,
    hash_values,
)
from fsa_train.recipe.stage_outputs import CONFIG_FILE, FILES_BY_GROUP
from fsa_train.scorers.registry import find_scorer

LOG_FILE = "log.txt"
SAMPLE_CACHE_DIRECTORY = f"{STAGE_CACHE_DIRECTORY}/{TEMPORARY_PREFIX}samples"

# This first line distinguishes a `config.toml` that a run wrote from a user's file of that name.
_CONFIG_HEADER = "# The resolved settings of an fsa-train run.\n"
_DEFAULTS_VERSION = "2"
_CHECKPOINT_DIRECTORIES = ("checkpoints", "experts")
# A run reserves these directories when it starts, and writes into them incrementally.
_RESERVED_DIRECTORIES = (*_CHECKPOINT_DIRECTORIES, "features", STAGE_CACHE_DIRECTORY, "tensorboard")
# The names of all files and directories that a run creates at the top level of its directory.
OUTPUT_NAMES = frozenset(
    [*_RESERVED_DIRECTORIES, LOG_FILE]
    + [name.partition("/")[0] for names in FILES_BY_GROUP.values() for name in names]
)
# These settings do not affect the checkpoints, so a trained run may resume with other values. The
# same holds for the whole `[decode]` table.
_CHANGEABLE_KEYS = (
    "device",
    "engine",
    "data.dev",
    "data.test",
    "data.num_workers",
    "data.max_utterance",
    "train.average",
    "train.checkpoint_seconds",
)
_EVENT_FILE_PATTERN = re.compile(r"events\.out\.tfevents\.\d+\.\d+")
_CONFLICT_HINT = "Choose another --out, or delete this directory"


def is_trained(directory: Path) -> bool:
    """Return whether the directory contains a model or any checkpoint."""
    return (directory / MODEL_FILE).exists() or any(
        any((directory / name).rglob("[!.]*.safetensors")) for name in _CHECKPOINT_DIRECTORIES
    )


def is_version_1(directory: Path) -> bool:
    """Return whether the directory holds weights that were trained under version 1's defaults."""
    return (
        _is_run_directory(directory)
        and is_trained(directory)
        and StageCache(directory)["defaults"] is None
    )


def list_known_keys(directory: Path, config: Config) -> list[str]:
    """Return the settings that existed when the run was trained, or none for version 1."""
    if is_version_1(directory):
        return []
    if not (_is_run_directory(directory) and is_trained(directory)):
        return list(get_settings(config))
    stored_keys = StageCache(directory)["keys"]
    return list(json.loads(stored_keys) if stored_keys else _read_stored_settings(directory))


def apply_earlier_defaults(directory: Path, config: Config) -> Config:
    """Return `config` with the defaults of the release that trained the run in `directory`."""
    return apply_version_1_defaults(config, list_known_keys(directory, config))


def _has_resolved_config(directory: Path) -> bool:
    path = directory / CONFIG_FILE
    return path.is_file() and read_text(path).startswith(_CONFIG_HEADER)


def _is_run_directory(directory: Path) -> bool:
    if "config" in OutputDirectory(directory).groups:
        return True
    # A version 1 run has no output record.
    return _has_resolved_config(directory) and (
        (directory / STAGE_CACHE_DIRECTORY).is_dir() or is_trained(directory)
    )


def check_not_run_directory(directory: Path) -> None:
    """Raise an InputError if `directory` is a run's, whose results `decode` would overwrite."""
    if _is_run_directory(directory):
        raise InputError(f"{directory} holds a run and its results: choose another --out")


def describe_changed_input(input_name: str) -> str:
    """Return the error message for an input that has changed since the run was trained."""
    return f"{input_name} has changed since this run was trained. {_CONFLICT_HINT}"


def _list_plugin_sources(config: Config) -> list[str]:
    """Return the files and modules that the plug-in scorer and objectives are imported from."""
    names = [config.scorer.name]
    objectives = [config.objective.name, *(phase.objective for phase in config.pretrain or [])]
    for objective in objectives:
        names += [objective] if isinstance(objective, str) else list(objective)
    sources = [name.rpartition(":")[0] for name in names]  # It is "" for a built-in name.
    return [source for source in sources if source]


def _hash_source_files(config: Config) -> dict[str, str]:
    """Hash the files besides the corpus that affect the checkpoints, under `StageCache` keys."""
    sources = _list_plugin_sources(config)
    plugin_files = [source for source in sources if source.endswith(".py")]
    module_files = [sys.modules[name].__file__ for name in sources if name not in plugin_files]
    model_files = [run / MODEL_FILE for run in get_source_runs(config)]
    source_files = [config.lang.lexicon, *plugin_files, *model_files]
    return {
        "sources": hash_values([hash_file_contents(path) for path in source_files]),
        "modules": hash_values([hash_file_contents(path) for path in module_files]),
    }


def _read_stored_settings(directory: Path) -> dict[str, Any]:
    """Return the settings that the run was last started with, by dotted key.

    The user may have edited `config.toml`, so it is read only if the stage cache has no copy.
    """
    settings_json = StageCache(directory)["settings"]
    try:
        if settings_json is not None:
            return dict(json.loads(settings_json))
        return flatten_tables(tomllib.loads(read_text(directory / CONFIG_FILE)))
    except ValueError as error:
        raise InputError(f"{directory}: cannot read the run's stored settings: {error}") from None


def _describe_changed_settings(directory: Path, config: Config) -> list[str]:
    """Describe each setting that affects the checkpoints and differs from its stored value."""
    stored_settings = _read_stored_settings(directory)
    _, default_options = find_scorer(config.scorer.name, {})
    default_scorer_table = ScorerSettings(**default_options).model_dump(mode="json")
    # A setting that the stored run does not mention had its default value.
    old_settings = (
        get_baseline_settings() | flatten_tables({"scorer": default_scorer_table}) | stored_settings
    )
    new_settings = get_settings(config)
    # The options of a scorer or an objective can also be absent from the new settings.
    option_keys = [key for key in stored_settings if key.startswith(("scorer.", "objective."))]
    return [
        f"{key} was {old_settings.get(key)}"
        for key in dict.fromkeys([*new_settings, *option_keys])
        if old_settings.get(key) != new_settings.get(key)
        and key not in _CHANGEABLE_KEYS
        and not key.startswith("decode.")
    ]


def find_conflict(directory: Path, config: Config) -> str | None:
    """Return the reason why a run with `config` may not use `directory`, or None if it may."""
    if not _is_run_directory(directory):
        names = OUTPUT_NAMES - {CONFIG_FILE} if _has_resolved_config(directory) else OUTPUT_NAMES
        if existing_names := sorted(name for name in names if (directory / name).exists()):
            return (
                f"it is not a run's directory, and already has {format_name_list(existing_names)}. "
                "Choose another --out"
            )
        return None
    if not is_trained(directory):
        return None
    if changes := _describe_changed_settings(directory, config):
        return f"it holds a different run ({format_name_list(changes)}). {_CONFLICT_HINT}"
    stage_cache = StageCache(directory)
    for key, source_hash in _hash_source_files(config).items():
        if stage_cache[key] not in (None, source_hash):
            return describe_changed_input("the lexicon, a plug-in's file or the initial model")
    return None


def write_config(outputs: OutputDirectory, config: Config) -> None:
    """Write `config.toml`, unless the user has edited it into an equivalent of `config`."""
    if not _has_equivalent_user_config(outputs, config):
        with outputs.replace_group("config") as staging_directory:
            write_text(staging_directory / CONFIG_FILE, _CONFIG_HEADER + config.to_toml())


def _has_equivalent_user_config(outputs: OutputDirectory, config: Config) -> bool:
    """Return whether `config.toml` was edited, and every setting in it agrees with `config`."""
    path = outputs.path / CONFIG_FILE
    if not path.is_file() or outputs.is_unmodified("config", CONFIG_FILE):
        return False
    user_tables = load_config(path, {}).model_dump(mode="json", exclude_unset=True)
    return flatten_tables(user_tables).items() <= get_settings(config).items()


@contextmanager
def lock_run_directory(directory: Path, config: Config) -> Iterator[OutputDirectory]:
    """Lock and initialize the directory for a run. Every rank must make the call.

    The operating system releases the lock when the process ends, even if it is killed.

    Args:
        directory: The run's directory, which need not exist.
        config: The run's resolved settings.

    Yields:
        The directory with its output record. Only rank 0 may read the record or write through it.

    Raises:
        InputError: If the directory is locked, or `find_conflict` reports a conflict.
    """
    data = config.data
    input_paths = [data.train, data.dev, data.test, config.lang.lexicon, config.decode.lm]
    input_paths += config.augment.get_sound_paths().values()
    outputs = OutputDirectory(directory, [*input_paths, *get_source_runs(config)])

    def check_conflict() -> None:
        if reason := find_conflict(directory, config):
            raise InputError(f"{directory}: {reason}")

    with ExitStack() as exit_stack:

        def acquire_directory() -> None:
            if not _is_run_directory(directory):
                # Check before locking too, so that an error leaves no lock file among user files.
                check_conflict()
            exit_stack.enter_context(outputs.lock())
            check_conflict()
            _initialize_directory(outputs, config)

        distributed.run_on_rank_zero(acquire_directory)
        yield outputs


def _initialize_directory(outputs: OutputDirectory, config: Config) -> None:
    """Create the output record if needed, remove leftover files, and store the run's settings."""
    directory = outputs.path
    if "config" not in outputs.groups:
        if _is_run_directory(directory):
            version_1.register_outputs(outputs, _read_stored_settings(directory))
        else:
            outputs.register_files({"config": ([], "")})
    if not _has_equivalent_user_config(outputs, config):
        outputs.check_writable([CONFIG_FILE])
    shutil.rmtree(directory / SAMPLE_CACHE_DIRECTORY, ignore_errors=True)
    for name in (*_RESERVED_DIRECTORIES, "lang"):
        for temporary_file in (directory / name).rglob(f"{TEMPORARY_PREFIX}*"):
            temporary_file.unlink()
    stage_cache = StageCache(directory)
    stage_cache["keys"] = json.dumps(list_known_keys(directory, config))
    stage_cache["settings"] = json.dumps(get_settings(config))
    for key, source_hash in _hash_source_files(config).items():
        stage_cache[key] = source_hash
    if not is_trained(directory):
        stage_cache["defaults"] = _DEFAULTS_VERSION
        write_config(outputs, config)
        # Any training curves come from an attempt that ended before its first checkpoint.
        for path in (directory / "tensorboard").rglob("*"):
            if _EVENT_FILE_PATTERN.fullmatch(path.name):
                path.unlink()
