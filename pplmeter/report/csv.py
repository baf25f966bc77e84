"""Render rows as CSV: unrounded numbers under the JSON keys, in fixed columns."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from pplmeter.errors import escape_control_characters
from pplmeter.results import Comparison, Failure, ResultRow

COLUMNS = """model data scope group document id tokens_scored perplexity interval_low
interval_high loss bits_per_token bits_per_byte bits_per_character word_perplexity
reference_model reference_perplexity reference_bits_per_byte ratio ratio_interval_low
ratio_interval_high bits_per_byte_change_interval_low bits_per_byte_change_interval_high
kl kl_interval_low kl_interval_high kl_p99 top1_agreement top1_interval_low
top1_interval_high verdict passed gates stored_bytes bits_per_weight
reference_stored_bytes weights_bytes tokens_per_second protocol window stride bos
max_tokens windows windows_in_text sample seed precision text_sha256 revision
fingerprint dtype quantization device caveats versions note error
missed_fraction tokenizer_ratio""".split()
# The record of a group or a document repeats these to identify its result.
KEY_COLUMNS = "model", "data", "reference_model", "stride", "fingerprint"
FORMULA_PREFIXES = tuple("=+-@＝＋－＠")


def render_csv(rows: Sequence[ResultRow]) -> str:
    """Return `rows` as CSV. Strings are quoted, so no other delimiter splits them."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(COLUMNS)
    for row in rows:
        for record in iter_records(row):
            writer.writerow([escape_cell(record.get(column)) for column in COLUMNS])
    return buffer.getvalue().removesuffix("\n")


def escape_cell(value: object) -> object:
    """Escape a string `value` that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    text = value if value.isprintable() else escape_control_characters(value)
    return "'" + text if text.lstrip().startswith(FORMULA_PREFIXES) else text


def flatten_fields(result: object) -> dict[str, Any]:
    """Return the fields of `result`, with NAME_low and NAME_high for each interval."""
    record = dict(vars(result))
    for name, value in vars(result).items():
        if value and name.endswith("interval"):
            record[f"{name}_low"], record[f"{name}_high"] = value
    return record


def iter_records(row: ResultRow) -> Iterator[dict[str, Any]]:
    """Yield the record of `row` itself, then those of its groups and documents."""
    record = flatten_fields(row) | {"scope": "text"}
    if isinstance(row, Failure):
        yield record
        return
    record["caveats"] = "; ".join(row.caveats)
    record["versions"] = ", ".join(map(" ".join, row.versions.items()))
    if isinstance(row, Comparison):
        record["reference_model"] = row.reference.model
        record["reference_stored_bytes"] = row.reference.stored_bytes
        record["kl_p99"] = (row.kl_percentiles or {}).get("99")
        record["gates"] = "; ".join(gate.reason for gate in row.gates)
    yield record
    key = {column: record.get(column) for column in KEY_COLUMNS}
    for scope, subsets in ("group", row.groups), ("document", row.documents):
        for subset in subsets or []:
            yield key | flatten_fields(subset) | {"scope": scope}
