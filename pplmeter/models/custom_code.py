"""Tell a library's own code from the caller's hooks, patches and classes.

A library keeps its state in a module's attributes, where the probe cache sees it, and
treats a probe like any other input. Custom code may do neither. So a probe's result is
not reused while there is any, and no optimization skips a hook or patch, or passes it
only part of a window.
"""

import inspect
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from pplmeter.compat.torch import (
    count_active_modes,
    get_forward_hooks,
    has_global_forward_hooks,
)
from pplmeter.compat.transformers import get_attention_implementation
from pplmeter.models.introspection import Model

LIBRARIES = frozenset(
    """accelerate bitsandbytes compressed_tensors gptqmodel kernels optimum peft torch
    torchao transformers""".split()
)


def get_package(value: Any) -> str:
    """Return the top-level package that defines the function or the type of `value`.

    A function's `__module__` is not used, since functools.wraps() overwrites it.
    """
    if isinstance(value, partial):
        return get_package(value.func)
    if inspect.isfunction(value) or inspect.ismethod(value):
        name = getattr(value, "__globals__", {}).get("__name__")
    else:
        name = (value if inspect.isbuiltin(value) else type(value)).__module__
    return (name or "builtins").partition(".")[0]


def is_library_code(code: Any) -> bool:
    """Return whether `code`, and every function that it wraps, is from LIBRARIES."""
    if isinstance(code, nn.Module):  # how the kernels package wraps a function
        code = type(code).forward
    wrapped = getattr(code, "__wrapped__", None)
    return get_package(code) in LIBRARIES and (
        wrapped is None or is_library_code(wrapped)
    )


def has_library_forward(module: nn.Module) -> bool:
    """Return whether `module` runs the `forward` that its library defines."""
    return "forward" not in vars(module) and is_library_code(type(module).forward)


def has_global_patch() -> bool:
    """Return whether a hook, or a replaced torch function, affects every module."""
    functional = nn.functional
    bypassed = functional.linear, functional.silu, functional.gelu, torch.addmm
    return has_global_forward_hooks() or not all(map(is_library_code, bypassed))


def is_patched(module: nn.Module) -> bool:
    """Return whether custom code has been attached to `module` or to its class."""
    # A hook that is an object, as in torch.nn.utils.prune, has state of its own.
    for hook in get_forward_hooks(module):
        if not (inspect.isfunction(hook) and is_library_code(hook)):
            return True
    if forward := vars(module).get("forward"):  # accelerate's wraps the original
        if not (hasattr(forward, "__wrapped__") and is_library_code(forward)):
            return True
    methods = type(module).forward, type(module).__call__
    return get_package(module) in LIBRARIES and not all(map(is_library_code, methods))


def is_any_patched(modules: Iterable[nn.Module]) -> bool:
    return has_global_patch() or any(map(is_patched, modules))


def has_custom_context(model: Model) -> bool:
    """Return whether custom code outside `model` runs in its forward pass."""
    name = get_attention_implementation(model.config.get_text_config(decoder=True))
    attention = ALL_ATTENTION_FUNCTIONS.get(name)
    has_custom_attention = attention is not None and not is_library_code(attention)
    return has_custom_attention or count_active_modes() > 0 or has_global_patch()


def has_custom_code(model: Model) -> bool:
    """Return whether any module of `model` is patched, or is or holds custom code."""
    known_packages = LIBRARIES | sys.stdlib_module_names
    return any(
        is_patched(module)
        or not known_packages >= {*map(get_package, (module, *vars(module).values()))}
        for module in model.modules()
    )
