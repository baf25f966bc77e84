"""Render rows as text of at most MAX_WIDTH columns. Names wrap; none is truncated.

rich measures the cells. Its Table is not used, because it lays out a result with
thousands of documents about 40 times more slowly.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len

from pplmeter.errors import escape_control_characters
from pplmeter.report.breakdowns import build_breakdown_tables
from pplmeter.report.sections import build_sections
from pplmeter.report.table import NAME_COLUMNS, Table
from pplmeter.report.tables import build_summary_tables
from pplmeter.results import ResultRow

MAX_WIDTH, COLUMN_GAP = 100, 2
MIN_WRAPPED_WIDTH = 20  # a table that would need narrower names is split instead


def render_terminal(rows: Sequence[ResultRow]) -> str:
    """Return the tables of `rows`, the summary last so that it stays on the screen."""
    sections = build_sections(rows, is_local=True)
    blocks = [
        render_table(table)
        for section in sections
        for row in section.results
        for table in build_breakdown_tables(section, row)
    ]
    for section in sections:
        blocks += [render_paragraph(f"== {section.title}")] if section.title else []
        blocks += map(render_table, build_summary_tables(section))
    return "\n\n".join(blocks)


def wrap_text(text: str, width: int, indent: str = "") -> list[str]:
    """Split `text` into lines of `width` columns, after a space or slash if possible.

    Every line but the first starts with `indent`.
    """
    if cell_len(text) <= width:
        return [text]
    lines = [""]
    for word in re.findall(r"[^ /]*[ /]|[^ /]+", text):
        for chunk in [word] if cell_len(indent + word.rstrip()) <= width else word:
            if cell_len(lines[-1] + chunk.rstrip()) > width:
                lines.append(indent)
            lines[-1] += chunk
    return [line.rstrip() for line in lines]


def render_paragraph(text: str) -> str:
    return "\n".join(wrap_text(escape_control_characters(text), MAX_WIDTH))


def render_table(table: Table) -> str:
    rows = [
        [
            cell if cell.isprintable() else escape_control_characters(cell)
            for cell in row
        ]
        for row in (table.rows if table.is_transposed else [table.header, *table.rows])
    ]
    max_widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    min_widths = [
        min(width, MIN_WRAPPED_WIDTH)
        if table.is_transposed or column in NAME_COLUMNS
        else width
        for column, width in zip(table.header, max_widths, strict=True)
    ]
    blocks = []
    for indices in partition_columns(min_widths):
        widths = {index: min(max_widths[index], MAX_WIDTH) for index in indices}
        while sum(widths.values()) + COLUMN_GAP * (len(widths) - 1) > MAX_WIDTH:
            widest = max(widths, key=lambda i: (widths[i] > min_widths[i], widths[i]))
            widths[widest] -= 1
        is_numeric = [table.is_numeric(index) for index in indices]
        lines = (line for row in rows for line in render_row(row, widths, is_numeric))
        blocks.append("\n".join(lines))
    title, note = render_paragraph(table.title), render_paragraph(table.note)
    return "\n".join(filter(None, [title, "\n\n".join(blocks), note]))


def partition_columns(widths: list[int]) -> list[list[int]]:
    """Partition the indices of `widths` to fit MAX_WIDTH, repeating 0 in each part."""
    parts = [[0]]
    for index in range(1, len(widths)):
        if sum(widths[i] + COLUMN_GAP for i in parts[-1]) + widths[index] > MAX_WIDTH:
            parts.append([0])
        parts[-1].append(index)
    return parts


def render_row(
    row: list[str], widths: dict[int, int], is_numeric: list[bool]
) -> Iterator[str]:
    """Yield the lines of the cells of `row` whose indices are the keys of `widths`.

    A cell is right-aligned where `is_numeric`. The first cell's continuation lines are
    indented, which distinguishes them from a new row.
    """
    wrapped = [
        wrap_text(row[index], width, "" if index else "  ")
        for index, width in widths.items()
    ]
    for line in zip_longest(*wrapped, fillvalue=""):
        cells = []
        for cell, width, is_right in zip(
            line, widths.values(), is_numeric, strict=True
        ):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if is_right else cell + padding)
        yield (" " * COLUMN_GAP).join(cells).rstrip()
