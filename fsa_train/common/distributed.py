"""Collective operations among the processes (ranks) that `torchrun` starts for a command.

Outside `open_process_group`, the world size is 1, even if the caller has initialized a process
group of their own. Every rank must call the collective operations, in the same order.
"""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from fsa_train.common.errors import InputError

# The other ranks wait while rank 0 prepares an entire corpus.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
_is_group_open = False


@contextmanager
def open_process_group() -> Iterator[None]:
    """Initialize a process group for the duration of the block, if `WORLD_SIZE` exceeds 1.

    If the block raises in a rank of the group, that rank prints the error and exits with status 1.
    """
    global _is_group_open
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    # NCCL needs a separate GPU for each rank. CPU tensors always go through Gloo.
    has_gpu_per_rank = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if torch.cuda.is_available():
        torch.cuda.set_device(get_local_gpu_index())
    backend = "cpu:gloo,cuda:nccl" if has_gpu_per_rank else "gloo"
    distributed.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    _is_group_open = True
    try:
        yield
    except BaseException as error:
        _report_error_and_exit(error)
    _is_group_open = False
    distributed.destroy_process_group()


def _report_error_and_exit(error: BaseException) -> NoReturn:
    """Print `error` and exit without group teardown or exit handlers, which can block on peers."""
    try:
        if isinstance(error, InputError):
            print(f"fsa-train: error: {error}", file=sys.stderr)
        else:
            traceback.print_exception(error)
        sys.stderr.flush()
        sys.stdout.flush()
    finally:
        os._exit(1)


def get_world_size() -> int:
    """Return the number of ranks."""
    return distributed.get_world_size() if _is_group_open else 1


def get_rank() -> int:
    """Return the rank of this process, from 0 to the world size minus 1."""
    return distributed.get_rank() if _is_group_open else 0


def shard_items[T](items: Sequence[T]) -> list[T]:
    """Return this rank's shard of `items`, which are distributed round-robin."""
    return list(items[get_rank() :: get_world_size()])


def shard_items_evenly[T](items: Sequence[T], padding: T) -> list[T]:
    """Return this rank's shard of `items`, extended with `padding` to the same length on all ranks.

    Equal lengths ensure that no rank waits for a training step that another never takes.
    """
    padding_count = -len(items) % get_world_size()
    return shard_items([*items, *[padding] * padding_count])


def wait_for_all_ranks() -> None:
    """Block until every rank has called this function."""
    all_gather_objects(None)


def all_gather_objects[T](value: T) -> list[T]:
    """Return the `value` of every rank, in order of rank. It must be picklable."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        distributed.all_gather_object(values, value)
    return values


def all_gather_dicts[K, V](local_dict: dict[K, V]) -> dict[K, V]:
    """Return the union of every rank's `local_dict`. For a repeated key, the highest rank wins."""
    return {key: value for shard in all_gather_objects(local_dict) for key, value in shard.items()}


def all_reduce_sum(values: Tensor) -> Tensor:
    """Return the elementwise sum of `values` over the ranks, as a new detached CPU tensor."""
    values = values.detach().to("cpu", copy=True)
    all_reduce_in_place(values)
    return values


def all_reduce_in_place(values: Tensor) -> None:
    """Replace `values` by their sum over the ranks. Under NCCL, the host does not wait for it."""
    if get_world_size() > 1:
        distributed.all_reduce(values)


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only, and return its result on every rank.

    Raises:
        InputError: On every rank, if `function` raised it.
    """
    outcome: Any = None
    if get_rank() == 0:
        try:
            outcome = function()
        except InputError as error:
            outcome = error
    outcome = all_gather_objects(outcome)[0]
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def get_local_gpu_index() -> int:
    """Return the index of this rank's GPU. Ranks share GPUs if the machine has too few."""
    return int(os.environ.get("LOCAL_RANK", 0)) % max(torch.cuda.device_count(), 1)
