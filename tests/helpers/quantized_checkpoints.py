"""The text and the checks for the checkpoints that write_checkpoints.py has written."""

import pytest

import pplmeter
from helpers import checkpoints, tiny_models
from helpers.write_checkpoints import ORIGINAL, TOKEN_IDS
from pplmeter.models.patching import eval_context

TEXT = tiny_models.make_text(TOKEN_IDS)
PARAMETER_COUNT = 2 * 64 * 32 + 4 * 32 * 32 + 3 * 32 * 64 + 3 * 32


def compute_expected_loss(model):
    with eval_context(model):  # otherwise bitsandbytes may switch to bfloat16
        return checkpoints.compute_expected_loss(model, TOKEN_IDS)


def score_in_every_role(model, tokenizer, output_directory):
    """Score `model` alone, as a candidate and as a reference. All must agree."""
    result = pplmeter.score(model, TEXT, tokenizer)
    for _ in "measured", "cached":
        (forward,) = pplmeter.compare(
            ORIGINAL, model, TEXT, tokenizer, out=output_directory / "forward"
        )
        (reverse,) = pplmeter.compare(
            model, ORIGINAL, TEXT, tokenizer, out=output_directory / "reverse"
        )
        for row in forward, reverse.reference:
            assert row.loss == pytest.approx(result.loss, rel=1e-6)
            assert row.stored_bytes == result.stored_bytes
            assert row.caveats == result.caveats
        assert forward.kl > 0 and forward.ratio == pytest.approx(1 / reverse.ratio)
    parameter_count = 8 * result.stored_bytes / result.bits_per_weight
    assert parameter_count == pytest.approx(PARAMETER_COUNT)
    return result
