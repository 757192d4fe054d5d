"""Products of a sparse matrix and an array of SIMD vectors, computed four rows at a time."""

from typing import NamedTuple

import numpy as np

from fsa_train.engine.factoring import compute_positions_in_rows
from fsa_train.fsa.ragged import compute_host_row_splits
from fsa_train.jit.decorators import compile_inline_without_refcount
from fsa_train.jit.simd import SimdVector, broadcast_scalar, fma, load, maximum

BLOCK_ROWS = 4


# This is a memory layout for speed. In a CSR row each multiply-add waits for the previous one.
# Interleaving four rows gives four independent sums, which hides that latency.
class BlockMatrix(NamedTuple):
    """A sparse matrix stored as K blocks of `BLOCK_ROWS` rows, in the sliced ELLPACK format.

    Rows are sorted by their number of entries, and those of a block are padded to equal length.

    Attributes:
        rows: (K, 4) the row indices of each block. Padding rows follow the last real row's index.
        row_splits: (K + 1,) the entries of block k are `row_splits[k] : row_splits[k + 1]`.
        columns, weights: (E, 4) the column index and the value of each entry.
    """

    rows: np.ndarray
    row_splits: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


def choose_index_type(indices: np.ndarray) -> type:
    """Return uint16 if it can hold `indices`, to leave more of the cache free, and else uint32."""
    return np.uint16 if indices.max(initial=0) < 2**16 else np.uint32


def make_block_matrix(
    rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, num_rows: int, padding_weight: float
) -> BlockMatrix:
    """Build a block matrix from its entries.

    Args:
        rows, columns, weights: (E,) the row index, column index and value of each entry.
        num_rows: The number of rows, before it is padded to a multiple of `BLOCK_ROWS`.
        padding_weight: The semiring's zero, which fills the padding entries.
    """
    row_sizes = np.bincount(rows, minlength=num_rows + -num_rows % BLOCK_ROWS)
    sorted_rows = np.argsort(-row_sizes, kind="stable")
    row_splits = compute_host_row_splits(row_sizes[sorted_rows[::BLOCK_ROWS]])
    blocks, rows_in_block = np.divmod(np.argsort(sorted_rows)[rows], BLOCK_ROWS)
    entries = row_splits[blocks] + compute_positions_in_rows(rows, row_sizes)
    matrix = BlockMatrix(
        rows=sorted_rows.reshape(-1, BLOCK_ROWS).astype(np.uint32),
        row_splits=row_splits.astype(np.uint64),
        columns=np.zeros((row_splits[-1], BLOCK_ROWS), choose_index_type(columns)),
        weights=np.full((row_splits[-1], BLOCK_ROWS), padding_weight, weights.dtype),
    )
    matrix.columns[entries, rows_in_block] = columns
    matrix.weights[entries, rows_in_block] = weights
    return matrix


@compile_inline_without_refcount
def sum_products(
    matrix: BlockMatrix, block: int, values: np.ndarray, addends: np.ndarray
) -> tuple[SimdVector, ...]:
    """Return the rows `matrix.rows[block]` of `matrix @ values + addends`.

    `values` has a vector for each column. `addends` has one for each row, or is empty.
    """
    rows, row_splits, columns, weights = matrix
    sum0 = sum1 = sum2 = sum3 = broadcast_scalar(values, 0.0)
    if len(addends):
        sum0 = load(addends, rows[block, 0])
        sum1 = load(addends, rows[block, 1])
        sum2 = load(addends, rows[block, 2])
        sum3 = load(addends, rows[block, 3])
    for entry in range(row_splits[block], row_splits[block + 1]):
        sum0 = fma(weights[entry, 0], load(values, columns[entry, 0]), sum0)
        sum1 = fma(weights[entry, 1], load(values, columns[entry, 1]), sum1)
        sum2 = fma(weights[entry, 2], load(values, columns[entry, 2]), sum2)
        sum3 = fma(weights[entry, 3], load(values, columns[entry, 3]), sum3)
    return sum0, sum1, sum2, sum3


@compile_inline_without_refcount
def compute_max_sums(matrix: BlockMatrix, block: int, values: np.ndarray) -> tuple[SimdVector, ...]:
    """Return the rows `matrix.rows[block]` of `matrix @ values` in the (max, +) semiring."""
    _, row_splits, columns, weights = matrix
    max0 = max1 = max2 = max3 = broadcast_scalar(values, -np.inf)
    for entry in range(row_splits[block], row_splits[block + 1]):
        max0 = maximum(weights[entry, 0] + load(values, columns[entry, 0]), max0)
        max1 = maximum(weights[entry, 1] + load(values, columns[entry, 1]), max1)
        max2 = maximum(weights[entry, 2] + load(values, columns[entry, 2]), max2)
        max3 = maximum(weights[entry, 3] + load(values, columns[entry, 3]), max3)
    return max0, max1, max2, max3
