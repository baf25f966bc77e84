"""Each protocol feeds and scores exactly the tokens that its definition names."""

import math
import random

import numpy as np
import pytest

import pplmeter
from helpers import tiny_models
from pplmeter.core.protocols import PROTOCOLS, WindowConfig

BOS = "BOS"
# protocol, tokens, stride, whether the tokenizer adds a BOS, [(row, scored positions)]
CASES = [
    (
        "sliding",
        10,
        2,
        False,
        [([0, 1, 2, 3], 3), ([2, 3, 4, 5], 2), ([4, 5, 6, 7], 2), ([6, 7, 8, 9], 2)],
    ),
    ("sliding", 10, 4, False, [([0, 1, 2, 3], 3), ([4, 5, 6, 7], 3), ([8, 9], 1)]),
    ("sliding", 9, 4, False, [([0, 1, 2, 3], 3), ([4, 5, 6, 7], 3)]),
    (
        "sliding",
        7,
        2,
        True,
        [([BOS, 0, 1, 2], 3), ([BOS, 2, 3, 4], 2), ([BOS, 4, 5, 6], 2)],
    ),
    ("sliding", 7, 4, True, [([BOS, 0, 1, 2], 3), ([BOS, 3, 4, 5], 3), ([BOS, 6], 1)]),
    (
        "hf-guide",
        7,
        2,
        True,
        [([BOS, 0, 1, 2], 3), ([1, 2, 3, 4], 2), ([3, 4, 5, 6], 2)],
    ),
    (
        "hf-guide",
        5,
        1,
        True,
        [([BOS, 0, 1, 2], 3), ([0, 1, 2, 3], 1), ([1, 2, 3, 4], 1)],
    ),
    ("gptq", 10, None, False, [([0, 1, 2, 3], 3), ([4, 5, 6, 7], 3)]),
    ("gptq", 10, None, True, [([BOS, 0, 1, 2], 3), ([3, 4, 5, 6], 3)]),
    ("llama-cpp", 10, None, False, [([0, 1, 2, 3], 1), ([4, 5, 6, 7], 1)]),
    ("llama-cpp", 10, None, True, [([BOS, 0, 1, 2], 1), ([BOS, 4, 5, 6], 1)]),
    (
        "lm-eval",
        10,
        None,
        False,
        [([BOS, 0, 1, 2, 3], 4), ([3, 4, 5, 6, 7], 4), ([5, 6, 7, 8, 9], 2)],
    ),
    ("lm-eval", 2, None, True, [([BOS, BOS, 0, 1], 3)]),
]


@pytest.mark.parametrize("protocol, n, stride, bos, windows", CASES)
def test_protocol_scores_the_expected_positions(
    llama, protocol, n, stride, bos, windows
):
    ids = tiny_models.make_token_ids(n)
    tokenizer = tiny_models.make_tokenizer("<s> $A" if bos else None)
    result = pplmeter.score(
        llama, tiny_models.make_text(ids), tokenizer, 4, stride, protocol=protocol
    )
    losses, positions, contexts = [], [], []
    for row, scored_count in windows:
        input_ids = [tiny_models.BOS if i == BOS else ids[i] for i in row]
        losses += tiny_models.compute_row_losses(llama, input_ids)[-scored_count:]
        positions += [-1 if i == BOS else i for i in row[-scored_count:]]
        contexts += range(len(row))[-scored_count:]
    assert result.tokens["position"].tolist() == positions
    assert result.tokens["context"].tolist() == contexts
    assert result.tokens["token"].tolist() == [
        [*ids, tiny_models.BOS][i] for i in positions
    ]
    assert result.tokens["loss"] == pytest.approx(losses, rel=1e-5)
    assert result.perplexity == pytest.approx(math.exp(np.mean(losses)), rel=1e-5)


def test_lm_eval_windows_match_the_harness():
    from lm_eval.utils import get_rolling_token_windows

    rng = random.Random(0)
    for _ in range(300):
        n, window = rng.randint(1, 40), rng.randint(2, 12)
        protocol, config = PROTOCOLS["lm-eval"], WindowConfig(n, window, window, 1)
        windows = [
            protocol.get_window(k, config)
            for k in range(protocol.count_windows(config))
        ]
        actual = [
            ([*range(w.start, w.stop - 1)], [*range(w.first, w.stop)]) for w in windows
        ]
        assert actual == list(get_rolling_token_windows(list(range(n)), -1, window, 1))


def test_mean_is_over_tokens_not_windows(llama, word_tokenizer):
    ids = tiny_models.make_token_ids(11)
    result = pplmeter.score(llama, tiny_models.make_text(ids), word_tokenizer, 4, 2)
    assert result.tokens_scored == 10
    assert result.loss == pytest.approx(
        np.mean(tiny_models.compute_sliding_losses(llama, ids, 4, 2))
    )


def test_several_strides_equal_separate_runs_and_share_windows(word_tokenizer):
    model = tiny_models.make_model()
    text = tiny_models.make_text(tiny_models.make_token_ids(160))
    rows = []
    separate = [
        pplmeter.score(model, text, word_tokenizer, 32, stride)
        for stride in (8, 32, 16)
    ]
    model.model.embed_tokens.register_forward_hook(
        lambda _, x, y: rows.extend(row for row in x[0] if len(row) > 16)
    )
    combined = pplmeter.score(model, text, word_tokenizer, 32, [8, 32, 16])
    assert len(rows) == separate[0].windows
    for actual, expected in zip(combined, separate, strict=True):
        assert (actual.stride, actual.bytes_scored) == (
            expected.stride,
            expected.bytes_scored,
        )
        assert actual.tokens["loss"] == pytest.approx(expected.tokens["loss"], rel=1e-5)


@pytest.mark.parametrize(
    "model_type, limit, protocol, window, stride",
    [
        ("llama", 131_072, "sliding", 2048, 512),
        ("llama", 131_072, "hf-guide", 131_072, 512),
        ("llama", 600, "sliding", 600, 300),
        ("llama", 4096, "gptq", 2048, 2048),
        ("llama", 4096, "llama-cpp", 512, 512),
        ("llama", 4096, "lm-eval", 4096, 4096),
        ("roberta", 130, "sliding", 129, 64),
        ("mpt", None, "sliding", 128, 64),
        ("bloom", None, "sliding", 2048, 512),
        ("mamba", None, "hf-guide", 2048, 512),
    ],
)
def test_default_window(word_tokenizer, model_type, limit, protocol, window, stride):
    overrides = {"max_position_embeddings": limit} if limit else {}
    model = tiny_models.make_model(
        model_type,
        **overrides,
        **{"is_decoder": True} if model_type == "roberta" else {},
    )
    text = tiny_models.make_text(
        tiny_models.make_token_ids(2100 if protocol in ("gptq", "llama-cpp") else 140)
    )
    result = pplmeter.score(model, text, word_tokenizer, protocol=protocol)
    assert (result.window, result.stride) == (window, stride)


@pytest.mark.parametrize("template", ["<s> $A", "<s> $A </s>", "$A </s>"])
@pytest.mark.parametrize("literal_prefix", [[], [tiny_models.BOS]])
def test_one_bos_and_no_eos_is_added(llama, template, literal_prefix):
    ids = tiny_models.make_token_ids(6)
    result = pplmeter.score(
        llama,
        tiny_models.make_text(literal_prefix + ids),
        tiny_models.make_tokenizer(template),
    )
    prefix = [tiny_models.BOS] if "<s>" in template else literal_prefix
    assert result.tokens["loss"] == pytest.approx(
        tiny_models.compute_row_losses(llama, prefix + ids)
    )


@pytest.mark.parametrize("batch_size", [None, 1, 2, 100])
def test_batched_documents_match_unbatched(llama, batch_size):
    """With a tokenizer that pads on the left, with EOS, and real EOS in the text."""
    tokenizer = tiny_models.make_tokenizer(padding_side="left", pad_token="</s>")
    rows = [
        tiny_models.make_token_ids(3),
        [*tiny_models.make_token_ids(29), tiny_models.EOS],
        [5],
        [],
        [9, tiny_models.EOS, *tiny_models.make_token_ids(24)],
    ]
    result = pplmeter.score(
        llama,
        map(tiny_models.make_text, rows),
        tokenizer,
        per_document=True,
        batch_size=batch_size,
    )
    assert [d.skipped for d in result.documents] == [False, False, True, True, False]
    assert [d.tokens_scored for d in result.documents] == [2, 29, 0, 0, 25]
    expected = [
        loss
        for row in rows
        if row
        for loss in tiny_models.compute_row_losses(llama, row)
    ]
    assert result.tokens["loss"] == pytest.approx(expected, rel=1e-5)


def test_max_tokens_excludes_the_bos(llama):
    tokenizer = tiny_models.make_tokenizer("<s> $A")
    rows = [tiny_models.make_text(tiny_models.make_token_ids(8))] * 3
    assert pplmeter.score(llama, rows[0], tokenizer, max_tokens=5).tokens_scored == 5
    result = pplmeter.score(llama, rows, tokenizer, max_tokens=11, per_document=True)
    assert [d.tokens_scored for d in result.documents] == [8, 3]


def test_sample_takes_seeded_windows_of_the_full_run(llama, word_tokenizer):
    def run_score(**options):
        return pplmeter.score(
            llama,
            tiny_models.make_text(tiny_models.make_token_ids(800)),
            word_tokenizer,
            16,
            8,
            **options,
        )

    full, sample = run_score(), run_score(sample=10, seed=1)
    assert (sample.windows, sample.sample, sample.seed) == (10, 10, 1)
    expected_losses = full.tokens["loss"][sample.tokens["position"] - 1]
    assert sample.tokens["loss"] == pytest.approx(expected_losses, rel=1e-5)
    assert sample.bytes_scored == sum(len(f" w{i}") for i in sample.tokens["token"])
    assert (
        run_score(sample=10, seed=1).loss
        == sample.loss
        != run_score(sample=10, seed=2).loss
    )
    oversampled = run_score(sample=1000)
    assert (oversampled.interval, oversampled.sample) == (full.interval, None)
