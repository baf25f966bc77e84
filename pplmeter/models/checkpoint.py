"""What evaluation knows about a model, whichever backend runs it.

A large model takes minutes to load, and its small files tell almost all that a run
needs. So opening a checkpoint is one step, and loading its weights is another.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pplmeter.errors import PplmeterError

if TYPE_CHECKING:  # a record's annotation would resolve a lazy import, and load torch
    from pplmeter.models.file_fingerprint import FileFingerprint


@dataclass(frozen=True, kw_only=True)
class ModelIdentity:
    """All that determines what a model computes. Its name or path does not."""

    revision: str | None
    dtype: str
    device_type: str
    quantizer: str | None = None
    contents_sha256: str | None = None  # of a model that the caller has loaded
    runtime: str | None = None  # the build and options of an external runtime


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What is known about a model only after it is loaded."""

    dtype: str
    quantization: str | None
    device: str
    weights_bytes: int  # in memory
    stored_bytes: int | None  # as a checkpoint; format 1 did not record it
    bits_per_weight: float | None
    caveats: tuple[str, ...] = ()
    unmeasured: tuple[str, ...] = ()  # as in Checkpoint


@dataclass(frozen=True, kw_only=True)
class Checkpoint(ABC):
    """A model that has passed validation, and whose weights may not be loaded yet."""

    backend: ClassVar[str]  # the key in BACKENDS of the backend that loads it
    name: str
    tokenizer: Any
    revision: str | None = None
    has_rebuilt_tokenizer: bool = False  # from a GGUF's header
    caveats: tuple[str, ...] = ()
    # Those of the caveats that make the number another model's, so that no gate passes.
    unmeasured: tuple[str, ...] = ()
    file_fingerprints: tuple[FileFingerprint, ...] = ()

    @property
    @abstractmethod
    def vocabulary_size(self) -> int | None:
        """The number of token ids that the model predicts, if its files state it."""

    @property
    @abstractmethod
    def context_limit(self) -> int | None:
        """The stated context length, which default windows do not exceed."""

    @property
    def max_window(self) -> int | None:
        """The longest window that the caller may ask for."""
        return self.context_limit

    @property
    def is_preloaded(self) -> bool:
        """Whether the caller passed a model in memory, which a run must not free."""
        return False

    @abstractmethod
    def get_identity(self) -> ModelIdentity:
        """Return the key under which this model's results are stored."""

    def has_custom_code(self) -> bool:
        """Return whether the caller has added hooks or layers to a preloaded model."""
        return False

    def check_files_unchanged(self) -> None:
        """Raise if the files are no longer those of `revision`.

        Loaded weights may be mapped from their file, so every batch is checked.
        """
        if not all(files.is_unchanged() for files in self.file_fingerprints):
            raise PplmeterError(
                f"the files of {self.name} changed during the run; "
                "run again, on a copy if something still writes to them"
            )
