"""Tool calls are scored as the model emits them, under each type of template."""

import pytest

from helpers.chats import (
    END_FOR,
    FOR_EACH,
    make_call_turn,
    make_chat,
    make_chat_tokenizer,
    tokenize_chat,
)
from pplmeter import PplmeterError

NAME, ARGUMENTS = "m.tool_calls[0].function.name", "m.tool_calls[0].function.arguments"
CALL = f"{NAME} + {ARGUMENTS} | tojson"
CALL_TEXT = 'tide{"port": "부산"}'
RESULT = {"role": "tool", "content": "noon"}
CHAT = [
    *make_chat("When?"),
    make_call_turn('{"port":"\\ubd80\\uc0b0"}', id="call_0123456789abcdef"),
    RESULT,
    *make_chat("", "At noon.", "Sure?", "Yes.")[1:],
]


def make_template(
    call=f"{CALL} + '<end>'",
    turn="m.content + '<end>'",
    header="'<start>' + m.role + ':'",
    prompt="'<start>assistant:' if add_generation_prompt",
    is_call="m.tool_calls",
):
    """Return a template from Jinja expressions for its parts."""
    body = f"{{{{ {header} }}}}{{{{ ({call}) if {is_call} else ({turn}) }}}}"
    return FOR_EACH + body + END_FOR + f"{{{{ {prompt} }}}}"


ANSWERS = ["At noon.<end>", "Yes.<end>"]
TEMPLATES = {
    "arguments as JSON": (make_template(), f"{CALL_TEXT}<end>"),
    "arguments concatenated": (
        make_template(f"{NAME} + {ARGUMENTS} + '<end>'"),
        f"{CALL_TEXT}<end>",
    ),
    "arguments printed": (
        make_template(f"{NAME} ~ {ARGUMENTS} ~ '<end>'"),
        f"{CALL_TEXT}<end>",
    ),
    "calls need null content": (
        make_template(is_call="m.content is none"),
        f"{CALL_TEXT}<end>",
    ),
    "ids of 9 characters": (
        make_template(
            f"{CALL} + '<end>' if m.tool_calls[0].id | length == 9 "
            "else raise_exception('id')"
        ),
        f"{CALL_TEXT}<end>",
    ),
    "a terminator for calls": (
        make_template(f"{CALL} + '<call>'"),
        f"{CALL_TEXT}<call>",
    ),
    "no terminator after calls": (make_template(CALL), CALL_TEXT),
    "an EOS after a last call": (
        make_template(f"{CALL} + (eos_token if loop.last else '<end>')"),
        f"{CALL_TEXT}<end>",
    ),
    "results inside the calling turn": (
        make_template(
            f"{CALL} + '<result>'",
            header="'<start>' + m.role + ':' if m.role != 'tool' "
            "and (loop.first or loop.previtem.role != 'tool')",
            prompt="'<start>assistant:' if add_generation_prompt "
            "and messages[-1].role != 'tool'",
        ),
        f"{CALL_TEXT}<result>",
    ),
    "an unconditional generation prompt": (
        make_template(prompt="'<start>assistant:<think></think>'"),
        f"{CALL_TEXT}<end>",
    ),
    "a call that is rendered differently before a later question": (
        make_template(
            header="'<start>' + m.role + ':' + '<think></think>' "
            "* (m.tool_calls is defined and messages | length < 5)",
            prompt="'<start>assistant:<think>' if add_generation_prompt",
        ),
        f"{CALL_TEXT}<end>",
    ),
}


@pytest.mark.parametrize("template_type", TEMPLATES)
def test_call_and_answers_are_scored(template_type):
    template, call_text = TEMPLATES[template_type]
    corpus, spans = tokenize_chat(make_chat_tokenizer(template), CHAT)
    assert spans == [call_text, *ANSWERS]
    assert b"noon<end>" in corpus.documents[0].document.data


def test_unconditional_generation_prompt_after_last_call_is_not_scored():
    template, call_text = TEMPLATES["an unconditional generation prompt"]
    assert tokenize_chat(make_chat_tokenizer(template), CHAT[:2])[1] == [call_text]


def test_dropped_parts_of_call_turn_are_rejected():
    tokenizer, turn = make_chat_tokenizer(make_template()), make_call_turn({})
    with pytest.raises(PplmeterError, match="drops the content of message 2"):
        tokenize_chat(tokenizer, [CHAT[0], turn | {"content": "One moment."}])
    turn["tool_calls"] += make_call_turn({}, "wind")["tool_calls"]
    with pytest.raises(PplmeterError, match="drops the call to 'wind' of message 2"):
        tokenize_chat(tokenizer, [CHAT[0], turn])


def test_dropped_tool_result_is_rejected():
    template = make_template(turn="(m.content if m.role != 'tool' else '') + '<end>'")
    with pytest.raises(PplmeterError, match=r"content of message 3 \(tool\)"):
        tokenize_chat(make_chat_tokenizer(template), CHAT)
