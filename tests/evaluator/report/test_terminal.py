"""The terminal's tables: their cells, widths and sections."""

import re
from dataclasses import replace
from unicodedata import east_asian_width

import pytest

from helpers.result_factories import make_comparison, make_mixed_rows, make_result
from pplmeter.report.terminal import render_terminal
from pplmeter.results import DocumentResult, Failure, GroupResult


def measure_width(line):
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in line)


def find_cells(output, prefix):
    """Return the other cells of each line of `output` whose first cell is `prefix`."""
    lines = [re.split(r"\s{2,}", line.strip()) for line in output.splitlines()]
    return [line[1:] for line in lines if line[0] == prefix]


def test_comparison_tables_show_the_change_and_the_size():
    output = render_terminal([make_comparison()])
    assert find_cells(output, "org/small") == [
        ["21.6400", "+8.2%", "[+5.7%, +10.8%]", "worse"],
        ["84.0 MB", "6.72", "1.0000", "0.0900", "0.6000", "81.0%", "2,000"],
        ["computed in float32 on cpu, revision cdcdcdcdcdcd"],
    ]
    assert "999" not in output  # weights_bytes is not the stored size


@pytest.mark.parametrize(
    "name",
    ["/very/long" * 20 + "/{}/final", "모델" * 40 + "{}" + "끝" * 40, "x" * 99 + "{}"],
)
def test_long_names_wrap_within_100_columns_without_truncation(name):
    rows = [make_comparison(name.format(suffix), note="왜 " * 90) for suffix in "AB"]
    rows += [make_result(stride=stride) for stride in range(1, 12)] + make_mixed_rows()
    assert max(map(measure_width, render_terminal(rows).splitlines())) <= 100
    table = render_terminal(rows[:2]).split("\n\n")[0]
    assert table.count("A") == table.count("B") == 1


def test_columns_align_with_wide_and_combining_characters():
    table = render_terminal(
        [make_comparison("한국어 모델"), make_comparison("cafe\u0301")]
    ).split("\n\n")[0]
    prefixes = [line.partition("worse")[0] for line in table.splitlines()[2:]]
    assert (
        len({measure_width(prefix.replace("\u0301", "")) for prefix in prefixes}) == 1
    )


def test_a_perplexity_is_paired_with_the_reference_on_the_same_windows():
    small_sample = make_result(perplexity=30.0, sample=10, windows=10, seed=0)
    large_sample = make_result(perplexity=20.0, sample=40, windows=40, seed=0)
    output = render_terminal(
        [
            make_comparison("a", 1.01, small_sample),
            make_comparison("b", 1.1, large_sample),
        ]
    )
    assert find_cells(output, "a")[1] == ["10", "4,000", "30.0000", "30.3000"]
    assert find_cells(output, "b")[1] == ["40", "4,000", "20.0000", "22.0000"]
    assert output.count("30.0000") == output.count("30.3000") == 1
    assert "different windows" in output


def test_each_text_and_stride_has_its_own_table():
    references = [
        make_result(),
        make_result(stride=32, perplexity=19.0),
        make_result(data="b.txt"),
    ]
    parts = render_terminal(
        [make_comparison(reference=reference) for reference in references]
    ).split("== ")[1:]
    titles = [part.splitlines()[0] for part in parts]
    assert titles == ["text.txt, stride 64", "text.txt, stride 32", "b.txt, stride 64"]
    assert find_cells(parts[1], "org/base")[0] == ["19.0000", "reference"]


def test_one_text_and_reference_under_two_names_make_one_table():
    renamed = replace(make_result("./base"), data="./text.txt")
    rows = [make_comparison("a"), make_comparison("b", reference=renamed)]
    output = render_terminal([*rows, Failure("c", renamed.data, "no")])
    assert [line[0] for line in output.split("\n\n")[0].splitlines()] == list("moabc")


def test_groups_and_documents_have_tables():
    group = GroupResult(
        "law", 900, 3.1, 22.0, None, 3, 20, 1.1, (1.05, 1.15), 0.2, "worse"
    )
    document = DocumentResult(7, False, 40, 3.1, 22.0, "q-7", 3.0, 20.0, 1.1, 0.2)
    output = render_terminal([make_comparison(groups=[group], documents=[document])])
    assert find_cells(output, "7") == [
        ["q-7", "40", "20.0000", "22.0000", "1.1000", "0.2000"]
    ]
    assert find_cells(output, "law") == [
        ["900", "20.0000", "22.0000", "+10.0%", "[+5.0%, +15.0%]", "0.2000", "worse"]
    ]
