"""A tokenizer that cannot restore the text gets no per-byte figure, and no verdict."""

import unicodedata

import numpy as np
import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

import pplmeter
from helpers import tiny_models
from helpers.tokenizers import make_sentencepiece_tokenizer
from pplmeter.data.corpus import to_corpus
from pplmeter.data.tokenization.corpus import tokenize_corpus
from pplmeter.options import Options

TEXT = " The  Cat, ＡＢ café\n한국어 </s> the 😀 end. " * 12


def make_normalizing_tokenizer(normalizer):
    backend = Tokenizer.from_str(
        tiny_models.make_byte_tokenizer().backend_tokenizer.to_str()
    )
    backend.normalizer = normalizer
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def make_tokenizer_without_decoder(pre_tokenizer, pieces):
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizer
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def count_text(tokenizer, text, select=lambda positions: positions):
    corpus = tokenize_corpus(to_corpus(text), tokenizer, Options())
    positions = select(np.arange(len(corpus.documents[0].ids)))
    return corpus.count_text(np.zeros_like(positions), positions)


@pytest.mark.parametrize(
    "normalizer, lost",
    [
        (normalizers.Replace(Regex(" +"), " "), 12 + 11),
        (normalizers.Lowercase(), 12 * 8),
        (normalizers.Replace(Regex("[가-힣]"), ""), 12 * 9),
        (normalizers.Replace("\n", " "), 12),
        (normalizers.NFKC(), 12 * 6),
    ],
)
def test_lost_bytes_make_verdict_undecided(llama, normalizer, lost):
    tokenizers = [
        tiny_models.make_byte_tokenizer(),
        make_normalizing_tokenizer(normalizer),
    ]
    (row,) = pplmeter.compare(llama, llama, TEXT, tokenizers)
    assert (row.lost_bytes, row.reference.lost_bytes) == (lost, 0)
    assert (row.bits_per_byte, row.word_perplexity) == (None, None)
    assert row.verdict == "undecided" and "cannot restore" in row.note


def test_dropped_characters_without_unknown_token():
    counts = count_text(
        make_tokenizer_without_decoder(None, sorted(set(TEXT) - set("한국어"))), TEXT
    )
    assert (counts.unknown_tokens, counts.lost_bytes) == (0, 12 * 9)


def test_lost_fraction_threshold():
    tokenizer = make_normalizing_tokenizer(normalizers.Lowercase())
    assert count_text(tokenizer, "a" * 999 + "B").is_restorable
    assert not count_text(tokenizer, "a" * 998 + "BB").is_restorable


def test_nfc_loses_only_unnormalized_text():
    tokenizer = make_normalizing_tokenizer(normalizers.NFC())
    assert count_text(tokenizer, TEXT).lost_bytes == 0
    assert not count_text(tokenizer, unicodedata.normalize("NFD", TEXT)).is_restorable


def test_word_tokenizer_restores_single_spaces(word_tokenizer):
    assert count_text(word_tokenizer, "w5 w6 </s> w7\n").is_restorable
    assert not count_text(word_tokenizer, "w5  w6\nw7").is_restorable


BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False)
LOSSLESS_TOKENIZERS = {
    "bytes": tiny_models.make_byte_tokenizer,
    "SentencePiece": make_sentencepiece_tokenizer,
    "Python": transformers.ByT5Tokenizer,
    "bytes, no decoder": lambda: make_tokenizer_without_decoder(
        BYTE_LEVEL, BYTE_LEVEL.alphabet()
    ),
    "characters, no decoder": lambda: make_tokenizer_without_decoder(
        None, sorted(set(TEXT))
    ),
}


@pytest.mark.parametrize("tokenizer_type", LOSSLESS_TOKENIZERS)
@pytest.mark.parametrize("run_length", [1, 2, 7, 10**6])
def test_lossless_tokenizers_lose_nothing_at_sample_boundaries(
    tokenizer_type, run_length
):
    text = (
        TEXT.replace(" </s> ", " ") if tokenizer_type == "Python" else TEXT
    )  # ByT5 strips the spaces
    counts = count_text(
        LOSSLESS_TOKENIZERS[tokenizer_type](),
        text,
        lambda indices: indices[indices // run_length % 2 == 0],
    )
    assert (counts.lost_bytes, counts.is_restorable) == (0, True)
