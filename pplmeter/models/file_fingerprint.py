"""Hash local files once, and detect cheaply that they have changed."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple


class FileStat(NamedTuple):
    """The metadata that changes whenever a file is written or replaced."""

    path: Path
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def from_path(cls, path: Path) -> FileStat:
        stat = path.stat()
        return cls(
            path.resolve(),
            stat.st_ino,
            stat.st_size,
            stat.st_mtime_ns,
            stat.st_ctime_ns,
        )


@lru_cache(maxsize=4096)
def hash_file(stat: FileStat) -> bytes:
    """Return the SHA-256 of `stat.path`, which candidates that share it read once."""
    with stat.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def hash_files(stats: list[FileStat]) -> str:
    with ThreadPoolExecutor() as pool:
        digests = b"".join(pool.map(hash_file, stats))
    return "sha256:" + hashlib.sha256(digests).hexdigest()


class FileFingerprint:
    """The hash of the local files `list_paths()`, and a cheap check for changes."""

    def __init__(self, list_paths: Callable[[], Iterable[Path]]) -> None:
        self.list_paths = list_paths
        self.stats = [FileStat.from_path(path) for path in list_paths()]
        self.revision = hash_files(self.stats)

    def is_unchanged(self) -> bool:
        try:
            stats = [FileStat.from_path(path) for path in self.list_paths()]
            if stats != self.stats and hash_files(stats) == self.revision:
                self.stats = stats  # touched, or rewritten with the same contents
        except FileNotFoundError:
            return False
        return stats == self.stats
