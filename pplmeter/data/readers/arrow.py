"""Readers for Parquet and Arrow files."""

from collections.abc import Iterable, Iterator
from typing import Any

lazy from pyarrow import ipc, parquet

from pplmeter.data.readers.input_file import InputFile
from pplmeter.data.records import ColumnSelection, RawRecord

BATCH_SIZE = 256  # rows


def read_batches(
    batches: Iterable[Any], columns: ColumnSelection, name: str
) -> Iterator[RawRecord]:
    """Yield the selected `columns` of the Arrow record `batches` of table `name`."""
    row_number = 0
    for batch in batches:
        names = columns.resolve_names(batch.schema.names, name)
        for start in range(0, len(batch), BATCH_SIZE):
            rows = batch.slice(start, BATCH_SIZE)
            values = [rows[column].to_pylist() for column in names.values()]
            for cells in zip(*values, strict=True):
                row_number += 1
                location = f"{name}, row {row_number},"
                cells_by_key = zip(names, map(drop_null_fields, cells), strict=True)
                yield RawRecord(location, dict(cells_by_key))


def drop_null_fields(value: Any) -> Any:
    """Remove the nulls with which Arrow fills the absent keys of structs in `value`.

    Otherwise a tool call would get the arguments of every other call in the table. A
    message keeps its `content`, which may be null.
    """
    if isinstance(value, list):
        return list(map(drop_null_fields, value))
    if not isinstance(value, dict):
        return value
    return {
        key: drop_null_fields(field)
        for key, field in value.items()
        if field is not None or (key == "content" and "role" in value)
    }


def read_parquet(file: InputFile, columns: ColumnSelection) -> Iterator[RawRecord]:
    with file.open_seekable() as source:
        table = parquet.ParquetFile(source)
        names = {*columns.resolve_names(table.schema_arrow.names, file.name).values()}
        batches = table.iter_batches(BATCH_SIZE, columns=list(names))
        yield from read_batches(batches, columns, file.name)


def read_arrow(file: InputFile, columns: ColumnSelection) -> Iterator[RawRecord]:
    with file.open_seekable() as source:
        if file.first_bytes.startswith(b"ARROW1"):
            table = ipc.open_file(source)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = ipc.open_stream(source)
        yield from read_batches(batches, columns, file.name)
