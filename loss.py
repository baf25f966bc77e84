# loss.py is tangled from docs/ (checksum 2b9c6531feb5)
# Edit the chapters and run `make tangle`, or edit here and `make untangle`.

# 01-logits.md: loss-header
"""A language model's loss and perplexity, from logits, in plain Python.

A row holds one logit (a raw score) for each token of the vocabulary, and a
target is the id of the observed next token. Losses are in nats. The file
needs Python 3.9 and nothing outside the standard library.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

Row = Sequence[float]
Rows = Sequence[Row]
Ids = Sequence[int]


# 01-logits.md: sequence
VOCAB = 16  # 12 or more; every id lies in range(VOCAB)
PAD_ID = 0  # pads the end of SEQ, and occurs nowhere earlier
SEQ = [3, 7, 1, 9, 4, 11, 2, 8, 5, 10, 6, 3, 7, 2, 9, 1] + [PAD_ID] * 4


# 01-logits.md: dataset
def dataset() -> tuple[list[list[float]], list[int]]:
    """Return (rows, ids): a copy of SEQ, and a row of VOCAB logits for each id.

    The argmax of row t is ids[t + 1], by a wider margin where that token is
    PAD_ID; the last row predicts PAD_ID too. The result is deterministic, and
    every call builds new lists.
    """
    rows = []
    for t, next_id in enumerate(SEQ[1:] + [PAD_ID]):
        row = [(3 * t + 5 * token) % 8 / 8 for token in range(VOCAB)]
        row[next_id] = 9.0 if next_id == PAD_ID else 2.5 + t % 3
        rows.append(row)
    return rows, list(SEQ)


# 01-logits.md: check-row
def _check_row(xs: Row) -> None:
    """Raise ValueError unless the logits `xs` define a probability distribution."""
    if len(xs) == 0:
        raise ValueError("the row of logits is empty")
    if any(math.isnan(x) for x in xs):
        raise ValueError("a logit is NaN")
    if max(xs) == math.inf:
        raise ValueError("a logit is +inf")
    if max(xs) == -math.inf:
        raise ValueError("all logits are -inf")


# 01-logits.md: log-softmax
def log_softmax(xs: Row) -> list[float]:
    """Return x - max - log(sum(exp(x - max))) for each logit x in `xs`.

    No intermediate probability is computed, so [0.0, -800.0] gives two finite
    values. A logit of -inf stays -inf. Raises ValueError if `xs` is empty,
    contains NaN or +inf, or is all -inf.
    """
    _check_row(xs)
    maximum = max(xs)
    exps = [math.exp(x - maximum) for x in xs]
    log_sum = math.log1p(math.fsum(exps + [-1.0]))  # log(sum), at full precision
    return [x - maximum - log_sum for x in xs]


# 01-logits.md: naive-log-softmax
NEG_INF = float("-inf")


def naive_log_softmax(xs: Row) -> list[float]:
    """Return log(softmax(`xs`)), which is deliberately unstable.

    The maximum is subtracted before exp, so nothing overflows. Where a
    probability underflows to 0.0, the result is NEG_INF.
    """
    maximum = max(xs)
    exps = [math.exp(x - maximum) for x in xs]
    total = math.fsum(exps)
    probabilities = [value / total for value in exps]
    return [math.log(p) if p > 0.0 else NEG_INF for p in probabilities]


# 02-loss.md: token-loss
def token_loss(logits: Row, target: int) -> float:
    """Return the loss at one position: -log_softmax(logits)[target].

    Raises ValueError if log_softmax rejects `logits`, or if `target` is not in
    range(len(logits)).
    """
    log_probabilities = log_softmax(logits)
    if not 0 <= target < len(logits):
        raise ValueError(f"target {target} is out of range 0..{len(logits) - 1}")
    return 0.0 - log_probabilities[target]  # unary minus would give -0.0 for 0.0


# 02-loss.md: cross-entropy
def _check_lengths(rows: Rows, targets: Ids) -> None:
    """Raise ValueError unless every target has a row."""
    if len(rows) < len(targets):
        raise ValueError(f"fewer rows ({len(rows)}) than targets ({len(targets)})")


def cross_entropy(rows: Rows, targets: Ids) -> float:
    """Return the mean of token_loss(rows[t], targets[t]) over all the targets.

    Empty `targets` give 0.0, and `rows` past the last target are ignored. Raises
    ValueError if there are fewer rows than targets.
    """
    _check_lengths(rows, targets)
    losses = [token_loss(rows[t], target) for t, target in enumerate(targets)]
    return statistics.mean(losses) if losses else 0.0


# 02-loss.md: perplexity-from-loss
def perplexity_from_loss(loss: float) -> float:
    """Return exp(`loss`), or inf if that overflows."""
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


# 02-loss.md: perplexity
def perplexity(rows: Rows, targets: Ids) -> float:
    """Return exp of cross_entropy(rows, targets); inf if that overflows.

    The losses are averaged first, and exp is applied once, to the mean.
    """
    return perplexity_from_loss(cross_entropy(rows, targets))


# 02-loss.md: uniform-perplexity
def uniform_perplexity(vocab_size: int, length: int) -> float:
    """Return the perplexity of `length` rows of `vocab_size` equal logits.

    For any targets, it equals `vocab_size` up to rounding error. Raises
    ValueError if `vocab_size` or `length` is below 1.
    """
    if length < 1:
        raise ValueError(f"length must be at least 1, not {length}")
    return perplexity([[0.0] * vocab_size] * length, [0] * length)


# 03-shift.md: shift-pairs
def shift_pairs(rows: Rows, ids: Ids) -> tuple[Rows, Ids]:
    """Return the tuple (rows, targets) that pairs rows[t] with ids[t + 1].

    The last row has no token to predict, and no row predicts the first token,
    so both are dropped.
    """
    return rows[:-1], ids[1:]


# 03-shift.md: shifted-loss
def shifted_loss(rows: Rows, ids: Ids) -> float:
    """Return the cross-entropy of shift_pairs(rows, ids)."""
    return cross_entropy(*shift_pairs(rows, ids))


def unshifted_loss(rows: Rows, ids: Ids) -> float:
    """Return the cross-entropy of rows[t] against ids[t]: deliberately wrong."""
    return cross_entropy(rows, ids)


# 04-padding.md: kept-positions
def kept_positions(targets: Ids, pad_id: int) -> list[int]:
    """Return the indices of the `targets` that are not `pad_id`, in order."""
    return [t for t, target in enumerate(targets) if target != pad_id]


# 04-padding.md: masked-cross-entropy
def masked_cross_entropy(rows: Rows, targets: Ids, pad_id: int) -> float:
    """Return the mean token loss over the `targets` that are not `pad_id`.

    The divisor is the count of such targets; with none, the result is 0.0.
    `pad_id` may be outside the vocabulary, like -100. No shift is applied.
    Raises ValueError if there are fewer `rows` than `targets`.
    """
    _check_lengths(rows, targets)
    kept = kept_positions(targets, pad_id)
    return cross_entropy([rows[t] for t in kept], [targets[t] for t in kept])


# 05-bits.md: bits
def bits_per_token(loss: float) -> float:
    """Convert `loss` from nats (base e) to bits (base 2); a bit is ln 2 nats."""
    return loss / math.log(2)


def nats_per_token(bits: float) -> float:
    """Convert `bits` (base 2) to nats (base e); a bit is ln 2 nats."""
    return bits * math.log(2)


# 07-window.md: window
class Window(NamedTuple):
    """One model call: tokens [start, stop) are input, [first, stop) are scored."""

    start: int
    first: int
    stop: int


# 07-window.md: check-window
def _check_window(window: int, stride: int) -> None:
    """Raise ValueError unless `window` and `stride` can cover a text."""
    if window < 2:
        raise ValueError(f"window must be at least 2, not {window}")
    if stride < 1:
        raise ValueError(f"stride must be at least 1, not {stride}")
    if stride > window:
        raise ValueError(f"stride must be at most the window ({window}), not {stride}")


# 07-window.md: window-at
def window_at(k: int, length: int, window: int, stride: int, bos: bool) -> Window:
    """Return window `k` of a text of `length` tokens. Past the end, first >= stop.

    Without `bos`, a window cannot predict its own first token. With `bos`, a BOS
    token occupies one position of every window, and `stride` is capped at
    `window` - 1.
    """
    capacity = window - 1 if bos else window
    step = min(stride, capacity)
    start = k * step
    previous_stop = start - step + capacity if k else 0  # of window k - 1
    first = max(previous_stop, start if bos else start + 1)
    return Window(start, first, min(start + capacity, length))


# 07-window.md: window-plan
def window_plan(
    length: int, window: int, stride: int, bos: bool = False
) -> list[Window]:
    """Return the windows that score a text of `length` tokens, `stride` apart.

    Each token is scored once, by the first window that predicts it. Raises
    ValueError unless window >= 2 and 1 <= stride <= window.
    """
    _check_window(window, stride)
    plan: list[Window] = []
    while True:
        span = window_at(len(plan), length, window, stride, bos)
        if span.first >= span.stop:
            return plan
        plan.append(span)


# 07-window.md: window-losses
Model = Callable[[list[int]], Rows]


def window_losses(
    model: Model, ids: Ids, span: Window, bos_id: int | None = None
) -> list[float]:
    """Return the losses of ids[span.first : span.stop], from one model call.

    `model` receives `bos_id`, if not None, and then ids[span.start : span.stop].
    Raises ValueError unless it returns one row per input id.
    """
    inputs = [] if bos_id is None else [bos_id]
    inputs.extend(ids[span.start : span.stop])
    rows = model(inputs)
    if len(rows) != len(inputs):
        raise ValueError(f"model returned {len(rows)} rows for {len(inputs)} ids")
    context_length = len(inputs) - (span.stop - span.first)
    positions = range(context_length, len(inputs))
    return [token_loss(rows[t - 1], inputs[t]) for t in positions]


# 07-window.md: sliding-perplexity
def sliding_perplexity(
    model: Model, ids: Ids, window: int, stride: int, bos_id: int | None = None
) -> float:
    """Return exp of the mean loss over every token that window_plan scores.

    `model` maps a list of ids to one row of logits per id. `bos_id`, if given,
    starts every window. Raises ValueError if no token of `ids` can be scored.
    """
    plan = window_plan(len(ids), window, stride, bos=bos_id is not None)
    if not plan:
        raise ValueError(f"nothing to score in a text of {len(ids)} token(s)")
    losses = [x for span in plan for x in window_losses(model, ids, span, bos_id)]
    return perplexity_from_loss(statistics.mean(losses))
