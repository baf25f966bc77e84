"""The real model's outputs that the chapters show, produced by the chapters' code."""

import io
import math
import shlex
import sys
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from statistics import fmean
from typing import Any, TypedDict

import pplmeter
import tangle
from pplmeter.data import wikitext

from .inputs import Model, Tokenizer, get_data_path
from .utils import PPLMETER_COMMAND, BenchmarkRow, run_command

SENTENCES = {
    "en": "The model predicts the next token, and we score the next token.",
    "ko": "모델은 다음 토큰을 예측하고, 우리는 다음 토큰을 채점합니다.",
    "ja": "モデルは次のトークンを予測し、私たちは次のトークンを採点します。",
}
COMMANDS = {
    "first": "pplmeter score distilbert/distilgpt2 --data LICENSE",
    "guide": "python docs/benchmarks/guide.py distilbert/distilgpt2 LICENSE 128 32",
}
PROGRAMS = {"python": (sys.executable,), "pplmeter": PPLMETER_COMMAND}


class TextSegment(TypedDict):
    """Whole characters, with the loss and the size in bytes of each of their tokens."""

    text: str
    losses: list[float | None]  # None for the first token of the text
    bytes: list[int]


def read_scorer_listing(edition: str) -> str:
    """Return the scorer program printed in chapter 15 of `edition`."""
    path = f"docs/{edition}/15-scorer.md"
    blocks = tangle.iter_blocks(path, tangle.read_text(path))
    (code,) = (
        block.code for block in blocks if "def compute_token_losses" in block.code
    )
    return code


def run_listing(code: str) -> tuple[dict[str, Any], str]:
    """Execute `code` in the project root, and return its globals and its stdout."""
    namespace: dict[str, Any] = {}
    with chdir(tangle.ROOT), redirect_stdout(io.StringIO()) as stdout:
        exec(code, namespace)
    return namespace, stdout.getvalue()


def run_command_line(command_line: str) -> str:
    """Run `command_line` in the project root with this Python; return its stdout."""
    program, *arguments = shlex.split(command_line)
    return run_command(*PROGRAMS[program], *arguments, cwd=tangle.ROOT).stdout


def segment_text(scorer: dict[str, Any], text: str) -> list[TextSegment]:
    """Split `text` at each offset that is both a token and a character boundary.

    `scorer` is the globals of the scorer listing.
    """
    encoding = scorer["tokenizer"](text, return_offsets_mapping=True)
    losses = [None, *scorer["compute_token_losses"](text)]
    segments: list[TextSegment] = []
    previous_stop = 0
    for (start, stop), token, loss in zip(
        encoding["offset_mapping"], encoding.tokens(), losses, strict=True
    ):
        if start >= previous_stop:
            segments.append({"text": "", "losses": [], "bytes": []})
        segments[-1]["text"] += text[previous_stop:stop]
        segments[-1]["losses"].append(loss)
        segments[-1]["bytes"].append(len(token))  # byte-level BPE: a character a byte
        previous_stop = stop
    return segments


def score_lm_eval_steps(model: Model, tokenizer: Tokenizer) -> Iterator[BenchmarkRow]:
    """Change disjoint sliding windows into lm-eval's protocol, one step at a time."""
    raw_text = get_data_path("wiki.test.raw").read_text(encoding="utf-8")
    pages = wikitext.split_pages(wikitext.split_rows(raw_text))[:2]
    rows = wikitext.split_rows("\n".join(pages))
    detokenized_pages = [wikitext.detokenize_page(page) for page in pages]
    steps: list[tuple[str, str | list[str], dict[str, Any]]] = [
        ("joined", "\n\n".join(rows), {"stride": 1024}),
        ("raw", "\n".join(pages), {"stride": 1024}),
        ("respaced", "\n".join(detokenized_pages), {"stride": 1024}),
        ("lm-eval", detokenized_pages, {"protocol": "lm-eval"}),
    ]
    for step, text, options in steps:
        result = pplmeter.score(model, text, tokenizer, **options)
        yield {"step": step, "tokens": result.tokens_scored, "loss": result.loss}


def record_examples() -> Iterator[BenchmarkRow]:
    code = read_scorer_listing("ko")
    scorer, stdout = run_listing(code)
    model, tokenizer, text = scorer["model"], scorer["tokenizer"], scorer["text"]
    token_count = len(scorer["losses"])
    _, unshifted_stdout = run_listing(code.replace("inputs[1:]", "inputs[:-1]"))
    second_copy_losses = scorer["compute_token_losses"](text * 2)[-token_count:]
    yield {
        "example": "scorer",
        "output": stdout,
        "tokens": token_count,
        "perplexity": math.exp(fmean(scorer["losses"])),
        "vocabulary": model.config.vocab_size,
        "unshifted_output": unshifted_stdout,
        "second_copy": math.exp(fmean(second_copy_losses)),
    }
    for language, sentence in SENTENCES.items():
        segments = segment_text(scorer, sentence)
        yield {"example": "sentence", "language": language, "pieces": segments}
    for name, command in COMMANDS.items():
        yield {"example": name, "command": command, "output": run_command_line(command)}
    for window in 128, None:
        result = pplmeter.score(
            model, text, tokenizer, window, stride=32, protocol="hf-guide"
        )
        yield {"example": "hf-guide", "window": result.window, "loss": result.loss}
    for row in score_lm_eval_steps(model, tokenizer):
        yield {"example": "towards-lm-eval"} | row
