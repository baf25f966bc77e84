"""Which attention calls are routed to the compiled kernel."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import pplmeter
from helpers import tiny_models
from helpers.torch_backend import (
    LONG_IDS,
    LONG_TEXT,
    assert_losses_match,
    compute_reference_attention,
    make_attention_inputs,
    make_long_model,
)
from pplmeter.backends.torch.optimizations.attention import AttentionOverrideMode
lazy from pplmeter.backends.torch.ops.cpu import attention

pytestmark = tiny_models.requires_x86


@pytest.mark.parametrize(
    "transform, options, call_count",
    [
        (lambda q, k, v: (q, k, v), {}, 1),
        (lambda q, k, v: (q, k, v), {"scale": 0.0}, 1),
        (lambda q, k, v: (q, k, v), {"is_causal": False}, 0),
        (lambda q, k, v: (q[0], k[0], v[0]), {}, 0),
        (lambda q, k, v: (q[:, :, :40], k, v), {}, 0),
        (lambda q, k, v: (q, k[:1], v[:1]), {}, 0),
        (lambda q, k, v: (q, k, v[:, :1]), {}, 0),
        (lambda q, k, v: (q.double(), k.double(), v.double()), {}, 0),
    ],
)
def test_only_supported_calls_reach_the_kernel(transform, options, call_count):
    tensors = transform(*make_attention_inputs(50, 2, 2, batch_size=2))
    options = {"is_causal": True} | options
    with AttentionOverrideMode(attention.compute_causal_attention) as mode:
        actual = scaled_dot_product_attention(*tensors, **options)
    assert mode.call_count == call_count
    if options.get("scale") == 0:  # torch's kernel returns NaN
        expected = compute_reference_attention(*tensors, 0)
    else:
        expected = scaled_dot_product_attention(*tensors, **options)
    torch.testing.assert_close(actual, expected)


def test_attention_is_reported_only_if_the_kernel_was_called(
    word_tokenizer, set_kernel_speedup
):
    set_kernel_speedup(2.0)
    model = make_long_model("mistral", sliding_window=32)  # only the probe is unmasked
    result = pplmeter.score(model, LONG_TEXT, word_tokenizer, 600, 300)
    assert "attention" not in result.shortcuts
    assert "no call" in result.fallbacks["attention"]


def test_every_layer_of_every_window_uses_the_kernel(
    word_tokenizer, set_kernel_speedup, spy_on
):
    """That includes a layer with very large scores, like Pythia's last ones."""
    set_kernel_speedup(2.0)
    spy, model = spy_on(attention, "compute_causal_attention"), make_long_model()
    model.model.layers[-1].self_attn.q_proj.weight.data *= 200
    result = pplmeter.score(model, LONG_TEXT, word_tokenizer, 600, 300)
    assert sum(call.args[0].shape[2] > 500 for call in spy.call_args_list) == 2 * 4
    assert_losses_match(result, model, LONG_IDS, tolerance=2e-4)


def test_eager_attention_is_not_replaced(word_tokenizer):
    model = make_long_model()
    model.set_attn_implementation("eager")
    result = pplmeter.score(model, LONG_TEXT, word_tokenizer, 600, 300)
    assert "eager" in result.fallbacks["attention"]
