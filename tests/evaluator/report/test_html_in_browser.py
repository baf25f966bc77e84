"""The page of a real model's run, in Chromium: desktop, phone and print."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers

import pplmeter
from helpers import result_factories
from helpers.paths import PROJECT_ROOT
from pplmeter.report.html import render_page

MODEL_NAME = "distilbert/distilgpt2"
ARABIC = "يقيس هذا البرنامج حيرة النموذج، ثم يقارن النتائج."
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True}
# The label and position of each tick, and the shapes' coordinates, in CSS pixels
GET_CHART_GEOMETRY = """svg => {
  const getBox = e => e.getBoundingClientRect();
  const findAll = css => [...svg.querySelectorAll(css)];
  const getX = e => getBox(e).x + getBox(e).width / 2;
  const getY = e => getBox(e).y + getBox(e).height / 2;
  const toScreen = (x, y) =>
    new DOMPoint(x, y).matrixTransform(svg.getScreenCTM());
  const getTicks = (css, getPosition) =>
    findAll(css).map(e => [e.textContent, getPosition(e.previousSibling)]);
  return {
    x: getTicks(".x-axis text", getX), y: getTicks(".y-axis text", getY),
    markers: findAll("circle").map(e => [getX(e), getY(e)]),
    bars: findAll("line")
      .map(e => [e.y1, e.y2].map(end => toScreen(0, end.baseVal.value).y)),
    line: findAll("polyline")
      .flatMap(e => [...e.points].map(p => toScreen(p.x, p.y)))
      .map(p => [p.x, p.y]),
  };
}"""


def load_quantized_model(bits):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME)
    with torch.no_grad():
        for block in model.transformer.h:
            weight = block.mlp.c_fc.weight
            step = weight.abs().amax(0) / (2 ** (bits - 1) - 1)
            weight.copy_((weight / step).round() * step)
    return model


@pytest.fixture(scope="module")
def report(browser, tmp_path_factory):
    """The rows of a comparison, and the page rendered from its output directory."""
    output_directory = tmp_path_factory.mktemp("run")
    english = (PROJECT_ROOT / "LICENSE").read_text(encoding="utf-8")
    korean = (PROJECT_ROOT / "docs/ko/02-loss.md").read_text(encoding="utf-8")[:200]
    candidates = {
        "half": f"{MODEL_NAME}:bfloat16",
        "coarse": lambda: load_quantized_model(4),
    }
    rows = pplmeter.compare(
        MODEL_NAME,
        candidates,
        [english, korean, ARABIC],
        MODEL_NAME,
        window=128,
        stride=128,
        per_document=True,
        device="cpu",
        out=output_directory,
    )
    return rows, render_page(pplmeter.load(output_directory))


@pytest.fixture
def open_page(browser, report, tmp_path):
    """Open a tab whose test fails on any error, or on any request but the page's."""
    errors, tabs, path = [], [], tmp_path / "page.html"

    def open_tab(html=report[1], **settings):
        path.write_text(html, encoding="utf-8")
        tabs.append(tab := browser.new_page(**settings))
        tab.on("request", lambda r: r.url == path.as_uri() or errors.append(r.url))
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.on("console", lambda m: m.type == "error" and errors.append(m.text))
        tab.goto(path.as_uri())
        return tab

    yield open_tab
    for tab in tabs:
        tab.close()
    assert errors == []


def convert_pixels_to_values(ticks, pixels):
    """Convert `pixels` to values by a linear fit to the labels of `ticks`."""
    values = [float(re.sub("[%,]", "", label)) for label, _ in ticks]
    return np.polyval(np.polyfit([pixel for _, pixel in ticks], values, 1), pixels)


def parse_numbers(text):
    return [float(match) for match in re.findall(r"[+-]?\d+\.\d+", text)]


def test_the_first_viewport_contains_the_summary(open_page, report):
    tab = open_page(viewport={"width": 1280, "height": 720})
    for element in tab.locator(".sentence, .scatter, .key-terms").all():
        box = element.bounding_box()
        assert box["y"] + box["height"] < 720
    row, sentence = report[0][1], tab.locator(".sentence").nth(1).inner_text()
    assert sentence.startswith("coarse ") and sentence.endswith(f"(KL {row.kl:.4f}).")
    expected = [100 * (ratio - 1) for ratio in (row.ratio, *row.ratio_interval)]
    assert parse_numbers(sentence)[:3] == pytest.approx(expected, abs=0.051)


def test_the_change_is_plotted_against_size(open_page, report):
    plot = open_page().locator(".scatter svg").evaluate(GET_CHART_GEOMETRY)
    x, y = np.array(plot["markers"]).T
    sizes = [row.stored_bytes / 1e6 for row in (report[0][0].reference, *report[0])]
    ratios = np.array([(1, 1, 1), *((r.ratio, *r.ratio_interval) for r in report[0])])
    actual = convert_pixels_to_values(plot["y"], np.column_stack([y, plot["bars"]]))
    assert convert_pixels_to_values(plot["x"], x) == pytest.approx(sizes, abs=0.5)
    assert actual == pytest.approx(100 * (ratios - 1), abs=0.002 * np.ptp(actual))


def test_the_curves_show_the_means_of_the_tokens(open_page, report):
    charts = open_page().locator(".curves svg").all()
    context, documents = (chart.evaluate(GET_CHART_GEOMETRY) for chart in charts[2:])
    tokens = report[0][1].tokens
    loss_deltas = tokens["loss"].astype(float) - tokens["reference_loss"]
    x, y = np.array(context["line"]).T
    bins = (tokens["context"] - 1) * len(x) // tokens["context"].max()
    for axis, pixels, values in ("x", x, tokens["context"]), ("y", y, loss_deltas):
        means = [values[bins == n].mean() for n in range(len(x))]
        actual = convert_pixels_to_values(context[axis], pixels)
        assert len(x) > 4 and actual == pytest.approx(means, abs=0.02 * np.ptp(means))
    means = [loss_deltas[tokens["document"] == n].mean() for n in range(3)]
    actual = convert_pixels_to_values(
        documents["y"], [y for _, y in documents["markers"]]
    )
    assert not documents["line"] and actual == pytest.approx(means, abs=0.003)


def locate_scored_token(tab, report):
    """Return an English passage, a token in it, and its tooltip's expected numbers."""
    tokens, passages = report[0][1].tokens, report[0][1].passages
    index, passage = next(p for p in enumerate(passages) if p[1].document == 0)
    is_selected = (tokens["document"] == 0) & (
        tokens["position"] == passage.position + 2
    )
    loss, reference_loss = (
        tokens[name][is_selected].item() for name in ("loss", "reference_loss")
    )
    quote = tab.locator(".detail").nth(1).locator("blockquote").nth(index)
    token = quote.locator("span:not(.context)").nth(2)
    return (
        quote,
        token,
        pytest.approx([loss, reference_loss, loss - reference_loss], abs=6e-4),
    )


def test_the_tooltip_opens_by_mouse(open_page, report):
    _, token, expected = locate_scored_token(tab := open_page(), report)
    token.hover()
    assert parse_numbers(tab.locator("#tooltip").inner_text()) == expected
    tab.mouse.move(1, 1)
    assert tab.locator("#tooltip").is_hidden()


def test_the_tooltip_opens_by_keyboard(open_page, report):
    quote, token, expected = locate_scored_token(tab := open_page(), report)
    for _ in range(40):  # a passage is one tab stop, however many tokens it has
        tab.keyboard.press("Tab")
        if quote.locator(":focus").count():
            break
    for _ in range(2 + quote.locator(".context").count()):
        tab.keyboard.press("ArrowRight")
    assert parse_numbers(tab.locator("#tooltip").inner_text()) == expected
    assert "selected" in token.get_attribute("class").split()
    tab.keyboard.press("Escape")
    assert tab.locator("#tooltip").is_hidden()


def test_the_tooltip_opens_by_touch(open_page, report):
    _, token, expected = locate_scored_token(tab := open_page(**PHONE), report)
    token.tap()
    assert parse_numbers(tab.locator("#tooltip").inner_text()) == expected
    box = tab.locator("#tooltip").bounding_box()
    assert 0 <= box["x"] <= 390 - box["width"] and 0 <= box["y"] < 844


def test_line_breaks_and_context_are_shown_and_arabic_is_right_to_left(open_page):
    detail = open_page().locator(".detail").first
    assert "↵\n" in "".join(detail.locator("blockquote").all_inner_texts())
    quote = detail.locator("blockquote", has_text="البرنامج")
    assert quote.inner_text() == ARABIC
    spans = [span.bounding_box()["x"] for span in quote.locator("span").all()[:9]]
    assert spans == sorted(spans, reverse=True)
    hangul = detail.locator("blockquote span", has_text=re.compile("^[가-힣]$")).first
    assert "(sum of" in hangul.get_attribute("data-tooltip")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_names_verdicts_and_colors_are_visible_on_a_phone(open_page, report, scheme):
    for html in render_page(result_factories.make_mixed_rows()), report[1]:
        tab = open_page(html, color_scheme=scheme, **PHONE)
        assert tab.evaluate("document.documentElement.scrollWidth") == 390
        boxes = tab.locator(".sentence, .pill, .status, tbody th, svg text, .scale i")
        assert boxes.evaluate_all(
            """all => all.map(e => e.getBoundingClientRect())
                 .every(box => box.left >= 0 && box.right <= 390)"""
        )
    get_backgrounds = "all => all.map(e => getComputedStyle(e).backgroundColor)"
    legend = tab.locator(".scale").first.locator("i").evaluate_all(get_backgrounds)
    token_colors = set(tab.locator("blockquote span").evaluate_all(get_backgrounds))
    assert (
        len(set(legend)) == 11 and len(token_colors) > 5 and token_colors <= set(legend)
    )
    (background,) = tab.locator("body").evaluate_all(get_backgrounds)
    assert (int(re.search(r"\d+", background)[0]) < 50) == (scheme == "dark")


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs Poppler")
def test_a4_print_has_every_cell_and_the_colors(open_page):
    def run_poppler(*command):
        return subprocess.run(
            command, input=pdf, capture_output=True, check=True
        ).stdout

    tab = open_page(color_scheme="dark")
    pdf = tab.pdf(format="A4")  # without backgrounds, the print dialog's default
    printed = re.sub(r"\s", "", run_poppler("pdftotext", "-raw", "-", "-").decode())
    for text in tab.locator(".sentence, td, th").all_inner_texts():
        assert re.sub(r"\s", "", text) in printed
    pixels = re.sub(rb"P6\n\d+ \d+\n255\n", b"", run_poppler("pdftoppm", "-r", "40"))
    red, _, blue = np.frombuffer(pixels, np.uint8).reshape(-1, 3).T.astype(int)
    assert red.mean() > 230  # white paper, though the screen was dark
    assert (red - blue > 30).sum() > 500 and (blue - red > 60).sum() > 200
