"""A GGUF's output matrix, applied to the hidden states that llama-server returns."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pplmeter.backends.lm_head import LMHead
from pplmeter.models.loaders.gguf.reader import (
    GgufFile,
    can_dequantize,
    dequantize_array,
)

# On a CPU, the rest of the matrix is dequantized again for each use. It is mapped from
# the file, whose pages the server shares.
MAX_CACHED_BYTES = 2**28


class LogitTransform(NamedTuple):
    """What follows the product with the output matrix, in this order."""

    has_bias: bool = False
    scale: float = 1.0
    soft_cap: float | None = None

    def apply(self, products: Tensor, bias: Tensor | None) -> Tensor:
        """Overwrite `products`, of shape (rows, columns); `bias` is (columns,)."""
        if self.has_bias and bias is not None:
            products.add_(bias)
        if self.scale != 1:
            products.mul_(self.scale)
        if self.soft_cap:
            products.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        return products


class GgufLMHead(LMHead):
    """Needs only `file`, so it still works after the server has stopped."""

    def __init__(self, file: GgufFile, device: torch.device) -> None:
        tensors = file.tensors_by_name
        self.matrix = tensors.get("output.weight") or tensors["token_embd.weight"]
        if not can_dequantize(self.matrix.tensor_type):
            raise ValueError(
                f"the gguf package cannot read the type of {self.matrix.name}, "
                f"{self.matrix.tensor_type.name}; try pip install -U gguf"
            )
        self.hidden_size, vocabulary_size = map(int, self.matrix.shape)
        super().__init__(
            torch.empty(self.hidden_size, dtype=torch.float32),
            torch.empty(vocabulary_size, dtype=torch.float32),
            device,
        )
        self.transform = LogitTransform()  # until fit_logit_transform() has run
        self.bias: Tensor | None = None
        if bias := tensors.get("output.bias"):
            values = dequantize_array(bias.data, bias.tensor_type)
            self.bias = torch.from_numpy(values).to(device)
        row_count = vocabulary_size
        if device.type == "cpu":
            row_count = min(row_count, MAX_CACHED_BYTES // self.hidden_state_bytes)
        shape = row_count, self.hidden_size
        self.cached_rows = torch.empty(shape, dtype=torch.float32, device=device)
        for start in range(0, row_count, self.tile_columns):
            ids = slice(start, min(start + self.tile_columns, row_count))
            self.cached_rows[ids] = self.dequantize_rows(ids)

    def dequantize_rows(self, ids: slice | list[int]) -> Tensor:
        """Return the matrix's rows `ids` on the CPU, of shape (ids, hidden_size)."""
        rows = dequantize_array(self.matrix.data[ids], self.matrix.tensor_type)
        return torch.from_numpy(rows)

    def iter_product_tiles(
        self, hidden_states: Tensor, column_count: int
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield each range of `column_count` ids, and its untransformed logits.

        `hidden_states` has shape (rows, hidden_size), and a tile (rows, ids).
        """
        hidden_states = hidden_states.to(self.device)
        for start in range(0, self.vocabulary_size, column_count):
            ids = slice(start, min(start + column_count, self.vocabulary_size))
            is_cached = ids.stop <= len(self.cached_rows)
            rows = self.cached_rows[ids] if is_cached else self.dequantize_rows(ids)
            with torch.autocast(self.device.type, enabled=False):
                products = hidden_states @ rows.T
            yield ids, products

    def iter_logit_tiles(
        self, hidden_states: Tensor, column_count: int
    ) -> Iterator[Tensor]:
        for ids, products in self.iter_product_tiles(hidden_states, column_count):
            bias = None if self.bias is None else self.bias[ids]
            yield self.transform.apply(products, bias)
