"""Load a tokenizer, and cache it for as long as its files are unchanged."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import transformers

from pplmeter.errors import PplmeterError, format_option
from pplmeter.models.file_fingerprint import FileStat
from pplmeter.models.model_spec import parse_model_spec
from pplmeter.models.packages import check_packages_installed
from pplmeter.models.remote_code import wrap_open_errors
from pplmeter.models.repository import ModelRepository, resolve_repository
lazy from pplmeter.models.loaders.gguf.reader import GgufFile, find_shards
lazy from pplmeter.models.loaders.gguf.tokenizer import load_gguf_tokenizer

Tokenizer = Any  # a transformers.PreTrainedTokenizerBase
WEIGHT_SUFFIXES = ".safetensors .bin .gguf .pt .pth .onnx .h5 .msgpack".split()
TOKENIZER_FILENAME = re.compile(r"token|vocab|tekken|\.model$")
OPTIONAL_FILENAMES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
VOCABULARY_FILENAMES = "tokenizer.json", "tokenizer.model", "vocab.json"


def resolve_tokenizer(tokenizer: Any, trust_remote_code: bool) -> Tokenizer | None:
    """Return the caller's `tokenizer`: an object, a processor, a name or None."""
    if not isinstance(tokenizer, str | os.PathLike):
        if tokenizer is None or hasattr(tokenizer, "all_special_ids"):
            return tokenizer
        if hasattr(tokenizer, "tokenizer"):  # the processor of an image-text model
            return tokenizer.tokenizer
        raise PplmeterError(
            "`tokenizer` must be a name or a transformers tokenizer; "
            f"got {type(tokenizer).__name__}"
        )
    name = os.fspath(tokenizer)
    spec = parse_model_spec(name)
    if spec.gguf is None:
        return load_tokenizer(resolve_repository(spec), trust_remote_code)
    check_packages_installed(name, "gguf")
    with wrap_open_errors(name):
        shards = find_shards(resolve_repository(spec), spec.gguf)
        return load_gguf_tokenizer(GgufFile(shards))


def load_tokenizer(repository: ModelRepository, trust_remote_code: bool) -> Tokenizer:
    """Return the tokenizer in `repository`, from the cache if no file has changed."""
    with wrap_open_errors(f"the tokenizer of {repository.path}"):
        if repository.revision:
            return read_tokenizer(repository, trust_remote_code, frozenset())
        directory = Path(repository.path).resolve()
        paths = [*directory.glob("*"), *directory.glob("additional_chat_templates/*")]
        paths = [p for p in paths if p.suffix not in WEIGHT_SUFFIXES and p.is_file()]
        if not any(TOKENIZER_FILENAME.search(path.name) for path in paths):
            raise_missing_files()
        stats = frozenset(map(FileStat.from_path, paths))
        return read_tokenizer(ModelRepository(str(directory)), trust_remote_code, stats)


def download_tokenizer_files(repository: ModelRepository) -> None:
    """Download the files that transformers would skip silently during an outage."""
    for filename in OPTIONAL_FILENAMES:
        repository.find_file(filename)
    any(map(repository.find_file, VOCABULARY_FILENAMES))


@lru_cache(maxsize=8)
def read_tokenizer(
    repository: ModelRepository, trust_remote_code: bool, stats: frozenset[FileStat]
) -> Tokenizer:
    """Read the tokenizer in `repository`. `stats` is only part of the cache key."""
    if repository.revision:
        download_tokenizer_files(repository)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        **repository.from_pretrained_kwargs, trust_remote_code=trust_remote_code
    )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise_missing_files()
    tokenizer.init_kwargs["revision"] = repository.revision  # for prefix_tokens.py
    return tokenizer


def raise_missing_files() -> NoReturn:
    raise ValueError(
        f"its files are missing; specify another with {format_option('tokenizer')}"
    )
