# pplmeter/core/distributions.py is tangled from docs/ (checksum 70e661779986)
# Edit the chapters and run `make tangle`, or edit here and `make untangle`.

# 09-training.md: distributions-header
"""Next-token distributions, one per row, and the divergence between two of them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


# 09-training.md: log-probabilities
def logsumexp(logits: Array) -> Array:
    """Return log(sum(exp(row))) for each row of `logits` [rows, vocabulary]."""
    maxima = logits.max(axis=1)
    return np.asarray(maxima + np.log(np.exp(logits - maxima[:, None]).sum(axis=1)))


def compute_log_probabilities(logits: Array) -> Array:
    """Return the log-softmax of each row of `logits` [rows, vocabulary]."""
    return np.asarray(logits - logsumexp(logits)[:, None])


# 12-damage.md: kl-divergence
def compute_kl_divergence(p_logits: Array, q_logits: Array) -> Array:
    """Return KL(p || q) in nats for each row; both inputs are [rows, vocabulary]."""
    log_p = compute_log_probabilities(p_logits)
    log_q = compute_log_probabilities(q_logits)
    p = np.exp(log_p)
    log_ratio = np.subtract(log_p, log_q, out=np.zeros_like(log_p), where=p > 0)
    return np.asarray((p * log_ratio).sum(axis=1))


# 12-damage.md: same-top
def compute_top1_agreement(p_logits: Array, q_logits: Array) -> Array:
    """Return for each row whether `p_logits` and `q_logits` have the same argmax."""
    return np.asarray(p_logits.argmax(axis=1) == q_logits.argmax(axis=1))
