"""Readers for the inputs of `decode` and `analyze`: text tables, graphs, scores and lattices."""

import itertools
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import read_table
from fsa_train.common.output_directory import OutputDirectory
from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.lang import Lang
from fsa_train.graphs.open_vocabulary import DEFAULT_UNKNOWN_COST
from fsa_train.inference.decoder import ScoredBatch
from fsa_train.inference.process_group import SINGLE_PROCESS, ProcessGroup
from fsa_train.lattice.lattice import Lattice

# The name of the lattice file that `decode` writes, for each value of --lattice-format.
LATTICE_FILES = {
    "native": "lattices.safetensors",
    "kaldi": "lattices.lat.gz",
    "slf": "lattices.slf.gz",
}

_LATTICE_FILE_PATTERNS = ("*.slf", "*.slf.gz", "*.lat", "*.lat.gz", "*.htk", "lat.*.gz")
_SCORES_BATCH_SIZE = 16  # The number of utterances in a batch that is read from an .npz file.


def read_labels(path: Path | None) -> dict[str, str] | None:
    """Read a table of `ID VALUE` lines, such as `text` or `utt2spk`. Return None if `path` is."""
    if path is None:
        return None
    return {utterance_id: value for utterance_id, (_, value) in read_table(path).items()}


def read_graph(path: Path, lang: Lang) -> Fsa:
    """Load a decoding graph, or compile one from an ARPA model.

    Args:
        path: A graph that fsa-train (.safetensors) or icefall (.pt) stored. A file with any other
            extension is read as an ARPA model.
        lang: The Lang that compiles an ARPA model, and that supplies the word symbols of a stored
            graph that has none.

    Raises:
        InputError: If the file has several graphs, or its graph has no `aux_labels`.
    """
    if path.name.removesuffix(".gz").endswith((".pt", ".safetensors")):
        graph = Fsa.load(path)
        if graph.aux_labels is None or len(graph) != 1:
            raise InputError(f"{path}: expected one graph, with word ids in its aux_labels")
        return graph.replace(word_symbols=graph.word_symbols or lang.words)
    unknown_cost = DEFAULT_UNKNOWN_COST if lang.lexicon.is_open_vocabulary else None
    return lang.decoding_graph(path, unknown_cost)


def read_scores(
    path: Path,
    num_classes: int,
    device: torch.device,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> tuple[Iterator[ScoredBatch], int]:
    """Open a file of scores that another system computed.

    Args:
        path: An .npz file with a (T, C) matrix of log-probabilities for each utterance id.
        num_classes: The expected number of columns, C.
        device: The device to put the scores on.
        process_group: The ranks that the batches are divided among.

    Returns:
        A lazy iterator over this rank's batches, and the number of utterances in the whole file.

    Raises:
        InputError: If the file is not an .npz file, or is empty. The iterator raises it for a
            matrix that is damaged, or has the wrong shape or dtype.
    """
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path}: missing or damaged, or not an .npz file")
    archive = np.load(path, allow_pickle=False)
    if not archive.files:
        raise InputError(f"{path}: the file contains no score matrices")

    def read_matrix(utterance_id: str) -> torch.Tensor:
        try:
            matrix = archive[utterance_id]
        except (ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: cannot read {utterance_id}: {error}") from None
        if matrix.ndim != 2 or matrix.shape[1] != num_classes or matrix.dtype.kind != "f":
            raise InputError(
                f"{path}: {utterance_id} is {matrix.dtype} of shape {matrix.shape}; expected "
                f"log-probabilities of shape (frames, {num_classes})"
            )
        return torch.from_numpy(matrix.astype(np.float32))

    def read_batches() -> Iterator[ScoredBatch]:
        # Sorting by size puts utterances of similar length together, which minimizes padding.
        entries = sorted(archive.zip.infolist(), key=lambda entry: entry.file_size)
        entry_batches = list(itertools.batched(entries, _SCORES_BATCH_SIZE))
        for entry_batch in process_group.shard_items(entry_batches):
            utterance_ids = [entry.filename.removesuffix(".npy") for entry in entry_batch]
            matrices = [read_matrix(utterance_id) for utterance_id in utterance_ids]
            scores = pad_sequence(matrices, batch_first=True).to(device)
            yield utterance_ids, scores, torch.tensor([len(matrix) for matrix in matrices])

    return read_batches(), len(archive.files)


def read_lattices(paths: Sequence[Path], words_path: Path | None, frame_shift: float) -> Lattice:
    """Read lattices in any supported format into one stack.

    Args:
        paths: Lattice files, or directories that contain them. From a directory that `decode` or a
            run wrote, only that command's lattice file is read.
        words_path: The symbol table for the word ids of Kaldi lattices. By default, it is the
            `words.txt` in the directory of each file, if there is one.
        frame_shift: The duration of a frame in seconds, for files that do not store it.

    Raises:
        InputError: If a directory has no lattice file, or its results are incomplete.
    """
    files = []
    for path in paths:
        matches = _find_decoded_lattices(path)[:1] or sorted(
            file for pattern in _LATTICE_FILE_PATTERNS for file in path.glob(pattern)
        )
        if path.is_dir() and not matches:
            raise InputError(
                f"{path}: the directory has no file named "
                f"{format_name_list(_LATTICE_FILE_PATTERNS)}"
            )
        files += matches or [path]
    return Lattice.stack(
        Lattice.load(
            file,
            words_path or find_sibling_file(file, "words.txt"),
            frame_shift,
            per_lm_weight=True,
        )
        for file in files
    )


def _find_decoded_lattices(directory: Path) -> list[Path]:
    """Return the `LATTICE_FILES` that exist and, if there is an output record, are in it."""
    names = list(LATTICE_FILES.values())
    groups = OutputDirectory(directory).groups
    if group := groups.get("decode") or groups.get("test"):
        if group.input_hash is None:
            raise InputError(f"{directory}: its results are incomplete; repeat the command")
        recorded_names = {name.partition("/")[0] for name in group.hashes}
        names = [name for name in names if name in recorded_names]
    return [directory / name for name in names if (directory / name).exists()]


def find_sibling_file(path: Path, name: str) -> Path | None:
    """Return the file `name` in the directory `path` or next to the file `path`, if it exists."""
    directory = path if path.is_dir() else path.parent
    return directory / name if (directory / name).is_file() else None
