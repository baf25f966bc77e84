"""Simulated texts whose true mean is known, for the tests and the coverage record."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pplmeter.core.distributions import Array
from pplmeter.core.intervals import compute_cluster_interval, compute_corpus_interval
from pplmeter.core.sampling import (
    WORST_DAMAGE,
    count_missed_windows,
    is_decided,
    is_precise,
    iter_sample_sizes,
)
from pplmeter.core.verdict import is_within_limit

TRIAL_COUNT = 2000


class SamplingOutcome(NamedTuple):
    coverage: float  # the share of trials whose interval holds the true mean
    pass_rate: float
    mean_sample_size: float


def draw_document_losses(rng: Generator, lengths: Array) -> Array:
    """Draw losses of mean 3, for documents of `lengths` that vary in difficulty."""
    difficulty = np.repeat(rng.normal(0, 0.4, len(lengths)), lengths)
    return np.asarray(rng.exponential(3, lengths.sum()) + difficulty)


def simulate_full_runs(
    draw_lengths: Callable[[Generator, int], Array], document_count: int
) -> float:
    """Return the coverage over `document_count` documents from `draw_lengths`."""
    rng, hit_count = np.random.default_rng(document_count), 0
    for _ in range(TRIAL_COUNT):
        lengths = draw_lengths(rng, document_count)
        interval = compute_corpus_interval(draw_document_losses(rng, lengths), lengths)
        hit_count += interval is not None and interval[0] <= 3 <= interval[1]
    return hit_count / TRIAL_COUNT


def plant_damage(window_deltas: Array, damaged_share: float, ratio: float) -> Array:
    """Return `window_deltas` with the mean ln(`ratio`), all from `damaged_share`."""
    damaged_count = round(damaged_share * len(window_deltas))
    deltas = window_deltas - window_deltas.mean()
    deltas[:damaged_count] += math.log(ratio) * len(deltas) / damaged_count
    return np.asarray(deltas)


def simulate_sampling(
    window_means: Array,
    precision: float,
    limit: float | None = None,
    sample_size: int | None = None,
    trial_count: int = TRIAL_COUNT,
) -> SamplingOutcome:
    """Sample `window_means`, of shape (windows,), as the option `precision` does.

    `limit` is a gate on their mean. With a `sample_size`, there is only that one draw.
    """
    rng, total = np.random.default_rng(0), len(window_means)
    outcomes = []
    for _ in range(trial_count):
        shuffled = rng.permutation(window_means)
        for size in [sample_size] if sample_size else iter_sample_sizes(total):
            lower, upper = interval = compute_cluster_interval(
                shuffled[:size], np.ones(size, int), size / total
            )
            missed_damage = count_missed_windows(size / total) / total * WORST_DAMAGE
            is_final = limit is None or is_decided(interval, limit, missed_damage)
            if is_final and is_precise(interval, precision):
                break
        is_covered = lower - 1e-12 <= window_means.mean() <= upper + 1e-12
        passed = limit is not None and is_within_limit(
            (lower, upper + missed_damage), limit
        )
        outcomes.append((is_covered, bool(passed), size))
    return SamplingOutcome(*np.array(outcomes).mean(axis=0).tolist())
