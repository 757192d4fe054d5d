"""Tests of `compile_transcripts`, whose result `SequenceLoss` accepts in place of transcripts."""

import functools
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fsa_train as ft

TEXTS = ["ab b", "a", "ba"]  # The Lang lacks the last word.
LENGTHS = [6, 0, 4]


@pytest.fixture
def lang():
    return ft.Lang.build(TEXTS[:2])


def compute_loss_and_gradient(loss, scores, transcripts):
    losses = loss(scores, LENGTHS, transcripts)
    return losses, torch.autograd.grad(losses.sum(), scores)


def test_compiled_transcripts_give_the_results_of_texts(lang, device):
    loss = ft.SequenceLoss(lang, {"mmi": 1, "ce": 0.5}).to(device)
    scores = torch.randn(3, 6, lang.num_classes, device=device, requires_grad=True)
    compiled = pickle.loads(pickle.dumps(ft.compile_transcripts(lang, TEXTS, for_gpu=True)))
    for lengths in (LENGTHS, [6, 2, 4]):
        assert_close(loss(scores, lengths, compiled), loss(scores, lengths, TEXTS), rtol=0, atol=0)


@pytest.mark.slow
def test_a_data_loader_worker_compiles_transcripts_after_the_lang_was_used(lang):
    loss = ft.SequenceLoss(lang)
    scores = torch.randn(3, 6, lang.num_classes, requires_grad=True)
    expected = compute_loss_and_gradient(loss, scores, TEXTS)
    collate = functools.partial(ft.compile_transcripts, lang, for_gpu=True)
    (compiled,) = DataLoader(TEXTS, batch_size=3, collate_fn=collate, num_workers=1)
    assert_close(compute_loss_and_gradient(loss, scores, compiled), expected, rtol=0, atol=0)


def test_an_edit_of_the_compiled_numerator_changes_the_loss(lang):
    loss = ft.SequenceLoss(lang, "ml")
    scores = torch.randn(1, 6, lang.num_classes)
    compiled = ft.compile_transcripts(lang, TEXTS[:1], for_gpu=True)
    original_loss = loss(scores, [6], compiled)
    compiled.numerator.scores.data -= 1
    assert_close(loss(scores, [6], compiled), original_loss + 7)  # A path has 7 arcs.


def test_an_objective_receives_the_symbols_of_new_words(lang):
    def check_symbols(batch):
        assert batch.numerator.word_symbols[batch.words[2][0]].lower() == "ba"
        return batch.scores.sum((1, 2))

    compiled = pickle.loads(pickle.dumps(ft.compile_transcripts(lang, TEXTS)))
    assert compiled.numerator.word_symbols is None
    ft.SequenceLoss(lang, check_symbols)(torch.zeros(3, 6, lang.num_classes), [6] * 3, compiled)


def test_invalid_arguments_are_rejected(lang):
    loss = ft.SequenceLoss(lang)
    scores = torch.zeros(1, 6, lang.num_classes)
    with pytest.raises(ft.InputError, match="not one string"):
        ft.compile_transcripts(lang, "ab")
    with pytest.raises(ft.InputError, match="expected 3 ids, one per transcript, not 1"):
        ft.compile_transcripts(lang, TEXTS, ["first"])
    with pytest.raises(ft.InputError, match="1 transcripts, one per utterance, not 3"):
        loss(scores, [6], ft.compile_transcripts(lang, TEXTS))
    with pytest.raises(ft.InputError, match="compiled by a Lang with"):
        loss(scores, [6], ft.compile_transcripts(ft.Lang.build(["abc"]), ["abc"]))
