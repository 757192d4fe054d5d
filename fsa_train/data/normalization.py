"""Gain normalisation of log-mel filterbanks, with statistics from a sliding window."""

import numpy as np

from fsa_train.data.settings import Normalization
from fsa_train.data.silence import compute_sliding_max

# Stored models depend on all of these values. The durations are in frames of 10 ms.
_MEAN_WINDOW = 3000  # For a shorter utterance, the mean is over all of its frames.
_LEVEL_WINDOW = 400
_PEAK_RADIUS = 100  # A frame's weight is relative to the maximum level within this radius.
# The level of speech in the result. With it, the mean over speech and pauses is near 0.
_SPEECH_LEVEL = 1.0


def normalize_filterbanks(filterbanks: np.ndarray, normalization: Normalization) -> np.ndarray:
    """Remove the gain from log-mel filterbanks.

    Args:
        filterbanks: (T, F) natural logarithms of mel energies, with T > 0.
        normalization: "mean" subtracts each bin's sliding mean. "level" subtracts one value from
            all bins: the mean level of the nearby frames, weighted by their amplitudes. That value
            depends on neither the pauses nor the phonetic content.

    Returns:
        (T, F) float32 features.
    """
    if normalization == "mean":
        return filterbanks - _compute_sliding_mean(filterbanks, _MEAN_WINDOW)
    levels = filterbanks.mean(1)
    weights = np.exp(0.5 * (levels - compute_sliding_max(levels, _PEAK_RADIUS)))
    moments = _compute_sliding_mean(np.stack([weights * levels, weights], 1), _LEVEL_WINDOW)
    return filterbanks - moments[:, :1] / moments[:, 1:] + _SPEECH_LEVEL


def _compute_sliding_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Return the (T, K) means of `values` (T, K) over `window` rows, or over all rows if T is less.

    The window is centred on each row, and is shifted at either end so that it keeps its size.
    """
    window = min(window, len(values))
    prefix_sums = np.zeros((len(values) + 1, values.shape[1]))
    np.cumsum(values, 0, np.float64, prefix_sums[1:])
    window_starts = np.clip(np.arange(len(values)) - window // 2, 0, len(values) - window)
    return ((prefix_sums[window_starts + window] - prefix_sums[window_starts]) / window).astype(
        np.float32
    )
