"""Find the shards of a GGUF model, and read their headers and tensors."""

import math
import os
import re
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from pplmeter.compat.gguf import LazyGgufReader
from pplmeter.core.distributions import Array
from pplmeter.errors import PplmeterError
from pplmeter.models.file_fingerprint import FileFingerprint
from pplmeter.models.model_spec import GGUF_TYPE, ModelNotFoundError, is_gguf_filename
from pplmeter.models.repository import ModelRepository

SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def find_shards(repository: ModelRepository, selector: str | None) -> list[Path]:
    """Return the files of one model. `selector` is a filename, a type or None."""
    is_filename = selector and (
        is_gguf_filename(selector)
        or (not repository.revision and repository.find_file(selector))
    )
    filename = str(selector) if is_filename else choose_file(repository, selector)
    if not (match := SHARD_SUFFIX.search(filename)):
        return [repository.get_file(filename)]
    return [
        repository.get_file(SHARD_SUFFIX.sub(rf"-{number:05}-of-\2", filename))
        for number in range(1, int(match[2]) + 1)
    ]


def choose_file(repository: ModelRepository, quantization_type: str | None) -> str:
    """Return the first shard of the only model, or the only one of this type."""
    first_shards: dict[str, str] = {}
    for filename in filter(is_gguf_filename, repository.list_files()):
        if not is_auxiliary_file(filename):
            first_shards.setdefault(SHARD_SUFFIX.sub("", filename), filename)
    matches = list(first_shards)
    if quantization_type:
        matches = filter_by_type(matches, quantization_type)
    if len(matches) == 1:
        return first_shards[matches[0]]
    choices = ", ".join(first_shards[name] for name in matches or first_shards)
    if matches:
        raise PplmeterError(
            f"{repository.path} contains several GGUF files; name one: {choices}"
        )
    qualifier = f"of type {quantization_type}" if quantization_type else "model"
    raise ModelNotFoundError(
        f"{repository.path} contains no GGUF {qualifier}; it has {choices or 'none'}"
    )


def is_auxiliary_file(filename: str) -> bool:
    """Return whether `filename` is a vision projector or an importance matrix.

    A model may have "imatrix" in its name too, but then the name includes its type.
    """
    name = Path(filename).name.lower()
    has_type = any(map(GGUF_TYPE.fullmatch, re.split(r"[-.]", name)))
    return "mmproj" in name or ("imatrix" in name and not has_type)


def filter_by_type(filenames: list[str], quantization_type: str) -> list[str]:
    """Return the `filenames` that end in `quantization_type`.

    UD-Q4_K_M is another quantization than Q4_K_M, and matches it only as a fallback.
    """
    ending = rf"{re.escape(quantization_type)}\.gguf$"
    matches = [name for name in filenames if re.search(f"(?i)(^|[-._/]){ending}", name)]
    dynamic = re.compile(f"(?i)(^|[-._/])UD[-_]{ending}")
    return [name for name in matches if not dynamic.search(name)] or matches


def pin_shards(
    repository: ModelRepository, shards: list[Path]
) -> tuple[str, tuple[FileFingerprint, ...]]:
    """Return the revision of `shards`, and a fingerprint if `repository` is local."""
    revision, fingerprints = repository.pin_files(lambda: shards)
    if repository.revision:  # one commit contains every type of the model
        revision += shards[0].as_posix().rpartition(f"/{revision}")[2]
    return revision, fingerprints


def format_selected_file(name: str, shards: list[Path]) -> str:
    """Return " (FILENAME)" for the first of `shards`, or "" if `name` has one."""
    has_filename = ".gguf" in name.lower() or os.path.isfile(name)
    return "" if has_filename else f" ({shards[0].name})"


class GgufFile:
    """The files `shards` as one, with the `fields` and `tensors` of a GGUFReader."""

    def __init__(self, shards: list[Path]) -> None:
        readers = [read_shard(path) for path in shards]
        self.shards, self.fields = shards, readers[0].fields
        self.tensors = [*reader.tensors for reader in readers]
        self.tensors_by_name = {tensor.name: tensor for tensor in self.tensors}
        self.architecture = self.get_value("general.architecture")
        tensor_count = len(self.tensors_by_name)
        if self.get_value("split.tensors.count", tensor_count) != tensor_count:
            raise ValueError("it is one part of a split GGUF; keep the parts' names")
        if (file_type := self.get_value("general.type", "model")) != "model":
            raise ValueError(f"it is not a model: general.type is {file_type}")

    def get_value(self, key: str, default: Any = None) -> Any:
        """Return the header's `key`. A long array is bytes, for parse_array()."""
        if (field := self.fields.get(key)) is None:
            return default
        is_unparsed = not field.data and len(field.types) > 1
        return field.parts[-1].tobytes() if is_unparsed else field.contents()

    def get_hyperparameter(self, key: str, default: Any = None) -> Any:
        """Return the header's value of ARCHITECTURE.`key`."""
        return self.get_value(f"{self.architecture}.{key}", default)

    @property
    def type_name(self) -> str:
        """The type that llama-quantize recorded, or else that of the largest tensor."""
        names = {member.value: member.name for member in gguf.LlamaFileType}
        if name := names.get(self.get_value("general.file_type")):
            return name.partition("_")[2] or name
        tensors = [t for t in self.tensors if t.name.startswith("blk.")] or self.tensors
        return max(tensors, key=lambda tensor: tensor.n_elements).tensor_type.name


def read_shard(path: Path) -> LazyGgufReader:
    try:
        reader = LazyGgufReader(path)
    except (ValueError, IndexError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise ValueError(f"{error}; try pip install -U gguf") from error
        raise ValueError(f"{path.name} is truncated or corrupt ({error})") from error
    if reader.byte_order != "I":
        raise ValueError(f"{path.name} does not have this machine's byte order")
    return reader


def dequantize_array(data: Array, tensor_type: gguf.GGMLQuantizationType) -> Array:
    """Return `data`, whole rows of a tensor of `tensor_type`, as a new float32 array.

    gguf.dequantize takes 16 rows at a time, and is twice as fast with longer rows.
    """
    data = np.asarray(data)
    if data.dtype != np.uint8:
        return data.astype(np.float32)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    blocks_per_row = math.gcd(data.size // block_bytes, 16_384 // block_size)
    rows = data.reshape(-1, blocks_per_row * block_bytes)
    return gguf.dequantize(rows, tensor_type).reshape(*data.shape[:-1], -1)


def can_dequantize(tensor_type: gguf.GGMLQuantizationType) -> bool:
    """Return whether the installed gguf package implements `tensor_type`."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    try:
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), tensor_type)
    except NotImplementedError:
        return False
    return True
