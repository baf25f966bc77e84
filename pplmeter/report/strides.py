"""Compare the results of one model on one text at different strides."""

from collections.abc import Sequence
from typing import NamedTuple

from pplmeter.core.units import perplexity_from_loss
from pplmeter.report.formatting import format_change, format_number, format_ratios
from pplmeter.report.sections import Section, get_baseline
from pplmeter.results import Comparison, Result


class StrideSeries(NamedTuple):
    """One model's results on one text, each at another stride and with its section."""

    entries: list[tuple[Section, Result]]

    @property
    def heading(self) -> str:
        section, row = self.entries[0]
        if len(self.entries) == 1:
            return section.get_heading(row)
        conditions = section.distinct_conditions | {"stride": ""}
        return ", ".join(filter(None, [section.get_label(row), *conditions.values()]))


def collect_stride_series(sections: Sequence[Section]) -> list[StrideSeries]:
    """Partition the results of `sections` into series that differ only in stride."""
    series: dict[int, StrideSeries] = {}
    for section in sections:
        for row in section.results:
            key = id(section.first_strides[id(row)])
            series.setdefault(key, StrideSeries([])).entries.append((section, row))
    return list(series.values())


def describe_stride_differences(section: Section) -> str:
    """Compare each result of `section` with the same model's at its first stride."""
    pairs = [
        (row, first)
        for row in section.results
        if (first := section.first_strides[id(row)]) is not row
    ]
    subject = "the reference's perplexity" if section.reference else "perplexity"
    sentences = [
        describe_perplexity_difference(subject, get_baseline(row), get_baseline(first))
        for row, first in (pairs[:1] if section.reference else pairs)
    ]
    sentences += [
        f"The change of {section.get_label(row)} is {format_change(row).estimate} at "
        f"stride {row.stride}, and {format_change(first).estimate} at stride "
        f"{first.stride}."
        for row, first in pairs
        if isinstance(row, Comparison) and isinstance(first, Comparison)
        if format_change(row).values and format_change(first).values
    ]
    if any(row.sample or first.sample for row, first in pairs):
        sentences.append(
            "Each stride has its own random windows, so the difference includes "
            "sampling error."
        )
    return " ".join(sentences)


def describe_perplexity_difference(subject: str, row: Result, first: Result) -> str:
    """Return a sentence on `subject`: the perplexity of `row` relative to `first`."""
    (change,) = format_ratios(perplexity_from_loss(row.loss - first.loss))
    if change == "0%":
        relation = "the same as"
    elif change.endswith("%"):
        relation = f"{change[1:]} {'higher' if change[0] == '+' else 'lower'} than"
    else:
        relation = f"{change} as high as"
    values = (format_number(result.perplexity, 2) for result in (row, first))
    return (
        f"At stride {row.stride}, {subject} is {relation} at stride {first.stride} "
        f"({' against '.join(values)})."
    )
