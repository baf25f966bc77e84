"""The spans of a rendered chat that the assistant generates.

Few templates mark those spans, and the text of a chat need not start with the text of
its first turns: Qwen3 drops the reasoning of earlier ones. So the chat is rendered in
full, and each turn is located in that text. A turn starts where its generation prompt
ends, and stops after its end-of-turn token.
"""

import re

from pplmeter.data.documents import Span, get_common_prefix_length
from pplmeter.data.messages import Chat
from pplmeter.data.tokenization.chat_markers import (
    Part,
    list_parts,
    mark_chat,
    strip_markers,
)
from pplmeter.data.tokenization.chat_template import ChatTemplate, TemplateProfile

PARTIAL_SPECIAL_TOKEN = re.compile(r"<[^<>]*$|\[[A-Z_/]*$")


def get_common_prefix(left: str, right: str) -> str:
    """Return the common prefix of `left` and `right`, without a partial tag or word."""
    prefix = left[: get_common_prefix_length(left, right)]
    if prefix in (left, right):
        return prefix
    if right[len(prefix)].isalnum():
        prefix = re.sub(r"\w+\Z", "", prefix)
    return PARTIAL_SPECIAL_TOKEN.sub("", prefix)


class RenderedChat:
    """`chat` as `template` renders it.

    Attributes:
        offsets: The end in `text` of each part of a message that could be located.
        dropped_parts: The parts of messages that are absent from `text`.
    """

    def __init__(
        self, template: ChatTemplate, profile: TemplateProfile, chat: Chat
    ) -> None:
        self.template, self.profile, self.chat = template, profile, chat
        self.text, self.marked_chat = template.render_chat(chat), mark_chat(chat)
        text, self.offsets = self.render_marked(len(chat))
        parts = list_parts(self.marked_chat)
        self.dropped_parts = [part for part in parts if part not in self.offsets]
        if text != self.text:  # the template reads the end of a prompt, as in /nothink
            self.marked_chat = mark_chat(chat, ["assistant"])
            text, self.offsets = self.render_marked(len(chat))
        if text != self.text:
            raise ValueError("the chat template rewrites an assistant turn")

    def render_marked(
        self, message_count: int, add_generation_prompt: bool = False
    ) -> tuple[str, dict[Part, int]]:
        """Return the text of the first `message_count` messages, and its offsets."""
        chat = self.marked_chat[:message_count]
        return strip_markers(self.template.render_chat(chat, add_generation_prompt))

    def check_no_dropped_parts(self, message_count: int) -> None:
        """Raise if the template drops a part of the first `message_count` messages.

        Reasoning that it drops from earlier turns is absent when the model is served,
        too. gpt-oss treats the text that accompanies a tool call as such reasoning.
        """
        for index, name in self.dropped_parts:
            message = self.chat[index]
            if index >= message_count or name == "reasoning":
                continue
            if name == "content" and "tool_calls" in message:
                if (index, name) in self.render_marked(index + 1)[1]:
                    continue
            part = "the content"
            if name != "content":
                call = message["tool_calls"][int(name.removeprefix("call"))]
                part = f"the call to {call['function']['name']!r}"
            raise ValueError(
                f"the chat template drops {part} of message {index + 1} "
                f"({message['role']})"
            )

    def find_spans(self, index: int) -> list[Span]:
        """Return the character ranges of `text` that assistant turn `index` covers."""
        start, message = self.find_start(index), self.chat[index]
        content_end = self.offsets.get((index, "content"))
        if "tool_calls" not in message:
            assert content_end is not None
            stop = self.skip_terminator(content_end)
            if stop is None or content_end < start:
                raise ValueError(
                    f"the chat template does not show message {index + 1} and its end"
                )
            return [(start, stop)]
        stop = self.find_call_stop(index)
        if content_end is None or content_end <= stop:
            return [(start, stop)]
        # Gemma 4 renders the content after the results of the calls.
        content_start = max(content_end - len(message["content"].strip()), stop)
        content_stop = self.skip_terminator(content_end) or content_end
        return [(start, stop), (content_start, content_stop)]

    def skip_terminator(self, offset: int) -> int | None:
        """Return the end of the terminator after `offset`, or None if it is missing."""
        token_start = len(self.text) - len(self.text[offset:].lstrip())
        match = self.profile.terminator.match(self.text, token_start)
        return match and (match.end() if match[0] else offset)

    def find_call_stop(self, index: int) -> int:
        """Return the end of turn `index`: what a chat that stops there has of it."""
        last_call = index, f"call{len(self.chat[index]['tool_calls']) - 1}"
        truncated_text, truncated_offsets = self.render_marked(index + 1)
        tail = truncated_text[truncated_offsets[last_call] :]
        tail = tail.removesuffix(self.profile.trailer).rstrip()
        offset = self.offsets[last_call]
        common = get_common_prefix(tail, self.text[offset:]).rstrip()
        stop = offset + len(common)
        if common == tail:
            return stop
        # An earlier turn is rendered differently. It extends to the terminator, or else
        # to the last of the remaining tags that precedes the next message's end.
        limit = self.offsets.get((index + 1, "content"), stop)
        if (
            match := self.profile.terminator.search(self.text, offset, limit)
        ) and match[0]:
            return max(stop, match.end())
        for tag in reversed(re.findall("<[^<>]+>", tail[len(common) :])):
            if (tag_start := self.text.find(tag, stop, limit)) >= 0:
                return tag_start + len(tag)
        return stop

    def find_start(self, index: int) -> int:
        """Return the end in `text` of the generation prompt for turn `index`."""
        prompt, prompt_offsets = self.render_marked(index, add_generation_prompt=True)
        if self.text.startswith(prompt):
            return len(prompt)
        # Earlier turns may be rendered differently, so align at the last common part.
        history = self.render_marked(index)[0]
        if history == prompt:  # Command R appends the generation prompt to any chat
            history = history.removesuffix(self.profile.trailer)
        common_parts = prompt_offsets.keys() & self.offsets.keys()
        anchor = max(common_parts, key=prompt_offsets.__getitem__, default=None)
        prompt_offset = prompt_offsets[anchor] if anchor else 0
        offset = self.offsets[anchor] if anchor else 0
        # The prompt may go on to open a <think> that a finished turn does not have.
        common = get_common_prefix(prompt[prompt_offset:], self.text[offset:])
        history_length = len(get_common_prefix(history, prompt)) - prompt_offset
        if common[max(history_length, 0) :].strip() or common == prompt[prompt_offset:]:
            return offset + len(common)
        # The end of the previous message differs too, so search for the header alone.
        header = prompt[prompt_offset + history_length :]
        turn_offsets = (end for part, end in self.offsets.items() if part[0] == index)
        header_start = self.text.find(header, offset, min(turn_offsets))
        if header.strip() and header_start >= 0:
            return header_start + len(header)
        if anchor and self.chat[index - 1]["role"] == "tool":
            return offset + len(common)  # it continues the calling turn, with no header
        raise ValueError(
            f"the generation prompt for message {index + 1} differs from the header "
            "that the chat template gives that message"
        )
