"""A corrupt file changes no number, blocks no other row, and is named."""

import shutil

import numpy as np
import pytest

import pplmeter
from helpers import tiny_models
from helpers.bigram_backend import make_bigram_model
from helpers.paths import STORAGE_FIXTURES

pytestmark = pytest.mark.usefixtures("bigram_backend")
TEXT = tiny_models.make_text(np.random.default_rng(0).integers(3, 64, 900).tolist())
CANDIDATES = [make_bigram_model(noise=noise) for noise in (0.1, 0.2, 0.3)]
CORRUPTIONS = {
    "zeroed tail": lambda data: data[: len(data) * 9 // 10].ljust(len(data), b"\0"),
    "flipped bit": lambda data: data[:-300] + bytes([data[-300] ^ 64]) + data[-299:],
    "truncated": lambda data: data[: len(data) // 2],
}


def compare(candidates, output_directory=None):
    return pplmeter.compare(make_bigram_model(), candidates, TEXT, out=output_directory)


def get_numbers(rows):
    return [(row.loss, row.reference.loss, row.kl) for row in rows]


def corrupt(path, corruption):
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))


def assert_own_details(rows, expected_rows):
    for row, expected in zip(rows, expected_rows, strict=True):
        np.testing.assert_equal(row.tokens, expected.tokens)
        assert row.passages == expected.passages != []


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    "pattern", ["states/*", "work/reference/*", "work/[0-9a-f]*/*"]
)
def test_a_corrupt_cache_is_recomputed(tmp_path, caplog, pattern, corruption):
    compare(CANDIDATES[0], tmp_path)
    corrupt(path := next(tmp_path.glob(pattern)), corruption)
    assert get_numbers(compare(CANDIDATES, tmp_path)) == get_numbers(
        compare(CANDIDATES)
    )
    assert f"{path} is corrupt" in caplog.text


@pytest.mark.parametrize("pattern", ["states/9*", "work/reference/*"])
def test_a_zeroed_tail_is_found_without_a_checksum(tmp_path, caplog, pattern):
    shutil.copytree(STORAGE_FIXTURES / "format-2/compared", tmp_path / "out")
    corrupt(path := next(tmp_path.glob(f"out/{pattern}")), "zeroed tail")
    model = STORAGE_FIXTURES / "format-1/model"
    text = "한국어와 日本語, and some English as well."
    rows = pplmeter.compare(model, model, text, None, 8, [4, 8], out=tmp_path / "out")
    assert [row.kl for row in rows] == pytest.approx([0, 0], abs=1e-6)
    assert [row.ratio for row in rows] == pytest.approx([1, 1])
    assert f"{path} is corrupt" in caplog.text


@pytest.mark.parametrize("order", [[1], [1, 0]])
def test_rows_keep_their_arrays_when_lines_are_edited(tmp_path, order):
    expected = compare(CANDIDATES[:2], tmp_path)
    lines = (path := tmp_path / "results.jsonl").read_text().splitlines()
    path.write_text("\ufeff" + "\r\n\r\n".join(lines[index] for index in order))
    expected = [expected[index] for index in order]
    assert_own_details(pplmeter.load(tmp_path), expected)
    expected += compare(CANDIDATES[2], tmp_path)
    assert_own_details(pplmeter.load(tmp_path), expected)
    assert np.load(tmp_path / "tokens-0.npz")["kl"][0] == expected[0].tokens["kl"][0]


@pytest.mark.parametrize("name", ["tokens-0.npz", "passages-0.json"])
def test_a_corrupt_detail_file_blocks_no_row(tmp_path, caplog, name):
    expected = compare(CANDIDATES, tmp_path)
    corrupt(tmp_path / name, "truncated")
    rows = pplmeter.load(tmp_path)
    assert rows == expected and f"{name} is corrupt" in caplog.text
    assert_own_details(rows[1:], expected[1:])


def test_a_corrupt_line_blocks_no_other_and_is_backed_up(tmp_path, caplog):
    expected = compare(CANDIDATES, tmp_path)
    corrupt(path := tmp_path / "results.jsonl", "zeroed tail")
    corrupt_data = path.read_bytes()
    assert pplmeter.load(tmp_path) == expected[:2]
    assert "results.jsonl:3 is corrupt" in caplog.text
    compare(CANDIDATES[2], tmp_path)
    assert pplmeter.load(tmp_path) == expected
    assert (tmp_path / "results.jsonl.corrupt").read_bytes() == corrupt_data
