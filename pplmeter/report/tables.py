"""Build a section's summary tables: scores, comparison, models and conditions."""

from dataclasses import replace

from pplmeter.report.breakdowns import build_breakdown_tables
from pplmeter.report.cells import (
    format_candidate_cells,
    format_cost_cells,
    format_score_cells,
)
from pplmeter.report.descriptions import (
    describe_missed_fraction,
    describe_prefix,
    describe_runtime,
    describe_sample,
    list_remarks,
)
from pplmeter.report.sections import Section, get_baseline
from pplmeter.report.selection import choose_winner
from pplmeter.report.strides import describe_stride_differences
from pplmeter.report.table import Table, build_table
from pplmeter.results import Result

DIFFERENT_WINDOWS_NOTE = (
    "The candidates were measured on different windows, so compare each perplexity "
    "only with the reference in its own row. The changes can be compared."
)
DIFFERENT_TOKENIZERS_NOTE = (
    "Perplexities under different tokenizers cannot be compared; bits/byte can."
)
REPORTED_PACKAGES = "lossbook", "torch", "transformers", "llama.cpp"


def build_summary_tables(section: Section) -> list[Table]:
    """Return the metrics of `section`, and the conditions that reproduce them."""
    if section.reference:
        tables = build_comparison_tables(section, section.reference)
    else:
        tables = [build_score_table(section)]
    notes = filter(None, [tables[0].note, describe_stride_differences(section)])
    tables[0] = replace(tables[0], note=" ".join(notes))
    tables += [build_model_table(section), build_condition_table(section)]
    return [table for table in tables if table.rows]


def build_all_tables(section: Section) -> list[Table]:
    """Return the summary tables of `section`, then the breakdowns of each result."""
    tables = build_summary_tables(section)
    for row in section.results:
        tables += build_breakdown_tables(section, row)
    return tables


def build_score_table(section: Section) -> Table:
    """Return the metrics of `section` with one column for each stride."""
    columns = [format_score_cells(row) for row in section.results]
    metrics = columns[0] if columns else {}
    rows = [[metric, *(column[metric] for column in columns)] for metric in metrics]
    header = ["measure", *(f"stride {row.stride}" for row in section.results)]
    return Table("", header, rows, is_transposed=True)


def build_comparison_tables(section: Section, reference: Result) -> list[Table]:
    """Return the verdicts of `section`, then its other metrics, `reference` first."""
    candidates = [
        {"model": section.get_label(row)} | format_candidate_cells(row)
        for row in section.candidates
    ]
    failures = [
        {"model": section.get_label(row), "verdict": "error"}
        for row in section.failures
    ]
    baseline = format_score_cells(reference) | format_cost_cells(reference)
    baseline["model"] = section.get_label(reference)
    baseline |= {"95% interval": "", "verdict": "reference"}
    verdict_columns = ["perplexity", "change", "95% interval", "verdict", "gates"]
    metric_columns = ["size", "bits/weight", "bits/byte", "KL", "KL p99", "top-1"]
    has_same_tokens = all(row.ratio is not None for row in section.candidates)
    note = "" if has_same_tokens else DIFFERENT_TOKENIZERS_NOTE
    sample_tables = []
    if not section.has_same_windows:
        # An absolute value is comparable only with the reference's on its windows.
        verdict_columns.remove("perplexity")
        metric_columns.remove("bits/byte")
        columns = [
            "model",
            "windows",
            "tokens",
            "could miss",
            "reference",
            "perplexity",
        ]
        sample_note, note = f"{DIFFERENT_WINDOWS_NOTE} {note}".strip(), ""
        sample_tables = [build_table(candidates, columns, note=sample_note)]
    rows = [baseline, *candidates]
    verdicts = build_table(rows + failures, ["model", *verdict_columns], note=note)
    winner = choose_winner(section)
    badges = {
        index: winner.badge
        for index, row in enumerate(section.candidates, 1)
        if winner and row is winner.row
    }
    return [
        replace(verdicts, badges=badges),
        *sample_tables,
        build_table(rows, ["model", *metric_columns, "tokens/s"]),
    ]


def build_model_table(section: Section) -> Table:
    """Return the runtime and remarks of each model in `section`, or its error."""
    reference, rows = section.reference, []
    for row in [reference, *section.results] if reference else section.results:
        details = [describe_runtime(row)]
        if section.is_local and section.short_names[row.model] != row.model:
            details.insert(0, row.model)
        if reference and describe_prefix(row) != describe_prefix(reference):
            details.append(describe_prefix(row))
        if not reference and row.stored_bytes:
            costs = format_cost_cells(row)
            details.append(f"{costs['size']}, {costs['bits/weight']} bits per weight")
        description = section.redact_text("; ".join(details + list_remarks(row)))
        if (cells := [section.get_label(row), description]) not in rows:
            rows.append(cells)
    rows += [
        [section.get_label(failure), f"error: {section.redact_text(failure.error)}"]
        for failure in section.failures
    ]
    return Table("", ["model", "what ran"], rows, is_transposed=True)


def build_condition_table(section: Section) -> Table:
    """Return the text, protocol, sample and library versions of `section`."""
    name = section.data if section.is_local else section.short_names[section.data]
    conditions = {"text": [name]}
    if section.results:
        baseline = get_baseline(section.results[0])
        protocol = [baseline.protocol, describe_prefix(baseline)]
        if baseline.max_tokens:
            protocol.append(f"first {baseline.max_tokens:,} tokens")
        conditions = {
            "text": [f"{name} (sha256 {baseline.text_sha256[:12]})"],
            "protocol": [", ".join(protocol)],
        }
        cells = format_score_cells(baseline)
        if section.candidates:
            conditions["window/stride"] = [cells["window/stride"]]
        if section.candidates and section.has_same_windows:
            conditions["tokens scored"] = [cells["tokens scored"]]
        if any(row.sample for row in section.results):
            conditions["sample"] = [
                describe_sampling(row, section.has_same_windows)
                for row in section.results
            ]
        conditions["versions"] = [describe_versions(row) for row in section.results]
    rows = [
        [condition, description]
        for condition, values in conditions.items()
        if (description := "; ".join(dict.fromkeys(values)))
    ]
    return Table("", ["condition", "value"], rows, is_transposed=True)


def describe_sampling(row: Result, include_count: bool) -> str:
    """Return how the windows of `row` were drawn, and how many if `include_count`."""
    if not row.sample:
        return "all windows"
    target = f", to a precision of {100 * row.precision:g}%" if row.precision else ""
    description = f"{describe_sample(row, include_count)}, seed {row.seed}{target}"
    if include_count and row.missed_fraction is not None:
        description += f", which {describe_missed_fraction(row)}"
    return description


def describe_versions(row: Result) -> str:
    """Return the versions of REPORTED_PACKAGES that `row` and its reference used."""
    versions = (
        f"{package} {version}"
        for result in (row, get_baseline(row))
        for package, version in result.versions.items()
        if package in REPORTED_PACKAGES
    )
    return ", ".join(dict.fromkeys(versions))
