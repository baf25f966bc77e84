"""torch.ao still has the private name that pplmeter.compat.torch_ao reads."""

from torch import nn
from torch.ao.nn import quantized

from pplmeter.compat.torch_ao import has_packed_params


def test_only_a_quantized_layer_has_packed_params():
    assert has_packed_params(quantized.dynamic.Linear(8, 8))
    assert not has_packed_params(nn.Linear(8, 8))
