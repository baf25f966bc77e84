"""Inputs that have given other tools a wrong number, or no useful message."""

import json
import math
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import pplmeter
from helpers import tiny_models
from pplmeter import PplmeterError

TEXT = tiny_models.make_text(tiny_models.make_token_ids(40))


def make_constant_model(logits, dtype=torch.float32):
    """A model that gives these logits everywhere."""
    model = tiny_models.make_model("gptj", vocab_size=len(logits))
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data = torch.as_tensor(logits, dtype=torch.float32)
    return model.to(dtype)


@pytest.mark.parametrize(
    "text, options, message",
    [
        (TEXT, {"stride": 0}, "`stride` must be an integer of at least 1; got 0"),
        (TEXT, {"window": 8, "stride": 9}, "longer than the window, 8"),
        (TEXT, {"window": 129}, "model's limit, 128"),
        (TEXT, {"window": 1}, "at least 2; got 1"),
        (TEXT, {"window": 8.5}, "integer"),
        (TEXT, {"protocol": "gptq", "stride": 4}, "takes no `stride`"),
        (TEXT, {"protocol": "gptq"}, "40 token.* too few for protocol='gptq'"),
        (TEXT, {"protocol": "awq"}, "one of sliding"),
        (TEXT, {"dtype": "bfloat16"}, "scored as it is"),
        (TEXT, {"html": "notes.txt"}, "ending in .html"),
        ("", {}, "no text"),
        (["", " \n"], {}, "no text"),
        ("w5", {}, "nothing to score"),
        ({"text": TEXT}, {}, "must be a string"),
        (["w5 \ud800"], {}, "not valid Unicode"),
    ],
)
def test_refusals(llama, word_tokenizer, text, options, message):
    with pytest.raises(PplmeterError, match=message):
        pplmeter.score(llama, text, word_tokenizer, **options)


def test_documents_are_pooled_by_token(word_tokenizer):
    logits = torch.full((tiny_models.VOCAB_SIZE,), -1e4)
    logits[3], logits[4] = -10, -1
    logits[5] = math.log(1 - math.exp(-10) - math.exp(-1))
    rows = ["w5 w3", "w5" + " w4" * 99]
    result = pplmeter.score(
        make_constant_model(logits), rows, word_tokenizer, per_document=True
    )
    assert [d.loss for d in result.documents] == pytest.approx([10, 1])
    assert result.perplexity == pytest.approx(math.exp(1.09))


@pytest.mark.parametrize("logit", [0.0, 3.0])
def test_uniform_bfloat16_logits(word_tokenizer, logit):
    model = make_constant_model([logit] * 50_257, torch.bfloat16)
    assert pplmeter.score(model, TEXT, word_tokenizer).perplexity == pytest.approx(
        50_257, 1e-5
    )


def test_a_loss_of_800_is_still_json(word_tokenizer):
    model = make_constant_model([800.0] + [0.0] * (tiny_models.VOCAB_SIZE - 1))
    result = pplmeter.score(
        model, tiny_models.make_text(tiny_models.make_token_ids(400)), word_tokenizer
    )
    assert (result.loss, result.perplexity) == (800, math.inf)
    line = json.loads(result.to_json(), parse_constant=pytest.fail)
    assert [line["perplexity"], *line["interval"]] == ["Infinity"] * 3


def test_an_infinite_weight_names_its_window(word_tokenizer):
    model = tiny_models.make_model()
    model.model.embed_tokens.weight.data[1000] = math.inf
    with pytest.raises(PplmeterError, match="tokens 16-23.*dtype='float32'"):
        pplmeter.score(
            model,
            tiny_models.make_text([5] * 20 + [1000] + [5] * 20),
            word_tokenizer,
            8,
            8,
        )


def test_float16_overflow(word_tokenizer):
    model = tiny_models.make_model()
    model.lm_head.weight.data *= 60_000
    assert math.isfinite(pplmeter.score(model, TEXT, word_tokenizer).loss)
    with pytest.raises(PplmeterError, match="tokens 0-39.*dtype='float32'"):
        pplmeter.score(model.half(), TEXT, word_tokenizer)


@pytest.mark.parametrize("model_type", ["bert", "t5", "bart"])
def test_not_causal_is_refused_from_the_config_alone(model_type, tmp_path):
    tiny_models.make_config(model_type).save_pretrained(tmp_path)
    with pytest.raises(PplmeterError, match="not a causal"):
        pplmeter.score(tmp_path, TEXT)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: tiny_models.make_model("bert"),
        lambda: tiny_models.make_model("gemma3_text", use_bidirectional_attention=True),
        lambda: tiny_models.make_model(
            "gemma3_text", use_bidirectional_attention=True
        ).bfloat16(),
        lambda: tiny_models.make_model().model,
        lambda: transformers.LlamaForSequenceClassification(
            tiny_models.make_config("llama")
        ),
        lambda: transformers.LlamaForTokenClassification(
            tiny_models.make_config("llama")
        ),
    ],
)
def test_a_loaded_model_that_is_not_causal(make_model, word_tokenizer):
    with pytest.raises(PplmeterError, match="not a causal"):
        pplmeter.score(make_model(), TEXT, word_tokenizer)


def test_missing_weights_are_not_made_up(model_directory, tmp_path):
    copy = shutil.copytree(model_directory, tmp_path / "model")
    weights = load_file(f"{model_directory}/model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(PplmeterError, match="no weights that fit lm_head.weight"):
        pplmeter.score(copy, TEXT)


def test_a_directory_without_a_tokenizer_says_what_to_do(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    with pytest.raises(PplmeterError, match="files are missing.*`tokenizer`"):
        pplmeter.score(tmp_path, TEXT)


def test_missing_or_foreign_tokenizer(word_tokenizer, tmp_path):
    model = tiny_models.make_model("gpt2", vocab_size=100)
    model.save_pretrained(tmp_path)
    with pytest.raises(PplmeterError, match="tokenizer"):
        pplmeter.score(tmp_path, TEXT)
    with pytest.raises(PplmeterError, match="predicts only 100 ids"):
        pplmeter.score(model, TEXT, word_tokenizer)


def test_remote_code_runs_only_on_request(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    copy, marker_path = (
        shutil.copytree(model_directory, tmp_path / "model"),
        tmp_path / "ran",
    )
    (copy / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(marker_path)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((copy / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {
        "AutoConfig": "own.Config",
        "AutoModelForCausalLM": "own.Model",
    }
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(PplmeterError, match="trust_remote_code=True"):
        pplmeter.score(copy, TEXT)
    assert not marker_path.exists()
    trusted = pplmeter.score(copy, TEXT, trust_remote_code=True)
    assert marker_path.exists()
    assert trusted.loss == pplmeter.score(model_directory, TEXT).loss


def test_text_longer_than_the_tokenizers_limit(llama):
    tokenizer = tiny_models.make_tokenizer(model_max_length=8)
    tokenizer.backend_tokenizer.enable_truncation(8)
    assert pplmeter.score(llama, TEXT, tokenizer).tokens_scored == 39
    assert not tokenizer.deprecation_warnings


@pytest.mark.parametrize(
    "limit, size, characters", [(5, 4, 1), (7, 6, 2), (None, 8, 2)]
)
def test_a_limit_inside_a_korean_character(llama, limit, size, characters):
    result = pplmeter.score(
        llama, "한국어", tiny_models.make_byte_tokenizer(), max_tokens=limit
    )
    assert (result.bytes_scored, result.characters_scored) == (size, characters)
    assert result.bits_per_byte == pytest.approx(result.loss / math.log(2))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"intermediate_size": 64}, "no weights that fit .*mlp"),
        (
            {"quantization_config": {"quant_method": "unheard-of"}},
            "kind of quantisation",
        ),
    ],
)
def test_a_checkpoint_that_transformers_would_misread(
    model_directory, tmp_path, change, message
):
    config = shutil.copytree(model_directory, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(PplmeterError, match=message):
        pplmeter.score(config.parent, TEXT)


def test_experts_that_would_stay_unquantised(word_tokenizer, tmp_path):
    tiny_models.make_model("mixtral").save_pretrained(tmp_path)
    with pytest.raises(PplmeterError, match="experts unquantised"):
        pplmeter.score(f"{tmp_path}:nf4", TEXT, word_tokenizer)


def test_unknown_tokens_buy_no_bits_per_byte(llama):
    tokenizer = tiny_models.make_tokenizer(unk_token="<pad>")
    lossy = pplmeter.score(llama, "w5 한국어 w6 日本語", tokenizer)
    assert (lossy.unknown_tokens, lossy.bits_per_byte) == (2, None)
    typed = pplmeter.score(llama, "w5 <pad> w6", tokenizer)
    assert typed.unknown_tokens == 0 and typed.bits_per_byte > 0
