"""The losses and metrics of training steps, which stay on the device until they are reported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fsa_train.common import distributed

type Scalar = float | Tensor  # A tensor has no dimensions, and is on the device of training.


@dataclass
class LossTotals:
    """Sums over batches, from which the losses per frame are reported.

    Attributes:
        losses: The sum of each loss by name: "objective", and any that the scorer adds.
        frame_count: The number of output frames in the utterances that were not skipped.
        skipped_count: The number of utterances that were too short for their transcripts.
    """

    losses: dict[str, Scalar] = field(default_factory=dict)
    frame_count: int = 0
    skipped_count: int = 0

    def __add__(self, other: "LossTotals") -> "LossTotals":
        names = self.losses | other.losses
        return LossTotals(
            {name: self.losses.get(name, 0) + other.losses.get(name, 0) for name in names},
            self.frame_count + other.frame_count,
            self.skipped_count + other.skipped_count,
        )

    @staticmethod
    def from_header(header: Mapping[str, Any]) -> "LossTotals":
        """Return the sums that `to_header` stored."""
        return LossTotals(header["losses"], header["frames"], header["skipped"])

    def to_header(self) -> dict[str, Any]:
        """Return the sums, which must be on the host, under their keys in the checkpoint format."""
        return {"losses": self.losses, "frames": self.frame_count, "skipped": self.skipped_count}

    def to_host(self) -> "LossTotals":
        """Return the same sums as Python numbers."""
        (losses,) = read_scalars([self.losses])
        return LossTotals(dict(losses), self.frame_count, self.skipped_count)

    def compute_per_frame(self) -> dict[str, float]:
        """Return each loss per frame by name, or an empty dict if there are no frames."""
        if not self.frame_count:
            return {}
        return {name: float(total) / self.frame_count for name, total in self.losses.items()}


def read_scalars(groups: Sequence[Mapping[str, Scalar]]) -> list[dict[str, float]]:
    """Convert the values of all `groups` to Python numbers, with at most one host read."""
    tensors = [value for group in groups for value in group.values() if isinstance(value, Tensor)]
    numbers = iter(torch.stack([tensor.double() for tensor in tensors]).tolist() if tensors else [])
    return [
        {name: next(numbers) if isinstance(item, Tensor) else item for name, item in group.items()}
        for group in groups
    ]


class TotalsReducer:
    """Sums each step's `LossTotals` over the ranks, by exchanging tensors and with no host read.

    A rank with an empty batch does not know the names of the losses. The ranks therefore exchange
    the names in any step in which one of them has a new name, which is normally only the first.

    Args:
        device: The device of the losses.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._names: list[str] = []

    def sum_over_ranks(self, totals: LossTotals) -> LossTotals:
        """Return the sum of all ranks' `totals`. Every rank must call this."""
        if distributed.get_world_size() == 1:
            return totals
        new_names = [name for name in totals.losses if name not in self._names]
        counts = torch.tensor([totals.frame_count, totals.skipped_count, len(new_names)])
        frame_count, skipped_count, new_name_count = distributed.all_reduce_sum(counts).tolist()
        if new_name_count:
            self._names += distributed.all_gather_dicts(dict.fromkeys(new_names))
        losses = torch.zeros(len(self._names), dtype=torch.float64, device=self._device)
        for name, total in totals.losses.items():
            losses[self._names.index(name)].add_(total)
        if self._names:
            distributed.all_reduce_in_place(losses)
        return LossTotals(dict(zip(self._names, losses, strict=True)), frame_count, skipped_count)
