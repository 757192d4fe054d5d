"""The two-dimensional convolutional front end that the `tdnn` and the `conformer` share."""

from collections.abc import Sequence

from torch import Tensor, nn

from fsa_train.scorers.interface import Encoder, make_frame_mask
from fsa_train.scorers.layers import check_sizes, divide_rounding_up, subsample_lengths


class ConvolutionalEncoder(Encoder):
    """The base class of encoders that start with convolutions over time and frequency.

    Args:
        input_dim: The number of features in an input frame.
        width: The number of outputs of the front end.
        channels: The number of channels of each convolution.
        subsampling: The number of input frames per output frame, which is the first convolution's
            stride in time.
        frequency_strides: The stride in frequency of each convolution.
    """

    def __init__(
        self,
        input_dim: int,
        width: int,
        channels: int,
        subsampling: int,
        frequency_strides: Sequence[int],
    ) -> None:
        super().__init__()
        check_sizes(width=width, channels=channels, subsampling=subsampling)
        self.subsampling = subsampling
        time_padding = subsampling // 2 + 1
        first_stride, *other_strides = frequency_strides
        first_convolution = nn.Conv2d(
            1,
            channels,
            kernel_size=(2 * time_padding + 1, 5),
            stride=(subsampling, first_stride),
            padding=(time_padding, 2),
        )
        self.convolutions = nn.ModuleList([first_convolution])
        self.convolutions.extend(
            nn.Conv2d(channels, channels, kernel_size=3, stride=(1, stride), padding=1)
            for stride in other_strides
        )
        self.map_norms = nn.ModuleList()
        bin_count = input_dim
        for stride in frequency_strides:
            bin_count = divide_rounding_up(bin_count, stride)
            self.map_norms.append(nn.LayerNorm([bin_count, channels]))
        self.projection = nn.Sequential(nn.Linear(channels * bin_count, width), nn.LayerNorm(width))

    def run_front_end(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map (B, T, F) features of (B,) lengths to T' = ceil(T / subsampling) hidden vectors.

        Returns:
            The (B, T', width) vectors, their (B,) lengths, and a (B, T', 1) mask with the vectors'
            dtype, which is 0 in the padding and 1 elsewhere.
        """
        T = inputs.shape[1]
        feature_maps = inputs.where(make_frame_mask(lengths, T)[..., None], 0)[..., None]
        output_lengths = subsample_lengths(lengths, self.subsampling)
        num_output_frames = divide_rounding_up(T, self.subsampling)
        frame_mask = make_frame_mask(output_lengths, num_output_frames)[..., None]
        for convolution, norm in zip(self.convolutions, self.map_norms, strict=True):
            # The memory format stays channels-last, in which convolutions are fastest.
            feature_maps = convolution(feature_maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            feature_maps = (
                norm(feature_maps) * frame_mask[..., None].to(feature_maps.dtype)
            ).relu_()
        hidden = self.projection(feature_maps.flatten(2))
        return hidden, output_lengths, frame_mask.to(hidden.dtype)
