"""The make targets and the MkDocs hook, on a minimal book."""

import re
import socket
import subprocess
import sys
import time
from urllib.request import ProxyHandler, build_opener

import pytest

REPORT = """\
# Report {#report}

```python exec="on" source="above" session="book" title="loss.py" id="size"
SIZE = 12
```

```python exec="on" session="book"
import loss

REPORT_MD = f"## Size\\n\\nsession {SIZE}, module {loss.SIZE}, [home](index.md)"
REPORT_JSON = {"size": SIZE}
print(REPORT_MD)
```
"""


def format_exec_block(code, attributes=""):
    return f'```python exec="on" session="book" {attributes}\n{code}\n```\n'


@pytest.fixture
def book(blank_project):
    blank_project.write_chapter("index.md", "# Home {#home}\n")
    blank_project.write_chapter("06-report.md", REPORT)
    return blank_project


def read_reports(project):
    return project.read("loss_report.md"), project.read("loss_report.json")


def read_site_files(project):
    files = (project.root / "site").rglob("*")
    return {file: file.read_bytes() for file in files if file.is_file()}


def test_the_page_and_the_reports_have_one_source(book):
    book.replace("docs/ja/06-report.md", "## Size", "## 大きさ")
    book.write_chapter(
        "07-text.md", format_exec_block('print("<b>*x*")', 'result="text"')
    )
    book.make("report")
    assert read_reports(book) == (
        "## Size\n\nsession 12, module 12, [home](index.md)\n",
        '{\n  "size": 12\n}\n',
    )
    for directory in ("site", "site/ja"):
        page = book.read(f"{directory}/06-report.html")
        assert 'session 12, module 12, <a href="index.html">' in page
        assert "&lt;b&gt;*x*" in book.read(f"{directory}/07-text.html")


@pytest.mark.parametrize(
    ("edition", "text", "message"),
    [
        ("ko", format_exec_block("1 / 0"), "docs/ko/07-last.md:1: this block failed"),
        ("ja", format_exec_block("1 / 0"), "ZeroDivisionError"),
        ("ja", format_exec_block("raise SystemExit(0)"), "docs/ja/07-last.md:1"),
        ("ko", format_exec_block("SIZE = 5"), "replaces loss.SIZE"),
        ("ko", "[link](index.md#nowhere)", "nowhere"),
        ("ja", "[link](nowhere.md)", "nowhere"),
        ("ja", r"$\lgo x$", r"unknown command \\lgo"),
    ],
)
def test_a_failed_build_leaves_the_site_and_reports_intact(
    book, edition, text, message
):
    book.write("loss_report.md", "earlier")
    book.write("loss_report.json", "{}")
    book.write("site/ja/index.html", "earlier")
    previous = read_site_files(book)
    book.write_chapter("07-last.md", "# Last\n")
    book.write(f"docs/{edition}/07-last.md", text)
    assert message in book.make("report", expect_success=False)
    assert read_reports(book) == ("earlier", "{}")
    assert read_site_files(book) == previous


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_an_interrupted_build_leaves_the_old_site_and_the_next_replaces_it(book, name):
    book.write("site/old.html", "earlier")
    book.write("site/.nojekyll", "")
    previous = read_site_files(book)
    book.write_chapter("07-last.md", "# Last\n")
    interrupt = (
        "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"signal.raise_signal(signal.{name})"
    )
    book.write("docs/ja/07-last.md", format_exec_block(interrupt))
    book.make("report", expect_success=False)
    assert {
        k: v for k, v in read_site_files(book).items() if ".staging" not in k.parts
    } == previous
    assert not (book.root / "loss_report.md").exists()

    book.write_chapter("07-last.md", "# Last\n")
    book.make("report")
    names = {file.name for file in (book.root / "site").iterdir()}
    assert names & {"old.html", ".nojekyll", ".staging", "ja"} == {".nojekyll", "ja"}


def test_a_raising_block_fails_even_a_quiet_non_strict_build(book):
    book.write_chapter("07-last.md", format_exec_block("1 / 0"))
    book.run(
        sys.executable,
        "-m",
        "mkdocs",
        "build",
        "-q",
        "--no-strict",
        expect_success=False,
    )
    assert not (book.root / "loss_report.md").exists()


def test_each_edition_starts_with_empty_state(book):
    probe = 'import loss\nassert "seen" not in globals() | vars(loss)\n'
    book.write_chapter(
        "07-last.md", format_exec_block(probe + "seen = loss.seen = True")
    )
    book.make("report")


def test_no_report_describes_another_loss_py(book):
    book.make("tangle")
    book.replace("loss.py", "12", "13")
    assert "edited manually" in book.make("report", expect_success=False)
    mkdocs = book.run(sys.executable, "-m", "mkdocs", "build", expect_success=False)
    assert "edited manually" in mkdocs
    assert not (book.root / "loss_report.md").exists()


def test_serve_follows_an_edit_and_writes_no_report(book):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def wait_for_text(text):
        for _ in range(300):
            try:
                url = f"http://{address}/ja/06-report.html"
                with build_opener(ProxyHandler({})).open(url, timeout=30) as page:
                    if text in page.read().decode():
                        return True
            except OSError:
                pass
            time.sleep(0.2)
        return False

    command = [sys.executable, "-m", "mkdocs", "serve", "--livereload", "-a", address]
    with subprocess.Popen(command, cwd=book.root, env=book.get_environment()) as server:
        try:
            assert wait_for_text("session 12, module 12")
            book.edit_chapter("06-report.md", "SIZE = 12", "SIZE = 97")
            assert wait_for_text("session 97, module 97")
        finally:
            server.terminate()
    assert not (book.root / "loss_report.md").exists()


def test_a_page_shows_exactly_what_its_code_prints(book):
    book.write("helper.py", "def print_message():\n    print('imported')\n")
    code = """\
import io, sys, helper
print("\\n a", "b", sep=" | ", end="!\\n", flush=True)
print("elsewhere", file=io.StringIO())
sys.stdout.write("\\twritten\\n")
print("warned", file=sys.stderr)
helper.print_message()
print("last  ")"""
    book.write_chapter("07-text.md", format_exec_block(code, 'result="text"'))
    book.make("report")
    output = re.search(r'(?s)"no-copy">(.*?)</code>', book.read("site/07-text.html"))
    assert output[1] + "\n" == book.run(sys.executable, "-u", "-c", code)


def test_a_shared_name_is_listed_under_each_file_and_may_be_imported(book):
    book.edit_chapter("06-report.md", '"loss.py"', '"loss.py, kit/sizes.py"')
    unexecuted = '```python title="kit/sizes.py" id="shown"\nAREA = [SIZE]\n```\n'
    shared = 'source="above" title="loss.py, kit/sizes.py" id="half"'
    usage = "from kit.sizes import AREA, half\nprint(half(*AREA))"
    blocks = [format_exec_block("def half(x):\n    return x / 2", shared), unexecuted]
    book.write_chapter(
        "07-kit.md", "\n".join([*blocks, format_exec_block(usage, 'result="text"')])
    )
    book.write_chapter("definitions.md", "<!-- definitions -->\n")
    book.make("report")
    page = book.read("site/07-kit.html")
    assert ">6.0<" in page and 'id="loss.half"' in page
    _, *files = re.split(r"<h2 ", book.read("site/definitions.html"))
    assert [re.findall(r'\.html#([\w.]+)"><code', part) for part in files] == [
        ["kit.sizes.SIZE", "kit.sizes.half", "kit.sizes.AREA"],
        ["loss.SIZE", "loss.half"],
    ]


def test_help_lists_the_targets(book):
    targets = set(re.findall(r"(?m)^  make (\S+)", book.make("help")))
    assert targets == {
        *("help", "tangle", "untangle", "sync", "report", "serve", "submit"),
        *("check", "starter", "test", "test-book", "lint", "bench", "clean"),
    }


def test_an_old_python_is_named(book):
    book.write("old/sitecustomize.py", "import sys; sys.version_info = (3, 8)")
    assert "older than 3.9" in book.make(
        "check", expect_success=False, PYTHONPATH="old"
    )


def test_without_the_network_the_reports_are_written_and_setup_restarts(book):
    command = ("make", "report", f"PYTHON={sys.executable}")
    book.write(".venv/half-installed", "")
    assert "network" in book.run(*command, expect_success=False, PIP_NO_INDEX="1")
    assert not (book.root / ".venv/half-installed").exists()
    assert not (book.root / ".venv/ready").exists()
    offline = read_reports(book)
    book.make("report")
    assert read_reports(book) == offline
