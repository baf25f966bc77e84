"""format-1/ was written by 771f04a, and never again: it is what users have stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pplmeter

TEXT = "한국어와 日本語, and some English as well."
CANDIDATES = ["model:bfloat16", "model:float16"]
SETTINGS = {"window": 8, "device": "cpu"}


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def read_lines(directory):
    text = Path(directory, "results.jsonl").read_text()
    return [json.loads(line) for line in text.splitlines()]


def has_stored_values(row, line, excluded=()):
    """Has the row every value of the stored line?"""
    new = json.loads(row.to_json())
    is_equal = all(
        new[key] == line[key] for key in line if key not in {"reference", *excluded}
    )
    return is_equal and (
        "reference" not in line
        or has_stored_values(row.reference, line["reference"], excluded)
    )


@pytest.mark.parametrize("directory", ["out", "compared"])
def test_reading_gives_every_value_and_changes_nothing(directory, run_cli):
    before = {path: path.read_bytes() for path in Path(directory).rglob("*.*")}
    rows = pplmeter.load(directory)
    for index, (row, line) in enumerate(zip(rows, read_lines(directory), strict=True)):
        assert has_stored_values(row, line)
        np.testing.assert_equal(
            row.tokens, dict(np.load(f"{directory}/tokens-{index}.npz"))
        )
    status, stdout, _ = run_cli("report", directory, "--html", "page.html")
    assert status == 0 and "model" in stdout and Path("page.html").exists()
    assert {path: path.read_bytes() for path in Path(directory).rglob("*.*")} == before


def test_a_finished_score_gives_its_stored_result(batch_counter):
    (line,) = read_lines("out")
    for _ in range(2):
        assert has_stored_values(
            pplmeter.score("model", "한국어와 日本語", **SETTINGS, out="out"), line
        )
    assert batch_counter.count == 0 and len(read_lines("out")) == 1
    assert json.loads(Path("out/run.json").read_text())["format"] == 2


def test_a_finished_comparison_takes_a_new_candidate(batch_counter):
    def compare(candidates):
        sampling = {"stride": [4, 8], "sample": 5, "seed": 3}
        return pplmeter.compare(
            "model", candidates, TEXT, **SETTINGS, **sampling, out="compared"
        )

    old = read_lines("compared")
    (new, _) = compare("model:float32")
    assert new.ratio == pytest.approx(1) and new.kl == pytest.approx(0, abs=1e-6)
    assert all(
        map(has_stored_values, pplmeter.load("compared")[: len(old)], old, strict=True)
    )
    count, rows = batch_counter.count, compare(CANDIDATES[1]) + compare(CANDIDATES[0])
    assert batch_counter.count == count and len(read_lines("compared")) == 6
    # The rules for these have changed; CHANGELOG.md says how.
    changed_keys = (
        "interval",
        "ratio_interval",
        "verdict",
        "note",
        "seconds",
        "tokens_per_second",
    )
    for row, line in zip(rows, old[2:] + old[:2], strict=True):
        assert has_stored_values(row, line, excluded=changed_keys)


def test_a_stopped_comparison_repeats_no_window(batch_counter):
    (expected,) = pplmeter.compare("model", CANDIDATES[0], TEXT, **SETTINGS)
    batch_counter.windows = 0
    (row,) = pplmeter.compare("model", CANDIDATES[0], TEXT, **SETTINGS, out="stopped")
    assert batch_counter.windows == row.windows - 4
    assert (row.loss, row.ratio) == pytest.approx(
        (expected.loss, expected.ratio), rel=1e-4
    )
    assert row.kl == pytest.approx(expected.kl, abs=1e-6)
    assert row.reference.dtype == "float32" and "?" in row.versions["torch"]
