"""Choose the candidate that the page highlights, and color the others by outcome."""

import math
from typing import NamedTuple

from pplmeter.core.verdict import ROUNDING_TOLERANCE
from pplmeter.report.descriptions import get_gate_outcome
from pplmeter.report.sections import Section
from pplmeter.results import Comparison


class Winner(NamedTuple):
    row: Comparison
    badge: str


def compute_relative_loss(row: Comparison, by_byte: bool) -> float:
    """Return the ratio of `row`; if `by_byte`, the ratio of its bits per byte.

    As in a gate, the ratio includes any cost of the candidate's own tokenizer.
    """
    if not by_byte and row.ratio is not None:
        return row.ratio * max(row.tokenizer_ratio or 1, 1)
    if row.bits_per_byte is None or not row.reference_bits_per_byte:
        return math.inf
    return row.bits_per_byte / row.reference_bits_per_byte


def choose_winner(section: Section) -> Winner | None:
    """Return the best candidate of `section`, or None if the results support none.

    With gates it is the smallest that passes. Without them it is the one whose loss is
    lowest relative to the reference's, provided that it has a verdict, no tie and
    nothing unmeasured.
    """
    by_byte = any(row.ratio is None for row in section.candidates)
    losses = {
        id(row): compute_relative_loss(row, by_byte) for row in section.candidates
    }
    rows = sorted(section.candidates, key=lambda row: losses[id(row)])
    if any(row.passed is not None for row in rows):
        passed = [row for row in rows if row.passed]
        if all(row.stored_bytes for row in passed):
            passed.sort(key=lambda row: row.stored_bytes or 0)
        return Winner(passed[0], "recommended") if passed else None
    if len(rows) < 2 or rows[0].verdict == "undecided" or rows[0].unmeasured:
        return None
    is_lowest = losses[id(rows[0])] < losses[id(rows[1])] - ROUNDING_TOLERANCE
    return Winner(rows[0], "lowest loss") if is_lowest else None


def get_accent_class(row: Comparison, winner: Winner | None) -> str:
    """Return the CSS class that colors `row`; its gates take precedence."""
    if winner and winner.row is row:
        return "winner"
    return get_gate_outcome(row) or row.verdict.split()[0]


def describe_selection(section: Section) -> str:
    """Say which candidates of `section` pass the gates, and which one is the winner."""
    gated = [row for row in section.candidates if row.passed is not None]
    if (winner := choose_winner(section)) is None:
        is_undecided = "undecided" in map(get_gate_outcome, gated)
        verb = "has been shown to pass" if is_undecided else "passes"
        return f"No candidate {verb} the gates." if gated else ""
    label = section.get_label(winner.row)
    if not gated:
        return f"{label} has the lowest loss. No gates were set."
    passed = [row for row in gated if row.passed]
    if len(passed) == 1:
        only = "Only " if len(gated) == len(section.candidates) > 1 else ""
        return f"{only}{label} passes the gates."
    sentence = f"{len(passed)} candidates pass the gates."
    if all(row.stored_bytes for row in passed):
        return f"{sentence} The smallest of them is {label}."
    return f"{sentence} Of them, {label} has the lowest loss."
