"""Minimum phone error and minimum word error (Povey and Woodland, 2002).

The accuracy of a phone or a word is approximated from its overlap in time with the reference.
Each segment extends to the start of the next (`outline=True`). Under CTC a phone may last a single
frame, so without this a correct phone that is one frame late would score worse than a deletion.
"""

import torch
from torch import Tensor

from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.lang import Lang
from fsa_train.lattice.fixed import fix_lattices
from fsa_train.lattice.host.mpe_accuracy import compute_span_accuracies, get_spans
from fsa_train.lattice.lattice import Lattice
from fsa_train.lattice.segments import find_segments
from fsa_train.objectives.batch import Batch

# The reference keeps only its most probable alignments, since segmenting all of them is slow.
_REFERENCE_DENSITY_RATIO = 0.1


def mpe(batch: Batch, all_boundaries: bool = False) -> Tensor:
    """Compute the minimum phone error (MPE) loss.

    Args:
        batch: The B utterances.
        all_boundaries: Whether to score a unit at every pair of boundaries that it has in the
            lattice, which takes time quadratic in the density. By default, a unit ends where it
            does on the best path through its first arc.

    Returns:
        (B,) the number of units in the reference, not counting silence, minus the expected
        approximate unit accuracy over `batch.lattice`.
    """
    return _compute_expected_errors(batch, by_words=False, all_boundaries=all_boundaries)


def mwe(batch: Batch, all_boundaries: bool = False) -> Tensor:
    """Compute the minimum word error (MWE) loss.

    Args:
        batch: The B utterances.
        all_boundaries: Whether to score a word at every pair of boundaries that it has in the
            lattice, which takes time quadratic in the density. By default, a word has the times
            of the best path through the arc that outputs it.

    Returns:
        (B,) the number of words in the reference, minus the expected approximate word accuracy
        over `batch.lattice`.
    """
    return _compute_expected_errors(batch, by_words=True, all_boundaries=all_boundaries)


def _compute_expected_errors(batch: Batch, by_words: bool, all_boundaries: bool) -> Tensor:
    """Return (B,) the length of the reference's best path, minus the expected accuracy."""
    if not all_boundaries:
        return batch.rescore_lattices(_fix_segment_errors, by_words).compute_expected_costs()
    reference, reference_lengths, silence = _segment_references(batch, by_words)
    lattice = _segment_lattices(batch.lattice, batch.lang, by_words)
    return reference_lengths - lattice.expected(lattice.accuracies(reference, silence))


def _fix_segment_errors(batch: Batch, by_words: bool) -> Fsa:
    """Return fixed lattices in which a path's cost is the reference's length minus its accuracy."""
    reference, reference_lengths, silence = _segment_references(batch, by_words)
    lattice = batch.lattice
    arcs, spans = find_segments(lattice.fsa, batch.lang, batch.scores.shape[1], by_words)
    accuracies = compute_span_accuracies(spans, get_spans(reference.fsa), silence)
    costs = reference_lengths[lattice.owners].where(lattice.labels < 0, 0).to(accuracies)
    return fix_lattices(lattice, costs.index_add(0, arcs, -accuracies))


def _segment_references(batch: Batch, by_words: bool) -> tuple[Lattice, Tensor, int]:
    """Return the references' segments, (B,) the lengths of their best paths, and silence's id."""
    silence = 0 if by_words else batch.lang.silence
    reference_density = _REFERENCE_DENSITY_RATIO * batch.lattice_options.max_density
    reference_frames = batch.reference_lattice.prune(torch.inf, reference_density)
    reference = _segment_lattices(reference_frames, batch.lang, by_words)
    is_speech = (reference.labels > 0) & (reference.labels != silence)
    reference_lengths = torch.stack([is_speech[path.arcs].sum() for path in reference.best_path()])
    return reference, reference_lengths, silence


def _segment_lattices(lattice: Lattice, lang: Lang, by_words: bool) -> Lattice:
    return lattice.words(lang, outline=True) if by_words else lattice.phones(lang, outline=True)
