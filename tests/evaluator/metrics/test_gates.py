"""Gates and --precision, through score() and compare()."""

import copy
import json
import math

import numpy as np
import pytest

import pplmeter
from helpers import tiny_models
from pplmeter import PplmeterError

TEXT = tiny_models.make_text(tiny_models.make_token_ids(12_800))
WINDOWS = {"window": 32, "stride": 32}  # four hundred of them


def get_relative_margin(interval, estimate):
    return max(interval[1] / estimate - 1, 1 - interval[0] / estimate)


@pytest.fixture(scope="module")
def full_run(model_directory, candidate_directories):
    return pplmeter.compare(model_directory, candidate_directories[2], TEXT, **WINDOWS)[
        0
    ]


def test_score_draws_until_it_is_precise(model_directory, full_run):
    loose, tight, complete = (
        pplmeter.score(model_directory, TEXT, **WINDOWS, precision=p)
        for p in (0.2, 0.03, 1e-4)
    )
    assert 70 == loose.sample < tight.sample < 400
    assert 0.02 < get_relative_margin(tight.interval, tight.perplexity) <= 0.03
    assert set(loose.tokens["position"]) < set(tight.tokens["position"])
    assert (complete.sample, complete.loss) == (
        None,
        pytest.approx(full_run.reference.loss),
    )


def test_candidates_follow_one_order_and_a_tighter_run_resumes(
    model_directory, candidate_directories, batch_counter, tmp_path
):
    def compare(precision, **options):
        return pplmeter.compare(
            model_directory,
            candidate_directories,
            TEXT,
            **WINDOWS,
            precision=precision,
            **options,
        )

    least_noisy, _, most_noisy = rows = compare(0.02, out=tmp_path)
    assert least_noisy.windows == 70 < most_noisy.windows < 400
    assert set(least_noisy.tokens["position"]) < set(most_noisy.tokens["position"])
    for row in rows:
        assert get_relative_margin(row.ratio_interval, row.ratio) <= 0.02
        assert row.ratio == pytest.approx(row.perplexity / row.reference_perplexity)
    tighter = compare(0.012, out=tmp_path)
    assert tighter[2].windows > most_noisy.windows
    reference_window_count = batch_counter.windows - sum(row.windows for row in tighter)
    assert tighter[2].windows <= reference_window_count <= 400
    for resumed, uncached in zip(tighter, compare(0.012), strict=True):
        assert resumed.windows == uncached.windows
        assert resumed.ratio_interval == pytest.approx(
            uncached.ratio_interval, rel=1e-5
        )
    count = batch_counter.count
    assert [r.ratio for r in compare(0.02, out=tmp_path)] == [r.ratio for r in rows]
    assert batch_counter.count == count


GATES = {"max_ratio": "ratio", "max_kl": "kl", "min_top1": "top1_agreement"}


@pytest.mark.parametrize("gate", GATES)
def test_one_rule_of_evidence(
    model_directory, candidate_directories, full_run, tmp_path, gate
):
    def compare(limit, **options):
        arguments = WINDOWS | {gate: limit} | options
        (row,) = pplmeter.compare(
            model_directory, candidate_directories[2], TEXT, **arguments, out=tmp_path
        )
        assert row.passed == (row.gates[0].outcome == "passed")
        return row

    def get_outcomes(value, step, **options):
        step *= -1 if gate == "min_top1" else 1
        return [compare(value + s, **options).gates[0].outcome for s in (step, -step)]

    value = getattr(full_run, GATES[gate])
    assert get_outcomes(value, 1e-4) == ["passed", "failed"]
    sample = compare(value, sample=20)
    estimate = getattr(sample, GATES[gate])
    assert get_outcomes(estimate, 1e-4, sample=20) == ["undecided"] * 2
    lower, upper = getattr(sample, f"{gate.partition('_')[2]}_interval")
    assert get_outcomes(estimate, upper - lower, sample=20) == ["undecided", "failed"]
    assert get_outcomes(value, 0.05, sample=390)[0] == "passed"
    assert "not sampled" in compare(estimate, sample=20).note
    assert get_outcomes(value, 1e-4, precision=0.5) == ["passed", "failed"]
    clear = value / 10 if gate == "min_top1" else value + 0.5
    assert (
        compare(clear, precision=0.5).windows
        < compare(value, precision=0.5).windows
        == 400
    )


@pytest.mark.parametrize("options", [{"max_tokens": 5}, {"sample": 3}])
def test_too_little_text_passes_nothing(run_cli, model_directory, tmp_path, options):
    (text := tmp_path / "a.txt").write_text(TEXT)
    flags = [f"--{name.replace('_', '-')}={n}" for name, n in options.items()]
    status, stdout, stderr = run_cli(
        "compare",
        model_directory,
        model_directory,
        "--data",
        text,
        "--max-ratio",
        1.02,
        "--json",
        *flags,
    )
    row = json.loads(stdout)
    assert (status, row["passed"], row["verdict"]) == (1, False, "undecided")
    assert "needs 300 scored tokens" in stderr


def test_a_sample_that_always_agrees_does_not_prove_that_all_will(
    llama, word_tokenizer
):
    (row,) = pplmeter.compare(
        llama, llama, TEXT, word_tokenizer, sample=10, min_top1=0.9999
    )
    assert (row.top1_agreement, row.passed) == (1, False)


def test_a_gate_on_kl_does_not_pass_where_there_is_no_kl(llama, word_tokenizer):
    wider = tiny_models.make_model(vocab_size=tiny_models.VOCAB_SIZE + 28)
    (row,) = pplmeter.compare(
        llama, wider, TEXT, word_tokenizer, max_kl=9, precision=0.5
    )
    assert row.passed is False and "same vocabulary size" in row.note


def test_rounding_noise_is_no_verdict(llama, word_tokenizer):
    other = copy.deepcopy(llama)
    other.lm_head.weight.data *= 1 + 2e-7
    (row,) = pplmeter.compare(llama, other, TEXT, word_tokenizer)
    assert (math.log(row.ratio) != 0, row.verdict) == (True, "not distinguishable")


def test_shares_may_be_percentages(run_cli, model_directory, tmp_path):
    (text := tmp_path / "a.txt").write_text(TEXT)
    options = "--data", text, "--json", "--precision", "5%", "--min-top1", "90%"
    status, stdout, _ = run_cli("compare", model_directory, model_directory, *options)
    row = json.loads(stdout)
    assert (status, row["precision"], row["gates"][0]["limit"]) == (0, 0.05, 0.9)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"precision": 1}, "such as 0.01; got 1"),
        ({"precision": 0.1, "sample": 5}, "remove sample=5"),
        ({"min_top1": 95}, "such as 0.95"),
        ({"max_kl": np.nan}, "above 0"),
    ],
)
def test_refusals(llama, word_tokenizer, options, message):
    with pytest.raises(PplmeterError, match=message):
        pplmeter.compare(llama, llama, TEXT, word_tokenizer, **options)


def test_only_drawn_windows_are_planned(llama, word_tokenizer, monkeypatch):
    from pplmeter.data.windows import WindowPlan

    calls, get_window = [], WindowPlan.get_window
    monkeypatch.setattr(
        WindowPlan, "get_window", lambda *a: calls.append(1) or get_window(*a)
    )
    result = pplmeter.score(llama, TEXT, word_tokenizer, window=2, sample=20)
    assert (len(calls), result.windows_in_text) == (20, 12_799)
