import io
import sys
from types import SimpleNamespace

import pytest


@pytest.fixture
def offline_datasets(tmp_path, monkeypatch):
    """Give the datasets library an empty cache, and no access to the Hub."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture
def set_stdin(monkeypatch):
    """Return a function that puts bytes on standard input, and returns "-"."""

    def set_data(data):
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(data)))
        return "-"

    return set_data
