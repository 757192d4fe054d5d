"""The view of an `Fsa` that the modules which implement its methods work on.

`Fsa` imports validation, formatting, serialization and drawing, so they cannot import it back.
"""

from typing import Protocol

import numpy as np
from torch import Tensor

from fsa_train.fsa.ragged import Ragged
from fsa_train.fsa.symbols import SymbolTable

# One value, or one row of values, for each arc.
type Column = Tensor | Ragged


class FsaLike(Protocol):
    """The fields of an `Fsa`, which documents them."""

    src: Tensor
    dst: Tensor
    labels: Tensor
    scores: Tensor
    arc_offsets: np.ndarray
    num_states: np.ndarray
    attributes: dict[str, Column]
    label_symbols: SymbolTable | None
    word_symbols: SymbolTable | None
    stacked: bool

    @property
    def aux_labels(self) -> Column | None: ...
