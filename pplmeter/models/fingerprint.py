"""A hash of a loaded model's config, settings and weights.

Output directories store it, so its bytes must not change. It cannot see what code
does: evaluation checks stored results against the model's outputs as well.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from pplmeter.hashing import hash_buffers
from pplmeter.models.introspection import Model, iter_inner_tensors, list_weights

# The config determines these libraries' layers.
CORE_LIBRARIES = re.compile(
    r"(torch\.nn|transformers\w*|bitsandbytes|accelerate|pplmeter)\."
)
PEFT_SWITCHES = "_active_adapter", "_disable_adapters"  # they change no weight
IGNORED_KEYS = "training", "inference_mode", "base_model_name_or_path", "peft_version"


def hash_model(model: Model) -> str:
    return hash_buffers(iter_model_buffers(model))


def iter_model_buffers(model: Model) -> Iterator[Any]:
    config = model.config.to_diff_dict() | {"transformers_version": None}
    yield json.dumps(config, sort_keys=True, default=str).encode()
    for module in model.modules():
        yield repr([vars(module).get(key) for key in PEFT_SWITCHES]).encode()
        yield from iter_setting_buffers(module)
    for tensor in list_weights(model):
        if hasattr(tensor, "__tensor_flatten__"):
            yield serialize([type(tensor), tensor.__tensor_flatten__()[1]]).encode()
        yield from map(to_buffer, iter_inner_tensors(tensor))


def iter_setting_buffers(module: nn.Module) -> Iterator[Any]:
    """Yield the settings of `module` that the model's config does not determine."""
    attributes = vars(module)
    is_core = CORE_LIBRARIES.match(type(module).__module__)
    if not is_core and not hasattr(module, "post_init"):
        public = {key: value for key, value in attributes.items() if key[0] != "_"}
        yield serialize([type(module), public]).encode()
        yield from (to_buffer(item) for item in public.values() if type(item) is Tensor)
    elif "quantization_scheme" in attributes:
        scheme = str(attributes["quantization_scheme"])
        yield serialize([scheme, attributes.get("quantization_enabled")]).encode()


def serialize(value: Any) -> str:
    """Serialize `value` alike in every process: no addresses, and sets in order."""
    if isinstance(value, dict):
        items = {
            str(key): serialize(item)
            for key, item in value.items()
            if key not in IGNORED_KEYS
        }
        return str(sorted(items.items()))
    if isinstance(value, set | frozenset):
        return str(sorted(map(serialize, value)))
    if isinstance(value, list | tuple):
        return str([*map(serialize, value)])
    if isinstance(value, int | float | str | bytes | Enum | type | torch.dtype | None):
        return repr(value)
    if is_dataclass(value) and not hasattr(value, "model_type"):
        return serialize([type(value), vars(value)])
    return type(value).__name__


def to_buffer(tensor: Tensor) -> Any:
    if tensor.is_meta:
        raise ValueError("the model's weights are offloaded; pass it by name")
    return tensor.data.cpu().flatten().contiguous().view(torch.uint8).numpy()
