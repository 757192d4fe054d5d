"""Weighted finite-state automata (FSAs) in k2's representation, single or stacked into a batch."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsa_train.common import storage
from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike
from fsa_train.fsa import drawing, serialization, storage_keys, text_formats
from fsa_train.fsa.columns import cast_to_int32, concatenate_fields, make_column
from fsa_train.fsa.k2_files import read_k2_file
from fsa_train.fsa.protocol import Column
from fsa_train.fsa.ragged import Ragged, compute_host_row_splits, make_row_gatherer
from fsa_train.fsa.symbols import SymbolTable
from fsa_train.fsa.validation import validate_fsa, validate_shapes

type ArrayLike = Tensor | np.ndarray | Sequence[Any]

# A `k2.Fsa` is converted at every call, so the `Fsa.cache` of its conversions is kept here.
_K2_CACHES = weakref.WeakKeyDictionary[Any, dict[str, Any]]()


@dataclass(eq=False, repr=False, slots=True)
class Fsa:
    """One weighted FSA, or a stack (batch) of G FSAs, with A arcs in total.

    As in k2, state 0 is the start state and the last state is the final state. Exactly the arcs
    that enter the final state, the final arcs, have the label -1. The arcs of each FSA are sorted
    by source state. `len(fsa)` is G, and a stack can be indexed and iterated over.

    Attributes:
        src: (A,) int32, the source state of each arc. States are numbered within each FSA.
        dst: (A,) int32, the destination state of each arc.
        labels: (A,) int32, the input label of each arc.
        scores: (A,) floating point, the score of each arc: a log-probability, not a cost.
        arc_offsets: (G + 1,) numpy int64. FSA g has the arcs `arc_offsets[g]:arc_offsets[g + 1]`.
        num_states: (G,) numpy int64, the number of states of each FSA, including the final state.
        attributes: Further per-arc values by name, each a tensor (A, ...) or a `Ragged` of A rows.
            `fsa.NAME` reads or sets one. Operations propagate attributes with their arcs.
        label_symbols: The symbols of `labels`, or None.
        word_symbols: The symbols of `aux_labels`, or None.
        stacked: Whether this is a stack (k2's FsaVec), even if it holds only one FSA.
        cache: Tables that the engine derives from the graph. They are internal, and not saved.
    """

    src: Tensor
    dst: Tensor
    labels: Tensor
    scores: Tensor
    arc_offsets: np.ndarray
    num_states: np.ndarray
    attributes: dict[str, Column] = field(default_factory=dict)
    label_symbols: SymbolTable | None = None
    word_symbols: SymbolTable | None = None
    stacked: bool = False
    cache: dict[str, Any] = field(default_factory=dict, init=False)

    @staticmethod
    def from_arcs(
        src: ArrayLike,
        dst: ArrayLike,
        labels: ArrayLike,
        scores: ArrayLike | None = None,
        **attributes: ArrayLike | Ragged,
    ) -> "Fsa":
        """Build one FSA from arcs in any order. Gradients reach the given tensors.

        Args:
            src: (A,) source states. The arcs are sorted stably by them.
            dst: (A,) destination states. The highest state is the final state.
            labels: (A,) input labels, with -1 on the arcs that enter the final state.
            scores: (A,) log-probabilities. The default is zeros.
            **attributes: (A, ...) per-arc values, such as `aux_labels`. A list of lists is ragged.

        Raises:
            InputError: The arcs do not form a valid FSA.
        """
        return _build_fsa(src, dst, labels, scores, attributes, "arc {}".format)

    @staticmethod
    def from_str(text: str, acceptor: bool | None = None) -> "Fsa":
        """Parse one FSA in k2's text format.

        Args:
            text: A line `SRC DST LABEL [AUX_LABEL...] [SCORE]` for each arc, then a line with the
                final state. A ragged aux label is written as `[ 3 4 ]`.
            acceptor: Whether the arcs have no aux labels. By default, as in k2, four fields end in
                a score and five fields mean a transducer.

        Raises:
            InputError: The text is malformed. The message gives the line number.
        """
        return _build_parsed_fsa(text_formats.parse_k2(text, acceptor))

    @staticmethod
    def from_openfst(text: str, label_offset: int = 0, acceptor: bool | None = None) -> "Fsa":
        """Parse one FSA in OpenFst's text format. Scores are the negated costs.

        Args:
            text: The output of `fstprint`, with integer labels. Final weights become final arcs.
            label_offset: Added to each input label; -1 converts Kaldi's labels to classes. With a
                nonzero offset, an input epsilon may only enter a final state that no arc leaves.
            acceptor: Whether the arcs have no output labels. It is inferred by default, but must
                be given if every arc consists of four integers.

        Raises:
            InputError: The text is malformed. The message gives the line number.
        """
        return _build_parsed_fsa(text_formats.parse_openfst(text, label_offset, acceptor))

    def to_str(self) -> str:
        """Return a single FSA in k2's text format, with its aux labels but no other attributes."""
        return text_formats.format_k2(self.require_single())

    def to_openfst(self, label_offset: int = 0) -> str:
        """Return a single FSA in OpenFst's text format, as a transducer with costs.

        Args:
            label_offset: Added to each input label; 1 converts classes to Kaldi's labels.

        Raises:
            InputError: `label_offset` is negative, or an arc has more than one word.
        """
        return text_formats.format_openfst(self.require_single(), label_offset)

    @staticmethod
    def from_k2(k2_fsa: Any) -> "Fsa":
        """Convert a `k2.Fsa` or FsaVec, keeping tensor attributes, symbol tables and gradients."""
        from fsa_train.fsa.k2_conversion import convert_from_k2  # k2 is optional.

        return from_parts(*convert_from_k2(k2_fsa))

    def to_k2(self) -> Any:
        """Convert to a `k2.Fsa` with float32 scores, keeping attributes, symbols and gradients."""
        from fsa_train.fsa.k2_conversion import convert_to_k2  # k2 is optional.

        return convert_to_k2(*self.to_parts())

    @staticmethod
    def load(path: PathLike) -> "Fsa":
        """Read an FSA or a stack onto the CPU.

        Args:
            path: A file that `save` wrote or, if its name ends in `.pt`, one that k2 or icefall
                saved. Reading the latter does not need k2, and runs no pickled code.

        Raises:
            InputError: The file is missing or damaged, or does not hold a valid graph.
        """
        if Path(path).suffix == ".pt":
            tensors, header = read_k2_file(path)
        else:
            tensors, header = storage.load_tensors(path, storage_keys.FILE_KIND)
        try:
            return from_parts(tensors, header)
        except (InputError, KeyError) as error:
            raise InputError(f"{path}: {error}") from None

    def save(self, path: PathLike) -> None:
        """Write arcs, attributes and symbols as safetensors, gzipped if `path` ends in `.gz`."""
        storage.save_tensors(path, storage_keys.FILE_KIND, *self.to_parts())

    def to_parts(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the serialized form: a dictionary of tensors, and a header that JSON can hold."""
        return serialization.serialize_fields(self)

    @staticmethod
    def stack(fsas: Iterable["Fsa"]) -> "Fsa":
        """Concatenate FSAs, or stacks of them, into one stack, like `k2.create_fsa_vec`.

        Args:
            fsas: At least one `Fsa` or `k2.Fsa`, all on one device and with the same attribute
                names. Their symbol tables must be prefixes of the longest, which the stack keeps.

        Raises:
            InputError: `fsas` does not meet those conditions.
        """
        return Fsa(**concatenate_fields([as_fsa(fsa) for fsa in fsas]))

    def __len__(self) -> int:
        """Return the number of FSAs, G."""
        return len(self.num_states)

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> "Fsa":
        """Return one FSA for an integer, or a stack for a slice or a sequence of indices."""
        selection = np.arange(len(self))[index.tolist() if isinstance(index, Tensor) else index]
        fsa_indices = np.atleast_1d(selection)
        arc_starts = self.arc_offsets[fsa_indices]
        arc_counts = self.arc_offsets[fsa_indices + 1] - arc_starts
        arc_offsets = compute_host_row_splits(arc_counts)
        arc_map = np.repeat(arc_starts - arc_offsets[:-1], arc_counts) + np.arange(arc_offsets[-1])
        return self.take_arcs(torch.from_numpy(arc_map)).replace(
            arc_offsets=arc_offsets,
            num_states=self.num_states[fsa_indices],
            stacked=np.ndim(selection) > 0,
        )

    def __iter__(self) -> Iterator["Fsa"]:
        """Iterate over the FSAs of the stack."""
        return (self[index] for index in range(len(self)))

    def get_arc_arrays(self) -> tuple[np.ndarray, ...]:
        """Return `src`, `dst`, `labels` and `scores` (A,) as numpy views of an Fsa on the CPU."""
        return self.src.numpy(), self.dst.numpy(), self.labels.numpy(), self.scores.numpy()

    def require_single(self) -> "Fsa":
        """Return this object if it holds exactly one FSA, and raise an `InputError` otherwise."""
        if len(self) != 1:
            raise InputError(f"expected one graph, not a stack of {len(self)}: index it first")
        return self

    def to(self, device: torch.device | str) -> "Fsa":
        """Return a copy with its tensors on `device`, or this object if they are already there."""
        # Allocating a tensor resolves a name such as "cuda" to a device with an index.
        if self.scores.new_empty(0, device=device).device == self.device:
            return self
        return self._map_columns(lambda column: column.to(device))

    def take_arcs(self, arc_map: Tensor) -> "Fsa":
        """Return a copy with N selected arcs and their attributes.

        The result is not validated. The caller must update its states and `arc_offsets`.

        Args:
            arc_map: (N,) arc indices. The index -1 gives zeros, and empty ragged rows.
        """
        return self._map_columns(make_row_gatherer(arc_map.to(self.device)))

    def _map_columns(self, transform: Callable[[Any], Any]) -> "Fsa":
        return self.replace(
            src=transform(self.src),
            dst=transform(self.dst),
            labels=transform(self.labels),
            scores=transform(self.scores),
            attributes={name: transform(column) for name, column in self.attributes.items()},
        )

    def replace(self, **changes: Any) -> "Fsa":
        """Return a copy with new values for some fields, as in `fsa.replace(scores=scores)`.

        The copy shares the other tensors, but has its own `attributes` dictionary and `cache`.
        """
        return dataclasses.replace(self, **{"attributes": dict(self.attributes), **changes})

    @property
    def device(self) -> torch.device:
        """The device of the arc tensors and the attributes."""
        return self.scores.device

    @property
    def num_arcs(self) -> int:
        """The number of arcs, A, in all the FSAs together."""
        return len(self.src)

    @property
    def aux_labels(self) -> Column | None:
        """The output labels (words): a tensor (A,), a `Ragged`, or None for an acceptor."""
        return self.attributes.get("aux_labels")

    @aux_labels.setter
    def aux_labels(self, words: Column) -> None:
        # Only type checkers use this setter: `__setattr__` intercepts the assignment.
        self.attributes["aux_labels"] = words

    def get_arc_words(self) -> Ragged:
        """Return A rows with each arc's word ids, without 0 and -1. An acceptor's are empty."""
        words = torch.zeros_like(self.src) if self.aux_labels is None else self.aux_labels
        return words.remove_epsilons() if isinstance(words, Ragged) else Ragged.from_words(words)

    def __getattr__(self, name: str) -> Any:
        # `attributes` itself is still unset while the object is being copied or unpickled.
        if name == "attributes" or name not in self.attributes:
            raise AttributeError(f"this Fsa has no attribute {name!r}")
        return self.attributes[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dataclass_fields__:
            object.__setattr__(self, name, value)
        else:
            self.attributes[name] = make_column(value, self.device)

    def __getstate__(self) -> Any:
        # The cache may hold GPU tensors, which a DataLoader worker must not receive, and numpy
        # views, which would dangle once pickling has moved their tensors to shared memory.
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return None, values | {"cache": {}}

    def draw(self) -> str:
        """Return an SVG drawing, with arcs captioned `label:words/score`. Notebooks display it.

        Raises:
            InputError: There are more than 600 arcs or 600 states in total.
        """
        return drawing.draw_fsas(self)

    def _repr_svg_(self) -> str | None:
        return self.draw() if drawing.can_draw(self) else None

    def __repr__(self) -> str:
        stack_size = f"{len(self)} graphs, " if self.stacked else ""
        names = "".join(f", {name}" for name in self.attributes)
        return f"Fsa({stack_size}{self.num_states.sum()} states, {self.num_arcs} arcs{names})"


def as_fsa(graph: Any) -> Fsa:
    """Return an `Fsa` unchanged, convert a `k2.Fsa`, and raise an `InputError` for other types."""
    if isinstance(graph, Fsa):
        return graph
    if type(graph).__module__.startswith("k2."):
        fsa = Fsa.from_k2(graph)
        fsa.cache = _K2_CACHES.setdefault(graph, {})
        return fsa
    raise InputError(f"expected an Fsa or a k2.Fsa, not {type(graph).__name__}")


def from_parts(tensors: dict[str, Tensor], header: dict[str, Any]) -> Fsa:
    """Build and validate the `Fsa` whose `to_parts` gave `tensors` and `header`.

    Raises:
        InputError: The tensors do not form a valid FSA or stack.
        KeyError: A required tensor or header entry is missing.
    """
    fsa = Fsa(**serialization.deserialize_fields(tensors, header))
    validate_fsa(fsa)
    return fsa


def _build_fsa(
    src: ArrayLike,
    dst: ArrayLike,
    labels: ArrayLike,
    scores: ArrayLike | None,
    attributes: dict[str, Any],
    describe_arc: Callable[[int], str],
    num_states: int | None = None,
) -> Fsa:
    """Convert, sort and validate arcs. `describe_arc` names an arc by its index before sorting."""
    src, dst, labels = (cast_to_int32(torch.as_tensor(column)) for column in (src, dst, labels))
    scores = torch.zeros_like(src) if scores is None else torch.as_tensor(scores)
    scores = scores if scores.is_floating_point() else scores.float()
    if num_states is None:
        max_state = max((int(column.max()) for column in (src, dst) if column.numel()), default=0)
        if src.numel() and not (labels == -1).any():
            raise InputError("malformed graph: no arc labelled -1 enters a final state")
        num_states = max(max_state + 1, 2)
    columns = {name: make_column(values, scores.device) for name, values in attributes.items()}
    fsa = Fsa(src, dst, labels, scores, np.array([0, src.numel()]), np.array([num_states]), columns)
    if src.ndim == 1 and (src.diff() < 0).any():
        validate_shapes(fsa)
        arc_map = src.argsort(stable=True)
        fsa = fsa.take_arcs(arc_map)
        validate_fsa(fsa, lambda arc_index: describe_arc(int(arc_map[arc_index])))
    else:
        validate_fsa(fsa, describe_arc)
    return fsa


def _build_parsed_fsa(arcs: text_formats.ParsedArcs) -> Fsa:
    return _build_fsa(
        arcs.src,
        arcs.dst,
        arcs.labels,
        arcs.scores,
        arcs.make_attributes(),
        describe_arc=lambda arc_index: f"line {arcs.line_numbers[arc_index]}",
        num_states=arcs.num_states,
    )
