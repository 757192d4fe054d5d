"""Forward-backward for a SIMD batch on a shared graph, with probabilities rescaled at each frame.

An emission is the exponential of a frame's score for a class, relative to the frame's highest
score. Alphas and betas are forward and backward probabilities. The backward pass runs first and
stores its betas, and the forward pass then computes the posteriors.

The underflow bound. Rescaling can lose a path that is far below the best at one frame and later
dominates, so each result comes with an error bound. The backward pass adds to every state a floor
that exceeds anything that underflow can remove from it, so its total is an upper bound. The forward
pass can only lose probability, so its total is a lower bound. Over the frames, the inner product of
alphas and betas moves from the first bound to the second. Each step is at most the floors times the
alphas, plus the forward pass's losses times the betas. The sum of these steps bounds the difference
between the totals, without the rounding error that subtracting them would have. If the relative
bound exceeds machine epsilon, the caller falls back to float64, and then to the log domain.

The scaling. A model trained by MMI has frames whose best class is tens of nats above the class of
any path, so the bound needs the whole exponent range. Emissions and rescaled probabilities
therefore have a maximum of 2**52 instead of 1. Their products reach 2**104, and in float32 a factor
underflows only at 123 nats below its maximum.

The expectation semiring. For an expected cost each probability has a moment, which is the
probability times the expected cost of its paths. A cost that is common to all paths changes no
gradient, so each frame subtracts the mean cost, which keeps the moments small enough for float32.
"""

import math
from typing import NamedTuple

import numpy as np

from fsa_train.engine.cpu.block_matrix import BLOCK_ROWS, sum_products
from fsa_train.engine.cpu.csr_steps import CsrGraphPair, run_backward_step, run_forward_step
from fsa_train.engine.cpu.dense_block import DENSE_SCRATCH_SIZE, multiply_dense_block
from fsa_train.engine.cpu.graph_layout import GraphLayout
from fsa_train.engine.cpu.simd_batch import (
    SimdBatch,
    allocate_batch_vectors,
    count_active_lanes,
    read_frame,
    read_max_scores,
    write_frame,
)
from fsa_train.jit.decorators import compile_inline_without_refcount, compile_kernel
from fsa_train.jit.simd import (
    SIMD_WIDTH,
    SimdVector,
    broadcast_scalar,
    exponent,
    fma,
    keep_where,
    load,
    maximum,
    pow2,
    prefetch,
    scaled_exp,
    store,
)
from fsa_train.jit.subnormals import flush_subnormals

_SCALE_EXPONENT = 52  # This leaves float32 a factor of 2**22 for costs and for sums over states.
_SCALE = 2.0**_SCALE_EXPONENT
_STATE_COLUMN = 0  # The columns of `GraphLayout.hubs`.
_HUB_COLUMN = 1


class _Buffers(NamedTuple):
    """The arrays of one semiring component, which is either probabilities or their moments.

    Every array except `dense_scratch` and `output` holds SIMD vectors.

    Attributes:
        frames: (T, U) the emissions of the used classes or, for the moments, their costs.
        betas: (T + 1, S) the backward values of all frames.
        alphas: (2, S) the forward values of two consecutive frames.
        beta_scales: (T + 1,) the powers of two that bring the maximum of `betas[t]` near `_SCALE`.
        scratch: (N,) values of arc groups in the backward pass, (U,) of classes in the forward one.
        dense_state_sums, dense_group_sums: (S,) and (N,) the products with the dense blocks, which
            are 0 outside the blocks' rows. Both are empty if the graph has no dense part.
        dense_scratch: The scratch space of those products.
        lane_values: (7,) vectors whose lanes are accessed individually.
        output: (B, T, C) the gradient of this component, or an empty array if none is requested.
    """

    frames: np.ndarray
    betas: np.ndarray
    alphas: np.ndarray
    beta_scales: np.ndarray
    scratch: np.ndarray
    dense_state_sums: np.ndarray
    dense_group_sums: np.ndarray
    dense_scratch: np.ndarray
    lane_values: np.ndarray
    output: np.ndarray


def _allocate_buffers(
    layout: GraphLayout, batch: SimdBatch, scratch_size: int, output: np.ndarray
) -> _Buffers:
    num_frames = int(batch.lengths[0])
    num_states = len(layout.final_weights)
    class_count = len(layout.classes)
    has_dense_part = len(layout.dense_to_states.rows) > 0
    shapes = {
        "frames": (num_frames, class_count),
        "betas": (num_frames + 1, num_states),
        "alphas": (2, num_states),
        "beta_scales": (num_frames + 1,),
        "scratch": (scratch_size,),
        "dense_state_sums": (num_states if has_dense_part else 0,),
        "dense_group_sums": (scratch_size if has_dense_part else 0,),
        "lane_values": (7,),
    }
    # One large allocation is faster than several, and numpy requests huge pages for it.
    vectors = allocate_batch_vectors(batch, sum(map(math.prod, shapes.values())))
    arrays = {}
    for name, shape in shapes.items():
        size = math.prod(shape)
        arrays[name] = vectors[:size].reshape(shape)
        vectors = vectors[size:]
    arrays["dense_state_sums"]["lanes"] = arrays["dense_group_sums"]["lanes"] = 0
    dense_scratch = np.empty(DENSE_SCRATCH_SIZE, batch.scores.dtype)
    return _Buffers(**arrays, dense_scratch=dense_scratch, output=output)


def compute_forward_backward(
    layout: GraphLayout,
    csr_graphs: CsrGraphPair | None,
    batch: SimdBatch,
    costs: np.ndarray | None,
    gradients: np.ndarray,
) -> np.ndarray:
    """Run forward-backward on one SIMD batch.

    Args:
        layout, csr_graphs: The results of `make_graph_layout`.
        batch: M of the B utterances.
        costs: (B, T, C) frame costs for the expectation semiring, or None.
        gradients: (K, B, T, C) to receive the gradients of the batch's utterances, unless empty.

    Returns:
        (K, M) float64 total scores in row 0 and, with `costs`, expected costs in row 1. Both are
        NaN for an utterance that is outside the underflow bound.
    """
    if costs is not None:
        csr_graphs = None  # The arc-by-arc steps do not compute moments.
    float_info = np.finfo(batch.scores.dtype)
    smallest_normal = float(float_info.tiny)
    # A flushed factor is below `smallest_normal`, and what multiplies it is below 2 * _SCALE.
    floor = 8 * _SCALE * (smallest_normal + layout.flushed_weight * _SCALE)
    # In the forward pass, the product on each arc may be flushed too.
    entry_count = layout.to_arc_groups.weights.size + layout.dense_to_arc_groups.weights.size
    max_flushed_mass = 4 * _SCALE * smallest_normal * entry_count
    group_count = len(layout.arc_groups.dst) if csr_graphs is None else 0
    scratch_size = max(len(layout.classes), group_count)
    buffers = _allocate_buffers(layout, batch, scratch_size, gradients[0])
    moments = None
    if costs is not None:
        moments = _allocate_buffers(layout, batch, scratch_size, gradients[1])
    with flush_subnormals():
        _run_backward_pass(layout, csr_graphs, batch, floor, buffers, moments, costs)
        lane_results = _run_forward_pass(
            layout, csr_graphs, batch, floor, max_flushed_mass, buffers, moments
        )
    totals, expected_costs, error_bounds = lane_results[:, : len(batch.lengths)]
    max_score_sums = batch.max_scores[batch.utterance_indices].sum(1, np.float64)
    log_scales = max_score_sums + layout.log_arc_scale * batch.lengths
    totals = totals + log_scales + layout.log_final_scale
    results = np.stack([totals] if costs is None else [totals, expected_costs])
    return np.where(error_bounds <= float_info.eps, results, np.nan)


@compile_inline_without_refcount
def _propagate_through_hubs(hubs: np.ndarray, target_column: int, values: np.ndarray) -> SimdVector:
    """Add the `values` (S,) of each pair in `hubs` into `target_column`; return the largest sum."""
    max_sum = broadcast_scalar(values, 0.0)
    for index in range(len(hubs)):
        pair_sum = load(values, hubs[index, _STATE_COLUMN]) + load(values, hubs[index, _HUB_COLUMN])
        store(values, hubs[index, target_column], pair_sum)
        max_sum = maximum(max_sum, pair_sum)
    return max_sum


@compile_kernel
def _run_backward_pass(
    layout: GraphLayout,
    csr_graphs: CsrGraphPair | None,
    batch: SimdBatch,
    floor: float,
    buffers: _Buffers,
    moments: _Buffers | None,
    costs: np.ndarray | None,
) -> None:
    """Fill `frames`, `betas` and `beta_scales`. Without the scales, the recursion is

        beta[t, src] = floor + sum over arcs of weight * emission[t, label] * beta[t + 1, dst]
        moment[t, src] = sum over arcs of weight * emission[t, label]
                         * (moment[t + 1, dst] + (cost - mean_cost) * beta[t + 1, dst])

    Each lane starts from the final weights at the frame where its utterance ends.

    Args:
        layout, csr_graphs, batch, costs: The arguments of `compute_forward_backward`.
        floor: The bound on what underflow can remove from a state at one frame.
        buffers: The arrays of the probabilities.
        moments: The arrays of the moments, or None if there are no costs.
    """
    matrix = layout.to_states
    final_weights = layout.final_weights
    group_dst, group_classes, group_costs = layout.arc_groups
    dense_block = layout.dense_to_states
    all_emissions, betas, _, beta_scales, group_values = buffers[:5]
    dense_sums, _, dense_scratch, lane_values, _ = buffers[5:]
    num_frames = len(all_emissions)
    mean_costs = lane_values[0].lanes
    store(beta_scales, num_frames, 1.0)
    store(mean_costs, 0, 0.0)
    for t in range(num_frames, -1, -1):
        current_betas = betas[t]
        if t == num_frames:
            for state in range(len(final_weights)):
                store(current_betas, state, floor)
                if moments is not None:
                    store(moments.betas[t], state, 0.0)
        else:
            emissions = all_emissions[t]
            next_betas = betas[t + 1]
            beta_scale = load(beta_scales, t + 1)
            read_frame(layout, batch, batch.scores, t, emissions)
            max_score = read_max_scores(batch, t, lane_values[1].lanes)
            for index in range(len(emissions)):
                relative_score = load(emissions, index) - max_score
                store(emissions, index, scaled_exp(relative_score, _SCALE_EXPONENT))
            lane_count = count_active_lanes(batch, t)
            max_beta = beta_sum = broadcast_scalar(betas, floor)
            if csr_graphs is not None:
                max_beta = run_backward_step(
                    csr_graphs.outgoing, emissions, next_betas, beta_scale, floor, current_betas
                )
            else:
                for group in range(len(group_dst)):
                    next_beta = load(next_betas, group_dst[group]) * beta_scale
                    store(group_values, group, next_beta * load(emissions, group_classes[group]))
                multiply_dense_block(
                    dense_block, group_values, lane_count, dense_scratch, dense_sums
                )
                for block in range(len(matrix.rows)):
                    sums = sum_products(matrix, block, group_values, dense_sums)
                    for row in range(BLOCK_ROWS):
                        store(current_betas, matrix.rows[block, row], sums[row] + floor)
                        max_beta = maximum(max_beta, sums[row])
                        if moments is not None:
                            beta_sum = beta_sum + sums[row]
                max_hub_beta = _propagate_through_hubs(layout.hubs, _STATE_COLUMN, current_betas)
                max_beta = maximum(max_beta, max_hub_beta)
            # Scaling by a power of two adds no rounding error.
            store(beta_scales, t, pow2(_SCALE_EXPONENT - 1.0 - exponent(max_beta)))
            if moments is not None:
                frame_costs = moments.frames[t]
                current_moments = moments.betas[t]
                next_moments = moments.betas[t + 1]
                read_frame(layout, batch, costs, t, frame_costs)  # type: ignore[arg-type]
                mean_cost = load(mean_costs, 0)
                moment_sum = broadcast_scalar(betas, 0.0)
                for group in range(len(group_dst)):
                    class_index = group_classes[group]
                    cost = load(frame_costs, class_index) + group_costs[group] - mean_cost
                    next_moment = load(next_moments, group_dst[group]) * beta_scale
                    suffix_moment = next_moment * load(emissions, class_index)
                    store(group_values, group, fma(load(group_values, group), cost, suffix_moment))
                multiply_dense_block(
                    dense_block, group_values, lane_count, dense_scratch, dense_sums
                )
                for block in range(len(matrix.rows)):
                    sums = sum_products(matrix, block, group_values, dense_sums)
                    for row in range(BLOCK_ROWS):
                        store(current_moments, matrix.rows[block, row], sums[row])
                        moment_sum = moment_sum + sums[row]
                _propagate_through_hubs(layout.hubs, _STATE_COLUMN, current_moments)
                store(mean_costs, 0, moment_sum / beta_sum)
        for lane in range(len(batch.lengths)):
            if batch.lengths[lane] == t:
                beta_scales[t].lanes[lane] = 1.0
                mean_costs[lane] = 0.0
                for state in range(len(final_weights)):
                    final_beta = final_weights[state] * _SCALE
                    current_betas[state].lanes[lane] = final_beta + floor
                    if moments is not None:
                        moments.betas[t, state].lanes[lane] = final_beta * layout.final_costs[state]


@compile_kernel
def _run_forward_pass(
    layout: GraphLayout,
    csr_graphs: CsrGraphPair | None,
    batch: SimdBatch,
    floor: float,
    max_flushed_mass: float,
    buffers: _Buffers,
    moments: _Buffers | None,
) -> np.ndarray:
    """Compute the totals, and write any gradients. Without the scales, the recursion is

        group_alpha = emission[t, label] * sum over the group's arcs of weight * alpha[t, src]
        alpha[t + 1, dst] = sum over groups of group_alpha
        posterior[t, label] = sum over groups of group_alpha * beta[t + 1, dst], normalised

    The forward moments mirror the backward ones. The gradient of the expected cost for a class is
    its posterior times the difference between the mean cost of its paths and that of all paths.

    Args:
        layout, csr_graphs, batch, floor, buffers, moments: As `_run_backward_pass` left them.
        max_flushed_mass: The bound on what underflow can remove from all arcs at one frame.

    Returns:
        (3, SIMD_WIDTH) each lane's total score without the layout's and the frames' scales, its
        expected cost, and the bound on the relative error of its total probability.
    """
    matrix = layout.to_arc_groups
    final_weights = layout.final_weights
    class_count = len(layout.classes)
    group_dst, group_classes, group_costs = layout.arc_groups
    dense_block = layout.dense_to_arc_groups
    all_emissions, betas, alphas, beta_scales, occupancy = buffers[:5]
    _, dense_sums, dense_scratch, lane_values, posteriors = buffers[5:]
    results = np.zeros((3, SIMD_WIDTH))
    totals = results[0]  # Until a lane ends, this holds the base-2 logarithm of its scale.
    expected_costs = results[1]
    error_bounds = results[2]
    alpha_shifts = lane_values[0].lanes
    alpha_scales = lane_values[1].lanes
    alpha_sums = lane_values[2].lanes
    occupancy_sums = lane_values[3].lanes
    mean_frame_costs = lane_values[4].lanes
    mean_path_costs = lane_values[5].lanes
    lengths = lane_values[6].lanes
    store(lengths, 0, 0.0)
    for lane in range(len(batch.lengths)):
        lengths[lane] = batch.lengths[lane]
    store(alpha_sums, 0, 1.0)
    mean_prefix_cost = broadcast_scalar(alphas, 0.0)
    min_exponent = _SCALE_EXPONENT + np.finfo(final_weights.dtype).minexp  # Keeps scales finite.
    for state in range(len(final_weights)):
        store(alphas, state, 1.0 if state == 0 else 0.0)
        if moments is not None:
            store(moments.alphas, state, 0.0)
    for t in range(len(all_emissions) + 1):
        current_alphas = alphas[t % 2]
        next_alphas = alphas[(t + 1) % 2]
        # Apply the final weights in the lanes whose utterances end at this frame.
        for lane in range(len(batch.lengths)):
            if batch.lengths[lane] == t:
                total = final_moment = 0.0
                for state in range(len(final_weights)):
                    weight = np.float64(current_alphas[state].lanes[lane]) * final_weights[state]
                    total += weight
                    final_moment += weight * layout.final_costs[state]
                totals[lane] = totals[lane] * np.log(2.0) + np.log(total)
                expected_costs[lane] += final_moment / total
                error_bounds[lane] += 2 * floor / betas[0, 0].lanes[lane]
        if t == len(all_emissions):
            break
        emissions = all_emissions[t]
        next_betas = betas[t + 1]
        alpha_exponent = maximum(exponent(load(alpha_sums, 0)), min_exponent)
        store(alpha_shifts, 0, _SCALE_EXPONENT - alpha_exponent)
        alpha_scale = pow2(load(alpha_shifts, 0))
        beta_scale = load(beta_scales, t + 1)
        alpha_sum = occupancy_sum = broadcast_scalar(alphas, 0.0)
        prefix_moment_sum = frame_moment_sum = path_moment_sum = broadcast_scalar(alphas, 0.0)
        if moments is not None:
            frame_costs = moments.frames[t]
            current_moments = moments.alphas[t % 2]
            next_moments = moments.alphas[(t + 1) % 2]
            suffix_moments = moments.betas[t + 1]
            class_moments = moments.scratch
        for index in range(class_count):
            store(occupancy, index, 0.0)
            if moments is not None:
                store(class_moments, index, 0.0)
        if csr_graphs is not None:
            incoming = csr_graphs.incoming
            scales = alpha_scale, beta_scale, 1 / _SCALE
            alpha_sum = run_forward_step(
                incoming, emissions, current_alphas, next_betas, scales, next_alphas, occupancy
            )
        else:
            for state in range(len(final_weights)):
                store(next_alphas, state, 0.0)
                prefetch(next_betas, state)  # These have left the cache, and are read out of order.
                if moments is not None:
                    prefetch(suffix_moments, state)
                    store(next_moments, state, 0.0)
            lane_count = count_active_lanes(batch, t)
            _propagate_through_hubs(layout.hubs, _HUB_COLUMN, current_alphas)
            multiply_dense_block(dense_block, current_alphas, lane_count, dense_scratch, dense_sums)
            if moments is not None:
                dense_moments = moments.dense_group_sums
                _propagate_through_hubs(layout.hubs, _HUB_COLUMN, current_moments)
                multiply_dense_block(
                    dense_block, current_moments, lane_count, dense_scratch, dense_moments
                )
            for block in range(len(matrix.rows)):
                sums = sum_products(matrix, block, current_alphas, dense_sums)
                if moments is not None:
                    moment_sums = sum_products(matrix, block, current_moments, dense_moments)
                for row in range(BLOCK_ROWS):
                    group = matrix.rows[block, row]
                    state = group_dst[group]
                    index = group_classes[group]
                    group_alpha = sums[row] * alpha_scale * load(emissions, index)
                    scaled_alpha = group_alpha * (1 / _SCALE)  # Its product with a beta is finite.
                    next_beta = load(next_betas, state) * beta_scale
                    alpha_sum = alpha_sum + group_alpha
                    store(next_alphas, state, load(next_alphas, state) + group_alpha)
                    store(occupancy, index, fma(scaled_alpha, next_beta, load(occupancy, index)))
                    if moments is not None:
                        cost = load(frame_costs, index) + group_costs[group]
                        prefix_moment = moment_sums[row] * alpha_scale * load(emissions, index)
                        group_moment = fma(group_alpha, cost - mean_prefix_cost, prefix_moment)
                        prefix_moment_sum = prefix_moment_sum + group_moment
                        frame_moment_sum = fma(scaled_alpha * next_beta, cost, frame_moment_sum)
                        store(next_moments, state, load(next_moments, state) + group_moment)
                        suffix_moment = scaled_alpha * (load(suffix_moments, state) * beta_scale)
                        path_moment = fma(group_moment * (1 / _SCALE), next_beta, suffix_moment)
                        store(class_moments, index, load(class_moments, index) + path_moment)
        for index in range(class_count):
            occupancy_sum = occupancy_sum + load(occupancy, index)
            if moments is not None:
                path_moment_sum = path_moment_sum + load(class_moments, index)
        mean_prefix_cost = prefix_moment_sum / alpha_sum
        store(alpha_scales, 0, alpha_scale)
        store(alpha_sums, 0, alpha_sum)
        store(occupancy_sums, 0, occupancy_sum)
        store(mean_frame_costs, 0, frame_moment_sum / occupancy_sum)
        store(mean_path_costs, 0, path_moment_sum / occupancy_sum)
        for lane in range(len(batch.lengths)):
            if t < batch.lengths[lane]:
                totals[lane] -= alpha_shifts[lane] + _SCALE_EXPONENT
                expected_costs[lane] += mean_frame_costs[lane]
                # Like the occupancies, both errors are alphas times betas, divided by _SCALE. A
                # state's beta includes two floors, one of which is its hub's.
                scaled_floors = 2 * floor * beta_scales[t + 1].lanes[lane]
                backward_error = scaled_floors * alpha_sums[lane] / _SCALE
                forward_error = floor + max_flushed_mass * (alpha_scales[lane] + 1.0)
                error_bounds[lane] += (backward_error + forward_error) / occupancy_sums[lane]
                # This adds NaN if a moment overflowed, and otherwise 0.
                error_bounds[lane] += 0.0 * (mean_path_costs[lane] + mean_frame_costs[lane])
        if posteriors.size:
            remaining_frames = load(lengths, 0) - t
            normalizer = 1.0 / occupancy_sum
            for index in range(class_count):
                if moments is not None:
                    baseline = load(occupancy, index) * load(mean_path_costs, 0)
                    gradient = (load(class_moments, index) - baseline) * normalizer
                    store(class_moments, index, keep_where(remaining_frames, gradient))
                posterior = load(occupancy, index) * normalizer
                store(occupancy, index, keep_where(remaining_frames, posterior))
            write_frame(layout, batch, occupancy, t, posteriors)
            if moments is not None:
                write_frame(layout, batch, class_moments, t, moments.output)
    return results
