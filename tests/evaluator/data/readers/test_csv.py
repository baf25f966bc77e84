"""CSV and TSV dialects."""

import csv
import gzip

import pytest

from helpers.data_files import ROWS, write_file
from pplmeter import PplmeterError, read
from pplmeter.data import limits


def test_empty_cell_keeps_its_index(tmp_path):
    assert read(write_file(tmp_path / "a.csv", 'text\nA\n""\n\nB\n')).rows == [
        "A",
        "",
        "B",
    ]


def test_cell_above_default_field_size_limit(tmp_path):
    assert read(write_file(tmp_path / "a.csv", "text\n" + "x" * 10**6)).rows == [
        "x" * 10**6
    ]


@pytest.mark.parametrize(
    "text",
    [
        'id;text\n1;a, b\n2;"c;d"\n',
        'sep=;\nid;text\n1;a, b\n2;"c;d"\n',
        "sep=|\ntext\na, b\nc;d\n",
        "id\ttext\n1\ta, b\n2\tc;d\n",
        'Survey\n\nid,text\n1,"a, b"\n2,c;d\n',
        'Survey,,\nDate,today,\nid,text,kind\n1,"a, b",x\n2,c;d,y\n',
        'Survey\ntext\n"a, b"\nc;d\n',
        '# Exported today\n# by us\ntext\n"a, b"\nc;d\n',
        'ID,Text\n1,"a, b"\n2,c;d\n',
        'id, text\n1, "a, b"\n2, c;d\n',
        ' text ,id,\n"a, b",1,\nc;d,2,\n,,\n',
    ],
)
def test_spreadsheet_csv_dialects(tmp_path, text):
    assert read(write_file(tmp_path / "a.csv", text)).rows == ["a, b", "c;d"]


def test_data_cell_is_not_mistaken_for_header(tmp_path):
    with pytest.raises(PplmeterError, match=r"no column 'text'.*\['body', 'kind'\]"):
        read(write_file(tmp_path / "a.csv", "body;kind\na;text\nb;code\n"))


@pytest.mark.parametrize(
    "rows",
    [
        ['"Open', "middle", 'close"'],
        ['"Hello," she said.', 'a 5" disk', '"All, of it"'],
        ['"Hello."', "plain"],
        ['"never closed', "plain"],
    ],
)
@pytest.mark.parametrize("line", ["{}\t1\n", "1\t{}\n"])
def test_literal_quotes_in_tsv(tmp_path, rows, line):
    text = "".join(map(line.format, ["text", *rows]))
    assert read(write_file(tmp_path / "a.tsv", text)).rows == rows


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("rows", [ROWS, ['"Hi," she said.', "b"], ["a\tb", "c"]])
def test_quoted_tsv(tmp_path, rows, quoting):
    with open(tmp_path / "a.tsv", "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", quoting=quoting)
        writer.writerows([["id", "text"], *enumerate(rows)])
    assert read(tmp_path / "a.tsv").rows == rows


def test_ambiguous_single_column_tsv(tmp_path):
    path = write_file(tmp_path / "a.tsv", 'text\n"a, b\nc"\nd, e\n')
    with pytest.raises(PplmeterError, match="closes on a later line.*format='csv'"):
        read(path)
    assert read(path, format="csv").rows == ["a, b\nc", "d, e"]


def test_field_size_limit_is_restored(tmp_path):
    previous_limit = csv.field_size_limit(100)
    try:
        path = write_file(tmp_path / "a.csv", "text\n" + "x" * 1000)
        assert read(path).rows == ["x" * 1000]
        assert csv.field_size_limit() == 100
    finally:
        csv.field_size_limit(previous_limit)


@pytest.mark.parametrize(
    "name, text, column",
    [
        ("a.csv", '2,"a, b"\n1,text\n', 2),
        ("a.csv", "a, b;1\ntext;2\n", "1"),
        ("a.csv", '"a, b"\n\ntext\n', "1"),
        ("a.tsv", "1\ta, b\n2\ttext\n", "2"),
        ("pandas.csv", ',0,1\n0,x,"a, b"\n1,y,text\n', "1"),
        ("years.csv", 'id,2024\n1,"a, b"\n2,text\n', "2024"),
    ],
)
def test_column_by_number(tmp_path, name, text, column):
    assert read(write_file(tmp_path / name, text), column).rows == ["a, b", "text"]


def test_headerless_labels_and_errors(tmp_path):
    path = write_file(tmp_path / "a.csv", "ko,q,a\nja,r,b\n")
    rows = read(path, 3, prompt_column=2, group_by=1).rows
    assert rows == [("a", "q", None, "ko"), ("b", "r", None, "ja")]
    with pytest.raises(PplmeterError, match="column number, from 1"):
        read(path)
    for column in 0, 4:
        with pytest.raises(PplmeterError, match=r"one of \['1', '2', '3'\]"):
            read(path, column)


@pytest.mark.parametrize(
    "name, start, blank",
    [("a.csv", "text\na\n", "\n"), ("a.csv", "", ",,\n"), ("a.jsonl", "", "{}\n\n")],
)
def test_mostly_blank_table_is_rejected_early(
    tmp_path, monkeypatch, name, start, blank
):
    monkeypatch.setattr(limits, "MAX_BLANK_ROWS", 1000)
    path = tmp_path / f"{name}.gz"
    # The invalid last byte would give another error, if it were reached.
    path.write_bytes(gzip.compress((start + blank * 10**6).encode() + b"\xff"))
    with pytest.raises(PplmeterError, match=r"more than 1,0\d\d blank rows"):
        read(path)


def test_blank_lines_between_rows_are_not_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BLANK_ROWS", 10)
    path = write_file(tmp_path / "a.csv", "text\n" + "a\n\n\n" * 100)
    assert read(path).rows == ["a"] * 100
