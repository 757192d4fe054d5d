"""Tests of the objectives against their definitions, evaluated by enumerating all paths."""

import itertools
import math
from collections import defaultdict

import pytest
import torch
from reference import INF, compute_levenshtein_distance, enumerate_paths
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.objectives.registry import OBJECTIVES

LEXICON = {"a": [["X"], ["Y", "X"]], "b": "X Y", "c": "Y"}
NO_PRUNING = {"search_beam": INF, "output_beam": INF, "max_active": INF, "max_density": 1e6}
# The default values of two options.
ACOUSTIC_SCALE = 0.5
BOOST = 0.1


def score_paths(graph, scores):
    """Return the total scores (P,), classes (P, T) and arcs (P, T + 1) of all paths of T frames."""
    frame_count = len(scores)
    paths = enumerate_paths(graph, frame_count)
    arcs = torch.tensor([path for path in paths if len(path) == frame_count + 1])
    classes = graph.labels[arcs[:, :-1]].long()
    acoustic_scores = scores[torch.arange(frame_count), classes].sum(1)
    return graph.scores[arcs].double().sum(1) + acoustic_scores, classes, arcs


def compute_frame_level_loss(name, lang, scores, text):
    """Return one utterance's loss under an objective that compares frames with the alignment."""
    numerator_scores, numerator_classes, _ = score_paths(lang.numerator([text]), scores)
    alignment = numerator_classes[numerator_scores.argmax()]
    if name == "ce":
        return -scores.log_softmax(1)[torch.arange(len(scores)), alignment].sum()
    if name == "lattice-smbr":
        graph = lang.get_unigram_graph(torch.device("cpu"))
        path_scores, classes, _ = score_paths(graph, ACOUSTIC_SCALE * scores)
    else:
        path_scores, classes, _ = score_paths(lang.denominator, scores)
    class_units = torch.from_numpy(lang.class_units)
    units = class_units[classes]
    aligned_units = class_units[alignment]
    unit_errors = (units != aligned_units).sum(1).double()
    is_matching_silence = (units == lang.silence) & (aligned_units == lang.silence)
    class_errors = ((classes != alignment) & ~is_matching_silence).sum(1).double()
    if name == "boosted-mmi":
        return (path_scores + BOOST * unit_errors).logsumexp(0) - numerator_scores.logsumexp(0)
    return path_scores.softmax(0) @ (unit_errors if name == "mpfe" else class_errors)


def split_into_segments(lang, classes, arc_words, by_phones):
    """Return the (label, start, end) of each phone or word of a path. Silence has the label 0.

    Under the chain topology, a unit begins at each even class. A word is output by the first arc
    of its last unit.
    """
    unit_starts = [frame for frame, label in enumerate(classes) if label % 2 == 0]
    segments = []
    segment_start = 0
    for start, end in itertools.pairwise([*unit_starts, len(classes)]):
        unit = int(lang.class_units[classes[start]])
        if unit == lang.silence:
            label = 0
        elif by_phones:
            label = unit
        elif arc_words[start]:
            label = arc_words[start]
        else:
            continue
        segments.append((label, segment_start, end))
        segment_start = end
    return segments


def compute_accuracy(segment, reference_segments):
    """Return Povey's approximate accuracy of a segment, or 0 for silence."""
    label, start, end = segment
    if not label:
        return 0
    candidates = []
    for reference_label, reference_start, reference_end in reference_segments:
        overlap = max(0, min(end, reference_end) - max(start, reference_start))
        weight = 2 if label == reference_label else 1
        candidates.append(weight * overlap / (reference_end - reference_start) - 1)
    return max(candidates)


def compute_word_level_loss(name, lang, scores, text):
    """Return one utterance's loss under an objective that depends on the words of the paths."""
    graph = lang.get_unigram_graph(torch.device("cpu"))
    path_scores, classes, arcs = score_paths(graph, ACOUSTIC_SCALE * scores)
    posteriors = path_scores.softmax(0)
    arc_words = graph.aux_labels[arcs].tolist()
    hypotheses = [tuple(word for word in row if word > 0) for row in arc_words]
    paths_by_hypothesis = defaultdict(list)
    for path, hypothesis in enumerate(hypotheses):
        paths_by_hypothesis[hypothesis].append(path)
    reference = tuple(lang.word_ids(text))
    reference_paths = paths_by_hypothesis.pop(reference)
    reference_score = path_scores[reference_paths].logsumexp(0)
    match name:
        case "lattice-mmi":
            return path_scores.logsumexp(0) - reference_score
        case "orce":
            errors = [compute_levenshtein_distance(words, reference) for words in hypotheses]
            return posteriors @ torch.tensor(errors).double()
        case "orce-zero-one":
            return 1 - posteriors[reference_paths].sum()
        case "mce":
            competitor_scores = torch.stack(
                [path_scores[paths].logsumexp(0) for paths in paths_by_hypothesis.values()]
            )
            soft_maximum = competitor_scores.logsumexp(0) - math.log(len(competitor_scores))
            return (soft_maximum - reference_score).sigmoid()

    assert name in ("mpe", "mwe")
    segments = [
        split_into_segments(lang, path_classes, path_words, by_phones=name == "mpe")
        for path_classes, path_words in zip(classes.tolist(), arc_words, strict=True)
    ]
    reference_segments = {segment for path in reference_paths for segment in segments[path]}
    accuracies = [
        sum(compute_accuracy(segment, reference_segments) for segment in path_segments)
        for path_segments in segments
    ]
    # The length of the reference is that of its most probable path.
    best_reference_path = max(reference_paths, key=lambda path: path_scores[path].item())
    reference_length = sum(label != 0 for label, _, _ in segments[best_reference_path])
    return reference_length - posteriors @ torch.tensor(accuracies, dtype=torch.float64)


@pytest.mark.parametrize("name", sorted(OBJECTIVES.keys() - {"ml", "mmi"}))
def test_value_and_gradient_match_enumeration(device, name):
    lang = ft.Lang.build(["a b", "c a a"], LEXICON, topology="chain")
    texts = ["a c", "b"]
    lengths = [3, 2]
    scores = torch.randn(2, 3, lang.num_classes).double().requires_grad_()
    options = NO_PRUNING | ({"nbest": 1000} if name in ("orce", "mce") else {})
    options |= {"all_boundaries": True} if name in ("mpe", "mwe") else {}
    loss = ft.SequenceLoss(lang, name, acoustic_scale=ACOUSTIC_SCALE, **options).to(device)
    actual = loss(scores.to(device), lengths, texts).cpu()
    is_frame_level = name in ("ce", "boosted-mmi", "smbr", "mpfe", "lattice-smbr")
    compute_loss = compute_frame_level_loss if is_frame_level else compute_word_level_loss
    expected = torch.stack(
        [
            compute_loss(name, lang, utterance_scores[:length], text)
            for utterance_scores, length, text in zip(scores, lengths, texts, strict=True)
        ]
    )
    assert_close(actual, expected, rtol=0, atol=1e-5)
    weights = torch.randn(2).double()
    actual_gradient = torch.autograd.grad(actual @ weights, scores)
    expected_gradient = torch.autograd.grad(expected @ weights, scores)
    assert_close(actual_gradient, expected_gradient, rtol=0, atol=1e-5)
