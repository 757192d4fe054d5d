"""The simple recurrent unit (Lei et al. 2018): one matrix product, then one fused recurrence.

In shapes, D is the number of directions, 1 or 2, and H is the number of channels per direction.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fsa_train.common.autograd import exclude_from_compilation, refuse_second_derivative
from fsa_train.common.errors import InputError
from fsa_train.scorers.kernels import get_kernels
from fsa_train.scorers.layers import make_dropout_mask


class SruLayer(nn.Module):
    """One layer of simple recurrent units (Lei et al. 2018), with a fused recurrence kernel.

    At each frame, with input x and the previous frame's cell state c', the layer computes the
    forget gate f, the reset gate r, the cell state c and the output h:

        f = sigmoid(W_f x + v_f c' + b_f)        c = f c' + (1 - f) W x
        r = sigmoid(W_r x + v_r c' + b_r)        h = r g(c) + (1 - r) s x

    If `input_dim` differs from `width`, a fourth matrix projects the x of the skip connection, s x.

    Args:
        input_dim: The number of inputs at each frame.
        width: The number of outputs at each frame, which must be even if `bidirectional` is set.
        bidirectional: Whether the second half of the channels runs backward from the end of each
            utterance.
        normalize: Whether to apply layer normalisation to the input of W, W_f and W_r.
        dropout: The probability of dropping a channel of that input for a whole utterance.
        tanh: Whether the activation g is tanh instead of the identity.
        rescale: Whether the skip connection's factor s is the square root of 3 instead of 1.
    """

    def __init__(
        self,
        input_dim: int,
        width: int,
        bidirectional: bool = False,
        normalize: bool = False,
        dropout: float = 0.0,
        tanh: bool = False,
        rescale: bool = False,
    ) -> None:
        super().__init__()
        if bidirectional and width % 2:
            raise InputError(f"a bidirectional SRU layer needs an even width, not {width}")
        self.num_directions = 2 if bidirectional else 1
        self.dropout = dropout
        self.tanh = tanh
        self.skip_scale = math.sqrt(3) if rescale else 1.0
        self.norm = nn.LayerNorm(input_dim) if normalize else nn.Identity()
        self.matrices = nn.Linear(input_dim, 3 * width, bias=False)  # W, W_f, W_r
        self.skip = nn.Identity() if input_dim == width else nn.Linear(input_dim, width, bias=False)
        self.gates = nn.Parameter(torch.zeros(4 * width))  # v_f, v_r, b_f, b_r
        with torch.no_grad():
            # W x starts with the variance of x. A gate has two terms, each with half that variance.
            self.matrices.weight.uniform_(-1, 1).mul_(math.sqrt(3 / input_dim))
            self.matrices.weight[width:] *= math.sqrt(0.5)
            self.gates[: 2 * width].uniform_(-1, 1).mul_(math.sqrt(1.5))

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """Run the layer over a padded batch, from a zero cell state.

        Args:
            inputs: (B, T, input_dim) padded sequences.
            lengths: (B,) number of frames of each sequence.

        Returns:
            (B, T, width) outputs, with 0 in the padding.

        Raises:
            InputError: If the shape of `lengths` is not (B,).
        """
        B, T, _ = inputs.shape
        normalized = self.norm(inputs)
        if self.training and self.dropout:
            normalized = normalized * make_dropout_mask(normalized, self.dropout, training=True)
        lengths = torch.as_tensor(lengths, device=inputs.device)
        if lengths.shape != (B,):
            raise InputError(
                f"lengths must have shape ({B},) for inputs of shape {tuple(inputs.shape)}, "
                f"not {tuple(lengths.shape)}"
            )
        outputs = _run_recurrence(
            self.matrices(normalized).unflatten(2, (3, self.num_directions, -1)),
            self.skip(inputs).unflatten(2, (self.num_directions, -1)),
            self.gates.view(4, self.num_directions, -1),
            lengths.long().clamp(0, T),
            self.skip_scale,
            self.tanh,
        )
        return outputs.flatten(2)


@exclude_from_compilation
def _run_recurrence(*arguments: Any) -> Tensor:
    return _SruRecurrence.apply(*arguments)


class _SruRecurrence(torch.autograd.Function):
    """The element-wise part of `SruLayer`, with one kernel for each of forward and backward."""

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        skip: Tensor,
        gates: Tensor,
        lengths: Tensor,
        skip_scale: float,
        tanh: bool,
    ) -> Tensor:
        """Run the recursion of `SruLayer`.

        Args:
            ctx: The autograd context.
            projected: (B, T, 3, D, H) products W x, W_f x and W_r x.
            skip: (B, T, D, H) input of the skip connection.
            gates: (4, D, H) parameters v_f, v_r, b_f and b_r.
            lengths: (B,) number of frames of each sequence.
            skip_scale: The factor s of the skip connection.
            tanh: Whether the activation g is tanh.

        Returns:
            (B, T, D, H) outputs h.
        """
        ctx.kernels = get_kernels(projected.device)
        ctx.options = (skip_scale, tanh)
        outputs, cells = ctx.kernels.run_sru_forward(projected, skip, gates, lengths, *ctx.options)
        ctx.save_for_backward(projected, skip, gates, lengths, cells)
        return outputs

    @staticmethod
    @refuse_second_derivative
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `projected`, `skip` and `gates`, given that of the outputs."""
        projected, skip, gates, lengths, cells = ctx.saved_tensors
        grad_projected, grad_skip, grad_gates_per_utterance = ctx.kernels.run_sru_backward(
            projected, skip, gates, lengths, *ctx.options, cells, grad_output
        )
        return grad_projected, grad_skip, grad_gates_per_utterance.sum(0), None, None, None
