"""Rendering of chat documents, with their messages adapted to the chat template."""

from typing import Any

from pplmeter.data.conversations import Conversation
from pplmeter.data.documents import Document, Span
from pplmeter.data.messages import Chat, Message
from pplmeter.data.tokenization.chat_spans import RenderedChat
from pplmeter.data.tokenization.chat_template import (
    ESCAPED_THINK_END,
    PROBE_TOOL,
    QUESTION,
    THINK_END,
    THINK_START,
    ChatTemplate,
    TemplateProfile,
)
from pplmeter.data.tokenization.encoder import Tokenizer
from pplmeter.errors import PplmeterError, format_option, wrap_errors


class ChatTemplateRenderer:
    """Renders documents with the chat template of `tokenizer`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise PplmeterError(
                f"the data are chats, but {tokenizer.name_or_path or 'the tokenizer'} "
                "has no chat template; use an instruction-tuned model, or plain "
                f"pairs with {format_option('prompt_column')}"
            )
        self.tokenizer = tokenizer
        self.profiles: dict[bool, TemplateProfile] = {}

    def get_profile(self, has_tools: bool) -> TemplateProfile:
        """Probe the template. A tokenizer may have another one if `has_tools`."""
        if has_tools not in self.profiles:
            kwargs: dict[str, Any] = {"tools": [PROBE_TOOL]} if has_tools else {}
            template = ChatTemplate(self.tokenizer, kwargs)
            if not has_tools and not template.render_probe([QUESTION]):
                template = ChatTemplate(
                    self.tokenizer, {"tools": []}
                )  # it needs a list
            with wrap_errors(
                "the chat template cannot render a question and an answer"
            ):
                self.profiles[has_tools] = TemplateProfile(template)
        return self.profiles[has_tools]

    def render_document(self, document: Document, index: int) -> Document:
        """Return `document` with its text and spans. `index` is for error messages."""
        if document.chat is None:
            return document
        profile = self.get_profile("tools" in document.chat.template_kwargs)
        with wrap_errors(f"cannot score chat {document.id or index + 1}"):
            text, spans = render_conversation(profile, document.chat)
            byte_spans = tuple(
                (len(text[:start].encode()), len(text[:stop].encode()))
                for start, stop in spans
            )
            return document._replace(data=text.encode(), spans=byte_spans)


def render_conversation(
    profile: TemplateProfile, conversation: Conversation
) -> tuple[str, list[Span]]:
    """Return the text of `conversation`, and the character ranges to score."""
    kwargs = profile.template.kwargs | conversation.template_kwargs
    template = ChatTemplate(profile.template.tokenizer, kwargs)
    chat = conversation.context + conversation.messages
    chat = merge_system_message(
        template, [adapt_message(profile, message) for message in chat]
    )
    # An assistant greeting that opens the chat answers no prompt, so it is context.
    indices = [
        index
        for index in range(max(len(chat) - len(conversation.messages), 1), len(chat))
        if chat[index]["role"] == "assistant" and chat[index].get("weight") != 0
    ]
    if not indices:
        return template.render_chat(chat), []
    rendered, last_index = RenderedChat(template, profile, chat), indices[-1]
    if (last_index, "reasoning") in rendered.dropped_parts:
        rendered = restore_reasoning(template, profile, chat[: last_index + 1])
    rendered.check_no_dropped_parts(last_index + 1)
    return rendered.text, [
        span for index in indices for span in rendered.find_spans(index)
    ]


def adapt_message(profile: TemplateProfile, message: Message) -> Message:
    """Convert the normalized `message` to the form that the template reads."""
    message = dict(message)
    if message["role"] in ("developer", "function", "ipython"):
        message["role"] = profile.role_aliases.get(message["role"], message["role"])
    if reasoning := message.pop("reasoning_content", None):
        if profile.reasoning_key or not profile.has_think_tags:
            message[profile.reasoning_key or "reasoning_content"] = reasoning
        else:
            block = f"{THINK_START}\n{reasoning.strip()}\n{THINK_END}\n\n"
            message["content"] = block + message["content"]
    if "tool_calls" in message or "tool_call_id" in message:
        return profile.tool_call_style.convert_message(message)
    return message


def merge_system_message(template: ChatTemplate, chat: Chat) -> Chat:
    """Move a system message that `template` drops from `chat` to the first user turn.

    Mistral renders it only in a user turn that ends the chat. It is moved only if that
    reproduces the first generation prompt.
    """
    if [message["role"] for message in chat[:2]] != ["system", "user"]:
        return chat
    system, user, *later_messages = chat
    if system["content"].strip() in template.render_chat(chat):
        return chat
    merged = user | {"content": f"{system['content']}\n\n{user['content']}"}
    if template.render_chat([merged], True) == template.render_chat(
        [system, user], True
    ):
        return [merged, *later_messages]
    return chat


def restore_reasoning(
    template: ChatTemplate, profile: TemplateProfile, chat: Chat
) -> RenderedChat:
    """Render `chat` with the reasoning of its last turn, which the model generates.

    DeepSeek-R1's template strips that reasoning even though its generation prompt opens
    it, so the closing tag is hidden from the template.
    """
    index = len(chat) - 1
    rendered = RenderedChat(template, profile, chat)
    if (index, "reasoning") not in rendered.dropped_parts:
        return rendered
    reasoning, closing_tag, answer = (chat[index]["content"] or "").partition(THINK_END)
    if closing_tag and THINK_END not in answer:
        if not reasoning.lstrip().startswith(THINK_START):
            reasoning = f"{THINK_START}\n{reasoning.lstrip()}"
        turn = chat[index] | {"content": reasoning + ESCAPED_THINK_END + answer}
        rendered = RenderedChat(template, profile, [*chat[:index], turn])
        header, is_shown, _ = rendered.text.rpartition(reasoning.strip())
        # A template that adds tags of its own has disabled reasoning.
        if is_shown and not header.rstrip().endswith((THINK_START, THINK_END)):
            return rendered
    raise ValueError(
        f"the chat template drops the reasoning of message {index + 1}; remove it from "
        "the data, or enable it in a `chat_template_kwargs` column"
    )
