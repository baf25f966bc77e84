"""tangle.py, run as a command on a two-chapter book."""

import ast
import sys

import pytest

CHAPTER_ONE = '''\
# 하나 {#one}

```python exec="on" source="above" session="book" title="loss.py" id="loss-header"
"""A docstring."""

import math
```

본문은 그대로 남습니다.

```python title="loss.py" id="size"
SIZE = math.floor(12.5)
```

````text
```python title="quoted.py" id="quoted"
```
````
'''
CHAPTER_TWO = '''\
# 二 {#two}

```python title="loss.py" id="double"
def double(x: int) -> int:
    """Return 2 × x."""
    return 2 * x
```

```python title="package/tool.py" id="tool-header"
"""Another docstring."""

import os
```

??? success "解答"

    ```python exec="on" session="book"
    print("not tangled")
    ```

```python title="package/tool.py" id="get-directory"
# A comment above a definition.
def get_directory() -> str:
    return os.getcwd()
```
'''


@pytest.fixture
def book(blank_project):
    blank_project.write_chapter("01-one.md", CHAPTER_ONE)
    blank_project.write_chapter("02-two.md", CHAPTER_TWO)
    run_tangle(blank_project)
    return blank_project


def run_tangle(project, *arguments, **options):
    return project.run(sys.executable, "-S", "tangle.py", *arguments, **options)


def get_error_output(project, *arguments):
    """Return the output of a run with `arguments` that must fail without writing."""
    before = project.take_snapshot()
    message = run_tangle(project, *arguments, expect_success=False)
    assert project.take_snapshot() == before
    assert "Traceback" not in message
    return message


def test_chunks_are_joined_in_order_and_labeled_with_their_chapter(book):
    text = book.read("loss.py")
    labels = [line for line in text.splitlines() if line.startswith("# 0")]
    assert labels == [
        "# 01-one.md: loss-header",
        "# 01-one.md: size",
        "# 02-two.md: double",
    ]
    assert ast.get_docstring(ast.parse(text)) == "A docstring."
    code = "import loss, package.tool; print(loss.double(loss.SIZE))"
    assert book.run(sys.executable, "-c", code) == "24\n"
    assert "not tangled" not in book.read("package/tool.py")
    assert not (book.root / "quoted.py").exists()


@pytest.mark.parametrize("command", ["check", "format --check"])
def test_ruff_accepts_the_output(book, command):
    book.run(sys.executable, "-m", "ruff", *command.split(), "loss.py", "package")


def test_bom_crlf_and_locale_do_not_change_the_bytes(book):
    expected = (book.root / "loss.py").read_bytes()
    (book.root / "loss.py").unlink()
    book.write("docs/ko/01-one.md", "\ufeff" + CHAPTER_ONE.split("\n", 2)[2])
    book.write("docs/ja/02-two.md", "\ufeff" + CHAPTER_TWO.replace("\n", "\r\n"))
    run_tangle(book, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert (book.root / "loss.py").read_bytes() == expected


def test_non_utf8_chapter_is_reported(book):
    (book.root / "docs/ko/01-one.md").write_bytes(CHAPTER_ONE.encode("cp949"))
    assert get_error_output(book).startswith("docs/ko/01-one.md:1: not UTF-8")


@pytest.mark.parametrize(
    ("block", "line_number", "cause"),
    [
        ('```python title="loss.py" id="size"\n```', 2, "duplicate chunk size"),
        ('```python title="loss.py" id="a"\nx = 1', 2, "unclosed"),
        ("```python\nx = 1\n\n```python\ny = 2\n```", 2, "unclosed"),
        ("```python\nx = 1\n````", 2, "unclosed"),
        ('``python title="loss.py" id="a"\nx = 1\n``', 2, "three backticks"),
        ('```python exce="on"\n```', 2, 'exce="on"'),
        ('```python exec="no"\n```', 2, 'exec="no"'),
        ("```python exec=on\n```", 2, "invalid fence"),
        ('```python exec="on" file="loss.py"\n```', 2, 'file="loss.py"'),
        ('```python exec="on" exec="on"\n```', 2, "invalid fence"),
        ('```pyhton exec="on"\n```', 2, "only `python`"),
        ('```py title="loss.py"\n```', 2, "only `python`"),
        ("```{.python}\n```", 2, "invalid fence"),
        ('```python session="book"\n```', 2, 'missing exec="on"'),
        ('```python title="loss.py"\n```', 2, "requires both"),
        ('```python title="loss.pt" id="a"\n```', 2, "requires both"),
        ('```python id="a"\n```', 2, "requires both"),
        ('```python exec="on" title="loss.py" id="a"\n```', 2, 'source="above"'),
        ('    ```python title="loss.py" id="a"\n    ```', 2, "column 0"),
        ('```python title="loss.py" id="a"\nx = 1\ndef (:\n```', 4, "syntax error"),
        ('```python title="loss.py" id="a"\nreturn 1\n```', 3, "syntax error"),
        (
            '```python title="loss.py" id="a"\nfrom __future__ import annotations\n```',
            3,
            "syntax error",
        ),
        ('```python title="a.py, a.py" id="a"\n```', 2, "duplicate target a.py"),
        ('```python title="a.py,b.py" id="a"\n```', 2, "separate targets with ', '"),
        ('```python title="a.txt, b.py" id="a"\n```', 2, "not a .py file"),
        ('```python title="a.py, ../b.py" id="a"\n```', 2, "outside the project"),
        ('```python title="../out.py" id="a"\n```', 2, "outside the project"),
        ('```python title="package/../loss.py" id="a"\n```', 2, "as loss.py"),
    ],
)
def test_invalid_block_prevents_all_writes(book, block, line_number, cause):
    book.edit_chapter("01-one.md", "12.5", "13.5")  # a change that must not be written
    book.write_chapter("03-three.md", f"# Three\n{block}\n")
    message = get_error_output(book)
    assert message.startswith(f"docs/ko/03-three.md:{line_number}: ")
    assert cause in message


def test_symlinked_or_absolute_target_outside_the_project_is_rejected(book):
    book.home.mkdir()
    (book.root / "link").symlink_to(book.home)
    for target in ("link/out.py", book.home / "out.py"):
        book.write_chapter("03-three.md", f'```python title="{target}" id="a"\n```\n')
        assert "outside the project" in get_error_output(book)
    assert not list(book.home.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2 * x", "x + x", "double differs from docs/ja/02-two.md:3"),
        ('"loss.py"', '"gain.py"', "double differs from docs/ja/02-two.md:3"),
        ('"double"', '"twice"', "no chunk with id double"),
    ],
)
def test_editions_must_have_identical_chunks(book, old, new, cause):
    book.replace("docs/ja/02-two.md", old, new)
    message = get_error_output(book)
    assert message.startswith("docs/ko/02-two.md:3: ") and cause in message


def test_editions_must_have_the_same_chunk_order(book):
    book.write("docs/ja/01-one.md", CHAPTER_TWO)
    book.write("docs/ja/02-two.md", CHAPTER_ONE)
    assert "order differs" in get_error_output(book)


def test_chapter_must_be_in_both_editions(book):
    book.write("docs/ja/03-three.md", "# 三\n")
    assert get_error_output(book).startswith("docs/ja/03-three.md:1: docs/ko/ has no")


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("2 * x", "x + x"),
        lambda text: text + "# a note\n",
        lambda text: "def log_softmax(xs): ...\n",
    ],
    ids=["changed", "appended", "replaced"],
)
def test_manual_edit_is_never_overwritten(book, edit):
    book.write("loss.py", edit(book.read("loss.py")))
    assert get_error_output(book).startswith("loss.py:1: edited manually")
    assert "edited manually" in get_error_output(book, "--check")
    book.edit_chapter("01-one.md", "12.5", "13.5")
    assert "edited manually" in get_error_output(book)
    assert "Move" in get_error_output(book, "--untangle")


def test_bom_and_crlf_are_not_manual_edits(book):
    book.write("loss.py", "\ufeff" + book.read("loss.py").replace("\n", "\r\n"))
    run_tangle(book, "--check")
    book.edit_chapter("01-one.md", "12.5", "13.5")
    run_tangle(book)
    assert "13.5" in book.read("loss.py")


def test_identical_edits_of_chapter_and_module_do_not_conflict(book):
    book.replace("loss.py", "12.5", "13.5")
    book.edit_chapter("01-one.md", "12.5", "13.5")
    run_tangle(book)
    assert run_tangle(book, "--check") == "up to date\n"


def test_untangle_applies_edits_from_several_files_and_preserves_prose(book):
    book.replace("docs/ja/01-one.md", "본문은 그대로 남습니다.", "本文は\n残ります。")
    edits = [
        ("loss.py", "import math", "import math\nimport sys"),
        ("loss.py", "12.5)", "13.5)\nLIMIT = sys.maxsize"),
        ("package/tool.py", "# A comment above a definition.\n", ""),
    ]
    chapters = {
        path: content
        for path, content in book.take_snapshot().items()
        if path.endswith(".md")
    }
    for path, old, new in edits:
        book.replace(path, old, new)
        for name in (name for name in chapters if name.startswith("docs/")):
            chapters[name] = chapters[name].replace(old.encode(), new.encode())
    book.make("untangle")
    assert chapters.items() <= book.take_snapshot().items()
    assert "LIMIT" in book.read("loss.py")
    run_tangle(book, "--check")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("# 01-one.md: size\n", "", "keep each"),
        (
            "# 01-one.md: loss-header",
            "EARLY = 1\n# 01-one.md: loss-header",
            "keep each",
        ),
        ("2 * x", "2 *", "loss.py:16: syntax error"),
        ("Return 2 × x.", "\n```\n", "docs/ko/02-two.md"),
    ],
)
def test_untangle_rejects_edits_that_map_to_no_valid_chunk(book, old, new, cause):
    book.replace("package/tool.py", "getcwd", "getlogin")
    book.replace("loss.py", old, new)
    assert cause in get_error_output(book, "--untangle")


@pytest.fixture
def shared_book(book):
    """A book whose `size` chunk has two targets and precedes the header of one."""
    book.edit_chapter(
        "01-one.md", '"loss.py" id="size"', '"loss.py, package/tool.py" id="size"'
    )
    book.edit_chapter("02-two.md", "import os", "import math\nimport os")
    run_tangle(book)
    return book


def test_shared_chunk_follows_the_header_in_each_target(shared_book):
    lines = shared_book.read("package/tool.py").splitlines()
    labels = [line.split()[-1] for line in lines if line.startswith("# 0")]
    assert labels == ["tool-header", "size", "get-directory"]
    code = (
        "import loss, package.tool as tool; print(loss.SIZE, tool.SIZE, tool.__doc__)"
    )
    assert shared_book.run(sys.executable, "-c", code) == "12 12 Another docstring.\n"


def test_future_import_in_a_later_chapters_header_is_untangled(shared_book):
    future_import = "from __future__ import annotations\n\nimport math"
    shared_book.replace("package/tool.py", "import math", future_import)
    run_tangle(shared_book, "--untangle")
    assert future_import in shared_book.read("docs/ja/02-two.md")
    assert future_import not in shared_book.read("docs/ja/01-one.md")
    run_tangle(shared_book, "--check")


@pytest.mark.parametrize(
    "files", ["loss.py", "package/tool.py", "loss.py package/tool.py"]
)
def test_untangle_propagates_a_shared_chunk_to_both_targets(shared_book, files):
    for file in files.split():
        shared_book.replace(file, "12.5", "13.5")
    assert "edited manually" in get_error_output(shared_book)
    run_tangle(shared_book, "--untangle")
    for file in (
        "loss.py",
        "package/tool.py",
        "docs/ko/01-one.md",
        "docs/ja/01-one.md",
    ):
        assert "13.5" in shared_book.read(file)
    run_tangle(shared_book, "--check")


def test_untangle_merges_edits_of_shared_and_unshared_chunks(shared_book):
    shared_book.replace("loss.py", "12.5", "13.5")
    shared_book.replace("package/tool.py", "getcwd", "getlogin")
    run_tangle(shared_book, "--untangle")
    assert all(
        new in shared_book.read("package/tool.py") for new in ("13.5", "getlogin")
    )


def test_conflicting_edits_of_a_shared_chunk_are_rejected(shared_book):
    shared_book.replace("loss.py", "12.5", "13.5")
    shared_book.replace("package/tool.py", "12.5", "14.5")
    assert "size has conflicting edits" in get_error_output(shared_book, "--untangle")


def test_chunk_is_removed_from_a_former_target(shared_book):
    shared_book.edit_chapter(
        "01-one.md", '"loss.py, package/tool.py"', '"package/tool.py"'
    )
    run_tangle(shared_book)
    assert "SIZE" in shared_book.read(
        "package/tool.py"
    ) and "SIZE" not in shared_book.read("loss.py")


@pytest.mark.parametrize(("source", "destination"), [("ko", "ja"), ("ja", "ko")])
def test_sync_copies_code_and_fences_but_not_prose(book, source, destination):
    def apply_revision(text):
        return text.replace("    return 2", "    x += 1\n    return 2").replace(
            "package/tool.py", "package/renamed.py"
        )

    book.write(
        f"docs/{source}/02-two.md", apply_revision(CHAPTER_TWO).replace("二", "Two")
    )
    book.make("sync", f"FROM={source}")
    assert book.read(f"docs/{destination}/02-two.md") == apply_revision(CHAPTER_TWO)
    assert "x += 1" in book.read("loss.py")
    run_tangle(book, "--check")


def test_sync_fills_an_empty_block_and_requires_a_source_edition(book):
    book.write_chapter("03-three.md", '```python title="loss.py" id="new"\n```\n')
    book.replace("docs/ko/03-three.md", '"new"\n', '"new"\nNEW = 1\n')
    assert "FROM=ko" in book.make("sync", expect_success=False)
    book.make("sync", "FROM=ko")
    assert book.read("docs/ja/03-three.md") == book.read("docs/ko/03-three.md")
    assert book.read("loss.py").endswith("NEW = 1\n")


def test_check_finds_stale_missing_and_orphaned_files(book):
    book.edit_chapter("01-one.md", "12.5", "13.5")
    book.edit_chapter("02-two.md", "package/tool.py", "package/renamed.py")
    stale = {
        line.partition(":")[0]
        for line in get_error_output(book, "--check").splitlines()
    }
    assert stale == {"loss.py", "package/renamed.py", "package/tool.py"}
    run_tangle(book)
    assert [file.name for file in (book.root / "package").iterdir()] == ["renamed.py"]


def test_edited_orphan_and_copied_module_are_preserved(book):
    book.write("mine/loss.py", book.read("loss.py"))
    run_tangle(book)
    assert book.read("mine/loss.py") == book.read("loss.py")
    book.replace("package/tool.py", "getcwd", "getlogin")
    book.edit_chapter("02-two.md", "package/tool.py", "package/renamed.py")
    assert get_error_output(book).startswith("package/tool.py:1: edited manually")
