"""The private names of Numba that pplmeter depends on."""

from collections.abc import Callable
from typing import Any

from numba.core.caching import FunctionCache


def clear_disk_cache(function: Callable[..., Any]) -> None:
    """Empty the index of the Python `function`'s cache, without reading it."""
    FunctionCache(function).flush()
