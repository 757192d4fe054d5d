"""Tests of frequency warping and time stretching, against the features of changed audio."""

import lhotse
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fsa_train.data.augmentation import augment_features, stretch_time, warp_frequencies
from fsa_train.data.settings import AugmentSettings


@pytest.mark.parametrize("sampling_rate", [8000, 16000])
@pytest.mark.parametrize("factor", [0.8, 1.2])
@pytest.mark.parametrize("pitch", [500, 2500])
def test_warping_moves_a_tone_to_the_bin_of_the_scaled_frequency(sampling_rate, factor, pitch):
    extractor = lhotse.Fbank(lhotse.FbankConfig(sampling_rate=sampling_rate, num_filters=40))

    def compute_tone_features(frequency):
        samples = np.sin(2 * np.pi * frequency * np.arange(800) / sampling_rate).astype(np.float32)
        return torch.from_numpy(extractor.extract(samples, sampling_rate))[None, 2:3]

    def compute_centroid(features):
        return float(features[0, 0].softmax(0) @ torch.arange(40.0))

    warped = warp_frequencies(compute_tone_features(pitch), torch.tensor([factor]), sampling_rate)
    expected_centroid = compute_centroid(compute_tone_features(pitch * factor))
    assert compute_centroid(warped) == pytest.approx(expected_centroid, abs=0.5)


@pytest.mark.parametrize("factor", [0.4, 1.0, 1.3])
def test_stretching_interpolates_each_utterance_without_its_padding(factor):
    lengths = torch.tensor([20, 7, 1])
    features = torch.randn(3, 20, 2).where((torch.arange(20) < lengths[:, None])[..., None], np.nan)
    stretched, new_lengths = stretch_time(features, lengths, factor)
    assert new_lengths.tolist() == [max(round(length * factor), 1) for length in lengths.tolist()]
    for old, length, new, new_length in zip(features, lengths, stretched, new_lengths, strict=True):
        positions = np.arange(int(new_length)) / factor
        expected = np.interp(positions, np.arange(int(length)), old[:length, 1].numpy())
        assert_close(new[:new_length, 1], torch.from_numpy(expected).float())
        assert not new[new_length:].any()


def test_seed_determines_the_stretch_which_stays_within_its_limits():
    settings = AugmentSettings(time_stretch=0.25, frequency_warp=0.1)
    features, lengths = torch.randn(1, 100, 8), torch.tensor([100])
    results = [augment_features(features, lengths, seed, settings) for seed in range(30)]
    new_lengths = [int(new_lengths) for _, new_lengths in results]
    assert 80 <= min(new_lengths) < 90 < 115 < max(new_lengths) <= 125
    assert_close(augment_features(features, lengths, 0, settings), results[0], atol=0, rtol=0)
