"""bitsandbytes still has the attributes that pplmeter.compat.bitsandbytes reads."""

import inspect

import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt

from pplmeter.compat import bitsandbytes


def test_linear_4bit_has_the_cpu_repacking_flag():
    assert "packing_format_for_cpu" in inspect.getsource(Linear4bit.forward)
    assert bitsandbytes.CPU_REPACKING_FLAG in vars(Linear4bit(8, 8))


def test_4bit_layer_exposes_its_scales_and_compute_dtype():
    layer = Linear4bit(64, 2, compute_dtype=torch.float16).to("cpu")
    absmax = bitsandbytes.get_quant_state(layer.weight).absmax
    scales = bitsandbytes.get_scales(layer, layer.weight)
    assert any(tensor is absmax for tensor in scales)
    assert bitsandbytes.get_compute_dtypes(layer) == [torch.float16]
    assert bitsandbytes.get_compute_dtypes(torch.nn.Linear(8, 8)) == []


def test_int8_scales_are_found_before_and_after_a_forward_pass():
    layer = Linear8bitLt(8, 3, has_fp16_weights=False).to("cpu")
    for _ in range(2):
        (scales,) = bitsandbytes.get_scales(layer, layer.weight)
        assert scales.shape == (3,)
        layer(torch.ones(1, 8))
