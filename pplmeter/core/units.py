# pplmeter/core/units.py is tangled from docs/ (checksum ff6c344692e1)
# Edit the chapters and run `make tangle`, or edit here and `make untangle`.

# 10-compression.md: units-header
"""Conversions of a loss from nats to bits and to perplexity."""

import math


# 02-loss.md: perplexity-from-loss
def perplexity_from_loss(loss: float) -> float:
    """Return exp(`loss`), or inf if that overflows."""
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf


# 05-bits.md: bits
def bits_per_token(loss: float) -> float:
    """Convert `loss` from nats (base e) to bits (base 2); a bit is ln 2 nats."""
    return loss / math.log(2)


def nats_per_token(bits: float) -> float:
    """Convert `bits` (base 2) to nats (base e); a bit is ln 2 nats."""
    return bits * math.log(2)
