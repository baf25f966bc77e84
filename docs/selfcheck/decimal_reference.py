"""Reference implementations of the lab's functions: 60 digits, rounded once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from decimal import Context, Decimal
from functools import lru_cache, reduce

Row = Sequence[float]
Rows = Sequence[Row]
Ids = Sequence[int]

CONTEXT = Context(prec=60, traps=[])
LN2 = CONTEXT.ln(2)
NEG_INF = -math.inf


@lru_cache(maxsize=4096)
def _compute_shifted_exp(logit: float, maximum: float) -> Decimal:
    return CONTEXT.exp(CONTEXT.subtract(Decimal(logit), Decimal(maximum)))


@lru_cache(maxsize=256)
def _compute_logsumexp(row: tuple[float, ...]) -> tuple[Decimal, Decimal]:
    """Return the two terms of logsumexp(`row`): max and log(sum(exp(x - max)))."""
    maximum, counts = max(row), Counter(row)
    counts[maximum] -= 1
    tail_sum = Decimal(0)
    for logit, count in counts.items():
        tail_sum = CONTEXT.fma(_compute_shifted_exp(logit, maximum), count, tail_sum)
    # Below 1e-30, log(1 + x) equals x to 30 digits, which adding 1 would discard.
    log_sum = tail_sum if tail_sum < 1e-30 else CONTEXT.ln(CONTEXT.add(1, tail_sum))
    return Decimal(maximum), log_sum


def _compute_loss(row: Row, target: int) -> Decimal:
    maximum, log_sum = _compute_logsumexp(tuple(row))
    return CONTEXT.add(CONTEXT.subtract(maximum, Decimal(row[target])), log_sum)


def _compute_mean_loss(rows: Rows, targets: Ids) -> Decimal:
    total = reduce(CONTEXT.add, map(_compute_loss, rows, targets), Decimal(0))
    return CONTEXT.divide(total, len(targets) or 1)


def log_softmax(xs: Row) -> list[float]:
    return [-token_loss(xs, i) for i in range(len(xs))]


def naive_log_softmax(xs: Row) -> list[float]:
    return [x if math.exp(x) > 0.0 else NEG_INF for x in log_softmax(xs)]


def token_loss(logits: Row, target: int) -> float:
    return float(_compute_loss(logits, target))


def cross_entropy(rows: Rows, targets: Ids) -> float:
    return float(_compute_mean_loss(rows, targets))


def perplexity(rows: Rows, targets: Ids) -> float:
    return float(CONTEXT.exp(_compute_mean_loss(rows, targets)))


def uniform_perplexity(vocab_size: int, length: int) -> float:
    return float(vocab_size)


def shift_pairs(rows: Rows, ids: Ids) -> tuple[Rows, Ids]:
    return rows[:-1], ids[1:]


def shifted_loss(rows: Rows, ids: Ids) -> float:
    return cross_entropy(*shift_pairs(rows, ids))


def unshifted_loss(rows: Rows, ids: Ids) -> float:
    return cross_entropy(rows, ids)


def kept_positions(targets: Ids, pad_id: int) -> list[int]:
    return [index for index, target in enumerate(targets) if target != pad_id]


def masked_cross_entropy(rows: Rows, targets: Ids, pad_id: int) -> float:
    indices = kept_positions(targets, pad_id)
    return cross_entropy([rows[i] for i in indices], [targets[i] for i in indices])


def bits_per_token(loss: float) -> float:
    return float(CONTEXT.divide(Decimal(loss), LN2))


def nats_per_token(bits: float) -> float:
    return float(CONTEXT.multiply(Decimal(bits), LN2))
