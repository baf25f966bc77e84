"""format-2/ was written by bf488f7, and never again: it is what users have stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers

import pplmeter
from helpers.paths import STORAGE_FIXTURES
from pplmeter.storage.batch_files import read_measurement

TEXT = "한국어와 日本語, and some English as well."


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    shutil.copytree(STORAGE_FIXTURES / "format-2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORAGE_FIXTURES / "format-1/model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)


def read_lines():
    return list(
        map(json.loads, Path("compared/results.jsonl").read_text().splitlines())
    )


def assert_has_stored_values(value, stored):
    for key in stored.keys() - {"reference"}:
        assert (
            value[key] == pytest.approx(stored[key])
            if key == "tokens_per_second"
            else value[key] == stored[key]
        ), key
    if "reference" in stored:
        assert_has_stored_values(value["reference"], stored["reference"])


def test_reading_gives_every_value():
    rows = pplmeter.load("compared")
    for index, (row, line) in enumerate(zip(rows, read_lines(), strict=True)):
        assert_has_stored_values(json.loads(row.to_json()), line)
        np.testing.assert_equal(
            row.tokens, dict(np.load(f"compared/tokens-{index}.npz"))
        )
        assert row.passages


def test_a_finished_comparison_is_reused_and_extended(batch_counter):
    def compare(*candidates):
        return pplmeter.compare(
            "model", candidates, TEXT, None, 8, [4, 8], device="cpu", out="compared"
        )

    lines = read_lines()
    rows = compare("model:bfloat16", "model:float16")
    for row, line in zip(rows, lines, strict=True):
        assert_has_stored_values(json.loads(row.to_json()), line)
    assert batch_counter.count == 0
    assert compare("model:float32")[0].kl == pytest.approx(0, abs=1e-6)
    assert len(read_lines()) == 6


def test_a_stopped_run_of_a_loaded_model_resumes_with_its_kernels(set_kernel_speedup):
    stored = read_measurement(next(Path("stopped/work/reference").iterdir()))
    fallbacks = stored.runtime_info.fallbacks
    assert {name for name in fallbacks if fallbacks[name].is_slower} == {
        "onednn",
        "onednn_head",
    }
    set_kernel_speedup(2.0)
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    result = pplmeter.score(model, TEXT, window=8, out="stopped")
    assert "onednn" not in result.shortcuts
    assert result.loss == pytest.approx(pplmeter.score(model, TEXT, window=8).loss)


def test_a_stored_caveat_still_blocks_a_gate():
    line = read_lines()[0] | {"tokens_scored": 1000}
    caveat = "its quantised KV cache was not exercised: scoring keeps no cache"
    lines = line, line | {"caveats": [caveat]}
    Path("compared/results.jsonl").write_text("\n".join(map(json.dumps, lines)))
    rows = pplmeter.load("compared", max_ratio=2)
    assert [row.gates[0].outcome for row in rows] == ["passed", "undecided"]
