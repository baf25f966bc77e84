"""Kernels that Numba compiles for the host CPU. Importing Numba is slow."""
