"""Generate a file with stubs of the 18 names, from the chapters' code for loss.py."""

from __future__ import annotations

import ast

import tangle

from . import source
from .contract import CHAPTER_BY_STEP, NAMES_BY_STEP, SIGNATURES
from .messages import format_label, format_message

DOCSTRING = '"""Loss and perplexity from logits, with the standard library alone."""'


def _format_comment(key: str) -> str:
    return "\n".join(f"# {line}" for line in format_message(key))


def generate_starter() -> str:
    chunks = tangle.group_chunks_by_target(tangle.read_book())["loss.py"]
    solution = tangle.render_module("loss.py", chunks)
    lines, tree = solution.splitlines(), ast.parse(solution)
    functions = source.get_functions(tree)
    used_names = {"math", "annotations"}  # extended with the names in the signatures
    sections = []
    for step, names in NAMES_BY_STEP.items():
        title = format_label("label.step", step=step)
        chapter = format_label("label.chapter", chapter=CHAPTER_BY_STEP[step])
        sections.append(f"# ==== {title} ====\n# {chapter}")
        for name in names:
            stub = f"{name} = ..."
            if name in SIGNATURES:
                function = functions[name]
                declaration = lines[function.lineno - 1 : function.body[0].end_lineno]
                stub = "\n".join([*declaration, "    raise NotImplementedError"])
                used_names |= source.collect_names(ast.parse(stub)) - {name}
            sections.append(f"{_format_comment(f'spec.{name}')}\n{stub}")
    instructions = _format_comment("starter.instructions")
    header = [DOCSTRING, instructions, *_extract_dependencies(tree, used_names)]
    return "\n\n\n".join(["\n\n".join(header), *sections]) + "\n"


def _extract_dependencies(tree: ast.Module, used_names: set[str]) -> list[str]:
    """Return the imports and type aliases in `tree` that `used_names` depend on."""
    future_imports: list[str] = []
    imports: list[str] = []
    aliases: list[str] = []
    for node in reversed(tree.body):
        if isinstance(node, ast.Assign):
            if source.collect_names(node.targets[0]) & used_names:
                used_names = used_names | source.collect_names(node)
                aliases.insert(0, ast.unparse(node))
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            node.names = [alias for alias in node.names if alias.name in used_names]
            if node.names:
                is_future = getattr(node, "module", "") == "__future__"
                (future_imports if is_future else imports).insert(0, ast.unparse(node))
    return ["\n".join(group) for group in (future_imports, imports, aliases) if group]
