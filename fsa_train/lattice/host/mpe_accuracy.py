"""Povey's approximation of a path's accuracy by overlap in time, which is a sum over its arcs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.fsa.fsa import Fsa
from fsa_train.jit.decorators import compile_kernel
from fsa_train.lattice.arcs import get_utterance_indices

_UTTERANCE, _LABEL, _START, _END = range(4)  # the rows of the result of `_stack_columns`


class Spans(NamedTuple):
    """N phones or words. Each field has the shape (N,).

    Attributes:
        utterances: The index of the span's lattice.
        labels: Its unit or word.
        start: Its first frame.
        end: The frame after its last frame.
    """

    utterances: Tensor
    labels: Tensor
    start: Tensor
    end: Tensor


def compute_accuracies(fsa: Fsa, reference: Fsa, silence: int) -> Tensor:
    """Compute the approximate accuracy of each word or phone arc.

    The accuracy against a reference arc is `2 e - 1` if the labels are equal, and `e - 1` if not,
    where `e` is the fraction of the reference arc's frames that the arc overlaps. The maximum is
    taken over the arcs of all the reference's alignments: with only the best alignment, timing
    differences would dominate the gradient of a well-trained model.

    Args:
        fsa: B lattices with A arcs.
        reference: B lattices of the transcripts.
        silence: The label of silence.

    Returns:
        (A,) the accuracies, with 0 for final arcs and for arcs labelled 0 or `silence`.
    """
    return compute_span_accuracies(get_spans(fsa), get_spans(reference), silence).to(fsa.scores)


def compute_span_accuracies(spans: Spans, reference_spans: Spans, silence: int) -> Tensor:
    """Return (N,) float64 accuracies of N spans, as `compute_accuracies` does for arcs."""
    columns = _stack_columns(spans)
    reference_columns = _stack_columns(reference_spans)
    maxima = np.maximum(columns.max(1, initial=0), reference_columns.max(1, initial=0))
    label_count = maxima[_LABEL] + 1
    frame_count = maxima[_END] + 1

    def shift_times(arc_columns: np.ndarray, match_labels: bool) -> np.ndarray:
        """Give each utterance, or each of its labels, a separate interval of one time axis."""
        intervals = arc_columns[_UTTERANCE] * label_count
        if match_labels:
            intervals += arc_columns[_LABEL]
        return arc_columns[_START:] + frame_count * intervals

    def compute_overlaps(match_labels: bool) -> np.ndarray:
        starts, ends = shift_times(columns, match_labels)
        reference_starts, reference_ends = shift_times(reference_columns, match_labels)
        # Sort the reference's spans, and remove duplicates.
        keys = np.unique(reference_starts * frame_count + reference_ends - reference_starts)
        reference_starts, durations = np.divmod(keys, frame_count)
        reference_ends = reference_starts + durations
        max_ends = np.maximum.accumulate(reference_ends)
        return _compute_max_overlaps(starts, ends, reference_starts, reference_ends, max_ends)

    accuracies = np.maximum(compute_overlaps(False), 2 * compute_overlaps(True)) - 1
    is_scored = (spans.labels > 0) & (spans.labels != silence)
    return torch.from_numpy(accuracies).to(is_scored.device).where(is_scored, 0)


def get_spans(fsa: Fsa) -> Spans:
    """Return the span of each arc of word or phone lattices."""
    return Spans(get_utterance_indices(fsa), fsa.labels, fsa.start, fsa.end)


def _stack_columns(spans: Spans) -> np.ndarray:
    """Return (4, N) each span's utterance index, label plus 1, start frame and end frame."""
    columns = spans._replace(labels=spans.labels + 1)
    return torch.stack([column.long() for column in columns]).cpu().numpy()


@compile_kernel
def _compute_max_overlaps(
    starts: np.ndarray,
    ends: np.ndarray,
    reference_starts: np.ndarray,
    reference_ends: np.ndarray,
    max_ends: np.ndarray,
) -> np.ndarray:
    """Compute the largest fraction of any reference span that each span overlaps.

    Args:
        starts, ends: (A,) the spans, in frames.
        reference_starts, reference_ends: (R,) the reference spans, sorted by start.
        max_ends: (R,) the running maximum of `reference_ends`, in which a binary search finds the
            first reference span that can overlap.

    Returns:
        (A,) float64, from 0 to 1.
    """
    fractions = np.zeros(len(starts))
    for span in range(len(starts)):
        start = starts[span]
        end = ends[span]
        # The best fraction is kept as two integers, which compare exactly and with no division.
        best_overlap = 0
        best_duration = 1
        first_index = np.searchsorted(max_ends, start, "right")
        for index in range(np.uint64(first_index), np.uint64(len(reference_starts))):
            if reference_starts[index] >= end or best_overlap == best_duration:
                break
            overlap = min(end, reference_ends[index]) - max(start, reference_starts[index])
            duration = reference_ends[index] - reference_starts[index]
            if overlap * best_duration > best_overlap * duration:
                best_overlap = overlap
                best_duration = duration
        fractions[span] = best_overlap / best_duration
    return fractions
