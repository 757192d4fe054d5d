"""Keeps `scores` equal to `acoustic_scores + graph_scores` when a user edits one of the three.

A column is a tensor with one value for each arc. The score parts are `acoustic_scores` and
`graph_scores`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.validation import validate_fsa, validate_shapes
from fsa_train.jit.decorators import compile_kernel
from fsa_train.lattice.scales import Scales, store_lm_scores

_SCORE_PARTS = ("acoustic_scores", "graph_scores")
SCORE_COLUMNS = ("scores", *_SCORE_PARTS)
_STATE_COLUMNS = ("src", "dst")
_INTEGER_DTYPES_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprint:
    """Detects whether a column was replaced or modified in place.

    Autograd's version counter records in-place operations, but not writes through `.data` or
    numpy. With `has_checksum`, a checksum of the values' bits detects those.
    """

    def __init__(self, column: Tensor, has_checksum: bool = True) -> None:
        self._column = column
        self._metadata = _get_metadata(column)
        self._bits: Tensor | np.ndarray | None = None
        if has_checksum:
            bits = column.detach().view(_INTEGER_DTYPES_BY_SIZE[column.element_size()])
            self._bits = bits.numpy() if bits.is_cpu else bits
            self._checksum = _compute_checksum(self._bits)

    def is_unchanged(self, column: Tensor | None) -> bool:
        """Return whether `column` is the fingerprinted tensor, and has not been modified."""
        return (
            column is self._column
            and _get_metadata(self._column) == self._metadata
            and (self._bits is None or bool(_compute_checksum(self._bits) == self._checksum))
        )


def _compute_checksum(bits: Tensor | np.ndarray) -> Tensor | int:
    return bits.sum() if isinstance(bits, Tensor) else _sum_integers(bits)


@compile_kernel
def _sum_integers(values: np.ndarray) -> int:
    """Return the sum of `values` (N,).

    This is several times faster than numpy's or torch's sum, which convert to int64 first.
    """
    total = 0
    for index in range(len(values)):
        total += values[index]
    return total


def _get_metadata(column: Tensor) -> tuple[int, bool, int]:
    version = 0 if column.is_inference() else column._version  # Inference tensors have no counter.
    return version, column.requires_grad, column.data_ptr()


class ScoreTracker:
    """Propagates an edit of one score column of `fsa` to the others, in place.

    An edit of `scores` updates `graph_scores`, and an edit of either part updates `scores`. If both
    kinds were made, `scores` keeps its value. An edit of `src` or `dst` clears `fsa.cache`.
    """

    def __init__(self, fsa: Fsa, scales: Sequence[Scales]) -> None:
        self._fsa = fsa
        self._scales = scales
        if self._has_parts():
            with torch.no_grad():
                difference = fsa.scores - (fsa.acoustic_scores + fsa.graph_scores)
            if difference.nan_to_num_().count_nonzero():
                self._update_parts()
        self._record_fingerprints()

    def propagate_edits(self) -> None:
        """Propagate the edits that were made since the last call."""
        fsa = self._fsa
        edited_names = {
            name
            for name, fingerprint in self._fingerprints.items()
            if not fingerprint.is_unchanged(getattr(fsa, name, None))
        }
        if not edited_names:
            return
        validate_shapes(fsa)
        if not edited_names.isdisjoint(_STATE_COLUMNS):
            validate_fsa(fsa)
            fsa.cache.clear()
        if self._has_parts():
            if "scores" in edited_names:
                self._update_parts()
            elif not edited_names.isdisjoint(_SCORE_PARTS):
                fsa.scores = fsa.acoustic_scores + fsa.graph_scores
        self._record_fingerprints()

    def _has_parts(self) -> bool:
        return all(name in self._fsa.attributes for name in _SCORE_PARTS)

    def _record_fingerprints(self) -> None:
        names = (*_STATE_COLUMNS, *SCORE_COLUMNS) if self._has_parts() else _STATE_COLUMNS
        self._fingerprints = {
            name: Fingerprint(getattr(self._fsa, name), has_checksum=name in SCORE_COLUMNS)
            for name in names
        }

    def _update_parts(self) -> None:
        fsa = self._fsa
        store_lm_scores(fsa, self._scales)
        # No graph score can compensate for an acoustic score that is not finite.
        fsa.acoustic_scores = fsa.acoustic_scores.where(fsa.acoustic_scores.isfinite(), 0)
        fsa.graph_scores = fsa.scores - fsa.acoustic_scores
