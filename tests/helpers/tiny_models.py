"""Tiny random models, their tokenizers, and an oracle independent of pplmeter."""

import copy
import platform
import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

VOCAB_SIZE = 3150  # more than one tile of the LM head
BOS, EOS = 1, 2
SMALL = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCAB_SIZE),
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["embedding_size", "attention_hidden_size", "lru_width"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "decoder_ffn_dim", "dff"], 48),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "decoder_layers", "encoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group"], 1),
    **dict.fromkeys(["head_dim", "qk_rope_head_dim", "qk_nope_head_dim"], 8),
    **dict.fromkeys(["v_head_dim", "kv_lora_rank", "q_lora_rank"], 8),
    **dict.fromkeys(["max_position_embeddings", "n_positions", "max_seq_len"], 128),
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "rotary_dim": 4,
    "initializer_range": 0.2,  # so that losses are uneven, and context matters
    "pad_token_id": 0,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def make_config(model_type, **overrides):
    """Return the config of `model_type`, with each size in SMALL that it has."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    defaults = config_class().to_dict()
    sizes = {config_class.attribute_map.get(key, key): SMALL[key] for key in SMALL}
    sizes = {key: value for key, value in sizes.items() if key in defaults}
    return config_class(**sizes | overrides)


def make_model(model_type="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    config = make_config(model_type, **overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def make_tokenizer(template=None, swap=(), **settings):
    """Return a tokenizer in which the word w7 is id 7.

    A `template` such as "<s> $A" adds special tokens. `swap` is two ids to exchange.
    """
    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, VOCAB_SIZE))]
    if swap:
        first, second = swap
        words[first], words[second] = words[second], words[first]
    vocabulary = {word: token_id for token_id, word in enumerate(words)}
    backend = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        backend.post_processor = processors.TemplateProcessing(
            single=template, special_tokens=[("<s>", BOS), ("</s>", EOS)]
        )
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, **special_tokens | settings
    )


def make_byte_tokenizer():
    """Return a tokenizer with one token for each byte of UTF-8."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    return transformers.GPT2Tokenizer(
        vocab={piece: i for i, piece in enumerate(alphabet)}, merges=[]
    )


def make_token_ids(count, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=count)


def make_text(token_ids):
    """Return the text that make_tokenizer() encodes as `token_ids`."""
    return " ".join({BOS: "<s>", EOS: "</s>"}.get(i, f"w{i}") for i in token_ids)


def compute_log_probs(model, token_ids):
    """Return float64 log-probabilities of shape (len(`token_ids`), vocabulary)."""
    device = "cuda" if model.device.type == "cuda" else "cpu"
    input_ids = torch.tensor([token_ids], device=device)
    with torch.no_grad():
        logits = model(input_ids=input_ids, use_cache=False).logits[0]
    return logits.cpu().double().log_softmax(-1)


def compute_row_losses(model, token_ids):
    """Return the loss of each of `token_ids` but the first, from one forward pass."""
    log_probs = compute_log_probs(model, token_ids)
    return [-log_probs[i - 1, token_ids[i]].item() for i in range(1, len(token_ids))]


def compute_sliding_losses(model, token_ids, window, stride):
    """Return the loss of each of `token_ids` in the first window that predicts it."""
    losses = {}
    for start in range(0, len(token_ids), stride):
        window_losses = compute_row_losses(model, token_ids[start : start + window])
        for position, loss in enumerate(window_losses, start + 1):
            losses.setdefault(position, loss)
        if start + window >= len(token_ids):
            break
    return list(losses.values())


def add_noise(model, amount=0.03):
    """Return a copy of `model` with noise of standard deviation `amount` added."""
    noisy_model = copy.deepcopy(model)
    torch.manual_seed(1)
    for weight in noisy_model.parameters():
        weight.data += amount * torch.randn_like(weight)
    return noisy_model


requires_x86 = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="only Linux on x86 has every optional kernel",
)
