# pplmeter/core/tiles.py is tangled from docs/ (checksum b221958b81ae)
# Edit the chapters and run `make tangle`, or edit here and `make untangle`.

# 20-memory.md: tiles-header
"""Losses and KL divergence from logits that are materialized one tile at a time."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pplmeter.core.distributions import (
    Array,
    compute_kl_divergence,
    compute_log_probabilities,
    compute_top1_agreement,
    logsumexp,
)


# 20-memory.md: tiled-logits
def exponentiate_and_sum(tile: Tensor, sums: Tensor) -> None:
    """Exponentiate `tile` in place, and write its row sums to `exp_sums`, (rows, 1)."""
    if tile.is_cpu:  # on some CPUs, exp takes three times as long as exp2
        tile.mul_(1 / math.log(2)).exp2_()
    else:
        tile.exp_()
    torch.sum(tile, 1, keepdim=True, out=sums)


class TiledLogits(NamedTuple):
    """Logits of shape (rows, vocabulary_size), computed `tile_width` ids at a time."""

    tiles: Iterator[Tensor]  # each is newly allocated, and may be overwritten
    vocabulary_size: int
    tile_width: int
    dtype: torch.dtype
    exponentiate_and_sum: Callable[[Tensor, Tensor], None] = exponentiate_and_sum


# 20-memory.md: tile-statistics
class TileStatistics:
    """What the log-softmax needs from each row of each tile."""

    def __init__(self, logits: TiledLogits, targets: Tensor) -> None:
        """Allocate one buffer: many small tensors would fragment the heap."""
        tile_count = math.ceil(logits.vocabulary_size / logits.tile_width)
        shape = (5, tile_count, len(targets), 1)
        self.buffer = targets.new_zeros(shape, dtype=logits.dtype)
        self.maxima, self.exp_sums, self.target_logits = self.buffer[:3]
        self.argmax, self.weighted_differences = self.buffer[3:]
        self.tile_indices = targets[:, None] // logits.tile_width
        self.column_indices = targets[:, None] % logits.tile_width
        self.exponentiate_and_sum = logits.exponentiate_and_sum

    def shift_tile(self, index: int, tile: Tensor) -> None:
        """Record the target logits and maxima of tile `index`. Subtract the maxima."""
        column_indices = self.column_indices.clamp(max=tile.shape[1] - 1)
        torch.gather(tile, 1, column_indices, out=self.target_logits[index])
        maxima = torch.amax(tile, 1, keepdim=True, out=self.maxima[index])
        tile.sub_(maxima.clamp_(min=torch.finfo(tile.dtype).min))

    def exponentiate_tile(self, index: int, tile: Tensor) -> Tensor:
        """Exponentiate the shifted tile `index` in place, and record its row sums."""
        self.exponentiate_and_sum(tile, self.exp_sums[index])
        return tile

    def to_numpy(self) -> Array:
        """Return the five statistics in float64, of shape (5, rows, tile_count)."""
        self.target_logits.copy_(self.target_logits.gather(0, self.tile_indices[None]))
        return self.buffer[..., 0].transpose(1, 2).cpu().double().numpy()


# 20-memory.md: tiled-losses
@np.errstate(all="ignore")
def compute_tiled_losses(logits: TiledLogits, targets: Tensor) -> Array:
    """Return -log p(target) for each row of `logits`; `targets` has shape (rows,)."""
    statistics = TileStatistics(logits, targets)
    for index, tile in enumerate(logits.tiles):
        statistics.shift_tile(index, tile)
        statistics.exponentiate_tile(index, tile)
    maxima, exp_sums, target_logits, *_ = statistics.to_numpy()
    return np.asarray(logsumexp(maxima + np.log(exp_sums)) - target_logits[:, 0])


# 20-memory.md: compare-tiles
def compute_argmax(tile: Tensor) -> Tensor:
    """Return each row's argmax, of shape (rows, 1). On a CPU, NumPy's is far faster."""
    if tile.is_cpu:
        return torch.from_numpy(tile.numpy().argmax(1))[:, None]
    return tile.argmax(1)[:, None]


def collect_paired_statistics(
    p_logits: TiledLogits, q_logits: TiledLogits, targets: Tensor
) -> tuple[Array, Array]:
    """Return the statistics of `p_logits` and `q_logits`, as to_numpy() does."""
    p, q = TileStatistics(p_logits, targets), TileStatistics(q_logits, targets)
    tile_pairs = zip(p_logits.tiles, q_logits.tiles, strict=True)
    for index, (p_tile, q_tile) in enumerate(tile_pairs):
        for statistics, tile in (p, p_tile), (q, q_tile):
            statistics.argmax[index] = compute_argmax(tile)
            statistics.shift_tile(index, tile)
        differences = p_tile - q_tile
        q.exponentiate_tile(index, q_tile)
        differences.mul_(p.exponentiate_tile(index, p_tile))  # NaN where p is 0
        torch.nansum(differences, 1, keepdim=True, out=p.weighted_differences[index])
    return p.to_numpy(), q.to_numpy()


# 20-memory.md: tiled-comparison
@np.errstate(all="ignore")
def compare_tiled_logits(
    p: TiledLogits, q: TiledLogits, targets: Tensor
) -> dict[str, Array]:
    """Return the loss of `q` on `targets`, KL(p || q) and top-1 agreement, by row."""
    p_statistics, q_statistics = collect_paired_statistics(p, q, targets)
    p_maxima, p_sums, _, p_argmax, weighted_differences = p_statistics
    q_maxima, q_sums, target_logits, q_argmax, _ = q_statistics
    # The chain rule of KL divergence: choose a tile, and then a column in it.
    p_tiles, q_tiles = p_maxima + np.log(p_sums), q_maxima + np.log(q_sums)
    tile_kl = weighted_differences / p_sums + np.log(q_sums / p_sums)
    within_kl = np.nansum(np.exp(compute_log_probabilities(p_tiles)) * tile_kl, axis=1)
    between_kl = compute_kl_divergence(p_tiles, q_tiles)
    top_tiles = p_maxima.argmax(axis=1)
    is_same_column = (p_argmax == q_argmax)[np.arange(len(targets)), top_tiles]
    return {
        "loss": logsumexp(q_tiles) - target_logits[:, 0],
        "kl": np.clip(between_kl + within_kl, 0, 1e30),
        "agree": compute_top1_agreement(p_maxima, q_maxima) & is_same_column,
    }
