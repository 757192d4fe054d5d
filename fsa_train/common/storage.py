"""Versioned storage of tensors and a JSON header in safetensors files, which hold no code."""

import gzip
import json
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike, write_bytes

# The current version of each kind of file. Raising one requires a migration in `load_tensors`, and
# a file of the old version in tests/stored.
FORMAT_VERSIONS = {"graph": 1, "lang": 3, "lattice": 1, "model": 2, "checkpoint": 1}

_METADATA_KEY = "fsa-train"  # The entry of safetensors' metadata that holds the header.
_KIND_KEY = "kind"
_VERSION_KEY = "version"
_CHECKSUM_KEY = "crc32"  # Files without a checksum are also read.
_GZIP_ERRORS = gzip.BadGzipFile, EOFError, zlib.error


def save_tensors(
    path: PathLike, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    """Write tensors and a header atomically, with the format version and a checksum.

    Args:
        path: The file, which is gzipped if its name ends in `.gz`.
        kind: A key of `FORMAT_VERSIONS`.
        tensors: Tensors by name, on any device.
        header: Values that JSON can hold.
    """
    # The tensors are copied, because safetensors refuses tensors that share memory.
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    # The round trip through JSON makes the checksum cover the header as it will be read.
    header = json.loads(
        json.dumps({_KIND_KEY: kind, _VERSION_KEY: FORMAT_VERSIONS[kind], **header})
    )
    header_json = json.dumps(header | {_CHECKSUM_KEY: _compute_checksum(header, copies)})
    write_bytes(path, safetensors.torch.save(copies, {_METADATA_KEY: header_json}))


def load_tensors(path: PathLike, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read a file that `save_tensors` wrote with this `kind`.

    Returns:
        The tensors, on the CPU, and the header, migrated to the current format version.

    Raises:
        InputError: The file is missing or damaged, or has another kind or a newer version.
    """
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file")
    try:
        with (
            _decompress_if_gzipped(Path(path)) as plain_path,
            safetensors.safe_open(plain_path, "pt") as file,
        ):
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            tensors = file.get_tensors()
            stored_checksum = header.pop(_CHECKSUM_KEY, None)
            if stored_checksum and stored_checksum != _compute_checksum(header, tensors):
                raise ValueError("its checksum does not match its contents")
            stored_kind = header.pop(_KIND_KEY)
            version = header.pop(_VERSION_KEY)
    except (safetensors.SafetensorError, KeyError, ValueError, *_GZIP_ERRORS) as error:
        raise InputError(f"{path}: damaged, or not an fsa-train {kind} ({error})") from None
    if stored_kind != kind:
        raise InputError(f"{path}: holds a {stored_kind}, not a {kind}")
    if version > FORMAT_VERSIONS[kind]:
        raise InputError(f"{path}: {kind} format {version} needs a newer fsa-train")
    if (kind, version) == ("model", 1):
        header["blueprint"]["normalization"] = "mean"  # Version 1 had no other normalization.
    return tensors, header


def _compute_checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> int:
    """Return the CRC-32 of the header and of each tensor's name, dtype, shape and data.

    Kernels trust the indices in a file, so a flipped bit must be detected before they run.
    """
    checksum = zlib.crc32(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


@contextmanager
def _decompress_if_gzipped(path: Path) -> Iterator[Path]:
    """Yield `path`, or a temporary decompressed copy if its name ends in `.gz`."""
    if path.suffix != ".gz":
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        plain_path = Path(directory, "plain")
        plain_path.write_bytes(gzip.decompress(path.read_bytes()))
        yield plain_path
