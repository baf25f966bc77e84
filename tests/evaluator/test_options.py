"""The keywords, the flags, and how messages name them."""

import ast
import dataclasses
import re
import subprocess
import sys

import pytest

import pplmeter
from helpers.paths import PROJECT_ROOT
from pplmeter import cli
from pplmeter.options import EvaluationKwargs, Gates, Options
from pplmeter.report.formats import OUTPUT_FORMATS


def test_a_message_names_the_option_as_the_caller_types_it(run_cli):
    with pytest.raises(pplmeter.PplmeterError, match="`max_tokens` must .* got 0"):
        pplmeter.score("model", "text", max_tokens=0)
    assert "--max-tokens must" in run_cli("score", "model", "--max-tokens", 0)[2]


def test_no_exception_outside_the_command_hard_codes_a_flag():
    options = [*cli.DATA_OPTIONS, *cli.RUN_OPTIONS, *cli.GATE_OPTIONS]
    flags = re.compile("|".join(rf"{option.opts[0]}\b" for option in options))
    offenders = [
        f"{path.name}:{statement.lineno}"
        for path in (PROJECT_ROOT / "pplmeter").rglob("*.py")
        for statement in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(statement, ast.Raise) and path.name != "cli.py"
        if flags.search(ast.unparse(statement))
    ]
    assert offenders == []


def test_keywords_options_and_flags_are_the_same():
    options = {field.name for field in dataclasses.fields(Options)}
    assert {*EvaluationKwargs.__annotations__, "window", "stride"} == options
    flags = {option.name for option in [*cli.RUN_OPTIONS, *cli.GATE_OPTIONS]}
    assert flags - {"json", "tokenizer"} == options - {"progress", "distributed"} | {
        *vars(Gates())
    }


def test_the_command_offers_every_output_format():
    (choice,) = [
        option.type for option in cli.run_report.params if option.name == "format"
    ]
    assert {*choice.choices} == {*OUTPUT_FORMATS}


def test_mypy_rejects_a_misspelled_keyword(tmp_path):
    (script := tmp_path / "use.py").write_text(
        "import pplmeter\n"
        "pplmeter.score('m', 'text', max_tokens=5).perplexity\n"
        "pplmeter.score('m', 'text', stride=[2, 4])[0].perplexity\n"
        "pplmeter.score('m', 'text', max_token=5)\n"
        "pplmeter.compare('m', 'n', precision=0.01, max_kl=0.1)[0].ratio\n"
        "pplmeter.compare('m', 'n', percision=0.01)\n"
        "pplmeter.compare('m', 'n', sample='all')\n"
    )
    (settings := tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = silent\nno_site_packages = true\n"
    )
    command = ["mypy", "--config-file", settings, "--cache-dir", tmp_path, script]
    process = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=PROJECT_ROOT,
        capture_output=True,
        text=True,
    )
    errors = [line for line in process.stdout.splitlines() if ": error:" in line]
    assert {line.split(":")[1] for line in errors} == {"4", "6", "7"}
