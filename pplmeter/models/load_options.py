"""The arguments that every loader receives."""

from dataclasses import dataclass
from typing import Any

from pplmeter.errors import PplmeterError
from pplmeter.models.model_spec import QUANTIZERS
from pplmeter.models.transformers_checkpoint import TransformersCheckpoint


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """How to load a model that was passed by name, whatever its format."""

    name: str  # as the caller wrote it
    tokenizer: Any  # None selects the checkpoint's
    dtype: str
    device: str
    suffix: str | None  # as in ModelSpec
    gguf: str | None  # as in ModelSpec
    trust_remote_code: bool
    reference: TransformersCheckpoint | None  # the model that it is compared with

    def check_no_quantizer(self) -> None:
        """Reject a quantizer suffix, for a checkpoint that is already quantized."""
        if self.suffix in QUANTIZERS:
            raise PplmeterError(
                f"{self.name} is quantised already; remove the suffix :{self.suffix}"
            )
