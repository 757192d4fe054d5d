"""Downmixing to one channel without losing speech to phase cancellation."""

import numpy as np

_FRAME_SECONDS = 0.032
_FIRST_BIN = 3  # Lower bins hold DC offset and mains hum, which are in phase on all channels.
_BINS_PER_BAND = 16
_CANCELLED_RATIO = 0.5
_MAX_CANCELLED_FRACTION = 0.1


def mix_channels(channels: np.ndarray, sampling_rate: int) -> np.ndarray:
    """Return the mean of the channels or, if they cancel, the channel that loses the most energy.

    A time-frequency cell cancels if the channels' sum has less than half of the energy of the
    strongest channel. The mean is used unless such cells hold over a tenth of the energy.

    Args:
        channels: (num_channels, N) float32 samples.
        sampling_rate: The sampling rate in Hz.

    Returns:
        (N,) float32 samples.
    """
    frame_size = max(round(_FRAME_SECONDS * sampling_rate), 2 * _BINS_PER_BAND)
    frame_count = channels.shape[1] // frame_size
    if frame_count and len(channels) > 1 and (channels[1:] != channels[0]).any():
        frames = channels[:, : frame_count * frame_size].reshape(-1, frame_count, frame_size)
        spectra = np.fft.rfft(frames * np.hanning(frame_size).astype(np.float32))
        energies = _compute_band_energies(spectra)
        max_energies = energies.max(0)
        is_cancelled = _compute_band_energies(spectra.sum(0)) < _CANCELLED_RATIO * max_energies
        if max_energies[is_cancelled].sum() > _MAX_CANCELLED_FRACTION * max_energies.sum():
            channel_index = energies[:, is_cancelled].sum(1).argmax()
            return np.ascontiguousarray(channels[channel_index])
    return channels.mean(0, dtype=np.float32)


def _compute_band_energies(spectra: np.ndarray) -> np.ndarray:
    """Sum the power of complex `spectra` (..., num_bins) over each band of adjacent bins."""
    band_starts = np.arange(_FIRST_BIN, spectra.shape[-1], _BINS_PER_BAND)
    return np.add.reduceat(spectra.real**2 + spectra.imag**2, band_starts, axis=-1)
