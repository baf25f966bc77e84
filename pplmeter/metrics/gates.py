"""Check a comparison against its thresholds, all under one rule of evidence.

A full run is judged by its value. A sample fails by its interval, and passes only if
the text that it could have missed might be ruined without crossing the threshold. Each
group is held to the threshold too. Only the fields of a Comparison are read, so a
stored row can be judged again.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pplmeter.core.intervals import MIN_TOKENS, Interval
from pplmeter.core.sampling import WORST_DAMAGE, count_missed_windows, is_decided
from pplmeter.core.verdict import is_within_limit
from pplmeter.errors import format_option
from pplmeter.options import Gates
from pplmeter.results import Comparison, GateResult, GroupResult


class Gate(NamedTuple):
    """A threshold on a field of a Comparison, and of each of its groups."""

    label: str
    field: str
    interval_field: str
    to_damage: Callable[[float], float]  # to a per-token mean for which more is worse
    is_in_nats: bool = True


def compute_log_ratio(ratio: float) -> float:
    return math.log(ratio) if ratio else -math.inf


GATES = {
    "max_ratio": Gate("ratio", "ratio", "ratio_interval", compute_log_ratio),
    "max_kl": Gate("KL", "kl", "kl_interval", float),
    "min_top1": Gate(
        "top-1 agreement", "top1_agreement", "top1_interval", lambda x: 1 - x, False
    ),
}


class Evidence(NamedTuple):
    """What the whole text, or one group, shows about one gate."""

    description: str
    damage: Interval  # in the units of Gate.to_damage
    missed_damage: float  # what the unsampled text may add to it
    is_sample: bool
    is_group: bool = False

    def get_outcome(self, limit: float) -> bool | None:
        """Return whether the damage is within `limit`, or None if it is not known."""
        lower, upper = self.damage
        if self.is_group and not self.is_sample:  # it fails only beyond its noise
            return lower <= limit
        return is_within_limit((lower, upper + self.missed_damage), limit)

    def is_final(self, limit: float) -> bool:
        """Return whether a growing sample may stop at this outcome for `limit`."""
        return not self.is_sample or is_decided(self.damage, limit, self.missed_damage)


def get_missed_fraction(row: Comparison) -> float | None:
    """Return `row.missed_fraction`, or an estimate if an older release stored `row`."""
    if row.sample is None or row.missed_fraction is not None:
        return row.missed_fraction
    total = row.windows_in_text or 1000 * row.sample  # format 1 did not record it
    return min(count_missed_windows(row.sample / total) / total, 1)


def build_evidence(
    gate: Gate,
    row: Comparison,
    estimate: float,
    interval: Interval | None,
    missed_fraction: float | None,
) -> Evidence:
    """Convert the `estimate` and `interval` of a part of `row` to damage for `gate`.

    A `missed_fraction` of None means that all of that part was measured.
    """
    description = f"{gate.label} {estimate:.4f}"
    if interval:
        description += " [{:.4f}, {:.4f}]".format(*interval)
    lower, upper = sorted(map(gate.to_damage, interval or (estimate, estimate)))
    if interval is None and missed_fraction is not None:
        lower, upper = -math.inf, math.inf
    if gate.is_in_nats and (row.tokenizer_ratio or 0) > 1:
        description += f" with its tokenizer's ratio {row.tokenizer_ratio:.4f}"
        cost = compute_log_ratio(row.tokenizer_ratio or 1)
        lower, upper = lower + cost, upper + cost
    missed_damage = (missed_fraction or 0) * (WORST_DAMAGE if gate.is_in_nats else 1)
    is_sample = missed_fraction is not None
    return Evidence(description, (lower, upper), missed_damage, is_sample)


def build_group_evidence(gate: Gate, row: Comparison, group: GroupResult) -> Evidence:
    interval = group.gate_intervals.get(gate.field)
    missed_fraction = group.missed_fraction
    if not group.gate_intervals and row.sample:  # an older release stored the row
        missed_fraction = 1.0
    estimate = getattr(group, gate.field)
    evidence = build_evidence(gate, row, estimate, interval, missed_fraction)
    description = f"{evidence.description} in group {group.group!r}"
    return evidence._replace(description=description, is_group=True)


def iter_evidence(gate: Gate, row: Comparison) -> Iterator[Evidence]:
    """Yield the evidence of `row` for `gate`: the whole text's, then each group's."""
    interval = getattr(row, gate.interval_field) if row.sample else None
    estimate = getattr(row, gate.field)
    yield build_evidence(gate, row, estimate, interval, get_missed_fraction(row))
    for group in row.groups or []:
        is_too_short = not group.gate_intervals and group.tokens_scored < MIN_TOKENS
        is_skipped = is_too_short and group.missed_fraction is None
        if not is_skipped and getattr(group, gate.field) is not None:
            yield build_group_evidence(gate, row, group)


def find_obstacle(gate: Gate, row: Comparison) -> str | None:
    """Return what `row` lacks for `gate` to be judged at all, if anything."""
    if row.ratio is None:
        return "the reference's tokenizer"
    if getattr(row, gate.field) is None:
        return "LM heads of the same vocabulary size"
    if row.tokens_scored < MIN_TOKENS:
        return f"{MIN_TOKENS} scored tokens or more, not {row.tokens_scored}"
    return None


def describe_failure(violations: list[Evidence], option: str) -> str:
    """Name the whole text and the worst group among the `violations` of `option`."""
    groups = [item for item in violations if item.is_group]
    named = [item for item in violations if not item.is_group]
    if groups:
        named.append(max(groups, key=lambda item: item.damage[0]))
    subject = " and ".join(item.description for item in named)
    verb = "violates" if len(named) == 1 else "violate"
    others = f" (the worst of {len(groups)} such groups)" if len(groups) > 1 else ""
    return f"{subject} {verb} {option}{others}"


def evaluate_gate(name: str, limit: float, row: Comparison) -> GateResult:
    """Judge `row` by the gate `name` with threshold `limit`."""
    gate, option = GATES[name], format_option(name, limit)
    if obstacle := find_obstacle(gate, row):
        return GateResult(name, limit, "undecided", f"{option} needs {obstacle}")
    evidence = list(iter_evidence(gate, row))
    outcomes = [item.get_outcome(gate.to_damage(limit)) for item in evidence]
    if False in outcomes:
        pairs = zip(evidence, outcomes, strict=True)
        violations = [item for item, outcome in pairs if outcome is False]
        return GateResult(name, limit, "failed", describe_failure(violations, option))
    if row.unmeasured:
        reason = f"{option} cannot pass: {row.unmeasured[0]}"
        return GateResult(name, limit, "undecided", reason)
    if None in outcomes:
        reason = (
            f"{evidence[outcomes.index(None)].description} may violate {option} in "
            f"the text that was not sampled; {format_option('precision')} draws "
            "windows until it is decided"
        )
        return GateResult(name, limit, "undecided", reason)
    reason = f"{evidence[0].description} meets {option}"
    return GateResult(name, limit, "passed", reason)


def are_gates_decided(gates: Gates, row: Comparison) -> bool:
    """Return whether a larger sample than that of `row` cannot change `passed`."""
    can_pass, is_all_final = not row.unmeasured, True
    for name, limit in gates.limits.items():
        gate = GATES[name]
        if getattr(row, gate.field) is None:
            can_pass = False
            continue
        for evidence in iter_evidence(gate, row):
            if not evidence.is_final(gate.to_damage(limit)):
                is_all_final = False
            elif not evidence.get_outcome(gate.to_damage(limit)):
                return True
    return is_all_final or not can_pass


def apply_gates(row: Comparison, gates: Gates) -> Comparison:
    """Return `row` judged by `gates`, in place of any that it was judged by."""
    note = row.note or ""
    for earlier in row.gates:
        note = note.replace(f"; {earlier.reason}", "").replace(earlier.reason, "")
    results = [evaluate_gate(name, limit, row) for name, limit in gates.limits.items()]
    reasons = [gate.reason for gate in results if gate.outcome == "undecided"]
    return replace(
        row,
        passed=all(gate.outcome == "passed" for gate in results) if results else None,
        gates=results,
        note="; ".join(filter(None, [note, *reasons])) or None,
    )
