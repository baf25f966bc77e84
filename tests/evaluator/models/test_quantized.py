"""Checkpoints of the real quantization tools: their loss, size and caveats."""

import copy
import json

import pytest
import torch
import transformers

import pplmeter
from helpers.checkpoints import (
    count_tensor_bytes,
    get_model_info,
    load_model,
    update_json,
)
from helpers.paths import CHECKPOINT_FIXTURES
from helpers.quantized_checkpoints import (
    ORIGINAL,
    PARAMETER_COUNT,
    TEXT,
    compute_expected_loss,
    score_in_every_role,
)
from pplmeter import PplmeterError
from pplmeter.models.introspection import quantizes_activations


@pytest.mark.parametrize(
    "name, label, has_activations",
    [
        ("w4a16", "W4A16", False),
        ("w8a8", "W8A8", True),
        ("fp8", "FP8 W8A8", True),
        ("fp8-kv", "FP8 W8A8", True),
    ],
)
def test_llm_compressor(name, label, has_activations, word_tokenizer, tmp_path):
    directory = CHECKPOINT_FIXTURES / name
    result = score_in_every_role(directory, word_tokenizer, tmp_path)
    recorded_loss = json.loads((CHECKPOINT_FIXTURES / "losses.json").read_text())[name]
    # One activation that rounds differently on another CPU changes the loss by 2e-3.
    tolerance = 2e-3 if has_activations else 2e-5
    assert result.loss == pytest.approx(recorded_loss, rel=tolerance)
    assert result.loss == compute_expected_loss(model := load_model(directory))
    assert result.quantization == f"compressed-tensors {label}"
    assert result.stored_bytes == count_tensor_bytes(directory)
    assert quantizes_activations(model) == has_activations
    assert "simulated" in result.caveats[0] and not get_model_info(directory).unmeasured
    assert ("keys and values were rounded" in result.caveats[-1]) == ("kv" in name)


def test_loaded_compressed_model_is_stable_across_runs(word_tokenizer, tmp_path):
    directory = CHECKPOINT_FIXTURES / "w4a16"
    result = score_in_every_role(load_model(directory), word_tokenizer, tmp_path)
    assert result.stored_bytes == pytest.approx(count_tensor_bytes(directory), rel=0.01)


@pytest.mark.parametrize(
    "name, package",
    [("gptq", "gptqmodel"), ("awq", "gptqmodel"), ("auto-round", "auto_round")],
)
def test_auto_round_exports(name, package, word_tokenizer, tmp_path):
    pytest.importorskip(package)
    directory = CHECKPOINT_FIXTURES / name
    result = score_in_every_role(directory, word_tokenizer, tmp_path)
    model = load_model(directory, dtype="float32", device_map="cpu")
    assert result.loss == compute_expected_loss(model)
    assert result.quantization == name
    assert result.stored_bytes == count_tensor_bytes(directory)
    assert result.dtype != "float32" and "not in float32" in result.caveats[0]
    loaded_result = score_in_every_role(model, word_tokenizer, tmp_path / "loaded")
    assert loaded_result.loss == compute_expected_loss(model)
    original = pplmeter.score(ORIGINAL, TEXT, word_tokenizer)
    assert result.loss == pytest.approx(original.loss, rel=0.02)


@pytest.mark.parametrize(
    "name, packages",
    [
        ("gptq", "gptqmodel optimum"),
        ("awq", "gptqmodel optimum"),
        ("auto-round", "auto-round"),
        ("w4a16", "compressed-tensors"),
        ("original:nf4", "bitsandbytes"),
        ("llama-Q4_0.gguf", "gguf"),
    ],
)
def test_missing_package_is_reported_before_loading(
    name, packages, word_tokenizer, monkeypatch
):
    monkeypatch.setattr("pplmeter.models.packages.find_spec", lambda _: None)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    with pytest.raises(PplmeterError, match=f"pip install {packages}$"):
        pplmeter.compare(ORIGINAL, CHECKPOINT_FIXTURES / name, TEXT, word_tokenizer)


@pytest.mark.parametrize("has_activations", [False, True])
def test_torchao(has_activations, word_tokenizer, tmp_path):
    from torchao import quantization

    config_class = quantization.Int8WeightOnlyConfig
    if has_activations:
        config_class = quantization.Int8DynamicActivationInt8WeightConfig
    config = transformers.TorchAoConfig(config_class())
    model = load_model(ORIGINAL, quantization_config=config)
    model.save_pretrained(directory := tmp_path / "saved")
    assert quantizes_activations(model) == has_activations
    undeclared = load_model(ORIGINAL)  # it gets no quantization_config
    quantization.quantize_(undeclared.model, config_class())
    assert quantizes_activations(undeclared)
    for index, source in enumerate([directory, model, undeclared]):
        result = score_in_every_role(source, word_tokenizer, tmp_path / str(index))
        assert result.loss == compute_expected_loss(model)
        assert result.quantization == "torchao"
        assert result.stored_bytes == count_tensor_bytes(directory)
        assert result.stored_bytes == result.weights_bytes


def test_torch_dynamic_quantization(word_tokenizer, tmp_path):
    model = load_model(ORIGINAL)
    model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    result = score_in_every_role(model, word_tokenizer, tmp_path)
    assert result.loss == compute_expected_loss(model)
    assert result.quantization == "torch.ao"
    float_count, scale_count = 64 * 32 + 3 * 32, 8  # the embedding and the norms
    assert result.stored_bytes == PARAMETER_COUNT + 3 * float_count + 4 * scale_count


def test_quanto(word_tokenizer, tmp_path):
    from optimum.quanto import QuantizedModelForCausalLM

    model = load_model(ORIGINAL)  # quantized in place
    wrapper = QuantizedModelForCausalLM.quantize(model, "qint8", exclude="lm_head")
    wrapper.save_pretrained(directory := tmp_path / "saved")
    for index, source in enumerate([directory, wrapper]):
        result = score_in_every_role(source, word_tokenizer, tmp_path / str(index))
        assert result.loss == compute_expected_loss(model)
        assert result.quantization == "quanto"
        assert result.stored_bytes == count_tensor_bytes(directory)


@pytest.mark.parametrize(
    "arguments, label",
    [
        ({"load_in_8bit": True}, "int8"),
        ({"load_in_4bit": True}, "fp4"),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, "fp4"),
    ],
)
def test_bitsandbytes(arguments, label, word_tokenizer, tmp_path):
    config = transformers.BitsAndBytesConfig(**arguments)
    model = load_model(ORIGINAL, quantization_config=config)
    model.save_pretrained(directory := tmp_path / "saved")
    expected_bytes = pytest.approx(count_tensor_bytes(directory), abs=7)
    for index, source in enumerate([directory, model]):
        result = score_in_every_role(source, word_tokenizer, tmp_path / str(index))
        assert result.loss == compute_expected_loss(model)
        assert (result.quantization, result.stored_bytes) == (label, expected_bytes)
        assert (result.dtype, result.caveats) == ("float32", [])


def test_nf4_of_a_bfloat16_checkpoint(word_tokenizer, tmp_path):
    load_model(ORIGINAL, dtype="bfloat16").save_pretrained(base := tmp_path / "base")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16"
    )
    load_model(base, quantization_config=config).save_pretrained(tmp_path / "nf4")
    names = [f"{base}:nf4", tmp_path / "nf4"]
    on_load, saved = pplmeter.compare(base, names, TEXT, word_tokenizer)
    assert on_load.reference.bits_per_weight == 16
    assert on_load.reference.weights_bytes == 4 * PARAMETER_COUNT
    assert saved.stored_bytes == count_tensor_bytes(tmp_path / "nf4")
    assert on_load.stored_bytes == pytest.approx(saved.stored_bytes, abs=7)
    assert (on_load.dtype, on_load.caveats) == ("float32", [])
    assert saved.dtype == "bfloat16" and "not in float32" in saved.caveats[0]


def test_dtype_suffix_reduces_the_stored_size(word_tokenizer):
    (row,) = pplmeter.compare(ORIGINAL, f"{ORIGINAL}:bfloat16", TEXT, word_tokenizer)
    assert (row.reference.bits_per_weight, row.bits_per_weight) == (32, 16)


def test_block_fp8_without_a_config_is_rejected(block_fp8_checkpoint, word_tokenizer):
    directory, _ = block_fp8_checkpoint
    with pytest.raises(PplmeterError, match="nothing loads.*weight_scale_inv.* 4 more"):
        pplmeter.score(directory, TEXT, word_tokenizer)


def test_block_fp8_is_dequantized(block_fp8_checkpoint, word_tokenizer, tmp_path):
    directory, dequantized = block_fp8_checkpoint
    config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    update_json(directory / "config.json", quantization_config=config)
    result = score_in_every_role(directory, word_tokenizer, tmp_path)
    assert result.loss == compute_expected_loss(dequantized)
    assert result.stored_bytes == count_tensor_bytes(directory)
    assert result.quantization == "fp8" and "restored to float32" in result.caveats[0]
    assert get_model_info(directory).unmeasured == tuple(result.caveats)


def test_quantized_kv_cache_is_reported_as_not_exercised(word_tokenizer, tmp_path):
    model = load_model(ORIGINAL)
    model.generation_config.cache_implementation = "quantized"
    model.save_pretrained(tmp_path)
    result = pplmeter.score(tmp_path, TEXT, word_tokenizer)
    assert "KV cache was not exercised" in result.caveats[0]
    assert get_model_info(tmp_path).unmeasured == tuple(result.caveats)


def test_unknown_method_is_assumed_to_quantize_activations(llama):
    model = copy.deepcopy(llama)
    assert not quantizes_activations(model)
    model.config.quantization_config = {"quant_method": "unheard-of"}
    assert quantizes_activations(model)


def test_gate_does_not_pass_on_an_unexercised_kv_cache(word_tokenizer, tmp_path):
    model = load_model(ORIGINAL)
    model.generation_config.cache_implementation = "quantized"
    model.save_pretrained(tmp_path)
    text, candidates = " ".join([TEXT] * 40), [ORIGINAL, tmp_path]
    rows = pplmeter.compare(ORIGINAL, candidates, text, word_tokenizer, max_ratio=1.01)
    assert [bool(row.passed) for row in rows] == [True, False]
