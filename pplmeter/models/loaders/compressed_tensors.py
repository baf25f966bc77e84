"""Make transformers load every quantized layer through compressed-tensors."""

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.quantizers import auto
from transformers.quantizers.quantizer_compressed_tensors import (
    CompressedTensorsHfQuantizer,
)

from pplmeter.models.introspection import Model
from pplmeter.models.linear_experts import find_quantized_projections, linearize_experts
from pplmeter.models.patching import patch_attr
from pplmeter.models.storage_size import read_tensor_infos


class LinearExpertsQuantizer(CompressedTensorsHfQuantizer):  # type: ignore[misc]
    has_quantized_experts = has_linear_experts = False

    def preprocess_model(self, model: Model, **kwargs: Any) -> None:
        stored_keys = list(read_tensor_infos([*map(Path, kwargs["checkpoint_files"])]))
        self.has_quantized_experts = bool(find_quantized_projections(stored_keys))
        config = self.compressor.quantization_config
        if config is not None and not self.quantization_config.dequantize:
            self.has_linear_experts = linearize_experts(model, stored_keys)
            renamed = get_renamed_modules(model, stored_keys)
            config.ignore = add_renamed_targets(config.ignore or [], renamed)
            for scheme in config.config_groups.values():
                scheme.targets = add_renamed_targets(scheme.targets, renamed)
        super().preprocess_model(model, **kwargs)

    def update_weight_conversions(self, conversions: list[Any], model: Model) -> Any:
        if self.has_quantized_experts and not self.has_linear_experts:
            return super().update_weight_conversions(conversions, model)
        # Dequantizing would drop the experts that are stored unquantized.
        merges = [] if self.has_linear_experts else filter(merges_experts, conversions)
        others = [entry for entry in conversions if not merges_experts(entry)]
        return [*merges, *super().update_weight_conversions(others, model)]


def merges_experts(conversion: Any) -> bool:
    patterns = conversion.source_patterns
    return isinstance(conversion, WeightConverter) and "experts.*" in patterns[0]


def get_renamed_modules(model: Model, stored_keys: list[str]) -> dict[str, str]:
    """Map the modules in `stored_keys` that `model` names differently to its names."""
    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    renamed = {}
    for stored_key in stored_keys:
        key = stored_key
        for renaming in renamings:
            key, _ = renaming.rename_source_key(key)
        if key != stored_key:
            renamed[stored_key.rpartition(".")[0]] = key.rpartition(".")[0]
    return renamed


def add_renamed_targets(targets: list[str], renamed: dict[str, str]) -> list[str]:
    """Extend `targets`, which name modules as the checkpoint does, to the `renamed`."""
    exact_names = set(targets)
    patterns = [re.compile(target[3:]) for target in targets if target[:3] == "re:"]
    names = [
        re.escape(name)
        for stored, name in renamed.items()
        if stored in exact_names or any(pattern.match(stored) for pattern in patterns)
    ]
    return [*targets, f"re:(?:{'|'.join(names)})$"] if names else targets


def patch_quantizer() -> AbstractContextManager[None]:
    """Make from_pretrained use LinearExpertsQuantizer inside the context."""
    override = {"compressed-tensors": LinearExpertsQuantizer}
    mapping = auto.AUTO_QUANTIZER_MAPPING | override
    return patch_attr(auto, "AUTO_QUANTIZER_MAPPING", mapping)
