"""Maximum mutual information on lattices."""

import torch
from torch import Tensor

from fsa_train.fsa.fsa import Fsa
from fsa_train.lattice.fixed import fix_lattices
from fsa_train.objectives.batch import Batch, Level, SilenceMode
from fsa_train.objectives.shared_lattices import fix_reference_lattices


def lattice_mmi(
    batch: Batch,
    boost: float = 0.0,
    by: Level = "units",
    silence: SilenceMode = "plain",
    frame_rejection: float = 0.0,
) -> Tensor:
    """Compute the lattice-based MMI loss, with optional boosting and frame rejection.

    Args:
        batch: The B utterances.
        boost: The score that is added to a path of `batch.lattice` for each incorrect frame.
        by: Whether boosting compares "classes" or "units", as in `Batch.frame_accuracy`.
        silence: When boosting counts silence and blanks as correct, as in `Batch.frame_accuracy`.
        frame_rejection: A frame gets no gradient if the lattice posterior of the alignment's class
            is below this threshold.

    Returns:
        (B,) minus the log-posterior of the reference in its lattice, or 0 if it has no path.
    """
    denominator = _fix_boosted_lattices, boost, by, silence, bool(frame_rejection)
    is_rejected = None
    if frame_rejection:
        is_rejected = batch.rescore_lattices(*denominator).compute_frame_costs() < frame_rejection
    denominator_score, numerator_score = (
        batch.rescore_lattices(*arguments, detached_frames=is_rejected).compute_total_scores()
        for arguments in (denominator, (fix_reference_lattices,))
    )
    return (denominator_score - numerator_score).where(numerator_score != -torch.inf, 0)


def _fix_boosted_lattices(
    batch: Batch, boost: float, by: Level, silence: SilenceMode, marks_alignment: bool
) -> Fsa:
    """Return boosted fixed lattices. If `marks_alignment`, an arc of the aligned class costs 1."""
    lattice = batch.lattice
    if boost:
        lattice = lattice.add_scores(boost * lattice.gather(1 - batch.frame_accuracy(by, silence)))
    costs = lattice.gather(batch.frame_accuracy("classes", "plain")) if marks_alignment else None
    return fix_lattices(lattice, costs)
