"""The safetensors files in which the caches store one batch each.

The `windows` array lists the batch's TextWindows, and every other array has a row for
each scored token. The string keys in this module are the file format.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from pplmeter.backends.base import Fallback, RuntimeInfo
from pplmeter.core.distributions import Array
from pplmeter.data.windows import TextWindow
from pplmeter.errors import warn
from pplmeter.hashing import hash_json
from pplmeter.metrics.measurement import Measurement
from pplmeter.models.checkpoint import ModelInfo
from pplmeter.storage.atomic_write import write_atomically
from pplmeter.storage.manifest import JsonObject

# A file without "slower_kernels" marks a lost benchmark only by this start of a reason.
LEGACY_SLOWER_REASON = "no faster on this machine"
# Likewise for "unmeasured", which only the wording of the caveats showed.
LEGACY_UNMEASURED = re.compile(
    "KV cache was not exercised|and any rounding of activations, were not exercised"
    "|so it was put on the reference"
)


class CorruptBatchError(Exception):
    """A file's contents are not what was written."""


def compute_checksum(tensors: dict[str, Array], header: dict[str, str]) -> str:
    """Return the CRC-32 of the arrays `tensors` and the metadata `header`."""
    checksum = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(np.ascontiguousarray(tensors[name]).data, checksum)
    return str(checksum)


def has_zeroed_data(array: Array) -> bool:
    """Return whether `array` has the zeros that a lost disk write leaves.

    It is the only check possible on a file of an older release, with no checksum.
    """
    data = array.tobytes()
    return data.endswith(bytes(4)) or bytes(64) in data


def write_batch(
    directory: Path,
    windows: list[TextWindow],
    arrays: dict[str, Array],
    metadata: dict[str, object],
) -> Path:
    """Write the `arrays` of `windows` to `directory`, with `metadata` as JSON."""
    path = directory / f"{hash_json(windows)}.safetensors"
    tensors = arrays | {"windows": np.array(windows, np.int64)}
    header = {key: json.dumps(value) for key, value in metadata.items()}
    header["crc32"] = compute_checksum(tensors, header)
    write_atomically(path, safetensors.numpy.save(tensors, header))
    return path


@contextmanager
def skip_corrupt_batch(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a warning. Its windows count as missing."""
    try:
        yield
    except OSError, SafetensorError, CorruptBatchError, ValueError, LookupError:
        warn(f"{path} is corrupt, so its windows are computed again")


def read_windows(path: Path) -> list[TextWindow]:
    """Return the windows of the batch at `path`, without verifying it."""
    with safe_open(path, "np") as file:
        return [TextWindow(*row) for row in file.get_tensor("windows").tolist()]


def has_checksum(path: Path) -> bool:
    """Return whether the batch at `path` has one. Release 0.2.0 wrote none."""
    with safe_open(path, "np") as file:
        return "crc32" in (file.metadata() or {})


def read_batch(path: Path) -> tuple[dict[str, Array], JsonObject]:
    """Return the verified arrays and metadata of the batch at `path`."""
    with safe_open(path, "np") as file:
        header = file.metadata() or {}
        tensors = {key: file.get_tensor(key) for key in file.keys()}
    if checksum := header.pop("crc32", None):
        is_corrupt = checksum != compute_checksum(tensors, header)
    else:
        is_corrupt = has_zeroed_data(tensors["loss" if "loss" in tensors else "states"])
    if is_corrupt:
        raise CorruptBatchError
    del tensors["windows"]
    return tensors, {key: json.loads(text) for key, text in header.items()}


def write_measurement(directory: Path, measurement: Measurement) -> Path:
    runtime_info = measurement.runtime_info
    fallbacks = runtime_info.fallbacks.items()
    facts: JsonObject = {
        "versions": dict(runtime_info.versions),
        "shortcuts": runtime_info.optimizations,
        "fallbacks": {name: fallback.reason for name, fallback in fallbacks},
    }
    if model_info := measurement.model_info:
        facts |= {
            "dtype": model_info.dtype,
            "quantization": model_info.quantization,
            "device": model_info.device,
            "weights_bytes": model_info.weights_bytes,
            "stored_bytes": model_info.stored_bytes,
            "bits_per_weight": model_info.bits_per_weight,
            "caveats": model_info.caveats,
        }
    metadata: dict[str, object] = {
        "notes": {"facts": facts, "seconds": measurement.seconds},
        "unmeasured": model_info.unmeasured if model_info else [],
        "slower_kernels": [name for name, fallback in fallbacks if fallback.is_slower],
    }
    return write_batch(directory, measurement.windows, measurement.metrics, metadata)


def read_measurement(path: Path) -> Measurement:
    metrics, metadata = read_batch(path)
    notes = metadata["notes"]
    return Measurement(
        read_windows(path),
        metrics,
        notes["seconds"],
        parse_model_info(notes["facts"], metadata.get("unmeasured")),
        parse_runtime_info(notes["facts"], metadata.get("slower_kernels")),
    )


def find_unmeasured(caveats: Iterable[str]) -> list[str]:
    """Return the `caveats` of an older release that keep a gate from passing."""
    return [caveat for caveat in caveats if LEGACY_UNMEASURED.search(caveat)]


def parse_model_info(
    facts: JsonObject, unmeasured: list[str] | None = None
) -> ModelInfo | None:
    """Return the model's part of the stored `facts`, if it was recorded.

    `unmeasured` is the ModelInfo field of that name, if the file has it.
    """
    if "dtype" not in facts:
        return None
    caveats = tuple(facts.get("caveats", ()))
    return ModelInfo(
        dtype=facts["dtype"],
        quantization=facts["quantization"],
        device=facts["device"],
        weights_bytes=facts["weights_bytes"],
        stored_bytes=facts.get("stored_bytes"),
        bits_per_weight=facts.get("bits_per_weight"),
        caveats=caveats,
        unmeasured=tuple(
            find_unmeasured(caveats) if unmeasured is None else unmeasured
        ),
    )


def parse_runtime_info(
    facts: JsonObject, slower_kernels: list[str] | None = None
) -> RuntimeInfo:
    """Return the runtime's part of the stored `facts`.

    `slower_kernels` names the fallbacks that lost a benchmark, if the file lists them.
    """
    reasons = facts.get("fallbacks", {})
    if slower_kernels is None:
        slower_kernels = [
            name for name in reasons if reasons[name].startswith(LEGACY_SLOWER_REASON)
        ]
    return RuntimeInfo(
        optimizations=tuple(facts["shortcuts"]),
        fallbacks={
            name: Fallback(reason, name in slower_kernels)
            for name, reason in reasons.items()
        },
        versions=facts["versions"],
    )
