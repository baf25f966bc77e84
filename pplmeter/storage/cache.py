"""Metrics and hidden states by window, so that no window is run twice."""

import shutil
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from safetensors import safe_open

from pplmeter.backends.base import RuntimeInfo, TokenMetrics
from pplmeter.core.distributions import Array
from pplmeter.data.windows import TextWindow
from pplmeter.errors import PplmeterError, format_option, wrap_errors
from pplmeter.metrics.measurement import Measurement, merge_runtime_info
from pplmeter.models.checkpoint import ModelInfo
from pplmeter.storage.batch_files import (
    has_checksum,
    read_batch,
    read_measurement,
    read_windows,
    skip_corrupt_batch,
    write_batch,
    write_measurement,
)


class WindowIndex[Location]:
    """Finds the rows of a window's scored tokens, whichever batch holds them."""

    def __init__(self) -> None:
        # By input_key: the window, its batch, and the row after its last.
        self.entries: dict[object, tuple[TextWindow, Location, int]] = {}

    def __contains__(self, window: TextWindow) -> bool:
        entry = self.entries.get(window.input_key)
        return entry is not None and entry[0].scored_count >= window.scored_count

    def index_batch(self, windows: list[TextWindow], location: Location) -> None:
        """Record that the rows of `windows` are at `location`, in this order."""
        stops = accumulate(window.scored_count for window in windows)
        for window, stop in zip(windows, stops, strict=True):
            if window not in self:
                self.entries[window.input_key] = window, location, stop

    def locate_rows(self, window: TextWindow) -> tuple[Location, slice]:
        _, location, stop = self.entries[window.input_key]
        return location, slice(stop - window.scored_count, stop)


class TokenMetricsCache(WindowIndex[TokenMetrics]):
    """One model's per-token metrics, in memory and, if it is given, in `directory`."""

    def __init__(self, directory: Path | None) -> None:
        super().__init__()
        self.directory, self.token_count, self.seconds = directory, 0, 0.0
        self.model_info: ModelInfo | None = None
        self.runtime_info = RuntimeInfo()
        self.has_legacy_files = False
        for path in sorted(directory.glob("*.safetensors")) if directory else ():
            with skip_corrupt_batch(path):
                self.add_measurement(read_measurement(path))
                self.has_legacy_files |= not has_checksum(path)

    @property
    def windows(self) -> list[TextWindow]:
        return sorted(window for window, *_ in self.entries.values())

    def has_windows(self, windows: Sequence[TextWindow]) -> bool:
        return all(window in self for window in windows)

    def save_measurement(self, measurement: Measurement) -> None:
        """Write `measurement` to disk, without adding it to the index."""
        if self.directory and not self.has_windows(measurement.windows):
            write_measurement(self.directory, measurement)

    def add_measurement(self, measurement: Measurement) -> None:
        """Add `measurement` to the index, without writing it to disk."""
        if not self.has_windows(measurement.windows):
            self.index_batch(measurement.windows, measurement.metrics)
            self.token_count += len(measurement.metrics["loss"])
            self.seconds += measurement.seconds
            self.model_info = measurement.model_info or self.model_info
            self.runtime_info = merge_runtime_info(
                self.runtime_info, measurement.runtime_info
            )

    def get_measurement(self, windows: list[TextWindow]) -> Measurement:
        """Return the metrics of `windows`, with their share of the total time."""
        locations = [self.locate_rows(window) for window in windows]
        metrics = {
            name: np.concatenate([batch[name][rows] for batch, rows in locations])
            for name in locations[0][0]
        }
        seconds = self.seconds * (len(metrics["loss"]) / self.token_count)
        return Measurement(
            windows, metrics, seconds, self.model_info, self.runtime_info
        )

    def compact_files(self) -> None:
        """Replace the files of all batches with one."""
        paths = set(self.directory.glob("*.safetensors")) if self.directory else set()
        if self.directory and len(paths) > 1 and self.entries:
            merged = write_measurement(
                self.directory, self.get_measurement(self.windows)
            )
            with wrap_errors(f"cannot compact {self.directory}"):
                for path in paths - {merged}:
                    path.unlink()


class HiddenStateCache(WindowIndex[Path]):
    """The reference's hidden states, which stay in `directory` until they are needed.

    With the reference's LM head they reproduce its logits exactly, at a thirtieth of
    the size for Llama 3 8B, so the two models are never in memory together.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory
        self.unverified_paths: set[Path] = set()
        for path in sorted(directory.glob("*.safetensors")):
            with skip_corrupt_batch(path):
                self.index_batch(read_windows(path), path)
                self.unverified_paths.add(path)

    def has_states(self, window: TextWindow) -> bool:
        """Return whether `window` is cached. A file is verified when first needed."""
        if window not in self:
            return False
        path, _ = self.locate_rows(window)
        if path in self.unverified_paths:
            self.unverified_paths.remove(path)
            with skip_corrupt_batch(path):
                read_batch(path)
                return True
            self.entries = {
                key: entry for key, entry in self.entries.items() if entry[1] != path
            }
            with wrap_errors(f"cannot delete {path}"):
                path.unlink(missing_ok=True)
        return window in self

    def check_disk_space(self, required_bytes: int) -> None:
        free_bytes = shutil.disk_usage(self.directory.parent).free
        if required_bytes > free_bytes:
            raise PplmeterError(
                f"the reference's hidden states need {required_bytes / 1e6:,.1f} MB, "
                f"and the disk of {self.directory.parent} has {free_bytes / 1e6:,.1f} "
                f"MB free; put {format_option('out')} on another disk, or measure "
                f"less with {format_option('precision')}"
            )

    def save_states(self, windows: list[TextWindow], hidden_states: Array) -> None:
        """Store the `hidden_states` of `windows`: uint8, (scored_tokens, row_bytes)."""
        path = write_batch(self.directory, windows, {"states": hidden_states}, {})
        self.unverified_paths.discard(path)
        self.index_batch(windows, path)

    def load_states(self, windows: Sequence[TextWindow]) -> Array:
        """Return the hidden states of `windows`, as save_states() took them."""
        parts = []
        with wrap_errors(f"cannot read the hidden states in {self.directory}"):
            for path, rows in map(self.locate_rows, windows):
                with safe_open(path, "np") as file:
                    parts.append(file.get_slice("states")[rows])
        return np.concatenate(parts)
