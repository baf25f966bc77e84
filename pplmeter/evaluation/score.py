"""Score one model on one corpus: tokens, windows, losses, result."""

from collections.abc import Generator, Sequence
from typing import Any

from pplmeter.data.tokenization.corpus import tokenize_corpus
from pplmeter.data.windows import choose_window
from pplmeter.errors import PplmeterError, format_option
from pplmeter.evaluation.context import EvaluationContext
from pplmeter.evaluation.job import EvaluationJob
from pplmeter.evaluation.runner import Runner
from pplmeter.evaluation.workspace import Workspace
from pplmeter.metrics.passages import add_passages
from pplmeter.metrics.window_sample import WindowSample
from pplmeter.models.checkpoint import Checkpoint
from pplmeter.results import ResultRow
lazy from pplmeter.backends.registry import open_checkpoint


def score_model(
    model: Any, tokenizer: Any, context: EvaluationContext
) -> Generator[ResultRow]:
    """Yield a Result for each stride of `model` with `tokenizer`, as in score().

    Rows are yielded before they are stored, so a failed write loses none.
    """
    checkpoint = open_checkpoint(model, tokenizer, context.options)
    job, workspace = prepare_job([checkpoint], context)
    with workspace.acquire_lock(job):
        cache = workspace.open_metrics(job, is_reference=True)
        with Runner(job, cache, context.distributed) as runner:
            samples = measure_until_sufficient(runner)
        rows: list[ResultRow] = [
            add_passages(runner.get_result(sample), job.corpus) for sample in samples
        ]
        yield from rows
        workspace.store_rows(rows, cache)


def prepare_job(
    checkpoints: Sequence[Checkpoint], context: EvaluationContext
) -> tuple[EvaluationJob, Workspace]:
    """Return the job of the first of `checkpoints`, at a window that fits them all."""
    options, first = context.options, checkpoints[0]
    if all(checkpoint.is_preloaded for checkpoint in checkpoints):
        for keyword in "dtype", "device":
            if value := getattr(options, keyword):
                raise PplmeterError(
                    "a loaded model is scored as it is; remove "
                    f"{format_option(keyword, value)}"
                )
    limits = filter(None, (checkpoint.context_limit for checkpoint in checkpoints))
    window = choose_window(options, min(limits, default=None))
    corpus = tokenize_corpus(context.corpus, first.tokenizer, options, window)
    workspace = Workspace(context, corpus)
    job = EvaluationJob(first, corpus, options, workspace.resolve_window(window))
    return job, workspace


def measure_until_sufficient(runner: Runner) -> list[WindowSample]:
    """Return each stride's first sample that is sufficient for `runner`, or its last.

    The result depends only on the seed, not on what is cached. The strides advance
    together, so that a window that several of them need is run once.
    """
    job = runner.job
    pending = {plan: plan.iter_sample_sizes() for plan in job.plans}
    samples = {}
    while pending:
        for plan, iterator in pending.items():
            samples[plan] = WindowSample.draw(plan, next(iterator))
        runner.measure_samples([samples[plan] for plan in pending])
        pending = {
            plan: iterator
            for plan, iterator in pending.items()
            if job.options.precision is not None
            and samples[plan].is_partial
            and not runner.is_sample_sufficient(samples[plan])
        }
    return list(samples.values())
