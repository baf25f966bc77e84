"""Importing and running a learner's file: errors, side effects and timeouts."""

import pytest

from helpers.learner_solutions import (
    APPENDED_LINE_NUMBER,
    TEXTBOOK_SOLUTION,
    define_function,
)
from helpers.selfcheck_runs import get_failures, run_selfcheck
from selfcheck.findings import is_passing
from selfcheck.worker_client import open_worker


@pytest.mark.parametrize(
    ("code", "key"),
    [
        ("print('hello')", "file.prints_on_import"),
        ("open('out.txt', 'w').close()", "file.writes_on_import"),
        ("pairs = zip([], [], strict=True)", "file.python39_incompatible"),
        ("def f(x: int | None): return x", "file.python39_incompatible"),
        ("def f(x): return math.exp2(x)", "file.python39_incompatible"),
        (
            "def bits_per_token(loss: Nats): return loss / log(2)",
            "file.python39_incompatible",
        ),
        ("def f(:", "file.syntax_error"),
        ("return 1", "file.syntax_error"),
        ("\0", "file.syntax_error"),
        ("1 / 0", "run.exception"),
        ("import numpy", "run.import_error"),
        ("raise SystemExit(0)", "run.system_exit"),
        ("exit()", "run.system_exit"),
        (
            "import dataclasses\n@dataclasses.dataclass\nclass A: x: 'int'",
            "file.dataclass",
        ),
        (
            "import io, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer)\nprint()",
            "file.prints_on_import",
        ),
        ("input()", "run.reads_stdin"),
    ],
)
def test_import_failure_has_its_message(grade_solution, code, key):
    assert get_failures(grade_solution(code)) == {"file": (key,)}


def test_infinite_loop_on_import_times_out(grade_solution):
    findings = grade_solution("while True: print(1)", timeout=1)
    assert get_failures(findings) == {"file": ("run.timeout",)}


def test_timeout_in_one_step_does_not_fail_the_others(grade_solution):
    appended_code = "def kept_positions(targets, pad_id):\n    while True: pass\n"
    findings = {
        f.subject: f
        for f in grade_solution(appended_code, timeout=1)
        if f.status != "pass"
    }
    assert list(findings) == ["kept_positions", "masked_cross_entropy"]
    context = findings["kept_positions"].error.context
    assert context["line_number"] == APPENDED_LINE_NUMBER + 1
    assert findings["masked_cross_entropy"].status == "blocked"


def test_output_of_a_function_is_ignored(grade_solution):
    code = define_function("bits_per_token", "print('한' * 9**6) or loss / log(2)")
    assert is_passing(grade_solution(code))


def test_nothing_is_written_next_to_the_solution(grade_solution, solution_path):
    findings = grade_solution(f"open({str(solution_path.with_name('x'))!r}, 'w')")
    assert get_failures(findings) == {"file": ("file.writes_on_import",)}
    solution_path.write_text(TEXTBOOK_SOLUTION)
    assert run_selfcheck(solution_path).returncode == 0
    assert list(solution_path.parent.iterdir()) == [solution_path]


def test_file_is_imported_in_isolation(tmp_path):
    probe = tmp_path / "probe.py"
    (tmp_path / "sibling.py").touch()
    probe.write_text(
        "import os, sys\n"
        "OBSERVED = [sys.flags.isolated, sys.flags.no_site, __name__ in sys.modules,"
        " os.listdir()]"
    )
    with open_worker(probe) as client:
        assert client.get_value("OBSERVED") == [1, 1, False, ["loss.py"]]
