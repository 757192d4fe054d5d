"""Operations on lattices, compared with an enumeration of their paths."""

import itertools
import math
import random
from collections import Counter, defaultdict

import pytest
import torch
from reference import (
    INF,
    compute_levenshtein_distance,
    compute_log_sum,
    enumerate_word_paths,
    make_sentence_lattice,
)
from small_lattices import SEEDS, WORD_TABLE, make_random_lattices, make_sausage_lattice
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.fsa.validation import validate_fsa
from fsa_train.lattice.host import word_distance

SAUSAGE_POSTERIOR = 1 / (1 + math.exp(-1))  # of each best word of `make_sausage_lattice`


def group_scores_by_words(lattice):
    """Return the scores of the paths that have each tuple of word ids."""
    path_scores = defaultdict(list)
    for words, score, _ in enumerate_word_paths(lattice):
        path_scores[words].append(score)
    return path_scores


def compute_expected_errors(words, posteriors):
    """Return the mean edit distance from `words` to the word sequences with these posteriors."""
    return sum(
        posterior * compute_levenshtein_distance(words, other_words)
        for other_words, posterior in posteriors.items()
    )


@SEEDS
def test_nbest_has_each_word_sequence_once_with_its_best_score(seed):
    lattices, scores = make_random_lattices(seed)
    for count in (1, 4, 10000):
        for lattice, hypotheses in zip(lattices, lattices.nbest(count), strict=True):
            best_scores = {
                words: max(path_scores)
                for words, path_scores in group_scores_by_words(lattice).items()
            }
            actual = [hypothesis.score.item() for hypothesis in hypotheses]
            assert actual == pytest.approx(sorted(best_scores.values(), reverse=True)[:count])
            # `pop` fails if a word sequence is repeated.
            expected = [best_scores.pop(tuple(hypothesis.words)) for hypothesis in hypotheses]
            assert actual == pytest.approx(expected)
    best_path = lattices.best_path()[0]
    assert best_path.text == " ".join(WORD_TABLE[word] for word in lattices.nbest(1)[0][0].words)
    (gradient,) = torch.autograd.grad(best_path.score, scores)
    assert gradient[0].argmax(1).tolist()[: len(best_path.labels)] == best_path.labels


@SEEDS
def test_sequence_scores_without_and_union_match_enumeration(seed):
    lattices, _ = make_random_lattices(seed)
    enumerations = [group_scores_by_words(lattice) for lattice in lattices]
    absent_sequence = [3] * 20
    sequences = [[*map(list, enumeration), absent_sequence] for enumeration in enumerations]
    for actual, enumeration in zip(lattices.sequence_scores(sequences), enumerations, strict=True):
        expected = [*map(compute_log_sum, enumeration.values()), -INF]
        assert actual.tolist() == pytest.approx(expected)
    remainders = lattices.without([lattice_sequences[0] for lattice_sequences in sequences])
    for remainder, enumeration in zip(remainders, enumerations, strict=True):
        assert sorted(group_scores_by_words(remainder)) == sorted(list(enumeration)[1:])
    union = remainders.union(lattices)
    validate_fsa(union.fsa)
    assert_close(union.total_score(), remainders.total_score().logaddexp(lattices.total_score()))


def test_samples_follow_the_posterior_distribution():
    lattices, _ = make_random_lattices(0)
    lattice = lattices[1]
    sample_count = 4000
    path_counts = Counter(tuple(path.arcs.tolist()) for path in lattice.sample(sample_count)[0])
    total_score = lattice.total_score().item()
    for _, score, arcs in enumerate_word_paths(lattice):
        posterior = math.exp(score - total_score)
        assert path_counts[arcs] / sample_count == pytest.approx(posterior, abs=0.03)
    first, second = (lattice.sample(9, torch.Generator().manual_seed(1))[0] for _ in range(2))
    assert [path.labels for path in first] == [path.labels for path in second]


@SEEDS
def test_prune_keeps_the_arcs_of_paths_within_the_beam(seed):
    lattices, _ = make_random_lattices(seed)
    lattices.fsa.arc_index = torch.arange(lattices.num_arcs)
    for beam in (0, 2):
        for original, pruned in zip(lattices, lattices.prune(beam), strict=True):
            paths = enumerate_word_paths(original)
            cutoff = max(score for _, score, _ in paths) - beam - 1e-9
            expected_arcs = {arc for _, score, arcs in paths if score >= cutoff for arc in arcs}
            assert pruned.arc_index.tolist() == original.arc_index[sorted(expected_arcs)].tolist()
            validate_fsa(pruned.fsa)


def test_scale_weights_each_part_and_subtracts_word_penalties():
    lattices, _ = make_random_lattices(1)
    lattice = lattices[0]
    scaled = lattice.scale(acoustic=0.5, graph=2, word_penalty=3)
    arc_scores = 0.5 * lattice.acoustic_scores + 2 * lattice.graph_scores
    for (words, _, arcs), (_, actual, _) in zip(
        enumerate_word_paths(lattice), enumerate_word_paths(scaled), strict=True
    ):
        assert actual == pytest.approx(arc_scores[list(arcs)].sum().item() - 3 * len(words))


def test_scale_of_zero_keeps_impossible_arcs_impossible():
    lattice = make_sentence_lattice(["a", "b"], [0.5, 0.5])
    masked = lattice.add_scores(torch.where(lattice.aux_labels == 1, -INF, 0))
    assert masked.scale(0, 0).total_score().tolist() == [0]


@SEEDS
def test_oracle_minimises_word_errors(seed):
    rng = random.Random(seed)
    lattices, _ = make_random_lattices(seed)
    for length in (0, 1, 3, 8):
        references = [rng.choices(["A", "b", "c", "other"], k=length) for _ in range(3)]
        transcripts = [" ".join(reference) for reference in references]
        expected = [
            min(
                compute_levenshtein_distance(
                    WORD_TABLE.get_symbols(words), transcript.lower().split()
                )
                for words in group_scores_by_words(lattice)
            )
            for lattice, transcript in zip(lattices, transcripts, strict=True)
        ]
        assert lattices.oracle_errors(transcripts).tolist() == expected
        for lattice, path in zip(lattices, lattices.oracle(references), strict=True):
            path_scores = group_scores_by_words(lattice)[tuple(path.words)]
            assert any(path.score.item() == pytest.approx(score) for score in path_scores)


def test_consensus_finds_a_word_sequence_that_is_on_no_path():
    lattice = make_sentence_lattice(["a b c", "a d x", "a d y"], [0.4, 0.35, 0.25])
    assert lattice.best_path()[0].text == "a b c"
    assert lattice.mbr()[0].text == "a d x"
    (network,) = lattice.consensus()
    assert network.text == "a d c"
    assert network.risk == pytest.approx(1, abs=1e-4)
    assert network.confidences == pytest.approx([1, 0.6, 0.4])
    second_bin = [
        (choice.word, round(choice.posterior, 6), choice.start, choice.end)
        for choice in network.bins[1]
    ]
    assert second_bin == [(4, 0.6, 1, 2), (2, 0.4, 1, 2)]
    assert lattice.confusion_networks()[0].confidences == pytest.approx([1, 0.4, 0.4])
    assert lattice.oracle_errors(["a d c z"]).tolist() == [2]
    assert lattice.density().tolist() == [3]


@SEEDS
def test_consensus_risk_bounds_the_expected_errors(seed):
    lattices, _ = make_random_lattices(seed)
    for lattice, consensus, best_path_network, mbr_hypothesis in zip(
        lattices,
        lattices.consensus(),
        lattices.confusion_networks(),
        lattices.mbr(9999),
        strict=True,
    ):
        total_score = lattice.total_score().item()
        posteriors = {
            words: math.exp(compute_log_sum(path_scores) - total_score)
            for words, path_scores in group_scores_by_words(lattice).items()
        }
        exact_risk = compute_expected_errors(consensus.words, posteriors)
        assert exact_risk - 1e-9 <= consensus.risk <= best_path_network.risk + 1e-4
        min_risk = min(compute_expected_errors(words, posteriors) for words in posteriors)
        assert compute_expected_errors(mbr_hypothesis.words, posteriors) == pytest.approx(min_risk)
        for choices in consensus.bins:
            assert sum(choice.posterior for choice in choices) == pytest.approx(1, abs=1e-4)


def test_confusion_networks_compare_by_value():
    first = make_sentence_lattice(["a b", "a c"], [0.6, 0.4])
    second = make_sentence_lattice(["a b", "a c"], [0.7, 0.3])
    assert first.consensus() == first.consensus() != second.consensus()


def test_oracle_and_consensus_of_a_sequence_longer_than_the_band():
    rng = random.Random(0)
    words = [rng.randint(1, 50) for _ in range(3 * word_distance.BAND_WIDTH)]
    lattice = make_sausage_lattice(words, 99)
    reference = words[:100] + [77] * 60 + words[100:900] + words[980:]
    assert lattice.oracle_errors([reference]).tolist() == [140]
    (network,) = lattice.consensus()
    assert network.words == words
    assert network.confidences == pytest.approx([SAUSAGE_POSTERIOR] * len(words), abs=1e-3)


@SEEDS
def test_narrow_band_is_widened_until_the_oracle_is_exact(seed, monkeypatch):
    monkeypatch.setattr(word_distance, "BAND_WIDTH", 2)
    rng = random.Random(seed)
    lattices, _ = make_random_lattices(seed)
    for length in (2, 5, 14):
        references = [rng.choices([1, 2, 3, 7], k=length) for _ in range(3)]
        expected = [
            min(
                compute_levenshtein_distance(words, reference)
                for words in group_scores_by_words(lattice)
            )
            for lattice, reference in zip(lattices, references, strict=True)
        ]
        assert lattices.oracle_errors(references).tolist() == expected
        hypotheses = [ft.Hypothesis(torch.zeros(()), [], reference) for reference in references]
        networks = lattices.confusion_networks(hypotheses)
        for network, min_errors in zip(networks, expected, strict=True):
            assert network.risk >= min_errors - 1e-9


def test_run_of_deletions_longer_than_the_band():
    words = list(range(1, 2 * word_distance.BAND_WIDTH + 1))
    lattice = make_sausage_lattice(words, 9999)
    reference = words[:99] + [7777] * 700 + words[99:]
    assert lattice.oracle_errors([reference]).tolist() == [700]
    (network,) = lattice.confusion_networks([ft.Hypothesis(torch.zeros(()), [], reference)])
    assert network.confidences[-500:] == pytest.approx([SAUSAGE_POSTERIOR] * 500, abs=0.01)


def test_operations_on_a_lattice_with_no_path():
    lattice = make_sentence_lattice(["a"], [1]).without(["a"])
    assert lattice.total_score().tolist() == [-INF]
    assert lattice.nbest(2) == lattice.sample(2) == [[]]
    for (path,) in (lattice.best_path(), lattice.oracle(["a"]), lattice.mbr()):
        assert (path.score.item(), path.words) == (-INF, [])
    assert lattice.expected([]).tolist() == [0]
    assert lattice.consensus()[0].words == []


def test_edit_distance_matches_levenshtein_distance():
    sequences = [
        list(words) for length in range(4) for words in itertools.product([1, 2], repeat=length)
    ]
    pairs = list(itertools.product(sequences, repeat=2))
    expected = [compute_levenshtein_distance(*pair) for pair in pairs]
    assert ft.edit_distance(*zip(*pairs, strict=True)).tolist() == expected
    hypotheses = ["a B", ["b"], *make_sentence_lattice(["c"], [1]).best_path()]
    assert ft.edit_distance(hypotheses, ["A b"]).tolist() == [0, 1, 2]
    with pytest.raises(ft.InputError, match="words with word ids"):
        ft.edit_distance([[1]], ["a"])


def test_posteriors_are_exact_when_the_path_count_overflows_float64():
    scores = 0.1 * torch.randn(2, 2000, 3, dtype=torch.float64)
    graph = ft.Fsa.from_arcs([0] * 4, [0, 0, 0, 1], [0, 1, 2, -1])
    lattice = ft.intersect(graph, scores.requires_grad_(), [2000, 2000], 99, 99)
    assert_close(lattice.total_score(), scores.logsumexp(2).sum(1))
    expected = lattice.gather(scores.softmax(2)).masked_fill(lattice.labels < 0, 1)
    for is_differentiable in (True, False):
        with torch.set_grad_enabled(is_differentiable):
            actual = lattice.arc_posteriors()
        assert_close(actual, expected)
