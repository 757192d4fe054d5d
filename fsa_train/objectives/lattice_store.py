"""The storage on disk of the fixed lattices that objectives build, with one file per utterance."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from fsa_train.common import storage
from fsa_train.common.errors import InputError, make_unknown_name_error
from fsa_train.common.files import PathLike
from fsa_train.fsa.fsa import Fsa, from_parts

type StoreMode = Literal["read-write", "read", "write"]

# These names are part of the format. A tensor's name is `INDEX/NAME`, for the automaton INDEX.
_FILE_KIND = "checkpoint"
_SHAPE_KEY = "shape"
_LATTICES_KEY = "lattices"
# The suffix is not `.safetensors`, which would mark a run's directory as trained.
_SUFFIX = ".lattices"


class UtteranceKey(NamedTuple):
    """The id and the transcript under which an utterance's lattices are stored."""

    id: str
    word_ids: list[int]


@dataclass(frozen=True)
class LatticeStore:
    """A directory in which the built-in objectives keep each utterance's lattices for later epochs.

    Pass it to `compile_transcripts`. The loss then rescores a batch's stored lattices instead of
    searching. If any utterance has none for its transcript and number of frames, the loss generates
    the lattices of the whole batch. Several processes can share a store.

    Attributes:
        directory: The directory, which is created when the first lattices are written.
        mode: With "write", stored lattices are ignored and replaced. With "read", none are written.
    """

    directory: PathLike
    mode: StoreMode = "read-write"

    def __post_init__(self) -> None:
        if self.mode not in (modes := get_args(StoreMode.__value__)):
            raise make_unknown_name_error("mode", self.mode, modes)

    def clear(self) -> None:
        """Delete the stored lattices, and the directory if it has no other files."""
        directory = Path(self.directory)
        for path in directory.glob(f"??/*{_SUFFIX}"):
            path.unlink()
        for path in [*directory.glob("??/"), directory]:
            with contextlib.suppress(OSError):
                path.rmdir()


@dataclass(frozen=True, eq=False)
class StoredLattices:
    """What a store had for a batch, in which N utterances had a file.

    Attributes:
        store: The store.
        keys: The keys of all the batch's utterances.
        shapes: The shape `[T, C]` of the scores of each of the N, by its index in the batch.
        stacks: The stacks of N fixed lattices, by the names that all N files have.
    """

    store: LatticeStore
    keys: list[UtteranceKey]
    shapes: dict[int, list[int]]
    stacks: dict[str, Fsa]

    @staticmethod
    def load(store: LatticeStore, keys: list[UtteranceKey]) -> "StoredLattices":
        """Read the files of the utterances `keys` that exist, unless the store's mode is "write".

        Raises:
            InputError: A file is damaged.
        """
        shapes = {}
        files = []
        for index, key in enumerate([] if store.mode == "write" else keys):
            if (path := _get_path(store, key)).exists():
                shapes[index], lattices = _read_file(path)
                files.append(lattices)
        names = [name for file in files[:1] for name in file if all(name in item for item in files)]
        stacks = {name: Fsa.stack(file[name] for file in files) for name in names}
        return StoredLattices(store, keys, shapes, stacks)

    def save(
        self, shapes: Mapping[int, list[int]], stacks: Mapping[str, Fsa], mask: Tensor
    ) -> None:
        """Write the lattices of M utterances, unless the store's mode is "read".

        Args:
            shapes: The shape `[T, C]` of the scores of each of the M, by its index in the batch.
            stacks: Stacks of M fixed lattices, by name.
            mask: (M,) true for the utterances to write.
        """
        if self.store.mode == "read":
            return
        stacks = {name: stack.to("cpu") for name, stack in stacks.items()}
        for row, (index, is_written) in enumerate(zip(shapes, mask.tolist(), strict=True)):
            if is_written:
                lattices = {name: stack[row] for name, stack in stacks.items()}
                _write_file(_get_path(self.store, self.keys[index]), shapes[index], lattices)

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> "StoredLattices":
        """Return a copy with `transform` applied to each tensor, for example to pin it."""
        stacks = {name: stack._map_columns(transform) for name, stack in self.stacks.items()}
        return dataclasses.replace(self, stacks=stacks)


def _get_path(store: LatticeStore, key: UtteranceKey) -> Path:
    """Return an utterance's file. Its name is a hash, since an id may contain any character."""
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return Path(store.directory, digest[:2], digest[2:32] + _SUFFIX)


def _write_file(path: Path, shape: Sequence[int], lattices: Mapping[str, Fsa]) -> None:
    tensors: dict[str, Tensor] = {}
    headers = {}
    for index, (name, fsa) in enumerate(lattices.items()):
        fsa_tensors, headers[name] = fsa.to_parts()
        tensors |= {f"{index}/{key}": tensor for key, tensor in fsa_tensors.items()}
    storage.save_tensors(path, _FILE_KIND, tensors, {_SHAPE_KEY: shape, _LATTICES_KEY: headers})


def _read_file(path: Path) -> tuple[list[int], dict[str, Fsa]]:
    """Return the `shape` and the `lattices` that `_write_file` stored, after validating them."""
    tensors, header = storage.load_tensors(path, _FILE_KIND)
    lattices = {}
    try:
        frame_count, class_count = header[_SHAPE_KEY]
        for index, (name, fsa_header) in enumerate(header[_LATTICES_KEY].items()):
            prefix = f"{index}/"
            fsa_tensors = {
                key.removeprefix(prefix): tensor
                for key, tensor in tensors.items()
                if key.startswith(prefix)
            }
            fsa = lattices[name] = from_parts(fsa_tensors, fsa_header).require_single()
            src, dst, labels, _ = fsa.get_arc_arrays()
            if ((dst <= src) | (labels >= class_count) | (fsa.frames.numpy() >= frame_count)).any():
                raise InputError("an arc's dst, label or frame is out of range")
    except (ValueError, InputError, KeyError, AttributeError) as error:
        raise InputError(f"{path}: damaged, or not a file of stored lattices ({error})") from None
    return [frame_count, class_count], lattices
