"""Forward and backward scores of acyclic graphs, with one launch per pass and a program per graph.

The states of each graph are topologically sorted. A backward pass is a forward pass over the
reversed graphs, whose states are numbered from the last to the first.
"""

from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fsa_train.common.transfers import upload_tensor
from fsa_train.engine.inputs import Dag
from fsa_train.jit.triton_launch import launch_kernel

_STATE_BLOCK = 64  # The most states that a program updates in one step.
_ARC_BLOCK = 8  # The incoming arcs that it reads at once for each of them.


class _IncomingArcs(NamedTuple):
    """The A arcs of G graphs with S states in total, sorted by destination state.

    Attributes:
        state_offsets: (G + 1,) the first state of each graph.
        row_splits: (S + 1,) the arcs into state s are `row_splits[s]:row_splits[s + 1]`.
        src_states: (A,) the source state of each sorted arc.
        arc_map: (A,) the index in the `Dag` of each sorted arc.
        max_src_states: (S,) the highest source state of the arcs into each state, or -1.
    """

    state_offsets: Tensor
    row_splits: Tensor
    src_states: Tensor
    arc_map: Tensor
    max_src_states: Tensor


def compute_state_scores(dag: Dag, scores: Tensor, reverse: bool, tropical: bool) -> Tensor:
    """Compute the forward or backward score of each state.

    Args:
        dag: the graphs, with S states and A arcs in total.
        scores: (A,) float64 arc scores.
        reverse: whether to compute backward scores.
        tropical: whether to use the tropical semiring instead of the log semiring.

    Returns:
        (S,) float64 scores.
    """
    initial_values = scores.new_full((int(dag.state_offsets[-1]),), -torch.inf)
    initial_states = dag.state_offsets[1:] - 1 if reverse else dag.state_offsets[:-1]
    initial_values.index_fill_(0, upload_tensor(initial_states, scores.device), 0)
    return _run_pass(dag, scores, initial_values, reverse, "max" if tropical else "log")


def backpropagate_state_scores(
    dag: Dag, scores: Tensor, reverse: bool, state_scores: Tensor, grad_output: Tensor
) -> Tensor:
    """Backpropagate through `compute_state_scores` in the log semiring.

    Args:
        dag, scores, reverse: the arguments of that call.
        state_scores: (S,) its result.
        grad_output: (S,) the gradient with respect to `state_scores`.

    Returns:
        (A,) the gradient with respect to `scores`.
    """
    src_states, dst_states = (dag.dst, dag.src) if reverse else (dag.src, dag.dst)
    # The derivative of a state's score with respect to an incoming arc's score is the fraction of
    # the state's probability that arrives on that arc.
    fractions = (state_scores[src_states] + scores - state_scores[dst_states]).exp().nan_to_num(0)
    state_gradients = _run_pass(dag, fractions, grad_output, not reverse, "real")
    return fractions * state_gradients[dst_states]


def _sort_incoming_arcs(dag: Dag, reverse: bool) -> _IncomingArcs:
    state_count = int(dag.state_offsets[-1])
    state_offsets = upload_tensor(dag.state_offsets, dag.src.device)
    src_states, dst_states = dag.src, dag.dst
    if reverse:
        state_offsets = state_count - state_offsets.flip(0)
        src_states = state_count - 1 - dag.dst
        dst_states = state_count - 1 - dag.src
    max_src_states = dst_states.new_full((state_count,), -1)
    max_src_states = max_src_states.scatter_reduce(0, dst_states, src_states, "amax")
    dst_states, arc_map = dst_states.sort(stable=True)
    states = torch.arange(state_count + 1, device=dst_states.device)
    row_splits = torch.searchsorted(dst_states, states)
    return _IncomingArcs(state_offsets, row_splits, src_states[arc_map], arc_map, max_src_states)


def _run_pass(
    dag: Dag,
    weights: Tensor,
    initial_values: Tensor,
    reverse: bool,
    semiring: Literal["log", "max", "real"],
) -> Tensor:
    """Return (S,) the `initial_values` (S,) propagated along arcs with these `weights` (A,)."""
    incoming_arcs = dag.get_table(_sort_incoming_arcs, reverse)
    if reverse:
        values = initial_values.flip(0)
    else:
        values = initial_values.clone(memory_format=torch.contiguous_format)
    if len(weights):
        graph_count = len(incoming_arcs.state_offsets) - 1
        launch_kernel(
            propagate_state_values,
            (graph_count,),
            *incoming_arcs,
            weights.contiguous(),
            values,
            SEMIRING=semiring,
            STATE_BLOCK=_STATE_BLOCK,
            ARC_BLOCK=_ARC_BLOCK,
        )
    return values.flip(0) if reverse else values


@triton.jit
def propagate_state_values(
    state_offsets: tl.tensor,
    row_splits: tl.tensor,
    src_states: tl.tensor,
    arc_map: tl.tensor,
    max_src_states: tl.tensor,
    weights: tl.tensor,
    values: tl.tensor,
    SEMIRING: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
    ARC_BLOCK: tl.constexpr,
) -> None:
    """Run a forward pass over each graph in place. The grid is (G,).

    With the sum and product of the semiring, and for states s in increasing order:

        values[s] = values[s] + sum over arcs a into s of values[src(a)] * weights[a]

    Each step updates the longest run of states whose source states are all finished.

    Args:
        state_offsets, row_splits, src_states, arc_map, max_src_states: see `_IncomingArcs`.
        weights: (A,) float64, in the arc order of the `Dag`.
        values: (S,) float64 initial values, which the results replace.
        SEMIRING: "log", "max" or "real".
        STATE_BLOCK, ARC_BLOCK: the states per step, and the arcs per state that are read at once.
    """
    block_start = tl.load(state_offsets + tl.program_id(0))
    graph_end = tl.load(state_offsets + tl.program_id(0) + 1)
    while block_start < graph_end:
        state = block_start + tl.arange(0, STATE_BLOCK)
        is_blocked = tl.load(max_src_states + state, state < graph_end, block_start) >= block_start
        block_end = tl.min(tl.where(is_blocked, state, block_start + STATE_BLOCK), 0)
        state_mask = state < block_end
        row_start = tl.load(row_splits + state, state_mask, 0)
        row_end = tl.load(row_splits + state + 1, state_mask, 0)
        # In the log semiring, `value` is a running maximum and `exp_sum` is relative to it.
        value = tl.load(values + state, state_mask, 0.0)
        exp_sum = tl.full([STATE_BLOCK], 1.0, tl.float64)
        max_degree = tl.max(row_end - row_start, 0)
        j = 0
        while j < max_degree:
            index = row_start[:, None] + j + tl.arange(0, ARC_BLOCK)[None, :]
            arc_mask = index < row_end[:, None]
            src_value = tl.load(values + tl.load(src_states + index, arc_mask, 0), arc_mask, 0.0)
            weight = tl.load(weights + tl.load(arc_map + index, arc_mask, 0), arc_mask, 0.0)
            if SEMIRING == "real":
                value += tl.sum(src_value * weight, 1)
            else:
                terms = tl.where(arc_mask, src_value + weight, float("-inf"))
                max_score = tl.maximum(value, tl.max(terms, 1))
                if SEMIRING == "log":
                    shift = tl.where(max_score > float("-inf"), max_score, 0.0)
                    rescaled_sum = exp_sum * tl.exp(value - shift)
                    exp_sum = rescaled_sum + tl.sum(tl.exp(terms - shift[:, None]), 1)
                value = max_score
            j += ARC_BLOCK
        tl.debug_barrier()
        tl.store(values + state, value + tl.log(tl.maximum(exp_sum, 1.0)), state_mask)
        tl.debug_barrier()
        block_start = block_end
