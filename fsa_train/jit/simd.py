"""SIMD vectors of floats for numba kernels. LLVM lowers them to AVX-512, AVX2 or NEON.

A lane is one element of a vector, and the width is the number of lanes. A plain array of floats is
accessed as vectors of width `SIMD_WIDTH`. An array from `allocate_vectors` carries its width in
its dtype, so a kernel is written once and compiled for each width.

The operators +, -, * and / and the operations below apply to each lane separately. If one operand
is a vector, any scalar operand is broadcast to all lanes.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from fsa_train.jit.decorators import compile_inline_without_refcount

SIMD_WIDTH = 16
_CACHE_LINE_BYTES = 64

type SimdVector = Any  # Such a value exists only in compiled code.


@functools.cache  # numba's dispatch on a record dtype is fast only if it is the same object.
def _get_vector_dtype(dtype: np.dtype, width: int) -> np.dtype:
    return np.dtype([("lanes", dtype, (width,))], align=True)


def allocate_vectors(*shape: int, dtype: np.dtype, width: int) -> np.ndarray:
    """Allocate an uninitialised array of SIMD vectors that starts on a cache line.

    Args:
        *shape: The shape of the array, counted in vectors.
        dtype: The type of one lane, float32 or float64.
        width: The number of lanes in a vector.

    Returns:
        An array of records, each with one field `lanes` of shape (width,).
    """
    byte_count = math.prod(shape) * width * dtype.itemsize
    memory = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return memory[start : start + byte_count].view(_get_vector_dtype(dtype, width)).reshape(shape)


class _VectorType(types.Type):
    """numba's type for a SIMD vector."""

    def __init__(self, element_type: types.Float, width: int) -> None:
        self.element_type = element_type
        self.width = width
        super().__init__(f"SimdVector({element_type}, {width})")


def _get_vector_type(array: types.Array) -> _VectorType:
    """Return the type of the vectors that are loaded from an array of this type."""
    if isinstance(array.dtype, types.Record):
        array = array.dtype.typeof("lanes")
    width = array.nitems if isinstance(array, types.NestedArray) else SIMD_WIDTH
    return _VectorType(array.dtype, width)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a `_VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        scalar_type = manager.lookup(vector_type.element_type).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(scalar_type, vector_type.width))


class _Emitter:
    """Emits LLVM instructions for one type of SIMD vector."""

    def __init__(self, context: Any, builder: ir.IRBuilder, vector_type: _VectorType) -> None:
        self.context = context
        self.builder = builder
        self.element_type = vector_type.element_type
        self.width = vector_type.width
        self.float_type = context.get_value_type(vector_type)
        self.int32_type = ir.VectorType(ir.IntType(32), self.width)
        self.integer_type = ir.VectorType(ir.IntType(self.element_type.bitwidth), self.width)
        float_info = np.finfo(self.element_type.name)
        self.mantissa_bits = float_info.nmant
        self.exponent_bias = float_info.maxexp - 1

    def make_constant(self, value: float) -> ir.Value:
        """Return a vector of floats with `value` in every lane."""
        return ir.Constant(self.float_type, [float(value)] * self.width)

    def make_integer_constant(self, value: int) -> ir.Value:
        """Return a vector of integers, of the floats' bit width, with `value` in every lane."""
        return ir.Constant(self.integer_type, [int(value)] * self.width)

    def emit_broadcast(self, value: ir.Value, value_type: types.Type) -> ir.Value:
        """Return `value` if it is a vector, and otherwise a vector with `value` in every lane."""
        if isinstance(value_type, _VectorType):
            return value
        scalar = self.context.cast(self.builder, value, value_type, self.element_type)
        undefined = self.float_type(ir.Undefined)
        vector = self.builder.insert_element(undefined, scalar, ir.IntType(32)(0))
        return self.builder.shuffle_vector(vector, vector, self.int32_type(None))

    def emit_address(self, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        """Return a pointer to the vector with index `arguments[1]` in the array `arguments[0]`."""
        builder = self.builder
        array = self.context.make_array(signature.args[0])(self.context, builder, arguments[0])
        index = self.context.cast(builder, arguments[1], signature.args[1], types.intp)
        if self.context.enable_boundscheck:
            byte_count = builder.mul(array.nitems, array.itemsize)
            vector_bytes = byte_count.type(self.width * self.element_type.bitwidth // 8)
            vector_count = builder.udiv(byte_count, vector_bytes)
            cgutils.do_boundscheck(self.context, builder, index, vector_count)
        return builder.gep(builder.bitcast(array.data, self.float_type.as_pointer()), [index])

    def call_intrinsic(self, name: str, *operands: ir.Value) -> ir.Value:
        """Return the result of the intrinsic `llvm.<name>` on vectors."""
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(self.float_type, [self.float_type] * len(operands)),
            f"llvm.{name}.v{self.width}f{self.element_type.bitwidth}",
        )
        return self.builder.call(function, operands)

    def emit_fma(self, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
        """Return `left * right + addend`, fused if the processor supports that."""
        return self.call_intrinsic("fmuladd", left, right, addend)

    def emit_maximum(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """Return the larger operand, or `right` if either is NaN."""
        return self.builder.select(self.builder.fcmp_ordered(">", left, right), left, right)

    def emit_keep_where(self, mask: ir.Value, value: ir.Value) -> ir.Value:
        """Return `value` in the lanes where `mask > 0`, and 0 in the others."""
        zero = self.make_constant(0)
        return self.builder.select(self.builder.fcmp_ordered(">", mask, zero), value, zero)

    def emit_polynomial(self, value: ir.Value, coefficients: list[float]) -> ir.Value:
        """Return the sum of `coefficients[k] * value**k`, evaluated by Horner's rule."""
        total = self.make_constant(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.emit_fma(total, value, self.make_constant(coefficient))
        return total

    def emit_pow2(self, power: ir.Value) -> ir.Value:
        """Return `2**power` for integer values in the exponent range. The lowest gives 0."""
        builder = self.builder
        # Adding 2**mantissa_bits leaves the biased exponent in the low bits of the mantissa.
        offset = self.make_constant(2**self.mantissa_bits + self.exponent_bias)
        bits = builder.bitcast(builder.fadd(power, offset), self.integer_type)
        bits = builder.shl(bits, self.make_integer_constant(self.mantissa_bits))
        return builder.bitcast(bits, self.float_type)

    def emit_exponent(self, value: ir.Value) -> ir.Value:
        """Return `floor(log2(value))` for `value >= 0`. Zero gives the lowest exponent."""
        builder = self.builder
        bits = builder.bitcast(value, self.integer_type)
        bits = builder.lshr(bits, self.make_integer_constant(self.mantissa_bits))
        biased_exponent = builder.sitofp(builder.trunc(bits, self.int32_type), self.float_type)
        return builder.fsub(biased_exponent, self.make_constant(self.exponent_bias))

    def emit_exp(self, value: ir.Value, shift: ir.Value | None = None) -> ir.Value:
        """Return `exp(value) * 2**shift`, for an integer `shift` that defaults to 0.

        The result must not overflow. It is 0 where it would be subnormal, or `value` is NaN.
        """
        builder = self.builder
        shift = shift or self.make_constant(0)
        min_power = builder.fsub(self.make_constant(-self.exponent_bias), shift)
        value = self.emit_maximum(value, builder.fmul(min_power, self.make_constant(math.log(2))))
        # Range reduction: value = power * ln 2 + remainder.
        quotient = builder.fmul(value, self.make_constant(1 / math.log(2)))
        power = self.call_intrinsic("rint", quotient)
        remainder = value
        # ln 2 is split in two. The first part has so few bits that its product is exact.
        for part in (0.693359375, -2.121944400546905827679e-4):
            remainder = self.emit_fma(power, self.make_constant(-part), remainder)
        term_count = 8 if self.element_type == types.float32 else 14
        series = self.emit_polynomial(remainder, [1 / math.factorial(k) for k in range(term_count)])
        return builder.fmul(series, self.emit_pow2(builder.fadd(power, shift)))

    def emit_log(self, value: ir.Value) -> ir.Value:
        """Return the natural logarithm of a normal number, or -inf for 0."""
        builder = self.builder
        one = self.make_constant(1)
        # value = mantissa * 2**power, with the mantissa between sqrt(1/2) and sqrt(2).
        power = self.emit_exponent(builder.fmul(value, self.make_constant(math.sqrt(2))))
        mantissa = builder.fmul(value, self.emit_pow2(builder.fneg(power)))
        # log(mantissa) = 2 * atanh(ratio), which is summed as a Taylor series.
        ratio = builder.fdiv(builder.fsub(mantissa, one), builder.fadd(mantissa, one))
        series = self.emit_polynomial(builder.fmul(ratio, ratio), [2 / k for k in range(1, 21, 2)])
        result = self.emit_fma(power, self.make_constant(math.log(2)), builder.fmul(ratio, series))
        is_positive = builder.fcmp_ordered(">", value, self.make_constant(0))
        return builder.select(is_positive, result, self.make_constant(-math.inf))


def _define_elementwise(emit: Callable[..., ir.Value], *operand_types: types.Type) -> Any:
    """Return the signature and code generator of an intrinsic that broadcasts scalar operands."""
    vector_type = next(operand for operand in operand_types if isinstance(operand, _VectorType))

    def generate_code(context: Any, builder: Any, signature: Any, arguments: list[ir.Value]) -> Any:
        emitter = _Emitter(context, builder, vector_type)
        return emit(emitter, *map(emitter.emit_broadcast, arguments, signature.args))

    return vector_type(*operand_types), generate_code


def _make_unary_intrinsic(emit: Callable[..., ir.Value]) -> Callable[[SimdVector], SimdVector]:
    return intrinsic(lambda typing_context, value: _define_elementwise(emit, value))


def _make_binary_intrinsic(
    emit: Callable[..., ir.Value],
) -> Callable[[SimdVector, SimdVector], SimdVector]:
    return intrinsic(lambda typing_context, left, right: _define_elementwise(emit, left, right))


def _make_ternary_intrinsic(
    emit: Callable[..., ir.Value],
) -> Callable[[SimdVector, SimdVector, SimdVector], SimdVector]:
    return intrinsic(
        lambda typing_context, first, second, third: _define_elementwise(emit, first, second, third)
    )


def _define_operator(python_operator: Callable[..., Any], instruction: str) -> None:
    """Overload `python_operator` for vectors with the LLVM instruction of this name."""
    operation = _make_binary_intrinsic(
        lambda emitter, left, right: getattr(emitter.builder, instruction)(left, right)
    )

    # numba requires this signature to equal the lambda's, so it cannot have annotations.
    @overload(python_operator, jit_options={"forceinline": True})
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        if isinstance(left, _VectorType) or isinstance(right, _VectorType):
            return lambda left, right: operation(left, right)
        return None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

# The docstring of each `_Emitter` method gives the operation's arguments and domain.
maximum = _make_binary_intrinsic(_Emitter.emit_maximum)
keep_where = _make_binary_intrinsic(_Emitter.emit_keep_where)
fma = _make_ternary_intrinsic(_Emitter.emit_fma)
pow2 = _make_unary_intrinsic(_Emitter.emit_pow2)
exponent = _make_unary_intrinsic(_Emitter.emit_exponent)
exp = _make_unary_intrinsic(_Emitter.emit_exp)
scaled_exp = _make_binary_intrinsic(_Emitter.emit_exp)
log = _make_unary_intrinsic(_Emitter.emit_log)


def _define_load(typing_context: Any, array: types.Array, index: types.Integer) -> Any:
    """Define `load(array, index)`, which returns a vector of a contiguous array.

    `index` counts vectors from the start of the array's memory, whatever the array's shape.
    """
    vector_type = _get_vector_type(array)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: list[ir.Value]) -> Any:
        emitter = _Emitter(context, builder, vector_type)
        return builder.load(emitter.emit_address(signature, arguments), align=4)

    return (vector_type(array, index), generate_code) if array.layout == "C" else None


def _define_store(
    typing_context: Any, array: types.Array, index: types.Integer, value: types.Type
) -> Any:
    """Define `store(array, index, value)`, which writes a vector or a scalar where `load` reads."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: list[ir.Value]) -> Any:
        emitter = _Emitter(context, builder, _get_vector_type(array))
        vector = emitter.emit_broadcast(arguments[2], value)
        builder.store(vector, emitter.emit_address(signature, arguments), align=4)
        return context.get_dummy_value()

    return (types.void(array, index, value), generate_code) if array.layout == "C" else None


def _define_broadcast(typing_context: Any, array: types.Array, value: types.Type) -> Any:
    """Define `broadcast_scalar(array, value)`, which returns a vector with `value` in every lane.

    `array` only supplies the vector's element type and width.
    """
    vector_type = _get_vector_type(array)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: list[ir.Value]) -> Any:
        return _Emitter(context, builder, vector_type).emit_broadcast(arguments[1], value)

    return vector_type(array, value), generate_code


def _define_prefetch(typing_context: Any, array: types.Array, index: types.Integer) -> Any:
    """Define `prefetch(array, index)`, which starts to load the element at a flat index.

    An index that is out of bounds has no effect.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: list[ir.Value]) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type] + [ir.IntType(32)] * 3)
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The flags select a read, the highest temporal locality, and the data cache.
        builder.call(function, [address, *map(ir.IntType(32), (0, 3, 1))])
        return context.get_dummy_value()

    return types.void(array, index), generate_code


load: Callable[[np.ndarray, Any], SimdVector] = intrinsic(_define_load)
store: Callable[[np.ndarray, Any, SimdVector], None] = intrinsic(_define_store)
broadcast_scalar: Callable[[np.ndarray, Any], SimdVector] = intrinsic(_define_broadcast)
prefetch: Callable[[np.ndarray, Any], None] = intrinsic(_define_prefetch)


@compile_inline_without_refcount
def compute_exp_inplace(values: np.ndarray, count: int) -> None:
    """Replace the first `count` of `values` by their exponentials. NaN gives 0.

    The rest of the last vector is replaced too, so `values` must extend to a multiple of
    `SIMD_WIDTH`.
    """
    for index in range((count + SIMD_WIDTH - 1) // SIMD_WIDTH):
        store(values, index, exp(load(values, index)))
