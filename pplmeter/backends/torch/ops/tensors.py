"""Which tensors a kernel can read."""

import torch
from torch import Tensor, nn


def is_dense_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is in memory, and neither quantized nor offloaded."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def is_cpu_float32(tensor: Tensor) -> bool:
    return is_dense_tensor(tensor) and tensor.is_cpu and tensor.dtype == torch.float32
