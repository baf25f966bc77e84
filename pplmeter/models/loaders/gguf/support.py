"""Which GGUF files are dequantized for the torch backend. llama.cpp runs the others.

transformers ignores a header key that it does not know, and then computes another
model. So these tables list what is accepted, and a test compares each entry with
llama.cpp.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pplmeter.models.loaders.gguf.config import has_native_loader
from pplmeter.models.loaders.gguf.reader import GgufFile, can_dequantize
from pplmeter.models.loaders.gguf.tokenizer import find_unsupported_tokenizer

SIZE_KEYS = """block_count context_length embedding_length feed_forward_length
    vocab_size attention.head_count"""
ROTARY_KEYS = f"""{SIZE_KEYS} attention.head_count_kv attention.layer_norm_rms_epsilon
    attention.key_length attention.value_length rope.dimension_count rope.freq_base"""
LINEAR_SCALING_KEYS = "rope.scaling.type rope.scaling.factor"
YARN_KEYS = f"{LINEAR_SCALING_KEYS} rope.scaling.original_context_length"
EXPERT_KEYS = "expert_count expert_used_count expert_feed_forward_length"

COMMON_TENSORS = "token_embd attn_norm attn_output ffn_norm"
QKV_TENSORS = f"{COMMON_TENSORS} attn_q attn_k attn_v"
DENSE_TENSORS = f"{QKV_TENSORS} ffn_gate ffn_up ffn_down"
EXPERT_TENSORS = f"""{QKV_TENSORS} output_norm output ffn_gate_inp ffn_gate_exps
    ffn_up_exps ffn_down_exps"""
GEMMA_TENSORS = f"{DENSE_TENSORS} output_norm post_attention_norm post_ffw_norm"
QKV_BIASES = "attn_q.bias attn_k.bias attn_v.bias"
QK_NORMS = "attn_q_norm attn_k_norm"


class Architecture(NamedTuple):
    """What a file may contain. Both fields are separated by whitespace."""

    keys: str  # without the prefix ARCHITECTURE.
    tensors: str  # as get_tensor_role() names them


VERIFIED_ARCHITECTURES = {
    "llama": Architecture(
        f"{ROTARY_KEYS} {YARN_KEYS}",
        f"{DENSE_TENSORS} output_norm output rope_freqs {QKV_BIASES} attn_output.bias",
    ),
    "qwen2": Architecture(
        f"{ROTARY_KEYS} {YARN_KEYS}", f"{DENSE_TENSORS} output_norm output {QKV_BIASES}"
    ),
    "qwen3": Architecture(
        f"{ROTARY_KEYS} {YARN_KEYS}", f"{DENSE_TENSORS} output_norm output {QK_NORMS}"
    ),
    "qwen2moe": Architecture(
        f"{ROTARY_KEYS} {EXPERT_KEYS} expert_shared_feed_forward_length",
        f"""{EXPERT_TENSORS} {QKV_BIASES} ffn_gate_inp_shexp ffn_gate_shexp
        ffn_up_shexp ffn_down_shexp""",
    ),
    "qwen3moe": Architecture(
        f"{ROTARY_KEYS} {EXPERT_KEYS}", f"{EXPERT_TENSORS} {QK_NORMS}"
    ),
    "gemma2": Architecture(
        f"""{ROTARY_KEYS} attention.sliding_window attn_logit_softcapping
        final_logit_softcapping""",
        GEMMA_TENSORS,
    ),
    "gemma3": Architecture(
        f"""{ROTARY_KEYS} {LINEAR_SCALING_KEYS} attention.sliding_window
        rope.freq_base_swa""",
        f"{GEMMA_TENSORS} {QK_NORMS}",
    ),
    "phi3": Architecture(
        f"""{ROTARY_KEYS} attention.sliding_window rope.scaling.attn_factor
        rope.scaling.original_context_length""",
        f"""{COMMON_TENSORS} output_norm output attn_qkv ffn_up ffn_down
        rope_factors_long rope_factors_short""",
    ),
    "gpt2": Architecture(
        f"{SIZE_KEYS} attention.layer_norm_epsilon",
        f"""{COMMON_TENSORS} position_embd output_norm output attn_qkv ffn_up ffn_down
        output_norm.bias attn_norm.bias attn_qkv.bias attn_output.bias ffn_norm.bias
        ffn_up.bias ffn_down.bias""",
    ),
    "lfm2": Architecture(
        f"{ROTARY_KEYS} shortconv.l_cache",
        f"""{DENSE_TENSORS} {QK_NORMS} token_embd_norm shortconv.conv
        shortconv.in_proj shortconv.out_proj""",
    ),
}


def get_tensor_role(name: str) -> str:
    """Return the tensor `name` without its block index and ".weight"."""
    return re.sub(r"^blk\.\d+\.|\.weight$", "", name)


def list_hyperparameters(file: GgufFile) -> list[str]:
    """List the header keys of the architecture of `file`, without their prefix."""
    prefix = f"{file.architecture}."
    return [key.removeprefix(prefix) for key in file.fields if key.startswith(prefix)]


def find_unverified_feature(file: GgufFile) -> str | None:
    """Describe the first feature of `file` that only llama.cpp runs, if it has any."""
    return next(iter_unverified_features(file), None)


def iter_unverified_features(file: GgufFile) -> Iterator[str]:
    if (architecture := VERIFIED_ARCHITECTURES.get(file.architecture)) is None:
        yield f"the architecture {file.architecture}"
        return
    for key in list_hyperparameters(file):
        if key not in architecture.keys.split():
            yield f"the header key {file.architecture}.{key}"
    roles = set(architecture.tensors.split())
    for tensor in file.tensors:
        if get_tensor_role(tensor.name) not in roles:
            yield f"the tensor {tensor.name}"
    for tensor_type in {tensor.tensor_type for tensor in file.tensors}:
        if not can_dequantize(tensor_type):
            yield f"the tensor type {tensor_type.name}"
    yield from iter_unverified_values(file)
    if tokenizer_type := find_unsupported_tokenizer(file):
        yield tokenizer_type
    if has_native_loader(file) and file.shards[1:]:
        yield f"{file.architecture} in several shards"


def iter_unverified_values(file: GgufFile) -> Iterator[str]:
    """Describe the values of known header keys that transformers would not follow."""
    architecture, get_value = file.architecture, file.get_hyperparameter
    for key in list_hyperparameters(file):
        marks_layer_types = (architecture, key) == ("lfm2", "attention.head_count_kv")
        if isinstance(get_value(key), list | bytes) and not marks_layer_types:
            yield f"one {key} for each layer"
    head_count = get_value("attention.head_count") or 1
    default_length = get_value("embedding_length", 0) // head_count
    key_length = get_value("attention.key_length", default_length)
    if get_value("attention.value_length", default_length) != key_length:
        yield "keys and values of different lengths"
    is_partial = get_value("rope.dimension_count", key_length) != key_length
    if is_partial and architecture != "phi3":
        yield "RoPE on a part of each head"
    scaling_type = get_value("rope.scaling.type", "none")
    if scaling_type not in ("none", "linear", "yarn"):
        yield f"the RoPE scaling type {scaling_type}"
    has_factors = "rope_factors_long.weight" in file.tensors_by_name
    if get_value("rope.scaling.attn_factor", 1) != 1 and not has_factors:
        yield "rope.scaling.attn_factor without RoPE factors"
    has_scaling = get_value("rope.scaling.factor", 1) != 1
    if has_scaling and "rope_freqs.weight" in file.tensors_by_name:
        yield "rope.scaling.factor together with RoPE factors"
    if architecture == "gemma3" and not get_value("attention.sliding_window"):
        yield "gemma3 without a sliding window"
