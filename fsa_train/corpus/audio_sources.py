"""Validated access, through libsndfile, to audio files, Kaldi archives and command output."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from lhotse import AudioSource
from lhotse.utils import compute_num_samples
from soundfile import LibsndfileError, SoundFile

from fsa_train.common.errors import InputError
from fsa_train.corpus.audio_cache import open_cached
from fsa_train.corpus.audio_conversion import (
    MP3_TOLERANCE_SECONDS,
    convert_mp3,
    convert_with_ffmpeg,
    has_wrong_mp3_length,
)
from fsa_train.corpus.audio_headers import is_ogg_truncated, read_data_range
from fsa_train.corpus.sample_cache import SLOW_FORMATS, active_sample_cache

_ARCHIVE_ENTRY = re.compile(r"(.+):(\d{1,18})")
_SIZE_TOLERANCE_BYTES = 8
# A program that changes the speed of piped audio may keep the input's size in the header.
_MIN_PIPED_FRACTION = 0.8


class UnknownFormatError(InputError):
    """libsndfile cannot open the file."""


def split_archive_offset(name: str) -> tuple[str, int]:
    """Split Kaldi's `ARCHIVE:OFFSET` into a path and a byte offset. A plain file has offset 0."""
    match = _ARCHIVE_ENTRY.fullmatch(name)
    if match is None or os.path.isfile(name):
        return name, 0
    return match[1], int(match[2])


def has_sphere_suffix(name: str) -> bool:
    """Return whether `name` ends in `.sph`.

    lhotse must not open such a file, because it puts the path into a shell command without quoting.
    """
    return name.lower().endswith(".sph")


def open_command_output(command: str) -> BinaryIO:
    """Open the standard output of a shell command, which runs only if it is not cached."""
    return open_cached(f"{os.getcwd()}\0{command}", functools.partial(_run_command, command))


def _run_command(command: str, output: BinaryIO) -> None:
    if "\0" in command:
        raise InputError(f"the command {command!r} contains a null character")
    with tempfile.TemporaryFile() as error_log:
        with subprocess.Popen(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=error_log
        ) as process:
            assert process.stdout is not None
            shutil.copyfileobj(process.stdout, output)
        if process.returncode or not output.tell():
            error_log.seek(0)
            message = " ".join(error_log.read().decode(errors="replace").split())
            outcome = "failed" if output.tell() else "wrote no audio"
            raise InputError(f"the command {outcome} (status {process.returncode}): {message}")


@contextmanager
def open_sound_file(source_type: str, name: str) -> Iterator[SoundFile]:
    """Open audio whose data is as long as its header declares.

    Args:
        source_type: "file" or "command", as in lhotse's `AudioSource`.
        name: A path, `ARCHIVE:OFFSET`, or a shell command.

    Yields:
        The open audio, converted to WAV first if libsndfile cannot read the original.

    Raises:
        UnknownFormatError: libsndfile cannot open a file, and ffmpeg is not installed.
        InputError: The audio is missing or truncated, or the command fails.
    """
    is_command = source_type == "command"
    description = f"the output of `{name.strip()}`" if is_command else name
    with ExitStack() as stack:
        file, offset = (open_command_output(name), 0) if is_command else _open_file(name)
        stack.enter_context(file)
        data_range = read_data_range(file, offset)
        available_bytes = os.fstat(file.fileno()).st_size - (data_range.offset if data_range else 0)
        if (
            data_range
            and data_range.size == 0
            and available_bytes > 0
            and _is_streamed_wav(file, data_range.offset)
        ):
            repair = functools.partial(_copy_with_data_size, file, offset, data_range.offset)
            file = stack.enter_context(open_cached(_get_cache_key(file, offset), repair))
            offset = 0
        file.seek(offset)
        is_truncated = file.read(4) == b"OggS" and is_ogg_truncated(file)
        if data_range:
            required_bytes = data_range.size * (_MIN_PIPED_FRACTION if is_command else 1)
            is_truncated = available_bytes + _SIZE_TOLERANCE_BYTES < required_bytes
        if is_truncated:
            raise InputError(f"{description}: the audio is truncated")
        try:
            if has_wrong_mp3_length(file, offset):
                convert = functools.partial(convert_mp3, file, offset)
                file = stack.enter_context(open_cached(_get_cache_key(file, offset), convert))
                offset = 0
            file.seek(offset)
            # Given a path, libsndfile mistakes macOS's `._` file for an MP3's resource fork.
            sound_file = stack.enter_context(SoundFile(os.dup(file.fileno())))
        except LibsndfileError as error:
            if is_command or offset or not shutil.which("ffmpeg"):
                error_type = InputError if is_command else UnknownFormatError
                raise error_type(
                    f"{description}: not audio in a known format, or damaged"
                ) from error
            convert = functools.partial(convert_with_ffmpeg, name)
            file = stack.enter_context(open_cached(_get_cache_key(file, 0), convert))
            sound_file = stack.enter_context(SoundFile(os.dup(file.fileno())))
        try:
            yield sound_file
        except (LibsndfileError, EOFError) as error:
            raise InputError(f"{description}: the audio is truncated or damaged") from error


def _open_file(name: str) -> tuple[BinaryIO, int]:
    """Return the open file and the byte offset of its audio, decompressing SPHERE with sph2pipe."""
    path, offset = split_archive_offset(name)
    if not os.path.isfile(path):
        raise InputError(f"{name}: no such audio file")
    try:
        file = Path(path).open("rb", buffering=0)  # noqa: SIM115
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    header = file.read(1024)
    if not (header.startswith(b"NIST") and b"embedded-shorten" in header):
        return file, offset
    with file:
        command = shlex.join(["sph2pipe", "-f", "wav", "-p", os.path.abspath(path)])
        if not shutil.which("sph2pipe"):
            raise InputError(
                f"{name}: a SPHERE file compressed with shorten; install sph2pipe, or convert it "
                f"with `ffmpeg -i {shlex.quote(path)} OUTPUT.wav`"
            )
        return open_cached(_get_cache_key(file, 0), functools.partial(_run_command, command)), 0


def _get_cache_key(file: BinaryIO, offset: int) -> str:
    status = os.fstat(file.fileno())
    return repr((status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns, offset))


def _is_streamed_wav(file: BinaryIO, data_offset: int) -> bool:
    """Return whether samples follow a data chunk of size 0, which Kaldi reads to the file's end."""
    file.seek(data_offset - 8)
    chunks = file.read(12)
    return chunks.startswith(b"data") and not chunks.endswith((b"LIST", b"id3 "))


def _copy_with_data_size(file: BinaryIO, offset: int, data_offset: int, output: BinaryIO) -> None:
    """Copy a streamed WAV to `output`, replacing its data chunk's size of 0 with the maximum."""
    file.seek(offset)
    shutil.copyfileobj(file, output)
    output.seek(data_offset - offset - 4)
    output.write(b"\xff" * 4)  # libsndfile reads a data chunk of this size to the end of the file.


def _get_tolerance_samples(sound_file: SoundFile) -> int:
    is_mp3 = sound_file.format == "MP3"
    return round(MP3_TOLERANCE_SECONDS * sound_file.samplerate) if is_mp3 else 0


def check_last_sample(sound_file: SoundFile) -> None:
    """Raise EOFError if a FLAC or MP3 file ends before the sample count in its header."""
    index = sound_file.frames - max(1, _get_tolerance_samples(sound_file))
    if sound_file.format not in ("FLAC", "MP3") or index <= 0:
        return
    if sound_file.seek(index) < index or not len(sound_file.read(1)):
        raise EOFError


class ValidatedSource(AudioSource):
    """An `AudioSource` that lhotse reads through `open_sound_file`.

    Args:
        source: A source of type "file" or "command".
        sampling_rate: The rate that its recording declares, before any resampling.
    """

    def __init__(self, source: AudioSource, sampling_rate: int) -> None:
        super().__init__(source.type, source.channels, source.source, source.video)
        self._sampling_rate = sampling_rate

    def load_audio(
        self, offset: float = 0.0, duration: float | None = None, **options: int | None
    ) -> np.ndarray:
        """Read an interval of the source, as lhotse's `AudioSource.load_audio` does.

        Args:
            offset: The start of the interval, in seconds.
            duration: Its duration in seconds, or None to read to the end.
            options: Passed to lhotse if libsndfile cannot open the file.

        Returns:
            (num_channels, N) float32 samples.
        """
        try:
            with open_sound_file(self.type, self.source) as sound_file:
                return self._read_range(sound_file, offset, duration)
        except UnknownFormatError:
            if has_sphere_suffix(self.source):
                raise
            # lhotse may have another back end, such as torchcodec.
            return super().load_audio(offset, duration, **options)

    def _read_range(self, file: SoundFile, offset: float, duration: float | None) -> np.ndarray:
        if file.samplerate != self._sampling_rate:
            raise InputError(
                f"{self.source} has the sampling rate {file.samplerate}, but its manifest "
                f"declares {self._sampling_rate}"
            )
        start = compute_num_samples(offset, file.samplerate)
        sample_count = file.frames - start
        if duration is not None:
            sample_count = min(sample_count, compute_num_samples(duration, file.samplerate))
        cache = active_sample_cache.get()
        if cache is None or self.type != "file" or file.format not in SLOW_FORMATS:
            return _decode_range(file, start, sample_count).T
        # A lossy decoder's output depends on where it starts, so entries are never sliced.
        status = os.stat(split_archive_offset(self.source)[0])
        key = repr((self.source, status.st_size, status.st_ctime_ns, start, sample_count))
        samples = cache.read_samples(key)
        if samples is None:
            samples = _decode_range(file, start, sample_count)
            cache.write_samples(key, samples)
        return samples.T


def _decode_range(file: SoundFile, start: int, sample_count: int) -> np.ndarray:
    """Return (N, num_channels) float32 samples from index `start`, or raise EOFError."""
    if start:
        file.seek(start)
    samples = file.read(sample_count, dtype="float32", always_2d=True)
    if len(samples) < sample_count - _get_tolerance_samples(file):
        raise EOFError
    return samples
