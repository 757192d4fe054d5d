"""The choice of a device for each process of a command."""

import torch

from fsa_train.common import distributed
from fsa_train.inference.recognizer import find_device


def find_rank_device(name: str) -> torch.device:
    """Return the device that this rank uses.

    Args:
        name: "auto", "cpu", "cuda" or "cuda:N". With several processes, "auto" and "cuda" select
            the GPU that corresponds to the local rank.

    Raises:
        InputError: If this machine has no such device.
    """
    device = find_device(name)
    if device == torch.device("cuda") and distributed.get_world_size() > 1:
        return torch.device("cuda", distributed.get_local_gpu_index())
    return device
