"""Chunked tokenization equals one tokenizer call, with exact byte offsets."""

import random

import numpy as np
import pytest
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from helpers.tokenizers import make_sentencepiece_tokenizer
from pplmeter.data.corpus import to_corpus
from pplmeter.data.tokenization import document, encoder, word_cache
from pplmeter.data.tokenization.corpus import tokenize_corpus
from pplmeter.options import Options

FRAGMENTS = [
    "the",
    " cat",
    "  ",
    "\n\n",
    " 한국어",
    "交差エントロピー",
    "😀",
    "1234567",
    "é",
    ".",
    " ",
    "\u3000",
    "'s",
]


def tokenize_text(tokenizer, text, **options):
    return tokenize_corpus(to_corpus(text), tokenizer, Options(**options)).documents


def make_random_text(seed):
    rng = random.Random(seed)
    repeat_counts = [1] * 30 + [7, 150]
    return "".join(
        rng.choice(FRAGMENTS) * rng.choice(repeat_counts) for _ in range(600)
    )


@pytest.fixture(
    scope="module", params=["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", None]
)
def tokenizer(request):
    if request.param is None:
        return make_sentencepiece_tokenizer()
    return transformers.AutoTokenizer.from_pretrained(request.param)


def get_token_bytes(piece, byte_level):
    if byte_level:
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        return bytes(byte_of[character] for character in piece)
    if piece.startswith("<0x"):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()


@pytest.mark.parametrize("method", ["whole", "chunks", "words"])
@pytest.mark.parametrize("seed", range(3))
def test_ids_and_byte_offsets_match_single_call(tokenizer, seed, method, monkeypatch):
    if method != "whole":
        monkeypatch.setattr(encoder, "CHUNK_BYTES", 400)
        monkeypatch.setattr(document, "CHUNK_BYTES", 400)
        monkeypatch.setattr(encoder, "OVERLAP_BYTES", 160)
    if method == "words":
        monkeypatch.setattr(document, "MIN_BYTES_FOR_WORD_CACHE", 0)
        monkeypatch.setattr(word_cache, "BLOCK_BYTES", 3000)
        monkeypatch.setattr(word_cache, "WORDS_PER_TABLE", 7)
        monkeypatch.setattr(
            document, "encode_in_chunks", None
        )  # so that a fallback fails
    text = "한" + make_random_text(seed)
    (tokenized,) = tokenize_text(tokenizer, text)
    expected_ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    assert tokenized.ids.tolist() == expected_ids
    byte_level = not isinstance(tokenizer, transformers.LlamaTokenizer)
    byte_lengths = {
        i: len(get_token_bytes(tokenizer.convert_ids_to_tokens(i), byte_level))
        for i in set(expected_ids)
    }
    expected = [byte_lengths[i] for i in expected_ids]
    expected[0] -= not byte_level  # SentencePiece's prefix space
    assert np.diff(tokenized.byte_offsets).tolist() == expected


def test_tokenizer_without_offsets():
    text = "a 한국어 text"
    (tokenized,) = tokenize_text(transformers.ByT5Tokenizer(), text, max_tokens=6)
    assert tokenized.ids.tolist() == [byte + 3 for byte in text.encode()[:6]]
    assert tokenized.byte_offsets.tolist() == list(range(7))


def test_max_tokens_limits_encoding(word_tokenizer, monkeypatch):
    stops, encode = [], encoder.encode_range
    monkeypatch.setattr(
        encoder, "encode_range", lambda *a: stops.append(a[-1]) or encode(*a)
    )
    (tokenized,) = tokenize_text(word_tokenizer, "w5 " * 10**6, max_tokens=100)
    assert len(tokenized.ids) == 100
    assert max(stops) < 200_000


def test_batched_documents_match_unbatched(tokenizer, monkeypatch):
    rng, calls, encode_batch = random.Random(0), [], encoder.encode_batch
    rows = ["".join(rng.choices(FRAGMENTS, k=rng.randint(0, 9))) for _ in range(200)]
    rows = [row if row.strip() else "" for row in rows]
    unbatched = [tokenize_text(tokenizer, row)[0] for row in rows if row]
    monkeypatch.setattr(
        document, "encode_batch", lambda *a: calls.append(a) or encode_batch(*a)
    )
    batched = tokenize_text(tokenizer, rows, per_document=True)
    assert len(calls) == 1
    assert [len(t.ids) > 0 for t in batched] == list(map(bool, rows))
    for actual, expected in zip(
        (t for t in batched if len(t.ids)), unbatched, strict=True
    ):
        assert actual.ids.tolist() == expected.ids.tolist()
        assert actual.byte_offsets.tolist() == expected.byte_offsets.tolist()


def test_multiword_tokens_disable_word_cache(monkeypatch):
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "b▁", "b▁a"]
    tokenizer = transformers.LlamaTokenizer(
        vocab={piece: i for i, piece in enumerate(pieces)},
        merges=[("b", "▁"), ("b▁", "a")],
    )
    monkeypatch.setattr(document, "CHUNK_BYTES", 10)
    monkeypatch.setattr(document, "MIN_BYTES_FOR_WORD_CACHE", 0)
    assert not word_cache.has_no_multiword_tokens(encoder.Encoder(tokenizer))
    text = "c a c c b c b a c c"
    expected = tokenizer(text, add_special_tokens=False)["input_ids"]
    assert tokenize_text(tokenizer, text)[0].ids.tolist() == expected
