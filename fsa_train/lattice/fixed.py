"""Fixed lattices, whose acoustic scores are looked up anew in each training step.

Fixed lattices are a stack of B topologically sorted automata with A arcs in total, which holds only
what does not depend on the current acoustic scores. `labels` are classes, `scores` are graph
scores, and there are two attributes:

    frames   (A,) int32, the frame that each arc consumes, or -1 if it consumes none
    costs    (A,) each arc's part of a path's cost, such as its number of errors
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.transfers import upload_tensor
from fsa_train.engine.acyclic import compute_state_scores
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import gather_rows
from fsa_train.lattice import arcs
from fsa_train.lattice.host import path_search
from fsa_train.lattice.host.path_risks import ScoredHypotheses
from fsa_train.lattice.host.sequence_composition import split_by_sequences
from fsa_train.lattice.host.transfer import copy_arcs_to_host
from fsa_train.lattice.host.word_sequences import count_word_errors, pack_sequences
from fsa_train.lattice.lattice import Lattice


def fix_lattices(lattice: Lattice, costs: Tensor | None = None) -> Fsa:
    """Return the fixed form of frame lattices, with the arcs' `costs` (A,), which default to 0."""
    graph_scores = lattice.graph_scores
    costs = torch.zeros_like(graph_scores) if costs is None else costs.detach()
    frames = lattice.start.where(lattice.labels >= 0, -1)
    return lattice.fsa.replace(
        scores=graph_scores,
        attributes={"frames": frames, "costs": costs.to(lattice.scores.dtype)},
        label_symbols=None,
        word_symbols=None,
    )


def fix_nbest_lists(lattice: Lattice, references: Sequence[Sequence[int]], count: int) -> Fsa:
    """Return fixed lattices with all the paths of each frame lattice's best word sequences.

    Args:
        lattice: B frame lattices.
        references: B lists of word ids.
        count: The maximum number of word sequences for a lattice.

    Returns:
        Lattices with one arc from the start state for each word sequence, from the best to the
        worst. Such an arc consumes no frame, and its cost is the sequence's number of word errors.
    """
    graph, words = copy_arcs_to_host(lattice.fsa)
    path_lists = path_search.find_nbest_paths(lattice.fsa, graph, words, count)
    sequences = path_search.collect_path_words(words, path_lists)
    error_counts = count_word_errors(sequences, pack_sequences([[ids] for ids in references]))
    fsa, is_first_arc = split_by_sequences(fix_lattices(lattice), graph, words, sequences)
    fsa.frames = fsa.frames.masked_fill(is_first_arc, -1)
    fsa.costs = fsa.costs.masked_scatter(is_first_arc, torch.from_numpy(error_counts).to(fsa.costs))
    return fsa


def mark_undefined_utterances(scores: Tensor, mask: Tensor) -> Tensor:
    """Return (B,) NaN if `scores` (B, T, C) has NaN or +inf in a frame of `mask` (B, T), else 0."""
    is_defined = ((scores.detach().amax(2) < torch.inf) | ~mask).all(1)
    return torch.where(is_defined, 0, torch.nan)


class RescoredLattices:
    """Fixed lattices with the acoustic scores of one step. No method makes a host read.

    The results are differentiable with respect to `scores`. They are NaN for an utterance that has
    NaN or +inf among its scores.

    Args:
        fixed: B fixed lattices with A arcs, on the device of `scores`. They are not validated.
        scores: (B, T, C) the acoustic scores, including any acoustic scale.
        mask: (B, T) true for each utterance's frames, and false for padding.
    """

    def __init__(self, fixed: Fsa, scores: Tensor, mask: Tensor) -> None:
        self._dtype = torch.promote_types(scores.dtype, torch.float32)
        self._frame_count = scores.shape[1]
        self._nan_marks = mark_undefined_utterances(scores, mask).to(self._dtype)
        self._fsa = fsa = fixed.replace()
        self._dag = arcs.get_dag(fsa, is_sorted=True)
        self._utterance_indices = arcs.get_utterance_indices(fsa)
        labels = fsa.labels.where(fsa.frames >= 0, -1)
        acoustic_scores = arcs.gather_arc_scores(
            scores, self._utterance_indices, fsa.frames, labels
        )
        fsa.scores = acoustic_scores.to(self._dtype) + fsa.scores

    def compute_total_scores(self) -> Tensor:
        """Return (B,) the log-sum of the scores of each lattice's paths, or -inf if it has none."""
        return arcs.compute_total_scores(self._fsa).to(self._dtype) + self._nan_marks

    def compute_expected_costs(self) -> Tensor:
        """Return (B,) the expected sum of the costs of a path's arcs, or 0 if there is no path."""
        weighted_costs = arcs.compute_arc_posteriors(self._fsa) * self._fsa.costs
        return arcs.sum_per_lattice(self._fsa, weighted_costs).to(self._dtype) + self._nan_marks

    @torch.no_grad()
    def compute_frame_costs(self) -> Tensor:
        """Return (B, T) the expected cost of the arc that consumes each frame, with no gradient."""
        fsa = self._fsa
        weighted_costs = arcs.compute_arc_posteriors(fsa) * fsa.costs
        # Column 0 receives the arcs that consume no frame.
        costs = weighted_costs.new_zeros(len(fsa), self._frame_count + 1)
        indices = self._utterance_indices, fsa.frames.long() + 1
        return costs.index_put(indices, weighted_costs, accumulate=True)[:, 1:]

    def score_hypotheses(self, count: int) -> ScoredHypotheses:
        """Return the total score and the errors of each word sequence of `fix_nbest_lists`.

        Args:
            count: The argument of `fix_nbest_lists`.

        Returns:
            The tensors (B, N) that `Lattice.score_nbest` describes, except that the errors are
            floating point, and that N is only at most `count`.
        """
        fsa = self._fsa
        offsets = fsa.arc_offsets
        host_indices = offsets[:-1, None] + np.arange(np.clip(np.diff(offsets).max(), 1, count))
        host_indices[host_indices >= offsets[1:, None]] = -1
        indices = upload_tensor(host_indices, fsa.device)

        def gather_first_arcs(column: Tensor) -> Tensor:
            return gather_rows(column, indices.flatten()).view_as(indices)

        mask = gather_first_arcs(fsa.src == 0)
        betas = compute_state_scores(self._dag, fsa.scores, reverse=True)
        scores = betas[gather_first_arcs(self._dag.dst)].where(mask, -torch.inf)
        errors = gather_first_arcs(fsa.costs).where(mask, 0) + self._nan_marks[:, None]
        return ScoredHypotheses(scores.to(self._dtype), errors, mask)
