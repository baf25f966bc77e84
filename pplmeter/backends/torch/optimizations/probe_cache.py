"""Cache the results of probing a model, for as long as the model is unchanged.

Every optimization makes an assumption about the model, so each is first validated on a
few tokens. A failed validation keeps its reason, which ends up in the result.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pplmeter.backends.torch.errors import OptimizationUnavailableError
from pplmeter.models.custom_code import has_custom_code, has_custom_context
from pplmeter.models.transformers_checkpoint import Model

SCALAR_TYPES = (bool, int, float, str, type(None))
WeightSamples = dict[tuple[torch.dtype, torch.device], list[Tensor]]


class ProbeCache:
    """The probe results of one model. None may refer to the model itself."""

    def __init__(self, signature: object = None) -> None:
        self.signature = signature
        self.results: dict[str, Any] = {}
        self.failure_reasons: dict[str, str] = {}

    def get_or_compute[T](self, key: str, compute: Callable[[], T]) -> T:
        """Return what `compute` returned the first time for `key`.

        An OptimizationUnavailableError is cached too. Other errors may be transient.
        """
        if key in self.failure_reasons:
            raise OptimizationUnavailableError(self.failure_reasons[key])
        if key not in self.results:
            try:
                self.results[key] = compute()
            except OptimizationUnavailableError as error:
                self.failure_reasons[key] = str(error)
                raise
        result: T = self.results[key]
        return result


probe_caches: WeakKeyDictionary[nn.Module, ProbeCache] = WeakKeyDictionary()


def get_probe_cache(model: Model) -> ProbeCache:
    """Return the cache of `model`, which is empty if the model may have changed.

    No signature sees the state of custom code, so its results last for one call.
    """
    if has_custom_context(model):
        return ProbeCache()
    signature, cache = compute_signature(model), probe_caches.get(model)
    if cache is None or cache.signature != signature:
        probe_caches.pop(model, None)
        cache = ProbeCache(signature)
        if not has_custom_code(model):
            probe_caches[model] = cache
    return cache


def compute_signature(model: Model) -> object:
    """Describe what probes depend on: modules, attributes, hooks, configs and weights.

    A few values stand for each weight. That detects training, after which an LM head
    that began as zeros may reveal a cap on its logits. The values are copied together,
    so that a GPU is synchronized once.
    """
    samples: WeightSamples = defaultdict(list)
    modules = [
        (
            cls := type(module),
            cls.forward,
            cls.__call__,
            describe_value(vars(module), samples),
        )
        for module in model.modules()
    ]
    weight_values = [torch.cat(tensors).tolist() for tensors in samples.values()]
    configs = model.config, getattr(model, "generation_config", None)
    config_text = repr([vars(config) for config in configs if config is not None])
    autocast_flags = list(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    return modules, weight_values, config_text, autocast_flags


def describe_value(value: object, samples: WeightSamples) -> object:
    """Return a comparable summary of `value`. A parameter also extends `samples`."""
    if isinstance(value, SCALAR_TYPES):
        return value
    if isinstance(value, dict):  # attributes, submodules, parameters, buffers and hooks
        return {
            key: describe_value(item, samples)
            for key, item in value.items()
            if type(item) is not OrderedDict or item  # most are empty tables of hooks
        }
    if not isinstance(value, Tensor):
        return id(value)
    dtype_and_device = value.dtype, value.device
    if type(value) is nn.Parameter and value.numel() and not value.is_meta:
        last_row = value[(-1,) * (value.dim() - 1)]
        samples[dtype_and_device].append(last_row[:4] if value.dim() else value[None])
    return id(value), dtype_and_device, value.shape
