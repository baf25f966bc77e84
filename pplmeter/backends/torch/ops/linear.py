"""Interchangeable GEMM kernels for a linear layer.

On x86, torch multiplies float32 with MKL. oneDNN, which ships inside torch, and the
packed kernel of ops/cpu/ are twice as fast on some CPUs and slower on others, so they
are benchmarked before use.
"""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor, nn

from pplmeter.backends.torch.errors import OptimizationUnavailableError
from pplmeter.compat.torch import run_onednn_linear
lazy from pplmeter.backends.torch.ops.cpu import gemm

# x of shape (..., in_features) -> x @ weight.T + bias, of shape (..., out_features)
LinearFunction = Callable[[Tensor], Tensor]
# weight of shape (out_features, in_features), bias of shape (out_features,) or None
LinearFactory = Callable[[Tensor, Tensor | None], LinearFunction]

MAX_UNPADDED_SHAPES = 64
MIN_ROW_MULTIPLE = 32  # above 1,024 rows, the multiple grows to give 16 sizes an octave
unpadded_shapes: set[tuple[int, Hashable]] = set()


def make_torch_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
    return partial(nn.functional.linear, weight=weight, bias=bias)


def make_onednn_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
    if not torch.backends.mkldnn.is_available():
        raise OptimizationUnavailableError("this build of torch has no oneDNN")
    out_features, in_features = weight_shape = weight.shape

    def apply_linear(x: Tensor) -> Tensor:
        row_count = x.numel() // in_features
        padding = count_padding_rows(row_count, weight_shape)
        if not padding:
            return run_onednn_linear(x, weight, bias)
        rows = nn.functional.pad(x.reshape(-1, in_features), (0, 0, 0, padding))
        y = run_onednn_linear(rows, weight, bias)
        return y[:row_count].view(*x.shape[:-1], out_features)

    return apply_linear


def count_padding_rows(row_count: int, weight_shape: Hashable) -> int:
    """Return how many rows to add to a product of `row_count` rows for oneDNN.

    oneDNN compiles a kernel for each shape and retains 1,024 of them, which take up to
    1 GB on documents of uneven length. So only the first MAX_UNPADDED_SHAPES pairs of
    a row count and a `weight_shape` get their own; later row counts are rounded up.
    """
    multiple = max(MIN_ROW_MULTIPLE, 1 << max(row_count.bit_length() - 5, 0))
    if padding := -row_count % multiple:
        if len(unpadded_shapes) < MAX_UNPADDED_SHAPES:
            unpadded_shapes.add((row_count, weight_shape))
        if (row_count, weight_shape) in unpadded_shapes:
            return 0
    return padding


def make_compiled_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
    """Pack `weight` for the Numba kernel. Numba is imported by the first call."""
    return gemm.make_packed_linear(weight, bias)


def make_widened_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
    """Multiply by a 16-bit `weight` in float32, and round the result to 16 bits.

    torch does the same in another order of summation, so a rare output differs in its
    last bit. That suits an LM head, whose outputs feed no further layer.
    """
    wide_bias = None if bias is None else bias.float()
    apply_linear = make_compiled_linear(weight.float(), wide_bias)
    return lambda x: apply_linear(x.float()).to(x.dtype)


def compute_half_addmm(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """Return `x @ weight + bias` in 16 bits, bit for bit as torch's reference loop.

    That loop keeps four float32 accumulators, each for every fourth term, and rounds at
    the end. A product of two 16-bit numbers is exact in float32, so only the order of
    summation has to match.

    Args:
        weight: Shape (in_features, out_features); in_features is a multiple of 4.
        bias: Shape (out_features,).
        x: Shape (..., in_features).
    """
    total, *partial_sums = (
        make_compiled_linear(weight[offset::4].float().T, None)(
            x[..., offset::4].float()
        )
        for offset in range(4)
    )
    for term in *partial_sums, bias:
        total.add_(term)
    return total.to(x.dtype)
