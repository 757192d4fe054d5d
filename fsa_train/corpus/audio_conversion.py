"""Conversion to WAV of the audio that libsndfile cannot read, or cannot read to its end."""

import os
import subprocess
from typing import BinaryIO

from soundfile import LibsndfileError, SoundFile

from fsa_train.common.errors import InputError

MP3_TOLERANCE_SECONDS = 0.1  # An MP3's length may be an estimate.
_MAX_UNREAD_SECONDS = 0.25
_MP3_LENGTH_TAGS = (b"Xing", b"Info")
_BLOCK_SAMPLES = 1 << 16


def convert_with_ffmpeg(path: str, output: BinaryIO) -> None:
    """Write the audio of the file `path` to `output`, as a 16-bit WAV.

    Raises:
        InputError: ffmpeg fails, or finds that the file is truncated or damaged.
    """
    options = "-nostdin", "-v", "error", "-xerror", "-protocol_whitelist", "file"
    command = ["ffmpeg", *options, "-i", f"file:{os.path.abspath(path)}", "-f", "wav", "-"]
    result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, check=False)
    # ffmpeg exits with status 0 for a truncated Matroska or WebM file.
    if result.returncode or b"ended prematurely" in result.stderr:
        cause = result.stderr.decode(errors="replace").partition("\n")[0].rpartition("] ")[2]
        raise InputError(
            f"{path}: not audio in a known format, or truncated or damaged (ffmpeg: {cause})"
        )


def has_wrong_mp3_length(file: BinaryIO, offset: int) -> bool:
    """Return whether an MP3 starts at byte `offset` of `file`, and libsndfile misjudges its length.

    Without a length tag, libsndfile extrapolates the first frame's bit rate, and stops reading at
    that estimate. The call changes the position of `file`.
    """
    first_frame_offset = _skip_id3_tag(file, offset)
    first_frame = file.read(64)
    has_sync_word = first_frame[:2] >= b"\xff\xe0"
    if not has_sync_word or any(tag in first_frame for tag in _MP3_LENGTH_TAGS):
        return False
    file_size = os.fstat(file.fileno()).st_size
    file.seek(offset)
    try:
        sound_file = SoundFile(os.dup(file.fileno()))
    except LibsndfileError:
        return False
    with sound_file:
        sample_index = max(
            0, sound_file.frames - round(MP3_TOLERANCE_SECONDS * sound_file.samplerate)
        )
        try:
            if sound_file.seek(sample_index) < sample_index or not len(sound_file.read(1)):
                return True
        except LibsndfileError:
            return True
        bytes_per_second = (
            (file_size - first_frame_offset) * sound_file.samplerate / sound_file.frames
        )
        return file_size - file.tell() > _MAX_UNREAD_SECONDS * bytes_per_second


def convert_mp3(file: BinaryIO, offset: int, output: BinaryIO) -> None:
    """Write the MP3 at byte `offset` of `file` to `output`, as a 16-bit WAV.

    The data goes through a pipe, which libsndfile reads to its end without estimating a length.
    """
    _skip_id3_tag(file, offset)
    with subprocess.Popen(["cat"], stdin=file, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        with (
            SoundFile(os.dup(process.stdout.fileno())) as mp3,
            SoundFile(output, "w", mp3.samplerate, mp3.channels, "PCM_16", format="RF64") as wav,
        ):
            while len(block := mp3.read(_BLOCK_SAMPLES)):
                wav.write(block)


def _skip_id3_tag(file: BinaryIO, offset: int) -> int:
    """Seek to the end of any ID3v2 tag at byte `offset`, and return the new offset."""
    file.seek(offset)
    header = file.read(10)
    if header.startswith(b"ID3"):
        # The size is a big-endian integer with 7 bits in each byte.
        tag_size = sum(byte << (7 * index) for index, byte in enumerate(reversed(header[6:])))
        offset += len(header) + tag_size
    return file.seek(offset)
