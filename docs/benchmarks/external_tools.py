"""pplmeter against lm-eval and llama-perplexity, each under its own protocol."""

import io
import math
import re
import statistics
from collections.abc import Iterator
from contextlib import redirect_stderr
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
lazy from lm_eval.api.instance import Instance
lazy from lm_eval.models.huggingface import HFLM

import pplmeter

from .gguf_writer import write_gguf_variants
from .guide import load_model
from .inputs import GPT2, SMOLLM2, Model, Tokenizer, read_passage
from .utils import BenchmarkRow, measure_speedup, run_command, run_pplmeter_json

PERPLEXITY_TOKEN_COUNT, KL_TOKEN_COUNT = 8200, 16_400
KL_TOLERANCE = 0.05  # relative; llama-perplexity quantizes the logits that it stores


def measure_lm_eval(model: Model, tokenizer: Tokenizer, text: str) -> BenchmarkRow:
    harness_model = HFLM(model, tokenizer=tokenizer)
    request = Instance("loglikelihood_rolling", {}, (text,), 0)

    def run_lm_eval() -> float:
        with redirect_stderr(io.StringIO()):  # a progress bar for each window
            return -float(harness_model.loglikelihood_rolling([request])[0])

    def run_pplmeter() -> float:
        result = pplmeter.score(model, text, tokenizer, protocol="lm-eval")
        return result.loss * result.tokens_scored

    labels = {"tool": "lm-eval", "protocol": "lm-eval"}
    return labels | measure_speedup(run_lm_eval, run_pplmeter)


def run_llama_perplexity(model_path: str, text_path: Path, *options: object) -> str:
    """Run llama-perplexity on the CPU with torch's thread count; return its log."""
    process = run_command(
        *("llama-perplexity", "-m", model_path, "-f", text_path),
        *("-t", torch.get_num_threads(), "-ngl", 0, "--no-escape", *options),
    )
    return process.stdout + process.stderr


def find_group(pattern: str, log: str) -> str:
    """Return the first group of the first match of `pattern` in `log`."""
    match = re.search(pattern, log)
    assert match, f"llama-perplexity's log has no match for {pattern!r}:\n{log}"
    return match[1]


def parse_number(label_pattern: str, log: str) -> float:
    """Return the number that follows `label_pattern` in `log`."""
    return float(find_group(label_pattern + r" +([\d.]+)", log))


def get_llama_cpp_labels() -> BenchmarkRow:
    log = run_command("llama-perplexity", "--version").stderr
    return {"tool_version": find_group(r"version: (.*)", log), "protocol": "llama-cpp"}


def measure_llama_cpp(model: Model, tokenizer: Tokenizer, text: str) -> BenchmarkRow:
    """Take llama.cpp's time from its log, where it excludes loading the model."""
    evaluation_seconds = []
    with TemporaryDirectory() as directory:
        model_path = write_gguf_variants(GPT2, directory)["F32"]
        text_path = Path(directory, "text.txt")
        text_path.write_text(text, encoding="utf-8")

        def run_llama_cpp() -> float:
            log = run_llama_perplexity(model_path, text_path, "-v")
            evaluation_seconds.append(parse_number("prompt eval time =", log) / 1e3)
            return math.log(parse_number("Final estimate: PPL =", log))

        def run_pplmeter() -> float:
            return pplmeter.score(model, text, tokenizer, protocol="llama-cpp").loss

        row = measure_speedup(run_llama_cpp, run_pplmeter)
    row["other_seconds"] = statistics.median(evaluation_seconds)
    row["ratio"] = row["other_seconds"] / row["seconds"]
    return {"tool": "llama-perplexity"} | get_llama_cpp_labels() | row


def measure_llama_cpp_kl() -> BenchmarkRow:
    """Time llama-perplexity's two commands for KL against one `pplmeter compare`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    with TemporaryDirectory() as directory:
        paths = write_gguf_variants(SMOLLM2, directory, "F16", "Q4_K_M")
        reference, candidate = paths["F16"], paths["Q4_K_M"]
        text_path = Path(directory, "text.txt")
        text_path.write_text(read_passage(tokenizer, KL_TOKEN_COUNT), encoding="utf-8")

        def run_llama_cpp() -> float:
            base = "--kl-divergence-base", Path(directory, "logits")
            run_llama_perplexity(reference, text_path, *base)
            log = run_llama_perplexity(candidate, text_path, *base, "--kl-divergence")
            return parse_number("Mean +KLD:", log)

        def run_pplmeter() -> float:
            options = "--data", text_path, "--protocol", "llama-cpp"
            (result,) = run_pplmeter_json("compare", reference, candidate, *options)
            return float(result["kl"])

        row = measure_speedup(run_llama_cpp, run_pplmeter, 1, KL_TOLERANCE)
    row["kl_difference"] = row.pop("loss_difference")
    return {
        "tool": "llama-perplexity --kl-divergence",
        "model": SMOLLM2,
        "tokens": KL_TOKEN_COUNT,
        "candidate": "Q4_K_M",
        **get_llama_cpp_labels(),
        **row,
    }


def benchmark_external_tools() -> Iterator[BenchmarkRow]:
    model, tokenizer = load_model(GPT2)
    text = read_passage(tokenizer, PERPLEXITY_TOKEN_COUNT)
    labels = {"model": GPT2, "tokens": PERPLEXITY_TOKEN_COUNT}
    yield labels | measure_lm_eval(model, tokenizer, text)
    yield labels | measure_llama_cpp(model, tokenizer, text)
    yield measure_llama_cpp_kl()
