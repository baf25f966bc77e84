"""The committed reports, against numbers recomputed from the data alone."""

import json
import math
import re

import pytest

from helpers.paths import PROJECT_ROOT
from loss import PAD_ID, VOCAB, dataset

KEYS_BY_HEADING = {
    "무엇을 쟀나": "vocab_size seq_len pad_count pad_id uniform_perplexity "
    "probe_gap stable_logprob",
    "한 칸 어긋나면": "shifted_loss shifted_perplexity "
    "unshifted_loss unshifted_perplexity",
    "패딩을 빼면": "kept dropped shifted_loss shifted_perplexity "
    "masked_loss masked_perplexity",
    "비트로 재면": "masked_loss bits_per_token masked_perplexity",
}


@pytest.fixture(scope="module")
def expected():
    """The report values from products of probabilities, independently of loss.py."""
    rows, ids = dataset()

    def compute_probability(t, token):
        return math.exp(rows[t][token]) / sum(map(math.exp, rows[t]))

    target_positions = range(1, len(ids))
    probabilities = {
        "unshifted": [compute_probability(t, token) for t, token in enumerate(ids)],
        "shifted": [compute_probability(t - 1, ids[t]) for t in target_positions],
        "masked": [
            compute_probability(t - 1, ids[t])
            for t in target_positions
            if ids[t] != PAD_ID
        ],
    }
    ppl = {name: math.prod(ps) ** (-1 / len(ps)) for name, ps in probabilities.items()}
    return {
        "vocab_size": VOCAB,
        "pad_id": PAD_ID,
        "seq_len": len(ids),
        "pad_count": len(ids) - ids.index(PAD_ID),
        "kept": len(probabilities["masked"]),
        "dropped": len(probabilities["shifted"]) - len(probabilities["masked"]),
        **{f"{name}_loss": math.log(value) for name, value in ppl.items()},
        **{f"{name}_perplexity": value for name, value in ppl.items()},
        "bits_per_token": math.log2(ppl["masked"]),
        "uniform_perplexity": float(VOCAB),
        "probe_gap": 800,
        "naive_is_inf": True,
        "stable_logprob": -800.0,
    }


@pytest.fixture(scope="module")
def sections():
    text = (PROJECT_ROOT / "loss_report.md").read_text(encoding="utf-8")
    _, *parts = re.split(r"^## (.*)\n", text, flags=re.MULTILINE)
    return list(zip(parts[::2], parts[1::2], strict=True))


def test_json_holds_exactly_the_recomputed_values(expected):
    report = json.loads((PROJECT_ROOT / "loss_report.json").read_text(encoding="utf-8"))
    assert len(report) == 17
    assert report == pytest.approx(expected, rel=1e-12)
    assert all(type(report[key]) is type(value) for key, value in expected.items())


def test_markdown_has_the_four_headings_each_with_korean_sentences(sections):
    assert [heading for heading, _ in sections] == list(KEYS_BY_HEADING)
    assert all(body.count("니다.") >= 2 for _, body in sections)


def test_each_section_shows_its_numbers_and_no_others(sections, expected):
    for heading, body in sections:
        values = [expected[key] for key in KEYS_BY_HEADING[heading].split()]
        expected_numbers = {
            f"{x:.4f}" if isinstance(x, float) else str(x) for x in values
        }
        prose = re.sub(r"`.*?`", "", body)
        assert set(re.findall(r"-?\d+(?:\.\d+)?", prose)) == expected_numbers


def test_values_support_the_report_text(expected):
    assert expected["shifted_loss"] < expected["masked_loss"]
    assert expected["shifted_loss"] < expected["unshifted_loss"] - 1
