"""The variational SRU: a Gaussian latent variable at each frame (after Chung et al. 2015)."""

from typing import Any

import torch
from torch import Tensor, nn

from fsa_train.common.errors import InputError
from fsa_train.scorers.interface import Context, ScorerOutput, make_frame_mask
from fsa_train.scorers.layers import (
    check_sizes,
    compute_gaussian_kl,
    compute_positive_std,
    make_mlp,
    promote_to_float32,
    shift_frames,
)
from fsa_train.scorers.recurrent import Recurrent
from fsa_train.scorers.storage_keys import register_storage_keys


class Vsru(Recurrent):
    """An SRU scorer with a Gaussian latent variable at each frame (after Chung et al. 2015).

    The prior is computed from the first layer's output at the previous frame, and the posterior
    from its outputs at the previous and the current frame. The second layer receives a sample of
    the posterior as an additional input, or in evaluation its mean. Conditioning on the layer below
    keeps all matrix products out of the loop over frames.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        latent: The dimension of the latent variable.
        kl_weight: The weight of the auxiliary loss "kl", which is KL(posterior || prior).
        depth: The number of recurrent layers, at least 2.
        width: The number of outputs of each layer, which must be even if `bidirectional` is set.
        subsampling: The number of input frames per output frame.
        lookahead: The number of following input frames that are spliced to each output frame.
        bidirectional: Whether half of each layer's channels run backward in time.
        dropout: The probability of dropping an input channel of a layer for a whole utterance.
    """

    def __init__(
        self,
        input_dim: int,
        num_classes: int,
        latent: int = 32,
        kl_weight: float = 5e-4,
        **options: Any,
    ) -> None:
        super().__init__(input_dim, num_classes, **options)
        check_sizes(latent=latent)
        if self.depth < 2:
            raise InputError(f"vsru: depth must be 2 or more, not {self.depth}")
        self.kl_weight = kl_weight
        self.prior = make_mlp(self.width, 2 * latent, 2 * latent)
        self.posterior = make_mlp(2 * self.width, 2 * latent, 2 * latent)
        self.latent_mlp = make_mlp(latent, latent, latent)
        layer_input_dims = [self.width] * self.depth
        layer_input_dims[1] += latent
        self.layers = nn.ModuleList(map(self.make_sru_layer, layer_input_dims))
        register_storage_keys(self, latent_mlp="reader")

    def run_recurrent_layers(
        self, hidden: Tensor, lengths: Tensor, spliced_frames: Tensor, context: Context | None
    ) -> ScorerOutput:
        """Apply the layers to (B, T', width) `hidden`, and add the (B,) loss "kl"."""
        first_layer, *upper_layers = self.layers
        hidden = first_layer(hidden, lengths)
        previous_hidden = shift_frames(hidden)
        prior_mean, prior_std = _split_gaussian_parameters(self.prior(previous_hidden))
        posterior = self.posterior(torch.cat([hidden, previous_hidden], -1))
        mean, std = _split_gaussian_parameters(posterior)
        sample = mean + std * torch.randn_like(std) if self.training else mean
        hidden = torch.cat([hidden, self.latent_mlp(sample)], -1)
        for layer in upper_layers:
            hidden = layer(hidden, lengths)
        frame_kls = compute_gaussian_kl((mean - prior_mean) ** 2, std, prior_std).sum(2)
        utterance_kls = frame_kls.where(make_frame_mask(lengths, frame_kls.shape[1]), 0).sum(1)
        return ScorerOutput(hidden, lengths, {"kl": self.kl_weight * utterance_kls})


def _split_gaussian_parameters(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means and standard deviations that (..., 2 * latent) network outputs encode."""
    mean, raw_std = promote_to_float32(outputs).chunk(2, -1)
    return mean, compute_positive_std(raw_std)
