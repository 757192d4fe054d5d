"""Lattice-free maximum mutual information (Povey et al., 2016)."""

import torch
from torch import Tensor

from fsa_train.engine.intersection import total_score
from fsa_train.objectives.batch import Batch

# The rounding error allowed in a total score, in machine epsilons for each frame and each nat.
_ROUNDING_EPSILONS = 64


def mmi(batch: Batch) -> Tensor:
    """Compute the lattice-free MMI loss: minus the log-posterior of each transcript.

    Args:
        batch: The B utterances.

    Returns:
        (B,) the denominator's total score minus the numerator's, in nats.
    """
    denominator_score = total_score(batch.denominator, batch.scores, batch.lengths)
    numerator_score = total_score(batch.numerator, batch.scores, batch.lengths)
    losses = denominator_score - numerator_score
    # The numerator's paths are among the denominator's, so a slightly negative loss is rounding
    # error. A clearly negative one means that the graphs do not match, and must stay visible.
    tolerance = _ROUNDING_EPSILONS * torch.finfo(losses.dtype).eps
    is_rounding_error = -losses <= tolerance * (numerator_score.abs() + batch.lengths)
    return losses - losses.detach().where((losses < 0) & is_rounding_error, 0)
