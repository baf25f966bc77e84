"""Selecting a GGUF file, joining its shards, and rejecting a corrupt one."""

import shutil

import pytest

import pplmeter
from benchmarks.gguf_writer import quantize_gguf, write_gguf
from helpers.gguf_models import (
    TEXT,
    compute_expected_loss,
    require_program,
    run_program,
    train_bpe_tokenizer,
)
from helpers.paths import CHECKPOINT_FIXTURES
from pplmeter import PplmeterError
from pplmeter.models.loaders.gguf.reader import find_shards
from pplmeter.models.loading import open_model
from pplmeter.models.repository import ModelRepository
from pplmeter.options import Options


def test_shards_load_as_one_model(gguf_source_model, gguf_path, tmp_path):
    tokenizer = train_bpe_tokenizer()
    write_gguf(gguf_source_model, tokenizer, tmp_path / "m.gguf", split_max_tensors=8)
    first, second, last = sorted(tmp_path.iterdir())
    merged = pplmeter.score(gguf_path, TEXT, window=64)
    for name in first, second, tmp_path:
        result = pplmeter.score(name, TEXT, window=64)
        assert (result.loss, result.stored_bytes) == (merged.loss, merged.stored_bytes)
    last.write_bytes(last.read_bytes()[:-4] + bytes(4))
    assert open_model(first, None, Options()).revision != result.revision
    last.unlink()
    with pytest.raises(PplmeterError, match=f"no file {last.name}"):
        pplmeter.score(first, TEXT)
    with pytest.raises(PplmeterError, match="one part of a split"):
        pplmeter.score(first.rename(tmp_path / "renamed.gguf"), TEXT)


@require_program("llama-gguf-split")
@require_program("llama-quantize")
def test_shards_of_llama_gguf_split_load(gguf_path, tmp_path):
    merged_path = quantize_gguf(gguf_path, "Q4_0", tmp_path / "merged.gguf")
    flags = "--split-max-tensors", 9, "--no-tensor-first-split"
    run_program("llama-gguf-split", *flags, merged_path, tmp_path / "m")
    (row,) = pplmeter.compare(merged_path, min(tmp_path.glob("m-*")), TEXT, window=64)
    assert (row.ratio, row.top1_agreement) == (1, 1)


def test_type_suffix_selects_a_file_in_a_directory(gguf_path, tmp_path):
    shutil.copy(gguf_path, tmp_path)
    shutil.copy(CHECKPOINT_FIXTURES / "llama-Q4_0.gguf", tmp_path / "m.q4_0.GGUF")
    result = pplmeter.score(f"{tmp_path}:Q4_0:bfloat16", TEXT)
    assert result.quantization.startswith("GGUF Q4_0") and result.dtype == "bfloat16"
    assert "m.q4_0.GGUF" in result.model
    for suffix, message in [
        ("", "several GGUF files; name one: m-F32.gguf, m.q4_0.GGUF"),
        (":Q2_K", "no GGUF of type Q2_K; it has m-F32"),
        ("/m-F32.gguf:nf4", "quantised already"),
        ("/other.gguf", "there is no file"),
    ]:
        with pytest.raises(PplmeterError, match=message):
            pplmeter.score(f"{tmp_path}{suffix}", TEXT)


@pytest.mark.parametrize(
    "selector, expected, others",
    [
        ("Q4_K_M", "m-Q4_K_M", "m-UD-Q4_K_M m-Q8_0 imatrix"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M", "m-Q4_K_M"),
        ("Q4_K_XL", "m-UD-Q4_K_XL", "m-Q4_K_M"),
        ("F16", "m-F16", "m-BF16 mmproj-F16"),
        (None, "m-Q4_K_M", "imatrix m.imatrix imatrix_vendor MMPROJ-m-f16"),
        (None, "m-Q4_K_M-imatrix", "m-imatrix"),
    ],
)
def test_similar_filenames_are_not_ambiguous(selector, expected, others, tmp_path):
    for stem in expected, *others.split():
        (tmp_path / f"{stem}.gguf").touch()
    shards = find_shards(ModelRepository(str(tmp_path)), selector)
    assert shards == [tmp_path / f"{expected}.gguf"]


def test_file_without_an_extension_loads(gguf_source_model, gguf_path, tmp_path):
    result = pplmeter.score(
        shutil.copy(gguf_path, tmp_path / "sha256-0123"), TEXT, window=64
    )
    assert result.loss == compute_expected_loss(gguf_source_model)


@pytest.mark.parametrize(
    "corrupt, message",
    [
        (lambda data: data[:-999], "truncated"),
        (lambda data: data[:999], "truncated"),
        (lambda data: b"version https://git-lfs", "none of them"),
        (lambda data: data.replace(b"llama", b"llamb"), "architecture.* .?llamb"),
        (lambda data: data.replace(b"1.ffn_up", b"1.ffn_xx"), "blk.1.ffn_(xx|up)"),
    ],
)
def test_corrupt_file_is_rejected(gguf_path, tmp_path, corrupt, message):
    (path := tmp_path / "m.gguf").write_bytes(corrupt(gguf_path.read_bytes()))
    with pytest.raises(PplmeterError, match=message):
        pplmeter.score(path, TEXT)
