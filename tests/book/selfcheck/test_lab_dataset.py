"""Validation of the constants and dataset()."""

import pytest

from helpers.selfcheck_runs import get_failures, get_warnings

DATASET_TEMPLATE = """
original_dataset = dataset
def dataset():
    rows, ids = original_dataset()
    {}
    return rows, ids
"""


@pytest.mark.parametrize(
    ("code", "subject", "key"),
    [
        ("VOCAB = 11", "VOCAB", "mismatch"),
        ("PAD_ID = -100", "PAD_ID", "mismatch"),
        ("SEQ = SEQ[1:]", "SEQ", "mismatch"),
        ("SEQ[-3] = 0", "SEQ", "mismatch"),
        ("SEQ[0] = PAD_ID", "SEQ", "mismatch"),
        ("SEQ[0] = VOCAB", "SEQ", "mismatch"),
        ("NEG_INF = -1e9", "NEG_INF", "mismatch"),
        (DATASET_TEMPLATE.format("rows.pop()"), "dataset", "dataset.invalid_shape"),
        (
            DATASET_TEMPLATE.format("rows[3][0] = math.nan"),
            "dataset",
            "dataset.invalid_shape",
        ),
        (DATASET_TEMPLATE.format("ids.pop()"), "dataset", "dataset.ids_mismatch"),
        (
            "noise = hash('x') / 2**70\n"
            + DATASET_TEMPLATE.format("rows[0][0] = noise"),
            "dataset",
            "dataset.nondeterministic",
        ),
        (
            DATASET_TEMPLATE.format("rows.reverse()"),
            "dataset",
            "dataset.argmax_mismatch",
        ),
        (
            DATASET_TEMPLATE.format("rows = [[min(x, 2) for x in r] for r in rows]"),
            "dataset",
            "dataset.padding_margin",
        ),
        (
            DATASET_TEMPLATE.format("rows = [[x / 99 for x in r] for r in rows]"),
            "dataset",
            "dataset.shift_gain",
        ),
    ],
)
def test_contract_violation_has_its_message(grade_solution, code, subject, key):
    assert get_failures(grade_solution(code)) == {subject: (key,)}


@pytest.mark.parametrize("line", ["ids = SEQ", "rows = ROWS[:]"])
def test_aliased_dataset_passes_with_a_warning(grade_solution, line):
    findings = grade_solution("ROWS = dataset()[0]" + DATASET_TEMPLATE.format(line))
    assert get_warnings(findings) == {"dataset": ("warning.aliased_dataset",)}
