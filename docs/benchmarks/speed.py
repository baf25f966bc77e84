"""pplmeter against the guide loop, with the same model, dtype, tokens and threads."""

import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
import transformers

import pplmeter

from .guide import compute_guide_loss, load_model
from .inputs import (
    DISTILGPT2,
    GPT2,
    SMOLLM2,
    SMOLLM2_INSTRUCT,
    Chat,
    Model,
    Tokenizer,
    make_chats,
    read_passage,
)
from .roofline import measure_roofline
from .utils import (
    GUIDE_COMMAND,
    PPLMETER_COMMAND,
    BenchmarkRow,
    measure_speedup,
    run_command,
    run_pplmeter_json,
    time_interleaved,
)


class Workload(NamedTuple):
    label: str
    model_name: str
    dtype: str
    token_count: int
    window: int
    strides: list[int]
    rounds: int


LONG_TEXT_TOKEN_COUNT = 8000
LONG_TEXT_WINDOWS = {DISTILGPT2: 1024, GPT2: 1024, SMOLLM2: 2048}
WORKLOADS = [
    Workload("short", DISTILGPT2, "float32", 3000, 128, [64], 3),
    Workload("short", GPT2, "float32", 3000, 256, [256], 3),
    Workload("short", SMOLLM2, "float32", 3000, 256, [128], 3),
    Workload("larger", "HuggingFaceTB/SmolLM2-360M", "float32", 2560, 2048, [512], 3),
    Workload("sensitive", "EleutherAI/pythia-160m", "float32", 2560, 2048, [512], 3),
    Workload("documents", DISTILGPT2, "float32", 23_000, 1024, [512], 1),
    Workload("strides", GPT2, "float32", 4000, 1024, [256, 512, 1024], 1),
    Workload("long", GPT2, "bfloat16", 768, 512, [256], 1),  # the loop takes minutes
    Workload("long", SMOLLM2, "bfloat16", 2560, 2048, [512], 1),
]
SHORT_CALL_WORKLOADS = [
    Workload("paragraph", DISTILGPT2, "float32", 150, 1024, [512], 15),
    Workload("paragraph", GPT2, "float32", 150, 1024, [512], 15),
    Workload("paragraph", SMOLLM2, "float32", 150, 1024, [512], 15),
    Workload("sentence", GPT2, "float32", 20, 1024, [512], 15),
]
# The label, token count and rounds of each timed command
COMMAND_WORKLOADS = [("paragraph", 150, 5), ("long", 20_000, 1)]
DOCUMENT_COUNT, CHAT_COUNT = 1000, 500


def sample_short_documents(tokenizer: Tokenizer, text: str) -> list[str]:
    """Return DOCUMENT_COUNT random spans of `text`, each of 5 to 40 tokens."""
    token_ids, rng = tokenizer(text, verbose=False)["input_ids"], random.Random(0)
    return [
        tokenizer.decode(token_ids[start : start + rng.randint(5, 40)])
        for start in rng.sample(range(len(token_ids) - 40), DOCUMENT_COUNT)
    ]


def measure_workload(workload: Workload) -> BenchmarkRow:
    """Time `workload` on a loaded model. The loss is summed over its strides."""
    label, model_name, dtype, token_count, window, strides, rounds = workload
    model, tokenizer = load_model(model_name, dtype)
    texts = [read_passage(tokenizer, token_count)]
    if label == "documents":
        texts = sample_short_documents(tokenizer, texts[0])

    def run_guide() -> float:
        compute_loss = partial(compute_guide_loss, model, tokenizer, texts, window)
        return float(sum(map(compute_loss, strides)))

    def run_pplmeter() -> float:
        results = pplmeter.score(
            model, texts, tokenizer, window, strides, per_document=len(texts) > 1
        )
        return sum(result.loss for result in results)

    return {
        "work": label,
        "model": model_name,
        "dtype": dtype,
        "tokens": sum(map(len, tokenizer(texts, verbose=False)["input_ids"])),
        "window": window,
        "strides": strides,
        **measure_speedup(run_guide, run_pplmeter, rounds),
    }


def compute_masked_loss(model: Model, tokenizer: Tokenizer, chats: list[Chat]) -> float:
    """Score `chats` one by one, masking all but the answer and its end token."""
    encode = partial(tokenizer.apply_chat_template, return_tensors="pt")
    loss_sum, token_count = 0.0, 0
    for messages in chats:
        prompt_ids = encode(messages[:-1], add_generation_prompt=True)["input_ids"]
        token_ids = encode(messages)["input_ids"][:, :-1]  # without the last newline
        labels = token_ids.clone()
        labels[:, : prompt_ids.shape[1]] = -100
        scored_count = token_ids.shape[1] - prompt_ids.shape[1]
        with torch.no_grad():
            loss_sum += scored_count * model(token_ids, labels=labels).loss.item()
        token_count += scored_count
    return loss_sum / token_count


def measure_chats() -> BenchmarkRow:
    model, tokenizer = load_model(SMOLLM2_INSTRUCT)
    chats = make_chats(CHAT_COUNT)
    return {
        "work": "chats",
        "model": SMOLLM2_INSTRUCT,
        "dtype": "float32",
        "chats": CHAT_COUNT,
        "tokens": sum(map(len, tokenizer.apply_chat_template(chats)["input_ids"])),
        **measure_speedup(
            partial(compute_masked_loss, model, tokenizer, chats),
            lambda: pplmeter.score(model, chats, tokenizer).loss,
            rounds=1,
        ),
    }


def benchmark_speedups() -> Iterator[BenchmarkRow]:
    for model_name, window in LONG_TEXT_WINDOWS.items():
        row = measure_roofline(model_name, LONG_TEXT_TOKEN_COUNT, window, rounds=1)
        yield {"work": "long", "dtype": "float32", "strides": [row.pop("stride")]} | row
    yield from map(measure_workload, WORKLOADS)
    yield measure_chats()


def benchmark_short_calls() -> Iterator[BenchmarkRow]:
    """Call score() repeatedly on a loaded model, with a short text."""
    return map(measure_workload, SHORT_CALL_WORKLOADS)


def benchmark_command() -> Iterator[BenchmarkRow]:
    """Time whole processes, including the imports and the loading of the model."""
    run_help = partial(run_command, *PPLMETER_COMMAND, "--help")
    seconds = time_interleaved({"help": run_help}, 9)["help"].seconds
    yield {"work": "help", "rounds": 9, "seconds": seconds}
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    with TemporaryDirectory() as directory:
        path = Path(directory, "text.txt")

        def run_guide() -> float:
            process = run_command(*GUIDE_COMMAND, DISTILGPT2, path, 1024, 512)
            return float(process.stdout)

        def run_pplmeter() -> float:
            (result,) = run_pplmeter_json("score", DISTILGPT2, "--data", path)
            return float(result["loss"])

        for label, token_count, rounds in COMMAND_WORKLOADS:
            path.write_text(read_passage(tokenizer, token_count), encoding="utf-8")
            row = measure_speedup(run_guide, run_pplmeter, rounds)
            yield {"work": label, "model": DISTILGPT2, "tokens": token_count} | row
