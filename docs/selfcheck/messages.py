"""Format the messages of messages.ini in Korean and Japanese."""

from __future__ import annotations

import re
from configparser import ConfigParser
from pathlib import Path

LANGUAGES = ("ko", "ja")
LOCALE_VARIABLES = ("LC_ALL", "LC_MESSAGES", "LANG")  # in order of precedence
MAX_VALUE_LENGTH = 300
SENTENCE_BOUNDARY = re.compile(r"(?<=[다요]\.) |(?<=。)(?!$)")
CATALOG = ConfigParser(interpolation=None)
CATALOG.read(Path(__file__).with_name("messages.ini"), encoding="utf-8")

active_languages = list(LANGUAGES)


def set_language(locale: str) -> None:
    """Select the language of `locale` (ko_KR.UTF-8), or both if it is unsupported."""
    language = locale.split("_")[0]
    active_languages[:] = [language] if language in LANGUAGES else LANGUAGES


def sanitize_value(value: object) -> str:
    """Return `value` as one truncated line, with control characters escaped."""
    text = str(value)
    if len(text) > MAX_VALUE_LENGTH:
        text = text[:MAX_VALUE_LENGTH] + " ..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_message(key: str, /, **context: object) -> list[str]:
    """Return the sentences of message `key`, filled from `context`, per language."""
    values = {name: sanitize_value(value) for name, value in context.items()}
    return [
        sentence.format(**values)
        for language in active_languages
        for sentence in SENTENCE_BOUNDARY.split(CATALOG[key][language])
    ]


def print_message(key: str, /, **context: object) -> None:
    print(*format_message(key, **context), sep="\n")


def format_label(key: str, /, **context: object) -> str:
    """Return message `key`, filled from `context`, with all languages on one line."""
    return " / ".join(format_message(key, **context))
