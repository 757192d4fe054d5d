"""Decorators that compile numba kernels.

A kernel is a compiled function that Python calls. An inline function is one that only kernels
call, and that is compiled into them.
"""

from collections.abc import Callable
from typing import Any

import numba

from fsa_train.jit.kernel_cache import enable_disk_cache


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Return `function` as a kernel: compiled on first use, cached on disk, run without the GIL."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    enable_disk_cache(dispatcher)
    return dispatcher


def compile_inline[F: Callable[..., Any]](function: F, **options: Any) -> F:
    """Return `function` as an inline function, which has no Python entry point.

    Args:
        function: A function that only kernels call.
        **options: Further options for `numba.njit`.
    """
    options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(error_model="numpy", forceinline=True, **options)(function)


def compile_inline_without_refcount[F: Callable[..., Any]](function: F) -> F:
    """Return `function` as an inline function that does not count references to its arrays.

    This saves time at each call. `function` must not allocate any array.
    """
    return compile_inline(function, _nrt=False)
