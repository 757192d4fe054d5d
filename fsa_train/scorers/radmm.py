"""The recurrent adaptive mixture model (Irie et al. 2018), with three optional extensions."""

from typing import Any

from torch import Tensor, nn

from fsa_train.scorers.layers import cast_for_autocast, check_sizes
from fsa_train.scorers.mixture import Mixture, RowConvolution
from fsa_train.scorers.storage_keys import register_storage_keys


class Radmm(Mixture):
    """The recurrent adaptive mixture model (Irie et al. 2018).

    The gating network is an LSTM followed by a softmax over the experts. `hidden_features`,
    `row_convolution` and `vector_weights` are the extensions of Das, Li, Liu and Gong (2019).

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        mixer_width: The number of cells of the gating LSTM.
        hidden_features: Whether the LSTM's input is the experts' hidden vectors instead of the
            features.
        row_convolution: Whether a convolution over time first maps the experts' hidden vectors
            into a common space.
        future: The number of following output frames that the row convolution reads.
        vector_weights: Whether each component of the hidden vectors has separate weights.
        expert: The name of the experts' scorer, which must be an `Encoder` of features that is
            built in or installed as an entry point.
        expert_options: The options of that scorer.
        domains: A name for each expert. A recipe takes the names from its corpus. Without them
            there are four experts.
    """

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        mixer_width: int = 256,
        hidden_features: bool = False,
        row_convolution: bool = False,
        future: int = 0,
        vector_weights: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(input_dim, num_classes, **options)
        check_sizes(mixer_width=mixer_width)
        num_experts = len(self.experts)
        total_width = num_experts * self.width
        self.hidden_features = hidden_features
        self.row_convolution = (
            RowConvolution(num_experts, self.width, future) if row_convolution else nn.Identity()
        )
        mixer_input_dim = total_width if hidden_features else self.subsampling * input_dim
        self.mixer = nn.LSTM(mixer_input_dim, mixer_width, batch_first=True)
        self.energies = nn.Linear(mixer_width, total_width if vector_weights else num_experts)
        register_storage_keys(self, row_convolution="rows")

    def mix(self, hidden: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted sum, and each expert's mean weight; see `Mixture.mix`."""
        hidden = self.row_convolution(hidden)
        mixer_inputs = hidden.flatten(2) if self.hidden_features else inputs
        mixer_outputs, _ = self.mixer(cast_for_autocast(mixer_inputs))
        weights = self.energies(mixer_outputs).unflatten(2, (len(self.experts), -1)).softmax(2)
        return (weights * hidden).sum(2), weights.mean(3)
