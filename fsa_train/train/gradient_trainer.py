"""Training of a scorer by gradient descent on a sequence loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fsa_train.common import distributed
from fsa_train.data.batches import InputBatch
from fsa_train.train.optimizers import compute_learning_rate, make_optimizer, step_if_finite
from fsa_train.train.statistics import LossTotals, Scalar
from fsa_train.train.trainer import Trainer


class GradientTrainer(Trainer):
    """Trains with the optimizer and the learning-rate schedule of its settings.

    The arguments are those of `Trainer`.
    """

    optimizer: torch.optim.Optimizer

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._parameters = [
            parameter for parameter in self.model.parameters() if parameter.requires_grad
        ]
        self.optimizer = make_optimizer(self.model, self.settings)
        precision = self.settings.precision
        self._uses_bfloat16 = precision == "bfloat16" or (
            precision == "auto" and has_fast_bfloat16(self.device)
        )
        self._loss_function: Callable[[InputBatch], Tensor] = self._compute_local_loss
        if distributed.get_world_size() > 1:
            wrapper = _DdpLossWrapper(self.model, self._compute_local_loss)
            self._loss_function = DistributedDataParallel(wrapper)

    def _compute_local_loss(self, batch: InputBatch) -> Tensor:
        """Return the summed loss of this rank's batch, and set `_local_totals`."""
        if not batch.ids:
            self._local_totals = LossTotals()
            return torch.zeros((), device=self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._uses_bfloat16):
            output = batch.run_scorer(self.scorer, self.device)
        loss, self._local_totals = self.compute_loss(batch, output)
        return loss

    def train_batch(
        self, batch: InputBatch, progress_fraction: float
    ) -> tuple[LossTotals, dict[str, Scalar]]:
        """Take one optimizer step on the mean loss per frame. See `Trainer.train_batch`."""
        loss = self._loss_function(batch)
        totals = self.totals_reducer.sum_over_ranks(self._local_totals)
        self.optimizer.zero_grad()
        # DistributedDataParallel averages over ranks. This scale makes that a mean over all frames.
        loss_scale = distributed.get_world_size() / max(totals.frame_count, 1)
        (loss * loss_scale).backward()
        if not totals.frame_count:
            return totals, {}
        max_norm = self.settings.max_gradient_norm
        gradient_norm = nn.utils.clip_grad_norm_(self._parameters, max_norm)
        mean_loss = sum(totals.losses.values()) / totals.frame_count
        learning_rate = compute_learning_rate(self.settings, progress_fraction)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        step_if_finite(self.optimizer, gradient_norm + mean_loss)
        return totals, {
            "loss": mean_loss,
            "learning_rate": learning_rate,
            "gradient_norm": gradient_norm,
        }


class _DdpLossWrapper(nn.Module):
    """Makes a loss depend on every parameter of `model`, with a zero gradient if it is unused.

    DistributedDataParallel waits for the gradient of every parameter, so one that this rank did
    not use would block the other ranks.
    """

    def __init__(self, model: nn.Module, loss_function: Callable[[InputBatch], Tensor]) -> None:
        super().__init__()
        self.model = model
        self._loss_function = loss_function

    def forward(self, batch: InputBatch) -> Tensor:
        """Return the scalar loss of `batch`."""
        loss = self._loss_function(batch)
        parameter_sum = sum(
            parameter.sum() for parameter in self.parameters() if parameter.requires_grad
        )
        return loss + 0 * parameter_sum


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
