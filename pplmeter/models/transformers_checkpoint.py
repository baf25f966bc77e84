"""A checkpoint that loads as a transformers model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from pplmeter.errors import wrap_errors
from pplmeter.models import caveats, devices
from pplmeter.models.checkpoint import Checkpoint, ModelIdentity, ModelInfo
from pplmeter.models.configs import (
    Config,
    get_context_limit,
    get_quantization_config,
    get_scaled_context_limit,
)
from pplmeter.models.custom_code import has_custom_code, has_custom_context
from pplmeter.models.fingerprint import hash_model
from pplmeter.models.introspection import Model as Model
from pplmeter.models.introspection import (
    count_weight_bytes,
    detect_quantization_config,
    get_compute_dtype,
)
from pplmeter.models.model_spec import QUANTIZERS
from pplmeter.models.patching import preserve_environment
from pplmeter.models.quantization_methods import format_quantization_label
from pplmeter.models.storage_size import count_parameters, count_saved_bytes


class LoadedModel(NamedTuple):
    model: Model
    stored_bytes: int | None = None  # if it was read from the checkpoint's files
    has_unused_kv_scales: bool = False  # stored, but loaded by no layer


@dataclass(frozen=True, kw_only=True)
class TransformersCheckpoint(Checkpoint):
    """A config, and a function that loads the weights."""

    backend: ClassVar[str] = "torch"
    config: Config
    dtype: str
    device: str
    load: Callable[[TransformersCheckpoint], LoadedModel]
    suffix: str | None = None  # of its name: a quantizer or a dtype
    loaded: Model | None = None  # the caller's model
    base: Model | None = None  # the caller's model, whose copy receives an adapter
    has_adapter: bool = False
    needs_image_text_class: bool = False  # because an adapter was trained on it
    label: str | None = None  # of a quantization that the loaded model lacks
    virtual_token_count: int = 0  # which an adapter prepends to every window

    @property
    def is_preloaded(self) -> bool:
        return self.loaded is not None

    @property
    def quantizer(self) -> str | None:
        return self.suffix if self.suffix in QUANTIZERS else None

    @property
    def vocabulary_size(self) -> int | None:
        return getattr(self.config.get_text_config(decoder=True), "vocab_size", None)

    @property
    def context_limit(self) -> int | None:
        limit = get_context_limit(self.config)
        return limit and limit - self.virtual_token_count

    @property
    def max_window(self) -> int | None:
        """The context length with RoPE scaling, which may exceed `context_limit`."""
        limit = get_scaled_context_limit(self.config)
        return limit and limit - self.virtual_token_count

    def get_identity(self) -> ModelIdentity:
        model = self.base if self.loaded is None else self.loaded
        with wrap_errors(f"cannot store a run of {self.name}"):
            contents_sha256 = None if model is None else hash_model(model)
        return ModelIdentity(
            revision=self.revision,
            dtype=self.dtype,
            device_type=self.device.partition(":")[0],
            quantizer=self.quantizer,
            contents_sha256=contents_sha256,
        )

    def has_custom_code(self) -> bool:
        models = (model for model in (self.loaded, self.base) if model is not None)
        return any(
            has_custom_code(model) or has_custom_context(model) for model in models
        )

    @contextmanager
    def load_model(self) -> Iterator[LoadedModel]:
        """Load the weights. The model may be run only inside the block."""
        owned_device = "" if self.is_preloaded else self.device
        self.check_files_unchanged()
        # The previous model may have outlived its block.
        devices.empty_device_cache(owned_device)
        loaded_model: LoadedModel | None = None
        try:
            with (
                devices.use_device(self.device),
                wrap_errors(f"cannot load {self.name}"),
                preserve_environment(),
            ):
                loaded_model = self.load(self)
            with devices.use_device(str(loaded_model.model.device)):
                yield loaded_model
        finally:
            loaded_model = None
            devices.empty_device_cache(owned_device)

    def get_model_info(self, loaded_model: LoadedModel) -> ModelInfo:
        """Describe `loaded_model`, without the caveats of this checkpoint.

        The description is cached with the model, so it must not depend on one run.
        """
        model, stored_bytes, has_unused_kv_scales = loaded_model
        device_names = {str(weight.device) for weight in model.parameters()}
        stored_bytes = stored_bytes or count_saved_bytes(model)
        dtype = format_dtype(get_compute_dtype(model))
        declared = get_quantization_config(self.config)
        active = detect_quantization_config(model)
        entries = [
            *caveats.iter_dtype_caveats(self.dtype, dtype),
            *caveats.iter_kernel_caveats(declared, active, dtype),
            *caveats.iter_kv_cache_caveats(model, declared, has_unused_kv_scales),
        ]
        if self.is_preloaded or self.base is not None:
            entries += caveats.iter_expert_caveats(model, active)
        return ModelInfo(
            dtype=dtype,
            quantization=self.label or format_quantization_label(active or declared),
            device=",".join(sorted(device_names)).replace("meta", "offloaded"),
            weights_bytes=count_weight_bytes(model),
            stored_bytes=stored_bytes,
            bits_per_weight=8 * stored_bytes / count_parameters(model),
            caveats=tuple(entry.text for entry in entries),
            unmeasured=tuple(entry.text for entry in entries if entry.is_unmeasured),
        )


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
