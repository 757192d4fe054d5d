"""A disk cache of decoded samples, for the codecs that are slow to decode.

Validation reads each utterance, and feature extraction reads it again at every speed. Decoding Opus
takes longer than computing its features, so within `cache_decoded_samples` it happens only once.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SLOW_FORMATS = ("OGG", "MP3")  # These are libsndfile's names. OGG contains Opus or Vorbis.
_MAX_BYTES = 8 << 30
_MAX_FREE_SPACE_FRACTION = 0.1


@dataclass(frozen=True)
class SampleCache:
    """A directory with one file for each entry, which several processes may share.

    Attributes:
        directory: The directory, which must exist.
        reserved_bytes: No entry is added while its file system has less free space than this.
    """

    directory: Path
    reserved_bytes: int

    def read_samples(self, key: str) -> np.ndarray | None:
        """Return the samples that were stored under `key`, or None if there are none."""
        try:
            return np.load(self._get_entry_path(key))
        except FileNotFoundError:
            return None

    def write_samples(self, key: str, samples: np.ndarray) -> None:
        """Store `samples` under `key`, unless the cache is full or cannot be written."""
        entry_path = self._get_entry_path(key)
        # `write_atomically` would wait for the disk, but no entry has to survive a power failure.
        partial_path = entry_path.with_stem(f"partial-{os.getpid()}")
        with suppress(OSError):
            if shutil.disk_usage(self.directory).free - samples.nbytes >= self.reserved_bytes:
                np.save(partial_path, samples)
                partial_path.replace(entry_path)

    def _get_entry_path(self, key: str) -> Path:
        name = hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()
        return self.directory / f"{name}.npy"


active_sample_cache = ContextVar[SampleCache | None]("active_sample_cache", default=None)


@contextmanager
def use_sample_cache(cache: SampleCache | None) -> Iterator[None]:
    """Set `active_sample_cache` to `cache` for the block."""
    token = active_sample_cache.set(cache)
    try:
        yield
    finally:
        active_sample_cache.reset(token)


@contextmanager
def cache_decoded_samples(directory: Path) -> Iterator[None]:
    """Cache the samples that the block decodes in the new `directory`, and then delete it.

    The cache takes at most 8 GiB, and at most a tenth of the free space.
    """
    directory.mkdir(parents=True)
    try:
        free_bytes = shutil.disk_usage(directory).free
        capacity_bytes = min(_MAX_BYTES, int(free_bytes * _MAX_FREE_SPACE_FRACTION))
        with use_sample_cache(SampleCache(directory.absolute(), free_bytes - capacity_bytes)):
            yield
    finally:
        shutil.rmtree(directory, ignore_errors=True)
