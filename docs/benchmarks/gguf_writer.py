"""Write a transformers model as GGUF, for the tests and the benchmarks.

    python -m benchmarks.gguf_writer MODEL DIRECTORY F16 Q8_0 Q4_K_M

writes DIRECTORY/NAME-F32.gguf, and runs llama-quantize on it for the other types.
It shares no code with pplmeter, and the tests validate its output with llama.cpp.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

from .guide import load_model

# transformers' model_type -> llama.cpp's general.architecture
ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "phi3": "phi3",
    "gemma2": "gemma2",
    "gpt2": "gpt2",
    "lfm2": "lfm2",
    "granite": "granite",
    "mistral": "llama",
    "gemma3_text": "gemma3",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
}
TENSOR_SUFFIXES = ".weight", ".bias"


def write_gguf(
    model: transformers.PreTrainedModel,
    tokenizer: transformers.PreTrainedTokenizerBase,
    path: str | Path,
    pre_tokenizer_type: str | None = None,
    **split_options: Any,
) -> Path:
    """Write `model` and `tokenizer` to `path` in float32, and return `path`.

    Args:
        pre_tokenizer_type: The value of tokenizer.ggml.pre. None infers it.
        **split_options: GGUFWriter's sharding options, such as split_max_tensors.
    """
    architecture = ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, architecture, **split_options)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    write_hyperparameters(writer, model.config)
    if architecture != "gpt2":
        write_rope_parameters(writer, model)
    write_vocabulary(writer, tokenizer, model.config.vocab_size, pre_tokenizer_type)
    for name, tensor in iter_gguf_tensors(model, architecture):
        writer.add_tensor(name, tensor.detach().float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def quantize_gguf(source: str | Path, quantization_type: str, path: str | Path) -> Path:
    """Convert the file `source` to `quantization_type` at `path`, and return `path`."""
    arguments = source, path, quantization_type, torch.get_num_threads()
    subprocess.run(
        ["llama-quantize", *map(str, arguments)], check=True, capture_output=True
    )
    return Path(path)


def write_gguf_variants(
    model_name: str, directory: str | Path, *quantization_types: str
) -> dict[str, str]:
    """Write `model_name` to `directory` in F32 and in each of `quantization_types`.

    Returns:
        The path of each file, by its quantization type.
    """
    stem = Path(directory, Path(model_name).name)
    paths = {name: f"{stem}-{name}.gguf" for name in ("F32", *quantization_types)}
    model, tokenizer = load_model(model_name)
    write_gguf(model, tokenizer, paths["F32"])
    for quantization_type in quantization_types:
        quantize_gguf(paths["F32"], quantization_type, paths[quantization_type])
    return paths


def write_hyperparameters(
    writer: gguf.GGUFWriter, config: transformers.PreTrainedConfig
) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    optional_fields: dict[str, Callable[[Any], None]] = {
        "intermediate_size": writer.add_feed_forward_length,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "logits_scaling": writer.add_logit_scale,
        "attention_multiplier": writer.add_attention_scale,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "shared_expert_intermediate_size": writer.add_expert_shared_feed_forward_length,
    }
    if config.model_type == "lfm2":  # 0 KV heads mark a convolution layer
        del optional_fields["num_key_value_heads"]
        writer.add_head_count_kv(
            [
                0 if layer_type == "conv" else config.num_key_value_heads
                for layer_type in config.layer_types
            ]
        )
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_shortconv_l_cache(config.conv_L_cache)
    for attribute, add_field in optional_fields.items():
        if value := getattr(config, attribute, None):
            add_field(value)


def get_head_dim(config: transformers.PreTrainedConfig) -> int:
    default = config.hidden_size // config.num_attention_heads
    return int(getattr(config, "head_dim", None) or default)


def write_rope_parameters(
    writer: gguf.GGUFWriter, model: transformers.PreTrainedModel
) -> None:
    config = model.config
    head_dim = get_head_dim(config)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    rotary_dim = int(head_dim * rope.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(rotary_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if sliding_rope := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(sliding_rope["rope_theta"])
    original_length = rope.get("original_max_position_embeddings")
    if original_length and rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(original_length)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3":  # stored as the divisor of each frequency
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        factors = unscaled / model.model.rotary_emb.inv_freq
        writer.add_tensor("rope_freqs.weight", factors.float().numpy())
    elif rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for variant in "long", "short":
            factors = torch.tensor(rope[f"{variant}_factor"]).float()
            writer.add_tensor(f"rope_factors_{variant}.weight", factors.numpy())


def write_vocabulary(
    writer: gguf.GGUFWriter,
    tokenizer: transformers.PreTrainedTokenizerBase,
    vocab_size: int,
    pre_tokenizer_type: str | None,
) -> None:
    """Write the tokens of `tokenizer`, padded with unused ones to `vocab_size`."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    merges = definition["model"]["merges"]
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    token_types = [gguf.TokenType.NORMAL] * len(tokens)
    for added_token in definition["added_tokens"]:
        type_name = "CONTROL" if added_token["special"] else "USER_DEFINED"
        token_types[added_token["id"]] = gguf.TokenType[type_name]
    token_types += [gguf.TokenType.UNUSED] * (vocab_size - len(tokens))
    tokens += [f"[PAD{index}]" for index in range(len(tokens), vocab_size)]
    if definition["model"]["byte_fallback"]:
        # SentencePiece: the earlier a token's first merge, the higher its score.
        scores: dict[str, float] = {}
        for rank, pair in enumerate(merges):
            scores.setdefault("".join(pair), -1.0 - rank)
        for byte in range(256):
            token_types[tokens.index(f"<0x{byte:02X}>")] = gguf.TokenType.BYTE
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([scores.get(token, -1e6) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        splits_digits = "Digits" in json.dumps(definition["pre_tokenizer"])
        inferred_type = "smollm" if splits_digits else "gpt-2"
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer_type or inferred_type)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer("a").input_ids[0] == tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def iter_gguf_tensors(
    model: transformers.PreTrainedModel, architecture: str
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters of `model` in the names and layout of `architecture`."""
    config = model.config
    architecture_ids = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    name_map = gguf.get_tensor_name_map(
        architecture_ids[architecture], config.num_hidden_layers
    )
    for parameter_name, weight in model.named_parameters():
        converted = convert_parameter(parameter_name, weight, architecture, config)
        for name, tensor in converted.items():
            name += "" if name.endswith(TENSOR_SUFFIXES) else ".weight"
            gguf_name = name_map.get_name(name, TENSOR_SUFFIXES)
            assert gguf_name, f"{architecture} has no GGUF name for the tensor {name}"
            yield gguf_name, tensor


def convert_parameter(
    name: str,
    weight: torch.Tensor,
    architecture: str,
    config: transformers.PreTrainedConfig,
) -> dict[str, torch.Tensor]:
    """Return the tensors that llama.cpp stores for `weight`, by transformers' names."""
    if name.endswith("experts.gate_up_proj"):
        gate, up = weight.chunk(2, dim=1)
        return {
            name.replace("gate_up", "gate"): gate,
            name.replace("gate_up", "up"): up,
        }
    if name.endswith("shared_expert_gate.weight"):
        return {name: weight[0]}
    if name.endswith("conv.conv.weight"):
        return {name: weight[:, 0]}
    if name == "model.embedding_norm.weight":
        return {"token_embd_norm.weight": weight}
    if architecture == "gpt2" and ".h." in name and weight.dim() == 2:
        return {name: weight.T}
    if architecture.startswith("gemma") and name.endswith("norm.weight"):
        return {name: weight + 1}
    is_rotated = ".q_proj" in name or ".k_proj" in name
    if architecture in ("llama", "granite") and is_rotated:
        # llama.cpp's RoPE pairs adjacent features; transformers' pairs a head's halves.
        heads = weight.unflatten(0, (-1, 2, get_head_dim(config) // 2))
        return {name: heads.transpose(1, 2).reshape(weight.shape)}
    return {name: weight}


if __name__ == "__main__":
    write_gguf_variants(*sys.argv[1:])
