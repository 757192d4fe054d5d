"""Parsers for the data size that an audio header declares, which reveals a truncated file.

No library call does this: libsndfile silently shortens a truncated file's length to the bytes that
exist, and gives the declared size only in its free-form log text.
"""

import math
import os
import re
import struct
from typing import BinaryIO, NamedTuple

_CHUNK_FORMATS = {b"RIFF": "<4sI", b"RF64": "<4sI", b"RIFX": ">4sI", b"FORM": ">4sI"}
_SPHERE_SIZES = re.compile(rb"(?:sample_count|channel_count|sample_n_bytes) -\w+ (\d+)")
_MAX_OGG_PAGE_BYTES = 65307
_OGG_HEADER_BYTES = 27
_OGG_END_OF_STREAM = 4


class DataRange(NamedTuple):
    """The location of the audio data in a file.

    Attributes:
        offset: The byte offset of the data from the start of the file.
        size: The size in bytes that the header declares.
    """

    offset: int
    size: int


def read_data_range(file: BinaryIO, offset: int) -> DataRange | None:
    """Parse the WAV, RF64, Wave64, AIFF, AU or SPHERE header at byte `offset` of `file`.

    Returns:
        The range of the audio data, or None if the header declares no size in bytes.
    """
    file.seek(offset)
    header = file.read(1024).ljust(1024, b"\0")
    magic = header[:4]
    if magic == b"riff":  # Wave64
        return DataRange(offset, struct.unpack_from("<Q", header, 16)[0])
    if magic == b"NIST":  # SPHERE
        factors = _SPHERE_SIZES.findall(header)
        if len(factors) == 3:
            return DataRange(offset + 1024, math.prod(map(int, factors)))
    if magic == b".snd":  # Sun AU
        header_size, size = struct.unpack_from(">II", header, 4)
        return None if _is_placeholder(size) else DataRange(offset + header_size, size)
    if magic not in _CHUNK_FORMATS:
        return None
    file.seek(offset + 12)
    while len(chunk_header := file.read(8)) == 8:
        chunk_id, size = struct.unpack(_CHUNK_FORMATS[magic], chunk_header)
        if chunk_id == b"data" and magic == b"RF64":
            return DataRange(file.tell(), struct.unpack_from("<Q", header, 28)[0])
        if chunk_id in (b"data", b"SSND"):
            return None if _is_placeholder(size) else DataRange(file.tell(), size)
        file.seek(size + size % 2, os.SEEK_CUR)  # Chunks are padded to an even size.
    return None


def _is_placeholder(size: int) -> bool:
    """Return whether `size` is the 2 or 4 GiB that a program declares when it writes to a pipe."""
    return 0x7F000000 <= size <= 0x80010000 or size >= 0xFFFF0000


def is_ogg_truncated(file: BinaryIO) -> bool:
    """Return whether an Ogg file ends in the middle of a page."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - _MAX_OGG_PAGE_BYTES))
    _, magic, rest = file.read().rpartition(b"OggS\0")
    page = magic + rest
    if len(page) < _OGG_HEADER_BYTES:
        return True
    body_offset = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
    page_size = body_offset + sum(page[_OGG_HEADER_BYTES:body_offset])
    # A tag may follow the last page, and a live recording may lack the end-of-stream flag.
    is_last_page = page[5] & _OGG_END_OF_STREAM
    return len(page) < page_size or (len(page) > page_size and not is_last_page)
