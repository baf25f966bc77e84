"""The pages on screen: layout, tables, controls and language switch."""

import runpy

import pytest
from playwright.sync_api import expect

from helpers.views import DESKTOP, EACH_SCHEME, EACH_VIEWPORT, PHONE

# For each scrollable table: its hint and cell positions.
SCROLL_TABLES = """all => all.filter(f => f.scrollWidth > f.clientWidth + 1).map(f => {
  f.scrollLeft = f.scrollWidth;
  const cells = [...f.querySelector("tbody tr").children];
  const [first, last] = [cells[0], cells.at(-1)].map(c => c.getBoundingClientRect());
  return {
    hint: getComputedStyle(f, "::before").content,
    first: [first.left, first.right],
    end: last.right,
  };
})"""


def find_overflowing(page, selector):
    return page.locator(selector).evaluate_all(
        "all => all.filter(e => e.scrollWidth > e.clientWidth + 1)"
        ".map(e => e.textContent.trim().slice(0, 60))"
    )


def test_every_page_is_typeset_and_fits_a_desktop_and_a_phone(
    page, base_url, edition, page_names
):
    formula_count = 0
    for name in page_names:
        page.set_viewport_size(DESKTOP)
        page.goto(base_url + edition + name)
        page.locator("article details").evaluate_all(
            "d => d.forEach(e => e.open = true)"
        )
        assert find_overflowing(page, ".highlight:has(.filename) code") == [], name
        page.set_viewport_size({"width": 360, "height": 740})
        assert find_overflowing(page, "html") == [], name

        formula_count += page.locator("math").count()
        page.locator("article code").evaluate_all("c => c.forEach(e => e.remove())")
        prose = page.locator("article").text_content()
        assert not [raw for raw in ("$$", "\\(", "```", "**", "{#") if raw in prose], (
            name
        )
    assert formula_count > 0


def test_a_wide_table_has_a_sticky_column_and_a_scroll_hint(
    page, base_url, edition, page_names, overflow_page, built_project
):
    page.set_viewport_size(PHONE)
    with_tables = [
        n for n in page_names if "<table" in built_project.read(f"site/{edition}{n}")
    ]
    for name in [*with_tables, overflow_page]:
        page.goto(base_url + edition + name)
        page.evaluate(
            "document.querySelectorAll('details').forEach(d => d.open = true)"
        )
        page.evaluate(
            "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
        )
        page.evaluate("new Promise(requestAnimationFrame)")
        tables = page.locator(".md-typeset__scrollwrap").evaluate_all(SCROLL_TABLES)
        for table in tables:
            assert "→" in table["hint"], name
            assert 0 <= table["first"][0] < table["first"][1] < 0.55 * PHONE["width"], (
                name
            )
            assert table["end"] <= PHONE["width"], name
    assert tables  # those of overflow_page


def test_the_scroll_hint_follows_the_viewport_width(page, base_url, edition):
    page.goto(base_url + edition + "glossary.html")
    page.locator("td").first.evaluate(
        "e => e.nextElementSibling.style.minWidth = '400px'"
    )
    for viewport, count in ((PHONE, 1), (DESKTOP, 0)):
        page.set_viewport_size(viewport)
        expect(page.locator(".scrollable")).to_have_count(count)


def switch_language(page, language):
    page.locator(".md-select button").hover()
    # A click on a menu that is still opening makes Playwright scroll, and try again.
    page.wait_for_function("!document.getAnimations().length")
    page.locator(f"a[hreflang={language}]").click()
    expect(page.locator("html")).to_have_attribute("lang", language)
    page.wait_for_load_state()


@EACH_SCHEME
@pytest.mark.parametrize("location", ["index.html", "01-logits.html#loss.log_softmax"])
def test_the_language_switch_preserves_the_location(page, base_url, location):
    page.goto(base_url + location)
    for language, edition in (("ja", "ja/"), ("ko", "")):
        switch_language(page, language)
        expect(page).to_have_url(base_url + edition + location)


@EACH_VIEWPORT
def test_the_language_switch_follows_scrolling(page, base_url, edition, viewport):
    page.set_viewport_size(viewport)
    url = base_url + edition + "07-window.html"
    page.goto(url)
    first, *others = page.locator("article h2").evaluate_all("h => h.map(e => e.id)")
    for anchor, offset in ((others[0], -100), (others[1], 60)):
        page.goto(f"{url}#{first}")  # a stale fragment
        heading = page.locator(f'[id="{anchor}"]')
        heading.evaluate(
            "(e, y) => scrollBy(0, e.getBoundingClientRect().top + y)", offset
        )
        switch_language(page, "ko" if edition else "ja")
        assert page.url.endswith(f"07-window.html#{anchor}")
        expect(heading).to_be_in_viewport()


@EACH_SCHEME
def test_the_window_control_shows_the_plans_of_loss_py(
    page, base_url, edition, built_project
):
    window_plan = runpy.run_path(str(built_project.root / "loss.py"))["window_plan"]
    page.goto(base_url + edition + "07-window.html")
    window, stride = (page.locator(f"input[name={n}]") for n in ("window", "stride"))
    visible_plan = page.locator("[data-window]:visible")
    length = visible_plan.locator("svg text").count()  # one label for each token

    def assert_shows_plan(window_size, stride_size):
        assert (window.input_value(), stride.input_value()) == (
            str(window_size),
            str(stride_size),
        )
        token_width = (
            visible_plan.locator("svg").evaluate("e => e.viewBox.baseVal.width")
            / length
        )
        bars = visible_plan.locator("rect.c0").evaluate_all(
            "all => all.map(e => [e.x.baseVal.value, e.width.baseVal.value])"
        )
        scored = [
            (round(x / token_width), round((x + width) / token_width))
            for x, width in bars
        ]
        assert scored == [
            (w.first, w.stop) for w in window_plan(length, window_size, stride_size)
        ]

    minimum, maximum = (int(window.get_attribute(end)) for end in ("min", "max"))
    window.press("End")
    stride.press("Home")
    assert_shows_plan(maximum, 1)
    stride.press("End")
    assert_shows_plan(maximum, maximum)
    window.press("Home")  # the stride has to shrink with it
    assert_shows_plan(minimum, minimum)
