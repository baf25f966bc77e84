"""The windows behind one result, and the estimates that they give for a mean."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pplmeter.core.distributions import Array
from pplmeter.core.intervals import (
    BLOCK_COUNT,
    CONFIDENCE,
    MIN_TOKENS,
    Interval,
    compute_cluster_interval,
    compute_corpus_interval,
    compute_half_width,
    compute_mean,
)
from pplmeter.core.sampling import count_missed_windows, is_precise
from pplmeter.data.windows import TextWindow, WindowPlan, merge_windows

MIN_BLOCK_COUNT = 10  # fewer tokens may all be alike by chance


class GroupSample(NamedTuple):
    sample: WindowSample
    indices: Array  # of its tokens in the per-token arrays of the whole sample


@dataclass(frozen=True)
class WindowSample:
    """Some or all windows of a plan or of one of its groups, in corpus order."""

    plan: WindowPlan
    windows: list[TextWindow]
    sampled_fraction: float  # every window had at least this chance of being drawn
    group: str | None = None

    @staticmethod
    def draw(plan: WindowPlan, size: int) -> WindowSample:
        """Draw `size` windows of `plan`, and more where a group would get too few."""
        windows = plan.draw_windows(size)
        is_complete = len(windows) == len(plan)
        return WindowSample(plan, windows, 1 if is_complete else size / len(plan))

    @property
    def is_partial(self) -> bool:
        return self.sampled_fraction < 1

    @cached_property
    def scored_counts(self) -> Array:
        return np.array([window.scored_count for window in self.windows], np.int64)

    @property
    def has_enough_tokens(self) -> bool:
        """Whether there are enough scored tokens for a verdict or a gate."""
        return int(self.scored_counts.sum()) >= MIN_TOKENS

    @property
    def missed_fraction(self) -> float | None:
        """The largest share of the text that the sample could have missed entirely."""
        if not self.is_partial:
            return None
        window_count = count_missed_windows(self.sampled_fraction)
        return self.plan.get_max_token_fraction(window_count, self.group)

    @cached_property
    def document_slices(self) -> dict[int, slice]:
        """For each document index, the slice of the per-token arrays that it has."""
        slices: dict[int, slice] = {}
        stops = self.scored_counts.cumsum().tolist()
        for window, stop in zip(self.windows, stops, strict=True):
            previous = slices.get(window.document_index)
            start = previous.start if previous else stop - window.scored_count
            slices[window.document_index] = slice(start, stop)
        return slices

    @cached_property
    def groups(self) -> dict[str, GroupSample]:
        """The part of this sample in each group. A group's own sample has none."""
        if self.group is not None or not self.plan.group_documents:
            return {}
        members: dict[str, list[int]] = {name: [] for name in self.plan.group_documents}
        for index, window in enumerate(self.windows):
            members[self.plan.get_group(window.document_index)].append(index)
        stops, groups = self.scored_counts.cumsum(), {}
        for name, indices in members.items():
            total = self.plan.count_windows(name)
            windows = [self.windows[index] for index in indices]
            fraction = len(windows) / total if total else 1
            sample = WindowSample(self.plan, windows, fraction, name)
            counts = sample.scored_counts
            shifts = np.repeat(stops[indices] - counts.cumsum(), counts)
            groups[name] = GroupSample(sample, shifts + np.arange(len(shifts)))
        return groups

    @cached_property
    def token_weights(self) -> Array | None:
        """How many tokens of the text each sampled token stands for, if they differ.

        They differ among groups, because a small group is sampled more densely.
        """
        if not (self.is_partial and self.groups):
            return None
        weights = np.empty(self.scored_counts.sum())
        for sample, indices in self.groups.values():
            weights[indices] = 1 / sample.sampled_fraction
        return weights

    def compute_mean(self, values: Array) -> float:
        """Estimate the text's mean from `values`, of shape (scored_tokens,)."""
        if self.token_weights is None:
            return compute_mean(values)
        return float(np.average(values, weights=self.token_weights))

    def compute_interval(
        self, values: Array, confidence: float = CONFIDENCE
    ) -> Interval | None:
        """Return the interval of compute_mean(`values`) at level `confidence`."""
        if not self.is_partial:
            lengths = [part.stop - part.start for part in self.document_slices.values()]
            return compute_corpus_interval(values, np.array(lengths), confidence)
        if len(self.windows) < 2:
            return None
        counts, fraction = self.scored_counts, self.sampled_fraction
        if self.token_weights is None:
            return compute_cluster_interval(values, counts, fraction, confidence)
        starts = counts.cumsum() - counts
        means = np.add.reduceat(values, starts, dtype=np.float64) / counts
        margin = compute_half_width(
            means, counts * self.token_weights[starts], confidence
        ) * math.sqrt(1 - fraction)
        return self.compute_mean(values) - margin, self.compute_mean(values) + margin

    def compute_noise_interval(
        self, values: Array, confidence: float
    ) -> Interval | None:
        """Like compute_interval(), but for this text rather than for texts like it.

        Fully measured documents are then not a sample, so even two of them give a
        narrow interval. Only the variation among blocks of `values` remains.
        """
        if self.is_partial or len(values) < MIN_BLOCK_COUNT:
            return self.compute_interval(values, confidence)
        blocks = np.array_split(values, min(BLOCK_COUNT, len(values)))
        return compute_cluster_interval(
            values, np.array([len(block) for block in blocks]), 0.0, confidence
        )

    def is_precise(self, values: Array) -> bool:
        """Return whether the interval of `values` is as narrow as `precision` asks."""
        precision = self.plan.options.precision or 0.0
        interval = self.compute_interval(values) if self.has_enough_tokens else None
        return interval is not None and is_precise(interval, precision)


def collect_windows(samples: list[WindowSample]) -> list[TextWindow]:
    """Return the distinct windows that `samples` need."""
    return merge_windows(*sample.windows for sample in samples)
