"""The compiled attention kernel against its formula in float64."""

import random

import numpy as np
import pytest
import torch

from helpers.torch_backend import compute_reference_attention, make_attention_inputs
from pplmeter.backends.torch.ops.cpu.attention import (
    KEY_BLOCK_SIZE,
    compute_causal_attention,
)
from pplmeter.backends.torch.ops.cpu.simd import LANE_COUNT


def assert_matches_reference(tensors, tolerance=1e-5):
    """Check the output for a query, key and value, `tensors`, and their integrity."""
    originals = [tensor.clone() for tensor in tensors]
    actual = compute_causal_attention(*tensors, 0.25)
    expected = compute_reference_attention(*originals, 0.25)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    assert all(map(torch.equal, tensors, originals, strict=True))


@pytest.mark.parametrize(
    "boundary", [2, LANE_COUNT, KEY_BLOCK_SIZE, KEY_BLOCK_SIZE + LANE_COUNT, 2100]
)
def test_lengths_around_block_boundaries(boundary):
    for length in boundary - 1, boundary, boundary + 1:
        assert_matches_reference(make_attention_inputs(length))


def test_random_shapes():
    rng = random.Random(0)
    for _ in range(60):
        key_head_count, group_size, batch_size = (rng.randint(1, 3) for _ in range(3))
        length, *dims = (rng.randint(1, maximum) for maximum in (250, 130, 130))
        head_counts = key_head_count * group_size, key_head_count
        assert_matches_reference(
            make_attention_inputs(length, *head_counts, *dims, batch_size)
        )


def test_strided_and_broadcast_inputs():
    query, key, value = make_attention_inputs(100, head_dim=32)
    value = value[:, :1].expand(1, 2, 100, 16)
    assert_matches_reference([query[..., ::2], key[..., 3:19], value])


def test_weights_have_float32_precision():
    """With two keys and the values 1 and 0, the output is a sigmoid of the score."""
    scores = torch.linspace(-50, 50, 4001)
    query = scores.view(-1, 1, 1, 1).expand(-1, 1, 2, 1)
    key = torch.tensor([1.0, 0.0]).view(1, 1, 2, 1).expand(query.shape)
    actual = compute_causal_attention(query, key, key, np.log(2))[:, 0, 1, 0]
    expected = 1 / (1 + 2 ** -scores.double())
    torch.testing.assert_close(actual.double(), expected, rtol=5e-7, atol=0)


def test_uniformly_large_scores():
    query, key, value = make_attention_inputs(300)
    assert_matches_reference([query, key + 200, value], tolerance=1e-4)


@pytest.mark.parametrize("position", [0, 200, 251])
@pytest.mark.parametrize("outlier", [-1e30, -500, 85, 500, 1e30])
def test_outlier_score(outlier, position):
    query, key, value = make_attention_inputs(300)
    query[..., 0], key[..., 0] = 0, 0
    query[0, 3, 250, 0], key[0, 1, position, 0] = 4, outlier
    assert_matches_reference([query, key, value * 1000], tolerance=0.01)


@pytest.mark.parametrize("tensor_index", [0, 1])
def test_nan_propagates_only_to_dependent_tokens(tensor_index):
    tensors = make_attention_inputs(300)
    tensors[tensor_index][0, 1, 107] = torch.nan
    actual = compute_causal_attention(*tensors, 0.25)
    expected = compute_reference_attention(*tensors, 0.25)
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_output_is_independent_of_threads_and_later_tokens(restore_thread_count):
    tensors = make_attention_inputs(500)
    expected = compute_causal_attention(*tensors, 0.25)[:, :, :333]
    for thread_count in 1, 5:
        torch.set_num_threads(thread_count)
        prefixes = [tensor[:, :, :333] for tensor in tensors]
        assert torch.equal(compute_causal_attention(*prefixes, 0.25), expected)


def test_other_dtype_is_rejected_before_launch():
    tensors = [tensor.bfloat16() for tensor in make_attention_inputs(50)]
    with pytest.raises(TypeError, match="only float32.*bfloat16"):
        compute_causal_attention(*tensors, 0.25)
