"""Select a result's worst passages while its corpus is still in memory."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple
from unicodedata import category

import numpy as np

from pplmeter.backends.base import TokenMetrics
from pplmeter.core.distributions import Array
from pplmeter.data.tokenization.corpus import TokenizedCorpus
from pplmeter.data.tokenization.document import TokenizedDocument
from pplmeter.metrics.ranking import (
    MAX_REPORTED_GROUPS,
    find_worst_document,
    rank_groups,
)
from pplmeter.results import Passage, PassageSegment, Result

PASSAGE_COUNT = 6
SHORT_SPAN_SLOTS = 2  # of PASSAGE_COUNT, those for which short spans also compete
SPAN_TOKENS, MIN_SPAN_TOKENS, MAX_CONTEXT_TOKENS = 64, 16, 32
MAX_SEGMENT_LENGTH = 200  # characters; one unknown token can represent a megabyte
ZERO_WIDTH_JOINER = "\u200d"


class Spans(NamedTuple):
    """The candidates for passages. Each array has shape (spans,)."""

    documents: Array
    lengths: Array
    means: Array  # of the loss, or of its increase over the reference's

    @property
    def is_short(self) -> Array:
        return self.lengths < MIN_SPAN_TOKENS


def add_passages[R: Result](result: R, corpus: TokenizedCorpus) -> R:
    """Return `result` with the worst spans of `corpus`, by loss or its increase.

    Each group's worst span comes first, in the order of rank_groups(), and then the
    worst document's. Other spans fill the list up to PASSAGE_COUNT.
    """
    tokens = result.tokens
    if not (is_text := tokens["position"] >= 0).all():  # prefix tokens have no text
        tokens = {name: column[is_text] for name, column in tokens.items()}
    if not is_text.any():
        return result
    offsets = split_into_spans(tokens["document"], tokens["position"])
    starts, lengths = offsets[:-1], np.diff(offsets)
    values = tokens["loss"] - tokens.get("reference_loss", 0)
    means = np.add.reduceat(values, starts) / lengths
    spans = Spans(tokens["document"][starts], lengths, means)
    required = select_required_spans(result, corpus, spans)
    indices = list(dict.fromkeys([*required, *select_worst_spans(spans)]))
    passages = (
        build_passage(corpus, tokens, *offsets[index : index + 2])
        for index in indices[: max(PASSAGE_COUNT, len(required))]
    )
    return replace(result, passages=[passage for passage in passages if passage])


def select_required_spans(
    result: Result, corpus: TokenizedCorpus, spans: Spans
) -> list[int]:
    """Return the index in `spans` of each group's worst, then the worst document's.

    The groups and documents are those that `result` lists for `corpus`.
    """
    order = np.lexsort((-spans.means, spans.is_short))
    by_document: dict[int, int] = {}
    by_group: dict[str | None, int] = {}
    for rank in np.sort(np.unique(spans.documents[order], return_index=True)[1]):
        document_index = int(spans.documents[index := int(order[rank])])
        by_document[document_index] = index
        by_group.setdefault(corpus.documents[document_index].document.group, index)
    groups = rank_groups(result)[:MAX_REPORTED_GROUPS]
    indices = [by_group[group.group] for group in groups if group.group in by_group]
    if (worst := find_worst_document(result)) and worst.document in by_document:
        indices.append(by_document[worst.document])
    return list(dict.fromkeys(indices))


def split_into_spans(documents: Array, positions: Array) -> Array:
    """Split each run of consecutive tokens evenly into spans of about SPAN_TOKENS.

    `documents` and `positions` have shape (tokens,). Returns the spans' offsets into
    them, of shape (spans + 1,).
    """
    is_break = (positions[1:] != positions[:-1] + 1) | (documents[1:] != documents[:-1])
    run_offsets = np.concatenate([[0], np.flatnonzero(is_break) + 1, [len(positions)]])
    run_lengths = np.diff(run_offsets)
    span_counts = np.maximum(run_lengths // SPAN_TOKENS, 1)
    runs = np.repeat(np.arange(len(span_counts)), span_counts)
    indices_in_run = np.arange(len(runs)) - (span_counts.cumsum() - span_counts)[runs]
    starts = run_offsets[runs] + indices_in_run * run_lengths[runs] // span_counts[runs]
    return np.append(starts, len(positions))


def select_worst_spans(spans: Spans) -> list[int]:
    """Return the indices of the worst PASSAGE_COUNT of `spans`.

    Every document's worst span precedes any document's second. The mean of a few
    tokens is extreme by chance, so a span below MIN_SPAN_TOKENS only fills an unused
    slot, or takes one of SHORT_SPAN_SLOTS by its excess loss.
    """
    (documents, lengths, means), is_short = spans, spans.is_short
    order = np.lexsort((-means, is_short, documents))
    ranks_in_document = np.arange(len(order)) - np.searchsorted(documents, documents)
    order = order[np.lexsort((-means[order], ranks_in_document, is_short[order]))]
    selected, runners_up = np.split(
        order[:PASSAGE_COUNT], [PASSAGE_COUNT - SHORT_SPAN_SLOTS]
    )
    is_eligible = is_short.copy()
    is_eligible[runners_up], is_eligible[selected] = True, False
    excess_losses = (means - means @ lengths / lengths.sum()) * lengths
    eligible = np.flatnonzero(is_eligible)
    eligible = eligible[np.argsort(-excess_losses[eligible], kind="stable")]
    return sorted(
        [*selected.tolist(), *eligible[:SHORT_SPAN_SLOTS].tolist()],
        key=lambda index: (is_short[index], -means[index]),
    )


def build_passage(
    corpus: TokenizedCorpus, tokens: TokenMetrics, start: int, stop: int
) -> Passage | None:
    """Decode `tokens`[start:stop] of `corpus`, after the unscored text before them.

    Returns None if the span starts no character.
    """
    documents, positions = tokens["document"], tokens["position"]
    document_index = int(documents[start])
    tokenized = corpus.documents[document_index]

    def get_previous_position(index: int) -> int:
        """Return the position of the document's scored token before `index`, or -1."""
        has_previous = index and documents[index - 1] == document_index
        return int(positions[index - 1]) if has_previous else -1

    def advance_to_character(index: int, limit: int) -> int:
        """Advance `index`, up to `limit`, past a character that starts before it."""
        while (
            0 < index < limit
            and documents[index - 1] == documents[index] == document_index
            and get_previous_position(index) + 1 == positions[index]
            and is_continuation_byte(
                tokenized.document.data, tokenized.byte_offsets[positions[index]]
            )
        ):
            index += 1
        return index

    stop = advance_to_character(stop, len(positions))
    if (start := advance_to_character(start, stop)) == stop:
        return None
    position = int(positions[start])
    names = [name for name in ("loss", "reference_loss") if name in tokens]
    losses = [tokens[name][start:stop] for name in names]
    segments = list(iter_segments(tokenized, position, losses))
    context_start = max(get_previous_position(start) + 1, position - MAX_CONTEXT_TOKENS)
    if context := decode_span(tokenized, context_start, position):
        segments.insert(0, PassageSegment(context[-MAX_SEGMENT_LENGTH:], 0))
    return Passage(
        document_index,
        tokenized.document.id,
        position,
        segments,
        tokenized.document.group,
    )


def is_continuation_byte(data: bytes, offset: int) -> bool:
    """Return whether `data`[offset] is a UTF-8 continuation byte, 10xxxxxx."""
    return offset < len(data) and data[offset] & 0xC0 == 0x80


def decode_span(tokenized: TokenizedDocument, start: int, stop: int) -> str:
    """Return the complete characters of tokens `start` to `stop` of `tokenized`."""
    offsets = tokenized.byte_offsets
    return tokenized.document.data[offsets[start] : offsets[stop]].decode(
        errors="ignore"
    )


def iter_segments(
    tokenized: TokenizedDocument, position: int, losses: list[Array]
) -> Iterator[PassageSegment]:
    """Yield the tokens of `tokenized` from `position`, merged into whole graphemes.

    `losses` holds the model's and optionally the reference's, each of shape (tokens,).
    """
    data, token_count = tokenized.document.data, len(losses[0])
    start, *stops = tokenized.byte_offsets[position:][: token_count + 1].tolist()
    while is_continuation_byte(data, start):
        start -= 1
    while is_continuation_byte(data, stops[-1]):
        stops[-1] += 1
    texts: list[str] = []
    offsets = [0]
    for count, stop in enumerate(stops, 1):
        if count < token_count and (stop == start or is_continuation_byte(data, stop)):
            continue
        text, start = data[start:stop].decode(errors="replace"), stop
        if texts and continues_grapheme(texts[-1], text):
            text = texts.pop() + text
            offsets.pop()
        texts.append(text)
        offsets.append(count)
    prefix_sums = [[0.0, *accumulate(column.tolist())] for column in losses]
    for text, (start, stop) in zip(texts, pairwise(offsets), strict=True):
        if len(text) > MAX_SEGMENT_LENGTH:
            text = text[:MAX_SEGMENT_LENGTH] + "…"
        totals = [sums[stop] - sums[start] for sums in prefix_sums]
        yield PassageSegment(text, stop - start, *totals)


def continues_grapheme(previous: str, text: str) -> bool:
    """Return whether `text` belongs to the last grapheme of `previous`."""
    return (
        not text
        or ZERO_WIDTH_JOINER in (previous[-1:], text[0])
        or category(text[0]).startswith("M")
    )
