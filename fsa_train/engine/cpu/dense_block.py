"""Products of the dense part of a sparse matrix, such as a bigram's, and an array of SIMD vectors.

The product's own vectors run along the matrix's rows, so its cost is proportional to the number of
utterances. Each row is summed in the order of its columns, however many lanes there are.
"""

from typing import NamedTuple

import numpy as np

from fsa_train.jit.decorators import compile_inline_without_refcount
from fsa_train.jit.simd import SIMD_WIDTH, allocate_vectors, broadcast_scalar, fma, load, store

_MIN_ENTRY_COUNT = 256
# A tile is one panel in one lane. Four are summed together, to hide a multiply-add's latency.
_CONCURRENT_TILES = 4
DENSE_SCRATCH_SIZE = _CONCURRENT_TILES * SIMD_WIDTH


class DenseBlock(NamedTuple):
    """The submatrix on R rows and K columns, stored as P panels of `SIMD_WIDTH` rows.

    Attributes:
        rows: (R,) the row indices. It is empty if the matrix has no dense part.
        columns: (K,) the column indices.
        weights: (P, K, SIMD_WIDTH) the values. The last panel is padded with zeros.
    """

    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


def find_dense_entries(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Find a submatrix that is at least half full, among the longest rows of a sparse matrix.

    Args:
        rows, columns: (E,) the row index and the column index of each entry.

    Returns:
        (E,) true for the entries of the submatrix, or all false if it would be too small.
    """
    row_sizes = np.bincount(rows)
    is_long_row = 2 * row_sizes >= row_sizes.max(initial=0)
    column_sizes = np.bincount(columns, is_long_row[rows])
    is_dense = is_long_row[rows] & (2 * column_sizes >= is_long_row.sum())[columns]
    is_large = is_dense.sum() >= _MIN_ENTRY_COUNT
    # A block with fewer rows or columns would be mostly padding, or its transpose would.
    min_side = min(len(np.unique(indices[is_dense])) for indices in (rows, columns))
    return is_dense & (is_large and min_side >= SIMD_WIDTH // 2)


def make_dense_block(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray) -> DenseBlock:
    """Build a dense block from the row indices (E,), column indices (E,) and values (E,)."""
    block_rows, row_indices = np.unique(rows, return_inverse=True)
    block_columns, column_indices = np.unique(columns, return_inverse=True)
    shape = -(-len(block_rows) // SIMD_WIDTH), len(block_columns)
    panels = allocate_vectors(*shape, dtype=weights.dtype, width=SIMD_WIDTH)["lanes"]
    panels[:] = 0
    panel_indices, rows_in_panel = np.divmod(row_indices, SIMD_WIDTH)
    np.add.at(panels, (panel_indices, column_indices, rows_in_panel), weights)
    return DenseBlock(block_rows.astype(np.uint32), block_columns.astype(np.uint32), panels)


@compile_inline_without_refcount
def multiply_dense_block(
    block: DenseBlock, values: np.ndarray, lane_count: int, scratch: np.ndarray, output: np.ndarray
) -> None:
    """Write `block @ values` to `output[block.rows]`, in the first `lane_count` lanes.

    Args:
        block: The matrix.
        values: Vectors, one for each column of the whole matrix.
        lane_count: The number of lanes to compute.
        scratch: (DENSE_SCRATCH_SIZE,) floats, which are overwritten.
        output: Vectors, one for each row of the whole matrix.
    """
    last_tile = len(block.weights) * lane_count - 1
    for first_tile in range(0, last_tile + 1, _CONCURRENT_TILES):
        panel0, lane0 = _get_tile_position(first_tile, lane_count)
        panel1, lane1 = _get_tile_position(min(first_tile + 1, last_tile), lane_count)
        panel2, lane2 = _get_tile_position(min(first_tile + 2, last_tile), lane_count)
        panel3, lane3 = _get_tile_position(min(first_tile + 3, last_tile), lane_count)
        lanes = lane0, lane1, lane2, lane3
        if panel0 == panel3:  # The compiler then loads each weight once for all four tiles.
            _sum_tiles(block, values, (panel0, panel0, panel0, panel0), lanes, scratch)
        else:
            _sum_tiles(block, values, (panel0, panel1, panel2, panel3), lanes, scratch)
        for tile in range(min(_CONCURRENT_TILES, last_tile + 1 - first_tile)):
            first_row = (first_tile + tile) // lane_count * SIMD_WIDTH
            for row in range(min(SIMD_WIDTH, len(block.rows) - first_row)):
                total = scratch[np.uint64(tile * SIMD_WIDTH + row)]
                output[block.rows[np.uint64(first_row + row)]].lanes[lanes[tile]] = total


@compile_inline_without_refcount
def _get_tile_position(tile: int, lane_count: int) -> tuple[np.uint32, np.uint32]:
    """Return the panel and the lane of a tile."""
    panel = np.uint32(np.uint32(tile) // np.uint32(lane_count))
    return panel, np.uint32(tile - panel * lane_count)


@compile_inline_without_refcount
def _sum_tiles(
    block: DenseBlock,
    values: np.ndarray,
    panels: tuple[np.uint32, ...],
    lanes: tuple[np.uint32, ...],
    sums: np.ndarray,
) -> None:
    """Write the products for four pairs of `panels` and `lanes` to the four vectors of `sums`."""
    _, columns, weights = block
    sum0 = sum1 = sum2 = sum3 = broadcast_scalar(weights, 0.0)
    for index in range(len(columns)):
        column = values[columns[index]].lanes
        sum0 = fma(load(weights, panels[0] * len(columns) + index), column[lanes[0]], sum0)
        sum1 = fma(load(weights, panels[1] * len(columns) + index), column[lanes[1]], sum1)
        sum2 = fma(load(weights, panels[2] * len(columns) + index), column[lanes[2]], sum2)
        sum3 = fma(load(weights, panels[3] * len(columns) + index), column[lanes[3]], sum3)
    store(sums, 0, sum0)
    store(sums, 1, sum1)
    store(sums, 2, sum2)
    store(sums, 3, sum3)
