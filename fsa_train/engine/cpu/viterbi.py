"""The Viterbi algorithm: for one utterance in float64, or for a SIMD batch on a shared graph."""

import numpy as np

from fsa_train.engine.cpu.block_matrix import BLOCK_ROWS, compute_max_sums
from fsa_train.engine.cpu.graph_layout import GraphLayout
from fsa_train.engine.cpu.incoming_arcs import IncomingArcs, compute_state_bands, make_incoming_arcs
from fsa_train.engine.cpu.simd_batch import (
    SimdBatch,
    allocate_batch_vectors,
    read_frame,
    read_max_scores,
)
from fsa_train.jit.decorators import compile_kernel
from fsa_train.jit.simd import broadcast_scalar, load, maximum, prefetch, store


@compile_kernel
def find_best_path(
    stack_src: np.ndarray,
    stack_dst: np.ndarray,
    stack_labels: np.ndarray,
    stack_scores: np.ndarray,
    begin_arc: int,
    end_arc: int,
    num_states: int,
    scores: np.ndarray,
    path: np.ndarray,
) -> None:
    """Find the best path of one utterance, by tracing back through the recursion

        alphas[t + 1, dst] = max over arcs of (alphas[t, src] + arc_score + scores[t, label])

    Args:
        stack_src, stack_dst, stack_labels, stack_scores: (A,) the arcs of a stack of graphs.
        begin_arc, end_arc: The range of the arcs that belong to this utterance's graph.
        num_states: The number of states of that graph.
        scores: (T, C) the utterance's scores.
        path: (T + 1,) or longer, the output of `trace_back`.
    """
    arcs = slice(begin_arc, end_arc)
    incoming = make_incoming_arcs(
        stack_src[arcs], stack_dst[arcs], stack_labels[arcs], stack_scores[arcs], num_states
    )
    _, row_splits, src, labels, arc_scores = incoming.transposed
    num_frames, num_classes = scores.shape
    final_state = np.uint32(num_states - 1)
    bands = compute_state_bands(incoming, num_frames)
    alphas = np.full((num_frames + 1, num_states), -np.inf)
    alphas[0, 0] = 0.0
    for t in range(num_frames):
        for state in range(bands[t, 0], min(bands[t, 1], final_state)):
            best_score = -np.inf
            label = np.uint32(0)
            for arc in range(row_splits[state], row_splits[state + np.uint32(1)]):
                label = labels[arc]
                score = alphas[t, src[arc]] + arc_scores[arc] + scores[t, label]
                best_score = score if score > best_score else best_score
            prefetch(scores, (t + 2) * num_classes + label)  # Past the end, this has no effect.
            alphas[t + 1, state] = best_score
    trace_back(incoming, scores, alphas, begin_arc, path)


def compute_tropical_alphas(layout: GraphLayout, batch: SimdBatch) -> np.ndarray:
    """Compute the forward scores of a SIMD batch in the tropical semiring.

    Args:
        layout: The graph with S states, laid out for the tropical semiring.
        batch: The utterances, of which the longest has T frames.

    Returns:
        (T + 1, S, width) the best path's score into each state, with one lane for each utterance.
        The scores are correct up to a constant for each frame and lane.
    """
    alphas = allocate_batch_vectors(batch, batch.lengths[0] + 1, len(layout.final_weights))
    frame = allocate_batch_vectors(batch, len(layout.classes) + 1)
    _run_tropical_forward_pass(layout, batch, frame, alphas)
    return alphas["lanes"]


@compile_kernel
def _run_tropical_forward_pass(
    layout: GraphLayout, batch: SimdBatch, frame: np.ndarray, alphas: np.ndarray
) -> None:
    """Run the recursion of `find_best_path` in every lane, one arc group at a time.

    Each step subtracts the highest of `alphas[t]` and the frame's highest score. This keeps the
    values near 0, where they have the most precision.

    Args:
        layout: The graph, with S states and U used classes.
        batch: The utterances.
        frame: (U + 1,) vectors of scratch space.
        alphas: (T + 1, S) vectors, the output.
    """
    matrix = layout.to_arc_groups
    group_dst, group_classes, _ = layout.arc_groups
    num_states = alphas.shape[1]
    lowest_finite_score = np.finfo(batch.scores.dtype).min
    for state in range(num_states):
        store(alphas, state, 0.0 if state == 0 else -np.inf)
    max_alpha = broadcast_scalar(alphas, 0.0)
    for t in range(len(alphas) - 1):
        current_alphas = alphas[t]
        next_alphas = alphas[t + 1]
        read_frame(layout, batch, batch.scores, t, frame)
        max_score = read_max_scores(batch, t, frame[len(layout.classes)].lanes)
        for state in range(num_states):
            store(next_alphas, state, -np.inf)
        shift = max_alpha
        max_alpha = broadcast_scalar(alphas, lowest_finite_score)
        for block in range(len(matrix.rows)):
            group_scores = compute_max_sums(matrix, block, current_alphas)
            for row in range(BLOCK_ROWS):
                group = matrix.rows[block, row]
                score = group_scores[row] - shift + (load(frame, group_classes[group]) - max_score)
                max_alpha = maximum(max_alpha, score)
                dst_state = group_dst[group]
                store(next_alphas, dst_state, maximum(load(next_alphas, dst_state), score))


@compile_kernel
def trace_back(
    incoming: IncomingArcs, scores: np.ndarray, alphas: np.ndarray, first_arc: int, path: np.ndarray
) -> None:
    """Recover the best path from the tropical forward scores.

    From the final state backward, `path[t]` is the incoming arc that maximises
    `alphas[t, src] + arc_score + scores[t, label]`. Among tied arcs, it is the earliest.

    Args:
        incoming: The graph, with S states.
        scores: (T, C) the utterance's scores.
        alphas: (T + 1, S) tropical forward scores, up to a constant for each frame.
        first_arc: The index of the graph's first arc in its stack, which is added to each result.
        path: (T + 1,) or longer, the output. It receives T emitting arcs and a final arc, or is
            filled with -1 if there is no path.
    """
    _, row_splits, src, labels, arc_scores = incoming.transposed
    state = np.uint32(len(row_splits) - 2)
    for t in range(len(scores), -1, -1):
        best_score = -np.inf
        best_arc = np.int64(-1)
        for arc in range(row_splits[state], row_splits[state + 1]):
            score = alphas[t, src[arc]] + arc_scores[arc]
            score += scores[t, labels[arc]] if t < len(scores) else 0.0
            if score > best_score:
                best_score = score
                best_arc = np.int64(arc)
        if best_arc < 0:
            path[:] = -1
            return
        path[t] = first_arc + incoming.arc_map[best_arc]
        state = src[best_arc]
