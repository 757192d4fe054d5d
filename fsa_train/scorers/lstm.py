"""A scorer of LSTM layers with projections."""

from typing import Any

import torch
from torch import Tensor, nn

from fsa_train.common.errors import InputError
from fsa_train.scorers.layers import cast_for_autocast, make_dropout_mask, reverse_sequences
from fsa_train.scorers.recurrent import Recurrent
from fsa_train.scorers.storage_keys import register_storage_keys


class Lstm(Recurrent):
    """A scorer of LSTM layers with projections and no peephole connections.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        depth: The number of recurrent layers.
        cells: The number of cells in each layer, whose outputs are projected to `width`. The
            default, 0, means twice `width`. It must be even if `bidirectional` is set.
        width: The number of outputs of each layer, which must be even if `bidirectional` is set.
        subsampling: The number of input frames per output frame.
        lookahead: The number of following input frames that are spliced to each output frame.
        bidirectional: Whether half of each layer's channels run backward in time.
        dropout: The probability of dropping an input channel of a layer for a whole utterance.
    """

    def __init__(
        self, input_dim: int, num_classes: int, depth: int = 2, cells: int = 0, **options: Any
    ) -> None:
        super().__init__(input_dim, num_classes, depth=depth, **options)
        num_directions = 2 if self.bidirectional else 1
        num_cells = cells or 2 * self.width
        if num_cells < 0:
            raise InputError(f"lstm: cells must be positive, or 0 for twice the width, not {cells}")
        if self.width % num_directions or num_cells % num_directions:
            raise InputError(
                f"lstm: width = {self.width} and cells = {num_cells} must be even if bidirectional "
                "is true"
            )
        self.layers = nn.ModuleList(
            _LstmLayer(self.width, num_cells, num_directions, self.dropout) for _ in range(depth)
        )


class ProjectedLstm(nn.Module):
    """A unidirectional LSTM that computes the same function as `nn.LSTM` with `proj_size`.

    The projection is multiplied into the recurrent matrix. That lets the layer run on the fused
    kernels that torch has only for an LSTM without a projection.

    Args:
        input_dim: The number of inputs at each frame.
        num_cells: The number of cells.
        width: The number of outputs at each frame, after the projection.
    """

    def __init__(self, input_dim: int, num_cells: int, width: int) -> None:
        super().__init__()
        self.input = nn.Linear(input_dim, 4 * num_cells)
        self.recurrent = nn.Linear(width, 4 * num_cells, bias=False)
        self.projection = nn.Linear(num_cells, width, bias=False)
        with torch.no_grad():
            self.input.bias[num_cells : 2 * num_cells] = 1  # The forget gate starts open.
        register_storage_keys(self, recurrent="back")

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (B, T, input_dim) inputs to (B, T, width) outputs, from a zero initial state."""
        weights = _pack_contiguously(
            self.input.weight,
            (self.recurrent.weight @ self.projection.weight).to(self.input.weight),
            self.input.bias,
            torch.zeros_like(self.input.bias),
        )
        initial_state = inputs.new_zeros(1, len(inputs), self.projection.in_features)
        outputs, _, _ = torch.lstm(
            cast_for_autocast(inputs),
            (initial_state, initial_state),
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=False,
            batch_first=True,
        )
        return self.projection(outputs)


def _pack_contiguously(*tensors: Tensor) -> list[Tensor]:
    """Return copies of `tensors` that are adjacent in one buffer, as cuDNN expects its weights."""
    buffer = torch.cat([tensor.flatten() for tensor in tensors])
    chunks = buffer.split([tensor.numel() for tensor in tensors])
    return [chunk.view_as(tensor) for chunk, tensor in zip(chunks, tensors, strict=True)]


class _LstmLayer(nn.Module):
    """Layer normalisation and dropout, followed by a `ProjectedLstm` for each direction."""

    def __init__(self, width: int, num_cells: int, num_directions: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.dropout = dropout
        self.directions = nn.ModuleList(
            ProjectedLstm(width, num_cells // num_directions, width // num_directions)
            for _ in range(num_directions)
        )

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        """Map (B, T, width) sequences with (B,) lengths to (B, T, width) outputs."""
        hidden = self.norm(hidden) * make_dropout_mask(hidden, self.dropout, self.training)
        if len(self.directions) == 1:
            return self.directions[0](hidden)
        forward_lstm, backward_lstm = self.directions
        reversed_outputs = backward_lstm(reverse_sequences(hidden, lengths))
        backward_outputs = reverse_sequences(reversed_outputs, lengths)
        return torch.cat([forward_lstm(hidden), backward_outputs], -1)
