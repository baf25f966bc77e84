"""The result types of a check."""

from __future__ import annotations

from typing import Literal, NamedTuple

Status = Literal["pass", "warning", "fail", "todo", "blocked", "optional"]


class CheckError(Exception):
    """A failed check.

    Attributes:
        keys: Sections of messages.ini. "mismatch" and "not_implemented" have no text.
        context: Values for the placeholders of those messages. The entries `call`,
            `expected`, `actual`, `code` and `error` are also printed as details.
    """

    def __init__(self, *keys: str, **context: object) -> None:
        super().__init__(keys, context)
        self.keys = keys
        self.context = context


class Finding(NamedTuple):
    """The result for `subject`: "file", a lab name, a report or an optional check."""

    subject: str
    status: Status
    error: CheckError | None = None


def is_passing(findings: list[Finding]) -> bool:
    """Return whether every required check among `findings` passed."""
    return all(
        finding.status in ("pass", "warning", "optional") for finding in findings
    )
