"""Exact intersections of graphs with a network's scores, and their gradients."""

import torch
from torch import Tensor

from fsa_train.common.autograd import exclude_from_compilation
from fsa_train.common.errors import InputError
from fsa_train.engine import operators, totals
from fsa_train.engine.backends import get_backend
from fsa_train.engine.inputs import IntersectionInputs
from fsa_train.fsa.fsa import ArrayLike, Fsa, as_fsa


def total_score(graphs: Fsa, scores: Tensor, lengths: ArrayLike) -> Tensor:
    """Compute the log-sum of the scores of all paths through each utterance's graph.

    This is k2's `intersect_dense` followed by `get_tot_scores` in the log semiring, with no
    pruning. An utterance with no path gives -inf and a zero gradient. An utterance with NaN or +inf
    among its scores gives NaN. Neither affects the other utterances, and padding affects no result.

    Args:
        graphs: One graph for the whole batch, or a stack of B. An arc with label c consumes one
            frame t and adds `scores[b, t, c]` to the path's score.
        scores: (B, T, C) scores in the log domain. This function does not normalise them.
        lengths: (B,) the number of frames of each utterance. They need not be sorted.

    Returns:
        (B,) total scores, differentiable in `scores` and in `graphs.scores`.

    Raises:
        InputError: If an argument is malformed, or the arguments do not match each other.
    """
    return _compute_totals(graphs, scores, lengths, None, None)


def expected_cost(
    graphs: Fsa,
    scores: Tensor,
    lengths: ArrayLike,
    frame_costs: Tensor | None = None,
    arc_costs: Tensor | None = None,
) -> Tensor:
    """Compute the expected cost of a path, under the posterior distribution over paths.

    A path's cost is the sum of its frame costs and arc costs. An utterance with no path gives 0.

    Args:
        graphs: One graph for the whole batch, or a stack of B, with A arcs in all.
        scores: (B, T, C) scores in the log domain, as for `total_score`.
        lengths: (B,) the number of frames of each utterance.
        frame_costs: (B, T, C) the cost of class c at frame t.
        arc_costs: (A,) the finite cost of each traversal of an arc of `graphs`.

    Returns:
        (B,) expected costs, differentiable in `scores`, `graphs.scores` and both costs.

    Raises:
        InputError: If both costs are None, or an argument is malformed or does not match the rest.
    """
    if frame_costs is None and arc_costs is None:
        raise InputError("expected_cost needs frame_costs, arc_costs or both")
    if frame_costs is not None:
        frame_costs = torch.as_tensor(frame_costs)
    if arc_costs is not None:
        arc_costs = torch.as_tensor(arc_costs)
    return _compute_totals(graphs, scores, lengths, frame_costs, arc_costs)


def frame_posteriors(graphs: Fsa, scores: Tensor, lengths: ArrayLike) -> Tensor:
    """Compute the posterior probability of each class at each frame.

    This is the gradient of `total_score` with respect to `scores`.

    Args:
        graphs: One graph for the whole batch, or a stack of B.
        scores: (B, T, C) scores in the log domain, as for `total_score`.
        lengths: (B,) the number of frames of each utterance.

    Returns:
        (B, T, C) detached probabilities, which are 0 in padding.

    Raises:
        InputError: If an argument is malformed, or the arguments do not match each other.
    """
    if not operators.is_traceable(graphs, scores):
        return totals.compute_posteriors(graphs, scores, lengths)
    with torch.no_grad():
        results = operators.trace_forward_backward(graphs, scores, lengths, None, None, True)
    return results.extract_posteriors()


@exclude_from_compilation
def find_best_path_labels(graphs: Fsa, scores: Tensor, lengths: ArrayLike) -> Tensor:
    """Find the class of each frame on each utterance's best path, with no host read.

    Args:
        graphs: One graph for the whole batch, or a stack of B.
        scores: (B, T, C) scores in the log domain, as for `total_score`.
        lengths: (B,) the number of frames of each utterance.

    Returns:
        (B, T) int64 classes. They are 0 in padding, and for an utterance that has no path or has
        NaN or +inf among its scores.

    Raises:
        InputError: If an argument is malformed, or the arguments do not match each other.
    """
    inputs = IntersectionInputs.from_arguments(as_fsa(graphs), scores, lengths)
    arcs = get_backend(scores.device).find_best_path_arcs(inputs)[:, :-1]
    # The index -1 selects the appended 0, and the clamp removes the label -1 of the final arcs.
    return torch.nn.functional.pad(inputs.graphs.labels, (0, 1))[arcs].clamp(min=0).long()


def _compute_totals(
    graphs: Fsa,
    scores: Tensor,
    lengths: ArrayLike,
    frame_costs: Tensor | None,
    arc_costs: Tensor | None,
) -> Tensor:
    """Compute `expected_cost` or, if both costs are None, `total_score`."""
    arguments = graphs, scores, lengths, frame_costs, arc_costs
    if not operators.is_traceable(graphs, scores):
        return totals.compute_totals(*arguments)
    with_frame_gradients = totals.needs_frame_gradients(scores, frame_costs)
    return operators.trace_forward_backward(*arguments, with_frame_gradients).totals
