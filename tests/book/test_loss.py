"""Edge cases of loss.py: extreme rows, invalid input, and invariants."""

import ast
import math
import random
import sys
from decimal import Decimal, localcontext
from pathlib import Path

import pytest

import loss

INF, NAN, HUGE = math.inf, math.nan, sys.float_info.max
GPT2_VOCAB = 50_257


def approximate(expected):
    return pytest.approx(expected, rel=1e-12, abs=0)


def compute_exact_log_softmax(xs):
    """Evaluate the formula on `xs` with enough digits to represent 1 + exp(-700)."""
    with localcontext() as context:
        context.prec = 340
        maximum = Decimal(max(xs))
        shifted = {x: Decimal(x) - maximum for x in set(xs)}
        logsumexp = sum(xs.count(x) * gap.exp() for x, gap in shifted.items()).ln()
        exact = {x: float(gap - logsumexp) for x, gap in shifted.items()}
    return [exact[x] for x in xs]


def make_random_rows(seed, count=8, width=9):
    rng = random.Random(seed)
    rows = [[rng.gauss(0, 5) for _ in range(width)] for _ in range(count)]
    return rows, [rng.randrange(width) for _ in rows]


EXTREME_ROWS = {
    "one logit": [3.0],
    "huge tie": [1e16, 1e16],
    "largest tie": [HUGE, HUGE, HUGE],
    "smallest tie": [-HUGE, -HUGE],
    "near tie": [1.0, math.nextafter(1.0, 0.0)],
    "confident": [0.0, -40.0],
    "very confident": [0.1, -700.3],
    "underflow": [0.0, -800.0],
    "only the unshifted exp underflows": [-500.0, -800.0],
    "only the unshifted exp is subnormal": [-500.0, -740.0],
    "only the unshifted exp overflows": [710.0, 709.0, 100.0],
    "integers": [3, -2, 3],
    "long, all tied": [0.1] * GPT2_VOCAB,
    "long, sum near overflow": [599.9] * GPT2_VOCAB,
    "long, tiny terms after a large one": [0.0, -0.1] + [-37.0] * GPT2_VOCAB,
    "long, far from zero": [1000.0, 999.9] + [963.0] * GPT2_VOCAB,
    "long, subnormal terms with a normal sum": [0.0] + [-719.1] * GPT2_VOCAB,
    "long, maximum last": [-50.0] * 2000 + [2.0],
    "long, ties far apart": [7.0] + [-1.0] * 1500 + [7.0],
}


@pytest.mark.parametrize("row", EXTREME_ROWS.values(), ids=EXTREME_ROWS)
def test_extreme_rows_match_exact_arithmetic(row):
    original, expected = list(row), compute_exact_log_softmax(row)
    pairs = set(zip(loss.log_softmax(row), expected, strict=True))
    assert all(actual == approximate(exact) for actual, exact in pairs)
    for target in (0, len(row) - 1):
        assert loss.token_loss(row, target) == approximate(-expected[target])
    assert row == original


@pytest.mark.parametrize("gap", [719.12, 730.0, 746.0])
def test_error_is_at_most_one_ulp_per_subnormal_term(gap):
    """exp(-gap) has too few digits here for a relative bound on the argmax's loss."""
    row = [0.0] + [-gap] * GPT2_VOCAB
    error = loss.token_loss(row, 0) + compute_exact_log_softmax(row)[0]
    assert abs(error) <= GPT2_VOCAB * math.ulp(0.0)


def test_negative_infinity_is_preserved():
    assert loss.log_softmax([-INF, 2.0, 2.0]) == approximate(
        [-INF] + [-math.log(2)] * 2
    )
    assert loss.log_softmax([-INF] * 1500 + [2.0]) == [-INF] * 1500 + [0.0]
    assert loss.token_loss([-INF, 2.0], 0) == INF
    assert loss.perplexity([[-INF, 2.0]] * 2, [0, 1]) == INF


def test_zero_loss_is_not_negative_zero():
    for row in ([3.0], [0.0, -800.0], [0.0, -INF]):
        assert str(loss.token_loss(row, 0)) == "0.0"


@pytest.mark.parametrize("spread", [1e-9, 1.0, 30.0, 200.0])
def test_random_rows_match_exact_arithmetic(spread):
    rng = random.Random(spread)
    for centre in (0.0, -1e3, 1e6, 1e15):
        row = [centre + rng.uniform(-spread, spread) for _ in range(6)]
        assert loss.log_softmax(row) == approximate(compute_exact_log_softmax(row))


@pytest.mark.parametrize("gap", [1e308, HUGE])
def test_mean_is_finite_when_the_sum_overflows(gap):
    rows = [[0.0, -gap]] * 3
    assert loss.cross_entropy(rows, [1, 1, 1]) == gap
    assert loss.masked_cross_entropy(rows, [1, -100, 1], -100) == gap


def test_perplexity_overflows_to_infinity():
    assert loss.perplexity([[0.0, -709.0]], [1]) == approximate(math.exp(709))
    assert loss.perplexity([[0.0, -710.0]], [1]) == INF


def test_naive_log_softmax_differs_only_on_underflow():
    for row in make_random_rows(0)[0]:
        assert loss.naive_log_softmax(row) == pytest.approx(loss.log_softmax(row))
    assert loss.naive_log_softmax([1000.0, 200.0]) == [0.0, loss.NEG_INF]


SCORERS = {
    "token_loss": loss.token_loss,
    "cross_entropy": lambda row, target: loss.cross_entropy([row], [target]),
    "perplexity": lambda row, target: loss.perplexity([row], [target]),
    "shifted_loss": lambda row, target: loss.shifted_loss([row, row], [0, target]),
    "unshifted_loss": lambda row, target: loss.unshifted_loss([row], [target]),
    "masked": lambda row, target: loss.masked_cross_entropy([row], [target], -100),
}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([], "empty"),
        ([NAN, 0.0], "NaN"),
        ([0.0, NAN], "NaN"),
        ([-INF, NAN], "NaN"),
        ([0.0] * 1000 + [NAN, 900.0], "NaN"),
        ([0.0, INF], r"\+inf"),
        ([-INF, INF], r"\+inf"),
        ([-HUGE, -HUGE, INF], r"\+inf"),
        ([-INF, -INF], "all .* -inf"),
    ],
)
def test_invalid_row_error_names_the_cause(row, cause):
    with pytest.raises(ValueError, match=cause):
        loss.log_softmax(row)
    for score in SCORERS.values():
        with pytest.raises(ValueError, match=cause):
            score(row, 0)


@pytest.mark.parametrize("score", SCORERS.values(), ids=SCORERS)
@pytest.mark.parametrize("target", [-1, 2])
def test_out_of_range_target_raises(score, target):
    with pytest.raises(ValueError, match=f"target {target} is out of range"):
        score([0.0, 1.0], target)


@pytest.mark.parametrize(
    "score",
    [
        loss.cross_entropy,
        loss.perplexity,
        loss.shifted_loss,
        loss.unshifted_loss,
        lambda rows, targets: loss.masked_cross_entropy(rows, targets, 0),
    ],
)
def test_fewer_rows_than_targets_raises(score):
    with pytest.raises(ValueError, match="fewer rows"):
        score([[0.0, 1.0]] * 2, [1, 1, 0])


def test_rows_without_a_target_are_never_read():
    assert loss.cross_entropy([[NAN]], []) == 0.0
    assert loss.cross_entropy([[0.0, 0.0], [NAN]], [1]) == approximate(math.log(2))
    assert loss.masked_cross_entropy([[NAN]], [-100], -100) == 0.0


def test_uniform_perplexity_is_the_vocabulary_size():
    for size in (1, 2, 97, GPT2_VOCAB):
        assert loss.uniform_perplexity(size, 3) == approximate(size)
    with pytest.raises(ValueError, match="empty"):
        loss.uniform_perplexity(0, 3)
    with pytest.raises(ValueError, match="length"):
        loss.uniform_perplexity(3, 0)


@pytest.mark.parametrize("offset", [-(2.0**40), -700.0, -590.0, 1.0, 590.0, 2.0**40])
def test_log_softmax_is_shift_invariant(offset):
    for row in make_random_rows(1)[0]:
        row = [round(x * 64) / 64 for x in row]  # so that adding the offset is exact
        shifted_row = [x + offset for x in row]
        assert loss.log_softmax(shifted_row) == approximate(loss.log_softmax(row))


@pytest.mark.parametrize("seed", range(10))
def test_log_softmax_invariants(seed):
    (row,), (target,) = make_random_rows(seed, count=1, width=1 + 333 * seed)
    result = loss.log_softmax(row)
    assert math.fsum(map(math.exp, result)) == approximate(1.0)
    assert loss.token_loss(row, target) == -result[target] >= 0
    assert loss.log_softmax(tuple(reversed(row)))[::-1] == approximate(result)


@pytest.mark.parametrize("seed", range(10))
def test_cross_entropy_invariants(seed):
    rows, targets = make_random_rows(seed)
    mean = loss.cross_entropy(rows, targets)
    assert loss.cross_entropy(rows[::-1] * 2, targets[::-1] * 2) == mean
    assert loss.masked_cross_entropy(rows * 2, [-100] * 8 + targets, -100) == mean
    assert 2 ** loss.bits_per_token(mean) == approximate(loss.perplexity(rows, targets))
    assert loss.nats_per_token(loss.bits_per_token(mean)) == approximate(mean)


def test_the_source_is_python_3_9_and_documented():
    source = Path(loss.__file__).read_text(encoding="utf-8")
    tree = ast.parse(source, feature_version=(3, 9))
    definitions = [
        n for n in tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef)
    ]
    assert [n.name for n in definitions if not ast.get_docstring(n)] == []
