"""The subprocess that imports the learner's file and serves a WorkerClient.

It runs under `python -I -S` in a directory that contains only a copy of the file.
This isolates the self-check from bugs in that file. It is not a security sandbox.
"""

from __future__ import annotations

import builtins
import copy
import faulthandler
import importlib.util
import inspect
import io
import os
import pickle
import runpy
import sys
import traceback
from contextlib import suppress
from typing import Any

SOLUTION_PATH = os.path.abspath("loss.py")
REFERENCE_PATH = os.path.join(os.path.dirname(__file__), "decimal_reference.py")
MAX_MEMORY_BYTES = 2**31
MAX_OUTPUT_BYTES = 200


class TruncatingBuffer(io.BytesIO):
    """Store the first MAX_OUTPUT_BYTES written, and discard the rest."""

    def write(self, data: Any) -> int:
        super().write(bytes(data)[: max(0, MAX_OUTPUT_BYTES - self.tell())])
        return len(data)

    def close(self) -> None:
        """Remain readable after the module closes or replaces sys.stdout."""


def to_builtin_types(value: object) -> object:
    """Copy `value` using only built-in types, so that the client can unpickle it."""
    if isinstance(value, (list, tuple)):
        items = [to_builtin_types(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or value is ... or type(value) in (bool, int, float, str):
        return value
    return f"<{type(value).__name__}>"


def mutate_lists(value: object) -> None:
    """Append an item to every list in `value`, recursively."""
    if isinstance(value, (list, tuple)):
        for item in value:
            mutate_lists(item)
    if isinstance(value, list):
        value.append(0)


class Worker:
    """The learner's module, and the methods that a client can invoke on it."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.called_patches: set[str] = set()
        self.written_files: list[str] = []
        self.reference = runpy.run_path(REFERENCE_PATH)

    def audit_writes(self, event: str, args: tuple[Any, ...]) -> None:
        """Record each file write, and deny those outside the working directory."""
        opens_for_writing = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens_for_writing or event == "os.mkdir") and not isinstance(args[0], int):
            path = os.path.abspath(os.fsdecode(args[0]))
            if path != os.devnull:
                self.written_files.append(os.path.basename(path))
                if not path.startswith(os.path.dirname(SOLUTION_PATH) + os.sep):
                    raise PermissionError(path)

    def load_module(self) -> str:
        """Import the file as the grader does, and return its captured output."""
        buffer = TruncatingBuffer()
        sys.stdout = sys.stderr = io.TextIOWrapper(buffer, "utf-8", write_through=True)
        vars(builtins).update(exit=sys.exit, quit=sys.exit)  # undefined under -S
        sys.addaudithook(self.audit_writes)
        spec = importlib.util.spec_from_file_location("loss", SOLUTION_PATH)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        self.namespace = vars(module)
        spec.loader.exec_module(module)
        sys.stdout.flush()
        return buffer.getvalue().decode(errors="replace")

    def get_value(self, name: str) -> object:
        return self.namespace.get(name, ...)

    def get_signature(self, name: str) -> str:
        """Return the signature of function `name`, without annotations or defaults."""
        function = self.namespace[name]
        with suppress(AttributeError, TypeError):
            inspect.unwrap(function).__annotations__ = {}  # Evaluating them may raise.
        parameters = [
            inspect.Parameter(parameter.name, parameter.kind)
            for parameter in inspect.signature(function).parameters.values()
        ]
        return str(inspect.Signature(parameters))

    def call_function(self, name: str, args: tuple[object, ...]) -> tuple[object, bool]:
        """Return the result of function `name`, and whether it mutated `args`."""
        original_args = copy.deepcopy(args)
        return self.namespace[name](*args), args != original_args

    def mutate_dataset(self) -> None:
        mutate_lists(self.namespace["dataset"]())

    def patch_with_reference(self, name: str) -> None:
        """Replace `name` with its reference definition, and record calls to that."""
        reference = self.reference[name]

        def call_reference(*args: object, **kwargs: object) -> object:
            self.called_patches.add(name)
            return reference(*args, **kwargs)

        self.namespace[name] = call_reference if callable(reference) else reference

    def handle_request(
        self, method: str, args: tuple[object, ...]
    ) -> dict[str, object]:
        """Invoke `method` with `args`, and return its value or exception details."""
        self.called_patches.clear()
        response: dict[str, object] = {}
        try:
            response["value"] = to_builtin_types(getattr(self, method)(*args))
        except BaseException as error:
            line_numbers = [
                frame.lineno
                for frame in traceback.extract_tb(error.__traceback__)
                if frame.filename == SOLUTION_PATH
            ]
            response["line_number"] = line_numbers[-1] if line_numbers else "?"
            response["exception_types"] = [cls.__name__ for cls in type(error).__mro__]
            response["message"] = str(error)
        response["called_patches"] = self.called_patches
        response["written_files"] = self.written_files
        return response


def serve_requests(timeout: float) -> None:
    """Serve pickled requests; log a traceback and exit if one takes `timeout` s."""
    # Move the pipes off the standard descriptors, which the learner's code may use.
    request_fd, response_fd, log_fd = map(os.dup, range(3))
    for standard_fd in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), standard_fd)
    with suppress(ImportError, ValueError, OSError):  # RLIMIT_AS is not portable.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    worker = Worker()
    with open(request_fd, "rb") as requests, open(response_fd, "wb") as responses:
        while requests.peek(1):
            method, args = pickle.load(requests)
            faulthandler.dump_traceback_later(timeout, exit=True, file=log_fd)
            pickle.dump(worker.handle_request(method, args), responses)
            faulthandler.cancel_dump_traceback_later()
            responses.flush()


if __name__ == "__main__":
    serve_requests(float(sys.argv[1]))
