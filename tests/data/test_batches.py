"""The grouping of utterances into batches, and the inputs that a batch contains."""

import numpy as np
import torch
from kaldi_directory import write_kaldi_directory
from lhotse.testing.dummies import dummy_cut

import fsa_train as ft
from fsa_train.corpus.reading import read_corpus
from fsa_train.corpus.split import CorpusSplit
from fsa_train.data.batches import SpeechDataset
from fsa_train.data.features import FeatureExtractor


class WaveformScorer(ft.Scorer):
    input_kind = "waveform"
    history = 2


def test_a_batch_has_the_input_kind_and_history_that_the_scorer_declares(tmp_path):
    split = CorpusSplit.from_cuts(read_corpus(write_kaldi_directory(tmp_path)))
    extractor = FeatureExtractor(16000, 23)
    (batch,) = SpeechDataset(split, extractor, WaveformScorer(), 100).load_longest_first()
    assert batch.ids == ["b", "c", "a"]
    assert batch.lengths.tolist() == [12000, 12000, 8000]
    assert batch.context.lengths.tolist() == [[0, 8000], [0, 0], [0, 0]]
    assert torch.equal(batch.context.inputs[0, 1], batch.inputs[2, :8000])

    # An utterance that is not selected is still available as history.
    subset = split.select_utterances([False, True, False])
    (subset_batch,) = SpeechDataset(subset, extractor, WaveformScorer(), 100).load_longest_first()
    assert torch.equal(subset_batch.context.inputs[0], batch.context.inputs[0])


def test_an_epoch_contains_each_utterance_once_at_any_corpus_size():
    rng = np.random.default_rng(0)
    extractor = FeatureExtractor(16000, 23)
    for cut_count in range(1, 150, 2):
        cuts = [dummy_cut(index, duration=rng.uniform(0.5, 12)) for index in range(cut_count)]
        split = CorpusSplit.from_cuts(cuts)
        dataset = SpeechDataset(split, extractor, ft.Scorer(), max_duration=10)
        groups = [group for group, _ in dataset.make_epoch_requests([cut_count])]
        assert sorted(index for group in groups for index in group) == list(range(cut_count))
        assert all(len(group) == 1 or split.durations[group].sum() <= 10 for group in groups)
    assert dataset.make_epoch_requests([1]) == dataset.make_epoch_requests([1])
    assert dataset.make_epoch_requests([1]) != dataset.make_epoch_requests([2])
