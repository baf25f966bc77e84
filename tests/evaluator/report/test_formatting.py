"""The number of digits in formatted ratios and percentages."""

import math

import pytest

from pplmeter.report.formatting import (
    format_agreement,
    format_ratios,
    format_upper_bound,
)


@pytest.mark.parametrize(
    "ratios, expected",
    [
        ((1.0003, 1.0002, 1.0004), ["+0.030%", "+0.020%", "+0.040%"]),
        ((1.02, 1.00002, 1.04), ["+2.000%", "+0.002%", "+4.000%"]),
        ((1.0981, 1.0979, 1.0983), ["+9.81%", "+9.79%", "+9.83%"]),
        ((1.000003, 1.000002, 1.000004), ["+0.0003%", "+0.0002%", "+0.0004%"]),
        ((1 + 1e-8, 1 - 1e-8, 1 + 3e-8), ["0%", "0%", "0%"]),
        ((12.34, 9.0, 4321.0), ["12.3x", "+800.0%", "4,321x"]),
        ((0.0004, 0.0, math.inf), ["0.0004x", "0x", "inf"]),
    ],
)
def test_ratios_have_enough_significant_digits(ratios, expected):
    assert format_ratios(*ratios) == expected


def test_only_full_agreement_is_100_percent():
    percentages = map(format_agreement, [1.0, 0.99996, 0.9995, 0.81284, 0.0])
    assert list(percentages) == ["100.0%", "99.996%", "99.95%", "81.3%", "0.0%"]


def test_an_upper_bound_is_rounded_up():
    bounds = map(format_upper_bound, [0.113, 0.07, 0.004501, 0.1, 0.995, 0.0])
    assert list(bounds) == ["12%", "7%", "0.46%", "10%", "100%", "0%"]
