"""The on-disk store of cuts and features."""

from unittest import mock

import numpy as np
import pytest
import torch
from kaldi_directory import write_kaldi_directory
from tone_corpus import CUDA_DEVICE
from torch.testing import assert_close

from fsa_train.corpus.reading import read_corpus
from fsa_train.data.feature_store import FeatureStore
from fsa_train.data.features import FEATURES_VERSION, FeatureExtractor


def test_stored_features_equal_computed_features(tmp_path):
    cuts = read_corpus(write_kaldi_directory(tmp_path))
    extractor = FeatureExtractor(16000, 23)
    store = FeatureStore(tmp_path / "store")
    store.write_split(cuts, [1.0, 0.5], extractor, 0, "digest")
    split = store.read_split()
    assert [cut.id for cut in split] == ["a", "b", "c", "a_sp0.5", "b_sp0.5", "c_sp0.5"]
    for index, cut in enumerate(split):
        assert_close(split.features[index], extractor.compute_features(cut))
        assert split.features[index].shape == (round(100 * cut.duration), 23)
    assert [split.get_history_indices(index, 9) for index in range(6)] == [[], [0], [], [], [3], []]


def test_a_change_of_the_features_increases_their_version(corpus):
    cut = read_corpus(corpus / "test")[0].pad(duration=3)
    statistics = []
    for normalization in ("mean", "level"):
        features = FeatureExtractor(8000, 16, normalization=normalization).compute_features(cut)
        speech_values = features[np.isfinite(features)]
        statistics += [speech_values.size, np.abs(speech_values).mean()]
    assert statistics == pytest.approx(
        {1: [1600, 2.11209, 1600, 2.8122]}[FEATURES_VERSION], rel=1e-4
    )


@pytest.mark.parametrize("device_name", ["cpu", CUDA_DEVICE])
@pytest.mark.parametrize("sampling_rate", [16000, 22050])
def test_features_computed_in_batches_equal_those_of_single_cuts(
    corpus, tmp_path, monkeypatch, device_name, sampling_rate
):
    monkeypatch.setattr("fsa_train.data.extraction._MAX_BATCH_SECONDS", 1.6)
    cuts = read_corpus(corpus / "test")
    durations = [0.437, 0.35, 0.5, 0.01]
    cuts = [cut.truncate(duration=seconds) for cut, seconds in zip(cuts, durations, strict=False)]
    extractor = FeatureExtractor(sampling_rate, 23)
    compute_batch = mock.Mock(wraps=extractor.compute_batch_features)
    monkeypatch.setattr(extractor, "compute_batch_features", compute_batch)
    store = FeatureStore(tmp_path / "store")
    store.write_split(cuts, [1.0, 0.9], extractor, 0, "digest", device=torch.device(device_name))
    assert [len(call.args[0]) for call in compute_batch.call_args_list] == [3, 3, 2]
    split = store.read_split()
    assert np.isfinite(split.features[0][-1]).all()
    for index, cut in enumerate(split):
        assert_close(split.features[index], extractor.compute_features(cut), atol=2e-3, rtol=0)
