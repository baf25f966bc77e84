"""The geometry of an SVG chart: axes, coordinates and label positions."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pplmeter.report.chart_labels import (
    MARKER_RADIUS,
    Box,
    Label,
    estimate_text_width,
    place_label,
)
from pplmeter.report.curves import Point, Segments

# In SVG user units
WIDTH, PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, BOTTOM_MARGIN = 420, 62, 398, 36, 50


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: dict[float, str]  # the label of each tick value
    minimum: float
    maximum: float

    def normalize_value(self, value: float) -> float:
        """Map `value` to [0, 1], clipping it at the maximum."""
        return (min(value, self.maximum) - self.minimum) / (self.maximum - self.minimum)


def build_axis(
    title: str,
    values: Iterable[float],
    min_span: float,
    format_tick: Callable[[float], str],
) -> Axis:
    """Return an axis that covers zero and `values`, and is at least `min_span` long.

    The tick step is 1, 2 or 5 times a power of ten; `format_tick` writes the labels.
    """
    covered = [0.0, *values]
    minimum = min(covered)
    maximum = max(*covered, minimum + min_span)
    power = 10.0 ** math.floor(math.log10((maximum - minimum) / 6))
    step = next(n * power for n in (1, 2, 5, 10) if n * power * 6 >= maximum - minimum)
    # A bound within 0.3 steps beyond a tick does not add another tick.
    first, last = math.floor(minimum / step + 0.3), math.ceil(maximum / step - 0.3)
    ticks = {
        n * step: format_tick(n * step) if n else "0" for n in range(first, last + 1)
    }
    return Axis(title, ticks, min(minimum, *ticks), max(maximum, *ticks))


class ScatterPoint(NamedTuple):
    """A model in the plot of perplexity change against size."""

    point: Point
    label: str
    css_class: str
    tooltip: str
    is_clipped: bool = False  # its value is above the y axis's maximum


@dataclass(frozen=True)
class Chart:
    x_axis: Axis
    y_axis: Axis
    height: int
    series: list[Segments] = field(default_factory=list)  # one for each stride
    scatter_points: list[ScatterPoint] = field(default_factory=list)
    omitted_count: int = 0  # of the candidates that have no scatter point

    def scale_x(self, value: float) -> float:
        fraction = self.x_axis.normalize_value(value)
        return round(PLOT_LEFT + (PLOT_RIGHT - PLOT_LEFT) * fraction, 1)

    def scale_y(self, value: float) -> float:
        fraction = 1 - self.y_axis.normalize_value(value)
        return round(PLOT_TOP + (self.height - BOTTOM_MARGIN - PLOT_TOP) * fraction, 1)

    def format_line(self, points: list[Point]) -> str:
        """Return the SVG `points` attribute of the line through `points`."""
        return " ".join(f"{self.scale_x(x)},{self.scale_y(y)}" for x, y, *_ in points)

    def format_band(self, points: list[Point]) -> str:
        """Return the SVG `points` attribute of the interval band around `points`."""
        upper = [point._replace(y=point.upper) for point in points]
        lower = [point._replace(y=point.lower) for point in points]
        return self.format_line(upper + lower[::-1])

    def select_x_ticks(self) -> dict[float, str]:
        """Return the x axis's ticks, less any whose label would touch the previous."""
        ticks, previous_right = {}, -math.inf
        for value, label in self.x_axis.ticks.items():
            half_width = estimate_text_width(label) / 2
            if self.scale_x(value) - half_width > previous_right:
                ticks[value], previous_right = label, self.scale_x(value) + half_width
        return ticks

    def place_labels(self) -> list[Label]:
        """Label the scatter points; where space is short, with only the first word."""
        bottom, zero = self.height - BOTTOM_MARGIN, self.scale_y(0)
        bounds = Box(PLOT_LEFT, PLOT_TOP - 12, WIDTH, bottom)
        obstacles = [Box(PLOT_LEFT, zero, PLOT_RIGHT, zero)]
        for x, _, lower, upper in (marker.point for marker in self.scatter_points):
            left, top = self.scale_x(x), self.scale_y(upper)
            obstacles.append(
                Box(
                    left - MARKER_RADIUS,
                    top - MARKER_RADIUS,
                    left + MARKER_RADIUS,
                    self.scale_y(lower) + MARKER_RADIUS,
                )
            )
        labels = []
        for marker in self.scatter_points:
            x, y = self.scale_x(marker.point.x), self.scale_y(marker.point.y)
            for text in marker.label, marker.label.split()[0]:
                if label := place_label(text, x, y, bounds, obstacles):
                    labels.append(label)
                    obstacles.append(label.box)
                    break
        return labels
