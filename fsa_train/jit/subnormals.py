"""Control of the processor's handling of subnormal floating-point numbers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def flush_subnormals() -> Iterator[None]:
    """Treat subnormal numbers as 0 in this thread. Some processors are 100 times slower on them."""
    was_flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
