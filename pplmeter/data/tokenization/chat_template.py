"""A tokenizer's chat template, and its conventions as probe chats reveal them."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

lazy from transformers.utils.chat_template_utils import render_jinja_template

from pplmeter.data.documents import get_common_prefix_length
from pplmeter.data.messages import REASONING_KEYS, Chat, Message
from pplmeter.data.tokenization.encoder import Tokenizer

THINK_START, THINK_END = "<think>", "</think>"
# Rendered as THINK_END, which a template therefore cannot split the content at.
ESCAPED_THINK_END = "\U0010fffd"
PROBE = "pplmeterprobe"
QUESTION: Message = {"role": "user", "content": "Q"}
ANSWER: Message = {"role": "assistant", "content": "A"}
PROBE_ARGUMENTS = {"key": PROBE}
PROBE_CALL = {
    "id": "call_0123456789abcdef",
    "type": "function",
    "function": {"name": "lookup", "arguments": PROBE_ARGUMENTS},
}
PROBE_CALL_TURN: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [PROBE_CALL],
}
PROBE_RESULT: Message = {
    "role": "tool",
    "content": "R",
    "name": "lookup",
    "tool_call_id": PROBE_CALL["id"],
}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "lookup",
        "description": "D",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "D"}},
            "required": ["key"],
        },
    },
}


class ToolCallStyle(NamedTuple):
    """How a template needs tool calls to differ from the normalized schema."""

    has_string_arguments: bool = False
    has_null_content: bool = False  # in place of an empty string
    has_short_ids: bool = False  # Mistral accepts exactly 9 characters

    def convert_message(self, message: Message) -> Message:
        id_slice = slice(-9 if self.has_short_ids else None, None)
        id_width = 9 * self.has_short_ids
        message = dict(message)
        if "tool_call_id" in message:
            call_id = str(message["tool_call_id"])
            message["tool_call_id"] = call_id[id_slice].rjust(id_width, "0")
        if "tool_calls" not in message:
            return message
        calls = []
        for call in message["tool_calls"]:
            function = call["function"]
            if self.has_string_arguments:
                arguments = json.dumps(function["arguments"], ensure_ascii=False)
                function = function | {"arguments": arguments}
            call_id = call["id"][id_slice].rjust(id_width, "0")
            calls.append(call | {"id": call_id, "function": function})
        if self.has_null_content and not message["content"]:
            message["content"] = None
        return message | {"tool_calls": calls}


@dataclass(frozen=True)
class ChatTemplate:
    """The chat template of `tokenizer`, called with the template variables `kwargs`."""

    tokenizer: Tokenizer
    kwargs: dict[str, Any]

    def render_chat(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        tokenizer = self.tokenizer
        kwargs = self.kwargs | {"add_generation_prompt": add_generation_prompt}
        if any(message["content"] is None for message in chat):
            # apply_chat_template removes a null, which DeepSeek's templates test for.
            source = tokenizer.get_chat_template(tools=kwargs.get("tools"))
            kwargs = tokenizer.special_tokens_map | kwargs
            (text,), _ = render_jinja_template([chat], chat_template=source, **kwargs)
        else:  # `chat_template` is explicit so that `kwargs`, from data, cannot set it
            text = tokenizer.apply_chat_template(
                chat, chat_template=None, tokenize=False, **kwargs
            )
        return str(text).replace(ESCAPED_THINK_END, THINK_END)

    def render_probe(self, chat: Chat) -> str:
        """Return the text of `chat`, or "" if the template rejects it."""
        try:
            return self.render_chat(chat)
        except Exception:  # a template is a program, and may raise any exception
            return ""


class TemplateProfile:
    """The conventions of `template`.

    Attributes:
        terminator: Matches the end of an answer, through its end-of-turn token.
        trailer: What follows the terminator of a chat's last turn, such as an EOS.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self.template, tokenizer = template, template.tokenizer
        pair = [QUESTION, ANSWER | {"content": PROBE}]
        header, *tails = template.render_chat(pair).split(PROBE)
        if len(tails) != 1:
            raise ValueError(f"it renders the answer {len(tails)} times")
        # The last turn may end in a different token than earlier turns do.
        tails.append(template.render_chat([*pair, QUESTION]).partition(PROBE)[2])
        added_tokens = map(str, tokenizer.added_tokens_decoder.values())
        candidates = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        common_tail = tails[0][: get_common_prefix_length(*tails)].lstrip()
        if (eos := tokenizer.eos_token) and eos in common_tail:
            candidates.insert(0, common_tail[: common_tail.index(eos)] + eos)
        terminators = [
            next(filter(tail.lstrip().startswith, candidates), tails[0].strip())
            for tail in tails
        ]
        alternatives = sorted(set(terminators), reverse=True)
        self.terminator = re.compile("|".join(map(re.escape, alternatives)))
        self.trailer = tails[0].lstrip().removeprefix(terminators[0])
        prompt = template.render_chat([QUESTION], add_generation_prompt=True)
        if prompt == template.render_chat([QUESTION]) and header.startswith(prompt):
            if header.removeprefix(prompt).strip():
                raise ValueError("it has no generation prompt to mark a turn's start")

    @cached_property
    def tool_call_style(self) -> ToolCallStyle:
        """The first style in which the template renders the arguments as JSON would."""
        misrenderings = str(PROBE_ARGUMENTS), json.dumps(json.dumps(PROBE_ARGUMENTS))
        for short_ids, null_content, string_arguments in product(
            (False, True), repeat=3
        ):
            style = ToolCallStyle(string_arguments, null_content, short_ids)
            chat = map(style.convert_message, [QUESTION, PROBE_CALL_TURN, PROBE_RESULT])
            text = self.template.render_probe(list(chat))
            if PROBE in text and not any(wrong in text for wrong in misrenderings):
                return style
        return ToolCallStyle()

    @cached_property
    def reasoning_key(self) -> str | None:
        """The message key from which the template reads reasoning, if there is one."""
        call_turn = self.tool_call_style.convert_message(PROBE_CALL_TURN)
        for turn, key in product([ANSWER, call_turn], [*REASONING_KEYS, "tool_plan"]):
            if PROBE * 2 in self.template.render_probe(
                [QUESTION, turn | {key: PROBE * 2}]
            ):
                return str(key)
        return None

    @cached_property
    def has_think_tags(self) -> bool:
        tokenizer = self.template.tokenizer
        added_tokens = map(str, tokenizer.added_tokens_decoder.values())
        sources = [str(tokenizer.chat_template), *added_tokens]
        return any(THINK_START in text or THINK_END in text for text in sources)

    @cached_property
    def role_aliases(self) -> dict[str, str]:
        """The standard role for each synonym that the template drops or rejects."""
        chats = {"developer": [{"role": "developer", "content": PROBE * 2}, QUESTION]}
        for role in "function", "ipython":
            result = PROBE_RESULT | {"role": role, "content": PROBE * 2}
            chats[role] = [QUESTION, PROBE_CALL_TURN, result]
        convert_message = self.tool_call_style.convert_message
        return {
            role: "system" if role == "developer" else "tool"
            for role, chat in chats.items()
            if PROBE * 2
            not in self.template.render_probe(list(map(convert_message, chat)))
        }
