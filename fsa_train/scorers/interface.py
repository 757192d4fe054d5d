"""The base classes of scorers, and the types of their inputs and outputs.

A scorer is an acoustic model, and a class is a column of its scores. In shapes, B is the batch
size, T the number of input frames, T' the number of output frames, F the number of features in a
frame, N the number of samples, and C the number of classes.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fsa_train.common.transfers import upload_lengths


class Context(NamedTuple):
    """The history of each of B utterances: the H earlier utterances of its session, oldest first.

    Attributes:
        inputs: (B, H, T, F) features or (B, H, N) samples, according to `Scorer.input_kind`.
        lengths: (B, H) numbers of frames or samples, with 0 where the session has no such
            utterance.
    """

    inputs: Tensor
    lengths: Tensor


class ScorerOutput(NamedTuple):
    """The result of `Scorer.forward`.

    Attributes:
        scores: (B, T', C) log-domain scores of the C classes at each output frame.
        lengths: (B,) number of output frames of each utterance.
        losses: Auxiliary loss terms by name, each (B,) and summed over frames, which training adds
            to the objective.
        diagnostics: Tensors by name, which the report plots and training ignores. A tensor whose
            name ends in "graph" is (B, H + 1, H + 1), and holds the weights of the edges from
            earlier to later utterances among the H of the history and the current one. Any other
            tensor is (B, T', K), and holds K values for each output frame.
    """

    scores: Tensor
    lengths: Tensor
    losses: Mapping[str, Tensor] = MappingProxyType({})
    diagnostics: Mapping[str, Tensor] = MappingProxyType({})


class Scorer(nn.Module):
    """The base class of scorers (acoustic models), which score each class at each frame.

    A subclass implements `forward`. It is constructed as `cls(input_dim, num_classes, **options)`,
    where `input_dim` is the number of features in a frame, or 1 for samples. The constructor's
    keyword arguments are the keys of a recipe's `[scorer]` table.

    Attributes:
        input_kind: "features" for (B, T, F) filterbank features, or "waveform" for (B, N) samples.
        subsampling: The number of input frames, or samples, per output frame.
        history: The number of earlier utterances that `forward` receives in `context`.
        sampling_rate: The sampling rate in Hz that the scorer requires, or None if it accepts any.
        topology: The topology that a recipe uses by default with this scorer.
        learning_rate: The learning rate that a recipe uses by default with this scorer.
        is_pretrained: Whether a new instance already has trained weights, so that an objective
            such as `mpe` needs no pretraining phase.
        legend: The names of the K values per frame in `ScorerOutput.diagnostics`.
    """

    input_kind: Literal["features", "waveform"] = "features"
    subsampling: int = 1
    history: int = 0
    sampling_rate: int | None = None
    topology: str = "ctc"
    learning_rate: float = 0.003
    is_pretrained: bool = False
    legend: Sequence[str] = ()

    @classmethod
    def get_vocabulary(cls, **options: Any) -> tuple[list[str], int] | None:
        """Return the output vocabulary of a scorer that was pretrained with CTC.

        Args:
            **options: The keyword arguments with which the scorer will be constructed.

        Returns:
            The `units` and `blank` arguments of `Lang.build`, or None if the scorer has no
            vocabulary of its own.
        """
        return None

    def get_stored_options(self) -> dict[str, Any]:
        """Return any additional constructor options that rebuild the scorer from its file alone."""
        return {}

    def forward(
        self, inputs: Tensor, lengths: Tensor, context: Context | None = None
    ) -> ScorerOutput:
        """Compute the score of each class at each output frame.

        Args:
            inputs: (B, T, F) padded features or (B, N) padded samples, according to `input_kind`.
            lengths: (B,) number of frames or samples of each utterance.
            context: The earlier utterances, for a scorer whose `history` is positive.

        Returns:
            The (B, T', C) scores and their (B,) lengths, with any auxiliary losses and diagnostics.
        """
        raise NotImplementedError


class Encoder(Scorer):
    """A scorer that consists of an encoder, a linear output layer and a log-softmax.

    A subclass creates `output` and implements `encode` instead of `forward`. Because its hidden
    vectors are accessible, it can be an expert in a `Mixture`.

    Attributes:
        output: The linear layer from the hidden vectors to the logits of the C classes.
    """

    output: nn.Linear

    def encode(self, inputs: Tensor, lengths: Tensor, context: Context | None) -> ScorerOutput:
        """Compute the hidden vectors that are the input of the output layer.

        Args:
            inputs: (B, T, F) padded features or (B, N) padded samples, according to `input_kind`.
            lengths: (B,) number of frames or samples of each utterance, on the device of `inputs`.
            context: The earlier utterances, or None.

        Returns:
            The same as `forward`, except that `scores` holds the (B, T', width) hidden vectors.
        """
        raise NotImplementedError

    def forward(
        self, inputs: Tensor, lengths: Tensor, context: Context | None = None
    ) -> ScorerOutput:
        """Apply `encode`, and then, with autocast disabled, the output layer and a log-softmax.

        Args:
            inputs: (B, T, F) padded features or (B, N) padded samples, according to `input_kind`.
            lengths: (B,) number of frames or samples of each utterance.
            context: The earlier utterances, for a scorer whose `history` is positive.

        Returns:
            The (B, T', C) log-probabilities, with the lengths, losses and diagnostics of `encode`.
        """
        lengths = upload_lengths(torch.as_tensor(lengths), inputs.device)
        encoded = self.encode(inputs, lengths, context)
        with torch.autocast(inputs.device.type, enabled=False):
            logits = self.output(encoded.scores.to(self.output.weight.dtype))
        return encoded._replace(scores=logits.log_softmax(-1))


def make_frame_mask(lengths: Tensor, num_frames: int) -> Tensor:
    """Return a (B, num_frames) mask that is true at the frames before each of the (B,) lengths."""
    return torch.arange(num_frames, device=lengths.device) < lengths[:, None]
