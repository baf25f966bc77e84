"""The backends, and which one runs a model."""

from contextlib import AbstractContextManager
from typing import Any

from pplmeter.backends.base import Backend, Workload
from pplmeter.backends.llama_cpp.backend import LlamaCppBackend
from pplmeter.backends.torch.backend import TorchBackend
from pplmeter.models.checkpoint import Checkpoint
from pplmeter.options import Options

# A model goes to the first backend that supports it. Torch accepts whatever is left.
BACKENDS: dict[str, type[Backend]] = {
    "llama.cpp": LlamaCppBackend,
    "torch": TorchBackend,
}


def open_checkpoint(
    model: Any, tokenizer: Any, options: Options, reference: Checkpoint | None = None
) -> Checkpoint:
    """Open `model` with its backend. The arguments are Backend.open_checkpoint()'s."""
    backend = next(entry for entry in BACKENDS.values() if entry.supports_model(model))
    return backend.open_checkpoint(model, tokenizer, options, reference)


def load_backend(
    checkpoint: Checkpoint, workload: Workload
) -> AbstractContextManager[Backend]:
    """Load the weights of `checkpoint` for `workload`, until the context exits."""
    return BACKENDS[checkpoint.backend].load_checkpoint(checkpoint, workload)
