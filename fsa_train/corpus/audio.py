"""Opening and reading audio, with the same validation for every command."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

import numpy as np
from lhotse import AudioSource, Recording
from lhotse.cut import Cut
from lhotse.utils import fastcopy

from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike
from fsa_train.corpus.audio_sources import (
    UnknownFormatError,
    ValidatedSource,
    check_last_sample,
    has_sphere_suffix,
    open_sound_file,
    split_archive_offset,
)
from fsa_train.corpus.downmix import mix_channels
from fsa_train.corpus.tracks import get_data_cuts, get_transform_values, map_recordings

FFMPEG_SUFFIXES = (".m4a", ".aac", ".wma", ".webm")


def open_recording(path: PathLike, recording_id: str) -> Recording:
    """Read the header of an audio file, and check that the file is complete.

    Args:
        path: An audio file, or an entry `ARCHIVE:OFFSET` of a Kaldi archive.
        recording_id: The id of the result.

    Returns:
        A recording whose source is the absolute path.

    Raises:
        InputError: The audio is missing, truncated, or in a format that cannot be read.
    """
    absolute_path = Path(path).absolute()
    try:
        return _describe_source(recording_id, "file", str(path), str(absolute_path))
    except UnknownFormatError as error:
        if not has_sphere_suffix(str(path)):
            with suppress(Exception):  # Each of lhotse's back ends has its own exception type.
                return Recording.from_file(absolute_path, recording_id)
        command = shlex.join(["ffmpeg", "-i", str(path), "OUTPUT.wav"])
        if absolute_path.suffix.lower() in (*FFMPEG_SUFFIXES, ".mp4", ".m4b", ".mkv", ".amr"):
            raise InputError(
                f"{path}: this format needs ffmpeg; install it, or convert with `{command}`"
            ) from error
        raise InputError(f"{error}; to convert another format, run `{command}`") from error


def open_piped_recording(command: str, recording_id: str) -> Recording:
    """Run a shell `command`, and return the audio on its standard output as a recording.

    Raises:
        InputError: The command fails, or its output is not complete, non-empty audio.
    """
    recording = _describe_source(recording_id, "command", command, command)
    if not recording.num_samples:
        raise InputError("the command wrote no audio, only a header")
    return recording


def _describe_source(recording_id: str, source_type: str, name: str, stored_name: str) -> Recording:
    with open_sound_file(source_type, name) as file:
        check_last_sample(file)
        source = AudioSource(source_type, list(range(file.channels)), stored_name)
        return Recording(
            recording_id, [source], file.samplerate, file.frames, file.frames / file.samplerate
        )


def read_samples(cut: Cut, sampling_rate: int) -> np.ndarray:
    """Read a cut's audio, downmixed to one channel and resampled to `sampling_rate` in Hz.

    Returns:
        (N,) float32 samples.

    Raises:
        InputError: The cut has no audio, the audio is unreadable, or a sample is not finite.
    """
    if not cut.has_recording:
        raise InputError(f"utterance {cut.id} has no audio")
    if not cut.num_samples:
        return np.zeros(0, np.float32)
    try:
        resampled = cut if cut.sampling_rate == sampling_rate else cut.resample(sampling_rate)
        channels = map_recordings(resampled, _wrap_local_sources).load_audio()
    except Exception as error:  # lhotse raises AssertionError, or any error of its back ends.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"utterance {cut.id}: cannot read its audio: {cause}") from error
    if not np.isfinite(channels).all():
        raise InputError(f"utterance {cut.id}: its audio contains NaN or infinite samples")
    return mix_channels(channels, sampling_rate)


def _wrap_local_sources(recording: Recording) -> Recording:
    """Return a copy of `recording` whose local sources are read through `ValidatedSource`."""
    source_rates = get_transform_values(recording, ("Resample",), "source_sampling_rate")
    sampling_rate = source_rates[0] if source_rates else recording.sampling_rate
    sources = [
        ValidatedSource(source, sampling_rate) if is_local_source(source) else source
        for source in recording.sources
    ]
    return fastcopy(recording, sources=sources)


def is_local_source(source: AudioSource) -> bool:
    """Return whether `open_sound_file` handles `source`. lhotse reads URLs and tar members."""
    if source.type == "file":
        return ".tar/" not in source.source or os.path.isfile(source.source)
    return source.type == "command"


def list_audio_files(cut: Cut) -> list[str]:
    """Return the paths of the cut's audio files and Kaldi archives."""
    return [
        split_archive_offset(source.source)[0]
        for data_cut in get_data_cuts(cut)
        if data_cut.has_recording
        for source in data_cut.recording.sources
        if source.type == "file"
    ]


def has_audio(cut: Cut) -> bool:
    """Return whether every track of the cut has a recording, and all of their files exist."""
    has_recordings = all(data_cut.has_recording for data_cut in get_data_cuts(cut))
    return has_recordings and all(Path(name).is_file() for name in list_audio_files(cut))


def read_stored_features(cut: Cut) -> np.ndarray:
    """Read the precomputed features that the cut's lhotse manifest refers to.

    Returns:
        (T, F) float32 features, for T frames and F mel bins.

    Raises:
        InputError: The features are unreadable.
    """
    try:
        return cut.load_features().astype(np.float32)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"utterance {cut.id}: cannot read its features: {cause}") from error
