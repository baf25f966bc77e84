"""Checks beyond the contract: optional for a learner, required of the book's file."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan
from random import Random

from .cases import TWO_ROWS, Args, check_against_reference, make_row_cases
from .contract import SIGNATURES
from .findings import CheckError
from .worker_client import WorkerClient

Calls = list[tuple[str, Args]]  # (function name, arguments)


def _make_row_calls(row: list[float], target: int) -> Calls:
    """Return a call of each function that can score `row` against `target`."""
    return [
        (name, args)
        for name in SIGNATURES
        for args in make_row_cases(name, row, target)
    ]


def _check_calls(client: WorkerClient, calls: Calls) -> None:
    # abs_tol covers subnormal floats, which have too few digits for rel_tol.
    for name, args in calls:
        check_against_reference(client, name, [args], rel_tol=1e-12, abs_tol=1e-320)


def check_precision(client: WorkerClient, rng: Random) -> None:
    rows = [[1e16, 1e16], [0.0, -40.0], [0.0, -700.0], [8e307, -8e307], [5e-324, 0.0]]
    for std in (1e-9, 1.0, 30.0, 1e3, 1e300):
        for mean in (0.0, rng.uniform(-1e6, 1e6)):
            rows.append([rng.gauss(mean, std) for _ in range(rng.randint(2, 9))])
    for row in rows:
        argmax = row.index(max(row))
        _check_calls(client, _make_row_calls(row, argmax))
        _check_calls(client, [("cross_entropy", ([row], [argmax]))])
        _check_calls(client, _make_row_calls(row, rng.randrange(len(row))))
    _check_calls(client, [("cross_entropy", ([[0.0, -1e308]] * 2, [1, 1]))])


def check_negative_infinity(client: WorkerClient, rng: Random) -> None:
    row = [-inf, rng.uniform(-5, 5), -inf, rng.uniform(-5, 5)]
    _check_calls(client, _make_row_calls(row, 1) + _make_row_calls(row, 2))


def check_overflow(client: WorkerClient, rng: Random) -> None:
    gaps = (709.0, 710.0, rng.uniform(711, 1e6))
    _check_calls(client, [("perplexity", ([[0.0, -gap]], [1])) for gap in gaps])


def check_ignore_index(client: WorkerClient, rng: Random) -> None:
    targets = [-100, rng.randrange(3)]
    _check_calls(client, [("kept_positions", (targets, -100))])
    _check_calls(client, [("masked_cross_entropy", (TWO_ROWS, targets, -100))])


def _make_target_calls(target: int) -> Calls:
    calls = _make_row_calls(TWO_ROWS[0], target)
    return [(name, args) for name, args in calls if name != "log_softmax"]


# Cause -> the calls that must raise ValueError for it.
INVALID_CALLS: dict[str, Calls] = {
    "empty": _make_row_calls([], 1),
    "nan": _make_row_calls([0.0, 1.0, nan], 1) + _make_row_calls([nan, 1.0], 1),
    "+inf": _make_row_calls([0.0, 1.0, inf], 1),
    "-inf": _make_row_calls([-inf, -inf], 1),
    "target": _make_target_calls(-1) + _make_target_calls(7),
    "rows": [
        ("cross_entropy", (TWO_ROWS, [0, 1, 2])),
        ("perplexity", (TWO_ROWS, [0, 1, 2])),
        ("shifted_loss", (TWO_ROWS, [0, 1, 2])),
        ("unshifted_loss", (TWO_ROWS, [0, 1, 2])),
        ("masked_cross_entropy", (TWO_ROWS, [0, 1, 2], 0)),
    ],
}


def expect_value_error(client: WorkerClient, name: str, args: Args) -> str:
    """Return the message of the ValueError that function `name` raises for `args`.

    Raises CheckError if the call returns, raises another type, or gives no message.
    """
    try:
        actual = client.call_function(name, *args)
    except CheckError as error:
        types, message = map(error.context.get, ("exception_types", "message"))
        if isinstance(types, list) and "ValueError" in types and message:
            return str(message)
        raise
    raise CheckError(
        "mismatch", call=(name, args), expected=ValueError("..."), actual=actual
    )


def check_input_validation(client: WorkerClient, rng: Random) -> None:
    for calls in INVALID_CALLS.values():
        for name, args in calls:
            expect_value_error(client, name, args)


OPTIONAL_CHECKS: dict[str, Callable[[WorkerClient, Random], None]] = {
    "optional.precision": check_precision,
    "optional.negative_infinity": check_negative_infinity,
    "optional.overflow": check_overflow,
    "optional.ignore_index": check_ignore_index,
    "optional.input_validation": check_input_validation,
}
