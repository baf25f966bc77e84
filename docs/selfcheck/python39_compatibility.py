"""Detect common constructs that run on a recent Python but not on the grader's 3.9."""

from __future__ import annotations

import ast
import builtins
import io
import tokenize
import warnings
from collections.abc import Iterator

from .findings import CheckError
from .source import collect_names, get_line

# Names added after Python 3.9 that a numerical script is likely to use, by module.
UNSUPPORTED_NAMES = {
    "builtins": {"frozendict", "sentinel"},
    "itertools": {"batched", "pairwise"},
    "math": {"cbrt", "exp2", "fma", "fmax", "fmin", "isnormal", "signbit", "sumprod"},
    "typing": {"Never", "Self", "TypeAlias", "TypeGuard", "TypeIs", "override"},
}
UNSUPPORTED_KEYWORDS = {"zip": "strict", "map": "strict", "fmean": "weights"}


def _find_unsupported_syntax(code: str) -> Iterator[int]:
    """Yield the line of `code` that the parser's partial emulation of 3.9 rejects."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(code, feature_version=(3, 9))
    except SyntaxError as error:
        yield error.lineno or 1


def _find_unsupported_f_strings(code: str) -> Iterator[int]:
    """Yield the lines of `code` whose f-string replacement fields require PEP 701.

    Those contain the enclosing quote, a backslash, or a newline in single quotes.
    """
    quotes: list[str] = []
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        token_type = tokenize.tok_name[token.type]
        if token_type == "FSTRING_END":
            quotes.pop()
        elif quotes and token_type != "FSTRING_MIDDLE":
            has_newline = token_type == "NL" and len(quotes[0]) == 1
            if has_newline or any(text in token.string for text in [*quotes, "\\"]):
                yield token.start[0]
        if token_type == "FSTRING_START":
            quotes.append(token.string.lstrip("fFrR"))


def _is_unsupported(node: ast.AST, bindings: dict[str, int]) -> bool:
    """Return whether `node` requires a newer Python. `bindings` shadow builtins."""
    if getattr(node, "is_lazy", False):
        return True
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).rpartition(".")[2]
        keywords = {keyword.arg for keyword in node.keywords}
        is_weighted = name == "fmean" and len(node.args) > 1
        return is_weighted or UNSUPPORTED_KEYWORDS.get(name, "") in keywords
    if isinstance(node, ast.Name):
        return node.id in UNSUPPORTED_NAMES["builtins"] and node.id not in bindings
    if isinstance(node, ast.Attribute):
        return node.attr in UNSUPPORTED_NAMES.get(ast.unparse(node.value), ())
    if isinstance(node, ast.ImportFrom):
        unsupported_names = UNSUPPORTED_NAMES.get(node.module or "", ())
        return any(alias.name in unsupported_names for alias in node.names)
    if isinstance(node, ast.DictComp):
        return node.value is None  # {**mapping for ...}
    return isinstance(getattr(node, "elt", None), ast.Starred)  # [*row for ...]


def _find_bindings(tree: ast.Module) -> dict[str, int]:
    """Map each name that `tree` binds to the last line of its first binding."""
    bindings: dict[str, int] = {}
    for node in ast.walk(tree):
        names = []
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            names = [
                (alias.asname or alias.name).partition(".")[0] for alias in node.names
            ]
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names = [node.name]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names = [node.id]
        elif isinstance(node, ast.arg):
            names = [node.arg]
        for name in names:
            line_number = getattr(node, "end_lineno", 0)
            bindings[name] = min(line_number, bindings.get(name, line_number))
    return bindings


def _find_invalid_annotations(node: ast.AST, bindings: dict[str, int]) -> Iterator[int]:
    """Yield the lines under `node` whose annotations raise when evaluated eagerly.

    Python 3.9 rejects `X | Y`, and names that `bindings` places on a later line.
    """
    annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
    if annotation:
        defined = {name for name, line in bindings.items() if line < annotation.lineno}
        undefined = collect_names(annotation) - defined - set(dir(builtins))
        has_union = any(isinstance(child, ast.BinOp) for child in ast.walk(annotation))
        if has_union or (undefined and "*" not in defined):
            yield annotation.lineno
    for child in ast.iter_child_nodes(node):
        is_local = isinstance(node, ast.FunctionDef) and child in node.body
        if not is_local or isinstance(child, ast.FunctionDef):
            yield from _find_invalid_annotations(child, bindings)


def _has_future_import(tree: ast.Module) -> bool:
    return any(getattr(node, "module", "") == "__future__" for node in tree.body)


def check_dataclasses(tree: ast.Module) -> None:
    """Raise CheckError if a dataclass in `tree` has a string or postponed annotation.

    Python 3.9 resolves it through sys.modules, where the grader does not add the file.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and any(
            "dataclass" in ast.unparse(decorator) for decorator in node.decorator_list
        ):
            if any(
                _has_future_import(tree) or isinstance(field.annotation, ast.Constant)
                for field in node.body
                if isinstance(field, ast.AnnAssign)
            ):
                raise CheckError("file.dataclass", line_number=node.lineno)


def check_compatibility(code: str, tree: ast.Module) -> None:
    """Raise CheckError at the first line of `code` (AST `tree`) that 3.9 cannot run."""
    check_dataclasses(tree)
    bindings = _find_bindings(tree)
    line_numbers = [*_find_unsupported_syntax(code), *_find_unsupported_f_strings(code)]
    line_numbers += [
        vars(node)["lineno"]
        for node in ast.walk(tree)
        if _is_unsupported(node, bindings)
    ]
    if not _has_future_import(tree):
        line_numbers += _find_invalid_annotations(tree, bindings)
    if line_numbers:
        line_number = min(line_numbers)
        raise CheckError(
            "file.python39_incompatible",
            line_number=line_number,
            code=get_line(code, line_number),
        )
