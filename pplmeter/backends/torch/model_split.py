"""Split any model just before its LM head, without knowing its architecture.

The decoder's output times the head's weight is not always the model's logits: Gemma 2
caps them, Cohere multiplies and Granite divides, and the config does not reliably say
which. So both parts are run by the model's own forward pass.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pplmeter.backends.torch.errors import OptimizationUnavailableError
from pplmeter.errors import PplmeterError
from pplmeter.models.custom_code import is_any_patched
from pplmeter.models.patching import patch_attr
from pplmeter.models.transformers_checkpoint import Model


def run_forward(model: Model, token_ids: Tensor) -> Tensor:
    """Return the logits of `model`, against which every optimization is validated.

    `token_ids` has shape (batch_size, length), and the result (batch_size, length,
    vocabulary_size). No labels are passed, since the loss of a mixture of experts may
    include its router's.
    """
    output = model(input_ids=token_ids, use_cache=False)
    logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", None)
    if not isinstance(logits, Tensor) or logits.dim() != 3:
        raise PplmeterError(f"{type(model).__name__} is not a causal language model")
    virtual_count = logits.shape[1] - token_ids.shape[1]  # prompt tuning prepends these
    if virtual_count and not (virtual_count > 0 and hasattr(model, "peft_config")):
        raise PplmeterError(
            f"{type(model).__name__} gives {logits.shape[1]} rows of logits for "
            f"{token_ids.shape[1]} tokens, so which row predicts which token is unknown"
        )
    return logits[:, virtual_count:]


def are_logits_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two (rows, vocabulary_size) tensors differ only by rounding."""
    tolerance = max(torch.finfo(expected.dtype).eps, 2e-5)
    absolute_tolerance = tolerance * expected[:, :4096].abs().median().item()
    return actual.shape == expected.shape and torch.allclose(
        actual.to(expected), expected, rtol=tolerance, atol=absolute_tolerance
    )


class ProbeOutput(NamedTuple):
    """What the model computed for the probe, a short sequence of token ids."""

    hidden_states: Tensor  # (probe_length, hidden_size)
    logits: Tensor  # (probe_length, vocabulary_size)


class UnsplitModel:
    """A model that cannot be split. Its logits serve as its hidden states."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def compute_hidden_states(self, token_ids: Tensor) -> Tensor:
        return run_forward(self.model, token_ids)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return hidden_states

    def free_decoder(self) -> None:
        self.model = nn.Identity()


class SplitPoint(NamedTuple):
    """Where the decoder ends, as observed in a forward pass over `probe`."""

    decoder_name: str  # of the submodule
    decoder_output: Any
    probe: Tensor
    probe_output: ProbeOutput


class StopForward(Exception):
    """Carries the LM head's input out of the forward pass."""


class SplitModel:
    """A model whose decoder and LM head can be run separately."""

    def __init__(self, model: Model, split_point: SplitPoint) -> None:
        self.model, self.split_point = model, split_point
        self.decoder: nn.Module = model.get_submodule(split_point.decoder_name)
        self.head: nn.Module = model.get_output_embeddings()

    def compute_hidden_states(self, token_ids: Tensor) -> Tensor:
        """Run `token_ids`, of shape (batch_size, length), until the head is called.

        Returns the head's input, of shape (batch_size, length, hidden_size).
        """

        def stop_forward(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            raise StopForward(inputs[0][:, -token_ids.shape[1] :])

        try:
            with self.head.register_forward_pre_hook(stop_forward, prepend=True):
                return run_forward(self.model, token_ids)
        except StopForward as stop:
            return torch.as_tensor(stop.args[0])

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Run the model with its decoder stubbed and `hidden_states` fed to its head.

        The shapes are (rows, hidden_size) in and (rows, vocabulary_size) out.
        """
        decoder_output = self.split_point.decoder_output
        with (
            patch_attr(self.decoder, "forward", lambda *_, **__: decoder_output),
            self.head.register_forward_pre_hook(
                lambda *_: (hidden_states[None],), prepend=True
            ),
        ):
            output = self.model(input_ids=self.split_point.probe, use_cache=False)
        return torch.as_tensor(output.logits[0])

    def postprocess_logits(self, hidden_states: Tensor, head_output: Tensor) -> Tensor:
        """Return the logits as if the head gave `head_output` for `hidden_states`."""
        with patch_attr(self.head, "forward", lambda *_: head_output[None]):
            return self.compute_logits(hidden_states)

    def free_decoder(self) -> None:
        """Irreversibly delete the decoder's submodules."""
        for name, _ in list(self.decoder.named_children()):
            delattr(self.decoder, name)
        for weight in self.model.parameters():
            weight.data = weight.data.clone()  # or it keeps the whole file mapped


ModelSplit = SplitModel | UnsplitModel


def list_enclosing_modules(model: Model, module: nn.Module) -> dict[str, nn.Module]:
    """Return by name the modules from `model` down to its submodule `module`."""
    path = next(name for name, child in model.named_modules() if child is module)
    parts = path.split(".")
    names = (".".join(parts[:depth]) for depth in range(len(parts) + 1))
    return {name: model.get_submodule(name) for name in names}


def find_split_point(model: Model, probe: Tensor) -> SplitPoint:
    """Trace a forward pass of `model` over `probe`, of shape (1, probe_length).

    The decoder is the last module to return of those that contain the embedding but
    not the LM head.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None:
        raise OptimizationUnavailableError("the model does not name its LM head")
    if is_any_patched([*list_enclosing_modules(model, head).values(), *head.modules()]):
        raise OptimizationUnavailableError(
            "a hook or patch at or around the LM head must receive whole windows"
        )
    outputs: list[tuple[str, Any]] = []
    head_inputs: list[Tensor] = []
    with ExitStack() as hooks:
        for name, module in list_enclosing_modules(model, embedding).items():
            if name and head not in module.modules():
                hooks.enter_context(
                    module.register_forward_hook(
                        lambda _, __, output, name=name: outputs.append((name, output))
                    )
                )
        hooks.enter_context(
            head.register_forward_pre_hook(
                lambda _, inputs: head_inputs.append(inputs[0]), prepend=True
            )
        )
        logits = run_forward(model, probe)[0]
    if len(head_inputs) != 1 or head_inputs[0].dim() != 3:
        raise OptimizationUnavailableError(
            "the LM head is not called once with one hidden state for each token"
        )
    hidden_states = head_inputs[0][0, -len(logits) :]
    split_point = SplitPoint(*outputs[-1], probe, ProbeOutput(hidden_states, logits))
    check_row_independence(SplitModel(model, split_point))
    return split_point


def check_row_independence(model_split: SplitModel) -> None:
    """Raise unless each row of logits depends only on its own hidden state."""
    hidden_states, expected = model_split.split_point.probe_output
    # Reversing the rows exposes any postprocessing that depends on the position.
    results = [model_split.compute_logits(hidden_states.flip(0)).flip(0)]
    head = model_split.head
    if type(head) is not nn.Linear or "forward" in vars(head):
        # A quantized head may derive one scale from all the rows of its input.
        halves = hidden_states.chunk(2)
        results.append(torch.cat(list(map(model_split.compute_logits, halves))))
    if not all(are_logits_close(actual, expected) for actual in results):
        raise OptimizationUnavailableError(
            "the decoder and the LM head, run separately, change the logits"
        )
