"""Total scores and expected costs with their gradients, and their autograd function.

`operators` registers the same forward and backward passes for `torch.compile`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.autograd import exclude_from_compilation, refuse_second_derivative
from fsa_train.engine.backends import Backend, get_backend
from fsa_train.engine.inputs import IntersectionInputs, get_differentiable_scores
from fsa_train.fsa.fsa import ArrayLike, Fsa, as_fsa


class ForwardResults(NamedTuple):
    """The results of forward-backward, with K as in `Backend`.

    Attributes:
        totals: (B,) the total scores or, if the inputs have costs, the expected costs.
        has_path: (B,) whether each utterance is finite and has a path.
        frame_gradients: (K, B, T, C) the gradients of `Backend.compute_forward_backward`, or an
            empty tensor if they were not requested.
        nonfinite_mask: (B, T) see `IntersectionInputs`.
    """

    totals: Tensor
    has_path: Tensor
    frame_gradients: Tensor
    nonfinite_mask: Tensor

    def extract_posteriors(self) -> Tensor:
        """Return (B, T, C) the frame posteriors, after writing NaN into the non-finite ones."""
        return self.frame_gradients[0].masked_fill_(self.nonfinite_mask[..., None], torch.nan)


def make_inputs(
    graphs: Fsa,
    scores: Tensor,
    lengths: ArrayLike,
    frame_costs: Tensor | None,
    arc_costs: Tensor | None,
) -> IntersectionInputs:
    """Validate the arguments of `expected_cost` or, if both costs are None, of `total_score`."""
    inputs = IntersectionInputs.from_arguments(graphs, scores, lengths)
    if frame_costs is None and arc_costs is None:
        return inputs
    return inputs.with_costs(frame_costs, arc_costs)


def needs_frame_gradients(scores: Tensor, frame_costs: Tensor | None) -> bool:
    """Return whether autograd can request a gradient for `scores` or `frame_costs` (B, T, C)."""
    return torch.is_grad_enabled() and (
        scores.requires_grad or (frame_costs is not None and frame_costs.requires_grad)
    )


def run_forward(
    backend: Backend, inputs: IntersectionInputs, with_frame_gradients: bool
) -> ForwardResults:
    """Run forward-backward on `backend`, without autograd."""
    totals, frame_gradients = backend.compute_forward_backward(inputs, with_frame_gradients)
    totals = totals.masked_fill(inputs.nonfinite_mask.any(1), torch.nan)
    return ForwardResults(
        totals=totals[-1].to(inputs.scores.dtype),
        has_path=totals[0] > -torch.inf,
        frame_gradients=inputs.scores.new_empty(0) if frame_gradients is None else frame_gradients,
        nonfinite_mask=inputs.nonfinite_mask,
    )


def run_backward(
    results: ForwardResults,
    grad_output: Tensor,
    needs_gradient: Sequence[bool],
    multiply: Callable[[Tensor, Tensor], Tensor],
    backpropagate_to_arcs: Callable[[Tensor, bool], Tensor],
) -> tuple[Tensor | None, ...]:
    """Backpropagate from `results.totals` to the scores, arc scores, frame costs and arc costs.

    Args:
        results: The results of the forward pass. Their `totals` are not read.
        grad_output: (B,) the gradient with respect to the totals.
        needs_gradient: Whether each of the four gradients is needed.
        multiply: `torch.mul`, or an equivalent.
        backpropagate_to_arcs: `compute_arc_gradients` with its first two arguments bound.

    Returns:
        The four gradients, with None for those that are not needed.
    """
    grad_output = grad_output.where(results.has_path, 0)
    frame_weights = grad_output[:, None].masked_fill(results.nonfinite_mask, torch.nan)[..., None]
    # The gradient of an expectation with respect to a cost is that cost's posterior, which is the
    # gradient of the total score.
    return (
        multiply(results.frame_gradients[-1], frame_weights) if needs_gradient[0] else None,
        backpropagate_to_arcs(grad_output, True) if needs_gradient[1] else None,
        multiply(results.frame_gradients[0], frame_weights) if needs_gradient[2] else None,
        backpropagate_to_arcs(grad_output, False) if needs_gradient[3] else None,
    )


def compute_arc_gradients(
    backend: Backend, inputs: IntersectionInputs, grad_output: Tensor, with_costs: bool
) -> Tensor:
    """Return (A,) the arc scores' gradient, ignoring any costs of `inputs` unless `with_costs`."""
    inputs = inputs if with_costs else dataclasses.replace(inputs, costs=None)
    return backend.compute_arc_gradients(inputs, grad_output.double())


@exclude_from_compilation
def compute_totals(
    graphs: Fsa,
    scores: Tensor,
    lengths: ArrayLike,
    frame_costs: Tensor | None,
    arc_costs: Tensor | None,
) -> Tensor:
    """Compute `expected_cost` or, if both costs are None, `total_score`, in eager mode."""
    graphs = as_fsa(graphs)
    inputs = make_inputs(graphs, scores, lengths, frame_costs, arc_costs)
    totals, _ = _ForwardBackward.apply(
        *(scores, get_differentiable_scores(graphs), frame_costs, arc_costs),
        *(inputs, needs_frame_gradients(scores, frame_costs)),
    )
    return totals


@exclude_from_compilation
def compute_posteriors(graphs: Fsa, scores: Tensor, lengths: ArrayLike) -> Tensor:
    """Compute `frame_posteriors` in eager mode."""
    inputs = IntersectionInputs.from_arguments(as_fsa(graphs), scores, lengths)
    return run_forward(get_backend(scores.device), inputs, True).extract_posteriors()


def _scale_gradient(gradient: Tensor, frame_weights: Tensor) -> Tensor:
    """Return the product of `gradient` (B, T, C) and `frame_weights` (B, T, 1).

    On the CPU numpy allocates the result, because it requests huge pages. torch does not, and would
    spend most of the time on page faults.
    """
    output = torch.from_numpy(np.empty_like(gradient.numpy())) if gradient.is_cpu else None
    return torch.mul(gradient, frame_weights, out=output)


class _ForwardBackward(torch.autograd.Function):
    """The total scores (B,) of `inputs` or, if `inputs` has costs, the expected costs (B,).

    The back end reads only `inputs`. The four tensor arguments connect the result to autograd.
    """

    @staticmethod
    def forward(
        ctx: Any,
        scores: Tensor,
        arc_scores: Tensor | None,
        frame_costs: Tensor | None,
        arc_costs: Tensor | None,
        inputs: IntersectionInputs,
        with_frame_gradients: bool,
    ) -> tuple[Tensor, Tensor]:
        ctx.backend = get_backend(scores.device)
        results = run_forward(ctx.backend, inputs, with_frame_gradients)
        # Saving this empty output connects the gradients to the inputs in the autograd graph, which
        # `refuse_second_derivative` requires. The caller may modify the totals in place.
        empty_output = results.totals.new_empty(0)
        saved_tensors: list[Tensor | None] = [empty_output, *results[1:]]
        if ctx.needs_input_grad[1] or ctx.needs_input_grad[3]:
            # Gradients for the arcs run forward-backward again. Saving the scores and costs makes
            # autograd detect an in-place change to them before then.
            ctx.inputs = inputs
            saved_tensors += [scores, frame_costs]
        ctx.save_for_backward(*saved_tensors)
        return results.totals, empty_output

    @staticmethod
    @refuse_second_derivative
    def backward(ctx: Any, grad_output: Tensor, _grad_empty: Tensor) -> tuple[Tensor | None, ...]:
        gradients = run_backward(
            ForwardResults(*ctx.saved_tensors[:4]),
            grad_output,
            ctx.needs_input_grad,
            _scale_gradient,
            lambda *arguments: compute_arc_gradients(ctx.backend, ctx.inputs, *arguments),
        )
        return *gradients, None, None
