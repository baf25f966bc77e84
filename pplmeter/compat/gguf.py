"""The private names of gguf that pplmeter depends on."""

import struct
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

MAX_PARSED_ARRAY_LENGTH = 200  # only the arrays of a vocabulary are longer
ARRAY_HEADER = struct.Struct("<IQ")  # the element type and the length
STRING_HEADER = struct.Struct("<Q")  # the length in bytes


class LazyGgufReader(gguf.GGUFReader):
    """Leaves long arrays unparsed: GGUFReader takes seconds for a vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == GGUFValueType.ARRAY:
            value_type, length = ARRAY_HEADER.unpack_from(self.data.data, orig_offs)
            if length > MAX_PARSED_ARRAY_LENGTH and self.byte_order == "I":
                elements = self.data.data[orig_offs + ARRAY_HEADER.size :]
                size = ARRAY_HEADER.size + count_bytes(elements, value_type, length)
                raw = self.data[orig_offs : orig_offs + size]
                return size, [raw], [], [GGUFValueType.ARRAY, GGUFValueType(value_type)]
        return super()._get_field_parts(orig_offs, raw_type)


def get_numpy_dtype(value_type: int) -> np.dtype[Any]:
    return np.dtype(gguf.GGUFReader.gguf_scalar_to_np[GGUFValueType(value_type)])


def count_bytes(elements: memoryview, value_type: int, length: int) -> int:
    """Return the size of the first `length` values of `value_type` in `elements`."""
    if value_type != GGUFValueType.STRING:
        return length * get_numpy_dtype(value_type).itemsize
    offset = 0
    for _ in range(length):
        offset += STRING_HEADER.size + STRING_HEADER.unpack_from(elements, offset)[0]
    return offset


def parse_array(raw: bytes) -> list[Any]:
    """Parse the `raw` bytes of an array that LazyGgufReader has skipped."""
    value_type, length = ARRAY_HEADER.unpack_from(raw)
    if value_type != GGUFValueType.STRING:
        dtype = get_numpy_dtype(value_type)
        return list(np.frombuffer(raw, dtype, length, ARRAY_HEADER.size).tolist())
    strings, stop = [], ARRAY_HEADER.size
    for _ in range(length):
        start = stop + STRING_HEADER.size
        stop = start + int.from_bytes(raw[stop:start], "little")
        strings.append(raw[start:stop].decode(errors="replace"))
    return strings
