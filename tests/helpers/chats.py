"""Small chat templates, and a function that decodes the scored spans of a chat."""

import numpy as np

from helpers import tiny_models
from pplmeter.data.corpus import to_corpus
from pplmeter.data.tokenization.corpus import tokenize_corpus
from pplmeter.options import Options

FOR_EACH, END_FOR = "{% for m in messages %}", "{% endfor %}"
GENERATION_PROMPT = "{%% if add_generation_prompt %%}{{ '%s' }}{%% endif %%}"
CHATML_TURN = "{{ '<start>' + m.role + '\n' + %s + '<end>\n' }}"
CHATML = (
    FOR_EACH
    + CHATML_TURN % "m.content"
    + END_FOR
    + GENERATION_PROMPT % "<start>assistant\n"
)


def make_chat(*contents, system=None):
    """Return messages that alternate between the user and the assistant."""
    messages = [
        {"role": "assistant" if index % 2 else "user", "content": content}
        for index, content in enumerate(contents)
    ]
    return [{"role": "system", "content": system}] * bool(system) + messages


SAMPLE_CHAT = make_chat("한 A", "A ", "A<end>", "<think>r</think>A")


def make_call_turn(arguments, name="tide", content=None, **call_fields):
    """Return an assistant message that calls one function, in OpenAI's schema."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call | call_fields]}


def make_chat_tokenizer(template, adds_bos=False):
    tokenizer = tiny_models.make_byte_tokenizer()
    tokenizer.add_special_tokens(
        {
            "bos_token": "<s>",
            "eos_token": "</s>",
            "extra_special_tokens": ["<start>", "<end>", "<call>", "<result>"],
        }
    )
    tokenizer.chat_template, tokenizer.add_bos_token = template, adds_bos
    return tokenizer


def tokenize_chat(tokenizer, messages, **options):
    """Return the tokenized corpus of `messages`, and its scored spans as text."""
    return tokenize_row(tokenizer, to_corpus([messages]), **options)


def tokenize_row(tokenizer, corpus, **options):
    """Return `corpus`, which has one row, tokenized, and its scored spans as text."""
    corpus = tokenize_corpus(corpus, tokenizer, Options(**options))
    (document,) = corpus.documents
    edges = np.flatnonzero(np.diff(document.loss_mask, prepend=False, append=False))
    spans = [document.ids[start:stop] for start, stop in edges.reshape(-1, 2)]
    return corpus, list(map(tokenizer.decode, spans))
