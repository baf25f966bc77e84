"""A corpus whose first rows are in memory, and whose other rows are read on demand."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pplmeter.data import limits, wikitext
from pplmeter.data.records import RawRecord, Row, estimate_length, parse_records
from pplmeter.errors import PplmeterError, wrap_errors

CorpusType = Literal["text", "table", "wikitext", "files"]
RowSource = Callable[[], Iterator[Row]]


@dataclass(frozen=True)
class Corpus:
    """A sequence of rows: records of a table, whole files, or chunks of one text.

    Attributes:
        head: The first rows, or all of them if `source` is None.
        source: Returns a new iterator over all rows.
        get_byte_count: Returns the uncompressed size without parsing the rows.
        max_windows: The corpus is truncated to the tokens of this many windows.
    """

    name: str
    type: CorpusType
    head: Sequence[Row] = field(repr=False)
    source: RowSource | None = field(default=None, repr=False)
    get_byte_count: Callable[[], int] | None = field(default=None, repr=False)
    max_windows: int | None = None

    @classmethod
    def from_source(
        cls,
        name: str,
        corpus_type: CorpusType,
        source: RowSource,
        get_byte_count: Callable[[], int] | None = None,
    ) -> Corpus:
        """Read the head from `source`, and keep `source` only if it has more rows."""
        unread = cls(name, corpus_type, [], source)
        head, is_complete = unread.read_head(limits.HEAD_CHARACTERS)
        if corpus_type == "table" and wikitext.is_wikitext(head):
            corpus_type = "wikitext"
        if is_complete:
            return cls(name, corpus_type, head)
        return cls(name, corpus_type, head, source, get_byte_count)

    def iter_rows(self) -> Iterator[Row]:
        if self.source is None:
            yield from self.head
            return
        total_length = 0
        with wrap_errors(f"cannot read {self.name}"):
            for row in self.source():
                total_length += estimate_length(row)
                limits.check_size_limit(total_length, self.name)
                yield row

    @property
    def rows(self) -> list[Row]:
        """All rows. The chunks of a text are joined into one."""
        rows = self.iter_rows()
        return ["".join(map(str, rows))] if self.type == "text" else list(rows)

    def read_head(self, min_characters: int) -> tuple[Sequence[Row], bool]:
        """Return the first rows, `min_characters` or more, and whether none remain."""
        is_in_memory = self.head and min_characters <= limits.HEAD_CHARACTERS
        if self.source is None or is_in_memory:
            return self.head, self.source is None
        rows: list[Row] = []
        total_length = 0
        for row in self.iter_rows():
            if total_length > min_characters:
                return rows, False
            rows.append(row)
            total_length += estimate_length(row)
        return rows, True

    def check_size_limit(self) -> None:
        """Raise if the corpus is too large to be read in full. No row is parsed."""
        if self.get_byte_count:
            limits.check_size_limit(self.get_byte_count(), self.name)


def to_corpus(text: str | Iterable[Any] | Corpus) -> Corpus:
    """Convert the `text` argument of score() and compare() to a Corpus."""
    if isinstance(text, Corpus):
        return text
    if isinstance(text, str):
        return Corpus("(string)", "text", [text])
    yields_keys = isinstance(text, Mapping) or hasattr(text, "columns")
    rows = list(text) if isinstance(text, Iterable) and not yields_keys else [None]
    if not all(isinstance(row, str | list | tuple) for row in rows):
        raise PplmeterError(
            "`text` must be a string, strings, lists of messages, or the result of "
            f"pplmeter.read(); got {type(text).__name__}"
        )
    if all(isinstance(row, str) for row in rows):
        return Corpus("(strings)", "table", [str(row) for row in rows])
    raw_records = (
        RawRecord(f"text[{index}]", {"column": row}) for index, row in enumerate(rows)
    )
    return Corpus("(chats)", "table", list(parse_records(raw_records)))
