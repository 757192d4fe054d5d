"""Operations on a lattice respect the edits that a user makes to the columns of its `fsa`."""

import dataclasses
import math
import pickle

import pytest
import torch
from reference import INF, make_sentence_lattice
from torch.testing import assert_close

import fsa_train as ft


def subtract_by_assignment(fsa, name):
    setattr(fsa, name, getattr(fsa, name) - 1)


def subtract_inplace(fsa, name):
    getattr(fsa, name).sub_(1)


def subtract_through_data(fsa, name):
    getattr(fsa, name).data -= 1


def subtract_through_numpy(fsa, name):
    getattr(fsa, name).detach().numpy()[:] -= 1


@pytest.mark.parametrize(
    "edit",
    [subtract_by_assignment, subtract_inplace, subtract_through_data, subtract_through_numpy],
)
@pytest.mark.parametrize("name", ["scores", "acoustic_scores", "graph_scores"])
def test_every_operation_keeps_an_edit_of_the_scores(name, edit, tmp_path):
    def save_and_load(lattice, file_name):
        lattice.save(tmp_path / file_name)
        return ft.Lattice.load(tmp_path / file_name)

    # `scale` recomputes `scores` from its parts, so it reveals an edit that was not propagated.
    operations = [
        lambda lattice: lattice,
        lambda lattice: lattice.scale(1, 1),
        lambda lattice: lattice.add_scores(torch.zeros(lattice.num_arcs)),
        lambda lattice: lattice.prune(INF).scale(1, 1),
        lambda lattice: lattice.without([[7]]).scale(1, 1),
        lambda lattice: ft.Lattice.stack([lattice])[0].scale(1, 1),
        lambda lattice: pickle.loads(pickle.dumps(lattice)).scale(1, 1),
        lambda lattice: save_and_load(lattice, "a").scale(1, 1),
        lambda lattice: save_and_load(lattice, "a.lat"),
        lambda lattice: save_and_load(lattice, "a.slf"),
    ]
    expected_acoustic_score = -3 if name == "acoustic_scores" else 0
    for operation in operations:
        lattice = make_sentence_lattice(["a b", "a c"], [0.5, 0.25])
        # This also fills the caches before the edit.
        assert lattice.total_score().item() == pytest.approx(math.log(0.75))
        edit(lattice.fsa, name)
        result = operation(lattice)
        assert result.total_score().item() == pytest.approx(math.log(0.75) - 3)
        acoustic_score = result.expected(result.acoustic_scores).item()
        assert acoustic_score == pytest.approx(expected_acoustic_score)


def test_lm_scores_can_be_subtracted_manually():
    lang = ft.Lang.build(["ab b", "b"])
    scores = torch.randn(1, 6, lang.num_classes).requires_grad_()
    lattice = ft.intersect(lang.decoding_graph(), scores, [6])
    expected = lattice.add_scores(-lattice.lm_scores).total_score()
    replaced = dataclasses.replace(
        lattice, fsa=lattice.fsa.replace(scores=lattice.scores - lattice.lm_scores)
    )
    lattice.fsa.scores = lattice.fsa.scores - lattice.fsa.lm_scores
    lattice.fsa.lm_scores = torch.zeros(lattice.num_arcs)
    for result in (lattice.scale(1, 1), lattice.words(lang).scale(1, 1), replaced.scale(1, 1)):
        actual = result.total_score()
        assert_close(actual, expected)
        assert_close(
            torch.autograd.grad(actual, scores, retain_graph=True),
            torch.autograd.grad(expected, scores, retain_graph=True),
        )
    assert not lattice.scale(1, 2).lm_scores.any()


def test_gradients_reach_scores_that_become_a_leaf():
    lattice = make_sentence_lattice(["a b", "a c"], [0.5, 0.25])
    lattice.fsa.scores.requires_grad_()
    lattice.scale(1, 1).total_score().backward()
    assert_close(lattice.fsa.scores.grad, lattice.arc_posteriors())


def test_edit_of_the_states_invalidates_cached_tables():
    lattice = make_sentence_lattice(["a b"], [0.5]).add_scores([0.0, -1, 0])
    assert lattice.total_score().item() == pytest.approx(math.log(0.5) - 1)
    lattice.fsa.dst[0] = 2
    assert lattice.total_score().item() == pytest.approx(math.log(0.5))
    lattice.fsa.dst[0] = 0
    with pytest.raises(ft.InputError, match="dst must be greater"):
        lattice.total_score()
