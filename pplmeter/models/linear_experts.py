"""Give each expert of a compressed-tensors checkpoint linear layers of its own.

transformers stacks the experts in 3-D parameters, which compressed-tensors does not
quantize. It dequantizes them while loading, without their global scales, zero points
and activation rounding. As nn.Linear layers, they load like any other quantized layer.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pplmeter.compat.transformers import get_expert_gate_function
from pplmeter.models.introspection import Model

QUANTIZED_EXPERT_KEY = re.compile(r"\.experts\.\d+\.(\w+)\.weight_(scale|packed)$")
FUSED_PARAMETER = re.compile(r"(gate_up|up|down)_proj(_bias)?")


class ProjectionNames(NamedTuple):
    """The names of an expert's layers in a checkpoint."""

    gate: str
    up: str
    down: str


PROJECTION_NAMES = (
    ProjectionNames("gate_proj", "up_proj", "down_proj"),
    ProjectionNames("w1", "w3", "w2"),
    ProjectionNames("fc1", "fc3", "fc2"),
)


class LinearExperts(nn.ModuleList):
    """Computes what the module `fused` computes, with one submodule for each expert."""

    def __init__(self, fused: Any, names: ProjectionNames) -> None:
        down_weight = fused.down_proj.mT if fused.is_transposed else fused.down_proj
        expert_count, hidden_size, intermediate_size = down_weight.shape
        input_names = [names.gate, names.up] if fused.has_gate else [names.up]
        shapes = dict.fromkeys(input_names, (hidden_size, intermediate_size))
        shapes[names.down] = intermediate_size, hidden_size
        arguments = fused.has_bias, down_weight.device, down_weight.dtype
        super().__init__(
            nn.ModuleDict(
                {name: nn.Linear(*shape, *arguments) for name, shape in shapes.items()}
            )
            for _ in range(expert_count)
        )
        self.num_experts, self.is_concatenated = expert_count, fused.is_concatenated
        self.input_names, self.output_name = input_names, names.down
        self.activate = (
            get_expert_gate_function(fused) if fused.has_gate else fused.act_fn.forward
        )

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        """Return the weighted sum of the selected experts' outputs, (tokens, hidden).

        Args:
            hidden_states: (tokens, hidden).
            top_k_index: The experts selected for each token, (tokens, top_k).
            top_k_weights: Their routing weights, (tokens, top_k).
        """
        output = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert_index in top_k_index.unique().tolist():
            expert: Any = self[expert_index]
            rows, slots = torch.where(top_k_index == expert_index)
            inputs = hidden_states[rows]
            projections = [expert[name](inputs) for name in self.input_names]
            joined = torch.stack(projections, 1 if self.is_concatenated else 2)
            values = expert[self.output_name](self.activate(joined.flatten(1)))
            output.index_add_(
                0, rows, values.float() * top_k_weights[rows, slots, None]
            )
        return output.to(hidden_states.dtype)


def find_quantized_projections(stored_keys: Iterable[str]) -> set[str]:
    """Return the names of the expert layers that `stored_keys` show as quantized."""
    matches = map(QUANTIZED_EXPERT_KEY.search, stored_keys)
    return {match[1] for match in matches if match}


def linearize_experts(model: Model, stored_keys: Iterable[str]) -> bool:
    """Replace the fused experts of `model` if `stored_keys` has quantized ones.

    Return whether any were replaced. `model` must not have its weights yet.
    """
    projections = find_quantized_projections(stored_keys)
    names = next((row for row in PROJECTION_NAMES if projections & set(row)), None)
    if names is None:
        return False
    fused_modules = [item for item in model.named_modules() if is_linearizable(item[1])]
    for path, fused in fused_modules:
        model.set_submodule(path, LinearExperts(fused, names))
    return bool(fused_modules)


def is_linearizable(module: nn.Module) -> bool:
    """Return whether `module` is transformers' fused experts, with no other weights."""
    if getattr(module, "has_post_expert_norm", True):
        return False
    return all(FUSED_PARAMETER.fullmatch(name) for name, _ in module.named_parameters())


def has_fused_experts(model: Model) -> bool:
    """Return whether `model` stacks its experts' weights in 3-D parameters."""
    parameters = model.named_parameters()
    return any("expert" in name and weight.dim() == 3 for name, weight in parameters)
