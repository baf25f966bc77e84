"""The reader for JSON Lines and JSON arrays, both of which are streamed."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from pplmeter.data import limits
from pplmeter.data.readers.input_file import InputFile
from pplmeter.data.records import ColumnSelection, RawRecord
from pplmeter.errors import PplmeterError

DECODER = json.JSONDecoder()
NON_WHITESPACE = re.compile(r"\S")
# A truncated literal, number or escape fails this close to the end of the buffer.
MAX_TRUNCATION_DISTANCE = 32


class JsonStream:
    """A cursor over the JSON text of `file`, which buffers about one block."""

    def __init__(self, file: InputFile) -> None:
        self.name, self.blocks = file.name, file.iter_text()
        self.buffer, self.offset, self.discarded_lines = "", 0, 0

    def read_more(self, min_characters: int = 1) -> bool:
        """Append `min_characters` or more; return False if the file has ended."""
        self.discarded_lines += self.buffer.count("\n", 0, self.offset)
        blocks, character_count = [self.buffer[self.offset :]], 0
        for block in self.blocks:
            blocks.append(block)
            if (character_count := character_count + len(block)) >= min_characters:
                break
        self.buffer, self.offset = "".join(blocks), 0
        return character_count > 0

    def peek_character(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end."""
        while not (match := NON_WHITESPACE.search(self.buffer, self.offset)):
            self.offset = len(self.buffer)
            if not self.read_more():
                return ""
        self.offset = match.start()
        return match[0]

    def read_delimiter(self, delimiters: str) -> str:
        """Consume one of `delimiters`, or the end of the file if there are none."""
        character = self.peek_character()
        if character not in (list(delimiters) or [""]):
            expected = " or ".join(map(repr, delimiters)) or "the end of the file"
            raise json.JSONDecodeError(
                f"Expecting {expected}", self.buffer, self.offset
            )
        self.offset += len(character)
        return character

    def read_value(self) -> Any:
        self.peek_character()
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.offset)
            except json.JSONDecodeError as error:
                end = len(self.buffer) if "Unterminated" in error.msg else error.pos
                if len(self.buffer) - end > MAX_TRUNCATION_DISTANCE:
                    raise
            else:
                if len(self.buffer) - end > MAX_TRUNCATION_DISTANCE:
                    break
            value_length = len(self.buffer) - self.offset
            limits.check_row_limit(value_length, self.name)
            if not self.read_more(value_length):
                value, end = DECODER.raw_decode(self.buffer, self.offset)
                break
        self.offset = end
        return value

    def has_multiple_values(self) -> bool:
        """Return whether the head of the file has more than one top-level value."""
        self.read_more(limits.HEAD_CHARACTERS)
        self.peek_character()
        with suppress(json.JSONDecodeError):
            _, end = DECODER.raw_decode(self.buffer, self.offset)
            return NON_WHITESPACE.search(self.buffer, end) is not None
        return False

    def iter_items(self) -> Iterator[Any]:
        """Yield the items of the top-level array, or else the top-level value."""
        if self.peek_character() != "[":
            yield self.read_value()
        else:
            self.read_delimiter("[")
            delimiter = (
                self.read_delimiter("]") if self.peek_character() == "]" else ","
            )
            while delimiter == ",":
                yield self.read_value()
                delimiter = self.read_delimiter(",]")
        self.read_delimiter("")


def iter_json_values(file: InputFile) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each array item, or each line, of `file`.

    The value of a blank line is an empty dict.
    """
    stream, location = JsonStream(file), file.name
    may_span_lines = re.match(r"\s*(\[|\{\s*\n)", file.first_characters)
    try:
        if may_span_lines and not stream.has_multiple_values():
            locations = (f"{file.name}, row {number}," for number in count(1))
            yield from zip(locations, stream.iter_items(), strict=False)
            return
        for line_number, line in enumerate(file.iter_text(by_line=True), 1):
            location = f"{file.name}:{line_number}"
            yield location, json.loads(line) if line.strip() else {}
    except json.JSONDecodeError as error:
        excerpt = error.doc[max(error.pos - 15, 0) : error.pos + 25].strip()
        line = f" on line {stream.discarded_lines + error.lineno}"
        raise PplmeterError(
            f"{location} is not JSON Lines or a JSON array: "
            f"{error.msg}{line if location == file.name else ''}, near {excerpt!r}"
        ) from None


def read_json(file: InputFile, columns: ColumnSelection) -> Iterator[RawRecord]:
    """Yield the `columns` of each value. A non-object value is the `text` column."""
    header: list[str] = []
    values = limits.skip_blank_rows(
        iter_json_values(file), lambda item: item[1] == {}, file.name
    )
    for location, value in values:
        row = value if isinstance(value, dict) else {"text": value}
        if list(row) != header:
            names = columns.resolve_names(header := list(row), location)
        yield RawRecord(location, {key: row[name] for key, name in names.items()})
