"""Build the page's charts. Charts of the same quantity share their axes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pplmeter.report.chart_layout import Axis, Chart, ScatterPoint, build_axis
from pplmeter.report.curves import Point, compute_curves
from pplmeter.report.descriptions import describe_result
from pplmeter.report.formatting import choose_size_unit, format_change
from pplmeter.report.sections import Section
from pplmeter.report.selection import choose_winner, get_accent_class
from pplmeter.report.strides import StrideSeries
from pplmeter.results import Comparison, Result

SCATTER_HEIGHT, CURVE_HEIGHT = 320, 246
# The minimum spans of a y axis, at which rounding error is drawn on the zero line
MIN_SPAN_NATS, MIN_SPAN_PERCENT = 0.02, 1.0
MAX_PLOTTED_RATIO = 3  # a higher one is clipped, since it would compress the others
MAX_SHORT_LABEL_LENGTH = 14


def format_si_count(count: float) -> str:
    """Format `count` with an SI prefix: 1500 is "1.5k"."""
    if count >= 1e6:
        return f"{count / 1e6:,g}M"
    return f"{count / 1e3:,g}k" if count >= 1e3 else f"{count:,g}"


class CurveCharts(NamedTuple):
    charts: list[Chart]
    notes: list[str]


def build_curve_charts(all_series: Sequence[StrideSeries]) -> list[CurveCharts]:
    """Return the loss charts of each of `all_series`, with its strides overlaid."""
    curves_by_row = {
        id(row): (section.data, compute_curves(row))
        for series in all_series
        for section, row in series.entries
    }
    x_values: dict[tuple[str, str], list[float]] = defaultdict(list)
    y_values: dict[str, list[float]] = defaultdict(list)
    for data, curves in curves_by_row.values():
        for curve in curves:
            for point in [*segment for segment in curve.segments]:
                x_values[data, curve.x_title].append(point.x)
                y_values[curve.y_title] += point.lower, point.upper

    def build_charts(series: StrideSeries) -> CurveCharts:
        charts: dict[tuple[str, str], Chart] = {}
        notes = []
        for index, (_, row) in enumerate(series.entries):
            data, curves = curves_by_row[id(row)]
            for x_title, y_title, segments, note in curves:
                prefix = f"Stride {row.stride}. " if len(series.entries) > 1 else ""
                notes += [prefix + note] if note else []
                if not segments:
                    continue
                if (x_title, y_title) not in charts:
                    charts[x_title, y_title] = Chart(
                        build_axis(
                            x_title, x_values[data, x_title], 4, format_si_count
                        ),
                        build_axis(
                            y_title, y_values[y_title], MIN_SPAN_NATS, "{:,g}".format
                        ),
                        CURVE_HEIGHT,
                        [[] for _ in series.entries],
                    )
                charts[x_title, y_title].series[index] = segments
        return CurveCharts(list(charts.values()), notes)

    return [build_charts(series) for series in all_series]


def compute_percent_changes(row: Comparison) -> list[float]:
    """Return the change in perplexity of `row` and its bounds; [] without a ratio."""
    if row.ratio is None:
        return []
    bounds = row.ratio_interval or (row.ratio, row.ratio)
    return [100 * (ratio - 1) for ratio in (row.ratio, *bounds)]


def compute_gauge_percent(row: Comparison, y_axis: Axis) -> float:
    """Return the magnitude of the change of `row`, in percent of that of `y_axis`."""
    extent = max(y_axis.maximum, -y_axis.minimum)
    return round(100 * min(abs(compute_percent_changes(row)[0]) / extent, 1), 1)


def is_outlier(row: Comparison) -> bool:
    return (row.ratio or 1) > MAX_PLOTTED_RATIO


def build_scatter_charts(sections: Sequence[Section]) -> list[Chart | None]:
    """Return the plot of perplexity change against size for each of `sections`."""
    rows = [*section.candidates for section in sections]
    rows = [row for row in rows if row.ratio is not None]
    changes = [*compute_percent_changes(row) for row in rows if not is_outlier(row)]
    maximum = max(changes, default=100 * (MAX_PLOTTED_RATIO - 1))
    if changes and any(map(is_outlier, rows)):
        maximum *= 1.3  # a margin for the markers of the outliers
    y_values = [min(y, 100 * MAX_PLOTTED_RATIO) for y in [*changes, maximum]]
    y_title = "Change in perplexity"
    y_axis = build_axis(y_title, y_values, MIN_SPAN_PERCENT, "{:+g}%".format)
    references = [section.reference for section in sections if section.reference]
    sizes = [row.stored_bytes for row in [*rows, *references] if row.stored_bytes]
    unit, symbol = choose_size_unit(max(sizes, default=0))
    x_values = [size / unit for size in sizes]
    x_axis = build_axis(f"Size ({symbol})", x_values, 0.01, format_si_count)
    return [build_scatter_chart(section, x_axis, y_axis, unit) for section in sections]


def build_scatter_chart(
    section: Section, x_axis: Axis, y_axis: Axis, size_unit: float
) -> Chart | None:
    """Plot the candidates of `section` that have a ratio; None if there are none.

    `x_axis` is in multiples of `size_unit` bytes. If no candidate records its size,
    the candidates' ordinals replace it.
    """
    rows = {
        ordinal: row
        for ordinal, row in enumerate(section.candidates, 1)
        if row.ratio is not None
    }
    if not rows or not (reference := section.reference):
        return None
    markers, winner = [], choose_winner(section)
    if sized_rows := {
        ordinal: row for ordinal, row in rows.items() if row.stored_bytes
    }:
        rows = sized_rows
        if reference.stored_bytes:
            point = Point(reference.stored_bytes / size_unit, 0, 0, 0)
            tooltip = section.get_label(reference)
            markers.append(ScatterPoint(point, "reference", "reference", tooltip))
    else:
        ticks: dict[float, str] = {ordinal: str(ordinal) for ordinal in rows}
        x_axis = Axis("Candidate (no size was recorded)", ticks, 0, max(rows) + 1)
    for ordinal, row in rows.items():
        x = row.stored_bytes / size_unit if row.stored_bytes else ordinal
        point = Point(x, *compute_percent_changes(row))
        tooltip = f"{section.get_label(row)} {describe_result(row, reference)}"
        label = f"{ordinal} {get_short_label(section, row, reference)}".strip()
        if is_outlier(row):
            point = Point(x, *[y_axis.maximum] * 3)
            label += f" ({format_change(row).estimate})"
        css_class = get_accent_class(row, winner)
        markers.append(ScatterPoint(point, label, css_class, tooltip, is_outlier(row)))
    omitted_count = len(section.candidates) - len(rows)
    return Chart(x_axis, y_axis, SCATTER_HEIGHT, [], markers, omitted_count)


def get_short_label(section: Section, row: Result, reference: Result) -> str:
    """Return what the name of `row` adds to that of `reference`, or its quantization.

    The label is "" if neither fits in MAX_SHORT_LABEL_LENGTH characters.
    """
    suffix = section.get_label(row).removeprefix(section.get_label(reference))
    quantization = (row.quantization or "").partition(" (")[0]  # without a GGUF's mix
    labels = filter(None, [suffix.lstrip(":-_. "), quantization])
    return next((label for label in labels if len(label) <= MAX_SHORT_LABEL_LENGTH), "")
