"""How well samples of windows estimate a full comparison, on real per-token losses."""

from collections.abc import Iterator

import numpy as np

import pplmeter
from pplmeter.core.distributions import Array
from pplmeter.core.intervals import compute_cluster_interval

from .inputs import DISTILGPT2, read_wikitext
from .utils import BenchmarkRow, make_result_row

TRIAL_COUNT = 5000
SAMPLE_SIZE = 28  # windows: a tenth of the text


def simulate_fixed_samples(deltas: Array) -> BenchmarkRow:
    """Summarize intervals from SAMPLE_SIZE rows of `deltas` (windows, tokens)."""
    window_count, tokens_per_window = deltas.shape
    rng, sizes = np.random.default_rng(0), np.full(SAMPLE_SIZE, tokens_per_window)
    intervals = [
        compute_cluster_interval(
            deltas[rng.choice(window_count, SAMPLE_SIZE, replace=False)].ravel(),
            sizes,
            SAMPLE_SIZE / window_count,
        )
        for _ in range(TRIAL_COUNT)
    ]
    lower, upper = (np.array(intervals) - deltas.mean()).T
    relative_errors = np.expm1((lower + upper) / 2)
    return {
        "draws": TRIAL_COUNT,
        "coverage": float(np.mean((lower <= 0) & (0 <= upper))),
        "within_one_percent": float(np.mean(abs(relative_errors) <= 0.01)),
        "mean_half_width": float(np.mean(np.expm1((upper - lower) / 2))),
    }


def compute_standard_error(losses: Array, cluster_count: int) -> float:
    """Treat `losses` (tokens,) as `cluster_count` independent, equal clusters."""
    means = losses.reshape(cluster_count, -1).mean(1, dtype=float)
    return float(means.std(ddof=1) / cluster_count**0.5)


def summarize_variability(
    reference_losses: Array, candidate_losses: Array, window_count: int
) -> BenchmarkRow:
    """Both arrays have shape (tokens,), and hold `window_count` equal windows."""
    deltas = candidate_losses.astype(float) - reference_losses
    deltas = deltas.reshape(window_count, -1)
    reference_means = reference_losses.reshape(window_count, -1).mean(1)
    cluster_counts = {
        "error_by_token": len(reference_losses),
        "error_by_window": window_count,
        "error_by_eight_windows": window_count // 8,
    }
    return {
        "work": "spread",
        **{
            key: compute_standard_error(reference_losses, cluster_count)
            for key, cluster_count in cluster_counts.items()
        },
        **simulate_fixed_samples(deltas),
        "reference_window_losses": [round(float(mean), 4) for mean in reference_means],
        "window_changes": [round(float(mean), 4) for mean in deltas.mean(1)],
    }


def benchmark_sampling() -> Iterator[BenchmarkRow]:
    """Compare distilgpt2 with its nf4 on every window, and resample the windows."""
    (result,) = pplmeter.compare(
        DISTILGPT2, f"{DISTILGPT2}:nf4", read_wikitext(), protocol="gptq", device="cpu"
    )
    yield make_result_row(
        result, work="full", reference_interval=result.reference.interval
    )
    yield summarize_variability(
        result.tokens["reference_loss"], result.tokens["loss"], result.windows
    )
