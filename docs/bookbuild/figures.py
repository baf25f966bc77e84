"""The book's figures, drawn as inline SVG while the site is built.

Each public function returns one <figure>, for a block with html="on" to print.
All labels are arguments, so one function serves both editions.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

from bookbuild import svg
from bookbuild.svg import BOTTOM, LEFT, RIGHT, WIDTH, Scale

WindowPlan = Sequence[tuple[int, int, int]]  # what loss.window_plan returns


class Bar(NamedTuple):
    """One bar of draw_bar_chart. An accented bar gets the second colour."""

    label: str
    value: float
    interval: Sequence[float] | None = None
    accent: bool = False


def _draw_curve(
    points: Sequence[tuple[float, float]], style: str, is_truncated: bool
) -> str:
    """Draw a polyline through `points`, ending in a cross if `is_truncated`."""
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    elements = [f'<polyline class="curve {style}" points="{path}"/>']
    if len(points) <= 20:
        elements += [
            svg.draw_shape("circle", style, cx=x, cy=y, r=2.5) for x, y in points
        ]
    if is_truncated:
        elements += [
            svg.draw_line(f"cross {style}", x - 5, y - dy, x + 5, y + dy)
            for x, y in points[-1:]
            for dy in (-5, 5)
        ]
    return "".join(elements)


def draw_line_chart(
    series: Mapping[str, Sequence[tuple[float, float]]],
    *,
    x_label: str,
    y_label: str,
    caption: str,
    x_ticks: Sequence[float] = (),
    log_x: bool = False,
) -> str:
    """Draw up to four `series`, each a name and its (x, y) points.

    Points whose y is not finite are omitted, and their line ends in a cross.
    Without `x_ticks`, the ticks are round numbers, or the data's x values if `log_x`.
    """
    finite_series = {
        name: [point for point in points if math.isfinite(point[1])]
        for name, points in series.items()
    }
    xs, ys = zip(
        *(point for points in finite_series.values() for point in points), strict=True
    )
    ticks = x_ticks or (sorted(set(xs)) if log_x else svg.compute_ticks(xs))
    transform: Scale = math.log if log_x else float
    x = svg.make_scale(
        [transform(value) for value in (*xs, *ticks)], LEFT + 4, RIGHT - 4
    )
    y, elements = svg.draw_axes(ys, x_label, y_label)
    elements += [
        svg.draw_text(f"{tick:,g}", x(transform(tick)), BOTTOM + 17) for tick in ticks
    ]
    for k, (name, points) in enumerate(finite_series.items()):
        coordinates = [(x(transform(a)), y(b)) for a, b in points]
        elements.append(
            _draw_curve(coordinates, f"c{k}", len(points) < len(series[name]))
        )
    legend = [(f"stroke c{k}", name) for k, name in enumerate(series)]
    image = svg.wrap_svg(elements, BOTTOM + 40, caption)
    return svg.wrap_figure(image, caption, legend if len(legend) > 1 else ())


def draw_bar_chart(
    bars: Sequence[Bar],
    *,
    x_label: str,
    caption: str,
    value_format: str = "{:.2f}",
    baseline: float = 0.0,
) -> str:
    """Draw horizontal `bars` that start at `baseline` (1 for ratios).

    Each bar has its label and value above it, and whiskers if it has an interval.
    """
    values = [end for bar in bars for end in (bar.value, *(bar.interval or ()))]
    ticks = svg.compute_ticks([baseline, *values])
    x, bottom = svg.make_scale(ticks, 18, WIDTH - 18), 40 * len(bars)
    labelled_ticks = (
        ticks if any(math.isclose(t, baseline) for t in ticks) else [*ticks, baseline]
    )
    elements = [
        svg.draw_text(f"{tick:,g}", x(tick), bottom + 14) for tick in labelled_ticks
    ]
    elements.append(svg.draw_text(x_label, WIDTH - 18, bottom + 32, "end"))
    for k, bar in enumerate(bars):
        y = 40 * k + 26  # the bar's centre line
        left, right = sorted((x(baseline), x(bar.value)))
        elements += [
            svg.draw_line("grid", x(tick), y - 9, x(tick), y + 9) for tick in ticks
        ]
        elements.append(
            svg.draw_rect("c1" if bar.accent else "c0", left, y - 7, right - left, 14)
        )
        elements.append(
            svg.draw_line("whisker", x(baseline), y - 10, x(baseline), y + 10)
        )
        elements.append(svg.draw_text(bar.label, 18, y - 13, "start"))
        elements.append(
            svg.draw_text(value_format.format(bar.value), WIDTH - 18, y - 13, "end")
        )
        if bar.interval:
            lower, upper = map(x, bar.interval)
            elements.append(svg.draw_line("whisker", lower, y, upper, y))
            elements += [
                svg.draw_line("whisker", end, y - 5, end, y + 5)
                for end in (lower, upper)
            ]
    return svg.wrap_figure(svg.wrap_svg(elements, bottom + 38, caption), caption)


def draw_position_chart(
    values: Sequence[float],
    marked: Collection[int],
    *,
    names: tuple[str, str],
    x_label: str,
    y_label: str,
    caption: str,
    note: str = "",
) -> str:
    """Draw one column per entry of `values`, highlighting the indices in `marked`.

    `names` holds the legend labels of unmarked and marked columns. A marked column
    has a dot at its value, so that it is visible at zero. `note` goes above the dots.
    """
    y, elements = svg.draw_axes([0, *values], x_label, y_label)
    step = (RIGHT - LEFT) / len(values)
    for t, value in enumerate(values):
        left, style = LEFT + t * step, "c1" if t in marked else "c0"
        elements.append(
            svg.draw_rect(style, left + 1.5, y(value), step - 3, y(0) - y(value))
        )
        if t in marked:
            elements.append(
                svg.draw_shape("circle", style, cx=left + step / 2, cy=y(value), r=4)
            )
        if t % math.ceil(24 / step) == 0:
            elements.append(svg.draw_text(t, left + step / 2, BOTTOM + 17))
    if note and marked:
        centre = LEFT + (min(marked) + max(marked) + 1) / 2 * step
        elements.append(
            svg.draw_text(note, centre, y(max(values[t] for t in marked)) - 11)
        )
    legend = zip(("c0", "dot c1"), names, strict=True)
    return svg.wrap_figure(
        svg.wrap_svg(elements, BOTTOM + 40, caption), caption, legend
    )


def draw_pairing_chart(
    predictions: Sequence[int],
    ids: Sequence[int],
    pairings: Mapping[str, Iterable[tuple[int, int]]],
    *,
    row_label: str,
    id_label: str,
    names: tuple[str, str],
    caption: str,
) -> str:
    """Draw logit rows above token `ids`, linked by each of the titled `pairings`.

    A pairing lists (row index, token index) pairs. `predictions` holds each row's
    argmax, and `names` the legend labels of matching and mismatching pairs.
    """
    step = (WIDTH - 84) / len(ids)
    centres = [84 + (t + 0.5) * step for t in range(len(ids))]
    elements = []
    for k, (title, pairs) in enumerate(pairings.items()):
        top = 116 * k + 22
        elements.append(svg.draw_title(title, top - 8))
        for label, cells, y in (
            (row_label, predictions, top),
            (id_label, ids, top + 56),
        ):
            elements.append(svg.draw_text(label, 0, y + 16, "start"))
            for x, cell in zip(centres, cells, strict=True):
                elements.append(
                    svg.draw_rect("pale grey", x - step / 2 + 3, y, step - 6, 24)
                )
                elements.append(svg.draw_text(cell, x, y + 16))
        for row, token in pairs:
            style = "curve c0" if predictions[row] == ids[token] else "curve c1"
            elements.append(
                svg.draw_line(style, centres[row], top + 26, centres[token], top + 54)
            )
    legend = zip(("stroke c0", "stroke c1"), names, strict=True)
    return svg.wrap_figure(
        svg.wrap_svg(elements, 116 * len(pairings) - 8, caption), caption, legend
    )


def _draw_plan(plan: WindowPlan, length: int, label: str) -> str:
    """Draw one row of cells per window of `plan`, under `length` token positions."""
    step, height = WIDTH / length, 20 + 18 * len(plan)
    elements = [svg.draw_text(t, (t + 0.5) * step, 13) for t in range(length)]
    for k, (start, first, stop) in enumerate(plan):
        for style, left, right in (("pale grey", start, first), ("c0", first, stop)):
            width = (right - left) * step
            elements.append(svg.draw_rect(style, left * step, 20 + 18 * k, width, 14))
    elements += [
        svg.draw_line("gap", t * step, 18, t * step, height) for t in range(1, length)
    ]
    return svg.wrap_svg(elements, height, label)


def draw_window_chart(
    plans: Mapping[tuple[int, int], WindowPlan],
    length: int,
    *,
    initial: tuple[int, int],
    sliders: tuple[str, str],
    names: tuple[str, str],
    summary: Callable[[WindowPlan], str],
    caption: str,
) -> str:
    """Draw the plan of every (window, stride), with sliders that choose among them.

    assets/window.js toggles the visibility of the `plans`, starting at `initial`.
    `sliders` labels the two controls, `names` labels context and scored tokens in the
    legend, and `summary` returns the text under a plan.
    """
    windows = [window for window, _ in plans]
    limits = {"window": (min(windows), max(windows)), "stride": (1, initial[0])}
    # The span keeps a label one grid cell, even when a search highlights part of it.
    elements = [
        f"<label><span>{escape(label)}</span>"
        f'<input type="range" name="{name}" autocomplete="off" '
        f'min="{limits[name][0]}" max="{limits[name][1]}" value="{value}">'
        f"<output>{value}</output></label>"
        for name, label, value in zip(limits, sliders, initial, strict=True)
    ]
    for (window, stride), plan in plans.items():
        hidden = "" if (window, stride) == initial else " hidden"
        elements.append(
            f'<div data-window="{window}" data-stride="{stride}"{hidden}>'
            f"{_draw_plan(plan, length, caption)}<p>{escape(summary(plan))}</p></div>"
        )
    body = f'<div class="window-plans" data-search-exclude>{"".join(elements)}</div>'
    return svg.wrap_figure(body, caption, zip(("pale grey", "c0"), names, strict=True))
