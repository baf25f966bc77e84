"""The pages as PDFs, read back with Poppler."""

import re
import shutil
import subprocess

import pytest

from helpers.views import PHONE

pytestmark = pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs Poppler")

# Text that printing could clip: cells, code lines, <details> and numbers in formulas.
GET_TEXT_FRAGMENTS = """() => {
  const article = document.querySelector("article").cloneNode(true);
  const texts = css => [...article.querySelectorAll(css)].map(e => e.textContent);
  const numbers = texts("div > math mn");
  article.querySelectorAll("math").forEach(e => e.replaceWith("\\n"));
  article.querySelectorAll("[hidden]").forEach(e => e.remove());
  const blocks = texts("td, th, pre > code, details p");
  return [...numbers, ...blocks.flatMap(text => text.split("\\n"))];
}"""


def run_poppler(pdf, *command):
    return subprocess.run(command, input=pdf, capture_output=True, check=True).stdout


def extract_letters(text):
    """Return the alphanumerics of `text` except kanji: PDFs map some to radicals."""
    return re.sub(r"[^0-9A-Za-z가-힣ぁ-ヺ]", "", text)


def test_nothing_is_clipped_or_left_collapsed(
    page, base_url, edition, page_names, overflow_page
):
    page.set_viewport_size(PHONE)
    for name in [*page_names, overflow_page]:
        page.goto(base_url + edition + name)
        fragments = page.evaluate(GET_TEXT_FRAGMENTS)
        text = run_poppler(
            page.pdf(format="A4"), "pdftotext", "-raw", "-", "-"
        ).decode()
        printed = extract_letters(text)
        assert [
            fragment
            for fragment in fragments
            if extract_letters(fragment) not in printed
        ] == [], name
    assert "113.0625" in text  # overflow_page's last number, on one line
    assert page.locator("details[open]").count() == 0


def test_dark_mode_prints_as_light_mode_does(
    page, base_url, edition, page_names, built_project
):
    def count_figures(name):
        return built_project.read(f"site/{edition}{name}").count("<figure")

    images = {}
    for mode, scheme in (("light", "default"), ("dark", "slate")):
        page.emulate_media(color_scheme=mode)
        page.goto(base_url + edition + max(page_names, key=count_figures))
        page.evaluate("localStorage.clear()")
        page.reload()
        pdf = page.pdf(format="A4", print_background=True)
        images[mode] = run_poppler(pdf, "pdftoppm", "-gray", "-r", "40", "-")
        assert page.locator("body").get_attribute("data-md-color-scheme") == scheme
    assert images["dark"] == images["light"]
    pixels = sorted(images["dark"])
    assert pixels[len(pixels) // 200] < 128 < 240 < pixels[len(pixels) // 2]
