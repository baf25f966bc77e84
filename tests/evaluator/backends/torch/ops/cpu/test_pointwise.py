"""The fused elementwise kernels against their formulas in float64."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from helpers.torch_backend import assert_float32_close, make_strided_tensor
from pplmeter.backends.torch.ops.activations import GELU, SILU
from pplmeter.backends.torch.ops.cpu.pointwise import (
    ELEMENTS_PER_TASK,
    compute_activation,
    exponentiate_and_sum,
)
from pplmeter.backends.torch.ops.cpu.simd import LANE_COUNT

REFERENCES = {SILU: functional.silu, GELU: partial(functional.gelu, approximate="tanh")}
BOUNDARY_SIZES = [1, LANE_COUNT - 1, LANE_COUNT, LANE_COUNT + 1]


@pytest.mark.parametrize("coefficients", REFERENCES)
@pytest.mark.parametrize("size", [0, *BOUNDARY_SIZES, 2 * ELEMENTS_PER_TASK + 1])
def test_activation_of_any_size(coefficients, size):
    x, factor = make_strided_tensor(size, 1) * 4, make_strided_tensor(1, size).T
    expected = REFERENCES[coefficients](x.double())
    assert_float32_close(compute_activation(coefficients, x), expected)
    assert_float32_close(compute_activation(coefficients, x, factor), expected * factor)


@pytest.mark.parametrize("coefficients", REFERENCES)
def test_activation_of_extreme_values(coefficients):
    x = torch.logspace(-30, 38, 3000)
    x = torch.cat([x, -x])
    expected = REFERENCES[coefficients](x.double())
    assert_float32_close(compute_activation(coefficients, x), expected)
    non_finite = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert not compute_activation(coefficients, non_finite).isfinite().any()


def test_mismatched_factor_is_rejected_before_launch():
    with pytest.raises(RuntimeError, match="size"):
        compute_activation(SILU, make_strided_tensor(200), make_strided_tensor(100))


@pytest.mark.parametrize("column_count", [*BOUNDARY_SIZES, 3072, 3071])
def test_exponentials_and_row_sums(column_count):
    tile = -10 * make_strided_tensor(70, column_count).abs()
    sums = make_strided_tensor(70, 1)
    tile[:, 0], tile[3], tile[5, -1] = 0, -torch.inf, torch.nan
    expected = tile.double().exp()
    exponentiate_and_sum(tile, sums)
    assert_close = partial(torch.testing.assert_close, atol=1e-20, equal_nan=True)
    assert_close(tile.double(), expected, rtol=5e-6)
    assert_close(sums.double()[:, 0], expected.sum(1), rtol=1e-6)
    assert not tile[3].any()
