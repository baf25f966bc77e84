"""How close score() comes to the GEMM roofline, and what each optimization adds."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

import pplmeter
from pplmeter.backends.torch.optimizations.selector import OptimizationSelector

from .gemm_throughput import GemmThroughputSampler
from .guide import compute_guide_loss, load_model
from .inputs import DISTILGPT2, GPT2, SMOLLM2, Model, read_passage
from .utils import (
    DEFAULT_ROUNDS,
    BenchmarkRow,
    Timing,
    make_speedup_row,
    time_call,
    time_interleaved,
)


class Workload(NamedTuple):
    model_name: str
    token_count: int
    window: int


WORKLOADS = [
    Workload(DISTILGPT2, 4096, 1024),
    Workload(GPT2, 2560, 1024),
    Workload(SMOLLM2, 2560, 2048),
]
STRIDE = 512
OPTIMIZATION_STEPS = [
    "tiled_head",
    "last_layer",
    "fused_gelu",
    "onednn",
    "product",
    "attention",
    "activation",
]


def count_required_gflop(
    model: Model, token_count: int, window: int, stride: int
) -> float:
    """Return the GFLOP of the GEMMs and attention that no optimization can skip.

    The LM head and the last MLP run once for each scored token of `token_count`. The
    rest of the decoder runs on every position of every window.
    """
    layer_count, hidden_size = model.config.num_hidden_layers, model.config.hidden_size
    sizes = {
        name: weight.numel()
        for name, weight in model.named_parameters()
        if weight.dim() == 2
    }
    head_size = model.get_output_embeddings().weight.numel()
    decoder_size = sum(
        size for name, size in sizes.items() if ".h." in name or ".layers." in name
    )
    mlp_size = sum(sizes[name] for name in sizes if ".mlp." in name) / layer_count
    flop: float = 2 * (head_size + mlp_size) * (token_count - 1)
    for start in range(0, max(token_count - window, 0) + stride, stride):
        length = min(window, token_count - start)
        flop += 2 * (decoder_size - mlp_size) * length
        flop += 2 * layer_count * hidden_size * length**2
    return flop / 1e9


def measure_roofline(
    model_name: str, token_count: int, window: int, rounds: int = DEFAULT_ROUNDS
) -> BenchmarkRow:
    """Time score() against the guide loop, sampling GEMM throughput while it runs.

    The roofline is the throughput of the fastest kernel: torch's, oneDNN's or Numba's.
    """
    model, tokenizer = load_model(model_name)
    text = read_passage(tokenizer, token_count)
    run_guide = partial(compute_guide_loss, model, tokenizer, [text], window, STRIDE)
    run_pplmeter = partial(pplmeter.score, model, text, tokenizer, window, STRIDE)
    sampler = GemmThroughputSampler()
    run_pplmeter()  # autotune before the sampler can disturb it
    guide_seconds, pplmeter_seconds = [], []
    for _ in range(rounds):
        seconds, guide_value = time_call(run_guide)
        guide_seconds.append(seconds)
        seconds, result = sampler.time_call(run_pplmeter)
        pplmeter_seconds.append(seconds)
    row = make_speedup_row(
        Timing(fmean(guide_seconds), guide_value),
        Timing(fmean(pplmeter_seconds), result.loss),
        rounds,
    )
    gflops = sampler.get_mean_gflops()
    token_count = result.tokens_scored + 1
    required_gflop = count_required_gflop(model, token_count, window, STRIDE)
    roofline_seconds = required_gflop / max(gflops.values())
    return row | {
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "model": model_name,
        "tokens": token_count,
        "window": window,
        "stride": STRIDE,
        "torch_gigaflops": gflops["torch"],
        "library_gigaflops": max(gflops["torch"], gflops["onednn"]),
        "peak_gigaflops": max(gflops.values()),
        "limit_seconds": roofline_seconds,
        "share": roofline_seconds / row["seconds"],
        "shortcuts": result.shortcuts,
    }


def benchmark_roofline() -> Iterator[BenchmarkRow]:
    for workload in WORKLOADS:
        yield measure_roofline(*workload)


def call_with_optimizations(
    optimizations: Sequence[str], function: Callable[[], pplmeter.Result]
) -> pplmeter.Result:
    """Call `function` with only `optimizations`, the model split and batching enabled.

    A GEMM kernel's name enables it in both the decoder and the LM head.
    """
    original_method = OptimizationSelector.try_optimization
    enabled = {"split", "batches", *optimizations}

    def apply_if_enabled(self: OptimizationSelector, name: str, *args: Any) -> bool:
        is_enabled = name in enabled or name.removesuffix("_head") in enabled
        return is_enabled and original_method(self, name, *args)

    with patch.object(OptimizationSelector, original_method.__name__, apply_if_enabled):
        return function()


def benchmark_optimization_steps() -> Iterator[BenchmarkRow]:
    """Enable OPTIMIZATION_STEPS cumulatively, omitting those that do not apply."""
    for model_name, token_count, window in WORKLOADS:
        model, tokenizer = load_model(model_name)
        text = read_passage(tokenizer, token_count)
        run_pplmeter = partial(pplmeter.score, model, text, tokenizer, window, STRIDE)
        run_pplmeter()  # warm-up and autotuning
        functions: dict[str, Callable[[], Any]] = {
            "guide": partial(
                compute_guide_loss, model, tokenizer, [text], window, STRIDE
            )
        }
        for count, step in enumerate(OPTIMIZATION_STEPS, 1):
            enabled = OPTIMIZATION_STEPS[:count]
            functions[step] = partial(call_with_optimizations, enabled, run_pplmeter)
        yield {
            "model": model_name,
            "tokens": token_count,
            "window": window,
            "stride": STRIDE,
            "seconds": {
                step: seconds
                for step, (seconds, result) in time_interleaved(functions).items()
                if step == "guide" or step in result.shortcuts
            },
        }
