"""Compare a candidate's result with the reference's."""

from dataclasses import replace
from functools import partial

import numpy as np

from pplmeter.backends.base import TokenMetrics
from pplmeter.core.distributions import Array
from pplmeter.core.intervals import (
    BLOCK_COUNT,
    CONFIDENCE,
    MIN_TOKENS,
    Interval,
    compute_half_width,
    compute_mean,
    exponentiate_interval,
)
from pplmeter.core.units import bits_per_token, perplexity_from_loss
from pplmeter.core.verdict import get_verdict
from pplmeter.data.tokenization.corpus import TokenizedCorpus
from pplmeter.errors import format_option
from pplmeter.metrics.window_sample import WindowSample
from pplmeter.results import Comparison, DocumentResult, GroupResult, Result

KL_PERCENTILES = (50, 90, 99, 99.9, 100)
TOO_FEW_TOKENS = f"a verdict needs {MIN_TOKENS} scored tokens or more"


def build_comparison(reference: Result, candidate: Result) -> Comparison:
    """Return `candidate` with the figures of `reference`, and no verdict yet."""
    return Comparison(
        **vars(candidate),
        verdict="undecided",
        reference=reference,
        reference_perplexity=reference.perplexity,
        reference_bits_per_byte=reference.bits_per_byte,
    )


def compute_loss_deltas(losses: Array, reference_losses: Array) -> Array:
    """Return `losses` minus `reference_losses`: float64, shape (scored_tokens,)."""
    return np.asarray(losses.astype(np.float64) - reference_losses)


def compare_by_token(
    reference: Result, candidate: Result, sample: WindowSample
) -> Comparison:
    """Pair the tokens of `sample`, so that the text's own difficulty cancels.

    `reference` and `candidate` were both measured on `sample`.
    """
    tokens = candidate.tokens | {"reference_loss": reference.tokens["loss"]}
    loss_deltas = compute_loss_deltas(tokens["loss"], tokens["reference_loss"])
    metrics = {"loss_delta": loss_deltas}
    metrics |= {name: tokens[name] for name in ("kl", "agree") if name in tokens}
    interval = sample.compute_interval(loss_deltas)
    notes = [] if sample.has_enough_tokens else [TOO_FEW_TOKENS]
    if "kl" not in tokens:
        notes.insert(0, "the LM heads differ in vocabulary size, so KL is not defined")
    comparison = replace(
        build_comparison(reference, candidate),
        ratio=perplexity_from_loss(sample.compute_mean(loss_deltas)),
        ratio_interval=exponentiate_interval(interval),
        verdict=get_verdict(interval if sample.has_enough_tokens else None),
        note="; ".join(notes) or None,
        documents=compare_documents(reference, candidate, metrics, sample) or None,
        groups=compare_groups(reference, candidate, metrics, sample) or None,
        tokens=tokens,
    )
    if "kl" not in tokens:
        return comparison
    levels = np.percentile(
        tokens["kl"],
        KL_PERCENTILES,
        weights=sample.token_weights,
        method="linear" if sample.token_weights is None else "inverted_cdf",
    )
    return replace(
        comparison,
        kl=sample.compute_mean(tokens["kl"]),
        kl_interval=clip_interval(sample.compute_interval(tokens["kl"]), np.inf),
        kl_percentiles=dict(
            zip(map(str, KL_PERCENTILES), levels.tolist(), strict=True)
        ),
        top1_agreement=sample.compute_mean(tokens["agree"]),
        top1_interval=clip_interval(sample.compute_interval(tokens["agree"]), 1.0),
    )


def add_point_estimates[R: (DocumentResult, GroupResult)](
    result: R, metrics: TokenMetrics, indices: Array | slice
) -> R:
    """Return `result` with the ratio and the KL of the `metrics` at `indices`."""
    if not len(loss_deltas := metrics["loss_delta"][indices]):
        return result
    kl = compute_mean(metrics["kl"][indices]) if "kl" in metrics else None
    return replace(result, ratio=perplexity_from_loss(compute_mean(loss_deltas)), kl=kl)


def add_reference[R: (DocumentResult, GroupResult)](candidate: R, reference: R) -> R:
    return replace(
        candidate,
        reference_loss=reference.loss,
        reference_perplexity=reference.perplexity,
    )


def clip_interval(interval: Interval | None, maximum: float) -> Interval | None:
    """Clip `interval` to [0, `maximum`]."""
    return interval and (max(interval[0], 0.0), min(interval[1], maximum))


def compare_documents(
    reference: Result, candidate: Result, metrics: TokenMetrics, sample: WindowSample
) -> list[DocumentResult]:
    pairs = zip(candidate.documents or [], reference.documents or [], strict=True)
    return [
        add_point_estimates(
            add_reference(document, reference_document),
            metrics,
            sample.document_slices.get(document.document, slice(0)),
        )
        for document, reference_document in pairs
    ]


def compare_groups(
    reference: Result, candidate: Result, metrics: TokenMetrics, sample: WindowSample
) -> list[GroupResult]:
    """Compare each group, at a confidence that holds for all of them at once."""
    confidence = 1 - (1 - CONFIDENCE) / max(len(sample.groups), 1)  # Bonferroni
    groups = []
    for group, reference_group, (group_sample, indices) in zip(
        candidate.groups or [],
        reference.groups or [],
        sample.groups.values(),
        strict=True,
    ):
        group = add_reference(group, reference_group)
        group = add_point_estimates(group, metrics, indices)
        group_metrics = {name: values[indices] for name, values in metrics.items()}
        groups.append(add_intervals(group, group_metrics, group_sample, confidence))
    return groups


def add_intervals(
    group: GroupResult, metrics: TokenMetrics, sample: WindowSample, confidence: float
) -> GroupResult:
    """Return `group` with the intervals of its `metrics` on its `sample`.

    The verdict and `gate_intervals` are at level `confidence`.
    """
    loss_deltas = metrics["loss_delta"]
    corrected = sample.compute_interval(loss_deltas, confidence)
    get_interval = partial(sample.compute_noise_interval, confidence=confidence)
    intervals = {"ratio": exponentiate_interval(get_interval(loss_deltas))}
    if "kl" in metrics and len(loss_deltas):
        group = replace(group, top1_agreement=compute_mean(metrics["agree"]))
        intervals["kl"] = clip_interval(get_interval(metrics["kl"]), np.inf)
        intervals["top1_agreement"] = clip_interval(get_interval(metrics["agree"]), 1.0)
    return replace(
        group,
        ratio_interval=exponentiate_interval(sample.compute_interval(loss_deltas)),
        verdict=get_verdict(corrected if sample.has_enough_tokens else None),
        gate_intervals={name: ends for name, ends in intervals.items() if ends},
    )


def compute_block_bits_per_byte(
    result: Result, corpus: TokenizedCorpus, reference_corpus: TokenizedCorpus
) -> Array:
    """Return the bits per byte of `result` on `corpus`, of shape (BLOCK_COUNT,).

    The blocks are equal byte ranges of `reference_corpus`. An empty one gives NaN.
    """
    reference_lengths, lengths = (
        np.array([document.byte_offsets[-1] for document in tokenized.documents])
        for tokenized in (reference_corpus, corpus)
    )
    offsets = np.cumsum([0, *reference_lengths])
    documents = result.tokens["document"]
    starts, stops = corpus.get_byte_ranges(documents, result.tokens["position"])
    # Two chat templates render one document at different lengths.
    scales = reference_lengths / np.maximum(lengths, 1)
    locations = offsets[documents] + starts * scales[documents]
    blocks = np.minimum(locations * BLOCK_COUNT // offsets[-1], BLOCK_COUNT - 1)
    nats = np.bincount(blocks.astype(int), result.tokens["loss"], BLOCK_COUNT)
    sizes = np.bincount(blocks.astype(int), stops - starts, BLOCK_COUNT)
    return np.asarray(bits_per_token(1.0) * nats / np.where(sizes > 0, sizes, np.nan))


def compare_by_byte(
    reference: Result,
    candidate: Result,
    reference_corpus: TokenizedCorpus,
    candidate_corpus: TokenizedCorpus,
) -> Comparison:
    """Pair byte ranges, because the two corpora are different tokens of one text."""
    deltas = compute_block_bits_per_byte(candidate, candidate_corpus, reference_corpus)
    deltas -= compute_block_bits_per_byte(reference, reference_corpus, reference_corpus)
    deltas, interval = deltas[~np.isnan(deltas)], None
    if candidate.bits_per_byte is None or reference.bits_per_byte is None:
        reason = "one of them cannot restore this text, so there is no verdict"
    elif min(candidate.tokens_scored, reference.tokens_scored) < MIN_TOKENS:
        reason = TOO_FEW_TOKENS
    elif (
        len(deltas) < 2
        or abs(candidate.bytes_scored / reference.bytes_scored - 1) > 0.01
    ):
        reason = (
            f"they scored different bytes; {format_option('protocol', 'lm-eval')} "
            "scores all of a plain text"
        )
    else:
        reason = "the verdict is based on bits per byte"
        center = candidate.bits_per_byte - reference.bits_per_byte
        margin = compute_half_width(deltas, np.ones(len(deltas)))
        interval = center - margin, center + margin
    groups = [replace(group, verdict="undecided") for group in candidate.groups or []]
    return replace(
        build_comparison(reference, candidate),
        bits_per_byte_change_interval=interval,
        verdict=get_verdict(interval),
        groups=groups or None,
        note=f"the tokenizers differ, so tokens are not comparable; {reason}",
    )
