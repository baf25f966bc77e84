"""The book's loss.py passes the lab's contract and the optional checks."""

import math
from random import Random

import pytest

from helpers.paths import PROJECT_ROOT
from selfcheck import decimal_reference
from selfcheck.cases import is_close
from selfcheck.contract import STEP_BY_NAME
from selfcheck.grading import grade_file
from selfcheck.optional_checks import INVALID_CALLS, OPTIONAL_CHECKS, expect_value_error
from selfcheck.worker_client import open_worker

BOOK_SOLUTION_PATH = PROJECT_ROOT / "loss.py"


@pytest.fixture(scope="module")
def client():
    with open_worker(BOOK_SOLUTION_PATH) as worker_client:
        yield worker_client


@pytest.mark.parametrize("seed", range(5))
def test_all_required_and_optional_checks_pass(seed):
    findings = grade_file(BOOK_SOLUTION_PATH, Random(seed))
    assert [finding for finding in findings if finding.status != "pass"] == []
    assert {finding.subject for finding in findings} >= {
        *STEP_BY_NAME,
        *OPTIONAL_CHECKS,
    }


@pytest.mark.parametrize(("mean", "std"), [(0, 3), (-900, 40), (1e9, 1e-3)])
def test_long_rows_match_the_reference(client, mean, std):
    rng = Random(0)
    row = [rng.gauss(mean, std) for _ in range(2500)]
    actual = client.call_function("log_softmax", row)
    assert is_close(
        actual, decimal_reference.log_softmax(row), rel_tol=1e-12, abs_tol=0
    )


@pytest.mark.parametrize("cause", INVALID_CALLS)
def test_value_error_names_its_cause(client, cause):
    for name, args in INVALID_CALLS[cause]:
        assert cause in expect_value_error(client, name, args).lower()


def test_reference_matches_closed_form_values():
    assert decimal_reference.log_softmax([1e16, 1e16]) == [-math.log(2)] * 2
    assert decimal_reference.log_softmax([0.0, -math.inf]) == [0.0, -math.inf]
    for gap in (40.0, 700):
        loss = decimal_reference.token_loss([0, -gap], 0)
        assert math.isclose(loss, math.exp(-gap), rel_tol=1e-15)
    assert decimal_reference.perplexity([[0.0] * 2, [5.0] * 8], [0, 0]) == 4.0
    assert decimal_reference.perplexity([[0.0, -710.0]], [1]) == math.inf
