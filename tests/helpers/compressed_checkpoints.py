"""Write compressed-tensors checkpoints with plain torch, as an independent oracle."""

import re

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from helpers.checkpoints import load_model, update_json

FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


# Each function returns the stored tensors of `weight`, and the weight that they encode.
def quantize_fp8(weight):
    scale = weight.abs().amax(-1, keepdim=True) / 448
    values = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale}, values.float() * scale


def quantize_int8(weight):
    scale = weight.abs().amax(-1, keepdim=True) / 127.5
    values = (weight / scale).round().clamp(-128, 127)
    return {"weight": values.to(torch.int8), "weight_scale": scale}, values * scale


def quantize_nvfp4(weight):
    groups = weight.view(len(weight), -1, 16)
    global_scale = 6 * 448 / weight.abs().amax().view(1)
    scale = (global_scale * groups.abs().amax(2) / 6).to(torch.float8_e4m3fn)
    unit = scale.float().unsqueeze(2) / global_scale
    midpoints = (FP4_MAGNITUDES[1:] + FP4_MAGNITUDES[:-1]) / 2
    indices = torch.bucketize(groups.abs() / unit, midpoints)
    low, high = (indices + 8 * groups.signbit()).view(len(weight), -1, 2).unbind(2)
    tensors = {
        "weight_packed": (low + 16 * high).to(torch.uint8),
        "weight_scale": scale,
        "weight_global_scale": global_scale,
    }
    return tensors, (FP4_MAGNITUDES[indices] * unit).copysign(groups).view_as(weight)


SCHEMES = {
    "FP8_DYNAMIC": (quantize_fp8, "float-quantized"),
    "W8A8": (quantize_int8, "int-quantized"),
    "NVFP4A16": (quantize_nvfp4, "nvfp4-pack-quantized"),
}


def write_compressed_checkpoint(model, directory, scheme_name, target=r".*\.layers\."):
    """Quantize the projections whose stored names match `target`, into `directory`.

    Return the model with the dequantized weights.
    """
    quantize, storage_format = SCHEMES[scheme_name]
    model.save_pretrained(directory)
    weights, stored = load_file(directory / "model.safetensors"), {}
    pattern = rf"(?={target}).*(_proj|\.w\d)$"
    for key, weight in weights.items():
        module_name = key.removesuffix(".weight")
        if key != module_name and re.match(pattern, module_name):
            tensors, weights[key] = quantize(weight)
            stored |= {f"{module_name}.{name}": t for name, t in tensors.items()}
        else:
            stored[key] = weight
    model.save_pretrained(dequantized := directory / "dequantized")
    save_file(weights, dequantized / "model.safetensors")
    save_file(stored, directory / "model.safetensors")
    scheme = preset_name_to_scheme(scheme_name, [f"re:{pattern}"])
    config = {
        "quant_method": "compressed-tensors",
        "format": storage_format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
    }
    update_json(directory / "config.json", quantization_config=config)
    return load_model(dequantized, experts_implementation="eager")


class ActivationRoundingMode(TorchFunctionMode):
    """Rounds the input of each projection of `model` as `quantize` rounds a weight."""

    def __init__(self, model, quantize):
        super().__init__()
        self.quantize = quantize
        self.addresses = {
            weight.untyped_storage().data_ptr()
            for name, weight in model.named_parameters()
            if "_proj" in name
        }

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            if args[1].untyped_storage().data_ptr() in self.addresses:
                args = self.quantize(args[0])[1], *args[1:]
        return function(*args, **kwargs or {})
