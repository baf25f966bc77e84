"""The pplmeter command. It imports torch only after the options and data are valid."""

import gc
import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

import click

import pplmeter
from pplmeter.allocator import limit_onednn_cache, retain_freed_memory
from pplmeter.cli_options import (
    DATA_OPTIONS,
    GATE_OPTIONS,
    HTML_OPTION,
    READ_DEFAULTS,
    RUN_OPTIONS,
    make_option,
)
from pplmeter.data.loading import read
from pplmeter.data.readers.formats import FILE_FORMATS as FILE_FORMATS
from pplmeter.errors import (
    PplmeterError,
    escape_control_characters,
    uses_cli_flags,
)
from pplmeter.options import (
    Gates,
    Options,
    check_html_path,
    is_distributed_launch,
)
lazy from pplmeter.api import check_no_failures, write_html_report
lazy from pplmeter.report.formats import OUTPUT_FORMATS
lazy from pplmeter.results import ResultRow


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lossbook")
def command() -> None:
    """Measure the perplexity of causal language models.

    A model is a Hub id (ID@REVISION too), a directory or a .gguf file, and may end in
    :int8, :nf4, :bfloat16, :float16 or :float32. A GGUF may end in
    :llama.cpp[,OPTION=VALUE...] to run on llama-server.
    """


@command.command("score", params=[*DATA_OPTIONS, *RUN_OPTIONS])
@click.argument("model")
def run_score(model: str, **arguments: Any) -> None:
    """Measure one model's perplexity."""
    evaluate_and_print(lambda **kwargs: pplmeter.score(model, **kwargs), **arguments)


@command.command("compare", params=[*DATA_OPTIONS, *RUN_OPTIONS, *GATE_OPTIONS])
@click.argument("reference")
@click.argument("candidates", nargs=-1, required=True)
def run_compare(reference: str, candidates: list[str], **arguments: Any) -> None:
    """Say whether each candidate is worse than the reference.

    The status is 1 if a candidate does not pass a gate, and 2 if one cannot be run.
    """
    limits = vars(Gates(**{name: arguments.pop(name) for name in vars(Gates())}))
    rows = evaluate_and_print(
        lambda **kwargs: pplmeter.compare(reference, candidates, **limits, **kwargs),
        **arguments,
    )
    exit_if_gates_unmet(rows)


def exit_if_gates_unmet(rows: Sequence[ResultRow]) -> None:
    """Print each gate that one of `rows` has not passed, and then exit with 1."""
    violations = [
        f"{row.model}: {gate.reason}"
        for row in rows
        for gate in getattr(row, "gates", ())
        if gate.outcome != "passed"
    ]
    for violation in violations:
        print_error(violation)
    if violations:
        sys.exit(1)


@command.command(
    "report",
    params=[
        make_option(
            "format",
            "How to print the table.  [default: text]",
            type=click.Choice(["text", "md", "csv", "json"]),
        ),
        HTML_OPTION,
        *GATE_OPTIONS,
    ],
)
@click.argument("output_directory", metavar="DIR")
def run_report(
    output_directory: str, format: str | None, html: str | None, **limits: float | None
) -> None:
    """Print the results in an --out directory. No model is needed.

    Every candidate is held to the gates given here, or else to the last ones given to
    compare. With gates given here, the status is as for compare.
    """
    if html:
        check_html_path(html)
    rows = pplmeter.load(output_directory, **limits)
    print_rows(rows, format or "text")
    write_html_report(rows, html)
    if any(limit is not None for limit in limits.values()):
        check_no_failures(rows)
        if not any(isinstance(row, pplmeter.Comparison) for row in rows):
            raise PplmeterError(f"{output_directory} holds no comparison to judge")
        exit_if_gates_unmet(rows)


def evaluate_and_print(
    evaluate: Callable[..., Any], data: Sequence[str], json: bool, **arguments: Any
) -> Sequence[Any]:
    """Call `evaluate` on the corpora named in `data`, and print and return its rows.

    The rows of an interrupted run are printed too, as JSON Lines if `json` is set.
    Under torchrun only process 0 prints and returns rows: if another exited with a
    gate's status, torchrun would kill process 0 while it prints.
    """
    kwargs = {name: value for name, value in arguments.items() if value is not None}
    read_kwargs = {name: kwargs.pop(name) for name in READ_DEFAULTS if name in kwargs}
    Options(**{name: value for name, value in kwargs.items() if name != "tokenizer"})
    configure_process()
    names = dict.fromkeys(data or [READ_DEFAULTS["data"]])
    corpora = [read(name, **read_kwargs) for name in names]
    is_main_process = not is_distributed_launch() or os.environ.get("RANK") == "0"
    rows: Sequence[Any] = ()
    try:
        with redirect_stdout(sys.stderr):  # gptqmodel would print into the JSON
            rows = evaluate(text=corpora, progress=True, distributed=True, **kwargs)
    except BaseException as error:
        rows = getattr(error, "rows", ())
        if is_main_process or not (rows and isinstance(error, PplmeterError)):
            raise
    finally:
        if rows and is_main_process:
            print_rows(rows, "json" if json else "text")
    return rows if is_main_process else ()


def configure_process() -> None:
    """Apply the process-wide settings, which a library call must not touch."""
    retain_freed_memory()
    limit_onednn_cache()
    gc.set_threshold(200_000)  # importing torch creates millions of permanent objects
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # torchao's import warns about CUDA libraries, and through torch about its enums.
    for library in "bitsandbytes", "torchao":
        logging.getLogger(library).setLevel(logging.ERROR)
    logging.getLogger("torch.utils._pytree").addFilter(
        lambda record: "Enum" not in str(record.msg)
    )
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")


def print_rows(rows: Sequence[ResultRow], output_format: str) -> None:
    click.echo(OUTPUT_FORMATS[output_format](rows))


def print_error(message: str) -> None:
    click.echo(f"pplmeter: {escape_control_characters(message)}", err=True)


def main() -> None:
    """Exit with 0, with 1 at a gate, 2 on an error, or 128 plus a signal's number."""
    try:
        with uses_cli_flags.set(True):
            command(prog_name="pplmeter", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        print_error(error.format_message())
        sys.exit(2)
    except PplmeterError as error:
        print_error(str(error))
        sys.exit(2)
    except click.Abort:
        print_error("interrupted; a run with --out resumes where it stopped")
        sys.exit(130)
    except Exception:  # a bug; Python's own status, 1, would look like a failed gate
        traceback.print_exc()
        sys.exit(2)
