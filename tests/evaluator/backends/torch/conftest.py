import sys
from collections import Counter
from unittest.mock import Mock

import pytest
import torch

from helpers.paths import PROJECT_ROOT
from pplmeter.backends.torch.ops import linear
lazy from pplmeter.backends.torch.ops.cpu import gemm

# The Numba kernels need GNU OpenMP.
collect_ignore = [] if sys.platform == "linux" else ["ops/cpu"]


@pytest.fixture
def gemm_row_counts(monkeypatch):
    """The rows that each GEMM kernel multiplies, by kernel and output features."""
    row_counts = Counter()
    run_onednn_linear, multiply_panels = linear.run_onednn_linear, gemm.multiply_panels

    def count_onednn_rows(x, weight, bias):
        row_counts["onednn", len(weight)] += x.numel() // x.shape[-1]
        return run_onednn_linear(x, weight, bias)

    def count_packed_rows(x, panels, bias, y):
        row_counts["product", len(bias)] += len(x)
        multiply_panels(x, panels, bias, y)

    monkeypatch.setattr(linear, "run_onednn_linear", count_onednn_rows)
    monkeypatch.setattr(gemm, "multiply_panels", count_packed_rows)
    return row_counts


@pytest.fixture
def spy_on(monkeypatch):
    """A function that wraps the attribute `name` of `owner` in a Mock."""

    def install_spy(owner, name):
        monkeypatch.setattr(owner, name, spy := Mock(wraps=getattr(owner, name)))
        return spy

    return install_spy


@pytest.fixture
def embedding_spy(spy_on):
    """Called once in each pass of a Llama-like decoder. A hook would affect the run."""
    return spy_on(torch.nn.functional, "embedding")


@pytest.fixture
def run_script(spawn_python, monkeypatch):
    """A function that runs `source` in a new process, and returns its output lines."""
    monkeypatch.setenv("PYTHONPATH", str(PROJECT_ROOT / "tests"))

    def run_source(source):
        process = spawn_python("-c", source)
        stdout, stderr = process.communicate()
        assert process.returncode == 0, stderr
        return stdout.splitlines()

    return run_source


@pytest.fixture
def restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)
