"""The scores and word errors of many paths, as tensors: for training, and for minimum risk."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import gather_rows
from fsa_train.lattice.host import path_search
from fsa_train.lattice.host.sequence_composition import compute_sequence_scores
from fsa_train.lattice.host.transfer import copy_arcs_to_host
from fsa_train.lattice.host.word_sequences import (
    WordSequences,
    compute_candidate_distances,
    count_word_errors,
    pack_sequences,
)


class ScoredHypotheses(NamedTuple):
    """Up to N hypotheses for each of B lattices, as padded tensors on the lattices' device.

    Attributes:
        scores: (B, N) differentiable scores in the log domain, or -inf for padding.
        errors: (B, N) int64, the edit distance in words from the transcript, or 0 for padding.
        mask: (B, N) true for the hypotheses, which come first in each row, and false for padding.
    """

    scores: Tensor
    errors: Tensor
    mask: Tensor


def score_nbest(fsa: Fsa, references: Sequence[Sequence[int]], count: int) -> ScoredHypotheses:
    """Return the total scores and the errors of each lattice's `count` best word sequences."""
    _, sequences, scores = _find_nbest_sequences(fsa, count)
    return _pad_hypotheses(sequences, scores, references)


def score_samples(
    fsa: Fsa, references: Sequence[Sequence[int]], count: int, generator: torch.Generator | None
) -> ScoredHypotheses:
    """Return the scores and the errors of `count` paths sampled from each lattice."""
    graph, words = copy_arcs_to_host(fsa)
    path_lists = path_search.sample_paths(fsa, graph, count, generator)
    sequences = path_search.collect_path_words(words, path_lists)
    _, scores = path_search.compute_path_scores(fsa, path_lists)
    return _pad_hypotheses(sequences, scores, references)


def find_min_risk_paths(fsa: Fsa, count: int) -> list[np.ndarray]:
    """Find the path with the fewest expected word errors in each lattice's n-best list.

    Args:
        fsa: B lattices.
        count: The maximum length of an n-best list.

    Returns:
        The arc indices of B paths. A lattice with no path gives an empty array.
    """
    paths = []
    # Taking one lattice at a time bounds the memory of the composition.
    for index, lattice in enumerate(fsa.replace(scores=fsa.scores.detach())):
        ((path_lengths, arc_indices),), sequences, scores = _find_nbest_sequences(lattice, count)
        if len(path_lengths):
            posteriors = scores.double().cpu().softmax(0)
            distances = compute_candidate_distances(sequences, posteriors.numpy())
            best_index = int((torch.from_numpy(distances) @ posteriors).argmin())
            arc_indices = arc_indices[path_lengths[:best_index].sum() :][: path_lengths[best_index]]
        paths.append(arc_indices + fsa.arc_offsets[index])
    return paths


def _find_nbest_sequences(
    fsa: Fsa, count: int
) -> tuple[list[path_search.PathList], WordSequences, Tensor]:
    """Return each lattice's n-best paths, their N word sequences, and (N,) the total scores."""
    graph, words = copy_arcs_to_host(fsa)
    path_lists = path_search.find_nbest_paths(fsa, graph, words, count)
    sequences = path_search.collect_path_words(words, path_lists)
    return path_lists, sequences, compute_sequence_scores(fsa.scores, graph, words, sequences)


def _pad_hypotheses(
    sequences: WordSequences, scores: Tensor, references: Sequence[Sequence[int]]
) -> ScoredHypotheses:
    """Count the errors of `sequences`, and arrange them and their `scores` in one row a lattice."""
    error_counts = count_word_errors(sequences, pack_sequences([[ids] for ids in references]))
    splits = sequences.lattice_splits
    host_indices = splits[:-1, None] + np.arange(max(1, np.diff(splits).max()))
    host_indices[host_indices >= splits[1:, None]] = -1
    host_columns = np.stack([host_indices, np.append(error_counts, 0)[host_indices]])
    indices, errors = torch.from_numpy(host_columns).to(scores.device)
    mask = indices >= 0
    padded_scores = gather_rows(scores, indices.flatten()).view_as(indices)
    return ScoredHypotheses(padded_scores.where(mask, -torch.inf), errors, mask)
