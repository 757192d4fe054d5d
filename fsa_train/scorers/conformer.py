"""A Conformer (Gulati et al., 2020) whose blocks run at half of the output frame rate."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsa_train.common.errors import InputError
from fsa_train.scorers.front_end import ConvolutionalEncoder
from fsa_train.scorers.interface import Context, ScorerOutput
from fsa_train.scorers.layers import (
    check_dropout,
    check_sizes,
    make_dropout_mask,
    promote_to_float32,
)

# Stored models depend on these two values.
_HEAD_WIDTH = 32
_ROTARY_BASE = 1000.0
# Attention takes this many queries at a time, so that its cost is linear in a long recording.
_QUERY_CHUNK_SIZE = 512


class Conformer(ConvolutionalEncoder):
    """Three convolutions over time and frequency, and Conformer blocks between two local layers.

    The blocks receive the means of pairs of frames, and what they add to a mean is added to both of
    its frames. Attention has rotary positions and a limited range, so it applies unchanged to
    recordings that are longer than any in training. An utterance's scores depend neither on its
    padding nor on the rest of its batch.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        width: The width of the residual stream.
        depth: The number of Conformer blocks.
        heads: The number of attention heads, each of which is 32 wide.
        expansion: The hidden width of the feed-forward modules, as a multiple of `width`.
        kernel_size: The odd number of frames that a depthwise convolution covers.
        attention_range: The number of a block's frames on either side that attention reaches.
        channels: The number of channels of the three convolutions.
        subsampling: The number of input frames per output frame.
        dropout: The probability of dropping a channel of a module for a whole utterance.
    """

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        width: int = 144,
        depth: int = 3,
        heads: int = 2,
        expansion: int = 1,
        kernel_size: int = 7,
        attention_range: int = 128,
        channels: int = 32,
        subsampling: int = 3,
        dropout: float = 0.1,
    ) -> None:
        super().__init__(input_dim, width, channels, subsampling, frequency_strides=(2, 1, 2))
        check_sizes(
            depth=depth,
            heads=heads,
            expansion=expansion,
            kernel_size=kernel_size,
            attention_range=attention_range,
        )
        check_dropout(dropout)
        if kernel_size % 2 == 0:
            raise InputError(f"the scorer's kernel_size must be odd, not {kernel_size}")
        self.dropout = dropout
        self.first_layer = _LocalModule(width, kernel_size)
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                [
                    _FeedForwardModule(width, expansion * width),
                    _AttentionModule(width, heads, attention_range),
                    _ConvolutionModule(width, kernel_size),
                    _FeedForwardModule(width, expansion * width),
                ]
            )
            for _ in range(depth)
        )
        self.last_layer = _LocalModule(width, kernel_size)
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, num_classes)

    def encode(self, inputs: Tensor, lengths: Tensor, context: Context | None) -> ScorerOutput:
        """Map (B, T, F) features to (B, ceil(T / subsampling), width); see `Encoder.encode`."""
        hidden, output_lengths, frame_mask = self.run_front_end(inputs, lengths)
        hidden = self._add_module_output(self.first_layer, hidden, frame_mask)
        T = hidden.shape[1]
        pairs = functional.pad(hidden * frame_mask, (0, 0, 0, T % 2)).unflatten(1, (-1, 2))
        block_hidden = pair_means = pairs.mean(2)
        for block in self.blocks:
            for module in block.children():
                block_hidden = self._add_module_output(module, block_hidden, frame_mask[:, ::2])
        hidden = (pairs + (block_hidden - pair_means)[:, :, None]).flatten(1, 2)[:, :T]
        hidden = self._add_module_output(self.last_layer, hidden, frame_mask)
        return ScorerOutput(self.norm(promote_to_float32(hidden)), output_lengths)

    def _add_module_output(self, module: nn.Module, hidden: Tensor, frame_mask: Tensor) -> Tensor:
        """Apply a residual module to `hidden` (B, T, width), whose `frame_mask` is (B, T, 1)."""
        dropout_mask = make_dropout_mask(hidden, self.dropout, self.training)
        return torch.addcmul(hidden, module(hidden, frame_mask), dropout_mask)


class _DepthwiseConvolution(nn.Conv2d):
    """A convolution over time of each channel. In two dimensions, it needs no transposed copy."""

    def __init__(self, width: int, kernel_size: int) -> None:
        padding = (0, kernel_size // 2)
        super().__init__(width, width, (1, kernel_size), padding=padding, groups=width)

    def forward(self, hidden: Tensor) -> Tensor:
        """Map (B, T, width), with zeros in the padding, to the same shape."""
        return super().forward(hidden[:, None].permute(0, 3, 1, 2))[:, :, 0].mT


class _FeedForwardModule(nn.Module):
    """Layer normalization, and two linear layers with a SiLU between them."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.first_linear = nn.Linear(width, hidden_width)
        self.second_linear = nn.Linear(hidden_width, width)

    def forward(self, hidden: Tensor, frame_mask: Tensor) -> Tensor:
        """Map (B, T, width) to the same shape, frame by frame."""
        return self.second_linear(functional.silu(self.first_linear(self.norm(hidden))))


class _LocalModule(_FeedForwardModule):
    """A depthwise convolution, followed by a feed-forward module."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__(width, 2 * width)
        self.depthwise = _DepthwiseConvolution(width, kernel_size)

    def forward(self, hidden: Tensor, frame_mask: Tensor) -> Tensor:
        """Map (B, T, width) to the same shape. `frame_mask` is (B, T, 1), with 0 in the padding."""
        return super().forward(self.depthwise(hidden * frame_mask), frame_mask)


class _ConvolutionModule(nn.Module):
    """A gated linear unit, a depthwise convolution, a normalization, a SiLU and a projection."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Linear(width, 2 * width)
        self.depthwise = _DepthwiseConvolution(width, kernel_size)
        self.depthwise_norm = nn.LayerNorm(width)
        self.projection = nn.Linear(width, width)

    def forward(self, hidden: Tensor, frame_mask: Tensor) -> Tensor:
        """Map (B, T, width) to the same shape. `frame_mask` is (B, T, 1), with 0 in the padding."""
        gated = functional.glu(self.gate(self.norm(hidden))) * frame_mask
        return self.projection(functional.silu(self.depthwise_norm(self.depthwise(gated))))


class _AttentionModule(nn.Module):
    """Self-attention with rotary positions, over `attention_range` frames on either side."""

    def __init__(self, width: int, heads: int, attention_range: int) -> None:
        super().__init__()
        self.attention_range = attention_range
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * heads * _HEAD_WIDTH)
        self.projection = nn.Linear(heads * _HEAD_WIDTH, width)

    def forward(self, hidden: Tensor, frame_mask: Tensor) -> Tensor:
        """Map (B, T, width) to the same shape. `frame_mask` is (B, T, 1), with 0 in the padding."""
        T = hidden.shape[1]
        heads = self.query_key_value(self.norm(hidden)).unflatten(2, (3, -1, _HEAD_WIDTH))
        heads = heads.permute(2, 0, 3, 1, 4)  # (3, B, heads, T, _HEAD_WIDTH)
        is_frame = frame_mask[:, None, None, :, 0] > 0
        chunk_outputs = []
        for start in range(0, T, _QUERY_CHUNK_SIZE):
            first_key = max(start - self.attention_range, 0)
            key_slice = slice(first_key, start + _QUERY_CHUNK_SIZE + self.attention_range)
            query_slice = slice(start - first_key, start - first_key + _QUERY_CHUNK_SIZE)
            queries_and_keys, values = heads[..., key_slice, :].split(2)
            queries, keys = _rotate_by_position(queries_and_keys)
            positions = torch.arange(keys.shape[2], device=hidden.device)
            distances = (positions[query_slice, None] - positions).abs()
            # A frame of padding attends to itself, so that no row of the mask is empty.
            mask = (is_frame[..., key_slice] & (distances <= self.attention_range)) | (
                distances == 0
            )
            chunk_outputs.append(
                functional.scaled_dot_product_attention(
                    queries[:, :, query_slice], keys, values[0], mask
                ).transpose(1, 2)
            )
        return self.projection(torch.cat(chunk_outputs, 1).flatten(2))


def _rotate_by_position(vectors: Tensor) -> Tensor:
    """Rotate each pair of channels of `vectors` (..., T, W) in proportion to the frame index."""
    *_, T, W = vectors.shape
    dtype = torch.promote_types(vectors.dtype, torch.float32)
    exponents = torch.arange(W // 2, device=vectors.device, dtype=dtype) * (-2 / W)
    angles = torch.arange(T, device=vectors.device)[:, None] * _ROTARY_BASE**exponents
    cosines, sines = angles.cos(), angles.sin()
    rotated = vectors * torch.cat([cosines, cosines], 1).to(vectors.dtype)
    signed_sines = torch.cat([-sines, sines], 1).to(vectors.dtype)
    return torch.addcmul(rotated, vectors.roll(W // 2, -1), signed_sines)
