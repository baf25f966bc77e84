"""The figures of part three. As in figures.py, all labels are arguments."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

from bookbuild import svg
from bookbuild.benchmark_records import RecordRow
from bookbuild.svg import BOTTOM, LEFT, RIGHT, WIDTH

GREY, BLUE, ORANGE = "pale grey", "tint c0", "tint c1"
MAX_SHADED_LOSS = 14  # nats


class Cell(NamedTuple):
    """A box that begins at column `left`."""

    left: float
    text: object = ""
    style: str = GREY
    width: float = 1


def draw_cell_chart(
    lines: Sequence[str | Sequence[Cell]],
    *,
    caption: str,
    legend: Iterable[tuple[str, str]] = (),
) -> str:
    """Draw `lines` of cells on shared columns. A line that is a string is a title."""
    cells = [cell for line in lines if not isinstance(line, str) for cell in line]
    min_left = min(cell.left for cell in cells)
    step = WIDTH / (max(cell.left + cell.width for cell in cells) - min_left)
    elements, y = [], 0
    for line in lines:
        if isinstance(line, str):
            y += 26 if y else 18
            elements.append(svg.draw_title(line, y - 6))
            continue
        for left, text, style, width in line:
            x = (left - min_left) * step
            elements.append(svg.draw_rect(style, x + 1, y, width * step - 2, 19))
            elements.append(svg.draw_text(text, x + width * step / 2, y + 14))
        y += 22
    return svg.wrap_figure(svg.wrap_svg(elements, y, caption), caption, legend)


def _draw_segment(segment: RecordRow) -> str:
    """Draw the text of `segment` over its summed loss, and one dot per token."""
    is_unscored = None in segment["losses"]
    loss = 0 if is_unscored else sum(segment["losses"])
    return (
        f'<span><b style="--share: {min(loss / MAX_SHADED_LOSS, 1):.2f}">'
        f"{escape(segment['text'])}</b><small>{'–' if is_unscored else f'{loss:.1f}'}"
        f"<br>{'•' * len(segment['losses'])}</small></span>"
    )


def draw_shaded_text(sentences: Iterable[RecordRow], *, caption: str) -> str:
    """Shade `sentences` from records/examples.json by loss, all on one scale."""
    body = "".join(
        f'<div class="shaded" lang="{sentence["language"]}" data-search-exclude>'
        f"{''.join(map(_draw_segment, sentence['pieces']))}</div>"
        for sentence in sentences
    )
    return svg.wrap_figure(body, caption)


def draw_degradation_chart(
    rows: Sequence[RecordRow], *, x_label: str, y_label: str, caption: str
) -> str:
    """Plot the perplexity change (%) of `rows` against their bits per weight."""
    changes = [
        [100 * (ratio - 1) for ratio in (row["ratio"], *row["ratio_interval"])]
        for row in rows
    ]
    # Rounded, so that a slightly negative value does not add a tick to the axis.
    ends = [round(end) for change in changes for end in change]
    y, elements = svg.draw_axes([0, *ends], x_label, y_label)
    ticks = range(4, math.ceil(max(row["bits_per_weight"] for row in rows)) + 1, 2)
    x = svg.make_scale(ticks, LEFT + 4, RIGHT - 12)
    elements += [svg.draw_text(tick, x(tick), BOTTOM + 17) for tick in ticks]
    for row, change in zip(rows, changes, strict=True):
        row_x, (estimate, lower, upper) = x(row["bits_per_weight"]), map(y, change)
        elements.append(svg.draw_line("whisker", row_x, lower, row_x, upper))
        elements += [
            svg.draw_line("whisker", row_x - 5, end, row_x + 5, end)
            for end in (lower, upper)
        ]
        elements.append(svg.draw_shape("circle", "c0", cx=row_x, cy=estimate, r=3))
        elements.append(svg.draw_text(row["kind"], row_x, upper - 7))
    return svg.wrap_figure(svg.wrap_svg(elements, BOTTOM + 40, caption), caption)
