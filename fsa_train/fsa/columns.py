"""Creating and concatenating the columns of an `Fsa`. A column has one entry for each arc."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.fsa.protocol import Column, FsaLike
from fsa_train.fsa.ragged import Ragged, compute_host_row_splits
from fsa_train.fsa.symbols import SymbolTable


def make_column(values: Any, device: torch.device) -> Column:
    """Convert the values of an attribute to a column.

    A tensor or a `Ragged` is returned unchanged, and a list of lists becomes a `Ragged` on
    `device`. Any other array or sequence becomes a tensor on `device`, with int64 cast to int32.
    """
    if isinstance(values, Tensor | Ragged):
        return values
    if isinstance(values, list | tuple) and values and isinstance(values[0], list | tuple):
        return Ragged.from_lists(values).to(device)
    column = torch.as_tensor(values, device=device)
    return cast_to_int32(column) if column.dtype == torch.int64 or not len(column) else column


def cast_to_int32(values: Tensor) -> Tensor:
    """Return `values` as int32, or raise an `InputError` if the cast would change any of them."""
    integers = values.int()
    if not torch.equal(integers, values):
        raise InputError(
            "malformed graph: states and labels must be integers of at most 32 bits, not "
            f"{values[integers != values][0].item()}"
        )
    return integers


def concatenate_fields(fsas: Sequence[FsaLike]) -> dict[str, Any]:
    """Return the keyword arguments that construct the stack of `fsas`.

    Raises:
        InputError: `fsas` is empty, or its items differ in device, in the names of their
            attributes or in their symbol tables.
    """
    if not fsas:
        raise InputError("fsas is empty: a stack needs at least one graph")
    devices = {str(fsa.scores.device) for fsa in fsas}
    if len(devices) > 1:
        raise InputError(f"the graphs are on different devices: {', '.join(sorted(devices))}")
    arc_counts = np.concatenate([np.diff(fsa.arc_offsets) for fsa in fsas])
    attribute_names = dict.fromkeys(name for fsa in fsas for name in fsa.attributes)
    return {
        "label_symbols": _find_common_symbol_table(fsas, "label_symbols"),
        "word_symbols": _find_common_symbol_table(fsas, "word_symbols"),
        "src": torch.cat([fsa.src for fsa in fsas]),
        "dst": torch.cat([fsa.dst for fsa in fsas]),
        "labels": torch.cat([fsa.labels for fsa in fsas]),
        "scores": torch.cat([fsa.scores for fsa in fsas]),
        "arc_offsets": compute_host_row_splits(arc_counts),
        "num_states": np.concatenate([fsa.num_states for fsa in fsas]),
        "attributes": {name: _concatenate_attribute(fsas, name) for name in attribute_names},
        "stacked": True,
    }


def _concatenate_attribute(fsas: Sequence[FsaLike], name: str) -> Column:
    """Concatenate one attribute. The result is ragged if the attribute is ragged in any FSA."""
    if any(name not in fsa.attributes for fsa in fsas):
        raise InputError(f"cannot stack graphs when only some of them have {name}")
    columns: list[Any] = [fsa.attributes[name] for fsa in fsas]
    if not any(isinstance(column, Ragged) for column in columns):
        return torch.cat(columns)
    return Ragged.concat(
        [column if isinstance(column, Ragged) else Ragged.from_words(column) for column in columns]
    )


def _find_common_symbol_table(fsas: Sequence[FsaLike], field_name: str) -> SymbolTable | None:
    """Return the longest table in the field `field_name`. Each other must be a prefix of it."""
    tables = {getattr(fsa, field_name) for fsa in fsas} - {None}
    if not tables:
        return None
    longest_table = max(tables, key=len)
    for table in tables - {longest_table}:
        if list(table) != list(longest_table)[: len(table)]:
            raise InputError(f"cannot stack graphs whose {field_name} differ")
    return longest_table
