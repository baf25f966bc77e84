"""Tokenization of documents: short ones in batches, and long ones in chunks."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pplmeter.core.distributions import Array
from pplmeter.data.documents import Document, get_common_prefix_length
from pplmeter.data.tokenization import word_cache
from pplmeter.data.tokenization.encoder import (
    CHUNK_BYTES,
    Encoder,
    encode_batch,
    encode_in_chunks,
    encode_without_offsets,
)

MIN_BYTES_FOR_WORD_CACHE = 2**22  # below this, its setup costs more than it saves


class TokenizedDocument(NamedTuple):
    """The tokens of `document`.

    Attributes:
        ids: int32, shape (token_count,).
        byte_offsets: int32, shape (token_count + 1,). Token i covers
            document.data[byte_offsets[i] : byte_offsets[i + 1]].
        loss_mask: bool, shape (token_count,), or None if every token is scored.
    """

    document: Document
    ids: Array
    byte_offsets: Array
    loss_mask: Array | None = None

    def slice_tokens(self, start: int, stop: int) -> TokenizedDocument:
        loss_mask = None if self.loss_mask is None else self.loss_mask[start:stop]
        ids, byte_offsets = self.ids[start:stop], self.byte_offsets[start : stop + 1]
        return TokenizedDocument(self.document, ids, byte_offsets, loss_mask)


def iter_tokenized_documents(
    encoder: Encoder, documents: Iterable[Document], max_tokens: int | None = None
) -> Iterator[TokenizedDocument]:
    """Tokenize `documents`. A long one may be truncated anywhere after `max_tokens`."""
    batch: list[Document] = []
    batch_bytes = 0
    for document in documents:
        is_unbatched = len(document.data) > CHUNK_BYTES or not encoder.has_offsets
        if is_unbatched or batch_bytes > CHUNK_BYTES:
            yield from tokenize_batch(encoder, batch)
            batch, batch_bytes = [], 0
        if is_unbatched:
            yield add_loss_mask(
                encoder, tokenize_document(encoder, document, max_tokens)
            )
        else:
            batch.append(document)
            batch_bytes += len(document.data) + 1
    yield from tokenize_batch(encoder, batch)


def tokenize_batch(
    encoder: Encoder, batch: list[Document]
) -> Iterator[TokenizedDocument]:
    if not batch:
        return
    table, counts = encode_batch(
        encoder, [document.data.decode() for document in batch]
    )
    byte_starts = np.cumsum([0, *(len(document.data) for document in batch[:-1])])
    token_starts = np.cumsum([0, *counts[:-1]])
    ends = np.maximum.accumulate(table[:, 2]) - np.repeat(byte_starts, counts)
    ids = table[:, 0].astype(np.int32)
    batch_offsets = np.insert(ends.astype(np.int32), token_starts, 0)
    for index, start in enumerate(token_starts.tolist()):
        stop, document = start + counts[index], batch[index]
        byte_offsets = batch_offsets[start + index : stop + index + 1]
        byte_offsets[-1] = len(document.data) if counts[index] else 0
        tokenized = TokenizedDocument(document, ids[start:stop], byte_offsets)
        yield add_loss_mask(encoder, tokenized)


def tokenize_document(
    encoder: Encoder, document: Document, max_tokens: int | None
) -> TokenizedDocument:
    data, threshold = document.data, MIN_BYTES_FOR_WORD_CACHE
    if not encoder.has_offsets:
        return merge_tables(document, encode_without_offsets(encoder, data), max_tokens)
    is_long = len(data) > threshold and (max_tokens is None or max_tokens > threshold)
    if is_long and word_cache.has_no_multiword_tokens(encoder):
        with suppress(word_cache.WordBoundaryError):
            tables = word_cache.encode_by_words(encoder, data)
            return merge_tables(document, tables, max_tokens)
    return merge_tables(document, encode_in_chunks(encoder, data), max_tokens)


def merge_tables(
    document: Document, tables: Iterable[Array], max_tokens: int | None
) -> TokenizedDocument:
    """Concatenate the `tables` of `document`, until they exceed `max_tokens` rows.

    The first column of a table is the id, and the last is the end offset. The buffers
    are bytearrays, because those grow in place.
    """
    id_buffer, offset_buffer = bytearray(), bytearray(4)
    last_end, is_truncated = 0, False
    for table in tables:
        id_buffer += table[:, 0].astype(np.int32).tobytes()
        ends = np.maximum.accumulate(np.append(last_end, table[:, -1]))
        offset_buffer += ends[1:].astype(np.int32).tobytes()
        last_end = ends[-1]
        if max_tokens is not None and len(id_buffer) // 4 > max_tokens:
            is_truncated = True
            break
    byte_offsets = np.frombuffer(offset_buffer, np.int32)
    if id_buffer and not is_truncated:
        byte_offsets[-1] = len(document.data)
    return TokenizedDocument(document, np.frombuffer(id_buffer, np.int32), byte_offsets)


def add_loss_mask(encoder: Encoder, tokenized: TokenizedDocument) -> TokenizedDocument:
    """Mark each token of `tokenized` that contains any byte of a scored span."""
    document, ids, byte_offsets, _ = tokenized
    if document.spans is None:
        return tokenized
    loss_mask = np.zeros(len(ids), bool)
    for start, stop in document.spans:
        if encoder.has_offsets:
            starts, ends = byte_offsets[:-1], byte_offsets[1:]
            loss_mask |= ((ends > start) | (starts >= start)) & (starts < stop)
        else:  # the offsets are estimates, so find where the ids leave the prompt's
            prompt_ids = encoder.encode_text(document.data[:start].decode())
            stop_index = len(encoder.encode_text(document.data[:stop].decode()))
            start_index = get_common_prefix_length(prompt_ids, ids.tolist())
            loss_mask[start_index:stop_index] = True
    return tokenized._replace(loss_mask=loss_mask)
