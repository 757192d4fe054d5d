"""A scorer of simple recurrent units."""

from typing import Any

from torch import nn

from fsa_train.scorers.recurrent import Recurrent


class Sru(Recurrent):
    """A scorer of simple recurrent units (Lei et al. 2018), with an `SruLayer` for each layer.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        depth: The number of recurrent layers.
        width: The number of outputs of each layer, which must be even if `bidirectional` is set.
        subsampling: The number of input frames per output frame.
        lookahead: The number of following input frames that are spliced to each output frame.
        bidirectional: Whether half of each layer's channels run backward in time.
        dropout: The probability of dropping an input channel of a layer for a whole utterance.
    """

    def __init__(self, input_dim: int, num_classes: int, **options: Any) -> None:
        super().__init__(input_dim, num_classes, **options)
        self.layers = nn.ModuleList(self.make_sru_layer(self.width) for _ in range(self.depth))
