"""Each private name of Numba behaves as its public counterpart shows."""

import pytest

numba = pytest.importorskip("numba")


def add_one(x):
    return x + 1


def test_cleared_cache_misses_once(tmp_path, monkeypatch):
    from pplmeter.compat.numba import clear_disk_cache

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_callback = numba.cfunc("int64(int64)", cache=True)
    assert [compile_callback(add_one).cache_hits for _ in range(2)] == [0, 1]
    clear_disk_cache(add_one)
    assert [compile_callback(add_one).cache_hits for _ in range(2)] == [0, 1]
