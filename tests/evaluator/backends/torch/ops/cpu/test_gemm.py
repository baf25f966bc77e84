"""The packed GEMM kernel against a matrix product in float64."""

import random

import pytest
import torch

from helpers.torch_backend import assert_float32_close, make_strided_tensor
from pplmeter.backends.torch.ops.cpu.gemm import make_packed_linear
from pplmeter.backends.torch.ops.cpu.simd import LANE_COUNT


def test_random_shapes_and_layouts():
    rng = random.Random(0)
    for _ in range(150):
        row_count = rng.choice([0, 1, 3, 4, 5, 467, 468, 469, 1500])
        out_features = rng.choice([1, 2, 4, 9]) * LANE_COUNT + rng.choice([-1, 0, 1, 7])
        in_features = rng.choice([1, 7, 70])
        row_major = make_strided_tensor(out_features, in_features)
        column_major = make_strided_tensor(in_features, out_features).T
        weight = rng.choice([row_major, column_major])
        x = make_strided_tensor(2, row_count, in_features)
        bias = rng.choice([None, make_strided_tensor(out_features)])
        expected = x.double() @ weight.double().T + (0 if bias is None else bias)
        assert_float32_close(make_packed_linear(weight, bias)(x), expected, 2e-5)


def test_rounding_error_with_many_input_features():
    x, weight = make_strided_tensor(64, 4096), make_strided_tensor(2 * LANE_COUNT, 4096)
    expected = x.double() @ weight.double().T
    actual = make_packed_linear(weight, None)(x)
    assert (actual - expected).norm() < 2e-6 * expected.norm()


def test_output_is_independent_of_threads_and_other_rows(restore_thread_count):
    x = make_strided_tensor(700, 50)
    apply_linear = make_packed_linear(make_strided_tensor(3 * LANE_COUNT + 5, 50), None)
    expected = apply_linear(x)
    x[400] = torch.nan
    for thread_count in 1, 5:
        torch.set_num_threads(thread_count)
        actual = apply_linear(x[3:])
        assert torch.equal(actual[:397], expected[3:400]) and actual[397].isnan().all()


def test_mismatched_shapes_are_rejected_before_launch():
    weight = make_strided_tensor(LANE_COUNT, 8)
    with pytest.raises(RuntimeError, match="size"):
        make_packed_linear(weight, None)(make_strided_tensor(4, 16))
    with pytest.raises(RuntimeError, match="size"):
        make_packed_linear(weight, make_strided_tensor(LANE_COUNT - 1))
