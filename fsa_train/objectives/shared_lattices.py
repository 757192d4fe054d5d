"""The fixed lattices that several objectives use. A weighted sum builds and stores each once."""

from fsa_train.common.errors import InputError
from fsa_train.fsa.fsa import Fsa
from fsa_train.lattice.fixed import fix_lattices, fix_nbest_lists
from fsa_train.lattice.host.path_risks import ScoredHypotheses
from fsa_train.objectives.batch import Batch


def fix_reference_lattices(batch: Batch) -> Fsa:
    """Return the fixed form of `batch.reference_lattice`, for `Batch.rescore_lattices`."""
    return fix_lattices(batch.reference_lattice)


def fix_denominator_lattices(batch: Batch) -> Fsa:
    """Return the fixed form of `batch.lattice`, for `Batch.rescore_lattices`."""
    return fix_lattices(batch.lattice)


def score_nbest_lists(batch: Batch, count: int) -> ScoredHypotheses:
    """Return (B, N) the scores, errors and mask of the `count` best sequences of `batch.lattice`.

    The sequences and their errors are stored with the lattices, and only their scores are new.
    """
    return batch.rescore_lattices(_fix_nbest_lists, count).score_hypotheses(count)


def _fix_nbest_lists(batch: Batch, count: int) -> Fsa:
    if count < 1:
        raise InputError(f"nbest must be at least 1, not {count}")
    return fix_nbest_lists(batch.lattice, batch.words, count)
