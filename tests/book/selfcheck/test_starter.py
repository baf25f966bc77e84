"""The starter file."""

import ast
from random import Random

from helpers.learner_solutions import TEXTBOOK_SOLUTION
from helpers.paths import PROJECT_ROOT
from helpers.selfcheck_runs import run_selfcheck
from selfcheck.contract import SIGNATURES, STEP_BY_NAME
from selfcheck.grading import grade_file
from selfcheck.starter import generate_starter


def test_starter_has_the_books_signatures_and_only_stubs(tmp_path):
    def extract_declarations(text):
        nodes = ast.parse(text, feature_version=(3, 9)).body
        return {
            node.name: (
                ast.unparse(node.args),
                ast.unparse(node.returns),
                ast.get_docstring(node),
            )
            for node in nodes
            if getattr(node, "name", None) in SIGNATURES
        }

    assert extract_declarations(generate_starter()) == extract_declarations(
        (PROJECT_ROOT / "loss.py").read_text("utf-8")
    )
    solution_path = tmp_path / "mine" / "loss.py"
    assert run_selfcheck("--starter", solution_path).returncode == 0
    statuses = {f.subject: f.status for f in grade_file(solution_path, Random(0))}
    assert statuses == {"file": "pass", **dict.fromkeys(STEP_BY_NAME, "todo")}
    assert run_selfcheck(solution_path).returncode == 1


def test_starter_never_overwrites_a_file(solution_path):
    assert run_selfcheck("--starter", solution_path).returncode == 1
    assert solution_path.read_text() == TEXTBOOK_SOLUTION
