"""A random Llama of 8B shape on a GPU in bfloat16, against the guide loop.

Speed and memory depend only on a model's shape, so nothing is downloaded.
"""

import copy
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers

import pplmeter

from .guide import compute_guide_loss
from .inputs import Model, Tokenizer
from .roofline import count_required_gflop
from .utils import BenchmarkRow, Timing, make_speedup_row, time_interleaved


class Workload(NamedTuple):
    label: str
    text_count: int
    tokens_per_text: int
    window: int
    stride: int
    rounds: int


LLAMA_3_8B_CONFIG = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
WORKLOADS = [
    Workload("long", 1, 32_768, 2048, 512, 3),
    Workload("long", 1, 65_536, 2048, 2048, 3),
    Workload("long", 1, 65_536, 8192, 8192, 3),
    Workload("documents", 200, 64, 2048, 512, 3),
    Workload("paragraph", 1, 150, 2048, 512, 15),
]
LOSS_TOLERANCE = 1e-3  # bfloat16 rounding depends on the shape of the batch


def make_random_llama() -> tuple[Model, Tokenizer]:
    """Return the model on the GPU, and a tokenizer that maps "w7" to the id 7."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_3_8B_CONFIG)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    vocabulary = {f"w{token_id}": token_id for token_id in range(config.vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return model.eval(), transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def make_random_texts(text_count: int, tokens_per_text: int) -> list[str]:
    rng, token_ids = random.Random(0), range(LLAMA_3_8B_CONFIG["vocab_size"])
    samples = (rng.choices(token_ids, k=tokens_per_text) for _ in range(text_count))
    return [" ".join(f"w{token_id}" for token_id in sample) for sample in samples]


def measure_peak_gflops() -> float:
    """Time about a second of GEMMs, because a GPU throttles after a short burst."""
    size, gemm_count = 8192, 600
    inputs, weight = torch.randn(2, size, size, dtype=torch.bfloat16, device="cuda")

    def run_gemms() -> None:
        for _ in range(gemm_count):
            torch.nn.functional.linear(inputs, weight)
        torch.cuda.synchronize()

    seconds = time_interleaved({"gemms": run_gemms})["gemms"].seconds
    return gemm_count * 2 * size**3 / 1e9 / seconds


def measure_working_megabytes(function: Callable[[], object]) -> float:
    """Call `function`, and return its peak GPU memory beyond what was allocated."""
    initial_bytes = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    function()
    return (torch.cuda.max_memory_allocated() - initial_bytes) / 1e6


def measure_time_and_memory(
    run_baseline: Callable[[], float],
    run_pplmeter: Callable[[], pplmeter.Result],
    rounds: int,
) -> BenchmarkRow:
    """Compare the two functions. The calls that measure memory are also the warm-up."""
    memory = {
        "other_megabytes": measure_working_megabytes(run_baseline),
        "megabytes": measure_working_megabytes(run_pplmeter),
    }
    timings: dict[str, Timing[Any]] = time_interleaved(
        {"baseline": run_baseline, "pplmeter": run_pplmeter}, rounds
    )
    seconds, result = timings["pplmeter"]
    row = make_speedup_row(
        timings["baseline"], Timing(seconds, result.loss), rounds, LOSS_TOLERANCE
    )
    return row | memory | {"shortcuts": result.shortcuts}


def measure_score(
    model: Model, tokenizer: Tokenizer, workload: Workload, peak_gflops: float
) -> BenchmarkRow:
    label, text_count, tokens_per_text, window, stride, rounds = workload
    texts = make_random_texts(text_count, tokens_per_text)
    row = measure_time_and_memory(
        partial(compute_guide_loss, model, tokenizer, texts, window, stride),
        lambda: pplmeter.score(
            model, texts, tokenizer, window, stride, per_document=text_count > 1
        ),
        rounds,
    )
    gflop = text_count * count_required_gflop(model, tokens_per_text, window, stride)
    return {
        "work": label,
        "tokens": text_count * tokens_per_text,
        "window": window,
        "stride": stride,
        **row,
        "peak_gigaflops": peak_gflops,
        "share": gflop / peak_gflops / row["seconds"],
    }


def measure_compare(
    model: Model, tokenizer: Tokenizer, token_count: int = 65_536, window: int = 2048
) -> BenchmarkRow:
    """Time compare(), which adds KL and top-1, against a guide loop on each model."""
    candidate, texts = copy.deepcopy(model), make_random_texts(1, token_count)
    for weight in candidate.parameters():
        weight.data = weight.data.to(torch.float8_e5m2).to(weight.dtype)

    def run_guide_loops() -> float:
        compute_guide_loss(model, tokenizer, texts, window, window)
        return float(compute_guide_loss(candidate, tokenizer, texts, window, window))

    def run_compare() -> pplmeter.Result:
        return pplmeter.compare(model, candidate, texts, tokenizer, window, window)[0]

    row = {"work": "compare", "tokens": token_count, "window": window, "stride": window}
    return row | measure_time_and_memory(run_guide_loops, run_compare, rounds=3)


def benchmark_gpu() -> Iterator[BenchmarkRow]:
    model, tokenizer = make_random_llama()
    peak_gflops = measure_peak_gflops()
    for workload in WORKLOADS:
        yield measure_score(model, tokenizer, workload, peak_gflops)
    yield measure_compare(model, tokenizer)
