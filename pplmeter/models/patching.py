"""Change a model temporarily, and restore it afterwards."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from pplmeter.compat.bitsandbytes import CPU_REPACKING_FLAG
from pplmeter.models.configs import get_quantization_config
from pplmeter.models.quantization_methods import get_quantization_method

warmed_up_models: WeakSet[nn.Module] = WeakSet()


@contextmanager
def patch_attr(owner: object, name: str, value: object) -> Iterator[None]:
    """Set the instance attribute `name` of `owner` to `value` inside the context."""
    attributes = vars(owner)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(original)


@contextmanager
def preserve_environment() -> Iterator[None]:
    """Remove the environment variables that are added inside the context.

    Importing gptqmodel, which PEFT also does, sets HF_HOME and several others.
    """
    original_names = set(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_names:
            del os.environ[name]


@contextmanager
def eval_context(model: nn.Module) -> Iterator[None]:
    """Disable dropout and gradients in `model` inside the context.

    Each module's mode is restored separately, because `train()` would also switch the
    modules that the caller keeps in eval mode.
    """
    with torch.no_grad(), ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # a compiled graph would bypass our hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if module.training:
                stack.enter_context(patch_attr(module, "training", False))
            if CPU_REPACKING_FLAG in vars(module):
                stack.enter_context(patch_attr(module, CPU_REPACKING_FLAG, False))
        yield


def run_warmup_forward(model: Any) -> None:
    """Run `model` once if its first forward pass repacks its weights.

    Otherwise its hash and its size would differ before and after a run.
    """
    config = get_quantization_config(model.config)
    repacks_weights = config and get_quantization_method(config).repacks_weights
    if repacks_weights and model not in warmed_up_models:
        device = "cpu" if model.device.type == "meta" else model.device  # offloaded
        with eval_context(model):
            model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=device))
        warmed_up_models.add(model)
