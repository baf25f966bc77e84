"""A private llama-server process, and requests to it."""

import json
import re
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from pplmeter.backends.llama_cpp.installation import Installation, build_environment
from pplmeter.backends.llama_cpp.spec import ServerOptions, to_arguments

HOST = "127.0.0.1"
SUPERVISOR_PATH = Path(__file__).with_name("supervisor.py")
FIXED_OPTIONS: ServerOptions = {
    "host": HOST,
    "port": "0",  # the server binds a free port, and logs it
    "parallel": "1",
    "cache-ram": "0",
    "chat-template": "chatml",  # unused, but a template that it cannot parse stops it
    "offline": None,
    "no-webui": None,
    "no-warmup": None,
    "log-colors": "off",
    "verbosity": "3",  # includes the line with the port
}
LISTENING_LINE = re.compile(rf"listening on http://{re.escape(HOST)}:(\d+)")
ERROR_LINE = re.compile(r"(?i)error|fail|assert|invalid|unsupported|requires|what\(\)")
LOG_PREFIX = re.compile(r"^[\d.]+ [A-Z] ")  # the time and the level
MAX_LOG_LINES, MAX_REASON_LINES = 200, 2
POLL_SECONDS, EXIT_TIMEOUT_SECONDS = 0.02, 10


class ServerError(RuntimeError):
    """llama-server has exited or has rejected a request. The message has its reason."""


class LlamaServer:
    """A server on loopback that accepts only requests with this object's API key."""

    def __init__(
        self, installation: Installation, model_path: Path, options: ServerOptions
    ) -> None:
        """Start the server of `installation` on `model_path`, with `options`."""
        self.api_key, self.port = secrets.token_urlsafe(32), 0
        self.log_lines: deque[str] = deque(maxlen=MAX_LOG_LINES)
        arguments = to_arguments({"model": str(model_path), **FIXED_OPTIONS, **options})
        supervisor = sys.executable, "-I", "-S", str(SUPERVISOR_PATH)
        self.process = subprocess.Popen(
            [*supervisor, installation.executable, *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Other users can read a process's arguments, but not its environment.
            env=build_environment() | {"LLAMA_API_KEY": self.api_key},
        )
        self.log_reader = threading.Thread(target=self.read_log, daemon=True)
        self.log_reader.start()

    def read_log(self) -> None:
        assert self.process.stdout is not None
        descriptor = self.process.stdout.fileno()
        with (
            self.process.stdout,
            open(descriptor, encoding="utf-8", errors="replace", closefd=False) as log,
        ):
            for line in log:
                if not self.port and (match := LISTENING_LINE.search(line)):
                    self.port = int(match[1])
                elif line.strip():
                    self.log_lines.append(LOG_PREFIX.sub("", line).strip())

    def wait_until_ready(self) -> None:
        """Block until the model is loaded, which has no time limit."""
        while not self.port or self.send_request("/health")[0] != HTTPStatus.OK:
            if self.process.poll() is not None:
                raise ServerError(self.describe_exit())
            time.sleep(POLL_SECONDS)
        self.log_lines.clear()  # a warning while loading does not explain a later crash

    def stop(self) -> None:
        assert self.process.stdin is not None
        # A forked process may hold the pipe open, so closing it is not sufficient.
        with suppress(OSError, ValueError), self.process.stdin as pipe:
            pipe.write(b"\n")
        self.process.wait()

    def send_request(self, path: str, body: object = None) -> tuple[int, bytes]:
        """GET `path`, or POST `body` to it. Return the response's status and content.

        http.client, unlike urllib, does not consult proxy variables.
        """
        if self.process.poll() is not None:  # its port may be another program's by now
            raise ServerError(self.describe_exit())
        headers = {
            "Authorization": f"Bearer {self.api_key}",
            "Content-Type": "application/json",
            "Connection": "close",
        }
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with closing(HTTPConnection(HOST, self.port, timeout=None)) as connection:
                connection.request(method, path, content, headers)
                response = connection.getresponse()
                return response.status, response.read()
        except (OSError, HTTPException) as error:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_TIMEOUT_SECONDS)
                raise ServerError(self.describe_exit()) from error
            raise ServerError(f"llama-server did not answer {path}: {error}") from error

    def post_raw(self, path: str, body: object) -> bytes:
        """POST `body` to `path` as JSON, and return the unparsed response."""
        status, content = self.send_request(path, body)
        if status == HTTPStatus.OK:
            return content
        reason = content.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            reason = json.loads(reason)["error"]["message"]
        raise ServerError(f"llama-server answered {path} with {status}: {reason}")

    def post_json(self, path: str, body: object) -> Any:
        return json.loads(self.post_raw(path, body))

    def describe_exit(self) -> str:
        """Return how the server exited, and the first errors in its log."""
        self.log_reader.join(EXIT_TIMEOUT_SECONDS)
        status, lines = self.process.returncode, list(self.log_lines)
        errors = list(dict.fromkeys(filter(ERROR_LINE.search, lines)))
        signal_number = -status if status < 0 else status - 128
        if signal_number not in signal.Signals:
            summary, errors = f"exited with status {status}", errors or lines[-1:]
        else:
            name = signal.Signals(signal_number).name
            hint = " (out of memory?)" if name == "SIGKILL" else ""
            summary = f"was killed by {name}{hint}"
        reason = "; ".join(errors[:MAX_REASON_LINES])
        return f"llama-server {summary}" + (f": {reason}" if reason else "")


@contextmanager
def run_server(
    installation: Installation, model_path: Path, options: ServerOptions
) -> Iterator[LlamaServer]:
    """Yield a ready server, and stop it on exit. The arguments are LlamaServer's."""
    server = LlamaServer(installation, model_path, options)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()
