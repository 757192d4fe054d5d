"""The optimizers and learning-rate schedules that the `[train]` table can select."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fsa_train.common.errors import InputError
from fsa_train.train.muon import Muon
from fsa_train.train.settings import TrainSettings

_FUSED_OPTIONS = {"betas": (0.9, 0.98), "fused": True}
# Each optimizer's class, and the options in which our defaults differ from those of the class.
_OPTIMIZERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "adamw": (torch.optim.AdamW, _FUSED_OPTIONS),
    "muon": (Muon, _FUSED_OPTIONS),
    "adafactor": (torch.optim.Adafactor, {}),
    "nadam": (torch.optim.NAdam, {"decoupled_weight_decay": True}),
    "radam": (torch.optim.RAdam, {"decoupled_weight_decay": True}),
    "rmsprop": (torch.optim.RMSprop, {}),
    "sgd": (torch.optim.SGD, {"momentum": 0.9}),
}
# Muon leaves a matrix to AdamW if either side is shorter, as in a depthwise convolution.
_MIN_ORTHOGONALIZED_SIDE = 32
_FINAL_COSINE_FRACTION = 0.05  # The cosine schedule decays to this fraction of the peak rate.
_DECAY_FRACTION = 0.3  # The trapezoid schedule decays over this final fraction of its steps.


def make_optimizer(model: nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    """Return the optimizer of the trainable parameters of `model`, with no decay of vectors.

    Raises:
        InputError: The optimizer rejects `settings.optimizer_options`.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    hidden_matrices = _find_hidden_matrices(model) if settings.optimizer == "muon" else set()
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    # A checkpoint identifies a parameter by its index in this order.
    groups: list[dict[str, Any]] = [
        {"params": [matrix for matrix in matrices if matrix not in hidden_matrices]},
        {"params": [vector for vector in parameters if vector.ndim <= 1], "weight_decay": 0.0},
        {
            "params": [matrix for matrix in matrices if matrix in hidden_matrices],
            "orthogonalize": True,
        },
    ]
    optimizer_class, default_options = _OPTIMIZERS[settings.optimizer]
    options = default_options | settings.optimizer_options
    try:
        return optimizer_class(groups, weight_decay=settings.weight_decay, **options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"train.optimizer_options = {settings.optimizer_options}: {error}"
        ) from None


def _find_hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Return the weights that map between hidden vectors, which are those that Muon improves."""
    return {
        parameter
        for name, module in model.named_modules()
        if not isinstance(module, nn.LayerNorm | nn.Embedding)
        and name.rpartition(".")[2] != "output"
        for parameter in module.parameters(recurse=False)
        if parameter.ndim > 1
        and min(len(parameter), math.prod(parameter.shape[1:])) >= _MIN_ORTHOGONALIZED_SIDE
    }


def step_if_finite(optimizer: torch.optim.Optimizer, value: Tensor) -> None:
    """Take a step unless the scalar `value` is NaN or infinite.

    `adamw` and `muon` test that on the device. The other optimizers make one host read.
    """
    if isinstance(optimizer, torch.optim.AdamW) and optimizer.defaults["fused"]:
        # This is the attribute through which `torch.amp.GradScaler` skips a fused step.
        optimizer.found_inf = (~value.isfinite()).float()  # type: ignore[attr-defined]
        optimizer.step()
    elif value.isfinite():
        optimizer.step()


def compute_learning_rate(settings: TrainSettings, progress_fraction: float) -> float:
    """Return the learning rate after `progress_fraction`, from 0 to 1, of a phase's steps."""
    assert settings.learning_rate is not None
    if progress_fraction < settings.warmup:
        return settings.learning_rate * progress_fraction / settings.warmup
    position = (progress_fraction - settings.warmup) / (1 - settings.warmup)
    match settings.schedule:
        case "cosine":
            decaying_fraction = (
                (1 - _FINAL_COSINE_FRACTION) * (1 + math.cos(math.pi * position)) / 2
            )
            factor = _FINAL_COSINE_FRACTION + decaying_fraction
        case "linear":
            factor = 1 - position
        case "trapezoid":
            factor = min(1, (1 - position) / _DECAY_FRACTION)
        case "constant":
            factor = 1
    return settings.learning_rate * factor
