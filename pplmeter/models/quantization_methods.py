"""One record for each quantization method, under its `quant_method` in config.json."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from pplmeter.models.configs import QuantizationConfig


@dataclass(frozen=True)
class QuantizationMethod:
    """What pplmeter needs to know about a method. The defaults assume the worst."""

    packages: tuple[str, ...] = ()  # distribution names
    # A model that was quantized in memory has no quantization_config, but has layers
    # or tensors whose classes are defined under this module.
    module_prefix: str | None = None
    format_label: Callable[[QuantizationConfig], str] = itemgetter("quant_method")
    quantizes_activations: Callable[[QuantizationConfig], bool] = lambda _: True
    # The dtype that its weights decompress to, if the caller cannot choose it.
    get_required_dtype: Callable[[QuantizationConfig], str | None] = lambda _: None
    # transformers either runs it with kernels from the Hub, or dequantizes it.
    needs_hub_kernels: bool = False
    caveat: str | None = None  # for every result
    repacks_weights: bool = False  # in the first forward pass


def format_bitsandbytes_label(config: QuantizationConfig) -> str:
    is_4bit = config.get("load_in_4bit")
    return str(config.get("bnb_4bit_quant_type", "fp4")) if is_4bit else "int8"


def iter_compressed_schemes(config: QuantizationConfig) -> Iterator[dict[str, Any]]:
    """Yield the scheme of each group of layers in a compressed-tensors `config`."""
    for scheme in (config.get("config_groups") or {}).values():
        yield scheme if isinstance(scheme, dict) else {"input_activations": {}}


def format_compressed_label(config: QuantizationConfig) -> str:
    """Name the schemes in `config` as llm-compressor does: W4A16, W8A8, FP8."""
    names = []
    for scheme in iter_compressed_schemes(config):
        weights, inputs = scheme.get("weights") or {}, scheme.get("input_activations")
        name = f"W{weights.get('num_bits', 16)}A{(inputs or {}).get('num_bits', 16)}"
        is_float = weights.get("type") == "float"
        names.append(f"FP{weights['num_bits']} {name}" if is_float else name)
    return f"compressed-tensors {'+'.join(dict.fromkeys(names))}".strip()


def has_compressed_activations(config: QuantizationConfig) -> bool:
    return any(
        scheme.get(key) is not None
        for scheme in iter_compressed_schemes(config)
        for key in ("input_activations", "output_activations")
    )


def get_compressed_dtype(config: QuantizationConfig) -> str | None:
    """compressed-tensors decompresses NVFP4, MX and codebook formats to bfloat16."""
    formats = [
        entry.get("format") for entry in (config, *iter_compressed_schemes(config))
    ]
    is_bfloat16 = any(re.match(r"nvfp|mxfp|lut", name or "") for name in formats)
    return "bfloat16" if is_bfloat16 else None


def has_torchao_activations(config: QuantizationConfig) -> bool:
    class_names = re.findall(r"'_type': '(\w+Config)'", repr(config.get("quant_type")))
    return not class_names or not all("WeightOnly" in name for name in class_names)


QUANTIZATION_METHODS = {
    "quanto": QuantizationMethod(("optimum-quanto",), module_prefix="optimum.quanto"),
    "bitsandbytes": QuantizationMethod(
        ("bitsandbytes",),
        module_prefix="bitsandbytes",
        format_label=format_bitsandbytes_label,
        quantizes_activations=lambda config: not config.get("load_in_4bit"),
    ),
    "compressed-tensors": QuantizationMethod(
        ("compressed-tensors",),
        format_label=format_compressed_label,
        quantizes_activations=lambda config: (
            has_compressed_activations(config)
            or config.get("kv_cache_scheme") is not None
        ),
        get_required_dtype=get_compressed_dtype,
        caveat="its rounding was simulated in floats; no low-bit kernel was run",
        repacks_weights=True,
    ),
    "torchao": QuantizationMethod(
        ("torchao",),
        module_prefix="torchao",
        quantizes_activations=has_torchao_activations,
    ),
    "gptq": QuantizationMethod(
        ("gptqmodel", "optimum"),
        quantizes_activations=lambda _: False,
        repacks_weights=True,
    ),
    "awq": QuantizationMethod(
        ("gptqmodel", "optimum"),
        quantizes_activations=lambda _: False,
        repacks_weights=True,
    ),
    "auto-round": QuantizationMethod(
        ("auto-round",), module_prefix="auto_round", repacks_weights=True
    ),
    "torch.ao": QuantizationMethod(module_prefix="torch.ao.nn.quantized"),
    "hqq": QuantizationMethod(("hqq",), module_prefix="hqq"),
    "fp8": QuantizationMethod(needs_hub_kernels=True),
    "mxfp4": QuantizationMethod(
        quantizes_activations=lambda _: False, needs_hub_kernels=True
    ),
}


def get_quantization_method(config: QuantizationConfig) -> QuantizationMethod:
    """Return the record for `config`, or the defaults if its method is not listed."""
    return QUANTIZATION_METHODS.get(config["quant_method"], QuantizationMethod())


def format_quantization_label(config: QuantizationConfig) -> str | None:
    return get_quantization_method(config).format_label(config) if config else None
