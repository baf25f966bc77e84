"""The content of the HTML page and of a notebook's tables, without a browser."""

import re
from dataclasses import replace
from html import unescape
from html.parser import HTMLParser

import pytest

import pplmeter
from helpers import tiny_models
from helpers.result_factories import (
    make_comparison,
    make_mixed_rows,
    make_result,
    make_rows_containing,
    make_token_table,
)
from pplmeter.report.html import render_notebook_html, render_page
from pplmeter.results import GroupResult, Passage, PassageSegment, ResultList

TEXT = "x<script>alert(1)</script> 한국어 & 日本語 😀"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.token_texts, self.color_classes, self.is_in_token = (
            [],
            [],
            [],
            False,
        )
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        attribute_map = dict(attributes)
        assert not {"src", "href", "onerror"} & set(attribute_map)
        if (
            is_in_token := tag == "span"
            and attribute_map.get("class") != "gauge"
            and "title" in attribute_map
        ):
            self.color_classes.append(attribute_map["class"])
        self.is_in_token = is_in_token

    def handle_endtag(self, tag):
        self.is_in_token = False

    def handle_data(self, data):
        if self.is_in_token:
            self.token_texts.append(data)


def extract_text(html):
    return " ".join(unescape(re.sub("<.*?>", "", html)).split())


@pytest.mark.parametrize("is_comparison", [False, True])
def test_passages_are_escaped_and_contain_whole_characters(tmp_path, is_comparison):
    model, path = tiny_models.make_model(), tmp_path / "page.html"
    if is_comparison:
        candidate = tiny_models.make_model(seed=1)
        pplmeter.compare(
            model, candidate, TEXT, tiny_models.make_byte_tokenizer(), html=path
        )
    else:
        pplmeter.score(model, TEXT, tiny_models.make_byte_tokenizer(), html=path)
    page = ParsedPage(html := path.read_text(encoding="utf-8"))
    assert page.token_texts == list(TEXT) and page.color_classes[0] == "context"
    assert page.tags.count("script") == 1
    assert ("Change in loss" in html) == is_comparison


@pytest.mark.parametrize("render", [render_page, render_notebook_html])
def test_names_and_messages_are_escaped(render):
    user_text = "\"'><img src=x onerror=alert(1)>{{ 7 * 7 }}</title>"
    html = render(make_rows_containing(user_text))
    assert (
        ParsedPage(html).tags
        == ParsedPage(render(make_rows_containing("x" * len(user_text)))).tags
    )
    assert user_text in unescape(html)


def test_notebook_tables_have_no_styles_or_scripts():
    html = ResultList(make_mixed_rows())._repr_html_()
    assert "+8.2%" in html and not {"style", "script"} & set(ParsedPage(html).tags)
    assert "20.0000" in make_result()._repr_html_()


@pytest.mark.parametrize(
    "sentence",
    [
        "raises perplexity 8.2%, between 5.7% and 10.8%, at 42% of the size; its "
        "top-1 prediction differs on 19.0% of tokens (KL 0.0900).",
        "org/better lowers perplexity 3.0%, between 2.1% and 3.9%, at 100% of",
        "org/tiny-change raises perplexity 0.012%, between 0.008% and 0.016%,",
        "org/same leaves perplexity unchanged, at 42% of the size; its top-1 "
        "prediction is always the reference's (KL 0.0000).",
        "org/short has no verdict: perplexity moves +20.0%,",
        "org/wild raises perplexity to 4,000x,",
        "org/other-tokens raises bits per byte 2.0%, between 1.0% and 3.0%,",
        "org/old raises perplexity 10.0%, between 6.9% and 13.2%; its top-1",
        "gates undecided Based on a sample: 20 random windows of 62. It could have "
        "missed damage in up to 12% of the text (95% confidence).",
        "org/tiny-change passes the gates.",
        "org/lost could not be measured. error out of memory",
        "org/base has a perplexity of 20.00, between 19.00 and 21.00.",
    ],
)
def test_each_row_has_its_sentence(sentence):
    assert sentence in extract_text(render_page(make_mixed_rows()))


def test_the_smallest_candidate_that_passes_the_gates_is_named():
    rows = [
        make_comparison(name, passed=name != "c", stored_bytes=size)
        for name, size in {"a": 90, "b": 70, "c": 50}.items()
    ]
    assert "2 candidates pass the gates. The smallest of them is b." in render_page(
        rows
    )


def test_the_worst_group_is_named():
    verdicts = {1.3: "undecided", 1.2: "worse", 1.1: "worse"}
    groups = [
        GroupResult(f"g{n}", 900, 3.0, 20.0, ratio=ratio, verdict=verdict)
        for n, (ratio, verdict) in enumerate(verdicts.items())
    ]
    html = render_page([make_comparison(groups=groups)])
    assert "Worse in 2 of 3 groups, most in g1: +20.0%." in html


def test_every_column_is_defined():
    html = render_page(make_mixed_rows())
    headers = set(re.findall('<th scope="col".*?>(.*?)<', html))
    self_explanatory = {
        "model",
        "group",
        "tokens",
        "what ran",
        "condition",
        "value",
        "measure",
    }
    undefined = headers - self_explanatory - set(re.findall("<dt>(.*?)<", html))
    assert undefined == {"stride 64", "stride 128"}


def test_the_color_scale_is_fixed_and_ignores_rounding_error():
    def get_color_classes(*changes):
        segments = [PassageSegment("w", 1, 3 + change, 3.0) for change in changes]
        row = make_comparison(
            tokens=make_token_table(0.1), passages=[Passage(0, None, 1, segments)]
        )
        return ParsedPage(render_page([row])).color_classes

    assert get_color_classes(1e-6, -1e-6) == ["u0", "d0"]
    assert get_color_classes(0.3) == ["u2"] and get_color_classes(0.3, 9, -2.5) == [
        "u2",
        "u5",
        "d5",
    ]


def test_page_size_is_independent_of_text_length(llama, word_tokenizer, tmp_path):
    path = tmp_path / "page.html"
    text = tiny_models.make_text(tiny_models.make_token_ids(100_000))
    pplmeter.score(llama, text, word_tokenizer, protocol="gptq", html=path)
    assert path.stat().st_size < 70_000


def test_a_group_is_worse_only_by_its_verdict():
    group = GroupResult("g", 900, 3.0, 20.0, None, 3.0, 20.0, 1.01, (1.001, 1.02), 0.1)
    groups = [replace(group, verdict="not distinguishable")] * 2
    html = render_page([make_comparison(groups=groups)])
    assert "Worse in" not in html and "an interval can exclude zero" in html


def test_a_truncated_group_table_starts_with_the_group_that_the_summary_names():
    groups = [
        GroupResult(f"g{n}", 9000 - n, 3.0, 20.0, ratio=1 + n / 999, verdict="worse")
        for n in range(200)
    ]
    html = render_page([make_comparison(groups=groups)])
    assert "most in g199:" in html and "the worst 60 of 200 groups" in html
    assert re.findall(r"<bdi>g(\d+)<", html) == [str(n) for n in range(199, 139, -1)]
