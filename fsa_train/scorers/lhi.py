"""Learned hidden interpolation (Das, Li, Liu and Gong 2019)."""

from typing import Any

import torch
from torch import Tensor, nn

from fsa_train.scorers.mixture import Mixture


class Lhi(Mixture):
    """Learned hidden interpolation (Das, Li, Liu and Gong 2019).

    Each expert has a learned weight for each component of its hidden vector. The weights are
    unconstrained, and are the same at every frame.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        expert: The name of the experts' scorer, which must be an `Encoder` of features that is
            built in or installed as an entry point.
        expert_options: The options of that scorer.
        domains: A name for each expert. A recipe takes the names from its corpus. Without them
            there are four experts.
    """

    def __init__(self, input_dim: int, num_classes: int, **options: Any) -> None:
        super().__init__(input_dim, num_classes, **options)
        num_experts = len(self.experts)
        self.weights = nn.Parameter(torch.full((num_experts * self.width,), 1 / num_experts))

    def mix(self, hidden: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted sum, and each expert's mean weight; see `Mixture.mix`."""
        weights = self.weights.view(hidden.shape[2:])
        return (weights * hidden).sum(2), weights.mean(1).expand(hidden.shape[:3])
