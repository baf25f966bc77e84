"""Test on a few tokens what a model's config does not reliably state."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pplmeter.backends.torch.decoder import TOLERANCE, Decoder, compute_relative_error
from pplmeter.backends.torch.errors import OptimizationUnavailableError
from pplmeter.errors import PplmeterError
from pplmeter.models.introspection import get_quantization_label
from pplmeter.models.transformers_checkpoint import TransformersCheckpoint

PROBE_LENGTH = 16
HALF_TOLERANCE = 0.05  # the relative error of 16-bit states summed in another order


def make_probe(checkpoint: TransformersCheckpoint) -> Tensor:
    """Return varied token ids of shape (1, length). The text's may all be equal."""
    length = min(PROBE_LENGTH, checkpoint.context_limit or PROBE_LENGTH)
    vocabulary_size = checkpoint.vocabulary_size or len(checkpoint.tokenizer)
    return (torch.arange(length)[None] * 37 + 11) % vocabulary_size


def check_causality(decoder: Decoder, model_name: str) -> None:
    """Raise if changing the probe's second half changes the states of its first half.

    Experts and int8 kernels group tokens, which changes a low-precision type's
    rounding, so such a `decoder` gets a larger tolerance.
    """
    probe, midpoint = decoder.probe, decoder.probe.shape[1] // 2
    changed_probe, positions = probe.clone(), torch.arange(midpoint)
    changed_probe[0, midpoint:] = probe[0, 0]
    error = compute_relative_error(
        decoder.compute_hidden_states(changed_probe, positions),
        decoder.compute_hidden_states(probe, positions),
    )
    is_quantized = get_quantization_label(decoder.model) is not None
    if error > (0.3 if decoder.is_half or is_quantized else 10 * TOLERANCE):
        raise PplmeterError(
            f"{model_name} is not a causal language model: it attends to later tokens"
        )


def measure_batching_error(decoder: Decoder) -> float:
    """Return the relative error that batching causes in a sequence's hidden states.

    The sequence is padded unless `decoder` is 16-bit, as in the real batches on a CPU.
    """
    config = decoder.model.config.get_text_config(decoder=True)
    rope_parameters = str(getattr(config, "rope_parameters", ""))
    if "longrope" in rope_parameters or "dynamic" in rope_parameters:
        raise OptimizationUnavailableError(
            "the RoPE scaling depends on the longest sequence of a batch"
        )
    probe = decoder.probe[0]
    sequence = probe if decoder.is_half else probe[: len(probe) // 2]
    positions = torch.arange(len(probe) // 4, len(sequence))
    batch = pad_sequence([probe.flip(0), sequence], batch_first=True)
    return compute_relative_error(
        decoder.compute_hidden_states(batch, len(probe) + positions),
        decoder.compute_hidden_states(sequence[None], positions),
    )
