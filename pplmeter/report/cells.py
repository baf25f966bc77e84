"""Format the fields of a result as table cells."""

from pplmeter.report.descriptions import get_gate_outcome
from pplmeter.report.formatting import (
    MISSING_VALUE,
    format_agreement,
    format_change,
    format_interval,
    format_number,
    format_size,
    format_upper_bound,
)
from pplmeter.report.table import Cells
from pplmeter.results import Comparison, DocumentResult, GroupResult, Result


def format_score_cells(row: Result) -> Cells:
    return {
        "perplexity": format_number(row.perplexity),
        "95% interval": format_interval(row.interval),
        "loss (nats)": format_number(row.loss),
        "bits/token": format_number(row.bits_per_token),
        "bits/byte": format_number(row.bits_per_byte),
        "bits/character": format_number(row.bits_per_character),
        "word perplexity": format_number(row.word_perplexity),
        "tokens scored": f"{row.tokens_scored:,}",
        "window/stride": f"{row.window}/{row.stride}",
    }


def format_cost_cells(row: Result) -> Cells:
    return {
        "size": format_size(row.stored_bytes),
        "bits/weight": format_number(row.bits_per_weight, 2),
        "tokens/s": f"{row.tokens_per_second:,.0f}",
    }


def format_change_cells(row: Comparison | GroupResult) -> Cells:
    change = format_change(row)
    return {
        "reference": format_number(row.reference_perplexity),
        "change": change.estimate,
        "95% interval": change.interval,
        "KL": format_number(row.kl),
        "verdict": row.verdict or MISSING_VALUE,
    }


def format_candidate_cells(row: Comparison) -> Cells:
    return {
        **format_score_cells(row) | format_cost_cells(row) | format_change_cells(row),
        "gates": get_gate_outcome(row) or MISSING_VALUE,
        "tokens": f"{row.tokens_scored:,}",
        "windows": f"{row.windows:,}",
        "could miss": format_upper_bound(row.missed_fraction),
        "KL p99": format_number((row.kl_percentiles or {}).get("99")),
        "top-1": format_agreement(row.top1_agreement),
    }


def format_subset_cells(subset: DocumentResult | GroupResult) -> Cells:
    is_scored = subset.tokens_scored > 0
    return {
        "tokens": f"{subset.tokens_scored:,}",
        "perplexity": format_number(subset.perplexity) if is_scored else "skipped",
    }
