"""A preloaded model is scored as it is and restored. A named one is freed."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
import transformers

import pplmeter
from helpers import tiny_models
from helpers.torch_backend import (
    SHORT_IDS,
    SHORT_TEXT,
    assert_losses_match,
    score_and_check,
)
from pplmeter.backends.base import Workload
from pplmeter.backends.torch.backend import TorchBackend
from pplmeter.compat.torch import get_forward_hooks
from pplmeter.options import Options


def load_quantized_model(directory, **settings):
    config = transformers.BitsAndBytesConfig(**settings)
    return transformers.AutoModelForCausalLM.from_pretrained(
        directory, quantization_config=config, device_map="cpu"
    )


def describe_state(model):
    """Return the config of `model`, and each module's mode, attributes and hooks."""
    return model.config.to_dict(), [
        (module.training, set(vars(module)), len(get_forward_hooks(module)))
        for module in model.modules()
    ]


def test_preloaded_model_is_restored(word_tokenizer):
    model = tiny_models.make_model("gpt2", resid_pdrop=0.5)
    expected = np.mean(tiny_models.compute_sliding_losses(model, SHORT_IDS, 48, 24))
    model.train()
    model.transformer.h[0].eval()
    state, weights = describe_state(model), copy.deepcopy(model.state_dict())
    result = pplmeter.score(model, SHORT_TEXT, word_tokenizer, 48, 24)
    assert result.loss == pytest.approx(expected, rel=2e-6)
    assert describe_state(model) == state
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    input_ids = torch.tensor([SHORT_IDS[:8]])
    model(input_ids, labels=input_ids).loss.backward()

    model.transformer.h[1].mlp.c_fc.bias.data[0] = np.inf
    with pytest.raises(pplmeter.PplmeterError):
        pplmeter.score(model, SHORT_TEXT, word_tokenizer, 48, 24)
    assert describe_state(model) == state


@pytest.mark.parametrize("has_cycle", [False, True])
def test_named_model_is_freed_on_unloading(model_directory, has_cycle):
    checkpoint = TorchBackend.open_checkpoint(model_directory, None, Options(), None)
    gc.disable()
    try:
        with TorchBackend.load_checkpoint(checkpoint, Workload(1000, 64)) as backend:
            reference = weakref.ref(backend.decoder.model)
            reference().cycle = [reference()] if has_cycle else []
            del backend
        assert reference() is None
    finally:
        gc.enable()


def test_offloaded_weights(model_directory, word_tokenizer, tmp_path):
    device_map = dict.fromkeys(["model.norm", "model.rotary_emb"], "cpu")
    device_map |= dict.fromkeys(
        ["model.embed_tokens", "model.layers", "lm_head"], "disk"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_directory, device_map=device_map, offload_folder=tmp_path
    )
    result = score_and_check(model, word_tokenizer)
    assert result.device == "cpu,offloaded" and "split" in result.shortcuts


def test_compiled_model(word_tokenizer):
    model = torch.compile(tiny_models.make_model(), backend="eager")
    assert "tiled_head" in score_and_check(model, word_tokenizer).shortcuts


def test_preloaded_4_bit_model(model_directory, word_tokenizer, llama):
    from bitsandbytes.functional import dequantize_4bit

    model = load_quantized_model(
        model_directory, load_in_4bit=True, bnb_4bit_quant_type="nf4"
    )
    model.to = None  # any call raises
    dequantized_model, packed_weights = copy.deepcopy(llama), {}
    for name, weight in model.named_parameters():
        packed_weights[name] = weight.data.clone()
        if hasattr(weight, "quant_state"):
            dequantized = dequantize_4bit(weight, weight.quant_state)
            dequantized_model.get_parameter(name).data = dequantized
    result = pplmeter.score(model, SHORT_TEXT, word_tokenizer, 48, 24)
    assert result.quantization == "nf4"
    assert_losses_match(result, dequantized_model, SHORT_IDS)
    for name, weight in model.named_parameters():
        assert torch.equal(weight.data, packed_weights[name])


def test_preloaded_8_bit_model(model_directory, word_tokenizer):
    model = load_quantized_model(
        model_directory, load_in_8bit=True, llm_int8_threshold=2.0
    )
    assert score_and_check(model, word_tokenizer).quantization == "int8"
