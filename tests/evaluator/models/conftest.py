import shutil
import threading
import time
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from benchmarks.gguf_writer import write_gguf
from helpers.adapters import add_random_adapter
from helpers.checkpoints import compute_expected_loss, load_model
from helpers.gguf_models import make_model_variant, train_bpe_tokenizer
from helpers.mock_hub import HubFailure, MockHubHandler
from helpers.write_checkpoints import ORIGINAL
from pplmeter.models.tokenizer import read_tokenizer


@pytest.fixture
def model_copy(model_directory, tmp_path):
    """A copy of `model_directory` that a test may change."""
    return shutil.copytree(model_directory, tmp_path / "model")


@pytest.fixture
def saved_adapter(model_directory, tmp_path):
    """The directory of a LoRA on `model_directory`, and its expected loss."""
    model = add_random_adapter(load_model(model_directory))
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", compute_expected_loss(model)


@pytest.fixture
def block_fp8_checkpoint(tmp_path):
    """Block-scaled FP8 weights with no quantization_config, and the model they mean."""
    directory, model = shutil.copytree(ORIGINAL, tmp_path / "fp8"), load_model(ORIGINAL)
    weights = load_file(directory / "model.safetensors")
    for key in [key for key in weights if "proj" in key]:
        block_counts = [size // 32 for size in weights[key].shape]
        scale = weights[key].abs().max() / 448
        weights[key] = (weights[key] / scale).to(torch.float8_e4m3fn)
        weights[f"{key}_scale_inv"] = scale.repeat(block_counts)
        model.get_parameter(key).data = weights[key].float() * scale
    save_file(weights, directory / "model.safetensors")
    return directory, model


@pytest.fixture
def mock_cuda(monkeypatch):
    """Record the stack of current devices, and the calls of empty_cache."""
    state = SimpleNamespace(device_stack=["cuda:0"], empty_cache_count=0)

    @contextmanager
    def use_device(name):
        state.device_stack.append(name)
        yield
        state.device_stack.pop()

    def empty_cache():
        state.empty_cache_count += 1

    monkeypatch.setattr(torch.cuda, "device", use_device)
    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache)
    return state


@pytest.fixture
def mock_hub(tmp_path, model_directory, monkeypatch):
    """A local Hub that serves the tiny Llama as team/base, with an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.root, server.requests = tmp_path / "hub", []
        server.failure = HubFailure(503, count=0)
        no_delay = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        monkeypatch.setattr("pplmeter.hub.time", no_delay)
        monkeypatch.setattr("huggingface_hub.utils._http.time", no_delay)
        shutil.copytree(model_directory, server.root / "team/base")
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
            constants.ENDPOINT, endpoint
        )
        # First, since the first call of hf_api() keeps constants.ENDPOINT for good.
        monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        read_tokenizer.cache_clear()  # every test's repositories have one commit
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def gguf_source_model():
    return make_model_variant("llama")


@pytest.fixture(scope="session")
def gguf_path(gguf_source_model, tmp_path_factory):
    """`gguf_source_model` as an F32 GGUF file."""
    path = tmp_path_factory.mktemp("gguf") / "m-F32.gguf"
    return write_gguf(gguf_source_model, train_bpe_tokenizer(), path)
