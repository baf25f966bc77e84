"""Report where the computation differs from what a checkpoint's config declares."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pplmeter.compat.torch import has_child
from pplmeter.models.configs import QuantizationConfig
from pplmeter.models.introspection import Model
from pplmeter.models.linear_experts import has_fused_experts
from pplmeter.models.quantization_methods import (
    get_quantization_method,
    has_compressed_activations,
)


class Caveat(NamedTuple):
    text: str
    is_unmeasured: bool = False  # part of the quantization is missing from the number


def iter_dtype_caveats(requested_dtype: str, compute_dtype: str) -> Iterator[Caveat]:
    if requested_dtype not in ("auto", compute_dtype):
        yield Caveat(
            f"its layers compute in {compute_dtype}, as the checkpoint has it, "
            f"not in {requested_dtype}"
        )


def iter_kernel_caveats(
    declared: QuantizationConfig, active: QuantizationConfig, compute_dtype: str
) -> Iterator[Caveat]:
    """Compare the `declared` quantization with the one that is `active` once loaded."""
    if active and (text := get_quantization_method(active).caveat):
        yield Caveat(text)
    if declared and not active:
        is_unmeasured = get_quantization_method(declared).quantizes_activations(
            declared
        )
        activations = ", and its rounding of activations," if is_unmeasured else ""
        yield Caveat(
            f"its weights were restored to {compute_dtype}; "
            f"its own kernels{activations} were not exercised",
            is_unmeasured,
        )


def iter_kv_cache_caveats(
    model: Model, declared: QuantizationConfig, has_unused_kv_scales: bool
) -> Iterator[Caveat]:
    is_declared = any("kv_cache" in key and value for key, value in declared.items())
    is_simulated = is_declared and any(
        has_child(module, "kv_cache") for module in model.modules()
    )
    if is_simulated:
        yield Caveat(
            "keys and values were rounded as its quantised KV cache rounds them"
        )
    generation_config = getattr(model, "generation_config", None)
    if (
        getattr(generation_config, "cache_implementation", None) == "quantized"
        or has_unused_kv_scales
        or (is_declared and not is_simulated)
    ):
        yield Caveat(
            "its quantised KV cache was not exercised: scoring keeps no cache",
            is_unmeasured=True,
        )


def iter_expert_caveats(model: Model, active: QuantizationConfig) -> Iterator[Caveat]:
    """Report a `model` whose quantized experts the caller has loaded as fused ones."""
    if not (active.get("config_groups") and has_fused_experts(model)):
        return
    is_ignored = any(
        re.search(r"(?<!shared_)experts", pattern)
        for pattern in active.get("ignore") or ()
    )
    if has_compressed_activations(active) and not is_ignored:
        yield Caveat(
            "the rounding of its experts' activations was not exercised, because "
            "transformers loaded them without it; pass the checkpoint by name",
            is_unmeasured=True,
        )
