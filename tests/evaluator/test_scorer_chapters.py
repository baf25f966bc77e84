"""The programs that part three prints, against pplmeter and against their records."""

import json

import numpy as np
import pytest
import torch

import pplmeter
import tangle
from benchmarks import examples, guide
from helpers import tiny_models

RECORD_ROWS = json.loads(tangle.read_text("docs/records/examples.json"))["rows"]


def find_example_rows(example):
    return [row for row in RECORD_ROWS if row["example"] == example]


@pytest.fixture(scope="module")
def scorer():
    return examples.run_listing(examples.read_scorer_listing("ko"))[0]


def test_both_editions_print_the_same_scorer():
    assert examples.read_scorer_listing("ko") == examples.read_scorer_listing("ja")


@pytest.mark.parametrize("sizes", [(), (128, 48), (137, 137), (64, 63)])
def test_scorer_listing_matches_pplmeter(scorer, sizes):
    model, tokenizer, text = scorer["model"], scorer["tokenizer"], scorer["text"]
    result = pplmeter.score(model, text, tokenizer, *sizes)
    losses = scorer["compute_token_losses"](text, *sizes)
    np.testing.assert_allclose(losses, result.tokens["loss"], atol=1e-3)
    assert np.mean(losses) == pytest.approx(result.loss, rel=2e-5)


def test_listings_reproduce_their_records(scorer):
    (row,) = find_example_rows("scorer")
    assert len(scorer["losses"]) == row["tokens"]
    assert np.exp(np.mean(scorer["losses"])) == pytest.approx(row["perplexity"], 1e-4)
    (row,) = find_example_rows("guide")
    *_, window, stride = row["command"].split()
    loss = guide.compute_guide_loss(
        scorer["model"], scorer["tokenizer"], [scorer["text"]], int(window), int(stride)
    )
    assert loss == pytest.approx(float(row["output"]), rel=1e-4)


@pytest.mark.parametrize("text", [*examples.SENTENCES.values(), "a 🙂  뷁の魔\n"])
def test_shading_shows_each_character_once_and_keeps_every_loss(scorer, text):
    segments = examples.segment_text(scorer, text)
    assert "".join(segment["text"] for segment in segments) == text
    assert all(
        sum(segment["bytes"]) == len(segment["text"].encode()) for segment in segments
    )
    losses = [loss for segment in segments for loss in segment["losses"]]
    assert losses == [None, *scorer["compute_token_losses"](text)]


@pytest.mark.parametrize("template", [None, "<s> $A"])
@pytest.mark.parametrize(
    ("length", "window", "stride"), [(11, 4, 2), (9, 4, 4), (3, 8, 2), (300, None, 50)]
)
def test_guide_loop_matches_the_hf_guide_protocol(
    llama, template, length, window, stride
):
    tokenizer = tiny_models.make_tokenizer(template)
    text = tiny_models.make_text(tiny_models.make_token_ids(length))
    result = pplmeter.score(llama, text, tokenizer, window, stride, protocol="hf-guide")
    window = window or llama.config.max_position_embeddings
    loss = guide.compute_guide_loss(llama, tokenizer, [text], window, stride)
    assert loss == pytest.approx(result.loss, rel=2e-5)
    ids = torch.tensor([tokenizer.encode(text)])
    counts = [
        count for _, count in guide.iter_window_losses(llama, ids, window, stride)
    ]
    assert sum(counts) == result.tokens_scored


@pytest.mark.parametrize("edition", tangle.EDITIONS)
@pytest.mark.parametrize(
    "chapter",
    [
        "16-guide-loop",
        "17-tokens",
        "18-protocols",
        "19-quantised-models",
        "20-memory",
        "21-speed",
    ],
)
def test_visible_blocks_run_without_hidden_blocks(edition, chapter):
    path = f"docs/{edition}/{chapter}.md"
    blocks = tangle.iter_blocks(path, tangle.read_text(path))
    visible_code = [block.code for block in blocks if "source" in block.attributes]
    _, output = examples.run_listing("\n\n".join(visible_code))
    assert len(output.splitlines()) >= len(visible_code) > 0
