"""A loaded model is probed once, and again whenever it may have changed."""

import gc
import weakref
from unittest.mock import Mock

import pytest
import torch

import pplmeter
from helpers import tiny_models
from helpers.torch_backend import LONG_TEXT, assert_losses_match
from pplmeter.models.transformers_checkpoint import TransformersCheckpoint

IDS = tiny_models.make_token_ids(100)
TEXT = tiny_models.make_text(IDS)
MUTATIONS = {
    "hook": lambda model: model.register_forward_hook(
        lambda _, __, output: setattr(output, "logits", output.logits * 2)
    ),
    "config": lambda model: setattr(model.config, "final_logit_softcapping", 2.0),
    "module": lambda model: setattr(
        model, "lm_head", torch.nn.Linear(32, tiny_models.VOCAB_SIZE)
    ),
    "weights": lambda model: model.lm_head.weight.data.mul_(3),
    "dtype": lambda model: model.double(),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_model_is_probed_again_only_after_a_change(
    word_tokenizer, embedding_spy, mutation
):
    model = tiny_models.make_model("gemma2", final_logit_softcapping=None)

    def count_forward_passes():
        embedding_spy.reset_mock()
        result = pplmeter.score(model, TEXT, word_tokenizer)
        pass_count = embedding_spy.call_count
        assert_losses_match(result, model, IDS)
        return pass_count

    assert count_forward_passes() > 1
    assert count_forward_passes() == 1
    MUTATIONS[mutation](model)
    assert count_forward_passes() > 1


def test_model_info_is_cached(word_tokenizer, monkeypatch):
    """On a GPU, traversing a deep model can take longer than scoring a paragraph."""
    model, spy = tiny_models.make_model(), Mock()
    first = pplmeter.score(model, TEXT, word_tokenizer)
    with monkeypatch.context() as patch:
        patch.setattr(TransformersCheckpoint, "get_model_info", spy)
        patch.setattr("pplmeter.models.introspection.detect_quantization_config", spy)
        second = pplmeter.score(model, TEXT, word_tokenizer)
    assert (second.stored_bytes, spy.call_count) == (first.stored_bytes, 0)
    model.lm_head.weight.data = model.lm_head.weight.data.repeat(2, 1)
    assert pplmeter.score(model, TEXT, word_tokenizer).stored_bytes > first.stored_bytes


def test_soft_cap_is_detected_after_a_zero_head_is_trained(word_tokenizer):
    model = tiny_models.make_model(
        "gemma2", final_logit_softcapping=2.0, tie_word_embeddings=False
    )
    trained_weight = model.lm_head.weight.data.clone()
    model.lm_head.weight.data.zero_()
    untrained = pplmeter.score(model, LONG_TEXT, word_tokenizer)
    assert untrained.perplexity == pytest.approx(tiny_models.VOCAB_SIZE)
    model.lm_head.weight.data.copy_(trained_weight)
    assert_losses_match(pplmeter.score(model, TEXT, word_tokenizer), model, IDS)


@tiny_models.requires_x86
def test_result_under_autocast_is_independent_of_earlier_calls(
    word_tokenizer, set_kernel_speedup
):
    set_kernel_speedup(2.0)
    new_model, probed_model = tiny_models.make_model(), tiny_models.make_model()
    pplmeter.score(probed_model, LONG_TEXT, word_tokenizer)
    with torch.autocast("cpu", torch.bfloat16):
        expected = pplmeter.score(new_model, LONG_TEXT, word_tokenizer)
        actual = pplmeter.score(probed_model, LONG_TEXT, word_tokenizer)
    assert (actual.loss, actual.shortcuts) == (expected.loss, expected.shortcuts)


def test_cache_does_not_keep_the_model_alive(word_tokenizer):
    model = tiny_models.make_model()
    pplmeter.score(model, LONG_TEXT, word_tokenizer)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
