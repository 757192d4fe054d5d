"""A disk cache for audio that is expensive to produce, such as the output of a command.

The cache is a temporary directory that the main process shares with its DataLoader workers, and
that is removed when the main process ends.
"""

import atexit
import functools
import hashlib
import multiprocessing
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from fsa_train.common.errors import InputError


def open_cached(key: str, write_audio: Callable[[BinaryIO], None]) -> BinaryIO:
    """Open the cache entry for `key`, calling `write_audio(file)` first if there is none.

    The cache uses at most half of the space that was free in the temporary directory when the cache
    was created. When a call exceeds that limit, all other entries are evicted.

    Args:
        key: A string that identifies the audio.
        write_audio: A function that writes the audio to the binary file that it is given.

    Returns:
        An unbuffered file at offset 0, which the caller closes.

    Raises:
        InputError: The temporary directory is not writable, or is full.
    """
    directory = _get_directory()
    name = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
    entry_path = directory / f"{name}.audio"
    try:
        reserved_bytes = _create_directory(directory)
        with FileLock(directory / f"{name[:2]}.lock"):
            try:
                file = entry_path.open("rb", buffering=0)
            except FileNotFoundError:
                partial_path = entry_path.with_suffix(".partial")
                with partial_path.open("w+b") as output:
                    write_audio(output)
                file = partial_path.open("rb", buffering=0)
                partial_path.replace(entry_path)
        if shutil.disk_usage(directory).free < reserved_bytes:
            clear_cache(retained_path=entry_path)
    except OSError as error:
        raise InputError(
            f"cannot cache audio in {directory}: {error.strerror}; set TMPDIR to another directory"
        ) from error
    return file


def clear_cache(retained_path: Path | None = None) -> None:
    """Delete every entry except the one at `retained_path`. Open entries stay readable."""
    for entry_path in _get_directory().glob("*.audio"):
        if entry_path != retained_path:
            entry_path.unlink(missing_ok=True)


def _get_directory() -> Path:
    # The authentication key is random, and workers inherit it under every start method.
    token = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f"fsa-train-audio-{token}")


def _create_directory(directory: Path) -> int:
    """Create the directory if necessary, and return how many bytes the cache must leave free."""
    directory.mkdir(mode=0o700, exist_ok=True)
    if multiprocessing.parent_process() is None:
        _start_cleanup_process(directory)
    record_path = directory / "reserved_bytes"
    with FileLock(directory / "directory.lock"):
        if not record_path.exists():
            record_path.write_text(str(shutil.disk_usage(directory).free // 2))
        return int(record_path.read_text())


@functools.cache
def _start_cleanup_process(directory: Path) -> subprocess.Popen[bytes]:
    """Start a process that removes `directory` even if a signal kills this one, skipping `atexit`.

    The child waits for end-of-file on its standard input. `functools.cache` keeps a reference to
    the result, so the pipe stays open until this process ends.
    """
    return subprocess.Popen(
        ["/bin/sh", "-c", 'trap "" TERM; read line; rm -rf -- "$1"', "sh", directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


@atexit.register
def _remove_directory() -> None:
    if multiprocessing.parent_process() is None:
        shutil.rmtree(_get_directory(), ignore_errors=True)
