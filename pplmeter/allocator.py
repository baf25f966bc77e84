"""Process-wide memory settings for runs on a CPU. Neither changes a result.

They cannot be undone, so only the command applies them, never a library call.
"""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
TRIM_THRESHOLD_BYTES = 256 * 2**20
MMAP_THRESHOLD_BYTES = 32 * 2**20  # the maximum that mallopt(3) allows
ONEDNN_CACHE_CAPACITY = 128  # a model needs a few kernels for each sequence length


def retain_freed_memory() -> None:
    """Stop glibc from returning each layer's activations to the operating system.

    That saves the page faults of allocating them again, and retains at most
    TRIM_THRESHOLD_BYTES of freed memory.
    """
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)


def limit_onednn_cache() -> None:
    """Cap oneDNN's cache of 1,024 kernels, which takes 1 GB on uneven documents.

    oneDNN and torch's wrapper read these variables when they compile the first kernel.
    """
    for variable in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(variable, str(ONEDNN_CACHE_CAPACITY))
