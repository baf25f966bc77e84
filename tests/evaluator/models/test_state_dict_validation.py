"""Stored tensors that the model does not load."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import pplmeter
from helpers.checkpoints import TEXT, compute_expected_loss, get_model_info
from pplmeter import PplmeterError

LAYER = "model.layers.0"


def add_tensor(directory, key):
    path = directory / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(weights | {key: torch.ones(32)}, path)


@pytest.mark.parametrize(
    "key",
    [
        f"{LAYER}.mlp.up_proj.weight_scale",
        f"{LAYER}.mlp.up_proj.SCB",
        f"{LAYER}.self_attn.q_proj.bias",
        f"{LAYER}.self_attn.q_norm.weight",
        f"{LAYER}.self_attn.q_proj.lora_A.weight",
        f"base_model.model.{LAYER}.self_attn.q_proj.lora_A.weight",
        "model.layers.2.input_layernorm.weight",
        "model.embed_norm.weight",
        "lm_head.bias",
    ],
)
def test_unexpected_tensor_is_rejected_by_name(model_copy, key):
    add_tensor(model_copy, key)
    with pytest.raises(PplmeterError, match=f"nothing loads its tensors .*{key[-20:]}"):
        pplmeter.score(model_copy, TEXT)


@pytest.mark.parametrize(
    "key",
    [
        f"{LAYER}.self_attn.rotary_emb.inv_freq",
        f"{LAYER}.self_attn.masked_bias",
        f"{LAYER}.self_attn.k_scale",
        "vision_tower.encoder.layers.0.weight",
        "model.mm_projector.0.weight",
        "v_head.summary.weight",
        "score.weight",
        "mtp.layers.0.norm.weight",
        "something_else.weight",
    ],
)
def test_ignorable_tensor_changes_neither_loss_nor_size(model_copy, llama, key):
    add_tensor(model_copy, key)
    result = pplmeter.score(model_copy, TEXT)
    assert (result.loss, result.bits_per_weight) == (compute_expected_loss(llama), 32)


def test_unused_kv_cache_scale_is_unmeasured(model_copy):
    assert get_model_info(model_copy).unmeasured == ()
    add_tensor(model_copy, f"{LAYER}.self_attn.k_scale")
    (caveat,) = get_model_info(model_copy).unmeasured
    assert "KV cache was not exercised" in caveat
