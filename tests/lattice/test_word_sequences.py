"""Scoring, comparing and removing the word sequences of lattices, against plain enumerations."""

import random

import pytest
import torch
from reference import (
    INF,
    compute_levenshtein_distance,
    enumerate_word_paths,
    make_sentence_lattice,
)
from small_lattices import SEEDS, make_random_lattices, make_sausage_lattice
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.fsa.validation import validate_fsa
from fsa_train.lattice.host.word_sequences import count_word_errors, pack_sequences
from fsa_train.objectives.mce import mce
from fsa_train.objectives.orce import orce

REFERENCES = [[1, 2], [], [3, 3, 1, 2]]


def sum_enumerated_paths(lattice, words):
    """Return the differentiable log-sum of the paths of one lattice that have `words`."""
    paths = [arcs for other, _, arcs in enumerate_word_paths(lattice) if list(other) == words]
    return torch.stack([lattice.scores[list(arcs)].sum() for arcs in paths]).logsumexp(0)


def assert_same_values_and_gradients(actual, expected, scores):
    assert_close(actual, expected)
    grad_output = torch.randn_like(expected)
    actual_gradient, expected_gradient = (
        torch.autograd.grad(values, scores, grad_output, retain_graph=True)
        for values in (actual, expected)
    )
    assert_close(actual_gradient, expected_gradient)


def test_word_errors_match_levenshtein_distance():
    rng = random.Random(0)

    def make_sequence():
        return rng.choices(range(1, rng.choice([2, 3, 9])), k=rng.choice([0, 1, 2, 3, 5, 8, 30]))

    hypotheses = [[make_sequence() for _ in range(rng.randrange(9))] for _ in range(200)]
    references = [[make_sequence()] for _ in hypotheses]
    expected = [
        compute_levenshtein_distance(reference, hypothesis)
        for row, (reference,) in zip(hypotheses, references, strict=True)
        for hypothesis in row
    ]
    actual = count_word_errors(pack_sequences(hypotheses), pack_sequences(references))
    assert actual.tolist() == expected


@SEEDS
def test_score_nbest_matches_enumeration(seed):
    lattices, scores = make_random_lattices(seed)
    result = lattices.score_nbest(REFERENCES, 12)
    expected_scores = []
    for index, hypotheses in enumerate(lattices.nbest(12)):
        padding_count = result.mask.shape[1] - len(hypotheses)
        errors = [compute_levenshtein_distance(REFERENCES[index], h.words) for h in hypotheses]
        assert result.errors[index].tolist() == errors + [0] * padding_count
        assert result.mask[index].tolist() == [True] * len(hypotheses) + [False] * padding_count
        expected_scores += [sum_enumerated_paths(lattices[index], h.words) for h in hypotheses]
    assert (result.scores[~result.mask] == -INF).all()
    actual_scores = result.scores[result.mask]
    assert_same_values_and_gradients(actual_scores, torch.stack(expected_scores), scores)


@SEEDS
def test_score_samples_describes_the_paths_of_sample(seed):
    lattices, scores = make_random_lattices(seed)
    result = lattices.score_samples(REFERENCES, 7, torch.Generator().manual_seed(seed))
    samples = lattices.sample(7, torch.Generator().manual_seed(seed))
    assert result.errors[result.mask].tolist() == [
        compute_levenshtein_distance(reference, path.words)
        for reference, paths in zip(REFERENCES, samples, strict=True)
        for path in paths
    ]
    expected_scores = torch.stack([path.score for paths in samples for path in paths])
    assert_same_values_and_gradients(result.scores[result.mask], expected_scores, scores)


@pytest.mark.parametrize("method", ["score_nbest", "score_samples"])
def test_transcripts_can_be_strings_and_an_empty_lattice_is_padding(method):
    lattice = make_sentence_lattice(["a b"], [1])
    lattices = ft.Lattice.stack([lattice.without(["a b"]), lattice])
    result = getattr(lattices, method)(["a", "A unknown b c"], 1)
    assert [column.tolist() for column in result] == [[[-INF], [0]], [[0], [2]], [[False], [True]]]
    assert getattr(lattices[0], method)(["a"], 5).mask.tolist() == [[False]]
    with pytest.raises(ft.InputError, match="n must be at least 1"):
        getattr(lattices, method)(["a", "b"], 0)


def make_batch(lattice, reference_lattice, words):
    """Return a batch with these lattices of one class, and with acoustic scores of 0."""
    lengths = reference_lattice.lengths.long()
    scores = torch.zeros(len(words), int(lengths.max()), 1, dtype=torch.float64)
    batch = ft.Batch(scores, lengths, words, lattice.ids, None, {}, None)
    vars(batch).update(lattice=lattice, reference_lattice=reference_lattice)
    return batch


@pytest.mark.parametrize(
    "objective", [orce, lambda batch: orce(batch, samples=3), mce], ids=["orce", "sampled", "mce"]
)
def test_an_empty_lattice_has_no_loss_and_leaves_the_others_alone(objective):
    lattice = make_sentence_lattice(["a b", "a c", "d"], [0.5, 0.3, 0.2])
    offsets = torch.zeros(2, lattice.num_arcs, dtype=torch.float64, requires_grad=True)
    first, second = map(lattice.add_scores, offsets)

    def compute_losses(*lattices):
        torch.manual_seed(1)
        stacked = ft.Lattice.stack(lattices)
        return objective(make_batch(stacked, stacked.prune(0), [[1, 2]] * len(lattices)))

    actual = compute_losses(first, second.add_scores(torch.full((lattice.num_arcs,), -INF)))
    expected = torch.nn.functional.pad(compute_losses(first), (0, 1))
    assert expected[0] > 0
    assert_same_values_and_gradients(actual, expected, offsets)


@pytest.mark.parametrize("reference", [[1], [2], [3], [4]])
def test_mce_has_nbest_competitors_wherever_the_reference_ranks(reference):
    probabilities = {1: 0.4, 2: 0.3, 3: 0.2, 4: 0.1}
    lattice = make_sentence_lattice(["a", "b", "c", "d"], probabilities.values())
    batch = make_batch(lattice, make_sentence_lattice(["a"], [0.5]), [reference])
    del probabilities[reference[0]]
    mean_probability = sum(list(probabilities.values())[:2]) / 2
    expected = mean_probability / (mean_probability + 0.5)
    assert mce(batch, nbest=2).item() == pytest.approx(expected)


@SEEDS
def test_without_keeps_exactly_the_other_paths(seed):
    lattices, _ = make_random_lattices(seed)
    lattices.fsa.arc_index = torch.arange(lattices.num_arcs)

    def list_paths(lattice):
        arc_indices = lattice.arc_index.tolist()
        paths = enumerate_word_paths(lattice)
        return sorted((words, [arc_indices[arc] for arc in arcs]) for words, _, arcs in paths)

    path_lists = list(map(list_paths, lattices))
    rng = random.Random(seed)
    for _ in range(8):
        transcripts = [rng.choice([(3,) * 9, *dict(paths)]) for paths in path_lists]
        remainders = lattices.without(transcripts)
        validate_fsa(remainders.fsa)
        assert remainders.num_arcs == remainders.prune(INF).num_arcs
        for remainder, paths, transcript in zip(remainders, path_lists, transcripts, strict=True):
            assert list_paths(remainder) == [path for path in paths if path[0] != transcript]


def test_without_does_not_split_a_lattice_that_lacks_the_transcript():
    lattice = make_sausage_lattice([1, 2, 3, 4, 5], 9)
    assert lattice.without([[1, 2, 7, 4, 5]]).num_arcs == lattice.num_arcs


def test_without_keeps_a_nan_score_visible():
    lattice = make_sentence_lattice(["a b"], [1])
    undefined = lattice.add_scores(torch.where(lattice.aux_labels == 2, torch.nan, 0))
    for transcript in ("a b", "a"):
        assert undefined.without([transcript]).total_score().isnan().all()


def test_sequence_scores_of_a_composition_many_times_larger_than_the_lattice():
    rng = random.Random(0)
    lattice = make_sausage_lattice([1] * 40, 63)  # The two words have the same hash bit.
    sequences = [rng.choices([1, 63], k=40) for _ in range(300)]
    (scores,) = lattice.sequence_scores([sequences])
    assert scores.tolist() == [-40 - words.count(63) for words in sequences]


def test_mbr_selects_the_first_hypothesis_of_minimum_risk():
    rng = random.Random(0)
    for _ in range(30):
        sentences = set()
        while len(sentences) < 16:  # With 16 equal posteriors, the risks are exact, and often tie.
            sentences.add(" ".join(rng.choices("abc", k=rng.randint(1, 4))))
        lattice = make_sentence_lattice(sorted(sentences), [1] * 16)
        lattices = ft.Lattice.stack([make_sentence_lattice(["d"], [1]), lattice])
        _, candidates = lattices.nbest(16)
        risks = [
            sum(compute_levenshtein_distance(candidate.words, other.words) for other in candidates)
            for candidate in candidates
        ]
        expected = candidates[risks.index(min(risks))]
        assert lattices.mbr(16)[1].arcs.tolist() == expected.arcs.tolist()
