"""Tests of total scores, frame posteriors and best paths.

The references are path enumeration, a plain float64 forward-backward, and torch's CTC loss.
"""

import math
import multiprocessing

import pytest
import torch
from reference import (
    INF,
    compute_forward_backward,
    enumerate_strings,
    make_ctc_graph,
    make_random_graph,
)
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.engine.cpu import graph_layout, log_domain
from fsa_train.engine.inputs import PreparedGraphs

EXTRA_GPU_IMPLEMENTATIONS = "sparse", "dense"

shared_and_stacked = pytest.mark.parametrize("shared", [True, False], ids=["shared", "stacked"])


def assert_matches_reference(graphs, scores, lengths, device, rtol=1e-5, atol=1e-3):
    """Compare totals, gradients, posteriors and best paths with the float64 reference."""
    device_graphs = graphs.to(device)
    device_scores = scores.to(device).requires_grad_()
    grad_output = torch.linspace(-1, 1, len(scores) + 1)[1:].to(device_scores) - 0.01
    totals = ft.total_score(device_graphs, device_scores, lengths)
    (gradient,) = torch.autograd.grad(totals, device_scores, grad_output)
    posteriors = ft.frame_posteriors(device_graphs, device_scores, lengths)
    assert_close(gradient, posteriors * grad_output[:, None, None])
    paths = ft.best_path(device_graphs, device_scores, lengths)
    for index, (length, path) in enumerate(zip(lengths, paths, strict=True)):
        graph = graphs[index % len(graphs)]
        frames = scores[index, :length]
        expected_total, expected_posteriors, _ = compute_forward_backward(graph, frames)
        assert_close(totals[index].cpu().double(), expected_total, rtol=rtol, atol=rtol / 10)
        actual_posteriors = posteriors[index, :length].cpu().double()
        assert_close(actual_posteriors, expected_posteriors, rtol=0, atol=atol)
        assert not posteriors[index, length:].any()
        expected_path_score, _, _ = compute_forward_backward(graph, frames, tropical=True)
        assert_close(path.score.cpu().double(), expected_path_score, rtol=rtol, atol=rtol / 10)
        assert len(path.labels) == (length if expected_path_score > -INF else 0)


def make_batch_graphs(batch_size, shared, seed=0, **graph_options):
    """Return one random graph if `shared`, and otherwise a stack of graphs of different sizes."""
    if shared:
        return make_random_graph(seed, **graph_options)
    return ft.Fsa.stack(
        make_random_graph(seed + index, num_states=6 - index % 5, **graph_options)
        for index in range(batch_size)
    )


@shared_and_stacked
def test_totals_and_best_paths_match_enumeration(device, shared):
    graphs = make_batch_graphs(4, shared, num_arcs=18)
    scores = torch.randn(4, 4, 4)
    lengths = [3, 4, 0, 1]
    totals = ft.total_score(graphs.to(device), scores.to(device), lengths)
    paths = ft.best_path(graphs.to(device), scores.to(device), lengths)
    for index, length in enumerate(lengths):
        scored_paths = []
        for labels, graph_score in enumerate_strings(graphs[index % len(graphs)], length):
            acoustic_score = sum(scores[index, t, label].item() for t, label in enumerate(labels))
            scored_paths.append((graph_score + acoustic_score, labels))
        expected_probability = sum(math.exp(score) for score, _ in scored_paths)
        assert math.exp(totals[index]) == pytest.approx(expected_probability, rel=1e-5)
        expected_score, expected_labels = max(scored_paths, default=(-INF, ()))
        assert paths[index].score.item() == pytest.approx(expected_score, rel=1e-5)
        assert tuple(paths[index].labels) == expected_labels


@shared_and_stacked
@pytest.mark.parametrize("distribution", ["normal", "large", "masked"])
def test_small_ragged_batches_match_the_reference(device, shared, distribution):
    scores = torch.randn(3, 6, 4)
    if distribution == "large":
        scores = 80 * scores.sign()
    if distribution == "masked":
        scores[torch.rand(scores.shape) < 0.4] = -INF
    assert_matches_reference(make_batch_graphs(3, shared, seed=10), scores, [2, 6, 5], device)


@pytest.mark.parametrize("seed", range(40))
def test_extreme_scores_on_random_graphs_match_the_reference(fast_device, seed):
    batch_size = 1 + 7 * seed % 37
    scale = [1, 5, 20, 80][seed // 2 % 4]
    scores = scale * torch.randn(batch_size, 30, 4, generator=torch.Generator().manual_seed(seed))
    if seed % 5 == 0:
        scores[torch.rand(scores.shape) < 0.2] = -INF
    lengths = torch.randint(0, 31, (batch_size,)).tolist()
    graphs = make_batch_graphs(
        batch_size,
        shared=seed % 2 == 1,
        seed=seed,
        num_arcs=10 + 3 * seed,
        spread=30 if seed % 3 == 0 else 1,
    )
    assert_matches_reference(graphs, scores, lengths, fast_device)


@shared_and_stacked
@pytest.mark.parametrize("scale", [1, 80])
def test_three_thousand_frames_match_the_reference(fast_device, shared, scale):
    scores = (scale * torch.randn(2, 3000, 4).clamp(-1, 1)).log_softmax(-1)
    graphs = make_batch_graphs(2, shared, num_arcs=40)
    assert_matches_reference(graphs, scores, [1700, 3000], fast_device)


def test_graph_with_more_states_than_a_gpu_block_has_threads(device):
    graph = make_random_graph(0, num_states=1100, num_arcs=4000, num_classes=3)
    assert_matches_reference(graph, torch.randn(3, 2, 3), [2, 1, 2], device)


@pytest.mark.parametrize(
    "segment_scores", [[-200, 230], [230, -200], [-200, 430, -200]], ids=["start", "end", "both"]
)
@pytest.mark.parametrize("frames_per_segment", [1, 10])
def test_best_path_survives_a_deficit_of_200_nats(device, segment_scores, frames_per_segment):
    # There are two paths. One repeats class 0, with score 0, and the other repeats class 1.
    graph = ft.Fsa.from_arcs([0, 0, 1, 1, 2, 2], [1, 2, 1, 3, 2, 3], [0, 1, 0, -1, 1, -1])
    best_path_scores = torch.tensor(segment_scores).repeat_interleave(frames_per_segment)
    num_frames = len(best_path_scores)
    scores = torch.zeros(6, num_frames, 2)
    scores[0, :, 1] = best_path_scores / frames_per_segment
    scores[1:] = torch.randn(5, num_frames, 2)  # The other lanes of the SIMD vector are ordinary.
    lengths = [num_frames] + [2] * 5
    assert_matches_reference(graph, scores, lengths, device)
    total = ft.total_score(graph.to(device), scores.to(device), lengths)[0]
    assert total.item() == pytest.approx(30, rel=1e-5)


@pytest.mark.parametrize("num_arcs", [1000, 50_000])
@pytest.mark.parametrize("logit_scale", [0.1, 3, 8])
def test_ordinary_scores_never_need_the_log_domain(monkeypatch, num_arcs, logit_scale):
    monkeypatch.setattr(log_domain, "run_forward_pass", None)
    graph = make_random_graph(1, num_states=50, num_arcs=num_arcs, num_classes=20)
    scores = (logit_scale * torch.randn(20, 300, 20)).log_softmax(-1)
    lengths = torch.randint(200, 301, (20,))
    frames = scores[0, : lengths[0]]
    expected_total, expected_posteriors, _ = compute_forward_backward(graph, frames)
    actual_total = ft.total_score(graph, scores, lengths)[0]
    assert actual_total.item() == pytest.approx(expected_total.item(), rel=1e-6)
    actual_posteriors = ft.frame_posteriors(graph, scores, lengths)[0, : lengths[0]]
    assert_close(actual_posteriors, expected_posteriors.float())


@pytest.mark.parametrize("batch_size", [3, 18])
def test_graph_with_single_arc_groups_uses_the_csr_steps(monkeypatch, batch_size):
    graph = make_random_graph(0, num_states=100, num_arcs=700, num_classes=50)
    scores = 3 * torch.randn(batch_size, 12, 50)
    lengths = torch.randint(6, 13, (batch_size,))
    frame_costs = torch.rand(scores.shape)
    arc_costs = torch.rand(graph.num_arcs)

    def compute_cost_and_gradient(graph):
        scores_with_grad = scores.clone().requires_grad_()
        costs = ft.expected_cost(graph, scores_with_grad, lengths, frame_costs, arc_costs)
        return costs, torch.autograd.grad(costs.sum(), scores_with_grad)

    expected = compute_cost_and_gradient(graph.replace())  # The copy has a separate cache.
    monkeypatch.setattr(graph_layout, "_MAX_CACHED_GROUPS", 0)
    monkeypatch.setattr(log_domain, "run_forward_pass", None)
    prepared_graph = PreparedGraphs.from_arguments(graph)
    _, csr_graphs = graph_layout.make_graph_layout(prepared_graph, "float32", tropical=False)
    assert csr_graphs is not None
    assert_matches_reference(graph, scores.clone(), lengths, "cpu")
    assert_close(compute_cost_and_gradient(graph), expected)


def test_states_with_identical_outgoing_arcs_match_the_reference(device):
    # States 1 and 2 are equivalent. State 3 differs from them only in its final score.
    graph = ft.Fsa.from_str(
        "0 1 0 -1\n0 2 1 -2\n0 3 1 -1\n"
        "1 2 2 -1\n1 0 1 0\n1 4 -1 -3\n"
        "2 0 1 0\n2 2 2 -1\n2 4 -1 -3\n"
        "3 0 1 0\n3 2 2 -1\n3 4 -1 -2\n"
        "4"
    )
    assert_matches_reference(graph, torch.randn(4, 5, 3), [5, 4, 1, 3], device)


def test_ctc_graphs_match_torch_ctc_loss(device):
    targets = [[1, 1, 2], [3], [2, 3, 2, 2], []]
    lengths = [7, 3, 9, 2]
    logits = torch.randn(4, 9, 4, device=device, requires_grad=True)
    graphs = ft.Fsa.stack(map(make_ctc_graph, targets)).to(device)
    actual = -ft.total_score(graphs, logits.log_softmax(-1), lengths)
    expected = torch.nn.functional.ctc_loss(
        logits.log_softmax(-1).transpose(0, 1),
        torch.tensor([label for target in targets for label in target], device=device),
        lengths,
        list(map(len, targets)),
        reduction="none",
    )
    assert_close(actual, expected, rtol=1e-5, atol=0)
    assert_close(
        torch.autograd.grad(actual.sum(), logits), torch.autograd.grad(expected.sum(), logits)
    )


def test_long_ctc_graphs_with_peaked_scores_match_the_reference(fast_device):
    targets = [torch.randint(1, 30, (label_count,)).tolist() for label_count in (400, 150)]
    graphs = ft.Fsa.stack(map(make_ctc_graph, targets))
    scores = (40 * torch.randn(2, 1500, 30)).log_softmax(-1)
    assert_matches_reference(graphs, scores, [1500, 900], fast_device)


@shared_and_stacked
def test_float64_inputs_keep_float64_precision(device, shared):
    graphs = make_batch_graphs(3, shared)
    graphs.scores = graphs.scores.double() / 3
    scores = torch.randn(3, 5, 4, dtype=torch.float64)
    assert_matches_reference(graphs, scores, [5, 2, 4], device, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_accumulated_in_float32(device, dtype):
    graph = make_random_graph(0).to(device)
    scores = torch.randn(2, 5, 4).to(device, dtype).requires_grad_()
    totals = ft.total_score(graph, scores, [5, 4])
    totals.sum().backward()
    assert_close(totals, ft.total_score(graph, scores.float(), [5, 4]), rtol=0, atol=0)
    assert scores.grad.dtype == dtype


@shared_and_stacked
def test_gradients_for_scores_and_arcs_pass_gradcheck(fast_device, shared):
    graphs = make_batch_graphs(3, shared, num_arcs=40).to(fast_device)
    scores = torch.randn(3, 4, 4).to(fast_device, torch.float64).requires_grad_()
    arc_scores = graphs.scores.double().requires_grad_()
    lengths = [4, 2, 3]

    def compute_totals_and_path_scores(scores, arc_scores):
        rescored_graphs = graphs.replace(scores=arc_scores)
        paths = ft.best_path(rescored_graphs, scores, lengths)
        path_scores = torch.stack([path.score for path in paths])
        return ft.total_score(rescored_graphs, scores, lengths), path_scores

    assert torch.autograd.gradcheck(compute_totals_and_path_scores, [scores, arc_scores])


@shared_and_stacked
def test_arc_gradients_are_weighted_arc_posteriors(device, shared):
    graphs = make_batch_graphs(3, shared)
    scores = torch.randn(3, 4, 4)
    scores[1, 1] = -INF
    lengths = [4, 2, 3]
    grad_output = [2.0, 1.0, -3.0]
    weighted_counts = []
    for index, length in enumerate(lengths):
        graph = graphs[index % len(graphs)]
        _, _, arc_counts = compute_forward_backward(graph, scores[index, :length])
        weighted_counts.append(grad_output[index] * arc_counts)
    expected = sum(weighted_counts) if shared else torch.cat(weighted_counts)

    device_graphs = graphs.to(device)
    device_graphs.scores.requires_grad_()
    totals = ft.total_score(device_graphs, scores.to(device), lengths)
    totals.backward(torch.tensor(grad_output, device=device))
    assert_close(device_graphs.scores.grad.cpu(), expected.float())


@shared_and_stacked
@pytest.mark.parametrize("nonfinite_value", [math.nan, INF])
def test_nonfinite_scores_affect_only_their_utterance(device, shared, nonfinite_value):
    graphs = make_batch_graphs(4, shared).to(device)
    lengths = [4, 2, 4, 3]
    finite_scores = torch.randn(4, 4, 5, device=device)
    scores = finite_scores.clone()
    scores[0, 1, 4] = nonfinite_value  # No arc has this class.
    scores[1, 2:] = nonfinite_value  # These frames are padding.
    scores[2, 1] = -INF  # This utterance has no path.
    totals = ft.total_score(graphs, scores.requires_grad_(), lengths)
    totals.backward(torch.tensor([1, 1, math.nan, 1], device=device))
    assert totals[0].isnan()
    assert scores.grad[0].isnan().all()
    assert totals[2] == -INF
    assert not scores.grad[2].any()
    assert torch.equal(totals[1::2], ft.total_score(graphs, finite_scores, lengths)[1::2])
    assert torch.equal(scores.grad[1::2], ft.frame_posteriors(graphs, finite_scores, lengths)[1::2])
    paths = ft.best_path(graphs, scores, lengths)
    assert [len(path.labels) for path in paths] == [0, 2, 0, 3]
    assert paths[0].score.isnan()
    assert paths[2].score == -INF


@shared_and_stacked
def test_posteriors_stay_normalised_with_very_negative_finite_scores(device, shared):
    graphs = make_batch_graphs(3, shared, num_arcs=40).to(device)
    scores = torch.randn(3, 5, 4, device=device)
    scores[:, 2] = -1e30
    posteriors = ft.frame_posteriors(graphs, scores, [5, 5, 4])
    assert_close(posteriors[:, :4].sum(2).cpu(), torch.ones(3, 4))


def test_empty_graphs_utterances_and_batches(device):
    scores = torch.randn(2, 3, 4, device=device)
    for text in ("", "0 0 1 0\n1"):
        pathless_graph = ft.Fsa.from_str(text).to(device)
        assert ft.total_score(pathless_graph, scores, [3, 0]).tolist() == [-INF, -INF]
        paths = ft.best_path(pathless_graph, scores, [3, 0])
        assert [path.labels for path in paths] == [[], []]
    empty_string_graph = ft.Fsa.from_str("0 1 -1 -2\n1").to(device)
    assert ft.total_score(empty_string_graph, scores, [3, 0]).tolist() == [-INF, -2]
    assert ft.best_path(empty_string_graph, scores[:, :0], [0, 0])[1].score == -2
    graph = make_random_graph(0).to(device)
    assert ft.frame_posteriors(graph, scores[:, :0], [0, 0]).shape == (2, 0, 4)
    assert ft.total_score(graph, scores[:0], []).shape == (0,)
    assert ft.best_path(graph, scores[:0], []) == []


def test_best_path_reads_plain_and_ragged_aux_labels(device):
    scores = torch.tensor([[[0.0, -9], [-9, 0]]], device=device)
    plain_graph = ft.Fsa.from_str("0 1 0 2 0\n0 1 1 1 0\n1 2 1 0 0\n2 3 -1 -1 0\n3").to(device)
    (path,) = ft.best_path(plain_graph, scores, [2])
    assert (path.labels, path.words, path.text, path.partial) == ([0, 1], [2], None, False)
    ragged_graph = ft.Fsa.from_str("0 1 0 [ 2 1 ] 0\n1 2 1 [ ] 0\n2 3 -1 [ 2 ] 0\n3").to(device)
    ragged_graph.word_symbols = ft.SymbolTable(["<eps>", "a", "b"])
    (path,) = ft.best_path(ragged_graph, scores, [2])
    assert (path.words, path.text) == ([2, 1, 2], "b a b")


def test_in_place_changes_to_a_graph_are_detected(device):
    graph = make_random_graph(0).to(device)
    scores = torch.randn(2, 3, 4, device=device)
    original_totals = ft.total_score(graph, scores, [3, 2])
    graph.scores.data += 1  # This does not increment the tensor's version counter.
    path_arc_counts = torch.tensor([4, 3], device=device)
    assert_close(ft.total_score(graph, scores, [3, 2]), original_totals + path_arc_counts)
    graph.labels[0] = 99
    with pytest.raises(ft.InputError, match=r"label 99|must be labelled -1"):
        ft.total_score(graph, scores, [3, 2])


@shared_and_stacked
@pytest.mark.parametrize("batch_size", [3, 10, 40])
def test_results_are_bitwise_independent_of_thread_count_and_strides(shared, batch_size):
    graphs = make_batch_graphs(batch_size, shared, num_arcs=60)
    strided_scores = torch.randn(20, batch_size, 4).transpose(0, 1)
    lengths = torch.randint(0, 21, (batch_size,))
    original_thread_count = torch.get_num_threads()
    results = []
    for thread_count, scores in ((1, strided_scores), (3, strided_scores.contiguous())):
        torch.set_num_threads(thread_count)
        with torch.inference_mode():
            results.append(ft.frame_posteriors(graphs, scores, lengths))
    torch.set_num_threads(original_thread_count)
    assert torch.equal(*results)


def send_total_score(queue):
    queue.put(ft.total_score(make_random_graph(0), torch.zeros(40, 1, 4), [1] * 40)[0].item())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_process_computes_the_same_total_as_its_parent():
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    send_total_score(queue)
    child = context.Process(target=send_total_score, args=(queue,), daemon=True)
    child.start()
    assert queue.get(timeout=60) == queue.get(timeout=60)


@pytest.mark.parametrize(
    ("invalid_arguments", "message"),
    [
        ({"scores": torch.zeros(2, 3, 3)}, "label 3, but the scores have only 3 columns"),
        ({"lengths": [3, 4]}, "utterance 1 has length 4, but the scores have 3 frames"),
        ({"lengths": [-1, 2]}, "utterance 0 has length -1"),
        ({"lengths": [3]}, r"lengths have shape \(1,\)"),
        ({"lengths": [1.0, 0.5]}, "lengths must be integers"),
        ({"scores": torch.zeros(3, 4)}, r"shape \(B, T, C\)"),
        ({"scores": torch.zeros(2, 3, 4, dtype=torch.int64)}, "floating-point"),
        (
            {"scores": torch.zeros(2, 3, 4, device="meta")},
            "graph is on cpu but the scores are on meta",
        ),
        ({"lengths": torch.zeros(2, device="meta")}, "lengths are on meta"),
        ({"graphs": ft.Fsa.stack([make_random_graph(0)] * 3)}, "3 graphs for 2 utterances"),
        ({"graphs": "0 1 -1 0\n1"}, "expected an Fsa"),
        (
            {"graphs": make_random_graph(0).replace(dst=make_random_graph(0).dst + 50)},
            "malformed graph: arc 0",
        ),
        ({"graphs": make_random_graph(0).replace(scores=torch.zeros(2))}, "scores has shape"),
    ],
)
@pytest.mark.parametrize("function", [ft.total_score, ft.frame_posteriors, ft.best_path])
def test_invalid_input_raises_an_error_that_names_the_cause(function, invalid_arguments, message):
    arguments = {"graphs": make_random_graph(0), "scores": torch.zeros(2, 3, 4), "lengths": [3, 2]}
    with pytest.raises(ft.InputError, match=message):
        function(**arguments | invalid_arguments)


def test_trellis_above_the_memory_limit_raises_an_input_error(device):
    graph = ft.Fsa.from_arcs([0, 0], [0, 10**6], [0, -1]).to(device)
    with pytest.raises(ft.InputError, match="limit is 4 GiB"):
        ft.best_path(graph, torch.zeros(1, 1000, 1, device=device), [1000])


def test_unknown_engine_name_raises_an_error_with_a_suggestion():
    with pytest.raises(ft.InputError, match="did you mean 'k2'"), ft.use_engine("K2"):
        pass
