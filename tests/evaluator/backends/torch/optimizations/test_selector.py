"""An optimization is applied where it is valid, and otherwise has a fallback reason."""

from contextlib import nullcontext
from functools import partial

import numpy as np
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
    score_and_check,
)
from pplmeter.backends.torch.ops import activations, linear
from pplmeter.backends.torch.optimizations import probes, registry, selector
from pplmeter.backends.torch.optimizations.probe_cache import get_probe_cache
lazy from pplmeter.backends.torch.ops.cpu import attention, gemm

SCRIPT_WITHOUT_NUMBA = """import sys
sys.modules["numba"] = None
import pplmeter
from helpers import tiny_models, torch_backend
model, tokenizer = torch_backend.make_long_model(), tiny_models.make_tokenizer()
for token_count in 900, 1450:
    text = tiny_models.make_text(tiny_models.make_token_ids(token_count))
    print(pplmeter.score(model, text, tokenizer, 600, 300).fallbacks["attention"])
"""


class CumulativeSum(torch.nn.Module):
    """Mixes positions outside attention, which `last_layer` assumes nothing does."""

    def forward(self, x):
        return x.cumsum(1)


def test_optimizations_are_applied_by_default(word_tokenizer):
    applied = score_and_check(tiny_models.make_model("gpt2"), word_tokenizer).shortcuts
    assert {"fused_gelu", "last_layer", "tiled_head", "batches"} <= set(applied)


def test_optimization_that_changes_the_hidden_states_is_dropped(word_tokenizer):
    model = tiny_models.make_model("gpt2")
    decoder = model.transformer
    decoder.ln_f = torch.nn.Sequential(CumulativeSum(), decoder.ln_f)
    result = score_and_check(model, word_tokenizer)
    assert "changes the probe" in result.fallbacks["last_layer"]


def test_last_mlp_receives_only_scored_tokens(word_tokenizer, monkeypatch):
    model = tiny_models.make_model()
    row_counts, patch_last_mlp = [], registry.OPTIMIZATIONS["last_layer"]
    last_weight = model.model.layers[-1].mlp.down_proj.weight

    class RowCounter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and args[1:]:
                if args[1] is last_weight and args[0].shape[1] > probes.PROBE_LENGTH:
                    row_counts.append(args[0].shape[1])
            return function(*args, **(kwargs or {}))

    only_last_layer = {"last_layer": patch_last_mlp}  # so that F.linear is called
    monkeypatch.setattr(selector, "OPTIMIZATIONS", only_last_layer)
    with RowCounter():
        result = pplmeter.score(model, LONG_TEXT, word_tokenizer, 64, 16)
    assert sum(row_counts) == result.tokens_scored


def test_named_model_is_not_probed_for_a_paragraph(model_directory):
    paragraph_result = pplmeter.score(model_directory, LONG_TEXT[:500])
    assert "too few tokens" in paragraph_result.fallbacks["onednn"]
    assert "last_layer" in pplmeter.score(model_directory, LONG_TEXT).shortcuts


@tiny_models.requires_x86
def test_only_a_long_run_imports_numba(run_script):
    short_reason, long_reason = run_script(SCRIPT_WITHOUT_NUMBA)
    assert "too few tokens" in short_reason and "ModuleNotFoundError" in long_reason


@tiny_models.requires_x86
def test_growing_sample_of_short_documents_counts_as_a_long_run(
    model_directory, set_kernel_speedup
):
    set_kernel_speedup(2.0)
    documents = [tiny_models.make_token_ids(12, seed) for seed in range(400)]
    texts = list(map(tiny_models.make_text, documents))
    result = pplmeter.score(model_directory, texts, per_document=True, precision=0.05)
    assert result.windows > 30 and {"product", "activation"} <= set(result.shortcuts)


@tiny_models.requires_x86
def test_kernel_that_raises_is_recorded_as_a_fallback(
    word_tokenizer, set_kernel_speedup, monkeypatch
):
    def call_removed_operator(*_, **__):
        return torch.ops.mkldnn.removed_operator

    set_kernel_speedup(2.0)
    monkeypatch.setattr(linear, "run_onednn_linear", call_removed_operator)
    monkeypatch.setattr(gemm, "pack_panels", call_removed_operator)
    monkeypatch.setattr(attention, "attend_query_blocks", call_removed_operator)
    model = make_long_model()
    result = pplmeter.score(model, LONG_TEXT, word_tokenizer, 600, 300)
    for name in COMPILED_KERNELS | ONEDNN_KERNELS:
        assert "AttributeError" in result.fallbacks[name]
    assert_losses_match(result, model, LONG_IDS)


@tiny_models.requires_x86
def test_model_that_amplifies_rounding_keeps_its_optimizations(
    word_tokenizer, set_kernel_speedup
):
    set_kernel_speedup(2.0)
    model = tiny_models.make_model("gpt2", n_positions=600)
    for layer in model.transformer.h:  # large keys, as Pythia has
        layer.attn.c_attn.bias.data[32:64] = 500
    result = pplmeter.score(model, LONG_TEXT, word_tokenizer, 600, 300, batch_size=2)
    assert COMPILED_KERNELS | {"batches"} <= set(result.shortcuts)
    assert get_probe_cache(model).results["rounding_noise"] > 1e-5
    native = tiny_models.compute_sliding_losses(model, LONG_IDS, 600, 300)
    exact = tiny_models.compute_sliding_losses(model.double(), LONG_IDS, 600, 300)
    error = np.std(np.subtract(result.tokens["loss"], exact))
    assert error < 2 * np.std(np.subtract(native, exact))


def test_small_error_is_rejected_in_a_numerically_stable_model(
    word_tokenizer, monkeypatch
):
    gelu = activations.compute_tanh_gelu
    monkeypatch.setattr(activations, "compute_tanh_gelu", lambda x: gelu(x) * 1.0003)
    model = tiny_models.make_model("gpt2")
    result = pplmeter.score(model, LONG_TEXT[:4000], word_tokenizer)
    assert "changes the probe" in result.fallbacks["fused_gelu"]
    assert get_probe_cache(model).results["rounding_noise"] < 2e-6


@pytest.mark.parametrize(
    "error, batch_size, is_batched",
    [(0.01, 4, True), (0.01, None, False), (0.5, 4, False)],
)
def test_16_bit_rounding_is_accepted_for_an_explicit_batch_size(
    word_tokenizer, batch_counter, monkeypatch, error, batch_size, is_batched
):
    monkeypatch.setattr(probes, "measure_batching_error", lambda _: error)
    model = tiny_models.make_model().bfloat16()
    result = pplmeter.score(
        model, LONG_TEXT, word_tokenizer, 64, 64, batch_size=batch_size
    )
    assert ("batches" in result.shortcuts) == is_batched
    assert (batch_counter.count < result.windows) == is_batched
    assert is_batched or "batching changes" in result.fallbacks["batches"]


def test_length_dependent_rope_is_not_batched(word_tokenizer):
    rope = {"rope_type": "longrope", "rope_theta": 100.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    model = tiny_models.make_model(
        "phi3", original_max_position_embeddings=32, rope_parameters=rope
    )
    documents = [tiny_models.make_token_ids(36), tiny_models.make_token_ids(30)]
    texts = map(tiny_models.make_text, documents)
    result = pplmeter.score(model, texts, word_tokenizer, per_document=True)
    actual = [document.loss for document in result.documents]
    expected = [
        np.mean(tiny_models.compute_row_losses(model, ids)) for ids in documents
    ]
    assert actual == pytest.approx(expected, rel=2e-6)


def test_stored_run_that_lists_unknown_optimizations_resumes(
    model_directory, batch_counter, monkeypatch, tmp_path
):
    """A stored run may list `norm` and `rotary`, as applied or as fallbacks."""
    score = partial(pplmeter.score, model_directory, LONG_TEXT, batch_size=1)
    expected = score()
    batch_count = batch_counter.count
    batch_counter.stop_at = batch_count + 2
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        applicable = registry.Optimization(lambda _: iter([nullcontext()]))
        patch.setitem(registry.OPTIMIZATIONS, "norm", applicable)
        patch.setitem(registry.OPTIMIZATIONS, "rotary", registry.Optimization(iter))
        score(out=tmp_path)
    resumed = score(out=tmp_path)
    assert batch_counter.count == 2 * batch_count
    assert "norm" in resumed.shortcuts and "rotary" in resumed.fallbacks
    assert resumed.loss == pytest.approx(expected.loss, rel=1e-6)
