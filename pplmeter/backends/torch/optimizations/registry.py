"""The optimizations of a decoder, by the names that results list in `shortcuts`.

Two common ones are left out because they change the measured number: a narrower dtype,
and the KV cache of the previous window, which depends on tokens outside this one.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from pplmeter.backends.torch.decoder import Decoder, Patches, get_qualified_name
from pplmeter.backends.torch.errors import OptimizationUnavailableError
from pplmeter.backends.torch.ops import linear
from pplmeter.backends.torch.ops.linear import LinearFactory
from pplmeter.backends.torch.ops.tensors import is_cpu_float32, is_dense_tensor
from pplmeter.backends.torch.optimizations import autotune, pointwise_patches
from pplmeter.backends.torch.optimizations.attention import (
    MIN_ATTENTION_LENGTH,
    AttentionOverrideMode,
)
from pplmeter.compat.torch import has_onednn_half_gemm
from pplmeter.compat.transformers import get_attention_implementation
from pplmeter.models.introspection import count_weight_bytes
from pplmeter.models.patching import patch_attr
lazy from pplmeter.backends.torch.ops.cpu import attention as cpu_attention

MAX_PACKED_BYTES = 10**9  # a larger model's weights are never held twice
MIN_TOKENS_TO_WIDEN = 2**16  # then a logit rounded differently does not move the mean
LINEAR_CLASS = "torch.nn.modules.linear.Linear"
CONV1D_CLASS = "transformers.pytorch_utils.Conv1D"  # GPT-2's, with a transposed weight


class RunSize(NamedTuple):
    """The size of a run, which decides what setup costs are worth paying."""

    token_count: int
    max_length: int  # of a window
    is_worth_probing: bool
    is_worth_compiling: bool

    @property
    def gemm_row_count(self) -> int:
        """The rows of a typical GEMM, as a power of two so that few are benchmarked."""
        return 1 << min(max(self.token_count, 1), 512).bit_length() - 1


class Optimization(NamedTuple):
    """A set of patches that computes the same hidden states in less time."""

    iter_patches: Callable[[Decoder], Patches]
    # Raises OptimizationUnavailableError unless the patches would speed this run up.
    check_benefit: Callable[[Decoder, RunSize], None] | None = None
    preserves_rounding: bool = False
    superseded_by: str | None = None  # an optimization that replaces the same code
    changes_activations: bool = False  # in a way that a hook could observe


def check_compilation(decoder: Decoder, run_size: RunSize) -> None:
    """Raise unless Numba kernels can run `decoder`, and pay off on `run_size`."""
    example_states = decoder.probe.to(decoder.model.dtype)
    if sys.platform != "linux" or not is_cpu_float32(example_states):
        raise OptimizationUnavailableError("it requires float32 on a CPU, under Linux")
    if not run_size.is_worth_compiling:
        raise OptimizationUnavailableError("too few tokens to amortize loading Numba")


def patch_last_mlp(decoder: Decoder) -> Patches:
    """Skip unscored positions in the last MLP, whose output no attention reads."""
    modules = decoder.model.named_modules()
    if mlps := [module for name, module in modules if name.endswith(".mlp")]:
        original_forward = mlps[-1].forward

        def run_scored_positions(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            rows, positions = x.flatten(0, 1), decoder.positions.to(x.device)
            y = original_forward(rows[positions][None], *args, **kwargs)[0]
            return rows.new_zeros(rows.shape).index_copy_(0, positions, y).view(x.shape)

        yield patch_attr(mlps[-1], "forward", run_scored_positions)


def iter_float32_linears(decoder: Decoder) -> Iterator[tuple[Any, Tensor]]:
    """Yield each linear layer with its weight, of shape (out_features, in_features)."""
    head = decoder.model.get_output_embeddings()
    for module in decoder.iter_replaceable_modules((LINEAR_CLASS, CONV1D_CLASS)):
        if module is not head and is_cpu_float32(weight := module.weight):
            is_transposed = get_qualified_name(module) == CONV1D_CLASS
            yield module, weight.T if is_transposed else weight


def patch_linears(make_linear: LinearFactory, decoder: Decoder) -> Patches:
    for module, weight in iter_float32_linears(decoder):
        yield patch_attr(module, "forward", make_linear(weight, module.bias))


def check_gemm_benefit(
    make_linear: LinearFactory, decoder: Decoder, run_size: RunSize, weight: Tensor
) -> None:
    """Raise unless the kernel `make_linear` speeds up products with `weight`."""
    if not is_cpu_float32(weight):
        raise OptimizationUnavailableError("it requires dense float32 weights on a CPU")
    if make_linear is linear.make_compiled_linear:
        check_compilation(decoder, run_size)
        if count_weight_bytes(decoder.model) >= MAX_PACKED_BYTES:
            raise OptimizationUnavailableError(
                "the model is too large for a second copy of its weights"
            )
    autotune.check_gemm_speedup(run_size.gemm_row_count, weight, make_linear)


def check_linears_benefit(
    make_linear: LinearFactory, decoder: Decoder, run_size: RunSize
) -> None:
    for _, weight in iter_float32_linears(decoder):
        return check_gemm_benefit(make_linear, decoder, run_size, weight)
    raise OptimizationUnavailableError(
        "it requires unpatched nn.Linear or Conv1D layers, in float32 on a CPU"
    )


def make_linear_optimization(
    make_linear: LinearFactory, superseded_by: str | None = None
) -> Optimization:
    return Optimization(
        partial(patch_linears, make_linear),
        partial(check_linears_benefit, make_linear),
        superseded_by=superseded_by,
    )


def iter_half_conv1ds(decoder: Decoder) -> Iterator[Any]:
    """Yield the 16-bit Conv1D layers, whose layout is the slowest in torch's loop."""
    for module in decoder.iter_replaceable_modules((CONV1D_CLASS,)):
        if is_dense_tensor(weight := module.weight) and weight.is_cpu:
            if weight.dtype.itemsize == 2 and len(weight) % 4 == 0:
                yield module


def patch_half_conv1ds(decoder: Decoder) -> Patches:
    for module in iter_half_conv1ds(decoder):
        forward = partial(linear.compute_half_addmm, module.weight, module.bias)
        yield patch_attr(module, "forward", forward)


def check_half_gemm_benefit(decoder: Decoder, _: RunSize) -> None:
    layer = next(iter_half_conv1ds(decoder), None)
    if layer is None or sys.platform != "linux":
        raise OptimizationUnavailableError(
            "it requires 16-bit Conv1D layers on a CPU, under Linux"
        )
    if has_onednn_half_gemm(layer.weight.dtype):
        raise OptimizationUnavailableError(
            f"torch has a fast kernel for {layer.weight.dtype} on this CPU"
        )
    autotune.check_half_gemm_speedup(layer.weight.dtype, len(layer.weight))


def check_widened_head_benefit(run_size: RunSize, weight: Tensor) -> None:
    """Raise unless make_widened_linear() suits the LM head's `weight` on `run_size`."""
    if sys.platform != "linux" or not (weight.is_cpu and weight.dtype.itemsize == 2):
        raise OptimizationUnavailableError("it requires 16 bits on a CPU, under Linux")
    if run_size.token_count < MIN_TOKENS_TO_WIDEN:
        raise OptimizationUnavailableError("too few tokens to average out its rounding")
    if 2 * weight.nbytes >= MAX_PACKED_BYTES:
        raise OptimizationUnavailableError("the LM head is too large to copy")
    autotune.check_gemm_speedup(128, weight, linear.make_widened_linear)


def patch_attention(decoder: Decoder) -> Patches:
    """Use the compiled kernel: torch's computes many scores only to mask them."""

    @contextmanager
    def register_mode() -> Iterator[None]:
        mode = AttentionOverrideMode(cpu_attention.compute_causal_attention)
        decoder.modes.append(mode)
        try:
            yield
        finally:
            decoder.modes.remove(mode)

    yield register_mode()


def check_attention_benefit(decoder: Decoder, run_size: RunSize) -> None:
    config = decoder.model.config.get_text_config(decoder=True)
    check_compilation(decoder, run_size)
    if get_attention_implementation(config) == "eager":
        raise OptimizationUnavailableError("the model uses eager attention")
    if run_size.max_length < MIN_ATTENTION_LENGTH:
        raise OptimizationUnavailableError(
            f"the window is shorter than {MIN_ATTENTION_LENGTH} tokens"
        )
    if not (head_count := getattr(config, "num_attention_heads", None)):
        raise OptimizationUnavailableError("the model has no attention heads")
    key_head_count = getattr(config, "num_key_value_heads", None) or head_count
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // head_count
    autotune.check_attention_speedup(
        run_size.max_length, key_head_count, head_count // key_head_count, head_dim
    )


OPTIMIZATIONS = {
    "activation": Optimization(pointwise_patches.patch_activations, check_compilation),
    "fused_gelu": Optimization(
        pointwise_patches.patch_unfused_gelus, superseded_by="activation"
    ),
    "last_layer": Optimization(
        patch_last_mlp, preserves_rounding=True, changes_activations=True
    ),
    "product": make_linear_optimization(linear.make_compiled_linear),
    "onednn": make_linear_optimization(linear.make_onednn_linear, "product"),
    "half_product": Optimization(
        patch_half_conv1ds, check_half_gemm_benefit, preserves_rounding=True
    ),
    "attention": Optimization(patch_attention, check_attention_benefit),
}
