"""Build one result's tables by document and by group."""

from dataclasses import replace

from pplmeter.core.verdict import get_verdict
from pplmeter.metrics.ranking import (
    MAX_REPORTED_GROUPS,
    compute_excess_loss,
    find_worst_document,
    rank_documents,
    rank_groups,
)
from pplmeter.report.cells import format_change_cells, format_subset_cells
from pplmeter.report.formatting import (
    MISSING_VALUE,
    format_count,
    format_interval,
    format_number,
)
from pplmeter.report.path_redaction import shorten_names
from pplmeter.report.sections import Section
from pplmeter.report.table import Cells, Table, build_table
from pplmeter.results import Comparison, DocumentResult, Result

MAX_REPORTED_DOCUMENTS = 20  # in Markdown and HTML; the terminal lists all
DOCUMENT_COLUMNS = ["document", "id", "tokens", "reference", "perplexity"]
DOCUMENT_COLUMNS += ["ratio", "KL"]
GROUP_COLUMNS = ["group", "tokens", "reference", "perplexity"]
GROUP_COLUMNS += ["change", "95% interval", "KL", "verdict"]
MULTIPLE_COMPARISONS_NOTE = (
    "The verdicts are corrected for the number of groups, so an interval can exclude "
    "zero while its group is not distinguishable."
)


def build_breakdown_tables(section: Section, row: Result) -> list[Table]:
    """Return the document table and the group table of `row`, if it has them."""
    tables = build_document_table(section, row), build_group_table(section, row)
    return [table for table in tables if table.rows]


def build_document_table(section: Section, row: Result) -> Table:
    """Return the documents of `row`, with the worst one marked and named."""
    documents, notes = row.documents or [], []
    if worst := find_worst_document(row):
        notes.append(describe_worst_document(section, row, worst))
    if skipped_count := sum(document.skipped for document in documents):
        count = format_count(skipped_count, "document")
        notes.append(f"Skipped, with no token to score: {count}.")
    if len(documents) > MAX_REPORTED_DOCUMENTS and not section.is_local:
        notes.append(
            f"Listed: the {MAX_REPORTED_DOCUMENTS} of {len(documents):,} documents "
            "with the most excess loss, worst first. CSV and JSON list them all."
        )
        documents = rank_documents(row)[:MAX_REPORTED_DOCUMENTS]
    rows = [format_document_cells(section, document) for document in documents]
    title = f"Documents: {section.get_heading(row)}"
    table = build_table(rows, DOCUMENT_COLUMNS, title, " ".join(notes))
    badges = {i: "worst" for i, document in enumerate(documents) if document is worst}
    return replace(table, badges=badges)


def format_document_cells(section: Section, document: DocumentResult) -> Cells:
    return {
        "document": str(document.document),
        "id": MISSING_VALUE
        if document.id is None
        else section.redact_text(document.id),
        **format_subset_cells(document),
        "reference": format_number(document.reference_perplexity),
        "ratio": format_number(document.ratio),
        "KL": format_number(document.kl),
    }


def describe_worst_document(
    section: Section, row: Result, worst: DocumentResult
) -> str:
    """Name the document `worst` of `row`, and state the rule that chose it."""
    name = "" if worst.id is None else f" ({section.redact_text(worst.id)})"
    quantity = "loss" if worst.reference_loss is None else "change in loss"
    return (
        f"Document {worst.document}{name} is the worst: it has the most excess loss, "
        f"{format_number(compute_excess_loss(row, worst), 2)} nats. Excess loss is a "
        f"document's token count times the amount by which its mean {quantity} "
        "exceeds the whole text's."
    )


def build_group_table(section: Section, row: Result) -> Table:
    groups, notes = row.groups or [], []
    if any(
        group.verdict == "not distinguishable"
        and (bounds := group.ratio_interval)
        and get_verdict((bounds[0] - 1, bounds[1] - 1)) != group.verdict
        for group in groups
    ):
        notes.append(MULTIPLE_COMPARISONS_NOTE)
    if len(groups) > MAX_REPORTED_GROUPS and not section.is_local:
        is_paired = any(group.ratio is not None for group in groups)
        order = "verdict and then change" if is_paired else "perplexity"
        notes.append(
            f"Listed: the worst {MAX_REPORTED_GROUPS} of {len(groups):,} groups, by "
            f"{order}. CSV and JSON list them all."
        )
        groups = rank_groups(row)[:MAX_REPORTED_GROUPS]
    names = {} if section.is_local else shorten_names(group.group for group in groups)
    rows = [
        {"group": names.get(group.group, group.group), **format_subset_cells(group)}
        | (
            format_change_cells(group)
            if isinstance(row, Comparison)
            else {"95% interval": format_interval(group.interval)}
        )
        for group in groups
    ]
    title = f"Groups: {section.get_heading(row)}"
    return build_table(rows, GROUP_COLUMNS, title, " ".join(notes))
