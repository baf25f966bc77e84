"""Route a model's unmasked causal attention calls to another kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from pplmeter.backends.torch.ops.tensors import is_cpu_float32

AttentionKernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]
MIN_ATTENTION_LENGTH = 32  # a shorter sequence leaves most SIMD lanes idle


def is_supported_call(
    query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> bool:
    """Return whether the kernel, which checks no bounds, can take these arguments.

    They are those of scaled_dot_product_attention, with its keywords in `options`.
    """
    tensors = query, key, value
    if not all(is_cpu_float32(tensor) and tensor.dim() == 4 for tensor in tensors):
        return False
    batch_size, head_count, length, head_dim = query.shape
    key_head_count = key.shape[1]
    return bool(
        options.get("is_causal")
        and options.get("attn_mask") is None
        and not options.get("dropout_p")
        and key.shape == (batch_size, key_head_count, length, head_dim)
        and value.shape[:3] == key.shape[:3]
        and head_count % key_head_count == 0
    )


class AttentionOverrideMode(TorchFunctionMode):
    """Sends supported calls of scaled_dot_product_attention to `kernel`."""

    def __init__(self, kernel: AttentionKernel) -> None:
        super().__init__()
        self.kernel, self.min_length, self.call_count = kernel, 0, 0

    def finish_probing(self) -> None:
        """Stop taking short sequences: the probe was taken only for validation."""
        self.min_length, self.call_count = MIN_ATTENTION_LENGTH, 0

    def get_fallbacks(self) -> dict[str, str]:
        """Return the reason for "attention", if the kernel has not been called."""
        if self.call_count:
            return {}
        return {
            "attention": "no call was causal, unmasked and at least "
            f"{MIN_ATTENTION_LENGTH} tokens long"
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3:
            query, key, value = args
            is_long = query.shape[-2] >= self.min_length
            if is_long and is_supported_call(query, key, value, options):
                self.call_count += 1
                if (scale := options.get("scale")) is None:
                    scale = query.shape[-1] ** -0.5
                return self.kernel(query, key, value, scale)
        return func(*args, **options)
