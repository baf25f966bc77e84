"""From one model's per-token losses to a Result."""

import numpy as np

from pplmeter.core.distributions import Array
from pplmeter.core.intervals import compute_mean, exponentiate_interval
from pplmeter.core.units import bits_per_token, perplexity_from_loss
from pplmeter.metrics.measurement import Measurement
from pplmeter.metrics.window_sample import WindowSample
from pplmeter.models.checkpoint import Checkpoint
from pplmeter.results import DocumentResult, GroupResult, Result


def build_result(
    checkpoint: Checkpoint,
    sample: WindowSample,
    measurement: Measurement,
    fingerprint: str | None,
) -> Result:
    """Aggregate the `measurement` of `checkpoint` on the windows of `sample`.

    `fingerprint` is the key of the run in its output directory, if it has one.
    """
    plan, options, corpus = sample.plan, sample.plan.options, sample.plan.corpus
    model_info, runtime_info = measurement.model_info, measurement.runtime_info
    assert model_info is not None  # Runner loads a model whose description is missing
    tokens = build_token_table(sample) | measurement.metrics
    if sample.token_weights is not None:
        tokens["weight"] = sample.token_weights
    losses = tokens["loss"]
    loss = sample.compute_mean(losses)
    counts = corpus.count_text(tokens["document"], tokens["position"])
    # A loss accounts only for text that the tokens can restore.
    per_byte, per_character, per_word = (
        loss * len(losses) / count if count and counts.is_restorable else None
        for count in (counts.bytes, counts.characters, counts.words)
    )
    lists_documents = options.per_document or any(
        tokenized.document.id for tokenized in corpus.documents
    )
    return Result(
        model=checkpoint.name,
        perplexity=perplexity_from_loss(loss),
        interval=exponentiate_interval(sample.compute_interval(losses)),
        loss=loss,
        bits_per_token=bits_per_token(loss),
        bits_per_byte=per_byte and bits_per_token(per_byte),
        bits_per_character=per_character and bits_per_token(per_character),
        word_perplexity=None if per_word is None else perplexity_from_loss(per_word),
        tokens_scored=len(losses),
        bytes_scored=counts.bytes,
        characters_scored=counts.characters,
        words_scored=counts.words,
        unknown_tokens=counts.unknown_tokens,
        lost_bytes=counts.lost_bytes,
        protocol=options.protocol,
        window=plan.window,
        stride=plan.stride,
        bos=corpus.prefix[0] if corpus.prefix else None,
        prefix=[*corpus.prefix],
        max_tokens=options.max_tokens and int(options.max_tokens),
        windows=len(sample.windows),
        windows_in_text=len(plan),
        sample=len(sample.windows) if sample.is_partial else None,
        missed_fraction=sample.missed_fraction,
        seed=int(options.seed) if sample.is_partial else None,
        precision=options.precision and float(options.precision),
        data=corpus.name,
        text_sha256=corpus.sha256,
        revision=checkpoint.revision,
        fingerprint=fingerprint,
        dtype=model_info.dtype,
        quantization=model_info.quantization,
        device=model_info.device,
        weights_bytes=model_info.weights_bytes,
        stored_bytes=model_info.stored_bytes,
        bits_per_weight=model_info.bits_per_weight,
        caveats=list(model_info.caveats),
        unmeasured=list(model_info.unmeasured),
        shortcuts=list(runtime_info.optimizations),
        fallbacks={
            name: fallback.reason for name, fallback in runtime_info.fallbacks.items()
        },
        seconds=measurement.seconds,
        tokens_per_second=len(losses) / measurement.seconds,
        versions=dict(runtime_info.versions),
        documents=aggregate_by_document(sample, losses) if lists_documents else None,
        groups=aggregate_by_group(sample, losses) or None,
        tokens=tokens,
    )


def aggregate_by_document(sample: WindowSample, losses: Array) -> list[DocumentResult]:
    """List the measured and the skipped documents of `sample`, given its `losses`."""
    documents, results = sample.plan.corpus.documents, []
    for index in sorted([*sample.document_slices, *sample.plan.skipped_documents]):
        document_losses = losses[sample.document_slices.get(index, slice(0))]
        results.append(
            DocumentResult(
                index,
                not len(document_losses),
                *summarize_losses(document_losses),
                documents[index].document.id,
            )
        )
    return results


def aggregate_by_group(sample: WindowSample, losses: Array) -> list[GroupResult]:
    """List the groups of `sample`, given its `losses` of shape (scored_tokens,)."""
    return [
        GroupResult(
            label,
            *summarize_losses(losses[indices]),
            exponentiate_interval(group_sample.compute_interval(losses[indices])),
            missed_fraction=group_sample.missed_fraction,
        )
        for label, (group_sample, indices) in sample.groups.items()
    ]


def summarize_losses(losses: Array) -> tuple[int, float | None, float | None]:
    """Return the count, the mean and the perplexity of `losses`."""
    if not len(losses):
        return 0, None, None
    return len(losses), (loss := compute_mean(losses)), perplexity_from_loss(loss)


def build_token_table(sample: WindowSample) -> dict[str, Array]:
    """Return each scored token's document, position, id and context length."""
    table, start = np.empty((4, sample.scored_counts.sum()), np.int32), 0
    for window in sample.windows:
        stop = start + window.scored_count
        document, position, token, context = table[:, start:stop]
        token_ids, context[:] = sample.plan.get_input(window)
        document[:], token[:] = window.document_index, token_ids[context]
        position[:] = context + window.stop - len(token_ids)
        start = stop
    return dict(zip(("document", "position", "token", "context"), table, strict=True))
