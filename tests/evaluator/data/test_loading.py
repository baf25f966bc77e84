"""read() on directories, patterns and named corpora, and the size limits."""

import gzip
import json
import os

import pytest

import pplmeter
from helpers import tiny_models
from helpers.data_files import CSV, JSONL, ROWS, get_document_texts, write_file
from pplmeter import PplmeterError, read
from pplmeter.data import limits
from pplmeter.data.tokenization.corpus import tokenize_corpus
from pplmeter.options import Options


@pytest.mark.parametrize("name", ["wikitext", "wikitext-2", "Salesforce/wikitext"])
def test_misspelled_wikitext_name_gets_advice(name):
    with pytest.raises(PplmeterError, match="data='wikitext2'"):
        read(name)


def test_directory_or_pattern_gives_one_document_per_file(tmp_path):
    directory = tmp_path / "notes [1]"
    names = ["apples.txt", "blood-test.txt", "more/night-train.md", "test.txt"]
    for name in *names, ".hidden":
        write_file(directory / name, f"{name}\n\nend")
    texts = [f"{name}\n\nend" for name in names]
    assert (
        get_document_texts(read(directory))
        == get_document_texts(read(directory), per_document=True)
        == texts
    )
    assert [row.id for row in read(directory).rows] == names
    assert get_document_texts(read(f"{tmp_path}/**/*s*.txt")) == [
        texts[0],
        texts[1],
        texts[3],
    ]
    with pytest.raises(PplmeterError, match="no files"):
        read(f"{tmp_path}/*.csv")
    write_file(directory / "z.csv", CSV)
    with pytest.raises(PplmeterError, match="both texts and tables|named as splits"):
        read(directory)


def test_directory_of_tables(tmp_path, offline_datasets):
    write_file(tmp_path / "a" / "README.md", "About")
    write_file(tmp_path / "a" / "apples.jsonl", JSONL)
    write_file(tmp_path / "a" / "blood-test.csv", CSV)
    assert read(tmp_path / "a").rows == ROWS * 2
    write_file(tmp_path / "b" / "train.jsonl", '{"text": "seen"}')
    write_file(tmp_path / "b" / "test.jsonl", JSONL)
    assert read(tmp_path / "b").rows == ROWS
    assert read(tmp_path / "b", split="train").rows == ["seen"]
    assert read(tmp_path / "b", split="test[:1]+train").rows == ["NA", "seen"]


@pytest.mark.parametrize("template", [None, "<s> $A"])
def test_c4_matches_gptq(tmp_path, llama, monkeypatch, template):
    rows = [
        tiny_models.make_text(tiny_models.make_token_ids(2, seed))
        for seed in range(1200)
    ]
    shard = tmp_path / "en" / "c4-validation.00000-of-00008.json.gz"
    shard.parent.mkdir()
    lines = "\n".join(json.dumps({"text": row, "url": ""}) for row in rows)
    shard.write_bytes(gzip.compress(lines.encode()))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda repository, name, **_: {"allenai/c4": tmp_path}[repository] / name,
    )
    for name in "c4", f"c4:{tmp_path}", f"c4:{shard}":
        assert get_document_texts(read(name)) == [" ".join(rows[:1100])]
    tokenizer = tiny_models.make_tokenizer(template)
    ids = tokenizer(" ".join(rows[:1100]))["input_ids"][: 256 * 4]
    expected = [
        x
        for n in range(0, 1024, 4)
        for x in tiny_models.compute_row_losses(llama, ids[n : n + 4])
    ]
    result = pplmeter.score(llama, read("c4"), tokenizer, 4, protocol="gptq")
    assert result.tokens["loss"] == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "-"])
@pytest.mark.parametrize("per_document", [False, True])
def test_max_tokens_limits_reading(
    tmp_path, monkeypatch, set_stdin, word_tokenizer, name, per_document
):
    monkeypatch.setattr(limits, "HEAD_CHARACTERS", 1000)
    monkeypatch.setattr("pplmeter.data.readers.input_file.BLOCK_SIZE", 1000)
    ids = tiny_models.make_token_ids(20_000)
    rows = [
        tiny_models.make_text(ids[n : n + 10]) + " " * 200
        for n in range(0, len(ids), 10)
    ]
    lines = [json.dumps({"text": row}) for row in rows] if "json" in name else rows
    data = "\n".join(lines).encode() + b"\xff"
    (tmp_path / name).write_bytes(gzip.compress(data) if "gz" in name else data)
    corpus = read(set_stdin(data) if name == "-" else tmp_path / name)
    tokenized = tokenize_corpus(
        corpus, word_tokenizer, Options(max_tokens=995, per_document=per_document)
    )
    assert [i for document in tokenized.documents for i in document.ids] == ids[:995]
    with pytest.raises(PplmeterError, match="`encoding`"):
        tokenize_corpus(corpus, word_tokenizer, Options())


def test_file_modified_after_read_is_rejected(tmp_path, monkeypatch, word_tokenizer):
    monkeypatch.setattr(limits, "HEAD_CHARACTERS", 10)
    corpus = read(write_file(tmp_path / "a.jsonl", JSONL))
    write_file(tmp_path / "a.jsonl", JSONL * 2)
    with pytest.raises(PplmeterError, match="has changed"):
        tokenize_corpus(corpus, word_tokenizer, Options())


def test_size_limit_is_checked_before_model_is_loaded(tmp_path, monkeypatch, set_stdin):
    monkeypatch.setattr(limits, "HEAD_CHARACTERS", 1000)
    monkeypatch.setattr(limits, "MAX_BYTES", 2**22)
    data = b"w5 " * 2**21
    (tmp_path / "a.txt").write_bytes(data)
    (tmp_path / "a.gz").write_bytes(gzip.compress(data))
    os.mkdir(tmp_path / "set")
    for name in "ab":
        (tmp_path / "set" / name).write_bytes(data[: 3 * 2**20])
    for name in (
        tmp_path / "a.txt",
        tmp_path / "a.gz",
        set_stdin(data),
        tmp_path / "set",
    ):
        with pytest.raises(PplmeterError, match="exceeds the limit.*max_tokens"):
            pplmeter.score("no model", read(name))
