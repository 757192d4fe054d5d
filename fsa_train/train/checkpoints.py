"""Checkpoints: the weights after each epoch, and the state needed to resume from any step."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsa_train.common import storage


class Checkpoints:
    """A directory with `epoch-N.safetensors` for each epoch, and `latest.safetensors`.

    An epoch's file has only the weights. The latest state has the keys `GROUP/NAME`, where GROUP is
    "model", "sums", or the index of a parameter in the optimizer's state.

    Attributes:
        lattice_directory: The subdirectory for the lattices that the phase stores while it runs.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._latest_path = directory / "latest.safetensors"
        self.lattice_directory = directory / "lattices"

    def get_epoch_path(self, epoch: int) -> Path:
        """Return the path of the weights after `epoch`, which counts from 1."""
        return self._directory / f"epoch-{epoch}.safetensors"

    def save_epoch(self, epoch: int, model: nn.Module) -> None:
        """Save the weights of `model` as those after `epoch`."""
        storage.save_tensors(
            self.get_epoch_path(epoch), "checkpoint", model.state_dict(), {"epoch": epoch}
        )

    def save_latest(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        accumulators: Mapping[str, Tensor],
        header: Mapping[str, Any],
    ) -> None:
        """Atomically replace the latest state.

        Args:
            model: The module whose weights are saved.
            optimizer: The optimizer whose per-parameter state is saved, if there is one.
            accumulators: The statistics that the trainer has accumulated in the current epoch.
            header: The progress of training, as JSON values.
        """
        groups = {"model": model.state_dict(), "sums": accumulators}
        if optimizer is not None:
            groups |= optimizer.state_dict()["state"]
        tensors = {
            f"{group}/{name}": tensor
            for group, group_tensors in groups.items()
            for name, tensor in group_tensors.items()
        }
        storage.save_tensors(self._latest_path, "checkpoint", tensors, header)

    def restore_latest(
        self, model: nn.Module, optimizer: torch.optim.Optimizer | None
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Load the latest state into `model` and `optimizer`.

        Returns:
            The accumulators and header of `save_latest`. Both are empty if no state was saved.
        """
        if not self._latest_path.exists():
            return {}, {}
        tensors, header = storage.load_tensors(self._latest_path, "checkpoint")
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            group, name = key.split("/", 1)
            groups[group][name] = tensor
        model.load_state_dict(groups["model"])
        if optimizer is not None:
            state = {int(group): groups[group] for group in groups if group.isdigit()}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        return groups["sums"], header

    def average_epochs(self, epochs: range) -> dict[str, Tensor]:
        """Return a state dict with the mean weights of `epochs`, computed in float64.

        Integer tensors, such as counters, have their values from the last epoch.
        """
        last_weights, _ = storage.load_tensors(self.get_epoch_path(epochs[-1]), "checkpoint")
        sums = {
            name: tensor.double()
            for name, tensor in last_weights.items()
            if tensor.is_floating_point()
        }
        for epoch in epochs[:-1]:
            weights, _ = storage.load_tensors(self.get_epoch_path(epoch), "checkpoint")
            for name, total in sums.items():
                total += weights[name]
        return last_weights | {
            name: (total / len(epochs)).to(last_weights[name].dtype) for name, total in sums.items()
        }
