# pplmeter/core/intervals.py is tangled from docs/ (checksum aacfd030c9a4)
# Edit the chapters and run `make tangle`, or edit here and `make untangle`.

# 13-intervals.md: intervals-header
"""95% intervals for the mean of per-token values, which are not independent."""

import math
from functools import lru_cache

import numpy as np

from pplmeter.core.distributions import Array
from pplmeter.core.units import perplexity_from_loss

Interval = tuple[float, float]
BLOCK_COUNT, MIN_TOKENS = 30, 300
CONFIDENCE = 0.95


# 13-intervals.md: t-quantile
@lru_cache
def compute_t_quantile(dof: float, confidence: float = CONFIDENCE) -> float:
    """Return the two-sided Student's t at `confidence`, `dof` degrees of freedom."""
    # With t = sqrt(dof) * tan(angle), the angle has density cos(angle)**(dof - 1).
    angles = np.linspace(0, min(math.pi / 2, 9 / math.sqrt(dof)), 8001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (dof - 1)
    area = np.cumsum(density) / density.sum()
    return math.sqrt(dof) * math.tan(np.interp(confidence, area, angles[1:]))


# 13-intervals.md: half-width
def compute_half_width(
    means: Array, sizes: Array, confidence: float = CONFIDENCE
) -> float:
    """Return the margin of error of the pooled mean of independent clusters.

    `means` and `sizes` are both [clusters]. For n clusters of equal size this is
    t(n - 1) * std / sqrt(n). A large cluster biases its own residual towards zero;
    the Bell-McCaffrey correction divides by 1 - fraction and lowers the dof.
    """
    fractions = sizes / sizes.sum()
    weights = fractions**2 / (1 - fractions)
    variance = weights @ (means - fractions @ means) ** 2
    dof = 1 / (fractions @ fractions + weights.sum() ** 2 - weights @ weights)
    return compute_t_quantile(max(dof, 1), confidence) * math.sqrt(variance)


# 13-intervals.md: mean
def compute_mean(values: Array) -> float:
    """Return the mean of `values`, accumulated in float64 regardless of dtype."""
    return float(values.mean(dtype=np.float64))


# 13-intervals.md: block-interval
def compute_block_interval(values: Array, confidence: float = CONFIDENCE) -> Interval:
    """Return the batch-means interval of autocorrelated `values` [tokens]."""
    blocks = np.array_split(values, BLOCK_COUNT)
    means = np.array([compute_mean(block) for block in blocks])
    margin = compute_half_width(means, np.ones(BLOCK_COUNT), confidence)
    return compute_mean(values) - margin, compute_mean(values) + margin


# 13-intervals.md: exp-interval
def exponentiate_interval(interval: Interval | None) -> Interval | None:
    """Map a loss `interval` to perplexity, or a loss-delta `interval` to a ratio."""
    if interval is None:
        return None
    return perplexity_from_loss(interval[0]), perplexity_from_loss(interval[1])


# 13-intervals.md: unit-interval
def compute_cluster_interval(
    values: Array,
    sizes: Array,
    sampling_fraction: float = 0.0,
    confidence: float = CONFIDENCE,
) -> Interval:
    """Return the interval of the mean of `values` [tokens], clustered by `sizes`.

    If the clusters are a random `sampling_fraction` of a corpus's windows, the
    interval estimates the corpus mean, with the finite population correction.
    """
    sums = np.add.reduceat(values, np.cumsum(sizes) - sizes, dtype=np.float64)
    margin = compute_half_width(sums / sizes, sizes, confidence)
    margin *= math.sqrt(1 - sampling_fraction)
    return compute_mean(values) - margin, compute_mean(values) + margin


# 13-intervals.md: text-interval
def compute_corpus_interval(
    values: Array, lengths: Array, confidence: float = CONFIDENCE
) -> Interval | None:
    """Return the interval of the mean of a full run's `values` [tokens].

    `lengths` [documents] holds the token counts. Values are correlated within a
    document, so only a corpus of one document has that document split into blocks.
    """
    if len(values) < MIN_TOKENS:
        return None
    if len(lengths) > BLOCK_COUNT:  # merge documents into similarly sized blocks
        document_ends = np.cumsum(lengths)
        targets = np.linspace(0, len(values), BLOCK_COUNT + 1)[1:-1]
        boundaries = document_ends[np.searchsorted(document_ends[:-2], targets)]
        lengths = np.diff(np.unique([0, *boundaries, len(values)]))
    if lengths[1:].any():
        return compute_cluster_interval(values, lengths, 0.0, confidence)
    return compute_block_interval(values, confidence)
