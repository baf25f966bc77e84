"""The peak memory of the whole process, for long windows and for long texts."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from .inputs import get_data_path, read_passage, save_tiny_model
from .utils import (
    GUIDE_COMMAND,
    LOSS_TOLERANCE,
    PPLMETER_COMMAND,
    BenchmarkRow,
    profile_command,
)

# The imports that both programs need. A CUDA build of torch takes far more memory.
IMPORTS_ONLY_SCRIPT = """import json, torch
from transformers import LlamaForCausalLM
print(json.dumps(torch.__version__))"""
VOCAB_SIZE = 128_256  # Llama 3's
# Llama's LM head is a single GEMM; Cohere's also scales the logits.
MODEL_TYPES_AND_WINDOWS = [("llama", 2048), ("llama", 8192), ("cohere", 8192)]


def benchmark_long_windows() -> Iterator[BenchmarkRow]:
    imports = profile_command(sys.executable, "-c", IMPORTS_ONLY_SCRIPT)
    for model_type, window in MODEL_TYPES_AND_WINDOWS:
        with TemporaryDirectory() as directory:
            tokenizer = save_tiny_model(directory, model_type, VOCAB_SIZE, 64)
            path = Path(directory, "text.txt")
            path.write_text(read_passage(tokenizer, 9000), encoding="utf-8")
            guide = profile_command(*GUIDE_COMMAND, directory, path, window, 512)
            command = *PPLMETER_COMMAND, "score", directory, "--data", path
            with patch.dict(os.environ, NUMBA_CACHE_DIR=directory):  # an empty cache
                cold = profile_command(*command, "--window", window, "--json")
                warm = profile_command(*command, "--window", window, "--json")
        assert abs(warm.output["loss"] / guide.output - 1) < LOSS_TOLERANCE
        yield {
            "architecture": model_type,
            "vocabulary": VOCAB_SIZE,
            "window": window,
            "stride": warm.output["stride"],
            "other_megabytes": guide.peak_megabytes,
            "megabytes": warm.peak_megabytes,
            "ratio": guide.peak_megabytes / warm.peak_megabytes,
            "torch_build": imports.output,
            "library_megabytes": imports.peak_megabytes,
            "seconds": warm.seconds,
            "first_seconds": cold.seconds,
            "first_megabytes": cold.peak_megabytes,
        }


def benchmark_long_texts() -> Iterator[BenchmarkRow]:
    with TemporaryDirectory() as directory:
        save_tiny_model(directory, "llama", 50_257, 16)
        path = Path(directory, "text.txt")
        command = *PPLMETER_COMMAND, "score", directory, "--data", path
        for copy_count in 1, 10:
            path.write_bytes(get_data_path("wiki.test.raw").read_bytes() * copy_count)
            profile = profile_command(*command, "--window", 1024, "--json")
            yield {
                "copies": copy_count,
                "tokens": profile.output["tokens_scored"],
                "seconds": profile.seconds,
                "megabytes": profile.peak_megabytes,
            }
