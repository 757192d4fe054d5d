"""Runs kernels, which release the GIL, on torch's threads."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch


@functools.cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of one process. Threads do not survive a fork, so each has a separate one."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fsa-train")


# torch's OpenMP threads busy-wait for milliseconds after each torch operation, and would compete
# for the cores with any other threads. Tasks therefore run on the OpenMP threads themselves,
# unless torch lacks this entry point or the process has been forked.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_IMPORTING_PROCESS_ID = os.getpid()
_OpenMpCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run_tasks[T](function: Callable[[T], None], tasks: Iterable[T]) -> None:
    """Call `function` on each task, on up to `torch.get_num_threads()` threads.

    Tasks start in the order given. After one raises an exception no further task starts, and the
    first exception is raised again in the calling thread.
    """
    tasks = list(tasks)
    pending_tasks = iter(tasks)
    errors: list[BaseException] = []
    thread_count = torch.get_num_threads()
    worker_count = min(thread_count, len(tasks))

    def run_pending_tasks(_: object = None) -> None:
        try:
            for task in pending_tasks:
                if not errors:
                    function(task)
        except BaseException as error:
            errors.append(error)

    if worker_count < 2:
        run_pending_tasks()
    elif _gomp_parallel and os.getpid() == _IMPORTING_PROCESS_ID:
        _gomp_parallel(_OpenMpCallback(run_pending_tasks), None, thread_count, 0)
    else:
        list(_get_thread_pool(os.getpid()).map(run_pending_tasks, range(worker_count)))
    if errors:
        raise errors[0]
