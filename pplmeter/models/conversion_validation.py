"""Prove that dequantizing a weight has read every tensor that is stored for it.

transformers counts a tensor as loaded once a conversion has collected it, even if the
conversion then ignores it. A weight without its scale is wrong, and nothing fails.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import core_model_loading

from pplmeter.errors import format_error

# A shape may be redundant. Activation scales are reported by a caveat instead.
OPTIONAL_PATTERN = re.compile(r"weight_shape|activation_scale")


class TensorAccessTracker(TorchFunctionMode):
    """Records the ids of the tensors that are passed to torch functions."""

    def __init__(self) -> None:
        super().__init__()
        self.tensor_ids: set[int] = set()

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ != "__get__":  # .shape and .dtype read no values
            self.tensor_ids.update(map(id, iter_tensors([args, kwargs])))
        return function(*args, **kwargs or {})


def iter_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in `value`, which may be nested lists, tuples and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_tensors(item)


def convert_with_validation(
    convert: Callable[..., Any], converter: Any, weight_name: str, **kwargs: Any
) -> Any:
    """Call WeightConverter.convert, and raise if it fails or ignores a tensor."""
    quantizer = kwargs.get("hf_quantizer")
    dequantize = (
        quantizer.get_load_operations().get("dequantize") if quantizer else None
    )
    inputs, tracker = {}, TensorAccessTracker()
    if type(converter.operations[0]) is dequantize:
        inputs = converter.materialize_tensors()
        converter.collected_tensors.update(inputs)
    try:
        with tracker if inputs else nullcontext():
            outputs = convert(converter, weight_name, **kwargs)
    except core_model_loading.SkipParameters as error:
        cause = format_error(error.__context__ or error)
        raise ValueError(f"transformers cannot build {weight_name}: {cause}") from error
    used_ids = tracker.tensor_ids | set(map(id, iter_tensors(outputs)))
    check_inputs_used(weight_name, inputs, used_ids)
    return outputs


def check_inputs_used(
    weight_name: str, inputs: dict[str, list[Tensor]], used_ids: set[int]
) -> None:
    """Check `inputs`, the stored tensors of `weight_name` by their key patterns."""
    unscaled_count = 0
    for pattern, tensors in inputs.items():
        if OPTIONAL_PATTERN.search(pattern):
            continue
        if any(id(tensor) not in used_ids and tensor.any() for tensor in tensors):
            raise ValueError(
                f"transformers would dequantize {weight_name} without its stored "
                f"{pattern.rpartition('.')[2].rstrip('$')}"
            )
        if "scale" in pattern:
            unscaled_count -= len(tensors)
        elif pattern.rstrip("$").endswith("weight"):
            unscaled_count += sum(tensor.itemsize == 1 for tensor in tensors)
    if unscaled_count > 0:
        raise ValueError(f"{weight_name} is stored in 8 bits, but its scale is missing")


@contextmanager
def validate_conversions() -> Iterator[None]:
    """Validate each weight conversion of from_pretrained inside the context."""
    converter_class = core_model_loading.WeightConverter
    convert = converter_class.convert
    converter_class.convert = lambda *args, **kwargs: convert_with_validation(
        convert, *args, **kwargs
    )
    try:
        yield
    finally:
        converter_class.convert = convert
