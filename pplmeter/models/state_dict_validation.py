"""Reject a checkpoint that transformers would load incorrectly.

transformers initializes a missing weight randomly, and drops an unexpected tensor. In
both cases the model runs, but its loss is not the checkpoint's.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pplmeter.models.introspection import Model

# Buffers that older versions saved, and the scales of steps that scoring skips.
UNUSED_KEY = re.compile(
    r"(attn|attention)\.(masked_)?bias$|(causal_mask|attention_mask|inv_freq|position_ids"
    r"|_cached|embed_positions\.\w+|\b(k|v|q|kv|prob)_scale|_extra_state)$"
)
KV_SCALE_KEY = re.compile(r"\b(k|v|kv)_scale$")
# Modules that do not contribute to the text logits.
AUXILIARY_MODULE = re.compile(
    r"vis(ion|ual)|image|video|audio|speech|multi_?modal|projector|mtp|medusa|pooler"
    r"|classifier|reward|value|draft|(^|_)heads?($|_)"
)
# A top-level module is taken for an auxiliary head, unless its key matches this.
DECODER_KEY = re.compile(
    r"^(\w*(norm|embed|scale)|ln_|wpe)|(^|\.)(layers|h|blocks)\.\d"
)


def check_loading_info(model: Model, loading_info: Mapping[str, Any]) -> None:
    """Raise unless `model` has loaded every weight, and dropped no relevant tensor.

    `loading_info` is what from_pretrained returns with `output_loading_info`.
    """
    mismatched = [key for key, *_ in loading_info.get("mismatched_keys", ())]
    if missing := [*loading_info["missing_keys"], *mismatched]:
        raise ValueError(f"it has no weights that fit {format_name_list(missing)}")
    unexpected = loading_info["unexpected_keys"]
    if dropped := [key for key in unexpected if not is_ignorable_key(model, key)]:
        raise ValueError(
            f"nothing loads its tensors {format_name_list(dropped)}; config.json may "
            "lack their quantization_config, or belong to another model"
        )


def has_unused_kv_scales(loading_info: Mapping[str, Any]) -> bool:
    """Return whether the checkpoint stores KV cache scales that no layer has loaded."""
    return any(map(KV_SCALE_KEY.search, loading_info["unexpected_keys"]))


def format_name_list(names: Iterable[str]) -> str:
    """Return the first three of `names` in sorted order, and how many others exist."""
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def is_ignorable_key(model: Model, key: str) -> bool:
    """Return whether the stored tensor `key` cannot affect the logits of `model`."""
    if UNUSED_KEY.search(key):
        return True
    parts = key.split(".")
    owner = model if hasattr(model, parts[0]) else model.base_model
    while parts[1:] and parts[0] in dict(owner.named_children()):
        owner = owner.get_submodule(parts.pop(0))
    if parts[0].isdigit():  # an extra layer: for multi-token prediction, or an error
        text_config = model.config.get_text_config(decoder=True)
        return bool(getattr(text_config, "num_nextn_predict_layers", 0))
    if "lora_" in key or owner not in (model, model.base_model):
        return False
    is_top_level = len(parts) > 1 and parts == key.split(".")
    is_head = is_top_level and not DECODER_KEY.search(key)
    return is_head or bool(AUXILIARY_MODULE.search(parts[0]))
