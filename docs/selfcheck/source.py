"""Read and inspect a file's source without executing it."""

from __future__ import annotations

import ast
import tokenize
import warnings
from pathlib import Path

from .findings import CheckError


def read_source(path: Path) -> str:
    """Decode `path` as the interpreter does; raise CheckError if that fails."""
    try:
        with tokenize.open(path) as file:
            return file.read()
    except FileNotFoundError:
        raise CheckError("file.not_found", path=path) from None
    except OSError as error:
        raise CheckError("file.unreadable", path=path, error=error.strerror) from None
    except (SyntaxError, UnicodeError):
        raise CheckError("file.invalid_encoding", path=path) from None


def parse_source(code: str) -> ast.Module:
    """Return the AST of `code`; raise CheckError if it does not compile."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(code, "<loss>", "exec", dont_inherit=True)
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line_number = getattr(error, "lineno", None) or 1
        raise CheckError(
            "file.syntax_error",
            line_number=line_number,
            code=get_line(code, line_number),
            error=getattr(error, "msg", str(error)),
        ) from None


def get_line(code: str, line_number: int) -> str:
    """Return the stripped line `line_number` (1-based) of `code`; "" past the end."""
    return "".join(code.split("\n")[line_number - 1 : line_number]).strip()


def get_functions(tree: ast.Module) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


def is_stub(function: ast.FunctionDef) -> bool:
    """Return whether the body of `function` is only a docstring and placeholders."""
    return all(
        isinstance(node, ast.Pass)
        or (
            isinstance(node, ast.Raise) and "NotImplementedError" in collect_names(node)
        )
        or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        for node in function.body
    )


def collect_names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
