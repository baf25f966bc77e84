"""A transformers model's LM head, evaluated one tile of logits at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from pplmeter.backends.lm_head import LMHead
from pplmeter.backends.torch.errors import OptimizationUnavailableError
from pplmeter.backends.torch.model_split import (
    ModelSplit,
    ProbeOutput,
    SplitModel,
    are_logits_close,
)
from pplmeter.backends.torch.ops.linear import (
    LinearFactory,
    LinearFunction,
    make_compiled_linear,
)
from pplmeter.backends.torch.ops.tensors import is_dense_tensor
from pplmeter.models.patching import eval_context
lazy from pplmeter.backends.torch.ops.cpu import pointwise


def detect_postprocessing(model_split: ModelSplit, probe_output: ProbeOutput) -> bool:
    """Return whether the model scales or caps each logit after its LM head.

    Raises OptimizationUnavailableError if the head is not linear or the postprocessing
    is not elementwise, since the logits then cannot be computed tile by tile.
    """
    if not isinstance(model_split, SplitModel):
        raise OptimizationUnavailableError("the model is not split at its LM head")
    head, postprocess = model_split.head, model_split.postprocess_logits
    if type(head) is not nn.Linear or not is_dense_tensor(head.weight):
        raise OptimizationUnavailableError(
            "the LM head is not an nn.Linear with a dense weight in memory"
        )
    # A soft cap barely changes small logits, so very large ones are tested too.
    gain = 1000 / max(probe_output.logits.max().abs().item(), 1)
    states = probe_output.hidden_states[-2:].to(head.weight.device)
    states = torch.cat([states, states * gain])
    expected = model_split.compute_logits(states)
    raw_logits = nn.functional.linear(states, head.weight, head.bias)
    if torch.equal(expected, raw_logits.to(expected)):
        return False
    if not torch.equal(expected, postprocess(states, raw_logits.clone())):
        raise OptimizationUnavailableError(
            "the LM head computes more than one matrix product"
        )
    # Full width first: on a GPU, an index beyond a narrow tile aborts the process.
    rolled = postprocess(states, raw_logits.roll(1, 1))
    if not are_logits_close(rolled, expected.roll(1, 1)):
        raise OptimizationUnavailableError(
            "the postprocessing of the logits depends on the token id"
        )
    halves = [postprocess(states, half) for half in raw_logits.chunk(2, dim=1)]
    if not are_logits_close(torch.cat(halves, dim=1), expected):
        raise OptimizationUnavailableError(
            "the postprocessing of the logits needs whole rows"
        )
    return True


class TorchLMHead(LMHead):
    """Computes logits from slices of the head's weight, or by the model's forward."""

    def __init__(
        self,
        model_split: ModelSplit,
        probe_output: ProbeOutput,
        make_linear: LinearFactory | None = None,
        has_postprocessing: bool = False,
    ) -> None:
        """Wrap the head of `model_split`, whose sizes `probe_output` shows.

        Args:
            make_linear: The kernel for slices of the weight; None to call the head.
            has_postprocessing: The result of detect_postprocessing().
        """
        self.model_split, self.probe_output = model_split, probe_output
        self.make_linear, self.has_postprocessing = make_linear, has_postprocessing
        hidden_states, logits = probe_output
        device = self.layer.weight.device if make_linear else hidden_states.device
        super().__init__(hidden_states[0], logits[0], device)
        if make_linear is make_compiled_linear:  # Numba is loaded in any case
            self.exponentiate_and_sum = pointwise.exponentiate_and_sum
        elif make_linear is None:
            self.tile_rows //= 4  # the model's own head computes whole rows

    @property
    def layer(self) -> nn.Linear:
        """The model's own head, once detect_postprocessing() has found it linear."""
        assert isinstance(self.model_split, SplitModel)
        assert isinstance(self.model_split.head, nn.Linear)
        return self.model_split.head

    @cached_property
    def tile_functions(self) -> list[LinearFunction]:
        """A linear function for each `tile_columns` ids; none without `make_linear`."""
        if self.make_linear is None:
            return []
        weight, bias = self.layer.weight, self.layer.bias
        id_ranges = [
            slice(start, start + self.tile_columns)
            for start in range(0, self.vocabulary_size, self.tile_columns)
        ]
        return [
            self.make_linear(weight[ids], None if bias is None else bias[ids])
            for ids in id_ranges
        ]

    def free_decoder(self) -> TorchLMHead:
        """Irreversibly free the rest of the model. Return a head that still works."""
        self.model_split.free_decoder()
        return TorchLMHead(
            self.model_split,
            self.probe_output,
            self.make_linear,
            self.has_postprocessing,
        )

    def check_tiled_logits(self) -> None:
        """Raise OptimizationUnavailableError unless the tiles match the logits."""
        states = self.probe_output.hidden_states[-2:]
        tiled = torch.cat(list(self.iter_logit_tiles(states, self.tile_columns)), dim=1)
        if not are_logits_close(tiled, self.model_split.compute_logits(states)):
            raise OptimizationUnavailableError(
                "slices of the LM head's weight do not reproduce the logits"
            )

    def iter_logit_tiles(
        self, hidden_states: Tensor, column_count: int
    ) -> Iterator[Tensor]:
        hidden_states, model_split = hidden_states.to(self.device), self.model_split
        if self.tile_functions and column_count == self.tile_columns:
            for compute_tile in self.tile_functions:
                tile = compute_tile(hidden_states)
                if self.has_postprocessing and isinstance(model_split, SplitModel):
                    tile = model_split.postprocess_logits(hidden_states, tile)
                yield tile.to(self.tile_dtype)
        else:
            logits = model_split.compute_logits(hidden_states)
            for tile in logits.split(column_count, dim=1):
                yield tile.to(self.device, self.tile_dtype, copy=True)

    @contextmanager
    def eval_context(self) -> Iterator[None]:
        with eval_context(self.model_split.model):
            yield
