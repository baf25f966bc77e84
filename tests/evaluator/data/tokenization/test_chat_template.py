"""The assistant turns are located in the output of a chat template."""

import pytest
import transformers

from helpers.chats import (
    CHATML,
    CHATML_TURN,
    END_FOR,
    FOR_EACH,
    GENERATION_PROMPT,
    SAMPLE_CHAT,
    make_chat,
    make_chat_tokenizer,
    tokenize_chat,
)
from pplmeter import PplmeterError

ANSWER = "m.content.split('</think>')[-1]"
# Each reproduces one model family's behavior, with the scored spans of SAMPLE_CHAT.
TEMPLATES = {
    "a default system prompt": (
        "{% if messages[0].role != 'system' %}<start>system\nHi<end>\n{% endif %}"
        + CHATML,
        ["A <end>", "<think>r</think>A<end>"],
    ),
    "a BOS, and trimming": (
        "{{ bos_token }}" + CHATML.replace("m.content", "m.content | trim"),
        ["A<end>", "<think>r</think>A<end>"],
    ),
    "no generation prompt": (
        FOR_EACH + "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' "
        "else ' ' + m.content + eos_token }}" + END_FOR,
        [" A </s>", " <think>r</think>A</s>"],
    ),
    "reasoning in the last turn only": (
        CHATML.replace("m.content", f"(m.content if loop.last else {ANSWER})"),
        ["A <end>", "<think>r</think>A<end>"],
    ),
    "a prompt that opens the reasoning": (
        CHATML.replace("assistant\n", "assistant\n<think>"),
        ["A <end>", "r</think>A<end>"],
    ),
    "the latest answer is rendered differently": (
        CHATML.replace(
            "m.content",
            "'!' * (m.role == 'assistant' and loop.revindex < 3) + m.content",
        ),
        ["A <end>", "!<think>r</think>A<end>"],
    ),
    "an EOS after the last turn": (
        CHATML + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
        ["A <end>", "<think>r</think>A<end>"],
    ),
    "no end-of-turn token": (
        FOR_EACH
        + "{{ m.role + ': ' + m.content + '\n\n' }}"
        + END_FOR
        + GENERATION_PROMPT % "assistant: ",
        ["A", "<think>r</think>A"],
    ),
}


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("template_type", TEMPLATES)
def test_scored_spans_for_each_template_type(template_type, adds_bos):
    template, expected = TEMPLATES[template_type]
    tokenizer = make_chat_tokenizer(template, adds_bos)
    corpus, actual = tokenize_chat(tokenizer, SAMPLE_CHAT)
    assert actual == expected
    template_ids = tokenizer.apply_chat_template(SAMPLE_CHAT)["input_ids"]
    assert [*corpus.prefix, *corpus.documents[0].ids] == template_ids
    assert len(corpus.prefix) == ("bos_token" in template)


def test_bos_option_overrides_template():
    for template in CHATML, "{{ bos_token }}" + CHATML:
        tokenizer = make_chat_tokenizer(template)
        unprefixed_ids = make_chat_tokenizer(CHATML).apply_chat_template(SAMPLE_CHAT)[
            "input_ids"
        ]
        for rule, prefix in ("always", [tokenizer.bos_token_id]), ("never", []):
            corpus, _ = tokenize_chat(tokenizer, SAMPLE_CHAT, bos=rule)
            assert [*corpus.prefix, *corpus.documents[0].ids] == prefix + unprefixed_ids


def test_system_message_is_merged_into_first_user_turn():
    tokenizer = make_chat_tokenizer(
        FOR_EACH + "{% if m.role == 'user' %}[{{ (messages[0].content + '\n\n') "
        "* (loop.last and messages[0].role == 'system') + m.content }}]"
        "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}"
        + END_FOR
    )
    corpus, actual = tokenize_chat(tokenizer, make_chat("q", "a", system="rule"))
    assert (corpus.documents[0].document.data, actual) == (
        b"[rule\n\nq]a</s>",
        ["a</s>"],
    )


def test_tool_call_is_scored_and_tool_result_is_not():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}
    messages = [
        *make_chat("q"),
        call,
        {"role": "tool", "content": "3"},
        make_chat("q", "so 3")[1],
    ]
    expression = "(m.tool_calls[0].function.name if m.tool_calls else m.content)"
    tokenizer = make_chat_tokenizer(CHATML.replace("m.content", expression))
    assert tokenize_chat(tokenizer, messages)[1] == ["add<end>", "so 3<end>"]
    with pytest.raises(PplmeterError, match="drops the call to 'add' of message 2"):
        tokenize_chat(make_chat_tokenizer(CHATML), messages)


@pytest.mark.parametrize(
    "template, messages, message",
    [
        (None, SAMPLE_CHAT, "no chat template"),
        (CHATML, make_chat("only a question"), "no chat has an assistant turn"),
        (CHATML, [{"speaker": "me", "says": "hi"}], "needs role and content"),
        (CHATML, [{"from": "tutor", "value": "hi"}], "'tutor' is not system, user"),
        (CHATML, make_chat([{"type": "image"}], "a"), "part that is not text"),
        (
            FOR_EACH + CHATML_TURN % "m.content" + END_FOR,
            SAMPLE_CHAT,
            "no generation prompt",
        ),
        (
            CHATML.replace("in messages", "in messages[-2:]"),
            SAMPLE_CHAT,
            "drops the content of message 1",
        ),
        (
            "{{ raise_exception('no system') if messages[0].role == 'system' }}"
            + CHATML,
            make_chat("q", "a", system="rule"),
            "chat 1: no system",
        ),
    ],
)
def test_invalid_chats_and_templates_are_rejected(template, messages, message):
    with pytest.raises(PplmeterError, match=message):
        tokenize_chat(make_chat_tokenizer(template), messages)


@pytest.mark.parametrize("protocol", ["gptq", "llama-cpp", "lm-eval"])
def test_protocols_without_stride_reject_chats(protocol):
    with pytest.raises(PplmeterError, match="need the protocol sliding or hf-guide"):
        tokenize_chat(make_chat_tokenizer(CHATML), SAMPLE_CHAT, protocol=protocol)


def test_smollm2_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    messages = make_chat("Capital of France?", "Paris.", "한국은?", "서울입니다.")
    corpus, actual = tokenize_chat(tokenizer, messages)
    assert actual == ["Paris.<|im_end|>", "서울입니다.<|im_end|>"]
    template_ids = tokenizer.apply_chat_template(messages)["input_ids"]
    assert (corpus.prefix, corpus.documents[0].ids.tolist()) == ((), template_ids)
