"""SVG primitives for the figures: shapes, scales and axes.

A `style` is a list of CSS classes from assets/figures.css. The canvas is as narrow
as a phone; wider screens scale it up.
"""

import math
from collections.abc import Callable, Collection, Iterable
from html import escape

WIDTH = 360
LEFT, RIGHT = 44, WIDTH - 14  # edges of a plot that has a vertical axis
TOP, BOTTOM = 28, 190

Scale = Callable[[float], float]  # data value -> canvas coordinate


def draw_shape(tag: str, style: str, **geometry: float) -> str:
    attributes = " ".join(f'{name}="{value:.1f}"' for name, value in geometry.items())
    return f'<{tag} class="{style}" {attributes}/>'


def draw_rect(style: str, x: float, y: float, width: float, height: float) -> str:
    return draw_shape("rect", style, x=x, y=y, width=width, height=height)


def draw_line(style: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return draw_shape("line", style, x1=x1, y1=y1, x2=x2, y2=y2)


def draw_text(text: object, x: float, y: float, anchor: str = "middle") -> str:
    attributes = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f"<text {attributes}>{escape(str(text))}</text>"


def draw_title(text: str, y: float) -> str:
    return f'<g class="title">{draw_text(text, 0, y, "start")}</g>'


def wrap_svg(elements: Iterable[str], height: float, label: str) -> str:
    """Wrap `elements` in an <svg> whose accessible name is `label`."""
    view_box = f"0 0 {WIDTH} {height}"
    attributes = f'viewBox="{view_box}" role="img" aria-label="{escape(label)}"'
    return f"<svg {attributes}>{''.join(elements)}</svg>"


def wrap_figure(body: str, caption: str, legend: Iterable[tuple[str, str]] = ()) -> str:
    """Wrap the markup `body` in a <figure> with a `caption`.

    `legend` holds (style, label) pairs. It is rendered as HTML so that it line-wraps.
    """
    entries = "".join(
        f'<span><i class="{style}"></i>{escape(text)}</span>' for style, text in legend
    )
    return (
        f'<figure class="chart">{body}<div class="legend">{entries}</div>'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )


def compute_ticks(values: Collection[float]) -> list[float]:
    """Return about five evenly spaced round numbers that enclose `values`."""
    lower, upper = min(values), max(values)
    if lower == upper:
        upper = lower + 1
    min_step = (upper - lower) / 5
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = next(magnitude * k for k in (1, 2, 5, 10) if magnitude * k >= min_step)
    first, last = math.floor(lower / step), math.ceil(upper / step)
    return [k * step for k in range(first, last + 1)]


def make_scale(values: Collection[float], start: float, end: float) -> Scale:
    """Return the linear map from the range of `values` to [`start`, `end`]."""
    minimum, extent = min(values), max(values) - min(values) or 1
    return lambda value: start + (value - minimum) / extent * (end - start)


def draw_axes(
    values: Collection[float], x_label: str, y_label: str
) -> tuple[Scale, list[str]]:
    """Return a vertical scale for `values`, and its grid, tick and label elements."""
    ticks = compute_ticks(values)
    y_scale = make_scale(ticks, BOTTOM, TOP)
    elements = [
        draw_text(y_label, 0, 13, "start"),
        draw_text(x_label, RIGHT, BOTTOM + 34, "end"),
    ]
    for tick in ticks:
        elements.append(draw_line("grid", LEFT, y_scale(tick), RIGHT, y_scale(tick)))
        elements.append(draw_text(f"{tick:,g}", LEFT - 6, y_scale(tick) + 4, "end"))
    return y_scale, elements
