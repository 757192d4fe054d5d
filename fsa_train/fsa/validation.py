"""The invariants of a well-formed `Fsa`. Kernels check no bounds, so they rely on these."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.fsa.protocol import FsaLike
from fsa_train.fsa.ragged import Ragged

MAX_STATES = 100_000_000


def validate_fsa(
    fsa: FsaLike, describe_arc: Callable[[int], str] = "arc {}".format
) -> list[Tensor]:
    """Check the shapes, states, labels, scores and arc order of an FSA or a stack.

    Args:
        fsa: The graphs to check, on any device.
        describe_arc: Names the arc with a given index in error messages, as in "line 3".

    Returns:
        The `src`, `dst`, `labels` and `scores` (A,) that were checked, detached and on the CPU.

    Raises:
        InputError: An invariant is violated. The message describes the first arc that does so.
    """
    validate_shapes(fsa)
    host_columns = [column.detach().cpu() for column in (fsa.src, fsa.dst, fsa.labels, fsa.scores)]
    src, dst, labels = (column.numpy() for column in host_columns[:3])
    scores = host_columns[3]
    arc_counts = np.diff(fsa.arc_offsets)
    final_states = np.repeat(fsa.num_states - 1, arc_counts)
    # Numbered across the whole stack, the source states must never decrease.
    global_src = src + np.repeat(np.cumsum(fsa.num_states) - fsa.num_states, arc_counts)
    violations_by_rule = {
        "its states must lie between 0 and the final state": (
            (src < 0) | (dst < 0) | (dst > final_states)
        ),
        "no arc may leave the final state, which is the last": src >= final_states,
        "labels must be -1 or more": labels < -1,
        "an arc labelled -1 must enter the final state": (labels == -1) & (dst != final_states),
        "an arc into the final state must be labelled -1": (labels != -1) & (dst == final_states),
        "its score is NaN or +inf": ~(scores < torch.inf).numpy(),
        "arcs must be sorted by source state": np.diff(global_src, prepend=0) < 0,
    }
    for rule, is_violated in violations_by_rule.items():
        if is_violated.any():
            arc = int(is_violated.argmax())
            raise InputError(
                f"malformed graph: {describe_arc(arc)} ({src[arc]} -> {dst[arc]}, "
                f"label {labels[arc]}; final state {final_states[arc]}): {rule}"
            )
    return host_columns


def validate_shapes(fsa: FsaLike) -> None:
    """Check the offsets, shapes, devices and dtypes of an FSA or a stack, but not its arcs.

    Raises:
        InputError: A field or an attribute is inconsistent with the others.
    """
    arc_offsets = fsa.arc_offsets
    num_graphs = len(fsa.num_states)
    if (
        arc_offsets.shape != (num_graphs + 1,)
        or arc_offsets[0] != 0
        or (np.diff(arc_offsets) < 0).any()
    ):
        raise InputError(
            f"malformed graph: arc_offsets must be {num_graphs + 1} non-decreasing values that "
            f"start at 0, not {arc_offsets}"
        )
    is_out_of_range = (fsa.num_states < 2) | (fsa.num_states > MAX_STATES)
    if is_out_of_range.any():
        raise InputError(
            f"malformed graph: it must have between 2 and {MAX_STATES:,} states, not "
            f"{fsa.num_states[is_out_of_range][0]:,}"
        )
    num_arcs = int(arc_offsets[-1])
    device = fsa.scores.device
    integer_columns = {"src": fsa.src, "dst": fsa.dst, "labels": fsa.labels}
    for name, column in {**integer_columns, "scores": fsa.scores, **fsa.attributes}.items():
        if isinstance(column, Ragged):
            _validate_row_splits(name, column)
            values = column.values
            shape: tuple[int, ...] = (len(column),)
        else:
            values = column
            shape = tuple(column.shape)
        if shape[:1] != (num_arcs,) or (len(shape) > 1 and name not in fsa.attributes):
            raise InputError(f"malformed graph: {name} has shape {shape}, for {num_arcs} arcs")
        if values.device != device:
            raise InputError(f"the graph has {name} on {values.device}, but scores on {device}")
        if name in integer_columns and values.dtype not in (torch.int32, torch.int64):
            raise InputError(f"malformed graph: {name} must hold integers, not {values.dtype}")
    if not fsa.scores.is_floating_point():
        raise InputError(f"malformed graph: scores must be floating point, not {fsa.scores.dtype}")


def _validate_row_splits(name: str, column: Ragged) -> None:
    row_splits = column.offsets.cpu().numpy()
    value_count = len(column.values)
    endpoints = [*row_splits[:1], *row_splits[-1:]]
    if endpoints != [0, value_count] or (row_splits[1:] < row_splits[:-1]).any():
        raise InputError(
            f"malformed graph: {name}.offsets must run from 0 to len({name}.values) = "
            f"{value_count} without decreasing, not {row_splits}"
        )
