"""The interface through which a caller divides decoding among several processes.

This package does not use torch.distributed. A command that runs under `torchrun` passes the module
`fsa_train.common.distributed`, which implements `ProcessGroup`.
"""

from collections.abc import Sequence
from typing import Protocol


class ProcessGroup(Protocol):
    """The processes (ranks) that decode one corpus together."""

    def get_rank(self) -> int:
        """Return the index of this process in the group."""

    def shard_items[T](self, items: Sequence[T], /) -> list[T]:
        """Return the subset of `items` that this rank processes."""

    def all_gather_objects[T](self, value: T, /) -> list[T]:
        """Return the `value` of each rank, in rank order. Every rank must make the call."""


class _SingleProcess:
    """A `ProcessGroup` that has only the calling process."""

    def get_rank(self) -> int:
        """Return 0."""
        return 0

    def shard_items[T](self, items: Sequence[T], /) -> list[T]:
        """Return all of `items`."""
        return list(items)

    def all_gather_objects[T](self, value: T, /) -> list[T]:
        """Return a list that holds only `value`."""
        return [value]


SINGLE_PROCESS: ProcessGroup = _SingleProcess()
