"""Forward-backward for one utterance in the float64 log domain, accurate for any graph and scores.

The lanes of a SIMD vector hold consecutive arcs. The final arcs consume an extra frame T, which has
one class with score 0.

An arc's fraction at frame t is its probability given that the path enters its destination then:

    fraction[t, arc] = exp(alphas[t, src] + arc_score + scores[t, label] - alphas[t + 1, dst])

A state is active at a frame if its posterior there exceeds the square of the scores' machine
epsilon. The backward passes skip the other states, which are far below the result's rounding error.
"""

import numpy as np

from fsa_train.engine.cpu.incoming_arcs import IncomingArcs, compute_state_bands
from fsa_train.jit.decorators import compile_inline, compile_kernel
from fsa_train.jit.simd import SIMD_WIDTH, compute_exp_inplace, load, log, prefetch, store


@compile_kernel
def run_forward_pass(incoming: IncomingArcs, scores: np.ndarray, alphas: np.ndarray) -> None:
    """Compute the forward scores. `alphas[0]` is 0 at the start state and -inf elsewhere, and

        alphas[t + 1, dst] = logsumexp over arcs of (alphas[t, src] + arc_score + scores[t, label])

    States outside `compute_state_bands` lie on no complete path, and get -inf.

    Args:
        incoming: The graph, with S states.
        scores: (T, C) the utterance's scores.
        alphas: (T + 2, S) the float64 output. Its last element is the total score.
    """
    _, row_splits, src, labels, arc_scores = incoming.transposed
    dst = incoming.row_ids
    num_frames = len(scores)
    num_states = len(row_splits) - 1
    terms = np.zeros(len(src) + SIMD_WIDTH)
    sums = np.zeros(num_states + SIMD_WIDTH)
    final_frame = np.zeros(1, scores.dtype)
    bands = compute_state_bands(incoming, num_frames)
    alphas[0] = -np.inf
    alphas[0, 0] = 0.0
    for t in range(num_frames + 1):
        frame = scores[t] if t < num_frames else final_frame
        begin_state = bands[t, 0]
        end_state = bands[t, 1]
        current_alphas = alphas[t]
        next_alphas = alphas[t + 1]
        next_alphas[:] = -np.inf
        if begin_state >= end_state:
            continue
        # Prefetch the next frame, unless the graph has so few states that it reads little of it.
        if t + 1 < num_frames and len(frame) < SIMD_WIDTH * num_states:
            for column in range(0, len(frame), SIMD_WIDTH):
                prefetch(scores, (t + 1) * len(frame) + column)
        # The loops run over all arcs at once, because a state has too few for an inner loop.
        begin_arc = row_splits[begin_state]
        end_arc = row_splits[end_state]
        for arc in range(begin_arc, end_arc):
            term = current_alphas[src[arc]] + arc_scores[arc] + frame[labels[arc]]
            terms[arc] = term
            max_term = next_alphas[dst[arc]]
            next_alphas[dst[arc]] = term if term > max_term else max_term
        for arc in range(begin_arc, end_arc):
            # If both are -inf this is NaN, which `compute_exp_inplace` maps to 0.
            terms[arc] -= next_alphas[dst[arc]]
        compute_exp_inplace(terms[begin_arc:], end_arc - begin_arc)
        sums[begin_state:end_state] = 0.0
        for arc in range(begin_arc, end_arc):
            sums[dst[arc]] += terms[arc]
        for index in range(begin_state // SIMD_WIDTH, (end_state + SIMD_WIDTH - 1) // SIMD_WIDTH):
            store(sums, index, log(load(sums, index)))
        for state in range(begin_state, end_state):
            next_alphas[state] += sums[state]


@compile_kernel
def run_backward_pass(
    incoming: IncomingArcs,
    scores: np.ndarray,
    alphas: np.ndarray,
    frame_posteriors: np.ndarray,
    arc_counts: np.ndarray,
) -> None:
    """Compute posteriors from the forward scores. The total score must be finite.

    The pass carries state posteriors instead of backward scores, so it can skip inactive states.
    The final state has occupancy 1, and for t from T down to 0

        posterior[t, arc] = fraction[t, arc] * occupancy[t + 1, dst]
        occupancy[t, src] = sum over arcs of posterior[t, arc]

    Args:
        incoming: The graph, with S states and A arcs.
        scores: (T, C) the utterance's scores.
        alphas: (T + 2, S) the result of `run_forward_pass`.
        frame_posteriors: (T, C) to which each class's posterior at each frame is added.
        arc_counts: (A,) to which each arc's posteriors are added, in the original order of arcs.
    """
    _, row_splits, src, labels, arc_scores = incoming.transposed
    arc_map = incoming.arc_map
    num_frames = len(scores)
    num_states = len(row_splits) - 1
    min_occupancy = np.finfo(scores.dtype).eps ** 2
    fractions = np.zeros(len(src) + SIMD_WIDTH)
    final_frame = np.zeros(1, scores.dtype)
    discarded_output = np.zeros(1, scores.dtype)
    occupancy = np.zeros(num_states)
    active_states = np.empty(num_states, np.uint32)
    active_occupancy = np.zeros(num_states)
    occupancy[num_states - 1] = 1.0
    min_state = max_state = np.uint32(num_states - 1)  # Outside this range, `occupancy` is 0.
    for t in range(num_frames, -1, -1):
        frame = scores[t] if t < num_frames else final_frame
        class_posteriors = frame_posteriors[t] if t < num_frames else discarded_output
        current_alphas = alphas[t]
        next_alphas = alphas[t + 1]
        active_count = 0
        fraction_count = 0
        for state in range(min_state, np.uint32(max_state + 1)):
            if occupancy[state] > min_occupancy:
                active_states[active_count] = state
                active_occupancy[active_count] = occupancy[state]
                active_count += 1
                for arc in range(row_splits[state], row_splits[state + 1]):
                    score = current_alphas[src[arc]] + arc_scores[arc] + frame[labels[arc]]
                    fractions[np.uint64(fraction_count)] = score - next_alphas[state]
                    fraction_count += 1
            occupancy[state] = 0.0
        compute_exp_inplace(fractions, fraction_count)
        min_state = np.uint32(num_states)
        max_state = np.uint32(0)
        position = 0
        for index in range(active_count):
            begin_arc = row_splits[active_states[index]]
            end_arc = row_splits[active_states[index] + 1]
            # The sum is 1 except for rounding error, which is large for scores such as -1e30.
            fraction_sum = 0.0
            for fraction_index in range(position, position + end_arc - begin_arc):
                fraction_sum += fractions[np.uint64(fraction_index)]
            scale = active_occupancy[index] / fraction_sum
            for arc in range(begin_arc, end_arc):
                posterior = fractions[np.uint64(position)] * scale
                position += 1
                occupancy[src[arc]] += posterior
                class_posteriors[labels[arc]] += posterior
                arc_counts[arc_map[arc]] += posterior
                min_state = min(min_state, src[arc])
                max_state = max(max_state, src[arc])


@compile_inline
def _compute_arc_fractions(
    incoming: IncomingArcs,
    frame: np.ndarray,
    alphas: np.ndarray,
    t: int,
    states: np.ndarray,
    fractions: np.ndarray,
) -> None:
    """Write the fractions at frame `t` of the arcs into `states` to the start of `fractions`."""
    _, row_splits, src, labels, arc_scores = incoming.transposed
    current_alphas = alphas[t]
    next_alphas = alphas[t + 1]
    position = np.uint64(0)
    for state in states:
        for arc in range(row_splits[state], row_splits[state + 1]):
            score = current_alphas[src[arc]] + arc_scores[arc] + frame[labels[arc]]
            fractions[position] = score - next_alphas[state]
            position += np.uint64(1)
    compute_exp_inplace(fractions, np.int64(position))  # type: ignore[arg-type]


@compile_kernel
def compute_expectation(
    incoming: IncomingArcs,
    scores: np.ndarray,
    alphas: np.ndarray,
    frame_costs: np.ndarray,
    arc_costs: np.ndarray,
    frame_posteriors: np.ndarray,
    frame_gradients: np.ndarray,
    arc_gradients: np.ndarray,
) -> float:
    """Compute the expected cost and its gradients. The total score must be finite.

    A backward pass finds the active states and the posteriors, as `run_backward_pass` does, and
    the expected cost from each state to the end. A forward pass then finds the expected cost from
    the start to each state. With `cost = frame_costs[t, label] + arc_costs[arc]`:

        suffix[t, src] = mean over arcs, weighted by posterior, of (cost + suffix[t + 1, dst])
        prefix[t + 1, dst] = mean over arcs, weighted by fraction, of (prefix[t, src] + cost)
        gradient[t, arc] = posterior * (prefix[t, src] + cost + suffix[t + 1, dst] - expected_cost)

    Args:
        incoming: The graph, with S states and A arcs.
        scores: (T, C) the utterance's scores.
        alphas: (T + 2, S) the result of `run_forward_pass`.
        frame_costs: (T, C) the cost of each class at each frame.
        arc_costs: (A,) the cost of each arc, in the original order of arcs.
        frame_posteriors: (T, C) to which the posteriors are added.
        frame_gradients: (T, C) to which the expected cost's gradient for `scores` is added.
        arc_gradients: (A,) to which its gradient for the arcs' scores is added.

    Returns:
        The expected cost, which is `suffix[0, 0]`.
    """
    _, row_splits, src, labels, _ = incoming.transposed
    arc_map = incoming.arc_map
    num_frames = len(scores)
    num_states = len(row_splits) - 1
    min_occupancy = np.finfo(scores.dtype).eps ** 2
    fractions = np.zeros(len(src) + SIMD_WIDTH)
    final_frame = np.zeros(1, scores.dtype)
    discarded_output = np.zeros(1, scores.dtype)
    # A state's moment is its occupancy times its suffix cost.
    occupancy, moments = np.zeros((2, num_states))
    # The states that are active after frame t are stored from `active_ends[t + 1]` up to
    # `active_ends[t]`. The columns of `active_values` are their occupancies and suffix costs.
    active_states = np.empty((num_frames + 1) * num_states, np.uint32)
    active_values = np.empty((len(active_states), 2))
    active_ends = np.zeros(num_frames + 2, np.int64)

    occupancy[num_states - 1] = 1.0
    min_state = max_state = np.uint32(num_states - 1)  # Outside this range, `occupancy` is 0.
    for t in range(num_frames, -1, -1):
        frame = scores[t] if t < num_frames else final_frame
        class_costs = frame_costs[t] if t < num_frames else final_frame
        active_begin = active_end = active_ends[t + 1]
        for state in range(min_state, np.uint32(max_state + 1)):
            if occupancy[state] > min_occupancy:
                active_states[active_end] = state
                active_values[active_end, 0] = occupancy[state]
                active_values[active_end, 1] = moments[state] / occupancy[state]
                active_end += 1
            occupancy[state] = moments[state] = 0.0
        active_ends[t] = active_end
        min_state = np.uint32(num_states)
        max_state = np.uint32(0)
        states = active_states[active_begin:active_end]
        _compute_arc_fractions(incoming, frame, alphas, t, states, fractions)
        position = np.uint64(0)
        for index in range(active_begin, active_end):
            begin_arc = row_splits[active_states[index]]
            end_arc = row_splits[active_states[index] + 1]
            # This corrects the rounding error in the fractions, for both passes.
            end_position = position + np.uint64(end_arc - begin_arc)
            active_values[index, 0] /= fractions[position:end_position].sum()
            for arc in range(begin_arc, end_arc):
                posterior = fractions[position] * active_values[index, 0]
                position += np.uint64(1)
                if posterior > 0:
                    cost = class_costs[labels[arc]] + arc_costs[arc_map[arc]]
                    occupancy[src[arc]] += posterior
                    moments[src[arc]] += posterior * (cost + active_values[index, 1])
                    min_state = min(min_state, src[arc])
                    max_state = max(max_state, src[arc])
    expected_cost = moments[0] / occupancy[0]

    prefix_costs = np.zeros((2, num_states))
    for t in range(num_frames + 1):
        frame = scores[t] if t < num_frames else final_frame
        class_costs = frame_costs[t] if t < num_frames else final_frame
        class_posteriors = frame_posteriors[t] if t < num_frames else discarded_output
        class_gradients = frame_gradients[t] if t < num_frames else discarded_output
        current_prefix_costs = prefix_costs[t % 2]
        next_prefix_costs = prefix_costs[(t + 1) % 2]
        states = active_states[active_ends[t + 1] : active_ends[t]]
        _compute_arc_fractions(incoming, frame, alphas, t, states, fractions)
        position = np.uint64(0)
        for index in range(active_ends[t + 1], active_ends[t]):
            dst_state = active_states[index]
            fraction_sum = weighted_cost_sum = 0.0
            for arc in range(row_splits[dst_state], row_splits[dst_state + 1]):
                fraction = fractions[position]
                position += np.uint64(1)
                if fraction > 0:
                    label = labels[arc]
                    prefix_cost = (
                        current_prefix_costs[src[arc]]
                        + class_costs[label]
                        + arc_costs[arc_map[arc]]
                    )
                    fraction_sum += fraction
                    weighted_cost_sum += fraction * prefix_cost
                    posterior = fraction * active_values[index, 0]
                    gradient = posterior * (prefix_cost + active_values[index, 1] - expected_cost)
                    class_posteriors[label] += posterior
                    class_gradients[label] += gradient
                    arc_gradients[arc_map[arc]] += gradient
            next_prefix_costs[dst_state] = weighted_cost_sum / fraction_sum
    return expected_cost
