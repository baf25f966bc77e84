"""How results display in a notebook.

The report package imports the result types, so they cannot import it. The package's
__init__ registers the renderer here instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

Renderer = Callable[[Sequence[Any]], str]
_renderer: Renderer


def register_renderer(renderer: Renderer) -> None:
    """Set the function that turns a sequence of result rows into HTML."""
    global _renderer
    _renderer = renderer


def render_rows(rows: Sequence[Any]) -> str:
    """Return `rows` as HTML tables."""
    return _renderer(rows)
