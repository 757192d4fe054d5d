"""The kernel of `matmul_forward_backward`. `transition_matrices` describes its tables.

A program runs one pass over all frames of a few utterances, so programs never wait for each other.
It streams the core from the L2 cache once per frame, and uses each weight for all its utterances.
"""

import triton
import triton.language as tl

from fsa_train.engine.gpu.transition_matrices import PROBABILITY_FLOOR
from fsa_train.engine.gpu.trellis import RUNTIME_SIZE_ARGUMENTS

_FLOOR = tl.constexpr(PROBABILITY_FLOOR)
# A float32's bits, shifted to a float64's mantissa, give its value divided by this factor, which is
# due to the two exponent biases. A GPU shifts several times faster than it converts to float64.
_BIAS_FACTOR = tl.constexpr(2.0 ** (1023 - 127))


@triton.jit
def _multiply_core(
    core: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    CORE_SIZE: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    """Compute `outputs = inputs @ core`, given (U, 1) pointers to each utterance's vectors."""
    for first_column in range(0, CORE_SIZE, COLUMN_BLOCK):
        column = first_column + tl.arange(0, COLUMN_BLOCK)[None, :]
        mask = column < CORE_SIZE
        row = tl.arange(0, ROW_BLOCK)[None, :, None]
        weight_pointers = core + row * CORE_SIZE + column[:, None, :]
        input_pointers = inputs[:, :, None] + row
        sums = tl.full([inputs.shape[0], ROW_BLOCK, COLUMN_BLOCK], 0, tl.float64)
        # Unrolling keeps enough loads in flight to hide the latency of the L2 cache.
        for first_row in tl.range(0, CORE_SIZE, ROW_BLOCK, loop_unroll_factor=8):
            # The core bypasses the L1 cache, from which it would evict the vectors.
            weights = tl.load(
                weight_pointers + first_row * CORE_SIZE, mask[:, None, :], 0, cache_modifier=".cg"
            )
            if core.dtype.element_ty == tl.float32:
                bits = weights.to(tl.uint32, bitcast=True).to(tl.uint64)
                weights = (bits << 29).to(tl.float64, bitcast=True)
            sums += tl.load(input_pointers + first_row) * weights
        tl.store(outputs + column, tl.sum(sums, 1), mask)


@triton.jit(do_not_specialize=[*RUNTIME_SIZE_ARGUMENTS, "boundary_node"])
def fill_trellis_by_dense_products(
    core: tl.tensor,
    input_nodes: tl.tensor,
    output_indices: tl.tensor,
    partners: tl.tensor,
    local_weights: tl.tensor,
    labels: tl.tensor,
    emissions: tl.tensor,
    lengths: tl.tensor,
    vectors: tl.tensor,
    trellis: tl.tensor,
    value_sums: tl.tensor,
    boundary_node: tl.int32,
    B: tl.int32,
    T: tl.int32,
    C: tl.int32,
    WIDTH: tl.constexpr,
    CORE_SIZE: tl.constexpr,
    UTTERANCE_BLOCK: tl.constexpr,
    NODE_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    COLUMN_BLOCK: tl.constexpr,
) -> None:
    """Run both passes on rescaled probabilities. The grid is (B / UTTERANCE_BLOCK, 2).

    Step i reads frame i going forward, and frame `length - 1 - i` going backward:

        priors[i] = values[i - 1] @ matrix / sum(values[i - 1])
        values[i] = priors[i] * emissions[frame] + floor

    Only the backward pass has a floor. A pass starts with the value 1 at the boundary node, and
    ends with step `length`, in which only that node emits. Its total is the product of the sums.

    Args:
        core, input_nodes, output_indices, partners, local_weights: see `DirectionTables`.
        labels, boundary_node: see `TransitionMatrices`.
        emissions: (B, T, C) float64 probabilities of at most 1.
        lengths: (B,) in frames.
        vectors: (2, B rounded up to UTTERANCE_BLOCK, 2 * WIDTH + 2 * CORE_SIZE) scratch space for
            the values of two steps, and for the core's inputs and outputs. It must hold 1 at index
            `boundary_node` of the last axis, and 0 elsewhere.
        trellis: (2, B, T, WIDTH) output for each frame's forward values and backward priors.
        value_sums: (2, B, T + 1) output for the sum of the values of steps 0 to `length`.
        WIDTH, CORE_SIZE: W and H.
        UTTERANCE_BLOCK: the number of utterances per program.
        NODE_BLOCK: the number of nodes that a program processes at once.
        ROW_BLOCK, COLUMN_BLOCK: the tile of the core. ROW_BLOCK must divide CORE_SIZE.
    """
    direction = tl.program_id(1).to(tl.int64)
    is_backward = direction == 1
    b = tl.program_id(0).to(tl.int64) * UTTERANCE_BLOCK + tl.arange(0, UTTERANCE_BLOCK)[:, None]
    length = tl.load(lengths + b, b < B, -1).to(tl.int32)
    core += direction * (CORE_SIZE * CORE_SIZE)
    input_nodes += direction * (2 * CORE_SIZE)
    output_indices += direction * WIDTH
    partners += direction * WIDTH
    local_weights += direction * (2 * WIDTH)
    emissions += b * T * C
    trellis += (direction * B + b) * T * WIDTH
    value_sums += (direction * B + b) * (T + 1)
    vectors += (direction * tl.num_programs(0) * UTTERANCE_BLOCK + b) * (2 * WIDTH + 2 * CORE_SIZE)
    core_inputs = vectors + 2 * WIDTH
    core_outputs = core_inputs + CORE_SIZE
    # `tl.full` keeps these constants in float64.
    min_sum = tl.full([1, 1], _FLOOR * _FLOOR, tl.float64)
    floor = tl.full([1, 1], _FLOOR, tl.float64) * direction.to(tl.float64)
    input_scale = tl.full(
        [1, 1], _BIAS_FACTOR if core.dtype.element_ty == tl.float32 else 1, tl.float64
    )

    scale = tl.full([UTTERANCE_BLOCK, 1], 1, tl.float64)
    max_length = tl.max(length)
    step = 0 * max_length
    while step <= max_length:
        old_values = vectors + step % 2 * WIDTH
        new_values = vectors + (step + 1) % 2 * WIDTH
        for first_input in range(0, CORE_SIZE, COLUMN_BLOCK):
            index = first_input + tl.arange(0, COLUMN_BLOCK)[None, :]
            input_mask = index < CORE_SIZE
            first_node = tl.load(input_nodes + index, input_mask, -1)
            second_node = tl.load(input_nodes + CORE_SIZE + index, input_mask, -1)
            pair_sum = tl.load(old_values + first_node, first_node >= 0, 0.0)
            pair_sum += tl.load(old_values + second_node, second_node >= 0, 0.0)
            tl.store(core_inputs + index, pair_sum * input_scale, input_mask)
        # Each of the three stages reads what other threads of this program have just written.
        tl.debug_barrier()
        _multiply_core(core, core_inputs, core_outputs, CORE_SIZE, ROW_BLOCK, COLUMN_BLOCK)
        tl.debug_barrier()

        frame = tl.where(is_backward, length - 1 - step, step).to(tl.int64)
        has_frame = step < length
        node_sums = tl.full([UTTERANCE_BLOCK, NODE_BLOCK], 0, tl.float64)
        for block_start in range(0, WIDTH, NODE_BLOCK):
            node = block_start + tl.arange(0, NODE_BLOCK)[None, :]
            mask = node < WIDTH
            label = tl.load(labels + node, mask, -1)
            emission = tl.load(emissions + frame * C + label, has_frame & (label >= 0), 0.0)
            emission = tl.where((step == length) & (node == boundary_node), 1.0, emission)
            output_index = tl.load(output_indices + node, mask, -1)
            partner = tl.load(partners + node, mask, -1)
            prior = tl.load(core_outputs + output_index, output_index >= 0, 0.0)
            loop_weight = tl.load(local_weights + node, mask, 0.0)
            prior += tl.load(old_values + node, mask, 0.0) * loop_weight
            partner_weight = tl.load(local_weights + WIDTH + node, mask, 0.0)
            prior += tl.load(old_values + partner, partner >= 0, 0.0) * partner_weight
            prior *= scale
            value = prior * emission + floor
            node_sums += value
            tl.store(new_values + node, value, mask)
            factor = tl.where(is_backward, prior, value)
            tl.store(trellis + frame * WIDTH + node, factor, has_frame & mask)
        value_sum = tl.sum(node_sums, 1)[:, None]
        tl.store(value_sums + step, value_sum, step <= length)
        # Only a forward sum can be below `min_sum`, and a smaller scale keeps a lower bound valid.
        scale = 1 / tl.maximum(value_sum, min_sum)
        tl.debug_barrier()
        step += 1
