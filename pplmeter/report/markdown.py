"""Render rows as Markdown tables, for a model card."""

import re
from collections.abc import Sequence

from pplmeter.errors import escape_control_characters
from pplmeter.report.sections import build_sections
from pplmeter.report.table import Table
from pplmeter.report.tables import build_all_tables
from pplmeter.results import ResultRow

# Delimiters of emphasis, code, links and cells. An intraword _ is not one.
BACKSLASH_ESCAPED = re.compile(r"[\\`*|]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])")
# Delimiters of tags, math and autolinks, for which some dialects ignore a backslash
ENTITY_ESCAPED = re.compile(r"[&<>~${@]|:(?=//)|(?<=www)\.")


def render_markdown(rows: Sequence[ResultRow]) -> str:
    blocks = []
    for section in build_sections(rows):
        blocks += [f"### {escape_markdown(section.title)}"] if section.title else []
        blocks += map(render_table, build_all_tables(section))
    return "\n\n".join(blocks)


def escape_markdown(text: str) -> str:
    text = BACKSLASH_ESCAPED.sub(r"\\\g<0>", escape_control_characters(text))
    return ENTITY_ESCAPED.sub(lambda match: f"&#{ord(match[0])};", text)


def render_table(table: Table) -> str:
    header, *rows = (
        [*map(escape_markdown, row)] for row in [table.header, *table.rows]
    )
    alignments = ["--:" if table.is_numeric(i) else ":--" for i in range(len(header))]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in [header, alignments, *rows])
    title = table.title and f"#### {escape_markdown(table.title)}"
    return "\n\n".join(filter(None, [title, lines, escape_markdown(table.note)]))
