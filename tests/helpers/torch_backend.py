"""Inputs and assertions shared by the tests of the torch backend."""

import numpy as np
import pytest
import torch

import pplmeter
from helpers import tiny_models

LONG_IDS = tiny_models.make_token_ids(1450)  # compiles if windows overlap by half
LONG_TEXT = tiny_models.make_text(LONG_IDS)
SHORT_IDS = tiny_models.make_token_ids(200)
SHORT_TEXT = tiny_models.make_text(SHORT_IDS)
COMPILED_KERNELS = {"product", "product_head", "attention"}
ONEDNN_KERNELS = {"onednn", "onednn_head"}


def make_long_model(model_type="llama", **overrides):
    """Return a tiny model with a context of 600 tokens."""
    return tiny_models.make_model(model_type, max_position_embeddings=600, **overrides)


def assert_losses_match(result, model, token_ids, tolerance=2e-5):
    """Compare the losses of `result` with those of `model`'s own forward pass."""
    expected = tiny_models.compute_sliding_losses(
        model, token_ids, result.window, result.stride
    )
    np.testing.assert_allclose(
        result.tokens["loss"], expected, rtol=tolerance, atol=tolerance
    )
    assert result.loss == pytest.approx(np.mean(expected), rel=tolerance / 10)


def score_and_check(model, tokenizer, token_ids=SHORT_IDS):
    """Score `token_ids`, check the losses and return the result.

    A batch has three windows, so that the later batches begin with unscored context.
    """
    text = tiny_models.make_text(token_ids)
    result = pplmeter.score(model, text, tokenizer, 48, 24, batch_size=3)
    assert_losses_match(result, model, token_ids)
    return result


def make_strided_tensor(*shape):
    """Return a seeded random tensor of `shape` that is not contiguous."""
    generator = torch.Generator().manual_seed(hash(shape) % 1000)
    return torch.randn(*shape, 2, generator=generator)[..., 0]


def make_attention_inputs(
    length, head_count=4, key_head_count=2, head_dim=16, value_dim=16, batch_size=1
):
    """Return a query, a key and a value, token-major in memory as in a model."""
    generator = torch.Generator().manual_seed(length)
    shapes = [(head_count, head_dim), (key_head_count, head_dim)]
    return [
        torch.randn(batch_size, length, *shape, generator=generator).transpose(1, 2)
        for shape in (*shapes, (key_head_count, value_dim))
    ]


def compute_reference_attention(query, key, value, scale):
    """Evaluate the formula of causal attention in float64."""
    group_size, length = query.shape[1] // key.shape[1], key.shape[2]
    key = key.double().repeat_interleave(group_size, 1)
    value = value.double().repeat_interleave(group_size, 1)
    scores = query.double() @ key.mT * scale
    is_future = torch.arange(length) > torch.arange(length)[:, None]
    return (scores.masked_fill(is_future, -torch.inf).softmax(-1) @ value).float()


def assert_float32_close(actual, expected, tolerance=2e-6):
    """Compare the float32 tensor `actual` with the float64 tensor `expected`."""
    assert actual.dtype == torch.float32
    torch.testing.assert_close(
        actual.double(), expected, rtol=tolerance, atol=tolerance
    )
