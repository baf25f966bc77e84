"""The special tokens that precede a document: usually one BOS, or none.

The tokenizer would add a BOS to the first window only, and might add an EOS that is not
in the text. So text is encoded without special tokens, and the protocol adds these.
"""

import json
import os
from pathlib import Path

lazy from huggingface_hub import try_to_load_from_cache
lazy from jinja2 import TemplateError

from pplmeter.data.tokenization.encoder import Tokenizer
from pplmeter.errors import PplmeterError, format_option, wrap_errors
from pplmeter.options import Options

Prefix = tuple[int, ...]


def probe_added_prefix(tokenizer: Tokenizer) -> Prefix:
    """Return what `tokenizer` prepends to a text. GPT-2 has a BOS, and adds none."""
    text_ids = tokenizer("a", add_special_tokens=False)["input_ids"]
    all_ids = tokenizer("a")["input_ids"]
    if not text_ids:  # the letter is dropped, so only special tokens remain
        return tuple(all_ids[:1]) if all_ids[:1] == [tokenizer.bos_token_id] else ()
    for start in range(len(all_ids)):
        if all_ids[start : start + len(text_ids)] == text_ids:
            return tuple(all_ids[:start])
    return ()


def is_bos_in_config(tokenizer: Tokenizer) -> bool:
    """Return the `add_bos_token` in the tokenizer_config.json of `tokenizer`.

    transformers discards that key if there is a tokenizer.json, so the file is reread.
    """
    init_kwargs, name = tokenizer.init_kwargs, str(tokenizer.name_or_path)
    if "add_bos_token" in init_kwargs or not name:
        return init_kwargs.get("add_bos_token") is True
    file_name = "tokenizer_config.json"
    path: object = os.path.join(name, file_name)
    if not os.path.exists(name):
        try:
            revision = init_kwargs.get("revision")
            path = try_to_load_from_cache(name, file_name, revision=revision)
        except ValueError:  # `name` is a deleted directory, not a Hub id
            return False
    if not (isinstance(path, str) and os.path.isfile(path)):
        return False
    with wrap_errors(f"cannot read {path}"):
        return json.loads(Path(path).read_bytes()).get("add_bos_token") is True


def is_bos_in_template(tokenizer: Tokenizer) -> bool:
    """Return whether the chat template of `tokenizer` starts with `bos_token`.

    The variable counts, not its text: SmolLM2's turn marker happens to equal its BOS.
    """
    if "bos_token" not in str(getattr(tokenizer, "chat_template", None)):
        return False
    chat = [{"role": "user", "content": "a"}]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, bos_token="\0")
    except TemplateError, TypeError, ValueError:  # plain text needs no valid template
        return False
    return bool(text.lstrip().startswith("\0"))


def get_bos_prefix(tokenizer: Tokenizer, options: Options) -> Prefix:
    """Return what `tokenizer` prepends, else the BOS if `options` or its model ask."""
    added_prefix, bos_id = probe_added_prefix(tokenizer), tokenizer.bos_token_id
    if options.bos == "always" and not added_prefix and bos_id is None:
        raise PplmeterError(
            f"{format_option('bos', 'always')} needs a BOS token; this tokenizer "
            "has none"
        )
    if added_prefix or bos_id is None:
        return added_prefix
    is_inferred = options.protocol_config.infers_bos and (
        is_bos_in_config(tokenizer) or is_bos_in_template(tokenizer)
    )
    return (bos_id,) if options.bos == "always" or is_inferred else ()


def get_start_token(tokenizer: Tokenizer, options: Options) -> Prefix:
    """Return the token on which lm-eval conditions a document's first token, or ()."""
    if not options.protocol_config.has_start_token:
        return ()
    for token_id in tokenizer.bos_token_id, tokenizer.eos_token_id:
        if token_id is not None:
            return (token_id,)
    raise PplmeterError(
        f"{format_option('protocol', options.protocol)} needs a BOS or EOS token; this "
        "tokenizer has neither"
    )
