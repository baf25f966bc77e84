"""Compare candidates with the reference, one at a time. A failure stops no other."""

import gc
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pplmeter.data.tokenization.corpus import tokenize_like
from pplmeter.errors import (
    PplmeterError,
    format_option,
    warn,
    wrap_errors,
)
from pplmeter.evaluation.context import EvaluationContext
from pplmeter.evaluation.job import EvaluationJob
from pplmeter.evaluation.paired_runners import (
    CandidateRunner,
    ReferenceModelError,
    ReferenceRunner,
)
from pplmeter.evaluation.runner import Runner
from pplmeter.evaluation.score import measure_until_sufficient, prepare_job
from pplmeter.evaluation.token_alignment import SHARED_TOKENS_CAVEAT, choose_corpus
from pplmeter.evaluation.tokenizer_cost import measure_tokenizer_ratio
from pplmeter.evaluation.workspace import Workspace
from pplmeter.metrics.comparison import compare_by_byte
from pplmeter.metrics.passages import add_passages
from pplmeter.metrics.window_sample import WindowSample, collect_windows
from pplmeter.models.checkpoint import Checkpoint
from pplmeter.options import Gates
from pplmeter.results import Comparison, Failure, ResultRow
from pplmeter.storage.cache import TokenMetricsCache
lazy from pplmeter.backends.registry import open_checkpoint


class Candidate(NamedTuple):
    """A candidate as the caller gave it."""

    label: str
    model: Any  # a name, a loaded model, or a function that returns one
    tokenizer: Any

    @property
    def is_factory(self) -> bool:
        return callable(self.model) and not hasattr(self.model, "forward")

    @property
    def name(self) -> str:
        if isinstance(self.model, str | Path):
            return self.label or str(self.model)
        names = [getattr(self.model, key, "") for key in ("name_or_path", "__name__")]
        return str(next(filter(None, [self.label, *names]), type(self.model).__name__))


def compare_models(
    model: Any,
    tokenizer: Any,
    candidates: Sequence[Candidate],
    gates: Gates,
    context: EvaluationContext,
) -> Generator[ResultRow]:
    """Yield the rows of each of `candidates` against `model` with `tokenizer`.

    Rows are yielded before they are stored, so a failed write loses none.
    """
    reference_checkpoint = open_checkpoint(model, tokenizer, context.options)
    # All are validated first, so that a typo in the last name is reported at once.
    checkpoints = {
        index: capture_error(open_candidate, candidate, reference_checkpoint, context)
        for index, candidate in enumerate(candidates)
        if not candidate.is_factory
    }
    valid = [item for item in checkpoints.values() if isinstance(item, Checkpoint)]
    reference_job, workspace = prepare_job([reference_checkpoint, *valid], context)
    jobs = {
        index: capture_error(prepare_candidate, item, reference_job, gates, context)
        for index, item in checkpoints.items()
    }
    for job in jobs.values():
        if isinstance(job, PplmeterError) and len(candidates) > 1:
            warn(f"{job}; continuing with the other candidates")
    with (
        workspace.acquire_lock(reference_job),
        workspace.open_hidden_states() as hidden_states,
    ):
        cache = workspace.open_metrics(reference_job, True, hidden_states)
        workspace.store_limits(gates)
        reference = ReferenceRunner(
            reference_job, cache, context.distributed, hidden_states
        )
        for index, candidate in enumerate(candidates):
            outcome = capture_error(
                evaluate_candidate,
                jobs.get(index, candidate),
                reference,
                gates,
                workspace,
                context,
            )
            rows: list[ResultRow]
            if isinstance(outcome, PplmeterError):
                data_name = reference_job.corpus.name
                rows, caches = [Failure(candidate.name, data_name, str(outcome))], []
            else:
                rows, caches = outcome[0], [cache, outcome[1]]
            yield from rows
            workspace.store_rows(rows, *caches)
            if candidate.is_factory:
                gc.collect()  # free its model before the next one is created


def capture_error[T](
    function: Callable[..., T], subject: object, *arguments: object
) -> T | PplmeterError:
    """Return function(subject, *arguments), or the error that fails this candidate.

    A `subject` that is already an error is returned as it is.
    """
    if isinstance(subject, PplmeterError):
        return subject
    try:
        return function(subject, *arguments)
    except ReferenceModelError:
        raise
    except PplmeterError as error:
        return PplmeterError(str(error))  # without the traceback, which holds the model


def open_candidate(
    candidate: Candidate, reference: Checkpoint, context: EvaluationContext
) -> Checkpoint:
    model = candidate.model
    if candidate.is_factory:
        with wrap_errors(f"the function that creates {candidate.name} failed"):
            model = model()
    checkpoint = open_checkpoint(model, candidate.tokenizer, context.options, reference)
    return replace(checkpoint, name=candidate.label) if candidate.label else checkpoint


def prepare_candidate(
    checkpoint: Checkpoint,
    reference: EvaluationJob,
    gates: Gates,
    context: EvaluationContext,
) -> EvaluationJob:
    """Return the job of `checkpoint` on the text of `reference`.

    If their tokens agree, the two jobs share one TokenizedCorpus.
    """
    options = context.options
    with wrap_errors(f"the tokenizer of {checkpoint.name} failed"):
        own_corpus = tokenize_like(
            reference.corpus, context.corpus, checkpoint.tokenizer, options
        )
    corpus = choose_corpus(checkpoint, own_corpus, reference)
    sampling = {"sample": options.sample, "precision": options.precision}
    paired_options = [
        format_option(keyword, value)
        for keyword, value in (gates.limits | sampling).items()
        if value
    ]
    if corpus is not reference.corpus and paired_options:
        raise PplmeterError(
            f"{checkpoint.name} has another tokenizer, and {paired_options[0]} needs "
            "the reference's"
        )
    is_substituted = (
        corpus is not own_corpus and corpus.hash_tokens() != own_corpus.hash_tokens()
    )
    if is_substituted:
        checkpoint = replace(
            checkpoint, caveats=(*checkpoint.caveats, SHARED_TOKENS_CAVEAT)
        )
    job = EvaluationJob(checkpoint, corpus, options, reference.window)
    job.own_corpus = own_corpus if is_substituted else None
    return job


def evaluate_candidate(
    job: EvaluationJob | Candidate,
    reference: ReferenceRunner,
    gates: Gates,
    workspace: Workspace,
    context: EvaluationContext,
) -> tuple[list[ResultRow], TokenMetricsCache]:
    """Measure what `workspace` lacks of one candidate. Return its rows and cache.

    A `job` that is still a Candidate is a factory, which is called now.
    """
    if isinstance(job, Candidate):
        checkpoint = open_candidate(job, reference.job.checkpoint, context)
        job = prepare_candidate(checkpoint, reference.job, gates, context)
    cache = workspace.open_metrics(job, is_reference=False)
    if job.corpus is reference.job.corpus:
        tokenizer_ratio = measure_tokenizer_ratio(job, workspace)
        with CandidateRunner(job, cache, reference, gates, tokenizer_ratio) as runner:
            samples = measure_until_sufficient(runner)
        comparisons = [runner.get_comparison(sample) for sample in samples]
    else:
        comparisons = compare_unpaired(
            Runner(job, cache, context.distributed), reference
        )
    return [add_passages(row, job.corpus) for row in comparisons], cache


def compare_unpaired(candidate: Runner, reference: ReferenceRunner) -> list[Comparison]:
    """Run `candidate` and `reference` in full, each on its own tokens."""
    reference_samples = [
        WindowSample.draw(plan, len(plan)) for plan in reference.job.plans
    ]
    uncached = reference.find_uncached(collect_windows(reference_samples))
    reference.compute_hidden_states(uncached, [])
    with candidate:
        samples = measure_until_sufficient(candidate)
    return [
        compare_by_byte(
            reference.get_result(reference_sample),
            candidate.get_result(sample),
            reference.job.corpus,
            candidate.job.corpus,
        )
        for reference_sample, sample in zip(reference_samples, samples, strict=True)
    ]
