"""From hidden states to per-token metrics, one tile of logits at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from pplmeter.core.distributions import Array
from pplmeter.core.tiles import (
    TiledLogits,
    compare_tiled_logits,
    compute_tiled_losses,
    exponentiate_and_sum,
)

CPU_TILE_SHAPE = 512, 3072  # rows and columns that fit in a CPU's last-level cache
GPU_TILE_SHAPE = 1024, 32768  # each kernel launch costs time, so tiles are large


class LMHead(ABC):
    """A model's output layer, including any scaling or capping of its logits."""

    def __init__(
        self, hidden_state: Tensor, logits: Tensor, device: torch.device
    ) -> None:
        """Take the sizes and dtypes from an example.

        Args:
            hidden_state: One input of the head, of shape (hidden_size,).
            logits: Its output, of shape (vocabulary_size,).
            device: The device that computes the logits.
        """
        self.vocabulary_size, self.device = len(logits), device
        self.hidden_state_dtype = hidden_state.dtype
        self.hidden_state_bytes = hidden_state.nbytes
        self.tile_dtype = torch.promote_types(logits.dtype, torch.float32)
        tile_shape = CPU_TILE_SHAPE if device.type == "cpu" else GPU_TILE_SHAPE
        self.tile_rows, self.tile_columns = tile_shape
        self.exponentiate_and_sum: Callable[[Tensor, Tensor], None] = (
            exponentiate_and_sum
        )

    @abstractmethod
    def iter_logit_tiles(
        self, hidden_states: Tensor, column_count: int
    ) -> Iterator[Tensor]:
        """Yield the logits of `hidden_states`, of shape (rows, hidden_size).

        Each tile is a new tensor of `tile_dtype` and shape (rows, `column_count`),
        except that the last may be narrower.
        """

    def eval_context(self) -> AbstractContextManager[object]:
        """Return the context in which the head runs after its backend is unloaded."""
        return nullcontext()

    def compute_losses(self, hidden_states: Tensor, targets: Array) -> Array:
        """Return the loss in nats of each target, of shape (scored_tokens,).

        Args:
            hidden_states: Shape (scored_tokens, hidden_size).
            targets: Token ids, int64 of shape (scored_tokens,).
        """
        target_ids = torch.from_numpy(targets).to(self.device)
        losses = [
            compute_tiled_losses(self.get_tiled_logits(states, self), ids)
            for states, ids in split_rows(self.tile_rows, hidden_states, target_ids)
        ]
        return np.concatenate(losses)

    def compare_logits(
        self,
        hidden_states: Tensor,
        targets: Array,
        reference_head: LMHead,
        reference_bytes: Array,
    ) -> dict[str, Array]:
        """Return "loss", "kl" and "agree", each of shape (scored_tokens,).

        Args:
            hidden_states, targets: As in compute_losses().
            reference_head: The reference's head, with the same vocabulary.
            reference_bytes: The reference's hidden states, from to_byte_rows().
        """
        reference_states = torch.from_numpy(reference_bytes).view(
            reference_head.hidden_state_dtype
        )
        blocks = split_rows(
            min(self.tile_rows, reference_head.tile_rows),
            reference_states.to(reference_head.device),
            hidden_states,
            torch.from_numpy(targets).to(self.device),
        )
        with reference_head.eval_context():
            parts = [
                compare_tiled_logits(
                    reference_head.get_tiled_logits(reference_block, self),
                    self.get_tiled_logits(candidate_block, self),
                    target_ids,
                )
                for reference_block, candidate_block, target_ids in blocks
            ]
        return {
            name: np.concatenate([part[name] for part in parts]) for name in parts[0]
        }

    def get_tiled_logits(self, hidden_states: Tensor, layout: LMHead) -> TiledLogits:
        """Return the logits of `hidden_states` with the tile width and device of
        the head `layout`, so that two heads' tiles line up."""
        tiles = self.iter_logit_tiles(hidden_states, layout.tile_columns)
        return TiledLogits(
            (tile.to(layout.device) for tile in tiles),
            self.vocabulary_size,
            layout.tile_columns,
            self.tile_dtype,
            self.exponentiate_and_sum,
        )


def split_rows(max_rows: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split `tensors` alike into even blocks of at most `max_rows` rows."""
    block_count = -(-len(tensors[0]) // max_rows)
    return zip(*(tensor.tensor_split(block_count) for tensor in tensors), strict=True)


def to_byte_rows(hidden_states: Tensor) -> Array:
    """Return each row of `hidden_states` as bytes, since NumPy has no bfloat16."""
    return hidden_states.cpu().contiguous().view(torch.uint8).numpy()
