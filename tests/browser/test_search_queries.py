"""Queries of several words, corrections and index failures, in both browsers."""

from urllib.parse import urlsplit

import pytest

from helpers.views import PHONE

PERPLEXITY = "02-loss.html#step-5"
PADDING = "04-padding.html#padding"
QUANTIZATION = "11-quantising.html#quantising"
SCORING = "15-scorer.html#scorer"
EXPECTED_QUERIES = {
    "": {
        PERPLEXITY: [
            "퍼플렉시티 계산",
            "퍼플렉시티계산",
            "퍼플렉시티 구하는 공식",
            "퍼플렉시티는 어떻게 계산하나요?",
            "how to compute perplexity",
        ],
        PADDING: ["패딩 제거", "패딩제거", "패딩을 빼는 이유", "패딩 토큰 처리"],
        QUANTIZATION: ["양자화 방법", "양자화하는 법", "양자화 원리", "4비트 양자화"],
        SCORING: ["모델 재는 법", "모델 평가 방법"],
        "01-logits.html#overflow": ["소프트맥스 오버플로"],
        "manual-start.html#manual-start": ["설치 방법"],
    },
    "ja/": {
        PERPLEXITY: [
            "パープレキシティの計算方法",
            "パープレキシティ計算",
            "パープレキシティの求め方",
            "パープレキシティはどうやって計算する？",
        ],
        PADDING: ["パディングの除去", "なぜパディングを除くのか", "パディング処理"],
        QUANTIZATION: ["量子化の方法", "量子化のやり方", "量子化したい"],
        SCORING: ["モデルを測る方法", "モデルの測り方", "モデルの評価方法"],
        "manual-models.html#adapters": ["アダプターの使い方"],
        "manual-start.html#manual-start": ["インストール方法"],
    },
}

# The location of the first result of each query.
GET_FIRST_RESULTS = """queries => Object.fromEntries(queries.map(query => {
  const input = document.querySelector("[name=query]");
  input.value = query;
  input.dispatchEvent(new Event("input"));
  const link = document.querySelector(".search a");
  return [query, link && link.pathname.split("/").at(-1) + link.hash];
}))"""


def open_search(tab, url):
    tab.open(url, PHONE)
    tab.find(".search-button").click()


def type_query(tab, query):
    """Type `query`, and return the status line once there is a result."""
    field = tab.find("[name=query]")
    field.clear()
    field.send_keys(query)
    tab.find(".search a")
    return tab.find(".search [role=status]").text


def get_first_location(tab):
    url = urlsplit(tab.find(".search a").get_attribute("href"))
    return f"{url.path.rpartition('/')[2]}#{url.fragment}"


def test_several_words_lead_to_the_section_that_teaches(browser_tab, base_url, edition):
    expected = {
        query: location
        for location, queries in EXPECTED_QUERIES[edition].items()
        for query in queries
    }
    open_search(browser_tab, base_url + edition + "index.html")
    type_query(browser_tab, "loss")
    assert browser_tab.evaluate(GET_FIRST_RESULTS, list(expected)) == expected


def test_a_generic_word_keeps_the_first_result_of_every_glossary_term(
    browser_tab, base_url, edition
):
    open_search(browser_tab, base_url + edition + "glossary.html")
    type_query(browser_tab, "loss")
    terms = browser_tab.evaluate(
        "() => [...document.querySelectorAll('td a strong')].map(e => e.textContent)"
    )
    assert len(terms) > 50
    expected = browser_tab.evaluate(GET_FIRST_RESULTS, terms)
    suffixes = ("の方法", "の仕組み") if edition else (" 방법", " 개념 설명")
    for suffix in suffixes:
        actual = browser_tab.evaluate(GET_FIRST_RESULTS, [t + suffix for t in terms])
        assert {term: actual[term + suffix] for term in terms} == expected, suffix


def test_the_status_names_a_corrected_query(browser_tab, base_url, edition):
    typo, term = ("プディング", "パディング") if edition else ("푸딩", "패딩")
    quote = "「{}」".format if edition else "‘{}’".format
    open_search(browser_tab, base_url + edition + "index.html")
    for query in (typo, f"{term} zzzzqq"):  # misspelled, and absent from the book
        status = type_query(browser_tab, query)
        assert quote(query) in status and quote(term) in status
        assert get_first_location(browser_tab) == PADDING
    assert term not in type_query(browser_tab, term)


@pytest.mark.parametrize("base_url", ["http"], indirect=True)
@pytest.mark.parametrize(
    ("edition", "action"), [("", "button"), ("ja/", "typing"), ("", "reopening")]
)
def test_the_index_is_requested_again_after_a_failure(
    browser_tab, base_url, edition, action, fail_next_request
):
    fail_next_request(f"/site/{edition}search-index.js", truncate=action == "button")
    open_search(browser_tab, base_url + edition + "index.html")
    retry_button = browser_tab.find(".search .retry")
    browser_tab.wait_until(retry_button.is_displayed)
    status = browser_tab.find(".search [role=status]").text
    assert ("読み込めません" if edition else "못했습니다") in status

    if action == "button":
        retry_button.click()
    elif action == "typing":
        browser_tab.find("[name=query]").send_keys("p")
    else:
        browser_tab.find(".search header button").click()
        browser_tab.find(".search-button").click()
    browser_tab.wait_until(lambda: browser_tab.evaluate("() => !!window.SEARCH_INDEX"))
    type_query(browser_tab, "padding")
    assert get_first_location(browser_tab) == PADDING
    assert not retry_button.is_displayed()
