"""`make starter`, `check` and `submit`, on a Python with no packages installed."""

import json
import sys

import pytest

from helpers.learner_solutions import TEXTBOOK_SOLUTION
from helpers.selfcheck_runs import contains_message

REPORT_FILES = ["loss_report.json", "loss_report.md"]
SUBMITTED_FILES = ["loss.py", *REPORT_FILES]
LONGER_SEQUENCE_SOLUTION = TEXTBOOK_SOLUTION + "SEQ = [3] + SEQ\n"


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory, old_python):
    """A wrapper of Python 3.9, or else sys.executable, without site or venv."""
    python = old_python or sys.executable
    script = tmp_path_factory.mktemp("bare") / "python"
    script.write_text(
        f'#!/bin/sh\n[ "$2" = venv ] && exit 1\nexec "{python}" -S "$@"\n'
    )
    script.chmod(0o755)
    return script


@pytest.fixture
def project(whole_project, bare_python):
    """A copy of the project whose `make` uses `bare_python`."""
    project = whole_project
    project.make = lambda *arguments, **options: project.run(
        "make", f"PYTHON={bare_python}", *arguments, **options
    )
    project.grader_directory = project.home / "work" / "tf-loss"
    return project


def read_directory(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def assert_submitted(project, source_directory):
    """Assert that the grader has exactly the files of `source_directory`."""
    expected = read_directory(project.root / source_directory)
    assert read_directory(project.grader_directory) == expected


def read_json_report(directory):
    return json.loads((directory / "loss_report.json").read_bytes())


def test_starter_check_submit(project):
    before = project.take_snapshot()
    project.make("starter")
    project.make("check", expect_success=False)
    assert contains_message(
        project.make("submit", expect_success=False), "report.checks_failed"
    )
    assert not project.grader_directory.exists()

    project.write("mine/loss.py", "\ufeff" + TEXTBOOK_SOLUTION.replace("\n", "\r\n"))
    assert project.make("check").endswith(" make submit\n")
    assert not contains_message(project.make("submit"), "submit.book_solution")
    assert_submitted(project, "mine")
    assert sorted(read_directory(project.grader_directory)) == SUBMITTED_FILES
    assert read_json_report(project.grader_directory)["vocab_size"] == 12
    assert "loss_report.json, loss_report.md" in project.make(
        "check", "FILE=~/work/tf-loss/loss.py"
    )
    assert before.items() <= project.take_snapshot().items()


def test_book_solution_is_submitted_by_default(project):
    committed = {name: (project.root / name).read_bytes() for name in SUBMITTED_FILES}
    for name in SUBMITTED_FILES:
        (project.root / name).unlink()
    assert contains_message(
        project.make("submit", FILE="stray.py", DEST="stray"), "submit.book_solution"
    )
    assert read_directory(project.grader_directory) == committed


def test_book_solution_is_tangled_before_submission(project):
    project.make("submit")
    project.edit_chapter("01-logits.md", "\nVOCAB = ", "\nVOCAB = 81 + ")
    vocab_size = read_json_report(project.grader_directory)["vocab_size"]
    project.make("submit")
    assert read_json_report(project.grader_directory)["vocab_size"] == vocab_size + 81


def test_overwritten_book_solution_is_treated_as_the_learners(project):
    project.write("loss.py", TEXTBOOK_SOLUTION)
    assert not contains_message(project.make("submit"), "submit.book_solution")
    assert (
        read_directory(project.grader_directory)["loss.py"]
        == TEXTBOOK_SOLUTION.encode()
    )
    assert read_json_report(project.grader_directory)["vocab_size"] == 12


def test_stale_reports_are_regenerated(project):
    project.write("mine/loss.py", TEXTBOOK_SOLUTION)
    project.make("submit")
    project.write("mine/loss.py", LONGER_SEQUENCE_SOLUTION)
    project.replace("mine/loss_report.md", "\n", "\r\n")
    assert contains_message(
        project.make("check", expect_success=False), "summary.reports_failed"
    )
    project.make("submit")
    assert read_json_report(project.grader_directory)["seq_len"] == 17
    assert_submitted(project, "mine")
    project.make("check")


def test_reworded_report_is_submitted_and_never_overwritten(project):
    project.write("mine/loss.py", TEXTBOOK_SOLUTION)
    project.make("submit")
    edited_report = project.read("mine/loss_report.md") + "\n제 생각은 이렇습니다.\n"
    project.write("mine/loss_report.md", edited_report)
    project.make("submit")
    submitted_files = read_directory(project.grader_directory)
    assert submitted_files["loss_report.md"] == edited_report.encode()

    project.write("mine/loss.py", LONGER_SEQUENCE_SOLUTION)
    output = project.make("submit", expect_success=False)
    assert contains_message(output, "report.edited", path="mine/loss_report.md")
    assert project.read("mine/loss_report.md") == edited_report
    assert read_directory(project.grader_directory) == submitted_files


def test_sibling_file_does_not_overwrite_the_reports_of_loss_py(project):
    project.write("mine/loss.py", TEXTBOOK_SOLUTION)
    project.make("submit")
    project.write("mine/it's 둘째.py", LONGER_SEQUENCE_SOLUTION)
    original_files = read_directory(project.root / "mine")
    project.make("check", "submit", "FILE=mine/it's 둘째.py")
    assert (
        read_directory(project.grader_directory)["loss.py"]
        == LONGER_SEQUENCE_SOLUTION.encode()
    )
    assert read_json_report(project.grader_directory)["seq_len"] == 17
    assert read_directory(project.root / "mine") == original_files


def test_solution_can_be_authored_in_the_grader_directory(project):
    project.write(project.grader_directory / "loss.py", TEXTBOOK_SOLUTION)
    project.make("submit", "FILE=~/work/tf-loss/loss.py")
    assert sorted(read_directory(project.grader_directory)) == SUBMITTED_FILES
    project.write("mine/loss.py", LONGER_SEQUENCE_SOLUTION)
    project.make("submit", expect_success=False)
    assert project.read(project.grader_directory / "loss.py") == TEXTBOOK_SOLUTION


def test_submitted_solution_is_protected_from_overwriting(project):
    project.write("one/loss.py", TEXTBOOK_SOLUTION)
    project.write("two/loss.py", LONGER_SEQUENCE_SOLUTION)
    project.make("submit", "FILE=one/loss.py")
    project.make("submit", "FILE=two/loss.py", "DEST=one", expect_success=False)
    project.make("submit", expect_success=False)  # FILE defaults to the book's
    assert_submitted(project, "one")
    assert project.read("one/loss.py") == TEXTBOOK_SOLUTION


def test_manifest_entry_without_a_path_permits_overwriting(project):
    for name in SUBMITTED_FILES:
        project.write(project.grader_directory / name, project.read(name))
        project.run("sh", "-c", f"cksum < {name} >> .submitted")
    project.write("mine/loss.py", TEXTBOOK_SOLUTION)
    project.make("submit")
    assert_submitted(project, "mine")


@pytest.mark.parametrize("name", SUBMITTED_FILES)
def test_unrecorded_file_at_the_destination_prevents_all_copies(project, name):
    directory = project.home / "it's 과제"
    project.write(directory / name, "unrelated")
    output = project.make("submit", "DEST=~/it's 과제", expect_success=False)
    assert contains_message(output, "submit.conflict", path=directory / name)
    assert read_directory(directory) == {name: b"unrelated"}


def test_edited_or_symlinked_submission_is_not_overwritten(project):
    project.write("mine/loss.py", TEXTBOOK_SOLUTION)
    project.make("submit")
    project.replace(project.grader_directory / "loss_report.json", "800", "801")
    project.make("submit", expect_success=False)
    (project.grader_directory / "loss_report.json").unlink()
    (project.grader_directory / "loss.py").unlink()
    (project.grader_directory / "loss.py").symlink_to(project.root / "mine/loss.py")
    project.write("other/loss.py", LONGER_SEQUENCE_SOLUTION)
    project.make("submit", "FILE=other/loss.py", expect_success=False)
    assert project.read("mine/loss.py") == TEXTBOOK_SOLUTION


@pytest.mark.parametrize(
    "assignment", ["FILE=none.py", "FILE=docs", "DEST=LICENSE", "DEST="]
)
def test_invalid_path_fails_without_a_traceback(project, assignment):
    assert "Traceback" not in project.make("submit", assignment, expect_success=False)
    assert not project.grader_directory.exists()


def test_report_without_pip_writes_the_reports_and_names_the_requirements(project):
    committed = project.take_snapshot()
    for name in SUBMITTED_FILES:
        (project.root / name).unlink()
    output = project.make("tangle", "report", expect_success=False)
    assert "site needs Python 3.15, pip and, once, the network" in output
    assert project.take_snapshot() == committed
