"""The visibility and touch size of the controls, in both browsers."""

import pytest

from helpers.views import DESKTOP, PHONE

MIN_TOUCH_PIXELS = 44
MIN_CONTRAST_RATIO = 3  # WCAG's minimum for the graphics of a control
CONTROLS = (
    "button, summary, input:not(.md-toggle, .md-option), .md-header__button,"
    " .md-select__link, .md-nav__link, .md-footer__link, .search a"
)

# The rendered elements that match `selector` and are smaller than `minimum` pixels.
FIND_SMALL_CONTROLS = """(selector, minimum) => [...document.querySelectorAll(selector)]
  .filter(e => e.checkVisibility() && e.offsetWidth && e.offsetHeight)
  .filter(e => Math.min(e.offsetWidth, e.offsetHeight) < minimum)
  .map(e => `${e.localName}.${e.className} ${e.offsetWidth}x${e.offsetHeight}`)"""

# The RGB of the background behind `button`, and of its icon drawn over that.
GET_COLORS = """button => {
  const context = new OffscreenCanvas(1, 1).getContext("2d");
  const paint = color => {
    context.fillStyle = color;
    context.fillRect(0, 0, 1, 1);
    return [...context.getImageData(0, 0, 1, 1).data.slice(0, 3)];
  };
  const code = button.closest("pre").querySelector("code");
  const layers = [document.body, code, button.parentElement];
  const background = layers.map(e => paint(getComputedStyle(e).backgroundColor)).at(-1);
  return [background, paint(getComputedStyle(button, "::after").backgroundColor)];
}"""


def compute_luminance(rgb):
    """Return WCAG's relative luminance of `rgb`, three sRGB values from 0 to 255."""
    red, green, blue = (
        value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4
        for value in (channel / 255 for channel in rgb)
    )
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scheme", ["default", "slate"])
def test_the_copy_button_is_visible_without_hovering(browser_tab, base_url, scheme):
    for viewport in (DESKTOP, PHONE):
        browser_tab.open(base_url + "02-loss.html", viewport)
        button = browser_tab.find("article > .highlight [data-md-type=copy]")
        browser_tab.evaluate("s => document.body.dataset.mdColorScheme = s", scheme)
        browser_tab.evaluate("() => document.getAnimations().forEach(a => a.finish())")
        colors = browser_tab.evaluate(GET_COLORS, button)
        darker, lighter = sorted(map(compute_luminance, colors))
        assert (lighter + 0.05) / (darker + 0.05) >= MIN_CONTRAST_RATIO


def test_every_control_is_large_enough_to_touch(browser_tab, base_url, edition):
    def find_small_controls():
        small = browser_tab.evaluate(FIND_SMALL_CONTROLS, CONTROLS, MIN_TOUCH_PIXELS)
        return set(small)

    for name in ("07-window.html", "11-quantising.html", "manual-start.html"):
        browser_tab.open(base_url + edition + name, PHONE)
        browser_tab.find("[data-md-type=copy]")
        browser_tab.evaluate(
            "() => document.querySelectorAll('details').forEach(e => e.open = true)"
        )
        assert find_small_controls() == set(), name
    browser_tab.find(".search-button").click()
    browser_tab.find("[name=query]").send_keys("loss")
    browser_tab.find(".search a")
    assert find_small_controls() == set()


def test_a_tap_near_the_edge_of_a_window_slider_moves_it(
    browser_tab, base_url, edition
):
    browser_tab.open(base_url + edition + "07-window.html", PHONE)
    for name in ("window", "stride"):
        slider = browser_tab.find(f"input[name={name}]")
        x, y = int(slider.rect["width"] / 2) - 3, MIN_TOUCH_PIXELS // 2 - 2
        for sign, limit in ((-1, "min"), (1, "max")):
            browser_tab.tap(slider, sign * x, sign * y)
            expected = slider.get_attribute(limit)
            plan = browser_tab.find(f'[data-{name}="{expected}"]:not([hidden])')
            assert plan.is_displayed()
