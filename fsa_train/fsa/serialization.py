"""The mapping between the fields of an `Fsa` and its parts, which `storage_keys` describes."""

from typing import Any

import torch
from torch import Tensor

from fsa_train.fsa import storage_keys
from fsa_train.fsa.protocol import Column, FsaLike
from fsa_train.fsa.ragged import Ragged
from fsa_train.fsa.symbols import SymbolTable


def serialize_fields(fsa: FsaLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and header of `fsa`. The tensors are shared, not copied."""
    tensors = {
        storage_keys.SRC_KEY: fsa.src,
        storage_keys.DST_KEY: fsa.dst,
        storage_keys.LABELS_KEY: fsa.labels,
        storage_keys.SCORES_KEY: fsa.scores,
        storage_keys.ARC_OFFSETS_KEY: torch.from_numpy(fsa.arc_offsets),
        storage_keys.NUM_STATES_KEY: torch.from_numpy(fsa.num_states),
    }
    for name, column in fsa.attributes.items():
        if isinstance(column, Ragged):
            tensors[storage_keys.ATTRIBUTE_OFFSETS_PREFIX + name] = column.offsets
            column = column.values
        tensors[storage_keys.ATTRIBUTE_VALUES_PREFIX + name] = column
    header: dict[str, Any] = {storage_keys.STACKED_KEY: fsa.stacked}
    if fsa.label_symbols is not None:
        header[storage_keys.LABEL_SYMBOLS_KEY] = list(fsa.label_symbols)
    if fsa.word_symbols is not None:
        header[storage_keys.WORD_SYMBOLS_KEY] = list(fsa.word_symbols)
    return tensors, header


def deserialize_fields(tensors: dict[str, Tensor], header: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments that construct the `Fsa` with these tensors and this header.

    Raises:
        KeyError: A required tensor or header entry is missing.
    """
    attributes: dict[str, Column] = {}
    for key, values in tensors.items():
        if key.startswith(storage_keys.ATTRIBUTE_VALUES_PREFIX):
            name = key.removeprefix(storage_keys.ATTRIBUTE_VALUES_PREFIX)
            offsets = tensors.get(storage_keys.ATTRIBUTE_OFFSETS_PREFIX + name)
            attributes[name] = values if offsets is None else Ragged(offsets.long(), values)
    return {
        "src": tensors[storage_keys.SRC_KEY],
        "dst": tensors[storage_keys.DST_KEY],
        "labels": tensors[storage_keys.LABELS_KEY],
        "scores": tensors[storage_keys.SCORES_KEY],
        "arc_offsets": tensors[storage_keys.ARC_OFFSETS_KEY].long().numpy(),
        "num_states": tensors[storage_keys.NUM_STATES_KEY].long().numpy(),
        "attributes": attributes,
        "label_symbols": _read_symbol_table(header, storage_keys.LABEL_SYMBOLS_KEY),
        "word_symbols": _read_symbol_table(header, storage_keys.WORD_SYMBOLS_KEY),
        "stacked": header[storage_keys.STACKED_KEY],
    }


def _read_symbol_table(header: dict[str, Any], key: str) -> SymbolTable | None:
    return SymbolTable(header[key]) if key in header else None
