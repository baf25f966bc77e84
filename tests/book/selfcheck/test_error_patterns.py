"""The self-check identifies the seven error patterns, and reports each one once."""

import re

import pytest

from helpers.learner_solutions import define_function
from helpers.selfcheck_runs import get_failures
from selfcheck.display import format_findings
from selfcheck.messages import format_message

# Space-separated patterns -> (function name, return expression) pairs that have them.
FAULTY_FUNCTIONS = {
    "log_of_probability": [
        ("log_softmax", "[log(p) for p in softmax(xs)]"),
        ("log_softmax", "naive_log_softmax(xs)"),
        ("log_softmax", "[log(p + 1e-9) for p in softmax(xs)]"),
        ("log_softmax", "[log(max(p, 1e-300)) for p in softmax(xs)]"),
        ("log_softmax", "[log(exp(x) / sum(map(exp, xs))) for x in xs]"),
        ("token_loss", "-log(softmax(logits)[target])"),
        ("token_loss", "log(1 / softmax(logits)[target])"),
        ("cross_entropy", "mean([-log(exp(-x)) for x in token_losses(rows, targets)])"),
        (
            "perplexity",
            "prod(exp(-x) for x in token_losses(rows, targets))**(-1/len(rows))",
        ),
    ],
    "sign_flip": [
        (
            "log_softmax",
            "[max(xs) + log(sum(exp(y - max(xs)) for y in xs)) - x for x in xs]",
        ),
        ("token_loss", "log_softmax(logits)[target]"),
        ("cross_entropy", "-mean(token_losses(rows, targets))"),
        ("perplexity", "exp(-cross_entropy(rows, targets))"),
    ],
    "sum_reduction": [
        ("cross_entropy", "sum(token_losses(rows, targets))"),
        ("perplexity", "exp(sum(token_losses(rows, targets)))"),
        ("perplexity", "exp(sum(token_losses(rows, targets))) / len(targets)"),
        ("shifted_loss", "sum(token_losses(rows, ids[1:]))"),
        ("masked_cross_entropy", "sum(masked_losses(rows, targets, pad_id))"),
    ],
    "exp_per_position": [
        ("perplexity", "mean([exp(x) for x in token_losses(rows, targets)])"),
        ("perplexity", "mean([1 / softmax(r)[t] for r, t in zip(rows, targets)])"),
        ("perplexity", "1 / mean([softmax(r)[t] for r, t in zip(rows, targets)])"),
        ("perplexity", "[exp(x) for x in token_losses(rows, targets)]"),
    ],
    "backward_shift": [
        ("shift_pairs", "rows[1:], ids[:-1]"),
        ("shift_pairs", "rows, [ids[t - 1] for t in range(len(ids))]"),
        ("shift_pairs", "rows, [PAD_ID] + ids[:-1]"),
        ("shifted_loss", "cross_entropy(rows[1:], ids[:-1])"),
        ("shifted_loss", "cross_entropy(rows, [0] + ids[:-1])"),
    ],
    "denominator_unmasked": [
        (
            "masked_cross_entropy",
            "sum(masked_losses(rows, targets, pad_id)) / len(targets)",
        ),
        (
            "masked_cross_entropy",
            "sum(masked_losses(rows, targets, pad_id)) / (len(rows) or 1)",
        ),
        ("masked_cross_entropy", "cross_entropy(rows, targets)"),
    ],
    "base_mismatch": [
        (
            "log_softmax",
            "[x - max(xs) - log2(sum(exp(y - max(xs)) for y in xs)) for x in xs]",
        ),
        ("token_loss", "-log_softmax(logits)[target] / log(2)"),
        ("perplexity", "2 ** cross_entropy(rows, targets)"),
        ("perplexity", "exp(cross_entropy(rows, targets) / log(2))"),
        ("bits_per_token", "loss * log(2)"),
        ("bits_per_token", "log2(loss)"),
        ("bits_per_token", "loss / log2(2)"),
        ("nats_per_token", "bits / log(2)"),
    ],
    "log_of_probability sign_flip": [
        ("token_loss", "log(softmax(logits)[target])"),
    ],
    "log_of_probability base_mismatch": [
        ("token_loss", "-log2(softmax(logits)[target])"),
    ],
    "sign_flip sum_reduction": [
        ("cross_entropy", "-sum(token_losses(rows, targets))"),
    ],
    "backward_shift sum_reduction": [
        ("shifted_loss", "sum(token_losses(rows[1:], ids[:-1]))"),
    ],
}


@pytest.mark.parametrize(
    ("patterns", "name", "expression"),
    [
        (patterns, *function)
        for patterns, functions in FAULTY_FUNCTIONS.items()
        for function in functions
    ],
)
def test_pattern_is_reported_once_at_its_source(
    grade_solution, solution_path, patterns, name, expression
):
    keys = tuple(f"pattern.{pattern}" for pattern in patterns.split())
    findings = grade_solution(define_function(name, expression))
    assert get_failures(findings) == {name: keys}
    output = format_findings(findings, solution_path)
    for key in keys:
        assert {output.count(line) for line in format_message(key)} == {1}
    assert re.search(r"docs/ko/(0\d-\w+\.md) / .*docs/ja/\1", output)


def test_all_seven_patterns_are_detected_in_one_file(grade_solution):
    patterns = {
        "log_softmax": "log_of_probability",
        "token_loss": "sign_flip",
        "cross_entropy": "sum_reduction",
        "perplexity": "exp_per_position",
        "shift_pairs": "backward_shift",
        "masked_cross_entropy": "denominator_unmasked",
        "bits_per_token": "base_mismatch",
    }
    code = "".join(
        define_function(name, dict(FAULTY_FUNCTIONS[pattern])[name])
        for name, pattern in patterns.items()
    )
    expected = {name: (f"pattern.{pattern}",) for name, pattern in patterns.items()}
    assert get_failures(grade_solution(code)) == expected


def test_pattern_in_a_shared_helper_is_reported_once(grade_solution):
    assert get_failures(grade_solution("mean = sum")) == {
        "cross_entropy": ("pattern.sum_reduction",)
    }
