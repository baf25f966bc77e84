"""The figures of part two. As in figures.py, all labels are arguments."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from bookbuild import svg
from bookbuild.svg import WIDTH

MARGIN = 18


class QuantizedWeights(NamedTuple):
    """Weights, their dequantized values, and the scale of each equal-sized group."""

    weights: Sequence[float]
    dequantized: Sequence[float]
    scales: Sequence[float]


def draw_flow_chart(
    stages: Sequence[str], steps: Sequence[str], *, caption: str
) -> str:
    """Draw `stages` as stacked boxes, joined by arrows labelled with `steps`."""
    elements = []
    for k, stage in enumerate(stages):
        elements.append(svg.draw_rect("pale c0", 0, 64 * k, WIDTH, 28))
        elements.append(svg.draw_text(stage, 12, 64 * k + 18, "start"))
    for k, step in enumerate(steps):
        arrow_y = 64 * k + 60
        elements.append(svg.draw_line("whisker", 40, arrow_y - 28, 40, arrow_y))
        elements += [
            svg.draw_line("whisker", x, arrow_y - 6, 40, arrow_y) for x in (35, 45)
        ]
        elements.append(svg.draw_text(step, 56, arrow_y - 10, "start"))
    return svg.wrap_figure(
        svg.wrap_svg(elements, 64 * len(steps) + 28, caption), caption
    )


def draw_arithmetic_coding_chart(
    probabilities: Mapping[str, float], message: str, *, caption: str
) -> str:
    """Draw the encoding of `message`: each row zooms in on one symbol's interval."""
    edges = np.cumsum([0, *probabilities.values()]).tolist()
    x = svg.make_scale([0, 1], 0, WIDTH)
    elements, lower, width = [], 0.0, 1.0
    for k, symbol in enumerate([*message, None]):
        top = 72 * k
        elements.append(svg.draw_text(f"{lower:g}", 0, top + 40, "start"))
        elements.append(svg.draw_text(f"{lower + width:g}", WIDTH, top + 40, "end"))
        if symbol is None:
            elements.append(svg.draw_rect("pale c1", 0, top, WIDTH, 26))
            elements.append(svg.draw_text(message, WIDTH / 2, top + 17))
            break
        for name, left, right in zip(probabilities, edges, edges[1:], strict=False):
            style = "pale c1" if name == symbol else "pale grey"
            elements.append(
                svg.draw_rect(style, x(left), top, x(right) - x(left) - 1, 26)
            )
            elements.append(svg.draw_text(name, x((left + right) / 2), top + 17))
            if name == symbol:
                elements.append(svg.draw_line("zoom", x(left), top + 44, 0, top + 72))
                elements.append(
                    svg.draw_line("zoom", x(right), top + 44, WIDTH, top + 72)
                )
                elements += [
                    svg.draw_line("zoom", x(end), top + 26, x(end), top + 44)
                    for end in (left, right)
                    if 0 < end < 1
                ]
                lower, width = lower + width * left, width * (right - left)
    return svg.wrap_figure(
        svg.wrap_svg(elements, 72 * len(message) + 46, caption), caption
    )


def _draw_quantized_weights(
    quantized: QuantizedWeights, absmax: float, top: float, height: float
) -> list[str]:
    """Draw the levels, each weight as a dot, and its dequantized value as a bar."""
    y = svg.make_scale([-absmax, absmax], top + height, top)
    column_width, group_width = (
        WIDTH / len(quantized.weights),
        WIDTH / len(quantized.scales),
    )
    groups = np.split(np.abs(quantized.weights), len(quantized.scales))
    elements = []
    for k, (group, scale) in enumerate(zip(groups, quantized.scales, strict=True)):
        max_level = round(group.max() / scale)
        for level in range(-max_level, max_level + 1):
            level_y = y(level * scale)
            elements.append(
                svg.draw_line(
                    "level", k * group_width, level_y, (k + 1) * group_width, level_y
                )
            )
    pairs = zip(quantized.weights, quantized.dequantized, strict=True)
    for k, (weight, dequantized) in enumerate(pairs):
        bar_top, bar_bottom = sorted((y(0), y(dequantized)))
        left = (k + 0.2) * column_width
        elements.append(
            svg.draw_rect(
                "c0", left, bar_top - 0.5, 0.6 * column_width, bar_bottom - bar_top + 1
            )
        )
        elements.append(
            svg.draw_shape(
                "circle", "c1", cx=(k + 0.5) * column_width, cy=y(weight), r=2.5
            )
        )
    return elements


def draw_quantization_chart(
    panels: Mapping[str, QuantizedWeights], *, names: tuple[str, str], caption: str
) -> str:
    """Draw titled `panels` on one scale; `names` labels original and dequantized."""
    absmax = max(abs(w) for panel in panels.values() for w in panel.weights)
    elements = []
    for k, (title, panel) in enumerate(panels.items()):
        elements.append(svg.draw_title(title, 180 * k + 13))
        elements += _draw_quantized_weights(panel, absmax, 180 * k + 24, 144)
    legend = zip(("dot c1", "c0"), names, strict=True)
    return svg.wrap_figure(
        svg.wrap_svg(elements, 180 * len(panels) - 6, caption), caption, legend
    )


def draw_bit_width_chart(
    frames: Mapping[int, tuple[QuantizedWeights, str]],
    *,
    initial: int,
    slider: str,
    names: tuple[str, str],
    caption: str,
) -> str:
    """Draw `frames` (bit width -> weights and summary), and a slider to choose one.

    assets/bit-width.js toggles their visibility, starting at `initial`.
    """
    elements = [
        f"<label><span>{escape(slider)}</span>"
        '<input type="range" name="bits" autocomplete="off" '
        f'min="{min(frames)}" max="{max(frames)}" value="{initial}">'
        f'<output>{initial}</output></label><div aria-live="polite">'
    ]
    for bits, (quantized, summary) in frames.items():
        absmax = max(map(abs, quantized.weights))
        image = svg.wrap_svg(
            _draw_quantized_weights(quantized, absmax, 6, 180), 192, f"{slider} {bits}"
        )
        hidden = "" if bits == initial else " hidden"
        elements.append(
            f'<div data-bits="{bits}"{hidden}>{image}<p>{escape(summary)}</p></div>'
        )
    body = f'<div class="bit-width" data-search-exclude>{"".join(elements)}</div></div>'
    return svg.wrap_figure(body, caption, zip(("dot c1", "c0"), names, strict=True))


def _draw_x_axis(ticks: Sequence[float], y: float, label: str) -> list[str]:
    x = svg.make_scale(ticks, MARGIN, WIDTH - MARGIN)
    tick_labels = [svg.draw_text(f"{tick:,g}", x(tick), y + 15) for tick in ticks]
    return [*tick_labels, svg.draw_text(label, WIDTH - MARGIN, y + 33, "end")]


def draw_histograms(
    panels: Mapping[str, Sequence[float]],
    *,
    x_label: str,
    caption: str,
    marks: Mapping[str, Sequence[float]] | None = None,
) -> str:
    """Draw a histogram for each of the titled `panels`, on one x axis.

    `marks` maps a title to the x values of that panel's vertical lines.
    """
    ticks = svg.compute_ticks(
        [end(values) for values in panels.values() for end in (min, max)]
    )
    x = svg.make_scale(ticks, MARGIN, WIDTH - MARGIN)
    edges = np.linspace(ticks[0], ticks[-1], 61)
    elements = []
    for k, (title, values) in enumerate(panels.items()):
        counts, axis_y = np.histogram(values, edges)[0], 84 * k + 76
        elements.append(svg.draw_title(title, axis_y - 62))
        elements.append(svg.draw_line("grid", MARGIN, axis_y, WIDTH - MARGIN, axis_y))
        for count, left, right in zip(counts, edges, edges[1:], strict=False):
            if count:
                height = max(54 * count / counts.max(), 1)
                width = x(right) - x(left) - 0.6
                elements.append(
                    svg.draw_rect("c0", x(left), axis_y - height, width, height)
                )
        for mark in (marks or {}).get(title, ()):
            elements.append(
                svg.draw_line("mark c1", x(mark), axis_y - 56, x(mark), axis_y + 3)
            )
    bottom = 84 * len(panels) - 8
    elements += _draw_x_axis(ticks, bottom, x_label)
    return svg.wrap_figure(svg.wrap_svg(elements, bottom + 39, caption), caption)


def draw_interval_chart(
    panels: Mapping[str, Sequence[tuple[float, float]]],
    reference: float,
    *,
    x_label: str,
    names: tuple[str, str],
    caption: str,
) -> str:
    """Draw titled `panels` of intervals, and a vertical line at `reference`.

    `names` holds the legend labels of intervals that contain and exclude `reference`.
    """
    ends = [end for group in panels.values() for pair in group for end in pair]
    ticks = svg.compute_ticks([reference, *ends])
    x = svg.make_scale(ticks, MARGIN, WIDTH - MARGIN)
    elements, y = [], 0
    for title, group in panels.items():
        elements.append(svg.draw_title(title, y + 14))
        top, y = y + 20, y + 28
        for lower, upper in group:
            style = "c0" if lower <= reference <= upper else "c1"
            elements.append(
                svg.draw_rect(style, x(lower), y - 2, x(upper) - x(lower), 4)
            )
            y += 7
        elements.append(
            svg.draw_line("whisker", x(reference), top, x(reference), y + 1)
        )
        y += 6
    elements += _draw_x_axis(ticks, y - 4, x_label)
    legend = zip(("c0", "c1"), names, strict=True)
    return svg.wrap_figure(svg.wrap_svg(elements, y + 35, caption), caption, legend)
