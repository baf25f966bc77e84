"""A kernel is used only if it wins its benchmark. A resumed run keeps that choice."""

from functools import partial

import pytest
import torch

import pplmeter
from helpers import tiny_models
from helpers.torch_backend import (
    COMPILED_KERNELS,
    LONG_IDS,
    LONG_TEXT,
    ONEDNN_KERNELS,
    assert_losses_match,
    make_long_model,
)
from pplmeter.backends.lm_head import CPU_TILE_SHAPE
from pplmeter.backends.torch.ops import linear
from pplmeter.backends.torch.optimizations import autotune, registry

pytestmark = tiny_models.requires_x86


def assert_multiplied_by(kernel, row_counts, result):
    """Check that `kernel` alone ran the MLPs and the LM head on every scored token."""
    assert {kernel, f"{kernel}_head"} <= set(result.shortcuts)
    assert {name for name, _ in row_counts} == {kernel}
    for out_features in CPU_TILE_SHAPE[1], tiny_models.SMALL["intermediate_size"]:
        assert row_counts[kernel, out_features] >= result.tokens_scored


def assert_benchmarks_ran(result):
    for name in COMPILED_KERNELS - set(result.shortcuts):
        assert "no faster" in result.fallbacks[name]


@pytest.mark.parametrize("key_head_count", [1, 2, 4])
def test_faster_kernels_are_used(
    key_head_count, word_tokenizer, set_kernel_speedup, gemm_row_counts
):
    set_kernel_speedup(2.0)
    model = make_long_model(num_key_value_heads=key_head_count)
    result = pplmeter.score(model, LONG_TEXT, word_tokenizer, 600, 300, batch_size=3)
    assert COMPILED_KERNELS <= set(result.shortcuts)
    assert_multiplied_by("product", gemm_row_counts, result)
    assert_losses_match(result, model, LONG_IDS)


def test_kernels_below_the_minimum_speedup_are_not_used(
    word_tokenizer, set_kernel_speedup, gemm_row_counts
):
    set_kernel_speedup(1.02)
    result = pplmeter.score(make_long_model(), LONG_TEXT, word_tokenizer, 600, 300)
    assert not gemm_row_counts
    for name in COMPILED_KERNELS | ONEDNN_KERNELS:
        assert "no faster" in result.fallbacks[name]


@pytest.mark.parametrize("reason", ["oneDNN's speed", "too large", "too few tokens"])
def test_onednn_is_used_when_the_compiled_kernel_is_not(
    word_tokenizer, gemm_row_counts, monkeypatch, reason
):
    def get_speedup(row_count, shape, baseline, *_):
        is_slower = baseline is linear.make_onednn_linear and "speed" in reason
        return 0.9 if is_slower else 2.0

    monkeypatch.setattr(autotune, "benchmark_gemm", get_speedup)
    if reason == "too large":
        monkeypatch.setattr(registry, "MAX_PACKED_BYTES", 1000)
    token_ids = LONG_IDS[:900] if reason == "too few tokens" else LONG_IDS
    model, text = make_long_model(), tiny_models.make_text(token_ids)
    result = pplmeter.score(model, text, word_tokenizer, 600, 300)
    assert reason in result.fallbacks["product"]
    assert reason in result.fallbacks["product_head"]
    assert_multiplied_by("onednn", gemm_row_counts, result)
    assert_losses_match(result, model, token_ids)


@pytest.mark.parametrize(
    "model_type, is_transposed", [("llama", False), ("gpt2", True)]
)
def test_benchmark_uses_the_memory_layout_of_the_weights(
    model_type, is_transposed, word_tokenizer, monkeypatch
):
    """oneDNN can be faster on a weight, and as much slower on its transpose."""

    def get_speedup(row_count, shape, *_):
        return 0.7 if shape.is_transposed else 1.3

    monkeypatch.setattr(autotune, "benchmark_gemm", get_speedup)
    model = tiny_models.make_model(model_type)
    applied = pplmeter.score(model, LONG_TEXT[:500], word_tokenizer).shortcuts
    assert "onednn_head" in applied and ("onednn" in applied) != is_transposed


def test_real_benchmarks_run(word_tokenizer):
    model = make_long_model()
    assert_benchmarks_ran(pplmeter.score(model, LONG_TEXT, word_tokenizer, 600, 300))


def test_speedup_is_the_ratio_of_times(monkeypatch):
    durations = []
    monkeypatch.setattr("time.perf_counter", partial(sum, durations))
    baseline, candidate = partial(durations.append, 3), partial(durations.append, 1)
    assert autotune.measure_speedup(baseline, candidate) == 3


def test_benchmarks_ignore_the_default_dtype(word_tokenizer):
    model = make_long_model()
    autotune.benchmark_attention.cache_clear()
    torch.set_default_dtype(torch.bfloat16)
    try:
        result = pplmeter.score(model, LONG_TEXT, word_tokenizer, 600, 300)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_benchmarks_ran(result)
    assert_losses_match(result, model, LONG_IDS)


@pytest.mark.parametrize("first_speedup, later_speedup", [(2.0, 0.5), (0.5, 2.0)])
def test_resumed_run_keeps_its_kernels(
    word_tokenizer,
    set_kernel_speedup,
    batch_counter,
    tmp_path,
    first_speedup,
    later_speedup,
):
    arguments = make_long_model(), LONG_TEXT, word_tokenizer, 600, 300
    set_kernel_speedup(first_speedup)
    expected = pplmeter.score(*arguments)
    batch_counter.stop_at = batch_counter.count + 2
    with pytest.raises(KeyboardInterrupt):
        pplmeter.score(*arguments, out=tmp_path)
    set_kernel_speedup(later_speedup)
    resumed = pplmeter.score(*arguments, out=tmp_path)
    assert set(resumed.shortcuts) == set(expected.shortcuts)
    assert resumed.tokens["loss"].tolist() == expected.tokens["loss"].tolist()


def test_last_window_of_a_resumed_run_keeps_its_kernels(
    model_directory, set_kernel_speedup, batch_counter, gemm_row_counts, tmp_path
):
    set_kernel_speedup(2.0)
    score = partial(pplmeter.score, model_directory, LONG_TEXT, batch_size=1)
    expected = score()
    batch_counter.stop_at = 2 * batch_counter.count - 1
    with pytest.raises(KeyboardInterrupt):
        score(out=tmp_path)
    gemm_row_counts.clear()
    resumed = score(out=tmp_path)
    assert gemm_row_counts and COMPILED_KERNELS <= set(resumed.shortcuts)
    assert resumed.loss == pytest.approx(expected.loss, rel=1e-7)
