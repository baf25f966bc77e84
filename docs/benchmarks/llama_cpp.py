"""The llama.cpp backend against llama.cpp's own programs: values, memory and time."""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

import pplmeter
from pplmeter.core.sampling import iter_sample_sizes

from .external_tools import get_llama_cpp_labels, parse_number, run_llama_perplexity
from .gguf_writer import quantize_gguf, write_gguf, write_gguf_variants
from .guide import load_model
from .inputs import DISTILGPT2, SMOLLM2, get_data_path, get_wikitext_spec
from .llama_cpp_memory import LARGE_HEAD_SHAPE, measure_memory, write_large_head_model
from .utils import BenchmarkRow, run_pplmeter_json, time_call

CHUNK_TOKENS, ACCURACY_CHUNK_COUNT, TIMED_CHUNK_COUNTS = 512, 2, (4, 12)
CACHE_TYPES = "f16", "q8_0", "q4_0"
PERPLEXITY_TOLERANCE, KL_TOLERANCE = 0.001, 0.02  # relative
PRECISION = 0.01
# The weight type and the KV cache type of each candidate.
CANDIDATES = [(name, "f16") for name in ("Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0")]
CANDIDATES += [("Q8_0", "q8_0")]
CANDIDATE_FIELDS = "quantization", "dtype", "ratio", "ratio_interval", "kl", "windows"


def format_spec(path: str, cache_type: str = "f16") -> str:
    return f"{path}:llama.cpp,cache-type-k={cache_type},cache-type-v={cache_type}"


def run_chunks(
    path: str, chunk_count: int, logits_path: Path, cache_type: str | None = None
) -> str:
    """Return llama-perplexity's log for the first `chunk_count` chunks of WikiText-2.

    With a `cache_type` it compares `path` with `logits_path`; without, it writes them.
    """
    flags = ["--chunks", chunk_count, "--kl-divergence-base", logits_path]
    if cache_type:
        flags += ["--kl-divergence", "-ctk", cache_type, "-ctv", cache_type]
    return run_llama_perplexity(path, get_data_path("wiki.test.raw"), *flags)


def write_granite_variants(directory: Path) -> dict[str, str]:
    """Write SmolLM2 as the equivalent Granite model, whose logits are divided by 8."""
    model, tokenizer = load_model(SMOLLM2)
    values = model.config.to_dict()
    del values["model_type"]
    model.config = transformers.GraniteConfig(
        **values, logits_scaling=8.0, attention_multiplier=values["head_dim"] ** -0.5
    )
    model.get_parameter("model.norm.weight").data *= 8
    path = write_gguf(model, tokenizer, directory / "granite-F32.gguf")
    quantized_path = quantize_gguf(path, "Q4_0", directory / "granite-Q4_0.gguf")
    return {"F32": str(path), "Q4_0": str(quantized_path)}


def measure_accuracy(
    architecture: str, paths: dict[str, str], weight_type: str, logits_path: Path
) -> Iterator[BenchmarkRow]:
    """Compare `paths[weight_type]` with its F32 file, in both programs."""
    reference, candidate = paths["F32"], paths[weight_type]
    run_chunks(reference, ACCURACY_CHUNK_COUNT, logits_path)
    token_count = ACCURACY_CHUNK_COUNT * CHUNK_TOKENS
    results = pplmeter.compare(
        format_spec(reference),
        [format_spec(candidate, cache_type) for cache_type in CACHE_TYPES],
        pplmeter.read(get_wikitext_spec()),
        protocol="llama-cpp",
        max_tokens=token_count,
        device="cpu",
    )
    for cache_type, result in zip(CACHE_TYPES, results, strict=True):
        log = run_chunks(candidate, ACCURACY_CHUNK_COUNT, logits_path, cache_type)
        other_perplexity = parse_number(r"Mean PPL\(Q\) +:", log)
        other_kl = parse_number("Mean +KLD:", log)
        assert result.kl is not None
        yield {
            "work": "accuracy",
            "architecture": architecture,
            "quantization": result.quantization,
            "cache_type": cache_type,
            "tokens": token_count,
            "perplexity": result.perplexity,
            "other_perplexity": other_perplexity,
            "perplexity_difference": abs(result.perplexity / other_perplexity - 1),
            "perplexity_tolerance": PERPLEXITY_TOLERANCE,
            "kl": result.kl,
            "other_kl": other_kl,
            "kl_difference": abs(result.kl / other_kl - 1),
            "kl_tolerance": KL_TOLERANCE,
        }


def estimate_window_count(result: dict[str, Any]) -> int:
    """Return the sample size at which the interval of `result` reaches PRECISION."""
    total, (lower, upper) = result["windows_in_text"], result["ratio_interval"]
    squared_half_width = (math.log(upper / lower) / 2) ** 2
    variance = squared_half_width / (1 / result["windows"] - 1 / total)
    return next(
        size
        for size in iter_sample_sizes(total)
        if variance * (1 / size - 1 / total) <= PRECISION**2
    )


def fit_linear_time[T](function: Callable[[int], T]) -> tuple[float, float, T]:
    """Time `function` on each of TIMED_CHUNK_COUNTS.

    Returns:
        The fixed seconds, the seconds for each chunk, and the longer call's value.
    """
    short, long = (time_call(partial(function, count)) for count in TIMED_CHUNK_COUNTS)
    short_count, long_count = TIMED_CHUNK_COUNTS
    chunk_seconds = (long.seconds - short.seconds) / (long_count - short_count)
    return max(long.seconds - chunk_seconds * long_count, 0), chunk_seconds, long.value


def measure_decision(paths: dict[str, str], logits_path: Path) -> BenchmarkRow:
    """Time CANDIDATES to PRECISION, against llama-perplexity's runs on the whole text.

    Both times are extrapolated from TIMED_CHUNK_COUNTS, since together they take hours.
    """
    specs = [format_spec(paths[name], cache_type) for name, cache_type in CANDIDATES]

    def run_pplmeter(chunk_count: int) -> list[dict[str, Any]]:
        return run_pplmeter_json(
            *("compare", format_spec(paths["F16"]), *specs, "--device", "cpu"),
            *("--data", get_wikitext_spec(), "--protocol", "llama-cpp"),
            *("--sample", chunk_count),
        )

    def run_llama_cpp(chunk_count: int) -> None:
        run_chunks(paths["F16"], chunk_count, logits_path)
        for name, cache_type in CANDIDATES:
            run_chunks(paths[name], chunk_count, logits_path, cache_type)

    fixed_seconds, chunk_seconds, results = fit_linear_time(run_pplmeter)
    window_counts = list(map(estimate_window_count, results))
    mean_count = statistics.mean([max(window_counts), *window_counts])  # all six models
    seconds = fixed_seconds + chunk_seconds * mean_count
    other_fixed_seconds, other_chunk_seconds, _ = fit_linear_time(run_llama_cpp)
    total_count = results[0]["windows_in_text"]
    other_seconds = other_fixed_seconds + other_chunk_seconds * total_count
    return {
        "work": "decision",
        "model": SMOLLM2,
        "precision": PRECISION,
        "windows_in_text": total_count,
        "timed_windows": TIMED_CHUNK_COUNTS[-1],
        "window_seconds": chunk_seconds,
        "other_window_seconds": other_chunk_seconds,
        "seconds": seconds,
        "other_seconds": other_seconds,
        "ratio": other_seconds / seconds,
        "candidates": [
            {name: result[name] for name in CANDIDATE_FIELDS}
            | {"estimated_windows": count}
            for result, count in zip(results, window_counts, strict=True)
        ],
    }


def iter_rows(directory: Path) -> Iterator[BenchmarkRow]:
    logits_path = directory / "logits"
    weight_types = dict.fromkeys(["F16", *(name for name, _ in CANDIDATES)])
    gpt2_paths = write_gguf_variants(DISTILGPT2, directory, "Q4_K_M")
    llama_paths = write_gguf_variants(SMOLLM2, directory, *weight_types)
    yield from measure_accuracy("llama", llama_paths, "Q8_0", logits_path)
    yield from measure_accuracy("gpt2", gpt2_paths, "Q4_K_M", logits_path)
    granite_paths = write_granite_variants(directory)
    yield from measure_accuracy("granite", granite_paths, "Q4_0", logits_path)
    yield measure_memory(SMOLLM2, llama_paths["Q8_0"])
    label = "random, {} x {} output matrix".format(*LARGE_HEAD_SHAPE)
    yield measure_memory(label, write_large_head_model(directory))
    yield measure_decision(llama_paths, logits_path)


def benchmark_llama_cpp() -> Iterator[BenchmarkRow]:
    labels = {"tool_version": get_llama_cpp_labels()["tool_version"]}
    with TemporaryDirectory() as directory:
        for row in iter_rows(Path(directory)):
            yield row | labels
