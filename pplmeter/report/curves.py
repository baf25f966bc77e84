"""Bin a result's per-token losses into means with 95% intervals."""

import math
from typing import NamedTuple

import numpy as np

from pplmeter.core.distributions import Array
from pplmeter.core.intervals import BLOCK_COUNT, compute_cluster_interval
from pplmeter.report.formatting import format_count
from pplmeter.results import Result

MAX_CONTEXT_BINS, MAX_POSITION_BINS = 16, 32
MIN_BLOCK_TOKENS, MIN_BLOCKS = 8, 4  # an interval needs this many independent blocks
MIN_BIN_TOKENS = MIN_BLOCKS * MIN_BLOCK_TOKENS


class Point(NamedTuple):
    """A mean `y` at `x`, and the bounds of its interval."""

    x: float
    y: float
    lower: float
    upper: float


Segments = list[list[Point]]  # a line joins only the points of one segment


class Curve(NamedTuple):
    x_title: str
    y_title: str
    segments: Segments
    note: str = ""  # what is omitted or pooled, and why


def compute_curves(row: Result) -> list[Curve]:
    """Return the loss of `row`, or its change, by context length and by position."""
    if not row.tokens:
        return []
    values, y_title = row.tokens["loss"].astype(np.float64), "Loss (nats)"
    if "reference_loss" in row.tokens:
        values, y_title = values - row.tokens["reference_loss"], "Change in loss (nats)"
    documents, positions, contexts = (
        row.tokens[name] for name in ("document", "position", "context")
    )
    # The tokens are in window order, and position - context is constant in a window.
    is_new_window = (np.diff(positions - contexts) != 0) | (np.diff(documents) != 0)
    windows = np.concatenate([[0], is_new_window.cumsum()])
    if windows[-1] == 0:
        note = "No curves are drawn from a single window."
        return [Curve("Tokens of context", y_title, [], note)]
    if documents[0] != documents[-1]:
        x_title, (segments, note) = "Document", bin_by_document(documents, values)
    else:
        x_title = "Position in the text"
        sampled_windows = windows if row.sample else None
        segments, note = bin_by_position(positions, values, sampled_windows)
    return [
        Curve("Tokens of context", y_title, *bin_by_context(contexts, values, windows)),
        Curve(x_title, y_title, segments, note),
    ]


def bin_by_context(
    contexts: Array, values: Array, windows: Array
) -> tuple[Segments, str]:
    """Return the mean of `values` by `contexts`, and a note. All are (tokens,).

    The tokens of one of `windows` share their text, so they show how hard that text is
    rather than what the context length does. Windows are therefore the interval's
    units, and a bin is omitted unless several contribute and none dominates.
    """
    bins, points = split_into_bins(contexts, MAX_CONTEXT_BINS), []
    for indices in bins:
        sizes = np.unique(windows[indices], return_counts=True)[1]
        is_supported = (
            len(indices) >= MIN_BIN_TOKENS
            and len(sizes) >= MIN_BLOCKS
            and 2 * sizes.max() <= len(indices)
        )
        points.append(
            compute_point(contexts[indices], values[indices], merge_blocks(sizes))
            if is_supported
            else None
        )
    omitted_count = len(select_omitted(contexts, bins, points))
    note = (
        f"Not plotted by context: {format_count(omitted_count, 'token')}, at lengths "
        f"with fewer than {MIN_BLOCKS} windows or {MIN_BIN_TOKENS} tokens, or mostly "
        "from one window."
    )
    return split_at_gaps(points), note if omitted_count else ""


def bin_by_document(documents: Array, values: Array) -> tuple[Segments, str]:
    """Return the mean of `values` by `documents`, both (tokens,), and a note."""
    bins = split_into_bins(documents, MAX_POSITION_BINS)
    points = [compute_block_point(documents[i], values[i]) for i in bins]
    notes = []
    if any(len(indices) and np.ptp(documents[indices]) for indices in bins):
        width = math.ceil((np.ptp(documents) + 1) / len(bins))
        notes.append(f"A point pools up to {width:,} consecutive documents.")
    if omitted_count := len(np.unique(select_omitted(documents, bins, points))):
        notes.append(
            f"Not plotted: {format_count(omitted_count, 'document')} with fewer than "
            f"{MIN_BIN_TOKENS} scored tokens."
        )
    return [[point] for point in points if point], " ".join(notes)


def bin_by_position(
    positions: Array, values: Array, sampled_windows: Array | None
) -> tuple[Segments, str]:
    """Return the mean of `values` by `positions`, both (tokens,), and a note.

    For a sample, `sampled_windows` is each token's window index. No bin splits such a
    window, and the points are not joined.
    """
    if sampled_windows is not None:
        centers = np.bincount(sampled_windows, positions) / np.bincount(sampled_windows)
        positions = centers[sampled_windows]
    bins = split_into_bins(positions, MAX_POSITION_BINS)
    points = [compute_block_point(positions[i], values[i]) for i in bins]
    omitted_count = len(select_omitted(positions, bins, points))
    note = (
        f"Not plotted by position: {format_count(omitted_count, 'token')}, in ranges "
        f"with fewer than {MIN_BIN_TOKENS} scored tokens."
    )
    segments = split_at_gaps(points)
    if sampled_windows is not None:
        segments = [[point] for point in points if point]
    return segments, note if omitted_count else ""


def split_into_bins(x: Array, max_bins: int) -> list[Array]:
    """Return the ascending indices into `x` of each of up to `max_bins` equal bins."""
    span = int(np.ptp(x)) + 1
    bin_count = max(min(max_bins, span, len(x) // (2 * MIN_BIN_TOKENS)), 1)
    bins = ((x - x.min()).astype(np.float64) * bin_count // span).astype(np.uint8)
    return np.split(np.argsort(bins, kind="stable"), np.bincount(bins).cumsum()[:-1])


def merge_blocks(sizes: Array) -> Array:
    """Merge adjacent blocks of the given `sizes` into at most BLOCK_COUNT."""
    count = min(len(sizes), BLOCK_COUNT)
    return np.add.reduceat(sizes, np.arange(count) * len(sizes) // count)


def compute_point(x: Array, values: Array, block_sizes: Array) -> Point:
    """Return the mean of `values` at that of `x`, with blocks of `block_sizes`."""
    lower, upper = compute_cluster_interval(values, block_sizes)
    return Point(float(x.mean()), (lower + upper) / 2, lower, upper)


def compute_block_point(x: Array, values: Array) -> Point | None:
    """Return compute_point() for equal blocks, or None if `values` are too few."""
    if len(values) < MIN_BIN_TOKENS:
        return None
    count = min(len(values) // MIN_BLOCK_TOKENS, BLOCK_COUNT)
    return compute_point(
        x, values, np.diff(np.arange(count + 1) * len(values) // count)
    )


def select_omitted(x: Array, bins: list[Array], points: list[Point | None]) -> Array:
    """Return the elements of `x` in those `bins` whose entry in `points` is None."""
    pairs = zip(bins, points, strict=True)
    return np.concatenate(
        [x[:0], *(x[indices] for indices, point in pairs if not point)]
    )


def split_at_gaps(points: list[Point | None]) -> Segments:
    segments: Segments = [[]]
    for point in points:
        if point:
            segments[-1].append(point)
        else:
            segments.append([])
    return [segment for segment in segments if segment]
