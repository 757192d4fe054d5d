"""The kernel of `sparse_forward_backward`, whose `SparseMatrices` describes the matrix format."""

import triton
import triton.language as tl

from fsa_train.engine.gpu.trellis import RUNTIME_SIZE_ARGUMENTS

UNROLL_FACTOR = 4  # The entries of a row that `_multiply_matrix` reads per iteration, written out.


@triton.jit
def _load_terms(
    entries: tl.tuple,
    j: tl.tensor,
    row_ranks: tl.tensor,
    lengths: tl.tensor,
    vector: tl.tensor,
    cost_offset: tl.tensor,
) -> tl.tuple:
    """Multiply entry j of each row, in the semiring, by the vector element in its column.

    Args:
        entries: one matrix's `diagonal_offsets`, then `columns` and `weights`.
        j: the diagonal.
        row_ranks, lengths: (ROW_BLOCK,) each row's index within the matrix, and its length.
        vector: the input scores.
        cost_offset: see `LaunchOffsets`.

    Returns:
        (ROW_BLOCK,) the terms, which are -inf for rows with no entry j, and their mean costs.
    """
    diagonal_offsets, columns, weights = entries
    mask = j < lengths
    entry = tl.load(diagonal_offsets + j) + row_ranks
    vector += tl.load(columns + entry, mask, 0)
    weight = tl.load(weights + entry, mask, 0.0).to(tl.float64)
    return tl.load(vector, mask, float("-inf")) + weight, tl.load(vector + cost_offset, mask, 0.0)


@triton.jit
def _multiply_matrix(
    matrices: tl.tuple,
    matrix_index: tl.tensor,
    vector: tl.tensor,
    frame: tl.tuple,
    output: tl.tensor,
    cost_offset: tl.tensor,
    ADD_FRAME: tl.constexpr,
    TROPICAL: tl.constexpr,
    WITH_COSTS: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
) -> None:
    """Compute `output[r] = logsumexp over the entries e of row r of weight(e) + vector[column(e)]`.

    Args:
        matrices: the fields of `SparseMatrices` in two tuples, for the rows and for the entries,
            with the number of diagonals between them.
        matrix_index: the matrix to multiply by.
        vector, output: rows of the trellis.
        frame: (C,) the scores and the costs of the current frame.
        cost_offset: see `LaunchOffsets`.
        ADD_FRAME: whether the rows are arc groups, which add their label's score and cost.
        TROPICAL, WITH_COSTS, ROW_BLOCK: see `fill_trellis_by_sparse_products`.
    """
    row_tables, diagonal_count, entry_tables = matrices
    row_offsets, row_outputs, row_lengths, row_labels, row_costs = row_tables
    diagonal_offsets, columns, weights = entry_tables
    entries = diagonal_offsets + matrix_index * diagonal_count, columns, weights
    scores, frame_costs = frame
    compute_dtype = scores.dtype.element_ty
    first_row = tl.load(row_offsets + matrix_index)
    end_row = tl.load(row_offsets + matrix_index + 1)
    block_start = first_row
    while block_start < end_row:
        row = block_start + tl.arange(0, ROW_BLOCK)
        lengths = tl.load(row_lengths + row, row < end_row, 0)
        max_length = tl.load(row_lengths + block_start)  # The rows are sorted by length.
        # An online log-sum-exp: `score` is the running maximum, and the sums are relative to it.
        score = tl.full([ROW_BLOCK], float("-inf"), tl.float64)
        exp_sum = tl.zeros([ROW_BLOCK], compute_dtype)
        mass = tl.zeros([ROW_BLOCK], tl.float64)
        moment = tl.zeros([ROW_BLOCK], tl.float64)
        j = 0
        while j < max_length:
            rank = row - first_row
            term0, cost0 = _load_terms(entries, j, rank, lengths, vector, cost_offset)
            term1, cost1 = _load_terms(entries, j + 1, rank, lengths, vector, cost_offset)
            term2, cost2 = _load_terms(entries, j + 2, rank, lengths, vector, cost_offset)
            term3, cost3 = _load_terms(entries, j + 3, rank, lengths, vector, cost_offset)
            max_term = tl.maximum(tl.maximum(term0, term1), tl.maximum(term2, term3))
            max_score = tl.maximum(score, max_term)
            if not TROPICAL:
                shift = tl.where(max_score > float("-inf"), max_score, 0.0)
                rescale = tl.exp((score - shift).to(compute_dtype))
                exp0 = tl.exp((term0 - shift).to(compute_dtype))
                exp1 = tl.exp((term1 - shift).to(compute_dtype))
                exp2 = tl.exp((term2 - shift).to(compute_dtype))
                exp3 = tl.exp((term3 - shift).to(compute_dtype))
                exp_sum = exp_sum * rescale + (exp0 + exp1) + (exp2 + exp3)
                if WITH_COSTS:
                    # The mean cost is moment / mass. Both are float64, so that a cost which all
                    # the terms have in common stays exact.
                    mass = mass * rescale + exp0 + exp1 + exp2 + exp3
                    moment = (
                        moment * rescale + exp0 * cost0 + exp1 * cost1 + exp2 * cost2 + exp3 * cost3
                    )
            score = max_score
            j += 4  # UNROLL_FACTOR
        # The sums are at least 1, or 0 for a row with no path, which the clamps handle.
        if not TROPICAL:
            score += tl.log(tl.maximum(exp_sum, 1.0)).to(tl.float64)
        mean_cost = moment / tl.maximum(mass, 0.5)
        output_index = tl.load(row_outputs + row, row < end_row, 0)
        if ADD_FRAME:
            labels = tl.load(row_labels + row, row < end_row, 0)
            score += tl.load(scores + labels, row < end_row, 0.0).to(tl.float64)
            group_cost = tl.load(row_costs + row, row < end_row, 0.0)
            mean_cost += group_cost + tl.load(frame_costs + labels, row < end_row, 0.0)
        tl.store(output + output_index, score, row < end_row)
        if WITH_COSTS:
            tl.store(output + cost_offset + output_index, mean_cost, row < end_row)
        block_start += ROW_BLOCK
    # The next product reads what other threads of this program have just written.
    tl.debug_barrier()


@triton.jit(do_not_specialize=RUNTIME_SIZE_ARGUMENTS)
def fill_trellis_by_sparse_products(
    row_offsets: tl.tensor,
    row_outputs: tl.tensor,
    row_lengths: tl.tensor,
    row_labels: tl.tensor,
    row_costs: tl.tensor,
    diagonal_offsets: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    initial_values: tl.tensor,
    scores: tl.tensor,
    frame_costs: tl.tensor,
    lengths: tl.tensor,
    state_scores: tl.tensor,
    group_scores: tl.tensor,
    cost_offset: tl.int64,
    first_utterance: tl.int32,
    graph_stride: tl.int32,
    graph_count: tl.int32,
    diagonal_count: tl.int32,
    T: tl.int32,
    C: tl.int32,
    max_states: tl.int32,
    max_groups: tl.int32,
    TROPICAL: tl.constexpr,
    WITH_COSTS: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
) -> None:
    """Run one pass over all frames of one utterance. The grid is (utterances, directions).

    With w(a) the score of arc a, the forward pass computes, for arc groups n and states s:

        group[t, n] = scores[t, label(n)] + logsumexp over a in n of alpha[t, src(a)] + w(a)
        alpha[t + 1, s] = logsumexp over n into s of group[t, n]

    The backward pass keeps its arc groups in the scratch row, and computes:

        scratch[n] = scores[t, label(n)] + beta[t + 1, dst(n)]
        beta[t, s] = logsumexp over a out of s of scratch[group(a)] + w(a)

    Args:
        row_offsets, row_outputs, row_lengths, row_labels, row_costs: see `SparseMatrices`.
        diagonal_offsets, columns, weights: likewise.
        initial_values: (4, G, S); see `SparseForwardBackward`.
        scores, frame_costs: (B, T, C).
        lengths: (B,) in frames.
        state_scores, group_scores: outputs; see `Trellis`.
        cost_offset, first_utterance, graph_stride: see `LaunchOffsets`.
        graph_count, diagonal_count, max_states, max_groups: G, D, S and N.
        TROPICAL: whether the maximum replaces logsumexp.
        WITH_COSTS: whether to compute a mean cost with each score.
        ROW_BLOCK: the number of matrix rows that the program processes at once.
    """
    b = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1).to(tl.int64)  # 0 is forward and 1 is backward.
    graph = (first_utterance + b) * graph_stride
    length = tl.load(lengths + first_utterance + b)
    state_scores += (direction * tl.num_programs(0) + b) * (T + 1) * max_states
    group_scores += b * (T + 1) * max_groups

    # Row 0 of the trellis.
    block_start = 0
    while block_start < max_states:
        state = block_start + tl.arange(0, ROW_BLOCK)
        initial_scores = initial_values + (direction * graph_count + graph) * max_states
        initial_score = tl.load(initial_scores + state, state < max_states)
        tl.store(state_scores + state, initial_score, state < max_states)
        if WITH_COSTS:
            initial_costs = initial_values + ((2 + direction) * graph_count + graph) * max_states
            initial_cost = tl.load(initial_costs + state, state < max_states)
            tl.store(state_scores + cost_offset + state, initial_cost, state < max_states)
        block_start += ROW_BLOCK
    tl.debug_barrier()

    group_matrix = 2 * direction * graph_count + graph
    row_tables = row_offsets, row_outputs, row_lengths, row_labels, row_costs
    matrices = row_tables, diagonal_count, (diagonal_offsets, columns, weights)
    step = 0 * length
    while step < length:
        frame_offset = (
            (first_utterance + b) * T + tl.where(direction == 1, length - 1 - step, step)
        ) * C
        frame = scores + frame_offset, frame_costs + frame_offset
        group_row = group_scores + tl.where(direction == 1, T, step) * max_groups
        state_row = state_scores + step * max_states
        next_state_row = state_scores + (step + 1) * max_states
        _multiply_matrix(
            matrices,
            group_matrix,
            state_row,
            frame,
            group_row,
            cost_offset,
            ADD_FRAME=True,
            TROPICAL=TROPICAL,
            WITH_COSTS=WITH_COSTS,
            ROW_BLOCK=ROW_BLOCK,
        )
        _multiply_matrix(
            matrices,
            group_matrix + graph_count,
            group_row,
            frame,
            next_state_row,
            cost_offset,
            ADD_FRAME=False,
            TROPICAL=TROPICAL,
            WITH_COSTS=WITH_COSTS,
            ROW_BLOCK=ROW_BLOCK,
        )
        step += 1
