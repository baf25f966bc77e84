"""The loss of chats and prompt-completion pairs covers only the completions."""

import math

import numpy as np
import pytest
import transformers

import pplmeter
from helpers import tiny_models
from helpers.chats import (
    CHATML,
    END_FOR,
    FOR_EACH,
    GENERATION_PROMPT,
    SAMPLE_CHAT,
    make_chat,
    make_chat_tokenizer,
)
from helpers.data_files import write_jsonl
from pplmeter.data.tokenization.corpus import tokenize_corpus
from pplmeter.options import Options


def compute_position_losses(model, ids, positions, window, stride, bos):
    """Return the loss at each of `positions`, in the first window that predicts it."""
    first_losses, capacity = {}, window - len(bos)
    for start in range(0, len(ids), stride):
        losses = tiny_models.compute_row_losses(
            model, bos + ids[start : start + capacity] + [0]
        )[:-1]
        for position, loss in enumerate(losses, start + 1 - len(bos)):
            first_losses.setdefault(position, loss)
    return [first_losses[position] for position in positions]


@pytest.fixture(scope="module", params=["chats", "pairs"])
def prompted_dataset(request, tmp_path_factory):
    """A corpus with long prompts, its tokenizer, and each row's ids and positions."""
    turn = "{{ ' w3 ' if m.role == 'user' else ' w4 ' }}{{ m.content }} </s>"
    template = "{{ bos_token }}" + FOR_EACH + turn + END_FOR + GENERATION_PROMPT % " w4"
    tokenizer = tiny_models.make_tokenizer("<s> $A", chat_template=template)
    rows, targets = [], []
    for n in range(12):
        q, a, q2, a2 = (
            tiny_models.make_token_ids(k, 4 * n + k) for k in (1 + 9 * n, 5 + n, 3, 20)
        )
        row = {"id": f"q{n}", "topic": "odd" if n % 2 else "even"}
        if request.param == "chats":
            rows.append(
                row | {"text": make_chat(*map(tiny_models.make_text, (q, a, q2, a2)))}
            )
            parts = [3, *q, 2, 4], [*a, 2], [3, *q2, 2, 4], [*a2, 2]
        else:
            rows.append(
                row
                | {
                    "q": tiny_models.make_text(q) + " ",
                    "text": tiny_models.make_text(a + a2),
                }
            )
            parts = q, a + a2
        loss_mask = [k % 2 for k, part in enumerate(parts) for _ in part]
        targets.append((sum(parts, []), np.flatnonzero(loss_mask).tolist()))
    path = write_jsonl(tmp_path_factory.mktemp("prompted_dataset") / "a.jsonl", rows)
    prompt = "q" if request.param == "pairs" else None
    corpus = pplmeter.read(path, prompt_column=prompt, group_by="topic", id_column="id")
    return corpus, tokenizer, targets


def compute_expected_losses(model, targets):
    return [
        compute_position_losses(model, ids, positions, 32, 8, [tiny_models.BOS])
        for ids, positions in targets
    ]


def test_score_matches_model_logits(llama, prompted_dataset):
    corpus, tokenizer, targets = prompted_dataset
    result, rows = (
        pplmeter.score(llama, corpus, tokenizer, 32, 8),
        compute_expected_losses(llama, targets),
    )
    assert result.tokens["loss"] == pytest.approx(sum(rows, []), rel=2e-5)
    assert [d.id for d in result.documents] == [f"q{n}" for n in range(12)]
    assert [d.loss for d in result.documents] == pytest.approx([*map(np.mean, rows)])
    groups = {"even": np.mean(sum(rows[::2], [])), "odd": np.mean(sum(rows[1::2], []))}
    assert {g.group: g.loss for g in result.groups} == pytest.approx(groups)
    words = [
        tiny_models.make_text([ids[i]]) for ids, positions in targets for i in positions
    ]
    assert result.bytes_scored == sum(len(word) + 1 for word in words)
    assert result.bits_per_byte is not None
    sample = pplmeter.score(llama, corpus, tokenizer, 32, 8, sample=9)
    locations = zip(sample.tokens["document"], sample.tokens["position"], strict=True)
    expected = [rows[d][targets[d][1].index(position)] for d, position in locations]
    assert 9 <= sample.windows < result.windows  # each group may add some
    assert sample.tokens["loss"] == pytest.approx(expected, rel=2e-5)


def test_compare_matches_model_logits(llama, prompted_dataset, tmp_path):
    corpus, tokenizer, targets = prompted_dataset
    candidate = tiny_models.make_model(seed=1)
    candidate_losses, reference_losses = (
        compute_expected_losses(candidate, targets),
        compute_expected_losses(llama, targets),
    )
    tokenizers = [
        tokenizer,
        tiny_models.make_tokenizer("<s> $A"),
    ]  # the candidate has no template
    for _ in "measured", "resumed":
        (row,) = pplmeter.compare(
            llama, candidate, corpus, tokenizers, 32, 8, out=tmp_path
        )
        assert row.tokens["loss"] == pytest.approx(sum(candidate_losses, []), rel=2e-5)
        loss_delta = np.mean(sum(candidate_losses[1::2], [])) - np.mean(
            sum(reference_losses[1::2], [])
        )
        assert row.groups[1].ratio == pytest.approx(math.exp(loss_delta), rel=2e-5)
        assert row.documents[3].reference_loss == pytest.approx(
            np.mean(reference_losses[3])
        )
        assert row.kl > 0
    assert pplmeter.load(tmp_path)[0].groups == row.groups


def test_different_template_counts_as_different_tokenizer(llama):
    tokenizers = [
        make_chat_tokenizer(CHATML),
        make_chat_tokenizer("Be brief." + CHATML),
    ]
    (row,) = pplmeter.compare(llama, llama, [SAMPLE_CHAT] * 3, tokenizers)
    assert row.ratio is None
    assert row.loss == pytest.approx(
        pplmeter.score(llama, [SAMPLE_CHAT] * 3, tokenizers[1]).loss
    )


@pytest.mark.parametrize(
    "prompt, answer, scored",
    [
        ("Answer: ", "Paris", " Paris"),
        ("Answer:", " Paris", " Paris"),
        ("a Par", "is", " Paris"),
    ],
)
def test_token_that_overlaps_completion_is_scored(tmp_path, prompt, answer, scored):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": prompt, "a": answer}])
    corpus = pplmeter.read(path, "a", prompt_column="q")
    (document,) = tokenize_corpus(corpus, tokenizer, Options()).documents
    assert document.ids.tolist() == tokenizer(prompt + answer)["input_ids"]
    assert tokenizer.decode(document.ids[document.loss_mask]) == scored


def test_pairs_with_tokenizer_without_offsets(llama, tmp_path):
    rows = [{"q": "한?", "text": "ab"}, {"q": "none", "text": ""}]
    corpus = pplmeter.read(write_jsonl(tmp_path / "a.jsonl", rows), prompt_column="q")
    result = pplmeter.score(llama, corpus, transformers.ByT5Tokenizer())
    assert result.tokens["token"].tolist() == [byte + 3 for byte in b"ab"]


def test_prompt_messages_are_not_scored(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"q": SAMPLE_CHAT[:3], "a": SAMPLE_CHAT[3:]}]
    )
    corpus, tokenizer = (
        pplmeter.read(path, "a", prompt_column="q"),
        make_chat_tokenizer(CHATML),
    )
    (document,) = tokenize_corpus(corpus, tokenizer, Options()).documents
    assert (
        tokenizer.decode(document.ids[document.loss_mask]) == "<think>r</think>A<end>"
    )
