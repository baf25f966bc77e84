"""python -m benchmarks [NAME...]: regenerate the records that the book shows."""

import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from datetime import date
from importlib.metadata import distributions, version
from pathlib import Path
from typing import NotRequired, TypedDict

import torch
import transformers

from . import (
    accuracy,
    coverage,
    decision,
    examples,
    external_tools,
    features,
    gpu,
    llama_cpp,
    memory,
    quantization,
    roofline,
    sampling,
    speed,
    word_cache,
)
from .utils import BenchmarkRow

RECORDS_DIRECTORY = Path(__file__).resolve().parents[1] / "records"
BENCHMARKS: dict[str, Callable[[], Iterable[BenchmarkRow]]] = {
    "speed": speed.benchmark_speedups,
    "brief": speed.benchmark_short_calls,
    "limit": roofline.benchmark_roofline,
    "steps": roofline.benchmark_optimization_steps,
    "decision": decision.benchmark_decisions,
    "features": features.benchmark_features,
    "word-cache": word_cache.benchmark_word_cache,
    "gpu": gpu.benchmark_gpu,
    "command": speed.benchmark_command,
    "peers": external_tools.benchmark_external_tools,
    "llama-cpp": llama_cpp.benchmark_llama_cpp,
    "memory": memory.benchmark_long_windows,
    "scaling": memory.benchmark_long_texts,
    "sampling": sampling.benchmark_sampling,
    "coverage": coverage.benchmark_coverage,
    "quantisation": quantization.benchmark_quantization,
    "languages": accuracy.benchmark_languages,
    "protocols": accuracy.benchmark_protocols,
    "examples": examples.record_examples,
}
PER_INSTRUCTION_SET = {"limit", "decision"}  # the book compares AVX2 with AVX-512
REQUIRES_LLAMA_CPP = {"decision", "llama-cpp", "peers", "quantisation"}
PACKAGES = "torch", "transformers", "tokenizers", "numba", "bitsandbytes", "lm-eval"


class BenchmarkRecord(TypedDict):
    """A file in docs/records/: a benchmark's rows and the environment they ran in."""

    command: str
    date: str
    cpu: str
    instructions: str
    threads: int
    versions: dict[str, str]
    rows: list[BenchmarkRow]
    gpu: NotRequired[str]


def get_cpu_name() -> str:
    """Include Linux's CPU family, since a virtual machine may report only the brand."""
    name = str(torch.cpu.get_capabilities().get("cpu_name", platform.machine()))
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    match = re.search(r"cpu family\s*: (\d+)", text)
    return f"{name} (family {match[1]})" if match else name


def get_versions() -> dict[str, str]:
    installed = [name for name in PACKAGES if any(distributions(name=name))]
    versions = {name: version(name) for name in installed}
    return {"python": platform.python_version()} | versions


def check_requirements(names: list[str]) -> None:
    """Exit with a message unless all the benchmarks in `names` can run."""
    if unknown := [name for name in names if name not in BENCHMARKS]:
        sys.exit(f"ONLY must be some of {' '.join(BENCHMARKS)}; got {unknown[0]}")
    if "gpu" in names and not torch.cuda.is_available():
        sys.exit("ONLY=gpu requires a CUDA GPU with 80 GB of memory")
    if names != ["gpu"] and "LOSSBOOK_DATA" not in os.environ:
        sys.exit(
            "Set LOSSBOOK_DATA to a directory that contains wiki.test.raw and "
            "udhr.{ko,ja,en}.txt"
        )
    if REQUIRES_LLAMA_CPP.intersection(names):
        for program in "llama-perplexity", "llama-quantize", "llama-server":
            if not shutil.which(program):
                sys.exit(f"{program} is not on PATH; install llama.cpp")


def run_benchmark(name: str) -> BenchmarkRecord:
    """Run the benchmark `name`, printing each row as it is measured."""
    print(f"== {name}", flush=True)
    rows = []
    for row in BENCHMARKS[name]():
        print(json.dumps(row)[:400], flush=True)
        rows.append(row)
    record = BenchmarkRecord(
        command=f"make bench ONLY={name}",
        date=date.today().isoformat(),
        cpu=get_cpu_name(),
        instructions=torch.backends.cpu.get_cpu_capability(),
        threads=torch.get_num_threads(),
        versions=get_versions(),
        rows=rows,
    )
    if name == "gpu":
        record["gpu"] = torch.cuda.get_device_name()
    return record


def write_record(name: str, record: BenchmarkRecord) -> None:
    if name in PER_INSTRUCTION_SET:
        name += f"-{record['instructions'].lower()}"
    RECORDS_DIRECTORY.mkdir(exist_ok=True)
    (RECORDS_DIRECTORY / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")


def main(names: list[str]) -> None:
    """Record the benchmarks in `names`, or all but `gpu` if it is empty."""
    names = names or [name for name in BENCHMARKS if name != "gpu"]
    check_requirements(names)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in names:
        write_record(name, run_benchmark(name))


if __name__ == "__main__":
    main(sys.argv[1:])
