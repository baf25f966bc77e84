"""JSON arrays are streamed, and give the same values as json.loads."""

import json
import random
import tracemalloc

import pytest

from helpers.data_files import write_file
from pplmeter import PplmeterError, read
from pplmeter.data import limits
from pplmeter.data.readers import input_file
from pplmeter.data.readers.json import iter_json_values


@pytest.mark.parametrize("block_size", [1, 7, 64])
@pytest.mark.parametrize("indent", [None, 2])
def test_values_do_not_depend_on_block_boundaries(
    tmp_path, monkeypatch, block_size, indent
):
    monkeypatch.setattr(input_file, "BLOCK_SIZE", block_size)
    monkeypatch.setattr(limits, "HEAD_CHARACTERS", 1)
    scalars = [-1.25e-7, 1234567, True, None, "", '"],\\\n', "한😀" * 30]
    rng = random.Random(0)
    values = [rng.choice([*scalars, scalars, {"a": scalars}, []]) for _ in range(100)]
    path = write_file(tmp_path / "a.json", json.dumps(values, indent=indent))
    file = input_file.InputFile(str(path), "utf-8")
    assert [value for _, value in iter_json_values(file)] == values


def test_memory_does_not_grow_with_array(tmp_path, monkeypatch):
    monkeypatch.setattr(input_file, "BLOCK_SIZE", 10_000)
    monkeypatch.setattr(limits, "HEAD_CHARACTERS", 10_000)
    path = write_file(tmp_path / "a.json", json.dumps([{"text": "x" * 1000}] * 10_000))
    tracemalloc.start()
    try:
        row_count = sum(1 for _ in read(path).iter_rows())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert row_count == 10_000
    assert peak_bytes < path.stat().st_size / 10


@pytest.mark.parametrize(
    "text, message",
    [
        ('["a",\n' + '"b",\n' * 50 + '"c" "d"]', "Expecting ',' or ']' on line 52"),
        ('["a", "b"', "Expecting ',' or ']'"),
        ('["a", "b', "Unterminated string"),
        ('[{"text": oops},' + '"a",' * 500, "Expecting value on line 1"),
        (json.dumps({"data": ["a"] * 500}), "more than 1,000 characters"),
        (json.dumps({"data": ["a"] * 500}, indent=1), "more than 1,000 characters"),
    ],
)
def test_invalid_or_oversized_json_is_rejected(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(input_file, "BLOCK_SIZE", 16)
    monkeypatch.setattr(limits, "HEAD_CHARACTERS", 16)
    monkeypatch.setattr(limits, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(PplmeterError, match=message):
        list(read(write_file(tmp_path / "a.json", text)).iter_rows())
