"""Format numbers for all output formats. The output is ASCII, for any terminal."""

import decimal
import math
from typing import NamedTuple

from pplmeter.core.intervals import Interval
from pplmeter.core.verdict import ROUNDING_TOLERANCE
from pplmeter.results import Comparison, GroupResult

MISSING_VALUE = "-"


def format_number(value: float | None, digits: int = 4) -> str:
    """Format `value` with `digits` decimals, or in scientific notation if extreme."""
    if value is None:
        return MISSING_VALUE
    is_fixed_point = value == 0 or 10 ** (1 - digits) <= abs(value) < 1e7
    return f"{value:.{digits}f}" if is_fixed_point else f"{value:.2e}"


def format_interval(interval: Interval | None) -> str:
    if interval is None:
        return MISSING_VALUE
    return f"[{format_number(interval[0], 2)}, {format_number(interval[1], 2)}]"


def format_count(count: int, noun: str) -> str:
    """Return `count` and the singular or plural of `noun`: "1,200 tokens"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def choose_size_unit(byte_count: float) -> tuple[float, str]:
    """Return the size in bytes and the symbol of the unit that suits `byte_count`."""
    if byte_count >= 1e9:
        return 1e9, "GB"
    return (1e6, "MB") if byte_count >= 1e6 else (1e3, "kB")


def format_size(byte_count: int | None) -> str:
    if byte_count is None:
        return MISSING_VALUE
    unit, symbol = choose_size_unit(byte_count)
    return f"{byte_count / unit:,.{2 if byte_count < 10 * unit else 1}f} {symbol}"


def format_agreement(fraction: float | None) -> str:
    """Format `fraction` as a percentage that is 100% only if `fraction` is 1."""
    if fraction is None:
        return MISSING_VALUE
    digits = 1 if fraction == 1 else max(1, math.ceil(-math.log10(1 - fraction)) - 2)
    return f"{fraction:.{digits}%}"


def format_upper_bound(fraction: float | None) -> str:
    """Format `fraction` as a percentage, rounded up to two significant digits."""
    if fraction is None:
        return MISSING_VALUE
    context = decimal.Context(prec=2, rounding=decimal.ROUND_CEILING)
    return f"{context.create_decimal(f'{fraction:.9g}'):%}"


def format_ratios(*ratios: float) -> list[str]:
    """Format `ratios`, an estimate and optionally its two bounds, as relative changes.

    There are enough decimals to distinguish the bounds from each other and from zero,
    so "+0.0% worse" cannot appear.
    """
    changes = [ratio - 1 for ratio in ratios]
    magnitudes = [abs(change) for change in changes if abs(change) > ROUNDING_TOLERANCE]
    resolutions = [*magnitudes, max(magnitudes, default=1) / 10]
    if len(changes) == 3 and changes[2] - changes[1] > ROUNDING_TOLERANCE:
        resolutions.append(changes[2] - changes[1])
    digits = min(max(1, math.ceil(-math.log10(min(1, *resolutions))) - 2), 4)
    return [
        format_percent_change(ratio, digits)
        if 0.01 < ratio < 10
        else format_multiplier(ratio)
        for ratio in ratios
    ]


def format_percent_change(ratio: float, digits: int) -> str:
    return f"{ratio - 1:+.{digits}%}" if abs(ratio - 1) > ROUNDING_TOLERANCE else "0%"


def format_multiplier(ratio: float) -> str:
    if ratio == math.inf:
        return "inf"
    return f"{ratio:,.0f}x" if 100 <= ratio < 1e6 else f"{ratio:.3g}x"


class FormattedChange(NamedTuple):
    """A candidate's relative change in `metric` from the reference."""

    metric: str  # "perplexity" or "bits per byte"
    values: list[str]  # empty, the estimate, or the estimate and its two bounds

    @property
    def estimate(self) -> str:
        unit = "" if self.metric == "perplexity" else " bits/byte"
        return self.values[0] + unit if self.values else MISSING_VALUE

    @property
    def interval(self) -> str:
        bounds = self.values[1:]
        return "[{}, {}]".format(*bounds) if bounds else MISSING_VALUE


def format_change(row: Comparison | GroupResult) -> FormattedChange:
    """Format the ratio of `row`; across tokenizers, its change in bits per byte."""
    if row.ratio is not None:
        values = format_ratios(row.ratio, *row.ratio_interval or ())
        return FormattedChange("perplexity", values)
    if isinstance(row, Comparison) and (bounds := row.bits_per_byte_change_interval):
        if row.bits_per_byte and (baseline := row.reference_bits_per_byte):
            values = format_ratios(
                row.bits_per_byte / baseline,
                *(1 + bound / baseline for bound in bounds),
            )
            return FormattedChange("bits per byte", values)
    return FormattedChange("perplexity", [])
