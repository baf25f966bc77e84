"""The private names of torch that pplmeter depends on."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def get_own_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters of `module` itself, faster than named_parameters()."""
    return {
        name: parameter
        for name, parameter in module._parameters.items()
        if parameter is not None
    }


def get_persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers of `module` itself that its state_dict() would hold."""
    return {
        name: buffer
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def has_child(module: nn.Module, name: str) -> bool:
    """Return whether `module` registers a direct submodule called `name`."""
    return name in module._modules


def get_forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the forward pre-hooks of `module`, and then its forward hooks."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_forward_hooks() -> bool:
    """Return whether a forward hook or pre-hook is registered for all modules."""
    registry = nn.modules.module
    return bool(registry._global_forward_pre_hooks or registry._global_forward_hooks)


def count_active_modes() -> int:
    """Return how many TorchFunctionModes and TorchDispatchModes this thread is in."""
    return torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()


def disable_torch_function[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Hide the torch calls of `function` from TorchFunctionModes, which slow each."""

    def call_without_modes(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return call_without_modes


def load_extension_library() -> ctypes.CDLL:
    """Return torch's C extension, which resolves its OpenMP runtime's symbols."""
    return ctypes.CDLL(torch._C.__file__)


def run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias` from oneDNN, for float32 tensors on a CPU."""
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y


def has_onednn_half_gemm(dtype: torch.dtype) -> bool:
    """Return whether torch multiplies the 16-bit `dtype` with oneDNN on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())
