"""Run a transformers model in this process, with every valid optimization."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pplmeter.backends.base import Backend, Fallback, RuntimeInfo, Workload
from pplmeter.backends.torch.decoder import Decoder, uses_half_precision
from pplmeter.backends.torch.lm_head import TorchLMHead
from pplmeter.backends.torch.model_split import (
    ModelSplit,
    ProbeOutput,
    SplitModel,
    UnsplitModel,
    find_split_point,
    run_forward,
)
from pplmeter.backends.torch.optimizations import probes
from pplmeter.backends.torch.optimizations.probe_cache import get_probe_cache
from pplmeter.backends.torch.optimizations.registry import RunSize
from pplmeter.backends.torch.optimizations.selector import OptimizationSelector
from pplmeter.data.windows import WindowInput
from pplmeter.errors import wrap_errors
from pplmeter.models.checkpoint import Checkpoint
from pplmeter.models.loading import open_model
from pplmeter.models.patching import eval_context
from pplmeter.models.transformers_checkpoint import (
    LoadedModel,
    Model,
    TransformersCheckpoint,
)
from pplmeter.options import Options

MIN_TOKENS_TO_COMPILE = 2048  # a shorter run ends before Numba would be loaded
MIN_TOKENS_TO_PROBE = 512  # a shorter run ends before the optimizations are validated
CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 1024, 8192  # unless `batch_size` is given


class TorchBackend(Backend):
    """A model that has been probed and patched."""

    lm_head: TorchLMHead

    def __init__(
        self, checkpoint: TransformersCheckpoint, workload: Workload, stack: ExitStack
    ) -> None:
        """Load `checkpoint`, and patch it for `workload`, until `stack` closes."""
        loaded_model = load_model(checkpoint, stack)
        model = loaded_model.model
        stack.enter_context(eval_context(model))
        probe_cache = get_probe_cache(model)
        get_or_compute = probe_cache.get_or_compute
        self.selector = OptimizationSelector(probe_cache, workload.resumed_run)
        self.window, self.is_preloaded = workload.window, checkpoint.is_preloaded
        device = "cpu" if model.device.type == "meta" else model.device  # offloaded
        probe = probes.make_probe(checkpoint).to(device)
        model_split, probe_output = split_model(model, probe, self.selector)
        is_half = get_or_compute("is_half", partial(uses_half_precision, model))
        self.decoder = Decoder(model_split, probe, is_half)
        get_or_compute(
            "causality", partial(probes.check_causality, self.decoder, checkpoint.name)
        )
        token_count = workload.token_count
        run_size = RunSize(
            token_count,
            max_length=min(workload.window, token_count),
            # A preloaded model's probe results are reused by later calls.
            is_worth_probing=token_count >= MIN_TOKENS_TO_PROBE or self.is_preloaded,
            is_worth_compiling=token_count > MIN_TOKENS_TO_COMPILE,
        )
        self.lm_head = self.selector.select_lm_head(
            TorchLMHead(model_split, probe_output), self.decoder, run_size
        )
        self.selector.patch_decoder(self.decoder, run_size, stack)
        self.model_info = get_or_compute(
            "model_info", partial(checkpoint.get_model_info, loaded_model)
        )

    @classmethod
    def supports_model(cls, model: Any) -> bool:
        return True

    @classmethod
    def open_checkpoint(
        cls, model: Any, tokenizer: Any, options: Options, reference: Checkpoint | None
    ) -> Checkpoint:
        if not isinstance(reference, TransformersCheckpoint):
            reference = None  # it cannot be the base of an adapter
        return open_model(model, tokenizer, options, reference)

    @classmethod
    @contextmanager
    def load_checkpoint(
        cls, checkpoint: TransformersCheckpoint, workload: Workload
    ) -> Iterator[Self]:
        """A preloaded model is restored on exit. Other threads wait until then."""
        with ExitStack() as stack:
            with wrap_errors(f"{checkpoint.name} cannot run"):
                backend = cls(checkpoint, workload, stack)
            try:
                yield backend
            finally:
                del backend  # so that closing the stack frees the weights

    def plan_batches(
        self, lengths: Sequence[int], max_batch_size: int | None
    ) -> list[list[int]]:
        """Batch windows of similar length, so that there is little padding.

        An unbatched short window spends more time reading weights than computing.
        """
        is_cpu = self.decoder.probe.is_cpu
        token_budget = CPU_BATCH_TOKENS if is_cpu else GPU_BATCH_TOKENS
        # In 16 bits, even padding that no token attends to can change the rounding.
        min_length_ratio = 1 if self.decoder.is_half and is_cpu else 0.75
        batches: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            max_length = lengths[batches[-1][0]] if batches else 0
            capacity = max_length and (max_batch_size or token_budget // max_length)
            is_similar = lengths[index] >= min_length_ratio * max_length
            if batches and len(batches[-1]) < capacity and is_similar:
                batches[-1].append(index)
            else:
                batches.append([index])
        if len(batches) == len(lengths) or self.selector.allows_batching(
            self.decoder, bool(max_batch_size)
        ):
            return batches
        return [[index] for batch in batches for index in batch]

    def compute_hidden_states(self, inputs: Sequence[WindowInput]) -> Tensor:
        """Padding goes on the right, which a causal model cannot see without a mask.

        Targets are selected by position, so a real EOS is never taken for padding.
        """
        rows = [torch.from_numpy(item.token_ids[: self.window]) for item in inputs]
        token_ids = pad_sequence(rows, batch_first=True)
        positions = [
            row_index * token_ids.shape[1] + item.target_indices - 1
            for row_index, item in enumerate(inputs)
        ]
        hidden_states = self.decoder.compute_hidden_states(
            token_ids, torch.from_numpy(np.concatenate(positions))
        )
        if hidden_states.is_cuda:
            torch.cuda.synchronize(hidden_states.device)
        return hidden_states

    def get_runtime_info(self) -> RuntimeInfo:
        uncalled = {
            name: Fallback(reason)
            for mode in self.decoder.modes
            for name, reason in mode.get_fallbacks().items()
        }
        return RuntimeInfo(
            optimizations=tuple(
                name for name in self.selector.applied if name not in uncalled
            ),
            fallbacks=self.selector.fallbacks | uncalled,
        )

    def detach_lm_head(self) -> TorchLMHead:
        return self.lm_head if self.is_preloaded else self.lm_head.free_decoder()


def load_model(checkpoint: TransformersCheckpoint, stack: ExitStack) -> LoadedModel:
    """Load `checkpoint` until `stack` closes, which frees all but a preloaded model."""
    owned_models: WeakSet[Model] = WeakSet()

    def collect_cycles() -> None:
        if owned_models:  # a collection is slow, and most models are already freed
            gc.collect()

    stack.callback(collect_cycles)
    loaded_model = stack.enter_context(checkpoint.load_model())
    if not checkpoint.is_preloaded:
        owned_models.add(loaded_model.model)
    return loaded_model


def split_model(
    model: Model, probe: Tensor, selector: OptimizationSelector
) -> tuple[ModelSplit, ProbeOutput]:
    """Split `model` before its LM head if the token ids `probe` show that it can be."""
    get_or_compute = selector.probe_cache.get_or_compute
    get_split_point = partial(
        get_or_compute, "split", partial(find_split_point, model, probe)
    )
    if selector.try_optimization("split", get_split_point):
        split_point = get_split_point()
        return SplitModel(model, split_point), split_point.probe_output
    logits = get_or_compute("logits", lambda: run_forward(model, probe)[0])
    return UnsplitModel(model), ProbeOutput(logits, logits)
