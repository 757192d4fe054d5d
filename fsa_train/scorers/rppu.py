"""Recurrent Poisson process units (after Huang, Wang and Mak 2019)."""

from typing import Any

import torch
from torch import Tensor, nn

from fsa_train.scorers.interface import Context, ScorerOutput, make_frame_mask
from fsa_train.scorers.layers import shift_frames
from fsa_train.scorers.recurrent import Recurrent

# Each iteration at least halves the error, and a float32 significand has 24 bits.
_LAG_ITERATIONS = 24
_INITIAL_INTENSITY_BIAS = -4.6  # This makes the initial rates close to 1.


class Rppu(Recurrent):
    """A scorer of recurrent Poisson process units (after Huang, Wang and Mak 2019).

    Each SRU layer predicts the rate of a Poisson process at each frame. It receives its input both
    at the frame and, by linear interpolation, at the expected time of the process's latest event.

    Args:
        input_dim: The number of features in an input frame.
        num_classes: The number of classes, C.
        kl_weight: The weight of the auxiliary loss "kl". That loss is the KL divergence between the
            exponential waiting times of rate 1 and of the predicted rate, averaged over the layers.
        depth: The number of recurrent layers.
        width: The number of outputs of each layer, which must be even if `bidirectional` is set.
        subsampling: The number of input frames per output frame.
        lookahead: The number of following input frames that are spliced to each output frame.
        bidirectional: Whether half of each layer's channels run backward in time.
        dropout: The probability of dropping an input channel of a layer for a whole utterance.
    """

    def __init__(
        self, input_dim: int, num_classes: int, kl_weight: float = 0.08, **options: Any
    ) -> None:
        super().__init__(input_dim, num_classes, **options)
        self.kl_weight = kl_weight
        self.layers = nn.ModuleList(self.make_sru_layer(2 * self.width) for _ in range(self.depth))
        intensities = [nn.Linear(self.width, 1) for _ in self.layers]
        for intensity in intensities:
            nn.init.zeros_(intensity.weight)
            nn.init.constant_(intensity.bias, _INITIAL_INTENSITY_BIAS)
        self.intensities = nn.ModuleList(intensities)

    def run_recurrent_layers(
        self, hidden: Tensor, lengths: Tensor, spliced_frames: Tensor, context: Context | None
    ) -> ScorerOutput:
        """Apply the layers to (B, T', width) `hidden`, and add the (B,) loss "kl"."""
        frame_mask = make_frame_mask(lengths, hidden.shape[1])
        layer_kls = []
        for layer, intensity in zip(self.layers, self.intensities, strict=True):
            # The rates are between 0.01 and 100 events per frame.
            rates = 1 / (100 * intensity(hidden)[..., 0].double().sigmoid() + 0.01)
            previous_hidden = shift_frames(hidden)
            lags = compute_lags(rates)[..., None].to(hidden.dtype)
            hidden_at_event = hidden.lerp(previous_hidden, lags)
            hidden = layer(torch.cat([hidden, hidden_at_event], -1), lengths)
            frame_kls = (rates - rates.log() - 1).clamp(min=0)
            layer_kls.append(frame_kls.where(frame_mask, 0).sum(1))
        kl_loss = self.kl_weight * torch.stack(layer_kls).mean(0).to(self.output.weight.dtype)
        return ScorerOutput(hidden, lengths, {"kl": kl_loss})


def compute_lags(rates: Tensor) -> Tensor:
    """Compute the expected time since the Poisson process's latest event, at each frame.

    The expectation is conditional on an event having occurred since the previous frame's estimate:

        interval[t] = 1 + lag[t - 1]
        lag[t] = 1 / rate[t] - interval[t] / (exp(rate[t] * interval[t]) - 1)

    At most half of an error in one lag propagates to the next. So all frames are updated in
    parallel, by fixed-point iteration, until the result matches the sequential recursion to float32
    precision.

    Args:
        rates: (B, T) events per frame. They must be float64, because the two terms nearly cancel
            at low rates.

    Returns:
        (B, T) lags in frames.
    """
    mean_waiting_times = 1 / rates
    lags = torch.zeros_like(rates)
    for _ in range(min(_LAG_ITERATIONS, rates.shape[1])):
        intervals = 1 + shift_frames(lags)
        lags = mean_waiting_times - intervals / (rates * intervals).expm1()
    return lags
