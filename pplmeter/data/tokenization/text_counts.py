"""The amount of text that tokens cover, and how much of it decoding fails to restore.

A tokenizer that drops or normalizes text has an easier text to predict. Its loss covers
fewer bytes than were read, so its bits per byte would be too low.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
lazy from tokenizers.decoders import ByteLevel, Fuse, Metaspace

from pplmeter.data.tokenization.document import TokenizedDocument
from pplmeter.data.tokenization.encoder import Encoder

TokenRange = tuple[TokenizedDocument, int, int]  # with a start and a stop index
Decoder = Callable[[list[int]], str]
MAX_LOST_FRACTION = 0.001  # of tokens that are unknown, and of bytes that are lost
DECODE_CHUNK_TOKENS = 4096
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
WHITESPACE = re.compile(r"\s+")


class TextCounts(NamedTuple):
    bytes: int
    characters: int
    words: int
    unknown_tokens: int
    lost_bytes: int  # of the text, which decoding the tokens does not restore
    is_restorable: bool


def compute_text_counts(encoder: Encoder, ranges: list[TokenRange]) -> TextCounts:
    """Count the text that `ranges` cover, and the part of it that `encoder` loses."""
    counts = np.array([count_range(*token_range) for token_range in ranges], float)
    byte_count, characters, words = map(round, counts.reshape(-1, 3).sum(axis=0))
    decoders, unknown_id = get_decoders(encoder), encoder.tokenizer.unk_token_id
    unknown_count = lost_bytes = token_count = 0
    for tokenized, start, stop in iter_chunks(ranges):
        ids = tokenized.ids[start:stop].tolist()
        data, offsets = tokenized.document.data, tokenized.byte_offsets
        token_count += len(ids)
        if unknown_id in ids:
            literal = encoder.tokenizer.unk_token.encode()
            unknown_count += sum(
                literal not in data[offsets[index] : offsets[index + 1]]
                for index, token_id in enumerate(ids, start)
                if token_id == unknown_id
            )
        text = data[offsets[start] : offsets[stop]].decode(errors="ignore")
        if strip_boundaries(decoders[0](ids)) != strip_boundaries(text):
            lost_bytes += count_lost_bytes(encoder, decoders, text)
    is_restorable = (
        unknown_count <= MAX_LOST_FRACTION * token_count
        and lost_bytes <= MAX_LOST_FRACTION * byte_count
    )
    return TextCounts(
        byte_count, characters, words, unknown_count, lost_bytes, is_restorable
    )


def count_units(data: bytes, starts_word: bool = True) -> tuple[int, int, int]:
    """Count the bytes, characters and words of `data`, additively over its slices.

    A character is counted at its first byte. Words are counted as in lm-eval: one for
    each run of whitespace, and one more if `starts_word`.
    """
    separator_count = sum(1 for _ in WHITESPACE.finditer(data.decode(errors="ignore")))
    character_count = len(data.translate(None, CONTINUATION_BYTES))
    return len(data), character_count, separator_count + starts_word


def count_range(
    tokenized: TokenizedDocument, start: int, stop: int
) -> tuple[float, ...]:
    """Return count_units() of the tokens [start, stop), scaled to the original text."""
    document, _, offsets, loss_mask = tokenized
    data = document.data[offsets[start] : offsets[stop]]
    starts_span = loss_mask is not None and start and not loss_mask[start - 1]
    starts_word = offsets[start] == 0 or (starts_span and not data[:1].isspace())
    counts = count_units(data, bool(starts_word))
    if document.original is None:
        return counts
    fractions = np.divide(counts, count_units(document.data))
    return tuple(fractions * count_units(document.original))


def iter_chunks(ranges: list[TokenRange]) -> Iterator[TokenRange]:
    for tokenized, start, stop in ranges:
        for chunk_start in range(start, stop, DECODE_CHUNK_TOKENS):
            yield tokenized, chunk_start, min(chunk_start + DECODE_CHUNK_TOKENS, stop)


def get_decoders(encoder: Encoder) -> list[Decoder]:
    """Return the decoder of `encoder`, followed by the common ones if it has none."""
    tokenizer = encoder.tokenizer
    if not encoder.is_fast:
        return [lambda ids: tokenizer.decode(ids, clean_up_tokenization_spaces=False)]
    backend = tokenizer.backend_tokenizer
    decoders: list[Decoder] = [
        lambda ids: backend.decode(ids, skip_special_tokens=False)
    ]
    if backend.decoder is None:  # then decode() only joins the tokens with spaces

        def make_decoder(join_tokens: Callable[[list[str]], str]) -> Decoder:
            return lambda ids: join_tokens(tokenizer.convert_ids_to_tokens(ids))

        for decoder in Fuse(), ByteLevel(), Metaspace():
            decoders.append(make_decoder(decoder.decode))
    return decoders


def strip_boundaries(text: str) -> str:
    """Strip partial characters and SentencePiece's prefix space from `text`."""
    return text.strip("\ufffd").removeprefix(" ").removesuffix("\n")


def count_lost_bytes(encoder: Encoder, decoders: list[Decoder], text: str) -> int:
    """Count the bytes of `text` that a round trip loses, or the spaces that it adds.

    `text` is encoded again, so a boundary inside a character has no effect. The best of
    `decoders` counts.
    """
    added_tokens = map(str, encoder.tokenizer.added_tokens_decoder.values())
    literal_tokens = [
        token for token in added_tokens if token.strip() and token in text
    ]

    def count_characters(text: str) -> Counter[str]:
        for token in literal_tokens:  # SentencePiece may add a prefix space after each
            text = text.replace(f"{token} ", token)
        return Counter(strip_boundaries(text))

    text = text.removeprefix(" ")
    ids, expected = encoder.encode_text(text), count_characters(text)
    return min(
        max(
            len("".join((expected - actual).elements()).encode()),
            (actual - expected)[" "],
        )
        for actual in (count_characters(decode(ids)) for decode in decoders)
    )
