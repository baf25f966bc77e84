"""Losses and comparisons on llama-server, against llama-perplexity and transformers."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

import pplmeter
from benchmarks.gguf_writer import quantize_gguf, write_gguf
from helpers import tiny_models
from helpers.gguf_models import (
    TEXT,
    compute_expected_loss,
    make_model_variant,
    rewrite_gguf,
    run_llama_perplexity,
)
from pplmeter import PplmeterError
from pplmeter.backends.llama_cpp import checkpoint, lm_head, probes
from pplmeter.backends.llama_cpp.installation import find_installation

EXACT = "llama.cpp,cache-type-k=f32,cache-type-v=f32,flash-attn=off,device=none"
Q4_CACHE = "llama.cpp,cache-type-k=q4_0,cache-type-v=q4_0"
LOGIT_SCALE = {"{arch}.logit_scale": 0.25}
COMMAND_R_CHANGES = {
    "architecture": "command-r",
    "keys": LOGIT_SCALE | {"{arch}.attention.layer_norm_epsilon": 1e-5},
    "tensors": dict.fromkeys(["blk.0.ffn_norm.weight", "blk.1.ffn_norm.weight"]),
}
BIAS = np.random.default_rng(0).normal(size=352).astype(np.float32)


def score_like_llama_perplexity(model):
    return pplmeter.score(
        model, TEXT.strip(), window=64, protocol="llama-cpp", device="cpu"
    )


@pytest.mark.parametrize("cache_type", ["f16", "q8_0", "q4_0"])
def test_loss_matches_llama_perplexity_for_each_cache_type(model_path, cache_type):
    options = f"cache-type-k={cache_type},cache-type-v={cache_type}"
    result = score_like_llama_perplexity(f"{model_path}:llama.cpp,{options}")
    expected = run_llama_perplexity(model_path, "-ctk", cache_type, "-ctv", cache_type)
    assert result.loss == pytest.approx(expected, abs=2e-5)
    assert result.dtype == f"llama.cpp,{options}"


@pytest.mark.parametrize(
    "variant, changes",
    [
        ("gemma2", {"keys": {"{arch}.attention.sliding_window_pattern": 2}}),
        (
            "gemma2",
            {
                "keys": {
                    "tokenizer.ggml.pre": "falcon",
                    "{arch}.final_logit_softcapping": None,
                }
            },
        ),
        ("llama", {"architecture": "granite", "keys": LOGIT_SCALE}),
        ("llama", {"architecture": "minicpm"}),
        ("llama", {"keys": {"{arch}.final_logit_softcapping": 2.0}}),
        ("llama, tied, wide heads", COMMAND_R_CHANGES),
        ("qwen2, yarn", {"tensors": {"output.bias": BIAS}}),
        ("lfm2", {"keys": {"{arch}.attention.sliding_window": 16}}),
    ],
    ids="cap default-cap divisor default-divisor unused-cap factor bias hybrid".split(),
)
def test_unverified_file_runs_on_llama_cpp(
    model_path, source_tokenizer, variant, changes, tmp_path
):
    is_command_r = changes is COMMAND_R_CHANGES  # its heads must fill the hidden state
    model = make_model_variant(variant, **{"head_dim": 16} if is_command_r else {})
    source = write_gguf(model, source_tokenizer, tmp_path / "source.gguf")
    path = rewrite_gguf(source, tmp_path / "m.gguf", **changes)
    result = score_like_llama_perplexity(path)
    assert result.loss == pytest.approx(run_llama_perplexity(path), abs=2e-5)
    assert result.dtype == "llama.cpp"


def test_quantized_head_is_the_same_without_its_cache(
    model_path, tmp_path, monkeypatch
):
    path = quantize_gguf(model_path, "Q4_0", tmp_path / "q.gguf")
    monkeypatch.setattr("pplmeter.backends.lm_head.CPU_TILE_SHAPE", (512, 100))
    cached = score_like_llama_perplexity(f"{path}:llama.cpp")
    assert cached.loss == pytest.approx(run_llama_perplexity(path), abs=5e-3)
    assert cached.quantization == "GGUF Q4_0 (Q4_0 83%, Q8_0 17%)"
    head_kl = re.search(r"a KL of about (\S+)", cached.caveats[0])[1]
    assert 1e-6 < float(head_kl) < 1e-3
    monkeypatch.setattr(lm_head, "MAX_CACHED_BYTES", 150 * 64 * 4)
    assert score_like_llama_perplexity(f"{path}:llama.cpp").loss == cached.loss


def test_unknown_logit_transform_is_rejected(model_path, tmp_path, monkeypatch):
    keys = {"{arch}.logit_scale": 1.1}
    path = rewrite_gguf(model_path, tmp_path / "m.gguf", "granite", keys)
    monkeypatch.setattr(
        probes, "list_transforms", lambda *_: [lm_head.LogitTransform()]
    )
    with pytest.raises(PplmeterError, match="do not reproduce llama-server's prob"):
        pplmeter.score(path, TEXT)


def test_saturated_soft_cap_does_not_fit_flat_probabilities():
    products = 40 + torch.randn(300, generator=torch.Generator().manual_seed(0)) * 4
    top = (products / 8).log_softmax(0).topk(256)
    probe = probes.Probe(products, top.indices, top.values, deviation=0.2)
    correct, saturated = (
        probes.measure_error(probe, lm_head.LogitTransform(False, *values), None)
        for values in [(1 / 8, None), (8, 30)]
    )
    assert correct.nats < 1e-5 and saturated.nats > saturated.limit


def test_non_causal_model_is_rejected(model_path, tmp_path, monkeypatch):
    keys = {"{arch}.attention.causal": False}
    path = rewrite_gguf(model_path, tmp_path / "m.gguf", keys=keys)
    with pytest.raises(PplmeterError, match="llama.attention.causal is false"):
        pplmeter.score(path, TEXT)
    monkeypatch.setattr(checkpoint, "check_causal_header", lambda _: None)
    with pytest.raises(PplmeterError, match="it sees later tokens"):
        pplmeter.score(path, TEXT)


def test_one_table_separates_weights_kernels_and_cache(
    source_model, source_tokenizer, model_path, list_servers
):
    candidates = [model_path, f"{model_path}:{EXACT}", f"{model_path}:{Q4_CACHE}"]
    tokenizers = [source_tokenizer, None, None, None]
    weights, kernels, cache = pplmeter.compare(
        source_model, candidates, TEXT, tokenizers, 64, max_kl=1e-4
    )
    assert kernels.loss == compute_expected_loss(source_model)
    assert weights.kl < 1e-6 and kernels.kl < 1e-6 and cache.kl > 1e-2
    assert (kernels.passed, cache.passed) == (True, False)
    assert kernels.stored_bytes == weights.stored_bytes
    assert kernels.versions["llama.cpp"] == find_installation("").build
    assert not list_servers()


def test_reference_on_llama_cpp_gives_the_exact_kl(
    source_model, source_tokenizer, model_path
):
    noisy_model, text = tiny_models.add_noise(source_model), TEXT[:100]
    (row,) = pplmeter.compare(
        f"{model_path}:{EXACT}", noisy_model, text, [None, source_tokenizer]
    )
    p, q = (
        tiny_models.compute_log_probs(model, source_tokenizer(text).input_ids)[:-1]
        for model in (source_model, noisy_model)
    )
    assert row.kl == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-4)


def test_chats_with_a_shared_prefix_match_the_source_model(
    source_model, source_tokenizer, model_path, tmp_path
):
    """Consecutive windows begin alike, so a prompt cache would be used on them."""
    answers = {
        "en": "The river rose.",
        "ko": "강물이 불어났다.",
        "ja": "川があふれた。",
    }
    records = [
        {
            "language": language,
            "messages": [
                {"role": "user", "content": "What happened in 1931?"},
                {"role": "assistant", "content": answer},
            ],
        }
        for language, answer in [*answers.items()] * 2
    ]
    (data_path := tmp_path / "chats.jsonl").write_text(
        "\n".join(map(json.dumps, records))
    )
    chats = pplmeter.read(data_path, group_by="language")
    expected = pplmeter.score(source_model, chats, source_tokenizer)
    actual = pplmeter.score(f"{model_path}:{EXACT}", chats)
    assert actual.tokens["loss"] == pytest.approx(expected.tokens["loss"], abs=1e-4)
    assert actual.bytes_scored == expected.bytes_scored
    assert [group.loss for group in actual.groups] == pytest.approx(
        [group.loss for group in expected.groups], abs=1e-4
    )


def test_lm_eval_window_fills_the_whole_context(
    source_model, source_tokenizer, model_path
):
    expected = pplmeter.score(source_model, TEXT, source_tokenizer, protocol="lm-eval")
    actual = pplmeter.score(f"{model_path}:{EXACT}", TEXT, protocol="lm-eval")
    assert (actual.window, actual.loss) == (128, pytest.approx(expected.loss, rel=1e-5))


def test_stored_results_are_keyed_by_options_and_build(
    model_path, tmp_path, batch_counter, monkeypatch
):
    def compare_stored(*suffixes):
        candidates = [f"{model_path}:{suffix}" for suffix in suffixes]
        options = {"window": 16, "stride": 4, "precision": 0.5, "out": tmp_path}
        return pplmeter.compare(f"{model_path}:{EXACT}", candidates, TEXT, **options)

    default, quantized = compare_stored("llama.cpp", Q4_CACHE)
    assert default.fingerprint != quantized.fingerprint and default.kl < quantized.kl
    assert default.windows < default.windows_in_text
    batch_count = batch_counter.count
    (reordered,) = compare_stored("llama.cpp,cache_type_v=q4_0,cache-type-k=q4_0")
    assert (reordered.kl, batch_counter.count) == (quantized.kl, batch_count)
    upgraded = find_installation("")._replace(build="99999 (abcdef0)")
    monkeypatch.setattr(checkpoint, "find_installation", lambda _: upgraded)
    with pytest.raises(PplmeterError, match="runtime"):
        compare_stored("llama.cpp")


def test_shards_are_selected_by_type(
    source_model, source_tokenizer, model_path, tmp_path
):
    path = tmp_path / "m-F32.gguf"
    write_gguf(source_model, source_tokenizer, path, split_max_tensors=8)
    shutil.copy(model_path, tmp_path / "other-F16.gguf")
    result = pplmeter.score(f"{tmp_path}:F32:{EXACT}", TEXT, window=64)
    assert result.loss == compute_expected_loss(source_model)
    assert result.model.endswith("(m-F32-00001-of-00003.gguf)")
