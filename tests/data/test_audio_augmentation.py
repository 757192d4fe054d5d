"""Augmentation of samples with noise, reverberation and gain."""

import pickle

import numpy as np
import pydantic
import pytest
import soundfile
import torch
from lhotse import Recording, RecordingSet

import fsa_train as ft
from fsa_train.corpus.reading import read_corpus
from fsa_train.corpus.split import CorpusSplit
from fsa_train.data.audio_augmentation import AudioAugmenter, add_reverberation
from fsa_train.data.batches import SpeechDataset
from fsa_train.data.features import FeatureExtractor
from fsa_train.data.settings import AugmentSettings

SAMPLING_RATE = 8000
SPEECH = np.random.default_rng(0).standard_normal(SAMPLING_RATE, np.float32)


class WaveformScorer(ft.Scorer):
    input_kind = "waveform"


def write_tone(path, frequency, seconds, sampling_rate=SAMPLING_RATE):
    times = np.arange(round(seconds * sampling_rate)) / sampling_rate
    soundfile.write(path, 0.5 * np.sin(2 * np.pi * frequency * times), sampling_rate)


def augment_copies(copy_count, **settings):
    augmenter = AudioAugmenter(AugmentSettings(**settings), SAMPLING_RATE)
    return np.stack([augmenter.augment_samples(SPEECH, str(index)) for index in range(copy_count)])


@pytest.mark.parametrize("uses_manifest", [False, True])
def test_noise_has_its_probability_snr_range_and_frequencies(tmp_path, uses_manifest, monkeypatch):
    monkeypatch.setattr("fsa_train.data.audio_augmentation._MAX_CACHED_SEGMENTS", 3)
    write_tone(tmp_path / "short.wav", 500, 0.1, sampling_rate=44100)
    write_tone(tmp_path / "long.wav", 2000, 66)
    path = tmp_path
    if uses_manifest:
        path = tmp_path / "noises.jsonl.gz"
        RecordingSet(list(map(Recording.from_file, tmp_path.glob("*.wav")))).to_file(path)
    copies = augment_copies(300, noise=path, noise_snr=[5, 15], noise_probability=0.3)
    assert copies.dtype == np.float32
    noises = (copies - SPEECH)[(copies != SPEECH).any(1)]
    assert len(noises) == pytest.approx(90, abs=25)
    snrs = 10 * np.log10(np.mean(SPEECH**2) / np.mean(noises**2, 1))
    assert (snrs.min(), snrs.max()) == pytest.approx((5, 15), abs=0.5)
    assert set(np.abs(np.fft.rfft(noises)).argmax(1)) == {500, 2000}


def test_reverberation_is_a_convolution_aligned_to_the_direct_path():
    response = np.array([0, 0.1, -1, 0.5, 0, 0.25], np.float32)
    expected = np.convolve(SPEECH, response)[2 : 2 + len(SPEECH)]
    expected *= SPEECH.std() / expected.std()
    np.testing.assert_allclose(add_reverberation(SPEECH, response), expected, atol=1e-4)
    assert not add_reverberation(np.zeros_like(SPEECH), response).any()


def test_reverberation_has_its_probability(tmp_path):
    soundfile.write(tmp_path / "room.wav", [0.5, 0, 0.25], SAMPLING_RATE)
    copies = augment_copies(200, impulse_responses=tmp_path, reverberation_probability=0.8)
    assert (copies != SPEECH).any(1).mean() == pytest.approx(0.8, abs=0.1)


def test_gain_covers_its_range_and_the_defaults_change_nothing():
    gains = 20 * np.log10(augment_copies(200, gain=6).std(1) / SPEECH.std())
    assert (gains.min(), gains.max()) == pytest.approx((-6, 6), abs=0.3)
    assert (augment_copies(5) == SPEECH).all()


@pytest.mark.parametrize("snrs", [[], [5], [20, 10], [1, 2, 3]])
def test_snr_range_must_be_an_ordered_pair(snrs):
    with pytest.raises(pydantic.ValidationError, match="minimum, maximum"):
        AugmentSettings(noise_snr=snrs)


def test_samples_get_the_effects_of_their_batchs_seed(corpus, tmp_path):
    split = CorpusSplit.from_cuts(read_corpus(corpus / "test"))
    write_tone(tmp_path / "noise.wav", 500, 1)
    settings = AugmentSettings(noise=tmp_path / "noise.wav", noise_probability=1)
    dataset = SpeechDataset(split, FeatureExtractor(16000, 23), WaveformScorer(), 100, settings)
    worker_dataset = pickle.loads(pickle.dumps(dataset))
    other_batch, batch = (dataset[[0, 1], seed] for seed in (1, 2))
    assert not torch.equal(batch.inputs, other_batch.inputs)
    assert torch.equal(batch.inputs, worker_dataset[[0, 1], 2].inputs)
    assert batch.augment_inputs is None
