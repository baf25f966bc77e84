"""Threads that share a model take turns, and leave the process as it was."""

import json
import sys
from concurrent.futures import Future
from functools import partial
from threading import Barrier, Thread

import numpy as np
import pytest
from transformers import LlamaForCausalLM

import pplmeter
from helpers import tiny_models
from helpers.torch_backend import SHORT_IDS, SHORT_TEXT, assert_losses_match

TIMEOUT_SECONDS = 120
REPEAT_COUNT = 4


def run_in_threads(*functions):
    """Call each of `functions` REPEAT_COUNT times in its own thread; list the results.

    The threads are daemons, so that a deadlock fails the test and does not hang pytest.
    """
    barrier, futures = Barrier(len(functions)), [Future() for _ in functions]

    def call_repeatedly(function, future):
        barrier.wait()
        try:
            future.set_result([function() for _ in range(REPEAT_COUNT)])
        except BaseException as error:
            future.set_exception(error)

    for arguments in zip(functions, futures, strict=True):
        Thread(target=call_repeatedly, args=arguments, daemon=True).start()
    return [future.result(TIMEOUT_SECONDS) for future in futures]


@pytest.mark.parametrize("is_named", [False, True])
def test_two_threads_score_one_model(is_named, model_directory, word_tokenizer):
    model, stdout = tiny_models.make_model().train(), sys.stdout
    attributes = [set(vars(module)) for module in model.modules()]
    score = partial(
        pplmeter.score,
        model_directory if is_named else model,
        SHORT_TEXT,
        word_tokenizer,
    )
    first, second = run_in_threads(partial(score, 48, 24), partial(score, 32, 8))
    assert sys.stdout is stdout
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert all(module.training for module in model.modules())
    for result in first + second:
        assert_losses_match(result, model.eval(), SHORT_IDS)


def test_two_threads_compare_two_models_in_opposite_orders(word_tokenizer):
    """Gemma 2 caps its logits, so the reference's head calls the model's forward."""
    model = tiny_models.make_model("gemma2", final_logit_softcapping=2.0)
    pair, token_ids = (model, tiny_models.add_noise(model)), SHORT_IDS[:100]
    text, orders = tiny_models.make_text(token_ids), [pair, pair[::-1]]
    results = run_in_threads(
        *(partial(pplmeter.compare, *models, text, word_tokenizer) for models in orders)
    )
    for models, comparisons in zip(orders, results, strict=True):
        p, q = (tiny_models.compute_log_probs(item, token_ids)[:-1] for item in models)
        expected_kl = (p.exp() * (p - q)).sum(1).mean().item()
        expected_loss = np.mean(tiny_models.compute_row_losses(models[1], token_ids))
        for (row,) in comparisons:
            assert row.kl == pytest.approx(expected_kl, rel=1e-4)
            assert row.loss == pytest.approx(expected_loss, rel=2e-6)


def test_library_call_does_not_redirect_stdout(model_directory, monkeypatch):
    """Another thread of the caller may be printing while a model loads."""
    streams, initialize = [], LlamaForCausalLM.__init__

    def record_stdout(*args, **kwargs):
        streams.append(sys.stdout)
        initialize(*args, **kwargs)

    monkeypatch.setattr(LlamaForCausalLM, "__init__", record_stdout)
    pplmeter.score(model_directory, SHORT_TEXT)
    assert set(streams) == {sys.stdout}


def test_command_keeps_a_loaders_output_out_of_its_json(
    model_directory, run_cli, monkeypatch, tmp_path
):
    initialize = LlamaForCausalLM.__init__

    def print_banner(*args, **kwargs):
        print("banner")
        initialize(*args, **kwargs)

    monkeypatch.setattr(LlamaForCausalLM, "__init__", print_banner)
    (path := tmp_path / "text.txt").write_text(SHORT_TEXT)
    status, stdout, stderr = run_cli("score", model_directory, "--data", path, "--json")
    assert status == 0 and "banner" in stderr
    assert json.loads(stdout)["tokens_scored"] == len(SHORT_IDS) - 1
