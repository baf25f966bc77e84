"""Normalization of the message schemas of chat datasets."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

import pplmeter
from helpers.chats import (
    CHATML,
    make_call_turn,
    make_chat,
    make_chat_tokenizer,
    tokenize_chat,
    tokenize_row,
)
from helpers.data_files import write_jsonl
from pplmeter import PplmeterError
from pplmeter.data.corpus import to_corpus


def test_chat_file_formats_give_equal_messages(tmp_path):
    chats = [make_chat("q", "a", system="s"), make_chat("q'", 'a"', "q2", "a2")]
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    sharegpt = [
        [{"from": names[m["role"]], "value": m["content"]} for m in t] for t in chats
    ]
    parts = [
        [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        for messages in chats
    ]
    lines = {"a": [{"messages": t} for t in chats], "b": chats, "c": parts}
    for name, rows in lines.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "d.json").write_text(
        json.dumps([{"conversations": t} for t in sharegpt])
    )
    pyarrow.parquet.write_table(pyarrow.table({"text": chats}), tmp_path / "e.parquet")
    for serialize in json.dumps, repr:
        with open(tmp_path / f"{serialize.__name__}.csv", "w", newline="") as file:
            csv.writer(file).writerows([["messages"], *([serialize(t)] for t in chats)])
    for corpus in to_corpus(sharegpt), *map(pplmeter.read, tmp_path.iterdir()):
        assert [row.content.messages for row in corpus.rows] == chats


def normalize_chat(messages):
    return to_corpus([messages]).rows[0].content.messages


@pytest.mark.parametrize(
    "key, excluded, included",
    [
        ("weight", 0, 1),
        ("loss_weight", 0.0, 1.0),
        ("loss", False, True),
        ("train", False, True),
        ("training", False, None),
        ("masked", True, False),
    ],
)
def test_excluded_turn_is_context(key, excluded, included):
    messages = make_chat("q", "wrong", "again", "right")
    tokenizer = make_chat_tokenizer(CHATML)
    expected_text = tokenizer.apply_chat_template(messages, tokenize=False)
    for message, value in zip(messages, [excluded] * 3 + [included], strict=True):
        message[key] = value
    corpus, spans = tokenize_chat(tokenizer, messages)
    assert spans == ["right<end>"]
    assert corpus.documents[0].document.data.decode() == expected_text


@pytest.mark.parametrize(
    "index, fields, message",
    [
        (1, {"weight": 0.5}, "message 2: `weight` must be 0 or 1; got 0.5"),
        (1, {"weight": "0"}, "`weight` must be 0 or 1; got '0'"),
        (0, {"weight": 1}, "only assistant turns can be scored"),
        (1, {"train_detail": [{"begin_offset": 0}]}, "`train_detail` is not supported"),
        (1, {"content": [{"text": "a", "weight": 0}]}, "not on a part"),
        (0, {"content": [{"type": "image_url", "value": "a.png"}]}, "'image_url'"),
        (1, make_call_turn('{"port": '), "`arguments` is not valid JSON"),
        (1, make_call_turn("[1]"), "`arguments` must be an object"),
        (1, make_call_turn({}, name=None), "has no name"),
    ],
)
def test_unsupported_fields_are_rejected_by_name(index, fields, message):
    messages = make_chat("q", "a")
    messages[index] |= fields
    with pytest.raises(PplmeterError, match=message):
        normalize_chat(messages)


CALL = {"name": "tide", "arguments": {"port": "부산"}}


@pytest.mark.parametrize(
    "turn",
    [
        make_call_turn(CALL["arguments"]),
        make_call_turn(json.dumps(CALL["arguments"])),
        make_call_turn(json.dumps(json.dumps(CALL["arguments"]))),
        {"role": "assistant", "function_call": CALL},
        {"role": "assistant", "tool_calls": json.dumps([CALL])},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "function_call", "value": json.dumps([CALL])},
        {
            "role": "assistant",
            "content": [{"type": "tool_call", "value": json.dumps(CALL)}],
        },
    ],
)
def test_tool_call_schemas_give_equal_messages(turn):
    result = {"from": "observation", "value": {"time": 12}}
    _, actual_turn, actual_result = normalize_chat([*make_chat("q"), turn, result])
    call = {"id": "call00000", "type": "function", "function": CALL}
    assert actual_turn == {"role": "assistant", "content": "", "tool_calls": [call]}
    assert actual_result == {
        "role": "tool",
        "content": '{"time": 12}',
        "tool_call_id": "call00000",
        "name": "tide",
    }


def test_parquet_does_not_merge_arguments_of_different_calls(tmp_path):
    arguments = [{"port": "Busan"}, {"day": 3}]
    chats = [[*make_chat("q"), make_call_turn(value)] for value in arguments]
    pyarrow.parquet.write_table(pyarrow.table({"messages": chats}), tmp_path / "a.pq")
    turns = [row.content.messages[1] for row in pplmeter.read(tmp_path / "a.pq").rows]
    assert [
        turn["tool_calls"][0]["function"]["arguments"] for turn in turns
    ] == arguments


def to_sharegpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names[m["role"]], "value": m["content"]} for m in messages]


CHAT = make_chat("q1", "a1", "q2\nx", "a2")
PARTS_CHAT = [m | {"content": [{"type": "text", "value": m["content"]}]} for m in CHAT]
PAIR_OPTIONS = {"column": "chosen", "prompt_column": "prompt"}


@pytest.mark.parametrize(
    "row, options, answers",
    [
        ({"conversations": to_sharegpt(CHAT)}, {}, ["a1", "a2"]),
        ({"messages": PARTS_CHAT}, {}, ["a1", "a2"]),
        (
            {
                "instruction": "q2",
                "input": "x",
                "output": "a2",
                "history": [["q1", "a1"]],
            },
            {},
            ["a1", "a2"],
        ),
        (
            {"prompt": to_sharegpt(CHAT[:3]), "chosen": to_sharegpt(CHAT)[3]},
            PAIR_OPTIONS,
            ["a2"],
        ),
        ({"prompt": CHAT[:3], "chosen": "a2"}, PAIR_OPTIONS, ["a2"]),
    ],
)
def test_llama_factory_rows_with_system_column(tmp_path, row, options, answers):
    path = write_jsonl(tmp_path / "a.jsonl", [row | {"system": "rule"}])
    tokenizer = make_chat_tokenizer(CHATML)
    corpus, spans = tokenize_row(tokenizer, pplmeter.read(path, **options))
    assert spans == [f"{answer}<end>" for answer in answers]
    messages = make_chat(system="rule") + CHAT
    expected_text = tokenizer.apply_chat_template(messages, tokenize=False)
    assert corpus.documents[0].document.data.decode() == expected_text


@pytest.mark.parametrize(
    "tools",
    [[{"type": "function", "function": {"name": "tide"}}], '[{"name": "tide"}]'],
)
def test_tools_and_template_kwargs_reach_template(tmp_path, tools):
    template = "{{ mode }}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    row = {"messages": CHAT, "tools": tools, "chat_template_kwargs": {"mode": "fast"}}
    corpus = pplmeter.read(write_jsonl(tmp_path / "a.jsonl", [row]))
    corpus, spans = tokenize_row(make_chat_tokenizer(template + CHATML), corpus)
    assert corpus.documents[0].document.data.startswith(b"fast[tide]<start>user")
    assert spans == ["a1<end>", "a2<end>"]


def test_chat_columns_are_ignored_for_plain_text(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "system": 1, "tools": "?"}])
    assert pplmeter.read(path).rows == ["a"]
