"""The private names of torch.ao.nn.quantized that pplmeter depends on."""

from torch import nn

from pplmeter.compat.torch import has_child


def has_packed_params(module: nn.Module) -> bool:
    """Return whether `module` exposes its tensors only through weight() and bias()."""
    return has_child(module, "_packed_params")
