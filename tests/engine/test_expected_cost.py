"""Tests of forward-backward in the expectation semiring, on each back end."""

import pytest
import torch
from reference import (
    INF,
    compute_forward_backward,
    enumerate_paths,
    make_ctc_graph,
    make_random_graph,
)
from torch.testing import assert_close

import fsa_train as ft

EXTRA_GPU_IMPLEMENTATIONS = ("sparse",)


def compute_cost_by_enumeration(graph, scores, frame_costs, arc_costs):
    """Return one utterance's expected cost, differentiably, from a list of all of its paths."""
    num_frames = len(scores)
    paths = torch.tensor(
        [path for path in enumerate_paths(graph, num_frames) if len(path) == num_frames + 1]
    )
    if not len(paths):
        return scores[:0].sum()
    frames = torch.arange(num_frames)
    labels = graph.labels[paths[:, :-1]].long()
    path_scores = graph.scores[paths].sum(1) + scores[frames, labels].sum(1)
    path_costs = arc_costs[paths].sum(1) + frame_costs[frames, labels].sum(1)
    return path_scores.softmax(0) @ path_costs


@pytest.mark.parametrize("graph_count", [1, 4], ids=["shared", "stacked"])
def test_value_and_all_four_gradients_match_enumeration(device, graph_count):
    graphs = ft.Fsa.stack(make_random_graph(seed + 3, num_arcs=26) for seed in range(graph_count))
    lengths = [4, 1, 0, 3]
    shapes = graphs.scores.shape, (4, 4, 4), (4, 4, 4), graphs.scores.shape
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    graphs.scores, scores, frame_costs, graphs.costs = inputs
    expected_costs = []
    for index, length in enumerate(lengths):
        graph = graphs[index % graph_count]
        expected_costs.append(
            compute_cost_by_enumeration(
                graph, scores[index, :length], frame_costs[index, :length], graph.costs
            )
        )
    expected = torch.stack(expected_costs)

    frame_mask = (torch.arange(4) < torch.tensor(lengths)[:, None])[..., None]
    padded_scores = scores.where(frame_mask, torch.nan).to(device)
    padded_costs = frame_costs.where(frame_mask, torch.nan).to(device)
    actual = ft.expected_cost(
        graphs.to(device), padded_scores, lengths, padded_costs, graphs.costs.to(device)
    ).cpu()
    assert_close(actual, expected)
    grad_output = torch.randn(4).double()
    assert_close(
        torch.autograd.grad(actual, inputs, grad_output),
        torch.autograd.grad(expected, inputs, grad_output),
    )


def test_value_and_arc_gradients_match_hand_computed_values(device):
    # The paths differ in length, so a self-loop on state 3 consumes the shorter ones' last frame.
    src = [0, 0, 1, 1, 2, 3, 3]
    dst = [1, 2, 2, 3, 3, 3, 4]
    labels = [0, 0, 0, 0, 0, 0, -1]
    arc_scores = torch.tensor([2, 2, 0.5, 0.5, 3, 1, 1]).log().requires_grad_()
    graph = ft.Fsa.from_arcs(src, dst, labels, arc_scores).to(device)
    arc_costs = torch.tensor([1.0, 0, 2, 2, 1, 0, 0], device=device)
    cost = ft.expected_cost(graph, torch.zeros(1, 3, 1, device=device), [3], arc_costs=arc_costs)
    assert cost.item() == pytest.approx(2.1)
    (gradient,) = torch.autograd.grad(cost, arc_scores)
    assert gradient[:5].tolist() == pytest.approx([0.66, -0.66, 0.57, 0.09, -0.09], abs=1e-5)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("logit_scale", [1, 30])
def test_float32_stays_accurate_over_long_utterances(fast_device, stacked, logit_scale):
    graph = make_random_graph(0, 40, 400, 8)
    graphs = ft.Fsa.stack([graph] * 3) if stacked else graph
    scores = (logit_scale * torch.randn(3, 1500, 8)).log_softmax(-1)
    costs = 5 + torch.rand(3, 1500, 8)
    lengths = [1500, 40, 900]
    device_scores = scores.to(fast_device).requires_grad_()
    actual = ft.expected_cost(graphs.to(fast_device), device_scores, lengths, costs.to(fast_device))
    actual.sum().backward()
    step = 1e-5
    for index, length in enumerate(lengths):
        # The expected cost's gradient is the derivative of the posteriors in the direction of the
        # costs, which a central difference approximates.
        frame_scores = scores[index, :length].double()
        frame_costs = costs[index, :length].double()
        _, upper_posteriors, _ = compute_forward_backward(graph, frame_scores + step * frame_costs)
        _, lower_posteriors, _ = compute_forward_backward(graph, frame_scores - step * frame_costs)
        expected = ((upper_posteriors + lower_posteriors) / 2 * frame_costs).sum()
        assert actual[index].item() == pytest.approx(expected.item(), rel=1e-5)
        actual_gradient = device_scores.grad[index, :length].cpu().double()
        expected_gradient = (upper_posteriors - lower_posteriors) / (2 * step)
        assert_close(actual_gradient, expected_gradient, rtol=0, atol=1e-4)


def test_nan_or_no_path_affects_only_that_utterance(device):
    graph = make_ctc_graph([1, 2]).to(device)
    lengths = [3, 1, 3, 3]  # Utterance 1 is too short for two labels.
    scores = torch.randn(4, 3, 3)
    scores[2, 1, 0] = torch.nan
    scores[3, :, 0] = -INF
    scores = scores.to(device).requires_grad_()
    costs = ft.expected_cost(graph, scores, lengths, torch.ones(4, 3, 3, device=device))
    assert_close(costs.cpu(), torch.tensor([3, 0, torch.nan, 3]), equal_nan=True)
    costs.sum().backward()
    assert_close(scores.grad[[0, 1, 3]].cpu(), torch.zeros(3, 3, 3))


def test_in_place_change_to_arc_costs_is_detected():
    graph = make_random_graph(0)
    scores = torch.randn(4, 3, 4)
    arc_costs = torch.ones(34)
    for expected in (4.0, 8.0):
        actual = ft.expected_cost(graph, scores, [3] * 4, arc_costs=arc_costs)
        assert actual.tolist() == pytest.approx([expected] * 4)
        arc_costs *= 2


@pytest.mark.parametrize(
    ("cost_arguments", "message"),
    [
        ({}, "needs frame_costs, arc_costs or both"),
        ({"frame_costs": torch.ones(1, 3)}, r"frame_costs must have shape \(1, 3, 4\)"),
        ({"arc_costs": torch.ones(3)}, r"arc_costs must have shape \(34,\)"),
        ({"arc_costs": torch.full((34,), INF)}, r"must be finite, but arc_costs\[0\] is inf"),
    ],
)
def test_invalid_costs_raise_an_input_error(cost_arguments, message):
    with pytest.raises(ft.InputError, match=message):
        ft.expected_cost(make_random_graph(0), torch.zeros(1, 3, 4), [3], **cost_arguments)
