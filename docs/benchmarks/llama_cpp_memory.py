"""The memory of the llama.cpp backend, against llama-server's own."""

import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import torch
import transformers

from pplmeter.backends.llama_cpp.installation import find_installation
from pplmeter.backends.llama_cpp.server import run_server

from .gguf_writer import quantize_gguf, write_gguf
from .inputs import SMOLLM2, get_wikitext_spec
from .utils import PPLMETER_COMMAND, BenchmarkRow

MEMORY_WINDOW = 2048
LARGE_HEAD_SHAPE = 151_936, 2048  # Qwen3-1.7B's, which takes 1.2 GB in float32


def measure_child_megabytes(function: Callable[[], object]) -> float:
    """Return the peak memory of all the processes that `function` starts.

    On Linux this is the sum of their PSS, which counts a shared page once.
    """
    peak_bytes = 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(function)
        while not future.done():
            children = psutil.Process().children(recursive=True)
            try:
                usages = [child.memory_full_info() for child in children]
            except psutil.NoSuchProcess:
                continue
            total = sum(getattr(usage, "pss", usage.rss) for usage in usages)
            peak_bytes = max(peak_bytes, total)
            time.sleep(0.2)
    future.result()
    return peak_bytes / 1e6


def run_bare_server(path: str, returns_hidden_states: bool) -> None:
    """Send one window to a llama-server on `path`, to embed it or to continue it."""
    size, token_ids = str(MEMORY_WINDOW), list(range(MEMORY_WINDOW))
    options: dict[str, str | None] = {"ctx-size": size, "device": "none"}
    options["threads"] = str(torch.get_num_threads())
    request: tuple[str, object] = (
        "/completion",
        {"prompt": token_ids[:-2], "n_predict": 1},
    )
    if returns_hidden_states:
        options |= {"embeddings": None, "pooling": "none"}
        options |= {"batch-size": size, "ubatch-size": size}
        request = "/embedding", {"content": token_ids}
    with run_server(find_installation(path), Path(path), options) as server:
        server.send_request(*request)


def measure_memory(label: str, path: str) -> BenchmarkRow:
    """Measure `pplmeter score` on one window of `path`, and llama-server alone."""
    command = [*PPLMETER_COMMAND, "score", f"{path}:llama.cpp", "--device", "cpu"]
    command += ["--data", get_wikitext_spec(), "--window", str(MEMORY_WINDOW)]
    command += ["--max-tokens", str(MEMORY_WINDOW)]
    megabytes = measure_child_megabytes(
        partial(subprocess.run, command, check=True, capture_output=True)
    )
    server_megabytes, generation_megabytes = (
        measure_child_megabytes(partial(run_bare_server, path, returns_hidden_states))
        for returns_hidden_states in (True, False)
    )
    return {
        "work": "memory",
        "model": label,
        "window": MEMORY_WINDOW,
        "megabytes": megabytes,
        "server_megabytes": server_megabytes,
        "generation_megabytes": generation_megabytes,
        "extra_megabytes": megabytes - server_megabytes,
    }


def write_large_head_model(directory: Path) -> str:
    """Write a random one-layer Q8_0 model with an output matrix of LARGE_HEAD_SHAPE."""
    torch.manual_seed(0)
    vocabulary_size, hidden_size = LARGE_HEAD_SHAPE
    config = transformers.AutoConfig.for_model(
        "qwen3",
        vocab_size=vocabulary_size,
        hidden_size=hidden_size,
        intermediate_size=hidden_size,
        num_hidden_layers=1,
        tie_word_embeddings=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    path = write_gguf(model, tokenizer, directory / "large-F32.gguf")
    return str(quantize_gguf(path, "Q8_0", directory / "large-Q8_0.gguf"))
