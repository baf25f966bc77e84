"""A process that only inherits a launcher's variables does not wait in silence."""

import json
import socket
from datetime import timedelta

import pytest

from pplmeter.evaluation import distributed


@pytest.fixture
def score_with_variables(monkeypatch, run_cli, model_directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    (path := tmp_path / "a.txt").write_text("w5 w6 w7")

    def score(**variables):
        inherited = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        for name, value in (inherited | variables).items():
            monkeypatch.setenv(name, str(value))
        return run_cli("score", model_directory, "--data", path, "--json")

    return score


def test_without_a_rank_it_runs_alone(score_with_variables):
    status, stdout, _ = score_with_variables()
    assert (status, json.loads(stdout)["tokens_scored"]) == (0, 2)


def test_with_a_rank_it_warns_and_times_out(score_with_variables, monkeypatch, caplog):
    monkeypatch.setattr(distributed, "RENDEZVOUS_TIMEOUT", timedelta(seconds=1))
    monkeypatch.setattr(distributed, "RENDEZVOUS_WARNING_SECONDS", 0)
    status, _, stderr = score_with_variables(RANK=0)
    assert status == 2 and "no other process joined (unset WORLD_SIZE" in stderr
    assert "waiting for the other processes" in caplog.text


def test_collectives_do_not_use_the_callers_group(monkeypatch):
    calls = []
    stubs = {
        "is_initialized": lambda: True,
        "get_rank": lambda: 0,
        "get_world_size": lambda: 2,
        "new_group": lambda **settings: settings,
        "all_gather_object": lambda results, value, group: calls.append(group),
    }
    for name, stub in stubs.items():
        monkeypatch.setattr(f"torch.distributed.{name}", stub)
    monkeypatch.setattr(
        distributed, "get_cpu_group", distributed.get_cpu_group.__wrapped__
    )
    distributed.DistributedContext(is_enabled=True).barrier()
    assert calls == [{"backend": "gloo", "timeout": timedelta(days=1)}]
