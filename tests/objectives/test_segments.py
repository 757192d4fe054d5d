"""Tests of the segment times that `mpe` and `mwe` use by default, against path enumeration."""

import itertools

import pytest
import torch
from reference import INF
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.lattice.segments import find_segments

LEXICON = {"a": [["X"], ["Y", "X"]], "b": "X Y", "c": "Y", "d": "X X Y"}
TEXTS = ["a b", "c a d"]
# The arguments of `Lang.build`, and a number of frames with a few thousand paths.
LANG_CASES = {
    "ctc": ({"lexicon": LEXICON}, 6),
    "ctc-silence": ({"lexicon": LEXICON, "silence_probability": 0.5}, 5),
    "chain": ({"lexicon": LEXICON, "topology": "chain"}, 5),
    "hmm": ({"lexicon": LEXICON, "topology": "hmm"}, 10),
    "optional-delimiter": ({"units": ["<pad>", "|", "a", "b", "c", "d"]}, 5),
}


def list_paths(fsa):
    """Return the arc indices of every path of one lattice, from the best to the worst."""
    src, dst, scores = fsa.src.tolist(), fsa.dst.tolist(), fsa.scores.tolist()
    paths_by_state = {0: [[]]}
    for arc in range(len(src)):
        extended_paths = [[*path, arc] for path in paths_by_state[src[arc]]]
        paths_by_state.setdefault(dst[arc], []).extend(extended_paths)
    return sorted(paths_by_state[max(dst)], key=lambda path: -sum(scores[arc] for arc in path))


def split_path(lang, classes, words, by_words):
    """Yield (position, label, start, end) of each segment, with the position of its label's arc."""
    symbols = [lang.classes[label] for label in classes[:-1]]
    if lang.topology == "ctc":
        pairs = enumerate(itertools.pairwise(["<blk>", *symbols]))
        starts = [frame for frame, (before, symbol) in pairs if symbol not in (before, "<blk>")]
    elif lang.topology == "chain":
        starts = [frame for frame, symbol in enumerate(symbols) if symbol.endswith("_1")]
    else:
        pairs = enumerate(itertools.pairwise(["", *symbols]))
        starts = [frame for frame, (before, name) in pairs if name != before and name[-1] == "1"]
    boundaries = [*starts, len(symbols)]
    if boundaries[0]:
        yield 0, 0, 0, boundaries[0]
    word_start = boundaries[0]
    for start, end in itertools.pairwise(boundaries):
        unit = lang.class_units[classes[start]]
        if not by_words:
            yield start, unit, start, end
        elif words[start] or unit == lang.silence:
            yield start, sum(words[start]), word_start, end
            word_start = end
    if by_words and words[-1]:
        yield len(symbols), sum(words[-1]), word_start, len(symbols)


@pytest.mark.parametrize("by_words", [False, True], ids=["units", "words"])
@pytest.mark.parametrize("case", LANG_CASES)
def test_a_segment_has_the_times_of_the_best_path_through_its_arc(device, case, by_words):
    options, frame_count = LANG_CASES[case]
    lang = ft.Lang.build(TEXTS, **options)
    scores = torch.randn(2, frame_count, lang.num_classes, dtype=torch.float64)
    graph = lang.get_unigram_graph(torch.device("cpu"))
    with ft.use_engine("native"):
        lattices = ft.intersect(graph, scores, [frame_count - 2, frame_count], INF, INF).fsa
    expected = {}
    for index, fsa in enumerate(lattices):
        labels = fsa.labels.tolist()
        words = fsa.get_arc_words().tolist()
        for path in list_paths(fsa):
            path_labels = [labels[arc] for arc in path]
            path_words = [words[arc] for arc in path]
            for position, *span in split_path(lang, path_labels, path_words, by_words):
                expected.setdefault(lattices.arc_offsets[index] + path[position], (index, *span))
    arcs, spans = find_segments(lattices.to(device), lang, frame_count, by_words)
    actual_spans = zip(*(column.tolist() for column in spans), strict=True)
    assert dict(zip(arcs.tolist(), actual_spans, strict=True)) == expected


@pytest.mark.parametrize("name", ["mpe", "mwe"])
@pytest.mark.parametrize("frames_per_unit", [1, 3, 70])
def test_the_default_is_exact_if_each_unit_has_one_pair_of_boundaries(name, frames_per_unit):
    # For words to have one pair of boundaries too, each must be a single unit.
    lexicon = LEXICON if name == "mpe" else {"a": "X", "b": "Y", "c": "X", "d": "Y"}
    lang = ft.Lang.build(TEXTS, lexicon, topology="chain")
    frame_count = 5 * frames_per_unit
    is_self_loop_class = torch.arange(lang.num_classes) % 2 == 1
    is_boundary = torch.arange(frame_count) % frames_per_unit == 0
    logits = torch.randn(2, frame_count, lang.num_classes, dtype=torch.float64, requires_grad=True)
    scores = (logits / frames_per_unit).masked_fill(
        is_boundary[:, None] == is_self_loop_class, -INF
    )

    actual, expected = (
        ft.SequenceLoss(lang, name, all_boundaries=value)(scores, [frame_count] * 2, TEXTS)
        for value in (False, True)
    )
    assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(loss.sum(), logits, retain_graph=True) for loss in (actual, expected)
    ]
    assert gradients[1][0].abs().sum() > 0.1
    assert_close(*gradients)
