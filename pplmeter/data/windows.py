"""Index the windows of a corpus, so that any is found without listing them all."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from pplmeter.core.distributions import Array
from pplmeter.core.protocols import WindowConfig
from pplmeter.core.sampling import iter_random_indices, iter_sample_sizes
from pplmeter.data.tokenization.corpus import TokenizedCorpus
from pplmeter.errors import PplmeterError, format_option
from pplmeter.options import Options

DEFAULT_CONTEXT_LIMIT = 2048  # for a model that states none
MIN_GROUP_WINDOWS = 5  # in a sample, unless the group has fewer


class TextWindow(NamedTuple):
    """A core Window in one document. Caches store these fields, in this order."""

    document_index: int
    start: int
    first: int
    stop: int
    scored_count: int  # less than stop - first where a chat's prompts are masked

    @property
    def input_key(self) -> tuple[int, int, int]:
        """What identifies the model's input, whichever of its tokens are scored."""
        return self.document_index, self.start, self.stop


class WindowInput(NamedTuple):
    """A window as a backend receives it.

    Under lm-eval, `token_ids` is one longer than the window: its last id is only a
    target, and is not given to the model.
    """

    token_ids: Array  # int64, (length,), including any prefix tokens
    target_indices: Array  # into token_ids, (scored_tokens,), each at least 1

    @property
    def targets(self) -> Array:
        return np.asarray(self.token_ids[self.target_indices])


def choose_window(options: Options, context_limit: int | None) -> int:
    """Return `options.window`, or the protocol's default within `context_limit`."""
    if options.window is not None:
        return int(options.window)
    window = options.protocol_config.window or context_limit or DEFAULT_CONTEXT_LIMIT
    return min(window, context_limit or window)


def choose_strides(options: Options, window: int) -> list[int]:
    """Return `options.strides`, or the protocol's default for `window`."""
    get_default = options.protocol_config.stride
    default_stride = get_default(window) if get_default else window
    strides = [int(stride) for stride in options.strides or [default_stride]]
    if max(strides) > window:
        raise PplmeterError(
            f"{format_option('stride', max(strides))} is longer than the window, "
            f"{window}"
        )
    return strides


class WindowPlan:
    """The windows of a corpus at one stride, without those that score no token."""

    def __init__(
        self, corpus: TokenizedCorpus, options: Options, window: int, stride: int
    ) -> None:
        self.corpus, self.options = corpus, options
        self.window, self.stride = window, stride
        protocol = options.protocol_config
        count_windows = cache(
            lambda length: length and protocol.count_windows(self.get_config(length))
        )
        counts = [count_windows(len(document.ids)) for document in corpus.documents]
        # For each document with a loss mask, the indices of its non-empty windows.
        self.unmasked_indices: dict[int, list[int]] = {}
        for document_index, document in enumerate(corpus.documents):
            if document.loss_mask is not None:
                self.unmasked_indices[document_index] = indices = [
                    index
                    for index in range(counts[document_index])
                    if self.get_window(document_index, index).scored_count
                ]
                counts[document_index] = len(indices)
        self.window_counts = np.array(counts)
        self.document_offsets = np.cumsum([0, *counts])
        if not len(self):
            max_length = max(len(document.ids) for document in corpus.documents)
            raise PplmeterError(
                f"nothing to score: {max_length} token(s) are too few for "
                f"{format_option('protocol', options.protocol)} with a window of "
                f"{window}"
            )

    def __len__(self) -> int:
        return int(self.document_offsets[-1])

    @property
    def skipped_documents(self) -> list[int]:
        """The indices of the documents with nothing to score."""
        return list(np.flatnonzero(self.window_counts == 0).tolist())

    def get_config(self, length: int) -> WindowConfig:
        """Return the sizes that determine the windows of `length` tokens."""
        return WindowConfig(length, self.window, self.stride, len(self.corpus.prefix))

    def get_window(self, document_index: int, index: int) -> TextWindow:
        """Return the protocol's window `index` of document `document_index`."""
        document = self.corpus.documents[document_index]
        config = self.get_config(len(document.ids))
        start, first, stop = self.options.protocol_config.get_window(index, config)
        if document.loss_mask is None:
            return TextWindow(document_index, start, first, stop, stop - first)
        first = max(first, 0)  # the prefix is part of the prompt
        scored_count = int(document.loss_mask[first:stop].sum())
        return TextWindow(document_index, start, first, stop, scored_count)

    def get_windows(self, indices: Iterable[int]) -> list[TextWindow]:
        """Return the windows with these `indices` in the plan, in corpus order."""
        plan_indices = np.sort(np.fromiter(indices, np.int64))
        documents = np.searchsorted(self.document_offsets, plan_indices, "right") - 1
        offsets = plan_indices - self.document_offsets[documents]
        windows = []
        for document, index in zip(documents.tolist(), offsets.tolist(), strict=True):
            if document in self.unmasked_indices:
                index = self.unmasked_indices[document][index]
            windows.append(self.get_window(document, index))
        return windows

    def get_input(self, window: TextWindow) -> WindowInput:
        """Return the token ids of `window` with their prefix, and its targets."""
        document = self.corpus.documents[window.document_index]
        prefix = self.corpus.prefix
        if not self.options.protocol_config.repeats_prefix:
            prefix = prefix[window.start :] if window.start < 0 else ()
        text_ids = document.ids[max(window.start, 0) : window.stop]
        token_ids = np.concatenate([np.array(prefix, np.int64), text_ids])
        positions = np.arange(window.first, window.stop)
        if document.loss_mask is not None:
            positions = positions[document.loss_mask[window.first : window.stop]]
        return WindowInput(token_ids, positions + len(token_ids) - window.stop)

    @cached_property
    def document_token_counts(self) -> Array:
        """About how many tokens of each document are scored."""
        return np.array(
            [
                len(document.ids)
                if document.loss_mask is None
                else document.loss_mask.sum()
                for document in self.corpus.documents
            ]
        )

    @cached_property
    def group_documents(self) -> dict[str, list[int]]:
        """The document indices of each group, if the corpus has groups."""
        groups: dict[str, list[int]] = {}
        for index, tokenized in enumerate(self.corpus.documents):
            if tokenized.document.group is not None:
                groups.setdefault(tokenized.document.group, []).append(index)
        return groups

    def get_group(self, document_index: int) -> str:
        return str(self.corpus.documents[document_index].document.group)

    def count_windows(self, group: str) -> int:
        return int(self.window_counts[self.group_documents[group]].sum())

    def get_max_token_fraction(self, window_count: int, group: str | None) -> float:
        """Return the share of the tokens that the largest `window_count` windows have.

        Only the documents of `group` count, unless it is None.
        """
        documents = slice(None) if group is None else self.group_documents[group]
        windows = self.window_counts[documents]
        tokens, windows = (
            self.document_token_counts[documents][windows > 0],
            windows[windows > 0],
        )
        order = np.argsort(-tokens / windows)
        window_totals, token_totals = (
            np.append(0, counts[order].cumsum()) for counts in (windows, tokens)
        )
        return float(
            np.interp(window_count, window_totals, token_totals) / tokens.sum()
        )

    def iter_sample_sizes(self) -> Iterator[int]:
        """Yield the numbers of windows to draw: under `precision`, a growing series."""
        if self.options.precision is None:
            yield min(self.options.sample or len(self), len(self))
        else:
            yield from iter_sample_sizes(len(self))

    def sample_indices(self, size: int | None, seed: int) -> Sequence[int]:
        """Return the indices of the option `sample` of `size`, or all if it is None."""
        indices = range(len(self))
        if size is None or size >= len(self):
            return indices
        return random.Random(int(seed)).sample(indices, size)

    def draw_windows(self, size: int) -> list[TextWindow]:
        """Return `size` random windows, and more for each group that got too few.

        Under `precision`, a larger `size` draws a superset of a smaller one.
        """
        seed = int(self.options.seed)
        if self.options.precision is None:
            indices = self.sample_indices(size, seed)
        else:
            indices = list(islice(iter_random_indices(len(self), seed), size))
        windows = self.get_windows(indices)
        drawn_counts = Counter(self.get_group(item.document_index) for item in windows)
        extended = set(indices)
        for number, group in enumerate(self.group_documents, 1):
            if (shortfall := MIN_GROUP_WINDOWS - drawn_counts[group]) > 0:
                order = self.iter_group_indices(group, seed + (number << 32))
                undrawn = (index for index in order if index not in extended)
                extended.update(list(islice(undrawn, shortfall)))
        return windows if len(extended) == len(windows) else self.get_windows(extended)

    def iter_group_indices(self, group: str, seed: int) -> Iterator[int]:
        """Yield the plan indices of the windows of `group`, shuffled with `seed`."""
        documents = self.group_documents[group]
        offsets = np.cumsum([0, *self.window_counts[documents]])
        for index in iter_random_indices(int(offsets[-1]), seed):
            position = np.searchsorted(offsets, index, "right") - 1
            start = self.document_offsets[documents[position]]
            yield int(start + index - offsets[position])


def merge_windows(windows: Iterable[TextWindow]) -> list[TextWindow]:
    """List each distinct input of `windows` once, with its widest scored range.

    Scored tokens extend to a window's end, so a narrower range is a suffix of it.
    """
    widest: dict[object, TextWindow] = {}
    for window in sorted(windows, key=lambda window: (window.input_key, window.first)):
        widest.setdefault(window.input_key, window)
    return list(widest.values())
