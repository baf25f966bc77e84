"""The private names of optimum-quanto that pplmeter depends on."""

from typing import Any


def unwrap_model(model: Any) -> Any:
    """Return the model inside a QuantizedModelForCausalLM, or else `model` itself."""
    return getattr(model, "__dict__", {}).get("_wrapped", model)
