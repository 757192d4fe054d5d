"""The base class of the recurrent scorers."""

from torch import Tensor, nn
from torch.nn import functional

from fsa_train.scorers.interface import Context, Encoder, ScorerOutput, make_frame_mask
from fsa_train.scorers.layers import (
    check_dropout,
    check_sizes,
    promote_to_float32,
    subsample_lengths,
)
from fsa_train.scorers.sru_layer import SruLayer


class Recurrent(Encoder):
    """Frame splicing, a linear layer, recurrent layers, layer normalisation and the output layer.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        depth: The number of recurrent layers.
        width: The number of outputs of each layer, which must be even if `bidirectional` is set.
        subsampling: The number of input frames per output frame.
        lookahead: The number of following input frames that are spliced to each output frame.
        bidirectional: Whether half of each layer's channels run backward in time.
        dropout: The probability of dropping an input channel of a layer for a whole utterance.

    Attributes:
        layers: The recurrent layers, which a subclass creates. Each is called with (B, T', width)
            hidden vectors and their (B,) lengths.
        window_size: The number of input frames that are spliced into one output frame.
    """

    layers: nn.ModuleList

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        width: int = 256,
        depth: int = 4,
        subsampling: int = 3,
        lookahead: int = 4,
        bidirectional: bool = True,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        check_sizes(width=width, depth=depth, subsampling=subsampling)
        check_dropout(dropout)
        self.width = width
        self.depth = depth
        self.subsampling = subsampling
        self.bidirectional = bidirectional
        self.dropout = dropout
        self.window_size = subsampling + max(lookahead, 0)
        self.input = nn.Linear(self.window_size * input_dim, width)
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, num_classes)

    def make_sru_layer(self, input_dim: int) -> SruLayer:
        """Return an SRU layer with `input_dim` normalised inputs and this scorer's options."""
        return SruLayer(
            input_dim, self.width, self.bidirectional, normalize=True, dropout=self.dropout
        )

    def splice_frames(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Concatenate `window_size` input frames, starting at every `subsampling`-th frame.

        Args:
            inputs: (B, T, F) padded features. Frames after an utterance's end are read as 0.
            lengths: (B,) number of frames of each utterance.

        Returns:
            The (B, T', window_size * F) spliced frames, where T' = ceil(T / subsampling), and their
            (B,) lengths.
        """
        _, T, input_dim = inputs.shape
        inputs = inputs.where(make_frame_mask(lengths, T)[..., None], 0)
        padded = functional.pad(inputs.flatten(1), (0, (self.window_size - 1) * input_dim))
        windows = padded.unfold(1, self.window_size * input_dim, self.subsampling * input_dim)
        return windows, subsample_lengths(lengths, self.subsampling)

    def encode(self, inputs: Tensor, lengths: Tensor, context: Context | None) -> ScorerOutput:
        """Map (B, T, F) features to (B, T', width) hidden vectors; see `Encoder.encode`."""
        spliced_frames, output_lengths = self.splice_frames(inputs, lengths)
        hidden = self.input(spliced_frames)
        output = self.run_recurrent_layers(hidden, output_lengths, spliced_frames, context)
        return output._replace(scores=self.norm(promote_to_float32(output.scores)))

    def run_recurrent_layers(
        self, hidden: Tensor, lengths: Tensor, spliced_frames: Tensor, context: Context | None
    ) -> ScorerOutput:
        """Apply `layers` in sequence. A subclass overrides this to add inputs or losses.

        Args:
            hidden: (B, T', width) output of the input layer.
            lengths: (B,) number of output frames of each utterance.
            spliced_frames: (B, T', window_size * F) frames from which `hidden` was computed.
            context: The earlier utterances, or None.

        Returns:
            The last layer's (B, T', width) output as `scores`, with `lengths`.
        """
        for layer in self.layers:
            hidden = layer(hidden, lengths)
        return ScorerOutput(hidden, lengths)
