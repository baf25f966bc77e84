"""The revision of a directory, and the detection of changes to its files."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest

import pplmeter
from helpers import tiny_models
from helpers.checkpoints import TEXT, compute_expected_loss, get_identity
from pplmeter import PplmeterError
from pplmeter.models.loading import open_model
from pplmeter.models.transformers_checkpoint import TransformersCheckpoint
from pplmeter.options import Options


@pytest.mark.parametrize("load_count", [1, 2], ids=["before loading", "while running"])
def test_overwritten_checkpoint_is_rejected(
    load_count, model_directory, model_copy, tmp_path, monkeypatch
):
    tiny_models.make_model(seed=1).save_pretrained(model_copy)
    get_model_info, loaded_names = TransformersCheckpoint.get_model_info, []

    def overwrite_candidate(self, model):  # called once after each model has loaded
        loaded_names.append(self.name)
        if len(loaded_names) == load_count:
            tiny_models.make_model(seed=2).save_pretrained(model_copy)
        return get_model_info(self, model)

    monkeypatch.setattr(TransformersCheckpoint, "get_model_info", overwrite_candidate)
    with pytest.raises(PplmeterError, match="changed during the run"):
        pplmeter.compare(model_directory, model_copy, TEXT, out=tmp_path / "out")
    (row,) = pplmeter.compare(model_directory, model_copy, TEXT, out=tmp_path / "out")
    assert row.loss == compute_expected_loss(tiny_models.make_model(seed=2))


def test_only_different_contents_count_as_a_change(model_copy):
    checkpoint = open_model(model_copy, None, Options())
    os.utime(model_copy / "model.safetensors")
    (model_copy / "notes.txt").write_text("unrelated")
    checkpoint.check_files_unchanged()
    shutil.rmtree(model_copy)
    with pytest.raises(PplmeterError, match="changed during the run"):
        checkpoint.check_files_unchanged()


def test_files_are_hashed_once_and_the_tokenizer_is_shared(model_copy, monkeypatch):
    hashed_names, file_digest = [], hashlib.file_digest

    def record_digest(file, algorithm):
        hashed_names.append(Path(file.name).name)
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", record_digest)
    names = [model_copy, f"{model_copy}:nf4", f"{model_copy}/../model:bfloat16"]
    first, *others = [open_model(name, None, Options()) for name in names]
    assert sorted(hashed_names) == ["config.json", "model.safetensors"]
    assert all(other.tokenizer is first.tokenizer for other in others)
    tiny_models.make_tokenizer(swap=(5, 6)).save_pretrained(model_copy)
    assert open_model(model_copy, None, Options()).tokenizer("w5").input_ids == [6]


def test_shard_in_a_subdirectory_is_hashed(llama, tmp_path):
    llama.save_pretrained(tmp_path, max_shard_size="100kB")
    index, shard = (
        tmp_path / "model.safetensors.index.json",
        max(tmp_path.glob("*-of-*")),
    )
    (tmp_path / "shards").mkdir()
    index.write_text(index.read_text().replace(shard.name, f"shards/{shard.name}"))
    shard = shard.rename(tmp_path / "shards" / shard.name)
    original = get_identity(tmp_path)
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    assert get_identity(tmp_path) != original
