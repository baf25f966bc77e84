"""The figure with the bit-width slider."""

import pytest
from playwright.sync_api import expect

from helpers.views import EACH_SCHEME, PHONE

PAGE = "11-quantising.html"
# The y of each quantization level and weight, and both ends of each dequantized bar.
GET_GEOMETRY = """frame => {
  const all = (tag, read) => [...frame.querySelectorAll(tag)].map(read);
  return [
    all("line", e => e.y1.baseVal.value),
    all("circle", e => e.cy.baseVal.value),
    all("rect", e => [e.y.baseVal.value, e.y.baseVal.value + e.height.baseVal.value]),
  ];
}"""


def assert_shows_bit_width(page, bits):
    """Check that the visible frame is quantized to `bits` and matches the table."""
    frame = page.locator("[data-bits]:visible")
    expect(frame).to_have_attribute("data-bits", str(bits))
    expect(page.locator(".bit-width output")).to_have_text(str(bits))
    levels, weights, bars = frame.evaluate(GET_GEOMETRY)
    assert len(levels) == 2**bits - 1 and len(weights) == 32
    zero = levels[len(levels) // 2]
    for weight, bar in zip(weights, bars, strict=True):
        bar_end = bar[0] + 0.5 if weight < zero else bar[1] - 0.5
        assert min(abs(level - bar_end) for level in levels) < 0.2
        min_distance = min(abs(level - weight) for level in levels)
        assert abs(bar_end - weight) == pytest.approx(min_distance, abs=0.3)
    row = page.locator(f"tr:has(td:first-child:text-is('{bits}')) td")
    *_, size, perplexity = (cell.strip() for cell in row.all_text_contents())
    expect(frame).to_contain_text(f"{size} kB")
    expect(frame).to_contain_text(perplexity)


@EACH_SCHEME
def test_the_keyboard_reaches_every_width(page, base_url, edition):
    page.goto(base_url + edition + PAGE)
    slider = page.get_by_role("slider", name="ビット数" if edition else "비트 수")
    assert_shows_bit_width(page, 4)
    slider.press("Home")
    for bits in range(2, 9):
        assert_shows_bit_width(page, bits)
        slider.press("ArrowRight")


def test_a_tap_selects_a_width(browser, base_url, edition):
    with browser.new_context(viewport=PHONE, has_touch=True) as context:
        page = context.new_page()
        page.goto(base_url + edition + PAGE)
        slider = page.get_by_role("slider")
        box = slider.bounding_box()
        for x, bits in ((2, 2), (box["width"] - 2, 8)):
            slider.tap(position={"x": x, "y": box["height"] / 2})
            assert_shows_bit_width(page, bits)


def test_print_shows_the_selected_width_without_the_slider(page, base_url, edition):
    page.goto(base_url + edition + PAGE)
    page.get_by_role("slider").press("ArrowLeft")
    page.emulate_media(media="print")
    expect(page.locator(".bit-width input")).to_be_hidden()
    expect(page.locator(".bit-width output")).to_be_visible()
    assert_shows_bit_width(page, 3)
