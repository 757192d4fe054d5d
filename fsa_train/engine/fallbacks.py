"""Counts of the utterances for which forward-backward falls back to a slower computation.

The fastest kernels work on rescaled probabilities, and bound the error that underflow can cause.
An utterance that is outside the bound is computed again, in float64 or in the log domain.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from torch import Tensor

type FallbackTier = Literal["attempted", "float64", "log domain"]

_active_counts = ContextVar[dict[FallbackTier, Any] | None]("fallback counts", default=None)


@contextmanager
def count_fallbacks() -> Iterator[Counter[FallbackTier]]:
    """Count the utterances that this thread intersects within the `with` block.

    Yields:
        A counter, which is filled when the block ends. "attempted" counts the utterances given to
        a batched kernel on rescaled probabilities, which takes a shared graph. "float64" and
        "log domain" count those of them that were outside its underflow bound, and were computed
        again in that way.
    """
    counts = Counter[FallbackTier]()
    sums: dict[FallbackTier, Any] = {}  # Each is an int, or a scalar tensor on the scores' device.
    token = _active_counts.set(sums)
    try:
        yield counts
    finally:
        _active_counts.reset(token)
    counts.update({tier: int(total) for tier, total in sums.items()})


def record_utterances(tier: FallbackTier, utterance_count: int | Tensor) -> None:
    """Add `utterance_count` to `tier` in the enclosing `count_fallbacks`, if there is one."""
    sums = _active_counts.get()
    if sums is not None:
        sums[tier] = sums.get(tier, 0) + utterance_count
