"""Load a GGUF model with its weights dequantized, for the torch backend."""

from functools import partial
from typing import Any

import torch
import transformers
from transformers import modeling_gguf_pytorch_utils as legacy_loader
lazy from transformers.integrations.gguf import kernels

from pplmeter.errors import PplmeterError
from pplmeter.models.configs import check_causal_config
from pplmeter.models.devices import get_device_map_kwargs
from pplmeter.models.load_options import LoadOptions
from pplmeter.models.loaders.gguf.config import (
    ROPE_TENSORS,
    build_config,
    has_native_loader,
    patch_gguf_reader,
)
from pplmeter.models.loaders.gguf.label import format_gguf_label
from pplmeter.models.loaders.gguf.reader import (
    GgufFile,
    dequantize_array,
    find_shards,
    format_selected_file,
    pin_shards,
)
from pplmeter.models.loaders.gguf.support import find_unverified_feature
from pplmeter.models.loaders.gguf.tokenizer import load_gguf_tokenizer
from pplmeter.models.model_spec import LLAMA_CPP_SUFFIX
from pplmeter.models.patching import patch_attr
from pplmeter.models.repository import ModelRepository
from pplmeter.models.state_dict_validation import check_loading_info, format_name_list
from pplmeter.models.transformers_checkpoint import (
    LoadedModel,
    Model,
    TransformersCheckpoint,
)

DEQUANTIZED_CAVEAT = (
    "its weights were restored to floats and measured; llama.cpp's kernels were not run"
)


def open_checkpoint(
    repository: ModelRepository, options: LoadOptions
) -> TransformersCheckpoint:
    """Validate the header of the file that `options.gguf` selects in `repository`."""
    options.check_no_quantizer()
    name, shards = options.name, find_shards(repository, options.gguf)
    file = GgufFile(shards)
    if feature := find_unverified_feature(file):
        raise PplmeterError(
            f"{name} has {feature}, which only llama.cpp runs; add the suffix "
            f":{LLAMA_CPP_SUFFIX}"
        )
    config = build_config(file)
    check_causal_config(config, name)
    tokenizer = options.tokenizer
    if tokenizer is None:
        tokenizer = load_gguf_tokenizer(file)
    revision, fingerprints = pin_shards(repository, shards)
    return TransformersCheckpoint(
        name=name + format_selected_file(name, shards),
        config=config,
        tokenizer=tokenizer,
        dtype=options.dtype,
        device=options.device,
        load=partial(load_weights, file),
        revision=revision,
        suffix=options.suffix,
        file_fingerprints=fingerprints,
        has_rebuilt_tokenizer=options.tokenizer is None,
        caveats=(DEQUANTIZED_CAVEAT,),
        label=format_gguf_label(file),
    )


def load_weights(file: GgufFile, checkpoint: TransformersCheckpoint) -> LoadedModel:
    dtype = checkpoint.dtype
    if dtype == "auto":  # a GGUF declares no dtype, and its scales are float16
        dtype = {"F32": "float32", "BF16": "bfloat16"}.get(file.type_name, "float16")
        if dtype == "float16" and file.architecture.startswith("gemma"):
            dtype = "bfloat16"  # Gemma's activations overflow float16
    kwargs = get_device_map_kwargs(checkpoint.device) | {
        "config": checkpoint.config,
        "dtype": dtype,
        "use_kernels": False,
        "ignore_mismatched_sizes": True,  # so that check_loading_info can name them
        "output_loading_info": True,
    }
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)]
    if has_native_loader(file):
        model, loading_info = run_native_loader(file, model_class, kwargs)
    else:
        with torch.device("meta"):
            meta_model = model_class(checkpoint.config)
        state_dict = build_state_dict(file, meta_model, getattr(torch, dtype))
        model, loading_info = model_class.from_pretrained(
            None, state_dict=state_dict, **kwargs
        )
    check_loading_info(model, loading_info)
    return LoadedModel(model, sum(int(tensor.n_bytes) for tensor in file.tensors))


def build_state_dict(
    file: GgufFile, meta_model: Model, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Dequantize `file` to `dtype`, and reject a tensor that `meta_model` lacks."""
    processor_class = legacy_loader.TENSOR_PROCESSORS.get(
        file.architecture, legacy_loader.TensorProcessor
    )
    processor = processor_class(meta_model.config.to_dict())
    with patch_gguf_reader(file):
        key_mapping = legacy_loader.get_gguf_hf_weights_map(meta_model, processor)
    state_dict: dict[str, torch.Tensor] = {}
    unexpected = []
    for tensor in file.tensors:
        values, name, _ = processor.process(
            weights=dequantize_array(tensor.data, tensor.tensor_type),
            name=tensor.name,
            tensor_key_mapping=key_mapping,
            parsed_parameters={"tensors": state_dict},  # it inserts the experts itself
        )
        if name in key_mapping:
            weight = torch.from_numpy(values).to(dtype).contiguous()
            state_dict[key_mapping[name]] = weight
        elif name is None:
            state_dict |= {key: weight.to(dtype) for key, weight in state_dict.items()}
        elif name not in ROPE_TENSORS:
            unexpected.append(name)
    if unexpected:
        raise ValueError(f"nothing loads its tensors {format_name_list(unexpected)}")
    return state_dict


def run_native_loader(file: GgufFile, model_class: Any, kwargs: dict[str, Any]) -> Any:
    path = file.shards[0]
    with (  # it would download kernels from the Hub, even with use_kernels=False
        patch_attr(kernels, "kernelize_ggml_layers", lambda _: None),
        patch_attr(kernels, "get_gguf_kernel", lambda: None),
    ):
        return model_class.from_pretrained(
            path.parent,
            gguf_file=path.name,
            quantization_config=transformers.GgufConfig(dequantize=True),
            **kwargs,
        )
