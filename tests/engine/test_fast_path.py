"""Tests that the kernels on rescaled probabilities are accurate, and fall back only if they must.

A trained model's scores are the difficult case: at many frames, the best class is one that the
graph forbids. The margin is the number of nats by which it exceeds the class of the best path.
"""

import functools
import random

import pytest
import torch
from reference import compute_forward_backward, make_random_graph
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.engine.cpu.graph_layout import make_graph_layout
from fsa_train.engine.fallbacks import count_fallbacks
from fsa_train.engine.inputs import PreparedGraphs


@functools.cache
def make_biphone_denominator(topology="chain"):
    rng = random.Random(0)
    phones = [f"p{index}" for index in range(10)]
    lexicon = {f"w{index}": [rng.choices(phones, k=4)] for index in range(60)}
    lang = ft.Lang.build(list(lexicon), lexicon, topology=topology, biphone_classes=102)
    return lang.denominator


def make_trained_scores(graph, batch_size, frame_count, margin):
    """Return scores (B, T, C) in which a random class exceeds the best path's by about `margin`."""
    num_classes = int(graph.labels.max()) + 1
    noise = 2 * torch.randn(batch_size, frame_count, num_classes)
    paths = ft.best_path(graph, noise, [frame_count] * batch_size)
    path_classes = torch.tensor([path.labels for path in paths])[..., None]
    logits = noise.scatter_add(2, path_classes, torch.full(path_classes.shape, 8.0))
    # The second class of a phone can follow only its first, so the graph usually forbids it.
    forbidden_classes = 2 * torch.randint(num_classes // 2, path_classes.shape) + 1
    logits = logits.scatter_add(2, forbidden_classes, torch.full(path_classes.shape, 8.0 + margin))
    return logits.log_softmax(2)


def check_results_and_count_fallbacks(graph, scores, lengths):
    """Compare totals and posteriors with the float64 reference.

    Returns:
        The numbers of utterances attempted, computed in float64, and computed in the log domain.
    """
    scores_with_grad = scores.clone().requires_grad_()
    with count_fallbacks() as counts:
        totals = ft.total_score(graph, scores_with_grad, lengths)
    (posteriors,) = torch.autograd.grad(totals.sum(), scores_with_grad)
    for index, length in enumerate(lengths):
        frames = scores[index, :length]
        expected_total, expected_posteriors, _ = compute_forward_backward(graph, frames)
        assert_close(totals[index].double(), expected_total, rtol=1e-6, atol=1e-5)
        assert_close(posteriors[index, :length].double(), expected_posteriors, rtol=0, atol=5e-5)
        assert not posteriors[index, length:].any()
    return counts["attempted"], counts["float64"], counts["log domain"]


@pytest.mark.parametrize(
    ("margin", "expected_counts"), [(25, (6, 0, 0)), (120, (6, 6, 0)), (2000, (6, 6, 6))]
)
def test_each_fallback_is_accurate_and_runs_only_when_needed(margin, expected_counts):
    graph = make_biphone_denominator()
    scores = make_trained_scores(graph, 6, 60, margin)
    lengths = [60, 50, 60, 45, 59, 60]
    assert check_results_and_count_fallbacks(graph, scores, lengths) == expected_counts


@pytest.mark.parametrize("batch_size", [2, 5, 8, 9, 17, 27])
@pytest.mark.parametrize("topology", ["chain", "hmm"])
def test_hubs_and_tiled_transposes_are_accurate_with_nan_padding(topology, batch_size):
    graph = make_biphone_denominator(topology)
    layout, _ = make_graph_layout(PreparedGraphs.from_arguments(graph), "float32", tropical=False)
    assert len(layout.hubs) > 0
    scores = 3 * torch.randn(batch_size, 9, 104)
    lengths = torch.randint(3, 10, (batch_size,))
    scores[torch.arange(9) >= lengths[:, None]] = torch.nan
    assert check_results_and_count_fallbacks(graph, scores, lengths.tolist()) == (batch_size, 0, 0)


@pytest.mark.parametrize("seed", range(12))
def test_underflow_bound_holds_near_the_limits_of_float32(seed):
    spread = 40 if seed % 2 else 2
    graph = make_random_graph(seed, num_states=8, num_arcs=20, num_classes=9, spread=spread)
    scales = torch.linspace(10, 70, 16)[:, None, None]
    check_results_and_count_fallbacks(graph, scales * torch.randn(16, 12, 9), [12] * 16)


@pytest.mark.parametrize(
    ("margin", "cost_scale", "float64_count"), [(25, 1, 0), (120, 1, 5), (5, 1e12, 5)]
)
def test_expected_cost_does_not_fall_back_to_the_log_domain(margin, cost_scale, float64_count):
    graph = make_biphone_denominator()
    scores = make_trained_scores(graph, 5, 40, margin).requires_grad_()
    costs = cost_scale * torch.rand(scores.shape)
    with count_fallbacks() as counts:
        actual = ft.expected_cost(graph, scores, [40] * 5, costs)
    assert counts["float64"] == float64_count
    assert counts["log domain"] == 0
    # A stack of graphs always runs in the log domain.
    expected = ft.expected_cost(ft.Fsa.stack([graph] * 5), scores.double(), [40] * 5, costs)
    assert_close(actual, expected.float(), rtol=1e-5, atol=0)
    actual_gradient = torch.autograd.grad(actual.sum(), scores)
    expected_gradient = torch.autograd.grad(expected.sum(), scores)
    assert_close(actual_gradient, expected_gradient, rtol=0, atol=1e-4 * cost_scale)


@pytest.mark.parametrize("margin", [25, 60])
@pytest.mark.gpu
def test_gpu_matmul_kernel_stays_within_its_underflow_bound(monkeypatch, device, margin):
    monkeypatch.setattr("fsa_train.engine.gpu.matmul_forward_backward._MIN_ARC_COUNT", 0)
    graph = make_biphone_denominator()
    with ft.use_engine("native"):
        scores = make_trained_scores(graph, 4, 60, margin)
    with count_fallbacks() as counts:
        actual = ft.total_score(graph.to(device), scores.double().to(device), [60] * 4)
    assert (counts["attempted"], counts["log domain"]) == (4, 0)
    expected = [compute_forward_backward(graph, frames)[0] for frames in scores]
    assert_close(actual.cpu(), torch.stack(expected))


def test_each_epoch_logs_its_fallbacks(trained):
    assert (trained / "log.txt").read_text().count("0.0% to float64 and 0.0% to the log") == 8
