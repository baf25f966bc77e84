"""Normalization of chat messages to one schema.

A normalized message has a standard `role` and a string `content`. It may also have
`reasoning_content`, `tool_calls`, and `weight` 0 if it is excluded from scoring. Other
keys are passed to the chat template unchanged.
"""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from pplmeter.data.tool_calls import parse_tool_calls
from pplmeter.errors import PplmeterError, wrap_errors

Message = dict[str, Any]  # open-ended, because a template may read any key
Chat = list[Message]
ROLES = {
    **{role: role for role in ("system", "developer", "function", "ipython")},
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "assistant"),  # content: the calls
    **dict.fromkeys(["tool", "observation", "tool_response"], "tool"),
}
CALL_KEYS = "tool_calls", "function_call"
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
TEXT_PART_TYPES = "text", "input_text", "output_text"
# The keys with which fine-tuning formats select turns, and the value that excludes one.
EXCLUDING_VALUES = {
    **dict.fromkeys(["weight", "loss_weight", "loss", "loss_scale", "loss_mask"], 0),
    **dict.fromkeys(["step_loss_mask", "train", "training", "trainable"], 0),
    "masked": 1,
}
UNSUPPORTED_KEYS = "train_detail", "training_detail", "mask", "audio"
SERIALIZED_CHAT = re.compile(
    r"""(\[\s*)?\{\s*["'](role|content|from|value)["']\s*:.*(?(1)\]|\})\s*""", re.DOTALL
)


def parse_text(cell: object, location: str) -> str:
    """Return `cell` as text. Any other type usually means a wrong column."""
    if cell and not isinstance(cell, str) or isinstance(cell, int | float):
        raise PplmeterError(f"{location} contains {type(cell).__name__}, not text")
    return str(cell or "")


def is_serialized_chat(cell: str) -> bool:
    """Return whether `cell` is a list of messages as JSON or as a Python literal."""
    return cell.startswith("[") and SERIALIZED_CHAT.fullmatch(cell) is not None


def deserialize_cell(cell: str) -> Any:
    """Parse `cell` as JSON, or as the Python literal that pandas writes to a CSV."""
    try:
        return json.loads(cell)
    except ValueError:
        return ast.literal_eval(cell)


def parse_chat(cell: Any, location: str) -> Chat:
    """Return the normalized messages in `cell`, which has one message or a list.

    `location` names the row in error messages.
    """
    if isinstance(cell, str) and SERIALIZED_CHAT.fullmatch(cell):
        with wrap_errors(f"{location} is not a list of messages"):
            cell = deserialize_cell(cell)
    if not cell or isinstance(cell, str) and cell.isspace():
        return []
    if isinstance(cell, str):
        raise PplmeterError(f"{location} contains text, where messages were expected")
    raw_messages = cell if isinstance(cell, list | tuple) else [cell]
    if not all(isinstance(raw, Mapping) for raw in raw_messages):
        raise PplmeterError(
            f"{location} contains {type(cell).__name__}, not text or messages"
        )
    messages = []
    for number, raw in enumerate(raw_messages, 1):
        with wrap_errors(f"{location.removesuffix(',')}, message {number}"):
            messages.append(normalize_message(raw))
    return messages


def normalize_message(raw: Mapping[str, Any]) -> Message:
    # Templates test whether a key is defined, so a null is treated as absent.
    message = {key: value for key, value in raw.items() if value is not None}
    raw_role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content"))
    content_keys = {"content", "value", "refusal", *CALL_KEYS}
    if not isinstance(raw_role, str) or content_keys.isdisjoint(raw):
        raise ValueError(
            "a message needs role and content, or from and value; "
            f"got {list(raw)!r:.200}"
        )
    raw_role = raw_role.strip().lower()
    if (role := ROLES.get(raw_role)) is None:
        raise ValueError(
            f"the role {raw_role!r:.40} is not system, user, assistant, tool, "
            "human or gpt"
        )
    reasonings = [message.pop(key) for key in REASONING_KEYS if key in message]
    calls = [
        call
        for key in CALL_KEYS
        for call in parse_tool_calls(message.pop(key, []), key)
    ]
    if raw_role in ("function_call", "tool_call"):
        content, calls = "", parse_tool_calls(content, raw_role)
    elif role == "tool" and not is_text_or_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content, part_reasoning, part_calls = split_content_parts(content)
        reasonings, calls = [*reasonings, part_reasoning], calls + part_calls
    content = content or message.pop("refusal", content)
    reasoning = next(filter(None, reasonings), "")
    for key, value in ("content", content), ("reasoning_content", reasoning):
        if not isinstance(value, str | None):
            raise ValueError(f"`{key}` must be text; got {type(value).__name__}")
    message |= {"role": role, "content": content or ""}
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    if pop_exclusion(message):
        message["weight"] = 0
    return message


def is_text_or_parts(content: Any) -> bool:
    """Return whether a tool's `content` is text or typed parts, not a JSON value."""
    if isinstance(content, list) and content:
        return all(
            isinstance(part, Mapping)
            and part.get("type") in (*TEXT_PART_TYPES, "image", "image_url")
            for part in content
        )
    return isinstance(content, str | None)


def split_content_parts(parts: list[Any]) -> tuple[str, str, list[dict[str, Any]]]:
    """Return the text, the reasoning and the tool calls in a content's `parts`."""
    text, reasoning, calls = "", "", []
    for part in parts:
        part = part if isinstance(part, Mapping) else {"text": part}
        part_type = part.get("type") or "text"
        values = (part.get(key) for key in ("text", "value", "content", part_type))
        value = next((value for value in values if value is not None), None)
        for key in EXCLUDING_VALUES:
            if part.get(key) is not None:
                raise ValueError(f"`{key}` is supported on a message, not on a part")
        if part_type == "tool_call" and value:
            calls += parse_tool_calls(value, part_type)
        elif isinstance(value, str) and part_type in TEXT_PART_TYPES:
            text += value
        elif isinstance(value, str) and part_type in REASONING_KEYS:
            reasoning += value
        else:
            raise ValueError(f"it has a part that is not text, of type {part_type!r}")
    return text, reasoning, calls


def pop_exclusion(message: Message) -> bool:
    """Remove the keys that select turns from `message`; return whether it is excluded.

    Raises ValueError for a selection other than whole assistant turns with weight 1.
    """
    for key in UNSUPPORTED_KEYS:
        if message.get(key):
            raise ValueError(f"`{key}` is not supported; `weight` 0 excludes a turn")
    is_assistant, is_excluded = message["role"] == "assistant", False
    for key, excluding_value in EXCLUDING_VALUES.items():
        if (value := message.pop(key, "")) == "":
            continue
        if value not in (0, 1):
            raise ValueError(f"`{key}` must be 0 or 1; got {value!r:.40}")
        if value != excluding_value and not is_assistant:
            raise ValueError(
                f"`{key}` is {value!r} for the role {message['role']}, but only "
                "assistant turns can be scored"
            )
        is_excluded |= value == excluding_value
    return is_excluded and is_assistant
