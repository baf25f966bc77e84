"""Describe one result in English: its outcome, its conditions and its warnings."""

import re
from decimal import Decimal

from pplmeter.core.verdict import ROUNDING_TOLERANCE
from pplmeter.metrics.ranking import rank_groups
from pplmeter.report.formatting import (
    format_agreement,
    format_change,
    format_count,
    format_number,
    format_upper_bound,
)
from pplmeter.results import Comparison, Result


def get_gate_outcome(row: Comparison) -> str:
    """Return "passed", "failed" or "undecided" for the gates of `row`; "" if none."""
    if row.passed is None:
        return ""
    outcomes = {gate.outcome for gate in row.gates}
    is_undecided = "undecided" in outcomes and "failed" not in outcomes
    return "passed" if row.passed else "undecided" if is_undecided else "failed"


def describe_result(row: Result, reference: Result | None) -> str:
    """Return the summary sentence of `row`, without its subject, the model's name.

    The size of a candidate is given relative to that of `reference`.
    """
    if not isinstance(row, Comparison):
        bounds = describe_bounds([format_number(x, 2) for x in row.interval or ()])
        return f"has a perplexity of {format_number(row.perplexity, 2)}{bounds}."
    sentence = describe_change(row)
    if row.stored_bytes and reference and reference.stored_bytes:
        fraction = row.stored_bytes / reference.stored_bytes
        sentence += f", at {fraction:.{0 if fraction >= 0.1 else 1}%} of the size"
    return f"{sentence}{describe_prediction_shift(row)}."


def describe_prediction_shift(row: Comparison) -> str:
    """Return the clause on the top-1 agreement and KL of `row`; "" if it has none.

    Perplexity averages gains and losses, so it can be unchanged by a large shift.
    """
    if row.top1_agreement is None or row.kl is None:
        return ""
    kl = format_number(row.kl if row.kl > ROUNDING_TOLERANCE else 0.0)
    if row.top1_agreement == 1:
        return f"; its top-1 prediction is always the reference's (KL {kl})"
    # The complement of the table's figure, with the same number of decimals
    mismatch = 100 - Decimal(format_agreement(row.top1_agreement).removesuffix("%"))
    conjunction = ", but" if row.verdict == "not distinguishable" else ";"
    return (
        f"{conjunction} its top-1 prediction differs on {mismatch:f}% of tokens "
        f"(KL {kl})"
    )


def describe_change(row: Comparison) -> str:
    """Return the clause that gives the verdict of `row` and its relative change."""
    metric, values = format_change(row)
    if not values:
        return "cannot be compared with the reference"
    if values[0] == "inf":
        return f"raises {metric} beyond the floating-point range"
    if row.verdict in ("worse", "better"):
        verb, sign = ("raises", "+") if row.verdict == "worse" else ("lowers", "-")
        estimate, *bounds = (value.removeprefix(sign) for value in values)
        bounds = bounds[::-1] if row.verdict == "better" else bounds
        preposition = "to " if estimate.endswith("x") else ""
        return f"{verb} {metric} {preposition}{estimate}{describe_bounds(bounds)}"
    if set(values) == {"0%"}:
        return f"leaves {metric} unchanged"
    change = f"{values[0]}{describe_bounds(values[1:])}"
    if row.verdict == "undecided":
        return f"has no verdict: {metric} moves {change}"
    return f"shows no clear change in {metric} ({change})"


def describe_bounds(bounds: list[str]) -> str:
    return ", between {} and {}".format(*bounds) if bounds else ""


def describe_worst_group(row: Result) -> list[str]:
    """Name the group of `row` that regressed most, which its mean can conceal."""
    groups = rank_groups(row)
    regressed = [group for group in groups if group.verdict == "worse"]
    if not regressed or len(groups) < 2:
        return []
    worst = regressed[0]
    return [
        f"Worse in {len(regressed)} of {len(groups)} groups, most in {worst.group}: "
        f"{format_change(worst).estimate}."
    ]


def describe_sample(row: Result, include_count: bool = True) -> str:
    count = f"{row.sample:,} " if include_count else ""
    total = f" of {row.windows_in_text:,}" if row.windows_in_text else ""
    return f"{count}random windows{total}"


def describe_missed_fraction(row: Result) -> str:
    bound = format_upper_bound(row.missed_fraction)
    return f"could have missed damage in up to {bound} of the text (95% confidence)"


def describe_coverage(row: Result) -> str:
    """Say which part of the text `row` measured; "" if it measured all of it."""
    sentences = [f"Based on a sample: {describe_sample(row)}."] if row.sample else []
    if row.sample and row.missed_fraction is not None:
        sentences.append(f"It {describe_missed_fraction(row)}.")
    if row.max_tokens:
        sentences.append(f"Only the text's first {row.max_tokens:,} tokens were used.")
    return " ".join(sentences)


def describe_prefix(row: Result) -> str:
    token_ids = row.prefix or ([] if row.bos is None else [row.bos])
    return f"BOS id {' '.join(map(str, token_ids))}" if token_ids else "no BOS"


def describe_runtime(row: Result) -> str:
    """Return the quantization, dtype, device and abbreviated revision of `row`."""
    weights = f"{row.quantization} weights, " if row.quantization else ""
    abbreviated = re.sub(r"([0-9a-f]{12})[0-9a-f]+", r"\1", row.revision or "")
    revision = f", revision {abbreviated}" if abbreviated else ""
    return f"{weights}computed in {row.dtype} on {row.device}{revision}"


def list_remarks(row: Result) -> list[str]:
    """Return the caveats, tokenization losses, note and gate reasons of `row`."""
    remarks = [*row.caveats]
    if row.unknown_tokens:
        remarks.append(format_count(row.unknown_tokens, "unknown token"))
    if row.lost_bytes:
        lost_bytes = format_count(row.lost_bytes, "byte")
        remarks.append(f"its tokens lose {lost_bytes} of the text")
    if isinstance(row, Comparison):
        if row.tokenizer_ratio is not None:
            ratio = format_number(row.tokenizer_ratio)
            remarks.append(f"tokenizer_ratio is {ratio}, which the change excludes")
        note = row.note or ""
        remarks += [note] if note else []
        remarks += [gate.reason for gate in row.gates if gate.reason not in note]
    return list(dict.fromkeys(remarks))
