"""The axes and the binned curves of the charts."""

import math
import re

import numpy as np
import pytest

from helpers.result_factories import (
    make_comparison,
    make_result,
    make_token_table,
)
from pplmeter.report.chart_layout import build_axis
from pplmeter.report.curves import compute_curves
from pplmeter.report.html import render_page


def extract_tick_labels(html):
    """Return the tick labels of both axes of each chart in `html`."""
    return [
        re.findall(">([^<]+)</text>", axes)
        for axes in re.findall('<g class="y-axis">.*?class="title"', html, re.S)
    ]


def test_candidates_and_strides_share_their_axes():
    rows = [
        make_comparison("a", 1.01, tokens=make_token_table(0.01, noise=0.05)),
        make_comparison("b", 1.3, make_result(stride=32), tokens=make_token_table(0.3)),
    ]
    size_a, size_b, *curve_ticks = extract_tick_labels(render_page(rows))
    assert (
        size_a == size_b
        and curve_ticks[:2] == curve_ticks[2:]
        and len(curve_ticks) == 4
    )


def test_rounding_error_is_drawn_on_the_zero_line():
    html = render_page(
        [make_comparison(ratio=1.0, tokens=make_token_table(0.0, noise=1e-6))]
    )
    line = re.search('<polyline points="(.*?)"', html)[1]
    (height,) = {point.split(",")[1] for point in line.split()}
    assert f'class="zero" d="M62 {height}H' in html


@pytest.mark.parametrize("ratio", [4000.0, math.inf])
def test_an_outlier_does_not_extend_the_y_axis(ratio):
    html = render_page([make_comparison(), make_comparison("outlier", ratio)])
    assert "+15%" in extract_tick_labels(html)[0] and "far above the chart" in html


def test_ticks_are_round_and_cover_zero_and_every_value():
    generator = np.random.default_rng(0)
    for scale in 10.0 ** generator.uniform(-2, 5, 300):
        values = generator.normal(generator.normal(), 1, 3) * scale
        axis = build_axis("", values, 1e-3, str)
        assert 3 <= len(axis.ticks) <= 8 and axis.ticks[0] == "0"
        assert axis.minimum <= values.min() and values.max() <= axis.maximum
        assert {f"{step:.4e}"[:6] for step in np.diff(list(axis.ticks))} in (
            {"1.0000"},
            {"2.0000"},
            {"5.0000"},
        )


def test_only_contiguous_text_is_drawn_as_a_line():
    def get_max_segment_length(row):
        return max(map(len, compute_curves(row)[1].segments))

    assert get_max_segment_length(make_result(tokens=make_token_table())) > 20
    assert get_max_segment_length(make_result(tokens=make_token_table(), sample=9)) == 1
    assert (
        get_max_segment_length(make_result(tokens=make_token_table(document_count=8)))
        == 1
    )


def test_the_bands_cover_the_true_value_95_times_in_100():
    covered = []
    for seed in range(30):
        table = make_token_table() | {
            "loss": np.random.default_rng(seed).normal(3, 1, 4000)
        }
        segments = [
            segment
            for curve in compute_curves(make_result(tokens=table))
            for segment in curve.segments
        ]
        covered += [
            point.lower < 3 < point.upper for segment in segments for point in segment
        ]
    assert 0.93 < np.mean(covered) < 0.97


def make_windowed_tokens(window_count, seed):
    """Return windows of 512 tokens, each with its own difficulty around a loss of 3."""
    generator, indices = np.random.default_rng(seed), np.arange(512 * window_count)
    difficulties = generator.normal(3, 0.5, window_count).repeat(512)
    return {
        "document": np.zeros_like(indices),
        "position": indices + 1,
        "context": indices % 512 + 1,
        "loss": generator.normal(difficulties, 0.3),
    }


def test_the_context_band_covers_the_mean_when_windows_differ_in_difficulty():
    covered = []
    for seed in range(200):
        curve = compute_curves(make_result(tokens=make_windowed_tokens(5, seed)))[0]
        covered += [point.lower < 3 < point.upper for point in curve.segments[0]]
    assert 0.91 < np.mean(covered) < 0.99


def test_no_curve_is_drawn_from_a_single_window():
    html = render_page([make_result(tokens=make_windowed_tokens(1, seed=0))])
    assert (
        "<polyline" not in html and "No curves are drawn from a single window" in html
    )


def test_context_lengths_that_one_window_dominates_are_omitted():
    tokens = make_windowed_tokens(8, seed=0)
    is_scored = (tokens["position"] <= 512) | (tokens["context"] >= 256)
    row = make_result(tokens={name: array[is_scored] for name, array in tokens.items()})
    (segment,) = (curve := compute_curves(row)[0]).segments
    assert segment[0].x > 256 and "Not plotted by context: 263 tokens" in curve.note
