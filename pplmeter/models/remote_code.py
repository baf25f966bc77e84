"""Run code from the Hub only if `trust_remote_code` allows it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from pplmeter.errors import PplmeterError, format_option, wrap_errors
from pplmeter.hub import wrap_hub_errors
from pplmeter.models.packages import is_installed
from pplmeter.models.patching import patch_attr


@contextmanager
def wrap_open_errors(name: str) -> Iterator[None]:
    """Raise any failure to read the config or tokenizer `name` as a PplmeterError."""
    with wrap_errors(f"cannot open {name}"), wrap_hub_errors(name):
        try:
            yield
        except ValueError as error:
            is_consent_error = "trust_remote_code" in str(error)
            if isinstance(error, PplmeterError) or not is_consent_error:
                raise
            raise PplmeterError(
                f"{name} contains custom code; review it, then pass "
                f"{format_option('trust_remote_code', True)}"
            ) from None


def import_bitsandbytes() -> None:
    """Import bitsandbytes without the Hub kernel that it downloads on some CPUs."""
    packages = "bitsandbytes", "kernels"
    if "bitsandbytes" not in sys.modules and all(map(is_installed, packages)):
        with patch_attr(import_module("kernels"), "get_kernel", None):
            import_module("bitsandbytes")
