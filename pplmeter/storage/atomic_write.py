"""Write files so that a killed run leaves none half written."""

import os
from pathlib import Path

from pplmeter.errors import wrap_errors


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` with `data`, creating its directory if necessary."""
    with wrap_errors(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f".{path.name}.partial")
        try:
            with temporary_path.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
