"""Choose a model's device, distribute its weights, and free the device's memory."""

import gc
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
lazy import accelerate.utils

from pplmeter.errors import wrap_errors
from pplmeter.options import Options, is_distributed_launch

WEIGHT_MEMORY_FRACTION = 0.85  # the remainder is reserved for activations


def get_default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def choose_device(options: Options) -> str:
    """Return `options.device`, or else the accelerator, after testing that it works."""
    device = options.device or get_default_device()
    if device == "cuda" and options.distributed and is_distributed_launch():
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    with wrap_errors(f"cannot use device {device}"):
        torch.zeros(1, device=device).item()
    return str(device)


def use_device(device: str) -> AbstractContextManager[Any]:
    """Make `device` current: Triton and bitsandbytes launch on the current GPU."""
    return torch.cuda.device(device) if device.startswith("cuda:") else nullcontext()


def empty_device_cache(device: str) -> None:
    """Release torch's cached memory on `device`, which the driver counts as used."""
    if (device_type := device.partition(":")[0]) in ("cuda", "mps"):
        gc.collect()
        getattr(torch, device_type).empty_cache()


def get_device_map_kwargs(device: str) -> dict[str, Any]:
    """Return from_pretrained's arguments for `device`. "cuda" fills GPUs in order."""
    if device != "cuda":
        return {"device_map": device}
    free_bytes = accelerate.utils.get_max_memory()
    for index in free_bytes:
        if isinstance(index, int):  # a partly used block stays in torch's cache
            free_bytes[index] += torch.cuda.memory_reserved(index)
            free_bytes[index] -= torch.cuda.memory_allocated(index)
    max_memory = {
        index: int(WEIGHT_MEMORY_FRACTION * size) for index, size in free_bytes.items()
    }
    return {"device_map": "sequential", "max_memory": max_memory}
