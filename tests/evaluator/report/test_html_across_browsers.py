"""What a reader finds on the page, in both Chromium and Firefox."""

import copy
import json
import re
from itertools import combinations

import numpy as np
import pytest

import pplmeter
from helpers import tiny_models
from helpers.result_factories import (
    make_comparison,
    make_document,
    make_mixed_rows,
    make_result,
)
from helpers.views import DESKTOP, PHONE
from pplmeter.report.html import render_page

GET_BOXES = """(parent, selector) => [...parent.querySelectorAll(selector)].map(
  element => ({...element.getBoundingClientRect().toJSON(), text: element.textContent})
)"""


@pytest.fixture
def open_report(browser_tab, tmp_path):
    """Return a function that opens the page of `rows` at `viewport`."""

    def open_rows(rows, viewport=DESKTOP):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.html"
        path.write_text(render_page(rows), encoding="utf-8")
        browser_tab.open(path.as_uri(), viewport)
        return browser_tab

    return open_rows


@pytest.fixture(scope="module")
def multilingual_rows(tmp_path_factory):
    """A stored comparison whose candidate is mildly worse at every Japanese character.

    It is also far worse at "z", of which seven of 60 English documents have a burst.
    """
    directory = tmp_path_factory.mktemp("multilingual")
    texts = {f"en-{n}": "plain text " * 5 + "z" * 24 * (n < 7) for n in range(60)}
    texts |= {f"ja-{n}": "あいうえお" * 5 for n in range(8)}
    texts |= {f"ko-{n}": "가나다라마" * 5 for n in range(8)}
    records = [
        {"id": key, "lang": key[:2], "text": text} for key, text in texts.items()
    ]
    (path := directory / "text.jsonl").write_text("\n".join(map(json.dumps, records)))
    reference, tokenizer = tiny_models.make_model(), tiny_models.make_byte_tokenizer()
    penalties = {
        tokenizer.encode(character, add_special_tokens=False)[0]: penalty
        for character, penalty in (("あ", 2), ("z", 6))
    }

    def penalize_logits(module, inputs, logits):
        for token_id, penalty in penalties.items():
            logits[..., token_id] -= penalty

    candidate = copy.deepcopy(reference)
    candidate.lm_head.register_forward_hook(penalize_logits)
    corpus = pplmeter.read(str(path), "text", group_by="lang", id_column="id")
    pplmeter.compare(reference, candidate, corpus, tokenizer, out=directory / "out")
    return pplmeter.load(directory / "out")


def get_texts(tab, selector):
    return [element.text for element in tab.find_all(selector)]


def get_color(tab, selector, pseudo_element=None, name="backgroundColor"):
    """Return the red, green and blue of the property `name` of `selector`."""
    function = "(element, pseudo, name) => getComputedStyle(element, pseudo)[name]"
    color = tab.evaluate(function, tab.find(selector), pseudo_element, name)
    return [float(channel) for channel in re.findall(r"[\d.]+", color)[:3]]


def test_the_sentence_says_how_far_the_predictions_moved(open_report):
    row = make_comparison(
        ratio=1.001,
        ratio_interval=(0.99, 1.012),
        verdict="not distinguishable",
        kl=0.07,
        top1_agreement=0.84,
    )
    assert get_texts(open_report([row]), ".sentence") == [
        "org/small shows no clear change in perplexity (+0.10%, between -1.00% and "
        "+1.20%), at 42% of the size, but its top-1 prediction differs on 16.0% of "
        "tokens (KL 0.0700)."
    ]


def test_the_first_passage_is_from_the_worst_group(open_report, multilingual_rows):
    tab = open_report(multilingual_rows)
    assert "most in ja:" in tab.find(".cards").text
    assert get_texts(tab, ".passage .group")[:3] == ["ja", "en", "ko"]
    japanese, english, korean, *_ = get_texts(tab, "blockquote")
    assert "あいうえお" in japanese and "zzz" in english and "가나다" in korean
    positions = [
        (quote.rect["y"], quote.rect["x"]) for quote in tab.find_all(".passage")
    ]
    assert positions == sorted(positions)


def test_the_worst_document_is_marked_and_named(open_report, multilingual_rows):
    tokens = multilingual_rows[0].tokens
    deltas = tokens["loss"] - tokens["reference_loss"].astype(float)
    expected = np.bincount(tokens["document"], deltas - deltas.mean()).argmax()
    tab = open_report(multilingual_rows)
    assert get_texts(tab, "tr.worst th") == [f"{expected} worst"]
    text = tab.find(".detail").text
    assert f"Document {expected} (en-{expected}) is the worst: it has the most" in text
    assert "20 of 76 documents" in text
    assert f"Document {expected} (" in " ".join(get_texts(tab, "figcaption"))


def test_the_chart_says_which_documents_it_omits(open_report, llama, word_tokenizer):
    lengths = 300, 10, 300, 20, 300
    texts = [tiny_models.make_text(tiny_models.make_token_ids(n)) for n in lengths]
    tab = open_report([pplmeter.score(llama, texts, word_tokenizer, per_document=True)])
    assert len(tab.find_all(".curves figure:last-child circle")) == 3
    note = "Not plotted: 2 documents with fewer than 32 scored tokens."
    assert note in get_texts(tab, ".omission")


def test_two_strides_are_compared_and_overlaid(open_report, llama, word_tokenizer):
    text = tiny_models.make_text(tiny_models.make_token_ids(2000))
    rows = pplmeter.score(llama, text, word_tokenizer, window=64, stride=[32, 64])
    tab = open_report(rows)
    sentence = tab.find(".stride-difference").text
    percent, direction = re.search(r"([\d.]+)% (higher|lower)", sentence).groups()
    actual = float(percent) * (1 if direction == "higher" else -1)
    expected = 100 * (rows[1].perplexity / rows[0].perplexity - 1)
    assert actual == pytest.approx(expected, rel=0.06)
    assert get_texts(tab, ".strides span") == ["stride 32", "stride 64"]
    by_context, by_position = tab.find_all(".curves svg")
    assert len(tab.evaluate(GET_BOXES, by_position, "polyline")) == 2
    # At stride 32, only the first window has contexts shorter than 32 tokens.
    overlapping, disjoint = tab.evaluate(GET_BOXES, by_context, "polyline")
    assert overlapping["left"] > disjoint["left"] + 0.45 * disjoint["width"]
    assert get_texts(tab, ".omission")[0].startswith(
        "Stride 32. Not plotted by context"
    )
    legend, lines = (
        [
            get_color(tab, f"{parent} .series-{n} polyline", name="stroke")
            for n in (0, 1)
        ]
        for parent in (".strides", ".curves")
    )
    assert legend == lines and lines[0] != lines[1]


def test_a_documents_id_and_ratio_fit_a_phone_together(open_report):
    names = "q-7", "corpus/2026/very_long_document_name_" + "x" * 60, "日本語の文書" * 5
    documents = [make_document(n, 123456, n / 9, name) for n, name in enumerate(names)]
    tab = open_report([make_comparison(documents=documents)], PHONE)
    for row in tab.find_all(".detail tbody tr"):
        name, ratio = tab.evaluate(GET_BOXES, row, "[data-name=id], [data-name=ratio]")
        for box in name, ratio:
            assert 0 <= box["left"] < box["right"] <= PHONE["width"]
        assert 0 <= ratio["top"] - name["bottom"] < 10
    assert tab.evaluate(
        "e => e.scrollWidth <= e.clientWidth", tab.find(".detail .scroll")
    )


@pytest.mark.parametrize("viewport", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_no_chart_labels_touch(open_report, viewport):
    names = "Q4_K_M Q4_K_S Q5_K_M IQ4_XS W4A16-GPTQ bfloat16 int8 nf4 양자화".split()
    clustered = [
        make_comparison(name, 1.002 + n / 1e4, stored_bytes=84_000_000 + n)
        for n, name in enumerate(names)
    ]
    unsized = make_result(stored_bytes=None)
    for rows in (
        [*clustered, make_comparison("Q2_K", 1.38)],
        [make_comparison(f"c{n}", 1 + n / 1e4, unsized) for n in range(1, 25)],
        make_mixed_rows(),
    ):
        tab = open_report(rows, viewport)
        assert len(tab.find_all(".label")) >= 11
        for chart in tab.find_all("figure svg"):
            boxes = tab.evaluate(GET_BOXES, chart, "text")
            for box in boxes:
                assert 0 <= box["left"] < box["right"] <= viewport["width"], box["text"]
                assert box["height"] >= 12, box["text"]
            for a, b in combinations(boxes, 2):
                assert max(a["left"], b["left"]) > min(a["right"], b["right"]) or max(
                    a["top"], b["top"]
                ) > min(a["bottom"], b["bottom"]), (a["text"], b["text"])


@pytest.mark.parametrize("has_gates", [True, False])
def test_the_winner_stands_out_on_a_phone(open_report, has_gates):
    rows = [
        make_comparison("loser", 1.38, passed=False if has_gates else None),
        make_comparison("best", 1.035, passed=True if has_gates else None),
    ]
    tab = open_report(rows, PHONE)
    badge = "recommended" if has_gates else "lowest loss"
    assert get_texts(tab, ".cards .badge") == [badge]
    assert get_texts(tab, "tr.winner th") == [f"best {badge}"]
    assert "best " in tab.find(".selection").text
    for position, channel in ("first", 0), ("last", 1):  # red, then green
        card = f".cards li:{position}-child"
        colors = [
            get_color(tab, card, "::before"),
            get_color(tab, f"{card} .gauge i"),
            get_color(tab, f".marker:nth-of-type({4 + channel}) circle", name="fill"),
        ]
        assert [np.argmax(color) for color in colors] == [channel] * 3
    for selector in ".cards .winner .verdict", "tr.winner [data-name=verdict]":
        assert np.ptp(get_color(tab, selector, name="color")) < 30  # gray
