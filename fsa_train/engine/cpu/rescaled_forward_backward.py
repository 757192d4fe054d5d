"""Forward-backward for one utterance on a sparse graph, with rescaled float64 probabilities.

An emission is the exponential of a frame's score for a class, relative to the frame's highest
score. The final arcs consume an extra frame T, whose emissions are 1.

The underflow bound. The forward pass adds to every state a floor that exceeds anything that
underflow can remove from it, so its total is an upper bound. The backward pass treats each floor as
one more arc into its state. The sum of the posteriors of those arcs is the fraction of the total
that comes from floors, and so bounds its relative error. A floor is about 1,250 nats below the
frame's best state, or 700 nats if a weight or an emission underflows.

As in log_domain.py, the backward pass visits only the active states, which are usually few.
"""

import math
from typing import NamedTuple

import numpy as np

from fsa_train.engine.cpu.incoming_arcs import IncomingArcs, compute_state_bands, make_incoming_arcs
from fsa_train.jit.decorators import (
    compile_inline,
    compile_inline_without_refcount,
    compile_kernel,
)
from fsa_train.jit.simd import SIMD_WIDTH, compute_exp_inplace

# Each frame scales the highest alpha to about 2**850. An active occupancy over it is still normal.
_SCALE_EXPONENT = 850
_MAX_SHIFT = 1000  # This keeps the scales finite.
_SMALLEST_NORMAL = float(np.finfo(np.float64).tiny)
_MIN_NORMAL_SCORE = -700.0  # The exponential of a higher score does not underflow.
_SLOT_COUNT = 3  # A state of a CTC graph has up to three incoming arcs.


class _WeightedArcs(NamedTuple):
    """The A arcs of an `IncomingArcs` with S states, in the form that the forward pass reads.

    A state has too few arcs for an inner loop. Its first `_SLOT_COUNT` arcs are therefore copied to
    slots, which are padded with the weight 0. Any others are its extra arcs, of which there are X.

    Attributes:
        classes: (U,) the labels that occur in the graph.
        class_indices: (A,) the index of each arc's label in `classes`.
        weights: (A,) or longer, the exponential of each arc's score minus `max_score`.
        slot_indices: (S * _SLOT_COUNT * 2,) the source state and the class index of each slot.
        slot_weights: (S * _SLOT_COUNT,) the weight of each slot.
        extra_splits: (S + 1,) the range of each state's entries in `extra_arcs`.
        extra_arcs: (X,) or longer, the indices of the extra arcs.
        min_score, max_score: The lowest and the highest score of an arc.
    """

    classes: np.ndarray
    class_indices: np.ndarray
    weights: np.ndarray
    slot_indices: np.ndarray
    slot_weights: np.ndarray
    extra_splits: np.ndarray
    extra_arcs: np.ndarray
    min_score: float
    max_score: float


class _Trellis(NamedTuple):
    """The values that the forward pass stores for the backward pass.

    Attributes:
        emissions: (T + 1, U) or wider, the emission of each of the graph's classes.
        alphas: (T + 2, S) the rescaled forward probabilities.
        scales, floors: (T + 1,) the factor and the floor that each frame applies.
    """

    emissions: np.ndarray
    alphas: np.ndarray
    scales: np.ndarray
    floors: np.ndarray


@compile_kernel
def compute_forward_backward(
    src: np.ndarray,
    dst: np.ndarray,
    labels: np.ndarray,
    arc_scores: np.ndarray,
    num_states: int,
    scores: np.ndarray,
    max_scores: np.ndarray,
    frame_posteriors: np.ndarray,
) -> float:
    """Compute the total score and the frame posteriors of one utterance.

    Args:
        src, dst, labels, arc_scores: (A,) the arcs of its graph, as in an Fsa.
        num_states: S, which includes the final state.
        scores: (T, C) the utterance's scores.
        max_scores: (T,) or longer, the highest score of each frame.
        frame_posteriors: (T, C) or longer, to which the posteriors are added unless it is empty.

    Returns:
        The total score. It is NaN, and the posteriors are invalid, if the bound on the relative
        error exceeds the machine epsilon of `scores`. That includes an utterance with no path.
    """
    incoming = make_incoming_arcs(src, dst, labels, arc_scores, num_states)
    arcs = _make_weighted_arcs(incoming, scores.shape[1])
    num_frames = len(scores)
    # A padding slot reads the first emission, even if the graph has no arc and so no class.
    vector_count = (max(len(arcs.classes), 1) + SIMD_WIDTH - 1) // SIMD_WIDTH
    trellis = _Trellis(
        np.empty((num_frames + 1, vector_count * SIMD_WIDTH), np.float64),
        np.empty((num_frames + 2, num_states), np.float64),
        np.empty(num_frames + 1, np.float64),
        np.empty(num_frames + 1, np.float64),
    )
    bands = compute_state_bands(incoming, num_frames)
    total = _run_forward_pass(incoming, arcs, bands, scores, max_scores, trellis)
    epsilon = np.float64(np.finfo(scores.dtype).eps)
    error_bound = _run_backward_pass(incoming, arcs, trellis, epsilon * epsilon, frame_posteriors)
    return total if error_bound <= epsilon else np.nan


@compile_inline
def _make_weighted_arcs(incoming: IncomingArcs, num_classes: int) -> _WeightedArcs:
    """Lay out a graph whose labels are below `num_classes`."""
    _, row_splits, src, labels, arc_scores = incoming.transposed
    num_states = len(row_splits) - 1
    classes = np.empty(num_classes, np.uint32)
    index_of_class = np.empty(num_classes, np.uint32)
    class_indices = np.empty(len(src), np.uint32)
    for label in range(num_classes):
        index_of_class[label] = num_classes
    class_count = 0
    min_score = np.inf
    max_score = -np.inf
    for arc in range(len(src)):
        if index_of_class[labels[arc]] == num_classes:
            index_of_class[labels[arc]] = class_count
            classes[class_count] = labels[arc]
            class_count += 1
        class_indices[arc] = index_of_class[labels[arc]]
        min_score = min(min_score, arc_scores[arc])
        max_score = max(max_score, arc_scores[arc])
    weights = np.empty(len(src) + SIMD_WIDTH, np.float64)
    for arc in range(len(weights)):
        weights[arc] = arc_scores[arc] - max_score if arc < len(src) else 0.0
    compute_exp_inplace(weights, len(src))

    slot_indices = np.empty(num_states * _SLOT_COUNT * 2, np.uint32)
    slot_weights = np.empty(num_states * _SLOT_COUNT, np.float64)
    extra_splits = np.empty(num_states + 1, np.uint32)
    extra_arcs = np.empty(len(src), np.uint32)
    extra_splits[0] = extra_count = 0
    for state in range(num_states):
        for offset in range(_SLOT_COUNT):
            slot = state * _SLOT_COUNT + offset
            arc = row_splits[state] + offset
            is_arc = arc < row_splits[state + 1]
            slot_indices[2 * slot] = src[arc] if is_arc else 0
            slot_indices[2 * slot + 1] = class_indices[arc] if is_arc else 0
            slot_weights[slot] = weights[arc] if is_arc else 0.0
        for arc in range(row_splits[state] + _SLOT_COUNT, row_splits[state + 1]):
            extra_arcs[extra_count] = arc
            extra_count += 1
        extra_splits[state + 1] = extra_count
    slots = slot_indices, slot_weights, extra_splits, extra_arcs
    return _WeightedArcs(
        classes[:class_count], class_indices, weights, *slots, min_score, max_score
    )


@compile_inline_without_refcount
def _run_forward_pass(
    incoming: IncomingArcs,
    arcs: _WeightedArcs,
    bands: np.ndarray,
    scores: np.ndarray,
    max_scores: np.ndarray,
    trellis: _Trellis,
) -> float:
    """Fill `trellis`, and return the upper bound on the total score. The recursion is

        alphas[t + 1, dst] = floor + scale * sum over arcs of alphas[t, src] * weight * emission

    States outside `bands` (T + 1, 2) lie on no complete path, and get 0.
    """
    emissions, alphas, scales, floors = trellis
    classes = arcs.classes
    num_frames = len(scores)
    max_flushed_sum = 4 * _SMALLEST_NORMAL * (len(arcs.class_indices) + 1)
    has_flushed_weight = not arcs.min_score - arcs.max_score > _MIN_NORMAL_SCORE
    for state in range(alphas.shape[1]):
        alphas[0, state] = 0.0 if state else 2.0**_SCALE_EXPONENT
    max_alpha = alphas[0, 0]
    shift_sum = _SCALE_EXPONENT
    log_scale = (num_frames + 1) * arcs.max_score
    for t in range(num_frames + 1):
        class_count = len(classes) if t < num_frames else 0
        max_score = np.float64(max_scores[t]) if t < num_frames else 0.0
        has_flushed_factor = has_flushed_weight
        for index in range(class_count):
            relative_score = scores[t, classes[index]] - max_score
            has_flushed_factor |= relative_score < _MIN_NORMAL_SCORE
            emissions[t, index] = relative_score
        for index in range(class_count, emissions.shape[1]):
            emissions[t, np.uint64(index)] = 0.0
        compute_exp_inplace(emissions[t], len(classes))
        # Scaling by a power of two adds no rounding error.
        shift = min(_SCALE_EXPONENT - math.frexp(max_alpha)[1], _MAX_SHIFT)
        scales[t] = math.ldexp(1.0, shift)
        shift_sum += shift
        log_scale += max_score
        # Products may be flushed before or after scaling. A flushed factor multiplies an alpha.
        max_multiplier = scales[t] + (2.0**_SCALE_EXPONENT if has_flushed_factor else 1.0)
        floors[t] = max_flushed_sum * max_multiplier
        max_alpha = _run_forward_step(incoming, arcs, trellis, t, bands[t, 0], bands[t, 1])
    mantissa, exponent = math.frexp(max_alpha)  # Only the final state is in the last band.
    return math.log(2 * mantissa) + (exponent - 1 - shift_sum) * math.log(2.0) + log_scale


@compile_inline_without_refcount
def _run_forward_step(
    incoming: IncomingArcs,
    arcs: _WeightedArcs,
    trellis: _Trellis,
    t: int,
    begin_state: int,
    end_state: int,
) -> float:
    """Compute `alphas[t + 1]` from `begin_state` up to `end_state`, and return their maximum."""
    src = incoming.transposed.dst
    emissions = trellis.emissions[t]
    alphas = trellis.alphas[t]
    next_alphas = trellis.alphas[t + 1]
    scale = trellis.scales[t]
    floor = trellis.floors[t]
    for state in range(len(next_alphas)):
        next_alphas[state] = 0.0
    for index in range(arcs.extra_splits[begin_state], arcs.extra_splits[end_state]):
        arc = arcs.extra_arcs[index]
        term = alphas[src[arc]] * arcs.weights[arc] * emissions[arcs.class_indices[arc]]
        next_alphas[incoming.row_ids[arc]] += term
    max_alpha = floor
    for state in range(begin_state, end_state):
        alpha = next_alphas[state]
        for offset in range(_SLOT_COUNT):
            slot = np.int64(state) * _SLOT_COUNT + offset
            term = alphas[arcs.slot_indices[2 * slot]] * arcs.slot_weights[slot]
            alpha += term * emissions[arcs.slot_indices[2 * slot + 1]]
        alpha = alpha * scale + floor
        next_alphas[state] = alpha
        max_alpha = alpha if alpha > max_alpha else max_alpha
    return max_alpha


@compile_inline
def _run_backward_pass(
    incoming: IncomingArcs,
    arcs: _WeightedArcs,
    trellis: _Trellis,
    min_occupancy: float,
    frame_posteriors: np.ndarray,
) -> float:
    """Add to `frame_posteriors` unless it is empty, and return the sum of the floors' posteriors.

    The recursion is that of `log_domain.run_backward_pass`, with

        fraction[t, arc] = scale * alphas[t, src] * weight * emission / alphas[t + 1, dst]
    """
    _, row_splits, src, labels, _ = incoming.transposed
    emissions, alphas, scales, floors = trellis
    num_frames = len(scales) - 1
    num_states = alphas.shape[1]
    occupancy = np.empty((2, num_states), np.float64)
    for state in range(num_states):
        occupancy[0, state] = occupancy[1, state] = 0.0
    occupancy[num_frames % 2, num_states - 1] = 1.0
    min_state = max_state = np.uint32(num_states - 1)  # Outside this range, `occupancy` is 0.
    error_bound = 0.0
    for step in range(num_frames + 1):
        t = np.uint64(num_frames - step)
        row = t & np.uint64(1)
        states = range(min_state, np.uint32(max_state + 1))
        min_state = np.uint32(num_states)
        max_state = np.uint32(0)
        for state in states:
            state_occupancy = occupancy[row, state]
            occupancy[row, state] = 0.0
            if state_occupancy <= min_occupancy:
                continue
            ratio = state_occupancy / alphas[t + np.uint64(1), state]
            error_bound += ratio * floors[t]
            ratio *= scales[t]
            for arc in range(row_splits[state], row_splits[state + 1]):
                emission = emissions[t, arcs.class_indices[arc]]
                posterior = alphas[t, src[arc]] * arcs.weights[arc] * emission * ratio
                occupancy[row ^ np.uint64(1), src[arc]] += posterior
                if step and len(frame_posteriors):
                    frame_posteriors[t, labels[arc]] += posterior
                min_state = min(min_state, src[arc])
                max_state = max(max_state, src[arc])
    return error_bound
