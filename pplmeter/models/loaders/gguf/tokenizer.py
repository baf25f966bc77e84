"""Rebuild the tokenizer in a GGUF, so that it gives the same ids as llama.cpp.

The file contains the tokens and merges, but only the name of the pre-tokenizer. Each
name in PRE_TYPES is compared with llama.cpp by a test, and any other is rejected.
"""

from functools import lru_cache
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
)
from transformers.integrations.gguf import gguf_tokenizer_mapping

from pplmeter.errors import format_option
from pplmeter.models.loaders.gguf.reader import GgufFile
from pplmeter.models.loaders.gguf.vocabulary import (
    SPACE_MARKER,
    TokenizerHeader,
    Vocabulary,
    read_tokenizer_header,
)

GPT2_PRE_TYPES = "gpt-2 phi-2 mpt olmo jais trillion granite-docling".split()
# These isolate every digit, and then split as GPT-2 does.
DIGIT_PRE_TYPES = (
    "smollm starcoder refact command-r codeshell exaone minerva-7b".split()
)
# These skip the merges for a word in the vocabulary, and add a BOS by default.
LLAMA3_PRE_TYPES = (
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 pixtral midm-2.0 lfm2".split()
)
PATTERN_PRE_TYPES = "qwen2 deepseek-r1-qwen megrez qwen35 dbrx smaug-bpe".split()
PRE_TYPES = GPT2_PRE_TYPES + DIGIT_PRE_TYPES + LLAMA3_PRE_TYPES + PATTERN_PRE_TYPES
# In a model named Phi-3, all other added tokens consume the whitespace after them.
PHI3_UNSTRIPPED_TOKENS = "<unk>", "<s>", "<|endoftext|>"


def find_unsupported_tokenizer(file: GgufFile) -> str | None:
    """Describe the tokenizer type of `file`, unless it can be rebuilt or is absent."""
    model = file.get_value("tokenizer.ggml.model")
    if model == "gpt2":
        pre_type = file.get_value("tokenizer.ggml.pre") or "default"
        return None if pre_type in PRE_TYPES else f"the pre-tokenizer type {pre_type}"
    is_absent = "tokenizer.ggml.tokens" not in file.fields
    return None if model == "llama" or is_absent else f"the tokenizer type {model}"


def load_gguf_tokenizer(file: GgufFile) -> Any:
    """Return the tokenizer in `file`. The types of one model share one instance."""
    if tokenizer_type := find_unsupported_tokenizer(file):
        raise ValueError(
            f"only llama.cpp implements {tokenizer_type}; specify the original "
            f"model's tokenizer with {format_option('tokenizer')}"
        )
    return build_tokenizer(read_tokenizer_header(file))


@lru_cache(maxsize=4)
def build_tokenizer(header: TokenizerHeader) -> Any:
    vocabulary = Vocabulary(header)
    fields = vocabulary.fields
    if fields["model"] == "gpt2":
        backend = build_byte_level_bpe(vocabulary)
        adds_bos = fields["pre"] in LLAMA3_PRE_TYPES
    else:
        backend, adds_bos = build_sentencepiece(vocabulary), True
    backend.add_tokens(
        [
            AddedToken(
                token,
                normalized=token_id in vocabulary.space_run_ids,
                special=token_type != TokenType.USER_DEFINED,
                rstrip=header.is_phi3 and token not in PHI3_UNSTRIPPED_TOKENS,
            )
            for token_id, (token, token_type) in vocabulary.list_added_tokens().items()
        ]
    )
    added_tokens = backend.get_added_tokens_decoder()
    special_tokens = {
        f"{name}_token": added_tokens.get(token_id, backend.id_to_token(token_id))
        for name, token_id in vocabulary.special_ids.items()
    }
    adds_bos = fields.get("add_bos_token", adds_bos) and "bos_token" in special_tokens
    templates = {"default": header.chat_template, "tool_use": header.tool_template}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=templates if all(templates.values()) else header.chat_template,
        add_bos_token=adds_bos,
        **special_tokens,
    )


def build_byte_level_bpe(vocabulary: Vocabulary) -> Tokenizer:
    pre_type = vocabulary.fields["pre"]
    steps: list[Any] = []
    if pattern := gguf_tokenizer_mapping.GGUF_PRE_TOKENIZER_SPLITS.get(pre_type):
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated")]
    elif pre_type in DIGIT_PRE_TYPES:
        steps = [pre_tokenizers.Digits(individual_digits=True)]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    merges = [tuple(merge.split(" ")) for merge in vocabulary.fields.get("merges", ())]
    ignores_merges = pre_type in LLAMA3_PRE_TYPES
    backend = Tokenizer(
        models.BPE(vocabulary.token_ids, merges, ignore_merges=ignores_merges)
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, byte_level])
    backend.decoder = decoders.ByteLevel()
    return backend


def build_sentencepiece(vocabulary: Vocabulary) -> Tokenizer:
    """Merge the adjacent pair whose concatenation has the highest score, repeatedly.

    Among equal scores llama.cpp takes the leftmost pair. That extends one token as far
    as possible, so here the longer left part comes first.
    """
    token_ids = vocabulary.token_ids
    scores = vocabulary.fields.get("scores") or [0.0] * len(vocabulary.tokens)
    ranked_merges = sorted(
        (-scores[token_id], -split, token[:split], token[split:])
        for token, token_id in token_ids.items()
        for split in range(1, len(token))
        if token[:split] in token_ids and token[split:] in token_ids
    )
    merges = [(left, right) for _, _, left, right in ranked_merges]
    unknown_id = vocabulary.special_ids.get("unk")
    unknown_token = None if unknown_id is None else vocabulary.tokens[unknown_id]
    backend = Tokenizer(
        models.BPE(token_ids, merges, unk_token=unknown_token, byte_fallback=True)
    )
    normalizer_steps: list[Any] = [normalizers.Replace(" ", SPACE_MARKER)]
    decoder_steps: list[Any] = [
        decoders.Replace(SPACE_MARKER, " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    if vocabulary.fields.get("add_space_prefix", True):  # also after each added token
        normalizer_steps.append(normalizers.Prepend(SPACE_MARKER))
        decoder_steps.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(normalizer_steps)
    backend.decoder = decoders.Sequence(decoder_steps)
    return backend
