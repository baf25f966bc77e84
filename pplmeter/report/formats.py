"""The registry of output formats, by the name that --format takes."""

from collections.abc import Callable, Sequence

from pplmeter.report.csv import render_csv
from pplmeter.report.markdown import render_markdown
from pplmeter.report.terminal import render_terminal
from pplmeter.results import ResultRow


def render_json(rows: Sequence[ResultRow]) -> str:
    """Return `rows` as JSON Lines."""
    return "\n".join(row.to_json() for row in rows)


OUTPUT_FORMATS: dict[str, Callable[[Sequence[ResultRow]], str]] = {
    "text": render_terminal,
    "md": render_markdown,
    "csv": render_csv,
    "json": render_json,
}
