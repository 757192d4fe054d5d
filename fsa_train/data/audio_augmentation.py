"""Augmentation of samples with reverberation, noise and gain. N is the number of samples.

The effects apply after downmixing and resampling, so they suit every kind of cut, and they leave
its duration and its manifest unchanged.
"""

import hashlib
import math
from pathlib import Path

import numpy as np
import torch
from lhotse.augmentation.utils import convolve1d

from fsa_train.corpus.audio import read_samples
from fsa_train.corpus.sounds import read_sounds
from fsa_train.data.settings import AugmentSettings

_MAX_NOISE_SECONDS = 30  # A longer noise is divided into equal segments, which are read singly.
_MAX_CACHED_SEGMENTS = 64


def add_noise(samples: np.ndarray, noise: np.ndarray, offset: int, snr: float) -> np.ndarray:
    """Return (N,) `samples` plus `noise`, repeated from index `offset`, at `snr` in dB."""
    segment = noise.take((offset + np.arange(len(samples))) % len(noise))
    return samples + segment * samples.std() / (segment.std() + 1e-9) / 10 ** (snr / 20)


def add_reverberation(samples: np.ndarray, impulse_response: np.ndarray) -> np.ndarray:
    """Convolve (N,) `samples` with `impulse_response`, keeping their length, timing and power."""
    delay = np.abs(impulse_response).argmax()  # The strongest peak is the direct path.
    convolution = convolve1d(torch.from_numpy(samples), torch.from_numpy(impulse_response))
    result = convolution[delay : delay + len(samples)].numpy()
    return result * (samples.std() / (result.std() or 1))


class AudioAugmenter:
    """Applies the `[augment]` table's reverberation, noise and gain, in that order.

    Args:
        settings: The `[augment]` table.
        sampling_rate: The rate in Hz of the samples that are augmented.

    Raises:
        InputError: The noises or the impulse responses cannot be read.
    """

    def __init__(self, settings: AugmentSettings, sampling_rate: int) -> None:
        self._settings = settings
        self._noises = _SoundCollection(settings.noise, sampling_rate, _MAX_NOISE_SECONDS)
        self._impulse_responses = _SoundCollection(settings.impulse_responses, sampling_rate)

    def augment_samples(self, samples: np.ndarray, cut_id: str, seed: int = 0) -> np.ndarray:
        """Return (N,) augmented float32 `samples`. `cut_id` and `seed` determine the effects."""
        settings = self._settings
        id_hash = hashlib.sha256(cut_id.encode(errors="surrogatepass")).digest()
        rng = np.random.default_rng([seed, int.from_bytes(id_hash)])
        if settings.impulse_responses and rng.random() < settings.reverberation_probability:
            samples = add_reverberation(samples, self._impulse_responses.sample_segment(rng))
        if settings.noise and rng.random() < settings.noise_probability:
            noise = self._noises.sample_segment(rng)
            offset = int(rng.integers(len(noise)))
            min_snr, max_snr = settings.noise_snr
            samples = add_noise(samples, noise, offset, rng.uniform(min_snr, max_snr))
        return samples * 10 ** (rng.uniform(-settings.gain, settings.gain) / 20)


class _SoundCollection:
    """The sounds at `path`, in segments of at most `max_seconds` that are decoded on demand."""

    def __init__(
        self, path: Path | None, sampling_rate: int, max_seconds: float = math.inf
    ) -> None:
        self._sounds = read_sounds(path) if path else []
        self._sampling_rate = sampling_rate
        self._max_seconds = max_seconds
        self._cache: dict[tuple[int, int], np.ndarray] = {}

    def sample_segment(self, rng: np.random.Generator) -> np.ndarray:
        """Return the samples of a random segment of a random sound."""
        sound_index = int(rng.integers(len(self._sounds)))
        sound = self._sounds[sound_index]
        segment_count = max(1, math.ceil(sound.duration / self._max_seconds))
        segment_index = int(rng.integers(segment_count))
        key = sound_index, segment_index
        if key not in self._cache:
            if len(self._cache) == _MAX_CACHED_SEGMENTS:
                del self._cache[next(iter(self._cache))]
            if segment_count > 1:
                duration = sound.duration / segment_count
                sound = sound.truncate(
                    offset=segment_index * duration, duration=duration, preserve_id=True
                )
            self._cache[key] = read_samples(sound, self._sampling_rate)
        return self._cache[key]
