"""The command line: write a starter file, check it, write its reports, or submit it."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from random import Random

import tangle

from . import messages, reports, starter, submit
from .contract import PROJECT_ROOT
from .display import format_error, format_findings
from .findings import CheckError, Finding, is_passing
from .grading import grade_file
from .messages import print_message


def _is_book_solution(path: Path) -> bool:
    """Return whether `path` is the tangled loss.py, with no manual edits."""
    is_tangle_target = path.resolve() == PROJECT_ROOT / "loss.py"
    return is_tangle_target and not tangle.has_manual_edits("loss.py")


def _tangle_and_grade(path: Path) -> list[Finding]:
    if _is_book_solution(path):
        tangle.tangle_book()  # The chapters may be newer.
    return grade_file(path, Random())


def _grade_and_update_reports(path: Path) -> dict[str, bytes]:
    findings = _tangle_and_grade(path)
    if not is_passing([f for f in findings if f.subject not in reports.REPORT_CHECKS]):
        print(format_findings(findings, path), end="\n\n")
        raise CheckError("report.checks_failed")
    return submit.update_reports(path, findings)


def run_starter(path: Path) -> int:
    if os.path.lexists(path):
        raise CheckError("write.exists", path=path)
    submit.write_file(path, starter.generate_starter().encode())
    print_message("write.done", path=path)
    return 0


def run_check(path: Path) -> int:
    findings = _tangle_and_grade(path)
    print(format_findings(findings, path))
    return 0 if is_passing(findings) else 1


def run_report(path: Path) -> int:
    if not reports.owns_reports(path):
        raise CheckError("report.conflict", path=path.with_name("loss.py"))
    _grade_and_update_reports(path)
    return 0


def run_submit(path: Path, output_directory: Path) -> int:
    report_files = _grade_and_update_reports(path)
    destination = output_directory / "loss.py"
    is_book_solution = _is_book_solution(path)
    # The book's solution never replaces a learner's, even one that this command copied.
    if is_book_solution and tangle.has_manual_edits(str(destination.absolute())):
        raise CheckError("submit.conflict", path=destination)
    # A file authored in `output_directory` must not be recorded as a replaceable copy.
    if path.parent.resolve() / path.name != output_directory.resolve() / "loss.py":
        files = {"loss.py": path.read_bytes(), **report_files}
        submit.copy_files(files, output_directory)
    print_message("submit.done", path=path, output_directory=output_directory)
    if is_book_solution:
        print_message("submit.book_solution")
    return 0


# (option, number of path arguments) -> handler that returns the exit status
COMMANDS: dict[tuple[str, int], Callable[..., int]] = {
    ("", 1): run_check,
    ("--starter", 1): run_starter,
    ("--report", 1): run_report,
    ("--submit", 2): run_submit,
}


def main(args: list[str]) -> int:
    # No legacy encoding covers both Korean and Japanese.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    locale = next(filter(None, map(os.getenv, messages.LOCALE_VARIABLES)), "")
    messages.set_language(locale)
    option, *paths = args if args and args[0].startswith("-") else ["", *args]
    command = COMMANDS.get((option, len(paths)))
    if not command or not all(paths):
        print_message("usage")
        return 0 if option in ("-h", "--help") else 2
    try:
        return command(*(Path(os.path.expanduser(path)) for path in paths))
    except CheckError as error:
        print(*format_error(error), sep="\n")
    except (tangle.TangleError, OSError) as error:
        print(messages.sanitize_value(error))
    except KeyboardInterrupt:
        return 130
    return 1
