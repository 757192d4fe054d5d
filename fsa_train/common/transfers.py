"""Copies between the host and a device that do not make the host wait for the device.

A host read, which copies values from a GPU, waits for all queued kernels, and so does a blocking
copy to a GPU. The GPU is then idle until the host has queued more work. Lengths are needed on both
sides, so a device tensor of lengths can have a host copy, from which they are read without waiting.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

# torch never frees pinned memory, so a larger tensor is copied from pageable memory.
_MAX_PINNED_BYTES = 64 << 20

# Maps a device tensor to its host copy, and to its version counter when the two were equal.
_HOST_COPIES = WeakTensorKeyDictionary()


def upload_tensor(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Return `values` on `device`, by a non-blocking copy if they are on the CPU.

    If `values` is already in pinned memory, it must not be modified afterwards.
    """
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    if device.type == "cuda" and tensor.nbytes <= _MAX_PINNED_BYTES:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def upload_lengths(lengths: Tensor, device: torch.device) -> Tensor:
    """Return integer `lengths` on `device`, with a host copy if they come from the CPU."""
    if device.type == "cpu" or not lengths.is_cpu or torch.compiler.is_compiling():
        return lengths.to(device)
    host_lengths = lengths.clone()
    return _attach_host_copy(upload_tensor(host_lengths, device), host_lengths)


def map_lengths(function: Callable[[Tensor], Tensor], lengths: Tensor) -> Tensor:
    """Return `function(lengths)`, with a host copy if `lengths` has one."""
    host_lengths = _find_host_copy(lengths)
    if host_lengths is None:
        return function(lengths)
    return _attach_host_copy(function(lengths), function(host_lengths))


def read_lengths(lengths: Tensor) -> Tensor:
    """Return `lengths` on the CPU. This is a host read only if they have no valid host copy."""
    host_lengths = _find_host_copy(lengths)
    return lengths.cpu() if host_lengths is None else host_lengths.clone()


def _attach_host_copy(lengths: Tensor, host_lengths: Tensor) -> Tensor:
    if not lengths.is_inference():  # An inference tensor has no version counter.
        _HOST_COPIES[lengths] = host_lengths, lengths._version
    return lengths


def _find_host_copy(lengths: Tensor) -> Tensor | None:
    """Return the host copy of `lengths`, or None if it has none or was since modified in place."""
    if lengths.is_cpu or torch.compiler.is_compiling() or lengths not in _HOST_COPIES:
        return None
    host_lengths, version = _HOST_COPIES[lengths]
    return host_lengths if version == lengths._version else None
