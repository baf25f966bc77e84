"""Factories of synthetic result rows, so that the report's tests need no model."""

import math
from hashlib import sha256

import numpy as np

from pplmeter.results import (
    Comparison,
    DocumentResult,
    Failure,
    GateResult,
    GroupResult,
    Passage,
    PassageSegment,
    Result,
)


def make_result(model="org/base", perplexity=20.0, **overrides):
    loss = math.log(perplexity)
    defaults = {
        "interval": (perplexity * 0.95, perplexity * 1.05),
        **{"loss": loss, "bits_per_token": loss / math.log(2), "bits_per_byte": 1.0},
        **{"bits_per_character": 1.1, "word_perplexity": 50.0, "unknown_tokens": 0},
        **{"tokens_scored": 4000, "bytes_scored": 16000, "characters_scored": 15000},
        **{"words_scored": 3000, "protocol": "sliding", "window": 128, "stride": 64},
        **dict.fromkeys(["bos", "max_tokens", "sample", "seed", "quantization"]),
        **{"windows": 62, "windows_in_text": 62, "data": "text.txt", "documents": None},
        **{"revision": "cd" * 20, "dtype": "float32"},
        **{"device": "cpu", "weights_bytes": 999_000_000, "shortcuts": []},
        **{"stored_bytes": 200_000_000, "bits_per_weight": 16.0, "seconds": 2.0},
        **{"tokens_per_second": 2000.0, "versions": {"torch": "2.13.0"}},
    }
    defaults["text_sha256"] = sha256(
        overrides.get("data", "").encode(errors="replace")
    ).hexdigest()
    return Result(model=model, perplexity=perplexity, **defaults | overrides)


def make_comparison(model="org/small", ratio=1.082, reference=None, **overrides):
    reference = reference or make_result()
    margin = abs(math.log(ratio or 1)) * 0.3 if ratio != math.inf else 0
    defaults = {
        "model": model,
        "perplexity": reference.perplexity * (ratio or 3),
        "loss": reference.loss + min(math.log(ratio or 3), 800),
        "stored_bytes": reference.stored_bytes and 84_000_000,
        "bits_per_weight": reference.bits_per_weight and 6.72,
        "verdict": "worse" if (ratio or 2) > 1 else "better",
        "reference": reference,
        "reference_perplexity": reference.perplexity,
        "reference_bits_per_byte": reference.bits_per_byte,
    }
    if ratio:
        defaults |= {
            "ratio": ratio,
            "ratio_interval": (ratio / math.exp(margin), ratio * math.exp(margin)),
            **{"kl": 0.09, "kl_percentiles": {"99": 0.6}, "top1_agreement": 0.81},
        }
    return Comparison(**vars(reference) | defaults | overrides)


def make_token_table(loss_delta=None, document_count=1, noise=0.3, token_count=4000):
    """Return per-token arrays with a mean loss of 3 and standard deviation `noise`.

    With `loss_delta`, they are a comparison's, and the loss is that much higher. Each
    window scores 64 tokens.
    """
    indices = np.arange(token_count)
    offsets = np.random.default_rng(0).normal(0, noise, token_count)
    table = {
        "document": indices * document_count // token_count,
        "position": indices % (token_count // document_count) + 1,
        "context": indices % 64 + 64,
        "loss": 3 + (loss_delta or 0) + offsets,
    }
    return (
        table
        if loss_delta is None
        else table | {"reference_loss": np.full(token_count, 3.0)}
    )


def make_rows_containing(text):
    """Return a comparison and a failure with `text` in every user-supplied field."""
    row = make_comparison(
        text,
        reference=make_result(text + " 0", data=text),
        quantization=text,
        caveats=[text],
        note=text,
        passed=False,
        gates=[GateResult("max_kl", 0.01, "failed", "x " + text)],
        groups=[GroupResult(text, 9, 3.0, 20.0, verdict="undecided")],
        documents=[make_document(0, 9, 1.0, text), make_document(1, 9, 0.0)],
        tokens=make_token_table(0.1),
        passages=[Passage(0, text, 1, [PassageSegment("w", 1, 3.0, 2.0)], text)],
    )
    return [row, Failure(text + " 1", text, f"cannot open {text}")]


def make_document(index, token_count, loss_delta, name=None):
    """Return a compared document whose loss is `loss_delta` above the reference's 3."""
    loss = 3 + loss_delta
    return DocumentResult(
        index,
        False,
        token_count,
        loss,
        math.exp(loss),
        name,
        3.0,
        math.exp(3),
        math.exp(loss_delta),
        0.1,
    )


def make_mixed_rows():
    """Return one row of every kind that an output directory can hold."""
    sampled = make_result(
        sample=20,
        missed_fraction=0.113,
        windows=20,
        seed=0,
        precision=0.01,
        perplexity=23.0,
    )
    unsized = make_result(data="old.txt", stored_bytes=None, bits_per_weight=None)
    passed_gate = GateResult(
        "max_ratio", 1.05, "passed", "ratio 1.0001 meets --max-ratio 1.05"
    )
    undecided_gate = GateResult(
        "max_ratio", 1.05, "undecided", "ratio 1.04 straddles the limit"
    )
    group = GroupResult("수학", 900, 3.1, 22.0, None, 3.0, 20.0, 1.1, (1.05, 1.15), 0.1)
    return [
        make_result(tokens=make_token_table()),
        make_result(stride=128, tokens=make_token_table(document_count=8)),
        make_comparison(
            "/home/김 철수/실험/" + "아주긴이름" * 9 + "/model-Q4_K_M.gguf",
            quantization="Q4_K_M",
            caveats=["the weights are measured, not llama.cpp's kernels"],
            groups=[group],
            tokens=make_token_table(0.08),
        ),
        make_comparison("org/tiny-change", 1.00012, passed=True, gates=[passed_gate]),
        make_comparison("org/better", 0.97, stored_bytes=200_000_000),
        make_comparison(
            "org/same", 1.0, verdict="not distinguishable", top1_agreement=1.0, kl=0.0
        ),
        make_comparison(
            "org/sample", 1.04, sampled, passed=False, gates=[undecided_gate]
        ),
        make_comparison("org/short", 1.2, verdict="undecided", ratio_interval=None),
        make_comparison("org/broken", math.inf),
        make_comparison("org/wild", 4000.0),
        make_comparison(
            "org/other-tokens",
            None,
            bits_per_byte=1.02,
            bits_per_byte_change_interval=(0.01, 0.03),
            note="the tokenizers differ",
        ),
        make_comparison("org/lossy", None, verdict="undecided", bits_per_byte=None),
        make_comparison("org/small", 1.05, make_result(stride=128)),
        make_comparison("org/old", 1.1, unsized),
        Failure("/home/me/gone", "text.txt", "there is no directory /home/me/gone"),
        Failure("org/lost", "never.txt", "out of memory"),
    ]
