"""SpecAugment on batches, compared with lhotse's on single utterances."""

import random

import pytest
import torch
from lhotse.dataset import SpecAugment
from meta_device import META, simulate_gpu
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.corpus.reading import read_corpus
from fsa_train.corpus.split import CorpusSplit
from fsa_train.data.augmentation import augment_features
from fsa_train.data.batches import SpeechDataset
from fsa_train.data.features import FeatureExtractor
from fsa_train.data.settings import AugmentSettings


def make_features(lengths, num_bins=12):
    lengths = torch.tensor(lengths)
    is_valid = torch.arange(lengths.max()) < lengths[:, None]
    return (3 + torch.randn(*is_valid.shape, num_bins)) * is_valid[..., None], lengths


@pytest.mark.parametrize("frequency_mask_bins", [8, 100])
def test_masks_hold_the_mean_and_leave_padding_and_input_unchanged(frequency_mask_bins):
    features, lengths = make_features([200, 75, 6, 1] * 10)
    original = features.clone()
    settings = AugmentSettings(frequency_mask_bins=frequency_mask_bins)
    augmented, new_lengths = augment_features(features, lengths, 0, settings)
    assert torch.equal(features, original)
    assert torch.equal(new_lengths, lengths)
    assert not torch.equal(augmented, features)
    for before, after, length in zip(features, augmented, lengths, strict=True):
        assert not after[length:].any()
        masked_values = after[after != before]
        assert_close(masked_values, before[:length].mean().expand_as(masked_values))


@pytest.mark.parametrize("length", [25, 70, 300])
def test_masks_have_the_distribution_of_lhotses(length):
    sample_count = 1500
    features, lengths = make_features([400] + [length] * sample_count)
    augmented, _ = augment_features(features, lengths, 0, AugmentSettings())
    utterances = features[1:, :length]
    random.seed(0)
    expected = SpecAugment(None, 2, 8, 1000, 10, 0.15)(utterances) != utterances
    actual = augmented[1:, :length] != utterances
    # The probability of each bin, the mean fraction of frames, and the fraction left unmasked.
    assert_close(actual.all(1).float().mean(0), expected.all(1).float().mean(0), atol=0.06, rtol=0)
    assert_close(actual.all(2).float().mean(), expected.all(2).float().mean(), atol=0.005, rtol=0)
    assert_close(
        actual.any((1, 2)).float().mean(), expected.any((1, 2)).float().mean(), atol=0.03, rtol=0
    )


def test_time_masks_stay_within_their_share():
    features, lengths = make_features(list(range(1, 400)))
    settings = AugmentSettings(frequency_masks=0, time_mask_share=0.2)
    augmented, _ = augment_features(features, lengths, 0, settings)
    assert ((augmented != features).any(2).sum(1) <= 0.2 * lengths).all()


def test_only_the_seed_determines_the_masks():
    features, lengths = make_features([90, 50])
    generator_state = torch.get_rng_state()
    first, repeated, other = (
        augment_features(features, lengths, seed, AugmentSettings())[0] for seed in (1, 1, 2)
    )
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_masking_makes_no_host_read_and_a_constant_number_of_operators():
    pytest.importorskip("triton")
    operator_counts = set()
    for lengths in ([90, 50], [900, 500] * 8):
        features, lengths = make_features(lengths)
        features = features.to(META)
        with simulate_gpu() as traffic:
            augment_features(features, lengths, 0, AugmentSettings())
        assert traffic.host_reads == traffic.blocking_copies == []
        operator_counts.add(traffic.operator_count)
    assert len(operator_counts) == 1


def test_the_scorer_receives_the_masks_of_the_requests_seed(corpus):
    split = CorpusSplit.from_cuts(read_corpus(corpus / "test"))
    settings = AugmentSettings()
    dataset = SpeechDataset(split, FeatureExtractor(16000, 23), ft.Scorer(), 100, settings)
    batch = dataset[[0, 1, 2], 7]
    output = batch.run_scorer(lambda inputs, lengths, _: (inputs, lengths), torch.device("cpu"))
    assert torch.equal(output.scores, augment_features(batch.inputs, batch.lengths, 7, settings)[0])
    assert not torch.equal(output.scores, batch.inputs)
