"""A time-delay neural network (TDNN) with a two-dimensional convolutional front end."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsa_train.scorers.front_end import ConvolutionalEncoder
from fsa_train.scorers.interface import Context, ScorerOutput
from fsa_train.scorers.layers import (
    check_dropout,
    check_sizes,
    make_dropout_mask,
    promote_to_float32,
    reverse_sequences,
)
from fsa_train.scorers.storage_keys import register_storage_keys


class Tdnn(ConvolutionalEncoder):
    """Two convolutions over time and frequency, followed by residual time-delay layers.

    An utterance's scores depend neither on its padding nor on the rest of its batch.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        width: The number of outputs of each residual layer.
        dilations: The dilation of each time-delay layer. A layer with dilation d splices the output
            frames t - d, t and t + d.
        channels: The number of channels of the two convolutions.
        subsampling: The number of input frames per output frame.
        dropout: The probability of dropping a channel of a time-delay layer for a whole utterance.
        recurrent: Whether to add a final bidirectional LSTM layer, whose receptive field is the
            entire utterance.
    """

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        width: int = 256,
        dilations: Sequence[int] = (1, 1, 2, 4),
        channels: int = 32,
        subsampling: int = 3,
        dropout: float = 0.1,
        recurrent: bool = False,
    ) -> None:
        super().__init__(input_dim, width, channels, subsampling, frequency_strides=(2, 2))
        check_dropout(dropout)
        check_sizes(dilations=min(dilations, default=1))
        self.layers = nn.ModuleList(
            _TimeDelayLayer(width, dilation, dropout) for dilation in dilations
        )
        if recurrent:
            self.layers.append(_BidirectionalLstmLayer(width))
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, num_classes)

    def encode(self, inputs: Tensor, lengths: Tensor, context: Context | None) -> ScorerOutput:
        """Map (B, T, F) features to (B, ceil(T / subsampling), width); see `Encoder.encode`."""
        hidden, output_lengths, frame_mask = self.run_front_end(inputs, lengths)
        for layer in self.layers:
            hidden = layer(hidden, frame_mask)
        return ScorerOutput(self.norm(promote_to_float32(hidden)), output_lengths)


class _TimeDelayLayer(nn.Module):
    """A residual layer that splices each frame with those `dilation` frames before and after it."""

    def __init__(self, width: int, dilation: int, dropout: float) -> None:
        super().__init__()
        self.dilation = dilation
        self.norm = nn.LayerNorm(width)
        self.linear = nn.Linear(3 * width, width)
        self.dropout = dropout

    def forward(self, hidden: Tensor, frame_mask: Tensor) -> Tensor:
        """Map (B, T, width) to the same shape. `frame_mask` is (B, T, 1), with 0 in the padding."""
        normalized = self.norm(hidden) * frame_mask
        padded = functional.pad(normalized, (0, 0, self.dilation, self.dilation))
        past_frames = padded[:, : -2 * self.dilation]
        future_frames = padded[:, 2 * self.dilation :]
        spliced = torch.cat([past_frames, normalized, future_frames], -1)
        dropout_mask = make_dropout_mask(normalized, self.dropout, self.training)
        return torch.addcmul(hidden, self.linear(spliced).relu(), dropout_mask)


class _BidirectionalLstmLayer(nn.Module):
    """A residual layer with half of its channels in each direction."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.forward_lstm = nn.LSTM(width, width // 2, batch_first=True)
        self.backward_lstm = nn.LSTM(width, width - width // 2, batch_first=True)
        register_storage_keys(self, forward_lstm="onward", backward_lstm="back")

    def forward(self, hidden: Tensor, frame_mask: Tensor) -> Tensor:
        """Map (B, T, width) to the same shape. `frame_mask` is (B, T, 1), with 0 in the padding."""
        normalized = self.norm(hidden)
        lengths = (frame_mask[..., 0] > 0).sum(1)
        reversed_outputs, _ = self.backward_lstm(reverse_sequences(normalized, lengths))
        backward_outputs = reverse_sequences(reversed_outputs, lengths)
        forward_outputs, _ = self.forward_lstm(normalized)
        return hidden + torch.cat([forward_outputs, backward_outputs], -1)
