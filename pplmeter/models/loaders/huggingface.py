"""Load a directory or a Hub repository in the layout that save_pretrained writes."""

import copy
import threading
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto
lazy from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from pplmeter.compat.transformers import (
    get_attention_implementation,
    reset_attention_implementation,
)
from pplmeter.errors import PplmeterError
from pplmeter.hub import wrap_hub_errors
from pplmeter.models.configs import (
    Config,
    QuantizationConfig,
    check_causal_config,
    get_quantization_config,
)
from pplmeter.models.conversion_validation import validate_conversions
from pplmeter.models.devices import get_device_map_kwargs
from pplmeter.models.linear_experts import find_quantized_projections, has_fused_experts
from pplmeter.models.load_options import LoadOptions
from pplmeter.models.model_spec import ModelNotFoundError
from pplmeter.models.packages import check_packages_installed
from pplmeter.models.patching import run_warmup_forward
from pplmeter.models.quantization_methods import (
    QUANTIZATION_METHODS,
    get_quantization_method,
    has_compressed_activations,
)
from pplmeter.models.remote_code import import_bitsandbytes
from pplmeter.models.repository import (
    ADAPTER_CONFIG_NAME,
    ModelRepository,
    download_weights,
    list_model_files,
)
from pplmeter.models.state_dict_validation import (
    check_loading_info,
    has_unused_kv_scales,
    is_ignorable_key,
)
from pplmeter.models.storage_size import (
    TensorInfo,
    count_saved_bytes,
    make_itemsize_lookup,
    read_tensor_infos,
)
from pplmeter.models.tokenizer import load_tokenizer
from pplmeter.models.transformers_checkpoint import (
    LoadedModel,
    Model,
    TransformersCheckpoint,
)
from pplmeter.options import DTYPES
lazy from pplmeter.models.loaders.compressed_tensors import patch_quantizer

PATCH_LOCK = threading.Lock()  # loading patches names inside transformers


def open_checkpoint(
    repository: ModelRepository, options: LoadOptions, *extra_files: str
) -> TransformersCheckpoint:
    """Validate the config in `repository`. `extra_files` count toward the revision."""
    name, trust_remote_code = options.name, options.trust_remote_code
    if not repository.find_file("config.json"):
        if repository.revision:
            repository.get_file("config.json")  # its error mentions offline mode
        raise ModelNotFoundError(
            f"{repository.path} contains no config.json, {ADAPTER_CONFIG_NAME} or "
            "GGUF file, so it is not a model directory"
        )
    config = transformers.AutoConfig.from_pretrained(
        **repository.from_pretrained_kwargs, trust_remote_code=trust_remote_code
    )
    check_causal_config(config, name)
    if quantization := get_quantization_config(config):
        options.check_no_quantizer()
        check_known_method(name, quantization)
        check_packages_installed(name, *get_quantization_method(quantization).packages)
    tokenizer = options.tokenizer
    if tokenizer is None:
        tokenizer = load_tokenizer(repository, trust_remote_code)
    revision, fingerprints = repository.pin_files(
        partial(list_model_files, Path(repository.path), extra_files)
    )
    return TransformersCheckpoint(
        name=name,
        config=config,
        tokenizer=tokenizer,
        dtype=options.dtype,
        device=options.device,
        load=partial(load_weights, repository, trust_remote_code),
        revision=revision,
        suffix=options.suffix,
        file_fingerprints=fingerprints,
    )


def check_known_method(name: str, quantization: QuantizationConfig) -> None:
    """Reject a `quant_method` that transformers would silently ignore."""
    method = quantization["quant_method"]
    if method not in QUANTIZATION_METHODS and method not in AUTO_QUANTIZER_MAPPING:
        raise PplmeterError(
            f"{name}: transformers does not support this kind of quantisation: "
            f"quant_method is {method}"
        )


def get_auto_class(checkpoint: TransformersCheckpoint) -> Any:
    """Return the class to load. An image-text model runs as its text decoder."""
    config = checkpoint.config
    is_causal_lm = (
        "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        or config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    image_text_types = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    prefers_image_text = checkpoint.needs_image_text_class or not is_causal_lm
    if prefers_image_text and config.model_type in image_text_types:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_weights(
    repository: ModelRepository,
    trust_remote_code: bool,
    checkpoint: TransformersCheckpoint,
) -> LoadedModel:
    infos = read_tensor_infos(download_weights(repository))
    repository.find_file("generation_config.json")  # it may select a quantized cache
    model, loading_info = call_from_pretrained(
        repository, trust_remote_code, checkpoint
    )
    check_loading_info(model, loading_info)
    check_experts(model, checkpoint, infos)
    run_warmup_forward(model)
    if get_quantization_config(checkpoint.config):
        stored_bytes = count_packed_bytes(model, infos)
    else:
        get_itemsize = make_itemsize_lookup(infos)
        max_itemsize = model.dtype.itemsize if checkpoint.suffix in DTYPES else 8
        stored_bytes = count_saved_bytes(
            model, lambda key: min(get_itemsize(key), max_itemsize)
        )
    return LoadedModel(model, stored_bytes, has_unused_kv_scales(loading_info))


def call_from_pretrained(
    repository: ModelRepository,
    trust_remote_code: bool,
    checkpoint: TransformersCheckpoint,
) -> Any:
    """Return the model in `repository`, without any adapter, and its loading info."""
    config, dtype = copy.deepcopy(checkpoint.config), checkpoint.dtype
    if quantization := get_quantization_config(checkpoint.config):
        method = get_quantization_method(quantization)
        dtype = method.get_required_dtype(quantization) or dtype
    if checkpoint.quantizer or quantization:
        import_bitsandbytes()
    if not trust_remote_code:
        disable_hub_kernels(config, quantization)
    adapter_kwargs: dict[str, Any] = {"local_files_only": True}
    if repository.find_file(ADAPTER_CONFIG_NAME):
        # transformers would load it unchecked, and on the Hub ignore the weights.
        adapter_kwargs["subfolder"] = "no-adapter"
    with (
        PATCH_LOCK,
        wrap_hub_errors(repository.path),
        validate_conversions(),
        patch_quantizer() if quantization else nullcontext(),
    ):
        return get_auto_class(checkpoint).from_pretrained(
            **repository.from_pretrained_kwargs,
            **get_quantizer_kwargs(checkpoint),
            **get_device_map_kwargs(checkpoint.device),
            config=config,
            dtype=dtype,
            adapter_kwargs=adapter_kwargs,
            trust_remote_code=trust_remote_code,
            use_kernels=False,
            ignore_mismatched_sizes=True,  # so that check_loading_info can name them
            output_loading_info=True,
        )


def check_experts(
    model: Model, checkpoint: TransformersCheckpoint, stored_keys: Iterable[str]
) -> None:
    """Reject a `model` whose fused experts would skip part of the quantization."""
    if not has_fused_experts(model):
        return
    if checkpoint.quantizer:
        raise ValueError("bitsandbytes would leave its experts unquantised")
    active = get_quantization_config(model.config)
    if has_compressed_activations(active) and find_quantized_projections(stored_keys):
        raise ValueError(
            f"transformers cannot round the activations of {model.config.model_type}'s "
            "experts as its quantization_config requires"
        )


def disable_hub_kernels(config: Config, quantization: QuantizationConfig) -> None:
    """Change `config` so that loading it downloads and runs no kernel from the Hub."""
    if quantization and get_quantization_method(quantization).needs_hub_kernels:
        config.quantization_config = quantization | {"dequantize": True}
    if "/" in (get_attention_implementation(config) or ""):
        reset_attention_implementation(config)


def get_quantizer_kwargs(checkpoint: TransformersCheckpoint) -> dict[str, Any]:
    """Return from_pretrained's arguments for the suffix :int8 or :nf4, if any."""
    if checkpoint.quantizer is None:
        return {}
    dtype = checkpoint.config.dtype if checkpoint.dtype == "auto" else checkpoint.dtype
    quantization_config = transformers.BitsAndBytesConfig(
        load_in_8bit=checkpoint.quantizer == "int8",
        load_in_4bit=checkpoint.quantizer == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_use_double_quant=False,
    )
    return {"quantization_config": quantization_config}


def count_packed_bytes(model: Model, infos: dict[str, TensorInfo]) -> int:
    """Sum the stored tensors `infos`: a tied one once, and none that `model` lacks."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied = getattr(head, "weight", None) is getattr(embedding, "weight", ...)
    if is_tied and any("embed" in key or "wte" in key for key in infos):
        infos = {key: info for key, info in infos.items() if key != "lm_head.weight"}
    module_names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    return sum(
        info.nbytes
        for key, info in infos.items()
        if module_names.issuperset(key.split(".")[:-1][:2])
        or not is_ignorable_key(model, key)
    )
