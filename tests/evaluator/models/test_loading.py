"""Opening directories and loaded models of transformers."""

import pytest
import torch
import transformers

import pplmeter
from helpers import tiny_models
from helpers.checkpoints import (
    TEXT,
    compute_expected_loss,
    load_model,
    make_image_text_model,
    update_json,
)
from pplmeter import PplmeterError
from pplmeter.models.loading import open_model
from pplmeter.options import Options


def test_pickled_weights_load(model_copy, llama):
    (model_copy / "model.safetensors").unlink()
    state_dict = {key: weight.half() for key, weight in llama.state_dict().items()}
    torch.save(state_dict, model_copy / "pytorch_model.bin")
    assert pplmeter.score(model_copy, TEXT).bits_per_weight == 16


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear"},
        {"rope_type": "dynamic"},
        {"rope_type": "yarn", "original_max_position_embeddings": 128},
    ],
)
def test_rope_scaling_extends_the_max_window(rope, word_tokenizer, tmp_path):
    rope_parameters = rope | {"rope_theta": 1e4, "factor": 2.0}
    model = tiny_models.make_model(rope_parameters=rope_parameters)
    model.save_pretrained(tmp_path)
    token_ids = tiny_models.make_token_ids(200)
    for source in tmp_path, model:
        text = tiny_models.make_text(token_ids)
        result = pplmeter.score(source, text, word_tokenizer, window=256)
        assert result.loss == compute_expected_loss(model, token_ids)
    assert pplmeter.score(model, TEXT, word_tokenizer).window == 128
    with pytest.raises(PplmeterError, match="limit, 256"):
        pplmeter.score(model, TEXT, word_tokenizer, window=257)


@pytest.mark.parametrize("model_type", ["mistral3", "qwen2_vl", "llava", "gemma3"])
def test_image_text_checkpoint_is_scored_on_text(model_type, word_tokenizer, tmp_path):
    model = make_image_text_model(model_type)
    model.save_pretrained(tmp_path)
    (row,) = pplmeter.compare(model, tmp_path, TEXT, word_tokenizer)
    assert [row.loss, row.reference.loss] == [compute_expected_loss(model)] * 2
    assert row.bits_per_weight == pytest.approx(32, rel=1e-3)


def test_loaded_model_needs_a_tokenizer_after_its_directory_moves(model_copy, tmp_path):
    model = load_model(model_copy)
    assert pplmeter.score(model, TEXT).loss == compute_expected_loss(model)
    moved = model_copy.rename(tmp_path / "moved")
    with pytest.raises(PplmeterError, match="no longer.*pass tokenizer="):
        pplmeter.score(model, TEXT)
    assert pplmeter.score(model, TEXT, moved).loss == compute_expected_loss(model)


@pytest.mark.parametrize(
    "template, message",
    [
        ("{}/gone", "there is no directory"),
        ("{}:int4", "suffix must be one of"),
        ("{}/config.json", "none of them"),
        ("{}/..", "contains no config.json"),
    ],
)
def test_invalid_model_spec_is_rejected(model_copy, template, message):
    with pytest.raises(PplmeterError, match=message):
        pplmeter.score(template.format(model_copy), TEXT)


def test_config_cannot_select_a_hub_kernel(model_copy, llama):
    kernel = "kernels-community/flash-attn2"
    update_json(model_copy / "config.json", attn_implementation=kernel)
    assert pplmeter.score(model_copy, TEXT).loss == compute_expected_loss(llama)


def test_hub_kernels_are_disabled(model_directory, monkeypatch):
    calls = []
    monkeypatch.setattr(
        transformers.PreTrainedModel,
        "set_use_kernels",
        lambda _, use_kernels, *__: calls.append(use_kernels),
    )
    with open_model(model_directory, None, Options()).load_model():
        assert calls == [False]
