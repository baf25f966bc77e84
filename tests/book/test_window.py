"""The sliding window: which tokens are scored, with what context, and their mean."""

import math
import random

import pytest

from loss import sliding_perplexity, window_losses, window_plan

VOCAB, BOS = 6, 0
SETTINGS = [(w, s) for w in range(2, 9) for s in range(1, w + 1)]


def compute_next_logits(context):
    """Return logits that are a deterministic function of all of `context`."""
    rng = random.Random(repr(context))
    return [rng.gauss(0, 2) for _ in range(VOCAB)]


def run_model(ids):
    return [compute_next_logits(ids[: t + 1]) for t in range(len(ids))]


def compute_context_starts(length, window, stride, bos):
    """Map each scorable token to where its context starts, one token at a time."""
    capacity = window - bos
    starts = {}
    for token in range(length):
        for start in range(0, token + bos, min(stride, capacity)):
            if token < start + capacity:
                starts.setdefault(token, start)
    return starts


@pytest.mark.parametrize(
    ("arguments", "plan"),
    [
        ((10, 4, 2), [(0, 1, 4), (2, 4, 6), (4, 6, 8), (6, 8, 10)]),
        ((10, 4, 4), [(0, 1, 4), (4, 5, 8), (8, 9, 10)]),
        ((9, 4, 4), [(0, 1, 4), (4, 5, 8)]),
        ((7, 4, 2, True), [(0, 0, 3), (2, 3, 5), (4, 5, 7)]),
        ((7, 4, 4, True), [(0, 0, 3), (3, 3, 6), (6, 6, 7)]),
        ((3, 2048, 512), [(0, 1, 3)]),
        ((1, 4, 2, True), [(0, 0, 1)]),
        ((1, 4, 2), []),
        ((0, 4, 2, True), []),
    ],
)
def test_worked_examples(arguments, plan):
    assert window_plan(*arguments) == plan


@pytest.mark.parametrize(("stride", "count"), [(512, 287_643), (1024, 287_363)])
def test_gpt2_token_counts_on_wikitext(stride, count):
    assert sum(w.stop - w.first for w in window_plan(287_644, 1024, stride)) == count


@pytest.mark.parametrize("bos", [False, True])
def test_each_token_is_scored_once_by_the_first_window_that_can(bos):
    rng = random.Random(0)
    cases = [(n, w, s) for n in range(26) for w, s in SETTINGS]
    for window in rng.sample(range(9, 200), 30):
        cases.append((rng.randrange(500), window, rng.randint(1, window)))
    for length, window, stride in cases:
        plan = window_plan(length, window, stride, bos)
        scored = [(t, w.start) for w in plan for t in range(w.first, w.stop)]
        assert scored == list(
            compute_context_starts(length, window, stride, bos).items()
        )
        assert all(w.first < w.stop <= w.start + window - bos for w in plan)

        unscored = set(range(length)) - {t for t, _ in scored}
        unpredicted = (
            range(0, length, window) if stride == window else range(length)[:1]
        )
        assert unscored == set(() if bos else unpredicted)


@pytest.mark.parametrize(
    ("window", "stride", "limit"),
    [
        (1, 1, "window must be at least 2"),
        (4, 0, "stride must be at least 1"),
        (4, -1, "stride must be at least 1"),
        (4, 5, r"stride must be at most the window \(4\)"),
    ],
)
@pytest.mark.parametrize("bos", [False, True])
def test_invalid_settings_error_names_the_limit(window, stride, limit, bos):
    with pytest.raises(ValueError, match=limit):
        window_plan(10, window, stride, bos)


@pytest.mark.parametrize("bos", [False, True])
def test_perplexity_equals_predicting_one_token_at_a_time(bos):
    ids = random.Random(1).choices(range(VOCAB), k=19)
    for window, stride in SETTINGS:
        probabilities = []
        for t, start in compute_context_starts(len(ids), window, stride, bos).items():
            weights = [
                math.exp(x) for x in compute_next_logits([BOS] * bos + ids[start:t])
            ]
            probabilities.append(weights[ids[t]] / sum(weights))
        expected = math.prod(probabilities) ** (-1 / len(probabilities))
        actual = sliding_perplexity(
            run_model, ids, window, stride, BOS if bos else None
        )
        assert actual == pytest.approx(expected, rel=1e-12)


def test_model_is_called_once_per_window_with_one_bos():
    calls = []

    def record_call(ids):
        calls.append(ids)
        return run_model(ids)

    sliding_perplexity(record_call, (1, 2, 3, 4, 5), 4, 2, BOS)
    assert calls == [[BOS, 1, 2, 3], [BOS, 3, 4, 5]]


@pytest.mark.parametrize(("ids", "bos_id"), [([], None), ([], BOS), ([3], None)])
def test_no_scorable_token_raises(ids, bos_id):
    with pytest.raises(ValueError, match="nothing to score"):
        sliding_perplexity(run_model, ids, 4, 2, bos_id)


def test_wrong_row_count_raises():
    (span,) = window_plan(3, 4, 2)
    with pytest.raises(ValueError, match="2 rows for 3 ids"):
        window_losses(lambda ids: run_model(ids)[1:], [1, 2, 3], span)


def test_a_huge_loss_gives_infinite_perplexity():
    def predict_incorrectly(ids):
        return [[0.0, -1e308]] * len(ids)

    assert sliding_perplexity(predict_incorrectly, [1] * 9, 4, 2) == math.inf
