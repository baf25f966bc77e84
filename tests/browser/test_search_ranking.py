"""Search ranking. Expected results come from the glossary, reference and index."""

import re
import unicodedata

import pytest

# Every section of the open page, as [anchor, text], including collapsed <details>.
GET_SECTIONS = """() => {
  const article = document.querySelector("article");
  article.querySelectorAll("svg, .legend, [data-search-exclude], [lang]")
    .forEach(e => e.remove());
  const sections = [];
  for (const node of article.children) {
    if (/^H[1-6]$/.test(node.tagName)) sections.push([node.id, ""]);
    if (sections.length) sections.at(-1)[1] += node.textContent.toLowerCase();
  }
  return sections;
}"""

# The first `limit` results of each query.
RUN_QUERIES = """([queries, limit]) => queries.map(query => {
  const input = document.querySelector("[name=query]");
  input.value = query;
  input.dispatchEvent(new Event("input"));
  return [...document.querySelectorAll(".search a")].slice(0, limit).map(a => ({
    location: a.pathname.split("/").at(-1) + a.hash,
    prose: a.querySelector("p").textContent,
    code: a.querySelector("code").textContent,
  }));
})"""

# The glossary's rows: the first cell's lines, its link, or else its section.
GET_GLOSSARY_ROWS = """cells => cells.map(cell => {
  let heading = cell.closest("article > *");
  while (!heading.id) heading = heading.previousElementSibling;
  const link = cell.querySelector("a")?.getAttribute("href");
  return [cell.innerText, link ?? `glossary.html#${heading.id}`];
})"""

# The first anchor at or before each element, with the element's text.
GET_TEXT_AND_HEADING = """all => all.map(element => {
  let heading = element.closest("article > *");
  while (!/^H[1-6]$/.test(heading.tagName)) heading = heading.previousElementSibling;
  return [element.textContent, heading.id];
})"""


@pytest.fixture
def run_queries(page, base_url, edition):
    """A function that returns the first `limit` results of each of `queries`."""

    def run_queries(queries, limit=1):
        page.goto(base_url + edition + "index.html")
        page.locator(".search-button").click()
        page.locator("[name=query]").fill("loss")
        page.locator(".search a").first.wait_for()
        return dict(
            zip(
                queries, page.evaluate(RUN_QUERIES, [list(queries), limit]), strict=True
            )
        )

    return run_queries


def find_misranked(run_queries, expected):
    """Return the queries whose first result is not the location in `expected`."""
    assert expected
    first = {
        q: results and results[0]["location"]
        for q, results in run_queries(expected).items()
    }
    return {
        query: (first[query], location)
        for query, location in expected.items()
        if not re.fullmatch(re.escape(location) + "(#.*)?", first[query] or "")
    }


@pytest.fixture
def terms(page, base_url, edition):
    """Each term's spellings, canonical first, with the location that teaches it."""
    page.goto(base_url + edition + "glossary.html")
    return [
        (
            [
                word.strip()
                for word in re.findall(r"[^\n,、()（）]*\w[^\n,、()（）]*", cell)
            ],
            location,
        )
        for cell, location in page.locator("td:first-child").evaluate_all(
            GET_GLOSSARY_ROWS
        )
    ]


def test_every_spelling_in_the_glossary_leads_to_where_the_term_is_taught(
    run_queries, terms
):
    pairs = [(word, location) for spellings, location in terms for word in spellings]
    assert len(set(pairs)) == len(dict(pairs)), "two terms share a spelling"
    assert find_misranked(run_queries, dict(pairs)) == {}


def iter_korean_forms(word):
    has_final_consonant = len(unicodedata.normalize("NFD", word[-1])) == 3
    particles = (
        ("이란", "은", "을", "으로")
        if has_final_consonant
        else ("란", "는", "를", "로")
    )
    yield from (word + particle for particle in (*particles, "에서는", " 뜻"))
    yield word.replace(" ", "")
    yield unicodedata.normalize("NFD", word)


def iter_japanese_forms(word):
    yield from (word + suffix for suffix in ("とは", "って何？", "を", "の意味"))
    yield word.translate(str.maketrans("ァィゥェォッャュョ", "アイウエオツヤユヨ"))
    yield re.sub("[ァ-ヶ]", lambda kana: chr(ord(kana[0]) - 0x60), word)
    yield word.removesuffix("ー") if word.endswith("ー") else word + "ー"
    yield re.sub("(?<=[一-鿿])(?=[ァ-ヶ])", "・", word)


def iter_english_forms(word):
    yield word.replace("-", " ")
    yield re.sub("[- ]", "", word)
    yield f"what is {word}?"
    yield re.sub("[!-~]", lambda letter: chr(ord(letter[0]) + 0xFEE0), word)


def test_a_term_is_found_however_it_is_typed(run_queries, terms, edition):
    iter_native_forms = iter_japanese_forms if edition else iter_korean_forms
    expected = {}
    for spellings, location in terms:
        english = next(word for word in spellings if word.isascii())
        for form in (*iter_native_forms(spellings[0]), *iter_english_forms(english)):
            expected[form] = location
    assert find_misranked(run_queries, expected) == {}


def test_common_spelling_variants_are_found(run_queries, terms):
    taught = {word: location for spellings, location in terms for word in spellings}
    variants = {
        "cross-entropy": [
            "교차엔트로피",
            "cross entropy",
            "クロスエントロピー",
            "크로스엔트로피",
        ],
        "padding": ["패딩이란", "パディングとは", "ﾊﾟﾃﾞｨﾝｸﾞ"],
        "perplexity": [
            "パープレキシティー",
            "パープレクシティ",
            "퍼플렉서티",
            "perplexty",
        ],
        "window": ["윈도우", "윈도", "ウインドウ"],
        "logit": ["logits", "로짓들은"],
    }
    assert (
        find_misranked(
            run_queries, {q: taught[term] for term in variants for q in variants[term]}
        )
        == {}
    )


def test_a_word_set_in_bold_is_found_with_a_particle(
    run_queries, page, base_url, edition, page_names
):
    words = set()
    for name in page_names:
        page.goto(base_url + edition + name)
        bold = page.locator("article > p > strong").all_text_contents()
        words |= {word for word in bold if re.fullmatch(r"\w{3,6}", word)}
    suffixes = ("", "とは" if edition else "이란")
    bare, suffixed = (
        run_queries([w + end for w in words], limit=3).values() for end in suffixes
    )
    assert words and all(bare)
    assert [results[0]["location"] for results in suffixed] == [
        f[0]["location"] for f in bare
    ]


def test_every_definition_is_the_first_result_for_its_name(
    run_queries, page, base_url, edition
):
    page.goto(base_url + edition + "definitions.html")
    links = page.locator("dd a").evaluate_all(
        "all => all.map(a => a.getAttribute('href'))"
    )
    lines = {}  # a chunk of several files has an anchor for each, on one line
    for link in links:
        lines.setdefault(link.rpartition(".")[2], []).append(link)
    for form in ("{}()", "`{}(xs, 2)`", "def {}"):
        queries = {form.format(name): name for name in lines}
        for query, (first,) in run_queries(queries).items():
            assert first["location"] in lines[queries[query]], query
            assert queries[query] in first["code"], query
    assert (
        find_misranked(run_queries, {link.partition("#")[2]: link for link in links})
        == {}
    )


def test_every_option_leads_first_to_its_row_in_the_reference(
    run_queries, page, base_url, edition
):
    page.goto(base_url + edition + "reference.html")
    cells = page.locator("td:first-child code").evaluate_all(GET_TEXT_AND_HEADING)
    rows = {
        text.split()[0]: id for text, id in reversed(cells) if text.startswith("--")
    }
    assert "--sample" in rows
    for form in ("--{}", "--{} 10", "--{}=3", "—{}", "ーー{}"):
        queries = {form.format(flag[2:]): flag for flag in rows}
        for query, (first,) in run_queries(queries).items():
            assert first["location"] == f"reference.html#{rows[queries[query]]}", query
            assert queries[query] in first["prose"] + first["code"], query


def test_search_finds_every_section_that_contains_the_query(
    run_queries, page, base_url, page_names, edition
):
    sections = {}
    for name in page_names:
        page.goto(base_url + edition + name)
        sections |= {
            f"{name}#{anchor}": text for anchor, text in page.evaluate(GET_SECTIONS)
        }
    words = ["損失", "レキシ", "ます"] if edition else ["손실", "렉시", "니다"]
    for query, results in run_queries([*words, "IMPORT"], limit=10_000).items():
        expected = {
            location for location, text in sections.items() if query.lower() in text
        }
        assert expected, query
        assert expected <= {result["location"] for result in results}, query
        extra = {result["location"] for result in results} - expected
        assert len(extra) <= 2, query  # where a term is defined in other words


def test_previews_are_prose_in_the_editions_language(run_queries, terms, edition):
    native, foreign = ("[ぁ-ヺ一-鿿]", "[가-힣]") if edition else ("[가-힣]", "[ぁ-ヺ]")
    queries = [word for spellings, _ in terms for word in (spellings[0], spellings[-1])]
    for query, results in run_queries([*queries, "print", "0"], limit=30).items():
        for result in results:
            prose = result["prose"]
            assert not prose or re.search(native, prose), (query, result)
            # A sentence may quote the other language.
            assert len(re.findall(foreign, prose)) <= len(re.findall(native, prose)), (
                result
            )
            assert not re.search(foreign, result["code"]), result
            assert not re.search(r"</(code|p|span)>|\\[a-z]{3}|&\w+;|¶", prose), result


def test_formulas_are_indexed_as_text_and_charts_are_excluded(
    page, base_url, edition, built_project
):
    index = built_project.read(f"site/{edition}search-index.js")
    assert "PPL = e^L" in index
    page.goto(base_url + edition + "07-window.html")
    charts = page.locator("article svg").evaluate_all(
        "all => all.map(e => [...e.querySelectorAll('text')].map(t => t.textContent))"
    )
    assert charts
    compact_index = re.sub(r"\s", "", index)
    for labels in charts:
        assert re.sub(r"\s", "", "".join(labels)) not in compact_index
