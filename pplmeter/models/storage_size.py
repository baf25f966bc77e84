"""The size of a model as a checkpoint, which differs from its size in memory."""

import json
import re
from collections import Counter
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pplmeter.compat import bitsandbytes
from pplmeter.compat.torch import get_own_parameters, has_child
from pplmeter.models.introspection import Model, count_tensor_bytes, list_saved_buffers

# The names of the parameters that a quantizer stores in order to dequantize a weight.
QUANTIZATION_PARAMETER = re.compile(
    r"(weight|input|output|[qkv])_(\w*scale|zero_point|shape|g_idx)|\w*_scale_inv"
)


class TensorInfo(NamedTuple):
    """The metadata of a tensor in a checkpoint file."""

    shape: tuple[int, ...]
    nbytes: int
    is_floating_point: bool


def read_tensor_infos(paths: list[Path]) -> dict[str, TensorInfo]:
    """Return the metadata of the tensors in `paths`, without reading their data."""
    infos = {}
    for path in paths:
        if path.suffix != ".safetensors":
            for key, tensor in torch.load(path, "meta", weights_only=True).items():
                shape, nbytes = tuple(tensor.shape), count_tensor_bytes(tensor)
                infos[key] = TensorInfo(shape, nbytes, tensor.is_floating_point())
            continue
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
            infos[key] = TensorInfo(shape, stop - start, "F" in entry["dtype"])
    return infos


def make_itemsize_lookup(infos: dict[str, TensorInfo]) -> Callable[[str], int]:
    """Return a function from a weight's key to its stored bytes per element.

    A key that is not in `infos`, because it was renamed, gets the most common size.
    """
    itemsizes: dict[str, int] = {}
    element_counts: Counter[int] = Counter()
    for key, info in infos.items():
        if info.is_floating_point and info.nbytes:
            itemsizes[key] = info.nbytes // prod(info.shape)
            element_counts[itemsizes[key]] += prod(info.shape)
    default = max(element_counts, key=element_counts.__getitem__, default=4)
    return lambda key: itemsizes.get(key, default)


def count_saved_bytes(
    model: Model, get_itemsize: Callable[[str], int] | None = None
) -> int:
    """Return the size of the tensors that `model.save_pretrained` would write.

    `get_itemsize` overrides the bytes per element of a floating-point weight.
    """
    sizes = {}
    for module_name, module in model.named_modules():
        scheme = getattr(vars(module).get("quantization_scheme"), "weights", None)
        for name, weight in get_own_parameters(module).items():
            size = count_tensor_bytes(weight)
            if scheme and name == "weight":  # compressed-tensors unpacks it to run
                size = weight.numel() * scheme.num_bits // 8
            elif scheme and name == "weight_zero_point" and scheme.symmetric:
                size = 0
            elif get_itemsize and weight.is_floating_point():
                size = weight.numel() * get_itemsize(f"{module_name}.{name}")
            scales = bitsandbytes.get_scales(module, weight)
            sizes[id(weight)] = size + sum(tensor.nbytes for tensor in scales)
        sizes[id(module)] = sum(buffer.nbytes for buffer in list_saved_buffers(module))
    return sum(sizes.values())


def count_parameters(model: Model) -> int:
    """Count the parameters of `model` as if unpacked: a tied one once, and no scale."""
    counts = {}
    for module in model.modules():
        parameters = get_own_parameters(module)
        weight = parameters.get("weight")
        is_packed = weight is None or bitsandbytes.get_quant_state(weight)
        has_tensors = parameters or list_saved_buffers(module)
        if is_packed and has_tensors and (count := count_linear_parameters(module)):
            counts[id(module)] = count
        else:
            counts |= {
                id(parameter): parameter.numel()
                for name, parameter in parameters.items()
                if not QUANTIZATION_PARAMETER.fullmatch(name)
            }
    return sum(counts.values())


def count_linear_parameters(module: nn.Module) -> int:
    """Return the parameter count from the declared shape of `module`, or else 0."""
    if has_child(module, "base_layer"):  # a PEFT wrapper declares its base's shape
        return 0
    attributes = vars(module)
    in_features = attributes.get("in_features") or attributes.get("infeatures") or 0
    out_features = attributes.get("out_features") or attributes.get("outfeatures") or 0
    has_bias = isinstance(getattr(module, "bias", None), Tensor)
    return int((in_features + has_bias) * out_features)
