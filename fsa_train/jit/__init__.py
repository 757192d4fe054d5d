"""Kernel support: numba decorators, threads, SIMD vectors, hash tables and Triton launches."""
