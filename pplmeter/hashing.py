"""Hashes that output directories store, so their values must never change."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any


def hash_buffers(buffers: Iterable[Any]) -> str:
    """Return the SHA-256 of `buffers`, separated by a byte that UTF-8 never uses."""
    digest = hashlib.sha256()
    for index, buffer in enumerate(buffers):
        digest.update(b"\xff" if index else b"")
        digest.update(buffer)
    return digest.hexdigest()


def hash_json(value: object) -> str:
    """Return 24 hexadecimal digits of the SHA-256 of `value` as canonical JSON."""
    return hash_buffers([json.dumps(value, sort_keys=True).encode()])[:24]
