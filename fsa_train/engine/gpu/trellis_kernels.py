"""Kernels that compute posteriors, arc gradients and best paths from a filled `Trellis`.

Every sum is a gather in a fixed order, so the results are bitwise reproducible. In the recursions,
beta[t] is the backward score before frame t, which the trellis stores in row `length - t`. The
kernels have these arguments in common, for a trellis of U utterances:

    scores, frame_costs      (B, T, C) the batch
    lengths                  (B,) in frames
    totals, expected_costs   (B,) the results of forward-backward
    alphas, betas            (U, T + 1, S) the two directions of `Trellis.state_scores`
    max_states, max_groups   S and N
    WITH_COSTS               whether the trellis is in the expectation semiring

`LaunchOffsets` describes `cost_offset`, `first_utterance` and `graph_stride`.
"""

import triton
import triton.language as tl

from fsa_train.engine.gpu.trellis import RUNTIME_SIZE_ARGUMENTS


@triton.jit(do_not_specialize=RUNTIME_SIZE_ARGUMENTS)
def accumulate_frame_posteriors(
    run_splits: tl.tensor,
    runs: tl.tensor,
    group_dst_states: tl.tensor,
    lengths: tl.tensor,
    totals: tl.tensor,
    expected_costs: tl.tensor,
    betas: tl.tensor,
    group_scores: tl.tensor,
    posteriors: tl.tensor,
    cost_gradients: tl.tensor,
    cost_offset: tl.int64,
    first_utterance: tl.int32,
    graph_stride: tl.int32,
    T: tl.int32,
    C: tl.int32,
    max_states: tl.int32,
    max_groups: tl.int32,
    WITH_COSTS: tl.constexpr,
    FRAME_BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> None:
    """Sum the posteriors of the arc groups by label. The grid is (T / FRAME_BLOCK, U).

    With n ranging over the arc groups whose label is c:

        p[t, n] = exp(group_scores[t, n] + beta[t + 1, dst(n)] - total)
        posteriors[t, c] = sum over n of p[t, n]
        cost_gradients[t, c] = sum over n of p[t, n] * (mean path cost through n - expected cost)

    Args:
        run_splits, runs, group_dst_states: see `ArcGroupsByLabel`.
        group_scores: (U, T + 1, N); see `Trellis`.
        posteriors: (B, T, C) zero-filled output.
        cost_gradients: (B, T, C) zero-filled output for the gradients of the expected costs with
            respect to the scores, written only if WITH_COSTS.
        FRAME_BLOCK, GROUP_BLOCK: the frames per program, and the arc groups that it reads at once.
    """
    b = tl.program_id(1).to(tl.int64)
    graph = (first_utterance + b) * graph_stride
    length = tl.load(lengths + first_utterance + b)
    total = tl.load(totals + first_utterance + b)
    t = tl.program_id(0) * FRAME_BLOCK + tl.arange(0, FRAME_BLOCK)
    frame_mask = t < tl.where(total > float("-inf"), length, 0)  # With no path, nothing is written.
    total = tl.where(total > float("-inf"), total, 0.0)
    group_scores += (b * (T + 1) + t[:, None]) * max_groups
    betas += (b * (T + 1) + length - 1 - t[:, None]) * max_states
    compute_dtype = posteriors.dtype.element_ty
    run = tl.load(run_splits + graph)
    # A block of padding, such as any block of an utterance that needs no fallback, has no work.
    end_run = tl.load(run_splits + graph + 1, tl.program_id(0) * FRAME_BLOCK < length, 0)
    while run < end_run:
        block_start = tl.load(runs + 3 * run + 1)
        end_group = tl.load(runs + 3 * run + 2)
        posterior_sums = tl.zeros([FRAME_BLOCK, GROUP_BLOCK], compute_dtype)
        gradient_sums = tl.zeros([FRAME_BLOCK, GROUP_BLOCK], compute_dtype)
        while block_start < end_group:
            group = block_start + tl.arange(0, GROUP_BLOCK)[None, :]
            mask = frame_mask[:, None] & (group < end_group)
            dst = tl.load(group_dst_states + graph * max_groups + group, group < end_group, 0)
            path_score = tl.load(group_scores + group, mask, float("-inf"))
            path_score += tl.load(betas + dst, mask, 0.0)
            posterior = tl.exp(tl.minimum(path_score - total, 0.0).to(compute_dtype))
            posterior_sums += posterior
            if WITH_COSTS:
                excess_cost = tl.load(group_scores + cost_offset + group, mask, 0.0)
                excess_cost -= tl.load(expected_costs + first_utterance + b)
                excess_cost += tl.load(betas + cost_offset + dst, mask, 0.0)
                gradient_sums += posterior * excess_cost.to(compute_dtype)
            block_start += GROUP_BLOCK
        output_index = ((first_utterance + b) * T + t) * C + tl.load(runs + 3 * run)
        tl.store(posteriors + output_index, tl.sum(posterior_sums, 1), frame_mask)
        if WITH_COSTS:
            tl.store(cost_gradients + output_index, tl.sum(gradient_sums, 1), frame_mask)
        run += 1


@triton.jit(do_not_specialize=RUNTIME_SIZE_ARGUMENTS)
def accumulate_arc_gradients(
    arc_offsets: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
    labels: tl.tensor,
    arc_scores: tl.tensor,
    arc_costs: tl.tensor,
    scores: tl.tensor,
    frame_costs: tl.tensor,
    lengths: tl.tensor,
    totals: tl.tensor,
    expected_costs: tl.tensor,
    alphas: tl.tensor,
    betas: tl.tensor,
    gradients: tl.tensor,
    cost_offset: tl.int64,
    first_utterance: tl.int32,
    graph_stride: tl.int32,
    T: tl.int32,
    C: tl.int32,
    max_states: tl.int32,
    max_arcs: tl.int32,
    WITH_COSTS: tl.constexpr,
    ARC_BLOCK: tl.constexpr,
) -> None:
    """Sum each arc's posteriors over the frames. The grid is (max_arcs / ARC_BLOCK, U).

    With w(a, t) = arc_scores[a] + scores[t, label(a)], an emitting arc a gets

        sum over t of exp(alpha[t, src(a)] + w(a, t) + beta[t + 1, dst(a)] - total)

    and a final arc gets exp(alpha[length, src(a)] + arc_scores[a] - total). WITH_COSTS multiplies
    each term by its excess cost: the mean cost of the paths through it, minus the expected cost.

    Args:
        arc_offsets: (G + 1,) the first arc of each graph.
        src, dst, labels, arc_scores, arc_costs: (A,) the arcs.
        gradients: (B, max_arcs) zero-filled output, with arcs numbered within each graph.
        max_arcs: the largest number of arcs in one graph.
        ARC_BLOCK: the number of arcs per program.
    """
    b = tl.program_id(1).to(tl.int64)
    graph = (first_utterance + b) * graph_stride
    length = tl.load(lengths + first_utterance + b)
    total = tl.load(totals + first_utterance + b)
    local_arc = tl.program_id(0) * ARC_BLOCK + tl.arange(0, ARC_BLOCK)
    arc = tl.load(arc_offsets + graph) + local_arc
    # With no path, nothing is written.
    arc_mask = arc < tl.where(total > float("-inf"), tl.load(arc_offsets + graph + 1), 0)
    label = tl.load(labels + arc, arc_mask, 0)
    is_emitting = arc_mask & (label >= 0)
    is_final = arc_mask & (label < 0)
    arc_score = tl.load(arc_scores + arc, arc_mask, 0.0).to(tl.float64)
    normalized_score = tl.where(arc_mask, arc_score - total, 0.0)
    alphas += b * (T + 1) * max_states + tl.load(src + arc, arc_mask, 0)
    betas += b * (T + 1) * max_states + tl.load(dst + arc, arc_mask, 0)
    scores += (first_utterance + b) * T * C + label

    last_alpha = tl.load(alphas + length * max_states, is_final, float("-inf"))
    gradient = tl.exp(tl.minimum(last_alpha + normalized_score, 0.0))
    if WITH_COSTS:
        frame_costs += (first_utterance + b) * T * C + label
        centered_cost = tl.load(arc_costs + arc, arc_mask, 0.0)
        centered_cost -= tl.load(expected_costs + first_utterance + b)
        last_cost = tl.load(alphas + cost_offset + length * max_states, is_final, 0.0)
        gradient *= centered_cost + last_cost

    t = 0 * length
    while t < length:
        log_posterior = tl.load(alphas + t * max_states, is_emitting, float("-inf"))
        log_posterior += normalized_score
        log_posterior += tl.load(scores + t * C, is_emitting, 0.0).to(tl.float64)
        beta_offset = (length - 1 - t) * max_states
        log_posterior += tl.load(betas + beta_offset, is_emitting, 0.0)
        term = tl.exp(tl.minimum(log_posterior, 0.0).to(scores.dtype.element_ty)).to(tl.float64)
        if WITH_COSTS:
            forward_cost = tl.load(alphas + cost_offset + t * max_states, is_emitting, 0.0)
            excess_cost = centered_cost + forward_cost
            excess_cost += tl.load(betas + cost_offset + beta_offset, is_emitting, 0.0)
            term *= excess_cost + tl.load(frame_costs + t * C, is_emitting, 0.0)
        gradient += term
        t += 1
    tl.store(gradients + (first_utterance + b) * max_arcs + local_arc, gradient, arc_mask)


@triton.jit(do_not_specialize=RUNTIME_SIZE_ARGUMENTS)
def trace_best_paths(
    state_offsets: tl.tensor,
    row_splits: tl.tensor,
    arc_map: tl.tensor,
    src: tl.tensor,
    labels: tl.tensor,
    arc_scores: tl.tensor,
    scores: tl.tensor,
    lengths: tl.tensor,
    alphas: tl.tensor,
    paths: tl.tensor,
    first_utterance: tl.int32,
    graph_stride: tl.int32,
    T: tl.int32,
    C: tl.int32,
    max_states: tl.int32,
    ARC_BLOCK: tl.constexpr,
) -> None:
    """Trace each best path back through a tropical trellis. The grid is (U,).

    From the final state s and t = length down to 0, where a final arc adds no frame score:

        paths[t] = argmax over a into s of alpha[t, src(a)] + arc_scores[a] + scores[t, label(a)]
        s = src(paths[t])

    Args:
        state_offsets: (G + 1,) the first state of each graph, with states numbered across graphs.
        row_splits: (states + 1,) where the arcs into each state start in `arc_map`.
        arc_map: (A,) the arcs, sorted by destination state.
        src, labels, arc_scores: (A,) the arcs, with states numbered within each graph.
        paths: (B, T + 1) output. An utterance with no path is left unchanged.
        ARC_BLOCK: the number of arcs that the program reads at once.
    """
    b = tl.program_id(0).to(tl.int64)
    graph = (first_utterance + b) * graph_stride
    t = tl.load(lengths + first_utterance + b)
    first_state = tl.load(state_offsets + graph)
    state = tl.load(state_offsets + graph + 1) - 1
    while t >= 0:
        block_start = tl.load(row_splits + state)
        row_end = tl.load(row_splits + state + 1)
        max_scores = tl.full([ARC_BLOCK], float("-inf"), tl.float64)
        best_arcs = tl.zeros([ARC_BLOCK], tl.int32)
        while block_start < row_end:
            index = block_start + tl.arange(0, ARC_BLOCK)
            mask = index < row_end
            arc = tl.load(arc_map + index, mask, 0)
            label = tl.load(labels + arc, mask, -1)
            src_state = tl.load(src + arc, mask, 0)
            alpha_row = alphas + (b * (T + 1) + t) * max_states
            score = tl.load(alpha_row + src_state, mask, float("-inf"))
            score += tl.load(arc_scores + arc, mask, 0.0).to(tl.float64)
            frame = scores + ((first_utterance + b) * T + t) * C
            score += tl.load(frame + label, label >= 0, 0.0).to(tl.float64)
            best_arcs = tl.where(score > max_scores, arc, best_arcs)
            max_scores = tl.maximum(score, max_scores)
            block_start += ARC_BLOCK
        max_score = tl.max(max_scores, 0)
        # A tie goes to the arc with the lowest index. The constant is the largest int32.
        best_arc = tl.min(tl.where(max_scores == max_score, best_arcs, 2147483647), 0)
        has_path = max_score > float("-inf")
        tl.store(paths + (first_utterance + b) * (T + 1) + t, best_arc, has_path)
        state = first_state + tl.load(src + best_arc, has_path, 0)
        t = tl.where(has_path, t - 1, -1)
