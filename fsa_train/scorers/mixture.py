"""The base class of mixtures of experts, and the layers that they share.

An expert is a frozen `Encoder` that was trained on one domain. A gating network weights the
experts' hidden vectors. In shapes, K is the number of experts.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsa_train.common import plugins
from fsa_train.common.errors import InputError
from fsa_train.scorers.interface import Context, Encoder, ScorerOutput, make_frame_mask
from fsa_train.scorers.registry import find_scorer
from fsa_train.scorers.storage_keys import register_storage_keys

_DEFAULT_DOMAINS = ("1", "2", "3", "4")


class Mixture(Encoder):
    """The base class of mixtures of K frozen experts.

    A gating network combines the experts' hidden vectors at each frame, and one output layer maps
    the result to scores. A subclass implements the gating network in `mix`. The experts have random
    weights until `load_experts` is called.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        expert: The name of the experts' scorer, which must be an `Encoder` of features that is
            built in or installed as an entry point.
        expert_options: The options of that scorer.
        domains: A name for each expert. A recipe takes the names from its corpus. Without them
            there are four experts.

    Attributes:
        experts: The K experts, which receive no gradient and always stay in evaluation mode.
        width: The size of an expert's hidden vector.
    """

    learning_rate = 0.001

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        expert: str = "lstm",
        expert_options: dict[str, Any] | None = None,
        domains: Sequence[str] = (),
    ) -> None:
        super().__init__()
        expert_class, options = _find_expert(expert, expert_options or {})
        self.legend = list(domains or _DEFAULT_DOMAINS)
        experts = [expert_class(input_dim, num_classes, **options) for _ in self.legend]
        self.experts = nn.ModuleList(experts).requires_grad_(False).eval()
        self.subsampling = experts[0].subsampling
        self.history = experts[0].history
        self.width = experts[0].output.in_features
        self.output = nn.Linear(self.width, num_classes)

    def load_experts(self, states: Sequence[Mapping[str, Tensor]]) -> None:
        """Load trained experts, and initialise the output layer to the mean of theirs.

        Args:
            states: The `state_dict` of each of the K experts, in the order of `domains`.
        """
        for expert, state in zip(self.experts, states, strict=True):
            expert.load_state_dict(state)
        mean_output_state = {
            name: torch.stack([state[f"output.{name}"] for state in states]).mean(0)
            for name in ("weight", "bias")
        }
        self.output.load_state_dict(mean_output_state)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of all modules except the experts, and return the mixture."""
        super().train(mode)
        self.experts.eval()
        return self

    def mix(self, hidden: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Combine the experts' hidden vectors at each output frame.

        Args:
            hidden: (B, T', K, width) hidden vectors of the experts, with 0 in the padding.
            inputs: (B, T', subsampling * F) concatenated input features of each output frame.

        Returns:
            The (B, T', width) combined vectors, and the (B, T', K) weights of the experts, which
            the report plots.
        """
        raise NotImplementedError

    def encode(self, inputs: Tensor, lengths: Tensor, context: Context | None) -> ScorerOutput:
        """Run every expert without gradients, and combine their hidden vectors with `mix`.

        Args:
            inputs: (B, T, F) padded features.
            lengths: (B,) number of frames of each utterance.
            context: The earlier utterances, which are passed to the experts, or None.

        Returns:
            The (B, T', width) combined vectors as `scores`, their lengths, and the (B, T', K)
            diagnostic "expert weights".
        """
        with torch.no_grad():
            expert_outputs = [
                cast(Encoder, expert).encode(inputs, lengths, context) for expert in self.experts
            ]
            hidden = torch.stack([output.scores for output in expert_outputs], 2)
            output_lengths = expert_outputs[0].lengths
            is_padding = ~make_frame_mask(output_lengths, hidden.shape[1])
            hidden.masked_fill_(is_padding[..., None, None], 0)
        inputs = inputs.where(make_frame_mask(lengths, inputs.shape[1])[..., None], 0)
        missing_frame_count = hidden.shape[1] * self.subsampling - inputs.shape[1]
        inputs = functional.pad(inputs, (0, 0, 0, missing_frame_count))
        mixed, weights = self.mix(hidden, inputs.reshape(*hidden.shape[:2], -1))
        return ScorerOutput(mixed, output_lengths, diagnostics={"expert weights": weights.detach()})


def _find_expert(name: str, options: Mapping[str, Any]) -> tuple[type[Encoder], dict[str, Any]]:
    """Return the same as `find_scorer`, after checking that the scorer can be an expert."""
    # A model file stores the name of its experts, and loading it must not run arbitrary code.
    if plugins.is_import_path(name):
        raise InputError(f"expert = {name!r} must be built in, or installed as an entry point")
    expert_class, resolved_options = find_scorer(name, options)
    if not issubclass(expert_class, Encoder) or expert_class.input_kind != "features":
        raise InputError(
            f"the scorer {name} cannot be an expert: an expert must be a subclass of "
            "fsa_train.Encoder whose input_kind is 'features'"
        )
    return expert_class, resolved_options


class RowConvolution(nn.Module):
    """A convolution over time for each expert, which maps its hidden vectors into a common space.

    Args:
        num_experts: The number of experts, K.
        width: The size of a hidden vector.
        future: The number of frames after the current one that the convolution reads.
    """

    def __init__(self, num_experts: int, width: int, future: int) -> None:
        super().__init__()
        if future < 0:
            raise InputError(f"the scorer's future must be 0 or more, not {future}")
        # The parameter is the difference from the identity mapping, so that the layer starts as
        # the identity and weight decay pulls it back there.
        self.residual_weight = nn.Parameter(torch.zeros(future + 1, num_experts, width, width))
        register_storage_keys(self, residual_weight="change")

    def forward(self, hidden: Tensor) -> Tensor:
        """Map (B, T, K, width) hidden vectors, whose padding must be 0, to the same shape."""
        future = len(self.residual_weight) - 1
        padded = functional.pad(hidden, (0, 0, 0, 0, 0, future))
        for offset, matrices in enumerate(self.residual_weight):
            shifted = padded[:, offset : offset + hidden.shape[1]]
            hidden = hidden + torch.einsum("btkh,kgh->btkg", shifted, matrices)
        return hidden
