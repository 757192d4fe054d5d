"""The validated arguments of an intersection, in the form that every back end takes.

A table is any data that a back end derives from a graph alone, such as its arcs sorted by
destination. A graph is shared if it is the only one, and serves every utterance of the batch.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.common.transfers import read_lengths, upload_tensor
from fsa_train.fsa.fsa import ArrayLike, Fsa
from fsa_train.fsa.validation import validate_fsa

MAX_TRELLIS_BYTES = 4 << 30  # The limit on the forward scores of one utterance.

_ARC_COLUMNS = "src", "dst", "labels", "scores"


class _TableCache:
    """A mixin that memoises tables in the instance's `cache`."""

    cache: dict[Any, Any]

    def get_table[T](self, build: Callable[..., T], *options: Any) -> T:
        """Return `build(self, *options)`, computed once for each `build` and `options`."""
        key = build, options
        if key not in self.cache:
            self.cache[key] = build(self, *options)
        return self.cache[key]


@dataclass(eq=False, repr=False, kw_only=True)
class PreparedGraphs(_TableCache, Fsa):
    """A validated private copy of an Fsa's arcs, which caches the tables derived from them.

    States and labels are int32, and scores are detached float32 or float64. Attributes are not
    copied. Later changes to the original Fsa do not affect the copy or its tables.

    Attributes:
        num_classes: One more than the highest label.
        host: The same arcs on the CPU. Its `cache` holds the host tables: tuples of CPU tensors and
            other values, which the copies of the graphs on all devices share.
        costs: (A,) float64 arc costs if an expected cost is computed with any, or else None.
    """

    num_classes: int
    host: Fsa
    costs: Tensor | None = None

    @staticmethod
    def from_arguments(fsa: Fsa) -> "PreparedGraphs":
        """Return the copy that is cached in `fsa`, making a new one if any arc has changed.

        This comparison of the arcs is the only invalidation rule for tables. torch's version
        counters would be faster, but they miss writes through `.data` and through numpy. On a GPU
        the comparison is a host read, so it is omitted for a `LazyCopy` that has no arcs yet.

        Raises:
            InputError: If `fsa` is malformed.
        """
        graphs = fsa.cache.get("graphs")
        if graphs is None or not graphs._has_same_arcs(fsa):
            graphs = fsa.cache["graphs"] = _prepare_graphs(fsa)
        return graphs

    def _has_same_arcs(self, fsa: Fsa) -> bool:
        array_pairs = [(fsa.arc_offsets, self.arc_offsets), (fsa.num_states, self.num_states)]
        if _has_deferred_arcs(fsa):
            return all(np.array_equal(new, old) for new, old in array_pairs)
        tensor_pairs = list(zip(_get_arc_columns(fsa), _get_arc_columns(self), strict=True))
        if any(new.device != old.device or new.shape != old.shape for new, old in tensor_pairs):
            return False
        if self.scores.is_cpu and fsa.scores.dtype == self.scores.dtype:
            # numpy compares several times faster than torch.
            array_pairs += [(new.numpy(), old.numpy()) for new, old in tensor_pairs]
        elif torch.cat([new != old for new, old in tensor_pairs]).any():  # Synchronises only once.
            return False
        return all(np.array_equal(new, old) for new, old in array_pairs)

    def replace(self, **changes: Any) -> Fsa:
        """Return a plain Fsa with `changes` applied, since `host` would not describe the result."""
        fsa = Fsa(self.src, self.dst, self.labels, self.scores, self.arc_offsets, self.num_states)
        return fsa.replace(**changes)

    def __getstate__(self) -> Any:
        # The host tables are pickled, so that a DataLoader worker can build them.
        _, values = super().__getstate__()
        return values, self.host.cache

    def __setstate__(self, state: Any) -> None:
        values, host_tables = state
        for name, value in values.items():
            setattr(self, name, value)
        self.host.cache = host_tables

    def get_host_table[T: tuple[Any, ...]](self, build: Callable[["PreparedGraphs"], T]) -> T:
        """Return the host table `build(self)`, computed once for each `build`."""
        key = build.__qualname__
        if key not in self.host.cache:
            self.host.cache[key] = build(self)
        return self.host.cache[key]

    def pin_memory(self) -> "PreparedGraphs":
        """Return a copy of graphs on the CPU, with the arcs and host tables in pinned memory."""
        columns = {name: getattr(self, name).pin_memory() for name in _ARC_COLUMNS}
        host = self.host.replace(**columns)
        for key, table in self.host.cache.items():
            items = (item.pin_memory() if isinstance(item, Tensor) else item for item in table)
            host.cache[key] = tuple(items)
        return dataclasses.replace(self, **columns, host=host)

    def share_host_tables_with(self, fsa: Fsa) -> None:
        """Let `fsa` use these validated arcs and their host tables, if it has the same arcs."""
        fsa.cache["graphs"] = dataclasses.replace(self)

    def with_costs(self, costs: Tensor) -> "PreparedGraphs":
        """Return these graphs with arc `costs` (A,).

        The result and its tables are reused for as long as the costs are unchanged.
        """
        costs = costs.detach().to(torch.float64, copy=True)
        graphs = self.cache.get("costs")
        if graphs is None or not torch.equal(graphs.costs, costs):
            graphs = self.cache["costs"] = dataclasses.replace(self, costs=costs)
        return graphs

    def get_host_costs(self) -> np.ndarray:
        """Return the arcs' costs (A,) on the CPU, or zeros if there are none."""
        return np.zeros(self.num_arcs) if self.costs is None else self.costs.cpu().numpy()

    @property
    def is_shared(self) -> bool:
        """Whether one graph serves every utterance of the batch."""
        return len(self.num_states) == 1


def _get_arc_columns(fsa: Fsa) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return fsa.src, fsa.dst, fsa.labels, fsa.scores.detach()


def _prepare_graphs(fsa: Fsa) -> PreparedGraphs:
    """Validate `fsa`, and copy its arcs in the dtypes that the kernels take."""
    host_columns = validate_fsa(fsa)
    dtypes = [torch.int32] * 3 + [torch.promote_types(fsa.scores.dtype, torch.float32)]
    columns = [
        column.to(dtype, copy=True)
        for column, dtype in zip(_get_arc_columns(fsa), dtypes, strict=True)
    ]
    host_columns = columns if fsa.scores.is_cpu else list(map(Tensor.to, host_columns, dtypes))
    arc_offsets = fsa.arc_offsets.copy()
    num_states = fsa.num_states.copy()
    src, dst, labels, scores = host_columns
    host = Fsa(src, dst, labels, scores, arc_offsets, num_states)
    num_classes = int(host.labels.numpy().max(initial=-1)) + 1
    src, dst, labels, scores = columns
    return PreparedGraphs(
        src, dst, labels, scores, arc_offsets, num_states, num_classes=num_classes, host=host
    )


class LazyCopy(Fsa):
    """The copy of an Fsa on another device, whose tensors are created when one is first accessed.

    Until then no caller can have edited the arcs, so the engine uses its own copy of them without
    comparing the two. The lazy copies of one graph on one device share their arcs and `cache`.

    Args:
        original: The Fsa that is copied.
        graphs: Its arcs on the other device.
        cache: The `cache` of all lazy copies of `graphs`.
    """

    def __init__(self, original: Fsa, graphs: PreparedGraphs, cache: dict[str, Any]) -> None:
        vars(self).update(_graphs=graphs, _attributes=dict(original.attributes), _has_arcs=False)
        for name in ("arc_offsets", "num_states", "label_symbols", "word_symbols", "stacked"):
            setattr(self, name, getattr(original, name))
        self.cache = cache

    def __getattr__(self, name: str) -> Any:
        # Python calls this for a field only while its slot is unset.
        if name in _ARC_COLUMNS:
            value: Any = self._get_shared_arcs()[name]
        elif name == "attributes":
            value = {key: column.to(self.device) for key, column in self._attributes.items()}
        elif name in self._attributes or _is_slot_set(self, "attributes"):
            return super().__getattr__(name)
        else:
            raise AttributeError(f"this Fsa has no attribute {name!r}")
        setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ARC_COLUMNS:  # `torch.compile` can guard on this flag, but not on a slot.
            vars(self)["_has_arcs"] = True
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fsa.__new__, (Fsa,), self.__getstate__()

    def _get_shared_arcs(self) -> dict[str, Tensor]:
        if "arcs" not in self.cache:
            with torch.inference_mode(False):  # The arcs may be used in training later.
                self.cache["arcs"] = {
                    name: getattr(self._graphs, name).clone() for name in _ARC_COLUMNS
                }
        return self.cache["arcs"]

    @property
    def has_deferred_arcs(self) -> bool:
        """Whether the arcs are still those of the engine's copy, as none was accessed or set."""
        is_accessed = "arcs" in self.cache or self._has_arcs
        return not is_accessed and self.cache.get("graphs") is self._graphs

    @property
    def device(self) -> torch.device:
        """The device of the arc tensors and the attributes."""
        return (self._graphs if self.has_deferred_arcs else self).scores.device

    def replace(self, **changes: Any) -> Fsa:
        """Return a plain Fsa with `changes` applied."""
        fields = {
            item.name: getattr(self, item.name) for item in dataclasses.fields(Fsa) if item.init
        }
        return Fsa(**fields).replace(**changes)


def _is_slot_set(fsa: Fsa, name: str) -> bool:
    try:
        object.__getattribute__(fsa, name)
    except AttributeError:
        return False
    return True


def _has_deferred_arcs(fsa: Fsa) -> bool:
    return isinstance(fsa, LazyCopy) and fsa.has_deferred_arcs


def get_differentiable_scores(fsa: Fsa) -> Tensor | None:
    """Return `fsa.scores` (A,), or None for a `LazyCopy` whose scores do not exist yet."""
    return None if _has_deferred_arcs(fsa) else fsa.scores


def copy_to_device(fsa: Fsa, device: torch.device) -> Fsa:
    """Return `fsa.to(device)`, reusing the copy and its tables while the arcs are unchanged.

    If `fsa` is on the CPU, neither this function nor an intersection with its result makes a host
    read, until the caller accesses the result's arcs.
    """
    if device == fsa.device or fsa.scores.requires_grad:
        return fsa.to(device)
    return LazyCopy(fsa, *PreparedGraphs.from_arguments(fsa).get_table(_upload_graphs, device))


@torch.inference_mode(False)  # The copy may be used in training later.
def _upload_graphs(
    graphs: PreparedGraphs, device: torch.device
) -> tuple[PreparedGraphs, dict[str, Any]]:
    """Return `graphs` on `device` with their host tables, and a `cache` for their lazy copies."""
    src, dst, labels, scores = (upload_tensor(item, device) for item in _get_arc_columns(graphs))
    copy = dataclasses.replace(graphs, src=src, dst=dst, labels=labels, scores=scores)
    return copy, {"graphs": copy}


@dataclass(eq=False)
class Dag(_TableCache):
    """The connectivity of G topologically sorted acyclic graphs, without labels or scores.

    The A arcs are sorted by source state, and each goes from a lower to a higher state number.

    Attributes:
        endpoints: The arcs' source states (A,) and destination states (A,), numbered within each
            graph as in an Fsa.
        state_offsets: (G + 1,) each graph's first state, which is its start state.
        arc_offsets: (G + 1,) each graph's first arc.
    """

    endpoints: tuple[Tensor, Tensor]
    state_offsets: np.ndarray
    arc_offsets: np.ndarray
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @functools.cached_property
    def src(self) -> Tensor:
        """(A,) int64 source states, numbered across the graphs."""
        return self._add_state_offsets(self.endpoints[0])

    @functools.cached_property
    def dst(self) -> Tensor:
        """(A,) int64 destination states, numbered across the graphs."""
        return self._add_state_offsets(self.endpoints[1])

    def _add_state_offsets(self, states: Tensor) -> Tensor:
        start_state_of_arc = self.state_offsets[:-1].repeat(np.diff(self.arc_offsets))
        return upload_tensor(start_state_of_arc, states.device).add_(states)


@dataclass(frozen=True, eq=False)
class IntersectionInputs:
    """The graphs and scores to intersect.

    An utterance is non-finite if it has NaN or +inf among its scores. Back ends never read such
    values, because its length is set to 0.

    Attributes:
        graphs: One shared graph, or one for each utterance.
        scores: (B, T, C) contiguous and detached, in float32 or float64.
        lengths: (B,) int64 frame counts, on the device of `scores`.
        max_scores: (B, T) the highest score of each frame. It is 0 in padding, and where the
            highest score is not finite.
        nonfinite_mask: (B, T) true at every frame of a non-finite utterance, except its padding.
        costs: (B, T, C) the cost of each class at each frame, in the dtype of `scores`, for the
            expectation semiring. None selects the log semiring.
    """

    graphs: PreparedGraphs
    scores: Tensor
    lengths: Tensor
    max_scores: Tensor
    nonfinite_mask: Tensor
    costs: Tensor | None = None

    @staticmethod
    def from_arguments(fsa: Fsa, scores: Tensor, lengths: ArrayLike) -> "IntersectionInputs":
        """Validate and convert the arguments of an intersection.

        Args:
            fsa: One graph for the whole batch, or a stack of B.
            scores: (B, T, C) in the log domain. Half precision is promoted to float32.
            lengths: (B,) in frames.

        Raises:
            InputError: If an argument is malformed, or the arguments do not match each other.
        """
        host_lengths = validate_lengths(scores, lengths)
        batch_size, num_frames, num_classes = scores.shape
        if fsa.device != scores.device:
            raise InputError(
                f"the graph is on {fsa.device} but the scores are on {scores.device}: "
                "move it with graph.to(scores.device)"
            )
        if len(fsa) not in (1, batch_size):
            raise InputError(
                f"got {len(fsa)} graphs for {batch_size} utterances: "
                f"pass one shared graph, or a stack of {batch_size}"
            )
        graphs = PreparedGraphs.from_arguments(fsa)
        if graphs.num_classes > num_classes:
            raise InputError(
                f"the graph has label {graphs.num_classes - 1}, but the scores have only "
                f"{num_classes} columns (classes 0 to {num_classes - 1})"
            )
        scores = scores.detach().to(torch.promote_types(scores.dtype, torch.float32)).contiguous()
        if isinstance(lengths, Tensor) and not lengths.is_cpu:
            # The validation may have read a host copy, which misses a write through `.data`.
            lengths = lengths.long().clamp(0, num_frames)
        else:
            lengths = upload_tensor(host_lengths.clone(), scores.device)
        lengths, max_scores, nonfinite_mask = _mask_nonfinite_utterances(lengths, scores.amax(2))
        return IntersectionInputs(graphs, scores, lengths, max_scores, nonfinite_mask)

    def with_costs(
        self, frame_costs: Tensor | None, arc_costs: Tensor | None
    ) -> "IntersectionInputs":
        """Return these inputs in the expectation semiring.

        Args:
            frame_costs: (B, T, C) the cost of each class at each frame, or None for zeros.
            arc_costs: (A,) the cost of each arc, or None for zeros.

        Raises:
            InputError: If either has the wrong shape or device, or `arc_costs` is not finite.
        """
        graphs = self.graphs
        if frame_costs is None:
            costs = torch.zeros_like(self.scores)
        else:
            _check_shape_and_device("frame_costs", frame_costs, self.scores)
            costs = frame_costs.detach().to(self.scores).contiguous()
        if arc_costs is not None:
            _check_shape_and_device("arc_costs", arc_costs, graphs.src)
            is_finite = arc_costs.isfinite()
            if not is_finite.all():
                arc = int((~is_finite).nonzero()[0])
                raise InputError(
                    f"arc_costs must be finite, but arc_costs[{arc}] is {arc_costs[arc].item()}"
                )
            graphs = graphs.with_costs(arc_costs)
        return dataclasses.replace(self, graphs=graphs, costs=costs)

    def select_utterances(
        self, utterance_indices: Tensor, dtype: torch.dtype
    ) -> "IntersectionInputs":
        """Return the inputs of `utterance_indices` (M,) in `dtype`. The graph must be shared."""
        return IntersectionInputs(
            graphs=self.graphs,
            scores=self.scores[utterance_indices].to(dtype),
            lengths=self.lengths[utterance_indices],
            max_scores=self.max_scores[utterance_indices].to(dtype),
            nonfinite_mask=self.nonfinite_mask[utterance_indices],
            costs=None if self.costs is None else self.costs[utterance_indices].to(dtype),
        )

    @property
    def component_count(self) -> int:
        """K, which is 1 in the log semiring and 2 (score and cost) in the expectation semiring."""
        return 1 if self.costs is None else 2


def _mask_nonfinite_utterances(lengths: Any, max_scores: Any) -> list[Tensor]:
    """Return the `lengths`, `max_scores` and `nonfinite_mask` of an `IntersectionInputs`.

    Args:
        lengths: (B,) a tensor with the number of frames of each utterance.
        max_scores: (B, T) a tensor with the highest score of each frame, including padding.
    """
    library: Any = torch
    if max_scores.is_cpu:  # On such small arrays, numpy's operations are several times faster.
        library, lengths, max_scores = np, lengths.numpy(), max_scores.numpy()
    is_frame = library.arange(max_scores.shape[1], device=max_scores.device) < lengths[:, None]
    max_scores = library.where(is_frame, max_scores, 0)
    is_finite = (max_scores < np.inf).all(1)
    max_scores = library.where(abs(max_scores) < np.inf, max_scores, 0)
    results = [lengths * is_finite, max_scores, is_frame & ~is_finite[:, None]]
    return results if library is torch else list(map(torch.from_numpy, results))


def _check_shape_and_device(name: str, tensor: Tensor, template: Tensor) -> None:
    if tensor.shape != template.shape or tensor.device != template.device:
        raise InputError(
            f"{name} must have shape {tuple(template.shape)} on {template.device}, "
            f"not {tuple(tensor.shape)} on {tensor.device}"
        )


def validate_lengths(scores: Tensor, lengths: ArrayLike) -> Tensor:
    """Check the type and shape of `scores`, and that `lengths` matches it.

    Args:
        scores: (B, T, C) floating point, with C > 0.
        lengths: (B,) integers from 0 to T, on the CPU or on the device of `scores`.

    Returns:
        (B,) the lengths as int64 on the CPU.

    Raises:
        InputError: If either argument is not as described.
    """
    if not isinstance(scores, Tensor) or not scores.is_floating_point():
        actual_dtype = getattr(scores, "dtype", "")
        raise InputError(
            f"scores must be a floating-point tensor, not {type(scores).__name__} {actual_dtype}"
        )
    if scores.ndim != 3 or scores.shape[2] == 0:
        raise InputError(f"scores must have shape (B, T, C) with C > 0, not {tuple(scores.shape)}")
    lengths = torch.as_tensor(lengths)
    if lengths.device.type != "cpu" and lengths.device != scores.device:
        raise InputError(f"lengths are on {lengths.device} but the scores are on {scores.device}")
    if lengths.shape != scores.shape[:1]:
        raise InputError(
            f"lengths have shape {tuple(lengths.shape)}, but scores of shape "
            f"{tuple(scores.shape)} need ({len(scores)},)"
        )
    if len(lengths) and (lengths.is_floating_point() or lengths.dtype == torch.bool):
        raise InputError(f"lengths must be integers, not {lengths.dtype}")
    lengths = read_lengths(lengths).long()
    for utterance, length in enumerate(lengths.tolist()):
        if not 0 <= length <= scores.shape[1]:
            raise InputError(
                f"utterance {utterance} has length {length}, "
                f"but the scores have {scores.shape[1]} frames"
            )
    return lengths


def check_trellis_size(num_frames: int, values_per_frame: int) -> None:
    """Check that the trellis of one utterance, its forward scores at every frame, fits in memory.

    Args:
        num_frames: The utterance's length.
        values_per_frame: The number of float64 values that are stored for each frame.

    Raises:
        InputError: If the trellis would exceed `MAX_TRELLIS_BYTES`.
    """
    byte_count = 8 * (num_frames + 1) * values_per_frame
    if byte_count > MAX_TRELLIS_BYTES:
        raise InputError(
            f"an exact intersection of this graph with {num_frames:,} frames needs "
            f"{byte_count / 2**30:.1f} GiB, and the limit is {MAX_TRELLIS_BYTES >> 30} GiB: "
            "use a smaller graph or shorter utterances"
        )
