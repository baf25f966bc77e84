"""A gate passes only on evidence about all that was asked for."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import pplmeter
from helpers import tiny_models
from helpers.bigram_backend import make_bigram_model

pytestmark = pytest.mark.usefixtures("bigram_backend")
REFERENCE = make_bigram_model()
COMMON_IDS, RARE_IDS = range(3, 56), range(56, 64)


def make_row(rng, token_ids, length=21):
    return tiny_models.make_text(rng.choice(token_ids, length).tolist())


def damage_rare_tokens(nats):
    """Return a slightly noisy REFERENCE that is about `nats` worse on RARE_IDS."""
    model = make_bigram_model(noise=0.01)
    model.logits[np.ix_(RARE_IDS, RARE_IDS)] -= nats
    return model


def read_grouped(tmp_path, rows):
    """Write (group, text) `rows` as JSON Lines, and read them back by group."""
    lines = (json.dumps({"group": group, "text": text}) for group, text in rows)
    (path := tmp_path / "rows.jsonl").write_text("\n".join(lines))
    return pplmeter.read(path, group_by="group")


def make_two_languages(tmp_path, rare_count):
    rng = np.random.default_rng(0)
    rows = [("common", make_row(rng, COMMON_IDS)) for _ in range(1000 - rare_count)]
    rows += [("rare", make_row(rng, RARE_IDS)) for _ in range(rare_count)]
    return read_grouped(tmp_path, rows)


@pytest.mark.parametrize("option", [{"precision": 0.01}, {"sample": 70}])
@pytest.mark.parametrize("rare_count", [2, 10])
def test_rare_damage_passes_no_sample(tmp_path, word_tokenizer, rare_count, option):
    rng = np.random.default_rng(0)
    rows = [
        make_row(rng, RARE_IDS if i < rare_count else COMMON_IDS) for i in range(400)
    ]
    arguments = REFERENCE, damage_rare_tokens(17 / rare_count), rows, word_tokenizer
    options = {"per_document": True, "max_ratio": 1.02, "out": tmp_path}
    (full,) = pplmeter.compare(*arguments, **options)
    assert 1.03 < full.ratio < 1.06 and full.missed_fraction is None
    for seed in range(12):
        (row,) = pplmeter.compare(*arguments, **options, **option, seed=seed)
        assert row.passed is False


def test_a_sample_passes_if_the_missed_text_could_not_matter(word_tokenizer):
    rows = [make_row(np.random.default_rng(i), COMMON_IDS) for i in range(1000)]
    arguments = REFERENCE, make_bigram_model(noise=0.01), rows, word_tokenizer
    options = {"per_document": True, "precision": 0.01}
    (loose,) = pplmeter.compare(*arguments, **options, max_ratio=2)
    (tight,) = pplmeter.compare(*arguments, **options, max_ratio=1.1)
    assert loose.passed and tight.passed and 70 == loose.sample < tight.sample
    assert 0.93 ** (1000 * loose.missed_fraction) == pytest.approx(0.05, abs=0.004)
    assert 12 * tight.missed_fraction < math.log(1.1)


def test_the_missed_share_counts_the_longest_rows(word_tokenizer):
    rng = np.random.default_rng(0)
    rows = [make_row(rng, COMMON_IDS, 100 if i < 50 else 5) for i in range(1000)]
    result = pplmeter.score(
        REFERENCE, rows, word_tokenizer, per_document=True, sample=70
    )
    assert result.missed_fraction == pytest.approx(41 * 100 / (50 * 100 + 950 * 5))


@pytest.mark.parametrize("option", [{}, {"precision": 0.01}, {"sample": 70}])
@pytest.mark.parametrize("gate", [{"max_ratio": 1.05}, {"max_kl": 0.03}])
def test_one_broken_group_fails_by_name(tmp_path, gate, option):
    corpus = make_two_languages(tmp_path, rare_count=8)
    (row,) = pplmeter.compare(
        REFERENCE, damage_rare_tokens(2), corpus, **gate, **option
    )
    assert row.ratio < 1.05 and row.kl < 0.03
    assert row.gates[0].outcome == "failed" and "group 'rare'" in row.gates[0].reason


def test_a_group_of_two_documents_can_fail(tmp_path):
    rng = np.random.default_rng(0)
    rows = [("common", make_row(rng, COMMON_IDS, 100)) for _ in range(100)]
    rows += [("rare", make_row(rng, ids)) for ids in (RARE_IDS, range(52, 64))]
    corpus = read_grouped(tmp_path, rows)
    (row,) = pplmeter.compare(REFERENCE, damage_rare_tokens(2), corpus, max_ratio=1.05)
    assert row.passed is False and "group 'rare'" in row.gates[0].reason


def test_every_group_is_sampled_without_biasing_the_total(tmp_path):
    corpus, candidate = make_two_languages(tmp_path, 8), damage_rare_tokens(2)
    (full,) = pplmeter.compare(REFERENCE, candidate, corpus)
    (row,) = pplmeter.compare(
        REFERENCE, candidate, corpus, sample=20, out=tmp_path / "o"
    )
    assert [group.tokens_scored >= 100 for group in row.groups] == [True, True]
    assert (row.ratio, row.kl) == pytest.approx((full.ratio, full.kl), abs=0.003)
    assert row.ratio == pytest.approx(row.perplexity / row.reference_perplexity)
    assert row.tokens["weight"].sum() == pytest.approx(full.tokens_scored)
    assert pplmeter.load(tmp_path / "o")[0].tokens.keys() == row.tokens.keys()


def test_noise_makes_none_of_200_groups_worse(tmp_path):
    rng = np.random.default_rng(0)
    rows = [(f"g{i}", make_row(rng, range(3, 64), 400)) for i in range(200)]
    candidate = make_bigram_model(noise=1e-3)
    # Center the noise, so that no group's expected loss changes.
    shift = (candidate.logits - REFERENCE.logits).astype(np.float64)
    weights = np.exp(REFERENCE.logits.astype(np.float64))
    direction = weights / weights.sum(1, keepdims=True) - (np.arange(64) >= 3) / 61
    shift -= direction * ((shift * direction).sum(1) / (direction**2).sum(1))[:, None]
    candidate = replace(candidate, logits=(REFERENCE.logits + shift).astype(np.float32))
    (row,) = pplmeter.compare(
        REFERENCE, candidate, read_grouped(tmp_path, rows), max_ratio=1.00005
    )
    assert sum(group.ratio_interval[0] > 1 + 1e-6 for group in row.groups) >= 2
    assert {group.verdict for group in row.groups} == {"not distinguishable"}
    assert max(group.ratio for group in row.groups) > 1.00005 and row.passed


def test_an_unmeasured_part_lets_a_gate_fail_but_not_pass():
    text = make_row(np.random.default_rng(0), COMMON_IDS, 8000)
    candidate = replace(REFERENCE, unmeasured=("its KV cache was not exercised",))
    (row,) = pplmeter.compare(REFERENCE, candidate, text, max_ratio=2, precision=0.01)
    assert (row.passed, row.gates[0].outcome, row.sample) == (False, "undecided", 70)
    assert "KV cache" in row.gates[0].reason
    (row,) = pplmeter.compare(REFERENCE, candidate, text, max_ratio=0.5)
    assert row.gates[0].outcome == "failed"


def test_report_holds_every_row_to_one_set_of_limits(tmp_path, run_cli):
    text = make_row(np.random.default_rng(0), COMMON_IDS, 2000)
    for noise, gates in (1.0, {"max_ratio": 2}), (0.3, {"max_ratio": 1.001}), (0, {}):
        candidate = {f"noise {noise}": make_bigram_model(noise=noise)}
        pplmeter.compare(REFERENCE, candidate, text, **gates, out=tmp_path)

    def get_outcomes(**gates):
        rows = pplmeter.load(tmp_path, **gates)
        assert len({gate.limit for row in rows for gate in row.gates}) == 1
        return [row.passed for row in rows]

    assert get_outcomes() == [False, False, True]
    assert get_outcomes(max_ratio=1.2) == [False, True, True]
    assert get_outcomes(max_kl=5) == [True, True, True]
    (tmp_path / "limits.json").unlink()  # as an older release left the directory
    assert get_outcomes() == [False, False, True]
    assert run_cli("report", tmp_path)[0] == 0
    assert run_cli("report", tmp_path, "--max-ratio", 2)[0] == 0
    status, _, stderr = run_cli("report", tmp_path, "--min-top1", "99%")
    assert status == 1 and "noise 1.0: top-1 agreement" in stderr


def test_report_refuses_gates_without_a_comparison(tmp_path, run_cli):
    pplmeter.score(REFERENCE, "w5 w6 w7", out=tmp_path)
    status, _, stderr = run_cli("report", tmp_path, "--max-ratio", 2)
    assert status == 2 and "no comparison" in stderr
