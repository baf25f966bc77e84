"""Read the files of a PEFT adapter, and load its weights on a base model."""

import copy
import json
import re
import warnings
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
lazy import peft

from pplmeter.compat.transformers import get_checkpoint_key_mapping
from pplmeter.errors import PplmeterError
from pplmeter.models.remote_code import import_bitsandbytes
from pplmeter.models.repository import (
    ADAPTER_CONFIG_NAME,
    ModelRepository,
)
from pplmeter.models.state_dict_validation import format_name_list
from pplmeter.models.storage_size import (
    TensorInfo,
    count_saved_bytes,
    read_tensor_infos,
)
from pplmeter.models.transformers_checkpoint import (
    LoadedModel,
    Model,
    TransformersCheckpoint,
)

EMBEDDING_KEY = re.compile(
    r"(embed_(tokens|in|out)|wte|embeddings?|lm_head)"
    r"(\.(token_adapter|base_layer|original_module))*\.weight$"
)
# With resized embeddings, PEFT also saves the internals of its wrappers. They duplicate
# other keys, and its loader skips them.
WRAPPER_KEY = re.compile(r"\.(modules_to_save|original_module|token_adapter)\.")


class Adapter(NamedTuple):
    repository: ModelRepository
    config: dict[str, Any]  # adapter_config.json, whose keys vary by PEFT method
    paths: list[Path]
    tensor_infos: dict[str, TensorInfo]


def read_adapter(repository: ModelRepository) -> Adapter:
    config_path = repository.get_file(ADAPTER_CONFIG_NAME)
    config = json.loads(config_path.read_bytes())
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise PplmeterError(
            f"{repository.path} is an adapter for task_type {config['task_type']}, "
            "not for a causal language model"
        )
    weights_path = (
        repository.find_file("adapter_model.safetensors")
        or repository.find_file("adapter_model.bin")
        or repository.get_file("adapter_model.safetensors")
    )
    tensor_infos = read_tensor_infos([weights_path])
    return Adapter(repository, config, [config_path, weights_path], tensor_infos)


def get_saved_vocabulary_size(adapter: Adapter) -> int | None:
    """Return the row count of the embeddings that `adapter` contains, if any."""
    infos = adapter.tensor_infos
    keys = filter(EMBEDDING_KEY.search, infos)
    return max((infos[key].shape[0] for key in keys), default=None)


def load_weights(
    base: TransformersCheckpoint, adapter: Adapter, checkpoint: TransformersCheckpoint
) -> LoadedModel:
    import_bitsandbytes()
    model, stored_bytes, has_unused_kv_scales = base.load(base)
    if base.loaded is not None:
        model = copy_model_structure(model, adapter.config)
    stored_bytes = stored_bytes or count_saved_bytes(model)
    if checkpoint.vocabulary_size != base.vocabulary_size:
        # Rows that the adapter does not overwrite become the mean row, as in PEFT.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model.resize_token_embeddings(checkpoint.vocabulary_size)
    directory = str(adapter.paths[0].parent)
    is_prompt_learning = bool(checkpoint.virtual_token_count)
    key_mapping = None if is_prompt_learning else get_checkpoint_key_mapping(model)
    try:
        with warnings.catch_warnings(action="ignore"):  # mismatches are raised below
            model = peft.PeftModel.from_pretrained(model, directory, torch_device="cpu")
            # from_pretrained does not return the missing and the unexpected keys.
            loading_info = model.load_adapter(
                directory, "default", torch_device="cpu", key_mapping=key_mapping
            )
    except RuntimeError as error:
        if not (mismatched := re.findall(r"size mismatch for (\S+):", str(error))):
            raise
    else:
        unexpected = filterfalse(WRAPPER_KEY.search, loading_info.unexpected_keys)
        mismatched = [*loading_info.missing_keys, *unexpected]
    if mismatched:
        raise ValueError(
            f"the adapter does not fit {base.name}, at {format_name_list(mismatched)}"
        )
    stored_bytes += sum(info.nbytes for info in adapter.tensor_infos.values())
    return LoadedModel(model, stored_bytes, has_unused_kv_scales)


def copy_model_structure(model: Model, adapter_config: dict[str, Any]) -> Model:
    """Copy the caller's `model`, because PEFT injects its layers in place.

    A standard LoRA only reads the weights of linear layers, so the copy shares those.
    """
    shares_weights = (
        adapter_config.get("peft_type") == "LORA"
        and adapter_config.get("init_lora_weights") in (True, False, "gaussian")
        and not adapter_config.get("modules_to_save")
    )
    memo = {}
    if shares_weights:
        head = model.get_output_embeddings()
        for layer in model.modules():
            is_linear = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter
            if is_linear and layer is not head:
                memo[id(layer.weight)] = nn.Parameter(layer.weight.detach(), False)
    return copy.deepcopy(model, memo)
