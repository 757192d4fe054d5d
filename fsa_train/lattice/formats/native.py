"""The native lattice format: a versioned safetensors file that stores every field and attribute."""

from typing import Any, NamedTuple

from fsa_train.common import storage
from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike
from fsa_train.fsa.fsa import Fsa, from_parts
from fsa_train.lattice.scales import UNKNOWN_SCALES, Scales

# These names are part of the format, and must not change when a field is renamed.
_KIND = "lattice"
_IDS_KEY = "ids"
_PARTIAL_KEY = "partial"
_FRAME_SHIFT_KEY = "frame_shift"
_LEVEL_KEY = "level"
_SCALES_KEY = "scales"  # Files of release 0.1 lack it.
_REQUIRED_ATTRIBUTES = ("start", "end", "acoustic_scores", "graph_scores")


class LatticeFields(NamedTuple):
    """The constructor arguments of `Lattice`, in order."""

    fsa: Fsa
    ids: list[str]
    partial: list[bool]
    frame_shift: float
    level: Any
    scales: list[Scales]


def read_native(path: PathLike) -> LatticeFields:
    """Read the lattices that `write_native` stored in `path`.

    Raises:
        InputError: The file is damaged, or does not contain valid lattices.
    """
    tensors, header = storage.load_tensors(path, _KIND)
    try:
        fsa = from_parts(tensors, header)
        missing_names = [name for name in _REQUIRED_ATTRIBUTES if name not in fsa.attributes]
        if missing_names:
            raise InputError(f"not a lattice: the arcs lack {', '.join(missing_names)}")
        if (fsa.dst <= fsa.src).any():
            raise InputError("not a lattice: each arc's dst must be greater than its src")
        if header[_LEVEL_KEY] == "words":
            fsa.label_symbols = fsa.word_symbols
        scales = [UNKNOWN_SCALES] * len(fsa)
        if _SCALES_KEY in header:
            scales = list(map(Scales.from_header, header[_SCALES_KEY]))
        return LatticeFields(
            fsa=fsa,
            ids=header[_IDS_KEY],
            partial=header[_PARTIAL_KEY],
            frame_shift=header[_FRAME_SHIFT_KEY],
            level=header[_LEVEL_KEY],
            scales=scales,
        )
    except (InputError, KeyError) as error:
        raise InputError(f"{path}: {error}") from None


def write_native(path: PathLike, fields: LatticeFields) -> None:
    """Write the lattices `fields` to the file `path`."""
    fsa = fields.fsa
    if fields.level == "words":  # The labels are words, so one table serves for both.
        fsa = fsa.replace(label_symbols=None)
    tensors, header = fsa.to_parts()
    header[_IDS_KEY] = fields.ids
    header[_PARTIAL_KEY] = fields.partial
    header[_FRAME_SHIFT_KEY] = fields.frame_shift
    header[_LEVEL_KEY] = fields.level
    header[_SCALES_KEY] = [scales.to_header() for scales in fields.scales]
    storage.save_tensors(path, _KIND, tensors, header)
