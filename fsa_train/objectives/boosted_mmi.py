"""Boosted lattice-free MMI (Povey et al., 2008), which adds a margin to MMI."""

from torch import Tensor

from fsa_train.engine.intersection import total_score
from fsa_train.objectives.batch import Batch, Level, SilenceMode


def boosted_mmi(
    batch: Batch, boost: float = 0.1, by: Level = "units", silence: SilenceMode = "plain"
) -> Tensor:
    """Compute the lattice-free MMI loss, with each denominator path boosted by its frame errors.

    Args:
        batch: The B utterances.
        boost: The score that is added to a denominator path for each incorrect frame.
        by: Whether frames are compared by "classes" or by "units", as in `Batch.frame_accuracy`.
        silence: When silence and blanks are correct, as in `Batch.frame_accuracy`.

    Returns:
        (B,) the boosted denominator's total score minus the numerator's, in nats.
    """
    boosted_scores = batch.scores + boost * (1 - batch.frame_accuracy(by, silence))
    denominator_score = total_score(batch.denominator, boosted_scores, batch.lengths)
    return denominator_score - total_score(batch.numerator, batch.scores, batch.lengths)
