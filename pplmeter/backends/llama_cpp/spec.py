"""Parse MODEL:llama.cpp[,KEY[=VALUE]...], whose keys are llama-server's options."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from pplmeter.errors import PplmeterError
from pplmeter.models.model_spec import LLAMA_CPP_SUFFIX

ServerOptions = Mapping[str, str | None]  # by long name; None for an option's bare flag

SPEC = re.compile(rf"(.+?):{re.escape(LLAMA_CPP_SUFFIX)}(?:,(.*))?", re.DOTALL)
OPTION_NAME = re.compile(r"[a-z][a-z0-9.-]*")
# A comma before a digit or a capital continues a list: tensor-split=3,1.
OPTION_SEPARATOR = re.compile(r",(?![\dA-Z])")
# Why each pattern of option names is rejected. "no-" may precede any of them.
RESERVED_OPTIONS = {
    "pplmeter keeps the server private, on loopback": (
        r"host|port|reuse-port|path|api-.*|ssl-.*|cors-.*|server-base|service-sock"
        r"|connect.*|allow-.*|tools.*|agent|.*mcp.*|(web)?ui.*|media-.*|rpc"
    ),
    "the result must describe the named GGUF file and no other": (
        r"model.*|hf-.*|docker-repo|mmproj.*|lora.*|control-vector.*|override-kv"
        r"|spec-.*|draft.*|.*-draft|.*-default|fim-.*|mtp|nextn|dflash|eagle3"
    ),
    "pplmeter sets it to get each window's hidden states": (
        r"pooling|embeddings?|embd-.*|rerank(ing)?|attention|parallel|u?batch-size"
        r"|cache-(prompt|ram|reuse|disk.*)|backend-sampling|sleep-idle-seconds"
    ),
    "pplmeter renders chats with the template in the file": r"chat-template.*|jinja",
    "pplmeter reads the server's log": r"log-.*|verbose|verbosity",
    "the server would exit": r"help|usage|version|list-devices|cache-list",
}


class LlamaCppSpec(NamedTuple):
    model: str  # as parse_model_spec() takes it
    options: ServerOptions


def has_llama_cpp_suffix(name: str) -> bool:
    return SPEC.fullmatch(name) is not None and not os.path.exists(name)


def parse_llama_cpp_spec(name: str) -> LlamaCppSpec:
    """Split `name`, which need not have the suffix, and validate its options."""
    match = SPEC.fullmatch(name)
    if match is None or not has_llama_cpp_suffix(name):
        return LlamaCppSpec(name, {})
    options: dict[str, str | None] = {}
    for item in [] if match[2] is None else OPTION_SEPARATOR.split(match[2]):
        key, separator, value = item.partition("=")
        key = key.replace("_", "-")  # as llama-server does
        if problem := find_option_problem(key, value if separator else None):
            raise PplmeterError(f"{name}: {problem}")
        if key in options:
            raise PplmeterError(f"{name}: the option {key} is given twice")
        options[key] = value or None
    return LlamaCppSpec(match[1], options)


def find_option_problem(key: str, value: str | None) -> str | None:
    """Return why the option `key` with `value` is rejected, or None if it is valid."""
    if not OPTION_NAME.fullmatch(key):
        return (
            "an option must be one of llama-server's long options without its leading "
            f"dashes, such as cache-type-k=q8_0; got {key!r}"
        )
    for reason, pattern in RESERVED_OPTIONS.items():
        if re.fullmatch(f"(no-)?({pattern})", key):
            return f"the option {key} cannot be set, because {reason}"
    # After an option that takes no value, "-x" would be read as another option.
    if value is not None and not re.match(r"[^-]|-\d", value):
        return f"the option {key} has the invalid value {value!r}"
    return None


def to_arguments(options: ServerOptions) -> list[str]:
    """Return `options` as llama-server's command-line arguments."""
    arguments = []
    for key, value in options.items():
        arguments += [f"--{key}"] if value is None else [f"--{key}", value]
    return arguments


def format_options(options: ServerOptions) -> str:
    """Return `options` as in a spec, sorted so that their order does not matter."""
    return ",".join(
        key if options[key] is None else f"{key}={options[key]}"
        for key in sorted(options)
    )
