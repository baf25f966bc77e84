"""Inspect the weights and the quantization of a loaded model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pplmeter.compat import bitsandbytes
from pplmeter.compat.torch import get_own_parameters, get_persistent_buffers
from pplmeter.compat.torch_ao import has_packed_params
from pplmeter.models.configs import QuantizationConfig, get_quantization_config
from pplmeter.models.quantization_methods import (
    QUANTIZATION_METHODS,
    format_quantization_label,
    get_quantization_method,
)

Model = Any  # a causal language model of transformers, or a wrapper of one


def iter_parameters(modules: list[nn.Module]) -> Iterator[Tensor]:
    for module in modules:
        yield from get_own_parameters(module).values()


def list_weights(model: Model) -> list[Tensor]:
    """List the tensors of `model`, a tied one once, with bitsandbytes' 4-bit scales."""
    modules = list(model.modules())
    parameters = {id(weight): weight for weight in iter_parameters(modules)}.values()
    quant_states = filter(None, map(bitsandbytes.get_quant_state, parameters))
    return [
        *parameters,
        *(quant_state.absmax for quant_state in quant_states),
        *(buffer for module in modules for buffer in list_saved_buffers(module)),
    ]


def list_saved_buffers(module: nn.Module) -> list[Tensor]:
    """List what `module` saves besides parameters: GPTQ, AWQ and torch.ao weights."""
    if has_packed_params(module):
        return unpack_torch_ao_tensors(module)
    return list(get_persistent_buffers(module).values())


def unpack_torch_ao_tensors(layer: Any) -> list[Tensor]:
    """Return the stored weight, the bias and the scales of a torch.ao `layer`."""
    weight, bias = layer.weight(), layer.bias() if hasattr(layer, "bias") else None
    tensors = [weight.int_repr() if weight.is_quantized else weight.half(), bias]
    if weight.is_quantized and weight.qscheme() == torch.per_tensor_affine:
        tensors.append(torch.tensor(weight.q_scale()))
    elif weight.is_quantized:
        tensors.append(weight.q_per_channel_scales())
    return [tensor for tensor in tensors if tensor is not None]


def iter_inner_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the integers and scales in a tensor subclass, or else `tensor` itself."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from iter_inner_tensors(getattr(tensor, name))
    else:
        yield tensor


def count_tensor_bytes(tensor: Tensor) -> int:
    return sum(inner.nbytes for inner in iter_inner_tensors(tensor))


def count_weight_bytes(model: Model) -> int:
    """Return the memory that the weights of `model` currently occupy."""
    return sum(map(count_tensor_bytes, list_weights(model)))


def detect_quantization_config(model: Model) -> QuantizationConfig:
    """Return the quantization in the config of `model`, or infer it from the layers."""
    if declared := get_quantization_config(model.config):
        return declared
    modules = list(model.modules())
    weights_by_class = {type(weight): weight for weight in iter_parameters(modules)}
    module_names = {cls.__module__ for cls in {*weights_by_class, *map(type, modules)}}
    for name, method in QUANTIZATION_METHODS.items():
        prefix = method.module_prefix
        if prefix and any(module.startswith(prefix) for module in module_names):
            config: QuantizationConfig = {"quant_method": name}
            for weight in weights_by_class.values():
                if quant_state := bitsandbytes.get_quant_state(weight):
                    config["load_in_4bit"] = True
                    config["bnb_4bit_quant_type"] = quant_state.quant_type
            return config
    if any("quantization_scheme" in vars(module) for module in modules):
        return {"quant_method": "compressed-tensors", "config_groups": {"": None}}
    is_packed = any(hasattr(cls, "__tensor_flatten__") for cls in weights_by_class)
    return {"quant_method": "unknown"} if is_packed else {}


def get_quantization_label(model: Model) -> str | None:
    return format_quantization_label(detect_quantization_config(model))


def get_compute_dtype(model: Model) -> torch.dtype:
    """Return the narrowest dtype that a layer of `model` multiplies in.

    A quantized layer may have a dtype of its own, whatever `model.dtype` is.
    """
    dtypes: list[torch.dtype] = [model.dtype]
    for module in model.modules():
        dtypes += bitsandbytes.get_compute_dtypes(module)
        buffers = get_persistent_buffers(module)
        if "qweight" in buffers and "scales" in buffers:  # GPTQ and AWQ
            dtypes.append(buffers["scales"].dtype)
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def quantizes_activations(model: Model) -> bool:
    """Return whether `model` may round activations, which amplifies tiny differences.

    A short probe cannot validate an optimization of such a model.
    """
    if not (config := detect_quantization_config(model)):
        return False
    return (
        get_quantization_method(config).quantizes_activations(config)
        or get_compute_dtype(model) != model.dtype
    )
