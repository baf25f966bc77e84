"""The CPU's GEMM throughput, sampled while another function runs.

A shared host's speed can change by a third from one second to the next, so GEMMs that
are timed before or after the function do not represent it.
"""

import signal
import time
from collections.abc import Callable
from functools import partial
from statistics import fmean

import torch

from pplmeter.backends.torch.ops import linear

from .utils import Timing, time_call

ROW_COUNT, IN_FEATURES, OUT_FEATURES = 1024, 768, 3072
GFLOP_PER_GEMM = 2 * ROW_COUNT * IN_FEATURES * OUT_FEATURES / 1e9
SAMPLE_INTERVAL_SECONDS = 0.25


class GemmThroughputSampler:
    """Interrupts a function with SIGALRM to time one GEMM with each kernel."""

    def __init__(self) -> None:
        self.inputs = torch.randn(ROW_COUNT, IN_FEATURES)
        weight = torch.randn(OUT_FEATURES, IN_FEATURES)
        packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, ROW_COUNT)
        self.kernels = {
            "onednn": linear.make_onednn_linear(packed_weight, None),
            "numba": linear.make_compiled_linear(weight, None),
            "torch": linear.make_torch_linear(weight, None),
        }
        self.samples: dict[str, list[float]] = {name: [] for name in self.kernels}
        self.paused_seconds = 0.0

    def time_call[T](self, function: Callable[[], T]) -> Timing[T]:
        """Time `function`, excluding the pauses in which samples are taken."""
        previous_handler = signal.signal(signal.SIGALRM, self.take_sample)
        self.paused_seconds, start_time = 0.0, time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, SAMPLE_INTERVAL_SECONDS / 2)
        try:
            value = function()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous_handler)
        return Timing(time.perf_counter() - start_time - self.paused_seconds, value)

    def take_sample(self, *_: object) -> None:
        start_time = time.perf_counter()
        for name, kernel in self.kernels.items():
            kernel(self.inputs)  # warms the CPU caches
            seconds = time_call(partial(kernel, self.inputs)).seconds
            self.samples[name].append(GFLOP_PER_GEMM / seconds)
        self.paused_seconds += time.perf_counter() - start_time
        signal.setitimer(signal.ITIMER_REAL, SAMPLE_INTERVAL_SECONDS)

    def get_mean_gflops(self) -> dict[str, float]:
        """Return each kernel's GFLOP/s, averaged over samples evenly spaced in time."""
        return {name: fmean(samples) for name, samples in self.samples.items()}
