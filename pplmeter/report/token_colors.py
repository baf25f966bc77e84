"""The color class, tooltip and display text of each segment of a passage.

The color scales are fixed, not fitted to the values, so a color means the same for
every candidate and on every page, and rounding error is not colored.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import zip_longest

from pplmeter.errors import escape_control_characters
from pplmeter.results import PassageSegment

# The lower bounds of color levels 1 to 5, in nats
CHANGE_THRESHOLDS = 0.1, 0.25, 0.5, 1, 2
LOSS_THRESHOLDS = 2, 4, 6, 8, 12
UNSAFE_CHARACTERS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def get_color_class(segment: PassageSegment) -> str:
    """Return the CSS class of `segment`: u (up), d (down) or l (loss), and a level."""
    if segment.loss is None:
        return "context"
    if segment.reference_loss is None:
        return f"l{bisect_right(LOSS_THRESHOLDS, segment.loss)}"
    delta = segment.loss - segment.reference_loss
    return f"{'u' if delta > 0 else 'd'}{bisect_right(CHANGE_THRESHOLDS, abs(delta))}"


def format_tooltip(segment: PassageSegment) -> str:
    if segment.loss is None:
        return "context, not scored"
    tooltip = f"loss {segment.loss:.3f}"
    if (reference := segment.reference_loss) is not None:
        tooltip += f", reference {reference:.3f}"
        tooltip += f", change {segment.loss - reference:+z.3f}"
    return tooltip + (
        f" (sum of {segment.tokens} tokens)" if segment.tokens > 1 else ""
    )


def mark_line_breaks(
    segments: list[PassageSegment],
) -> Iterator[tuple[PassageSegment, str]]:
    """Yield each of `segments` with its text, in which each newline is a ↵.

    Consecutive newlines break the line only once.
    """
    for segment, following in zip_longest(segments, segments[1:]):
        text = re.sub("\n+", lambda match: "↵" * len(match[0]) + "\n", segment.text)
        is_continued = following is not None and following.text.startswith("\n")
        yield segment, text.removesuffix("\n") if is_continued else text


def escape_bidi_controls(text: str) -> str:
    """Escape the control characters of `text`, which can hide or reorder other text."""
    return UNSAFE_CHARACTERS.sub(
        lambda match: escape_control_characters(match[0]), text
    )
