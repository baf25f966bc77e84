"""Tests that need a CUDA GPU. The oracle runs on that GPU too."""

import warnings

import numpy as np
import pytest
import torch

import pplmeter
from helpers import tiny_models
from helpers.architectures import FAMILIES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
IDS = tiny_models.make_token_ids(200)
TEXT = tiny_models.make_text(IDS)


@pytest.mark.parametrize(
    "dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 2e-3)]
)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_architecture_has_exact_loss_and_is_batched(
    model_type, dtype, tolerance, word_tokenizer
):
    model = tiny_models.make_model(model_type, **FAMILIES[model_type]).to("cuda", dtype)
    result = pplmeter.score(model, TEXT, word_tokenizer, 48, 24, batch_size=3)
    expected = np.mean(tiny_models.compute_sliding_losses(model, IDS, 48, 24))
    assert result.loss == pytest.approx(expected, rel=tolerance)
    unapplied = {"split", "tiled_head", "batches"} & set(result.fallbacks)
    assert not unapplied or model_type == "prophetnet", result.fallbacks


def test_kl_and_top_1_over_several_tiles(word_tokenizer):
    model = tiny_models.make_model(vocab_size=70_000)
    models = [item.cuda() for item in (tiny_models.add_noise(model), model)]
    (result,) = pplmeter.compare(
        *models, tiny_models.make_text(IDS[:100]), word_tokenizer
    )
    p, q = (tiny_models.compute_log_probs(item, IDS[:100])[:-1] for item in models)
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
    assert result.kl == pytest.approx(kl.item(), rel=1e-4)
    agreement = (p.argmax(1) == q.argmax(1)).double().mean()
    assert result.top1_agreement == pytest.approx(agreement.item())


def test_sync_count_is_independent_of_tile_count(word_tokenizer):
    def count_syncs(vocab_size):
        models = [
            tiny_models.make_model(seed=n, vocab_size=vocab_size).cuda() for n in (0, 1)
        ]
        pplmeter.compare(*models, TEXT, word_tokenizer)  # fills the probe cache
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                pplmeter.compare(*models, TEXT, word_tokenizer)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(item.message) for item in caught)

    assert 0 < count_syncs(tiny_models.VOCAB_SIZE) == count_syncs(256_000)


def test_named_models_run_on_the_gpu_and_are_freed(model_directory):
    names = [
        f"{model_directory}:{suffix}"
        for suffix in ("bfloat16", "float16", "int8", "nf4")
    ]
    pplmeter.compare(model_directory, names, TEXT)  # allocates permanent workspaces
    allocated_bytes = torch.cuda.memory_allocated()
    rows = pplmeter.compare(model_directory, names, TEXT)
    assert torch.cuda.memory_allocated() == allocated_bytes
    assert {row.device for row in rows} == {"cuda:0"}
    cpu_rows = pplmeter.compare(model_directory, names, TEXT, device="cpu")
    expected = [row.loss for row in cpu_rows]
    assert [row.loss for row in rows] == pytest.approx(expected, rel=5e-3)


def test_model_larger_than_gpu_memory_is_offloaded(model_directory, llama, monkeypatch):
    max_memory = {0: llama.get_memory_footprint(), "cpu": 10**9}
    monkeypatch.setattr("accelerate.utils.get_max_memory", max_memory.copy)
    (result,) = pplmeter.compare(model_directory, model_directory, TEXT, None, 48, 24)
    assert "offloaded" in result.device and result.kl < 1e-6
    expected = np.mean(tiny_models.compute_sliding_losses(llama, IDS, 48, 24))
    assert result.loss == pytest.approx(expected, rel=1e-5)
