"""The book's MkDocs hook: tangle, execute each edition in isolation, then publish.

MkDocs calls these functions by name, once for the Korean edition and once for the
Japanese. A failed build publishes nothing. All assumptions about Material's HTML are
in this file.
"""

import logging
import os
import re
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.pages import Page
from mkdocs.utils import clean_directory

DOCS_DIRECTORY = Path(__file__).resolve().parents[1]
IMPORT_PATH = [str(DOCS_DIRECTORY.parent), str(DOCS_DIRECTORY)]
sys.path[:0] = IMPORT_PATH
# Cached bytecode can be stale after a quick edit, and writing it triggers a rebuild.
sys.dont_write_bytecode = True
# OpenBLAS reads this once, as NumPy loads. On part two's small matrices a second
# thread is slower, and it makes the last digits depend on the number of cores.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import tangle  # noqa: E402
from bookbuild import blocks, definitions, formulas, reports  # noqa: E402


class BuildState:
    """The output that `mkdocs build` stages until it has succeeded."""

    should_publish = False
    staging_directory: Path | None = None  # hidden, inside the previous site
    reports: tangle.Files = {}


@contextmanager
def wrap_tangle_errors() -> Iterator[None]:
    """Convert a TangleError to a PluginError, which is printed without a traceback."""
    try:
        yield
    except tangle.TangleError as error:
        raise PluginError(str(error)) from None


def on_startup(command: str, **_: object) -> None:
    sys.path[:0] = IMPORT_PATH  # MkDocs restored sys.path after loading this file
    BuildState.should_publish = command == "build"
    logging.getLogger("mkdocs.plugins.mkdocs_static_i18n").setLevel(logging.WARNING)


def on_config(config: MkDocsConfig) -> None:
    if BuildState.should_publish and not BuildState.staging_directory:
        BuildState.staging_directory = Path(config.site_dir, ".staging")
        # A killed build may have left the directory behind.
        shutil.rmtree(BuildState.staging_directory, ignore_errors=True)
        config.site_dir = str(BuildState.staging_directory)
    # A 404 page needs absolute links, and the site's base URL is unknown.
    config.theme.static_templates.discard("404.html")
    # Generated headings have no id. Numbering gives both editions the same anchors.
    config.mdx_configs["toc"]["slugify"] = lambda *_: "section"


def on_pre_build(**_: object) -> None:
    """Tangle, so that the modules on disk match the code that the pages execute."""
    with wrap_tangle_errors():
        tangle.tangle_book()
    blocks.reset_state()


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    path = f"docs/{page.file.src_uri}"
    return definitions.insert_index(blocks.register_blocks(path, markdown), path)


def on_page_content(html: str, page: Page, **_: object) -> str:
    blocks.raise_first_error()
    if f"docs/{page.file.src_uri}" == reports.REPORT_PAGE:
        with wrap_tangle_errors():
            BuildState.reports = reports.serialize_reports(
                blocks.get_session_globals("book")
            )
    # MkDocs processes neither the anchors nor the links in the output of blocks.
    page.present_anchor_ids = set(re.findall(r'\bid="([^"]+)"', html))
    html = re.sub(r'(<a href="[\w-]+)\.md(?=["#])', r"\1.html", html)
    # Inline code wraps only if it is too long for a line on a phone.
    html = re.sub(r"<code>(?=[^<]{30})", '<code class="long">', html)
    return formulas.render_formulas(html, f"docs/{page.file.src_uri}")


def on_post_page(output: str, **_: object) -> str:
    # Material requests a sitemap below each of these links, and there is none.
    return re.sub(r'<link rel="alternate"[^>]*>', "", output)


def on_post_build(**_: object) -> None:
    if not BuildState.reports:
        raise PluginError(f"{reports.REPORT_PAGE} is missing; it generates the reports")


def on_shutdown() -> None:
    """Publish the site and the reports, after the checks of strict mode have passed."""
    if not BuildState.staging_directory:
        return
    # MkDocs calls this from a `finally`, so any failure or Ctrl-C is still propagating.
    if sys.exception() is None:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_IGN)  # avoids a partial site
        for path, text in BuildState.reports.items():
            tangle.write_atomically(path, text)
        site_directory = BuildState.staging_directory.parent
        clean_directory(str(site_directory))  # skips hidden entries, such as .staging
        for entry in list(BuildState.staging_directory.iterdir()):
            entry.replace(site_directory / entry.name)
    shutil.rmtree(BuildState.staging_directory, ignore_errors=True)
