"""Perplexity of causal language models: score(), compare(), read() and load()."""

# Lazy, so that --help imports no large library.
from pplmeter import notebook
lazy from pplmeter.api import compare, load, score
lazy from pplmeter.data.loading import read
lazy from pplmeter.errors import PplmeterError
lazy from pplmeter.report.html import render_notebook_html
lazy from pplmeter.results import Comparison, Failure, Result

__all__ = [
    "Comparison",
    "Failure",
    "PplmeterError",
    "Result",
    "compare",
    "load",
    "read",
    "score",
]

notebook.register_renderer(lambda rows: render_notebook_html(rows))
