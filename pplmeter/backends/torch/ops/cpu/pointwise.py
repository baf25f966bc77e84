"""Fused elementwise operations, each in one pass over memory."""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable
from torch import Tensor
from torch.nn.functional import pad

from pplmeter.backends.torch.ops.activations import ActivationCoefficients
from pplmeter.backends.torch.ops.cpu.openmp import (
    get_matrix,
    get_scalar,
    get_tensor,
    iter_tasks,
    parallelize_kernel,
)
from pplmeter.backends.torch.ops.cpu.simd import (
    LANE_COUNT,
    MIN_EXPONENT,
    exp2,
    load_vector,
    store_vector,
)
from pplmeter.backends.torch.ops.tensors import is_cpu_float32
from pplmeter.compat.torch import disable_torch_function
from pplmeter.core import tiles

ELEMENTS_PER_TASK = 512 * LANE_COUNT
ROWS_PER_TASK = 32


@disable_torch_function
def compute_activation(
    coefficients: ActivationCoefficients, x: Tensor, factor: Tensor | None = None
) -> Tensor:
    """Return the activation of `x` with `coefficients`, times `factor` if given."""
    size, factors = x.numel(), x if factor is None else factor.expand_as(x)
    inputs = [tensor.contiguous().view(-1) for tensor in (x, factors)]
    if size < LANE_COUNT:
        inputs = [pad(tensor, (0, LANE_COUNT)) for tensor in inputs]
    y = x.new_empty(len(inputs[0]))
    base2_coefficients = [-coefficient / math.log(2) for coefficient in coefficients]
    activate_elements(*inputs, y, scalars=[*base2_coefficients, factor is not None])
    return y[:size].view(x.shape)


@parallelize_kernel
def activate_elements(arguments: Any) -> None:
    """The tensors are inputs, factors and outputs, of at least LANE_COUNT elements."""
    inputs, factors = get_matrix(arguments, 0)[0], get_matrix(arguments, 1)[0]
    outputs, size = get_matrix(arguments, 2)[0], len(inputs)
    linear, cubic = get_scalar(arguments, 0), get_scalar(arguments, 1)
    has_factor = get_scalar(arguments, 2)
    for task in iter_tasks(arguments, -(-size // ELEMENTS_PER_TASK)):
        start = task * ELEMENTS_PER_TASK
        for index in range(start, min(start + ELEMENTS_PER_TASK, size), LANE_COUNT):
            offset = min(index, size - LANE_COUNT)  # the last vector overlaps another
            x = load_vector(inputs[offset:], 0)
            y = x / (exp2(min((x * cubic * x + linear) * x, 128)) + 1)
            if has_factor:
                y = y * load_vector(factors[offset:], 0)
            store_vector(outputs[offset:], 0, y)


def exponentiate_and_sum(tile: Tensor, sums: Tensor) -> None:
    """Do what core.tiles.exponentiate_and_sum() does, in one pass where possible."""
    if is_cpu_float32(tile) and tile.is_contiguous() and tile.shape[1] >= LANE_COUNT:
        exponentiate_rows(tile, sums.view(len(tile), 1))
    else:
        tiles.exponentiate_and_sum(tile, sums)


@register_jitable(forceinline=True)
def exp(x: Any) -> Any:
    """Return e**x. A masked token's is exactly 0, which exp2() never returns."""
    return exp2(x * (1 / math.log(2))) - 2.0**MIN_EXPONENT


@register_jitable(fastmath={"reassoc"})  # reassociation lets the loop be vectorized
def sum_row(row: Any) -> Any:
    total = np.float32(0)
    for column in range(len(row)):
        total += row[column]
    return total


@parallelize_kernel
def exponentiate_rows(arguments: Any) -> None:
    """The tensors are a tile of shape (rows, columns) and sums of shape (rows, 1)."""
    tile, sums = get_matrix(arguments, 0), get_tensor(arguments, 1)[0, 0]
    for task in iter_tasks(arguments, -(-len(tile) // ROWS_PER_TASK)):
        start = task * ROWS_PER_TASK
        for row_index in range(start, min(start + ROWS_PER_TASK, len(tile))):
            row = tile[row_index]
            # The last vector overlaps another, so it is read before any is written.
            last_vector = exp(load_vector(row[-LANE_COUNT:], 0))
            for index in range(len(row) // LANE_COUNT):
                store_vector(row, index, exp(load_vector(row, index)))
            store_vector(row[-LANE_COUNT:], 0, last_vector)
            sums[row_index, 0] = sum_row(row)
