"""Roles and reasoning are converted to what a template reads, or rejected by name."""

import pytest

from helpers.chats import CHATML, make_chat, make_chat_tokenizer, tokenize_chat
from pplmeter import PplmeterError

ANSWER = "m.content.split('</think>')[-1]"
STRIPS_REASONING = CHATML.replace("m.content", ANSWER).replace(
    "assistant\n", "assistant\n<think>\n"
)


def make_role_filter(*roles):
    return CHATML.replace("in messages", f"in messages if m.role in {list(roles)}")


def render_chat(template, messages):
    corpus, spans = tokenize_chat(make_chat_tokenizer(template), messages)
    return corpus.documents[0].document.data.decode(), spans


def test_developer_message_is_system_only_if_template_lacks_that_role():
    messages = [{"role": "developer", "content": "rule"}, *make_chat("q", "a")]
    assert render_chat(CHATML, messages)[0].startswith("<start>developer\nrule")
    text, _ = render_chat(make_role_filter("system", "user", "assistant"), messages)
    assert text.startswith("<start>system\nrule")
    with pytest.raises(PplmeterError, match=r"content of message 1 \(system\)"):
        render_chat(make_role_filter("user", "assistant"), messages)


def test_dropped_message_is_found_even_if_its_text_occurs_elsewhere():
    template = make_role_filter("user", "assistant")
    with pytest.raises(PplmeterError, match="drops the content of message 1"):
        render_chat(template, make_chat("same", "same", system="same"))


def test_template_that_reads_end_of_question():
    template = CHATML.replace("m.content", "m.content + '!' * m.content.endswith('?')")
    assert render_chat(template, make_chat("q?", "a"))[1] == ["a<end>"]


@pytest.mark.parametrize("data_key", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("template_key", ["reasoning_content", "thinking"])
def test_reasoning_is_renamed_to_key_of_template(data_key, template_key):
    template = CHATML.replace("m.content", f"(m.{template_key} or '') + m.content")
    question, answer = make_chat("q", "a")
    assert render_chat(template, [question, answer | {data_key: "r "}])[1] == [
        "r a<end>"
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "<think>\nr\n</think>\n\na"},
        {"content": "r\n</think>\n\na"},
        {"content": "a", "reasoning_content": "r"},
        {"content": [{"type": "reasoning", "value": "r"}, {"text": "a"}]},
    ],
)
@pytest.mark.parametrize("later_messages", [[], make_chat("unanswered")])
def test_stripped_reasoning_of_last_turn_is_restored(fields, later_messages):
    messages = make_chat("q", "<think>old</think>first", "q2")
    prompt = make_chat_tokenizer(STRIPS_REASONING).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    messages += [{"role": "assistant"} | fields, *later_messages]
    text, spans = render_chat(STRIPS_REASONING, messages)
    assert spans == ["first<end>", "r\n</think>\n\na<end>"]
    assert text == f"{prompt}{spans[1]}\n"


@pytest.mark.parametrize(
    "template, fields",
    [
        (CHATML, {"reasoning_content": "r"}),
        (
            CHATML.replace(
                "m.content", f"'</think>' * (m.role == 'assistant') + {ANSWER}"
            ),
            {"content": "<think>r</think>a"},
        ),
    ],
)
def test_reasoning_that_cannot_be_rendered_is_rejected(template, fields):
    question, answer = make_chat("q", "a")
    with pytest.raises(PplmeterError, match="drops the reasoning of message 2"):
        render_chat(template, [question, answer | fields])
