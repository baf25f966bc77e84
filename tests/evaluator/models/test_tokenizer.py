"""Tokenizers that are stored only as a SentencePiece model."""

import pytest
import sentencepiece

import pplmeter
from helpers import tiny_models

TEXT = "The river rose twelve metres, and then the prices slowly fell. 강물"


@pytest.mark.parametrize("has_tokenizer_config", [False, True])
def test_token_ids_match_sentencepiece(has_tokenizer_config, tmp_path):
    tiny_models.make_model().save_pretrained(tmp_path)
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT[:-3]] * 4),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    if has_tokenizer_config:
        config = '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
        (tmp_path / "tokenizer_config.json").write_text(config)
    processor = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    expected = processor.encode(TEXT)
    actual = pplmeter.score(tmp_path, TEXT).tokens["token"].tolist()
    assert actual == expected or (not has_tokenizer_config and actual == expected[1:])
