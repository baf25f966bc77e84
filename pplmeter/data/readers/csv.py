"""The reader for CSV and TSV. Cells are untyped, so NA and 007 are preserved."""

import csv
import re
import threading
from collections.abc import Iterator
from itertools import chain, islice

from pplmeter.data import limits
from pplmeter.data.readers.input_file import InputFile, get_suffixes
from pplmeter.data.records import ColumnSelection, RawRecord
from pplmeter.errors import PplmeterError, format_option

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 20
HEADERLESS_ADVICE = ", or to a column number, from 1, if there is no header"
QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]|"")*+)"(?![^\t\n])')
FIELD_SIZE_LOCK = threading.Lock()


def iter_rows(reader: Iterator[list[str]]) -> Iterator[list[str]]:
    """Yield the rows of a csv `reader`, whose cells may be of any size.

    The size limit is global to the process, so it is raised only while a row is parsed.
    """
    while True:
        with FIELD_SIZE_LOCK:
            previous_limit = csv.field_size_limit(limits.MAX_BYTES)
            try:
                row = next(reader, None)
            finally:
                csv.field_size_limit(previous_limit)
        if row is None:
            return
        yield row


def is_blank_row(row: list[str]) -> bool:
    """Return whether `row` has only delimiters. A lone "" is an empty cell."""
    return row != [""] and not any(map(str.strip, row))


def find_header(
    lines: list[str], delimiters: str, columns: ColumnSelection
) -> tuple[int, str] | None:
    """Return the index in `lines` and the delimiter of the header that has `columns`.

    The preceding lines must resemble a title. Otherwise a data cell with the value
    `text` would be taken for the header.
    """
    preceding_widths: dict[str, list[int]] = {delimiter: [] for delimiter in delimiters}
    for index, line in enumerate(lines[:MAX_HEADER_LINE]):
        rows = {
            delimiter: next(iter_rows(csv.reader(lines[index:], delimiter=delimiter)))
            for delimiter in delimiters
        }
        for delimiter, row in sorted(rows.items(), key=lambda item: -len(item[1])):
            width = sum(bool(cell.strip()) for cell in row)
            widths = preceding_widths[delimiter]
            follows_title = max(widths, default=0) < width or sum(widths) == 1
            if columns.find_content_column(row) and (follows_title or not widths[-1]):
                return index, delimiter
            if not line.startswith("#"):  # an exporter's comment
                widths.append(width)
    return None


def guess_header(lines: list[str], delimiters: str) -> tuple[int, str]:
    """Return the line index and delimiter that split `lines` into the most cells."""
    _, index, delimiter = max(
        (
            (line.count(delimiter), index, delimiter)
            for index, line in enumerate(lines[:4] or [""])
            for delimiter in delimiters
        ),
        key=lambda candidate: candidate[0],
    )
    return 0 if lines and delimiter in lines[0] else index, delimiter


def find_headerless_delimiter(
    lines: list[str], delimiters: str, columns: ColumnSelection
) -> str | None:
    """Return the delimiter of `lines` if `columns` are column numbers, or else None.

    Numbers are names if the first line has them as pandas writes them (0,1,2), or if
    they exceed the number of columns (2024).
    """
    names = columns.specified.values()
    if not columns.column or not all(name.isdecimal() for name in names):
        return None
    for delimiter in delimiters:
        all_rows = iter_rows(csv.reader(lines, delimiter=delimiter))
        rows = [row for row in all_rows if not is_blank_row(row)] or [[]]
        # The last row may be a cell that continues after `lines`.
        complete_rows = (
            rows[:-1] if len(lines) >= MAX_HEADER_LINE and rows[1:] else rows
        )
        if min(map(len, complete_rows)) > 1:
            break
    else:
        delimiter = delimiters[0]
    first_row = next(iter_rows(csv.reader(lines, delimiter=delimiter)), [])
    labels = first_row[1:] if first_row[:1] == [""] else first_row
    is_pandas_header = labels == [str(index) for index in range(len(labels) or 1)]
    exceeds_width = max(map(int, names)) > len(first_row)
    if is_pandas_header or (exceeds_width and set(names) <= set(first_row)):
        return None
    return delimiter


def has_literal_quotes(lines: list[str], name: str) -> bool:
    """Return whether quotation marks in `lines` of the TSV `name` are plain text."""
    tab_counts = {line.count("\t") for line in lines if line.strip()}
    text = "".join(lines)
    if len(tab_counts) > 1 or '"' not in text or QUOTED_CELL.match(text):
        return False
    if '"' in QUOTED_CELL.sub("", text):
        return True
    quoted_cells = QUOTED_CELL.findall(text)
    if multiline_cells := [cell for cell in quoted_cells if "\n" in cell]:
        if tab_counts == {0}:
            raise PplmeterError(
                f"{name}: the quotation mark before {multiline_cells[0][:20]!r} closes "
                "on a later line; if that is one cell, set "
                f"{format_option('format', 'csv')}, and if each line is a row, save "
                "the table as JSON Lines"
            )
        return True
    needs_quoting = (re.search('[",;]|^$', cell) for cell in quoted_cells)
    return not any(needs_quoting)


def read_csv(
    file: InputFile, columns: ColumnSelection, is_tsv: bool = False
) -> Iterator[RawRecord]:
    """Yield the `columns` of each row of `file`. With `is_tsv`, quotes may be text."""
    remaining_lines = file.iter_text(by_line=True)
    lines = list(islice(remaining_lines, MAX_HEADER_LINE))
    if lines and lines[0].startswith("```"):
        raise PplmeterError(f"{file.name} is inside a Markdown code fence; remove it")
    default = "\t" if is_tsv or ".tsv" in get_suffixes(file.name) else ","
    delimiters, line_offset = default + DELIMITERS.replace(default, ""), 0
    if lines and (directive := re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)):
        delimiters, line_offset, lines = directive[1], 1, lines[1:]
    headerless_delimiter = find_headerless_delimiter(lines, delimiters, columns)
    if not (delimiter := headerless_delimiter):
        header_position = find_header(lines, delimiters, columns)
        # Without a match, the guess lets the error message list the file's columns.
        header_index, delimiter = header_position or guess_header(lines, delimiters)
        lines, line_offset = lines[header_index:], line_offset + header_index
    is_unquoted = False
    if is_tsv and delimiter == "\t":
        character_count = 0
        while character_count < limits.HEAD_CHARACTERS and (
            line := next(remaining_lines, "")
        ):
            lines.append(line)
            character_count += len(line)
        is_unquoted = has_literal_quotes(lines, file.name)
    later_names = lines[0].rstrip("\n").split(delimiter)[1:] if lines else []
    is_padded = {name[:1] for name in later_names} == {" "}
    reader = csv.reader(
        chain(lines, remaining_lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=is_padded and not headerless_delimiter,
        strict=True,
    )
    rows = limits.skip_blank_rows(iter_rows(reader), is_blank_row, file.name)
    try:
        if (header := next(rows, None)) is None:
            return
        if headerless_delimiter:
            rows = chain([header], rows)
            header = [str(number) for number in range(1, len(header) + 1)]
        advice = "" if headerless_delimiter else HEADERLESS_ADVICE
        names = columns.resolve_names(header, file.name, advice)
        indices = {key: header.index(name) for key, name in names.items()}
        for row in rows:
            if len(row) != len(header):  # an unquoted delimiter has truncated a text
                raise csv.Error(f"{len(row)} cells under {len(header)} columns")
            location = f"{file.name}:{line_offset + reader.line_num}"
            yield RawRecord(location, {key: row[i] for key, i in indices.items()})
    except csv.Error as error:
        location = f"{file.name}:{line_offset + reader.line_num}"
        raise PplmeterError(f"{location}: {error}; check the quotation marks") from None
