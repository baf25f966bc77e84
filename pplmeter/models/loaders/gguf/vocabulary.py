"""The tokens in a GGUF header, for the rebuilt tokenizer and for llama.cpp's own."""

import re
from typing import Any, NamedTuple

from gguf import TokenType

from pplmeter.compat.gguf import parse_array
from pplmeter.errors import format_option
from pplmeter.models.loaders.gguf.reader import GgufFile

KEY_PREFIX = "tokenizer.ggml."
SPACE_MARKER = "▁"  # how SentencePiece writes a space
SPECIAL_TOKEN_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
SENTENCEPIECE_DEFAULT_IDS = {"unk": 0, "bos": 1, "eos": 2}  # llama.cpp's
ADDED_TOKEN_TYPES = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN
# llama.cpp makes these control tokens whatever their type, such as Qwen2's </s>.
END_TOKENS = frozenset(
    """</s> <eos> <|end|> <|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|>
    <end_of_turn>""".split()
)


class TokenizerHeader(NamedTuple):
    """All that determines a file's tokenizer, in a form that can be a cache key."""

    fields: tuple[tuple[str, Any], ...]  # without KEY_PREFIX; long arrays are unparsed
    chat_template: str | None
    tool_template: str | None  # replaces it for a chat with tools
    is_phi3: bool  # llama.cpp decides this by general.name


def read_tokenizer_header(file: GgufFile) -> TokenizerHeader:
    if f"{KEY_PREFIX}tokens" not in file.fields:
        raise ValueError(
            f"it contains no tokenizer; specify one with {format_option('tokenizer')}"
        )
    fields = []
    for key in sorted(key for key in file.fields if key.startswith(KEY_PREFIX)):
        value, name = file.get_value(key), key.removeprefix(KEY_PREFIX)
        fields.append((name, tuple(value) if isinstance(value, list) else value))
    is_phi3 = re.search("(?i)phi-?3", file.get_value("general.name", "")) is not None
    chat_template = file.get_value("tokenizer.chat_template")
    tool_template = file.get_value("tokenizer.chat_template.tool_use")
    return TokenizerHeader(tuple(fields), chat_template, tool_template, is_phi3)


class Vocabulary:
    """The parsed `header`, with its tokens written as the original tokenizer's are."""

    def __init__(self, header: TokenizerHeader) -> None:
        self.fields: dict[str, Any] = {
            key: parse_array(value) if isinstance(value, bytes) else value
            for key, value in header.fields
        }
        tokens: list[str] = list(self.fields["tokens"])
        while re.fullmatch(r"\[PAD\d+\]", tokens[-1]):  # they only pad the embedding
            tokens.pop()
        is_sentencepiece = self.fields["model"] == "llama"
        self.space_run_ids: set[int] = set()
        if is_sentencepiece and not self.fields.get("add_space_prefix", True):
            # The converter writes Gemma's runs of SPACE_MARKER as spaces.
            for token_id, token in enumerate(tokens):
                if not token.strip(" ") and SPACE_MARKER * len(token) not in tokens:
                    tokens[token_id] = SPACE_MARKER * len(token)
                    self.space_run_ids.add(token_id)
        self.tokens = tokens
        self.token_ids = {token: index for index, token in enumerate(tokens)}
        default_ids = SENTENCEPIECE_DEFAULT_IDS if is_sentencepiece else {}
        self.special_ids: dict[str, int] = {}  # by the keys of SPECIAL_TOKEN_KEYS
        for name, key in SPECIAL_TOKEN_KEYS.items():
            token_id = self.fields.get(f"{key}_token_id", default_ids.get(name, -1))
            if 0 <= token_id < len(tokens):
                self.special_ids[name] = token_id

    def list_added_tokens(self) -> dict[int, tuple[str, int]]:
        """Return the text and type of each token that is matched whole, by its id."""
        typed_tokens = zip(self.tokens, self.fields.get("token_type", ()), strict=False)
        return {
            token_id: (token, TokenType.CONTROL if token in END_TOKENS else token_type)
            for token_id, (token, token_type) in enumerate(typed_tokens)
            if token_type in ADDED_TOKEN_TYPES or token in END_TOKENS
        }
