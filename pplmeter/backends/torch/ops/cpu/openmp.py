"""Launch a compiled kernel on torch's OpenMP threads.

Those threads spin for a while after each torch operation, so a second thread pool would
contend with them for the cores.

A kernel's `arguments` point to an int64 table with COLUMN_COUNT columns. The first row
holds two atomic counters and then the scalars, as float64. Each later row describes a
tensor: its address, four sizes and four strides.
"""

import ctypes
import struct
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import carray, cfunc, types
from numba.extending import intrinsic, register_jitable
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from pplmeter.backends.torch.ops.cpu.simd import LANE_COUNT
from pplmeter.backends.torch.ops.tensors import is_cpu_float32
from pplmeter.compat.numba import clear_disk_cache
from pplmeter.compat.torch import load_extension_library

COLUMN_COUNT = 9
THREAD_COUNTER, TASK_COUNTER, FIRST_SCALAR = 0, 1, 2  # columns of the first row
SOURCE_CHECKSUM = zlib.crc32(
    b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
)


def describe_tensor(tensor: Tensor) -> list[int]:
    """Return the row of the argument table for `tensor`, of at most four axes."""
    if not is_cpu_float32(tensor):
        raise TypeError(
            "a compiled kernel reads only float32 on a CPU; got a "
            f"{type(tensor).__name__} of {tensor.dtype} on {tensor.device}"
        )
    padding = [1] * (4 - tensor.dim())
    return [tensor.data_ptr(), *padding, *tensor.shape, *padding, *tensor.stride()]


@cache
def compile_kernel(kernel: Callable[[Any], None]) -> Any:
    """Return `kernel` as a C callback, from Numba's cache if that can be read."""
    signature = types.none(types.CPointer(types.int64))
    compile_callback = cfunc(signature, cache=True, error_model="numpy")
    try:
        return compile_callback(kernel)
    except Exception:  # unpickling a damaged file can raise an error of any type
        clear_disk_cache(kernel)
        return compile_callback(kernel)


def parallelize_kernel(kernel: Callable[[Any], None]) -> Callable[..., None]:
    """Return a launcher that runs `kernel` on every thread, compiling it lazily."""
    run_parallel = load_extension_library().GOMP_parallel  # what `omp parallel` calls
    run_parallel.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2
    run_parallel.restype = None
    # Numba's cache is keyed by name, and is invalidated only by the kernel's own file.
    kernel.__qualname__ += f"_{LANE_COUNT}_{SOURCE_CHECKSUM:x}"

    def launch_kernel(*tensors: Tensor, scalars: Sequence[float] = ()) -> None:
        cells = [*describe_tensor(tensor) for tensor in tensors]
        arguments = (ctypes.c_int64 * (COLUMN_COUNT + len(cells)))()
        struct.pack_into(f"{len(scalars)}d", arguments, 8 * FIRST_SCALAR, *scalars)
        struct.pack_into(f"{len(cells)}q", arguments, 8 * COLUMN_COUNT, *cells)
        run_parallel(
            compile_kernel(kernel).address, arguments, torch.get_num_threads(), 0
        )

    return launch_kernel


@intrinsic
def fetch_and_increment(_: Any, arguments: Any, counter: Any) -> Any:
    """Atomically increment the column `counter`, and return its previous value."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, one = builder.gep(values[0], values[1:]), values[1].type(1)
        return builder.atomic_rmw("add", address, one, "monotonic")

    return types.int64(arguments, types.int64), generate_code


@intrinsic
def to_float_pointer(_: Any, address: Any) -> Any:
    pointer_type = types.CPointer(types.float32)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64), generate_code


@register_jitable
def get_tensor(arguments: Any, index: int) -> Any:
    """Return tensor `index` as a strided array, with leading axes added to make 4."""
    row = carray(arguments, (index + 2, COLUMN_COUNT))[index + 1]
    shape = row[1], row[2], row[3], row[4]
    byte_strides = 4 * row[5], 4 * row[6], 4 * row[7], 4 * row[8]
    return as_strided(carray(to_float_pointer(row[0]), 1), shape, byte_strides)


@register_jitable
def get_matrix(arguments: Any, index: int) -> Any:
    """Return tensor `index`, which is contiguous with at most two axes, as a matrix."""
    row = carray(arguments, (index + 2, COLUMN_COUNT))[index + 1]
    return carray(to_float_pointer(row[0]), (row[3], row[4]))


@register_jitable
def get_scalar(arguments: Any, index: int) -> Any:
    scalars = carray(arguments, COLUMN_COUNT).view(np.float64)
    return np.float32(scalars[FIRST_SCALAR + index])


@register_jitable
def iter_tasks(arguments: Any, task_count: int) -> Any:
    """Yield this thread's indices in range(`task_count`), scheduled dynamically."""
    task = fetch_and_increment(arguments, TASK_COUNTER)
    while task < task_count:
        yield task
        task = fetch_and_increment(arguments, TASK_COUNTER)
