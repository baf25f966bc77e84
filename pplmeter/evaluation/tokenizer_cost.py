"""What a candidate's own tokenizer costs, when it was scored on the reference's tokens.

The two differ at a few sites. The candidate scores each site under both tokenizations,
and the difference in nats is spread over the whole text.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pplmeter.core.distributions import Array
from pplmeter.core.units import perplexity_from_loss
from pplmeter.data.tokenization.document import TokenizedDocument
from pplmeter.evaluation.job import EvaluationJob
from pplmeter.evaluation.runner import Runner
from pplmeter.evaluation.score import measure_until_sufficient
from pplmeter.evaluation.workspace import Workspace

CHUNK_TOKENS = 48  # a site has one chunk of context, and one scored chunk after it
DocumentPair = tuple[TokenizedDocument, TokenizedDocument]


def find_chunk_bounds(pair: DocumentPair) -> list[Array]:
    """Split both documents of `pair` at the same bytes. Return the token indices."""
    first, second = pair
    if first.document.data != second.document.data:  # two chat templates
        return [np.array([0, len(document.ids)]) for document in pair]
    _, *indices = np.intersect1d(
        first.byte_offsets[:-1], second.byte_offsets[:-1], return_indices=True
    )
    return [
        np.concatenate([[0], shared[CHUNK_TOKENS::CHUNK_TOKENS], [len(document.ids)]])
        for shared, document in zip(indices, pair, strict=True)
    ]


def iter_sites(pair: DocumentPair) -> Iterator[list[TokenizedDocument]]:
    """Yield each range in which `pair` differs, as each of its documents has it."""
    if np.array_equal(pair[0].ids, pair[1].ids):
        return
    bounds = find_chunk_bounds(pair)
    chunks = (np.split(d.ids, b[1:-1]) for d, b in zip(pair, bounds, strict=True))
    is_changed = np.array([not np.array_equal(*c) for c in zip(*chunks, strict=True)])
    is_scored = is_changed | np.append(False, is_changed[:-1])
    edges = np.flatnonzero(np.diff(is_scored, prepend=False, append=False))
    for first, stop in edges.reshape(-1, 2):
        yield [
            extract_site(document, *indices[[max(first - 1, 0), first, stop]])
            for document, indices in zip(pair, bounds, strict=True)
        ]


def extract_site(
    document: TokenizedDocument, start: int, first: int, stop: int
) -> TokenizedDocument:
    """Return tokens [`start`, `stop`) of `document`, scored from `first` on."""
    loss_mask = np.arange(start, stop) >= first
    if document.loss_mask is not None:
        loss_mask &= document.loss_mask[start:stop]
    return document._replace(
        ids=document.ids[start:stop],
        byte_offsets=document.byte_offsets[start : stop + 1],
        loss_mask=loss_mask,
    )


def measure_tokenizer_ratio(job: EvaluationJob, workspace: Workspace) -> float | None:
    """Return the factor by which its `own_corpus`, if any, raises `job`'s perplexity.

    The metrics of the sites are cached in `workspace`, like any others.
    """
    if job.own_corpus is None:
        return None
    pairs = zip(job.own_corpus.documents, job.corpus.documents, strict=True)
    sites = [
        site
        for pair in pairs
        for site in iter_sites(pair)
        if all(
            np.any(part.loss_mask[1:]) for part in site if part.loss_mask is not None
        )
    ]
    options = replace(
        job.options, protocol="sliding", stride=None, sample=None, precision=None
    )
    total_losses = []
    for documents in zip(*sites, strict=True):
        corpus = replace(job.corpus, documents=list(documents))
        site_job = EvaluationJob(job.checkpoint, corpus, options, job.window)
        cache = workspace.open_metrics(site_job, is_reference=False)
        with Runner(site_job, cache, workspace.distributed) as runner:
            (sample,) = measure_until_sufficient(runner)
        losses = cache.get_measurement(sample.windows).metrics["loss"]
        total_losses.append(losses.sum(dtype=np.float64))
    own_loss, shared_loss = total_losses or (0.0, 0.0)
    token_count = job.plans[0].document_token_counts.sum()
    return perplexity_from_loss(float(own_loss - shared_loss) / int(token_count))
