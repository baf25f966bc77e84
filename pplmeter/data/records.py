"""Parsing of a table's cells into rows: texts, prompt-completion pairs, or chats."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pplmeter.data.conversations import (
    ALPACA_COLUMNS,
    CHAT_COLUMNS,
    Conversation,
    parse_conversation,
)
from pplmeter.data.messages import is_serialized_chat, parse_text
from pplmeter.errors import PplmeterError, format_option

ROW_OVERHEAD = 16  # characters, so that empty rows count toward the size limit
DEFAULT_COLUMNS = "text", "messages", "conversations"


class RawRecord(NamedTuple):
    """The selected cells of one row, keyed as in ColumnSelection.resolve_names."""

    location: str  # the file and line, for error messages
    cells: dict[str, Any]


class Record(NamedTuple):
    """A row that is more than one string. It is always a separate document."""

    content: str | Conversation
    prompt: str | None = None  # precedes `content`, and is not scored
    id: str | None = None
    group: str | None = None


Row = str | Record


@dataclass(frozen=True)
class ColumnSelection:
    """The column names that were passed to read()."""

    column: str | None = None
    prompt_column: str | None = None
    id_column: str | None = None
    group_by: str | None = None

    @property
    def specified(self) -> dict[str, str]:
        """The column names that are set, by keyword."""
        return {key: name for key, name in vars(self).items() if name is not None}

    def find_content_column(self, header: Sequence[str]) -> str | None:
        """Return `column`, or else the first default column, if `header` has it."""
        names = DEFAULT_COLUMNS if self.column is None else [self.column]
        match = next((name for name in names if match_column(name, header)), None)
        return match or ("output" if self.is_alpaca(header) else None)

    def is_alpaca(self, header: Sequence[str]) -> bool:
        """Return whether `header` is Alpaca's, and no other column is to be read."""
        return (
            self.column is self.prompt_column is None
            and {"instruction", "output"} <= set(header)
            and not any(match_column(name, header) for name in DEFAULT_COLUMNS)
        )

    def resolve_names(
        self, header: Sequence[str], location: str, advice: str = ""
    ) -> dict[str, str]:
        """Return each selected column's name in `header`, by keyword.

        The columns that a chat implicitly reads are included, keyed by their names.
        An error message starts with `location`, and ends with `advice`.
        """
        names = {"column": self.find_content_column(header) or "text"} | self.specified
        resolved = {}
        for keyword, name in names.items():
            if len(matches := match_column(name, header)) != 1:
                raise PplmeterError(
                    f"{location} has {'more than one' if matches else 'no'} column "
                    f"{name!r}; set {format_option(keyword)} to one of "
                    f"{str(list(header))[:300]}{advice}"
                )
            resolved[keyword] = matches[0]
        if resolved["column"] == resolved.get("prompt_column"):
            raise PplmeterError(
                f"{format_option('prompt_column')} and {format_option('column')} both "
                f"name the column {resolved['column']!r}"
            )
        implicit_names = CHAT_COLUMNS + ALPACA_COLUMNS * self.is_alpaca(header)
        content_names = resolved["column"], resolved.get("prompt_column")
        return resolved | {
            name: name
            for name in implicit_names
            if name in header and name not in content_names
        }


def match_column(name: str, header: Sequence[str]) -> list[str]:
    """Return the matches of `name` in `header`, ignoring case and padding if needed."""
    normalized_name = name.strip().casefold()
    return [column for column in header if column == name] or [
        column for column in header if column.strip().casefold() == normalized_name
    ]


def parse_records(raw_records: Iterable[RawRecord]) -> Iterator[Row]:
    """Yield `raw_records` as texts or as chats, as the first non-empty one decides."""
    is_chat: bool | None = None
    for location, cells in raw_records:
        cell, prompt = cells["column"], None
        if is_chat is None and cell and not (isinstance(cell, str) and cell.isspace()):
            is_chat = has_messages(cells)
        content: str | Conversation
        if is_chat:
            content = parse_conversation(cells, location)
        else:
            content = parse_text(cell, location)
            if cells.keys().isdisjoint(("prompt_column", "id_column", "group_by")):
                yield content
                continue
            if content and "prompt_column" in cells:
                prompt = parse_text(cells["prompt_column"], location)
        group = parse_label(cells.get("group_by"), location) or "(none)"
        yield Record(
            content,
            prompt,
            parse_label(cells.get("id_column"), location),
            group if "group_by" in cells else None,
        )


def has_messages(cells: dict[str, Any]) -> bool:
    """Return whether the non-empty row with `cells` is a chat."""
    cell, prompt_cell = cells["column"], cells.get("prompt_column")
    return (
        "instruction" in cells
        or not isinstance(cell, str)
        or is_serialized_chat(cell)
        or bool(prompt_cell and isinstance(prompt_cell, list))
        or (
            isinstance(prompt_cell, str)
            and is_serialized_chat(prompt_cell)
            and cell.startswith("{")
        )
    )


def parse_label(cell: object, location: str) -> str | None:
    """Return `cell` as an id or a group name, or None if it is empty."""
    if isinstance(cell, list | dict):
        raise PplmeterError(
            f"{location}: an id or a group must be a scalar; got {type(cell).__name__}"
        )
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    return None if cell is None else str(cell).strip() or None


def estimate_length(row: Row) -> int:
    """Return the approximate number of characters in `row`."""
    if isinstance(row, str):
        return ROW_OVERHEAD + len(row)
    if isinstance(row.content, str):
        return ROW_OVERHEAD + len(row.content) + len(row.prompt or "")
    messages = row.content.context + row.content.messages
    return ROW_OVERHEAD + sum(len(message["content"]) for message in messages)
