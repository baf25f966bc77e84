"""llama.cpp's tokenizer, with the part of transformers' interface that data/ uses."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from transformers.utils.chat_template_utils import render_jinja_template

from pplmeter.backends.llama_cpp.installation import Installation
from pplmeter.backends.llama_cpp.server import LlamaServer
from pplmeter.backends.llama_cpp.tokenizer_server import TokenizerServer
from pplmeter.core.distributions import Array
from pplmeter.data.tokenization.encoder import find_character_offsets
from pplmeter.errors import format_option, wrap_errors
from pplmeter.models.loaders.gguf.reader import GgufFile
from pplmeter.models.loaders.gguf.vocabulary import (
    TokenizerHeader,
    Vocabulary,
    read_tokenizer_header,
)

PROBE_TEXT = " It's  12,345 (or 6).\n\n\tNAÏVE"
PROBE_ADDED_TOKEN_COUNT = 64
SEARCH_BYTES = 32  # of text that one unknown or normalized token may stand for

live_tokenizers: weakref.WeakValueDictionary[object, LlamaCppTokenizer] = (
    weakref.WeakValueDictionary()
)


class LlamaCppTokenizer:
    """The tokenizer in `file`, whose `header` it has, as `installation` runs it."""

    name_or_path = ""  # it has no tokenizer_config.json

    def __init__(
        self, installation: Installation, file: GgufFile, header: TokenizerHeader
    ) -> None:
        vocabulary = Vocabulary(header)
        self.init_kwargs: dict[str, Any] = {}
        self.token_ids = vocabulary.token_ids
        self.added_tokens_decoder = {
            token_id: token
            for token_id, (token, _) in vocabulary.list_added_tokens().items()
        }
        special_ids = vocabulary.special_ids
        self.special_tokens_map = {
            f"{name}_token": vocabulary.tokens[token_id]
            for name, token_id in special_ids.items()
        }
        self.bos_token_id = special_ids.get("bos")
        self.eos_token_id = special_ids.get("eos")
        self.unk_token_id = special_ids.get("unk")
        self.bos_token = self.special_tokens_map.get("bos_token")
        self.eos_token = self.special_tokens_map.get("eos_token")
        self.unk_token = self.special_tokens_map.get("unk_token")
        self.chat_template = header.chat_template
        self.tool_template = header.tool_template
        self.pieces: dict[int, bytes] = {}  # of each id that has been returned
        token_count = len(vocabulary.fields["tokens"])
        self.server = TokenizerServer(installation, file, token_count)
        weakref.finalize(self, self.server.stop)
        added_tokens = [*self.added_tokens_decoder.values()][:PROBE_ADDED_TOKEN_COUNT]
        self.probe_text = "\n a ".join([*added_tokens, PROBE_TEXT])
        (self.probe_ids,) = self.server.tokenize_texts(
            [self.probe_text], add_special=True
        )

    def __call__(
        self,
        text: str | list[str],
        add_special_tokens: bool = True,
        split_special_tokens: bool = False,
        **_: object,
    ) -> dict[str, Any]:
        """Return the "input_ids" of `text`, or a list of them for a list of texts."""
        texts = [text] if isinstance(text, str) else text
        ids = self.encode_texts(texts, add_special_tokens, not split_special_tokens)
        return {"input_ids": ids[0] if isinstance(text, str) else ids}

    def encode_texts(
        self, texts: list[str], adds_special_tokens: bool, parses_special_tokens: bool
    ) -> list[list[int]]:
        with wrap_errors("llama.cpp's tokenizer failed"):
            results = self.server.tokenize_texts(
                texts,
                add_special=adds_special_tokens,
                parse_special=parses_special_tokens,
                with_pieces=True,
            )
        for token in [*tokens for tokens in results]:
            piece = token["piece"]  # a list of bytes if it is not valid UTF-8
            is_text = isinstance(piece, str)
            self.pieces[token["id"]] = piece.encode() if is_text else bytes(piece)
        return [[token["id"] for token in tokens] for tokens in results]

    def encode_token_tables(
        self, texts: list[str], parses_special_tokens: bool
    ) -> list[Array]:
        """Return a token table of shape (token_count, 3) for each of `texts`.

        The columns are those of data/tokenization/encoder.py, and the byte offsets
        refer to the concatenation of `texts`.
        """
        tables, text_start = [], 0
        encoded = self.encode_texts(texts, False, parses_special_tokens)
        for text, ids in zip(texts, encoded, strict=True):
            data = text.encode()
            ends = find_piece_ends(data, [self.pieces[token_id] for token_id in ids])
            boundaries = find_character_offsets(data + b".")
            first_bytes = np.append(0, ends)[:-1]
            starts = boundaries[np.searchsorted(boundaries, first_bytes, "right") - 1]
            columns = np.array(ids, np.int64), starts + text_start, ends + text_start
            tables.append(np.stack(columns, axis=1))
            text_start += len(data)
        return tables

    def decode(self, token_ids: Sequence[int], **_: object) -> str:
        """Return the text of `token_ids`, which this tokenizer must have returned."""
        data = b"".join(self.pieces[token_id] for token_id in token_ids)
        return data.decode(errors="replace")

    def get_vocab(self) -> dict[str, int]:
        return self.token_ids

    def get_chat_template(
        self, chat_template: str | None = None, tools: object = None
    ) -> str | None:
        """Return `chat_template`, or else the file's for a chat with `tools`."""
        tool_template = None if tools is None else self.tool_template
        return chat_template or tool_template or self.chat_template

    def apply_chat_template(
        self,
        conversation: list[Any],
        *,
        tokenize: Literal[False],
        chat_template: str | None = None,
        **variables: Any,
    ) -> str:
        """Render `conversation` with the template `variables`, as transformers does."""
        (text,), _ = render_jinja_template(
            [conversation],
            chat_template=self.get_chat_template(chat_template, variables.get("tools")),
            **self.special_tokens_map | variables,
        )
        return str(text)

    def check_server_agrees(self, model_server: LlamaServer) -> None:
        """Raise unless `model_server`, which has the whole file, gives the same ids."""
        body = {"content": self.probe_text, "add_special": True}
        if model_server.post_json("/tokenize", body)["tokens"] != self.probe_ids:
            raise ValueError(
                "llama.cpp tokenizes this architecture by rules of its own; specify "
                f"the original model's tokenizer with {format_option('tokenizer')}"
            )


def load_llama_cpp_tokenizer(
    installation: Installation, file: GgufFile
) -> LlamaCppTokenizer:
    """Return the tokenizer in `file`. The types of one model share one instance."""
    header = read_tokenizer_header(file)
    if (tokenizer := live_tokenizers.get((installation, header))) is None:
        tokenizer = LlamaCppTokenizer(installation, file, header)
        live_tokenizers[installation, header] = tokenizer
    return tokenizer


def find_piece_ends(data: bytes, pieces: list[bytes]) -> Array:
    """Return the offset in `data` at which each of `pieces` ends, of shape (pieces,).

    A tokenizer may insert a space, drop whitespace or replace a character. Text that
    no piece matches is assigned to the next piece that does.
    """
    ends, offset, unmatched_count = [], 0, 0
    for piece in pieces:
        if data.startswith(piece, offset):
            offset, unmatched_count = offset + len(piece), 0
        elif piece.startswith(b" ") and data.startswith(piece[1:], offset):
            offset += len(piece) - 1
        else:
            content, search_start = piece.lstrip(b" "), offset
            while data[search_start : search_start + 1].isspace():
                search_start += 1
            search_stop = search_start + SEARCH_BYTES * (unmatched_count + 1)
            start = data.find(content, offset, search_stop + len(content))
            if content and start >= 0:
                offset, unmatched_count = start + len(content), 0
            else:
                unmatched_count += 1
        ends.append(offset)
    return np.array(ends, np.int64)
