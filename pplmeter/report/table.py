"""A table of formatted cells, which the terminal, Markdown and HTML all render."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pplmeter.report.formatting import MISSING_VALUE
from pplmeter.report.glossary import DEFINITIONS

Cells = dict[str, str]  # one row's formatted values, by column name
NAME_COLUMNS = {"model", "group", "id"}  # user-supplied strings of any length
TEXT_COLUMNS = NAME_COLUMNS | {"document", "verdict", "gates"}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    is_transposed: bool = False  # the first column, not the header, names the fields
    badges: dict[int, str] = field(default_factory=dict)  # by row index; HTML only

    def is_numeric(self, column_index: int) -> bool:
        return not self.is_transposed and self.header[column_index] not in TEXT_COLUMNS

    @property
    def definitions(self) -> dict[str, str]:
        """The glossary entries of the fields in this table."""
        terms = [row[0] for row in self.rows] if self.is_transposed else self.header
        return {term: DEFINITIONS[term] for term in terms if term in DEFINITIONS}


def build_table(
    rows: Sequence[Cells], columns: list[str], title: str = "", note: str = ""
) -> Table:
    """Return a table of `rows` with those of `columns` that have any value."""
    header = [
        column
        for column in columns
        if any(row.get(column, "") not in ("", MISSING_VALUE) for row in rows)
    ]
    cells = [[row.get(column, "") for column in header] for row in rows]
    return Table(title, header, cells, note)
