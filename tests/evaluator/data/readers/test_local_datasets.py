"""Datasets in local directories."""

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from helpers.data_files import ROWS, get_document_texts, write_file
from pplmeter import PplmeterError, read


def test_saved_dataset_ignores_map_cache_files(tmp_path):
    import datasets

    table = datasets.Dataset.from_dict({"text": ROWS, "category": list("abab")})
    table = table.class_encode_column("category")
    table.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=table.select([0]), test=table).save_to_disk(
        tmp_path / "two"
    )
    for name in "one", "two":
        datasets.load_from_disk(tmp_path / name).map(lambda row: {"text": "mapped"})
        assert list((tmp_path / name).rglob("cache-*"))
        assert read(tmp_path / name).rows == ROWS
    assert read(tmp_path / "two", split="train").rows == ROWS[:1]
    assert [r.group for r in read(tmp_path / "one", group_by="category").rows] == list(
        "abab"
    )


def test_wikitext_in_hub_layout(tmp_path, monkeypatch, offline_datasets):
    rows = ["", " = A = \n", "", " a @-@ b . \n", " = = C = = \n", "", " = B = \n", ""]
    dataset_directory = tmp_path / "Salesforce" / "wikitext"
    write_file(
        dataset_directory / "README.md",
        "---\nconfigs:\n- config_name: wikitext-2-raw-v1\n  data_files:\n"
        "  - split: test\n    path: test.parquet\n---\n",
    )
    pyarrow.parquet.write_table(
        pyarrow.table({"text": rows}), dataset_directory / "test.parquet"
    )
    monkeypatch.chdir(tmp_path)
    raw = " \n = A = \n \n a @-@ b . \n = = C = = \n \n = B = \n \n"
    for corpus in (
        read(),
        read(f"wikitext2:{write_file(tmp_path / 'wiki.test.raw', raw)}"),
    ):
        assert get_document_texts(corpus) == ["\n\n".join(rows)]
        assert get_document_texts(corpus, "llama-cpp") == [raw[:-1]]
        assert get_document_texts(corpus, "lm-eval") == [
            " = A =\n\na-b.\n== C ==\n",
            " = B =\n\n",
        ]
    sliced = read("Salesforce/wikitext", config="wikitext-2-raw-v1", split="test[:4]")
    assert get_document_texts(sliced) == ["\n\n".join(rows[:4])]
    by_id = read("Salesforce/wikitext", config="wikitext-2-raw-v1")
    by_short_name = read("wikitext", config="wikitext-2-raw-v1")
    for corpus in (
        by_id,
        by_short_name,
        read(dataset_directory / "test.parquet"),
        read(f"wikitext2:{dataset_directory}"),
    ):
        assert get_document_texts(corpus) == ["\n\n".join(rows)]
        assert get_document_texts(corpus, "llama-cpp") == [raw[:-1]]
    with pytest.raises(PplmeterError, match="train.*test"):
        read("Salesforce/wikitext", split="train")


@pytest.mark.parametrize("rows", [["NA", "x"], ["007", "1"]])
def test_csv_dataset_cells_stay_strings(tmp_path, offline_datasets, rows):
    write_file(tmp_path / "set" / "test.csv", "\n".join(["text", *rows]))
    assert read(tmp_path / "set").rows == rows
