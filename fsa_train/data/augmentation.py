"""Augmentation of a batch of features, on the device that holds them.

Random numbers are drawn on the host, so a seed gives the same masks on every device. B is the batch
size, T the number of frames, F the number of mel bins and K the number of masks per utterance.
"""

import torch
from torch import Tensor

from fsa_train.common.transfers import upload_tensor
from fsa_train.data.settings import AugmentSettings

_MASKING_PROBABILITY = 0.9  # The other utterances get no mask, as in lhotse's `SpecAugment`.
# These describe lhotse's mel filterbank, in hertz.
_LOW_FREQUENCY = 20.0
_NYQUIST_MARGIN = 400.0
_MEL_BREAK_FREQUENCY = 700.0


def augment_features(
    features: Tensor,
    lengths: Tensor,
    seed: int,
    settings: AugmentSettings,
    sampling_rate: int = 16000,
) -> tuple[Tensor, Tensor]:
    """Apply each augmentation of features in turn, with no host read.

    Args:
        features: (B, T, F) features on any device, padded with zeros. They are not modified.
        lengths: (B,) numbers of frames, on the CPU.
        seed: Determines the result. No global generator is used.
        settings: The `[augment]` table.
        sampling_rate: The rate of the audio, which determines the bins' frequencies.

    Returns:
        The new features, padded with zeros, and their lengths on the CPU.
    """
    generator = torch.Generator().manual_seed(seed)
    if settings.time_stretch:
        # The batch shares one factor, so that the fraction of padding stays the same.
        factor = _sample_factors(1, settings.time_stretch, generator)
        features, lengths = stretch_time(features, lengths, float(factor))
    if settings.frequency_warp:
        factors = _sample_factors(len(lengths), settings.frequency_warp, generator)
        features = warp_frequencies(features, factors, sampling_rate)
    features = _mask_features(features, lengths, generator, settings)
    return features, lengths


def _sample_factors(count: int, max_change: float, generator: torch.Generator) -> Tensor:
    """Draw (count,) log-uniform factors from `1 / (1 + max_change)` to `1 + max_change`."""
    return (1 + max_change) ** (2 * torch.rand(count, generator=generator) - 1)


def stretch_time(features: Tensor, lengths: Tensor, factor: float) -> tuple[Tensor, Tensor]:
    """Resample `features` (B, T, F) to `factor` times as many frames, by linear interpolation.

    Returns:
        The new features, padded with zeros, and their (B,) lengths on the CPU.
    """
    new_lengths = (lengths * factor).round().long().clamp(min=1)
    frames = torch.arange(int(new_lengths.max()), device=features.device)
    old_counts, new_counts = upload_tensor(torch.stack([lengths, new_lengths]), features.device)
    positions = (frames / factor).minimum(old_counts[:, None] - 1)[..., None]  # (B, T', 1)
    earlier, later = (
        features.gather(1, indices.long().expand(-1, -1, features.shape[2]))
        for indices in (positions.floor(), positions.ceil())
    )
    is_valid = (frames < new_counts[:, None])[..., None]
    return earlier.lerp(later, positions.frac()).where(is_valid, 0), new_lengths


def warp_frequencies(features: Tensor, factors: Tensor, sampling_rate: int) -> Tensor:
    """Multiply the frequencies of `features` (B, T, F) by `factors` (B,), which are on the CPU.

    This is vocal tract length perturbation (Jaitly and Hinton, 2013), by interpolation between
    bins. A bin whose source lies outside the filterbank takes the value of the outermost bin.
    """
    num_bins = features.shape[2]
    edge_frequencies = torch.tensor([_LOW_FREQUENCY, sampling_rate / 2 - _NYQUIST_MARGIN])
    low_mel, high_mel = torch.log1p(edge_frequencies / _MEL_BREAK_FREQUENCY)
    bin_spacing = (high_mel - low_mel) / (num_bins + 1)
    centers = low_mel + bin_spacing * torch.arange(1, num_bins + 1)
    source_mels = torch.log1p(centers.expm1() / factors[:, None])
    positions = ((source_mels - centers[0]) / bin_spacing).clamp(0, num_bins - 1)
    positions = upload_tensor(positions, features.device)[:, None]  # (B, 1, F)
    source_bins = torch.arange(num_bins, device=features.device)[:, None]
    with torch.autocast(features.device.type, enabled=False):
        return features @ (1 - (positions - source_bins).abs()).clamp(min=0)


def _mask_features(
    features: Tensor, lengths: Tensor, generator: torch.Generator, settings: AugmentSettings
) -> Tensor:
    """Set random bands and intervals to their utterance's mean (SpecAugment; Park et al., 2019)."""
    if not (settings.frequency_masks or settings.time_mask_share):
        return features
    batch_size, num_frames, num_bins = features.shape
    device = features.device
    is_selected = torch.rand(batch_size, generator=generator) < _MASKING_PROBABILITY

    bands = _sample_intervals(
        sizes=torch.full_like(lengths, num_bins),
        counts=is_selected * settings.frequency_masks,
        width_limits=torch.full_like(lengths, settings.frequency_mask_bins),
        generator=generator,
    )
    # The fewest masks that could cover the permitted frames divide those frames equally.
    permitted_frames = settings.time_mask_share * lengths.double()
    counts = (permitted_frames / settings.time_mask_frames).ceil().long()
    width_limits = permitted_frames // counts.clamp(min=1)
    intervals = _sample_intervals(lengths, is_selected * counts, width_limits, generator)

    is_masked_bin = _make_interval_mask(upload_tensor(bands, device), num_bins)
    is_masked_frame = _make_interval_mask(upload_tensor(intervals, device), num_frames)
    frame_counts = upload_tensor(lengths, device)[:, None, None]
    is_valid = torch.arange(num_frames, device=device)[:, None] < frame_counts
    means = features.sum((1, 2), keepdim=True) / (frame_counts * num_bins)
    is_masked = (is_masked_bin[:, None] & is_valid) | is_masked_frame[:, :, None]
    return torch.where(is_masked, means, features)


def _sample_intervals(
    sizes: Tensor, counts: Tensor, width_limits: Tensor, generator: torch.Generator
) -> Tensor:
    """Draw intervals with uniform widths and positions, on the CPU.

    Args:
        sizes: (B,) sizes of the axis, within which the intervals lie.
        counts: (B,) numbers of intervals, of which K is the maximum.
        width_limits: (B,) exclusive upper bounds of the widths.
        generator: A CPU generator.

    Returns:
        (2, B, K) starts and exclusive ends. The intervals beyond a row's count are empty.
    """
    max_count = int(counts.max())
    width_fractions, start_fractions = torch.rand(
        2, len(sizes), max_count, dtype=torch.float64, generator=generator
    )
    widths = (width_fractions * width_limits[:, None]).long().minimum(sizes[:, None])
    widths *= torch.arange(max_count) < counts[:, None]
    starts = (start_fractions * (sizes[:, None] - widths)).long()
    return torch.stack([starts, starts + widths])


def _make_interval_mask(intervals: Tensor, size: int) -> Tensor:
    """Return a (B, size) mask of the indices that lie in any of the (2, B, K) `intervals`."""
    starts, ends = intervals[..., None]
    indices = torch.arange(size, device=intervals.device)
    return ((starts <= indices) & (indices < ends)).any(1)
