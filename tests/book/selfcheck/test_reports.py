"""Generation and validation of a learner's two reports."""

import json
import re

import pytest

from helpers.learner_solutions import TEXTBOOK_SOLUTION
from helpers.selfcheck_runs import get_failures, run_selfcheck
from selfcheck.findings import is_passing


@pytest.fixture(scope="module")
def report_texts(tmp_path_factory):
    """The two reports of the textbook solution, by file name."""
    path = tmp_path_factory.mktemp("reports") / "loss.py"
    path.write_text(TEXTBOOK_SOLUTION)
    assert run_selfcheck("--report", path).returncode == 0
    return {
        file.name: file.read_text("utf-8") for file in path.parent.glob("loss_report.*")
    }


@pytest.fixture
def report_directory(solution_path, report_texts):
    for name, text in report_texts.items():
        solution_path.with_name(name).write_text(
            text, encoding="utf-8-sig", newline="\r\n"
        )
    return solution_path.parent


def test_generated_reports_pass(grade_solution, report_directory, report_texts):
    assert json.loads(report_texts["loss_report.json"])["vocab_size"] == 12
    statuses = {f.subject: f.status for f in grade_solution()}
    assert [statuses[name] for name in report_texts] == ["pass", "pass"]


def test_reports_from_another_dataset_fail(grade_solution, report_directory):
    assert get_failures(grade_solution("SEQ = [3] + SEQ")) == {
        "loss_report.json": ("report.value_mismatch",),
        "loss_report.md": ("report.missing_value",),
    }


def test_both_reports_are_required(grade_solution, report_directory):
    (report_directory / "loss_report.md").unlink()
    assert not is_passing(grade_solution())


@pytest.mark.parametrize(
    ("extension", "pattern", "replacement", "key"),
    [
        ("json", "}", "", "report.invalid_json"),
        ("json", '"kept"', '"keep"', "report.keys_mismatch"),
        ("json", "true", "1", "report.value_mismatch"),
        ("md", "## 비트로 재면", "## 비트로 재면 {#bits}", "report.headings_mismatch"),
        ("md", r"(\.\d\d)\d+", r"\1", "report.missing_value"),
        ("md", r"(?m)^[^#|\n].*", "", "report.missing_prose"),
    ],
)
def test_corrupted_report_fails(
    grade_solution, report_directory, report_texts, extension, pattern, replacement, key
):
    name = f"loss_report.{extension}"
    (report_directory / name).write_text(
        re.sub(pattern, replacement, report_texts[name]), encoding="utf-8"
    )
    assert get_failures(grade_solution()) == {name: (key,)}


def test_report_command_preserves_edits_and_requires_a_passing_file(solution_path):
    edited_report = solution_path.with_name("loss_report.json")
    edited_report.write_text("edited")
    assert run_selfcheck("--report", solution_path).returncode == 1
    assert edited_report.read_text() == "edited"
    edited_report.unlink()
    solution_path.write_text(TEXTBOOK_SOLUTION + "mean = sum")
    assert run_selfcheck("--report", solution_path).returncode == 1
    assert list(solution_path.parent.iterdir()) == [solution_path]
