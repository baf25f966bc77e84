"""A candidate that is given the reference's tokens still pays for its own tokenizer."""

import math

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

import pplmeter
from helpers.bigram_backend import make_bigram_model

pytestmark = pytest.mark.usefixtures("bigram_backend")
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def make_tokenizer(merges):
    vocabulary = {token: index for index, token in enumerate([*LETTERS, "yz"])}
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("options", [{}, {"precision": 0.01}, {"protocol": "gptq"}])
def test_the_cost_is_measured_and_counts_against_a_gate(
    tmp_path, batch_counter, options
):
    letters = np.random.default_rng(0).choice(list(LETTERS[:24]), 6000).tolist()
    for position in 5, 20, 70, 900, 3000, 3100, 5999:
        letters[position] = "yz"
    text, tokenizers = (
        "".join(letters),
        [make_tokenizer([("y", "z")]), make_tokenizer([])],
    )
    model = make_bigram_model(has_rebuilt_tokenizer=True)
    model.logits[24, 25] = -20  # it has never seen the word split
    shared_loss, own_loss = (
        model.compute_losses(t(text)["input_ids"]).sum() for t in tokenizers
    )

    def compare(max_ratio):
        return pplmeter.compare(
            model, model, text, tokenizers, max_ratio=max_ratio, out=tmp_path, **options
        )[0]

    row = compare(1.02)
    assert row.tokenizer_ratio == pytest.approx(
        math.exp((own_loss - shared_loss) / 6000), 1e-5
    )
    assert (row.ratio, row.kl, row.gates[0].outcome) == (1, 0, "failed")
    assert "tokenizer" in row.gates[0].reason and "reference's tokens" in row.caveats[0]
    assert compare(1.04).passed
    batch_count = batch_counter.count
    assert compare(1.04).passed and batch_counter.count == batch_count
