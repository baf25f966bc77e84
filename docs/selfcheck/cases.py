"""Test inputs for the lab's functions, and comparison with the reference results."""

from __future__ import annotations

import math
from collections.abc import Iterator
from random import Random
from typing import Any

from . import decimal_reference
from .contract import SIGNATURES
from .findings import CheckError
from .worker_client import WorkerClient

Args = tuple[Any, ...]

# exp overflows on the first row and underflows on the second.
EXTREME_ROWS = [[1000.0, 1001.5, 999.0], [-1000.0, -1001.5, -999.0]]
TWO_ROWS = [[1.0, 0.0, 2.0], [0.5, 3.0, 1.0]]

EDGE_CASES: dict[str, list[Args]] = {
    "log_softmax": [([3.5],)],
    "naive_log_softmax": [([0.0, -800.0],), ([0.0, -700.0],), ([2.0, 2.0, 1.0],)],
    "cross_entropy": [([], [])],
    "perplexity": [([], [])],
    "uniform_perplexity": [(1000, 8)],
    "shift_pairs": [(TWO_ROWS[:1], [2])],
    "shifted_loss": [(TWO_ROWS[:1], [2])],
    "kept_positions": [([], 0), ([4, 4], 4), ([3, 0, 3], 9)],
    "masked_cross_entropy": [([], [], 0), (TWO_ROWS, [1, 1], 1), (TWO_ROWS, [0, 1], 2)],
    "bits_per_token": [(0.0,), (800.0,)],
    "nats_per_token": [(0.0,), (800.0,)],
}

# Function name -> (warning key, inputs for which the lab specifies no result).
UNSPECIFIED_CASES: dict[str, tuple[str, list[Args]]] = {
    "naive_log_softmax": ("warning.exp_overflow", [(row,) for row in EXTREME_ROWS]),
    "cross_entropy": ("warning.surplus_rows", [(TWO_ROWS, [2])]),
    "perplexity": ("warning.surplus_rows", [(TWO_ROWS, [2])]),
    "uniform_perplexity": ("warning.small_vocabulary", [(2, 3), (1, 1)]),
}
# A cross_entropy that accepts surplus rows must return 0.0 for these.
EMPTY_TARGET_CASES: list[Args] = [(TWO_ROWS, []), ([[], [math.inf]], [])]


def make_row_cases(name: str, row: list[float], target: int) -> list[Args]:
    """Return a case in which function `name` scores `row` against `target`.

    The list is empty for a function that is not checked on arbitrary logits.
    """
    uniform_row = [0.0] * len(row)
    args_by_name: dict[str, Args] = {
        "log_softmax": (row,),
        "token_loss": (row, target),
        "cross_entropy": ([row, uniform_row], [target, 0]),
        "perplexity": ([row, uniform_row], [target, 0]),
        "shifted_loss": ([row, uniform_row, uniform_row], [0, target, 0]),
        "unshifted_loss": ([row, uniform_row], [target, 0]),
        "masked_cross_entropy": ([row, uniform_row], [target, 0], len(row)),
    }
    return [args_by_name[name]] if name in args_by_name else []


def _iter_sequences(rng: Random, pad_ids: list[int]) -> Iterator[tuple[int, list[int]]]:
    """Yield (vocabulary size, ids), simplest first. The last id is the padding id."""
    for length, vocab_size in (2, 3), (3, 3), (4, 5):
        yield vocab_size, rng.sample(range(vocab_size), length)
    for pad_id in pad_ids:
        repeated, other = rng.sample([i for i in range(1, 5) if i != pad_id], 2)
        max_id = max(pad_id, 4) + 1
        ids = [pad_id, repeated, repeated, pad_id, other, max_id, 0, pad_id, pad_id]
        yield max_id + 1, ids
    ids = [*rng.choices(range(rng.randint(13, 24)), k=30), *pad_ids[:2], 1]
    yield max(ids) + 1, ids


def _sample_args(name: str, rng: Random, vocab_size: int, ids: list[int]) -> Args:
    """Return arguments for `name`, with logits of shape (len(`ids`), `vocab_size`)."""
    rows = [[rng.randint(-20, 20) / 10 for _ in range(vocab_size)] for _ in ids]
    if len(rows) > 4:
        rows[4] = list(rows[1])  # Equal rows can have different targets.
    if name.endswith("log_softmax"):
        return (rows[0],)
    if name.endswith("_per_token"):
        return (round(rng.uniform(0.5, 9), 3),)
    args_by_name: dict[str, Args] = {
        "token_loss": (rows[0], ids[0]),
        "uniform_perplexity": (vocab_size, len(ids)),
        "kept_positions": (ids, ids[-1]),
        "masked_cross_entropy": (rows, ids, ids[-1]),
    }
    return args_by_name.get(name, (rows, ids))


def make_random_cases(name: str, rng: Random, solution_pad_id: int) -> list[Args]:
    """Return well-conditioned random inputs for function `name`.

    Targets repeat, and padding occurs first, last and in between. `solution_pad_id`
    (the file's PAD_ID) occurs too: only a function with a `pad_id` may skip it.
    """
    pad_ids = [0, solution_pad_id]
    if "pad_id" in SIGNATURES[name]:
        # CPython caches integers up to 1024, which hides a comparison with `is`.
        pad_ids.append(rng.randint(1025, 1028))
    return [
        _sample_args(name, rng, vocab_size, ids)
        for vocab_size, ids in _iter_sequences(rng, pad_ids)
    ]


def make_edge_cases(name: str) -> list[Args]:
    """Return the contract's edge cases for function `name`, and a row with ties."""
    rows = [[0.0, -800.0], *EXTREME_ROWS, [2.0, 2.0, 1.0, 1.0]]
    row_cases = [args for row in rows for args in make_row_cases(name, row, 1)]
    return EDGE_CASES.get(name, []) + row_cases


def is_close(
    actual: object, expected: object, rel_tol: float = 1e-9, abs_tol: float = 1e-9
) -> bool:
    """Compare `actual` with `expected` recursively. An int may match a float."""
    if isinstance(expected, (list, tuple)):
        return (
            isinstance(actual, type(expected))
            and len(actual) == len(expected)
            and all(is_close(*pair, rel_tol, abs_tol) for pair in zip(actual, expected))
        )
    if isinstance(expected, float) and isinstance(actual, (int, float)):
        fits_in_float = isinstance(actual, float) or (
            type(actual) is int and abs(actual) < 1e308
        )
        return fits_in_float and math.isclose(
            actual, expected, rel_tol=rel_tol, abs_tol=abs_tol
        )
    return type(actual) is type(expected) and actual == expected


def check_against_reference(
    client: WorkerClient, name: str, cases: list[Args], **tolerances: float
) -> None:
    """Raise CheckError at the first of `cases` where `name` differs from the reference.

    `tolerances` are the `rel_tol` and `abs_tol` of `is_close`.
    """
    for args in cases:
        expected = getattr(decimal_reference, name)(*args)
        try:
            actual = client.call_function(name, *args)
        except CheckError as error:
            error.context["expected"] = expected
            raise
        if not is_close(actual, expected, **tolerances):
            raise CheckError(
                "mismatch", call=(name, args), expected=expected, actual=actual
            )
