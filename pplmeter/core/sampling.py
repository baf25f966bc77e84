# pplmeter/core/sampling.py is tangled from docs/ (checksum 51e634bd0cbc)
# Edit the chapters and run `make tangle`, or edit here and `make untangle`.

# 14-deciding.md: sampling-header
"""Random sampling of windows, and its stopping rules."""

import math
import random
from collections.abc import Iterator

from pplmeter.core.intervals import Interval
from pplmeter.core.verdict import is_within_limit

MIN_SAMPLE_SIZE, GROWTH_FACTOR = 70, 1.3
WORST_DAMAGE = 12.0  # nats per token: a uniform guess among 160,000 tokens


# 14-deciding.md: random-order
def iter_random_indices(count: int, seed: int) -> Iterator[int]:
    """Yield a permutation of range(`count`) by a lazy Fisher-Yates shuffle."""
    rng = random.Random(seed)
    swapped: dict[int, int] = {}  # index -> value, only where they differ
    for last in reversed(range(count)):
        index = rng.randrange(last + 1)
        yield swapped.get(index, index)
        swapped[index] = swapped.get(last, last)


# 14-deciding.md: looks
def iter_sample_sizes(count: int) -> Iterator[int]:
    """Yield the sample sizes at which a run may stop. The last is `count`.

    Each check adds to the false positive rate, so the sizes grow geometrically.
    """
    size = MIN_SAMPLE_SIZE
    while size < count:
        yield size
        size = math.ceil(size * GROWTH_FACTOR)
    yield count


# 14-deciding.md: stopping
def is_precise(interval: Interval, precision: float) -> bool:
    """Return whether exp(`interval`) has a relative margin within `precision`."""
    return (interval[1] - interval[0]) / 2 <= math.log1p(precision)


def is_decided(interval: Interval, limit: float, missed_damage: float = 0.0) -> bool:
    """Return whether `limit` is over three margins from the centre of `interval`.

    A `limit` above it must also clear `missed_damage`, from the unsampled text.
    """
    lower, upper = interval
    width = upper - lower
    bounds = lower - width, upper + width + missed_damage
    return is_within_limit(bounds, limit) is not None


# 14-deciding.md: missed-windows
def count_missed_windows(sampling_fraction: float) -> int:
    """Return the most windows that a sample misses altogether 5% of the time.

    Each window is drawn with probability `sampling_fraction`.
    """
    if sampling_fraction >= 1:
        return 0
    return math.floor(math.log(0.05) / math.log1p(-sampling_fraction))
