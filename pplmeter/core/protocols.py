# pplmeter/core/protocols.py is tangled from docs/ (checksum 87c0d67b98b2)
# Edit the chapters and run `make tangle`, or edit here and `make untangle`.

# 18-protocols.md: protocols-header
"""The five evaluation protocols, each derived from window_at().

The prefix is the special tokens, usually one BOS or none, that precede a text.
Negative positions index it: -1 is its last token. Each get_*_window() returns window
`k` of the document that `config` describes; past the end, the window scores nothing.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Literal, NamedTuple

from pplmeter.core.windows import Window, window_at


# 18-protocols.md: layout
class WindowConfig(NamedTuple):
    """The sizes, in tokens, that determine a document's windows."""

    length: int
    window: int
    stride: int
    prefix: int


EMPTY_WINDOW = Window(0, 0, 0)


# 18-protocols.md: cut-sliding
def get_sliding_window(k: int, config: WindowConfig) -> Window:
    """Every window starts with the prefix, which counts towards its size."""
    length, window, stride, prefix = config
    return window_at(k, length, window - max(prefix - 1, 0), stride, prefix > 0)


def get_hf_guide_window(k: int, config: WindowConfig) -> Window:
    """The prefix is prepended to the text, so only the first window has it."""
    length, window, stride, prefix = config
    start, first, stop = window_at(k, prefix + length, window, stride, False)
    return Window(start - prefix, first - prefix, stop - prefix)


# 18-protocols.md: cut-disjoint
def get_gptq_window(k: int, config: WindowConfig) -> Window:
    """The windows do not overlap, and a short last one is dropped."""
    span = get_hf_guide_window(k, config)
    return span if span.stop - span.start == config.window else EMPTY_WINDOW


def get_llama_cpp_window(k: int, config: WindowConfig) -> Window:
    """The prefix overwrites each window's start, and the first half is unscored."""
    if (span := get_gptq_window(k, config)) is EMPTY_WINDOW:
        return span
    start, _, stop = span
    return Window(start + config.prefix, start + config.window // 2 + 1, stop)


# 18-protocols.md: cut-lm-eval
def get_lm_eval_window(k: int, config: WindowConfig) -> Window:
    """The last token is only a target, and a short window is extended left."""
    _, first, stop = get_hf_guide_window(k, config._replace(window=config.window + 1))
    return Window(max(stop - config.window - 1, -config.prefix), first, stop)


# 18-protocols.md: protocol
class EvaluationProtocol(NamedTuple):
    """The windowing, defaults and tokenization rules of one protocol."""

    get_window: Callable[[int, WindowConfig], Window]
    window: int | None = None  # the default; None is the model's limit
    stride: Callable[[int], int] | None = None  # the default; None is no overlap
    wikitext: Literal["joined", "raw", "pages"] = "joined"
    scores_rows_separately: bool = False  # each dataset row is a document
    repeats_prefix: bool = False  # every window starts with the prefix
    infers_bos: bool = False  # add a BOS that only the config or template specifies
    merges_bos: bool = False  # a literal BOS in the text replaces the prefix
    has_start_token: bool = False  # a BOS, or else an EOS, precedes the prefix
    parses_special_tokens: bool = True  # a literal <|endoftext|> is one token

    def count_windows(self, config: WindowConfig) -> int:
        """Return the number of non-empty windows for `config`, by binary search."""

        def is_empty(k: int) -> bool:
            span = self.get_window(k, config)
            return span.first >= span.stop

        return bisect_left(range(config.length + config.prefix), True, key=is_empty)


# 18-protocols.md: protocols
PROTOCOLS = {
    "sliding": EvaluationProtocol(
        get_sliding_window,
        window=2048,
        stride=lambda window: min(512, window // 2),
        repeats_prefix=True,
        infers_bos=True,
        merges_bos=True,
    ),
    "hf-guide": EvaluationProtocol(
        get_hf_guide_window, stride=lambda window: min(512, window)
    ),
    "gptq": EvaluationProtocol(get_gptq_window, window=2048),
    "llama-cpp": EvaluationProtocol(
        get_llama_cpp_window,
        window=512,
        wikitext="raw",
        repeats_prefix=True,
        parses_special_tokens=False,
    ),
    "lm-eval": EvaluationProtocol(
        get_lm_eval_window,
        wikitext="pages",
        scores_rows_separately=True,
        merges_bos=True,
        has_start_token=True,
    ),
}
