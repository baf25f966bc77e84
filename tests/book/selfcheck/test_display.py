"""The text of the self-check's output, and its message catalog."""

import math
import re

import pytest

from helpers.learner_solutions import APPENDED_LINE_NUMBER, define_function
from helpers.selfcheck_runs import contains_message
from selfcheck.display import format_findings
from selfcheck.messages import CATALOG, LANGUAGES


def test_mismatch_shows_input_expected_and_actual(grade_solution, solution_path):
    findings = grade_solution(define_function("bits_per_token", "-1.25"))
    output = format_findings(findings, solution_path)
    match = re.search(r"bits_per_token\((.*)\)\n.*: (.*)\n.*: -1.25\n", output)
    assert 2 ** float(match[2]) == pytest.approx(math.exp(float(match[1])))


def test_syntax_error_shows_its_line_number(grade_solution, solution_path):
    output = format_findings(grade_solution("def f(:"), solution_path)
    assert contains_message(
        output, "file.syntax_error", line_number=APPENDED_LINE_NUMBER
    )


def test_exception_text_is_escaped_and_truncated(grade_solution, solution_path):
    findings = grade_solution(
        r"raise ValueError('\x1b[2J{line_number}\r\ud800' + 'x' * 9999)"
    )
    output = format_findings(findings, solution_path)
    assert r"\x1b[2J{line_number}\r\ud800" in output
    assert output.replace("\n", "").isprintable() and len(output) < 2000


def test_both_languages_have_every_message_with_the_same_placeholders():
    for key in CATALOG.sections():
        ko, ja = (CATALOG[key][language] for language in LANGUAGES)
        assert set(re.findall(r"{\w+}", ko)) == set(re.findall(r"{\w+}", ja)), key
        assert re.search("[가-힣]", ko) and not re.search("[가-힣]", ja), key
