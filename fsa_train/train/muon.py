"""The Muon optimizer (Jordan et al., 2024), which orthogonalizes the update of a weight matrix.

`torch.optim.Muon` always computes in bfloat16, which is nine times slower than float32 on a CPU
without instructions for it. It also takes only matrices, and cannot skip a step on the device.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

# A Newton-Schulz iteration maps each singular value s to a s + b s^3 + c s^5.
_POLYNOMIAL_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATION_COUNT = 4
# The root mean square of a typical AdamW update. Ours has the same, so one learning rate fits both.
_UPDATE_RMS = 0.2
_MIN_GRAM_NORM = 1e-20


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return `matrices` (N, R, C) with the same singular vectors, and singular values near 1.

    A singular value below about 0.005 of the largest is raised, but stays well below 1. The
    iteration runs on the Gram matrices of the shorter side, and `matrices` is multiplied only once.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _POLYNOMIAL_COEFFICIENTS
    gram = matrices @ matrices.mT
    squared_bound = torch.linalg.matrix_norm(gram, keepdim=True).clamp(min=_MIN_GRAM_NORM)
    gram = gram / squared_bound
    product = None
    for iteration in range(_ITERATION_COUNT):
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        product = factor * squared_bound.rsqrt() if product is None else factor @ product
        if iteration < _ITERATION_COUNT - 1:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ matrices


class Muon(torch.optim.AdamW):
    """Muon for the parameter groups whose `orthogonalize` is true, and AdamW for the others.

    The first of `betas` is Muon's Nesterov momentum. A convolution's kernel counts as a matrix with
    a row for each output channel. `step` clears the gradients of the orthogonalized parameters.
    As in fused AdamW, a step changes nothing if the attribute `found_inf` is a tensor that holds 1.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            if group.get("orthogonalize"):
                parameters_by_shape = defaultdict(list)
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameters_by_shape[parameter.shape].append(parameter)
                for parameters in parameters_by_shape.values():
                    self._update_matrices(parameters, group)
        super().step()

    def _update_matrices(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Update `parameters`, which have one shape, in batched operations."""
        for parameter in parameters:
            if not self.state[parameter]:
                # AdamW's `load_state_dict` requires the key "step".
                self.state[parameter].update(
                    exp_avg=torch.zeros_like(parameter), step=parameter.new_zeros(())
                )
        step_weight = 1 - getattr(self, "found_inf", parameters[0].new_zeros(()))
        momentum = group["betas"][0]
        averages = [self.state[parameter]["exp_avg"] for parameter in parameters]
        gradients = torch.stack([parameter.grad for parameter in parameters])
        gradients = gradients.where(step_weight > 0, 0)
        new_averages = torch.stack(averages).lerp_(gradients, (1 - momentum) * step_weight)
        torch._foreach_copy_(averages, new_averages.unbind())
        updates = orthogonalize_matrices(gradients.lerp_(new_averages, momentum).flatten(2))
        learning_rate = group["lr"] * step_weight
        updates *= learning_rate * (_UPDATE_RMS * math.sqrt(max(updates.shape[1:])))
        torch._foreach_mul_(parameters, 1 - learning_rate * group["weight_decay"])
        torch._foreach_sub_(parameters, updates.reshape_as(gradients).unbind())
        for parameter in parameters:
            parameter.grad = None  # AdamW then skips it.
