"""The part of a model before its LM head, and the probe that validates its patches."""

from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from pplmeter.backends.torch.model_split import ModelSplit
from pplmeter.models.custom_code import has_global_patch, has_library_forward
from pplmeter.models.transformers_checkpoint import Model

TOLERANCE = 1e-5  # the relative error of hidden states that is attributed to rounding
Patches = Iterator[AbstractContextManager[Any]]  # each is in effect while entered


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the norm of `actual - expected` over the norm of `expected`."""
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def uses_half_precision(model: Model) -> bool:
    """Return whether `model`, or any 4-bit layer in it, computes in 16 bits."""
    dtypes = [vars(module).get("compute_dtype") for module in model.modules()]
    return not {model.dtype, *dtypes}.isdisjoint({torch.float16, torch.bfloat16})


def get_qualified_name(module: object) -> str:
    """Return the import path of the class of `module`."""
    return f"{type(module).__module__}.{type(module).__qualname__}"


class Decoder:
    """Computes the hidden states of selected positions from token ids."""

    def __init__(self, model_split: ModelSplit, probe: Tensor, is_half: bool) -> None:
        """`probe` has shape (1, probe_length). `is_half` means 16-bit arithmetic."""
        self.model_split, self.model = model_split, model_split.model
        self.probe, self.is_half = probe, is_half
        self.positions = probe[0]  # those of the current pass, which patches read
        self.modes: list[Any] = []  # TorchFunctionModes, entered for each pass

    def compute_hidden_states(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Return hidden states of shape (len(`positions`), hidden_size).

        Args:
            token_ids: Shape (batch_size, length).
            positions: Indices into the flattened `token_ids`.
        """
        self.positions = positions
        token_ids = token_ids.to(self.probe.device)
        with ExitStack() as stack:
            for mode in self.modes:
                stack.enter_context(mode)
            states = self.model_split.compute_hidden_states(token_ids).flatten(0, 1)
        return states[positions.to(states.device)]

    def iter_replaceable_modules(self, class_names: Container[str]) -> Iterator[Any]:
        """Yield the modules of the qualified `class_names` whose code is a library's.

        A patched `forward` is never replaced: it may do what the probe does not show.
        """
        if has_global_patch():
            return
        for module in self.model.modules():
            if get_qualified_name(module) in class_names:
                if has_library_forward(module):
                    yield module

    def compute_probe_states(self) -> Tensor:
        """Return the hidden states of the probe's second half, which has context."""
        length = self.probe.shape[1]
        return self.compute_hidden_states(self.probe, torch.arange(length // 2, length))

    def measure_rounding_noise(self) -> float:
        """Return the relative error that a last-bit change of the embeddings causes."""

        def perturb_output(_: object, __: object, output: Tensor) -> Tensor:
            indices = torch.arange(output.numel(), device=output.device)
            signs = indices.view(output.shape) % 3 - 1
            return output + output * signs * torch.finfo(output.dtype).eps

        with self.model.get_input_embeddings().register_forward_hook(perturb_output):
            perturbed = self.compute_probe_states()
        return compute_relative_error(perturbed, self.compute_probe_states())
