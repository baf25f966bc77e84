"""Conversion of a corpus's rows to the documents that a protocol scores."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pplmeter.core.protocols import EvaluationProtocol
from pplmeter.data import limits, wikitext
from pplmeter.data.conversations import Conversation
from pplmeter.data.corpus import Corpus
from pplmeter.data.records import Record
from pplmeter.errors import PplmeterError

Span = tuple[int, int]  # start, stop


class Document(NamedTuple):
    """A text that is windowed independently of the others.

    Attributes:
        data: The text in UTF-8. A chat has none until its template is applied.
        original: The text before detokenization, whose bytes and words are counted.
        spans: The byte ranges of `data` to score, or None for all of it.
        chat: The messages, if the document is a chat.
    """

    data: bytes
    original: bytes | None = None
    id: str | None = None
    group: str | None = None
    spans: tuple[Span, ...] | None = None
    chat: Conversation | None = None


def get_common_prefix_length(left: Sequence[object], right: Sequence[object]) -> int:
    """Return the number of leading elements that `left` and `right` have in common."""
    pairs = enumerate(zip(left, right, strict=False))
    return next(
        (index for index, (x, y) in pairs if x != y), min(len(left), len(right))
    )


def build_documents(
    corpus: Corpus, protocol: EvaluationProtocol, per_document: bool
) -> list[Document]:
    """Return the exact texts of `corpus` that `protocol` passes to the tokenizer.

    With `per_document`, each row of a table or line of a text is its own document.
    """
    documents: list[Document] = []
    byte_count = 0
    try:
        for document in iter_documents(corpus, protocol, per_document):
            documents.append(document)
            byte_count += len(document.data)
            limits.check_size_limit(byte_count, corpus.name)
            limits.check_document_limit(len(documents), corpus.name)
    except UnicodeError as error:
        raise PplmeterError(f"{corpus.name} is not valid Unicode: {error}") from None
    if not any(document.chat or has_text(document.data) for document in documents):
        raise PplmeterError(f"{corpus.name} contains no text")
    return documents


def has_text(data: bytes) -> bool:
    """Return whether `data` has non-whitespace, decoding it only if that is needed."""
    return bool(re.search(rb"[!-~]", data) or data.decode().strip())


def iter_documents(
    corpus: Corpus, protocol: EvaluationProtocol, per_document: bool
) -> Iterator[Document]:
    rows, is_table = corpus.iter_rows(), corpus.type == "table"
    has_records = any(isinstance(row, Record) for row in corpus.head)
    if corpus.type == "wikitext" and protocol.wikitext == "pages":
        for page in wikitext.split_pages(list(map(str, rows))):
            yield Document(wikitext.detokenize_page(page).encode(), page.encode())
    elif has_records or is_table and (per_document or protocol.scores_rows_separately):
        # Results list documents that have ids, and file names are only implicit ids.
        omits_ids = corpus.type == "files" and not per_document
        for row in rows:
            document = to_document(Record(row) if isinstance(row, str) else row)
            yield document._replace(id=None) if omits_ids else document
    elif per_document:
        for row in corpus.rows:
            lines = (match[0] for match in re.finditer(".+", str(row)))
            yield from (Document(line.encode()) for line in lines if line.strip())
    elif corpus.type == "wikitext" and protocol.wikitext == "raw":
        raw_text = wikitext.join_rows(list(map(str, rows)))
        yield Document(raw_text.removesuffix("\n").encode())
    else:
        texts = (row for row in map(str, rows) if not is_table or row.strip())
        yield Document(join_as_utf8(texts, b"" if corpus.type == "text" else b"\n\n"))


def join_as_utf8(texts: Iterable[str], separator: bytes) -> bytes:
    """Encode and join `texts` with `separator`, with one copy of them in memory."""
    buffer = io.BytesIO()
    for index, text in enumerate(texts):
        buffer.writelines([separator if index else b"", text.encode()])
    return buffer.getvalue()


def to_document(record: Record) -> Document:
    content, prompt = record.content, record.prompt
    document = Document(b"", id=record.id, group=record.group)
    if isinstance(content, Conversation):
        return (
            document._replace(spans=(), chat=content) if content.messages else document
        )
    if not content or content.isspace():
        return document
    if prompt is None:
        return document._replace(data=content.encode())
    prompt_bytes = prompt.encode()
    data = prompt_bytes + content.encode()
    return document._replace(data=data, spans=((len(prompt_bytes), len(data)),))
