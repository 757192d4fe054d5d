"""A numba intrinsic that transposes a tile of 8 x 8 floats in SIMD registers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TILE_SIZE = 8

# Each stage is (distance, low_mask, high_mask). It replaces each pair of rows that are `distance`
# apart by two shuffles of the pair. On AVX, each shuffle is one instruction.
_SHUFFLE_STAGES = (
    (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
    (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
)
_ROW_OF_COLUMN = (0, 2, 1, 3, 4, 6, 5, 7)  # The row that holds each column after the last stage.


def _transpose_tile(
    typing_context: Any, source: Any, source_offsets: Any, target: Any, target_offsets: Any
) -> Any:
    """Copy 8 rows of 8 floats from `source` to `target`, transposed.

    The rows of the target are written from last to first. If two of `target_offsets` are equal,
    the earlier row is therefore the one that remains.

    Args:
        typing_context: Supplied by numba; kernels omit it.
        source, target: Contiguous arrays of floats or of SIMD vectors, of any shape.
        source_offsets, target_offsets: Tuples with the flat offset of each row, in floats.
    """
    element_type = source.dtype
    if isinstance(element_type, types.Record):
        element_type = element_type.typeof("lanes").dtype

    def generate_code(context: Any, builder: Any, signature: Any, arguments: list[ir.Value]) -> Any:
        scalar_type = context.get_value_type(element_type)
        row_pointer_type = ir.VectorType(scalar_type, TILE_SIZE).as_pointer()
        mask_type = ir.VectorType(ir.IntType(32), TILE_SIZE)

        def compute_row_addresses(argument_index: int) -> list[ir.Value]:
            array_type = signature.args[argument_index]
            array = context.make_array(array_type)(context, builder, arguments[argument_index])
            data = builder.bitcast(array.data, scalar_type.as_pointer())
            offsets = cgutils.unpack_tuple(builder, arguments[argument_index + 1])
            if context.enable_boundscheck:
                byte_count = builder.mul(array.nitems, array.itemsize)
                float_count = builder.udiv(byte_count, byte_count.type(element_type.bitwidth // 8))
                for offset in offsets:
                    for index in (offset, builder.add(offset, offset.type(TILE_SIZE - 1))):
                        cgutils.do_boundscheck(context, builder, index, float_count)
            pointers = [builder.gep(data, [offset]) for offset in offsets]
            return [builder.bitcast(pointer, row_pointer_type) for pointer in pointers]

        rows = [builder.load(address, align=4) for address in compute_row_addresses(0)]
        for distance, low_mask, high_mask in _SHUFFLE_STAGES:
            for low_row in (row for row in range(TILE_SIZE) if not row & distance):
                high_row = low_row + distance
                pair = rows[low_row], rows[high_row]
                rows[low_row] = builder.shuffle_vector(*pair, mask_type(low_mask))
                rows[high_row] = builder.shuffle_vector(*pair, mask_type(high_mask))
        target_addresses = compute_row_addresses(2)
        for column in reversed(range(TILE_SIZE)):
            builder.store(rows[_ROW_OF_COLUMN[column]], target_addresses[column], align=4)
        return context.get_dummy_value()

    offsets_type = types.UniTuple(types.intp, TILE_SIZE)
    if source.layout == target.layout == "C":
        return types.void(source, offsets_type, target, offsets_type), generate_code
    return None


transpose_tile: Callable[[np.ndarray, tuple[int, ...], np.ndarray, tuple[int, ...]], None]
transpose_tile = intrinsic(_transpose_tile)
