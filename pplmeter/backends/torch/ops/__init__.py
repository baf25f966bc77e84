"""Kernels that the optimizations substitute for torch's."""
