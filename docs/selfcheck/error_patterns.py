"""Classify a wrong function by comparing its results with simulated errors.

Each lab function is modeled as a pipeline of stages, and each stage has one correct
variant and some erroneous ones. All combinations are tried, fewest errors first.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from math import exp, log, log2, log10
from typing import Any

from .cases import Args, is_close, make_row_cases
from .decimal_reference import Ids, Row, Rows, kept_positions
from .findings import CheckError
from .worker_client import WorkerClient

LN2 = log(2)
REL_TOL = 1e-3  # tolerates a small epsilon added inside a logarithm
Variant = Callable[..., Any]
# (space-separated error patterns, variant); the correct variant is first.
Stage = list[tuple[str, Variant]]


def _compute_mean(values: Row) -> float:
    return sum(values) / len(values)


def _compute_mean_exp(losses: Row) -> float:
    return _compute_mean([exp(loss) for loss in losses])


def _log_softmax(
    row: Row,
    log_fn: Callable[[float], float] = log,
    exp_fn: Callable[[float], float] = exp,
) -> list[float]:
    maximum = max(row)
    shifted = [logit - maximum for logit in row]
    logsumexp = log_fn(sum(map(exp_fn, shifted)))
    return [logit - logsumexp for logit in shifted]


def _exp2(x: float) -> float:
    return exp(x * LN2)


LOG_SOFTMAX: Stage = [
    ("", _log_softmax),
    ("base_mismatch", lambda row: [x / LN2 for x in _log_softmax(row)]),
    ("base_mismatch", lambda row: _log_softmax(row, log_fn=log2)),
    ("base_mismatch", lambda row: _log_softmax(row, exp_fn=_exp2)),
    ("base_mismatch", lambda row: _log_softmax(row, log2, _exp2)),
]
SIGN: Stage = [("", lambda x: x), ("sign_flip", lambda x: -x)]
# A reduction takes the unmasked losses and `count`, the number of all targets.
MEAN: Stage = [
    ("", lambda losses, count: _compute_mean(losses)),
    ("sum_reduction", lambda losses, count: sum(losses)),
    ("denominator_unmasked", lambda losses, count: sum(losses) / count),
    ("exp_per_position", lambda losses, count: log(_compute_mean_exp(losses))),
    ("exp_per_position", lambda losses, count: _compute_mean_exp(losses)),
]
EXP_MEAN: Stage = [
    ("", lambda losses, count: exp(_compute_mean(losses))),
    ("base_mismatch", lambda losses, count: _exp2(_compute_mean(losses))),
    ("sum_reduction", lambda losses, count: exp(sum(losses))),
    ("sum_reduction", lambda losses, count: exp(sum(losses)) / count),
    ("exp_per_position", lambda losses, count: _compute_mean_exp(losses)),
    (
        "exp_per_position",
        lambda losses, count: 1 / _compute_mean_exp([-x for x in losses]),
    ),
    ("exp_per_position", lambda losses, count: [exp(x) for x in losses]),
    ("exp_per_position sum_reduction", lambda losses, count: sum(map(exp, losses))),
    (
        "exp_per_position base_mismatch",
        lambda losses, count: _compute_mean([_exp2(x) for x in losses]),
    ),
    ("sum_reduction base_mismatch", lambda losses, count: _exp2(sum(losses))),
]
# An input stage maps a function's arguments to (rows, targets).
IDENTITY: Stage = [("", lambda rows, ids: (rows, ids))]
UNIFORM: Stage = [
    ("", lambda vocab_size, length: ([[0.0] * vocab_size] * length, [0] * length))
]
SHIFT: Stage = [
    ("", lambda rows, ids: (rows[:-1], ids[1:])),
    ("backward_shift", lambda rows, ids: (rows[1:], ids[:-1])),
    ("backward_shift", lambda rows, ids: (rows[1:], ids)),
    ("backward_shift", lambda rows, ids: (rows, ids[-1:] + ids[:-1])),
    ("backward_shift", lambda rows, ids: (rows[:-1], ids[-1:] + ids[:-2])),
    ("backward_shift", lambda rows, ids: (rows, [0, *ids[:-1]])),
]


def _mask_padding(rows: Rows, targets: Ids, pad_id: int) -> tuple[Rows, Ids]:
    """Drop the `rows` whose target is `pad_id`, and move those `targets` to the end.

    zip then omits them, while len(targets) still counts them.
    """
    unmasked_rows = [rows[index] for index in kept_positions(targets, pad_id)]
    return unmasked_rows, sorted(targets, key=lambda target: target == pad_id)


MASK: Stage = [
    ("", _mask_padding),
    ("denominator_unmasked", lambda rows, ids, pad_id: (rows, ids)),
]
TO_BITS: Stage = [
    ("", lambda x: x / LN2),
    ("base_mismatch", lambda x: x * LN2),
    ("base_mismatch", lambda x: x),
    ("base_mismatch", lambda x: x / log10(2)),
    ("base_mismatch", log2),
    ("base_mismatch", _exp2),
]
TO_NATS: Stage = [
    ("", lambda x: x * LN2),
    ("base_mismatch", lambda x: x / LN2),
    ("base_mismatch", lambda x: x),
    ("base_mismatch", lambda x: x * log10(2)),
    ("base_mismatch", log),
    ("base_mismatch", _exp2),
]


def _simulate_log_softmax(args: Args, log_softmax: Variant, sign: Variant) -> object:
    return [sign(log_prob) for log_prob in log_softmax(*args)]


def _simulate_token_loss(args: Args, log_softmax: Variant, sign: Variant) -> object:
    logits, target = args
    return sign(-log_softmax(logits)[target])


def _simulate_reduction(
    args: Args, prepare: Variant, log_softmax: Variant, sign: Variant, reduce: Variant
) -> object:
    rows, targets = prepare(*args)
    losses = [
        _simulate_token_loss(pair, log_softmax, sign) for pair in zip(rows, targets)
    ]
    return reduce(losses, len(targets))


def _simulate_conversion(args: Args, convert: Variant, sign: Variant) -> object:
    return sign(convert(*args))


# Function name -> (simulator, stages). A simulator takes one variant of each stage.
PIPELINES: dict[str, tuple[Callable[..., object], list[Stage]]] = {
    "log_softmax": (_simulate_log_softmax, [LOG_SOFTMAX, SIGN]),
    "naive_log_softmax": (_simulate_log_softmax, [LOG_SOFTMAX, SIGN]),
    "token_loss": (_simulate_token_loss, [LOG_SOFTMAX, SIGN]),
    "cross_entropy": (_simulate_reduction, [IDENTITY, LOG_SOFTMAX, SIGN, MEAN]),
    "perplexity": (_simulate_reduction, [IDENTITY, LOG_SOFTMAX, SIGN, EXP_MEAN]),
    "uniform_perplexity": (_simulate_reduction, [UNIFORM, LOG_SOFTMAX, SIGN, EXP_MEAN]),
    "shift_pairs": (lambda args, shift: shift(*args), [SHIFT]),
    "shifted_loss": (_simulate_reduction, [SHIFT, LOG_SOFTMAX, SIGN, MEAN]),
    "unshifted_loss": (_simulate_reduction, [IDENTITY, LOG_SOFTMAX, SIGN, MEAN]),
    "masked_cross_entropy": (_simulate_reduction, [MASK, LOG_SOFTMAX, SIGN, MEAN]),
    "bits_per_token": (_simulate_conversion, [TO_BITS, SIGN]),
    "nats_per_token": (_simulate_conversion, [TO_NATS, SIGN]),
}


def _capture_result(client: WorkerClient, name: str, args: Args) -> object:
    """Return the result of function `name` for `args`, or its exception's text."""
    try:
        return client.call_function(name, *args)
    except CheckError as error:
        return error.context.get("error")


def _predict_result(name: str, variants: list[Variant], args: Args) -> object:
    """Simulate function `name` with `variants` on `args`; return None if it raises."""
    simulate, _ = PIPELINES[name]
    try:
        return simulate(args, *variants)
    except (ArithmeticError, IndexError, ValueError):
        return None


def _has_underflow(client: WorkerClient, name: str, variants: list[Variant]) -> bool:
    """Return whether the result of `name` saturates once exp(-gap) underflows to 0."""
    gaps = (3.0, 800.0, 900.0)
    cases = [args for gap in gaps for args in make_row_cases(name, [0.0, -gap], 1)]
    if not cases:
        return False
    actual = [_capture_result(client, name, args) for args in cases]
    expected = [_predict_result(name, variants, args) for args in cases]
    is_saturated = actual[1] == actual[2] and expected[1] != expected[2]
    return is_close(actual[0], expected[0], REL_TOL) and is_saturated


def _list_hypotheses(
    name: str, pad_id: object
) -> list[tuple[list[str], list[Variant]]]:
    """Return (error patterns, variants) for every combination, fewest patterns first.

    `pad_id` is the file's PAD_ID, with which a backward shift may fill position 0.
    """
    shift = list(SHIFT)
    if isinstance(pad_id, int):
        shift.append(("backward_shift", lambda rows, ids: (rows, [pad_id, *ids[:-1]])))
    _, stages = PIPELINES[name]
    hypotheses = []
    for combination in product(
        *(shift if stage is SHIFT else stage for stage in stages)
    ):
        patterns = {pattern for label, _ in combination for pattern in label.split()}
        hypotheses.append((sorted(patterns), [variant for _, variant in combination]))
    return sorted(hypotheses, key=lambda hypothesis: len(hypothesis[0]))


def detect_error_patterns(
    client: WorkerClient, name: str, cases: list[Args]
) -> list[str]:
    """Return the keys of the patterns that reproduce `name` on all `cases`, if any."""
    results = [_capture_result(client, name, args) for args in cases]
    if name not in PIPELINES or None in results:
        return []
    for patterns, variants in _list_hypotheses(name, client.get_value("PAD_ID")):
        predictions = (_predict_result(name, variants, args) for args in cases)
        if all(is_close(*pair, REL_TOL, 1e-30) for pair in zip(results, predictions)):
            if _has_underflow(client, name, variants):
                patterns.insert(0, "log_of_probability")
            return [f"pattern.{pattern}" for pattern in patterns]
    return []
