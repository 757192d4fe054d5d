"""Ragged tensors: rows of different lengths, stored as flat values and their row splits."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fsa_train.jit.decorators import compile_kernel
from fsa_train.jit.simd import SIMD_WIDTH, load, store


def compute_row_splits(row_lengths: Tensor) -> Tensor:
    """Return (N + 1,) int64, the start of each row and the end of the last, from (N,) lengths."""
    return torch.nn.functional.pad(row_lengths.cumsum(0), (1, 0))


def compute_host_row_splits(row_lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the (N + 1,) row splits of (N,) lengths as a numpy int64 array."""
    row_splits = np.zeros(len(row_lengths) + 1, np.int64)
    row_splits[1:] = row_lengths
    return row_splits.cumsum(out=row_splits)


@dataclass(frozen=True, eq=False)
class Ragged:
    """N rows of different lengths with V values in total, like a `k2.RaggedTensor` of two axes.

    Row i is `values[offsets[i]:offsets[i + 1]]`. `len(ragged)` is N, and `ragged[rows]` selects
    rows.

    Attributes:
        offsets: (N + 1,) int64, non-decreasing from 0 to V. k2 calls these the row splits.
        values: (V,) the concatenated rows, on the same device.
    """

    offsets: Tensor
    values: Tensor

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> Self:
        """Build a `Ragged` of int32 values on the CPU from N lists of integers."""
        offsets = torch.from_numpy(compute_host_row_splits([len(row) for row in rows]))
        values = torch.tensor([value for row in rows for value in row], dtype=torch.int32)
        return cls(offsets, values)

    @classmethod
    def from_words(cls, words: Tensor) -> Self:
        """Build one row for each id in `words` (N,). Epsilon (0) and -1 give empty rows."""
        mask = words > 0
        return cls(compute_row_splits(mask), words[mask])

    @classmethod
    def from_mask(cls, values: Tensor, mask: Tensor) -> Self:
        """Build N rows of at most one value each.

        Args:
            values: (N,) the value for each row.
            mask: (N,) bool. Row i is `[values[i]]` if `mask[i]` is true, and empty otherwise.
        """
        return cls(compute_row_splits(mask), values[mask])

    @classmethod
    def concat(cls, tensors: Sequence["Ragged"]) -> Self:
        """Build a `Ragged` with the rows of all of `tensors`, in order."""
        row_lengths = torch.cat([ragged.offsets.diff() for ragged in tensors])
        values = torch.cat([ragged.values for ragged in tensors])
        return cls(compute_row_splits(row_lengths), values)

    def __len__(self) -> int:
        """Return the number of rows, N."""
        return len(self.offsets) - 1

    def __getitem__(self, rows: Tensor | slice) -> "Ragged":
        """Return the rows that a slice, an index tensor or a mask (N,) selects."""
        return self._gather_rows(torch.arange(len(self), device=self.offsets.device)[rows])

    def _gather_rows(self, row_indices: Tensor) -> "Ragged":
        """Return the rows with these indices. The index -1 gives an empty row."""
        if self.values.is_cpu and self.values.dtype == torch.int32 and self.values.ndim == 1:
            return self._gather_int32_rows(row_indices)
        starts = self.offsets[row_indices.clamp(min=0)]
        # The mask sets the length of row -1 to zero.
        row_lengths = (self.offsets[row_indices + 1] - starts) * (row_indices >= 0)
        offsets = compute_row_splits(row_lengths)
        shifts = (starts - offsets[:-1]).repeat_interleave(row_lengths)
        value_indices = shifts + torch.arange(len(shifts), device=shifts.device)
        return Ragged(offsets, self.values[value_indices])

    def _gather_int32_rows(self, row_indices: Tensor) -> "Ragged":
        # SIMD vectors hold floats. The kernel only copies values, so it preserves their bits.
        tensors = self.offsets, self.values.view(torch.float32), row_indices.long()
        try:
            offsets, values = _copy_rows(*(tensor.contiguous().numpy() for tensor in tensors))
        except IndexError as error:
            (row,) = error.args
            if row >= len(self):
                message = f"row index {row} is out of range for a Ragged with {len(self)} rows"
            else:
                message = (
                    f"offsets[{row}:{row + 2}] = {self.offsets[row : row + 2].tolist()} is not a "
                    f"valid range for len(values) = {len(self.values)}"
                )
            raise IndexError(message) from None
        return Ragged(torch.from_numpy(offsets), torch.from_numpy(values.view(np.int32)))

    def merge_rows(self, row_splits: Tensor) -> "Ragged":
        """Concatenate consecutive rows, without copying the values.

        Args:
            row_splits: (M + 1,) row indices, non-decreasing from 0 to N.

        Returns:
            M rows, where row i joins the rows `row_splits[i]:row_splits[i + 1]`.
        """
        return Ragged(self.offsets[row_splits], self.values)

    def remove_epsilons(self) -> "Ragged":
        """Return the same N rows without the values 0 (epsilon) and -1 (the final label)."""
        return Ragged.from_words(self.values).merge_rows(self.offsets)

    def sum_rows(self) -> Tensor:
        """Return (N,) the sum of each row's floating-point values.

        The sums are differentiable, and deterministic on every device.
        """
        if not len(self):
            return self.values[:0]
        return torch.segment_reduce(self.values, "sum", offsets=self.offsets, unsafe=True)

    def to(self, device: torch.device | str) -> "Ragged":
        """Return a `Ragged` with both tensors on `device`."""
        return Ragged(self.offsets.to(device), self.values.to(device))

    def tolist(self) -> list[list[int]]:
        """Return the rows as N Python lists."""
        values = self.values.tolist()
        return [values[start:end] for start, end in itertools.pairwise(self.offsets.tolist())]


@compile_kernel
def _copy_rows(
    row_splits: np.ndarray, values: np.ndarray, row_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gather M rows of a ragged array.

    The first pass computes new_row_splits[i + 1] = new_row_splits[i] + the length of row
    row_indices[i], and the second copies the values.

    Args:
        row_splits: (N + 1,) the row splits of `values`.
        values: (V,) float32.
        row_indices: (M,) int64. A negative index gives an empty row.

    Returns:
        The row splits (M + 1,) and the values of the gathered rows.

    Raises:
        IndexError: A row does not exist, or is outside `values`. The argument is its index.
    """
    new_row_splits = np.empty(len(row_indices) + 1, np.int64)
    new_row_splits[0] = 0
    value_count = 0
    for index, row in enumerate(row_indices):
        if row >= 0:
            if not (
                row + 1 < len(row_splits)
                and 0 <= row_splits[row] <= row_splits[row + 1] <= len(values)
            ):
                raise IndexError(row)
            value_count += row_splits[row + 1] - row_splits[row]
        new_row_splits[index + 1] = value_count
    # The padding allows a full vector store at the last row.
    new_values = np.empty(value_count + SIMD_WIDTH, values.dtype)
    for index, row in enumerate(row_indices):
        source = row_splits[max(row, 0)]
        target = new_row_splits[index]
        row_length = new_row_splits[index + 1] - target
        # Most rows are short, and copying one SIMD vector has no loop branch to mispredict.
        # Later rows overwrite the excess.
        if row_length <= SIMD_WIDTH and source + SIMD_WIDTH <= len(values):
            store(new_values[target:], 0, load(values[source:], 0))
        else:
            for step in range(row_length):
                new_values[np.uint64(target + step)] = values[np.uint64(source + step)]
    return new_row_splits, new_values[:value_count]


def make_row_gatherer(row_indices: Tensor) -> Callable[[Tensor | Ragged], Any]:
    """Return a function that applies `gather_rows` with `row_indices` (M,) to a column.

    On the CPU, it is faster for several columns, because the indices are searched for -1 once.
    """
    if not (row_indices.is_cpu and len(row_indices) and row_indices.min() >= 0):
        return lambda column: gather_rows(column, row_indices)

    def gather_without_mask(column: Tensor | Ragged) -> Tensor | Ragged:
        if isinstance(column, Ragged):
            return column._gather_rows(row_indices)
        return column.index_select(0, row_indices)

    return gather_without_mask


def gather_rows(column: Tensor | Ragged, row_indices: Tensor) -> Any:
    """Select rows differentiably, like `k2.index_select`.

    Args:
        column: A tensor (N, ...), or a `Ragged` of N rows.
        row_indices: (M,) indices from -1 to N - 1. The index -1 gives zeros, or an empty row.

    Returns:
        A tensor (M, ...), or a `Ragged` of M rows.
    """
    if isinstance(column, Ragged):
        return column._gather_rows(row_indices)
    if not len(column):
        # The empty sum gives zeros that remain connected to the autograd graph.
        zeros = column.sum(0, dtype=column.dtype)
        return zeros.expand(len(row_indices), *column.shape[1:]).clone()
    # index_select is faster than indexing, but its gradient is not deterministic on a GPU.
    rows = (
        column.index_select(0, row_indices.clamp(min=0)) if column.is_cpu else column[row_indices]
    )
    mask = (row_indices >= 0).view(-1, *[1] * (column.ndim - 1))
    return rows.where(mask, column.new_zeros(()))
