"""The manual and the reference, against the real command and the real results."""

import inspect
import re
import shlex
from dataclasses import fields, is_dataclass

import click
import pytest

import pplmeter
from helpers.paths import PROJECT_ROOT
from pplmeter import cli, results
from pplmeter.data.readers.formats import FILE_FORMATS
from pplmeter.options import EvaluationKwargs, Gates, Options
from pplmeter.report.csv import COLUMNS as CSV_COLUMNS
from pplmeter.storage import output_directory

DOCS = PROJECT_ROOT / "docs"
PAGES = sorted(path.name for path in DOCS.glob("ko/manual-*.md"))
OPTIONS = [
    option
    for command in (cli.command, *cli.command.commands.values())
    for option in command.params
    if isinstance(option, click.Option)
]
FLAGS = {"--help", "-h", *(flag for option in OPTIONS for flag in option.opts)}
in_both_editions = pytest.mark.parametrize("edition", ["ko", "ja"])


def read_page(edition, name):
    return (DOCS / edition / name).read_text(encoding="utf-8")


def read_section(edition, heading):
    """Return the reference from this heading to the next one of the top level."""
    return (
        read_page(edition, "reference.md").split(f"{{#{heading}}}")[1].split("\n## ")[0]
    )


def find_code_spans(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def find_first_cells(text):
    return find_code_spans(" ".join(re.findall(r"^\|([^|]*)\|", text, re.M)))


def find_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def iter_command_lines(text):
    """Yield what a shell would hand to pplmeter, less any redirection."""
    for line in "".join(find_blocks(text, "sh")).replace("\\\n", " ").splitlines():
        if "pplmeter" in (arguments := shlex.split(line.partition(" > ")[0])):
            yield arguments[arguments.index("pplmeter") + 1 :]


@in_both_editions
def test_every_option_has_a_row_and_every_row_an_option(edition):
    text = read_section(edition, "command")
    assert {cell for cell in find_first_cells(text) if cell.startswith("-")} == FLAGS
    assert set(re.findall(r"^pplmeter (\w+)", text, re.M)) == set(cli.command.commands)


@in_both_editions
def test_every_choice_and_suffix_is_named(edition):
    text = read_page(edition, "reference.md")
    choice_types = [
        option.type for option in OPTIONS if isinstance(option.type, click.Choice)
    ]
    assert {
        choice for value_type in choice_types for choice in value_type.choices
    } <= find_code_spans(text)
    suffixes = {
        suffix for entry in FILE_FORMATS.values() for suffix in entry.suffixes.split()
    }
    assert suffixes <= set(re.findall(r"\.\w+", read_section(edition, "data")))


@in_both_editions
def test_every_field_of_a_result_is_explained(edition):
    text = read_section(edition, "fields")
    result_text, _ = text.split("{#parts}")
    assert {field.name for field in fields(results.Comparison)} == find_first_cells(
        result_text
    )
    records = [
        value_type for value_type in vars(results).values() if is_dataclass(value_type)
    ]
    assert {
        field.name for value_type in records for field in fields(value_type)
    } <= find_code_spans(text)
    columns = CSV_COLUMNS
    assert {re.sub("_(low|high)$", "", name) for name in columns} <= find_code_spans(
        text
    )


@in_both_editions
def test_python_is_described_as_it_is(edition):
    text = read_section(edition, "python")
    assert set(pplmeter.__all__) <= find_first_cells(text)
    assert set(EvaluationKwargs.__annotations__) <= find_code_spans(text)
    (listing,) = find_blocks(text, "text")
    stubs = {}
    exec(re.sub(r"(?ms)^(\w.*?\))$", r"def \1: ...", listing), stubs)
    for name in "score", "compare", "read", "load":
        documented, real = (
            [(p.name, p.kind, p.default) for p in signature.parameters.values()]
            for signature in map(
                inspect.signature, (stubs[name], getattr(pplmeter, name))
            )
        )
        assert documented == real


@in_both_editions
def test_every_file_of_a_directory_has_a_row(edition):
    files = re.findall(r"^(\S+[./]\w*) ", output_directory.__doc__, re.M)
    assert "run.json" in files and set(files) <= find_first_cells(
        read_section(edition, "out")
    )


@in_both_editions
@pytest.mark.parametrize("name", PAGES)
def test_every_command_line_parses(edition, name):
    lines = list(iter_command_lines(read_page(edition, name)))
    assert lines or find_blocks(read_page(edition, name), "python")
    for command_name, *arguments in lines:
        parameters = (
            cli.command.commands[command_name]
            .make_context(command_name, arguments)
            .params
        )
        for value_type in Options, Gates:
            names = [
                f.name for f in fields(value_type) if parameters.get(f.name) is not None
            ]
            value_type(**{name: parameters[name] for name in names})


@in_both_editions
@pytest.mark.parametrize("name", [*PAGES, "reference.md"])
def test_the_prose_names_only_real_options(edition, name):
    spans = " ".join(
        span for span in find_code_spans(read_page(edition, name)) if span[:2] == "--"
    )
    assert set(re.findall(r"--\w[\w-]*", spans)) - {"--no-escape"} <= FLAGS


@pytest.mark.parametrize("name", PAGES)
def test_both_editions_show_the_same_listings(name):
    assert find_blocks(read_page("ko", name), r"\w+") == find_blocks(
        read_page("ja", name), r"\w+"
    )
