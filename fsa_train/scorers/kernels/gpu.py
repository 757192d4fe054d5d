"""The scorers' recurrences in Triton. A program runs all frames of some channels of one utterance.

`RecurrenceKernels` in this package states the equations and the shapes.
"""

import triton
import triton.language as tl
from torch import Tensor

from fsa_train.jit.triton_launch import launch_kernel

_CHANNEL_BLOCK = 32  # The channels of one program, which is a single warp.
_PIPELINE_STAGES = 8  # Frames are loaded this many steps before they are used.


def run_sru_forward(
    projected: Tensor, skip: Tensor, gates: Tensor, lengths: Tensor, scale: float, tanh: bool
) -> tuple[Tensor, Tensor]:
    """Return the SRU's outputs and cells, each (B, T, D, H); see `RecurrenceKernels`."""
    outputs = skip.new_empty(skip.shape)
    cells = gates.new_empty(skip.shape)  # Under autocast, only `gates` has full precision.
    tensors = projected, skip, gates, lengths, outputs, cells
    _launch_sru_kernel(compute_sru_outputs, tensors, scale, tanh)
    return outputs, cells


def run_sru_backward(
    projected: Tensor,
    skip: Tensor,
    gates: Tensor,
    lengths: Tensor,
    scale: float,
    tanh: bool,
    cells: Tensor,
    grad_output: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `projected`, `skip` and `gates`; see `RecurrenceKernels`."""
    gradients = (
        projected.new_empty(projected.shape),
        skip.new_empty(skip.shape),
        gates.new_empty(len(skip), *gates.shape),
    )
    tensors = projected, skip, gates, lengths, cells, grad_output, *gradients
    _launch_sru_kernel(compute_sru_gradients, tensors, scale, tanh)
    return gradients


def compute_attention(keys: Tensor, feedback: Tensor, location: Tensor, vector: Tensor) -> Tensor:
    """Return (B, T, K) the weights of the experts; see `RecurrenceKernels`."""
    B, T, expert_count, width = keys.shape
    weights = keys.new_empty(B, T, expert_count)
    launch_kernel(
        compute_attention_weights,
        (B,),
        *(tensor.contiguous() for tensor in (keys, feedback, location, vector)),
        *(weights, T, expert_count, width),
        EXPERT_BLOCK=triton.next_power_of_2(expert_count),
        WIDTH_BLOCK=triton.next_power_of_2(width),
    )
    return weights


def _launch_sru_kernel(
    kernel: object, tensors: tuple[Tensor, ...], scale: float, tanh: bool
) -> None:
    """Launch an SRU kernel on its tensor arguments, the second of which is `skip`."""
    B, T, direction_count, channel_count = tensors[1].shape
    launch_kernel(
        kernel,
        (B, direction_count, triton.cdiv(channel_count, _CHANNEL_BLOCK)),
        *(tensor.contiguous() for tensor in tensors),
        *(T, channel_count, direction_count * channel_count),
        SCALE=scale,
        TANH=tanh,
        CHANNEL_BLOCK=_CHANNEL_BLOCK,
        PIPELINE_STAGES=_PIPELINE_STAGES,
        num_warps=1,
    )


@triton.jit
def _compute_tanh(values: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * values) - 1


@triton.jit
def _load_parameters(
    gates: tl.tensor, channel_count: tl.tensor, width: tl.tensor, CHANNEL_BLOCK: tl.constexpr
) -> tl.tuple:
    """Return this program's columns within a frame, their mask, and their four rows of `gates`."""
    channel = tl.program_id(2) * CHANNEL_BLOCK + tl.arange(0, CHANNEL_BLOCK)
    column = tl.program_id(1) * channel_count + channel
    channel_mask = channel < channel_count
    forget_weight = tl.load(gates + column, channel_mask, 0.0)
    reset_weight = tl.load(gates + width + column, channel_mask, 0.0)
    forget_bias = tl.load(gates + 2 * width + column, channel_mask, 0.0)
    reset_bias = tl.load(gates + 3 * width + column, channel_mask, 0.0)
    return column, channel_mask, (forget_weight, reset_weight, forget_bias, reset_bias)


@triton.jit
def _get_frame_index(step: tl.tensor, length: tl.tensor, T: tl.tensor) -> tl.tensor:
    """Return `b * T + t` for the frame t of a step. Direction 1 does not reverse the padding."""
    t = tl.where((tl.program_id(1) == 1) & (step < length), length - 1 - step, step)
    return tl.program_id(0).to(tl.int64) * T + t


@triton.jit
def _compute_gates(
    projected: tl.tensor,
    width: tl.tensor,
    mask: tl.tensor,
    parameters: tl.tuple,
    previous_cell: tl.tensor,
) -> tl.tuple:
    """Return the candidate, the forget gate and the reset gate of the frame at `projected`."""
    forget_weight, reset_weight, forget_bias, reset_bias = parameters
    forget_input = tl.load(projected + width, mask, 0.0).to(forget_weight.dtype)
    forget = tl.sigmoid(forget_input + forget_bias + forget_weight * previous_cell)
    reset_input = tl.load(projected + 2 * width, mask, 0.0).to(forget_weight.dtype)
    reset = tl.sigmoid(reset_input + reset_bias + reset_weight * previous_cell)
    return tl.load(projected, mask, 0.0).to(forget_weight.dtype), forget, reset


@triton.jit(do_not_specialize=["T"])
def compute_sru_outputs(
    projected: tl.tensor,
    skip: tl.tensor,
    gates: tl.tensor,
    lengths: tl.tensor,
    outputs: tl.tensor,
    cells: tl.tensor,
    T: tl.int32,
    channel_count: tl.tensor,
    width: tl.tensor,
    SCALE: tl.constexpr,
    TANH: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    PIPELINE_STAGES: tl.constexpr,
) -> None:
    """Run the SRU. The grid is (B, D, H / CHANNEL_BLOCK).

        cell = forget * previous_cell + (1 - forget) * candidate
        output = reset * activation(cell) + (1 - reset) * SCALE * skip

    Args:
        projected: (B, T, 3, D, H) the candidates, and the inputs of the forget and reset gates.
        skip: (B, T, D, H).
        gates: (4, D, H) the two gates' weights on the previous cell, and then their biases.
        lengths: (B,) in frames.
        outputs, cells: (B, T, D, H) the results. Only `outputs` is written in padding, with zeros.
        channel_count, width: H, and D * H.
        SCALE, TANH: the factor of `skip`, and whether the activation is tanh or the identity.
        CHANNEL_BLOCK, PIPELINE_STAGES: the channels per program, and the depth of its prefetching.
    """
    column, channel_mask, parameters = _load_parameters(gates, channel_count, width, CHANNEL_BLOCK)
    length = tl.load(lengths + tl.program_id(0))
    cell = tl.zeros([CHANNEL_BLOCK], cells.dtype.element_ty)
    for step in tl.range(T, num_stages=PIPELINE_STAGES):
        row = _get_frame_index(step, length, T) * width
        mask = tl.where(channel_mask, step, T) < length  # False in padding and for absent channels.
        candidate, forget, reset = _compute_gates(
            projected + 3 * row + column, width, mask, parameters, cell
        )
        scaled_skip = SCALE * tl.load(skip + row + column, mask, 0.0).to(cell.dtype)
        cell = candidate + forget * (cell - candidate)
        activation = _compute_tanh(cell) if TANH else cell
        tl.store(cells + row + column, cell, mask)
        tl.store(
            outputs + row + column,
            tl.where(mask, scaled_skip + reset * (activation - scaled_skip), 0.0),
            channel_mask,
        )


@triton.jit(do_not_specialize=["T"])
def compute_sru_gradients(
    projected: tl.tensor,
    skip: tl.tensor,
    gates: tl.tensor,
    lengths: tl.tensor,
    cells: tl.tensor,
    grad_output: tl.tensor,
    grad_projected: tl.tensor,
    grad_skip: tl.tensor,
    grad_gates: tl.tensor,
    T: tl.int32,
    channel_count: tl.tensor,
    width: tl.tensor,
    SCALE: tl.constexpr,
    TANH: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    PIPELINE_STAGES: tl.constexpr,
) -> None:
    """Backpropagate through `compute_sru_outputs`, last step first, on the same grid.

    With `grad_forget` and `grad_reset` the gradients of the gates' logits, and v_f and v_r the
    gates' weights, each step passes this gradient to the previous cell:

        grad_cell = grad_output * reset * activation'(cell) + grad_recurrent
        next grad_recurrent = grad_cell * forget + grad_forget * v_f + grad_reset * v_r

    Padding is loaded as 0, which makes its gradients 0.

    Args:
        grad_output: (B, T, D, H) the gradient with respect to the outputs.
        grad_projected, grad_skip: results, shaped like `projected` and `skip`.
        grad_gates: (B, 4, D, H) result, with one term per utterance.
        The other arguments are those of `compute_sru_outputs`.
    """
    column, channel_mask, parameters = _load_parameters(gates, channel_count, width, CHANNEL_BLOCK)
    length = tl.load(lengths + tl.program_id(0))
    zeros = tl.zeros([CHANNEL_BLOCK], cells.dtype.element_ty)
    grad_recurrent = zeros
    grad_forget_weight = zeros
    grad_reset_weight = zeros
    grad_forget_bias = zeros
    grad_reset_bias = zeros
    for i in tl.range(T, num_stages=PIPELINE_STAGES):
        step = T - 1 - i
        row = _get_frame_index(step, length, T) * width
        mask = tl.where(channel_mask, step, T) < length  # False in padding and for absent channels.
        previous_row = _get_frame_index(step - 1, length, T) * width
        previous_cell = tl.load(cells + previous_row + column, tl.where(mask, step, 0) > 0, 0.0)
        candidate, forget, reset = _compute_gates(
            projected + 3 * row + column, width, mask, parameters, previous_cell
        )
        scaled_skip = SCALE * tl.load(skip + row + column, mask, 0.0).to(zeros.dtype)
        grad_frame = tl.load(grad_output + row + column, mask, 0.0).to(zeros.dtype)
        cell = candidate + forget * (previous_cell - candidate)
        activation = _compute_tanh(cell) if TANH else cell
        slope = reset * (1 - activation * activation) if TANH else reset
        grad_cell = grad_recurrent + grad_frame * slope
        grad_candidate = grad_cell * (1 - forget)
        grad_scaled_skip = grad_frame * (1 - reset)
        grad_forget = grad_candidate * forget * (previous_cell - candidate)
        grad_reset = grad_scaled_skip * reset * (activation - scaled_skip)
        tl.store(grad_skip + row + column, SCALE * grad_scaled_skip, channel_mask)
        tl.store(grad_projected + 3 * row + column, grad_candidate, channel_mask)
        tl.store(grad_projected + 3 * row + width + column, grad_forget, channel_mask)
        tl.store(grad_projected + 3 * row + 2 * width + column, grad_reset, channel_mask)
        grad_forget_weight += grad_forget * previous_cell
        grad_reset_weight += grad_reset * previous_cell
        grad_forget_bias += grad_forget
        grad_reset_bias += grad_reset
        forget_weight = parameters[0]
        reset_weight = parameters[1]
        grad_recurrent = (
            grad_cell * forget + grad_forget * forget_weight + grad_reset * reset_weight
        )
    grad_gates += tl.program_id(0).to(tl.int64) * 4 * width + column
    tl.store(grad_gates, grad_forget_weight, channel_mask)
    tl.store(grad_gates + width, grad_reset_weight, channel_mask)
    tl.store(grad_gates + 2 * width, grad_forget_bias, channel_mask)
    tl.store(grad_gates + 3 * width, grad_reset_bias, channel_mask)


@triton.jit(do_not_specialize=["T"])
def compute_attention_weights(
    keys: tl.tensor,
    feedback: tl.tensor,
    location: tl.tensor,
    vector: tl.tensor,
    weights: tl.tensor,
    T: tl.int32,
    EXPERT_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
) -> None:
    """Compute the attention weights, starting from uniform previous weights. The grid is (B,).

        hidden[k] = keys[t, k] + sum_i weights[t - 1, i] * (feedback[t, i] + location[k, i])
        weights[t] = softmax over k of vector . tanh(hidden[k])

    Args:
        keys, feedback: (B, T, K, A).
        location: (K, K, A).
        vector: (A,).
        weights: (B, T, K) the result.
        EXPERT_COUNT, WIDTH: K and A.
        EXPERT_BLOCK, WIDTH_BLOCK: the same, each rounded up to a power of two.
    """
    expert = tl.arange(0, EXPERT_BLOCK)
    channel = tl.arange(0, WIDTH_BLOCK)
    index = expert[:, None] * WIDTH + channel
    expert_mask = expert < EXPERT_COUNT
    mask = expert_mask[:, None] & (channel < WIDTH)
    location += expert[:, None, None] * EXPERT_COUNT * WIDTH
    location_terms = tl.load(location + index, expert_mask[:, None, None] & mask, 0.0)
    projection = tl.load(vector + channel, channel < WIDTH, 0.0)
    frame_weights = tl.full([EXPERT_BLOCK], 1, projection.dtype) / EXPERT_COUNT
    for t in tl.range(T, num_stages=4):
        row = (tl.program_id(0).to(tl.int64) * T + t) * EXPERT_COUNT
        terms = location_terms + tl.load(feedback + row * WIDTH + index, mask, 0.0)
        hidden = tl.load(keys + row * WIDTH + index, mask, 0.0)
        hidden += tl.sum(frame_weights[:, None] * terms, 1)
        energy = tl.where(expert_mask, tl.sum(projection * _compute_tanh(hidden), 1), float("-inf"))
        frame_weights = tl.exp(energy - tl.max(energy, 0))
        frame_weights /= tl.sum(frame_weights, 0)
        tl.store(weights + row + expert, frame_weights, expert_mask)
