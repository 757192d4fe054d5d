"""The scorers' recurrences in numba, with one task per utterance and SIMD across the channels.

`RecurrenceKernels` in this package states the equations and the shapes. `load` and `store` index
an array as a flat sequence of SIMD vectors.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fsa_train.jit.decorators import compile_inline, compile_kernel
from fsa_train.jit.simd import (
    SIMD_WIDTH,
    SimdVector,
    broadcast_scalar,
    exp,
    fma,
    load,
    maximum,
    store,
)
from fsa_train.jit.thread_pool import run_tasks
from fsa_train.scorers.layers import promote_to_float32


def run_sru_forward(
    projected: Tensor, skip: Tensor, gates: Tensor, lengths: Tensor, scale: float, tanh: bool
) -> tuple[Tensor, Tensor]:
    """Return the SRU's outputs and cells, each (B, T, D, H); see `RecurrenceKernels`."""
    projected_array, skip_array, gates_array = _make_padded_arrays(projected, skip, gates)
    frame_counts = lengths.tolist()
    outputs = _allocate_like(skip_array)
    cells = _allocate_like(skip_array)

    def process_utterance(b: int) -> None:
        _run_utterance_forward(
            *(projected_array[b], skip_array[b], gates_array, frame_counts[b], scale, tanh),
            *(outputs[b], cells[b]),
        )

    run_tasks(process_utterance, range(len(skip)))
    channel_count = skip.shape[-1]
    return _remove_padding(outputs, channel_count), _remove_padding(cells, channel_count)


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
    projected_array, skip_array, gates_array, cells_array, grad_output_array = _make_padded_arrays(
        projected, skip, gates, cells, grad_output
    )
    frame_counts = lengths.tolist()
    grad_projected = _allocate_like(projected_array)
    grad_skip = _allocate_like(skip_array)
    grad_gates = _allocate_like(gates_array, len(skip))

    def process_utterance(b: int) -> None:
        _run_utterance_backward(
            *(projected_array[b], skip_array[b], gates_array, frame_counts[b], scale, tanh),
            *(cells_array[b], grad_output_array[b]),
            *(grad_projected[b], grad_skip[b], grad_gates[b]),
        )

    run_tasks(process_utterance, range(len(skip)))
    channel_count = skip.shape[-1]
    return (
        _remove_padding(grad_projected, channel_count),
        _remove_padding(grad_skip, channel_count),
        _remove_padding(grad_gates, channel_count),
    )


def compute_attention(keys: Tensor, feedback: Tensor, location: Tensor, vector: Tensor) -> Tensor:
    """Return (B, T, K) the weights of the experts; see `RecurrenceKernels`."""
    keys_array, feedback_array, location_array, vector_array = _make_padded_arrays(
        keys, feedback, location, vector
    )
    weights = np.empty(keys.shape[:3], keys_array.dtype)

    def process_utterance(b: int) -> None:
        _compute_utterance_attention(
            keys_array[b], feedback_array[b], location_array, vector_array, weights[b]
        )

    run_tasks(process_utterance, range(len(keys)))
    return torch.from_numpy(weights)


def _make_padded_arrays(*tensors: Tensor) -> list[np.ndarray]:
    """Return contiguous arrays whose last axis is padded with zeros to a multiple of SIMD_WIDTH.

    They all get the dtype of the first tensor, promoted to at least float32.
    """
    dtype = promote_to_float32(tensors[0].new_empty(0)).dtype
    padding = -tensors[0].shape[-1] % SIMD_WIDTH
    padded = (functional.pad(tensor, (0, padding)) if padding else tensor for tensor in tensors)
    return [tensor.detach().to(dtype).contiguous().numpy() for tensor in padded]


def _remove_padding(array: np.ndarray, channel_count: int) -> Tensor:
    return torch.from_numpy(array)[..., :channel_count]


def _allocate_like(array: np.ndarray, *leading_sizes: int) -> np.ndarray:
    """Return an uninitialized array from torch's allocator, which aligns it for SIMD vectors."""
    return torch.from_numpy(array).new_empty(*leading_sizes, *array.shape).numpy()


@compile_inline
def _compute_sigmoid(values: SimdVector) -> SimdVector:
    # The lower limit keeps the exponential finite in float32.
    return 1.0 / (1.0 + exp(0.0 - maximum(values, -80.0)))


@compile_inline
def _compute_tanh(values: SimdVector) -> SimdVector:
    return 2.0 * _compute_sigmoid(2.0 * values) - 1.0


@compile_inline
def _compute_gates(
    projected: np.ndarray,
    gates: np.ndarray,
    t: int,
    j: int,
    vector_count: int,
    previous_cell: SimdVector,
) -> tuple[SimdVector, SimdVector]:
    """Return the forget and reset gates for SIMD vector j of the `vector_count` in frame t."""
    forget_input = load(projected, (3 * t + 1) * vector_count + j)
    forget_input = forget_input + load(gates, 2 * vector_count + j)
    forget_logit = fma(load(gates, j), previous_cell, forget_input)
    reset_input = load(projected, (3 * t + 2) * vector_count + j)
    reset_input = reset_input + load(gates, 3 * vector_count + j)
    reset_logit = fma(load(gates, vector_count + j), previous_cell, reset_input)
    return _compute_sigmoid(forget_logit), _compute_sigmoid(reset_logit)


@compile_kernel
def _run_utterance_forward(
    projected: np.ndarray,
    skip: np.ndarray,
    gates: np.ndarray,
    length: int,
    scale: float,
    tanh: bool,
    outputs: np.ndarray,
    cells: np.ndarray,
) -> None:
    """Run the SRU over one utterance, with both directions in each step.

        cell = forget * previous_cell + (1 - forget) * candidate
        output = reset * activation(cell) + (1 - reset) * scale * skip

    Args:
        projected: (T, 3, D, H) the candidates, and the inputs of the forget and reset gates.
        skip: (T, D, H).
        gates: (4, D, H) the two gates' weights on the previous cell, and then their biases.
        length: in frames.
        scale, tanh: the factor of `skip`, and whether the activation is tanh or the identity.
        outputs, cells: (T, D, H) the results. Only `outputs` is written in padding, with zeros.
    """
    vectors_per_direction = skip.shape[2] // SIMD_WIDTH
    vector_count = skip.shape[1] * vectors_per_direction
    outputs[length:] = 0
    for step in range(length):
        for j in range(vector_count):
            is_reversed = j >= vectors_per_direction
            t = length - 1 - step if is_reversed else step
            stride = -vector_count if is_reversed else vector_count
            index = t * vector_count + j
            previous_cell = load(cells, index - stride) if step else broadcast_scalar(cells, 0.0)
            forget, reset = _compute_gates(projected, gates, t, j, vector_count, previous_cell)
            candidate = load(projected, 3 * t * vector_count + j)
            scaled_skip = scale * load(skip, index)
            cell = fma(forget, previous_cell - candidate, candidate)
            store(cells, index, cell)
            activation = _compute_tanh(cell) if tanh else cell
            store(outputs, index, fma(reset, activation - scaled_skip, scaled_skip))


@compile_kernel
def _run_utterance_backward(
    projected: np.ndarray,
    skip: np.ndarray,
    gates: np.ndarray,
    length: int,
    scale: float,
    tanh: bool,
    cells: np.ndarray,
    grad_output: np.ndarray,
    grad_projected: np.ndarray,
    grad_skip: np.ndarray,
    grad_gates: np.ndarray,
) -> None:
    """Backpropagate through `_run_utterance_forward`, from its last step to its first.

    With `grad_forget` and `grad_reset` the gradients of the gates' logits, and v_f and v_r the
    gates' weights, each step passes this gradient to the previous cell:

        grad_cell = grad_output * reset * activation'(cell) + grad_recurrent
        next grad_recurrent = grad_cell * forget + grad_forget * v_f + grad_reset * v_r

    Args:
        projected, skip, gates, length, scale, tanh, cells: as in `_run_utterance_forward`.
        grad_output: (T, D, H) the gradient with respect to the outputs.
        grad_projected, grad_skip, grad_gates: the results, shaped like their inputs.
    """
    vectors_per_direction = skip.shape[2] // SIMD_WIDTH
    vector_count = skip.shape[1] * vectors_per_direction
    grad_recurrent = np.zeros(skip.shape[1:], skip.dtype)
    grad_projected[length:] = 0
    grad_skip[length:] = 0
    grad_gates[:] = 0
    for step in range(length - 1, -1, -1):
        for j in range(vector_count):
            is_reversed = j >= vectors_per_direction
            t = length - 1 - step if is_reversed else step
            stride = -vector_count if is_reversed else vector_count
            index = t * vector_count + j
            candidate_index = 3 * t * vector_count + j
            previous_cell = load(cells, index - stride) if step else broadcast_scalar(cells, 0.0)
            forget, reset = _compute_gates(projected, gates, t, j, vector_count, previous_cell)
            cell = load(cells, index)
            grad_frame = load(grad_output, index)
            activation = _compute_tanh(cell) if tanh else cell
            slope = reset * (1.0 - activation * activation) if tanh else reset
            grad_cell = fma(grad_frame, slope, load(grad_recurrent, j))
            grad_scaled_skip = grad_frame * (1.0 - reset)
            grad_candidate = grad_cell * (1.0 - forget)
            candidate = load(projected, candidate_index)
            grad_forget = grad_candidate * forget * (previous_cell - candidate)
            grad_reset = grad_scaled_skip * reset * (activation - scale * load(skip, index))
            store(grad_skip, index, scale * grad_scaled_skip)
            store(grad_projected, candidate_index, grad_candidate)
            store(grad_projected, candidate_index + vector_count, grad_forget)
            store(grad_projected, candidate_index + 2 * vector_count, grad_reset)

            # The indices of this SIMD vector in the four rows of `gates`.
            forget_weight = j
            reset_weight = vector_count + j
            forget_bias = 2 * vector_count + j
            reset_bias = 3 * vector_count + j
            gradient = fma(grad_forget, previous_cell, load(grad_gates, forget_weight))
            store(grad_gates, forget_weight, gradient)
            gradient = fma(grad_reset, previous_cell, load(grad_gates, reset_weight))
            store(grad_gates, reset_weight, gradient)
            store(grad_gates, forget_bias, grad_forget + load(grad_gates, forget_bias))
            store(grad_gates, reset_bias, grad_reset + load(grad_gates, reset_bias))
            gradient = grad_cell * forget + grad_forget * load(gates, forget_weight)
            store(grad_recurrent, j, gradient + grad_reset * load(gates, reset_weight))


@compile_kernel
def _compute_utterance_attention(
    keys: np.ndarray,
    feedback: np.ndarray,
    location: np.ndarray,
    vector: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Compute one utterance's attention weights, starting from uniform previous weights.

        hidden[k] = keys[t, k] + sum_i weights[t - 1, i] * (feedback[t, i] + location[k, i])
        weights[t] = softmax over k of vector . tanh(hidden[k])

    Args:
        keys, feedback: (T, K, A).
        location: (K, K, A).
        vector: (A,).
        weights: (T, K) the result.
    """
    T, expert_count = weights.shape
    vector_count = len(vector) // SIMD_WIDTH
    previous_weights = np.full(expert_count, 1 / expert_count, keys.dtype)
    lane_sums = np.empty(SIMD_WIDTH, keys.dtype)
    for t in range(T):
        max_energy = -np.inf
        for k in range(expert_count):
            energy = broadcast_scalar(keys, 0.0)
            for j in range(vector_count):
                hidden = load(keys, (t * expert_count + k) * vector_count + j)
                for i in range(expert_count):
                    feedback_term = load(feedback, (t * expert_count + i) * vector_count + j)
                    location_term = load(location, (k * expert_count + i) * vector_count + j)
                    hidden = fma(previous_weights[i], feedback_term + location_term, hidden)
                energy = fma(load(vector, j), _compute_tanh(hidden), energy)
            store(lane_sums, 0, energy)
            weights[t, k] = lane_sums.sum()  # The energy, until the softmax replaces it.
            max_energy = max(max_energy, weights[t, k])
        for k in range(expert_count):
            previous_weights[k] = np.exp(weights[t, k] - max_energy)
        normalizer = previous_weights.sum()
        for k in range(expert_count):
            previous_weights[k] = previous_weights[k] / normalizer
            weights[t, k] = previous_weights[k]
