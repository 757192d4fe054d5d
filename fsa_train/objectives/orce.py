"""The overall risk criterion (ORCE): the expected loss of the recognized word sequence."""

import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.objectives.batch import Batch
from fsa_train.objectives.shared_lattices import (
    fix_denominator_lattices,
    fix_reference_lattices,
    score_nbest_lists,
)


def orce(batch: Batch, nbest: int = 20, samples: int = 0) -> Tensor:
    """Compute the expected Levenshtein distance in words between a hypothesis and the reference.

    Args:
        batch: The B utterances.
        nbest: The number of word sequences of `batch.lattice` over which the posterior is
            normalized.
        samples: If not 0, this many paths are sampled from the lattice instead. The gradient is
            then an unbiased estimate, with a leave-one-out baseline. No lattice is stored.

    Returns:
        (B,) the expected number of word errors, or 0 for an empty lattice.

    Raises:
        InputError: `samples` is 1.
    """
    if samples == 1:
        raise InputError("samples must be 0 or at least 2, not 1: the baseline needs other samples")
    if samples:
        return _estimate_risks(*batch.lattice.score_samples(batch.words, samples))
    scores, errors, _ = score_nbest_lists(batch, nbest)
    # An empty lattice's row is made finite, because a row of -inf would give a NaN gradient.
    has_path = (scores > -torch.inf).any(1, keepdim=True)
    return (scores.where(has_path, 0).softmax(1) * errors).sum(1)


def _estimate_risks(scores: Tensor, errors: Tensor, mask: Tensor) -> Tensor:
    """Return (B,) the mean of the `errors` (B, N), with the REINFORCE gradient for the `scores`."""
    errors = errors.to(scores.dtype)
    advantages = errors - errors.mean(1, keepdim=True)
    zeros = (scores - scores.detach()).where(mask, 0)  # These have the gradient of `scores`.
    return errors.mean(1) + (advantages * zeros).sum(1) / max(errors.shape[1] - 1, 1)


def orce_zero_one(batch: Batch) -> Tensor:
    """Compute the overall risk under the zero-one loss, which is the expected sentence error.

    Args:
        batch: The B utterances.

    Returns:
        (B,) 1 minus the posterior of the reference in its lattice, or 0 if it has no path.
    """
    reference_score = batch.rescore_lattices(fix_reference_lattices).compute_total_scores()
    total_score = batch.rescore_lattices(fix_denominator_lattices).compute_total_scores()
    log_posterior = reference_score - total_score
    return -log_posterior.where(reference_score != -torch.inf, 0).expm1()
