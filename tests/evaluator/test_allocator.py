"""Only the command changes the allocator's settings and oneDNN's variables."""

import os
import platform
from types import SimpleNamespace
from unittest.mock import Mock, call

import pytest

import pplmeter
from helpers.torch_backend import SHORT_TEXT
from pplmeter import allocator

CACHE_VARIABLES = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"


@pytest.fixture
def mallopt(monkeypatch):
    """A mock of mallopt(3), in an environment without CACHE_VARIABLES."""
    for name in CACHE_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    libc = Mock()
    monkeypatch.setattr(allocator, "ctypes", SimpleNamespace(CDLL=lambda _: libc))
    return libc.mallopt


def test_library_call_changes_neither(model_directory, mallopt):
    pplmeter.score(model_directory, SHORT_TEXT)
    assert not mallopt.called
    assert os.environ.keys().isdisjoint(CACHE_VARIABLES)


def test_command_changes_both_but_keeps_the_callers_variable(
    model_directory, mallopt, run_cli, monkeypatch, tmp_path
):
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "7")
    (path := tmp_path / "text.txt").write_text(SHORT_TEXT)
    assert run_cli("score", model_directory, "--data", path)[0] == 0
    assert [os.environ[name] for name in CACHE_VARIABLES] == ["128", "7"]
    # M_MMAP_THRESHOLD and M_TRIM_THRESHOLD of malloc.h
    expected = [call(-3, 32 * 2**20), call(-1, 256 * 2**20)]
    is_glibc = platform.libc_ver()[0] == "glibc"
    assert mallopt.call_args_list == (expected if is_glibc else [])
