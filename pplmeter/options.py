"""The options of a run and their defaults, validated without loading a model."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Literal, TypedDict

from pplmeter.core.protocols import PROTOCOLS, EvaluationProtocol
from pplmeter.errors import PplmeterError, format_option

DTYPES = ("float32", "bfloat16", "float16")
BOS_RULES = ("auto", "always", "never")
SLIDING_PROTOCOLS = [name for name, protocol in PROTOCOLS.items() if protocol.stride]
INTEGER_MINIMUMS = {
    "window": 2,
    "max_tokens": 1,
    "sample": 2,
    "seed": 0,
    "batch_size": 1,
}
PathLike = str | os.PathLike[str]


class EvaluationKwargs(TypedDict, total=False):
    """The keywords that score() and compare() share. Options has their defaults."""

    protocol: str
    max_tokens: int | None
    per_document: bool
    sample: int | None
    precision: float | None
    seed: int
    bos: Literal["auto", "always", "never"]
    dtype: str | None
    device: str | None
    batch_size: int | None
    trust_remote_code: bool
    out: PathLike | None
    html: PathLike | None
    progress: bool
    distributed: bool


@dataclass(frozen=True)
class Options:
    """How to measure. None leaves the choice to the protocol or the model."""

    protocol: str = "sliding"
    window: int | None = None
    stride: int | Sequence[int] | None = None
    max_tokens: int | None = None
    per_document: bool = False
    sample: int | None = None
    precision: float | None = None
    seed: int = 0
    bos: str = "auto"
    dtype: str | None = None
    device: str | None = None
    batch_size: int | None = None
    trust_remote_code: bool = False
    out: PathLike | None = None
    html: PathLike | None = None
    progress: bool = False
    distributed: bool = False

    @property
    def protocol_config(self) -> EvaluationProtocol:
        return PROTOCOLS[self.protocol]

    @property
    def strides(self) -> list[int]:
        if self.stride is None:
            return []
        return list(self.stride) if isinstance(self.stride, Sequence) else [self.stride]

    def __post_init__(self) -> None:
        check_choice("protocol", self.protocol, PROTOCOLS)
        check_choice("bos", self.bos, BOS_RULES)
        if self.dtype is not None:
            check_choice("dtype", self.dtype, DTYPES)
        for keyword, minimum in INTEGER_MINIMUMS.items():
            check_integer(keyword, getattr(self, keyword), minimum)
        for stride in self.strides:
            check_integer("stride", stride, 1)
        if self.strides and self.protocol_config.stride is None:
            raise PplmeterError(
                f"{format_option('protocol', self.protocol)} takes no "
                f"{format_option('stride')}; {' and '.join(SLIDING_PROTOCOLS)} do"
            )
        check_range("precision", self.precision, 1, "0.01")
        if self.sample and self.precision:
            raise PplmeterError(
                f"{format_option('precision', self.precision)} chooses the sample "
                f"size itself; remove {format_option('sample', self.sample)}"
            )
        if self.html is not None:
            check_html_path(self.html, self.out)


@dataclass(frozen=True)
class Gates:
    """The thresholds that a candidate has to meet."""

    max_ratio: float | None = None
    max_kl: float | None = None
    min_top1: float | None = None

    def __post_init__(self) -> None:
        check_range("max_ratio", self.max_ratio, math.inf, "1.02")
        check_range("max_kl", self.max_kl, math.inf, "0.05")
        if self.min_top1 != 1:
            check_range("min_top1", self.min_top1, 1, "0.95")

    @property
    def limits(self) -> dict[str, float]:
        """The thresholds that are set, by keyword."""
        limits = vars(self).items()
        return {name: float(limit) for name, limit in limits if limit is not None}


def check_choice(keyword: str, value: object, choices: Collection[str]) -> None:
    """Raise unless the `value` of option `keyword` is one of `choices`."""
    if value not in list(choices):
        raise PplmeterError(
            f"{format_option(keyword)} must be one of {', '.join(choices)}; "
            f"got {value!r}"
        )


def check_integer(keyword: str, value: object, minimum: int) -> None:
    """Raise unless the `value` of option `keyword` is None or at least `minimum`."""
    if value is not None and (not isinstance(value, Integral) or int(value) < minimum):
        raise PplmeterError(
            f"{format_option(keyword)} must be an integer of at least {minimum}; "
            f"got {value!r}"
        )


def check_range(keyword: str, value: object, upper: float, example: str) -> None:
    """Raise unless the `value` of option `keyword` is None or in (0, `upper`).

    `example` is a valid value for the message.
    """
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < upper):
        bounds = "above 0" if upper == math.inf else f"between 0 and {upper}"
        raise PplmeterError(
            f"{format_option(keyword)} must be {bounds}, such as {example}; "
            f"got {value!r}"
        )


def check_html_path(html: PathLike, out: PathLike | None = None) -> None:
    """Raise unless `html` can be written. It may be in `out`, which need not exist."""
    path, option = Path(html).expanduser(), format_option("html")
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise PplmeterError(f"{option} must name a file ending in .html; got {path}")
    is_writable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    if not is_writable and (out is None or path.parent != Path(out).expanduser()):
        raise PplmeterError(f"{option}: {path.parent} is not a writable directory")


def is_distributed_launch() -> bool:
    """Return whether this is one of several processes that torchrun started."""
    world_size = os.environ.get("WORLD_SIZE", "")
    return "RANK" in os.environ and world_size.isdecimal() and int(world_size) > 1
