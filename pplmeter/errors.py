"""The one exception that pplmeter raises for bad input, and how messages are worded."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from textwrap import shorten
from typing import Any

# True while the command runs, so that messages name flags instead of keywords.
uses_cli_flags = ContextVar("uses_cli_flags", default=False)


class PplmeterError(ValueError):
    """The run cannot give a trustworthy number. The message names the cause."""

    rows: Sequence[Any] = ()  # the results so far, including failed candidates

    @property
    def finished(self) -> list[Any]:
        """The results that were measured in spite of this error."""
        return [row for row in self.rows if not hasattr(row, "error")]


def to_cli_flag(keyword: str) -> str:
    """Return the flag of the Python `keyword`: max_tokens becomes --max-tokens."""
    return "--" + keyword.replace("_", "-")


def format_option(keyword: str, value: object = None) -> str:
    """Name an option as the caller would type it, with `value` if one is given.

    ("max_tokens", 5) is `--max-tokens 5` in the command and `max_tokens=5` in Python.
    A `value` of True is a bare flag in the command.
    """
    if not uses_cli_flags.get():
        return f"`{keyword}`" if value is None else f"{keyword}={value!r}"
    flag = to_cli_flag(keyword)
    return flag if value is None or value is True else f"{flag} {value}"


def format_error(error: BaseException) -> str:
    """Return the message of `error` on one line of bounded length."""
    text = getattr(error, "strerror", None) or str(error).strip() or repr(error)
    return shorten(text, 320)


@contextmanager
def wrap_errors(prefix: str) -> Iterator[None]:
    """Raise a library's exception as a one-line PplmeterError that starts `prefix`."""
    try:
        yield
    except PplmeterError:
        raise
    except Exception as error:
        raise PplmeterError(f"{prefix}: {format_error(error)}") from error


def escape_control_characters(text: str) -> str:
    """Escape the characters of `text` that a terminal would interpret as commands."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in text
    )


def warn(message: str) -> None:
    """Log `message`, about a problem that the run continues past."""
    logger = logging.getLogger("pplmeter")
    logger.warning("pplmeter: %s", escape_control_characters(message))
