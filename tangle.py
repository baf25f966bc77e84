"""Extract the Python modules from the book's chapters.

Each command computes all its changes in memory and writes only if there is no error.
The first line of a tangled file records a checksum of the rest, which distinguishes a
manual edit from the output of an older version of the book. Runs on Python 3.9.
"""

from __future__ import annotations

import argparse
import ast
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent
EDITIONS = ("ko", "ja")

FENCE_PATTERN = re.compile(
    r"(?P<indent>[ \t>]*)(?P<delimiter>`{3,}|~{3,})(?P<info_string>[^`]*)"
)
INFO_STRING_PATTERN = re.compile(r'[\w+-]*( +\w+="[^"]*")*')
# MkDocs silently ignores a misspelled attribute, so only these are accepted.
ATTRIBUTE_PATTERNS = {
    "exec": "on",
    "html": "on",
    "id": "[a-z0-9_-]+",
    "result": "[a-z]+",
    "session": "[a-z0-9_-]+",
    "source": "above",
    "title": ".+",
}
CHECKSUM_LINE_PATTERN = re.compile(
    r"# (?P<target>.+) is tangled from docs/ \(checksum (?P<checksum>\w+)\)"
)
NOTICE = "# Edit the chapters and run `make tangle`, or edit here and `make untangle`."

Files = dict[str, str]  # path relative to ROOT -> text


class TangleError(Exception):
    """An error that prevents all writes. The message starts with `file:line`."""


class Block(NamedTuple):
    """A fenced code block. One that has an id is a chunk, and is tangled.

    `line_number` is the 1-based line of the opening fence in the chapter at `path`.
    """

    path: str
    line_number: int
    delimiter: str
    info_string: str
    attributes: dict[str, str]
    lines: list[str]

    @property
    def targets(self) -> list[str]:
        """The paths that the block is tangled into; empty unless it is a chunk."""
        return self.attributes["title"].split(", ") if self.id else []

    @property
    def is_header(self) -> bool:
        """Whether the block goes first in its target, regardless of chapter order."""
        return self.id.endswith("-header")

    @property
    def id(self) -> str:
        return self.attributes.get("id", "")

    @property
    def code(self) -> str:
        return "\n".join(self.lines).strip("\n")

    @property
    def label(self) -> str:
        """The comment that precedes the block in a tangled file."""
        return f"# {Path(self.path).name}: {self.id}"

    @property
    def location(self) -> str:
        return f"{self.path}:{self.line_number}"

    def make_error(self, message: str) -> TangleError:
        return TangleError(f"{self.location}: {message}")


def read_text(path: str) -> str:
    """Return the text of `path` (relative to ROOT) with LF line endings and no BOM."""
    try:
        return (ROOT / path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise TangleError(
            f"{path}:{line_number}: not UTF-8; save it as UTF-8"
        ) from None


def write_atomically(path: str | Path, content: str | bytes) -> bool:
    """Write `content` to `path` (relative to ROOT); return whether the file changed."""
    file = (ROOT / path).resolve()
    data = content.encode() if isinstance(content, str) else content
    if file.exists() and file.read_bytes() == data:
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        temporary_file.write_bytes(data)
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)
    return True


def read_book() -> Files:
    """Return the chapters of every edition, in file name order."""
    paths = [
        file.relative_to(ROOT).as_posix()
        for edition in sorted(EDITIONS)
        for file in sorted(ROOT.glob(f"docs/{edition}/[!.]*.md"))
    ]
    for path in paths:
        for edition in EDITIONS:
            if f"docs/{edition}/{Path(path).name}" not in paths:
                raise TangleError(f"{path}:1: docs/{edition}/ has no such chapter")
    return {path: read_text(path) for path in paths}


def parse_opening_fence(path: str, line_number: int, fence: re.Match[str]) -> Block:
    """Validate the attributes of `fence`, and return its block with no lines yet."""
    info_string = fence["info_string"].strip()
    pairs = re.findall(r'(\w+)="([^"]*)"', info_string)
    block = Block(path, line_number, fence["delimiter"], info_string, dict(pairs), [])
    keys, is_python = set(block.attributes), info_string.split(" ")[0] == "python"
    if not INFO_STRING_PATTERN.fullmatch(info_string) or len(keys) < len(pairs):
        raise block.make_error(
            'invalid fence: expected a language and unique key="value" attributes, '
            f"got {info_string!r}"
        )
    for key, value in pairs:
        pattern = ATTRIBUTE_PATTERNS.get(key)
        if not pattern or not re.fullmatch(pattern, value):
            raise block.make_error(f'invalid fence: unsupported {key}="{value}"')
    is_module = block.attributes.get("title", "").endswith(".py")
    if not is_python and (is_module or keys - {"title"}):
        raise block.make_error("invalid fence: only `python` blocks run or tangle")
    if "exec" not in keys and keys - {"title", "id"}:
        raise block.make_error('invalid fence: missing exec="on"')
    if is_python and keys & {"title", "id"} and not (is_module and block.id):
        raise block.make_error('a chunk requires both title="<path>.py" and an id')
    if is_module and "exec" in keys and "source" not in keys:
        raise block.make_error('a chunk with exec="on" requires source="above"')
    if is_module and fence["indent"]:
        raise block.make_error("a chunk must start at column 0")
    return block


def iter_blocks(path: str, text: str) -> Iterator[Block]:
    """Yield the fenced blocks in `text`, the content of the chapter at `path`."""
    block, indent = None, ""
    for line_number, line in enumerate(text.split("\n"), 1):
        fence = FENCE_PATTERN.fullmatch(line)
        if block is None:
            if fence:
                block = parse_opening_fence(path, line_number, fence)
                indent = fence["indent"]
            elif re.match(r'[ \t>]*`{1,2}python \w+="[^`]*$', line):
                raise TangleError(
                    f"{path}:{line_number}: a fence requires three backticks"
                )
        elif line.rstrip() == indent + block.delimiter:
            yield block
            block = None
        elif fence and fence["delimiter"].startswith(block.delimiter):
            raise block.make_error(
                f"unclosed fence: line {line_number} does not close it"
            )
        else:
            block.lines.append(line.removeprefix(indent))
    if block is not None:
        raise block.make_error("unclosed fence")


def validate_targets(chunk: Block) -> None:
    """Require the targets of `chunk` to be distinct, normalized .py paths in ROOT."""
    for target in chunk.targets:
        file = (ROOT / target).resolve()
        if ROOT not in file.parents:
            raise chunk.make_error(f"target {target} is outside the project")
        if target != (normalized := file.relative_to(ROOT).as_posix()):
            raise chunk.make_error(f"write target {target} as {normalized}")
        if chunk.targets.count(target) > 1:
            raise chunk.make_error(f"duplicate target {target}")
        if not re.fullmatch(r"[^,]+\.py", target):
            raise chunk.make_error(
                f"target {target} is not a .py file; separate targets with ', '"
            )


def collect_chunks(book: Files, edition: str) -> dict[str, Block]:
    """Return the chunks of one `edition` of `book` by id, in reading order."""
    chunks: dict[str, Block] = {}
    for path in (path for path in book if Path(path).parent.name == edition):
        for chunk in (block for block in iter_blocks(path, book[path]) if block.id):
            if (first := chunks.setdefault(chunk.id, chunk)) is not chunk:
                raise chunk.make_error(
                    f"duplicate chunk {chunk.id}, first defined at {first.location}"
                )
            validate_targets(chunk)
    return chunks


def pair_chunks(book: Files) -> list[tuple[Block, Block]]:
    """Pair each chunk of `book` with its counterpart in the other edition."""
    left, right = (collect_chunks(book, edition) for edition in EDITIONS)
    for chunk in (*left.values(), *right.values()):
        if chunk.id not in left or chunk.id not in right:
            raise chunk.make_error(f"the other edition has no chunk with id {chunk.id}")
    pairs = list(zip(left.values(), right.values()))
    for chunk, counterpart in pairs:
        if chunk.label != counterpart.label:
            raise chunk.make_error(
                f"chunk order differs between the editions: {chunk.id} here, "
                f"{counterpart.id} at {counterpart.location}"
            )
    return pairs


def group_chunks_by_target(book: Files) -> dict[str, list[Block]]:
    """Return each target's chunks, header first. The editions of `book` must match."""
    chunks_by_target: dict[str, list[Block]] = {}
    for chunk, counterpart in pair_chunks(book):
        if (chunk.code, chunk.attributes) != (counterpart.code, counterpart.attributes):
            raise chunk.make_error(
                f"chunk {chunk.id} differs from {counterpart.location}; keep one of "
                "them with `make sync FROM=ko` or `make sync FROM=ja`"
            )
        for target in chunk.targets:
            chunks_by_target.setdefault(target, []).append(chunk)
    for chunks in chunks_by_target.values():
        chunks.sort(key=lambda chunk: not chunk.is_header)
    return chunks_by_target


def parse_statements(path: str, code: str, line_offset: int = 0) -> list[ast.stmt]:
    """Parse `code`, which starts after the first `line_offset` lines of `path`."""
    try:
        compile(code, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line_number = line_offset + (getattr(error, "lineno", None) or 1)
        raise TangleError(
            f"{path}:{line_number}: syntax error: {error.args[0]}"
        ) from None
    return ast.parse(code).body


def compute_checksum(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()[:12]


def render_module(target: str, chunks: list[Block]) -> str:
    """Return the text of `target`: its `chunks`, with ruff's blank lines between."""
    body, follows_imports = NOTICE, False
    for chunk in chunks:
        is_first = chunk is chunks[0]
        # `pass` makes a `from __future__` import in a later chunk a syntax error.
        code = "\n".join(["" if is_first else "pass", *chunk.lines])
        statements = parse_statements(chunk.path, code, chunk.line_number - 1)
        is_definition = re.match(r"(\s*#.*\n)*\s*(@|def |class |async )", chunk.code)
        blank_lines = 1 if is_first or (follows_imports and not is_definition) else 2
        body += "\n" * (blank_lines + 1) + f"{chunk.label}\n{chunk.code}".rstrip()
        last = statements[-1] if statements else None
        is_docstring = is_first and isinstance(last, ast.Expr)
        follows_imports = is_docstring or isinstance(last, (ast.Import, ast.ImportFrom))
    checksum = compute_checksum(body)
    return f"# {target} is tangled from docs/ (checksum {checksum})\n{body}\n"


def split_checksum(text: str) -> tuple[str, str]:
    """Return the checksum that `text` records ("" if none), and the body after it."""
    first_line, _, body = text.partition("\n")
    if match := CHECKSUM_LINE_PATTERN.fullmatch(first_line):
        return match["checksum"], body.rstrip("\n")
    return "", text.rstrip("\n")


def has_manual_edits(target: str, new_text: str = "") -> bool:
    """Return whether overwriting `target` with `new_text` would lose a manual edit."""
    if not (ROOT / target).exists():
        return False
    checksum, body = split_checksum(read_text(target))
    return checksum != compute_checksum(body) and body != split_checksum(new_text)[1]


def iter_tangled_files() -> Iterator[str]:
    """Yield the files whose checksum line names their own path, which omits copies."""
    for directory, subdirectories, filenames in os.walk(ROOT):
        is_virtualenv = "pyvenv.cfg" in filenames
        subdirectories[:] = (
            [] if is_virtualenv else [name for name in subdirectories if name[0] != "."]
        )
        for file in (Path(directory, name) for name in filenames):
            if file.name.endswith(".py") and file.is_file():
                with file.open(encoding="utf-8-sig", errors="replace") as stream:
                    match = CHECKSUM_LINE_PATTERN.match(stream.readline())
                if match and ROOT / match["target"] == file:
                    yield match["target"]


def replace_chunks(book: Files, replacements: dict[str, Block]) -> Files:
    """Return `book` with `replacements` (keyed by id) applied to both editions."""
    lines_by_path = {path: text.split("\n") for path, text in book.items()}
    for pair in reversed(pair_chunks(book)):
        for old in pair:
            if new := replacements.get(old.id):
                lines = [new.delimiter + new.info_string, *new.lines, new.delimiter]
                start = old.line_number - 1
                lines_by_path[old.path][start : start + len(old.lines) + 2] = lines
    return {path: "\n".join(lines) for path, lines in lines_by_path.items()}


def extract_edited_chunks(target: str, chunks: list[Block]) -> dict[str, Block]:
    """Split the file `target` into its `chunks`, and return the edited ones by id."""
    text = read_text(target)
    checksum, body = split_checksum(text)
    if not checksum:
        raise TangleError(
            f"{target}:1: the checksum line is missing, so the file cannot be matched "
            "to the chapters. Move it elsewhere and run `make tangle`"
        )
    if checksum != split_checksum(render_module(target, chunks))[0]:
        raise TangleError(
            f"{target}:1: its chapters have also changed. Move {target} elsewhere, run "
            "`make tangle`, and reapply the edit"
        )
    parse_statements(target, text)
    labels = [chunk.label for chunk in chunks]
    label_pattern = f"(?m)^({'|'.join(map(re.escape, labels))})$"
    preamble, *segments = re.split(label_pattern, body)
    if segments[::2] != labels or preamble.strip() not in (NOTICE, ""):
        raise TangleError(
            f"{target}:1: keep each `# chapter: id` comment, in order, and all code "
            "below the first; these comments map an edit to its chunk"
        )
    sources = (segment.rstrip().lstrip("\n") for segment in segments[1::2])
    return {
        chunk.id: chunk._replace(lines=code.split("\n"))
        for chunk, code in zip(chunks, sources)
        if code != chunk.code
    }


def untangle_book(book: Files) -> tuple[Files, set[str]]:
    """Return `book` with all manual edits applied, and the targets that had any."""
    replacements: dict[str, Block] = {}
    edited_targets = set()
    for target, chunks in group_chunks_by_target(book).items():
        if has_manual_edits(target, render_module(target, chunks)):
            for chunk_id, chunk in extract_edited_chunks(target, chunks).items():
                if replacements.setdefault(chunk_id, chunk) != chunk:
                    raise TangleError(
                        f"{target}:1: chunk {chunk_id} has conflicting edits in "
                        f"{' and '.join(chunk.targets)}; keep one of them"
                    )
            edited_targets.add(target)
    return replace_chunks(book, replacements), edited_targets


def tangle_book(
    check: bool = False, untangle: bool = False, sync: str = ""
) -> list[str]:
    """Update the tangled modules, and return one log line for each changed file.

    Args:
        check: Write nothing, and raise TangleError if a module is stale.
        untangle: First copy manual edits of the modules into the chapters.
        sync: First copy the chunks of this edition to the other edition.
    """
    book = original_book = read_book()
    untangled_targets: set[str] = set()
    if sync:
        book = replace_chunks(book, collect_chunks(book, sync))
    if untangle:
        book, untangled_targets = untangle_book(book)
    modules = {
        target: render_module(target, chunks)
        for target, chunks in group_chunks_by_target(book).items()
    }
    orphans = sorted(set(iter_tangled_files()) - set(modules))

    for target in (*modules, *orphans):
        new_text = modules.get(target, "")
        if target not in untangled_targets and has_manual_edits(target, new_text):
            hint = "Move it elsewhere (to mine/, for example) and run `make tangle`"
            if target in modules and split_checksum(read_text(target))[0]:
                hint += ", or copy the edit into the chapters with `make untangle`"
            raise TangleError(f"{target}:1: edited manually; not overwritten. {hint}")
    if check:
        stale_targets = [
            target
            for target, text in modules.items()
            if not (ROOT / target).exists() or read_text(target) != text
        ]
        errors = [
            f"{path}:1: stale; run `make tangle`" for path in stale_targets + orphans
        ]
        if errors:
            raise TangleError("\n".join(errors))
        return []

    chapters = {path: book[path] for path in book if book[path] != original_book[path]}
    log_lines = []
    for path, text in (chapters | modules).items():
        if write_atomically(path, text):
            log_lines.append(f"wrote {path}")
    for target in orphans:
        (ROOT / target).unlink()
        log_lines.append(f"removed {target}")
    return log_lines


def main() -> None:
    parser = argparse.ArgumentParser(description="Tangle the chapters into modules.")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--check", action="store_true", help="write nothing; fail if a module is stale"
    )
    modes.add_argument(
        "--untangle", action="store_true", help="copy manual edits into both editions"
    )
    modes.add_argument(
        "--sync", choices=EDITIONS, help="copy this edition's chunks to the other"
    )
    try:
        print("\n".join(tangle_book(**vars(parser.parse_args()))) or "up to date")
    except (TangleError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
