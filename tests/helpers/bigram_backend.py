"""A second backend, without a transformers model: its logits are a lookup table."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch

from helpers import tiny_models
from pplmeter.backends.base import Backend
from pplmeter.backends.lm_head import LMHead
from pplmeter.hashing import hash_buffers
from pplmeter.models.checkpoint import Checkpoint, ModelIdentity, ModelInfo

VOCABULARY_SIZE = 64  # the first ids of tiny_models.make_tokenizer()


@dataclass(frozen=True)
class BigramModel:
    logits: np.ndarray  # [previous token, next token]
    unmeasured: tuple[str, ...] = ()
    has_rebuilt_tokenizer: bool = False

    def compute_losses(self, token_ids):
        """The oracle: the loss of each of `token_ids` but the first, in float64."""
        log_probs = torch.from_numpy(self.logits).double().log_softmax(1).numpy()
        return -log_probs[token_ids[:-1], token_ids[1:]]


def make_bigram_model(seed=0, noise=0.0, **fields):
    """Return a random model. `noise` perturbs the model that `seed` selects."""
    shape = 2, VOCABULARY_SIZE, VOCABULARY_SIZE
    logits, perturbation = np.random.default_rng(seed).normal(size=shape)
    return BigramModel((logits + noise * perturbation).astype(np.float32), **fields)


@dataclass(frozen=True, kw_only=True)
class BigramCheckpoint(Checkpoint):
    backend = "bigram"
    model: BigramModel
    vocabulary_size = property(lambda self: len(self.model.logits))
    context_limit = property(lambda self: 128)

    def get_identity(self):
        return ModelIdentity(revision=self.revision, dtype="float32", device_type="cpu")


class IdentityHead(LMHead):
    def iter_logit_tiles(self, hidden_states, column_count):
        return (tile.clone() for tile in hidden_states.split(column_count, dim=1))


class BigramBackend(Backend):
    def __init__(self, model):
        self.logits = torch.from_numpy(model.logits)
        self.lm_head = IdentityHead(self.logits[0], self.logits[0], self.logits.device)
        self.model_info = ModelInfo(
            dtype="float32",
            quantization=None,
            device="cpu",
            weights_bytes=model.logits.nbytes,
            stored_bytes=model.logits.nbytes,
            bits_per_weight=32,
        )

    @classmethod
    def supports_model(cls, model):
        return isinstance(model, BigramModel)

    @classmethod
    def open_checkpoint(cls, model, tokenizer, options, reference):
        return BigramCheckpoint(
            name="bigram",
            model=model,
            tokenizer=tokenizer or tiny_models.make_tokenizer(),
            revision=hash_buffers([model.logits]),
            caveats=model.unmeasured,
            unmeasured=model.unmeasured,
            has_rebuilt_tokenizer=model.has_rebuilt_tokenizer,
        )

    @classmethod
    def load_checkpoint(cls, checkpoint, workload):
        return nullcontext(cls(checkpoint.model))

    def plan_batches(self, lengths, max_batch_size):
        return [list(range(len(lengths)))]

    def compute_hidden_states(self, inputs):
        previous = [item.token_ids[item.target_indices - 1] for item in inputs]
        return self.logits[np.concatenate(previous)]
