"""Score windows on llama-server.

The server reports no log-probabilities for a prompt. As an embedding server without
pooling, it does return the final hidden state of every token, which is the input of
the file's own output matrix.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor

from pplmeter.backends.base import Backend, RuntimeInfo, Workload
from pplmeter.backends.llama_cpp.hidden_states import request_hidden_states
from pplmeter.backends.llama_cpp.routing import requires_llama_cpp
from pplmeter.backends.llama_cpp.server import run_server
from pplmeter.backends.llama_cpp.spec import ServerOptions, has_llama_cpp_suffix
from pplmeter.data.windows import WindowInput
from pplmeter.errors import wrap_errors
from pplmeter.models.checkpoint import Checkpoint
from pplmeter.models.devices import empty_device_cache
from pplmeter.models.packages import check_packages_installed
from pplmeter.options import Options
lazy from pplmeter.backends.llama_cpp.checkpoint import LlamaCppCheckpoint, open_gguf
lazy from pplmeter.backends.llama_cpp.lm_head import GgufLMHead
lazy from pplmeter.backends.llama_cpp.probes import check_causality, fit_logit_transform
lazy from pplmeter.backends.llama_cpp.tokenizer import LlamaCppTokenizer

MIN_CONTEXT_SIZE = 8  # the probes need a few tokens


class LlamaCppBackend(Backend):
    """A running server whose logits have been reproduced."""

    def __init__(
        self, checkpoint: LlamaCppCheckpoint, workload: Workload, stack: ExitStack
    ) -> None:
        """Start a server on `checkpoint` for `workload`, until `stack` closes."""
        self.checkpoint, self.window = checkpoint, workload.window
        file, tokenizer = checkpoint.file, checkpoint.tokenizer
        has_own_tokenizer = isinstance(tokenizer, LlamaCppTokenizer)
        if has_own_tokenizer:
            tokenizer.server.stop()
        empty_device_cache(checkpoint.head_device)
        # The head is loaded first, since the server fills the GPU memory that is left.
        self.lm_head = lm_head = GgufLMHead(file, torch.device(checkpoint.head_device))
        options = build_server_options(checkpoint, workload.window)
        self.server = stack.enter_context(
            run_server(checkpoint.installation, file.shards[0], options)
        )
        if has_own_tokenizer:
            tokenizer.check_server_agrees(self.server)
        check_causality(self.server, lm_head.vocabulary_size)
        lm_head.transform, head_kl = fit_logit_transform(self.server, file, lm_head)
        self.model_info = checkpoint.get_model_info(head_kl)

    @classmethod
    def supports_model(cls, model: Any) -> bool:
        if not isinstance(model, str | os.PathLike):
            return False
        name = os.fspath(model)
        with suppress(Exception):  # the next backend reports why it cannot be opened
            return has_llama_cpp_suffix(name) or requires_llama_cpp(name)
        return False

    @classmethod
    def open_checkpoint(
        cls, model: Any, tokenizer: Any, options: Options, reference: Checkpoint | None
    ) -> Checkpoint:
        name = os.fspath(model)
        check_packages_installed(name, "gguf")
        with wrap_errors(f"cannot open {name}"):
            return open_gguf(name, tokenizer, options)

    @classmethod
    @contextmanager
    def load_checkpoint(
        cls, checkpoint: LlamaCppCheckpoint, workload: Workload
    ) -> Iterator[Self]:
        checkpoint.check_files_unchanged()
        with ExitStack() as stack:
            with wrap_errors(f"cannot load {checkpoint.name}"):
                backend = cls(checkpoint, workload, stack)
            yield backend

    def compute_hidden_states(self, inputs: Sequence[WindowInput]) -> Tensor:
        return torch.cat(
            [
                request_hidden_states(
                    self.server,
                    item.token_ids[: self.window].tolist(),
                    (item.target_indices - 1).tolist(),
                )
                for item in inputs
            ]
        )

    def get_runtime_info(self) -> RuntimeInfo:
        checkpoint = self.checkpoint
        return RuntimeInfo(versions={checkpoint.backend: checkpoint.installation.build})


def build_server_options(checkpoint: LlamaCppCheckpoint, window: int) -> ServerOptions:
    """Return the options that run `checkpoint` on windows of up to `window` tokens.

    The server evaluates an embedding request in one physical batch, and from an empty
    KV cache: it reuses a cached prefix only for requests that it may split.
    """
    context_size = str(max(window, MIN_CONTEXT_SIZE))
    defaults: dict[str, str | None] = {
        "embeddings": None,
        "pooling": "none",
        **dict.fromkeys(["ctx-size", "batch-size", "ubatch-size"], context_size),
        # llama.cpp's own defaults, which a system-wide config.ini could replace.
        **dict.fromkeys(["cache-type-k", "cache-type-v"], "f16"),
        "threads": str(torch.get_num_threads()),
    }
    if checkpoint.gpus != checkpoint.installation.gpus:
        defaults["device"] = ",".join(checkpoint.gpus) or "none"
    return {**defaults, **checkpoint.server_options}
