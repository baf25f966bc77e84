"""The guarantees of the fixtures that drive Chromium and Firefox."""

import pytest

from helpers.browsers import open_tab
from helpers.views import PHONE


def test_a_tab_has_the_viewport_and_sends_touch_events(browser_tab, tmp_path):
    path = tmp_path / "page.html"
    path.write_text('<button onpointerdown="this.name = event.pointerType">x</button>')
    browser_tab.open(path.as_uri(), PHONE)
    assert browser_tab.evaluate("() => innerWidth") == PHONE["width"]
    button = browser_tab.find("button")
    browser_tab.tap(button)
    assert button.get_attribute("name") == "touch"


def test_an_uncaught_error_fails_the_test(each_browser, tmp_path):
    path = tmp_path / "page.html"
    path.write_text("<script>undefinedFunction()</script>")
    with pytest.raises(AssertionError, match="undefinedFunction"):
        with open_tab(each_browser) as tab:
            tab.open(path.as_uri())
