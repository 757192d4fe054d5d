"""Reading and writing lattice files in any format, and directories of SLF files."""

import gzip
import zlib
from pathlib import Path

import torch

from fsa_train.common.errors import InputError, make_unknown_name_error
from fsa_train.common.files import PathLike, make_file_names, read_text, write_text
from fsa_train.common.output_directory import OutputDirectory
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import Ragged
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.lattice.arcs import prune_lattice, split_multiword_arcs
from fsa_train.lattice.formats import kaldi, slf, slf_writer
from fsa_train.lattice.formats.links import LineError, ParsedLattice, build_lattices
from fsa_train.lattice.formats.native import LatticeFields, read_native, write_native

INDEX_FILE = "lattices.list"  # It lists the SLF files of a directory, in the order of the batch.
_FORMATS = ("native", "kaldi", "slf")
_FORMATS_BY_SUFFIX = {
    ".slf": "slf",
    ".htk": "slf",
    ".lat": "kaldi",
    ".txt": "kaldi",
    ".ark": "kaldi",
}
_PREFIX_SIZE = 256  # bytes that are read to detect a binary format
_KALDI_BINARY_MARKER = b"\0B"
_OPENFST_MAGIC_NUMBER = b"\xd6\xfd\xb2\x7e"


def read_lattice_file(
    path: PathLike, words: SymbolTable | PathLike | None, frame_shift: float, per_lm_weight: bool
) -> LatticeFields:
    """Read a lattice file or a directory of SLF files. `Lattice.load` documents the arguments.

    The format is detected from the contents, because both Kaldi and HTK use the suffix `.lat`.
    """
    if not frame_shift > 0:
        raise InputError(f"frame_shift must be positive, not {frame_shift}")
    path = Path(path)
    if path.is_dir():
        text_paths = [path / name for name in read_text(path / INDEX_FILE).split("\n") if name]
    else:
        prefix = _read_prefix(path)
        if prefix[8:10] == b'{"':  # A safetensors file starts with an 8-byte length and JSON.
            return read_native(path)
        if _KALDI_BINARY_MARKER in prefix or _OPENFST_MAGIC_NUMBER in prefix:
            raise InputError(
                f"{path}: a binary Kaldi archive; convert it to text with `lattice-copy ... ark,t:`"
            )
        text_paths = [path]

    given_table = words if isinstance(words, SymbolTable | None) else SymbolTable.load(words)
    slf_table = SymbolTable(given_table or ["<eps>"])  # The SLF parser adds words to this copy.
    lattices: list[ParsedLattice] = []
    fsas = []
    for text_path in text_paths:
        lines = read_text(text_path).split("\n")
        is_slf = path.is_dir() or _is_slf(lines)
        try:
            if is_slf:
                default_id = Path(text_path.name.removesuffix(".gz")).stem
                new_lattices = slf.parse_slf(
                    lines, default_id, slf_table, frame_shift, per_lm_weight
                )
            else:
                new_lattices = kaldi.parse_kaldi(lines, given_table)
            if new_lattices:
                fsas.append(build_lattices(new_lattices, has_lm_scores=is_slf))
                _check_final_newline(lines)
        except LineError as error:
            raise InputError(f"{text_path}:{error.line_number}: {error.message}") from None
        lattices += new_lattices
    if not lattices:
        raise InputError(f"{path}: holds no lattice")

    table = slf_table if is_slf else given_table
    fsa = Fsa.stack(fsas).replace(label_symbols=table, word_symbols=table)
    if is_slf and not fsa.unknown_scores.any():
        del fsa.attributes["unknown_scores"]
    return LatticeFields(
        fsa=fsa,
        ids=[lattice.id for lattice in lattices],
        partial=[False] * len(lattices),
        frame_shift=frame_shift,
        level="words",
        scales=[lattice.scales for lattice in lattices],
    )


def _read_prefix(path: Path) -> bytes:
    open_file = gzip.open if path.suffix == ".gz" else open
    try:
        with open_file(path, "rb") as file:
            return file.read(_PREFIX_SIZE)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _is_slf(lines: list[str]) -> bool:
    """Return whether any line has SLF's `NAME=VALUE` fields.

    A Kaldi utterance id can contain "=" too, but it is the only field on its line.
    """
    for line in lines:
        if "=" in line:
            first_field, *other_fields = line.split()
            if first_field.startswith("VERSION="):
                return True
            if other_fields and "=" in first_field and not first_field.startswith("#"):
                return True
    return False


def _check_final_newline(lines: list[str]) -> None:
    """Require a final newline, since a truncated number would still parse."""
    if lines[-1].strip() not in ("", ".") and not lines[-1].startswith("#"):
        raise LineError(
            len(lines),
            "the last line has no newline, so the file may be truncated; if it is complete, "
            "add a newline",
        )


def write_lattice_file(path: PathLike, format: str | None, fields: LatticeFields) -> None:
    """Write the lattices `fields`. `Lattice.save` documents the other arguments."""
    path = Path(path)
    fsa = fields.fsa
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    format = format or _FORMATS_BY_SUFFIX.get(suffix, "native")
    if format not in _FORMATS:
        raise make_unknown_name_error("lattice format", format, _FORMATS)
    is_valid = fsa.scores < torch.inf
    if not is_valid.all():
        first_invalid_arc = int(is_valid.int().argmin())
        index = int(fsa.arc_offsets.searchsorted(first_invalid_arc, "right")) - 1
        raise InputError(
            f"the lattice of {fields.ids[index]} has a NaN score, so it cannot be saved"
        )
    if format == "native":
        write_native(path, fields)
        return

    # Both toolkits require every arc to be on a complete path.
    fsa = prune_lattice(fsa.to("cpu"), torch.inf)
    if "classes" not in fsa.attributes:  # Only the labels of a frame lattice are classes.
        fsa.classes = Ragged.from_mask(fsa.labels, (fsa.labels >= 0) & (fields.level == "frames"))
    if fields.level != "words":  # At other levels, a word's cost need not be on the word's arc.
        fsa.attributes.pop("unknown_scores", None)
    fsa = split_multiword_arcs(fsa)
    if format == "kaldi":
        write_text(path, kaldi.format_kaldi(fsa, fields.ids))
        return
    texts = slf_writer.format_lattices(fsa, fields.ids, fields.scales, fields.frame_shift)
    if len(texts) == 1 and not path.is_dir():
        write_text(path, texts[0])
    else:
        _write_slf_directory(path, fields.ids, texts)


def _write_slf_directory(path: Path, ids: list[str], texts: list[str]) -> None:
    """Write the SLF files and their index, replacing a file or an earlier batch at `path`."""
    unique_ids: dict[str, None] = {}  # an ordered set
    for index, id in enumerate(ids):
        while id in unique_ids:
            id = f"{id}.{index}"
        unique_ids[id] = None
    suffix = ".slf.gz" if path.suffix == ".gz" else ".slf"
    file_names = make_file_names(unique_ids, suffix).values()
    if path.is_file():
        path.unlink()
    directory = OutputDirectory(path)
    with directory.lock(), directory.replace_group("lattices") as staging_directory:
        for file_name, text in zip(file_names, texts, strict=True):
            write_text(staging_directory / file_name, text)
        write_text(staging_directory / INDEX_FILE, "".join(f"{name}\n" for name in file_names))
