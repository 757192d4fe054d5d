"""Feature extraction: from a cut's audio to the input of a scorer.

T is the number of frames, F the number of mel bins and N the number of samples.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import lhotse
import numpy as np
import torch
from lhotse.cut import Cut
from lhotse.features.kaldifeat import KaldifeatFrameOptions, KaldifeatMelOptions
from torch.nn.utils.rnn import pad_sequence

from fsa_train.common.errors import InputError
from fsa_train.corpus.audio import has_audio, read_samples, read_stored_features
from fsa_train.corpus.tracks import get_speech_cut
from fsa_train.data.normalization import normalize_filterbanks
from fsa_train.data.settings import Extractor, Normalization
from fsa_train.data.silence import detect_speech

FRAME_SHIFT = 0.01  # In seconds. This is lhotse's default.
# Increase this whenever equal audio and settings give other features. A store's digest does not
# cover the code, so this is what keeps a new run from sharing the features of an earlier release.
FEATURES_VERSION = 1

# lhotse's other filterbanks, such as Whisper's and librosa's, have other windows and mel scales.
_KALDI_FILTERBANK_TYPES = ("kaldi-fbank", "kaldifeat-fbank", "fbank")

# Maps a cut's (N,) samples and its id to (N,) augmented samples. It must be picklable.
type SampleTransform = Callable[[np.ndarray, str], np.ndarray]


class FeatureExtractor:
    """Computes normalised log-mel filterbanks every 10 ms, or reads the samples themselves.

    Args:
        sampling_rate: The rate in Hz to which audio is resampled.
        num_bins: The number of mel bins.
        extractor: The library that computes the filterbanks. All give the same features, so a
            model does not depend on this choice.
        normalization: The method of `normalize_filterbanks`.

    Attributes:
        supports_batches: Whether `compute_batch_features` is available.

    Raises:
        InputError: The library `extractor` is not installed, or does not work.
    """

    def __init__(
        self,
        sampling_rate: int,
        num_bins: int,
        extractor: Extractor = "lhotse",
        normalization: Normalization = "mean",
    ) -> None:
        self.sampling_rate = sampling_rate
        self.num_bins = num_bins
        self.normalization = normalization
        self.supports_batches = extractor == "lhotse"
        self._window_samples = sampling_rate // 40
        try:
            self._extractor = _make_lhotse_extractor(extractor, sampling_rate, num_bins)
            self._extractor.extract(np.zeros(sampling_rate // 10, np.float32), sampling_rate)
        except (ImportError, AssertionError) as error:
            raise InputError(f"features.extractor = {extractor} does not work: {error}") from None

    def _read_padded_samples(self, cut: Cut, transform: SampleTransform | None) -> np.ndarray:
        """Return (N,) samples, padded with zeros to at least one analysis window of 25 ms."""
        samples = read_samples(cut, self.sampling_rate)
        samples = np.pad(samples, (0, max(0, self._window_samples - len(samples))))
        return samples if transform is None else transform(samples, cut.id)

    def compute_features(self, cut: Cut, transform: SampleTransform | None = None) -> np.ndarray:
        """Return (T, F) float32 features, with -inf in the silence that a scorer skips."""
        return self._normalize_speech(self.compute_filterbanks(cut, transform))

    def compute_batch_features(
        self, cuts: Sequence[Cut], device: torch.device, transform: SampleTransform | None = None
    ) -> list[np.ndarray]:
        """Return `compute_features` of each cut within rounding, with the filterbanks on `device`.

        Every cut must have audio. lhotse's `extract_batch` is not used, because it extends the last
        frames with the batch's padding, and not with a reflection of the utterance.
        """
        waveforms = [_normalize_peak(self._read_padded_samples(cut, transform)) for cut in cuts]
        reflected_waveforms = [
            torch.from_numpy(np.pad(samples, (0, self._window_samples), "symmetric"))
            for samples in waveforms
        ]
        layer = copy.deepcopy(self._extractor.extractor).to(device)
        batch = pad_sequence(reflected_waveforms, batch_first=True).to(device)
        shift = int(FRAME_SHIFT * self.sampling_rate)
        return [
            self._normalize_speech(filterbanks[: (len(samples) + shift // 2) // shift])
            for filterbanks, samples in zip(layer(batch).cpu().numpy(), waveforms, strict=True)
        ]

    def _normalize_speech(self, filterbanks: np.ndarray) -> np.ndarray:
        speech = detect_speech(filterbanks)
        features = np.full_like(filterbanks, -np.inf)
        if speech.mask.any():
            sections = np.split(filterbanks[speech.mask], speech.section_starts)
            features[speech.mask] = np.concatenate(
                [normalize_filterbanks(section, self.normalization) for section in sections]
            )
        return features

    def mask_silent_samples(self, cut: Cut, transform: SampleTransform | None = None) -> np.ndarray:
        """Return the cut's (N,) samples, with -inf in the silence that a scorer skips."""
        samples = self._read_padded_samples(cut, transform)
        speech_mask = detect_speech(self._extract_filterbanks(samples)).mask
        frame_indices = np.arange(len(samples)) // round(FRAME_SHIFT * self.sampling_rate)
        return np.where(speech_mask.take(frame_indices, mode="clip"), samples, -np.inf)

    def compute_filterbanks(self, cut: Cut, transform: SampleTransform | None = None) -> np.ndarray:
        """Return (T, F) float32 log-mel filterbanks, unnormalised and at an arbitrary gain.

        The features that a manifest refers to are used only if the cut has no audio, and
        `transform` does not apply to them.
        """
        if has_audio(cut) or not cut.has_features:
            return self._extract_filterbanks(self._read_padded_samples(cut, transform))
        self.check_stored_features(cut)
        return read_stored_features(cut)

    def _extract_filterbanks(self, samples: np.ndarray) -> np.ndarray:
        return self._extractor.extract(_normalize_peak(samples), self.sampling_rate)

    def check_stored_features(self, cut: Cut) -> None:
        """Raise InputError unless the cut's stored features have this extractor's configuration."""
        stored_features = get_speech_cut(cut).features
        if (
            stored_features.type not in _KALDI_FILTERBANK_TYPES
            or abs(stored_features.frame_shift - FRAME_SHIFT) > 1e-6
        ):
            raise InputError(
                f"utterance {cut.id} has neither audio nor Kaldi's filterbanks every 10 ms: its "
                f"stored features are {stored_features.type} with "
                f"frame_shift = {stored_features.frame_shift:g}"
            )
        if (
            stored_features.num_features != self.num_bins
            or stored_features.sampling_rate != self.sampling_rate
        ):
            raise InputError(
                f"utterance {cut.id} has no audio, and its stored features need "
                f"features.num_bins = {stored_features.num_features} and "
                f"features.sampling_rate = {stored_features.sampling_rate}, "
                f"not {self.num_bins} and {self.sampling_rate}"
            )


def _normalize_peak(samples: np.ndarray) -> np.ndarray:
    """Scale `samples` to a peak of 1, since the mel energies have an absolute floor."""
    return samples / (np.abs(samples).max() or 1)


def _make_lhotse_extractor(name: Extractor, sampling_rate: int, num_bins: int) -> Any:
    if name == "torchaudio":
        return lhotse.TorchaudioFbank(lhotse.TorchaudioFbankConfig(num_mel_bins=num_bins))
    if name == "kaldifeat":
        frame_options = KaldifeatFrameOptions(sampling_rate)
        mel_options = KaldifeatMelOptions(num_bins)
        return lhotse.KaldifeatFbank(lhotse.KaldifeatFbankConfig(frame_options, mel_options))
    return lhotse.Fbank(lhotse.FbankConfig(sampling_rate=sampling_rate, num_filters=num_bins))
