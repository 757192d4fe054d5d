"""Conversion between `k2.Fsa` and the parts of an `Fsa`, which `storage_keys` describes.

Tests and benchmarks load this module with `engine/k2.py` beside an old k2, where the rest of the
package does not run. It therefore keeps to Python 3.11, and imports only torch, k2 and
`storage_keys`.
"""

from typing import Any

import k2
import torch
from torch import Tensor

from fsa_train.fsa.storage_keys import (
    ARC_OFFSETS_KEY,
    ATTRIBUTE_OFFSETS_PREFIX,
    ATTRIBUTE_VALUES_PREFIX,
    DST_KEY,
    LABEL_SYMBOLS_KEY,
    LABELS_KEY,
    NUM_STATES_KEY,
    SCORES_KEY,
    SRC_KEY,
    STACKED_KEY,
    WORD_SYMBOLS_KEY,
)

_K2_SYMBOL_TABLE_NAMES = {LABEL_SYMBOLS_KEY: "labels_sym", WORD_SYMBOLS_KEY: "aux_labels_sym"}


def convert_from_k2(k2_fsa: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and header of a `k2.Fsa`, which may be one FSA or an FsaVec.

    Scores and floating-point attributes stay differentiable.
    """
    is_stacked = k2_fsa.arcs.num_axes() == 3
    if is_stacked:
        state_offsets = k2_fsa.arcs.row_splits(1).cpu().long()
        arc_offsets = k2_fsa.arcs.row_splits(2).cpu().long()[state_offsets]
    else:
        state_offsets = torch.tensor([0, k2_fsa.arcs.dim0()])
        arc_offsets = torch.tensor([0, k2_fsa.num_arcs])
    # The columns are copied, because k2's tensors are strided views of memory that k2 writes to.
    src, dst, labels, _ = k2_fsa.arcs.values().T.contiguous().clone()
    tensors = {
        SRC_KEY: src,
        DST_KEY: dst,
        LABELS_KEY: labels,
        SCORES_KEY: k2_fsa.scores.clone(),
        ARC_OFFSETS_KEY: arc_offsets,
        # k2's empty FSA has no states, but an Fsa always has a start state and a final state.
        NUM_STATES_KEY: state_offsets.diff().clamp(min=2),
    }
    for name, column in k2_fsa.named_tensor_attr(include_scores=False):
        if isinstance(column, k2.RaggedTensor):
            tensors[ATTRIBUTE_OFFSETS_PREFIX + name] = column.shape.row_splits(1)
            tensors[ATTRIBUTE_VALUES_PREFIX + name] = column.values
        else:
            tensors[ATTRIBUTE_VALUES_PREFIX + name] = column
    header: dict[str, Any] = {STACKED_KEY: is_stacked}
    for key, k2_name in _K2_SYMBOL_TABLE_NAMES.items():
        table = getattr(k2_fsa, k2_name, None)
        if table is not None:
            ids = set(table.ids)
            header[key] = [table[id] if id in ids else str(id) for id in range(max(ids) + 1)]
    return tensors, header


def convert_to_k2(tensors: dict[str, Tensor], header: dict[str, Any]) -> Any:
    """Return the `k2.Fsa` with these tensors and this header. Its scores are float32."""
    scores = tensors[SCORES_KEY].float()
    score_bits = scores.detach().contiguous().view(torch.int32)
    integer_columns = [tensors[key].int() for key in (SRC_KEY, DST_KEY, LABELS_KEY)]
    arcs = torch.stack([*integer_columns, score_bits], 1)
    # As a tensor, an FsaVec is its size, 0, the state offsets, the arc offsets, then the arcs.
    num_states = tensors[NUM_STATES_KEY]
    preamble = torch.cat(
        [torch.tensor([len(num_states), 0, 0]), num_states.cumsum(0), tensors[ARC_OFFSETS_KEY]]
    )
    k2_fsa = k2.Fsa(torch.cat([preamble.to(arcs), arcs.flatten()]))
    if not header[STACKED_KEY]:
        k2_fsa = k2_fsa[0]
    k2_fsa.scores = scores
    for key, column in tensors.items():
        if not key.startswith(ATTRIBUTE_VALUES_PREFIX):
            continue
        name = key.removeprefix(ATTRIBUTE_VALUES_PREFIX)
        row_splits = tensors.get(ATTRIBUTE_OFFSETS_PREFIX + name)
        if row_splits is not None:
            shape = k2.ragged.create_ragged_shape2(row_splits.int(), None, len(column))
            column = k2.RaggedTensor(shape, column.contiguous())
        setattr(k2_fsa, name, column)
    for key, k2_name in _K2_SYMBOL_TABLE_NAMES.items():
        if key in header:
            lines = (f"{symbol} {id}" for id, symbol in enumerate(header[key]))
            setattr(k2_fsa, k2_name, k2.SymbolTable.from_str("\n".join(lines)))
    return k2_fsa
