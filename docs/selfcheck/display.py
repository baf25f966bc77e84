"""Format findings for a terminal."""

from __future__ import annotations

from itertools import groupby
from pathlib import Path
from shlex import quote
from typing import Any

from .contract import CHAPTER_BY_STEP, STEP_BY_NAME
from .findings import CheckError, Finding, is_passing
from .messages import CATALOG, format_label, format_message, sanitize_value
from .reports import REPORT_CHECKS

INDENT = "    "
# The step whose chapter explains each error pattern.
STEP_BY_PATTERN = {
    "pattern.log_of_probability": 2,
    "pattern.sign_flip": 3,
    "pattern.sum_reduction": 4,
    "pattern.exp_per_position": 5,
    "pattern.backward_shift": 6,
    "pattern.denominator_unmasked": 7,
    "pattern.base_mismatch": 8,
}


def _format_details(context: dict[str, Any]) -> list[str]:
    """Return a labeled line for each input, value or source line in `context`."""
    details = {}
    if "call" in context:
        name, args = context["call"]
        details["input"] = f"{name}({', '.join(map(repr, args))})"
    details |= {
        key: repr(context[key]) for key in ("expected", "actual") if key in context
    }
    details |= {key: context[key] for key in ("code", "error") if key in context}
    return [
        f"{format_label(f'label.{key}')}: {sanitize_value(value)}"
        for key, value in details.items()
    ]


def format_error(error: CheckError, subject: str = "") -> list[str]:
    """Return the messages of `error`, its details, and the chapters to read.

    If `subject` is a lab name and no error pattern matched, add its specification.
    """
    keys = [key for key in error.keys if key != "mismatch"]
    lines = [line for key in keys for line in format_message(key, **error.context)]
    steps = [STEP_BY_PATTERN[key] for key in keys if key in STEP_BY_PATTERN]
    if not steps and subject in STEP_BY_NAME and keys != ["duplicate_error"]:
        lines += format_message(f"spec.{subject}")
        steps = [STEP_BY_NAME[subject]]
    lines += _format_details(error.context)
    for chapter in sorted({CHAPTER_BY_STEP[step] for step in steps}):
        lines.append(format_label("label.chapter", chapter=chapter))
    return lines


def _format_prefix(finding: Finding) -> str:
    """Return the status of `finding`, followed by its step or its localized title."""
    status = f"[{format_label(f'status.{finding.status}')}]"
    subject = finding.subject
    if subject in STEP_BY_NAME:
        return f"{status} {format_label('label.step', step=STEP_BY_NAME[subject])}:"
    return f"{status} {format_label(subject)}" if subject in CATALOG else status


def _format_finding(finding: Finding) -> tuple[str, str, list[str]]:
    """Return the text before and after the subject of `finding`, and the lines below.

    Consecutive findings for which all three are equal share a line.
    """
    error, prefix = finding.error, _format_prefix(finding)
    if not error or finding.status == "todo":
        return prefix, "", []
    if error.keys == ("blocked",):
        return prefix, f" <- {error.context['name']}", []
    if finding.status == "optional":
        return prefix, "", _format_details(error.context)
    if finding.status == "warning":
        return prefix, "", format_error(error)
    return prefix, "", format_error(error, finding.subject)


def _format_summary(findings: list[Finding], path: Path) -> list[str]:
    step_findings = [f for f in findings if f.subject in STEP_BY_NAME]
    report_findings = [f for f in findings if f.subject in REPORT_CHECKS]
    if not step_findings:
        return format_message("summary.load_failed")
    incomplete_steps = {
        STEP_BY_NAME[f.subject] for f in step_findings if not is_passing([f])
    }
    if incomplete_steps:
        is_blocked = any(f.error and f.error.keys == ("blocked",) for f in findings)
        lines = format_message("blocked") if is_blocked else []
        return lines + format_message(
            "summary.next_step",
            passed_count=len(CHAPTER_BY_STEP) - len(incomplete_steps),
            step=min(incomplete_steps),
            chapter=CHAPTER_BY_STEP[min(incomplete_steps)],
        )
    if not is_passing([f for f in findings if f not in report_findings]):
        return format_message("summary.file_failed")
    command = "make submit"
    if path != Path("mine/loss.py"):
        command += f" FILE={sanitize_value(quote(str(path)))}"
    key = "summary.passed" if is_passing(report_findings) else "summary.reports_failed"
    return [*format_message(key), INDENT + command]


def format_findings(findings: list[Finding], path: Path) -> str:
    """Return the output of `make check` for the `findings` of the file at `path`."""
    lines = [sanitize_value(path)]
    for (prefix, suffix, details), group in groupby(findings, _format_finding):
        subjects = ", ".join(f.subject for f in group if f.subject not in CATALOG)
        lines.append(f"{prefix} {subjects}{suffix}".rstrip())
        lines += [INDENT + line for line in details]
    return "\n".join([*lines, "", *_format_summary(findings, path)])
