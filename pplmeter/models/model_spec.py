"""Parse a model spec: PATH or OWNER/REPO[/FILE.gguf][@REVISION], then [:SUFFIX]."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from pplmeter.errors import PplmeterError
from pplmeter.options import DTYPES

QUANTIZERS = ("int8", "nf4")
LLAMA_CPP_SUFFIX = "llama.cpp"  # the llama.cpp backend removes it, with its options
GGUF_TYPE = re.compile(r"(UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*)", re.IGNORECASE)


class ModelNotFoundError(PplmeterError):
    """No model has this name, locally or on the Hub."""


class ModelSpec(NamedTuple):
    path: str  # a directory, or a Hub repository id
    revision: str | None  # None for a directory
    gguf: str | None = None  # a file in `path`, or a type such as Q4_K_M
    suffix: str | None = None  # one of QUANTIZERS or DTYPES


def is_gguf_filename(filename: str) -> bool:
    return filename.lower().endswith(".gguf")


def parse_model_spec(name: str) -> ModelSpec:
    """Split `name` into its parts. An existing path takes precedence over a Hub id."""
    path, suffix = os.path.expanduser(name), None
    if (last_suffix := get_suffix(path)) in QUANTIZERS + DTYPES:
        path, suffix = path.rpartition(":")[0], last_suffix
    if gguf := get_suffix(path):
        if not (is_gguf_filename(gguf) or GGUF_TYPE.fullmatch(gguf)):
            raise PplmeterError(
                f"{name}: the suffix must be one of {', '.join(QUANTIZERS + DTYPES)}, "
                f"{LLAMA_CPP_SUFFIX} or a GGUF type such as Q4_K_M; got {gguf}"
            )
        path = path.rpartition(":")[0]
    if os.path.isdir(path):
        return ModelSpec(path, None, gguf, suffix)
    if os.path.exists(path):
        with open(path, "rb") as file:  # Ollama's files have no extension
            if gguf or file.read(4) != b"GGUF":
                raise PplmeterError(
                    f"{path}: a model must be a directory, a Hub id or a GGUF file, "
                    "and this file is none of them"
                )
        return ModelSpec(str(Path(path).parent), None, Path(path).name, suffix)
    repo_id, _, revision = path.partition("@")
    parts = repo_id.split("/")
    if is_gguf_filename(repo_id):
        if len(parts) < 3 or is_local_path(path) or os.path.isdir(parts[0]):
            raise ModelNotFoundError(f"there is no file {path}")
        repo_id, gguf = "/".join(parts[:2]), "/".join(parts[2:])
    elif len(parts) > 2 or is_local_path(path):
        raise ModelNotFoundError(f"there is no directory {path}")
    return ModelSpec(repo_id, revision or "main", gguf, suffix)


def get_suffix(name: str) -> str | None:
    """Return what follows the last colon of `name`, unless the colon is in a path."""
    _, colon, suffix = name.rpartition(":")
    is_path = os.path.exists(name) or "/" in suffix or "\\" in suffix
    return suffix if colon and suffix and not is_path else None


def is_local_path(path: str) -> bool:
    """Return whether `path` cannot be a Hub id, so that no request is needed."""
    return os.path.isabs(path) or path.startswith(".") or "\\" in path
