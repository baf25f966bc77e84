"""Conversions between WikiText's Hub rows, its raw file and lm-eval's pages."""

import re
from collections.abc import Sequence


def split_rows(raw_text: str) -> list[str]:
    """Split `raw_text`, the content of wiki.test.raw, into the Hub's rows."""
    return [line if line.strip() else "" for line in re.findall(r".*\n|.+", raw_text)]


def join_rows(rows: list[str]) -> str:
    """Return the content of wiki.test.raw, given the Hub's `rows`."""
    return "".join(row or " \n" for row in rows)


def split_pages(rows: list[str]) -> list[str]:
    """Join `rows`, and split the text before each top-level heading."""
    pages = re.split(r"\n(?= = [^=\n].* = \n)", join_rows(rows))
    return [page for page in pages if page.strip()]


# The rules and their order are those of EleutherAI's lm-evaluation-harness.
DETOKENIZATION_RULES = [
    ("s '", "s'"),
    (r"/' [0-9]/", "/'[0-9]/"),
    *((f" @{re.escape(mark)}@ ", mark) for mark in "-,."),
    *((f" {re.escape(mark)} ", f"{mark} ") for mark in ":;.!?,"),
    *(
        (rf"\{left}\s*([^\{right}]*?)\s*\{right}", rf"{left}\1{right}")
        for left, right in ("()", "[]", "{}", '""', "''")
    ),
    *((" ".join("=" * depth), "=" * depth) for depth in (4, 3, 2)),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
]


def detokenize_page(page: str) -> str:
    """Remove the spaces that WikiText inserted around the punctuation of `page`."""
    for pattern, replacement in DETOKENIZATION_RULES:
        page = re.sub(pattern, replacement, page)
    return page


def is_wikitext(rows: Sequence[object]) -> bool:
    """Return whether `rows` are WikiText's, whose empty rows must not be dropped."""
    if len(rows) < 2 or rows[0] != "" or not re.fullmatch(r" = .+ = \n", str(rows[1])):
        return False
    return all(
        isinstance(row, str) and row[:1] + row[-2:] in ("", "  \n") for row in rows
    )
