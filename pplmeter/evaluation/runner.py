"""Run the windows that are not cached, loading the model only if there are any."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from platform import python_version
from typing import Self

import numpy as np

from pplmeter.backends.base import Backend, BatchOutput, ReferenceOutput, Workload
from pplmeter.core.sampling import MIN_SAMPLE_SIZE
from pplmeter.data.windows import TextWindow
from pplmeter.errors import PplmeterError, format_option, wrap_errors
from pplmeter.evaluation.distributed import DistributedContext
from pplmeter.evaluation.job import EvaluationJob
from pplmeter.evaluation.progress import ProgressBar
from pplmeter.metrics.aggregation import build_result
from pplmeter.metrics.measurement import Measurement
from pplmeter.metrics.window_sample import WindowSample, collect_windows
from pplmeter.models.checkpoint import ModelInfo
from pplmeter.results import Result
from pplmeter.storage.cache import TokenMetricsCache
lazy from pplmeter.backends.registry import load_backend

RECORDED_PACKAGES = """lossbook torch transformers tokenizers bitsandbytes peft gguf
compressed-tensors torchao optimum-quanto gptqmodel numba""".split()


class Runner:
    """Fills the `cache` of one `job`. Leaving a `with` block unloads the model."""

    def __init__(
        self,
        job: EvaluationJob,
        cache: TokenMetricsCache,
        distributed: DistributedContext,
    ) -> None:
        self.job, self.cache, self.distributed = job, cache, distributed
        self.backend: Backend | None = None
        self.progress_bar: ProgressBar | None = None
        self.stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unload_model()

    def load_model(self, token_count: int) -> Backend:
        """Return the backend, loading it for about `token_count` tokens if needed."""
        if self.backend is None:
            if self.job.options.precision is not None:  # the sample may keep growing
                growth = len(self.job.plans[0]) / MIN_SAMPLE_SIZE
                token_count = int(token_count * max(growth, 1))
            workload = Workload(token_count, self.job.window, self.cache.runtime_info)
            self.backend = self.stack.enter_context(
                load_backend(self.job.checkpoint, workload)
            )
            self.job.check_token_ids(self.backend.lm_head.vocabulary_size)
        return self.backend

    def unload_model(self) -> None:
        self.backend, self.progress_bar = None, None
        self.stack.close()

    def is_local(self, window: TextWindow) -> bool:
        """Return whether `window` is this process's. The assignment never changes."""
        stride = min(plan.stride for plan in self.job.plans)
        index = window.document_index + window.start // stride
        return index % self.distributed.world_size == self.distributed.rank

    def find_uncached(self, windows: Iterable[TextWindow]) -> list[TextWindow]:
        """Return those of `windows` that this process still has to run."""
        return [
            window
            for window in windows
            if window not in self.cache and self.is_local(window)
        ]

    def measure_samples(self, samples: list[WindowSample]) -> None:
        """Cache the metrics of every window of `samples`."""
        self.measure_windows(self.find_uncached(collect_windows(samples)))

    def is_sample_sufficient(self, sample: WindowSample) -> bool:
        """Return whether a sequential run may stop at `sample`."""
        metrics = self.cache.get_measurement(sample.windows).metrics
        return sample.is_precise(metrics["loss"])

    def get_result(self, sample: WindowSample) -> Result:
        """Aggregate the cached metrics of `sample`."""
        fingerprint = self.job.identity.fingerprint if self.job.options.out else None
        measurement = self.cache.get_measurement(sample.windows)
        return build_result(self.job.checkpoint, sample, measurement, fingerprint)

    def measure_windows(self, windows: list[TextWindow]) -> None:
        """Run this process's `windows`, and cache the results of every process."""
        gathered = self.distributed.all_gather(partial(self.run_windows, windows))
        for measurement in [*measurements for measurements in gathered]:
            self.cache.add_measurement(measurement)
        if self.cache.entries and self.cache.model_info is None:  # from format 1
            self.cache.model_info = self.get_model_info(self.load_model(0))

    def get_model_info(self, backend: Backend) -> ModelInfo:
        checkpoint, model_info = self.job.checkpoint, backend.model_info
        return replace(
            model_info,
            caveats=checkpoint.caveats + model_info.caveats,
            unmeasured=checkpoint.unmeasured + model_info.unmeasured,
        )

    def run_windows(self, windows: list[TextWindow]) -> list[Measurement]:
        if not windows:
            return []
        lengths = [window.stop - window.start for window in windows]
        backend, measurements = self.start_run(windows, sum(lengths)), []
        for indices in backend.plan_batches(lengths, self.job.options.batch_size):
            batch = [windows[index] for index in indices]
            measurements.append(self.run_batch(backend, batch))
            if self.progress_bar:
                self.progress_bar.update(measurements[-1])
        return measurements

    def start_run(self, windows: list[TextWindow], token_count: int) -> Backend:
        """Prepare to run `windows`, whose lengths add up to `token_count`."""
        backend = self.load_model(token_count)
        if self.progress_bar:
            self.progress_bar.extend_total(len(windows))
        elif self.job.options.progress and self.distributed.is_main_process:
            self.progress_bar = ProgressBar(self.job.checkpoint.name, len(windows))
            self.stack.callback(self.progress_bar.close)
        return backend

    def run_batch(self, backend: Backend, windows: list[TextWindow]) -> Measurement:
        """Score `windows` in one pass of `backend`, and save the result."""
        name = self.job.checkpoint.name
        with wrap_errors(f"{name} failed on {describe_window(windows[0])}"):
            inputs = [self.job.plans[0].get_input(window) for window in windows]
            reference = self.get_reference_output(backend, windows)
            output = backend.score_batch(inputs, reference)
        # Skipping such a window would make a broken model look good.
        if len(non_finite := np.flatnonzero(~np.isfinite(output.metrics["loss"]))):
            stops = np.cumsum([window.scored_count for window in windows])
            window = windows[np.searchsorted(stops, non_finite[0], side="right")]
            raise PplmeterError(
                f"{name} gave no finite loss in {describe_window(window)}; try "
                f"{format_option('dtype', 'float32')}, and check the weights for inf "
                "or NaN"
            )
        self.job.checkpoint.check_files_unchanged()
        runtime_info = backend.get_runtime_info()
        versions = {**get_package_versions(), **runtime_info.versions}
        measurement = Measurement(
            windows,
            output.metrics,
            output.seconds,
            self.get_model_info(backend),
            replace(runtime_info, versions=versions),
        )
        self.save_batch(measurement, output)
        return measurement

    def get_reference_output(
        self, backend: Backend, windows: list[TextWindow]
    ) -> ReferenceOutput | None:
        """Return what the logits of `backend` on `windows` are compared with."""
        return None

    def save_batch(self, measurement: Measurement, output: BatchOutput) -> None:
        self.cache.save_measurement(measurement)


def describe_window(window: TextWindow) -> str:
    positions = f"{max(window.start, 0)}-{window.stop - 1}"
    return f"the window of tokens {positions} in document {window.document_index}"


@cache
def get_package_versions() -> dict[str, str]:
    versions = {"python": python_version()}
    for package in RECORDED_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
