"""Causal attention in float32, with one query in each SIMD lane.

The softmax is computed online, so each block of scores stays in the L1 cache.
"""

import math
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from pplmeter.backends.torch.ops.cpu.openmp import (
    THREAD_COUNTER,
    fetch_and_increment,
    get_scalar,
    get_tensor,
    iter_tasks,
    parallelize_kernel,
)
from pplmeter.backends.torch.ops.cpu.simd import (
    LANE_COUNT,
    accumulate_four_rows,
    broadcast_scalar,
    exp2,
    load_vector,
    store_vector,
)

KEY_BLOCK_SIZE = 96


def compute_causal_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float
) -> Tensor:
    """Return what scaled_dot_product_attention would. No shape is checked here.

    Args:
        query: Shape (batch_size, heads, length, head_dim).
        key: Shape (batch_size, key_heads, length, head_dim); key_heads divides heads.
        value: Shape (batch_size, key_heads, length, value_dim).
        scale: The factor of the scores.
    """
    batch_size, head_count, length, head_dim = query.shape
    value_dim = value.shape[-1]
    output = query.new_empty(batch_size, length, head_count, value_dim).transpose(1, 2)
    scratch_rows = max(KEY_BLOCK_SIZE, head_dim, value_dim) + 3
    scratch = query.new_zeros(torch.get_num_threads(), 3, scratch_rows, LANE_COUNT)
    tensors = query, key.contiguous(), value.contiguous(), output, scratch
    attend_query_blocks(*tensors, scalars=[scale / math.log(2)])
    return output


@register_jitable(forceinline=True)
def multiply_block(left: Any, right: Any, output: Any, rescale_factor: Any) -> None:
    """Set `output` to `left @ right`, plus `output * rescale_factor` unless it is None.

    Up to three rows past len(`left`) are also written.
    """
    for row in range(0, len(left), 4):
        sum0 = sum1 = sum2 = sum3 = broadcast_scalar(0)
        if rescale_factor is not None:
            sum0 = load_vector(output, row) * rescale_factor
            sum1 = load_vector(output, row + 1) * rescale_factor
            sum2 = load_vector(output, row + 2) * rescale_factor
            sum3 = load_vector(output, row + 3) * rescale_factor
        sums = accumulate_four_rows(left, row, right, (sum0, sum1, sum2, sum3))
        for offset in range(4):
            store_vector(output, row + offset, sums[offset])


@register_jitable
def accumulate_values(keys: Any, values: Any, query_start: int, scratch: Any) -> None:
    """Write the attention output of the queries in `scratch[0]` to `scratch[2]`.

    Args:
        keys, values: Shapes (tokens, head_dim) and (tokens, value_dim).
        query_start: The position of the query in lane 0.
        scratch: Queries, scores and outputs, of shape (3, rows, LANE_COUNT).
    """
    queries, scores, outputs = scratch[0], scratch[1], scratch[2]
    for row in range(len(outputs)):
        store_vector(outputs, row, broadcast_scalar(0))
    maximum, denominator = broadcast_scalar(-math.inf), broadcast_scalar(0)
    for start in range(0, len(keys), KEY_BLOCK_SIZE):
        key_count = min(KEY_BLOCK_SIZE, len(keys) - start)
        previous_maximum, block_sum = maximum, broadcast_scalar(0)
        multiply_block(keys[start : start + key_count], queries, scores, None)
        for row in range(max(query_start + 1 - start, 0), key_count):  # causal mask
            for lane in range(start + row - query_start):
                scores[row, lane] = -math.inf
        for row in range(key_count):
            maximum = max(maximum, load_vector(scores, row))
        for row in range(key_count):
            weight = exp2(load_vector(scores, row) - maximum)
            store_vector(scores, row, weight)
            block_sum = block_sum + weight
        rescale_factor = exp2(previous_maximum - maximum)  # for the earlier blocks
        denominator = denominator * rescale_factor + block_sum
        block_values = values[start : start + key_count].T
        multiply_block(block_values, scores, outputs, rescale_factor)
    for row in range(values.shape[1]):
        store_vector(outputs, row, load_vector(outputs, row) / denominator)


@register_jitable
def copy_scaled(source: Any, destination: Any, factor: Any) -> None:
    for row in range(len(source)):
        for column in range(source.shape[1]):
            destination[row, column] = source[row, column] * factor


@parallelize_kernel
def attend_query_blocks(arguments: Any) -> None:
    """Each task is LANE_COUNT queries of one head. The scalar scales base-2 scores."""
    query, key = get_tensor(arguments, 0), get_tensor(arguments, 1)
    value, output = get_tensor(arguments, 2), get_tensor(arguments, 3)
    scratch = get_tensor(arguments, 4)[fetch_and_increment(arguments, THREAD_COUNTER)]
    batch_size, head_count, length, _ = query.shape
    block_count, group_size = -(-length // LANE_COUNT), head_count // key.shape[1]
    scale = get_scalar(arguments, 0)
    for task in iter_tasks(arguments, batch_size * head_count * block_count):
        row, head = divmod(task // block_count, head_count)
        # The longest task comes first, so that the threads finish together.
        stop = length - task % block_count * LANE_COUNT
        start, key_head = max(stop - LANE_COUNT, 0), head // group_size
        copy_scaled(query[row, head, start:stop], scratch[0].T, scale)
        keys, values = key[row, key_head, :stop], value[row, key_head, :stop]
        accumulate_values(keys, values, start, scratch)
        outputs = scratch[2, : output.shape[3], : stop - start]
        copy_scaled(outputs.T, output[row, head, start:stop], np.float32(1))
