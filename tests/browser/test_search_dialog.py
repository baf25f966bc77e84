"""The search dialog, and the navigation to a result."""

import re
from urllib.parse import urlsplit

from playwright.sync_api import expect

from helpers.views import EACH_SCHEME, EACH_VIEWPORT, PHONE

# The highlighted words that are not collapsed, covered or outside the viewport.
GET_VISIBLE_HIGHLIGHTS = """() =>
[...CSS.highlights.get("search-match") ?? []].filter(range => {
  const box = range.getClientRects()[0];
  const top = box && document.elementFromPoint(box.right - 2, box.y + box.height / 2);
  return top && range.intersectsNode(top) && top.closest("article [data-passage]");
}).map(range => range.toString().toLowerCase())"""


def open_search(page, query):
    page.locator(".search-button").click()
    page.locator("[name=query]").fill(query)
    page.locator(".search a").first.wait_for()


def open_result(page, result):
    """Click the link `result`, and return the highlighted words in the viewport."""
    url = result.evaluate("a => a.href")
    result.click()
    page.wait_for_url(url)
    page.wait_for_function(f"() => ({GET_VISIBLE_HIGHLIGHTS})().length")
    return page.evaluate(GET_VISIBLE_HIGHLIGHTS)


@EACH_VIEWPORT
@EACH_SCHEME
def test_a_definition_is_in_view_after_navigation(page, base_url, edition, viewport):
    page.set_viewport_size(viewport)
    page.goto(base_url + edition + "index.html")
    open_search(page, "log_softmax")
    assert "log_softmax" in open_result(page, page.locator(".search a").first)
    expect(page.locator('[id="loss.log_softmax"]')).to_be_in_viewport()


@EACH_VIEWPORT
def test_a_match_is_expanded_and_scrolled_into_view(
    page, base_url, edition, page_names, viewport
):
    page.set_viewport_size(viewport)
    hidden = {  # an element that can hide a match, and a pattern for its text
        "details:not([open]) > p": r"[\w ]{8,}",
        "pre > code": r"(?m)(?<=.{70})\b[a-z_]{6,}(?=\W*$)",
        "td:last-child": r"[\w ]{8,}",
    }
    for selector, words in hidden.items():
        for name in page_names:
            page.goto(base_url + edition + name)
            texts = page.locator(f"article {selector}").all_text_contents()
            if queries := re.findall(words, "\n".join(texts)):
                break
        open_search(page, queries[-1])
        for n in range(min(3, page.locator(".search a").count())):
            assert open_result(page, page.locator(".search a").nth(n)), queries[-1]
            open_search(page, queries[-1])


def test_consecutive_results_on_one_page_each_scroll_into_view(page, base_url, edition):
    page.set_viewport_size(PHONE)
    page.goto(base_url + edition + "index.html")
    scroll_positions = []
    for n in (0, 1, 2, 0, 0):
        open_search(page, "window")
        open_result(page, page.locator(".search a[href^='07-window']").nth(n))
        scroll_positions.append(page.evaluate("scrollY"))
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert len(set(scroll_positions)) == 3
    assert scroll_positions[0] == scroll_positions[3] == scroll_positions[4]


def test_highlights_do_not_resize_the_controls_of_a_figure(
    page, base_url, edition, page_names
):
    page.set_viewport_size(PHONE)
    controls = page.locator("article :is(input, select, output)")
    sizes = "all => all.map(e => [e.offsetWidth, e.offsetHeight])"
    page_count = 0
    for name in page_names:
        page.goto(base_url + edition + name)
        if labels := page.locator("article label").all_text_contents():
            before = controls.evaluate_all(sizes)
            open_search(page, re.search(r"[^\W\d]{2}", labels[0])[0])
            open_result(page, page.locator(f".search a[href^='{name}']").first)
            assert controls.evaluate_all(sizes) == before, name
            page_count += 1
    assert page_count


@EACH_SCHEME
def test_search_works_from_the_keyboard_and_takes_any_text(page, base_url, edition):
    page.goto(base_url + edition + "03-shift.html")
    page.keyboard.press("/")
    page.keyboard.type("np, token_loss")  # the theme's navigation shortcuts
    page.wait_for_function("typeof SEARCH_INDEX !== 'undefined'")
    for query in ("<img src=x onerror=fail()> (", "\\[(*+?", "없는말" * 99, " ", "--"):
        page.locator("[name=query]").fill(query)
        expect(page.locator(".search img")).to_have_count(0)
    page.locator("[name=query]").fill("token_loss")
    for key in ("ArrowDown", "ArrowDown", "ArrowUp", "n", "Enter"):
        page.keyboard.press(key)
    expect(page.locator('[id="loss.token_loss"]')).to_be_in_viewport()
    assert urlsplit(page.url).path.endswith(f"/site/{edition}02-loss.html")
