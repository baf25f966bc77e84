"""The command's encodings, locales and exit statuses."""

import re
from random import Random

import pytest

from helpers.learner_solutions import TEXTBOOK_SOLUTION
from helpers.selfcheck_runs import get_failures, run_selfcheck
from selfcheck.grading import grade_file


def test_bom_crlf_and_locale_do_not_change_the_result(solution_path):
    def get_statuses(result):
        return result.returncode, re.findall(r"(?m)^\[.*", result.stdout)

    expected = get_statuses(run_selfcheck(solution_path, LC_ALL="C.UTF-8"))
    solution_path.write_text(
        "# 손실 損失\n" + TEXTBOOK_SOLUTION, encoding="utf-8-sig", newline="\r\n"
    )
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert get_statuses(run_selfcheck(solution_path, **ascii_locale)) == expected
    assert expected[0] == 0


@pytest.mark.parametrize(
    ("variables", "expected_labels"),
    [
        ({"LANG": "ko_KR.UTF-8"}, ["통과"]),
        ({"LANG": "ko_KR.UTF-8", "LC_ALL": "ja_JP.UTF-8"}, ["合格"]),
        ({"LANG": "kok_IN.UTF-8"}, ["통과", "合格"]),
    ],
)
def test_locale_selects_the_language(solution_path, variables, expected_labels):
    output = run_selfcheck(
        solution_path, **{"LC_ALL": "", "LC_MESSAGES": "", **variables}
    ).stdout
    assert [label for label in ("통과", "合格") if label in output] == expected_labels


def test_unreadable_file_has_its_message(solution_path):
    def get_file_error(path):
        return get_failures(grade_file(path, Random(0)))["file"]

    assert get_file_error(solution_path.with_name("none.py")) == ("file.not_found",)
    assert get_file_error(solution_path.parent) == ("file.unreadable",)
    solution_path.write_text(TEXTBOOK_SOLUTION + "# 손실", encoding="cp949")
    assert get_file_error(solution_path) == ("file.invalid_encoding",)
    assert run_selfcheck(solution_path).returncode == 1


def test_usage_error_and_help_have_distinct_exit_statuses():
    assert run_selfcheck().returncode == 2
    assert run_selfcheck("--help").returncode == 0
