"""Convert a page's TeX to MathML, which browsers render without JavaScript."""

import re
from functools import cache
from html import unescape
from xml.etree.ElementTree import Element, fromstring, tostring

from latex2mathml.converter import convert
from mkdocs.exceptions import PluginError

FORMULA_PATTERN = re.compile(
    r'(?s)<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>'
    r"([가-힣]*[、。）」,.)]*)"  # a particle or punctuation must not start a line
)
SCRIPT_OPERATORS = {
    "msub": "_",
    "msup": "^",
    "msubsup": "_^",
    "munder": "_",
    "munderover": "_^",
}
INFIX_OPERATORS = set("=≈≠<>≤≥+−±×→∣")


def get_base(node: Element) -> Element:
    """Return `node` without its scripts: the `log` of `log_2`."""
    return get_base(node[0]) if node.tag in SCRIPT_OPERATORS else node


def is_function(node: Element) -> bool:
    name = get_base(node).text or ""
    return get_base(node).tag in ("mi", "mo") and len(name) > 1 and name.isalpha()


def ends_operand(node: Element) -> bool:
    return get_base(node).tag != "mo" or get_base(node).text in (")", "]", "}", "|")


def apply_spacing(parent: Element, in_script: bool = False) -> None:
    """Apply TeX's spacing below `parent`; by default `-\\log p` renders as `- logp`.

    Operators get no spacing if `in_script`.
    """
    nodes = list(parent)
    for index, node in enumerate(nodes):
        apply_spacing(node, in_script or (parent.tag in SCRIPT_OPERATORS and index > 0))
        if node.text == "\N{PLUS-MINUS SIGN}":  # latex2mathml emits an identifier
            node.tag = "mo"
        if node.tag == "mover" and node[1].text == "\N{MACRON}":
            node.set("accent", "true")  # otherwise the bar shrinks like a superscript
        if node.tag == "mo" and (in_script or node.text == "|"):
            node.attrib.update(lspace="0", rspace="0")
        if parent.tag not in ("mrow", "mtd"):
            continue
        follows_operand = index > 0 and ends_operand(nodes[index - 1])
        if node.text == "\N{MINUS SIGN}" and not follows_operand:
            node.set("form", "prefix")
        if is_function(node):
            get_base(node).tag = "mi"
        if index > 0 and is_function(nodes[index - 1]):
            needs_space = get_base(node).tag != "mo" and not "".join(
                node.itertext()
            ).startswith("(")
        else:
            needs_space = follows_operand and is_function(node)
        if needs_space:
            node.set("class", "thin-space")


def linearize(node: Element) -> str:
    """Return `node` as one line of text for search: `e^L`, `(a + b)/2`."""
    parts = [linearize(child) for child in node]
    grouped = [
        part if re.fullmatch(r"[^\W_]+|[\d.]+|.|\([^()]*\)", part) else f"({part})"
        for part in map(str.strip, parts)
    ]
    prefix = " " if node.tag == "mspace" or node.get("class") == "thin-space" else ""
    if node.tag in SCRIPT_OPERATORS:
        scripts = zip(SCRIPT_OPERATORS[node.tag], grouped[1:], strict=True)
        return prefix + parts[0] + "".join(map("".join, scripts)) + " "
    if node.tag == "mfrac":
        return "/".join(grouped) + " "
    if node.tag == "msqrt":
        return "√" + "".join(grouped)
    if node.tag == "mover":
        return "".join(parts).replace("\N{MACRON}", "\N{COMBINING MACRON}")
    text = ("; " if node.tag == "mtable" else "").join(parts) or node.text or ""
    if text in INFIX_OPERATORS and not {"form", "lspace"} & node.attrib.keys():
        return f" {text} "
    return prefix + text


@cache
def convert_to_mathml(tex: str, display: str) -> str:
    tex = tex.replace("{aligned}", "{split}")  # latex2mathml supports only the latter
    if display == "block":
        tex = re.sub(r"(\\(?:sum|prod|max|min))(?=[_^])", r"\1\\limits", tex)
    markup = convert(tex, xmlns="", display=display)
    if unknown := re.search(r">(\\[A-Za-z]+)<", markup):
        raise ValueError(f"unknown command {unknown[1]}")
    formula = fromstring(markup)
    apply_spacing(formula)
    formula.set("alttext", re.sub(r"\s+(?=[\s),])", "", linearize(formula)).strip())
    return tostring(formula, encoding="unicode", short_empty_elements=False)


def render_formulas(html: str, path: str) -> str:
    """Convert the arithmatex spans in `html`. Errors name the page at `path`."""

    def render_match(match: re.Match[str]) -> str:
        tag, tex = match[1], unescape(match[2]).strip()
        try:
            markup = convert_to_mathml(tex, "block" if tag == "div" else "inline")
        except Exception as error:  # latex2mathml's errors have no common base class
            raise PluginError(f"{path}: cannot typeset ${tex}$: {error!r}") from None
        return f'<{tag} class="formula">{markup}{match[3]}</{tag}>'

    return FORMULA_PATTERN.sub(render_match, html)
