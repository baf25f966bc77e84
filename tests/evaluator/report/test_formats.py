"""What `pplmeter report` prints: the terminal's tables, Markdown, CSV and JSON."""

import csv
import io
import json
import math
import re
import shutil
from dataclasses import replace
from html import unescape

import pytest
from markdown_it import MarkdownIt

from helpers.paths import STORAGE_FIXTURES
from helpers.result_factories import (
    make_comparison,
    make_document,
    make_mixed_rows,
    make_result,
    make_rows_containing,
)
from pplmeter.report.formats import OUTPUT_FORMATS
from pplmeter.report.html import render_notebook_html, render_page
from pplmeter.report.markdown import render_markdown
from pplmeter.report.terminal import render_terminal
from pplmeter.results import DocumentResult, Failure, parse_result_row

RENDERERS = OUTPUT_FORMATS | {"page": render_page, "notebook": render_notebook_html}
SHAREABLE_RENDERERS = [render_markdown, render_page, render_notebook_html]
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def parse_csv(rows):
    return list(csv.DictReader(io.StringIO(OUTPUT_FORMATS["csv"](rows))))


@pytest.mark.parametrize("name", RENDERERS)
def test_any_combination_of_rows_is_rendered(name):
    rows = make_mixed_rows()
    for subset in [rows, rows[::-1], rows[-2:], *([row] for row in rows)]:
        output = RENDERERS[name](subset)
        assert not re.search(r"\b(None|nan)\b", output)
        assert all(
            row.model in output for row in subset if row.model.startswith("org/")
        )
    assert "org" not in RENDERERS[name]([])


@pytest.mark.parametrize("render", [render_terminal, *SHAREABLE_RENDERERS])
def test_duplicate_names_are_disambiguated(render):
    rows = [make_comparison(fingerprint=suffix * 24) for suffix in "ab"]
    assert "org/small #aaaaaa" in render(rows) and "org/small #bbbbbb" in render(rows)
    assert "org/base #1" in render([make_comparison("org/base")])
    assert "org/small #2" in render([make_comparison(), make_comparison()])


def test_each_row_reports_its_runtime_and_gate_reasons():
    rows = make_mixed_rows()
    output = render_markdown(rows)
    assert re.search(
        r"Q4_K_M weights, computed in float32 .*llama.cpp's kernels", output
    )
    assert output.count("llama.cpp's kernels") == 1
    assert re.search(r"org/sample \|.*\| worse \| undecided \|", output)
    assert "ratio 1.04 straddles the limit" in output
    assert "| org/other-tokens | +2.0% bits/byte | [+1.0%, +3.0%] | worse |" in output
    assert "| org/lost | error: out of memory |" in output
    assert "all windows; random windows of 62, seed 0, to a precision of 1%" in output


def test_shareable_formats_truncate_documents_to_the_worst():
    short_documents = [
        DocumentResult(n, False, 2, 12.0, 1e5, f"short-{n}") for n in range(5000)
    ]
    rows = [
        make_result(
            documents=[
                *short_documents,
                DocumentResult(5000, False, 900, 4, 55, "long"),
            ]
        )
    ]
    for render in SHAREABLE_RENDERERS:
        assert len(render(rows)) < 30_000 and "20 of 5,001 documents" in render(rows)
        assert render(rows).index("long") < render(rows).index("short-")
    assert (
        render_terminal(rows).count("short-") == 5000 and len(parse_csv(rows)) == 5002
    )


@pytest.mark.parametrize("render", SHAREABLE_RENDERERS)
@pytest.mark.parametrize(
    "path",
    [
        "/home/secret/runs/model",
        "/home/secret person/my runs/model:nf4",
        "wikitext2:/home/secret/wiki.test.raw",
        "~secret/runs/model/",
        "C:\\Users\\secret\\model",
        "\\\\secret\\share\\model",
        "file:///home/secret/model",
        "no file '/home/secret/a b/config.json' (see /secret/log.txt).",
    ],
)
def test_shareable_formats_redact_local_paths(render, path):
    assert "secret" not in render(make_rows_containing(path))
    assert "secret" in render_terminal(make_rows_containing(path))


@pytest.mark.parametrize(
    "user_text",
    [
        "<img src=x> &amp; <b>",
        "a|b \\| `c` **d** _e_ ~~f~~",
        "![a](b) [c][d] $x$ <https://example.org>",
    ],
)
def test_markdown_escapes_user_text(user_text):
    parsed = MARKDOWN.parse(render_markdown(make_rows_containing(user_text)))
    inline = [token.children for token in parsed if token.type == "inline"]
    assert {part.type for parts in inline for part in parts} == {"text"}
    assert sum([part.content for part in parts] == [user_text] for parts in inline) >= 5


@pytest.mark.parametrize("name", RENDERERS)
def test_control_characters_are_escaped(name):
    output = RENDERERS[name](make_rows_containing("a\x1b[2J\rb\u202ec\x9b\ud800"))
    assert not re.search("[\x1b\r\u202e\x9b\ud800]", output)


@pytest.mark.parametrize("user_text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1"])
def test_csv_escapes_formulas(user_text):
    cells = [
        cell
        for line in parse_csv(make_rows_containing(user_text))
        for cell in line.values()
    ]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    assert sum(user_text.strip() in cell for cell in cells) > 8


def test_csv_and_json_hold_the_unrounded_numbers():
    rows = make_mixed_rows()
    assert [
        parse_result_row(x) for x in OUTPUT_FORMATS["json"](rows).split("\n")
    ] == rows
    lines = [line for line in parse_csv(rows) if line["scope"] == "text"]
    for row, line in zip(rows, lines, strict=True):
        if isinstance(row, Failure):
            assert (line["error"], line["perplexity"]) == (row.error, "")
        else:
            assert float(line["perplexity"]) == row.perplexity
            assert float(line["stride"]) == row.stride
    assert float(lines[2]["ratio_interval_high"]) == rows[2].ratio_interval[1]
    (group,) = [line for line in parse_csv(rows) if line["scope"] == "group"]
    assert (group["group"], group["ratio"]) == ("수학", "1.1")


@pytest.mark.parametrize("has_arrays", [True, False])
def test_the_command_reads_a_format_1_directory_without_torch(
    spawn_python, tmp_path, has_arrays
):
    output_directory, page_path = tmp_path / "out", tmp_path / "page.html"
    shutil.copytree(STORAGE_FIXTURES / "format-1/out", output_directory)
    if not has_arrays:
        (output_directory / "tokens-0.npz").unlink()
    program = (
        "import sys; from pplmeter.cli import main; main(); "
        "assert not {'torch', 'transformers', 'datasets'} & set(sys.modules)"
    )
    process = spawn_python(
        "-c", program, "report", output_directory, "--format", "md", "--html", page_path
    )
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    perplexity = json.loads((output_directory / "results.jsonl").read_text())[
        "perplexity"
    ]
    assert f"| {perplexity:.4f} |" in output
    assert (
        "no longer in the output directory" in page_path.read_text(encoding="utf-8")
    ) != has_arrays


@pytest.mark.parametrize("render", [render_terminal, *SHAREABLE_RENDERERS])
def test_a_sample_states_what_it_could_have_missed(render):
    small = make_result(sample=12, windows=12, seed=0, missed_fraction=0.201)
    large = make_result(sample=40, windows=40, seed=0, missed_fraction=0.045)
    for rows in [small], [make_comparison(reference=small)]:
        assert "missed damage in up to 21% of" in " ".join(render(rows).split())
    output = render(
        [make_comparison("a", 1.1, small), make_comparison("b", 1.1, large)]
    )
    assert "could miss" in output and "21%" in output and "4.5%" in output
    assert "could" not in render([make_comparison()])
    records = parse_csv([small, make_result()])
    assert [record["missed_fraction"] for record in records] == ["0.201", ""]


@pytest.mark.parametrize("render", [render_terminal, *SHAREABLE_RENDERERS])
def test_the_difference_between_strides_is_stated(render):
    def render_text(rows):
        return " ".join(unescape(render(rows)).split())

    first, second = make_result(), make_result(perplexity=22.5, stride=128)
    assert (
        "At stride 128, perplexity is 12.5% higher than at stride 64 "
        "(22.50 against 20.00)."
    ) in render_text([first, second])
    assert "11.1% lower than at stride 128" in render_text([second, first])
    output = render_text(
        [make_comparison("a", 1.05, first), make_comparison("a", 1.07, second)]
    )
    assert "the reference's perplexity is 12.5% higher than at stride 64" in output
    assert "of a is +7.0% at stride 128, and +5.0% at stride 64." in output
    assert "sampling error" not in output
    assert "sampling error" in render_text([first, replace(second, sample=9, seed=0)])
    for unrelated in {"data": "b.txt"}, {"fingerprint": "ab"}, {"window": 256}:
        assert "At stride" not in render_text(
            [first, make_result(stride=128, **unrelated)]
        )


@pytest.mark.parametrize("render", [render_terminal, *SHAREABLE_RENDERERS])
def test_the_worst_document_is_neither_the_longest_nor_the_noisiest(render):
    documents = [
        make_document(0, 9000, 0.08, "longest"),
        make_document(1, 2, 3.0, "noisiest"),
        make_document(2, 100, 1.08, "damaged"),
        DocumentResult(3, True, 0, None, None, "empty"),
    ]
    row = make_comparison(ratio=math.exp(0.08), documents=documents)
    output = " ".join(render([row]).split())
    assert (
        "Document 2 (damaged) is the worst: it has the most excess loss, 100.00"
        in output
    )
    assert "Skipped, with no token to score: 1 document." in output
    uniform = [make_document(index, 100, 0.08) for index in range(3)]
    assert "is the worst" not in render([replace(row, documents=uniform)])


@pytest.mark.parametrize("name", RENDERERS)
def test_the_cost_of_a_candidates_tokenizer_is_shown(name):
    assert "1.0317" in RENDERERS[name]([make_comparison(tokenizer_ratio=1.0317)])
