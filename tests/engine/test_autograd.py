"""Tests of second derivatives, `torch.compile`, and the invalidation of cached graph copies."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.engine.inputs import PreparedGraphs, copy_to_device
from fsa_train.objectives.mmi import mmi

TEXTS = ["ab b", "a"]
SECOND_DEVICE = torch.device("cpu", 0)  # It is not equal to "cpu", so graphs are copied to it.


@pytest.fixture(scope="module")
def lang():
    return ft.Lang.build(TEXTS)


@pytest.mark.parametrize("objective", ["ml", "mmi", "smbr", "lattice-mmi", "lattice-smbr", "mpe"])
def test_second_derivative_of_a_loss_raises_an_error(lang, objective):
    logits = torch.randn(2, 9, lang.num_classes, requires_grad=True)
    loss = ft.SequenceLoss(lang, objective)(logits.log_softmax(-1), [9, 7], TEXTS).sum()
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
    assert_close(gradient, torch.autograd.grad(loss, logits, retain_graph=True)[0])
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum(), logits)


def test_second_derivative_of_an_sru_raises_an_error():
    inputs = torch.randn(1, 4, 6, requires_grad=True)
    outputs = ft.SruLayer(6, 6)(inputs, [4])
    (gradient,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum(), inputs)


def test_swapping_numerator_and_denominator_negates_the_mmi_loss_and_gradient(lang):
    scores = torch.randn(1, 9, lang.num_classes, requires_grad=True)
    numerator = lang.numerator(["a"])
    swapped_lang = ft.Lang.build(TEXTS)
    swapped_lang.denominator = numerator
    batch = ft.Batch(scores, torch.tensor([9]), [[1]], ["0"], lang, {}, numerator)
    swapped_batch = dataclasses.replace(batch, lang=swapped_lang, numerator=lang.denominator)
    assert mmi(batch).item() > 1
    actual = mmi(swapped_batch)
    expected = -mmi(batch)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, scores), torch.autograd.grad(expected, scores))


def test_copy_on_another_device_is_reused_until_the_graph_changes(lang):
    graph = ft.Fsa.from_str(lang.denominator.to_str())
    prepared_copy = PreparedGraphs.from_arguments(copy_to_device(graph, SECOND_DEVICE))
    assert prepared_copy is not PreparedGraphs.from_arguments(graph)
    assert PreparedGraphs.from_arguments(copy_to_device(graph, SECOND_DEVICE)) is prepared_copy
    graph.scores.data -= 1
    assert torch.equal(copy_to_device(graph, SECOND_DEVICE).scores, graph.scores)


def subtract_through_data(graph):
    graph.scores.data -= 1


def subtract_through_numpy(graph):
    graph.scores.numpy()[:] -= 1


def assign_scores(graph):
    graph.scores = torch.full((graph.arc_offsets[-1],), -1.0)


@pytest.mark.parametrize("edit", [subtract_through_data, subtract_through_numpy, assign_scores])
def test_an_edit_of_a_lazy_copy_changes_its_total_score(edit):
    original = ft.Fsa.from_str("0 0 0 0\n0 1 -1 0\n1")
    graph = copy_to_device(original, SECOND_DEVICE)
    scores = torch.zeros(1, 3, 1)
    assert ft.total_score(graph, scores, [3]).item() == 0
    assert graph.has_deferred_arcs
    edit(graph)
    assert ft.total_score(graph, scores, [3]).item() == pytest.approx(-4)
    assert ft.total_score(original, scores, [3]).item() == 0


@pytest.mark.parametrize(
    "convert", [ft.Fsa.stack, copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))]
)
def test_a_lazy_copy_has_the_arcs_and_attributes_of_the_original(lang, convert):
    original = lang.numerator(TEXTS)
    converted = convert(copy_to_device(original, SECOND_DEVICE))
    assert type(converted) is ft.Fsa
    assert [graph.to_str() for graph in converted] == [graph.to_str() for graph in original]
    assert converted.word_symbols.to_str() == original.word_symbols.to_str()


def test_indexing_prepared_graphs_gives_a_plain_fsa(lang):
    numerators = lang.numerator(TEXTS)
    graph = PreparedGraphs.from_arguments(numerators)[1]
    assert type(graph) is ft.Fsa
    assert torch.equal(graph.labels, numerators[1].labels)


def test_write_through_data_is_detected_in_a_graph_of_over_a_million_arcs():
    labels = torch.cat([torch.zeros(1_100_000, dtype=torch.int32), torch.tensor([-1])])
    graph = ft.Fsa.from_arcs(-labels, 1 - labels, labels)
    original_total = ft.total_score(graph, torch.zeros(1, 1, 1), [1])
    graph.scores.data -= 1
    assert_close(ft.total_score(graph, torch.zeros(1, 1, 1), [1]), original_total - 2)


def test_compiled_step_with_graphs_lattices_and_an_sru_matches_eager_mode(lang):
    layer = ft.SruLayer(4, lang.num_classes)
    graph = lang.decoding_graph()

    def compute_loss(inputs, lengths, texts):
        scores = layer(inputs, lengths).log_softmax(-1)
        lattice = ft.intersect(graph, scores, lengths).prune(6).scale(acoustic=0.5)
        numerator_score = ft.total_score(lang.numerator(texts), scores, lengths)
        blank_count = lattice.expected(lattice.labels == lang.blank)
        return (lattice.total_score() - numerator_score + blank_count).sum()

    compute_compiled_loss = torch.compile(compute_loss, backend="aot_eager")
    for frame_count, texts in ((9, TEXTS), (12, TEXTS[::-1]), (8, ["b", "a b"])):
        inputs = torch.randn(2, frame_count, 4)
        lengths = torch.tensor([frame_count, 7])
        actual = compute_compiled_loss(inputs, lengths, texts)
        expected = compute_loss(inputs, lengths, texts)
        assert_close(actual, expected)
        assert_close(
            torch.autograd.grad(actual, layer.gates), torch.autograd.grad(expected, layer.gates)
        )


def test_new_denominator_scores_reach_the_copy_on_another_device():
    lang = ft.Lang.build(TEXTS)
    original_scores = lang.get_denominator(SECOND_DEVICE).scores
    lang.denominator.scores = lang.denominator.scores - 1
    assert_close(lang.get_denominator(SECOND_DEVICE).scores, original_scores - 1)
