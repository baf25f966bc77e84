"""Where a run stores its results: the output directory, or nowhere without `out`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from pplmeter.data.tokenization.corpus import TokenizedCorpus
from pplmeter.errors import PplmeterError, wrap_errors
from pplmeter.evaluation.cache_validation import is_reproduced
from pplmeter.evaluation.context import EvaluationContext
from pplmeter.evaluation.job import EvaluationJob
from pplmeter.options import Gates
from pplmeter.results import ResultRow
from pplmeter.storage.cache import HiddenStateCache, TokenMetricsCache
from pplmeter.storage.limits import write_limits
from pplmeter.storage.manifest import Manifest, read_manifest
from pplmeter.storage.migration import migrate_metrics
from pplmeter.storage.output_directory import OutputDirectory
from pplmeter.storage.result_rows import add_rows


class Workspace:
    """The storage of the run on `corpus`, coordinated among the processes."""

    def __init__(self, context: EvaluationContext, corpus: TokenizedCorpus) -> None:
        self.options, self.distributed = context.options, context.distributed
        self.directory: OutputDirectory | None = None
        self.manifest: Manifest | None = None
        if self.options.out is not None:
            root = Path(self.options.out).expanduser()
            with wrap_errors(f"cannot use {root}"):
                self.directory = OutputDirectory.locate(
                    root, corpus, context.has_several_corpora
                )
                self.manifest = read_manifest(self.directory.path)

    def resolve_window(self, window: int) -> int:
        """Return `window`, or the default window that the first candidates set."""
        if self.manifest and self.manifest.has_default_window:
            if self.options.window is None:
                return self.manifest.conditions.window
        return window

    @contextmanager
    def acquire_lock(self, reference: EvaluationJob) -> Iterator[None]:
        """Lock the directory, and check that it holds the run of `reference`."""

        def build_manifest() -> Manifest:
            has_default_window = self.options.window is None
            return Manifest(
                reference.conditions, reference.identity, has_default_window
            )

        with ExitStack() as stack:
            if self.distributed.world_size > 1:
                first, *others = self.distributed.all_gather(build_manifest)
                if any(map(first.find_differences, others)):
                    raise PplmeterError("the processes have different texts or models")
            if directory := self.directory:
                # Custom code is identified by its outputs, in open_metrics().
                ignored = (
                    {"loaded"} if reference.checkpoint.has_custom_code() else set()
                )
                lock = directory.acquire_lock(build_manifest(), ignored)
                self.distributed.run_on_main_process(partial(stack.enter_context, lock))
                self.manifest = read_manifest(directory.path)
            yield

    @contextmanager
    def open_hidden_states(self) -> Iterator[HiddenStateCache]:
        """Open the reference's hidden states, which are temporary without `out`."""
        if self.directory:
            yield HiddenStateCache(self.directory.hidden_states_path)
        else:
            with TemporaryDirectory(prefix="pplmeter-") as temporary_directory:
                yield HiddenStateCache(Path(temporary_directory, "states"))

    def open_metrics(
        self,
        job: EvaluationJob,
        is_reference: bool,
        hidden_states: HiddenStateCache | None = None,
    ) -> TokenMetricsCache:
        """Open the stored metrics of `job`, with the same contents in every process.

        Hidden states that format 1 stored with them are moved to `hidden_states`.
        If a loaded candidate does not reproduce the metrics under its identity,
        `job` gets the next variant of that identity.
        """
        if self.directory is None or self.manifest is None:
            return TokenMetricsCache(None)
        path = self.directory.get_metrics_path(job.identity, is_reference)
        arguments = job.identity, is_reference, job.plans, path, hidden_states
        self.distributed.run_on_main_process(
            partial(migrate_metrics, self.manifest, *arguments)
        )
        cache = TokenMetricsCache(path)
        self.distributed.barrier()  # or a slow process would read a fast one's batches
        if is_reproduced(job, cache, self.distributed):
            return cache
        if is_reference:
            raise self.directory.make_mismatch_error(["outputs of the loaded model"])
        job.identity = replace(job.identity, variant=job.identity.variant + 1)
        return self.open_metrics(job, is_reference)

    def store_limits(self, gates: Gates) -> None:
        """Record `gates`, if any is set, as those that every stored row is held to."""
        if self.options.out is not None and gates.limits:
            root = Path(self.options.out).expanduser()
            self.distributed.run_on_main_process(partial(write_limits, root, gates))

    def store_rows(self, rows: list[ResultRow], *caches: TokenMetricsCache) -> None:
        """Store one model's `rows`, and compact the `caches` behind them."""
        if self.directory:
            run_on_main_process = self.distributed.run_on_main_process
            run_on_main_process(partial(add_rows, self.directory.path, rows))
            for cache in caches:
                run_on_main_process(cache.compact_files)
