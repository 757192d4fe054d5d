"""Minimum classification error (Juang and Katagiri, 1992): a smoothed count of sentence errors."""

import torch
from torch import Tensor

from fsa_train.objectives.batch import Batch
from fsa_train.objectives.shared_lattices import fix_reference_lattices, score_nbest_lists


def mce(
    batch: Batch, nbest: int = 20, eta: float = 1.0, slope: float = 1.0, offset: float = 0.0
) -> Tensor:
    """Compute the minimum classification error (MCE) loss, `sigmoid(slope * d + offset)`.

    The misclassification measure is `d = log(mean(exp(eta * s))) / eta - r`, where `s` has the
    total lattice score of each competing word sequence, and `r` is that of the reference.

    Args:
        batch: The B utterances.
        nbest: The maximum number of competitors.
        eta: The sharpness of the soft maximum. As it grows, only the best competitor counts.
        slope: The slope of the sigmoid.
        offset: The offset of the sigmoid.

    Returns:
        (B,) losses from 0 to 1. An utterance with no competitor has the loss 0.
    """
    scores, errors, _ = score_nbest_lists(batch, nbest + 1)
    is_competitor = (errors > 0) & ((errors > 0).cumsum(1) <= nbest)
    competitor_counts = is_competitor.sum(1).to(scores.dtype)
    has_competitor = competitor_counts > 0
    # A row with no competitor is made finite, because a row of -inf would give a NaN gradient.
    exponents = (eta * scores).where(is_competitor, -torch.inf).where(has_competitor[:, None], 0)
    soft_maxima = (exponents.logsumexp(1) - competitor_counts.clamp(min=1).log()) / eta
    reference_score = batch.rescore_lattices(fix_reference_lattices).compute_total_scores()
    measures = (soft_maxima - reference_score).where(has_competitor, 0)
    return (slope * measures + offset).sigmoid() * has_competitor
