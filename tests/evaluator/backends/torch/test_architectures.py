"""In each architecture, the loss is a float64 log-softmax of the model's own logits."""

import numpy as np
import pytest
import torch
import transformers

import pplmeter
from helpers import tiny_models
from helpers.architectures import FAMILIES
from helpers.torch_backend import SHORT_IDS, SHORT_TEXT, score_and_check
from pplmeter.backends.torch import backend
from pplmeter.backends.torch.optimizations.probe_cache import probe_caches

EXPECTED_FALLBACKS = {"prophetnet": {"split", "tiled_head", "batches"}}
# These have no attention, implement it eagerly, or always pass a mask.
WITHOUT_UNMASKED_SDPA = """bloom falcon falcon_mamba gemma2 gpt_neo gpt_neox_japanese
gpt_oss jamba mamba mpt prophetnet recurrent_gemma rwkv xglm""".split()
WITH_FUSED_ACTIVATION = """cohere deepseek_v3 gemma2 gemma3_text gpt2 gptj granite llama
mistral mixtral olmo2 phi3 qwen2 qwen3 qwen3_moe""".split()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_architecture(model_type, word_tokenizer):
    model = tiny_models.make_model(model_type, **FAMILIES[model_type])
    result = score_and_check(model, word_tokenizer)
    unapplied = {"split", "tiled_head", "batches"} & set(result.fallbacks)
    assert unapplied == EXPECTED_FALLBACKS.get(model_type, set()), result.fallbacks
    assert model in probe_caches  # none of its code is taken for the caller's
    documents = [tiny_models.make_token_ids(n, seed=n) for n in (30, 27, 24, 3)]
    texts = map(tiny_models.make_text, documents)
    per_document = pplmeter.score(model, texts, word_tokenizer, per_document=True)
    actual = [document.loss for document in per_document.documents]
    expected = [
        np.mean(tiny_models.compute_row_losses(model, ids)) for ids in documents
    ]
    assert actual == pytest.approx(expected, rel=2e-5)


@tiny_models.requires_x86
@pytest.mark.parametrize("model_type", FAMILIES)
def test_architecture_with_compiled_kernels(
    model_type, word_tokenizer, set_kernel_speedup, monkeypatch
):
    set_kernel_speedup(2.0)
    monkeypatch.setattr(backend, "MIN_TOKENS_TO_COMPILE", 0)
    model = tiny_models.make_model(model_type, **FAMILIES[model_type])
    result = score_and_check(model, word_tokenizer)
    applied = set(result.shortcuts)
    unapplied = {"product"} if model_type == "falcon" else set()  # it has FalconLinear
    unapplied |= {"attention"} if model_type in WITHOUT_UNMASKED_SDPA else set()
    assert {"product", "attention"} - applied == unapplied, result.fallbacks
    if model_type in WITH_FUSED_ACTIVATION:
        assert "activation" in applied, result.fallbacks
    for name in {*unapplied, "activation"} & set(result.fallbacks):
        assert "Error" not in result.fallbacks[name]


def test_text_model_inside_a_multimodal_one(word_tokenizer):
    vision = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=tiny_models.make_config("gemma3_text").to_dict(),
        vision_config=vision,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    score_and_check(model, word_tokenizer)
    assert pplmeter.score(model, SHORT_TEXT, word_tokenizer).window == 128


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("model_type", ["gpt2", "gemma2"])
def test_other_dtypes(model_type, dtype, word_tokenizer):
    model = tiny_models.make_model(model_type).to(dtype)
    result = pplmeter.score(model, SHORT_TEXT, word_tokenizer, 48, 24, batch_size=3)
    expected = np.mean(tiny_models.compute_sliding_losses(model, SHORT_IDS, 48, 24))
    assert result.loss == pytest.approx(expected, rel=2e-5)
