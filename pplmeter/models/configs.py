"""Read limits and quantization from a transformers config, without the weights."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from pplmeter.errors import PplmeterError

Config = Any  # a transformers.PreTrainedConfig
QuantizationConfig = dict[str, Any]  # its quantization_config, whose keys vary by tool

CONTEXT_LENGTH_KEYS = "max_position_embeddings", "max_seq_len", "max_target_positions"
# These model types number their positions from pad_token_id + 1.
OFFSET_POSITION_MODEL_TYPES = "roberta", "camembert", "data2vec-text", "xmod"


def check_causal_config(config: Config, name: str) -> None:
    """Reject model types that attend to the token that they are to predict.

    AutoModelForCausalLM loads BERT without an error, and its loss is meaningless.
    """
    is_masked_lm = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
        getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    )
    if is_masked_lm or config.is_encoder_decoder:
        raise PplmeterError(
            f"{name} (model_type {config.model_type}) is not a causal language model"
        )


def get_context_limit(config: Config) -> int | None:
    """Return the context length in `config`. Bloom and Mamba declare none."""
    text_config = config.get_text_config(decoder=True)
    for key in CONTEXT_LENGTH_KEYS:
        limit = getattr(text_config, key, None)
        if isinstance(limit, int) and limit > 0:
            model_type = text_config.model_type
            if any(name in model_type for name in OFFSET_POSITION_MODEL_TYPES):
                return int(limit - text_config.pad_token_id - 1)
            return limit
    return None


def get_scaled_context_limit(config: Config) -> int | None:
    """Return the context length with RoPE scaling, which many configs leave out."""
    if (limit := get_context_limit(config)) is None:
        return None
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    per_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    limits = [limit]
    for parameters in [rope, *per_layer_type]:
        if parameters.get("rope_type") in ("linear", "dynamic", "yarn"):
            unscaled = parameters.get("original_max_position_embeddings") or limit
            limits.append(int(unscaled * (parameters.get("factor") or 1)))
    return max(limits)


def get_quantization_config(config: Config) -> QuantizationConfig:
    """Return the quantization that `config` declares, or {} if it declares none."""
    for owner in config, config.get_text_config(decoder=True):
        if declared := getattr(owner, "quantization_config", None):
            values = declared if isinstance(declared, dict) else declared.to_dict()
            method = values.get("quant_method")
            if values.get("load_in_4bit") or values.get("load_in_8bit"):
                method = "bitsandbytes"  # its early checkpoints have no quant_method
            return values | {"quant_method": str(getattr(method, "value", method))}
    return {}
