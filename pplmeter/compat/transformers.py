"""The private names of transformers that pplmeter depends on."""

from collections.abc import Callable
from typing import Any


def get_attention_implementation(config: Any) -> str | None:
    """Return the attention kernel that `config` selects: "sdpa", "eager", a Hub id."""
    implementation: str | None = config._attn_implementation
    return implementation


def reset_attention_implementation(config: Any) -> None:
    """Make `config` select the default attention kernel."""
    config._attn_implementation = None


def get_checkpoint_key_mapping(model: Any) -> dict[str, str] | None:
    """Return the patterns that rename the keys of older checkpoints of `model`."""
    return getattr(model, "_checkpoint_conversion_mapping", None)


def get_expert_gate_function(experts: Any) -> Callable[[Any], Any]:
    """Return the gating of fused `experts`, from (tokens, 2 * n) to (tokens, n)."""
    apply_gate: Callable[[Any], Any] = experts._apply_gate
    return apply_gate
