"""What a run returns, and its form as JSON.

A field that format 1 lacks has a default, so that its stored lines still open.
"""

import json
import math
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from pplmeter.core.distributions import Array
from pplmeter.core.intervals import Interval
from pplmeter.notebook import render_rows

PYTHON_ONLY_FIELDS = ("tokens", "passages")


@dataclass(frozen=True)
class DocumentResult:
    """One document. The fields from reference_loss on are compare()'s."""

    document: int
    skipped: bool
    tokens_scored: int
    loss: float | None
    perplexity: float | None
    id: str | None = None
    reference_loss: float | None = None
    reference_perplexity: float | None = None
    ratio: float | None = None
    kl: float | None = None


@dataclass(frozen=True)
class GroupResult:
    """The documents of one group. The fields from reference_loss on are compare()'s."""

    group: str
    tokens_scored: int
    loss: float | None
    perplexity: float | None
    interval: Interval | None = None
    reference_loss: float | None = None
    reference_perplexity: float | None = None
    ratio: float | None = None
    ratio_interval: Interval | None = None
    kl: float | None = None
    verdict: str | None = None  # corrected for the number of groups
    top1_agreement: float | None = None
    # Of ratio, kl and top1_agreement; they hold for all groups at once.
    gate_intervals: dict[str, Interval] = field(default_factory=dict)
    missed_fraction: float | None = None


@dataclass(frozen=True)
class GateResult:
    """One gate. It is undecided if the evidence is on both sides of `limit`."""

    gate: str  # max_ratio, max_kl or min_top1
    limit: float
    outcome: str  # passed, failed or undecided
    reason: str


@dataclass(frozen=True)
class PassageSegment:
    """Whole characters of a passage, and the summed loss of the tokens in them."""

    text: str
    tokens: int  # 0 for context that was not scored
    loss: float | None = None
    reference_loss: float | None = None


@dataclass(frozen=True)
class Passage:
    """A span of the text with the highest loss, or the highest increase in it."""

    document: int
    id: str | None
    position: int  # of its first scored token
    pieces: list[PassageSegment]
    group: str | None = None


class JsonSerializable:
    """A row of output: one line of JSON, or a table in a notebook."""

    def to_json(self) -> str:
        return json.dumps(to_json_value(self), allow_nan=False)

    def _repr_html_(self) -> str:
        return ResultList([self])._repr_html_()


@dataclass(frozen=True, kw_only=True)
class Result(JsonSerializable):
    """A perplexity, and the conditions that reproduce it."""

    model: str
    perplexity: float
    interval: Interval | None
    loss: float
    bits_per_token: float
    bits_per_byte: float | None
    bits_per_character: float | None
    word_perplexity: float | None
    tokens_scored: int
    bytes_scored: int
    characters_scored: int
    words_scored: int
    unknown_tokens: int
    lost_bytes: int | None = None
    # How the text was split into windows
    protocol: str
    window: int
    stride: int
    bos: int | None
    prefix: list[int] | None = None
    max_tokens: int | None
    windows: int
    windows_in_text: int | None = None
    sample: int | None
    missed_fraction: float | None = None  # of the text; a sample may miss that much
    seed: int | None
    precision: float | None = None
    data: str
    text_sha256: str
    # The model and its runtime
    revision: str | None
    fingerprint: str | None = None  # of the weights, dtype, device and tokens
    dtype: str
    quantization: str | None
    device: str
    weights_bytes: int
    stored_bytes: int | None = None
    bits_per_weight: float | None = None
    caveats: list[str] = field(default_factory=list)  # limits of what was measured
    unmeasured: list[str] = field(default_factory=list)  # caveats that block a gate
    shortcuts: list[str]  # the optimizations that were applied
    fallbacks: dict[str, str] = field(default_factory=dict)  # the others, with reasons
    seconds: float
    tokens_per_second: float
    versions: dict[str, str]
    documents: list[DocumentResult] | None = field(repr=False)
    groups: list[GroupResult] | None = field(default=None, repr=False)
    tokens: dict[str, Array] = field(default_factory=dict, repr=False, compare=False)
    passages: list[Passage] = field(default_factory=list, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Comparison(Result):
    """A candidate's result, and its comparison with the reference's.

    The reference is measured on the same windows, which under --precision are not
    the same number for every candidate.
    """

    verdict: str
    reference_perplexity: float
    reference_bits_per_byte: float | None
    ratio: float | None = None
    ratio_interval: Interval | None = None
    kl: float | None = None
    kl_interval: Interval | None = None
    kl_percentiles: dict[str, float] | None = None
    top1_agreement: float | None = None
    top1_interval: Interval | None = None
    bits_per_byte_change_interval: Interval | None = None
    tokenizer_ratio: float | None = None  # if it was given the reference's tokens
    passed: bool | None = None
    gates: list[GateResult] = field(default_factory=list)
    note: str | None = None
    reference: Result = field(repr=False)


@dataclass(frozen=True)
class Failure(JsonSerializable):
    """A candidate that could not be measured."""

    model: str
    data: str
    error: str


ResultRow = Result | Failure


class ResultList[T](list[T]):
    """A list of results that a notebook shows as one table."""

    def _repr_html_(self) -> str:
        return render_rows([row for row in self if isinstance(row, Result | Failure)])


def to_json_value(value: Any) -> Any:
    """Return `value` in JSON's types. Infinity becomes a string that float() parses."""
    if is_dataclass(value):
        excluded = PYTHON_ONLY_FIELDS if isinstance(value, Result) else ()
        names = [item.name for item in fields(value) if item.name not in excluded]
        value = {name: getattr(value, name) for name in names}
    if isinstance(value, dict):
        return {name: to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return "Infinity" if value == math.inf else value


@cache  # a row may list 100,000 documents
def inspect_type(value_type: Any) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    """Return `value_type` without None, its origin and arguments, and field types."""
    if isinstance(value_type, UnionType):
        (value_type,) = set(get_args(value_type)) - {NoneType}
    items = fields(value_type) if is_dataclass(value_type) else ()
    field_types = {item.name: item.type for item in items}
    return value_type, get_origin(value_type), get_args(value_type), field_types


def from_json_value(value_type: Any, value: Any) -> Any:
    """Invert to_json_value() for a `value` that had the type `value_type`."""
    if value is None:
        return None
    value_type, origin, arguments, field_types = inspect_type(value_type)
    if field_types:
        return value_type(
            **{
                name: from_json_value(field_types[name], item)
                for name, item in value.items()
                if name in field_types
            }
        )
    if origin is dict:
        return {key: from_json_value(arguments[1], item) for key, item in value.items()}
    if origin in (list, tuple):
        return origin(from_json_value(arguments[0], item) for item in value)
    return float(value) if value_type is float else value


def parse_result_row(line: str) -> ResultRow:
    """Return the row whose to_json() is `line`."""
    value = json.loads(line)
    result_type = Comparison if "verdict" in value else Result
    row: ResultRow = from_json_value(
        Failure if "error" in value else result_type, value
    )
    return row
