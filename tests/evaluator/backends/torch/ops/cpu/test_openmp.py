"""Numba's on-disk cache of the compiled kernels."""

import ctypes
import os
import shutil
import subprocess
import sys

import numba
import pytest

from helpers.paths import PROJECT_ROOT
from pplmeter.backends.torch.ops.cpu.openmp import compile_kernel

SCRIPT = """import torch
from pplmeter.backends.torch.ops.activations import SILU
from pplmeter.backends.torch.ops.cpu.pointwise import compute_activation
x = torch.linspace(-5, 5, 150)
expected = torch.nn.functional.silu(x)
print("correct", torch.allclose(compute_activation(SILU, x), expected, atol=1e-5))"""


def run_kernel(directory, **variables):
    """Run SCRIPT in `directory`. Return (the cache was hit, the result matched)."""
    cache = {"NUMBA_DEBUG_CACHE": "1", "NUMBA_CACHE_DIR": str(directory / "cache")}
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT],
        cwd=directory,
        env=os.environ | cache | variables,
        text=True,
    )
    return "data loaded" in output, "correct True" in output


def test_cache_is_used_until_the_simd_width_or_any_source_changes(tmp_path):
    package, ignore = tmp_path / "pplmeter", shutil.ignore_patterns("__pycache__")
    shutil.copytree(PROJECT_ROOT / "pplmeter", package, ignore=ignore)
    assert run_kernel(tmp_path) == (False, True)
    assert run_kernel(tmp_path) == (True, True)
    assert run_kernel(tmp_path, ATEN_CPU_CAPABILITY="default")[1]
    simd = package / "backends/torch/ops/cpu/simd.py"
    simd.write_text(simd.read_text().replace("exponent << 23", "exponent << 22"))
    assert run_kernel(tmp_path) == (False, False)


def increment_first(arguments):
    arguments[0] += 1


DAMAGES = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed tail": lambda content: content[:-100] + bytes(100),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_damaged_cache_file_is_recompiled_and_repaired(
    tmp_path, monkeypatch, pattern, damage
):
    def compile_and_count_hits():
        callback = compile_kernel.__wrapped__(increment_first)  # as a new process would
        value = ctypes.c_int64(41)
        callback.ctypes(ctypes.pointer(value))
        assert value.value == 42
        return callback.cache_hits

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_and_count_hits()
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [compile_and_count_hits(), compile_and_count_hits()] == [0, 1]
