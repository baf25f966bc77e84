"""The registry of file formats, and format detection."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from pplmeter.data.readers.arrow import read_arrow, read_parquet
from pplmeter.data.readers.csv import DELIMITERS, find_header, read_csv
from pplmeter.data.readers.input_file import InputFile, get_suffixes
from pplmeter.data.readers.json import read_json
from pplmeter.data.records import ColumnSelection, RawRecord
from pplmeter.errors import PplmeterError, format_option


class FileFormat(NamedTuple):
    read: Callable[[InputFile, ColumnSelection], Iterator[RawRecord]]
    suffixes: str  # separated by spaces
    magic: bytes | None = None  # a regular expression for the first bytes
    is_columnar: bool = False  # unselected columns are not read, and have no size limit


class UnsupportedFormat(NamedTuple):
    """A format that is refused by name, because a decoding error would mislead."""

    advice: str
    suffixes: str
    magic: bytes | None = None


def read_text(file: InputFile, columns: ColumnSelection) -> Iterator[RawRecord]:
    yield RawRecord(file.name, {"column": "".join(file.iter_text())})


FILE_FORMATS = {
    "text": FileFormat(read_text, ".txt .text .md .raw"),
    "jsonl": FileFormat(read_json, ".jsonl .ndjson"),
    "json": FileFormat(read_json, ".json"),
    "csv": FileFormat(read_csv, ".csv"),
    "tsv": FileFormat(partial(read_csv, is_tsv=True), ".tsv .tab"),
    "parquet": FileFormat(read_parquet, ".parquet .pq", rb"PAR1\x15", True),
    "arrow": FileFormat(
        read_arrow, ".arrow .feather .ipc", rb"ARROW1\0\0|\xff{4}", True
    ),
}
SAVE_AS_TEXT, SAVE_AS_CSV = "save it as plain text", "save it as CSV"
UNSUPPORTED_FORMATS = {
    "a PDF file": UnsupportedFormat(SAVE_AS_TEXT, ".pdf", rb"%PDF-\d"),
    "an RTF file": UnsupportedFormat(SAVE_AS_TEXT, ".rtf", rb"\{\\rtf\d"),
    "a Word document": UnsupportedFormat(SAVE_AS_TEXT, ".docx .doc"),
    "a Hangul document": UnsupportedFormat(SAVE_AS_TEXT, ".hwp .hwpx"),
    "a document in a zip archive": UnsupportedFormat(
        SAVE_AS_TEXT, ".odt .epub .pptx .pages"
    ),
    "an Excel workbook": UnsupportedFormat(SAVE_AS_CSV, ".xlsx .xlsm .xls"),
    "a spreadsheet": UnsupportedFormat(SAVE_AS_CSV, ".ods .numbers"),
    "an Office file": UnsupportedFormat(
        f"{SAVE_AS_TEXT} or CSV", "", rb"\xd0\xcf\x11\xe0"
    ),
    "a zip archive or an Office file": UnsupportedFormat(
        "extract or export it", "", rb"PK\x03\x04"
    ),
    "a tar archive": UnsupportedFormat(
        "extract it", ".tar .tgz", rb"(?s).{257}ustar[\0 ]"
    ),
}
ALL_FORMATS: dict[str, FileFormat | UnsupportedFormat] = {
    **FILE_FORMATS,
    **UNSUPPORTED_FORMATS,
}


def get_format_by_suffix(file_name: str) -> str | None:
    suffix = "".join(get_suffixes(file_name)[-1:])
    for name, file_format in ALL_FORMATS.items():
        if suffix in file_format.suffixes.split():
            return name
    return None


def get_format_by_magic(first_bytes: bytes) -> str | None:
    for name, file_format in ALL_FORMATS.items():
        if file_format.magic and re.match(file_format.magic, first_bytes):
            return name
    return None


def detect_format(
    file: InputFile, columns: ColumnSelection, explicit_format: str | None
) -> str:
    """Return the key in FILE_FORMATS of `file`, from which `columns` will be read.

    The order of precedence is `explicit_format`, the magic bytes, the suffix, text.
    """
    suffix_format = get_format_by_suffix(file.name)
    if suffix_format and not is_suffix_plausible(file, suffix_format, columns):
        suffix_format = None
    name = explicit_format or suffix_format
    if not explicit_format and name not in UNSUPPORTED_FORMATS:
        name = get_format_by_magic(file.first_bytes) or name
    if name in UNSUPPORTED_FORMATS:
        suffix = f" ({get_suffixes(file.name)[-1]})" if name == suffix_format else ""
        advice = UNSUPPORTED_FORMATS[name].advice
        raise PplmeterError(f"{file.name} is {name}{suffix}; {advice} first")
    if name not in ("text", None):
        return name
    if not explicit_format and (table_format := sniff_table_format(file, columns)):
        if columns.specified:
            return table_format
        raise PplmeterError(
            f"{file.name} is ambiguous: it has the content of a table but not the "
            f"suffix; set {format_option('format', table_format)} to read its rows, "
            f"or {format_option('format', 'text')}"
        )
    # In read("a.txt", "text", "cp949"), the column is only a positional placeholder.
    is_placeholder = name == "text" and columns.specified == {"column": "text"}
    if columns.specified and not is_placeholder:
        raise PplmeterError(
            f"{file.name} is read as plain text, so "
            f"{format_option(*next(iter(columns.specified.items())))} does not apply; "
            f"if it is a table, set {format_option('format')}"
        )
    return "text"


def is_suffix_plausible(
    file: InputFile, format_name: str, columns: ColumnSelection
) -> bool:
    """Return False if `file` is plain text, though its suffix denotes `format_name`.

    Suffixes such as .doc and .tab are also used for plain text.
    """
    if format_name in UNSUPPORTED_FORMATS:
        # Office also saves HTML, XML and MIME archives under its own suffixes.
        pattern = r"\0|%PDF-|\A\s*(<|MIME-Version:)"
        is_binary_or_markup = re.search(pattern, file.first_characters)
        return bool(is_binary_or_markup or get_format_by_magic(file.first_bytes))
    if get_suffixes(file.name)[-1] == ".tab":
        return resembles_format(file, format_name, columns)
    return True


def resembles_format(
    file: InputFile, format_name: str, columns: ColumnSelection
) -> bool:
    """Return whether `file` starts like the table format `format_name`, not prose."""
    text = file.first_characters
    if columns.specified or FILE_FORMATS[format_name].magic:
        return bool(columns.specified)
    if format_name in ("json", "jsonl"):
        return (
            re.match(r'\s*(\[\s*["\[{]|\{\s*"|".*"\s*$)', text, re.MULTILINE)
            is not None
        )
    lines = text.strip().splitlines()
    return bool(find_header(lines, DELIMITERS, columns)) or any(
        all(
            re.search(rf"\S{re.escape(delimiter)}\S", line)
            for line in lines[:2] or [""]
        )
        for delimiter in DELIMITERS
    )


def sniff_table_format(file: InputFile, columns: ColumnSelection) -> str | None:
    """Return the table format of the content of `file`, or None if it is prose."""
    if match := re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', file.first_characters):
        return "json" if match[1] else "jsonl"
    inner_format = get_format_by_suffix("x" + "".join(get_suffixes(file.name)[:-1]))
    if inner_format in FILE_FORMATS and inner_format != "text":
        if resembles_format(file, inner_format, columns):
            return inner_format
    lines = file.first_characters.splitlines()
    if header := find_header(
        lines if columns.specified else lines[:1], DELIMITERS, columns
    ):
        line, delimiter = lines[header[0]], header[1]
        is_prose = delimiter not in line or f"{delimiter} " in line
        if columns.specified or not is_prose:
            return "tsv" if delimiter == "\t" else "csv"
    return None
