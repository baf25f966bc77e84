"""Edit saved checkpoints, and compute the results that they should give."""

import json

import pytest
import torch
import transformers

from helpers import tiny_models
from pplmeter.models.loading import open_model
from pplmeter.options import Options

TOKEN_IDS = tiny_models.make_token_ids(60)
TEXT = tiny_models.make_text(TOKEN_IDS)
load_model = transformers.AutoModelForCausalLM.from_pretrained


def compute_expected_loss(model, token_ids=TOKEN_IDS, rel=2e-5):
    """Return the loss of `model`'s own forward pass, skipping any virtual tokens."""
    input_ids = torch.tensor(token_ids)
    with torch.no_grad():
        logits = model(input_ids=input_ids[None]).logits[0, -len(token_ids) : -1]
    loss = torch.nn.functional.cross_entropy(logits.double(), input_ids[1:])
    return pytest.approx(loss.item(), rel=rel)


def get_identity(model):
    return open_model(model, tiny_models.make_tokenizer(), Options()).get_identity()


def get_model_info(model):
    checkpoint = open_model(model, tiny_models.make_tokenizer(), Options())
    with checkpoint.load_model() as loaded_model:
        return checkpoint.get_model_info(loaded_model)


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def count_tensor_bytes(directory):
    """Return the size of model.safetensors in `directory`, without its header."""
    data = (directory / "model.safetensors").read_bytes()
    return len(data) - 8 - int.from_bytes(data[:8], "little")


def make_image_text_model(model_type):
    """Return a tiny random image-text model with the vocabulary of tiny_models."""
    defaults = transformers.CONFIG_MAPPING[model_type]()
    text_config = tiny_models.make_config(defaults.text_config.model_type).to_dict()
    if model_type == "qwen2_vl":
        text_config["rope_parameters"] |= {"mrope_section": [1, 1, 2]}
    if model_type == "qwen3_5":
        text_config["layer_types"] = ["linear_attention", "full_attention"]
        text_config |= dict.fromkeys(
            ["linear_key_head_dim", "linear_value_head_dim"], 8
        )
    sizes = tiny_models.SMALL | {"depth": 1, "embed_dim": 32, "num_heads": 4}
    vision_config = {
        key: sizes.get(key, value)
        for key, value in defaults.vision_config.to_dict().items()
    }
    config = type(defaults)(text_config=text_config, vision_config=vision_config)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()
