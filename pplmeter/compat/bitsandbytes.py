"""The undocumented attributes of bitsandbytes that pplmeter depends on."""

from typing import Any

import torch
from torch import Tensor, nn

from pplmeter.compat.torch import get_own_parameters

# While this attribute of a Linear4bit is true, its forward pass repacks the weight in
# place and then computes in bfloat16, whatever its compute_dtype is.
CPU_REPACKING_FLAG = "support_avx512bf16_for_cpu"


def get_quant_state(weight: Tensor | None) -> Any:
    """Return the QuantState of a 4-bit `weight`, or None for any other tensor."""
    return getattr(weight, "quant_state", None)


def get_scales(module: nn.Module, weight: Tensor) -> list[Tensor]:
    """Return the tensors that are saved with `weight` and are not parameters."""
    if quant_state := get_quant_state(weight):
        return list(quant_state.as_dict(packed=True).values())
    if hasattr(weight, "SCB"):  # the first forward pass moves the int8 scales
        locations = weight.SCB, vars(module)["state"].SCB
        return [scales for scales in locations if scales is not None][:1]
    return []


def get_compute_dtypes(module: nn.Module) -> list[torch.dtype]:
    """Return the dtypes that a Linear4bit multiplies in, or [] for another `module`."""
    if not isinstance(dtype := vars(module).get("compute_dtype"), torch.dtype):
        return []
    quant_state = get_quant_state(get_own_parameters(module).get("weight"))
    is_repacked = getattr(quant_state, "packing_format_for_cpu", False)
    return [dtype, torch.bfloat16] if is_repacked else [dtype]
