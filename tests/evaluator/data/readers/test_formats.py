"""Each file format gives the same rows, or an error that names the cause."""

import bz2
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from helpers.data_files import CSV, JSONL, ROWS, get_document_texts, write_file
from pplmeter import PplmeterError, read

TEXT_VARIANTS = {
    "clean": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize(
    "name, text, rows",
    [
        ("a.txt", "one\n\ntwo\n", ["one\n\ntwo\n"]),
        ("a.csv", CSV, ROWS),
        ("A.CSV", "\n" + CSV.replace("2,007", ",\n\n2,007") + ",\n", ROWS),
        ("a.tsv", "text\tid\nNA\t1\na,b\t2\n", ["NA", "a,b"]),
        ("a.jsonl", "\n" + JSONL + "{}\n\n", ROWS),
    ],
)
def test_newlines_and_bom_do_not_change_rows(tmp_path, variant, name, text, rows):
    assert read(write_file(tmp_path / name, TEXT_VARIANTS[variant](text))).rows == rows


def test_parquet_with_empty_cells(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"body": ["a", None, "", "b"]}), path)
    assert get_document_texts(read(path, "body")) == ["a\n\nb"]
    assert get_document_texts(read(path, "body"), per_document=True) == [
        "a",
        "",
        "",
        "b",
    ]
    with pytest.raises(PplmeterError, match=r"no column 'text'.*\['body'\]"):
        read(path)


def test_per_document_splits_text_into_lines(tmp_path):
    assert get_document_texts(
        read(write_file(tmp_path / "a.txt", "a\n\nb\n")), per_document=True
    ) == ["a", "b"]


@pytest.mark.parametrize(
    "encoding, text",
    [("cp949", "한국어"), ("shift_jis", "日本語"), ("utf-16", "a"), ("utf-16-le", "a")],
)
def test_encoding_option(tmp_path, encoding, text):
    path = write_file(tmp_path / "a.txt", text, encoding)
    with pytest.raises(PplmeterError, match="`encoding`"):
        read(path)
    assert read(path, encoding=encoding).rows == [text]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", "id,body\n1,x\n", r"no column 'text'.*\['id', 'body'\]"),
        ("a.csv", "text,text\na,b\n", "more than one column"),
        ("a.csv", "text\nfine\nhello, world\n", "a.csv:3: 2 cells under 1"),
        ("a.csv", 'text\n"open\nrest\n', "quotation marks"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', r"a.jsonl:2 .*\['body'\]"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "a.jsonl:2 is not JSON Lines"),
        ("a.jsonl", '{"text": ["a"]}\n', "contains list, not text"),
        ("a.json", '[{"text": "a"},]', "not JSON Lines or a JSON array"),
        ("a.csv", "```\ntext\na\n```\n", "code fence"),
        ("a.parquet", "text", "cannot read"),
    ],
)
def test_invalid_tables_are_rejected(tmp_path, name, text, message):
    with pytest.raises(PplmeterError, match=message):
        read(write_file(tmp_path / name, text))


def test_missing_file_is_not_treated_as_hub_id():
    with pytest.raises(PplmeterError, match="No such file"):
        read("notes/absent.txt")


def test_id_and_group_columns_make_rows_documents(tmp_path):
    text = '{"text":"a","n":1.0,"g":" x"}\n{"text":"b","n":0,"g":null}\n'
    path = write_file(tmp_path / "a.jsonl", text)
    corpus = read(path, id_column="n", group_by="G")
    assert [(row.id, row.group) for row in corpus.rows] == [("1", "x"), ("0", "(none)")]
    assert get_document_texts(corpus) == ["a", "b"]
    with pytest.raises(PplmeterError, match="no column 'topic'; set `group_by`"):
        read(path, group_by="topic")


COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def serialize_table(writer):
    buffer = io.BytesIO()
    writer(pyarrow.table({"id": range(4), "text": ROWS}), buffer)
    return buffer.getvalue()


def write_arrow_stream(table, file):
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)


TABLES = {
    "a.jsonl": JSONL.encode(),
    "a.json": json.dumps([{"text": row} for row in ROWS], indent=1).encode(),
    "strings.json": json.dumps(ROWS).encode(),
    "a.csv": CSV.encode(),
    "a.parquet": serialize_table(pyarrow.parquet.write_table),
    "a.feather": serialize_table(pyarrow.feather.write_feather),
    "a.arrow": serialize_table(write_arrow_stream),
}


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("name", TABLES)
def test_every_format_with_every_compression(tmp_path, set_stdin, name, compression):
    data, path = COMPRESSORS[compression](TABLES[name]), tmp_path / (name + compression)
    path.write_bytes(data)
    assert read(path).rows == ROWS
    format = "json" if name == "strings.json" else None
    assert read(set_stdin(data), "text", format=format).rows == ROWS
    if compression:
        path.write_bytes(data[:-9])
        with pytest.raises(PplmeterError, match="cannot read"):
            read(path)


@pytest.mark.parametrize(
    "name, text, format",
    [("a.jsonl.txt", JSONL, "jsonl"), ("-", JSONL, "jsonl"), ("-", CSV, "csv")],
)
def test_table_without_table_suffix_is_ambiguous(
    tmp_path, set_stdin, name, text, format
):
    def make_input():
        return (
            set_stdin(text.encode())
            if name == "-"
            else write_file(tmp_path / name, text)
        )

    with pytest.raises(PplmeterError, match=f"ambiguous.*format='{format}'"):
        read(make_input())
    assert (
        read(make_input(), "text").rows
        == read(make_input(), format=format).rows
        == ROWS
    )
    assert read(make_input(), format="text").rows == [text]


@pytest.mark.parametrize("text", ["Text\nmore", "Hello, text, and all\n", "{a}", "[1]"])
def test_prose_is_not_detected_as_table(tmp_path, set_stdin, text):
    assert read(write_file(tmp_path / "a.txt", text)).rows == [text]
    with pytest.raises(PplmeterError, match="column='body' does not apply"):
        read(set_stdin(text.encode()), "body")


def test_column_as_positional_placeholder(tmp_path):
    assert read(
        write_file(tmp_path / "a.txt", "한", "cp949"), "text", "cp949"
    ).rows == ["한"]


@pytest.mark.parametrize(
    "name, start, message",
    [
        ("a.pdf", b"%PDF-1.7\n\xe2", "PDF"),
        ("a.txt", b"%PDF-1.7\n", "PDF"),
        ("a.docx", b"PK\3\4", r"Word document \(.docx\)"),
        ("a.XLSX", b"PK\3\4", "Excel workbook.*CSV"),
        ("a.csv", b"PK\3\4", "Office file"),
        ("a", b"{\\rtf1\\ansi hello}", "RTF"),
    ],
)
def test_unsupported_formats_are_named(tmp_path, name, start, message):
    (tmp_path / name).write_bytes(start)
    with pytest.raises(PplmeterError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("suffix", [".doc", ".tab", ".pages", ".json.txt", ".csv.txt"])
@pytest.mark.parametrize("text", ["Dear all,\nthe ferry, at nine.\n", "[1] \t한국어\n"])
def test_prose_with_misleading_suffix_is_text(tmp_path, suffix, text):
    assert read(write_file(tmp_path / f"a{suffix}", text)).rows == [text]


def test_content_that_matches_its_suffix_is_not_prose(tmp_path):
    assert read(write_file(tmp_path / "a.tab", "id\ttext\n1\ta\n")).rows == ["a"]
    for name, text, message in [
        ("b.tab", "id\tbody\n1\ta\n", "no column 'text'"),
        ("a.json.txt", '["a", "b"]', "ambiguous"),
        ("a.csv.txt", "id,body\n1,a\n", "ambiguous"),
        ("a.doc", "<html><p>a", "Word document"),
        ("a.hwp", "HWP Document\0\1", "Hangul document"),
    ]:
        with pytest.raises(PplmeterError, match=message):
            read(write_file(tmp_path / name, text))
