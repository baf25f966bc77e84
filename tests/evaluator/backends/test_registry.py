"""A new backend needs only its own classes and one registry entry."""

import numpy as np
import pytest
import torch

import pplmeter
from helpers import tiny_models
from helpers.bigram_backend import BigramModel, make_bigram_model

pytestmark = pytest.mark.usefixtures("bigram_backend")
TOKEN_IDS = np.random.default_rng(0).integers(3, 64, 500)
TEXT = tiny_models.make_text(TOKEN_IDS.tolist())


def test_a_registered_backend_is_scored_and_resumed(tmp_path, batch_counter):
    model = make_bigram_model()
    result = pplmeter.score(model, TEXT, window=32, out=tmp_path)
    expected = model.compute_losses(TOKEN_IDS)
    np.testing.assert_allclose(result.tokens["loss"], expected, rtol=1e-5)
    assert pplmeter.score(model, TEXT, window=32, out=tmp_path) == result
    assert batch_counter.count == 1


@pytest.mark.parametrize("is_torch_the_reference", [True, False])
def test_two_backends_are_compared_exactly(
    llama, word_tokenizer, is_torch_the_reference
):
    shape = tiny_models.VOCAB_SIZE, tiny_models.VOCAB_SIZE
    bigram = BigramModel(np.random.default_rng(0).standard_normal(shape, np.float32))
    token_ids = TOKEN_IDS[:100].tolist()
    order = 1 if is_torch_the_reference else -1
    (row,) = pplmeter.compare(
        *[llama, bigram][::order], tiny_models.make_text(token_ids), word_tokenizer
    )
    log_p, log_q = [
        tiny_models.compute_log_probs(llama, token_ids)[:-1],
        torch.from_numpy(bigram.logits[token_ids[:-1]]).double().log_softmax(1),
    ][::order]
    expected = (log_p.exp() * (log_p - log_q)).sum(1)
    np.testing.assert_allclose(row.tokens["kl"], expected, rtol=1e-4)
