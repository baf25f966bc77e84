"""Check a loaded model against the metrics that are stored under its identity.

A hash of the weights cannot see a hook's argument, a patched forward or an attribute.
So stored metrics of a model that the caller loaded are reused only if it reproduces
them.
"""

import numpy as np

from pplmeter.data.windows import TextWindow
from pplmeter.evaluation.distributed import DistributedContext
from pplmeter.evaluation.job import EvaluationJob
from pplmeter.evaluation.runner import Runner
from pplmeter.storage.cache import TokenMetricsCache

# In nats, for any token. Another batch shape or kernel changes the rounding this much.
FLOAT32_TOLERANCE = 1e-3
# In nats, on average. Rounding in 16 bits grows from layer to layer.
HALF_TOLERANCE = 0.03


def needs_validation(job: EvaluationJob, stored: TokenMetricsCache) -> bool:
    """Return whether the identity of `job` may not determine the metrics in `stored`.

    Besides a loaded model, that holds for what release 0.2.0 stored of an adapter or
    a compressed-tensors checkpoint, since it loaded some of those wrongly.
    """
    model = job.identity.model
    quantization = stored.model_info and stored.model_info.quantization
    is_affected = "+" in (model.revision or "") or "compressed" in (quantization or "")
    return model.contents_sha256 is not None or (
        is_affected and stored.has_legacy_files
    )


def is_reproduced(
    job: EvaluationJob, stored: TokenMetricsCache, distributed: DistributedContext
) -> bool:
    """Return whether the model of `job` gives the losses in `stored`.

    A library's own code is checked on the first, the last and the longest window.
    Custom code may act on any one token, so it is checked on every window.
    """
    checkpoint, windows = job.checkpoint, stored.windows
    if not (windows and needs_validation(job, stored)):
        return True
    longest = max(windows, key=lambda window: window.stop - window.start)
    stages = [sorted({windows[0], longest, windows[-1]})]
    has_custom_code = checkpoint.has_custom_code()
    if has_custom_code:
        stages.append(windows)
    recomputed = TokenMetricsCache(None)
    recomputed.runtime_info = stored.runtime_info  # so that it takes the same kernels

    def is_stage_reproduced(stage: list[TextWindow]) -> bool:
        runner.measure_windows(runner.find_uncached(stage))
        actual, expected = (
            cache.get_measurement(stage) for cache in (recomputed, stored)
        )
        errors = np.abs(actual.metrics["loss"] - expected.metrics["loss"])
        is_half = actual.model_info and "16" in actual.model_info.dtype
        if is_half and not has_custom_code:
            return bool(errors.mean() <= HALF_TOLERANCE)
        return bool(errors.max() <= FLOAT32_TOLERANCE)

    with Runner(job, recomputed, distributed) as runner:
        return all(map(is_stage_reproduced, stages))
