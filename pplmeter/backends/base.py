"""The interface between evaluation and a runtime.

A backend subclasses Checkpoint, Backend and LMHead, and has an entry in registry.py.
It computes hidden states and tiles of logits. The per-token metrics are derived from
those here, in the same way for every backend.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
lazy from torch import Tensor

from pplmeter.core.distributions import Array
from pplmeter.data.windows import WindowInput
from pplmeter.models.checkpoint import Checkpoint, ModelInfo
from pplmeter.options import Options
lazy from pplmeter.backends.lm_head import to_byte_rows

if TYPE_CHECKING:  # a record's annotation would resolve a lazy import, and load torch
    from pplmeter.backends.lm_head import LMHead

# "loss", and in a comparison "kl" and "agree": float32 of shape (scored_tokens,).
TokenMetrics = dict[str, Array]


class Fallback(NamedTuple):
    """Why an optimization was not applied."""

    reason: str
    is_slower: bool = False  # it lost a benchmark, which a resumed run does not repeat


@dataclass(frozen=True, kw_only=True)
class RuntimeInfo:
    """How a model was run."""

    optimizations: tuple[str, ...] = ()
    fallbacks: Mapping[str, Fallback] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)  # by package


class Workload(NamedTuple):
    """What a run will ask of a backend, so that it can choose its optimizations."""

    token_count: int  # an estimate of the sum of the windows' lengths
    window: int
    resumed_run: RuntimeInfo | None = None  # whose kernels are to be used again


class ReferenceOutput(NamedTuple):
    """What reproduces the reference's logits for the scored tokens of a batch."""

    lm_head: LMHead
    hidden_states: Array  # uint8, (scored_tokens, lm_head.hidden_state_bytes)


class BatchOutput(NamedTuple):
    metrics: TokenMetrics
    seconds: float
    get_hidden_states: Callable[[], Array]  # as in ReferenceOutput; copies from a GPU


class Backend(ABC):
    """A loaded model: windows of token ids in, hidden states and metrics out."""

    lm_head: LMHead
    model_info: ModelInfo

    @classmethod
    @abstractmethod
    def supports_model(cls, model: Any) -> bool:
        """Return whether this backend runs `model`, a name or an object."""

    @classmethod
    @abstractmethod
    def open_checkpoint(
        cls, model: Any, tokenizer: Any, options: Options, reference: Checkpoint | None
    ) -> Checkpoint:
        """Validate `model` without loading its weights.

        Args:
            model: A name or an object, as the caller gave it.
            tokenizer: The caller's tokenizer or its name; None for the model's own.
            options: The options of the run.
            reference: The checkpoint that `model` is compared with, if any.
        """

    @classmethod
    @abstractmethod
    def load_checkpoint(
        cls, checkpoint: Any, workload: Workload
    ) -> AbstractContextManager[Self]:
        """Load a `checkpoint` from open_checkpoint() for `workload`; unload on exit."""

    @abstractmethod
    def compute_hidden_states(self, inputs: Sequence[WindowInput]) -> Tensor:
        """Return the LM head's input for each target of `inputs`, in order.

        The shape is (scored_tokens, hidden_size). The device has finished computing
        when this returns, so that the time is attributed correctly.
        """

    def plan_batches(
        self, lengths: Sequence[int], max_batch_size: int | None
    ) -> list[list[int]]:
        """Group the indices of windows with these `lengths` into batches.

        A `max_batch_size` of None leaves the size to the backend.
        """
        return [[index] for index in range(len(lengths))]

    def get_runtime_info(self) -> RuntimeInfo:
        """Return the optimizations so far, and versions of non-Python components."""
        return RuntimeInfo()

    def detach_lm_head(self) -> LMHead:
        """Return an LM head that works after unloading. No batch may follow."""
        return self.lm_head

    def score_batch(
        self, inputs: Sequence[WindowInput], reference: ReferenceOutput | None = None
    ) -> BatchOutput:
        """Return the loss of each target of `inputs`.

        With a `reference`, the metrics also hold the KL divergence from it and the
        top-1 agreement with it.
        """
        start_time = time.perf_counter()
        hidden_states = self.compute_hidden_states(inputs)
        decoder_seconds = time.perf_counter() - start_time
        targets = np.concatenate([window.targets for window in inputs])
        if reference is None:
            metrics = {"loss": self.lm_head.compute_losses(hidden_states, targets)}
        else:
            metrics = self.lm_head.compare_logits(hidden_states, targets, *reference)
        head_seconds = time.perf_counter() - start_time - decoder_seconds
        return BatchOutput(
            {name: values.astype(np.float32) for name, values in metrics.items()},
            # In a comparison, half of the heads' time is the reference's.
            decoder_seconds + head_seconds / (1 if reference is None else 2),
            partial(to_byte_rows, hidden_states),
        )
