"""Fast tokenization of a long text, in which each distinct word is encoded once."""

import re
from collections.abc import Iterator

import numpy as np
lazy import pyarrow

from pplmeter.core.distributions import Array
from pplmeter.data.tokenization.encoder import Encoder, encode_in_chunks

BLOCK_BYTES = 2**23  # words are deduplicated within a block
WORDS_PER_TABLE = 2**15
# A word starts at a single space before a letter or digit. The lead bytes of Unicode's
# other spaces are excluded, because a tokenizer may merge those with this space.
WORD_LEAD_BYTES = bytes([*b"0123456789", *range(65, 91), *range(97, 123)])
WORD_LEAD_BYTES += bytes([*range(0xC3, 0xE1), *range(0xE4, 0xF5)])
WORD_START = re.compile(rb"(?<=[^\0- ]) [" + WORD_LEAD_BYTES + rb"]")
# A vocabulary writes a space as ▁ (SentencePiece) or Ġ (byte-level BPE).
MULTIWORD_TOKEN = re.compile(r"[^\s▁Ā-Ġ][ ▁Ġ](?![!-/:-@Â])")


class WordBoundaryError(Exception):
    """A token crosses a word boundary, so words cannot be encoded independently."""


def has_no_multiword_tokens(encoder: Encoder) -> bool:
    """Return whether no token in the vocabulary of `encoder` crosses a word start."""
    return not any(map(MULTIWORD_TOKEN.search, encoder.tokenizer.get_vocab()))


def encode_by_words(encoder: Encoder, data: bytes) -> Iterator[Array]:
    """Yield the tokens of `data` as arrays of shape (token_count, 2): id, end offset.

    Raises WordBoundaryError if the end of a word is not the end of a token.
    """
    start = 0
    while start < len(data):
        match = WORD_START.search(data, start + BLOCK_BYTES)
        stop = match.start() if match else len(data)
        # Tokenizers special-case the start of a text, so later blocks get a dummy word.
        dummy = b"a" if start else b""
        for table in encode_block(encoder, dummy + data[start:stop], bool(dummy)):
            yield table + [0, start - len(dummy)]
        start = stop


def find_word_offsets(data: bytes) -> Array:
    """Return the word boundaries of `data` as int32, of shape (word_count + 1,)."""
    values = np.frombuffer(data, np.uint8)
    spaces = np.flatnonzero(values[1:-1] == ord(" ")) + 1
    is_lead_byte = np.isin(np.arange(256), list(WORD_LEAD_BYTES))
    starts = spaces[(values[spaces - 1] > ord(" ")) & is_lead_byte[values[spaces + 1]]]
    return np.concatenate([[0], starts, [len(data)]]).astype(np.int32)


def encode_block(
    encoder: Encoder, data: bytes, skips_first_word: bool
) -> Iterator[Array]:
    offsets = find_word_offsets(data)
    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(data)]
    words = pyarrow.Array.from_buffers(pyarrow.binary(), len(offsets) - 1, buffers)
    # The last word stays last, because it alone may end in whitespace.
    encoded = words[:-1].dictionary_encode()
    unique_words = [*encoded.dictionary.to_pylist(), words[-1].as_py()]
    word_ids = np.append(encoded.indices.to_numpy(), len(unique_words) - 1)
    table = np.concatenate(list(encode_in_chunks(encoder, b"".join(unique_words))))
    byte_starts = np.cumsum([0, *map(len, unique_words[:-1])])
    ends = np.maximum.accumulate(table[:, 2])
    if not np.isin(byte_starts[1:], ends).all():
        raise WordBoundaryError
    token_starts = np.append(0, np.searchsorted(ends, byte_starts[1:], side="right"))
    token_counts = np.diff(token_starts, append=len(table))
    for start in range(skips_first_word, len(word_ids), WORDS_PER_TABLE):
        batch = word_ids[start : start + WORDS_PER_TABLE]
        counts = token_counts[batch]
        indices = np.repeat(token_starts[batch] - (counts.cumsum() - counts), counts)
        indices += np.arange(len(indices))
        shifts = offsets[start : start + len(batch)] - byte_starts[batch]
        yield np.stack(
            [table[indices, 0], ends[indices] + np.repeat(shifts, counts)], 1
        )
