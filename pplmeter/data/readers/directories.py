"""File discovery in directories and glob patterns, and detection of datasets."""

import glob
import os
import re
from pathlib import Path

from pplmeter.data.readers.formats import get_format_by_suffix
from pplmeter.errors import PplmeterError, format_option

SPLIT_NAMES = "train|training|validation|valid|val|dev|test|testing|eval|evaluation"
METADATA_FILE = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.I)
SYSTEM_FILES = {"thumbs.db", "desktop.ini"}


def expand_pattern(pattern: str) -> list[str]:
    """Return the files that match the glob `pattern`, sorted, without hidden files."""
    paths = [
        path
        for path in sorted(glob.glob(pattern, recursive=True))
        if os.path.isfile(path) and Path(path).name.lower() not in SYSTEM_FILES
    ]
    if any(map(is_table, paths)):  # among text files, a README is data too
        paths = exclude_metadata_files(paths)
    return list(dict.fromkeys(paths))


def list_files(directory: str) -> list[str]:
    return expand_pattern(os.path.join(glob.escape(directory), "**"))


def exclude_metadata_files(paths: list[str]) -> list[str]:
    return [path for path in paths if not METADATA_FILE.fullmatch(Path(path).name)]


def is_table(path: str) -> bool:
    return get_format_by_suffix(path) not in ("text", None)


def is_saved_dataset(directory: str) -> bool:
    """Return whether save_to_disk wrote `directory`, whose index lists its files."""
    names = set(os.listdir(directory))
    return "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names


def has_splits(directory: str) -> bool:
    """Return whether a dataset card, or every file name, splits up `directory`.

    The datasets library assigns any name that contains `test` to the test split, and
    silently omits the other files; but blood-test.txt is not a split.
    """
    card_path = Path(directory, "README.md")
    if card_path.is_file() and re.search(rb"(?m)^configs:", card_path.read_bytes()):
        return True
    paths = exclude_metadata_files(list_files(directory))
    matches = []
    for path in paths:
        boundary = "[^a-z]" if is_table(path) else r"[./\\]"
        pattern = f"(?:^|{boundary})({SPLIT_NAMES})(?:$|{boundary})"
        matches.append(re.search(pattern, os.path.relpath(path, directory).lower()))
    has_multiple_splits = len({match[1] for match in matches if match}) > 1
    if has_multiple_splits and not all(matches) and any(map(is_table, paths)):
        raise PplmeterError(
            f"only some files in {directory} are named as splits; set "
            f"{format_option('split')}, or use a pattern such as 'directory/*.jsonl'"
        )
    return has_multiple_splits and all(matches)
