"""tokens-K.npz and passages-K.json: the per-token arrays and passages of each row.

K is normally the row's line. Users may delete or reorder lines, so a row finds its
files by their key instead: the count and the mean of the losses in them.
"""

import io
import json
import math
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from pplmeter.errors import format_error, warn, wrap_errors
from pplmeter.results import (
    Comparison,
    Passage,
    Result,
    ResultRow,
    from_json_value,
    to_json_value,
)
from pplmeter.storage.atomic_write import write_atomically

KEY_TOLERANCE = 1e-12  # relative; the mean may have been summed in another order


def get_paths(directory: Path, suffix: int | str) -> tuple[Path, Path]:
    return directory / f"tokens-{suffix}.npz", directory / f"passages-{suffix}.json"


@contextmanager
def skip_if_corrupt(path: Path) -> Iterator[None]:
    """Turn any failure to read `path` into a warning, so that other files load."""
    try:
        yield
    except Exception as error:  # NumPy, zipfile and json each raise their own
        warn(f"{path} is corrupt, so skipped: {format_error(error)}")


def find_details(directory: Path, rows: Sequence[ResultRow]) -> list[str | None]:
    """Return the K of the files of each of `rows` in `directory`, if it has any."""

    @cache
    def read_key(suffix: str) -> tuple[int, bool, float] | None:
        path = get_paths(directory, suffix)[0]
        with skip_if_corrupt(path), np.load(path, allow_pickle=False) as file:
            losses = file["loss"].astype(np.float64)
            mean = np.average(losses, weights=file.get("weight"))
            return len(losses), "reference_loss" in file, float(mean)
        return None

    def is_match(suffix: str, row: Result) -> bool:
        is_paired = isinstance(row, Comparison) and row.ratio is not None
        if not (key := read_key(suffix)) or key[:2] != (row.tokens_scored, is_paired):
            return False
        return math.isclose(key[2], row.loss, rel_tol=KEY_TOLERANCE)

    paths = sorted(directory.glob("tokens-*.npz"))
    unclaimed = [path.stem.removeprefix("tokens-") for path in paths]
    suffixes: list[str | None] = []
    for index, row in enumerate(rows):
        own_first = sorted(unclaimed, key=lambda suffix: suffix != str(index))
        matches = (s for s in own_first if isinstance(row, Result) and is_match(s, row))
        suffixes.append(suffix := next(matches, None))
        if suffix is not None:
            unclaimed.remove(suffix)
    return suffixes


def attach_details(directory: Path, rows: list[ResultRow]) -> list[ResultRow]:
    """Return `rows` with the arrays and passages that `directory` has for them."""
    complete_rows = []
    for row, suffix in zip(rows, find_details(directory, rows), strict=True):
        if isinstance(row, Result) and suffix is not None:
            arrays_path, passages_path = get_paths(directory, suffix)
            with skip_if_corrupt(arrays_path), np.load(arrays_path) as file:
                row = replace(row, tokens=dict(file))
            if passages_path.exists():
                with skip_if_corrupt(passages_path):
                    value = json.loads(passages_path.read_bytes())
                    row = replace(row, passages=from_json_value(list[Passage], value))
        complete_rows.append(row)
    return complete_rows


def renumber_details(directory: Path, results: Sequence[Result]) -> None:
    """Rename the files of each of `results` in `directory` after its index."""

    def rename(source: int | str, target: int | str) -> None:
        for old_path, new_path in zip(
            get_paths(directory, source), get_paths(directory, target), strict=True
        ):
            if old_path.exists():
                old_path.replace(new_path)
            else:
                new_path.unlink(missing_ok=True)

    # In two steps, since a target may be another row's source. Any name is found.
    moves = [
        (suffix, uuid.uuid4().hex, index)
        for index, suffix in enumerate(find_details(directory, results))
        if suffix not in (None, str(index))
    ]
    with wrap_errors(f"cannot rename the token arrays in {directory}"):
        for suffix, temporary_suffix, _ in moves:
            rename(str(suffix), temporary_suffix)
        for _, temporary_suffix, index in moves:
            rename(temporary_suffix, index)


def write_details(directory: Path, index: int, result: Result) -> None:
    """Write the arrays and passages of `result` for line `index` in `directory`."""
    arrays_path, passages_path = get_paths(directory, index)
    arrays = io.BytesIO()
    np.savez(arrays, allow_pickle=False, **result.tokens)
    write_atomically(arrays_path, arrays.getvalue())
    write_atomically(passages_path, json.dumps(to_json_value(result.passages)).encode())
