"""Partition result rows into sections whose rows are comparable."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pplmeter.report.path_redaction import redact_paths, shorten_names
from pplmeter.results import Comparison, Failure, Result, ResultRow


@dataclass
class Section:
    """One reference's candidates at one stride, or one model's strides, on one text."""

    data: str
    short_names: dict[str, str]  # of every model and text in the report
    is_local: bool  # for the terminal: paths are not redacted, nor lists truncated
    # By id(row), for the whole report: the same model's result at its first stride
    first_strides: dict[int, Result]
    results: list[Result] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    # The conditions in which it differs from the report's other sections
    distinct_conditions: dict[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return ", ".join(self.distinct_conditions.values())

    @cached_property
    def candidates(self) -> list[Comparison]:
        return [row for row in self.results if isinstance(row, Comparison)]

    @cached_property
    def reference(self) -> Result | None:
        """The reference's result; of several, one that records its size."""
        rows = [row.reference for row in self.candidates]
        return max(rows, key=lambda row: row.stored_bytes is not None, default=None)

    @cached_property
    def has_same_windows(self) -> bool:
        """Whether all candidates were measured on the same windows."""
        references = (row.reference for row in self.candidates)
        return len({(row.sample, row.seed) for row in references}) < 2

    @cached_property
    def disambiguated_labels(self) -> dict[int, str]:
        """By id(row): a duplicate name, with its fingerprint or its ordinal."""
        rows = [*self.candidates, *filter(None, [self.reference])]
        name_counts = Counter(self.short_names[row.model] for row in rows)
        fingerprint_counts = Counter(row.fingerprint for row in self.candidates)
        labels = {}
        for ordinal, row in enumerate(self.candidates, 1):
            if name_counts[name := self.short_names[row.model]] > 1:
                is_unique = fingerprint_counts[row.fingerprint] == 1
                suffix = (
                    row.fingerprint[:6] if is_unique and row.fingerprint else ordinal
                )
                labels[id(row)] = f"{name} #{suffix}"
        return labels

    def get_label(self, row: ResultRow) -> str:
        """Return the name that identifies the model of `row` within this section."""
        return self.disambiguated_labels.get(id(row), self.short_names[row.model])

    def get_heading(self, row: Result) -> str:
        """Return the name that identifies `row` within the whole report."""
        has_several_strides = len(self.results) > 1 and not self.candidates
        stride = f"stride {row.stride}" if has_several_strides else ""
        return ", ".join(filter(None, [self.get_label(row), self.title, stride]))

    def accepts_failure(self, failure: Failure) -> bool:
        """Return whether this section compares candidates on the text of `failure`."""
        rows: list[ResultRow] = [*self.candidates, *self.failures]
        return any(row.data == failure.data for row in rows)

    def redact_text(self, text: str) -> str:
        return text if self.is_local else redact_paths(text, self.short_names)


def get_baseline(row: Result) -> Result:
    """Return the reference of `row`, or `row` itself if it is not a comparison."""
    return row.reference if isinstance(row, Comparison) else row


def get_baseline_key(row: Result) -> Hashable:
    """Identify the text and baseline of `row` by hash, as their names can vary."""
    baseline = get_baseline(row)
    return (
        (baseline.revision or baseline.model, baseline.dtype, baseline.quantization),
        (baseline.text_sha256, baseline.max_tokens, baseline.protocol, baseline.window),
    )


def get_section_key(row: Result) -> Hashable:
    return get_baseline_key(row), row.stride if isinstance(row, Comparison) else None


def find_first_strides(results: Sequence[Result]) -> dict[int, Result]:
    """Map id(row) to the first of `results` that differs from it only in stride."""
    repeat_counts: Counter[Hashable] = Counter()
    first_rows: dict[Hashable, Result] = {}
    first_strides = {}
    for row in results:
        candidate = row.model if isinstance(row, Comparison) else None
        key = get_baseline_key(row), candidate, row.fingerprint
        repeat_counts[key, row.stride] += 1  # a repeated stride starts another series
        series_key = key, repeat_counts[key, row.stride]
        first_strides[id(row)] = first_rows.setdefault(series_key, row)
    return first_strides


def build_sections(rows: Sequence[ResultRow], is_local: bool = False) -> list[Section]:
    """Partition `rows` into sections with `is_local`, comparisons first."""
    results = [row for row in rows if isinstance(row, Result)]
    named_rows = [*rows, *map(get_baseline, results)]
    short_names = shorten_names(row.data for row in named_rows)
    short_names |= shorten_names(row.model for row in named_rows)
    first_strides = find_first_strides(results)
    sections_by_key: dict[Hashable, Section] = {}
    for row in sorted(results, key=lambda row: not isinstance(row, Comparison)):
        new_section = Section(
            get_baseline(row).data, short_names, is_local, first_strides
        )
        sections_by_key.setdefault(get_section_key(row), new_section).results.append(
            row
        )
    sections = list(sections_by_key.values())
    for failure in (row for row in rows if isinstance(row, Failure)):
        matches = (section for section in sections if section.accepts_failure(failure))
        if (section := next(matches, None)) is None:
            sections.append(
                section := Section(failure.data, short_names, is_local, first_strides)
            )
        section.failures.append(failure)
    all_conditions = [get_conditions(section) for section in sections]
    for section, conditions in zip(sections, all_conditions, strict=True):
        section.distinct_conditions = {
            key: value
            for key, value in conditions.items()
            if any(other.get(key, value) != value for other in all_conditions)
        }
    return sections


def get_conditions(section: Section) -> dict[str, str]:
    """Return the conditions that can appear in the title of `section`."""
    conditions = {"text": section.short_names[section.data]}
    if section.results:
        row = get_baseline(section.results[0])
        conditions |= {"protocol": row.protocol, "window": f"window {row.window}"}
        if section.candidates:
            conditions["stride"] = f"stride {row.stride}"
    return conditions
