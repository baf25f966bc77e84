"""Coverage and false passes where the assumptions of the intervals are weakest."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.random import Generator

from pplmeter.core.distributions import Array
from pplmeter.core.sampling import MIN_SAMPLE_SIZE

from .simulations import (
    TRIAL_COUNT,
    plant_damage,
    simulate_full_runs,
    simulate_sampling,
)
from .utils import BenchmarkRow

SAMPLING_RECORD = Path(__file__).parents[1] / "records" / "sampling.json"
TRUE_RATIO, MAX_RATIO, PRECISION = 1.044, 1.02, 0.01


def draw_two_long_documents(rng: Generator, document_count: int) -> Array:
    """Return `document_count` lengths, of which two hold four fifths of the tokens."""
    lengths = rng.integers(100, 300, document_count)
    lengths[:2] = 2 * lengths[2:].sum()
    return lengths


def read_real_deltas() -> Array:
    """Return the recorded loss delta of each WikiText-2 window, distilgpt2 to nf4."""
    return np.array(
        json.loads(SAMPLING_RECORD.read_bytes())["rows"][-1]["window_changes"]
    )


def simulate_rare_damage() -> Iterator[BenchmarkRow]:
    """Plant damage in simulated windows, and in distilgpt2's real ones under nf4."""
    sources = {
        "simulated": np.random.default_rng(0).normal(0, 0.015, 2000),
        "real": read_real_deltas(),
    }
    limit = math.log(MAX_RATIO)
    for source, window_deltas in sources.items():
        for share in 0.1, 0.05, 0.02, 0.01:
            deltas = plant_damage(window_deltas, share, TRUE_RATIO)
            fixed_size = simulate_sampling(deltas, PRECISION, limit, MIN_SAMPLE_SIZE)
            yield {
                "case": "rare damage",
                "source": source,
                "windows": len(deltas),
                "share": share,
                "trials": TRIAL_COUNT,
                "coverage": simulate_sampling(deltas, PRECISION).coverage,
                "false_passes": simulate_sampling(deltas, PRECISION, limit).pass_rate,
                "sample_false_passes": fixed_size.pass_rate,
            }


def benchmark_coverage() -> Iterator[BenchmarkRow]:
    for document_count in 5, 10, 45:
        yield {
            "case": "two long documents",
            "documents": document_count,
            "trials": TRIAL_COUNT,
            "coverage": simulate_full_runs(draw_two_long_documents, document_count),
        }
    means = np.random.default_rng(0).exponential(size=1500)
    for margin in 0.35, 0.18:  # in standard deviations
        yield {
            "case": "exponential windows",
            "margin": margin,
            "trials": TRIAL_COUNT,
            "coverage": simulate_sampling(
                means, math.expm1(margin * means.std())
            ).coverage,
        }
    for precision in 0.01, 0.005, 0.003:
        outcome = simulate_sampling(read_real_deltas(), precision)
        yield {
            "case": "real windows",
            "precision": precision,
            "trials": TRIAL_COUNT,
            "coverage": outcome.coverage,
            "windows": outcome.mean_sample_size,
        }
    yield from simulate_rare_damage()
