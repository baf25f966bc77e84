"""A MkDocs hook that writes each edition's search index, for assets/search.js.

The index holds the passages of every section, and the entries that have a defining
location: glossary terms, rows of the reference and the definitions in chunks. Passages
are numbered in the page too, so that a result can link to a single passage.
"""

import json
import re
from collections.abc import Iterator
from html.parser import HTMLParser
from itertools import count
from pathlib import Path
from typing import Literal, NotRequired, TypedDict
from xml.etree.ElementTree import Element, TreeBuilder

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.pages import Page

DOCS_DIRECTORY = Path(__file__).resolve().parents[1]
PASSAGE_START_TAG = re.compile(
    r"<(?:h[1-6]|p|li|d[td]|tr|pre|figcaption|summary)\b[^>]*"
    r'|<(?:div class="formula"|span class="filename")'
)
VOID_TAGS = {"br", "col", "hr", "img", "input", "source", "wbr"}
EXCLUDED_TAGS = {"svg", "script", "style"}
EXCLUDED_CLASSES = {"headerlink", "footnote-ref", "footnote-backref"}
TEXT_PREFIXES = {"br": " ", "td": " · ", "th": " · ", "sup": "^", "sub": "_"}
SCRIPT_PATTERNS = {"ko": "[가-힣]", "ja": "[ぁ-ヺ一-鿿]"}

type PassageType = Literal["heading", "prose", "label", "code", "foreign"]


class Passage(TypedDict):
    """A paragraph, row or block. `index` is its data-passage attribute."""

    index: int
    type: PassageType
    text: str
    bold: NotRequired[list[str]]


class Section(TypedDict):
    """The passages from the heading `id` to the next. A page's first has no chapter."""

    page: str
    id: str
    chapter: str
    title: str
    passages: list[Passage]


class Entry(TypedDict):
    """A name defined in the passage `index` of `page`. `spellings[0]` is canonical."""

    type: Literal["term", "code", "option"]
    spellings: list[str]
    page: str
    index: int
    id: NotRequired[str]  # the anchor of a definition's line
    links: NotRequired[list[str]]  # the sections that teach a term


articles: dict[Path, Element] = {}  # of the edition being built, by path in the site


class ElementTreeParser(HTMLParser):
    """Parses HTML into `builder`."""

    def __init__(self) -> None:
        super().__init__()
        self.builder = TreeBuilder()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.builder.start(tag, {name: value or "" for name, value in attrs})
        if tag in VOID_TAGS:
            self.builder.end(tag)

    def handle_endtag(self, tag: str) -> None:
        if tag not in VOID_TAGS:
            self.builder.end(tag)

    def handle_data(self, data: str) -> None:
        self.builder.data(data)


def on_pre_build(**_: object) -> None:
    articles.clear()


def on_page_content(html: str, page: Page, **_: object) -> str:
    indices = count()
    html = PASSAGE_START_TAG.sub(
        lambda tag: f'{tag[0]} data-passage="{next(indices)}"', html
    )
    parser = ElementTreeParser()
    parser.feed(f'<article lang="{Path(page.file.src_uri).parent}">{html}</article>')
    articles[Path(page.file.dest_uri)] = parser.builder.close()
    return html


def on_post_build(config: MkDocsConfig) -> None:
    """Write the index as a script, because a file:// page cannot fetch JSON."""
    sections: list[Section] = []
    entries: list[Entry] = []
    for path, article in articles.items():
        sections += extract_sections(path.name, article)
        entries += iter_entries(path.name, article)
    index = {"sections": sections, "entries": entries}
    data = json.dumps(index, ensure_ascii=False, separators=(",", ":"))
    file = Path(config.site_dir, min(articles).parent, "search-index.js")
    file.write_text(f"globalThis.SEARCH_INDEX = {data};\n", encoding="utf-8")


def is_indexed(node: Element) -> bool:
    return not (
        node.tag in EXCLUDED_TAGS
        or node.get("class") in EXCLUDED_CLASSES
        or {"hidden", "data-search-exclude"} & node.attrib.keys()
    )


def iter_passages(node: Element) -> Iterator[tuple[int, Element]]:
    """Yield the index and the element of each indexed passage below `node`."""
    for child in filter(is_indexed, node):
        if "data-passage" in child.attrib:
            yield int(child.attrib["data-passage"]), child
        yield from iter_passages(child)


def extract_text(node: Element, language: str) -> str:
    """Return the text of `node` in `language`, excluding nested passages."""
    if node.tag == "math":
        return node.attrib["alttext"]
    parts = [node.text or ""]
    for child in node:
        is_inline = "data-passage" not in child.attrib
        if is_inline and is_indexed(child) and child.get("lang", language) == language:
            text = extract_text(child, language)
            if text or child.tag == "br":
                parts += [TEXT_PREFIXES.get(child.tag, ""), text]
        parts.append(child.tail or "")
    return "".join(parts)


def classify_passage(node: Element, text: str, language: str) -> PassageType:
    """Return the type of `node`, whose text is `text`, in the edition `language`."""
    counts = {
        name: len(re.findall(pattern, text))
        for name, pattern in SCRIPT_PATTERNS.items()
    }
    native_count, foreign_count = counts.pop(language), sum(counts.values())
    if re.fullmatch("h[1-6]", node.tag):
        return "heading"
    if node.tag in ("pre", "div") or native_count <= len(re.findall(r"\d", text)):
        return "foreign" if foreign_count else "code"  # also formulas and numeric rows
    if foreign_count > native_count:
        return "foreign"
    if node.tag == "summary" or node.get("class") == "admonition-title":
        return "label"
    return "prose"


def extract_sections(page: str, article: Element) -> list[Section]:
    """Split `article`, the content of the file named `page`, at its headings."""
    sections: list[Section] = []
    language = article.attrib["lang"]
    for index, node in iter_passages(article):
        text = extract_text(node, language)
        if node.tag != "pre":
            text = " ".join(text.split()).strip("· ")
        passage_type = classify_passage(node, text, language)
        if passage_type == "heading" or not sections:
            section = Section(
                page=page,
                id=node.get("id", ""),
                chapter=sections[0]["title"] if sections else "",
                title=text if passage_type == "heading" else page,
                passages=[],
            )
            sections.append(section)
        if text:
            passage = Passage(index=index, type=passage_type, text=text)
            if bold := [extract_text(tag, language) for tag in node.iterfind("strong")]:
                passage["bold"] = bold
            sections[-1]["passages"].append(passage)
    return sections


def split_spellings(cell: str) -> list[str]:
    """Return the spellings in `cell`, a glossary row's first, as text or Markdown."""
    parts = re.split(r"\]\(.*?\)|<.*?>|[\n,、()（）*\[]", cell)
    return [part.strip() for part in parts if part.strip()]


def read_glossary_spellings() -> list[list[str]]:
    """Return the spellings of each row of both glossaries, to use as synonyms."""
    return [
        split_spellings(cell)
        for file in sorted(DOCS_DIRECTORY.glob("*/glossary.md"))
        for cell in re.findall(r"(?m)^\| *([^| ].*?)\|", file.read_text("utf-8"))
    ]


def iter_entries(page: str, article: Element) -> Iterator[Entry]:
    """Yield the names defined in `article`, the content of the file named `page`."""
    rows = read_glossary_spellings() if page == "glossary.html" else []
    for index, node in iter_passages(article):
        if node.tag == "pre":
            for line in node.iterfind(".//span[@id]"):
                anchor = line.attrib["id"]
                parts = anchor.split(".")
                names = [".".join(parts[i:]) for i in reversed(range(len(parts)))]
                yield Entry(
                    type="code", spellings=names, page=page, index=index, id=anchor
                )
        elif (cell := node.find("td")) is None:
            continue
        elif page == "glossary.html":
            names = split_spellings("\n".join(cell.itertext()))
            names += [synonym for row in rows if row[0] in names for synonym in row]
            links = [link.attrib["href"] for link in cell.iter("a")]
            yield Entry(
                type="term", spellings=names, page=page, index=index, links=links
            )
        elif page == "reference.html":
            for code in cell.iter("code"):
                name = re.sub(r"[ =(].*", "", code.text or "")
                yield Entry(type="option", spellings=[name], page=page, index=index)
