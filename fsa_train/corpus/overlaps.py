"""Detection of utterances that overlap in the same audio, even under different paths.

A source is the file or command that a recording is read from. It is segmented if some cut covers
only a part of it.
"""

import functools
import hashlib
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from lhotse.cut import Cut

from fsa_train.common.errors import InputError
from fsa_train.corpus.audio_sources import open_sound_file, split_archive_offset
from fsa_train.corpus.tracks import get_speech_cut, get_transform_values
from fsa_train.corpus.workers import map_in_workers

_MAX_PADDING_SECONDS = 0.3  # Adjacent segments often share this much of the pause between them.
_HASH_BLOCK_SAMPLES = 1 << 18

type Source = tuple[str, str]  # The `type` and `source` of an `AudioSource`.


class _SourceInterval(NamedTuple):
    """A cut's interval in one channel of one source, in seconds before any change of speed."""

    start: float
    end: float
    source: Source
    channel: int
    source_duration: float


def get_speed_factor(cut: Cut) -> float:
    """Return the product of the speed and tempo factors applied to the cut's recording."""
    speech_cut = get_speech_cut(cut)
    if not speech_cut.has_recording:
        return 1.0
    return math.prod(get_transform_values(speech_cut.recording, ("Speed", "Tempo"), "factor"))


def _get_source_intervals(cut: Cut) -> Iterator[_SourceInterval]:
    cut = get_speech_cut(cut)
    if not cut.has_recording:
        return
    factor = get_speed_factor(cut)
    channels = cut.channel if isinstance(cut.channel, list) else [cut.channel]
    for source in cut.recording.sources:
        for index, channel in enumerate(source.channels):
            if channel in channels and source.type != "shar":
                key = (source.type, source.source)
                duration = cut.recording.duration * factor
                yield _SourceInterval(cut.start * factor, cut.end * factor, key, index, duration)


def _get_source_key(source: Source) -> Hashable:
    """Return a key that is equal for all paths of one file, including symbolic and hard links."""
    source_type, name = source
    if source_type != "file":
        return source
    path, offset = split_archive_offset(name)
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path), offset
    return status.st_dev, status.st_ino, offset


def hash_segmented_sources(cuts: Sequence[Cut], num_workers: int) -> dict[Source, bytes]:
    """Hash the samples of each source that may be a copy of a segmented source.

    Only sources of equal duration are read.

    Args:
        cuts: The cuts of all corpora that are to be compared.
        num_workers: The number of worker processes, or 0 to read in this process.

    Returns:
        The digest of each such source, except those that are unreadable or all zeros.
    """
    sources_by_duration = defaultdict[float, set[Source]](set)
    segmented_durations = set()
    for interval in itertools.chain.from_iterable(map(_get_source_intervals, cuts)):
        if interval.source[0] in ("file", "command"):
            duration = round(interval.source_duration, 2)
            sources_by_duration[duration].add(interval.source)
            if interval.end - interval.start < interval.source_duration - 1e-3:
                segmented_durations.add(duration)
    groups = (sources_by_duration[duration] for duration in segmented_durations)
    sources = sorted(source for group in groups if len(group) > 1 for source in group)
    if not sources:
        return {}
    digests = map_in_workers(_hash_source, sources, num_workers, "comparing recordings")
    return {source: digest for source, digest in zip(sources, digests, strict=True) if digest}


def _hash_source(source: Source) -> bytes:
    digest = hashlib.sha256()
    has_signal = False
    try:
        with open_sound_file(*source) as file:
            while len(block := file.read(_HASH_BLOCK_SAMPLES, dtype="float32")):
                digest.update(block)
                has_signal = has_signal or bool(np.any(block))
    except InputError:  # `validate_audio` reports unreadable audio.
        return b""
    return digest.digest() if has_signal else b""


def find_overlaps(
    cuts: Sequence[Cut], source_digests: Mapping[Source, bytes]
) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of cuts that overlap by over 0.3 s, or by over half of the shorter cut.

    Args:
        cuts: The cuts to compare with one another.
        source_digests: The result of `hash_segmented_sources`. Sources with equal digests are
            treated as one.
    """
    get_source_key = functools.cache(_get_source_key)
    digests = {get_source_key(source): digest for source, digest in source_digests.items()}
    intervals_by_channel = defaultdict(list)
    for index, cut in enumerate(cuts):
        for interval in _get_source_intervals(cut):
            source_key = get_source_key(interval.source)
            key = (digests.get(source_key, source_key), interval.channel)
            intervals_by_channel[key].append((interval.start, interval.end, index))
    for channel_intervals in intervals_by_channel.values():
        active_intervals: list[tuple[float, float, int]] = []
        for start, end, index in sorted(channel_intervals):
            active_intervals = [other for other in active_intervals if other[1] > start]
            for other_start, other_end, other_index in active_intervals:
                shorter_duration = min(end - start, other_end - other_start)
                if min(end, other_end) - start > min(shorter_duration / 2, _MAX_PADDING_SECONDS):
                    yield other_index, index
            active_intervals.append((start, end, index))
