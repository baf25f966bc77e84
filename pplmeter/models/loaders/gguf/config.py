"""Convert a GGUF header to a transformers config.

transformers reads the common keys, and silently keeps the defaults of its config class
for the others. Those are set here, to the values that llama.cpp uses.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import gguf
import transformers
from transformers import modeling_gguf_pytorch_utils as legacy_loader
from transformers.integrations import gguf as native_loader

from pplmeter.models.configs import Config
from pplmeter.models.loaders.gguf.reader import GgufFile
from pplmeter.models.patching import patch_attr

# The header key of each config attribute.
HEADER_KEYS = {
    "head_dim": "attention.key_length",
    "n_positions": "context_length",
    "n_inner": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
ROPE_TENSORS = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)
GEMMA_27B_BLOCK_COUNTS = {"gemma2": 46, "gemma3": 62}


@contextmanager
def patch_gguf_reader(file: GgufFile) -> Iterator[None]:
    """Make transformers read the parsed `file`, with all its shards."""
    with (
        patch_attr(gguf, "GGUFReader", lambda _: file),
        # transformers builds the same table once for every module of the model.
        patch_attr(gguf, "get_tensor_name_map", cache(gguf.get_tensor_name_map)),
    ):
        yield


def has_native_loader(file: GgufFile) -> bool:
    """Return whether transformers' newer, complete GGUF loader supports `file`."""
    return file.architecture in native_loader.GGUF_CONFIG_ARCHS


def build_config(file: GgufFile) -> Config:
    path, get_value = str(file.shards[0]), file.get_hyperparameter
    if has_native_loader(file):
        values = native_loader.get_gguf_config(*native_loader.read_gguf_metadata(path))
        return transformers.AutoConfig.for_model(**values)
    with patch_gguf_reader(file):
        values = legacy_loader.load_gguf_checkpoint(path)["config"]
    config_class = transformers.CONFIG_MAPPING[values.pop("model_type")]
    defaults = config_class().to_dict()
    for name, key in HEADER_KEYS.items():
        if name in defaults and (value := get_value(key)):
            values[name] = value
    values["vocab_size"] = int(file.tensors_by_name["token_embd.weight"].shape[-1])
    if "num_key_value_heads" in defaults:
        values.setdefault("num_key_value_heads", get_value("attention.head_count"))
    if "attention_bias" in defaults:
        values["attention_bias"] = "blk.0.attn_q.bias" in file.tensors_by_name
    if "sliding_window" in defaults and file.architecture in ("llama", "phi3"):
        values["sliding_window"] = None  # llama.cpp uses full attention for these
    if file.architecture in GEMMA_27B_BLOCK_COUNTS:
        is_27b = get_value("block_count") == GEMMA_27B_BLOCK_COUNTS[file.architecture]
        size_per_head = values["hidden_size"] // values["num_attention_heads"]
        scalar = size_per_head if is_27b else values["head_dim"]
        values["query_pre_attn_scalar"] = scalar
    values.setdefault("pad_token_id", None)
    if "rope_parameters" in defaults:
        set_rope_parameters(values, file, defaults["rope_parameters"])
    return config_class(**values)


def set_rope_parameters(
    values: dict[str, Any], file: GgufFile, default_parameters: dict[str, Any]
) -> None:
    """Add the RoPE scaling of `file` to the config `values`.

    Without it, Llama 3 runs without an error and has a higher loss.
    """
    get_value = file.get_hyperparameter
    rope = {"rope_type": "default", "rope_theta": values.pop("rope_theta", 10_000.0)}
    size_per_head = values["hidden_size"] // values["num_attention_heads"]
    head_dim = values.get("head_dim") or size_per_head
    rotary_fraction = get_value("rope.dimension_count", head_dim) / head_dim
    if rotary_fraction != 1 or "partial_rotary_factor" in default_parameters:
        values["partial_rotary_factor"] = rotary_fraction
        rope["partial_rotary_factor"] = rotary_fraction
    scaling_type = get_value("rope.scaling.type", "linear")
    factor = get_value("rope.scaling.factor") or 1
    context_length = get_value("context_length")
    original_length = (
        get_value("rope.scaling.original_context_length") or context_length
    )
    tensors: dict[str, Any] = file.tensors_by_name
    factors, long_factors, short_factors = (
        tensors[name].data.tolist() if name in tensors else None
        for name in ROPE_TENSORS
    )
    if factors or long_factors:  # one divisor for each frequency
        rope |= {
            "rope_type": "longrope",
            "long_factor": factors or long_factors,
            "short_factor": factors or short_factors,
            "factor": context_length / original_length,
            "attention_factor": get_value("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original_length,
        }
        values["original_max_position_embeddings"] = original_length
    elif scaling_type != "none" and factor != 1:
        rope |= {"rope_type": scaling_type, "factor": factor}
        if scaling_type == "yarn":
            rope["original_max_position_embeddings"] = original_length
    if "full_attention" in default_parameters:
        sliding_theta = get_value("rope.freq_base_swa", 10_000.0)
        sliding_rope = {"rope_type": "default", "rope_theta": sliding_theta}
        rope = {"full_attention": rope, "sliding_attention": sliding_rope}
    values["rope_parameters"] = rope
