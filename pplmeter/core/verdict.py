# pplmeter/core/verdict.py is tangled from docs/ (checksum a3a794e307b3)
# Edit the chapters and run `make tangle`, or edit here and `make untangle`.

# 14-deciding.md: verdict-header
"""Verdicts and limit checks, from the confidence interval of a difference."""

from pplmeter.core.intervals import Interval

# In nats: the change in a loss from reordering a float32 summation.
ROUNDING_TOLERANCE = 1e-6


# 14-deciding.md: verdict
def get_verdict(delta_interval: Interval | None) -> str:
    """Classify `delta_interval`, of the candidate's loss minus the reference's."""
    if delta_interval is None:
        return "undecided"
    if delta_interval[0] > ROUNDING_TOLERANCE:
        return "worse"
    if delta_interval[1] < -ROUNDING_TOLERANCE:
        return "better"
    return "not distinguishable"


# 14-deciding.md: within-limit
def is_within_limit(interval: Interval, limit: float) -> bool | None:
    """Return whether `interval` is at most `limit`, or None if it straddles it.

    For a full run, pass the measured value as both ends of `interval`.
    """
    lower, upper = interval
    return None if lower <= limit < upper else upper <= limit
