"""Rescoring, compared with an enumeration of the distinct word sequences and alignments."""

import math
import random
from collections import defaultdict

import pytest
import torch
from reference import (
    INF,
    compute_log_sum,
    enumerate_word_paths,
    make_random_graph,
    make_sentence_lattice,
)
from torch.testing import assert_close

import fsa_train as ft

TRANSCRIPTS = ["a b", "b a c", "a a", "c b a", "b b a"]
# The lexicon has a shared prefix, homophones, and two pronunciations with the same last phone.
LEXICON = {"a": {"X": 0.25, "Y X": 0.75}, "b": "X Y", "c": "X"}
ARPA = """\\data\\
ngram 1=5
ngram 2=4
ngram 3=1
\\1-grams:
-99 <s> -0.3
-0.7 </s>
-0.5 A -0.2
-0.6 B -0.4
-2 <unk>
\\2-grams:
-1.5 <s> A -0.1
-1.9 A B -0.25
-0.1 B A
-0.2 B </s>
\\3-grams:
-0.05 <s> A B
\\end\\
"""


@pytest.fixture
def lm_path(tmp_path):
    (tmp_path / "lm").write_text(ARPA)
    return tmp_path / "lm"


def compute_arpa_score(words):
    """Return the natural logarithm of the probability that `ARPA` gives the sentence `words`."""
    log_probabilities = {}
    backoff_weights = {}
    for line in ARPA.lower().splitlines():
        if line.startswith("-"):
            log_probability, *fields = line.split()
            backoff_weight = fields.pop() if fields[-1].startswith("-") else 0
            log_probabilities[tuple(fields)] = float(log_probability)
            backoff_weights[tuple(fields)] = float(backoff_weight)

    def score_ngram(ngram):
        if ngram in log_probabilities:
            return log_probabilities[ngram]
        return backoff_weights.get(ngram[:-1], 0) + score_ngram(ngram[1:])

    known_words = (word if (word,) in log_probabilities else "<unk>" for word in words)
    sentence = ("<s>", *known_words, "</s>")
    trigrams = (sentence[max(0, index - 2) : index + 1] for index in range(1, len(sentence)))
    return math.log(10) * sum(map(score_ngram, trigrams))


def group_duplicate_paths(lattice):
    """Return the scores, without the LM's, of the paths that have each (words, classes)."""
    if "classes" in lattice.attributes:
        arc_classes = lattice.classes.tolist()
    else:
        arc_classes = [[label] for label in lattice.labels.tolist()]
    lm_scores = lattice.attributes.get("lm_scores", lattice.graph_scores).tolist()
    groups = defaultdict(list)
    for words, score, arcs in enumerate_word_paths(lattice):
        symbols = tuple(lattice.word_symbols[word] for word in words)
        classes = tuple(label for arc in arcs for label in arc_classes[arc])
        groups[symbols, classes].append(score - sum(lm_scores[arc] for arc in arcs))
    return groups


def compute_expected_scores(lattice, lm_scale=1):
    """Return each word sequence's rescored log-sum, with each of its alignments counted once."""
    alignment_scores = defaultdict(list)
    for (words, _), path_scores in group_duplicate_paths(lattice).items():
        alignment_scores[words].append(max(path_scores) + lm_scale * compute_arpa_score(words))
    return {words: compute_log_sum(scores) for words, scores in alignment_scores.items()}


def assert_sequence_scores(lattice, expected):
    """Assert that `expected` has the log-sum of the paths of each word sequence of `lattice`."""
    path_scores = defaultdict(list)
    for words, score, _ in enumerate_word_paths(lattice):
        path_scores[tuple(lattice.word_symbols[word] for word in words)].append(score)
    actual = {words: compute_log_sum(scores) for words, scores in path_scores.items()}
    assert actual == pytest.approx(expected, abs=1e-4)


def decode_random_scores(topology="ctc", order=3, frame_count=4, score_std=1.0, beam=INF, seed=0):
    """Return a frame lattice from a first-pass LM of this order, its Lang, and the scores."""
    lang = ft.Lang.build(TRANSCRIPTS, LEXICON, topology=topology, word_order=order)
    generator = torch.Generator().manual_seed(seed)
    scores = score_std * torch.randn(1, frame_count, lang.num_classes, generator=generator).double()
    scores.requires_grad_()
    return ft.intersect(lang.decoding_graph(), scores, [frame_count], INF, beam), lang, scores


@pytest.mark.parametrize("score_std", [1, 0], ids=["random", "tied"])
@pytest.mark.parametrize("topology", ["ctc", "chain"])
def test_posteriors_do_not_depend_on_the_first_pass_lm(lm_path, topology, score_std):
    unigram_lattice, _, scores = decode_random_scores(topology, 1, score_std=score_std)
    expected_scores = compute_expected_scores(unigram_lattice)
    # The gradient of the total score is the posterior of each class at each frame.
    total_score = compute_log_sum(expected_scores.values())
    expected_gradient = torch.zeros_like(scores)
    for (words, classes), path_scores in group_duplicate_paths(unigram_lattice).items():
        posterior = math.exp(max(path_scores) + compute_arpa_score(words) - total_score)
        expected_gradient[0, range(4), classes[:-1]] += posterior
    for order in (2, 3):
        frame_lattice, lang, scores = decode_random_scores(topology, order, score_std=score_std)
        assert any(len(paths) > 1 for paths in group_duplicate_paths(frame_lattice).values())
        for lattice in (frame_lattice, frame_lattice.words(lang)):
            rescored = lattice.rescore(lm_path)
            assert_sequence_scores(rescored, expected_scores)
            (gradient,) = torch.autograd.grad(rescored.total_score(), scores, retain_graph=True)
            assert_close(gradient, expected_gradient, rtol=0, atol=1e-4)
            assert_close(rescored.rescore(lm_path).total_score(), rescored.total_score())


@pytest.mark.parametrize("file_name", ["a.safetensors", "a.slf"])
@pytest.mark.parametrize("topology", ["ctc", "chain"])
def test_stored_lattices_are_rescored_exactly(lm_path, tmp_path, topology, file_name):
    frame_lattice, lang, _ = decode_random_scores(topology)
    expected = compute_expected_scores(frame_lattice)
    # In version 1 word lattices, only the best alignments identify duplicates.
    version_1_lattice = frame_lattice.words(lang)
    del version_1_lattice.fsa.attributes["alignment_keys"]
    for lattice in (frame_lattice, frame_lattice.words(lang), version_1_lattice):
        lattice.save(tmp_path / file_name)
        assert_sequence_scores(ft.Lattice.load(tmp_path / file_name).rescore(lm_path), expected)


@pytest.mark.parametrize("seed", range(6))
def test_pruned_lattices_keep_each_surviving_alignment_once(lm_path, seed):
    topology = "chain" if seed % 2 else "ctc"
    frame_lattice, lang, _ = decode_random_scores(topology, frame_count=5, seed=seed)
    for lattice in (frame_lattice.prune(4), frame_lattice.words(lang).prune(4)):
        assert_sequence_scores(lattice.rescore(lm_path), compute_expected_scores(lattice))


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_that_output_words_at_any_frame(lm_path, seed):
    rng = random.Random(seed)
    graph = make_random_graph(seed, num_states=4, num_arcs=14, num_classes=2, spread=1)
    graph.aux_labels = [rng.choices([1, 2, 3], k=rng.choice([0, 0, 1, 2])) for _ in graph.labels]
    if seed % 2:  # Duplicates then differ in their other scores too, and the best must be kept.
        graph.lm_scores = graph.scores - torch.tensor([rng.randint(0, 3) for _ in graph.labels])
    graph = graph.replace(word_symbols=ft.SymbolTable(["<eps>", "a", "b", "c"]))
    scores = torch.randn(3, 4, 2, generator=torch.Generator().manual_seed(seed)).double()
    lattices = ft.intersect(graph, scores, [4, 0, 3], INF, INF)
    for original, rescored in zip(lattices, lattices.rescore(lm_path, 2), strict=True):
        assert_sequence_scores(rescored, compute_expected_scores(original, 2))
        assert all(len(paths) == 1 for paths in group_duplicate_paths(rescored).values())


def test_backoff_through_empty_links_counts_once(lm_path, tmp_path):
    (tmp_path / "a.slf").write_text(
        "N=5 L=7\nI=0 t=0\nI=1 t=0.1\nI=2 t=0.1\nI=3 t=0.1\nI=4 t=0.2\n"
        "J=0 S=0 E=1 W=a a=-1 l=-1\nJ=1 S=1 E=2 l=-1\nJ=2 S=2 E=3 l=-1\nJ=3 S=1 E=3 l=-2\n"
        "J=4 S=1 E=4 W=b a=-2 l=-1\nJ=5 S=3 E=4 W=b a=-2 l=-3\nJ=6 S=3 E=4 W=b a=-4 l=-3\n"
    )
    rescored = ft.Lattice.load(tmp_path / "a.slf").rescore(lm_path)
    expected = compute_log_sum([-3, -5]) + compute_arpa_score(["a", "b"])
    assert rescored.total_score().item() == pytest.approx(expected)


def test_growth_of_a_lattice_does_not_depend_on_its_length(lm_path):
    def measure_growth(frame_count):
        frame_lattice, lang, _ = decode_random_scores(frame_count=frame_count, score_std=3, beam=6)
        return [
            lattice.rescore(lm_path).num_arcs / lattice.num_arcs
            for lattice in (frame_lattice, frame_lattice.words(lang).prune(6))
        ]

    assert measure_growth(800) == pytest.approx(measure_growth(100), rel=0.5)


def test_nan_and_empty_lattices_do_not_affect_the_others(lm_path):
    lattice, _, _ = decode_random_scores()
    nan_lattice = lattice.add_scores(torch.full((lattice.num_arcs,), torch.nan))
    empty_lattice = lattice.add_scores(torch.full((lattice.num_arcs,), -INF))
    actual = ft.Lattice.stack([nan_lattice, empty_lattice, lattice]).rescore(lm_path).total_score()
    expected = [math.nan, -INF, compute_log_sum(compute_expected_scores(lattice).values())]
    assert actual.tolist() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("file_name", ["a.safetensors", "a.slf"])
def test_new_lm_gets_the_scale_of_the_old_one(lm_path, tmp_path, file_name):
    frame_lattice, lang, _ = decode_random_scores()
    scaled = frame_lattice.words(lang).scale(0.5, 2, 1).prune(INF).scale(1, 1.5, 0.25)
    ft.Lattice.stack([frame_lattice.words(lang), scaled]).save(tmp_path / file_name)
    unscaled_result, scaled_result = ft.Lattice.load(tmp_path / file_name).rescore(lm_path)
    assert scaled_result.scales[0][:4] == (0.5, 3, 1.75, 3)
    assert_sequence_scores(scaled_result, compute_expected_scores(scaled, 3))
    expected_total = compute_log_sum(compute_expected_scores(frame_lattice).values())
    assert unscaled_result.total_score().item() == pytest.approx(expected_total, abs=1e-4)
    rescored_twice = scaled.rescore(lm_path, 0.25).rescore(lm_path)
    assert_sequence_scores(rescored_twice, compute_expected_scores(scaled, 0.25))


def test_lattice_without_lm_scores_keeps_its_word_penalty_and_added_scores(lm_path):
    lm_score = compute_arpa_score(["a", "b"])
    lattice = make_sentence_lattice(["a b"], [0.5]).scale(1, 2, word_penalty=3)
    expected = 2 * lm_score - 6
    assert lattice.rescore(lm_path).total_score().item() == pytest.approx(expected)
    boosted = lattice.add_scores([1.0, 0, 0])
    assert boosted.rescore(lm_path).total_score().item() == pytest.approx(expected + 1)
    declared = make_sentence_lattice(["a b"], [0.5]).declare_scales(1, 2)
    assert declared.total_score().item() == pytest.approx(math.log(0.5))
    assert declared.rescore(lm_path).total_score().item() == pytest.approx(2 * lm_score)


def test_lattices_that_mix_the_lm_with_other_scores_require_old_lm(lm_path, tmp_path):
    old_lm_path = tmp_path / "old.arpa"
    old_lm_path.write_text(
        "\\data\\\nngram 1=5\nngram 2=2\n\\1-grams:\n-99 <s> -0.2\n-0.6 </s>\n-0.5 a -0.3\n-0.6 b\n"
        "-0.8 c\n\\2-grams:\n-0.2 <s> a\n-0.3 a c\n\\end\\\n"
    )
    _, lang, scores = decode_random_scores("chain")
    frame_lattice = ft.intersect(lang.decoding_graph(old_lm_path), scores, [4], INF, INF)
    frame_lattice.save(tmp_path / "a.lat")
    kaldi_lattice = ft.Lattice.load(tmp_path / "a.lat", lang.words)
    for lattice in (kaldi_lattice, frame_lattice.words(lang, outline=True)):
        with pytest.raises(ft.InputError, match="pass that LM as old_lm"):
            lattice.rescore(lm_path)
    with pytest.raises(ft.InputError, match="rescore before phones"):
        frame_lattice.phones(lang).rescore(lm_path)
    rescored = kaldi_lattice.rescore(lm_path, 1, old_lm=old_lm_path)
    assert_sequence_scores(rescored, compute_expected_scores(frame_lattice))


@pytest.mark.parametrize(
    ("word", "log10_score"),
    [("BOYS", -1), ("BOYS'", -4), ("Boys", -3), ("boys", -1), ("boys'", -4), ("boys,", -1)],
)
def test_word_gets_the_lm_entry_with_the_closest_form(tmp_path, word, log10_score):
    (tmp_path / "lm").write_text(
        "\\data\\\nngram 1=5\n\\1-grams:\n-99 <s>\n-0.5 </s>\n-4 BOYS'\n-3 Boys\n-1 BOYS\n\\end\\\n"
    )
    rescored = make_sentence_lattice([word], [1], [word]).rescore(tmp_path / "lm")
    assert rescored.total_score().item() == pytest.approx((log10_score - 0.5) * math.log(10))


def test_missing_word_scores_as_in_kenlm_if_the_lm_lacks_unk(tmp_path):
    (tmp_path / "lm").write_text(ARPA.replace("<unk>", "other"))
    rescored = make_sentence_lattice(["a c"], [1]).rescore(tmp_path / "lm")
    # KenLM's log10 score of -100 replaces the -2 of <unk>.
    expected = compute_arpa_score(["a", "c"]) - 98 * math.log(10)
    assert rescored.total_score().item() == pytest.approx(expected)


def test_open_vocabulary_words_score_as_in_a_graph_of_the_new_lm(tmp_path):
    header = "\\data\\\nngram 1=4\n\\1-grams:\n-99 <s>\n-0.5 </s>\n-0.4 ab\n"
    (tmp_path / "first").write_text(header + "-0.9 b\n\\end\\\n")
    (tmp_path / "second").write_text(header + "-0.7 ba\n\\end\\\n")
    lang = ft.Lang.build(["ab b"])
    classes = [lang.classes.id(name) for name in "ab\u2581ba\u2581"]
    scores = 50 * torch.eye(lang.num_classes)[None, classes] - 50
    graph = lang.decoding_graph(tmp_path / "first", unknown_cost=3)
    frame_lattice = ft.intersect(graph, scores, [6])
    word_lattice = frame_lattice.words(lang).scale(1, 2, 1)
    for lattice in (frame_lattice.scale(1, 2, 1), word_lattice):
        (original,) = lattice.best_path()
        assert_close(lattice.rescore(tmp_path / "first").best_path()[0].score, original.score)
    (rescored,) = word_lattice.rescore(tmp_path / "second").best_path()
    assert word_lattice.best_path()[0].text == rescored.text == "ab ba"
    assert rescored.score.item() == pytest.approx(2 * -1.6 * math.log(10) - 2, abs=1e-4)


def test_rescoring_keeps_pronunciation_and_silence_scores(lm_path):
    lexicon = {"a": {"X": 0.25, "Y X": 0.75}, "b": "Y Y"}
    lang = ft.Lang.build(["a b", "b b"], lexicon, topology="chain", silence_probability=0.2)
    classes = [lang.classes.id(name) for name in ("X_1", "SIL_1", "Y_1", "Y_1")]
    scores = 99 * torch.eye(lang.num_classes)[None, classes] - 99
    frame_lattice = ft.intersect(lang.decoding_graph(), scores, [4])
    expected = compute_arpa_score(["a", "b"]) + math.log(0.25 * 0.2 * 0.8**2)
    for lattice in (frame_lattice, frame_lattice.prune(0).words(lang)):
        (hypothesis,) = lattice.rescore(ft.LanguageModel.load(lm_path)).best_path()
        assert hypothesis.score.item() == pytest.approx(expected, abs=1e-4)
