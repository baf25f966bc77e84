"""Tell a Hub outage from a missing repository, and retry while it may be brief."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx2
from huggingface_hub import HfApi
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from pplmeter.errors import PplmeterError, format_error

RETRY_DELAYS = 1, 2, 4  # seconds
TRANSIENT_STATUSES = {408, 429, *range(500, 600)}


class HubUnavailableError(PplmeterError):
    """The Hub failed to answer, so whether the repository exists is unknown."""


def describe_outage(error: BaseException | None) -> str | None:
    """Return the HTTP status or network failure that caused `error`, if any."""
    while error is not None:
        if isinstance(error, HfHubHTTPError):
            status = error.response.status_code
            return f"HTTP {status}" if status in TRANSIENT_STATUSES else None
        if isinstance(error, httpx2.TransportError):
            return format_error(error)
        error = error.__cause__
    return None


@contextmanager
def suppress_missing_file() -> Iterator[None]:
    """Suppress an exception that HTTP 404 has caused.

    A mirror omits the header by which huggingface_hub recognizes a missing file, so
    the 404 is then only the cause of a LocalEntryNotFoundError.
    """
    try:
        yield
    except EntryNotFoundError as error:
        causes = error, error.__cause__
        responses = [
            item.response for item in causes if isinstance(item, HfHubHTTPError)
        ]
        if not any(response.status_code == 404 for response in responses):
            raise


@contextmanager
def wrap_hub_errors(repo_id: str) -> Iterator[None]:
    """Raise an exception that an outage has caused as a HubUnavailableError."""
    try:
        yield
    except PplmeterError:
        raise
    except Exception as error:
        if (outage := describe_outage(error)) is None:
            raise
        raise HubUnavailableError(
            f"cannot get {repo_id} from the Hub ({outage}) or from the cache; "
            "try again later"
        ) from error


def call_with_retries[T](request: Callable[[], T]) -> T:
    """Return `request()`, retried after each of RETRY_DELAYS on HTTP 408, 429 or 5xx.

    huggingface_hub retries downloads and file listings itself, but not other requests.
    """
    for delay in RETRY_DELAYS:
        try:
            return request()
        except HfHubHTTPError as error:
            if error.response.status_code not in TRANSIENT_STATUSES:
                raise
        time.sleep(delay)
    return request()


class RetryingHfApi(HfApi):
    """Its repo_info and resolve_revision retry, and then raise HubUnavailableError."""

    def repo_info(self, repo_id: str, **kwargs: Any) -> Any:
        with wrap_hub_errors(repo_id):
            return call_with_retries(partial(super().repo_info, repo_id, **kwargs))
