"""Call a learner's functions in a subprocess, which may hang or crash."""

from __future__ import annotations

import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .findings import CheckError

DEFAULT_TIMEOUT: float = 3  # seconds per request
PYTHON_FLAGS = ("-I", "-S", "-B", "-Wignore")
WORKER_SCRIPT = str(Path(__file__).with_name("worker.py"))
KEY_BY_EXCEPTION = {
    "NotImplementedError": "not_implemented",
    "ImportError": "run.import_error",
    "SystemExit": "run.system_exit",
    "EOFError": "run.reads_stdin",
    "MemoryError": "run.out_of_memory",
}


class WorkerClient:
    """A connection to worker.py. A request after a timeout or crash restarts it.

    Attributes:
        patched_names: The names that are replaced with their reference definitions.
        called_patches: The patched functions called since this set was last cleared.
        written_files: The names of the files that the learner's code tried to write.
    """

    def __init__(self, working_directory: Path, log_path: Path, timeout: float) -> None:
        self.working_directory = working_directory
        self.log_path = log_path
        self.timeout = timeout
        self.process: subprocess.Popen[bytes] | None = None
        self.patched_names: list[str] = []
        self.called_patches: set[str] = set()
        self.written_files: list[str] = []

    def start(self) -> str:
        """Start the worker, and return the output of importing the file."""
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, *PYTHON_FLAGS, WORKER_SCRIPT, str(self.timeout)],
                cwd=self.working_directory,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        output: str = self.send_request("load_module")
        for name in self.patched_names:
            self.send_request("patch_with_reference", name)
        return output

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
        self.process = None

    def send_request(self, method: str, *args: object) -> Any:
        """Invoke the Worker's `method` with `args`; raise CheckError if it fails."""
        if not self.process:
            self.start()
        assert self.process and self.process.stdin and self.process.stdout
        try:
            pickle.dump((method, args), self.process.stdin)
            self.process.stdin.flush()
            response = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            raise self._diagnose_exit() from None
        self.called_patches |= response["called_patches"]
        self.written_files = response["written_files"]
        if "value" in response:
            return response["value"]
        types, message = response["exception_types"], response["message"]
        keys = (KEY_BY_EXCEPTION[name] for name in types if name in KEY_BY_EXCEPTION)
        raise CheckError(
            next(keys, "run.exception"),
            line_number=response["line_number"],
            error=f"{types[0]}: {message}" if message else types[0],
            exception_types=types,
            message=message,
        )

    def get_value(self, name: str) -> Any:
        """Return the module's global `name`, or Ellipsis if it is undefined."""
        return self.send_request("get_value", name)

    def call_function(self, name: str, *args: object) -> Any:
        """Call function `name` with `args`. A CheckError records them as `call`."""
        try:
            value, mutated_args = self.send_request("call_function", name, args)
        except CheckError as error:
            error.context["call"] = (name, args)
            raise
        if mutated_args:
            raise CheckError("run.mutated_argument", call=(name, args))
        return value

    def patch_with_reference(self, name: str) -> None:
        """Replace `name` with its reference definition, also after a restart."""
        self.send_request("patch_with_reference", name)
        self.patched_names.append(name)

    def _diagnose_exit(self) -> CheckError:
        """Distinguish a timeout from a crash, using faulthandler's log."""
        log = self.log_path.read_text(encoding="utf-8", errors="replace")
        if not log.startswith("Timeout"):
            return CheckError("run.crash")
        match = re.search(r'loss\.py", line (\d+)', log)
        line_number = int(match[1]) if match else "?"
        return CheckError("run.timeout", line_number=line_number, timeout=self.timeout)


@contextmanager
def open_worker(path: Path, timeout: float = DEFAULT_TIMEOUT) -> Iterator[WorkerClient]:
    """Yield a client for a copy of `path` in an otherwise empty temporary directory."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(temporary_directory, "solution")
        working_directory.mkdir()
        (working_directory / "loss.py").write_bytes(path.read_bytes())
        client = WorkerClient(
            working_directory, Path(temporary_directory, "log"), timeout
        )
        try:
            yield client
        finally:
            client.stop()
