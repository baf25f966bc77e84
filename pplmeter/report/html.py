"""Render rows as one self-contained HTML page, or as tables for a notebook."""

import re
from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from pplmeter.report import (
    breakdowns,
    chart_layout,
    charts,
    descriptions,
    formatting,
    selection,
    strides,
    tables,
    token_colors,
)
from pplmeter.report.sections import Section, build_sections
from pplmeter.results import ResultRow


@cache
def get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("pplmeter.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=escape_expression,
    )
    environment.globals.update(
        breakdowns=breakdowns,
        chart_layout=chart_layout,
        charts=charts,
        descriptions=descriptions,
        formatting=formatting,
        selection=selection,
        strides=strides,
        tables=tables,
        token_colors=token_colors,
        id=id,
    )
    environment.filters["describe_coverage"] = descriptions.describe_coverage
    return environment


def escape_expression(value: object) -> object:
    """Escape the control characters of a str `value`, but not of a macro's Markup."""
    return token_colors.escape_bidi_controls(value) if type(value) is str else value


def render_notebook_html(rows: Sequence[ResultRow]) -> str:
    """Return the tables of `rows` as an HTML fragment without styles or scripts."""
    template = get_environment().get_template("notebook.html")
    return template.render(sections=build_sections(rows))


def render_page(rows: Sequence[ResultRow]) -> str:
    """Return the report of `rows` as an HTML document that loads no other resource."""
    sections = build_sections(rows)
    all_series = strides.collect_stride_series(sections)
    template = get_environment().get_template("page.html")
    return template.render(
        sections=sections,
        format_headline=format_headline,
        partition_at_estimate=partition_at_estimate,
        scatter_charts=charts.build_scatter_charts(sections),
        curve_charts=charts.build_curve_charts(all_series),
        all_series=all_series,
    )


def format_headline(section: Section) -> str:
    if section.reference:
        count = len(section.candidates) + len(section.failures)
        reference = section.get_label(section.reference)
        return f"{formatting.format_count(count, 'candidate')} against {reference}"
    if section.results:
        return f"Perplexity of {section.get_label(section.results[0])}"
    return "No candidate could be measured"


def partition_at_estimate(sentence: str) -> tuple[str, str, str]:
    """Partition `sentence` at the number in its first clause, like str.partition."""
    match = re.search(r"[+-]?\d\S*[\d%x]", re.split("[,;] ", sentence)[0])
    return sentence.partition(match[0]) if match else (sentence, "", "")
