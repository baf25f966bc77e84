"""PEFT adapters, saved and loaded, against PEFT's own forward pass."""

import shutil

import peft
import pytest
from safetensors.torch import load_file, save_file

import pplmeter
from helpers import tiny_models
from helpers.adapters import ADAPTER_CONFIGS, add_random_adapter, update_adapter_config
from helpers.checkpoints import (
    TEXT,
    TOKEN_IDS,
    compute_expected_loss,
    get_identity,
    load_model,
    make_image_text_model,
)
from pplmeter import PplmeterError
from pplmeter.models.loading import open_model
from pplmeter.options import Options


@pytest.mark.parametrize("method", ADAPTER_CONFIGS)
def test_adapter_loads_on_its_declared_base(method, model_directory, tmp_path):
    model = add_random_adapter(load_model(model_directory), ADAPTER_CONFIGS[method])
    model.save_pretrained(adapter := tmp_path / "adapter")
    expected = compute_expected_loss(model)
    assert pplmeter.score(adapter, TEXT).loss == expected
    candidates = [adapter, model]
    rows = pplmeter.compare(model_directory, candidates, TEXT, out=tmp_path / "out")
    assert [row.loss for row in rows] == [expected] * 2
    assert rows[0].kl == pytest.approx(rows[1].kl, rel=1e-4) and rows[0].kl > 1e-3
    (row,) = pplmeter.compare(adapter, model_directory, TEXT)
    assert row.reference.loss == expected
    assert row.loss == compute_expected_loss(load_model(model_directory))


@pytest.mark.parametrize("method", ADAPTER_CONFIGS)
def test_adapter_leaves_a_loaded_reference_unchanged(method, model_directory, tmp_path):
    model = add_random_adapter(load_model(model_directory), ADAPTER_CONFIGS[method])
    model.save_pretrained(adapter := tmp_path / "adapter")
    update_adapter_config(adapter, base_model_name_or_path=str(tmp_path / "gone"))
    reference = load_model(model_directory).train()
    identity = get_identity(reference)
    (row,) = pplmeter.compare(reference, adapter, TEXT, out=tmp_path / "out")
    assert row.loss == compute_expected_loss(model)
    assert "put on the reference" in row.caveats[0]
    assert get_identity(reference) == identity and reference.training
    assert all(weight.requires_grad for weight in reference.parameters())


@pytest.mark.parametrize("base", ["/moved/away", None])
def test_missing_base_falls_back_to_the_reference(base, saved_adapter, model_directory):
    adapter, expected = saved_adapter
    update_adapter_config(adapter, base_model_name_or_path=base)
    with pytest.raises(PplmeterError, match="base_model_name_or_path.*reference"):
        pplmeter.score(adapter, TEXT)
    dense, nf4 = pplmeter.compare(model_directory, [adapter, f"{adapter}:nf4"], TEXT)
    assert (dense.loss, dense.quantization, nf4.quantization) == (expected, None, "nf4")
    assert dense.stored_bytes > dense.reference.stored_bytes > nf4.stored_bytes


def test_weights_beside_the_adapter_are_its_base(
    saved_adapter, model_directory, monkeypatch
):
    adapter, expected = saved_adapter
    shutil.copytree(model_directory, adapter, dirs_exist_ok=True)
    update_adapter_config(adapter, base_model_name_or_path="/moved/away")
    assert pplmeter.score(adapter, TEXT).loss == expected
    weights = load_file(adapter / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, adapter / "model.safetensors")
    with pytest.raises(PplmeterError, match="no weights that fit model.norm"):
        pplmeter.score(adapter, TEXT)
    monkeypatch.setattr("pplmeter.models.packages.find_spec", lambda _: None)
    with pytest.raises(PplmeterError, match="pip install peft"):
        pplmeter.score(adapter, TEXT)


@pytest.mark.parametrize(
    "shape", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 64}]
)
def test_adapter_of_another_model_is_rejected(shape, saved_adapter, word_tokenizer):
    adapter, _ = saved_adapter
    update_adapter_config(adapter, base_model_name_or_path=None)
    with pytest.raises(PplmeterError, match="does not fit .*lora_"):
        pplmeter.compare(tiny_models.make_model(**shape), adapter, TEXT, word_tokenizer)


def test_classification_adapter_is_rejected(saved_adapter):
    adapter, _ = saved_adapter
    update_adapter_config(adapter, task_type="SEQ_CLS")
    with pytest.raises(PplmeterError, match="SEQ_CLS, not for a causal"):
        pplmeter.score(adapter, TEXT)


def test_added_tokens_resize_the_base(model_directory, tmp_path):
    base, tokenizer = load_model(model_directory), tiny_models.make_tokenizer()
    tokenizer.add_tokens([f"w{tiny_models.VOCAB_SIZE}"])
    base.resize_token_embeddings(tiny_models.VOCAB_SIZE + 4, mean_resizing=False)
    model = add_random_adapter(base)
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    token_ids = [*TOKEN_IDS, tiny_models.VOCAB_SIZE, 5]
    result = pplmeter.score(tmp_path, tiny_models.make_text(token_ids))
    assert result.loss == compute_expected_loss(model, token_ids)


def test_virtual_tokens_shorten_the_default_window(word_tokenizer, tmp_path):
    tiny_models.make_model("gpt2").save_pretrained(tmp_path / "base")
    model = add_random_adapter(load_model(tmp_path / "base"), ADAPTER_CONFIGS["prompt"])
    model.save_pretrained(tmp_path / "adapter")
    text = tiny_models.make_text(tiny_models.make_token_ids(200))
    for source in model, tmp_path / "adapter":
        assert pplmeter.score(source, text, word_tokenizer).window == 128 - 5


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "arguments, save_embedding_layers",
    [
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, "auto"),
        ({"modules_to_save": ["lm_head"]}, "auto"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "auto"),
        ({"trainable_token_indices": [tiny_models.VOCAB_SIZE]}, "auto"),
        ({"trainable_token_indices": [tiny_models.VOCAB_SIZE]}, False),
        ({}, False),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens_match_the_peft_loader(
    arguments, save_embedding_layers, is_tied, tmp_path
):
    tiny_models.make_model(tie_word_embeddings=is_tied).save_pretrained(
        tmp_path / "base"
    )
    base, tokenizer = load_model(tmp_path / "base"), tiny_models.make_tokenizer()
    tokenizer.add_tokens([f"w{tiny_models.VOCAB_SIZE}"])
    base.resize_token_embeddings(len(tokenizer))
    model = add_random_adapter(
        base, peft.LoraConfig(task_type="CAUSAL_LM", **arguments)
    )
    adapter = tmp_path / "adapter"
    model.save_pretrained(adapter, save_embedding_layers=save_embedding_layers)
    tokenizer.save_pretrained(adapter)
    token_ids = [*TOKEN_IDS, tiny_models.VOCAB_SIZE, 5]
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    result = pplmeter.score(adapter, tiny_models.make_text(token_ids))
    assert result.loss == compute_expected_loss(expected, token_ids, rel=1e-4)


def test_tokens_beyond_the_base_embeddings_are_not_added_tokens(model_copy, tmp_path):
    """Gemma 3's text models have one more token than embedding rows."""
    tokenizer = tiny_models.make_tokenizer()
    tokenizer.add_tokens(["<image>"])
    add_random_adapter(load_model(model_copy)).save_pretrained(tmp_path / "adapter")
    for directory in model_copy, tmp_path / "adapter":
        tokenizer.save_pretrained(directory)
    checkpoint = open_model(tmp_path / "adapter", None, Options())
    assert checkpoint.vocabulary_size == tiny_models.VOCAB_SIZE


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3"])
def test_adapter_trained_on_the_image_text_class(model_type, word_tokenizer, tmp_path):
    base = make_image_text_model(model_type)
    base.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["down_proj"], task_type="CAUSAL_LM")
    model = add_random_adapter(type(base).from_pretrained(tmp_path / "base"), config)
    model.save_pretrained(tmp_path / "adapter")
    (row,) = pplmeter.compare(
        tmp_path / "base", tmp_path / "adapter", TEXT, word_tokenizer
    )
    assert row.loss == compute_expected_loss(model)
    assert row.reference.loss == compute_expected_loss(base)


def test_adapter_on_the_reference_is_unmeasured(saved_adapter, model_directory):
    adapter, _ = saved_adapter
    reference = open_model(model_directory, None, Options())
    assert open_model(adapter, None, Options(), reference).unmeasured == ()
    update_adapter_config(adapter, base_model_name_or_path="/moved/away")
    checkpoint = open_model(adapter, None, Options(), reference)
    assert checkpoint.unmeasured == checkpoint.caveats
    assert "/moved/away" in checkpoint.unmeasured[0]


def test_adapter_beside_its_base_needs_no_symlinks(
    saved_adapter, model_directory, monkeypatch
):
    adapter, expected = saved_adapter
    shutil.copytree(model_directory, adapter, dirs_exist_ok=True)
    monkeypatch.delattr("os.symlink")
    assert pplmeter.score(adapter, TEXT).loss == expected
