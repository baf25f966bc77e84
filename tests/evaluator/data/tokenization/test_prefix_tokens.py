"""The prefix tokens of each protocol, compared with the tool that defines it."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch

import pplmeter
from helpers import tiny_models
from helpers.gguf_models import run_llama_perplexity

IDS = tiny_models.make_token_ids(30)
TEXT = tiny_models.make_text(IDS)


def test_two_token_prefix_starts_every_window(llama):
    tokenizer = tiny_models.make_tokenizer("<s> </s> $A")
    for text in TEXT, f"<s> </s> {TEXT}":
        result = pplmeter.score(llama, text, tokenizer, 22, 10)
        first, second = (
            tiny_models.compute_row_losses(llama, [1, 2, *IDS[n : n + 20]])
            for n in (0, 10)
        )
        assert result.prefix == [1, 2]
        assert result.tokens["loss"] == pytest.approx(
            first[1:] + second[-10:], rel=1e-5
        )


@pytest.mark.parametrize(
    "template, inferred",
    [
        ("{{ bos_token }}{{ messages[0].content }}", True),
        ("{# note #}{% set m = messages[0] %}{{- bos_token + m.content }}", True),
        ("<s>{{ messages[0].content }}", False),
        ("{{ messages[0].content }}{{ bos_token }}", False),
        ("{{ raise_exception('no') }}{{ bos_token }}", False),
    ],
)
def test_bos_is_inferred_from_template(llama, template, inferred):
    tokenizer = tiny_models.make_tokenizer(chat_template=template)
    result = pplmeter.score(llama, TEXT, tokenizer)
    expected = tiny_models.compute_row_losses(llama, [tiny_models.BOS] * inferred + IDS)
    assert result.tokens["loss"] == pytest.approx(expected, rel=1e-5)
    assert pplmeter.score(llama, TEXT, tokenizer, protocol="hf-guide").bos is None


def test_bos_is_inferred_from_config(model_directory, tmp_path, run_cli):
    config = (
        shutil.copytree(model_directory, tmp_path / "model") / "tokenizer_config.json"
    )
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"add_bos_token": True})
    )
    assert pplmeter.score(config.parent, TEXT).bos == tiny_models.BOS
    assert pplmeter.score(config.parent, TEXT, bos="never").bos is None
    (tmp_path / "a.txt").write_text(TEXT)
    _, out, _ = run_cli(
        "score",
        model_directory,
        "--data",
        tmp_path / "a.txt",
        "--bos",
        "always",
        "--json",
    )
    assert json.loads(out)["bos"] == tiny_models.BOS


def test_config_of_loaded_hub_revision_is_used(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", tmp_path)
    for revision, add_bos_token in ("a" * 40, True), ("b" * 40, False):
        snapshot = tmp_path / "models--some--model" / "snapshots" / revision
        snapshot.mkdir(parents=True)
        config = json.dumps({"add_bos_token": add_bos_token})
        (snapshot / "tokenizer_config.json").write_text(config)
        tokenizer = tiny_models.make_tokenizer(
            name_or_path="some/model", revision=revision
        )
        assert (
            pplmeter.score(llama, TEXT, tokenizer).prefix
            == [tiny_models.BOS] * add_bos_token
        )


def test_bos_never_and_always(llama):
    never = pplmeter.score(
        llama, TEXT, tiny_models.make_tokenizer("<s> $A"), bos="never"
    )
    assert never.tokens["loss"] == pytest.approx(
        tiny_models.compute_row_losses(llama, IDS), rel=1e-5
    )
    with pytest.raises(pplmeter.PplmeterError, match="bos='always' needs a BOS"):
        pplmeter.score(
            llama, TEXT, tiny_models.make_tokenizer(bos_token=None), bos="always"
        )


@pytest.mark.parametrize("literal_prefix", ["", "<s> "])
@pytest.mark.parametrize("template", [None, "<s> $A", "<s> </s> $A"])
def test_prefix_matches_guide_and_gptq_loops(llama, template, literal_prefix):
    tokenizer = tiny_models.make_tokenizer(template)
    ids = tokenizer(literal_prefix + TEXT)["input_ids"]
    guide = pplmeter.score(
        llama, literal_prefix + TEXT, tokenizer, 8, 4, protocol="hf-guide"
    )
    assert guide.loss == pytest.approx(
        np.mean(tiny_models.compute_sliding_losses(llama, ids, 8, 4))
    )
    rows = torch.tensor(ids[: len(ids) // 8 * 8]).view(-1, 8)
    gptq = pplmeter.score(llama, literal_prefix + TEXT, tokenizer, 8, protocol="gptq")
    assert gptq.loss == pytest.approx(llama(rows, labels=rows).loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    "template, literal_prefix, bos",
    [
        *(
            (t, literal_prefix, "auto")
            for t in (None, "<s> $A")
            for literal_prefix in ("", "<s> ")
        ),
        ("<s> </s> $A", "", "auto"),
        ("<s> $A", "", "never"),
    ],
)
def test_prefix_matches_lm_eval_on_table(llama, template, literal_prefix, bos):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    tokenizer = tiny_models.make_tokenizer(template)
    rows = [
        literal_prefix + TEXT,
        tiny_models.make_text(tiny_models.make_token_ids(3, 1)),
        tiny_models.make_text(tiny_models.make_token_ids(17, 2)),
    ]
    add_bos_token = None if bos == "auto" else False
    harness = HFLM(
        llama, tokenizer=tokenizer, max_length=8, add_bos_token=add_bos_token
    )
    requests = [Instance("loglikelihood_rolling", {}, (row,), 0) for row in rows]
    nats = -sum(harness.loglikelihood_rolling(requests, disable_tqdm=True))
    result = pplmeter.score(
        llama, [*rows, ""], tokenizer, 8, protocol="lm-eval", bos=bos
    )
    assert result.loss * result.tokens_scored == pytest.approx(nats, rel=1e-5)
    assert result.bytes_scored == sum(map(len, rows))
    assert result.words_scored == sum(len(row.split()) for row in rows)


def test_llama_cpp_protocol_encodes_special_tokens_as_text(llama):
    tokenizer, text = tiny_models.make_byte_tokenizer(), "ab<|endoftext|>c"
    result = pplmeter.score(llama, text, tokenizer, 16, protocol="llama-cpp")
    assert tokenizer.decode(result.tokens["token"]) == text[9:]
    assert pplmeter.score(llama, text, tokenizer).tokens_scored == 3


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp")
@pytest.mark.parametrize("adds_bos", [False, True])
def test_prefix_matches_llama_perplexity(tmp_path, adds_bos):
    tokenizer = tiny_models.make_byte_tokenizer()
    tokenizer.add_bos_token = adds_bos
    model = tiny_models.make_model(
        "gpt2", vocab_size=len(tokenizer), n_positions=256, n_head=1
    )
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "gpt2")
    writer.add_block_count(2)
    writer.add_context_length(256)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(128)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(model.config.layer_norm_epsilon)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["Ā Ā"])
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(256)
    writer.add_add_bos_token(adds_bos)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, 2)
    for name, weight in model.named_parameters():
        stored = weight.T if ".h." in name and weight.dim() == 2 else weight
        gguf_name = names.get_name(name, (".weight", ".bias"))
        writer.add_tensor(gguf_name, stored.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    text = f"<|endoftext|>{TEXT}<|endoftext|>한국어" * 6
    loss = run_llama_perplexity(tmp_path / "model.gguf", text=text, window=256)
    result = pplmeter.score(model, text, tokenizer, 256, protocol="llama-cpp")
    assert result.loss == pytest.approx(loss, abs=5e-4)
