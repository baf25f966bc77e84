"""Quantized mixtures of experts, and formats that need a particular dtype."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import pplmeter
from helpers import tiny_models
from helpers.checkpoints import (
    TEXT,
    compute_expected_loss,
    count_tensor_bytes,
    get_model_info,
    load_model,
    update_json,
)
from helpers.compressed_checkpoints import (
    FP4_MAGNITUDES,
    SCHEMES,
    ActivationRoundingMode,
    write_compressed_checkpoint,
)
from pplmeter import PplmeterError
from pplmeter.models.linear_experts import linearize_experts

EXPERT = "model.layers.0.mlp.experts.1"


def update_quantization_config(directory, **changes):
    path = directory / "config.json"
    config = json.loads(path.read_text())["quantization_config"]
    update_json(path, quantization_config=config | changes)


def write_block_fp8_experts(directory):
    """Write a model with FP8 experts to `directory`, and return it dequantized."""
    tiny_models.make_model("qwen3_moe").save_pretrained(directory)
    path = directory / "model.safetensors"
    weights, stored = load_file(path), {}
    for key in [key for key in weights if ".experts." in key]:
        scale = weights[key].abs().max() / 448
        stored[key] = (weights[key] / scale).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = scale.repeat([n // 16 for n in weights[key].shape])
        weights[key] = stored[key].float() * scale
    save_file(weights, path)
    dequantized = load_model(directory, disable_mmap=True)
    save_file(weights | stored, path)
    config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    update_json(directory / "config.json", quantization_config=config)
    return dequantized


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "W8A8"])
def test_expert_activations_are_rounded(model_type, scheme, word_tokenizer, tmp_path):
    model = tiny_models.make_model(model_type)
    dequantized = write_compressed_checkpoint(model, tmp_path, scheme)
    with ActivationRoundingMode(dequantized, SCHEMES[scheme][0]):
        expected = compute_expected_loss(dequantized, rel=1e-5)
    result = pplmeter.score(tmp_path, TEXT, word_tokenizer)
    assert result.loss == expected != compute_expected_loss(dequantized).expected
    assert result.stored_bytes == count_tensor_bytes(tmp_path)
    parameter_count = 8 * result.stored_bytes / result.bits_per_weight
    assert parameter_count == pytest.approx(model.num_parameters())


@pytest.mark.parametrize(
    "model_type, target",
    [
        ("llama", ".*layers"),
        ("qwen3_moe", ".*layers"),
        ("qwen3_moe", ".*self_attn"),
        ("qwen3_moe", ".*layers.1.mlp"),
        ("mixtral", ".*block_sparse_moe"),
    ],
)
def test_nvfp4_runs_in_bfloat16(model_type, target, word_tokenizer, tmp_path):
    model = tiny_models.make_model(model_type)
    dequantized = write_compressed_checkpoint(model, tmp_path, "NVFP4A16", target)
    (row,) = pplmeter.compare(dequantized, tmp_path, TEXT, word_tokenizer)
    assert row.kl < 0.02  # bfloat16 changes the routing of a few tokens
    assert row.dtype == "bfloat16" and "not in float32" in row.caveats[0]


@pytest.mark.parametrize("model_type", ["gpt_oss", "nemotron_h"])
def test_linear_experts_compute_what_fused_experts_compute(model_type):
    """gpt-oss has biases and interleaved gates, and Nemotron-H has no gate."""
    model = tiny_models.make_model(model_type)
    path, fused = next(m for m in model.named_modules() if m[0].endswith(".experts"))
    assert linearize_experts(model, [f"{EXPERT}.up_proj.weight_scale"])
    experts = model.get_submodule(path)
    for name, stacked in fused.named_parameters():
        torch.nn.init.normal_(stacked, std=0.2)
        projection, kind = (
            name.removesuffix("_bias"),
            "bias" if "bias" in name else "weight",
        )
        for expert, values in zip(experts, stacked.data, strict=True):
            values = values.t() if fused.is_transposed else values
            parts = {projection: values}
            if projection == "gate_up_proj":
                parts = {"gate_proj": values[::2], "up_proj": values[1::2]}
            for layer_name, part in parts.items():
                getattr(expert[layer_name], kind).data = part
    weights, indices = torch.rand(9, 4).topk(2)
    inputs = torch.randn(9, 32), indices, weights
    torch.testing.assert_close(experts(*inputs), fused(*inputs))


def test_expert_scale_that_no_layer_reads_is_rejected(word_tokenizer, tmp_path):
    write_compressed_checkpoint(tiny_models.make_model("qwen3_moe"), tmp_path, "W8A8")
    path, key = tmp_path / "model.safetensors", f"{EXPERT}.up_proj.weight_global_scale"
    save_file(
        {k: v.clone() for k, v in load_file(path).items()} | {key: torch.ones(1)}, path
    )
    with pytest.raises(PplmeterError, match=f"nothing loads its tensors {key}"):
        pplmeter.score(tmp_path, TEXT, word_tokenizer)


@pytest.mark.parametrize(
    "scheme, message",
    [
        ("NVFP4A16", "experts.* without its stored weight_global_scale"),
        ("W8A8", "transformers cannot build .*experts|without its stored weight"),
    ],
)
def test_incomplete_dequantization_is_rejected(
    scheme, message, word_tokenizer, tmp_path
):
    """With `dequantize`, transformers converts the experts itself."""
    write_compressed_checkpoint(tiny_models.make_model("qwen3_moe"), tmp_path, scheme)
    update_quantization_config(tmp_path, dequantize=True)
    with pytest.raises(PplmeterError, match=message):
        pplmeter.score(tmp_path, TEXT, word_tokenizer)


def test_experts_that_the_caller_loaded_fused_are_unmeasured(tmp_path):
    model = tiny_models.make_model("qwen3_moe")
    write_compressed_checkpoint(model, tmp_path, "FP8_DYNAMIC")
    assert get_model_info(tmp_path).unmeasured == ()
    (caveat,) = get_model_info(load_model(tmp_path)).unmeasured
    assert "experts' activations" in caveat


def test_block_fp8_experts_need_every_scale(word_tokenizer, tmp_path):
    expected = compute_expected_loss(write_block_fp8_experts(tmp_path))
    assert pplmeter.score(tmp_path, TEXT, word_tokenizer).loss == expected
    path = tmp_path / "model.safetensors"
    weights = load_file(path).items()
    save_file(
        {k: v.clone() for k, v in weights if "down_proj.weight_scale" not in k}, path
    )
    with pytest.raises(PplmeterError, match="down_proj is stored in 8 bits.*missing"):
        pplmeter.score(tmp_path, TEXT, word_tokenizer)


def test_mxfp4_experts_are_measured_in_full(word_tokenizer, tmp_path):
    model = tiny_models.make_model("gpt_oss", intermediate_size=32)
    model.save_pretrained(tmp_path)
    weights = {
        k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()
    }
    for key in [key for key in weights if key.endswith("_proj")]:
        expert_count, _, row_count = weights.pop(key).shape
        codes = torch.randint(16, (expert_count, row_count, 1, 32), dtype=torch.uint8)
        weights[f"{key}_blocks"] = codes[..., ::2] + 16 * codes[..., 1::2]
        weights[f"{key}_scales"] = torch.full(codes.shape[:3], 123, dtype=torch.uint8)
        values = torch.cat([FP4_MAGNITUDES, -FP4_MAGNITUDES])[codes.long()] / 16
        model.get_parameter(key).data = values[:, :, 0].mT.contiguous()
    save_file(weights, tmp_path / "model.safetensors")
    update_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    result = pplmeter.score(tmp_path, TEXT, word_tokenizer)
    assert result.loss == compute_expected_loss(model)
    assert "activations" not in result.caveats[0]
    assert get_model_info(tmp_path).unmeasured == ()
