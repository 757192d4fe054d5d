"""Reads graphs that k2 or icefall saved with `torch.save`, without k2 or running pickled code."""

from typing import Any

import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.common.files import PathLike
from fsa_train.fsa import storage_keys


class _RaggedTensorStub:
    """Receives the pickled state of a `k2.RaggedTensor`: (row_splits, "row_ids1", values)."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.row_splits, _, self.values = state


def read_k2_file(path: PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read a file that `torch.save(k2_fsa.as_dict(), path)` wrote.

    Returns:
        The tensors and header that `storage_keys` describes. They are not yet validated.

    Raises:
        InputError: The file is unreadable or damaged, or holds objects other than tensors.
    """
    stubs: list[Any] = [(_RaggedTensorStub, "_k2.ragged.RaggedTensor")]
    try:
        with torch.serialization.safe_globals(stubs):
            fsa_dict = torch.load(path, map_location="cpu", weights_only=True)
        arcs = fsa_dict.pop("arcs")
        is_stacked = arcs.ndim == 1
        tensors = _unpack_arcs(arcs, is_stacked)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except Exception:
        # torch.load raises many exception types. Its messages are not passed on, because they
        # suggest weights_only=False, which would run code from the file.
        raise InputError(f"{path}: damaged, or more than the tensors of a k2 graph") from None
    for name, column in fsa_dict.items():
        if isinstance(column, _RaggedTensorStub):
            tensors[storage_keys.ATTRIBUTE_OFFSETS_PREFIX + name] = column.row_splits
            column = column.values
        if isinstance(column, Tensor):
            tensors[storage_keys.ATTRIBUTE_VALUES_PREFIX + name] = column.detach()
    return tensors, {storage_keys.STACKED_KEY: is_stacked}


def _unpack_arcs(arcs: Tensor, is_stacked: bool) -> dict[str, Tensor]:
    """Split k2's int32 tensor form of an FSA, (A, 4), or of an FsaVec, which is flat."""
    if is_stacked:
        # An FsaVec is its size, 0, the state offsets, the arc offsets, then the arcs.
        num_fsas = int(arcs[0])
        state_offsets, arc_offsets, arcs = arcs[2:].tensor_split([num_fsas + 1, 2 * num_fsas + 2])
        num_states = state_offsets.diff()
    else:
        arc_offsets = torch.tensor([0, len(arcs)])
        num_states = arcs[:, :2].amax()[None] + 1 if len(arcs) else torch.zeros(1)
    src, dst, labels, score_bits = arcs.reshape(-1, 4).T.contiguous()
    return {
        storage_keys.SRC_KEY: src,
        storage_keys.DST_KEY: dst,
        storage_keys.LABELS_KEY: labels,
        storage_keys.SCORES_KEY: score_bits.view(torch.float32),
        storage_keys.ARC_OFFSETS_KEY: arc_offsets,
        # k2's empty FSA has no states, but an Fsa always has a start state and a final state.
        storage_keys.NUM_STATES_KEY: num_states.clamp(min=2),
    }
