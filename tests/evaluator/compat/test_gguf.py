"""The private names of gguf still behave as pplmeter.compat.gguf assumes."""

from unittest.mock import create_autospec

import gguf

import pplmeter
from helpers.gguf_models import TEXT, train_bpe_tokenizer
from helpers.paths import CHECKPOINT_FIXTURES
from pplmeter.compat.gguf import LazyGgufReader, parse_array

PATH = CHECKPOINT_FIXTURES / "llama-Q8_0.gguf"


def test_skipped_arrays_parse_to_the_values_of_gguf_reader():
    expected, actual = gguf.GGUFReader(PATH).fields, LazyGgufReader(PATH).fields
    assert actual.keys() == expected.keys()
    for key in "tokenizer.ggml.tokens", "tokenizer.ggml.token_type":
        assert parse_array(actual[key].parts[-1].tobytes()) == expected[key].contents()


def test_scoring_does_not_parse_the_vocabulary_token_by_token(monkeypatch):
    original = gguf.GGUFReader._get_str
    spy = create_autospec(original, side_effect=original)
    monkeypatch.setattr(gguf.GGUFReader, "_get_str", spy)
    pplmeter.score(PATH, TEXT)
    assert 0 < spy.call_count < len(train_bpe_tokenizer())
