"""Tests of `SequenceLoss`: its arguments, its handling of short utterances, and ML and MMI."""

import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.objectives.ml import ml
from fsa_train.objectives.mmi import mmi

LEXICON = {"x": [["A"], ["A", "B"]], "y": ["B C", "C"], "aa": "A A"}


@pytest.fixture
def lang():
    return ft.Lang.build(["x y", "aa x"], LEXICON)


def test_ml_and_mmi_match_a_three_frame_example():
    """The expected values were computed by enumerating all 27 paths."""
    # Row 0 is for the start state, and row c + 1 is for the state after class c.
    transitions = [[0.5, 0.25, 0.25], [0.5, 0.3, 0.2], [0.2, 0.5, 0.3], [0.3, 0.2, 0.5]]
    arcs = [
        (state, label + 1, label, math.log(probability))
        for state, row in enumerate(transitions)
        for label, probability in enumerate(row)
    ]
    arcs += [(state, 4, -1, 0) for state in (1, 2, 3)]
    denominator = ft.Fsa.from_arcs(*zip(*arcs, strict=True))
    logits = torch.tensor([[[0, -1, -2], [-1, 0, -0.5], [-2, -0.5, 0]]], requires_grad=True)
    numerator = ft.Fsa.from_arcs(
        [0, 1, 1, 2, 3, 4],
        [1, 2, 3, 4, 4, 5],
        [0, 0, 1, 1, 1, -1],
        torch.tensor([0.5, 0.5, 0.3, 0.3, 0.5, 1]).log(),
    )
    batch = SimpleNamespace(
        numerator=numerator, denominator=denominator, scores=0.5 * logits, lengths=torch.tensor([3])
    )
    assert (ml(batch).item(), mmi(batch).item()) == pytest.approx((2.366190, 1.488908), abs=1e-6)
    mmi(batch).backward()
    expected = [
        [0.178108, -0.115827, -0.062281],
        [0.050111, 0.087232, -0.137343],
        [-0.082684, 0.305298, -0.222614],
    ]
    assert_close(-logits.grad[0], torch.tensor(expected), rtol=0, atol=1e-6)


@pytest.mark.parametrize("topology", ["ctc", "chain", "hmm"])
def test_mmi_is_not_negative_if_two_pronunciations_have_the_same_units(topology):
    lang = ft.Lang.build(["x y"], LEXICON, topology=topology)
    suffixes = {"ctc": [""], "chain": ["_1"], "hmm": ["_1", "_2", "_3"]}[topology]
    classes = [lang.classes.id(unit + suffix) for unit in "ABC" for suffix in suffixes]
    scores = 40.0 * torch.nn.functional.one_hot(torch.tensor([classes]), lang.num_classes)
    lengths = [len(classes)]
    denominator_score = ft.total_score(lang.denominator, scores, lengths)
    numerator_score = ft.total_score(lang.numerator(["x y"]), scores, lengths)
    # If the numerator counted the sequence twice, its score would be higher by ln 2.
    assert_close(denominator_score, numerator_score, rtol=0, atol=1e-4)
    assert 0 <= ft.SequenceLoss(lang, "mmi")(scores, lengths, ["x y"]) < 1e-4


@pytest.mark.parametrize("objective", ["ml", "mmi"])
def test_the_gradient_matches_finite_differences(lang, objective):
    scores = torch.randn(3, 5, lang.num_classes, dtype=torch.float64, requires_grad=True)
    loss = ft.SequenceLoss(lang, objective)
    assert torch.autograd.gradcheck(
        lambda log_probs: loss(log_probs, [4, 1, 5], ["x y", "aa", ""]), scores
    )


@pytest.mark.parametrize(("topology", "min_frames"), [("ctc", 5), ("chain", 3), ("hmm", 9)])
def test_an_utterance_that_is_too_short_is_skipped(topology, min_frames, caplog):
    loss = ft.SequenceLoss(ft.Lang.build(["aa x"], LEXICON, topology=topology))
    scores = torch.randn(3, 9, loss.lang.num_classes, requires_grad=True)
    losses = loss(
        scores, [min_frames, min_frames - 1, 9], ["aa x"] * 3, ids=["fits", "short", "long"]
    )
    losses.sum().backward()
    assert loss.skipped == ["short"]
    message = f"short: it has {min_frames - 1} frames, and its transcript needs {min_frames}"
    assert message in caplog.text
    assert losses[1] == 0
    assert not scores.grad[1].any()
    assert losses.isfinite().all()
    assert_close(losses[::2], loss(scores[::2], [min_frames, 9], ["aa x"] * 2))
    assert loss.skipped == []


def test_backward_works_if_all_utterances_are_skipped(lang):
    loss = ft.SequenceLoss(lang)
    scores = torch.full((2, 2, lang.num_classes), math.nan, requires_grad=True)
    losses = loss(scores, [2, 0], ["aa", ""])
    losses.sum().backward()
    assert losses.tolist() == [0, 0]
    assert loss.skipped == [0, 1]
    assert not scores.grad.any()


def test_a_weighted_sum_passes_options_and_extras_and_registers_parameters(lang):
    class LearnedOffset(torch.nn.Module):
        def __init__(self, initial_offset=0.0):
            super().__init__()
            self.offset = torch.nn.Parameter(torch.tensor(initial_offset))

        def forward(self, batch):
            return self.offset * batch.extras["weights"]

    def score_alignment(batch, scale=1.0):
        assert batch.ids == ["1"]
        assert batch.words == [lang.word_ids("x y")]
        return scale * batch.scores.gather(2, batch.alignment[..., None]).sum((1, 2))

    scores = torch.randn(2, 4, lang.num_classes)
    lengths = [1, 4]  # The first utterance is too short.
    texts = ["aa", "x y"]
    weights = {"mmi": 2, score_alignment: 0.5, LearnedOffset: 1}
    loss = ft.SequenceLoss(lang, weights, scale=3.0, initial_offset=10.0)
    labels = ft.best_path(lang.numerator(["x y"]), scores[1:], [4])[0].labels
    mmi_loss = ft.SequenceLoss(lang)(scores, lengths, texts)[1]
    expected = 2 * mmi_loss + 0.5 * 3 * scores[1, range(4), labels].sum() + 10 * 7
    assert_close(loss(scores, lengths, texts, weights=torch.tensor([5.0, 7.0]))[1], expected)
    assert [parameter.item() for parameter in loss.parameters()] == [10]


def test_invalid_arguments_raise_input_errors(lang, tmp_path):
    scores = torch.zeros(1, 4, lang.num_classes)
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text("def mean(batch, scale=1):\n    return batch.scores.mean()\n")
    with pytest.raises(ft.InputError, match="did you mean 'mmi'"):
        ft.SequenceLoss(lang, "MMI")
    with pytest.raises(ft.InputError, match="did you mean 'scale'"):
        ft.SequenceLoss(lang, f"{plugin_path}:mean", scal=2)
    with pytest.raises(ft.InputError, match="did you mean 'mean'"):
        ft.SequenceLoss(lang, f"{plugin_path}:men")
    with pytest.raises(ft.InputError, match="one loss per utterance"):
        ft.SequenceLoss(lang, f"{plugin_path}:mean")(scores, [4], ["x"])
    loss = ft.SequenceLoss(lang)
    with pytest.raises(ft.InputError, match="3 columns, but the Lang has 4"):
        loss(scores[..., :3], [4], ["x"])
    with pytest.raises(ft.InputError, match="list of 1 transcripts"):
        loss(scores, [4], "x")
    with pytest.raises(ft.InputError, match="expected 1 ids, one per utterance, not 2"):
        loss(scores, [4], ["x"], ids=["u1", "u2"])
    with pytest.raises(ft.InputError, match="transcript u7: the word 'z'"):
        loss(scores, [4], ["z"], ids=["u7"])


def test_the_loss_layer_loads_neither_lhotse_nor_the_trainer():
    code = "import sys, fsa_train; fsa_train.SequenceLoss; print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "fsa_train.objectives.loss" in module_names
    assert not {"lhotse", "fsa_train.train", "triton"} & set(module_names)


def test_a_compiled_step_gives_the_eager_loss_and_gradient():
    lang = ft.Lang.build(["ab b", "a"])
    loss = ft.SequenceLoss(lang)

    def run_step(logits, lengths, texts):
        return loss(logits.log_softmax(-1), lengths, texts).sum()

    compiled_step = torch.compile(run_step, backend="aot_eager")
    for frame_count, texts in ((9, ["ab", "a"]), (12, ["ba b", "b"]), (7, ["a"])):
        logits = torch.randn(len(texts), frame_count, lang.num_classes, requires_grad=True)
        lengths = torch.full((len(texts),), frame_count)
        actual = compiled_step(logits, lengths, texts)
        expected = run_step(logits, lengths, texts)
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))
