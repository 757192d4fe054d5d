"""Tests of each objective on small examples with known values, and on edge cases."""

import dataclasses
import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from reference import INF, enumerate_paths, make_sentence_lattice
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.objectives.registry import OBJECTIVES

LEXICON = {"a": [["X"], ["Y", "X"]], "b": "X Y", "c": "Y"}
# (T, C) minus the gradients of the losses with respect to the logits of the three-frame batch.
MMI_GRADIENT = [
    [0.178108, -0.115827, -0.062281],
    [0.050111, 0.087232, -0.137343],
    [-0.082684, 0.305298, -0.222614],
]
SMBR_GRADIENT = [
    [0.110088, -0.054728, -0.05536],
    [-0.040345, 0.144123, -0.103778],
    [-0.043738, 0.148027, -0.104289],
]


def make_graph(arcs):
    """Return the Fsa of (src, dst, label, probability) tuples."""
    src, dst, labels, probabilities = zip(*arcs, strict=True)
    return ft.Fsa.from_arcs(src, dst, labels, tuple(map(math.log, probabilities)))


def make_three_frame_batch():
    """Return a batch of one utterance, and its logits, of which its scores are half.

    Class 0 is silence, and classes 1 and 2 belong to one phone. The lattices are not pruned.
    """
    logits = torch.tensor([[[0, -1, -2], [-1, 0, -0.5], [-2, -0.5, 0]]]).double().requires_grad_()
    # Row 0 is for the start state, and row c + 1 is for the state after class c.
    transitions = [[0.5, 0.25, 0.25], [0.5, 0.3, 0.2], [0.2, 0.5, 0.3], [0.3, 0.2, 0.5]]
    arcs = [
        (state, label + 1, label, probability)
        for state, row in enumerate(transitions)
        for label, probability in enumerate(row)
    ]
    denominator = make_graph(arcs + [(state, 4, -1, 1) for state in (1, 2, 3)])
    # These are the denominator's paths with the classes 0 0 1 and 0 1 1.
    numerator_arcs = [(0, 1, 0, 0.5), (1, 2, 0, 0.5), (1, 3, 1, 0.3), (2, 4, 1, 0.3)]
    numerator = make_graph([*numerator_arcs, (3, 4, 1, 0.5), (4, 5, -1, 1)])
    lang = SimpleNamespace(
        class_units=np.array([1, 2, 2]),
        silence=1,
        num_classes=3,
        get_denominator=lambda _: denominator,
    )
    batch = ft.Batch(0.5 * logits, torch.tensor([3]), [[]], ["u"], lang, {}, numerator)
    for name, graph in (("lattice", denominator), ("reference_lattice", numerator)):
        vars(batch)[name] = ft.intersect(graph, batch.scores, [3], INF, INF)
    return batch, logits


def assert_negative_gradient(loss, logits, expected):
    (gradient,) = torch.autograd.grad(-loss, logits)
    assert_close(gradient[0], torch.tensor(expected, dtype=torch.float64), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("names", "options", "expected_loss", "expected_gradient"),
    [
        ("ml", {}, 2.366190, None),
        ("mmi lattice-mmi", {}, 1.488908, MMI_GRADIENT),
        ("boosted-mmi lattice-mmi", {"boost": 0.1}, 1.571497, None),
        ("boosted-mmi lattice-mmi", {"boost": 0.1, "silence": "always"}, 1.525687, None),
        ("boosted-mmi lattice-mmi", {"boost": 0.1, "by": "classes"}, 1.644801, None),
        ("smbr lattice-smbr", {}, 3 - 1.481184, SMBR_GRADIENT),
        ("smbr lattice-smbr", {"silence": "never"}, 3 - 0.837400, None),
        ("mpfe", {}, 3 - 2.201098, None),
        ("mpfe", {"silence": "never"}, 3 - 1.557314, None),
        ("lattice-smbr", {"by": "units"}, 3 - 2.201098, None),
    ],
)
def test_frame_level_objectives_match_known_values(
    names, options, expected_loss, expected_gradient
):
    for name in names.split():
        batch, logits = make_three_frame_batch()
        loss = OBJECTIVES[name](batch, **options)
        assert loss.item() == pytest.approx(expected_loss, abs=1e-6)
        if expected_gradient:
            assert_negative_gradient(loss, logits, expected_gradient)


def test_cross_entropy_and_its_priors_match_known_values():
    batch, logits = make_three_frame_batch()
    targets = batch.frame_accuracy("classes", "plain", soft=True)
    assert targets[0, 1].tolist() == pytest.approx([0.377541, 0.622459, 0], abs=1e-6)
    # The targets come from the scaled scores, and the loss from the unscaled logits.
    unscaled_batch = dataclasses.replace(batch, scores=logits)
    object.__setattr__(unscaled_batch, "frame_accuracy", lambda *_: targets)
    cross_entropy = OBJECTIVES["ce"](soft=True)
    cross_entropy.prepare(batch.lang)
    assert cross_entropy(unscaled_batch).item() == pytest.approx(2.520373, abs=1e-6)
    priors = cross_entropy.log_priors.exp().tolist()
    assert priors == pytest.approx([2.377541 / 6, 2.622459 / 6, 1 / 6])


def test_frame_rejection_removes_the_gradient_of_a_frame():
    batch, logits = make_three_frame_batch()
    # The posterior of the last frame's aligned class is 0.39.
    loss = OBJECTIVES["lattice-mmi"](batch, frame_rejection=0.42)
    assert loss.item() == pytest.approx(1.488908, abs=1e-6)
    assert_negative_gradient(loss, logits, [*MMI_GRADIENT[:2], [0, 0, 0]])


def make_phone_lattice(*paths):
    """Return a lattice of (posterior, phones, end frames) paths over the phones a to d."""
    graphs = []
    for posterior, phones, end_frames in paths:
        graph = ft.linear([1 + "abcd".index(phone) for phone in phones])
        graph.start = [0, *end_frames]
        graph.end = [*end_frames, end_frames[-1]]
        graph.scores = torch.tensor([math.log(posterior)] + [0] * len(phones)).double()
        graphs.append(graph)
    fsa = ft.Fsa.stack([ft.union(graphs)])
    fsa.scores.requires_grad_()
    return ft.Lattice(fsa, ["u"], [False], level="phones")


@pytest.mark.parametrize("seed", range(5))
def test_accuracies_match_a_comparison_of_all_pairs_of_arcs(seed):
    rng = random.Random(seed)
    silence = 4

    def sample_path():
        end_frames = sorted(rng.choices(range(30), k=rng.randint(1, 8)))  # Some arcs are empty.
        return 0.2, rng.choices("abcd", k=len(end_frames)), end_frames

    def sample_lattices():
        return ft.Lattice.stack(
            make_phone_lattice(*(sample_path() for _ in range(5))) for _ in range(3)
        )

    def list_segments(lattice):
        columns = lattice.owners, lattice.labels, lattice.start, lattice.end
        return list(zip(*(column.tolist() for column in columns), strict=True))

    hypotheses = sample_lattices()
    references = sample_lattices()

    def compute_accuracy(utterance, label, start, end):
        if label in (-1, silence):
            return 0
        candidates = []
        for other_utterance, other_label, other_start, other_end in list_segments(references):
            if other_utterance == utterance:
                overlap = max(min(end, other_end) - max(start, other_start), 0)
                weight = 2 if label == other_label else 1
                candidates.append(weight * overlap / max(other_end - other_start, 1) - 1)
        return max(candidates)

    expected = [compute_accuracy(*segment) for segment in list_segments(hypotheses)]
    assert hypotheses.accuracies(references, silence).tolist() == pytest.approx(expected)


def test_expected_accuracy_matches_known_values():
    reference = (0.4, "abc", [4, 8, 12])
    lattice = make_phone_lattice(
        reference, (0.3, "abbd", [3, 6, 9, 12]), (0.2, "ac", [6, 12]), (0.1, "abc", [2, 10, 12])
    )
    accuracies = lattice.accuracies(make_phone_lattice(reference))
    path_accuracies = sorted(
        accuracies[list(path[:-1])].tolist() for path in enumerate_paths(lattice.fsa, 9)
    )
    assert path_accuracies == [[0, 1, 0], [0.5, 0, 0, -0.25], [1, 1], [1, 1, 1]]
    mean_accuracy = lattice.expected(accuracies)
    assert mean_accuracy.item() == pytest.approx(1.775)
    (gradient,) = torch.autograd.grad(mean_accuracy, lattice.scores)
    assert gradient[:4].tolist() == pytest.approx([0.49, -0.4575, 0.045, -0.0775])


def make_three_sentence_batch():
    """Return a batch whose reference is the second of three paths, and (3,) their score offsets."""
    lattice = make_sentence_lattice(["a b c", "a d x", "a d y"], [0.4, 0.35, 0.25])
    score_offsets = torch.zeros(3).double().requires_grad_()
    lattice = lattice.add_scores(torch.cat([score_offsets, torch.zeros(lattice.num_arcs - 3)]))
    reference = lattice.without(["a b c"]).without(["a d y"])
    scores = torch.zeros(1, 3, 1).double()
    batch = ft.Batch(scores, torch.tensor([3]), [[1, 4, 5]], ["u"], None, {}, None)
    vars(batch).update(lattice=lattice, reference_lattice=reference)
    return batch, score_offsets


@pytest.mark.parametrize(
    ("name", "options", "expected_loss", "expected_gradient"),
    [
        ("orce", {}, 1.05, [0.38, -0.3675, -0.0125]),
        ("orce-zero-one", {}, 0.65, [0.14, -0.2275, 0.0875]),
        ("mce", {}, 0.481481, [0.153635, -0.249657, 0.096022]),
        ("mce", {"eta": 2, "slope": 0.5}, 0.493980, None),
    ],
)
def test_sentence_level_objectives_match_known_values(
    name, options, expected_loss, expected_gradient
):
    batch, score_offsets = make_three_sentence_batch()
    loss = OBJECTIVES[name](batch, **options)
    assert loss.item() == pytest.approx(expected_loss, abs=1e-6)
    if expected_gradient:
        (gradient,) = torch.autograd.grad(loss, score_offsets)
        assert gradient.tolist() == pytest.approx(expected_gradient, abs=1e-6)


def test_the_sampled_gradient_is_unbiased():
    batch, score_offsets = make_three_sentence_batch()
    (paths,) = batch.lattice.nbest(3)
    mean_loss = 0
    for samples in itertools.product(paths, repeat=3):
        scores = torch.stack([path.score for path in samples])[None]
        errors = ft.edit_distance(samples, batch.words)[None]
        result = scores, errors, torch.ones(1, 3, dtype=torch.bool)
        vars(batch)["lattice"] = SimpleNamespace(score_samples=lambda *_, result=result: result)
        probability = math.exp(sum(path.score.item() for path in samples))
        mean_loss = mean_loss + probability * OBJECTIVES["orce"](batch, samples=3)
    assert mean_loss.item() == pytest.approx(1.05)
    (gradient,) = torch.autograd.grad(mean_loss, score_offsets)
    assert gradient.tolist() == pytest.approx([0.38, -0.3675, -0.0125])


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("topology", ["ctc", "hmm"])
def test_edge_cases_have_finite_losses_and_gradients(name, topology):
    lang = ft.Lang.build(["a b", "c a a"], LEXICON, topology=topology)
    # The utterances have: an empty transcript and NaN padding, a reference far outside the beam,
    # no competitor, too few frames, and no frames.
    texts = ["", "b b", "c", "a b c a b", ""]
    scores = 40 * torch.randn(5, 14, lang.num_classes)
    scores[0, 9:] = torch.nan
    scores[2] = torch.where(torch.from_numpy(lang.class_units == lang.units.id("Y")), 0, -999)
    loss = ft.SequenceLoss(lang, name, search_beam=1, output_beam=0.5, max_active=2)
    losses = loss(scores.requires_grad_(), [9, 14, 3, 4, 0], texts)
    losses.sum().backward()
    assert losses.isfinite().all()
    assert scores.grad.isfinite().all()
    assert loss.skipped == [3, 4]


def test_the_lattice_contains_the_reference_exactly_once():
    lang = ft.Lang.build(["a b", "c a a"], LEXICON)
    scores = 3 * torch.randn(6, 20, 3)

    def compute_score_difference(batch):
        sequence_scores = batch.lattice.sequence_scores([[words] for words in batch.words])
        return torch.cat(sequence_scores) - batch.reference_lattice.total_score()

    loss = ft.SequenceLoss(lang, compute_score_difference, search_beam=5)
    differences = loss(scores, [20] * 6, ["a b", "c", "a a a"] * 2)
    assert_close(differences, torch.zeros(6), rtol=0, atol=1e-4)
