"""run.json: what all rows of an output directory have in common.

The string keys in this module are the file format. The field names are not.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pplmeter.errors import PplmeterError, format_option
from pplmeter.hashing import hash_json
from pplmeter.models.checkpoint import ModelIdentity
from pplmeter.storage.atomic_write import write_atomically

FORMAT_VERSION = 2
MANIFEST_NAME = "run.json"
JsonObject = dict[str, Any]


class CorruptManifestError(PplmeterError):
    """Nothing can be added to the directory, though its rows can still be read."""


@dataclass(frozen=True)
class RunIdentity:
    """All that determines the metrics of a window: the model and the token ids."""

    model: ModelIdentity
    tokens_sha256: str
    prefix: tuple[int, ...]
    variant: int = 0  # counts loaded models that agree in all else, but not in outputs

    @property
    def fingerprint(self) -> str:
        variant = {"variant": self.variant} if self.variant else {}
        return hash_json(self.to_json() | variant)

    def to_json(self) -> JsonObject:
        """Omit a `runtime` of None, since stored fingerprints hash these keys."""
        runtime = {"runtime": self.model.runtime} if self.model.runtime else {}
        return {
            "revision": self.model.revision,
            "dtype": self.model.dtype,
            "device": self.model.device_type,
            "quantiser": self.model.quantizer,
            "loaded": self.model.contents_sha256,
            "tokens": self.tokens_sha256,
            "prefix": list(self.prefix),
            **runtime,
        }

    @staticmethod
    def from_json(value: JsonObject) -> RunIdentity:
        model = ModelIdentity(
            revision=value["revision"],
            dtype=value["dtype"],
            device_type=value["device"],
            quantizer=value["quantiser"],
            contents_sha256=value["loaded"],
            runtime=value.get("runtime"),
        )
        return RunIdentity(model, value["tokens"], tuple(value["prefix"]))


@dataclass(frozen=True)
class RunConditions:
    """All that determines the windows."""

    text_sha256: str | None  # None under max_tokens, which may read only a part
    protocol: str
    window: int
    strides: tuple[int, ...]
    max_tokens: int | None

    def to_json(self) -> JsonObject:
        return {
            "text": self.text_sha256,
            "protocol": self.protocol,
            "window": self.window,
            "strides": list(self.strides),
            "max_tokens": self.max_tokens,
        }

    @staticmethod
    def from_json(value: JsonObject) -> RunConditions:
        return RunConditions(
            value["text"],
            value["protocol"],
            value["window"],
            tuple(value["strides"]),
            value["max_tokens"],
        )


class Format1Model(NamedTuple):
    """One of the fixed set of models that a run.json of format 1 lists."""

    identity: RunIdentity
    sample_size: int | None
    seed: int

    @staticmethod
    def from_json(value: JsonObject) -> Format1Model:
        suffix = value["model"].rpartition(":")[2]
        renamed = {
            "quantiser": suffix if suffix in ("int8", "nf4") else None,
            "tokens": value["tokens_sha256"],
            "prefix": [] if value["bos"] is None else [value["bos"]],
        }
        sample_size, seed = value["sample"] or (None, 0)
        return Format1Model(RunIdentity.from_json(value | renamed), sample_size, seed)


@dataclass(frozen=True)
class Manifest:
    conditions: RunConditions
    reference: RunIdentity
    has_default_window: bool
    format_version: int = FORMAT_VERSION
    # Retained verbatim after a migration, which moves each model's metrics on demand.
    format_1_entries: list[JsonObject] = field(default_factory=list)

    @property
    def format_1_models(self) -> list[Format1Model]:
        return [Format1Model.from_json(entry) for entry in self.format_1_entries]

    def find_differences(self, other: Manifest) -> list[str]:
        """Return the stored keys whose values make `other` a different run."""
        values, other_values = (
            manifest.conditions.to_json() | manifest.reference.to_json()
            for manifest in (self, other)
        )
        return [
            key
            for key in values | other_values
            if values.get(key) != other_values.get(key)
        ]


def parse_format_1(entries: list[JsonObject]) -> Manifest:
    """Convert the `entries` of a run.json of format 1. The first is the reference."""
    first = entries[0]
    text_sha256 = None if first["max_tokens"] else first["text_sha256"]
    return Manifest(
        RunConditions.from_json(first | {"text": text_sha256}),
        Format1Model.from_json(first).identity,
        has_default_window=False,
        format_version=1,
        format_1_entries=entries,
    )


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest of `directory` in any format, or None if it has none."""
    path = directory / MANIFEST_NAME
    if not path.exists():
        return None
    try:
        value = json.loads(path.read_bytes())
        if value["format"] == 1:
            return parse_format_1(value["run"])
        if value["format"] == FORMAT_VERSION:
            return Manifest(
                RunConditions.from_json(value["conditions"]),
                RunIdentity.from_json(value["reference"]),
                value["default_window"],
                format_1_entries=value.get("format_1", []),
            )
    except ValueError, LookupError, TypeError:
        raise CorruptManifestError(
            f"{path} is corrupt; `pplmeter report` still prints the finished rows, "
            f"but to measure more, give {format_option('out')} a new directory"
        ) from None
    raise PplmeterError(f"{directory} has format {value['format']}; upgrade lossbook")


def write_manifest(directory: Path, manifest: Manifest) -> None:
    """Write `manifest` to `directory` in the current format."""
    value = {
        "format": FORMAT_VERSION,
        "conditions": manifest.conditions.to_json(),
        "reference": manifest.reference.to_json(),
        "default_window": manifest.has_default_window,
    }
    if manifest.format_1_entries:
        value["format_1"] = manifest.format_1_entries
    write_atomically(directory / MANIFEST_NAME, json.dumps(value, indent=1).encode())
