"""read(): a named corpus, a file, a directory, a glob pattern or a Hub dataset."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from typing import Any

from pplmeter.data import wikitext
from pplmeter.data.corpus import Corpus, CorpusType
from pplmeter.data.readers import directories, hub
from pplmeter.data.readers.formats import (
    FILE_FORMATS,
    detect_format,
    get_format_by_suffix,
)
from pplmeter.data.readers.input_file import InputFile
from pplmeter.data.records import (
    ColumnSelection,
    RawRecord,
    Record,
    Row,
    parse_records,
)
from pplmeter.errors import PplmeterError, format_option, wrap_errors
from pplmeter.options import check_choice

WIKITEXT_DATASET, WIKITEXT2_CONFIG = "Salesforce/wikitext", "wikitext-2-raw-v1"
C4_DATASET, C4_FILE = "allenai/c4", "en/c4-validation.00000-of-00008.json.gz"
C4_ROW_COUNT, C4_WINDOW_COUNT = 1100, 256
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of read() other than `data`."""

    columns: ColumnSelection
    encoding: str
    format: str | None
    config: str | None
    split: str | None

    def check_no_dataset_options(self, name: str) -> None:
        """Raise if `config` or `split` is set for `name`, which is not a dataset."""
        if self.config or self.split:
            raise PplmeterError(
                f"{format_option('config')} and {format_option('split')} apply only "
                f"to datasets, not to {name}"
            )


def read(
    data: str | os.PathLike[str] = "wikitext2",
    column: str | int | None = None,
    encoding: str = "utf-8",
    config: str | None = None,
    split: str | None = None,
    *,
    format: str | None = None,
    prompt_column: str | int | None = None,
    group_by: str | int | None = None,
    id_column: str | int | None = None,
) -> Corpus:
    """Read a corpus for score() or compare(), as --data does.

    Only the first rows of a large corpus are read now; a run reads the rest on demand.

    Args:
        data: "wikitext2", "c4", a file, a directory, a glob pattern, "-" for standard
            input, or a Hub dataset id with an optional @revision.
        column: The column of texts or chats to score. In a CSV or TSV file with no
            header, columns are given by number, from 1.
        encoding: The encoding of text, CSV and JSON files.
        config: The dataset's configuration.
        split: The dataset's split, "test" by default.
        format: A key of FILE_FORMATS, which overrides format detection.
        prompt_column: A column that precedes `column` as unscored context.
        group_by: A column for each of whose values a result is added.
        id_column: A column that identifies each row in the results.
    """
    if format is not None:
        check_choice("format", format, FILE_FORMATS)
    names = column, prompt_column, id_column, group_by
    columns = ColumnSelection(*(None if name is None else str(name) for name in names))
    options = ReadOptions(columns, encoding, format, config, split)
    name = os.fspath(data)
    corpus_name, _, path = name.partition(":")
    if corpus_name not in NAMED_CORPORA or os.path.isfile(name) and name != "wikitext2":
        return read_path_or_dataset(os.path.expanduser(name), options)
    options.check_no_dataset_options(name)
    if columns.specified not in ({}, {"column": "text"}):
        raise PplmeterError(
            f"{corpus_name} has no columns to select; set {format_option('data')} to "
            "your own table"
        )
    options = replace(options, columns=ColumnSelection())
    local_copy = format_option("data", f"{corpus_name}:PATH")
    with wrap_errors(f"cannot download {corpus_name} (for a local copy, {local_copy})"):
        corpus = NAMED_CORPORA[corpus_name](os.path.expanduser(path), options)
    return replace(corpus, name=name)


def find_child_path(path: str, *names: str) -> str:
    """Return the first of `names` that exists in the directory `path`, else `path`."""
    child_paths = (os.path.join(path, name) for name in names)
    return next(filter(os.path.exists, child_paths), path)


def read_wikitext2(path: str, options: ReadOptions) -> Corpus:
    """Read WikiText-2's test split from `path`, or from the Hub if `path` is empty."""
    if not path:
        return read_dataset(WIKITEXT_DATASET, replace(options, config=WIKITEXT2_CONFIG))
    data_path = find_child_path(path, WIKITEXT2_CONFIG, "wiki.test.raw")
    corpus = read_path_or_dataset(data_path, options)
    rows = [str(row.content if isinstance(row, Record) else row) for row in corpus.rows]
    if corpus.type in ("text", "files"):
        rows = wikitext.split_rows("".join(rows))
    return Corpus(path, "wikitext", rows)


def read_c4(path: str, options: ReadOptions) -> Corpus:
    """Read the text of get_c4_new in GPTQ's datautils.py, from `path` or the Hub."""
    if path := path or (C4_DATASET if os.path.isdir(C4_DATASET) else ""):
        path = find_child_path(path, C4_FILE, os.path.basename(C4_FILE))
        if os.path.isdir(path):
            raise PplmeterError(f"{path} has no {C4_FILE}")
    url = f"hf://datasets/{C4_DATASET}@main/{C4_FILE}"
    file = InputFile(path or hub.download_file(url), options.encoding)
    columns = ColumnSelection("text")
    file_format = FILE_FORMATS[detect_format(file, columns, options.format)]
    rows = islice(parse_records(file_format.read(file, columns)), C4_ROW_COUNT)
    return Corpus(path, "text", [" ".join(map(str, rows))], max_windows=C4_WINDOW_COUNT)


NAMED_CORPORA: dict[str, Callable[[str, ReadOptions], Corpus]] = {
    "wikitext2": read_wikitext2,
    "c4": read_c4,
}


def read_path_or_dataset(name: str, options: ReadOptions) -> Corpus:
    """Read `name`. It is a Hub id only if no path exists and it has no data suffix."""
    exists = os.path.exists(name) or name == "-"
    is_directory, is_dataset = os.path.isdir(name), options.config or options.split
    if not exists and re.fullmatch(r"(Salesforce/)?wikitext[\w-]*", name, re.I):
        if not (options.config and name.endswith("wikitext")):
            raise PplmeterError(
                f"there is no file {name}; for WikiText-2 use "
                f"{format_option('data', 'wikitext2')}, and for another version "
                f"{format_option('data', WIKITEXT_DATASET)} with "
                f"{format_option('config')}"
            )
        name = WIKITEXT_DATASET
    is_hub_id = HUB_ID.fullmatch(name)
    with wrap_errors(f"cannot read {name}"):
        if is_directory and directories.is_saved_dataset(name):
            return read_dataset(
                name, options, hub.load_saved_split(name, options.split)
            )
        if is_directory and (is_dataset or directories.has_splits(name)):
            return read_dataset(name, options)
        if is_hub_id and not exists and not get_format_by_suffix(name):
            return read_dataset(name, options)
        options.check_no_dataset_options(name)
        if is_directory:
            return read_files(name, directories.list_files(name), options)
        if not exists and re.search(r"[*?[]", name):
            return read_files(name, directories.expand_pattern(name), options)
        return read_file(InputFile(name, options.encoding), options)


def read_dataset(name: str, options: ReadOptions, dataset: Any = None) -> Corpus:
    """Read one split of the dataset `name`, which `dataset` is if it is not None."""
    columns = options.columns
    if dataset is None:
        dataset = hub.resolve_split(name, options.config, options.split or "test")
    if isinstance(dataset, list):
        corpus = read_files(name, dataset, options)
    else:
        corpus = Corpus.from_source(
            name,
            "table",
            lambda: parse_records(hub.iter_dataset_records(dataset, columns, name)),
        )
    repo_id = name.partition("@")[0]
    is_wikitext = repo_id == WIKITEXT_DATASET and columns.specified.keys() <= {"column"}
    return replace(corpus, type="wikitext") if is_wikitext else corpus


def read_file(file: InputFile, options: ReadOptions) -> Corpus:
    format_name = detect_format(file, options.columns, options.format)
    if format_name == "text":
        return Corpus.from_source(file.name, "text", file.iter_text, file.count_bytes)
    file_format = FILE_FORMATS[format_name]
    return Corpus.from_source(
        file.name,
        "table",
        lambda: parse_records(file_format.read(file, options.columns)),
        None if file_format.is_columnar else file.count_bytes,
    )


def read_files(name: str, locations: list[str], options: ReadOptions) -> Corpus:
    """Read text files as one document each, or table files as one table.

    `locations` are paths or hf:// URLs. A URL is downloaded when it is first read.
    """
    if not locations:
        raise PplmeterError(f"there are no files in {name}")
    local_paths = {
        path: os.path.abspath(path) for path in locations if "://" not in path
    }
    root_directory = os.path.commonpath(
        [os.path.dirname(os.path.abspath(location)) for location in locations]
    )

    @cache
    def open_file(location: str) -> tuple[InputFile, str]:
        path = local_paths.get(location) or hub.download_file(location)
        file = InputFile(path, options.encoding, location)
        return file, detect_format(file, options.columns, options.format)

    is_text = open_file(locations[0])[1] == "text"

    def iter_records(location: str) -> Iterator[RawRecord]:
        file, format_name = open_file(location)
        if (format_name == "text") != is_text:
            raise PplmeterError(
                f"{name} contains both texts and tables ({locations[0]}, {location}); "
                "select one type with a pattern such as 'directory/*.txt'"
            )
        return FILE_FORMATS[format_name].read(file, options.columns)

    def iter_rows() -> Iterator[Row]:
        if not is_text:
            return parse_records(chain.from_iterable(map(iter_records, locations)))
        return (
            Record(
                record.cells["column"],
                id=os.path.relpath(local_paths[location], root_directory),
            )
            for location in locations
            for record in iter_records(location)
        )

    def count_bytes() -> int:
        return sum(
            file.count_bytes()
            for file, format_name in map(open_file, local_paths)
            if not FILE_FORMATS[format_name].is_columnar
        )

    corpus_type: CorpusType = "files" if is_text else "table"
    return Corpus.from_source(name, corpus_type, iter_rows, count_bytes)
