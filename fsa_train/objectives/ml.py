"""Maximum likelihood."""

from torch import Tensor

from fsa_train.engine.intersection import total_score
from fsa_train.objectives.batch import Batch


def ml(batch: Batch) -> Tensor:
    """Compute the maximum likelihood loss.

    Under the CTC topology with one pronunciation per word, this is the CTC loss plus a constant:
    the transcript's cost under the unit n-gram.

    Args:
        batch: The B utterances.

    Returns:
        (B,) minus the numerator's total score, in nats.
    """
    return -total_score(batch.numerator, batch.scores, batch.lengths)
