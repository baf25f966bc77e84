"""Size limits on a corpus."""

from collections.abc import Callable, Iterable, Iterator

from pplmeter.errors import PplmeterError, format_option

# read() keeps this many characters in memory. A corpus that fits is read in full, even
# with `max_tokens`.
HEAD_CHARACTERS = 8_000_000
MAX_BYTES = 2**30  # uncompressed; it also keeps a token's byte offset within an int32
MAX_DOCUMENTS = 2_000_000
MAX_ROW_CHARACTERS = 2**26  # a parsed JSON value takes up to 20 times its text's memory
MAX_BLANK_ROWS = 2**20  # the rows of an Excel worksheet, all of which it may export
BLANK_ROWS_PER_ROW = 8  # allowed in addition, for each row that is not blank


def check_size_limit(byte_count: int, name: str) -> None:
    """Raise if `byte_count` bytes of the corpus `name` exceed MAX_BYTES."""
    if byte_count > MAX_BYTES:
        raise make_limit_error(name, f"{MAX_BYTES / 2**30:g} GiB of uncompressed text")


def check_document_limit(document_count: int, name: str) -> None:
    """Raise if the `document_count` of the corpus `name` exceeds MAX_DOCUMENTS."""
    if document_count > MAX_DOCUMENTS:
        raise make_limit_error(name, f"{MAX_DOCUMENTS:,} documents")


def check_row_limit(character_count: int, name: str) -> None:
    """Raise if a line or JSON value of `character_count` in `name` is too long."""
    if character_count > MAX_ROW_CHARACTERS:
        raise PplmeterError(
            f"{name} has a line or a JSON value of more than {MAX_ROW_CHARACTERS:,} "
            "characters; save it as JSON Lines, with one row on each line"
        )


def skip_blank_rows[T](
    rows: Iterable[T], is_blank: Callable[[T], bool], name: str
) -> Iterator[T]:
    """Yield the `rows` of the table `name` for which `is_blank` is false.

    Raises if nearly all are blank: parsing those up to MAX_BYTES would take minutes.
    """
    blank_count, max_blank_count = 0, MAX_BLANK_ROWS
    for row in rows:
        if not is_blank(row):
            max_blank_count += BLANK_ROWS_PER_ROW
            yield row
        elif (blank_count := blank_count + 1) > max_blank_count:
            raise PplmeterError(
                f"{name} has more than {max_blank_count:,} blank rows; remove them"
            )


def make_limit_error(name: str, limit: str) -> PplmeterError:
    return PplmeterError(
        f"{name} exceeds the limit of {limit}; pass a subset of it, or set "
        f"{format_option('max_tokens')}"
    )
