"""A Numba type for a few SIMD registers of float32, and arithmetic on it.

Numba vectorizes a loop by itself, but does not keep a tile of accumulators in
registers, and without that a GEMM reaches a fraction of the CPU's throughput.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    models,
    overload,
    register_jitable,
    register_model,
)
from numpy.polynomial import Chebyshev, Polynomial

CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()
REGISTER_WIDTH = {"AVX512": 16, "AVX2": 8}.get(CPU_CAPABILITY, 4)  # in float32 values
REGISTER_COUNT = 3  # four accumulators and their operands fill AVX2's 16 registers
LANE_COUNT = REGISTER_COUNT * REGISTER_WIDTH
FLOAT_REGISTER = ir.VectorType(ir.FloatType(), REGISTER_WIDTH)
INTEGER_REGISTER = ir.VectorType(ir.IntType(32), REGISTER_WIDTH)
REGISTER_ARRAY = ir.ArrayType(FLOAT_REGISTER, REGISTER_COUNT)


class SimdVector(types.Type):
    """LANE_COUNT float32 values, to which every operator applies lane by lane."""


simd_vector = SimdVector("simd_vector")
register_model(SimdVector)(
    lambda manager, value_type: models.PrimitiveModel(
        manager, value_type, REGISTER_ARRAY
    )
)


def unpack_registers(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """Return the registers of `value`. A scalar is broadcast to every lane."""
    if value_type is simd_vector:
        return cgutils.unpack_tuple(builder, value, REGISTER_COUNT)
    scalar = context.cast(builder, value, value_type, types.float32)
    register = builder.insert_element(FLOAT_REGISTER(None), scalar, ir.IntType(32)(0))
    register = builder.shuffle_vector(register, register, INTEGER_REGISTER(None))
    return [register] * REGISTER_COUNT


def make_codegen(emit: Callable[..., Any]) -> Any:
    """Return a code generator that calls `emit` on each register of the arguments."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [
            unpack_registers(context, builder, value_type, value)
            for value_type, value in zip(signature.args, values, strict=True)
        ]
        results = [emit(builder, *group) for group in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, results)

    return generate_code


def register_simd_operator(function: Any, emit: Callable[..., Any]) -> None:
    """Overload the binary `function` for a SimdVector on the left, with `emit`."""
    apply = intrinsic(lambda _, x, y: (simd_vector(x, y), make_codegen(emit)))
    overload(function)(
        lambda x, y: (lambda x, y: apply(x, y)) if x is simd_vector else None
    )


def emit_left_shift(builder: Any, x: Any, bit_count: Any) -> Any:
    bits = builder.bitcast(x, INTEGER_REGISTER)
    shifted = builder.shl(bits, builder.fptosi(bit_count, INTEGER_REGISTER))
    return builder.bitcast(shifted, FLOAT_REGISTER)


def emit_maximum(builder: Any, x: Any, y: Any) -> Any:
    """A NaN in `x` propagates, as in emit_minimum()."""
    return builder.select(builder.fcmp_ordered(">", y, x), y, x)


def emit_minimum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", y, x), y, x)


register_simd_operator(operator.add, partial(ir.IRBuilder.fadd, flags=["contract"]))
register_simd_operator(operator.sub, ir.IRBuilder.fsub)
register_simd_operator(operator.mul, partial(ir.IRBuilder.fmul, flags=["contract"]))
register_simd_operator(operator.truediv, ir.IRBuilder.fdiv)
register_simd_operator(operator.lshift, emit_left_shift)
register_simd_operator(max, emit_maximum)
register_simd_operator(min, emit_minimum)


@intrinsic
def broadcast_scalar(_: Any, scalar: Any) -> Any:
    return simd_vector(scalar), make_codegen(lambda builder, register: register)


def emit_row_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.gep(builder.bitcast(data, REGISTER_ARRAY.as_pointer()), [values[1]])


@intrinsic
def load_vector(_: Any, array: Any, row: Any) -> Any:
    """Return `row` of the contiguous `array`, viewed as (rows, LANE_COUNT)."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = emit_row_address(context, builder, signature, values)
        return builder.load(address, align=4)

    return simd_vector(array, types.intp), generate_code


@intrinsic
def store_vector(_: Any, array: Any, row: Any, vector: Any) -> Any:
    """Write `vector` to `row` of `array`, which is viewed as in load_vector()."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = emit_row_address(context, builder, signature, values)
        builder.store(values[2], address, align=4)

    return types.none(array, types.intp, simd_vector), generate_code


ROUNDING_BIAS = 1.5 * 2**23 + 127  # adding it leaves a biased exponent in the low bits
MIN_EXPONENT = -80  # negligible beside 1, yet far from subnormals, which are slow
EXP2_SERIES = Chebyshev.interpolate(lambda x: 2**x, 5, [-0.5, 0.5])
# The constant term is replaced by exactly 1, or the error of 2**0 would accumulate.
_, C1, C2, C3, C4, C5 = EXP2_SERIES.convert(kind=Polynomial).coef


@register_jitable(forceinline=True)
def exp2(x: Any) -> Any:
    """Return 2**x for `x` <= 128: a polynomial of the fraction, times a power of 2."""
    x = max(x, MIN_EXPONENT)
    biased_exponent = x + ROUNDING_BIAS
    fraction = x - (biased_exponent - ROUNDING_BIAS)
    polynomial = ((fraction * C5 + C4) * fraction + C3) * fraction + C2
    polynomial = (polynomial * fraction + C1) * fraction + 1
    return polynomial * (biased_exponent << 23)


@register_jitable(forceinline=True)
def accumulate_four_rows(left: Any, row0: int, right: Any, accumulators: Any) -> Any:
    """Return `accumulators + left[row0 : row0 + 4] @ right`, as four vectors.

    Args:
        left: Shape (rows, depth). Past its end, the last row repeats.
        row0: The first of the four rows.
        right: Contiguous, of shape (depth, LANE_COUNT).
        accumulators: A tuple of four SimdVectors.
    """
    last = len(left) - 1
    row1, row2, row3 = min(row0 + 1, last), min(row0 + 2, last), min(row0 + 3, last)
    sum0, sum1, sum2, sum3 = accumulators
    for k in range(left.shape[1]):
        vector = load_vector(right, k)
        sum0, sum1 = sum0 + vector * left[row0, k], sum1 + vector * left[row1, k]
        sum2, sum3 = sum2 + vector * left[row2, k], sum3 + vector * left[row3, k]
    return sum0, sum1, sum2, sum3
