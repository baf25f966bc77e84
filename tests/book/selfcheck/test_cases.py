"""The generated inputs expose errors that simple inputs hide."""

from random import Random

import pytest

from helpers.learner_solutions import define_function
from helpers.selfcheck_runs import get_failures
from selfcheck.cases import make_random_cases

HELPER_FUNCTIONS = """
def zip_losses(rows, targets): return zip(token_losses(rows, targets), targets)
"""
# Correct only for distinct, small, unpadded ids.
LATENT_ERRORS = [
    ("cross_entropy", "mean([token_loss(rows[targets.index(t)], t) for t in targets])"),
    (
        "cross_entropy",
        "mean([token_loss(r, targets[rows.index(r)]) for r in rows if targets])",
    ),
    (
        "cross_entropy",
        "mean([token_loss(r, t) for t, r in dict(zip(targets, rows)).items()])",
    ),
    (
        "cross_entropy",
        "mean([token_loss(r, t) for r, t in zip(rows, targets) if t != PAD_ID])",
    ),
    ("cross_entropy", "mean(token_losses(rows, targets)[: len(SEQ)])"),
    ("token_loss", "0.0 if target == PAD_ID else -log_softmax(logits)[target]"),
    (
        "log_softmax",
        "[x - max(xs) - log(sum(exp(y - max(xs)) for y in set(xs))) for x in xs]",
    ),
    (
        "perplexity",
        "exp(mean([token_loss(r, t) for r, t in zip(rows, targets) if t != PAD_ID]))",
    ),
    (
        "uniform_perplexity",
        "perplexity([[0] * vocab_size] * length, list(range(length)))",
    ),
    ("shift_pairs", "rows[:-1], [i for i in ids[1:] if i != PAD_ID]"),
    (
        "shifted_loss",
        "mean([token_loss(r, t) for r, t in zip(rows, ids[1:]) if t != PAD_ID])",
    ),
    ("shifted_loss", "mean([token_loss(r, t) for r, t in zip(rows, ids[1:]) if t])"),
    (
        "unshifted_loss",
        "mean([token_loss(r, t) for r, t in zip(rows, ids) if t != PAD_ID])",
    ),
    ("kept_positions", "[i for i, t in enumerate(targets) if t is not pad_id]"),
    ("kept_positions", "[targets.index(t) for t in targets if t != pad_id]"),
    (
        "kept_positions",
        "[i for i, t in enumerate(targets) if t not in (pad_id, PAD_ID)]",
    ),
    ("kept_positions", "list(range(len(targets) - targets.count(pad_id)))"),
    (
        "masked_cross_entropy",
        "mean([x for x, t in zip_losses(rows, targets) if t is not pad_id])",
    ),
    (
        "masked_cross_entropy",
        "mean([x for x, t in zip_losses(rows, targets) if t not in (0, pad_id)])",
    ),
]


@pytest.mark.parametrize(("name", "expression"), LATENT_ERRORS)
def test_latent_error_is_detected(grade_solution, name, expression):
    findings = grade_solution(HELPER_FUNCTIONS + define_function(name, expression))
    assert list(get_failures(findings)) == [name]


@pytest.mark.parametrize("seed", range(20))
def test_random_cases_include_repeated_targets_padding_and_large_ids(seed):
    shifted = [
        ids[1:] for _, ids in make_random_cases("shifted_loss", Random(seed), 40)
    ]
    assert any(len(set(ids)) < len(ids) for ids in shifted)
    assert {0, 40} <= {token for ids in shifted for token in ids}
    masked = make_random_cases("kept_positions", Random(seed), 40)
    assert any(pad_id > 256 and ids[0] == pad_id != ids[1] for ids, pad_id in masked)
