"""Load a directory that optimum-quanto has saved, which transformers cannot load."""

from dataclasses import replace
from functools import partial

lazy from optimum.quanto import QuantizedModelForCausalLM

from pplmeter.compat.quanto import unwrap_model
from pplmeter.models.load_options import LoadOptions
from pplmeter.models.loaders import huggingface
from pplmeter.models.repository import ModelRepository, download_weights
from pplmeter.models.state_dict_validation import check_loading_info
from pplmeter.models.storage_size import read_tensor_infos
from pplmeter.models.transformers_checkpoint import LoadedModel, TransformersCheckpoint

QUANTIZATION_MAP_NAME = "quanto_qmap.json"


def is_quanto_checkpoint(repository: ModelRepository, _: LoadOptions) -> bool:
    return bool(repository.find_file(QUANTIZATION_MAP_NAME))


def open_checkpoint(
    repository: ModelRepository, options: LoadOptions
) -> TransformersCheckpoint:
    options.check_no_quantizer()
    checkpoint = huggingface.open_checkpoint(repository, options, QUANTIZATION_MAP_NAME)
    return replace(checkpoint, load=partial(load_weights, repository))


def load_weights(
    repository: ModelRepository, checkpoint: TransformersCheckpoint
) -> LoadedModel:
    infos = read_tensor_infos(download_weights(repository))
    model = unwrap_model(
        QuantizedModelForCausalLM.from_pretrained(repository.directory)
    )
    stored_keys, model_keys = infos.keys(), model.state_dict().keys()
    loading_info = {
        "missing_keys": model_keys - stored_keys - set(model.all_tied_weights_keys),
        "unexpected_keys": stored_keys - model_keys,
    }
    check_loading_info(model, loading_info)
    stored_bytes = huggingface.count_packed_bytes(model, infos)
    return LoadedModel(model.to(checkpoint.device), stored_bytes)
