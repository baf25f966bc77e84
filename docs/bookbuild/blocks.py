"""Render the chapters' Python blocks, and execute them through markdown-exec.

markdown-exec's formatter creates a Markdown converter for every block, and only warns
when a block raises. This formatter converts only Markdown output, and fails the build
on the first exception. markdown-exec also replaces `print` with a version that ignores
`sep` and `file` and misses the output of imported code, so the streams are captured.
"""

import importlib
import io
import re
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import markdown_exec
import pygments
from markdown import Markdown
from markdown_exec._internal.formatters import python as runner
from mkdocs.exceptions import PluginError
from pygments.formatters import HtmlFormatter
from pygments.lexers.python import PythonLexer

import tangle
from bookbuild import definitions

LABELS = {
    "ko": {"header": "모듈 설명과 import", "output": "실행 결과"},
    "ja": {"header": "モジュールの説明と import", "output": "実行結果"},
}


class Definition(NamedTuple):
    """The `value` that an executed chunk defined, and the `modules` it tangles to."""

    value: object
    modules: list[str]


blocks_by_location: dict[str, tangle.Block] = {}
errors: list[str] = []
chunk_definitions: dict[tuple[str, str], Definition] = {}  # by session and name


def reset_state() -> None:
    """Clear all sessions, and unload every module imported from the project."""
    runner._sessions_globals.clear()
    blocks_by_location.clear()
    errors.clear()
    chunk_definitions.clear()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if file.startswith(str(tangle.ROOT)) and "site-packages" not in file:
            del sys.modules[name]
    importlib.invalidate_caches()
    markdown_exec.formatters["python"] = render_block
    vars(runner)["_buffer_print"] = lambda _, *args, **kwargs: print(*args, **kwargs)


def get_session_globals(session: str) -> dict[str, Any]:
    """Return the variables that the blocks of `session` have defined so far."""
    return runner._sessions_globals[session]


def register_blocks(path: str, markdown: str) -> str:
    """Return `markdown` with its executed and tangled blocks routed to `render_block`.

    `path` is the chapter's path relative to the project root.
    """
    lines = markdown.split("\n")
    for block in tangle.iter_blocks(path, markdown):
        if block.targets or "exec" in block.attributes:
            blocks_by_location[block.location] = block
            index = block.line_number - 1
            fence = lines[index].partition("python")[0]
            lines[index] = f'{fence}python exec="on" id="{block.location}"'
    return "\n".join(lines)


def raise_first_error() -> None:
    """Fail the build if a block failed. Markdown swallows a formatter's exceptions."""
    if errors:
        raise PluginError(errors[0])


def render_block(*, id: str, md: Markdown, **_: object) -> str:
    """Return the HTML of the block at the location `id`: code, output, or both."""
    block = blocks_by_location[id]
    options = block.attributes
    labels = LABELS[Path(block.path).parent.name]
    shows_source = block.targets or "source" in options
    source = render_source(block, labels["header"]) if shows_source else ""
    output = execute_block(block) if "exec" in options else ""
    if not output.strip():
        return source
    if "result" in options:
        text = output.removesuffix("\n")
        code = f'<pre><code class="no-copy">{escape(text)}</code></pre>'
        return (
            f'{source}<div class="output" data-label="{labels["output"]}">{code}</div>'
        )
    if "html" in options:
        return f'{source}<div class="html-output">{output}</div>'
    converter = markdown_exec.MarkdownConverter(md)
    return converter.convert("<div></div>\n\n" + output, {"<div></div>": source}, "")


def execute_block(block: tangle.Block) -> str:
    """Execute `block` and return its output. A failure is appended to `errors`."""
    if errors:
        return ""
    session = block.attributes.get("session", "")
    output = io.StringIO()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            runner._run_python(block.code, session=session, id=block.location)
    except (markdown_exec.ExecutionError, SystemExit) as error:
        # Remove the fence around the traceback, and markdown-exec's frames.
        trace = re.sub(r"(?m)^(```.*|.*markdown_exec.*(\n    .*)*)\n?", "", str(error))
        errors.append(f"{block.location}: this block failed\n{trace}")
        return ""
    modules = [definitions.get_module_name(target) for target in block.targets]
    for name in definitions.find_definitions(block):
        value = get_session_globals(session).get(name)
        chunk_definitions[session, name] = Definition(value, modules)
    errors.extend(
        f"{block.location}: this block replaces {name}; rename it"
        for name in find_rebound_names()
    )
    return output.getvalue()


def find_rebound_names() -> list[str]:
    """Return the qualified names of tangled definitions that a session has rebound.

    After a rebinding, the pages and reports would describe code that is not in the
    module. Importing the name from its tangled module is not a rebinding.
    """
    rebound = []
    for (session, name), (value, modules) in chunk_definitions.items():
        imported = [getattr(sys.modules.get(module), name, value) for module in modules]
        current = get_session_globals(session).get(name)
        if all(current is not allowed for allowed in [value, *imported]):
            rebound.append(f"{modules[0]}.{name}")
    return rebound


@cache
def highlight_code(code: str) -> str:
    return str(pygments.highlight(code, PythonLexer(), HtmlFormatter(nowrap=True)))


def render_source(block: tangle.Block, header_label: str) -> str:
    """Return the highlighted code of `block`, with a chunk's targets and anchors.

    A module header is collapsed under `header_label`.
    """
    lines = highlight_code(block.code).rstrip("\n").split("\n")
    for name, line_number in definitions.find_definitions(block).items():
        index = line_number - 1
        for target in block.targets:
            anchor = definitions.format_anchor(target, name)
            lines[index] = f'<span id="{anchor}">{lines[index]}</span>'
    # Without the outer span, Material treats the anchors as numbered lines.
    code = "<pre><code><span>" + "\n".join(lines) + "\n</span></code></pre>"
    targets = escape(", ".join(block.targets))
    if block.is_header:
        return (
            f'<details class="header"><summary>{targets} · {header_label}</summary>'
            f'<div class="highlight">{code}</div></details>'
        )
    title = f'<span class="filename">{targets} </span>' if targets else ""
    return f'<div class="highlight">{title}{code}</div>'
