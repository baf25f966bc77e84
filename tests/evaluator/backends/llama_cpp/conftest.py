import copy
import shutil

import psutil
import pytest

from benchmarks.gguf_writer import write_gguf
from helpers.gguf_models import make_model_variant, train_bpe_tokenizer

CHAT_TEMPLATE = (
    "{% for m in messages %}<pad>{{ m.role }}\n{{ m.content + eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<pad>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def source_model():
    """Its heads are as long as a block of a quantized KV cache."""
    return make_model_variant("llama", head_dim=32)


@pytest.fixture(scope="session")
def source_tokenizer():
    tokenizer = copy.deepcopy(train_bpe_tokenizer())
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


@pytest.fixture(scope="session")
def model_path(source_model, source_tokenizer, tmp_path_factory):
    """`source_model` as an F32 GGUF. A test that needs it needs llama.cpp too."""
    for program in "llama-server", "llama-perplexity", "llama-quantize":
        if not shutil.which(program):
            pytest.skip(f"no {program} on PATH")
    path = tmp_path_factory.mktemp("llama_cpp") / "m.gguf"
    return write_gguf(source_model, source_tokenizer, path)


@pytest.fixture
def list_servers():
    """Return a function that lists the llama-server processes below a process."""

    def list_descendant_servers(pid=None):
        children = psutil.Process(pid).children(recursive=True)
        return [child for child in children if child.name() == "llama-server"]

    return list_descendant_servers
