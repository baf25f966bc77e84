"""Tiny models and tokenizers that can be written as GGUF, and llama.cpp's programs."""

import json
import math
import re
import shutil
import subprocess
from functools import cache

import gguf
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from helpers import tiny_models

PROSE = (
    "The river rose 12 metres in 1931,  1954 and\n\n2020; it's the town's worst flood. "
    "강물이 불어났다. 川があふれた。 Prices fell by 3.75%, then (slowly) recovered!\n"
)
TEXT = "".join(f"{PROSE[offset:]}{PROSE[:offset]}" for offset in range(0, 45, 9))
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 2}
ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"moe_intermediate_size": 32}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
# The model type and the config overrides of each variant.
MODEL_VARIANTS = {
    "llama": ("llama", {"head_dim": 16}),
    "llama, tied, wide heads": ("llama", {"head_dim": 32, "tie_word_embeddings": True}),
    "llama, yarn, biases": (
        "llama",
        {"rope_parameters": ROPE | {"rope_type": "yarn"}, "attention_bias": True},
    ),
    "llama 3": (
        "llama",
        {
            "rope_parameters": ROPE
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
    ),
    "llama, linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    ),
    "qwen2, yarn": ("qwen2", {"rope_parameters": ROPE | {"rope_type": "yarn"}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3, yarn": ("qwen3", {"rope_parameters": ROPE | {"rope_type": "yarn"}}),
    "qwen2moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 96}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("gemma2", GEMMA | {"final_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "num_hidden_layers": 6,
            "rope_parameters": {
                "full_attention": {
                    "rope_type": "linear",
                    "rope_theta": 1e6,
                    "factor": 8.0,
                },
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            },
        },
    ),
    "phi3": (
        "phi3",
        {
            "original_max_position_embeddings": 32,
            "sliding_window": 128,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0] * 6,
                "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 6.0],
            },
        },
    ),
    "lfm2": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "gpt2": ("gpt2", {"n_embd": 64, "n_inner": 96}),
    "gpt2, untied": ("gpt2", {"n_embd": 64, "tie_word_embeddings": False}),
}


def make_model_variant(variant, **extra_overrides):
    model_type, overrides = MODEL_VARIANTS[variant]
    shape = {} if model_type == "gpt2" else SHAPE
    config = {"vocab_size": 352} | shape | overrides | extra_overrides
    model = tiny_models.make_model(model_type, **config)
    for weight in model.parameters():  # norms are initialized to 1, and biases to 0
        if weight.dim() == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


@cache
def train_bpe_tokenizer(pre_type="gpt-2"):
    """Return a byte-level BPE that splits text as llama.cpp's `pre_type` does."""
    is_llama3 = pre_type == "llama-bpe"
    splitters = {
        "smollm": [pre_tokenizers.Digits(individual_digits=True)],
        "llama-bpe": [pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated")],
    }
    byte_level = pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=not is_llama3
    )
    backend = Tokenizer(models.BPE(ignore_merges=is_llama3))
    steps = [*splitters.get(pre_type, []), byte_level]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = decoders.ByteLevel()
    pad, bos, eos = "<pad>", "<｜begin▁of▁text｜>", "</s>"
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=[pad, bos, eos],
        initial_alphabet=byte_level.alphabet(),
    )
    backend.train_from_iterator([PROSE, "  \n\n  \n\n"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, add_bos_token=is_llama3
    )


def compute_expected_loss(model, tokenizer=None):
    """Return the loss of TEXT under `model`, with window 64 and stride 32."""
    token_ids = (tokenizer or train_bpe_tokenizer())(TEXT).input_ids
    losses = tiny_models.compute_sliding_losses(model, token_ids, 64, 32)
    return pytest.approx(sum(losses) / len(losses), rel=2e-5)


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"no {program} on PATH")


def run_program(*command):
    """Run `command`, and return its stdout followed by its stderr."""
    process = subprocess.run([*map(str, command)], capture_output=True, check=True)
    return (process.stdout + process.stderr).decode(errors="replace")


def run_llama_perplexity(path, *flags, text=TEXT, window=64):
    """Return llama-perplexity's loss for the GGUF `path` on `text`, at `window`."""
    (text_path := path.with_suffix(".txt")).write_text(text.strip(), encoding="utf-8")
    sizes = f"-c {window} -b {window}"
    flags = *f"{sizes} -t 1 -ngl 0 --no-escape --no-warmup".split(), *flags
    command = "llama-perplexity", "-m", path, "-f", text_path, *flags
    # After so short a run, it may exit before its logging thread prints the estimate.
    logs = (run_program(*command) for _ in range(30))
    matches = (re.search(r"Final estimate: PPL = ([\d.]+)", log) for log in logs)
    return math.log(float(next(filter(None, matches))[1]))


def run_llama_tokenize(path, text):
    """Return llama-tokenize's ids for `text` with the GGUF `path`, BOS included."""
    (text_path := path.with_suffix(".txt")).write_bytes(text.encode())
    flags = "--ids", "--log-disable", "--no-escape"
    log = run_program("llama-tokenize", "-m", path, "-f", text_path, *flags)
    return json.loads(re.search(r"^\[[\d, ]*\]", log, re.MULTILINE)[0])


def rewrite_gguf(source, path, architecture=None, keys=None, tensors=None):
    """Copy the F32 GGUF `source` to `path`, as `architecture` if one is given.

    `keys` and `tensors` are added by name, and a value of None deletes one. In a key,
    {arch} stands for the architecture.
    """
    reader = gguf.GGUFReader(source)
    original = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, architecture or original)
    values = {
        re.sub(rf"^{original}\.", "{arch}.", key): field.contents()
        for key, field in reader.fields.items()
        if not key.startswith(("GGUF.", "general.architecture"))
    }
    add_by_type = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in (values | (keys or {})).items():
        if value is not None:
            add_by_type[type(value)](key.format(arch=writer.arch), value)
    arrays = {tensor.name: tensor.data for tensor in reader.tensors}
    for name, array in (arrays | (tensors or {})).items():
        if array is not None:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@cache
def make_sentencepiece_tokenizer():
    pieces = ["▁", *"abcdefghijklmnopqrstuvwxyz", "th", "the", "▁the", "er", "▁r", "in"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *pieces]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("e", "r"), ("▁", "r"), ("i", "n")]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.LlamaTokenizer(vocabulary, merges, add_bos_token=True)
