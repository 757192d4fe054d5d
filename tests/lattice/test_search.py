"""Beam search, and forward-backward over its lattices, on each back end."""

import math

import pytest
import torch
from reference import (
    INF,
    enumerate_lattice_paths,
    enumerate_paths,
    list_arcs,
    make_ctc_graph,
    make_random_graph,
)
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.engine.backends import get_engine_name
from fsa_train.fsa.validation import validate_fsa

NO_PRUNING = {"search_beam": INF, "output_beam": INF, "max_active": INF}


def run_reference_search(graph, scores, search_beam, output_beam, max_active, min_active):
    """Return the sorted (frame, graph arc) pairs that the documented beam search keeps."""
    arcs = list_arcs(graph)
    alphas = {0: 0.0}
    links_by_frame = []
    for frame_scores in [*scores.tolist(), None]:  # The last step takes the final arcs.
        candidates = [
            (arc, src, dst, alphas[src] + weight + (frame_scores[label] if frame_scores else 0))
            for arc, (src, dst, label, weight) in enumerate(arcs)
            if src in alphas and (label < 0) == (frame_scores is None)
        ]
        best_scores = {}
        for _, _, dst, score in candidates:
            best_scores[dst] = max(best_scores.get(dst, -INF), score)
        ranked_states = sorted(best_scores.items(), key=lambda item: -item[1])
        cutoff = ranked_states[0][1] - search_beam
        count_within_beam = sum(score >= cutoff for _, score in ranked_states)
        alphas = dict(ranked_states[: min(max(count_within_beam, min_active), max_active)])
        cutoff = min(cutoff, *alphas.values())
        links_by_frame.append(
            [
                (arc, src, dst, alphas[dst] - score)
                for arc, src, dst, score in candidates
                if dst in alphas and score >= cutoff
            ]
        )

    # As in Kaldi, an extra cost is the amount by which the best path through a link or a state is
    # worse than the best path.
    pairs = []
    extra_costs = dict.fromkeys(alphas, 0.0)
    for frame in reversed(range(len(links_by_frame))):
        src_extra_costs = {}
        for arc, src, dst, link_cost in links_by_frame[frame]:
            extra_cost = extra_costs.get(dst, INF) + link_cost
            if extra_cost <= output_beam:
                pairs.append((frame, arc))
                src_extra_costs[src] = min(src_extra_costs.get(src, INF), extra_cost)
        extra_costs = src_extra_costs
    return sorted(pairs)


def list_frames_and_arcs(lattice):
    """Return the sorted (frame, graph arc) pairs of a lattice whose graph had `arc_index`."""
    return sorted(zip(lattice.frames.tolist(), lattice.arc_index.tolist(), strict=True))


@pytest.mark.parametrize("stacked", [False, True])
def test_search_without_pruning_gives_exact_totals_and_gradients(device, stacked):
    graphs = ft.Fsa.stack(map(make_random_graph, range(3 if stacked else 1))).to(device)
    scores = torch.randn(3, 5, 4, device=device).double()
    lengths = [5, 2, 4]
    scores[1, 2:] = torch.nan
    inputs = scores.requires_grad_(), graphs.scores.requires_grad_()
    lattice = ft.intersect(graphs, scores, lengths, **NO_PRUNING)
    validate_fsa(lattice.fsa)
    grad_output = torch.randn(3, device=device).double()
    actual = lattice.total_score()
    expected = ft.total_score(graphs, scores, lengths)
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual @ grad_output, inputs),
        torch.autograd.grad(expected @ grad_output, inputs),
    )
    assert lattice.partial == [False] * 3
    assert lattice.lengths.tolist() == lengths


@pytest.mark.parametrize(
    ("search_beam", "output_beam", "max_active", "min_active"),
    [(3, 2, 100, 1), (50, 4, 3, 1), (0.5, 3, 100, 5), (2, 0, 4, 2), (6, 9, 1, 1)],
)
def test_pruning_matches_the_reference_search(
    device, search_beam, output_beam, max_active, min_active
):
    # 130 frames trigger pruning during the search, but are too slow in Triton's interpreter.
    frame_count = 130 if device == "cuda" or get_engine_name() != "triton" else 5
    random_graph = make_random_graph(1, num_states=12, num_arcs=90)
    final_arcs = ft.Fsa.from_arcs(range(12), [12] * 12, [-1] * 12)
    columns = [
        torch.cat([getattr(random_graph, name), getattr(final_arcs, name)])
        for name in ("src", "dst", "labels", "scores")
    ]
    graph = ft.Fsa.from_arcs(*columns)
    graph.arc_index = torch.arange(graph.num_arcs)
    scores = torch.randn(2, frame_count, 4)
    limits = search_beam, output_beam, max_active
    lattices = ft.intersect(
        graph.to(device), scores.to(device), [frame_count, 3], *limits, min_active=min_active
    )
    for lattice, utterance_scores in zip(lattices, (scores[0], scores[1, :3]), strict=True):
        expected = run_reference_search(graph, utterance_scores, *limits, min_active)
        assert list_frames_and_arcs(lattice) == expected


def test_search_continues_across_chunks_and_grows_its_buffers(device, monkeypatch):
    if get_engine_name() == "triton":
        monkeypatch.setattr("fsa_train.engine.gpu.beam_search._FRAMES_PER_CHUNK", 2)
        monkeypatch.setattr("fsa_train.engine.gpu.beam_search._INITIAL_CANDIDATE_CAPACITY", 2)
    graph = make_random_graph(2, num_arcs=40)
    graph.arc_index = torch.arange(graph.num_arcs)
    scores = torch.randn(2, 9, 4)
    lattices = ft.intersect(graph.to(device), scores.to(device), [3, 9], 9, 3)
    for lattice, utterance_scores in zip(lattices, (scores[0, :3], scores[1]), strict=True):
        expected = run_reference_search(graph, utterance_scores, 9, 3, 10000, 100)
        assert list_frames_and_arcs(lattice) == expected


def test_ties_do_not_exceed_max_active(device):
    graph = make_random_graph(0, num_states=20, num_arcs=200, spread=0).to(device)
    lattice = ft.intersect(graph, torch.zeros(1, 4, 4, device=device), [4], max_active=3)
    for frame in range(5):
        assert lattice.src[lattice.frames == frame].unique().numel() <= 3
    assert lattice.total_score().isfinite()


def test_incomplete_paths_are_partial_and_nan_affects_only_its_utterance(device):
    graphs = ft.Fsa.stack(
        [make_ctc_graph([1, 2, 3]), ft.linear([1, 2]), *[make_ctc_graph([1])] * 3]
    )
    graphs.aux_labels = graphs.labels
    scores = torch.randn(5, 4, 4)
    scores[3, 1, 0] = torch.nan
    scores = scores.to(device).requires_grad_()
    lattice = ft.intersect(graphs.to(device), scores, [2, 4, 4, 4, 0])
    best_paths = lattice.best_path()
    assert [path.partial for path in best_paths] == [True, True, False, True, True]
    assert [len(path.labels) for path in best_paths] == [2, 2, 4, 0, 0]
    assert best_paths[1].words == [1, 2]
    assert_close(best_paths[1].score, scores[1, 0, 1] + scores[1, 1, 2])
    assert lattice.total_score().isnan().tolist() == [False, False, False, True, False]
    assert best_paths[3].score.isnan()
    lattice.expected(lattice.labels.float())[:3].sum().backward()
    assert scores.grad[:3].isfinite().all()


def test_posteriors_and_expectations_match_enumeration(device):
    graph = make_random_graph(3, num_arcs=24).to(device)
    scores = torch.randn(2, 4, 4, device=device).double().requires_grad_()
    lattices = ft.intersect(graph, scores, [4, 3], 30, 5)
    arc_values = torch.randn(lattices.num_arcs, device=device).double().requires_grad_()
    arc_counts = [lattice.num_arcs for lattice in lattices]
    expected_posteriors = []
    expected_means = []
    for lattice, lattice_values in zip(lattices, arc_values.split(arc_counts), strict=True):
        incidence_matrix = enumerate_lattice_paths(lattice).to(device)
        path_posteriors = (incidence_matrix @ lattice.scores).softmax(0)
        expected_posteriors.append(path_posteriors @ incidence_matrix)
        expected_means.append(path_posteriors @ (incidence_matrix @ lattice_values))
    assert_close(lattices.arc_posteriors(), torch.cat(expected_posteriors))
    actual = lattices.expected(arc_values)
    expected = torch.stack(expected_means)
    assert_close(actual, expected)
    grad_output = torch.randn(2, device=device).double()
    assert_close(
        torch.autograd.grad(actual @ grad_output, (scores, arc_values), retain_graph=True),
        torch.autograd.grad(expected @ grad_output, (scores, arc_values)),
    )


def test_forward_backward_covers_a_lattice_wider_than_a_gpu_block(device):
    """The lattice has more states in a frame, and more arcs into a state, than one block holds."""
    arcs = [(0, state, state % 3) for state in range(1, 81)]
    arcs += [(state, 81, state % 4) for state in range(1, 81)]
    arcs.append((81, 82, -1))
    graph = ft.Fsa.from_arcs(*zip(*arcs, strict=True), torch.randn(len(arcs))).to(device)
    scores = torch.randn(1, 2, 4, device=device, requires_grad=True)
    actual = ft.intersect(graph, scores, [2], **NO_PRUNING).total_score()
    expected = ft.total_score(graph, scores, [2])
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, scores), torch.autograd.grad(expected, scores))


def test_lattice_arcs_have_the_attributes_of_the_graph():
    graph = make_random_graph(0)
    graph.aux_labels = [[arc + 1] * (arc % 3) for arc in range(graph.num_arcs)]
    graph.arc_index = torch.arange(graph.num_arcs)
    scores = torch.randn(1, 3, 4)
    lattice = ft.intersect(graph, scores, [3], **NO_PRUNING)
    expected_path_count = sum(len(path) == 4 for path in enumerate_paths(graph, 3))
    assert len(list(enumerate_paths(lattice.fsa, 9))) == expected_path_count
    assert lattice.aux_labels.tolist() == graph.aux_labels[lattice.arc_index].tolist()
    assert_close(lattice.graph_scores, graph.scores[lattice.arc_index])
    is_emitting = lattice.labels >= 0
    assert_close(
        lattice.acoustic_scores[is_emitting],
        scores[0, lattice.frames[is_emitting], lattice.labels[is_emitting]],
    )


def test_results_do_not_depend_on_the_thread_count():
    graph = make_random_graph(0, 200, 2000)
    scores = torch.randn(5, 200, 4)
    original_thread_count = torch.get_num_threads()
    posteriors = []
    for thread_count in (1, 3, original_thread_count):
        torch.set_num_threads(thread_count)
        posteriors.append(ft.intersect(graph, scores, [200] * 5).arc_posteriors())
    assert torch.equal(posteriors[0], posteriors[1])


def test_search_uses_graph_scores_that_were_modified_in_place():
    graph = ft.Fsa.from_arcs([0, 0, 1], [1, 1, 2], [0, 1, -1], [0.0, -9, 0])
    for expected_label in (0, 1):
        assert ft.intersect(graph, torch.zeros(1, 1, 2), [1], 1, 1).labels[0] == expected_label
        graph.scores[0] = -20


@pytest.mark.parametrize("limits", [(0, 8, 9), (9, -1, 9), (9, 8, 0), (math.nan, 8, 9)])
def test_invalid_beams_are_rejected(limits):
    with pytest.raises(ft.InputError, match="must be positive"):
        ft.intersect(make_random_graph(0), torch.zeros(1, 1, 4), [1], *limits)
