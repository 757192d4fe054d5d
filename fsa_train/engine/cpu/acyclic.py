"""Forward and backward scores of topologically sorted acyclic graphs, and their gradients.

A pass visits the arcs in order, or in reverse order for backward scores. An arc's from-state and
to-state are its source and destination in the direction of the pass.

The sum at each arc depends on the arcs before it, but the arc's exponential does not. A pass
therefore takes a chunk of arcs at a time: it collects their exponents, exponentiates them as SIMD
vectors, and then accumulates the results in order.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fsa_train.engine.inputs import Dag
from fsa_train.jit.decorators import compile_kernel
from fsa_train.jit.simd import SIMD_WIDTH, compute_exp_inplace, load, log, store
from fsa_train.jit.thread_pool import run_tasks

_ARCS_PER_TASK = 50_000  # A smaller task would not repay the overhead of a thread.
_ARCS_PER_CHUNK = 256
# Sums above this are renormalised. One chunk multiplies a sum by at most 2**256, so none overflows.
_MAX_SUM = 1e100


def compute_state_scores(dag: Dag, scores: Tensor, reverse: bool, tropical: bool) -> Tensor:
    """Compute each state's forward or backward score.

    Args:
        dag: The graphs, with S states and A arcs in all.
        scores: (A,) float64 arc scores.
        reverse: Whether to compute backward scores.
        tropical: Whether to use the tropical semiring instead of the log semiring.

    Returns:
        (S,) float64 scores.
    """
    state_scores = np.empty(dag.state_offsets[-1])
    _run_on_graph_ranges(_accumulate_state_scores, dag, scores, reverse, tropical, state_scores)
    return torch.from_numpy(state_scores)


def backpropagate_state_scores(
    dag: Dag, scores: Tensor, reverse: bool, state_scores: Tensor, grad_output: Tensor
) -> Tensor:
    """Backpropagate a gradient through `compute_state_scores` in the log semiring.

    Args:
        dag, scores, reverse: The arguments of `compute_state_scores`.
        state_scores: (S,) its result.
        grad_output: (S,) the float64 gradient with respect to `state_scores`.

    Returns:
        (A,) the float64 gradient with respect to `scores`.
    """
    arc_gradients = np.empty(scores.shape)
    state_gradients = grad_output.numpy().copy()  # The kernel overwrites it.
    arrays = state_scores.numpy(), state_gradients, arc_gradients
    _run_on_graph_ranges(_accumulate_arc_gradients, dag, scores, reverse, *arrays)
    return torch.from_numpy(arc_gradients)


def _run_on_graph_ranges(
    kernel: Callable[..., None], dag: Dag, scores: Tensor, reverse: bool, *arguments: object
) -> None:
    """Call `kernel` in parallel on ranges of graphs that have about `_ARCS_PER_TASK` arcs each."""
    src, dst = (states.int().contiguous().numpy().view(np.uint32) for states in dag.endpoints)
    from_states, to_states = (dst, src) if reverse else (src, dst)
    arc_scores = scores.contiguous().numpy()

    def run_kernel(graph_range: tuple[int, int]) -> None:
        first_graph, end_graph = graph_range
        state_offsets = dag.state_offsets[first_graph : end_graph + 1]
        arc_offsets = dag.arc_offsets[first_graph : end_graph + 1]
        kernel(from_states, to_states, arc_scores, state_offsets, arc_offsets, reverse, *arguments)

    # A graph belongs to the task in which its first arc falls.
    end_graph_by_task = {
        first_arc // _ARCS_PER_TASK: graph + 1
        for graph, first_arc in enumerate(dag.arc_offsets[:-1].tolist())
    }
    run_tasks(run_kernel, pairwise([0, *end_graph_by_task.values()]))


@compile_kernel
def _accumulate_state_scores(
    from_states: np.ndarray,
    to_states: np.ndarray,
    scores: np.ndarray,
    state_offsets: np.ndarray,
    arc_offsets: np.ndarray,
    reverse: bool,
    tropical: bool,
    state_scores: np.ndarray,
) -> None:
    """Compute the state scores of G consecutive graphs.

    The initial state of the pass has score 0, and for each arc

        state_scores[to_state] = logaddexp(state_scores[to_state], state_scores[from_state] + score)

    with max instead of logaddexp in the tropical semiring. To avoid a logarithm for each arc, a
    state's score is represented as `max_scores + log(sums)` until its graph is complete.

    Args:
        from_states, to_states: (A,) uint32 states, numbered within each graph.
        scores: (A,) the arcs' scores.
        state_offsets, arc_offsets: (G + 1,) each graph's first state and first arc.
        reverse: Whether the pass starts at the final state and visits the arcs in reverse.
        tropical: Whether to use the tropical semiring.
        state_scores: (S,) the output.
    """
    ratios = np.zeros(_ARCS_PER_CHUNK)
    differences = np.empty(_ARCS_PER_CHUNK)
    for graph in range(len(state_offsets) - 1):
        max_scores = state_scores[state_offsets[graph] : state_offsets[graph + 1]]
        max_scores[:] = -np.inf
        max_scores[-1 if reverse else 0] = 0
        sums = np.ones(len(max_scores) + SIMD_WIDTH)
        begin_arc = arc_offsets[graph]
        end_arc = arc_offsets[graph + 1]
        for chunk_start in range(0, end_arc - begin_arc, _ARCS_PER_CHUNK):
            chunk_size = min(_ARCS_PER_CHUNK, end_arc - begin_arc - chunk_start)
            first_arc = end_arc - 1 - chunk_start if reverse else begin_arc + chunk_start
            for k in range(chunk_size):
                arc = np.uint64(first_arc - k if reverse else first_arc + k)
                score = max_scores[from_states[arc]] + scores[arc]
                max_score = max_scores[to_states[arc]]
                max_scores[to_states[arc]] = score if score > max_score else max_score
                differences[k] = score - max_score
                # If both scores are -inf this is NaN, which `compute_exp_inplace` maps to 0.
                ratios[k] = -abs(score - max_score)
            if tropical:
                continue
            compute_exp_inplace(ratios, chunk_size)
            largest_sum = 1.0
            for k in range(chunk_size):
                arc = np.uint64(first_arc - k if reverse else first_arc + k)
                to_sum = sums[to_states[arc]]
                from_sum = sums[from_states[arc]]
                # Rescale the sum that is relative to the lower of the two scores.
                lower, higher = (to_sum, from_sum) if differences[k] > 0 else (from_sum, to_sum)
                total = lower * ratios[k] + higher
                sums[to_states[arc]] = total
                largest_sum = total if total > largest_sum else largest_sum
            if largest_sum > _MAX_SUM:
                for k in range(chunk_size):
                    state = to_states[first_arc - k if reverse else first_arc + k]
                    max_scores[state] += np.log(sums[state])
                    sums[state] = 1
        if not tropical:
            for index in range(len(sums) // SIMD_WIDTH):
                store(sums, index, log(load(sums, index)))
            for index in range(len(max_scores)):
                max_scores[index] += sums[index]


@compile_kernel
def _accumulate_arc_gradients(
    from_states: np.ndarray,
    to_states: np.ndarray,
    scores: np.ndarray,
    state_offsets: np.ndarray,
    arc_offsets: np.ndarray,
    reverse: bool,
    state_scores: np.ndarray,
    state_gradients: np.ndarray,
    arc_gradients: np.ndarray,
) -> None:
    """Backpropagate through `_accumulate_state_scores`, visiting the arcs in the opposite order.

    Each state divides its gradient among its incoming arcs, in proportion to their probabilities:

        fraction = exp(state_scores[from_state] + score - state_scores[to_state])
        arc_gradients[arc] = fraction * state_gradients[to_state]
        state_gradients[from_state] += arc_gradients[arc]

    Args:
        from_states, to_states, scores, state_offsets, arc_offsets, reverse: The arguments of
            `_accumulate_state_scores`.
        state_scores: (S,) its output in the log semiring.
        state_gradients: (S,) the gradient with respect to `state_scores`. It is overwritten.
        arc_gradients: (A,) the output.
    """
    fractions = np.zeros(_ARCS_PER_CHUNK)
    for graph in range(len(state_offsets) - 1):
        graph_scores = state_scores[state_offsets[graph] :]
        graph_gradients = state_gradients[state_offsets[graph] :]
        begin_arc = arc_offsets[graph]
        end_arc = arc_offsets[graph + 1]
        for chunk_start in range(0, end_arc - begin_arc, _ARCS_PER_CHUNK):
            chunk_size = min(_ARCS_PER_CHUNK, end_arc - begin_arc - chunk_start)
            first_arc = begin_arc + chunk_start if reverse else end_arc - 1 - chunk_start
            for k in range(chunk_size):
                arc = np.uint64(first_arc + k if reverse else first_arc - k)
                score = graph_scores[from_states[arc]] + scores[arc]
                log_fraction = score - graph_scores[to_states[arc]]
                # The rounding error of very large scores can make this positive.
                fractions[k] = 0.0 if log_fraction > 0 else log_fraction
            compute_exp_inplace(fractions, chunk_size)
            for k in range(chunk_size):
                arc = np.uint64(first_arc + k if reverse else first_arc - k)
                fraction = fractions[k]
                gradient = fraction * graph_gradients[to_states[arc]] if fraction > 0 else 0.0
                arc_gradients[arc] = gradient
                graph_gradients[from_states[arc]] += gradient
