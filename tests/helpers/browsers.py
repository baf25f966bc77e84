"""Launch the system's browsers, restricted to the pages that the tests serve.

Playwright drives Chromium. It needs a patched or unreleased Firefox, so the tests that
run in both browsers use Selenium, through `BrowserTab`.
"""

import shutil
import socket
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright
lazy from selenium import webdriver
lazy from selenium.webdriver.common.actions.action_builder import ActionBuilder
lazy from selenium.webdriver.common.actions.pointer_input import PointerInput
lazy from selenium.webdriver.support.wait import WebDriverWait

from helpers.views import DESKTOP

CHROMIUM_EXECUTABLES = ("chromium", "chromium-browser", "google-chrome")
LOOPBACK = "127.0.0.1"
TIMEOUT_SECONDS = 30
# Recorded in the page, because Selenium delivers its log events asynchronously.
RECORD_ERRORS = """() => {
  const errors = (window.uncaughtErrors = []);
  addEventListener("error", event => errors.push(event.message));
  addEventListener("unhandledrejection", event => errors.push(String(event.reason)));
}"""


def find_executable(*names):
    """Return the path of the first of `names` on PATH, or skip the test."""
    path = next(filter(None, map(shutil.which, names)), None)
    return path or pytest.skip(f"{' or '.join(names)} is not on PATH")


@contextmanager
def reserve_closed_port():
    """Yield a bound port that is not listening, and so refuses every connection.

    As a browser's proxy, it blocks all requests except those to files and loopback.
    """
    with socket.socket() as reserved:
        reserved.bind((LOOPBACK, 0))
        yield reserved.getsockname()[1]


@contextmanager
def launch_playwright_chromium():
    executable = find_executable(*CHROMIUM_EXECUTABLES)
    with reserve_closed_port() as port, sync_playwright() as playwright:
        arguments = [f"--proxy-server={LOOPBACK}:{port}"]
        yield playwright.chromium.launch(executable_path=executable, args=arguments)


def create_chromium_driver(proxy_port):
    executable = find_executable(*CHROMIUM_EXECUTABLES)
    service = webdriver.ChromeService(find_executable("chromedriver"))
    options = webdriver.ChromeOptions()
    options.binary_location = executable
    options.enable_bidi = True
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "hide-scrollbars"):
        options.add_argument(f"--{flag}")
    options.add_argument(f"--proxy-server={LOOPBACK}:{proxy_port}")
    return webdriver.Chrome(options=options, service=service)


def create_firefox_driver(proxy_port):
    executable = find_executable("firefox-esr", "firefox")
    service = webdriver.FirefoxService(find_executable("geckodriver"))
    options = webdriver.FirefoxOptions()
    options.binary_location = executable
    options.enable_bidi = True
    options.add_argument("-headless")
    proxy = {"type": 1, "failover_direct": False, "allow_bypass": False}
    for scheme in ("http", "ssl"):
        proxy |= {scheme: LOOPBACK, f"{scheme}_port": proxy_port}
    for key, value in proxy.items():
        options.set_preference(f"network.proxy.{key}", value)
    return webdriver.Firefox(options=options, service=service)


DRIVER_FACTORIES = {
    "chromium": create_chromium_driver,
    "firefox": create_firefox_driver,
}


@contextmanager
def launch_webdriver(name):
    """Yield a Selenium driver for `name`, a key of DRIVER_FACTORIES."""
    with reserve_closed_port() as port, DRIVER_FACTORIES[name](port) as driver:
        driver.script.add_preload_script(RECORD_ERRORS)
        yield driver


class BrowserTab:
    """The current tab of the Selenium `driver`."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, url, viewport=DESKTOP):
        self.check_no_errors()
        self.set_viewport(viewport)
        self.driver.get(url)

    def check_no_errors(self):
        errors = self.evaluate("() => window.uncaughtErrors")
        assert not errors, f"uncaught JavaScript errors: {errors}"

    def set_viewport(self, viewport):
        """Resize the page to `viewport`, a dict of width and height in CSS pixels."""
        handle = self.driver.current_window_handle
        self.driver.browsing_context.set_viewport(context=handle, viewport=viewport)

    def evaluate(self, function, *arguments):
        """Return the result of calling the JavaScript `function` with `arguments`."""
        script = f"return ({function})(...arguments)"
        return self.driver.execute_script(script, *arguments)

    def find_all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def find(self, selector):
        """Return the first element that matches `selector`, once there is one."""
        return self.wait_until(lambda: self.find_all(selector))[0]

    def wait_until(self, condition):
        """Return the first truthy result of `condition()`, or raise on timeout."""
        wait = WebDriverWait(self.driver, TIMEOUT_SECONDS, poll_frequency=0.05)
        return wait.until(lambda _: condition())

    def tap(self, element, x=0, y=0):
        """Touch `element` at `x` and `y` CSS pixels from its center."""
        self.evaluate("element => element.scrollIntoView({block: 'center'})", element)
        actions = ActionBuilder(self.driver, mouse=PointerInput("touch", "touch"))
        actions.pointer_action.move_to(element, x, y).pointer_down().pointer_up()
        actions.perform()


@contextmanager
def open_tab(driver):
    """Yield a new BrowserTab of `driver`, and check it for errors before closing it."""
    first_handle = driver.current_window_handle
    driver.switch_to.new_window("tab")
    tab = BrowserTab(driver)
    try:
        yield tab
        tab.check_no_errors()
    finally:
        driver.close()
        driver.switch_to.window(first_handle)
