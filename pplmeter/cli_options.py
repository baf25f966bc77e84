"""The options of the pplmeter command, and the parsers of their values."""

import inspect
from collections.abc import Sequence
from typing import Any

import click

from pplmeter.core.protocols import PROTOCOLS
from pplmeter.data.loading import read
from pplmeter.data.readers.formats import FILE_FORMATS as FILE_FORMATS
from pplmeter.errors import (
    PplmeterError,
    to_cli_flag,
)
from pplmeter.options import (
    BOS_RULES,
    DTYPES,
    Options,
)

READ_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(read).parameters.items()
}
DEFAULTS = vars(Options()) | READ_DEFAULTS


def parse_strides(text: str) -> list[int]:
    try:
        return [int(stride) for stride in text.split(",")]
    except ValueError:
        raise ValueError(f"expected 512 or 256,512; got {text!r}") from None


def parse_fraction(text: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise ValueError(f"expected 0.01 or 1%; got {text!r}") from None


def get_single_value(
    _: click.Context, option: click.Parameter, values: Sequence[Any]
) -> Any:
    """Reject an `option` with differing `values`, where click would keep the last."""
    if any(value != values[0] for value in values):
        raise PplmeterError(
            f"{option.opts[0]} is given more than once, as "
            f"{' and '.join(map(str, values))}; keep one"
        )
    return values[0] if values else None


def make_option(keyword: str, help: str, **settings: Any) -> click.Option:
    """Make the option for `keyword`. It is None unless given.

    Its default is only appended to `help`. `settings` go to click.Option.
    """
    if "is_flag" not in settings:
        settings = {"multiple": True, "callback": get_single_value} | settings
        if DEFAULTS.get(keyword) is not None:
            help += f"  [default: {DEFAULTS[keyword]}]"
    return click.Option([to_cli_flag(keyword)], help=help, **settings)


HTML_OPTION = make_option("html", "Write a self-contained HTML report.", metavar="FILE")
DATA_OPTIONS = [
    make_option(
        "data",
        "wikitext2, c4 (or either with :PATH), a text or a table, which may be "
        "compressed, - for standard input, a directory, a 'pattern/*.txt', or a "
        "dataset's Hub id[@revision]. Repeat it for a result on each.",
        callback=None,
    ),
    make_option(
        "format",
        "The file's format.  [default: by its name]",
        type=click.Choice(list(FILE_FORMATS)),
    ),
    make_option(
        "column",
        "The column of texts, or of chats, whose assistant's turns are scored. "
        "A number, from 1, selects a column of a CSV with no header.  "
        "[default: text, messages or conversations]",
    ),
    make_option(
        "prompt_column", "A column that goes before the text, and is not scored."
    ),
    make_option("group_by", "Give a result for each value of this column too."),
    make_option("id_column", "List each row's result under this column's value."),
    make_option("encoding", "The file's encoding."),
    make_option("config", "The dataset's configuration."),
    make_option("split", "The dataset's split.  [default: test]"),
]
RUN_OPTIONS = [
    make_option(
        "per_document", "Score rows, or a text's lines, separately.", is_flag=True
    ),
    make_option(
        "protocol",
        "How to split the text into windows.",
        type=click.Choice(list(PROTOCOLS)),
    ),
    make_option("window", "Tokens in a window.  [default: the protocol's]", type=int),
    make_option(
        "stride",
        "Tokens between windows; 256,512 gives both.",
        type=parse_strides,
        metavar="STRIDES",
    ),
    make_option(
        "bos", "Whether a BOS precedes the text.", type=click.Choice(BOS_RULES)
    ),
    make_option("max_tokens", "Use only the text's first tokens.", type=int),
    make_option(
        "precision",
        "Draw random windows until the 95% interval is this narrow, such as 1%.",
        type=parse_fraction,
        metavar="FRACTION",
    ),
    make_option("sample", "Use only this many random windows.", type=int),
    make_option("seed", "The seed for --sample and --precision.", type=int),
    make_option(
        "dtype",
        "[default: float32 on a CPU, else the checkpoint's]",
        type=click.Choice(DTYPES),
    ),
    make_option("device", "cpu, cuda, cuda:1, mps.  [default: a GPU if present]"),
    make_option("batch_size", "The maximum windows in a forward pass.", type=int),
    make_option(
        "tokenizer", "Use this directory's, Hub id's or GGUF's.", metavar="NAME"
    ),
    make_option(
        "trust_remote_code", "Run code that comes with the model.", is_flag=True
    ),
    make_option(
        "out",
        "Store results here; a later run resumes and adds to them.",
        metavar="DIR",
    ),
    HTML_OPTION,
    make_option("json", "Print one JSON object a line.", is_flag=True),
]
GATE_OPTIONS = [
    make_option("max_ratio", "Fail above this ratio of perplexities.", type=float),
    make_option("max_kl", "Fail above this mean KL divergence.", type=float),
    make_option(
        "min_top1",
        "Fail below this top-1 agreement, such as 95%.",
        type=parse_fraction,
        metavar="FRACTION",
    ),
]
