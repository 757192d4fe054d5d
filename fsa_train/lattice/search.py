"""Searching a graph for the exact best path, or with a beam to generate a lattice."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fsa_train.common.autograd import exclude_from_compilation
from fsa_train.common.errors import InputError
from fsa_train.engine.backends import get_backend
from fsa_train.engine.inputs import IntersectionInputs
from fsa_train.engine.search_types import BeamOptions, SearchResult
from fsa_train.fsa.fsa import ArrayLike, Fsa, as_fsa
from fsa_train.fsa.ragged import Ragged, compute_host_row_splits, compute_row_splits
from fsa_train.lattice.arcs import (
    gather_arc_scores,
    get_utterance_indices,
    sum_per_lattice,
    with_scores,
)
from fsa_train.lattice.hypothesis import Hypothesis, make_hypotheses
from fsa_train.lattice.lattice import Lattice


@exclude_from_compilation
def best_path(graphs: Fsa, scores: Tensor, lengths: ArrayLike) -> list[Hypothesis]:
    """Find the best path of each utterance by the Viterbi algorithm, with no pruning.

    Args:
        graphs: One graph for the whole batch, or a stack of B. An arc labelled c consumes one
            frame, and adds `scores[b, t, c]` to the path's score.
        scores: (B, T, C) the score of each class at each frame, in the log domain.
        lengths: (B,) the number of frames in each utterance.

    Returns:
        B hypotheses, whose `arcs` index `graphs`, and whose `score` is differentiable with respect
        to `scores` and `graphs.scores`. An utterance with no path gives an empty hypothesis with a
        score of -inf. One with NaN or +inf among its scores gives one with a score of NaN.

    Raises:
        InputError: The shapes of the arguments, or the graph's labels, are inconsistent.
    """
    graphs = as_fsa(graphs)
    inputs = IntersectionInputs.from_arguments(graphs, scores, lengths)
    is_undefined = inputs.nonfinite_mask.any(1)
    best_arcs = get_backend(scores.device).find_best_path_arcs(inputs)
    is_on_path = (best_arcs >= 0) & ~is_undefined[:, None]
    paths = Ragged(compute_row_splits(is_on_path.sum(1)), best_arcs[is_on_path])
    utterance_indices, frames = is_on_path.nonzero().T
    # The scores are gathered here, and not taken from the search, so that autograd records them.
    labels = graphs.labels[paths.values]
    acoustic_scores = gather_arc_scores(scores, utterance_indices, frames, labels)
    arc_scores = acoustic_scores.double() + graphs.scores[paths.values]
    path_scores = Ragged(paths.offsets, arc_scores).sum_rows()
    empty_path_scores = torch.where(is_undefined, torch.nan, -torch.inf)
    path_scores = path_scores.where(is_on_path[:, 0], empty_path_scores)
    return make_hypotheses(graphs, paths, path_scores.to(inputs.scores.dtype))


@exclude_from_compilation
def intersect(
    graphs: Fsa,
    scores: Tensor,
    lengths: ArrayLike,
    search_beam: float = 20.0,
    output_beam: float = 8.0,
    max_active: int = 10000,
    *,
    min_active: int = 100,
    ids: Sequence[str] | None = None,
    frame_shift: float = 0.01,
) -> Lattice:
    """Generate a lattice for each utterance by beam search, as k2's `intersect_dense_pruned` does.

    Args:
        graphs: One graph for the whole batch, or a stack of B. An arc labelled c consumes one
            frame, and adds `scores[b, t, c]` to the path's score.
        scores: (B, T, C) the score of each class at each frame, in the log domain.
        lengths: (B,) the number of frames in each utterance.
        search_beam: At each frame, the search keeps the states whose score is within this much of
            the best state's.
        output_beam: The lattice keeps the arcs on paths whose score is within this much of the best
            path's.
        max_active: The maximum number of states to keep at a frame.
        min_active: The minimum number of states to keep at a frame, even outside `search_beam`.
        ids: B utterance ids. The default is "0", "1", and so on.
        frame_shift: The duration of a frame of `scores`, in seconds.

    Returns:
        B frame lattices, whose arcs have the attributes of the graph's arcs, and whose scores are
        differentiable with respect to `scores` and `graphs.scores`. If no path of an utterance
        reaches the final state, its lattice holds the incomplete paths, and is marked in `partial`.

    Raises:
        InputError: The batch is empty, the arguments are inconsistent or out of range, or a lattice
            exceeds the limit on its number of arcs.
    """
    graphs = as_fsa(graphs)
    beam_options = BeamOptions.from_arguments(search_beam, output_beam, min_active, max_active)
    inputs = IntersectionInputs.from_arguments(graphs, scores, lengths)
    if not len(scores):
        raise InputError(f"scores has shape {tuple(scores.shape)}: there are no utterances")
    result = SearchResult(*get_backend(scores.device).run_beam_search(inputs, beam_options))
    fsa = graphs.take_arcs(result.arc_map.long()).replace(
        src=result.src,
        dst=result.dst,
        arc_offsets=compute_host_row_splits(result.num_arcs.numpy()),
        num_states=result.num_states.numpy(),
        stacked=True,
    )
    # The search ends a partial path with a final arc that is not in the graph.
    is_added_arc = result.arc_map < 0
    fsa.labels = fsa.labels.masked_fill(is_added_arc, -1)
    if isinstance(fsa.aux_labels, Tensor):
        fsa.aux_labels = fsa.aux_labels.masked_fill(is_added_arc, -1)
    fsa.start = result.frames
    fsa.end = result.frames + (fsa.labels >= 0)  # Final arcs consume no frame.

    utterance_indices = get_utterance_indices(fsa)
    acoustic_scores = gather_arc_scores(scores, utterance_indices, result.frames, fsa.labels)
    acoustic_scores = acoustic_scores.to(inputs.scores.dtype)
    is_undefined = inputs.nonfinite_mask.any(1)
    acoustic_scores = acoustic_scores.masked_fill(is_undefined[utterance_indices], torch.nan)
    partial = (sum_per_lattice(fsa, is_added_arc.float()) > 0).tolist()
    utterance_ids = [str(id) for id in (range(len(scores)) if ids is None else ids)]
    fsa = with_scores(fsa, acoustic_scores, fsa.scores)
    return Lattice(fsa, utterance_ids, partial, frame_shift)
