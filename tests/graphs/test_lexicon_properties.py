"""Tests of the graphs of random lexicons against their definitions as sets of sequences.

The lexicons have shared prefixes, homophones, words with many variants, and words of one phone.
"""

import itertools
import math
import random

import pytest
import torch
from reference import list_arcs

import fsa_train as ft

PHONES = "ABC"


def make_lexicon(rng):
    """Return a dict from each word to a dict from its pronunciations to their probabilities."""
    stems = [rng.choices(PHONES, k=rng.randint(3, 7)) for _ in range(2)]
    lexicon = {"short": {rng.choice(PHONES): 1.0}}
    for index in range(rng.randint(1, 4)):
        variants = (
            rng.choice(stems)[: rng.choice([1, 3, 7])] + rng.choices(PHONES, k=rng.randint(0, 2))
            for _ in range(rng.choice([1, 2, 2, 3, 8]))
        )
        lexicon[f"word{index}"] = {" ".join(phones): rng.uniform(0.1, 1) for phones in variants}
    return lexicon | {"homophone": lexicon["word0"]}


def enumerate_pronunciations(lexicon, words, silence_probability):
    """Yield each phone sequence of `words` with its pronunciation and silence log-probability."""
    silences = {"": 1 - silence_probability}
    if silence_probability:
        silences["SIL"] = silence_probability
    alternatives = [silences.items()]
    for word in words:
        alternatives += [lexicon[word].items(), silences.items()]
    for segments in itertools.product(*alternatives):
        phones = tuple(phone for text, _ in segments for phone in text.split())
        yield phones, sum(math.log(probability) for _, probability in segments)


def enumerate_paths(lang, fsa):
    """Return the (phones, words, score) of each path of an acyclic graph, without self-loops.

    Under CTC a path takes a blank only between equal phones, so each has one alignment.
    """
    outgoing_arcs = {}
    words_by_arc = fsa.get_arc_words().tolist()
    for (src, dst, label, score), words in zip(list_arcs(fsa), words_by_arc, strict=True):
        if src != dst:
            outgoing_arcs.setdefault(src, []).append((dst, label, score, words))
    paths = []
    pending = [(0, (), (), 0.0, False)]
    while pending:
        state, phones, words, total, after_blank = pending.pop()
        for dst, label, score, arc_words in outgoing_arcs.get(state, []):
            next_words = (*words, *(lang.words[word] for word in arc_words))
            name = lang.classes[label] if label >= 0 else None
            if name == "<blk>":
                pending.append((dst, phones, next_words, total + score, True))
            elif after_blank and name != phones[-1]:
                continue
            elif name is None:
                paths.append((phones, next_words, total + score))
            else:
                phone = () if name.endswith(("_2", "_3")) else (name.removesuffix("_1"),)
                pending.append((dst, phones + phone, next_words, total + score, False))
    if lang.topology == "chain":  # A phone has a path with its second class and one without.
        unique_paths = {
            (phones, words, round(score, 4)): (phones, words, score)
            for phones, words, score in paths
        }
        return list(unique_paths.values())
    return paths


def score_phones(lang, phones):
    """Return the log-probability of a phone sequence under the unit n-gram."""
    arcs = {(src, label): (dst, score) for src, dst, label, score in list_arcs(lang.unit_lm)}
    state = 0
    total = 0.0
    for label in (*map(lang.units.id, phones), -1):
        state, score = arcs[state, label]
        total += score
    return total


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("topology", ["ctc", "chain", "hmm"])
def test_a_numerator_has_each_pronunciation_once(topology, seed):
    rng = random.Random(seed)
    lexicon = make_lexicon(rng)
    silence_probability = rng.choice([0, 0.3])
    sentences = [rng.choices(list(lexicon), k=size) for size in (1, 2, 1)]
    lang = ft.Lang.build(
        sentences, lexicon, topology=topology, silence_probability=silence_probability
    )
    cases = list(zip(sentences, lang.numerator(sentences), strict=True))
    # Each word is also compiled alone, since a batch's other words leave spare array capacity.
    cases += [([word], lang.numerator([word])) for word in lexicon]
    for words, numerator in cases:
        expected = dict(enumerate_pronunciations(lexicon, words, silence_probability))
        actual = enumerate_paths(lang, numerator)
        assert sorted(phones for phones, _, _ in actual) == sorted(expected)
        assert {path_words for _, path_words, _ in actual} == {tuple(words)}
        for phones, _, score in actual[:5]:
            assert score == pytest.approx(score_phones(lang, phones), abs=1e-3)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("topology", ["ctc", "hmm"])
def test_a_decoding_graph_has_each_word_sequence_with_each_pronunciation(topology, seed):
    rng = random.Random(seed)
    lexicon = make_lexicon(rng)
    silence_probability = rng.choice([0, 0.3])
    lang = ft.Lang.build(
        list(lexicon), lexicon, topology=topology, silence_probability=silence_probability
    )
    first_word_scores = {word: -rng.random() for word in lexicon}
    second_word_scores = {word: -rng.random() for word in rng.sample(list(lexicon), 2)}
    arcs = [
        (state, state + 1, lang.words.id(word), score)
        for state, scores in enumerate((first_word_scores, second_word_scores))
        for word, score in scores.items()
    ]
    word_graph = ft.Fsa.from_arcs(*zip(*arcs, (2, 3, -1, 0.0), strict=True))
    expected = sorted(
        (phones, words, score + first_word_scores[words[0]] + second_word_scores[words[1]])
        for words in itertools.product(first_word_scores, second_word_scores)
        for phones, score in enumerate_pronunciations(lexicon, words, silence_probability)
    )
    actual = sorted(enumerate_paths(lang, lang.decoding_graph(word_graph)))
    assert [path[:2] for path in actual] == [path[:2] for path in expected]
    assert [path[2] for path in actual] == pytest.approx([path[2] for path in expected], abs=1e-4)


def test_two_pronunciations_with_a_shared_prefix_both_have_a_finite_score():
    lang = ft.Lang.build(["again"], {"again": ["AH G EH N", "AH G EY N"]})
    scores = torch.full((2, 4, lang.num_classes), -torch.inf)
    for index, phones in enumerate(("AH G EH N", "AH G EY N")):
        scores[index, range(4), [lang.classes.id(phone) for phone in phones.split()]] = 0
    assert ft.total_score(lang.numerator(["again"]), scores, [4, 4]).isfinite().all()


def test_mpe_runs_on_words_with_a_shared_prefix():
    lang = ft.Lang.build(["walked", "walking", "walks"])
    scores = torch.randn(1, 12, lang.num_classes).log_softmax(-1)
    assert 0 < ft.SequenceLoss(lang, "mpe")(scores, [12], ["walks"]).item() < 12


@pytest.mark.parametrize("outline", [False, True])
@pytest.mark.parametrize("topology", ["ctc", "chain", "hmm"])
def test_a_path_with_two_segmentations_into_the_same_words_counts_once(topology, outline):
    lexicon = {"x": ["A A", "A A B"], "y": ["B C C", "C C"], "z": "B A"}
    lang = ft.Lang.build(["x y", "z"], lexicon, topology=topology)
    graph = lang.decoding_graph()
    scores = torch.randn(2, 16, lang.num_classes)
    lattice = ft.intersect(graph, scores, [16, 15], math.inf, math.inf)
    actual = lattice.words(lang, outline=outline).total_score()
    expected = ft.total_score(graph, scores, [16, 15])
    assert actual.tolist() == pytest.approx(expected.tolist(), abs=2e-3)
