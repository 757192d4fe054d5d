"""Expected frame errors: state-level minimum Bayes risk and minimum phone frame error."""

from torch import Tensor

from fsa_train.engine.intersection import expected_cost
from fsa_train.fsa.fsa import Fsa
from fsa_train.lattice.fixed import fix_lattices
from fsa_train.objectives.batch import Batch, Level, SilenceMode


def smbr(batch: Batch, silence: SilenceMode = "one-class", soft: bool = False) -> Tensor:
    """Compute the lattice-free state-level minimum Bayes risk (sMBR) loss.

    Args:
        batch: The B utterances.
        silence: When silence and blanks are correct, as in `Batch.frame_accuracy`.
        soft: Whether the reference is the numerator's posteriors, instead of its best path.

    Returns:
        (B,) the expected number of frames with an incorrect class, over the denominator's paths.
    """
    errors = 1 - batch.frame_accuracy("classes", silence, soft)
    return expected_cost(batch.denominator, batch.scores, batch.lengths, errors)


def mpfe(batch: Batch, silence: SilenceMode = "one-class", soft: bool = False) -> Tensor:
    """Compute the lattice-free minimum phone frame error (MPFE) loss.

    Args:
        batch: The B utterances.
        silence: When silence and blanks are correct, as in `Batch.frame_accuracy`.
        soft: Whether the reference is the numerator's posteriors, instead of its best path.

    Returns:
        (B,) the expected number of frames with an incorrect unit, over the denominator's paths.
    """
    errors = 1 - batch.frame_accuracy("units", silence, soft)
    return expected_cost(batch.denominator, batch.scores, batch.lengths, errors)


def lattice_smbr(
    batch: Batch, by: Level = "classes", silence: SilenceMode = "one-class", soft: bool = False
) -> Tensor:
    """Compute the sMBR or MPFE loss on lattices.

    Args:
        batch: The B utterances.
        by: "classes" for sMBR, or "units" for MPFE.
        silence: When silence and blanks are correct, as in `Batch.frame_accuracy`.
        soft: Whether the reference is the numerator's posteriors, instead of its best path.

    Returns:
        (B,) the expected number of incorrect frames, over the paths of `batch.lattice`.
    """
    return batch.rescore_lattices(_fix_frame_errors, by, silence, soft).compute_expected_costs()


def _fix_frame_errors(batch: Batch, by: Level, silence: SilenceMode, soft: bool) -> Fsa:
    """Return fixed lattices in which an arc's cost is 1 if its frame is incorrect."""
    errors = 1 - batch.frame_accuracy(by, silence, soft)
    return fix_lattices(batch.lattice, batch.lattice.gather(errors))
