"""SiLU and the tanh approximation of GELU, both written with a sigmoid."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn


class ActivationCoefficients(NamedTuple):
    """The activation `x * sigmoid(linear * x + cubic * x**3)`."""

    linear: float
    cubic: float


SILU = ActivationCoefficients(1.0, 0.0)
GELU = ActivationCoefficients(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


def compute_tanh_gelu(x: Tensor) -> Tensor:
    """Return GELU of `x`. On a CPU, sigmoid(2u) is faster than (1 + tanh(u)) / 2."""
    if not x.is_cpu:
        return nn.functional.gelu(x, approximate="tanh")
    polynomial = torch.addcmul(x.new_tensor(GELU.linear), x, x, value=GELU.cubic)
    return polynomial.mul_(x).sigmoid_().mul_(x)
