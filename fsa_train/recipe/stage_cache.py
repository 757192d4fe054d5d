"""Hashes of the inputs of each stage, so that a stage is repeated only when its inputs change.

The hashes are stored in run directories, so their definitions must not change.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from fsa_train.common.files import hash_file, read_text, write_text

STAGE_CACHE_DIRECTORY = "stamps"  # The name is part of the format of a run directory.


def hash_values(*values: object) -> str:
    """Return the SHA-256 of `values` as JSON. An object that JSON lacks is written with `str`."""
    return hashlib.sha256(json.dumps(values, default=str, sort_keys=True).encode()).hexdigest()


def hash_file_contents(path: Path | str | None) -> str | None:
    """Return the SHA-256 of the file, or None if `path` is None."""
    return None if path is None else hash_file(path)


def hash_file_metadata(paths: Iterable[Path | str]) -> str:
    """Return a hash of the paths, sizes and timestamps of files, without opening them.

    The hash changes when any of the files is written, replaced or removed.
    """
    hasher = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            hasher.update(ascii(path).encode())
        else:
            metadata = (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            hasher.update(ascii(metadata).encode())
    return hasher.hexdigest()


class StageCache:
    """A persistent mapping from keys to short strings, with one file for each key.

    Reading a key that was never written gives None. A run uses these keys:

    - "settings": the run's settings, as JSON.
    - "automatic": the settings that were chosen for a run with no recipe, as JSON.
    - "keys": the keys of the settings that existed when the run was trained, as JSON.
    - "defaults": the version of the defaults that it is trained under. Version 1 has no such key.
    - "sources", "modules": hashes of the lexicon, the plug-ins and the initial models.
    - "corpora": a hash of stage 1's settings and of the metadata of its input files.
    - "commands": the `CommandHashes` of the corpora, as JSON.
    - "audio-SPLIT": the digests of a split's samples, for `AudioValidationCache`.
    - "train": the digest of the training set's feature store.
    - "training": the time at which training was last started or resumed.
    - "version-1-SPLIT": a hash that links a version 1 feature store's digest to its new digest.

    Version 1 also stored the input hashes of its stages, as "lang", "model" and "test".
    """

    def __init__(self, run_directory: Path) -> None:
        self._directory = run_directory / STAGE_CACHE_DIRECTORY

    def __getitem__(self, key: str) -> str | None:
        path = self._directory / key
        return read_text(path) if path.exists() else None

    def __setitem__(self, key: str, value: str) -> None:
        write_text(self._directory / key, value)
