"""results.jsonl: a row for each model and stride."""

from dataclasses import replace
from pathlib import Path

from pplmeter.errors import format_error, warn, wrap_errors
from pplmeter.results import Failure, Result, ResultRow, parse_result_row
from pplmeter.storage.atomic_write import write_atomically
from pplmeter.storage.batch_files import find_unmeasured
from pplmeter.storage.row_details import renumber_details, write_details

RESULTS_NAME = "results.jsonl"


def read_rows(directory: Path, backs_up_corrupt: bool = False) -> list[ResultRow]:
    """Return the rows of `directory`, without their arrays and passages.

    A corrupt line is skipped with a warning. If `backs_up_corrupt` is set, the file
    is then copied, because the caller is about to rewrite it without that line.
    """
    path = directory / RESULTS_NAME
    with wrap_errors(f"cannot read {path}"):
        data = path.read_bytes() if path.exists() else b""
    rows = []
    for line_number, line in enumerate(data.split(b"\n"), 1):
        try:
            if text := line.decode("utf-8-sig").strip():
                row = parse_result_row(text)
                rows.append(row if '"unmeasured":' in text else add_unmeasured(row))
        except (ValueError, TypeError, AttributeError) as error:
            warn(f"{path}:{line_number} is corrupt, so skipped: {format_error(error)}")
            if backs_up_corrupt:
                write_atomically(path.with_suffix(".jsonl.corrupt"), data)
    return rows


def add_unmeasured(row: ResultRow) -> ResultRow:
    """Fill in `unmeasured` of a `row` that an older release stored."""
    if isinstance(row, Failure):
        return row
    # Such a row has no `tokenizer_ratio`.
    shared_tokens = [caveat for caveat in row.caveats if "reference's tokens" in caveat]
    return replace(row, unmeasured=find_unmeasured(row.caveats) + shared_tokens)


def write_rows(directory: Path, rows: list[ResultRow]) -> None:
    lines = "".join(row.to_json() + "\n" for row in rows)
    write_atomically(directory / RESULTS_NAME, lines.encode())


def add_rows(directory: Path, new_rows: list[ResultRow]) -> None:
    """Add one model's `new_rows` to `directory`.

    A stored row is replaced only by one that covers at least as many windows.
    """
    stored_rows = read_rows(directory, backs_up_corrupt=True)
    results = [row for row in stored_rows if isinstance(row, Result)]
    renumber_details(directory, results)
    failures = [
        row
        for row in stored_rows
        if isinstance(row, Failure) and row.model != new_rows[0].model
    ]
    for row in new_rows:
        if isinstance(row, Failure):
            failures.append(row)
            continue
        keys = [(type(item), item.fingerprint, item.stride) for item in [*results, row]]
        index = keys.index(keys[-1])
        if index == len(results) or results[index].windows <= row.windows:
            results[index : index + 1] = [row]
            write_details(directory, index, row)
    write_rows(directory, [*results, *failures])
