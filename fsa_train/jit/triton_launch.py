"""Launches of Triton kernels on the device that holds their tensors."""

import contextlib
from typing import Any

import torch
import triton

from fsa_train.common.errors import InputError


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch a Triton kernel on the device of its first argument, with fused multiply-adds.

    Args:
        kernel: A function decorated with `triton.jit`.
        grid: The number of programs along each axis.
        *arguments: The kernel's arguments. The first must be a tensor.
        **options: The kernel's compile-time constants, and launch options such as `num_warps`.

    Raises:
        InputError: If the tensor is not on a GPU and Triton's interpreter is disabled.
    """
    device = arguments[0].device
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        start_kernel(kernel, grid, *arguments, **options, enable_fp_fusion=True)


def start_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch `kernel` on the current device, with the arguments of `launch_kernel`.

    Tests replace this function in order to compile the kernels without running them.
    """
    device = arguments[0].device
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise InputError(
            "the triton engine needs scores on a GPU, or TRITON_INTERPRET=1; "
            f"the scores are on {device}"
        )
    kernel[grid](*arguments, **options)
