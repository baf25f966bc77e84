"""Device selection and GPU memory management, against mocks."""

import weakref
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from pplmeter.models.devices import (
    empty_device_cache,
    get_default_device,
    get_device_map_kwargs,
)
from pplmeter.models.loading import open_model
from pplmeter.models.transformers_checkpoint import LoadedModel
from pplmeter.options import Options

GB = 10**9


class FakeCudaModel:
    device = torch.device("cuda:1")


def test_model_device_is_current_and_is_emptied_afterwards(model_directory, mock_cuda):
    def load_weights(_):
        assert mock_cuda.device_stack[-1] == "cuda:1"
        assert mock_cuda.empty_cache_count == 1
        return LoadedModel(FakeCudaModel())

    checkpoint = open_model(model_directory, None, Options())
    checkpoint = replace(checkpoint, device="cuda:1", load=load_weights)
    with checkpoint.load_model() as (model, *_):
        assert mock_cuda.device_stack[-1] == "cuda:1"
        model = weakref.ref(model)
    assert (mock_cuda.device_stack, mock_cuda.empty_cache_count) == (["cuda:0"], 2)
    assert model() is None


def test_memory_cached_by_torch_counts_as_free(monkeypatch):
    free_bytes = {0: 2 * GB, "cpu": 60 * GB}
    monkeypatch.setattr("accelerate.utils.get_max_memory", free_bytes.copy)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 21 * GB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 1 * GB)
    max_memory = get_device_map_kwargs("cuda")["max_memory"]
    assert max_memory[0] == pytest.approx(0.85 * 22 * GB)


@pytest.mark.parametrize(
    "has_cuda, has_mps, expected",
    [(True, False, "cuda"), (False, True, "mps"), (False, False, "cpu")],
)
def test_default_device_is_the_available_gpu(has_cuda, has_mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    assert get_default_device() == expected


def test_mps_cache_is_emptied(monkeypatch):
    monkeypatch.setattr(torch.mps, "empty_cache", empty_cache := Mock())
    empty_device_cache("mps")
    empty_cache.assert_called_once()
