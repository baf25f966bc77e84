"""Why an optimization is not applied. None of these errors reaches the caller."""

from pplmeter.errors import format_error


class OptimizationUnavailableError(Exception):
    """An optimization is incorrect for the model, or not worth applying."""


class SlowerKernelError(OptimizationUnavailableError):
    """A kernel lost its benchmark on this machine."""


def format_fallback_reason(error: Exception) -> str:
    """Return the message of `error`, after its type if it is an unexpected one."""
    if isinstance(error, OptimizationUnavailableError):
        return format_error(error)
    return f"{type(error).__name__}: {format_error(error)}"
