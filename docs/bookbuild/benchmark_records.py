"""Read and format the benchmark records that `make bench` writes to records/."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

RecordRow = dict[str, Any]  # each benchmark defines its own columns
PROVENANCE_TEMPLATES = {
    "ko": "{date}에 기록한 값. `{command}`, {cpu} {threads}스레드, {versions}",
    "ja": "{date} に記録した値。`{command}`、{cpu} {threads} スレッド、{versions}",
}


def read_record(name: str) -> dict[str, Any]:
    """Return the contents of records/`name`.json."""
    path = Path(__file__).parents[1] / "records" / f"{name}.json"
    return dict(json.loads(path.read_text(encoding="utf-8")))


def find_rows(name: str, **filters: object) -> list[RecordRow]:
    """Return the rows of record `name` whose columns equal all the `filters`."""
    return [row for row in read_record(name)["rows"] if filters.items() <= row.items()]


def find_row(name: str, **filters: object) -> RecordRow:
    """Return the only row of record `name` that matches `filters`."""
    (row,) = find_rows(name, **filters)
    return row


def shorten_model_name(model: str) -> str:
    """Strip the namespace from the Hub id `model`."""
    return model.rpartition("/")[2]


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `header` and `rows` as a Markdown table, numeric columns right-aligned."""
    text_rows = [list(map(str, cells)) for cells in rows]
    alignments = [
        "--:" if all(cell[0] in "+-0123456789" for cell in column if cell) else "---"
        for column in zip(*text_rows, strict=True)
    ]
    table = "".join(
        f"| {' | '.join(cells)} |\n" for cells in [header, alignments, *text_rows]
    )
    return f'<div class="recorded" markdown="1">\n\n{table}\n</div>\n'


def format_provenance(name: str, edition: str) -> str:
    """Return record `name`'s date, command, CPU and versions, worded for `edition`."""
    record = read_record(name)
    record["versions"] = ", ".join(
        f"{package} {record['versions'][package]}"
        for package in ("torch", "transformers")
    )
    link = f"<a href='{'../' * (edition != 'ko')}records/{name}.json'>JSON</a>"
    return f"<small>{PROVENANCE_TEMPLATES[edition].format(**record)} · {link}</small>\n"


def format_command(name: str, **filters: object) -> str:
    """Return a console block with the command of the row that matches `filters`."""
    return f"```console\n$ {find_row(name, **filters)['command']}\n```\n"


def format_change_cells(row: RecordRow) -> list[str]:
    """Return two narrow cells for `row`: the change with its interval; the verdict."""
    estimate, lower, upper = (
        f"{ratio - 1:+.2%}" for ratio in (row["ratio"], *row["ratio_interval"])
    )
    return [f"{estimate}<br>[{lower}, {upper}]", row["verdict"].replace(" ", "<br>")]
