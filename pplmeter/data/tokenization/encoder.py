"""Encoding of text to token ids, with the byte range of each token.

A token table is an int64 array of shape (token_count, 3), whose columns are the id, the
byte offset of the token's first character, and the byte offset of the token's end.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from pplmeter.core.distributions import Array

Tokenizer = Any  # any tokenizer of transformers, or a backend's own
CHUNK_BYTES, OVERLAP_BYTES = 65_536, 2_048


@dataclass(frozen=True)
class Encoder:
    """Calls `tokenizer` without adding special tokens.

    Unless `parses_special_tokens` is set, those in the text are encoded as plain text.
    """

    tokenizer: Tokenizer
    parses_special_tokens: bool = True

    @property
    def is_fast(self) -> bool:
        """Whether `tokenizer` wraps one of the tokenizers library."""
        return bool(getattr(self.tokenizer, "is_fast", False))

    @property
    def has_offsets(self) -> bool:
        return self.is_fast or hasattr(self.tokenizer, "encode_token_tables")

    def __call__(self, texts: list[str], **kwargs: bool) -> Any:
        if not self.parses_special_tokens:
            kwargs["split_special_tokens"] = True
        return self.tokenizer(
            texts,
            add_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
            **kwargs,
        )

    def encode_text(self, text: str) -> list[int]:
        return list(self([text])["input_ids"][0])


def find_character_offsets(data: bytes) -> Array:
    """Return the offset of each character in `data`: each byte but 0b10xxxxxx."""
    return np.flatnonzero(np.frombuffer(data, np.uint8) & 0xC0 != 0x80)


def flatten_lists(lists: Iterable[Iterable[int]]) -> Array:
    return np.fromiter(chain.from_iterable(lists), np.int64)


def encode_batch(encoder: Encoder, texts: list[str]) -> tuple[Array, list[int]]:
    """Return one token table for `texts`, and the token count of each text.

    Byte offsets refer to the concatenation of `texts`.
    """
    if not encoder.is_fast:  # a backend's tokenizer, which counts bytes itself
        parses_special_tokens = encoder.parses_special_tokens
        tables = encoder.tokenizer.encode_token_tables(texts, parses_special_tokens)
        return np.concatenate(tables), list(map(len, tables))
    encoded = encoder(texts, return_offsets_mapping=True)
    ids = flatten_lists(encoded["input_ids"])
    token_counts = list(map(len, encoded["input_ids"]))
    spans = flatten_lists(chain.from_iterable(encoded["offset_mapping"])).reshape(-1, 2)
    spans += np.repeat(np.cumsum([0, *map(len, texts[:-1])]), token_counts)[:, None]
    starts, ends = find_character_offsets("".join(texts).encode() + b".")[spans].T
    # The tokenizer's offsets count characters, so tokens that share a character
    # overlap. Their ends are recomputed from their byte lengths, from last to first.
    overlapping = np.flatnonzero(starts[1:] < ends[:-1])[::-1]
    if len(overlapping):
        lengths = get_byte_lengths(encoder.tokenizer, ids[overlapping + 1])
        end_list = ends.tolist()
        for index, length in zip(overlapping.tolist(), lengths.tolist(), strict=True):
            end_list[index] = end_list[index + 1] - length
        ends = np.array(end_list)
    return np.stack([ids, starts, np.maximum(ends, starts)], axis=1), token_counts


def get_byte_lengths(tokenizer: Tokenizer, ids: Array) -> Array:
    """Return the byte length of each of `ids`, both of shape (token_count,)."""
    backend = tokenizer.backend_tokenizer
    is_byte_level = "ByteLevel" in repr([backend.decoder, backend.pre_tokenizer])

    def get_length(token: str) -> int:
        if re.fullmatch("<0x..>", token):
            return 1
        return len(token) if is_byte_level else len(token.encode())

    unique_ids, inverse = np.unique(ids, return_inverse=True)
    tokens = tokenizer.convert_ids_to_tokens(unique_ids.tolist())
    return np.array(list(map(get_length, tokens)))[inverse]


def encode_range(encoder: Encoder, data: bytes, start: int, stop: int) -> Array:
    """Return the token table of data[start:stop], with offsets into `data`."""
    text = data[start:stop].decode(errors="ignore")  # `stop` may split a character
    return np.asarray(encode_batch(encoder, [text])[0] + [0, start, start])


def select_range(table: Array, start: float, stop: float = np.inf) -> Array:
    """Return the rows of the token `table` that begin in the bytes [start, stop)."""
    return table.compress((start <= table[:, 1]) & (table[:, 1] < stop), axis=0)


def encode_in_chunks(encoder: Encoder, data: bytes) -> Iterator[Array]:
    """Yield the token table of `data` in parts, with the memory of one chunk.

    Safe split points depend on the tokenizer, so each is verified: consecutive chunks
    overlap, and are joined only if their tokens agree in the middle of the overlap.
    """
    start, yielded_stop, stop = 0, 0, CHUNK_BYTES
    table = encode_range(encoder, data, start, stop)
    while stop < len(data):
        middle = stop - OVERLAP_BYTES * 3 // 4, stop - OVERLAP_BYTES // 4
        expected = select_range(table, *middle)
        if len(expected):
            next_start = int(select_range(table, stop - OVERLAP_BYTES)[0, 1])
            next_table = encode_range(encoder, data, next_start, stop + CHUNK_BYTES)
            if np.array_equal(expected, select_range(next_table, *middle)):
                yield select_range(table, yielded_stop, middle[0])
                table, start, yielded_stop = next_table, next_start, middle[0]
                stop += CHUNK_BYTES
                continue
        stop += stop - start  # the chunks disagree, so double the current one
        table = encode_range(encoder, data, start, stop)
    yield select_range(table, yielded_stop)


def encode_without_offsets(encoder: Encoder, data: bytes) -> Iterator[Array]:
    """Yield the token table of `data`, with offsets estimated from decoded lengths."""
    ids, tokenizer = encoder.encode_text(data.decode()), encoder.tokenizer
    lengths = {}
    for token_id in set(ids):
        once, twice = tokenizer.decode([token_id]), tokenizer.decode([token_id] * 2)
        length = len(twice.encode()) - len(once.encode())
        lengths[token_id] = 1 if "\ufffd" in once else max(length, 1)
    offsets = np.cumsum([0, *(lengths[token_id] for token_id in ids)])
    offsets = offsets * len(data) // max(offsets[-1], 1)
    yield np.stack([np.array(ids, np.int64), offsets[:-1], offsets[1:]], axis=1)
