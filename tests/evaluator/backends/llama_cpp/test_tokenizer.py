"""llama.cpp's tokenizer: its ids, and the bytes that each token covers."""

import pytest

import pplmeter
from benchmarks.gguf_writer import write_gguf
from helpers.gguf_models import (
    TEXT,
    make_sentencepiece_tokenizer,
    rewrite_gguf,
    run_llama_tokenize,
)
from pplmeter.backends.llama_cpp import tokenizer_server
from pplmeter.backends.llama_cpp.tokenizer import find_piece_ends
from pplmeter.backends.registry import open_checkpoint
from pplmeter.data.documents import Document
from pplmeter.data.tokenization.document import iter_tokenized_documents
from pplmeter.data.tokenization.encoder import CHUNK_BYTES, Encoder
from pplmeter.options import Options


def open_tokenizer(path):
    return open_checkpoint(f"{path}:llama.cpp", None, Options()).tokenizer


def test_sentencepiece_ids_match_llama_tokenize(source_model, model_path, tmp_path):
    path = write_gguf(source_model, make_sentencepiece_tokenizer(), tmp_path / "m.gguf")
    text = f" a b</s>the {TEXT}"
    result = pplmeter.score(f"{path}:llama.cpp", text)
    assert [result.bos, *result.tokens["token"]] == run_llama_tokenize(path, text)
    assert (result.bytes_scored, result.lost_bytes) == (len(text.encode()), 0)


def test_default_pre_tokenizer_matches_llama_tokenize(model_path, tmp_path):
    keys = {"tokenizer.ggml.pre": None}
    path = rewrite_gguf(model_path, tmp_path / "m.gguf", keys=keys)
    token_ids = pplmeter.score(path, TEXT).tokens["token"]
    assert list(token_ids) == run_llama_tokenize(path, TEXT)[1:]


def test_offsets_match_the_source_tokenizer(source_tokenizer, model_path):
    long_text = TEXT * (2 * CHUNK_BYTES // len(TEXT))
    documents = [Document(text.encode()) for text in (TEXT, "", "강</s>", long_text)]
    actual, expected = (
        [
            (tokenized.ids.tolist(), tokenized.byte_offsets.tolist())
            for tokenized in iter_tokenized_documents(Encoder(tokenizer), documents)
        ]
        for tokenizer in (open_tokenizer(model_path), source_tokenizer)
    )
    assert actual == expected


@pytest.mark.parametrize(
    "text, pieces, expected",
    [
        ("a b", [" a", " b"], [1, 3]),  # a prefix space
        ("\na", [" ", "\n", "a"], [0, 1, 2]),
        ("<u>\n\na b", ["<u>", " a", " b"], [3, 6, 8]),  # dropped whitespace
        ("a▁b c", ["a", " b", " c"], [1, 5, 7]),  # a literal space marker
        ("a강b c", ["a", "<unk>", "b", " c"], [1, 1, 5, 7]),
    ],
)
def test_pieces_are_aligned_with_the_text(text, pieces, expected):
    ends = find_piece_ends(text.encode(), [piece.encode() for piece in pieces])
    assert ends.tolist() == expected


def test_idle_server_stops_and_restarts(model_path, list_servers, monkeypatch):
    monkeypatch.setattr(tokenizer_server, "IDLE_TIMEOUT_SECONDS", 0.01)
    tokenizer = open_tokenizer(model_path)
    assert tokenizer is open_tokenizer(model_path)
    token_ids = tokenizer(TEXT)["input_ids"]
    tokenizer.server.idle_timer.join()
    assert not list_servers()
    assert tokenizer(TEXT)["input_ids"] == token_ids


def test_few_different_tokens_keep_the_kl(
    source_model, source_tokenizer, model_path, tmp_path
):
    """llama.cpp isolates digits for this pre-tokenizer type; the source does not."""
    keys = {"tokenizer.ggml.pre": "smollm"}
    path = rewrite_gguf(model_path, tmp_path / "m.gguf", keys=keys)
    text = "The river rose, then fell. " * 90 + "In 12 more."
    (row,) = pplmeter.compare(
        source_model, f"{path}:llama.cpp", text, [source_tokenizer, None]
    )
    assert row.kl < 1e-4 and row.tokenizer_ratio not in (None, 1)
