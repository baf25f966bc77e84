"""Position the labels of a chart so that they overlap nothing.

The font is the reader's, so sizes are upper bounds, at page.css's largest font size.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

FONT_SIZE, LINE_HEIGHT = 14, 21  # in SVG user units
MARKER_RADIUS = 5
LABEL_DISTANCES = 9, 30, 60, 100, 160  # horizontal, from the marker


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def intersects(self, other: Box) -> bool:
        return (
            self.left < other.right
            and other.left < self.right
            and self.top < other.bottom
            and other.top < self.bottom
        )

    def contains(self, other: Box) -> bool:
        return (
            self.left <= other.left
            and other.right <= self.right
            and self.top <= other.top
            and other.bottom <= self.bottom
        )


class Label(NamedTuple):
    """`text` whose "start" or "end", according to `anchor`, is at (`x`, `y`)."""

    text: str
    x: float
    y: float
    anchor: str
    marker_x: float
    marker_y: float

    @property
    def box(self) -> Box:
        width = estimate_text_width(self.text)
        left = self.x if self.anchor == "start" else self.x - width
        return Box(
            left, self.y - LINE_HEIGHT / 2, left + width, self.y + LINE_HEIGHT / 2
        )

    @property
    def distance(self) -> float:
        return math.hypot(self.x - self.marker_x, self.y - self.marker_y)


def estimate_text_width(text: str) -> float:
    """Return an upper bound on the width of `text` in a bold sans-serif font."""

    def get_em_width(character: str) -> float:
        if character in "MWmw%@" or not character.isascii():
            return 1.1
        if character in " .,:()filt":
            return 0.5
        return 0.85 if character.isupper() or character in "+#" else 0.72

    return FONT_SIZE * sum(map(get_em_width, text))


def place_label(
    text: str, x: float, y: float, bounds: Box, obstacles: Sequence[Box]
) -> Label | None:
    """Return `text` as near as possible to the marker at (`x`, `y`), if it fits.

    The label lies within `bounds` and intersects none of `obstacles`.
    """
    height = int(bounds.bottom - bounds.top)
    labels = (
        Label(text, round(x + sign * dx, 1), round(y + direction * dy, 1), anchor, x, y)
        for dx in LABEL_DISTANCES
        for dy in range(0, height, 4)
        for direction in (-1, 1)
        for sign, anchor in ((1, "start"), (-1, "end"))
    )
    for label in sorted(labels, key=lambda label: round(label.distance)):
        box = label.box
        if bounds.contains(box) and not any(map(box.intersects, obstacles)):
            return label
    return None
