"""Which candidate the page highlights."""

import pytest

from helpers.result_factories import make_comparison
from pplmeter.report.sections import build_sections
from pplmeter.report.selection import choose_winner

OTHER_TOKENIZER = {"ratio": None, "bits_per_byte": 0.9, "verdict": "better"}


@pytest.mark.parametrize(
    "first, second, expected",
    [
        ({"ratio": 1.2}, {"ratio": 1.1}, ("b", "lowest loss")),
        ({"ratio": 1.1}, {"ratio": 1.1}, None),
        ({"ratio": 1.2}, {"ratio": 1.1, "verdict": "undecided"}, None),
        ({"ratio": 1.2}, {"ratio": 1.1, "unmeasured": ["its KV cache"]}, None),
        (
            {"ratio": 1.02},
            {"ratio": 1.01, "tokenizer_ratio": 1.03},
            ("a", "lowest loss"),
        ),
        ({"ratio": 1.01}, OTHER_TOKENIZER, ("b", "lowest loss")),
        ({"passed": False}, {"ratio": 1.01, "passed": False}, None),
        ({"passed": True}, {"ratio": 1.01, "passed": False}, ("a", "recommended")),
        (
            {"passed": True, "stored_bytes": 5},
            {"ratio": 1.01, "passed": True},
            ("a", "recommended"),
        ),
        (
            {"passed": True, "stored_bytes": None},
            {"ratio": 1.01, "passed": True},
            ("b", "recommended"),
        ),
    ],
)
def test_the_winner_is_supported_by_the_results(first, second, expected):
    rows = [make_comparison("a", **first), make_comparison("b", **second)]
    winner = choose_winner(*build_sections(rows))
    assert (winner and (winner.row.model, winner.badge)) == expected
