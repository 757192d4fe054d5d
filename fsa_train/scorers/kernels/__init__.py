"""The scorers' recurrences over frames, in numba (`cpu`) and in Triton (`gpu`)."""

from typing import Protocol

import torch
from torch import Tensor


class RecurrenceKernels(Protocol):
    """The functions of a kernel module.

    The simple recurrent unit (SRU) has D directions of H channels each, and direction 1 runs from
    the end of each utterance. For each channel, with c' the cell of the previous step (at first 0),
    g the identity or tanh, and u, u_f and u_r the three projections of the frame:

        f = sigmoid(u_f + v_f c' + b_f)        c = f c' + (1 - f) u
        r = sigmoid(u_r + v_r c' + b_r)        h = r g(c) + (1 - r) scale skip

    The attention is over K experts, and has width A. With a' the weights of the previous frame (at
    first uniform):

        energy[k] = vector . tanh(keys[t, k] + sum_j a'[j] (feedback[t, j] + location[k, j]))
        a = softmax(energy)
    """

    def run_sru_forward(
        self,
        projected: Tensor,
        skip: Tensor,
        gates: Tensor,
        lengths: Tensor,
        scale: float,
        tanh: bool,
    ) -> tuple[Tensor, Tensor]:
        """Run the SRU recurrence.

        Args:
            projected: (B, T, 3, D, H) the projections u, u_f and u_r.
            skip: (B, T, D, H) the input of the skip connection.
            gates: (4, D, H) the parameters v_f, v_r, b_f and b_r.
            lengths: (B,) int64, in frames, from 0 to T.
            scale: the factor of the skip connection.
            tanh: whether g is tanh.

        Returns:
            The outputs h and the cells c, each (B, T, D, H). In padding, the outputs are 0 and the
            cells are uninitialized.
        """

    def run_sru_backward(
        self,
        projected: Tensor,
        skip: Tensor,
        gates: Tensor,
        lengths: Tensor,
        scale: float,
        tanh: bool,
        cells: Tensor,
        grad_output: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Backpropagate through `run_sru_forward`.

        Args:
            projected, skip, gates, lengths, scale, tanh: the arguments of that call.
            cells: (B, T, D, H) the cells that it returned.
            grad_output: (B, T, D, H) the gradient with respect to its outputs.

        Returns:
            The gradients with respect to `projected`, `skip` and `gates`. The last is (B, 4, D, H),
            with one term per utterance.
        """

    def compute_attention(
        self, keys: Tensor, feedback: Tensor, location: Tensor, vector: Tensor
    ) -> Tensor:
        """Run the attention recurrence, without recording it for autograd.

        Args:
            keys, feedback: (B, T, K, A).
            location: (K, K, A).
            vector: (A,).

        Returns:
            (B, T, K) the weights of the experts.
        """


def get_kernels(device: torch.device) -> RecurrenceKernels:
    """Return the kernel module for tensors on `device`."""
    # The imports are deferred because Triton is optional. They are import statements, not
    # `importlib` calls, so that mypy checks each module against the protocol.
    if device.type == "cuda":
        from fsa_train.scorers.kernels import gpu

        return gpu
    from fsa_train.scorers.kernels import cpu

    return cpu
