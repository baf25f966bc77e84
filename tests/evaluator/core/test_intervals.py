"""The intervals follow their definitions, and cover 93 to 97% of the time."""

import json
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from scipy import signal, stats

from benchmarks.simulations import (
    TRIAL_COUNT,
    draw_document_losses,
    plant_damage,
    simulate_full_runs,
    simulate_sampling,
)
from helpers.paths import PROJECT_ROOT
from pplmeter.core.intervals import (
    compute_block_interval,
    compute_cluster_interval,
    compute_corpus_interval,
    compute_t_quantile,
)
from pplmeter.core.sampling import count_missed_windows, iter_random_indices


def draw_losses(rng, count, memory):
    """Skewed noise with a mean of 3, on a drift that lasts about `memory` tokens."""
    retention = 1 - 1 / memory
    shocks = rng.normal(0, 0.5 * np.sqrt(1 - retention**2), count)
    drift = signal.lfilter(
        [1], [1, -retention], shocks, zi=[retention * rng.normal(0, 0.5)]
    )[0]
    return rng.exponential(3, count) + drift


def test_blocks_match_scipy():
    values = draw_losses(np.random.default_rng(0), 600, 5)
    expected = stats.ttest_1samp(
        values.reshape(30, 20).mean(1), 0
    ).confidence_interval()
    assert compute_block_interval(values) == pytest.approx(tuple(expected))
    assert compute_corpus_interval(values[:300], np.array([300])) is not None
    assert compute_corpus_interval(values[:299], np.array([299])) is None


def test_equal_windows_match_scipy_with_the_finite_population_factor():
    values = draw_losses(np.random.default_rng(0), 80, 5)
    means = values.reshape(10, 8).mean(1)
    expected = stats.t.interval(0.95, 9, means.mean(), stats.sem(means) * 0.75**0.5)
    assert compute_cluster_interval(values, np.full(10, 8), 10 / 40) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("memory", [1, 20, 100])
def test_blocks_cover(memory):
    rng, block_hit_count, naive_hit_count = np.random.default_rng(memory), 0, 0
    for _ in range(TRIAL_COUNT):
        values = draw_losses(rng, 30_000, memory)
        lower, upper = compute_block_interval(values)
        block_hit_count += lower <= 3 <= upper
        naive_hit_count += (
            abs(values.mean() - 3) <= 1.96 * values.std() / len(values) ** 0.5
        )
    assert 0.93 <= block_hit_count / TRIAL_COUNT <= 0.97
    assert memory == 1 or naive_hit_count / TRIAL_COUNT < 0.9


@pytest.mark.parametrize("memory", [1, 2000])
@pytest.mark.parametrize("size", [10, 28, 200])
@pytest.mark.parametrize("uneven", [False, True])
def test_samples_cover_the_full_run(memory, size, uneven):
    rng = np.random.default_rng(size)
    counts = rng.integers(100, 300, 280) if uneven else np.full(280, 200)
    values = draw_losses(rng, counts.sum(), memory)
    windows, full, hit_count = np.split(values, counts.cumsum()[:-1]), values.mean(), 0
    for _ in range(TRIAL_COUNT):
        indices = rng.choice(280, size, replace=False)
        chosen = np.concatenate([windows[i] for i in indices])
        lower, upper = compute_cluster_interval(chosen, counts[indices], size / 280)
        hit_count += lower <= full <= upper
    assert 0.93 <= hit_count / TRIAL_COUNT <= 0.97


@pytest.mark.parametrize("dof", [1, 1.4, 2, 9, 29, 1000, 10**6])
def test_t_quantile_matches_scipy(dof):
    assert compute_t_quantile(dof) == pytest.approx(stats.t.ppf(0.975, dof), rel=2e-5)


LENGTHS = {
    "alike": lambda rng, n: rng.integers(100, 1000, n),
    "skewed": lambda rng, n: 100 + rng.lognormal(5, 1, n).astype(int),
}


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("count", [3, 5, 10, 45])
def test_a_few_documents_cover(count, lengths):
    assert 0.93 <= simulate_full_runs(LENGTHS[lengths], count) <= 0.97


def test_ten_uneven_documents_of_many_cover_the_full_run():
    rng, hit_count = np.random.default_rng(0), 0
    sizes = 2 + rng.lognormal(4, 1, 500).astype(int)
    values = draw_document_losses(rng, sizes)
    parts, corpus_mean = np.split(values, sizes.cumsum()[:-1]), values.mean()
    for _ in range(TRIAL_COUNT):
        indices = rng.choice(500, 10, replace=False)
        chosen = np.concatenate([parts[i] for i in indices])
        lower, upper = compute_cluster_interval(chosen, sizes[indices], 10 / 500)
        hit_count += lower <= corpus_mean <= upper
    assert 0.93 <= hit_count / TRIAL_COUNT <= 0.97


def get_window_means(name):
    if name == "normal":
        return np.random.default_rng(0).normal(size=1500)
    if name == "skewed":
        return np.random.default_rng(0).gamma(4, size=1500)
    record = PROJECT_ROOT / "docs/records/sampling.json"
    (row,) = [row for row in json.loads(record.read_text())["rows"] if name in row]
    return np.array(row[name])


@pytest.mark.parametrize(
    "name", ["normal", "skewed", "reference_window_losses", "window_changes"]
)
@pytest.mark.parametrize("margin, gate", [(0.35, None), (0.18, None), (0.35, 0.6)])
def test_intervals_cover_in_spite_of_the_stopping(name, margin, gate):
    """`margin`, and the distance `gate` of a limit from the mean, are in deviations."""
    means = get_window_means(name)
    limit = gate and means.mean() + gate * means.std()
    outcome = simulate_sampling(means, np.expm1(margin * means.std()), limit)
    # A gate often takes all windows, and then the interval is exact.
    assert 0.93 <= outcome.coverage <= (1 if gate else 0.97)


@pytest.mark.parametrize("damaged_share", [0.1, 0.05, 0.02, 0.01])
@pytest.mark.parametrize("name", ["normal", "window_changes"])
def test_rare_damage_is_covered_and_passes_no_gate(name, damaged_share):
    noise = get_window_means(name) * (0.015 if name == "normal" else 1)
    deltas, limit = plant_damage(noise, damaged_share, 1.044), np.log(1.02)
    for sample_size in None, 30, 70, 200:
        outcome = simulate_sampling(deltas, 0.01, limit, sample_size, trial_count=200)
        assert outcome.pass_rate <= 0.05
    if damaged_share >= 0.05:
        assert simulate_sampling(deltas, 0.01).coverage >= 0.9


@pytest.mark.parametrize("sample_size", [30, 70, 500, 990])
def test_the_missed_count_bounds_the_hypergeometric_tail(sample_size):
    count = count_missed_windows(sample_size / 1000)
    assert stats.hypergeom.pmf(0, 1000, count + 1, sample_size) < 0.05
    assert stats.hypergeom.pmf(0, 1000, count * 9 // 10, sample_size) > 0.05


@pytest.mark.parametrize("dof", [1, 2, 29])
def test_t_quantile_at_a_corrected_confidence(dof):
    expected = stats.t.ppf(1 - 0.025 / 200, dof)
    assert compute_t_quantile(dof, 1 - 0.05 / 200) == pytest.approx(expected, rel=1e-3)


def test_random_order_is_a_fair_shuffle():
    orders = Counter(tuple(iter_random_indices(4, seed)) for seed in range(2400))
    assert set(orders) == set(permutations(range(4)))
    assert stats.chisquare(list(orders.values())).pvalue > 0.01
