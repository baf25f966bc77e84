"""Location of the parts of messages in a rendered chat.

The chat is rendered a second time with a marker at the end of each part. Where the
markers appear shows where the parts end, and which of them the template drops.
"""

import re
from collections.abc import Collection

from pplmeter.data.messages import REASONING_KEYS, Chat, Message
from pplmeter.data.tokenization.chat_template import (
    ESCAPED_THINK_END,
    THINK_END,
    THINK_START,
)

# A message's index, and "content", "reasoning", or "call" with the call's index.
Part = tuple[int, str]
MARKER = re.compile(r"pplmeter(\d+)(content|reasoning|call\d+)marker")  # safe in JSON
INLINE_REASONING_END = re.compile(f"{THINK_END}|{ESCAPED_THINK_END}")


def append_marker(text: str, index: int, name: str) -> str:
    """Mark the end of `text`, before the whitespace that a template may trim."""
    end = len(text.rstrip())
    return f"{text[:end]}pplmeter{index}{name}marker{text[end:]}"


def mark_message(message: Message, index: int) -> Message:
    message, content = dict(message), message["content"] or ""
    is_assistant, calls = message["role"] == "assistant", message.get("tool_calls")
    reasoning = ""
    if is_assistant and (match := INLINE_REASONING_END.search(content)):
        reasoning, content = content[: match.start()], content[match.start() :]
        has_answer = bool(content[len(match[0]) :].strip())
        if reasoning.strip().removeprefix(THINK_START):
            reasoning = append_marker(reasoning, index, "reasoning")
    else:
        has_answer = bool(content.strip())
    if has_answer or (is_assistant and not calls):
        content = append_marker(content, index, "content")
    if content:
        message["content"] = reasoning + content
    for key in *REASONING_KEYS, "tool_plan":
        if is_assistant and message.get(key):
            message[key] = append_marker(message[key], index, "reasoning")
    if calls:
        message["tool_calls"] = []
        for call_index, call in enumerate(calls):
            name = append_marker(call["function"]["name"], index, f"call{call_index}")
            function = call["function"] | {"name": name}
            message["tool_calls"].append(call | {"function": function})
    return message


def mark_chat(chat: Chat, roles: Collection[str] | None = None) -> Chat:
    """Return `chat` with markers in the messages of `roles`, by default in all."""
    return [
        mark_message(message, index)
        if roles is None or message["role"] in roles
        else message
        for index, message in enumerate(chat)
    ]


def list_parts(marked_chat: Chat) -> list[Part]:
    return [(int(index), name) for index, name in MARKER.findall(str(marked_chat))]


def strip_markers(marked_text: str) -> tuple[str, dict[Part, int]]:
    """Return `marked_text` without markers, and the first offset of each part's end."""
    offsets: dict[Part, int] = {}
    removed_length = 0
    for match in MARKER.finditer(marked_text):
        offsets.setdefault((int(match[1]), match[2]), match.start() - removed_length)
        removed_length += len(match[0])
    return MARKER.sub("", marked_text), offsets
