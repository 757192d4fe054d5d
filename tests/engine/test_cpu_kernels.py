"""Tests of the CPU's dense blocks and hubs, and of its kernel for numerators."""

import functools
import math
import random

import pytest
import torch
from reference import compute_forward_backward, make_ctc_graph, make_random_graph
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.engine.cpu import log_domain
from fsa_train.engine.cpu.graph_layout import make_graph_layout
from fsa_train.engine.fallbacks import count_fallbacks
from fsa_train.engine.inputs import PreparedGraphs

PHONE_COUNT = 20


@functools.cache
def make_lang(topology):
    rng = random.Random(0)
    phones = [f"p{index}" for index in range(PHONE_COUNT)]
    # Alternative pronunciations give states with more incoming arcs than there are slots.
    lexicon = {f"w{index}": [rng.choices(phones, k=3) for _ in range(3)] for index in range(40)}
    return ft.Lang.build(list(lexicon), lexicon, topology=topology)


def make_layout(graph):
    layout, _ = make_graph_layout(PreparedGraphs.from_arguments(graph), "float32", tropical=False)
    return layout


def make_padded_scores(batch_size, frame_count, class_count, dtype=torch.float32):
    """Return scores (B, T, C) whose padding is NaN, and their lengths (B,)."""
    scores = 3 * torch.randn(batch_size, frame_count, class_count, dtype=dtype)
    lengths = torch.randint(frame_count // 2, frame_count + 1, (batch_size,))
    scores[torch.arange(frame_count) >= lengths[:, None]] = torch.nan
    return scores, lengths


def assert_matches_reference(graphs, scores, lengths, tolerance):
    scores = scores.clone().requires_grad_()
    totals = ft.total_score(graphs, scores, lengths)
    (posteriors,) = torch.autograd.grad(totals.sum(), scores)
    for index, length in enumerate(lengths):
        graph = graphs[index % len(graphs)]
        total, expected_posteriors, _ = compute_forward_backward(graph, scores[index, :length])
        assert_close(totals[index].double(), total, rtol=tolerance, atol=tolerance)
        actual_posteriors = posteriors[index, :length].double()
        assert_close(actual_posteriors, expected_posteriors, rtol=0, atol=tolerance)
        assert not posteriors[index, length:].any()


@pytest.fixture
def log_domain_calls(monkeypatch):
    """Return a list that receives the frame count of each utterance run in the log domain."""
    frame_counts = []
    run_forward_pass = log_domain.run_forward_pass

    def record_call(incoming, scores, alphas):
        frame_counts.append(len(scores))
        run_forward_pass(incoming, scores, alphas)

    monkeypatch.setattr(log_domain, "run_forward_pass", record_call)
    return frame_counts


def test_ctc_bigram_has_one_dense_row_for_each_unit():
    lang = make_lang("ctc")
    layout = make_layout(lang.denominator)
    unit_count = lang.num_classes - 1
    assert len(layout.hubs) == 2 * unit_count
    assert len(layout.dense_to_states.rows) == unit_count + 1  # The start state has one too.
    assert len(layout.dense_to_states.columns) == unit_count


@pytest.mark.parametrize("batch_size", [1, 3, 7, 8, 21])
@pytest.mark.parametrize("topology", ["ctc", "chain"])
def test_dense_blocks_match_the_reference(topology, batch_size):
    lang = make_lang(topology)
    assert len(make_layout(lang.denominator).dense_to_states.rows) > 16
    scores, lengths = make_padded_scores(batch_size, 10, lang.num_classes)
    with count_fallbacks() as counts:
        assert_matches_reference(lang.denominator, scores, lengths, 1e-5)
    assert (counts["attempted"], counts["float64"]) == (batch_size, 0)


def test_dense_block_sums_parallel_arcs_in_float64():
    graph = make_random_graph(0, num_states=19, num_arcs=2000, num_classes=2)
    assert len(make_layout(graph).dense_to_states.rows) == 19
    scores, lengths = make_padded_scores(3, 8, 2, torch.float64)
    assert_matches_reference(graph, scores, lengths, 1e-12)


def test_dense_blocks_give_the_same_bits_for_every_batch_size():
    lang = make_lang("ctc")
    scores, lengths = make_padded_scores(16, 10, lang.num_classes)
    expected = ft.frame_posteriors(lang.denominator, scores, lengths)
    for size in (1, 3, 7):
        actual = ft.frame_posteriors(lang.denominator, scores[:size], lengths[:size])
        assert torch.equal(actual, expected[:size])


def test_expected_cost_with_dense_blocks_matches_the_log_domain(log_domain_calls):
    lang = make_lang("ctc")
    scores, lengths = make_padded_scores(5, 12, lang.num_classes)
    costs = torch.rand(scores.shape)
    results = []
    for graphs in (lang.denominator, ft.Fsa.stack([lang.denominator] * 5)):
        assert not log_domain_calls
        expected_costs = ft.expected_cost(graphs, scores.requires_grad_(), lengths, costs)
        results.append((expected_costs, *torch.autograd.grad(expected_costs.sum(), scores)))
    assert len(log_domain_calls) == 5
    assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-12)])
@pytest.mark.parametrize("topology", ["ctc", "chain", "hmm"])
def test_numerators_match_the_reference_without_the_log_domain(
    log_domain_calls, topology, dtype, tolerance
):
    lang = make_lang(topology)
    graphs = lang.numerator([lang.word_ids(text) for text in ("w0 w1 w2", "w3", "w4 w4")])
    scores, lengths = make_padded_scores(3, 60, lang.num_classes, dtype)
    assert_matches_reference(graphs, scores, lengths, tolerance)
    assert not log_domain_calls


@pytest.mark.parametrize(
    ("deficit", "frame_count", "is_fallback"),
    [(1200, 10, False), (1400, 10, True), (690, 1, False), (720, 1, True)],
)
@pytest.mark.parametrize("lead", [-5, 30])
def test_trailing_path_falls_back_only_beyond_the_underflow_bound(
    log_domain_calls, deficit, frame_count, is_fallback, lead
):
    # One path repeats class 0. The other repeats class 1, trails by `deficit`, and ends at `lead`.
    graph = ft.Fsa.from_arcs([0, 0, 1, 1, 2, 2], [1, 2, 1, 3, 2, 3], [0, 1, 0, -1, 1, -1])
    scores = torch.zeros(1, frame_count + 10, 2, dtype=torch.float64)
    scores[0, :frame_count, 1] = -deficit / frame_count
    scores[0, frame_count:, 1] = (deficit + lead) / 10
    assert_matches_reference(graph, scores, [frame_count + 10], 1e-11)
    assert bool(log_domain_calls) == is_fallback


@pytest.mark.parametrize("arc_score", [-690, -720, -2000])
def test_path_through_an_arc_whose_weight_underflows_is_not_lost(arc_score):
    arcs = [0, 0, 1, 1, 2, 2], [1, 2, 1, 3, 2, 3], [0, 1, 0, -1, 1, -1]
    graph = ft.Fsa.from_arcs(*arcs, [0, arc_score, 0, 0, 0, 0])
    scores = torch.zeros(1, 10, 2)
    scores[0, :, 1] = -arc_score / 10
    assert ft.total_score(graph, scores, [10]).item() == pytest.approx(math.log(2), rel=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_underflow_bound_holds_near_the_limits_of_float64(log_domain_calls, seed):
    torch.manual_seed(seed)
    graphs = ft.Fsa.stack(make_ctc_graph(torch.randint(1, 5, (8,)).tolist()) for _ in range(8))
    scales = torch.logspace(1.5, 3, 8, dtype=torch.float64)[:, None, None]
    scores = scales * torch.randn(8, 30, 5, dtype=torch.float64)
    scores[torch.rand(scores.shape) < 0.02 * (seed % 2)] = -torch.inf
    assert_matches_reference(graphs, scores, [30] * 8, 1e-10)
    assert 0 < len(log_domain_calls) < 8
