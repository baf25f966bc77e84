"""A file or a pipe that is decompressed and decoded, and can be read repeatedly."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any
lazy from compression import zstd

from pplmeter.data import limits
from pplmeter.errors import PplmeterError, format_option, wrap_errors

BLOCK_SIZE = 2**20
# Compression is detected by magic bytes, because a pipe has no suffix.
DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18": lambda file: zstd.open(file),
}
COMPRESSION_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}


def get_suffixes(name: str) -> list[str]:
    """Return the suffixes of `name` in lower case, without compression suffixes."""
    suffixes = Path(name.lower()).suffixes
    return [suffix for suffix in suffixes if suffix not in COMPRESSION_SUFFIXES]


class SizeLimitedStream(io.RawIOBase):
    """A stream over `read_at(offset, count)` that raises at the size limit."""

    def __init__(self, name: str, read_at: Callable[[int, int], bytes]) -> None:
        self.file_name, self.read_at, self.offset = name, read_at, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.read_at(self.offset, len(buffer))
        self.offset += len(data)
        limits.check_size_limit(self.offset, self.file_name)
        buffer[: len(data)] = data
        return len(data)


class InputFile:
    """The file at `path`, or standard input for "-". `name` is used in messages.

    Bytes from a pipe are buffered in memory, so that they can be read again.
    """

    def __init__(self, path: str, encoding: str, name: str | None = None) -> None:
        self.name, self.encoding = name or path, encoding
        self.path = os.path.abspath(path)
        self.pipe: Any = None
        self.pipe_buffer, self.is_pipe_exhausted = bytearray(), False
        with wrap_errors(f"cannot read {self.name}"):
            if path == "-":
                self.pipe = sys.stdin.buffer
            elif not os.path.isfile(path):
                self.pipe = open(path, "rb")
        self.initial_stat = self.get_stat()

    def get_stat(self) -> tuple[int, int] | None:
        """Return the size and the modification time, or None for a pipe."""
        stat = None if self.pipe else os.stat(self.path)
        return stat and (stat.st_size, stat.st_mtime_ns)

    def read_pipe_at(self, offset: int, count: int) -> bytes:
        # A terminal would block if it were read again after its end of file.
        if offset == len(self.pipe_buffer) and not self.is_pipe_exhausted:
            self.pipe_buffer += self.pipe.read(count)
            self.is_pipe_exhausted = len(self.pipe_buffer) < offset + count
        return bytes(self.pipe_buffer[offset : offset + count])

    def open_raw(self) -> Any:
        """Open the bytes as they are stored, without decompression."""
        if self.get_stat() != self.initial_stat:
            raise PplmeterError(f"{self.name} has changed since it was first read")
        if self.pipe:
            stream = SizeLimitedStream(self.name, self.read_pipe_at)
            return io.BufferedReader(stream, BLOCK_SIZE)
        return open(self.path, "rb")

    @cached_property
    def decompressor(self) -> Callable[[Any], Any] | None:
        with self.open_raw() as file:
            first_bytes = file.read(16)
        for magic, decompressor in DECOMPRESSORS.items():
            if re.match(magic, first_bytes):
                return decompressor
        return None

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Open the decompressed bytes. Any error in the block names the file."""
        with wrap_errors(f"cannot read {self.name}"), self.open_raw() as raw_file:
            file = self.decompressor(raw_file) if self.decompressor else raw_file
            stream = SizeLimitedStream(self.name, lambda _, count: file.read(count))
            yield io.BufferedReader(stream, 2**16)

    @contextmanager
    def open_seekable(self) -> Iterator[Any]:
        """Open the decompressed bytes for random access, in memory if necessary."""
        with self.open() as file:
            is_stream = self.pipe or self.decompressor
            with io.BytesIO(file.read()) if is_stream else self.open_raw() as seekable:
                yield seekable

    @cached_property
    def first_bytes(self) -> bytes:
        """The first decompressed bytes, for format detection."""
        with self.open() as file:
            return bytes(file.read(4096))

    @property
    def first_characters(self) -> str:
        with wrap_errors(f"cannot read {self.name}"):
            text = self.first_bytes.decode(self.encoding, "ignore")
        return text.removeprefix("\ufeff")

    def count_bytes(self) -> int:
        """Return the decompressed size, which is much faster than parsing the file."""
        if self.initial_stat and not self.decompressor:
            return self.initial_stat[0]
        with self.open() as file:
            return sum(map(len, iter(partial(file.read, BLOCK_SIZE), b"")))

    def iter_text(self, by_line: bool = False) -> Iterator[str]:
        """Yield the text in blocks or `by_line`, without a BOM and with \\n newlines.

        A BOM and a \\r would be tokens, so a file saved on Windows would score
        differently. The encoding is never guessed, since mojibake gets a score too.
        """
        with self.open() as binary, io.TextIOWrapper(binary, self.encoding) as file:
            read_line = partial(file.readline, limits.MAX_ROW_CHARACTERS + 1)
            chunks = iter(read_line if by_line else partial(file.read, BLOCK_SIZE), "")
            try:
                for index, chunk in enumerate(chunks):
                    limits.check_row_limit(len(chunk) if by_line else 0, self.name)
                    if "\0" in chunk:
                        raise UnicodeError("it contains a NUL character")
                    yield chunk if index else chunk.removeprefix("\ufeff")
            except UnicodeError as error:
                raise PplmeterError(
                    f"{self.name} is not {self.encoding} text "
                    f"({getattr(error, 'reason', error)}); set "
                    f"{format_option('encoding')} to its encoding, such as cp949, "
                    "cp932 (Shift_JIS) or utf-16"
                ) from None
