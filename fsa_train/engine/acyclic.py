"""Forward and backward scores of a batch of acyclic graphs, and their gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.autograd import refuse_second_derivative
from fsa_train.common.transfers import upload_tensor
from fsa_train.engine.backends import get_backend
from fsa_train.engine.inputs import Dag


def compute_state_scores(
    dag: Dag, scores: Tensor, reverse: bool = False, tropical: bool = False
) -> Tensor:
    """Compute each state's forward or backward score, as k2's `get_forward_scores` does.

    Args:
        dag: The graphs, with S states and A arcs in all.
        scores: (A,) the arcs' scores. An arc whose score is NaN counts as absent.
        reverse: Whether to sum the paths from each state to the final state (backward scores),
            instead of those from the start state to each state (forward scores).
        tropical: Whether to take the best path's score instead of the log-sum over paths.

    Returns:
        (S,) float64 scores. They are differentiable in `scores` unless `tropical` is set.
    """
    scores = replace_nan_scores(scores)
    if tropical:
        return get_backend(scores.device).compute_state_scores(dag, scores.detach(), reverse, True)
    return _StateScores.apply(scores, dag, reverse)


def compute_detached_arc_posteriors(dag: Dag, scores: Tensor) -> Tensor:
    """Compute arc posteriors as the gradient of the total scores, without autograd.

    This needs only one pass in the log semiring, where forward and backward scores need two.

    Args:
        dag: The graphs, with A arcs in all.
        scores: (A,) the arcs' scores. An arc whose score is NaN counts as absent.

    Returns:
        (A,) float64 probabilities.
    """
    scores = replace_nan_scores(scores.detach())
    backend = get_backend(scores.device)
    forward_scores = backend.compute_state_scores(dag, scores, False, False)
    final_state_mask = np.zeros(dag.state_offsets[-1])
    final_state_mask[dag.state_offsets[1:] - 1] = 1
    grad_output = upload_tensor(final_state_mask, forward_scores.device)
    return backend.backpropagate_state_scores(dag, scores, False, forward_scores, grad_output)


def replace_nan_scores(scores: Tensor) -> Tensor:
    """Return `scores` in float64, with each NaN replaced by -inf."""
    return scores.nan_to_num(nan=-torch.inf, neginf=-torch.inf).double()


class _StateScores(torch.autograd.Function):
    """Forward or backward scores (S,) in the log semiring, as a function of arc scores (A,)."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, dag: Dag, reverse: bool) -> Tensor:
        ctx.backend = get_backend(scores.device)
        ctx.dag = dag
        ctx.reverse = reverse
        state_scores = ctx.backend.compute_state_scores(dag, scores.detach(), reverse, False)
        ctx.save_for_backward(scores, state_scores)
        return state_scores

    @staticmethod
    @refuse_second_derivative
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        scores, state_scores = (tensor.detach() for tensor in ctx.saved_tensors)
        grad_output = grad_output.where(state_scores > -torch.inf, 0)
        grad_scores = ctx.backend.backpropagate_state_scores(
            ctx.dag, scores, ctx.reverse, state_scores, grad_output
        )
        return grad_scores, None, None
