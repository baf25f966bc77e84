"""A learner's loss.py in a temporary directory."""

from random import Random

import pytest

from helpers.learner_solutions import TEXTBOOK_SOLUTION
from selfcheck.grading import grade_file


@pytest.fixture
def solution_path(tmp_path):
    path = tmp_path / "loss.py"
    path.write_text(TEXTBOOK_SOLUTION)
    return path


@pytest.fixture
def grade_solution(solution_path):
    """A function that grades the textbook solution with `appended_code` after it."""

    def grade(appended_code="", **options):
        solution_path.write_text(TEXTBOOK_SOLUTION + appended_code, encoding="utf-8")
        return grade_file(solution_path, Random(0), **options)

    return grade
