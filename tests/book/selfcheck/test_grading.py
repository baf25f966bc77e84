"""Grading of the lab's functions: failures, warnings and unimplemented steps."""

import pytest

from helpers.learner_solutions import define_function
from helpers.selfcheck_runs import contains_message, get_failures, get_warnings
from selfcheck.display import format_findings
from selfcheck.findings import is_passing

# Contract violations that match no error pattern, by expected message key.
UNCLASSIFIED_ERRORS = {
    "mismatch": [
        ("log_softmax", "[x - max(xs) for x in xs]"),
        ("naive_log_softmax", "log_softmax(xs)"),
        ("token_loss", "None"),
        ("token_loss", "object()"),
        ("cross_entropy", "sum(token_losses(rows, targets)) / max(len(rows), 1)"),
        ("shift_pairs", "[rows[:-1], ids[1:]]"),
        ("shifted_loss", "cross_entropy(rows, ids)"),
        ("unshifted_loss", "shifted_loss(rows, ids)"),
        ("kept_positions", "[i for i, t in enumerate(targets) if t != PAD_ID]"),
        ("kept_positions", "[t != pad_id for t in targets]"),
        ("bits_per_token", "10**400"),
    ],
    "run.exception": [
        ("log_softmax", "[x - log(sum(map(exp, xs))) for x in xs]"),
        ("naive_log_softmax", "[log(p) for p in softmax(xs)]"),
        ("cross_entropy", "sum(token_losses(rows, targets)) / len(targets)"),
        ("bits_per_token", "bits_per_token(loss)"),
        (
            "cross_entropy",
            "sum(token_losses(rows, targets)) / len(targets) if rows else 0",
        ),
    ],
    "run.mutated_argument": [
        ("shift_pairs", "(rows.pop(), ids.pop(0)) and (rows, ids)"),
    ],
    "hard_coded_result": [
        ("uniform_perplexity", "vocab_size"),
    ],
    "run.system_exit": [
        ("bits_per_token", '__import__("sys").exit(0)'),
    ],
    "run.reads_stdin": [
        ("bits_per_token", "float(input())"),
    ],
    "run.import_error": [
        ("bits_per_token", '__import__("numpy")'),
    ],
    "run.crash": [
        ("bits_per_token", '__import__("os")._exit(0)'),
    ],
}


@pytest.mark.parametrize(
    ("key", "name", "expression"),
    [
        (key, *function)
        for key, functions in UNCLASSIFIED_ERRORS.items()
        for function in functions
    ],
)
def test_other_errors_match_no_pattern(grade_solution, key, name, expression):
    findings = grade_solution(define_function(name, expression))
    assert get_failures(findings) == {name: (key,)}


def test_textbook_solution_passes_without_the_optional_checks(grade_solution):
    findings = grade_solution()
    assert not get_warnings(findings)
    assert {f.subject for f in findings if f.status == "optional"} == {
        "optional.precision",
        "optional.overflow",
        "optional.input_validation",
    }


HELPER_FUNCTIONS = """
def apply_log(probs): return [log(p) if p else NEG_INF for p in probs]
def assert_same_length(rows, targets): assert len(rows) == len(targets)
"""
# (warning, function name, return expression) for behavior that the lab permits.
PERMITTED_FUNCTIONS = [
    (
        "warning.exp_overflow",
        "naive_log_softmax",
        "apply_log([exp(x) / sum(map(exp, xs)) for x in xs])",
    ),
    (
        "warning.exp_overflow",
        "naive_log_softmax",
        "apply_log([exp(x) / (sum(map(exp, xs)) or 1) for x in xs])",
    ),
    (
        "warning.surplus_rows",
        "cross_entropy",
        "assert_same_length(rows, targets) or mean(token_losses(rows, targets))",
    ),
    (
        "warning.surplus_rows",
        "cross_entropy",
        "mean([token_loss(r, targets[t]) for t, r in enumerate(rows)])",
    ),
    (
        "warning.small_vocabulary",
        "uniform_perplexity",
        "perplexity([[0] * vocab_size] * length, [1] * length)",
    ),
]


@pytest.mark.parametrize(("key", "name", "expression"), PERMITTED_FUNCTIONS)
def test_permitted_behavior_passes_with_a_warning(
    grade_solution, solution_path, key, name, expression
):
    findings = grade_solution(HELPER_FUNCTIONS + define_function(name, expression))
    assert get_warnings(findings) == {name: (key,)}
    output = format_findings(findings, solution_path)
    assert contains_message(output, key)
    assert contains_message(output, "summary.passed")


@pytest.mark.parametrize(
    "appended_code", ["del token_loss", "def token_loss(logits, target): pass"]
)
def test_unimplemented_step_has_the_status_todo(grade_solution, appended_code):
    findings = grade_solution(appended_code)
    assert [f.subject for f in findings if f.status == "todo"] == ["token_loss"]
    assert not get_failures(findings) and not is_passing(findings)


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("def bits_per_token(x): return x / log(2)", "bits_per_token"),
        ("def bits_per_token(loss, /): return 0", "bits_per_token"),
        ("def log_softmax(xs, dim): return xs", "log_softmax"),
        ("shift_pairs = 3", "shift_pairs"),
    ],
)
def test_signature_must_match_the_contract(grade_solution, code, name):
    assert get_failures(grade_solution(code)) == {name: ("signature_mismatch",)}
