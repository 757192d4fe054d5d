"""The monophone GMM, and the runs that depend on it, on the corpus of tones."""

import numpy as np
import pytest
import torch
from tone_corpus import run_command

import fsa_train as ft
from fsa_train.corpus.reading import get_transcript, read_corpus
from fsa_train.corpus.split import CorpusSplit
from fsa_train.data.features import FeatureExtractor
from fsa_train.train.monophone_gmm import align_training_data

pytestmark = pytest.mark.slow


def test_alignments_find_the_tones_whatever_the_seed(corpus):
    split = CorpusSplit.from_cuts(list(read_corpus(corpus / "train")))
    results = []

    def align(lang):
        alignments = list(align_training_data(split, FeatureExtractor(8000, 16), lang))
        results.append(np.concatenate([alignment.classes for alignment in alignments]))
        assert len(alignments) == len(split) - 1  # One utterance has too few frames.
        for word_ids, classes, _ in alignments:
            # Word i is a tone from frame 25 i + 5 to frame 25 i + 20.
            units = lang.units.get_symbols(lang.class_units[classes[12::25]])
            assert units == [word[0].upper() for word in lang.words.get_symbols(word_ids)]
        return alignments

    for seed in (1, 2):
        rng_state = torch.manual_seed(seed).get_state()
        ft.Lang.build(map(get_transcript, split), corpus / "lexicon", aligner=align)
        assert torch.equal(torch.get_rng_state(), rng_state)
    assert np.array_equal(*results)


def test_a_run_with_trees_and_a_generated_pronunciation_recognizes_the_tones(corpus, tmp_path):
    (tmp_path / "lexicon").write_text("low L\nmid M\nhighs H\nhhiigg H\n")
    settings = ["lang.topology=chain", "lang.biphone_classes=12"]
    flags = [f"--set={setting}" for setting in settings]
    flags += ["--lexicon", tmp_path / "lexicon", "--out", tmp_path / "out"]
    assert run_command("run", corpus / "recipe.toml", *flags) == 0
    assert (tmp_path / "out/lang/generated_lexicon.txt").read_text() == "high H\n"
    lang = ft.Lang.load(tmp_path / "out/lang")
    assert lang.has_trees
    assert lang.silence_probability != 0.5
    assert "H#" in lang.unit_lm.label_symbols
    assert (tmp_path / "out/hyp.txt").read_text() == (tmp_path / "out/ref.txt").read_text()


def test_a_gmm_with_trees_needs_only_one_epoch(corpus, tmp_path):
    flags = ["--scorer", "gmm", "--objective", "ml", "--num-epochs", 1, "--out", tmp_path]
    assert run_command("run", corpus / "recipe.toml", *flags, "--set=lang.biphone_classes=18") == 0
    assert (tmp_path / "hyp.txt").read_text() == (tmp_path / "ref.txt").read_text()
    weights = ft.Recognizer.load(tmp_path).scorer.weights
    assert (weights > 0).sum(1).min() > 1  # One epoch from a flat start splits no Gaussian.
