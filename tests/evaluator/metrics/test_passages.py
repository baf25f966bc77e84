"""The selection of passages, and the merging of their tokens into graphemes."""

import numpy as np
import pytest

import pplmeter
from helpers import tiny_models
from helpers.result_factories import make_result
from pplmeter.data.documents import Document
from pplmeter.data.tokenization.corpus import TokenizedCorpus
from pplmeter.data.tokenization.document import TokenizedDocument
from pplmeter.metrics.passages import PASSAGE_COUNT, add_passages
from pplmeter.results import DocumentResult, GroupResult


def select_passages(*documents, labels=None, fields=None, **columns):
    """Each of `documents` is a text, with one token per byte, and {position: loss}.

    `labels` are their groups, `fields` are set on the result, and `columns` are added
    to its per-token arrays.
    """
    tokenized, table = [], []
    for index, (text, losses) in enumerate(documents):
        size = len(data := text.encode())
        document = Document(data, id=f"d{index}", group=labels and labels[index])
        tokenized.append(
            TokenizedDocument(document, np.zeros(size), np.arange(size + 1))
        )
        table += [(index, *pair) for pair in losses.items()]
    names = "document", "position", "loss"
    tokens = dict(zip(names, map(np.array, zip(*table, strict=True)), strict=True))
    row = make_result(tokens=tokens | columns, **fields or {})
    return add_passages(row, TokenizedCorpus("text", None, (), tokenized)).passages


def make_uniform_document(text, loss, start=0):
    return text, dict.fromkeys(range(start, len(text.encode())), loss)


def list_segments(passage):
    return [(segment.text, segment.tokens, segment.loss) for segment in passage.pieces]


def test_a_character_of_several_tokens_has_their_sum():
    (passage,) = select_passages(("a한😀", {n: float(n) for n in range(8)}))
    assert list_segments(passage) == [
        ("a", 1, 0),
        ("한", 3, 1 + 2 + 3),
        ("😀", 4, 4 + 5 + 6 + 7),
    ]


def test_combining_marks_and_joined_emoji_form_one_segment():
    (passage,) = select_passages(make_uniform_document("بَe\u0301👩\u200d💻x", 1.0))
    assert [segment.text for segment in passage.pieces] == [
        "بَ",
        "e\u0301",
        "👩\u200d💻",
        "x",
    ]


def test_a_character_on_the_boundary_of_two_passages_appears_once():
    text = "".join(map(chr, range(0xAC00, 0xAC00 + 100)))
    passages = sorted(
        select_passages(make_uniform_document(text, 1.0, start=1)),
        key=lambda p: p.position,
    )
    segments = [segment for passage in passages for segment in passage.pieces]
    assert len(passages) > 2 and "".join(segment.text for segment in segments) == text
    assert [segment.loss for segment in segments] == [2] + [3] * 99


def test_unscored_context_precedes_the_scored_tokens():
    chat = "Q: one? A: yes Q: two? A: no", {11: 1.0, 12: 1.0, 13: 1.0, 26: 5.0, 27: 5.0}
    second, first = select_passages(chat)
    assert list_segments(first)[:2] == [("Q: one? A: ", 0, None), ("y", 1, 1)]
    assert list_segments(second) == [
        (" Q: two? A: ", 0, None),
        ("n", 1, 5),
        ("o", 1, 5),
    ]
    assert (second.id, second.position) == ("d0", 26)


def test_a_scored_bos_is_not_in_any_passage():
    (passage,) = select_passages(("ab", {-1: 9.0, 0: 1.0, 1: 2.0}))
    assert list_segments(passage) == [("a", 1, 1), ("b", 1, 2)]
    assert select_passages(("ab", {-1: 9.0})) == []


def test_passages_are_distributed_over_the_documents():
    passages = select_passages(
        make_uniform_document("x" * 6400, 9.0),
        *(make_uniform_document("y" * 64, n) for n in range(8)),
    )
    assert [passage.document for passage in passages] == [0, 8, 7, 6, 5, 4]


def test_two_token_documents_do_not_displace_long_spans():
    passages = select_passages(
        *[make_uniform_document("ab", 15.0)] * 200,
        make_uniform_document("x" * 256, 3.0),
    )
    assert [passage.document == 200 for passage in passages] == [True] * 4 + [False] * 2


@pytest.mark.parametrize("loss, expected_count", [(4.0, 0), (15.0, 2)])
def test_short_spans_with_high_excess_loss_take_two_slots(loss, expected_count):
    long_documents = [make_uniform_document("x" * 64, 3.1)] * 6 + [
        make_uniform_document("y" * 64, 2.9)
    ] * 6
    passages = select_passages(
        *long_documents, *[make_uniform_document("ab", loss)] * 5
    )
    assert [passage.document >= 12 for passage in passages].count(
        True
    ) == expected_count


@pytest.mark.parametrize("is_paired", [False, True])
def test_the_selection_matches_a_naive_loop(is_paired):
    losses, reference_losses = np.random.default_rng(0).uniform(0, 9, (2, 6400))
    columns = {"reference_loss": reference_losses} if is_paired else {}
    passages = select_passages(("x" * 6400, dict(enumerate(losses))), **columns)
    values = (losses - reference_losses * is_paired).tolist()
    starts = sorted(
        range(0, 6400, 64), key=lambda start: -sum(values[start : start + 64])
    )
    assert [passage.position for passage in passages] == starts[:PASSAGE_COUNT]
    expected = reference_losses[starts[0]] if is_paired else None
    assert passages[0].pieces[0].reference_loss == pytest.approx(expected)


def test_passages_are_loaded_from_the_output_directory(llama, word_tokenizer, tmp_path):
    row = pplmeter.score(
        llama,
        tiny_models.make_text(tiny_models.make_token_ids(200)),
        word_tokenizer,
        out=tmp_path,
    )
    (stored,) = pplmeter.load(tmp_path)
    assert stored.passages == row.passages != []


@pytest.mark.parametrize("group_count", [3, 9, 70])
def test_each_groups_worst_passage_comes_first(group_count):
    losses = np.random.default_rng(0).uniform(0, 9, (group_count, 3))
    labels = [f"g{index}" for index in range(group_count)]
    groups = [
        GroupResult(label, 192, group_losses.mean(), 1.0)
        for label, group_losses in zip(labels, losses, strict=True)
    ]
    passages = select_passages(
        *(make_uniform_document("x" * 64, loss) for loss in losses.flat),
        labels=np.repeat(labels, 3).tolist(),
        fields={"groups": groups},
    )
    ranking = np.argsort(-losses.mean(axis=1))[:60]
    expected = [
        (labels[index], 3 * index + losses[index].argmax()) for index in ranking
    ]
    actual = [(passage.group, passage.document) for passage in passages]
    assert actual[: len(expected)] == expected
    assert len(set(actual)) == len(actual) == max(len(expected), PASSAGE_COUNT)


def test_the_worst_document_has_a_passage():
    sizes_and_losses = [(64, 5.0)] * 8 + [(6400, 4.0)]
    documents = [
        DocumentResult(index, False, size, loss, 1.0)
        for index, (size, loss) in enumerate(sizes_and_losses)
    ]
    passages = select_passages(
        *(make_uniform_document("x" * size, loss) for size, loss in sizes_and_losses),
        fields={"documents": documents},
    )
    assert passages[0].document == 8 and len(passages) == PASSAGE_COUNT
