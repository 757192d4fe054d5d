"""Option checks, layers and tensor operations that several scorers share."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsa_train.common.errors import InputError
from fsa_train.common.transfers import map_lengths

_MIN_STD = 1e-4


def check_sizes(**sizes: int) -> None:
    """Raise an `InputError` that names the first keyword argument whose value is less than 1."""
    for name, size in sizes.items():
        if size < 1:
            raise InputError(f"the scorer's {name} must be positive, not {size}")


def check_dropout(dropout: float) -> None:
    """Raise an `InputError` unless the probability `dropout` is in [0, 1)."""
    if not 0 <= dropout < 1:
        raise InputError(f"the scorer's dropout must be in [0, 1), not {dropout}")


def divide_rounding_up[Integer: (int, Tensor)](dividend: Integer, divisor: int) -> Integer:
    """Return the ceiling of `dividend / divisor`, for an integer or a tensor of integers."""
    return -(-dividend // divisor)


def make_mlp(*widths: int) -> nn.Sequential:
    """Return linear layers with ReLUs between them, from `widths[0]` to `widths[-1]` features."""
    *hidden_layers, output_layer = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    modules: list[nn.Module] = []
    for layer in hidden_layers:
        # With torch's default initialisation, the activations vanish after a few layers.
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
        modules += [layer, nn.ReLU()]
    return nn.Sequential(*modules, output_layer)


def make_dropout_mask(hidden: Tensor, dropout: float, training: bool) -> Tensor:
    """Return a dropout mask that is shared by all frames of an utterance.

    Sampling a mask for every frame would take as long as the layer itself.

    Args:
        hidden: (B, T, width) activations, which give the mask's shape, dtype and device.
        dropout: The probability that a channel is dropped.
        training: If false, the mask is all ones.

    Returns:
        (B, 1, width) factors, each either 0 or 1 / (1 - dropout).
    """
    return functional.dropout(torch.ones_like(hidden[:, :1]), dropout, training)


def shift_frames(values: Tensor) -> Tensor:
    """Return the (B, T, ...) `values` delayed by one frame, with zeros in the first frame."""
    return torch.cat([torch.zeros_like(values[:, :1]), values[:, :-1]], 1)


def subsample_lengths(lengths: Tensor, subsampling: int) -> Tensor:
    """Return the (B,) `lengths` divided by `subsampling` and rounded up, keeping any host copy."""
    return map_lengths(lambda values: divide_rounding_up(values, subsampling), lengths)


def reverse_sequences(hidden: Tensor, lengths: Tensor) -> Tensor:
    """Reverse the frames of each utterance, and leave its padding at the end.

    This runs a recurrent layer backward several times faster than packed sequences do.

    Args:
        hidden: (B, T, width) padded sequences.
        lengths: (B,) number of frames of each sequence.

    Returns:
        (B, T, width) reversed sequences.
    """
    B, T, _ = hidden.shape
    source_frames = (lengths[:, None] - 1 - torch.arange(T, device=hidden.device)) % T
    source_rows = source_frames + T * torch.arange(B, device=hidden.device)[:, None]
    return hidden.flatten(0, 1).index_select(0, source_rows.flatten()).view_as(hidden)


def promote_to_float32(values: Tensor) -> Tensor:
    """Return half-precision `values` as float32, and float32 or float64 `values` unchanged."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def cast_for_autocast(values: Tensor) -> Tensor:
    """Return `values` in the autocast dtype if autocast is enabled, and otherwise unchanged.

    An LSTM needs this because it selects its kernel by its input's dtype before autocast casts it.
    """
    device_type = values.device.type
    if not torch.is_autocast_enabled(device_type):
        return values
    return values.to(torch.get_autocast_dtype(device_type))


def compute_positive_std(raw_std: Tensor) -> Tensor:
    """Map a network's unconstrained output to a standard deviation of at least `_MIN_STD`."""
    return functional.softplus(raw_std) + _MIN_STD


def compute_gaussian_kl(squared_distance: Tensor, std: Tensor, prior_std: Tensor) -> Tensor:
    """Compute KL(posterior || prior) between univariate Gaussians, element by element.

    Args:
        squared_distance: The squared difference between the two means.
        std: The posterior's standard deviation.
        prior_std: The prior's standard deviation.

    Returns:
        The divergence in nats, clamped so that rounding errors cannot make it negative.
    """
    kl = (prior_std / std).log() + (std**2 + squared_distance) / (2 * prior_std**2) - 0.5
    return kl.clamp(min=0)
