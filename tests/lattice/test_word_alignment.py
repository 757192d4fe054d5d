"""Converting frame lattices to word and phone lattices."""

from collections import defaultdict

import pytest
import torch
from reference import INF, compute_log_sum, enumerate_word_paths
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.fsa.validation import validate_fsa

LEXICON = {"a": [["X"], ["Y", "X"]], "b": "X Y", "c": "X Y", "d": "Y Y X"}
TRANSCRIPTS = ["a b", "c d a", "b a a"]
LANG_OPTIONS = {
    "ctc": {"lexicon": LEXICON},
    "chain": {"lexicon": LEXICON, "topology": "chain"},
    "hmm": {"lexicon": LEXICON, "topology": "hmm"},
    "ctc with silence": {"lexicon": LEXICON, "silence_probability": 0.3, "blank": 2},
    "biphones": {"lexicon": LEXICON, "biphone_classes": 6},
    "chain biphones": {"lexicon": LEXICON, "topology": "chain", "biphone_classes": 14},
    "characters": {},
}


def list_best_segments(lattice):
    """Return the symbol, start frame and end frame of each labelled arc on the best path."""
    (path,) = lattice.best_path()
    columns = (
        column[path.arcs].tolist() for column in (lattice.labels, lattice.start, lattice.end)
    )
    return [
        (lattice.label_symbols[label], start, end)
        for label, start, end in zip(*columns, strict=True)
        if label > 0
    ]


def compute_sequence_scores(lattice):
    """Return the log-sum of the paths that have each tuple of word ids."""
    path_scores = defaultdict(list)
    for words, score, _ in enumerate_word_paths(lattice):
        path_scores[words].append(score)
    return {words: compute_log_sum(scores) for words, scores in path_scores.items()}


def compute_total_gradient(lattices, scores):
    """Return the gradient of the lattices' summed total scores with respect to `scores`."""
    return torch.autograd.grad(lattices.total_score().sum(), scores, retain_graph=True)


def make_linear_lattice(lang, words_by_frame):
    """Return a lattice with one alignment of "d a c", which outputs words at the given frames."""
    names = ["-", "Y", "Y", "-", "Y", "X", "X", "-", "-", "X", "-", "X", "Y", "-"]
    classes = [lang.classes.id("<blk>" if name == "-" else name) for name in names]
    graph = ft.linear(classes)
    graph.aux_labels = [
        lang.word_ids(words_by_frame.get(frame, "")) for frame in range(len(classes) + 1)
    ]
    scores = 60 * torch.eye(lang.num_classes)[None, classes] - 60
    return ft.intersect(graph, scores, [len(classes)])


@pytest.mark.parametrize("name", LANG_OPTIONS)
def test_alignment_preserves_sequence_scores_and_gradients(name):
    lang = ft.Lang.build(TRANSCRIPTS, **LANG_OPTIONS[name])
    frame_count = 7 if name == "hmm" else 4
    scores = torch.randn(2, frame_count, lang.num_classes).double().requires_grad_()
    for graph in (lang.decoding_graph(), lang.numerator(["a a", "b"])):
        frame_lattices = ft.intersect(graph, scores, [frame_count, frame_count - 1], INF, 9)
        expected_gradient = compute_total_gradient(frame_lattices, scores)
        for aligned_lattices in (frame_lattices.words(lang), frame_lattices.phones(lang)):
            validate_fsa(aligned_lattices.fsa)
            assert_close(compute_total_gradient(aligned_lattices, scores), expected_gradient)
            for aligned, original in zip(aligned_lattices, frame_lattices, strict=True):
                expected = compute_sequence_scores(original)
                assert compute_sequence_scores(aligned) == pytest.approx(expected, abs=1e-5)
            durations = aligned_lattices.end - aligned_lattices.start
            assert durations.tolist() == aligned_lattices.classes.offsets.diff().tolist()


def test_word_alignment_on_each_device(device):
    lang = ft.Lang.build(TRANSCRIPTS, LEXICON)
    scores = torch.randn(2, 3, 3, device=device, requires_grad=True)
    frame_lattices = ft.intersect(lang.decoding_graph().to(device), scores, [3, 2], 9, 3)
    word_lattices = frame_lattices.words(lang)
    assert_close(
        compute_total_gradient(word_lattices, scores),
        compute_total_gradient(frame_lattices, scores),
    )
    assert word_lattices.prune(1).consensus()[0].risk >= 0


@pytest.mark.parametrize(
    "words_by_frame", [{0: "d a c"}, {14: "d a c"}, {1: "d", 9: "a", 11: "c"}, {9: "d", 12: "a c"}]
)
def test_word_times_do_not_depend_on_the_frames_of_output_labels(words_by_frame):
    lang = ft.Lang.build(TRANSCRIPTS, LEXICON)
    frame_lattice = make_linear_lattice(lang, words_by_frame)
    word_lattice = frame_lattice.words(lang)
    phone_lattice = frame_lattice.phones(lang)
    assert list_best_segments(word_lattice) == [("d", 1, 7), ("a", 9, 10), ("c", 11, 13)]
    assert list_best_segments(phone_lattice)[:3] == [("Y", 1, 3), ("Y", 4, 5), ("X", 5, 7)]
    assert word_lattice.best_path()[0].labels == frame_lattice.best_path()[0].labels
    assert word_lattice.num_arcs == 8


def test_lattice_that_does_not_match_the_lexicon_is_rejected():
    lang = ft.Lang.build(TRANSCRIPTS, LEXICON)
    with pytest.raises(ft.InputError, match="alignment failed for utterances 0"):
        make_linear_lattice(lang, {0: "d b c"}).words(lang)


@pytest.mark.parametrize("outputs_word_early", [False, True])
def test_partial_path_that_ends_within_a_word(outputs_word_early):
    lang = ft.Lang.build(TRANSCRIPTS, LEXICON)
    graph = ft.linear([lang.classes.id(name) for name in ("X", "Y", "<blk>", "Y", "X")])
    first_word, second_word = lang.word_ids("a d")
    if outputs_word_early:
        graph.aux_labels = [first_word, second_word, 0, 0, 0, -1]
        expected = [("a", 0, 1), ("d", 1, 4)]
    else:
        graph.aux_labels = [first_word, 0, 0, 0, second_word, -1]
        expected = [("a", 0, 1)]
    lattice = ft.intersect(graph, torch.zeros(1, 4, 3), [4]).words(lang)
    assert list_best_segments(lattice) == expected
    assert lattice.partial == [True]
    assert lattice.total_score().item() == 0


@pytest.mark.parametrize("level", ["words", "phones"])
def test_outline_extends_each_arc_to_the_start_of_the_next(level):
    lang = ft.Lang.build(["a b", "b"], {"a": "X", "b": "Y X"})
    scores = torch.randn(2, 6, lang.num_classes, dtype=torch.float64)
    frame_lattices = ft.intersect(lang.decoding_graph(), scores, [6, 4], 1e9, 1e9)
    align = getattr(frame_lattices, level)
    outline = align(lang, outline=True)
    assert_close(outline.total_score(), frame_lattices.total_score())

    def compute_start_posteriors(lattices):
        """Return the posterior, by utterance, label and frame, that the label starts there."""
        indices = lattices.owners, lattices.labels.clamp(min=0).long(), lattices.start.long()
        posteriors = torch.zeros(2, 9, 7, dtype=torch.float64)
        posteriors.index_put_(indices, lattices.arc_posteriors().double(), accumulate=True)
        return posteriors[:, 1:]

    assert_close(compute_start_posteriors(outline), compute_start_posteriors(align(lang)))
    assert not outline.start[outline.labels == 0].any()
    assert_close(outline.expected(outline.end - outline.start).tolist(), [6.0, 4.0])
