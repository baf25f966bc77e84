"""Benchmark a kernel against torch's, once for each process and shape.

`thread_count` is a parameter of the cached functions only to be part of their key.
"""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pplmeter.backends.torch.errors import SlowerKernelError
from pplmeter.backends.torch.ops import linear
from pplmeter.backends.torch.ops.linear import LinearFactory
lazy from pplmeter.backends.torch.ops.cpu.attention import compute_causal_attention

MIN_SPEEDUP = 1.05  # above 1, so that noise seldom changes the choice
MAX_ROUNDS, TIMEOUT_SECONDS = 20, 0.2  # of a benchmark whose result is close
# Independent of torch's default dtype and device.
make_ones = partial(torch.ones, dtype=torch.float32, device="cpu")


class GemmShape(NamedTuple):
    """What the speed of a GEMM kernel depends on in a weight."""

    in_features: int
    is_transposed: bool  # in memory, as in GPT-2's Conv1D
    dtype: torch.dtype


def measure_speedup(
    baseline: Callable[[], object], candidate: Callable[[], object]
) -> float:
    """Return the best time of `baseline` over that of `candidate`, run alternately."""
    baseline(), candidate()  # the first call compiles the kernel
    best_seconds, deadline = [float("inf")] * 2, time.perf_counter() + TIMEOUT_SECONDS
    for round_count in range(1, MAX_ROUNDS + 1):
        for index, function in enumerate((baseline, candidate)):
            start_time = time.perf_counter()
            function()
            seconds = time.perf_counter() - start_time
            best_seconds[index] = min(best_seconds[index], seconds)
        speedup = best_seconds[0] / best_seconds[1]
        is_close = 2 / 3 < speedup < 3 / 2
        if round_count >= 3 and not (is_close and time.perf_counter() < deadline):
            break
    return speedup


@cache
def benchmark_gemm(
    row_count: int,
    shape: GemmShape,
    baseline: LinearFactory,
    candidate: LinearFactory,
    thread_count: int,
) -> float:
    """Return the speedup of `candidate` on a wide layer, as in an MLP or an LM head."""
    x = make_ones(row_count, shape.in_features).to(shape.dtype)
    weight = make_ones(min(4 * shape.in_features, 3072), shape.in_features).to(x)
    if shape.is_transposed:
        weight = weight.T.contiguous().T
    return measure_speedup(
        partial(baseline(weight, None), x), partial(candidate(weight, None), x)
    )


@cache
def benchmark_half_gemm(
    dtype: torch.dtype, in_features: int, thread_count: int
) -> float:
    """Return the speedup of compute_half_addmm() over torch.addmm in `dtype`."""
    x = make_ones(64, in_features).to(dtype)
    weight = make_ones(in_features, 256).to(dtype)
    return measure_speedup(
        partial(torch.addmm, weight[0], x, weight),
        partial(linear.compute_half_addmm, weight, weight[0], x),
    )


@cache
def benchmark_attention(
    length: int, key_head_count: int, group_size: int, head_dim: int, thread_count: int
) -> float:
    """Return the speedup of compute_causal_attention() on `length` tokens."""
    query, key = (  # token-major in memory, as models lay them out
        make_ones(1, length, head_count, head_dim).transpose(1, 2)
        for head_count in (key_head_count * group_size, key_head_count)
    )
    baseline = partial(
        nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True
    )
    return measure_speedup(
        partial(baseline, query, key, key),
        partial(compute_causal_attention, query, key, key, 1.0),
    )


def check_speedup(
    speedup: float, minimum: float = MIN_SPEEDUP, baseline_name: str = "torch"
) -> None:
    """Raise SlowerKernelError if `speedup` over `baseline_name` is below `minimum`."""
    if speedup < minimum:
        raise SlowerKernelError(
            f"no faster on this machine ({speedup:.2f} times {baseline_name}'s speed)"
        )


def check_gemm_speedup(
    row_count: int, weight: Tensor, candidate: LinearFactory
) -> None:
    """Raise unless `candidate` is faster than torch on `row_count` rows and `weight`.

    The compiled kernel supersedes oneDNN, so it must not be slower than that either.
    """
    shape = GemmShape(
        min(weight.shape[1], 2048), not weight.is_contiguous(), weight.dtype
    )
    benchmark = partial(benchmark_gemm, row_count, shape)
    thread_count = torch.get_num_threads()
    check_speedup(benchmark(linear.make_torch_linear, candidate, thread_count))
    has_onednn = torch.backends.mkldnn.is_available()
    if candidate is linear.make_compiled_linear and has_onednn:
        speedup = benchmark(linear.make_onednn_linear, candidate, thread_count)
        check_speedup(speedup, 1 / MIN_SPEEDUP, "oneDNN")


def check_half_gemm_speedup(dtype: torch.dtype, in_features: int) -> None:
    thread_count = torch.get_num_threads()
    check_speedup(benchmark_half_gemm(dtype, min(in_features, 2048), thread_count))


def check_attention_speedup(
    length: int, key_head_count: int, group_size: int, head_dim: int
) -> None:
    """Benchmark part of a layer in which `group_size` query heads share a key head."""
    key_head_count = min(key_head_count, max(12 // group_size, 2))
    sizes = min(length, 1024), key_head_count, group_size, head_dim
    check_speedup(benchmark_attention(*sizes, torch.get_num_threads()))
