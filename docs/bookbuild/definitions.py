"""Find the names that the chunks define, and render an index of links to them."""

import ast
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import tangle

PLACEHOLDER = "<!-- definitions -->"


def get_module_name(target: str) -> str:
    return target.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def format_anchor(target: str, name: str) -> str:
    return f"{get_module_name(target)}.{name}"


def iter_names(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield each name defined in `body`, qualified by `prefix`, and its line number."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield prefix + node.name, node.lineno
        if isinstance(node, ast.ClassDef):
            yield from iter_names(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign) and not prefix:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for name in (name for target in targets for name in ast.walk(target)):
                if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                    yield name.id, node.lineno


def find_definitions(block: tangle.Block) -> dict[str, int]:
    """Return the line number of each name that `block` defines, if it is a chunk."""
    return dict(iter_names(ast.parse(block.code).body)) if block.targets else {}


def insert_index(markdown: str, path: str) -> str:
    """Replace PLACEHOLDER in `markdown` with each module's names, by chapter.

    `path`, the page's path, selects the edition.
    """
    if PLACEHOLDER not in markdown:
        return markdown
    book = tangle.read_book()
    links: dict[str, dict[str, list[str]]] = {}
    for block in tangle.collect_chunks(book, Path(path).parent.name).values():
        page = Path(block.path).name
        heading = re.search(r"(?m)^# (.+?)( *\{.*\})?$", book[block.path])
        chapter = f"[{heading[1] if heading else page}]({page})"
        for target, name in product(block.targets, find_definitions(block)):
            link = f"[`{name}`]({page}#{format_anchor(target, name)})"
            links.setdefault(target, {}).setdefault(chapter, []).append(link)
    parts = []
    for target, chapters in sorted(links.items()):
        slug = re.sub(r"[\W_]+", "-", target)
        parts.append(f"## `{target}` {{#{slug}}}")
        parts += [f"{name}\n:   {' · '.join(row)}" for name, row in chapters.items()]
    return markdown.replace(PLACEHOLDER, "\n\n".join(parts))
