"""The runners of a comparison: the reference caches hidden states for the candidate."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from pplmeter.backends.base import Backend, BatchOutput, ReferenceOutput
from pplmeter.core.sampling import GROWTH_FACTOR, iter_sample_sizes
from pplmeter.data.windows import TextWindow, merge_windows
from pplmeter.errors import PplmeterError
from pplmeter.evaluation.distributed import DistributedContext
from pplmeter.evaluation.job import EvaluationJob
from pplmeter.evaluation.runner import Runner
from pplmeter.metrics.comparison import compare_by_token, compute_loss_deltas
from pplmeter.metrics.gates import apply_gates, are_gates_decided
from pplmeter.metrics.measurement import Measurement
from pplmeter.metrics.window_sample import WindowSample, collect_windows
from pplmeter.options import Gates
from pplmeter.results import Comparison
from pplmeter.storage.cache import HiddenStateCache, TokenMetricsCache
lazy from pplmeter.backends.lm_head import LMHead


class ReferenceModelError(PplmeterError):
    """The reference failed, so no candidate can be measured."""


class ReferenceRunner(Runner):
    """Caches its `hidden_states`, and retains its LM head when it is unloaded."""

    def __init__(
        self,
        job: EvaluationJob,
        cache: TokenMetricsCache,
        distributed: DistributedContext,
        hidden_states: HiddenStateCache,
    ) -> None:
        super().__init__(job, cache, distributed)
        self.hidden_states = hidden_states
        self.lm_head: LMHead | None = None

    def find_missing_states(self, windows: Iterable[TextWindow]) -> list[TextWindow]:
        """Return this process's `windows` whose hidden states are not cached."""
        return [
            window
            for window in windows
            if self.is_local(window) and not self.hidden_states.has_states(window)
        ]

    def compute_hidden_states(
        self, windows: list[TextWindow], paired_windows: list[TextWindow]
    ) -> None:
        """Score `windows` and cache their hidden states, then unload the decoder.

        The LM head stays loaded, because the KL divergence on `paired_windows` needs
        the reference's logits. Raises ReferenceModelError if the model fails.
        """
        try:
            with self:
                self.measure_windows(merge_windows(windows))
                self.distributed.all_gather(
                    partial(self.retain_lm_head, paired_windows)
                )
        except PplmeterError as error:
            raise ReferenceModelError(str(error)) from error

    def retain_lm_head(self, paired_windows: list[TextWindow]) -> None:
        if self.backend is not None or (paired_windows and self.lm_head is None):
            token_count = sum(window.scored_count for window in paired_windows)
            self.lm_head = self.load_model(token_count).detach_lm_head()

    def start_run(self, windows: list[TextWindow], token_count: int) -> Backend:
        self.lm_head = None
        row_bytes = self.load_model(token_count).lm_head.hidden_state_bytes
        row_count = sum(window.scored_count for window in windows)
        self.hidden_states.check_disk_space(row_count * row_bytes)
        return super().start_run(windows, token_count)

    def save_batch(self, measurement: Measurement, output: BatchOutput) -> None:
        self.hidden_states.save_states(measurement.windows, output.get_hidden_states())
        super().save_batch(measurement, output)


class CandidateRunner(Runner):
    """Runs a candidate that has the tokens of `reference`, to be judged by `gates`."""

    def __init__(
        self,
        job: EvaluationJob,
        cache: TokenMetricsCache,
        reference: ReferenceRunner,
        gates: Gates,
        tokenizer_ratio: float | None,
    ) -> None:
        super().__init__(job, cache, reference.distributed)
        self.reference, self.gates = reference, gates
        self.tokenizer_ratio = tokenizer_ratio
        self.width_ratio = 1.0  # the last interval's width over the target width

    def measure_samples(self, samples: list[WindowSample]) -> None:
        """Run the reference first, where its metrics or hidden states are missing."""
        reference, windows = self.reference, collect_windows(samples)
        uncached = self.find_uncached(windows)
        missing = reference.find_uncached(windows)
        missing += reference.find_missing_states(uncached)
        if missing:
            self.unload_model()
            upcoming = self.find_uncached(self.predict_windows(samples))
            missing += reference.find_missing_states(upcoming)
        reference.compute_hidden_states(missing, uncached)
        self.measure_windows(uncached)

    def predict_windows(self, samples: list[WindowSample]) -> list[TextWindow]:
        """Estimate the windows that `samples` will grow to, to avoid reloading."""
        if self.width_ratio == 1:
            return []
        windows = []
        for sample in samples:
            total, size = len(sample.plan), len(sample.windows)
            required = size * self.width_ratio**2 / GROWTH_FACTOR
            required = min(1.2 * required / (1 + required / total), 4 * size)
            size = next((n for n in iter_sample_sizes(total) if n >= required), total)
            windows += sample.plan.draw_windows(size)
        return merge_windows(windows)

    def get_comparison(self, sample: WindowSample) -> Comparison:
        """Compare the cached metrics of `sample`, and judge them by the gates."""
        comparison = compare_by_token(
            self.reference.get_result(sample), self.get_result(sample), sample
        )
        comparison = replace(comparison, tokenizer_ratio=self.tokenizer_ratio)
        return apply_gates(comparison, self.gates)

    def is_sample_sufficient(self, sample: WindowSample) -> bool:
        """Return whether `sample` gives a precise ratio and decides the gates."""
        losses, reference_losses = (
            runner.cache.get_measurement(sample.windows).metrics["loss"]
            for runner in (self, self.reference)
        )
        loss_deltas = compute_loss_deltas(losses, reference_losses)
        is_decided = not self.gates.limits or are_gates_decided(
            self.gates, self.get_comparison(sample)
        )
        lower, upper = sample.compute_interval(loss_deltas) or (0.0, 0.0)
        target_width = 2 * (self.job.options.precision or 1.0)
        self.width_ratio = max(
            (upper - lower) / target_width, 1.01 if is_decided else 2.0
        )
        return is_decided and sample.is_precise(loss_deltas)

    def get_reference_output(
        self, backend: Backend, windows: list[TextWindow]
    ) -> ReferenceOutput | None:
        lm_head = self.reference.lm_head
        assert lm_head is not None  # measure_samples() has retained it
        if lm_head.vocabulary_size != backend.lm_head.vocabulary_size:
            return None
        states = self.reference.hidden_states.load_states(windows)
        return ReferenceOutput(lm_head, states)
