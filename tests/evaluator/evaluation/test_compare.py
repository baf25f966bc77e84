"""compare() against whole float64 distributions."""

import copy
import gc
import json
import math

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import pplmeter
from helpers import tiny_models
from helpers.architectures import FAMILIES
from pplmeter import PplmeterError

TOKEN_IDS = tiny_models.make_token_ids(640)
TEXT = tiny_models.make_text(TOKEN_IDS)
GPTQ = {"window": 64, "protocol": "gptq"}


def compute_distributions(model):
    return torch.cat(
        [
            tiny_models.compute_log_probs(model, TOKEN_IDS[i : i + 64])[:-1]
            for i in range(0, 640, 64)
        ]
    )


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    "model_type",
    ["gpt2", "opt", "gemma2", "cohere", "granite", "mixtral", "prophetnet"],
)
def test_exact(model_type, saved, word_tokenizer, tmp_path):
    model = tiny_models.make_model(model_type, **FAMILIES[model_type])
    candidate = tiny_models.add_noise(model)
    model.save_pretrained(tmp_path)
    reference = tmp_path if saved else model
    row, same = pplmeter.compare(
        reference, [candidate, reference], TEXT, word_tokenizer, **GPTQ
    )

    p, q = compute_distributions(model), compute_distributions(candidate)
    kl = (p.exp() * (p - q)).sum(1).numpy()
    targets = torch.tensor(TOKEN_IDS).view(10, 64)[:, 1:].reshape(-1, 1)
    loss_deltas = (p - q).gather(1, targets).numpy()
    interval = stats.ttest_1samp(
        loss_deltas.reshape(30, -1).mean(1), 0
    ).confidence_interval()
    np.testing.assert_allclose(row.tokens["kl"], kl, rtol=1e-4, atol=2e-6)
    assert row.kl == pytest.approx(kl.mean(), rel=1e-4)
    assert row.kl_percentiles["99"] == pytest.approx(np.percentile(kl, 99), rel=1e-3)
    assert row.top1_agreement == pytest.approx(
        (p.argmax(1) == q.argmax(1)).numpy().mean()
    )
    assert row.ratio == pytest.approx(math.exp(loss_deltas.mean()), rel=1e-5)
    assert row.ratio == pytest.approx(row.perplexity / row.reference_perplexity)
    assert row.ratio_interval == pytest.approx(np.exp(interval), rel=1e-5)
    assert (same.ratio, same.kl, same.top1_agreement) == (1, 0, 1)
    assert same.verdict == "not distinguishable"


def test_verdicts_and_the_gate(llama, word_tokenizer):
    sharp = copy.deepcopy(llama)
    sharp.lm_head.weight.data *= 2  # overconfident about a random text
    (worse,) = pplmeter.compare(llama, sharp, TEXT, word_tokenizer, max_ratio=1.01)
    (better,) = pplmeter.compare(sharp, llama, TEXT, word_tokenizer, max_ratio=1.01)
    assert (worse.verdict, worse.passed) == ("worse", False)
    assert (better.verdict, better.passed) == ("better", True)
    (short,) = pplmeter.compare(llama, sharp, TEXT, word_tokenizer, max_tokens=100)
    assert (short.ratio_interval, short.verdict) == (None, "undecided")


def test_banned_tokens_give_no_nan(word_tokenizer):
    model = tiny_models.make_model("gptj")
    model.lm_head.bias.data[:3] = -math.inf
    candidate = tiny_models.add_noise(model)
    (row,) = pplmeter.compare(model, candidate, TEXT, word_tokenizer, **GPTQ)
    p, q = compute_distributions(model)[:, 3:], compute_distributions(candidate)[:, 3:]
    assert row.kl == pytest.approx((p.exp() * (p - q)).sum(1).mean().item(), rel=1e-4)


def test_reference_runs_once_and_one_decoder_is_loaded(model_directory, word_tokenizer):
    def count_layers():
        return sum(type(o).__name__ == "LlamaDecoderLayer" for o in gc.get_objects())

    gc.collect()
    before, layer_counts, rows = count_layers(), set(), []

    def record_call(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].shape[1] == 64:
            rows.append(len(inputs[0]))
            layer_counts.add(count_layers() - before)

    with torch.nn.modules.module.register_module_forward_pre_hook(record_call):
        pplmeter.compare(
            model_directory,
            [model_directory, f"{model_directory}:bfloat16"],
            TEXT,
            **GPTQ,
        )
    assert (sum(rows), layer_counts) == (3 * 10, {2})


def test_two_swapped_ids_end_token_level_comparison(llama, word_tokenizer):
    unused = sorted(set(range(3, tiny_models.VOCAB_SIZE)) - set(TOKEN_IDS))[:2]
    tokenizers = [word_tokenizer, tiny_models.make_tokenizer(swap=unused)]
    (row,) = pplmeter.compare(llama, llama, TEXT, tokenizers)
    assert [row.ratio, row.ratio_interval, row.kl, row.top1_agreement] == [None] * 4
    assert row.bits_per_byte == row.reference_bits_per_byte
    assert "tokenizers differ" in row.note
    for option in {"max_ratio": 1.1}, {"sample": 3}:
        with pytest.raises(PplmeterError, match="another tokenizer"):
            pplmeter.compare(llama, llama, TEXT, tokenizers, **option)


def test_other_tokenizers_score_the_same_text(llama, word_tokenizer):
    tokenizers = [word_tokenizer, tiny_models.make_byte_tokenizer()]
    (row,) = pplmeter.compare(llama, llama, TEXT, tokenizers, max_tokens=400)
    standalone = pplmeter.score(
        llama, tiny_models.make_text(TOKEN_IDS[:400]), tokenizers[1]
    )
    assert row.bits_per_byte == pytest.approx(standalone.bits_per_byte)
    lower, upper = row.bits_per_byte_change_interval
    assert 0 < lower < row.bits_per_byte - row.reference_bits_per_byte < upper
    assert row.verdict == "worse"


def test_window_fits_all_and_heads_may_differ(llama, word_tokenizer):
    candidate = tiny_models.make_model(
        max_position_embeddings=64, vocab_size=tiny_models.VOCAB_SIZE + 28
    )
    rows = pplmeter.compare(llama, candidate, TEXT, word_tokenizer, stride=[16, 64])
    assert [(r.window, r.stride, r.kl) for r in rows] == [
        (64, 16, None),
        (64, 64, None),
    ]
    for row in rows:
        both = [
            pplmeter.score(m, TEXT, word_tokenizer, 64, row.stride)
            for m in (candidate, llama)
        ]
        assert row.ratio == pytest.approx(both[0].perplexity / both[1].perplexity)


def test_suffixes_and_quantized_checkpoints(model_directory, word_tokenizer, tmp_path):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4"
    )
    transformers.AutoModelForCausalLM.from_pretrained(
        model_directory, quantization_config=settings, device_map="cpu"
    ).save_pretrained(tmp_path)
    word_tokenizer.save_pretrained(tmp_path)
    names = [
        f"{model_directory}:{suffix}"
        for suffix in ("float16", "bfloat16", "int8", "nf4")
    ]
    float16_row, bfloat16_row, int8, nf4, stored = pplmeter.compare(
        model_directory, [*names, tmp_path], TEXT
    )
    assert (float16_row.dtype, int8.quantization, nf4.dtype) == (
        "float16",
        "int8",
        "float32",
    )
    assert 0 < float16_row.kl < bfloat16_row.kl < nf4.kl and 0 < int8.kl < nf4.kl
    assert float16_row.weights_bytes * 2 == float16_row.reference.weights_bytes
    assert nf4.weights_bytes < int8.weights_bytes < float16_row.reference.weights_bytes
    assert stored.loss == nf4.loss == pplmeter.score(names[3], TEXT).loss
    with pytest.raises(PplmeterError, match="quanti[sz]ed"):
        pplmeter.score(f"{tmp_path}:int8", TEXT)


def test_no_verdict_on_different_bytes(llama, word_tokenizer):
    rows = [
        tiny_models.make_text(tiny_models.make_token_ids(5, seed))
        for seed in range(100)
    ]
    tokenizers = [word_tokenizer, tiny_models.make_tokenizer("<s> $A")]
    (row,) = pplmeter.compare(llama, llama, rows, tokenizers, per_document=True)
    assert row.bits_per_byte_change_interval is None
    assert "different bytes" in row.note


def test_a_wrapper_is_not_compared_with_what_it_wraps(llama, word_tokenizer):
    with pytest.raises(PplmeterError, match="wraps another"):
        pplmeter.compare(llama, torch.compile(llama), TEXT, word_tokenizer)


def test_a_failing_candidate_does_not_lose_the_others(
    word_tokenizer, tmp_path, run_cli
):
    model = tiny_models.make_model()
    model.lm_head.weight.data *= 60_000
    model.save_pretrained(name := tmp_path / "model")
    word_tokenizer.save_pretrained(name)
    (text := tmp_path / "a.txt").write_text(TEXT)
    models = name, f"{name}:bfloat16", f"{name}:float16"
    status, stdout, stderr = run_cli(
        "compare", *models, "--data", text, "--json", "--out", tmp_path / "out"
    )
    assert status == 2 and ":float16 gave no finite loss" in stderr
    first, second = map(json.loads, stdout.splitlines())
    assert first["dtype"] == "bfloat16" and "no finite loss" in second["error"]
    assert (tmp_path / "out" / "results.jsonl").read_text() == stdout
