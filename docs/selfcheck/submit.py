"""Generate a file's two reports, and copy all three files to the grader's directory."""

from __future__ import annotations

import os
import re
from functools import partial
from pathlib import Path

import tangle
from bookbuild.reports import run_report_page

from . import reports
from .contract import PROJECT_ROOT, SIGNATURES, STEP_BY_NAME
from .findings import CheckError, Finding
from .messages import print_message
from .worker_client import open_worker

# One line, "CRC SIZE PATH", for each file that was copied; only those are overwritten.
# A line without PATH identifies one of the book's files, and matches at any path.
MANIFEST_PATH = PROJECT_ROOT / ".submitted"


def generate_reports(path: Path) -> tangle.Files:
    """Run the book's report page with the functions of the file at `path`."""
    with open_worker(path) as client:
        namespace = {
            name: partial(client.call_function, name)
            if name in SIGNATURES
            else client.get_value(name)
            for name in STEP_BY_NAME
        }
        try:
            return run_report_page(namespace)
        except OverflowError:
            raise CheckError("report.overflow") from None


def _extract_words(text: str) -> list[str]:
    """Split `text` at whitespace, after removing its numbers."""
    return re.sub(r"-?\d[\d.e+-]*", "", text).split()


def update_reports(path: Path, findings: list[Finding]) -> dict[str, bytes]:
    """Update the reports next to the passing file `path`; return them by file name.

    A report that differs from the generated one only in its numbers is overwritten.
    One that the learner reworded is preserved, and must have passed in `findings`.
    """
    files = {name: text.encode() for name, text in generate_reports(path).items()}
    if not reports.owns_reports(path):
        return files
    for name, _, error in findings:
        report_path = path.with_name(name)
        if name in files and report_path.exists():
            existing_words = _extract_words(reports.read_report(report_path))
            if existing_words != _extract_words(files[name].decode()):
                if error:
                    raise CheckError(
                        *error.keys, "report.edited", path=report_path, **error.context
                    )
                files[name] = report_path.read_bytes()
    for name, content in files.items():
        if write_file(path.with_name(name), content):
            print_message("write.done", path=path.with_name(name))
    return files


def write_file(path: Path, content: bytes) -> bool:
    """Write `content` to `path` atomically; return whether the file changed."""
    try:
        return tangle.write_atomically(path.absolute(), content)
    except OSError as error:
        raise CheckError("write.failed", path=path, error=error.strerror) from None


def compute_cksum(content: bytes) -> str:
    """Return the output of POSIX cksum for `content`: its CRC and its size."""
    crc, size = 0, len(content)
    for byte in content + size.to_bytes((size.bit_length() + 7) // 8, "little"):
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
    return f"{crc ^ 0xFFFFFFFF} {size}"


def copy_files(files: dict[str, bytes], output_directory: Path) -> None:
    """Write `files` (name -> content) to `output_directory`, and record them.

    Nothing is written if that would overwrite a file that is not in the manifest.
    """
    manifest = set(
        MANIFEST_PATH.read_bytes().splitlines() if MANIFEST_PATH.exists() else ()
    )

    def format_entry(name: str, content: bytes) -> bytes:
        return os.fsencode(
            f"{compute_cksum(content)} {output_directory.resolve() / name}"
        )

    for name, content in files.items():
        destination = output_directory / name
        existing = destination.read_bytes() if destination.is_file() else None
        is_recorded = existing is not None and (
            format_entry(name, existing) in manifest
            or compute_cksum(existing).encode() in manifest
        )
        # Writing through a symlink would modify its target.
        can_overwrite = is_recorded and not destination.is_symlink()
        if os.path.lexists(destination) and existing != content and not can_overwrite:
            raise CheckError("submit.conflict", path=destination)
    manifest |= {format_entry(name, content) for name, content in files.items()}
    write_file(MANIFEST_PATH, b"".join(entry + b"\n" for entry in sorted(manifest)))
    for name, content in files.items():
        write_file(output_directory / name, content)
