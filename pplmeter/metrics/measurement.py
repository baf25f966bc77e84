"""Per-token metrics together with how they were obtained."""

from typing import NamedTuple

from pplmeter.backends.base import RuntimeInfo, TokenMetrics
from pplmeter.data.windows import TextWindow
from pplmeter.models.checkpoint import ModelInfo


class Measurement(NamedTuple):
    """One model's metrics for the scored tokens of `windows`, in order."""

    windows: list[TextWindow]
    metrics: TokenMetrics
    seconds: float
    model_info: ModelInfo | None  # an unfinished run of format 1 did not record it
    runtime_info: RuntimeInfo


def merge_runtime_info(earlier: RuntimeInfo, later: RuntimeInfo) -> RuntimeInfo:
    """Describe a run that began as `earlier` and was resumed as `later`.

    A package that was upgraded in between gets both versions: "5.27.1 + 5.28.0".
    """
    if earlier == later:
        return later
    versions = {}
    for package, version in {**earlier.versions, **later.versions}.items():
        joined = f"{earlier.versions.get(package, version)} + {version}"
        versions[package] = " + ".join(dict.fromkeys(joined.split(" + ")))
    applied = tuple(dict.fromkeys(earlier.optimizations + later.optimizations))
    fallbacks = {**earlier.fallbacks, **later.fallbacks}
    return RuntimeInfo(
        optimizations=applied,
        fallbacks={name: fallbacks[name] for name in fallbacks if name not in applied},
        versions=versions,
    )
