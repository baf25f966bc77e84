"""The server process: who can reach it, what configures it, and when it stops."""

import os
import re
import shutil
import signal
import socket
import time

import psutil
import pytest

import pplmeter
from helpers.gguf_models import TEXT, rewrite_gguf
from pplmeter import PplmeterError
from pplmeter.backends.llama_cpp.backend import LlamaCppBackend
from pplmeter.backends.llama_cpp.installation import find_installation
from pplmeter.backends.llama_cpp.server import ServerError, run_server

SERVE_SCRIPT = """import sys, time
from pplmeter.backends.llama_cpp.server import Installation, run_server
with run_server(Installation(sys.argv[1], "", ()), sys.argv[2], {"threads": "1"}):
    print("ready", flush=True)
    time.sleep(120)
"""


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_server_is_on_loopback_and_needs_its_key(model_path, list_servers):
    with run_server(find_installation(""), model_path, {"threads": "1"}) as server:
        (process,) = list_servers()
        connections = process.net_connections()
        assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}
        assert server.api_key not in " ".join(process.cmdline())
        assert server.post_json("/tokenize", {"content": "a"})["tokens"]
        server.api_key = "another"
        with pytest.raises(ServerError, match="401: Invalid API Key"):
            server.post_json("/tokenize", {"content": "a"})
    assert has_exited(process)


def test_environment_does_not_configure_the_server(model_path, monkeypatch):
    expected = pplmeter.score(f"{model_path}:llama.cpp", TEXT).loss
    monkeypatch.setenv("PPLMETER_LLAMA_SERVER", shutil.which("llama-server"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("LLAMA_ARG_ROPE_FREQ_BASE", "7")
    with socket.socket() as closed_proxy:  # bound, but it accepts no connection
        closed_proxy.bind(("127.0.0.1", 0))
        for name in "http_proxy", "HTTP_PROXY", "ALL_PROXY":
            monkeypatch.setenv(
                name, f"http://127.0.0.1:{closed_proxy.getsockname()[1]}"
            )
        environment = dict(os.environ)
        assert pplmeter.score(f"{model_path}:llama.cpp", TEXT).loss == expected
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    "changes, options, reason",
    [
        ({}, ",no-such-option", "invalid argument: --no-such-option"),
        ({}, ",cache-type-k=q3; echo", "Unsupported cache type: q3; echo"),
        ({}, ",cache-type-v=q4_0,flash-attn=off", "(?i:V cache.*requires flash)"),
        ({"architecture": "unheard-of"}, "", "unknown model architecture: 'unheard-of"),
        ({"keys": {"tokenizer.ggml.pre": "new"}}, "", "unknown pre-tokenizer type"),
    ],
)
def test_failed_start_gives_the_servers_reason(
    model_path, changes, options, reason, tmp_path
):
    path = rewrite_gguf(model_path, tmp_path / "m.gguf", **changes)

    def get_message():
        with pytest.raises(PplmeterError, match="llama-server") as raised:
            pplmeter.score(f"{path}:llama.cpp{options}", TEXT)
        return str(raised.value)

    # The server may exit or crash before its logging thread has printed the reason.
    assert any(re.search(reason, get_message()) for _ in range(20))


def test_crash_during_a_run_is_reported(model_path, list_servers, monkeypatch):
    def kill_and_compute(backend, inputs):
        for process in list_servers(backend.server.process.pid):
            process.kill()
        return compute_hidden_states(backend, inputs)

    compute_hidden_states = LlamaCppBackend.compute_hidden_states
    monkeypatch.setattr(LlamaCppBackend, "compute_hidden_states", kill_and_compute)
    with pytest.raises(PplmeterError, match="window of tokens.*killed by SIGKILL"):
        pplmeter.score(f"{model_path}:llama.cpp", TEXT)


def test_interrupt_stops_the_server(model_path, batch_counter, list_servers):
    batch_counter.stop_at = 1
    with pytest.raises(KeyboardInterrupt):
        pplmeter.score(f"{model_path}:llama.cpp", TEXT, window=64)
    assert not list_servers()


@pytest.mark.parametrize(
    "signal_name, kills_supervisor",
    [("SIGTERM", False), ("SIGKILL", False), ("SIGKILL", True)],
)
def test_server_does_not_outlive_its_parent(
    model_path, spawn_python, list_servers, signal_name, kills_supervisor
):
    if kills_supervisor and not psutil.LINUX:
        pytest.skip("only Linux signals a process when its parent dies")
    with spawn_python(
        "-c", SERVE_SCRIPT, shutil.which("llama-server"), model_path
    ) as parent:
        assert parent.stdout.readline() == "ready\n", parent.stderr.read()
        (process,) = list_servers(parent.pid)
        if kills_supervisor:
            process.parent().kill()
        parent.send_signal(signal.Signals[signal_name])
    deadline = time.monotonic() + 20
    while not has_exited(process):
        assert time.monotonic() < deadline
        time.sleep(0.02)
