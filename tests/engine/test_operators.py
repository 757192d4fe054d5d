"""Tests of the custom operators, through which `torch.compile` traces forward-backward."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from meta_device import META, simulate_gpu
from reference import make_random_graph
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.engine import inputs, operators

TEXTS = ["ab b", "a"]


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def compile_whole_function(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def compute_all_results(graphs, scores, lengths, frame_costs, arc_costs):
    return (
        ft.total_score(graphs, scores, lengths),
        ft.expected_cost(graphs, scores, lengths, frame_costs, arc_costs),
        ft.frame_posteriors(graphs, scores, lengths),
    )


def make_arguments(device, graph_count=1, dtype=torch.float32):
    """Return arguments for `compute_all_results`, with a non-finite and an empty utterance."""
    graphs = ft.Fsa.stack(make_random_graph(seed, num_arcs=30) for seed in range(graph_count))
    graphs = graphs.to(device)
    scores, frame_costs = torch.randn(2, 4, 3, 5, dtype=dtype, device=device).unbind()
    scores[1, 0, 0] = torch.nan
    arc_costs = torch.randn(graphs.num_arcs, device=device)
    graphs.scores.requires_grad_()
    scores, frame_costs, arc_costs = (
        tensor.clone().requires_grad_() for tensor in (scores, frame_costs, arc_costs)
    )
    return graphs, scores, torch.tensor([3, 2, 0, 2]), frame_costs, arc_costs


@pytest.mark.parametrize(("graph_count", "dtype"), [(1, torch.float32), (4, torch.bfloat16)])
def test_compiled_results_and_gradients_equal_the_eager_ones(device, graph_count, dtype):
    arguments = graphs, scores, _, frame_costs, arc_costs = make_arguments(
        device, graph_count, dtype
    )
    grad_outputs = torch.randn(2, 4, device=device).unbind()

    def compute_results_and_gradients(function):
        results = function(*arguments)
        assert not results[2].requires_grad
        leaves = scores, graphs.scores, frame_costs, arc_costs
        return results, torch.autograd.grad(results[:2], leaves, grad_outputs)

    expected = compute_results_and_gradients(compute_all_results)
    actual = compute_results_and_gradients(compile_whole_function(compute_all_results))
    assert all(gradient.nan_to_num().any() for gradient in expected[1])
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_the_default_options_give_no_graph_break():
    explanation = torch._dynamo.explain(compute_all_results)(*make_arguments("cpu"))
    assert (explanation.graph_count, explanation.graph_break_count) == (1, 0)


@pytest.mark.parametrize("with_costs", [False, True])
def test_the_operators_pass_opcheck(with_costs):
    graphs, scores, lengths, *costs = make_arguments("cpu", dtype=torch.float64)
    scores.data.nan_to_num_()
    lengths[2] = 3
    costs = costs if with_costs else [None, None]
    arguments = operators.make_operator_arguments(graphs, scores, lengths, *costs)
    torch.library.opcheck(operators.run_forward_backward, (*arguments, True))
    arguments = [item.detach() if torch.is_tensor(item) else item for item in arguments]
    torch.library.opcheck(operators.run_forward_backward, (*arguments, False))
    arguments += [torch.tensor(0), torch.randn(4), with_costs]
    torch.library.opcheck(operators.compute_arc_gradients, arguments)


def compute_mmi_loss(logits, lengths, numerators, denominator):
    scores = logits.log_softmax(-1)
    denominator_scores = ft.total_score(denominator, scores, lengths)
    return (denominator_scores - ft.total_score(numerators, scores, lengths)).sum()


def test_new_batches_reuse_the_compiled_step_and_the_denominator_tables():
    lang = ft.Lang.build(TEXTS)
    counter = CompileCounterWithBackend("aot_eager")
    compute_compiled_loss = compile_whole_function(compute_mmi_loss, counter)
    for step in range(5):
        texts = [" ".join(["ab"] * (1 + step)), *["b"] * (1 + step)]
        logits = torch.randn(len(texts), 20 + step, lang.num_classes, requires_grad=True)
        lengths = torch.arange(len(texts)).neg() + 20 + step
        numerators = lang.numerator(texts)
        with mock.patch.object(inputs, "validate_fsa", wraps=inputs.validate_fsa) as validate_fsa:
            actual = compute_compiled_loss(logits, lengths, numerators, lang.denominator)
        assert validate_fsa.call_count == (2 if step == 0 else 1)
        expected = ft.SequenceLoss(lang)(logits.log_softmax(-1), lengths, texts).sum()
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))
    assert counter.frame_count == 2  # The second compilation has dynamic sizes.


@pytest.mark.parametrize(
    ("make_context", "fullgraph"), [(torch.no_grad, True), (torch.inference_mode, False)]
)
def test_a_compiled_function_detects_edited_arcs_and_takes_lists_of_lengths(
    make_context, fullgraph
):
    graph = ft.Fsa.from_str("0 0 0 0\n0 1 -1 0\n1")
    counter = CompileCounterWithBackend("aot_eager")
    compute_totals = torch.compile(ft.total_score, backend=counter, fullgraph=fullgraph)
    with make_context():
        for length in range(2, 6):
            graph.scores.numpy()[0] = -length
            assert compute_totals(graph, torch.zeros(1, 6, 1), [length]).item() == -(length**2)
    assert counter.frame_count <= 2


def test_the_tables_of_a_graph_are_released_with_it():
    graph = make_random_graph(0)
    arguments = operators.make_operator_arguments(graph, torch.zeros(1, 2, 4), [2], None, None)
    operators.run_forward_backward(*arguments, True)
    tables = weakref.ref(operators._GRAPH_CACHES[graph.scores]["graphs"])
    del graph, arguments
    gc.collect()
    assert tables() is None


def test_a_compiled_function_validates_its_arguments_at_each_call():
    compute_totals = compile_whole_function(ft.total_score)
    arguments = make_random_graph(0), torch.zeros(1, 2, 4)
    compute_totals(*arguments, torch.tensor([2]))
    with pytest.raises(ft.InputError, match="utterance 0 has length 3"):
        compute_totals(*arguments, torch.tensor([3]))
    with pytest.raises(ft.InputError, match=r"must have shape \(B, T, C\)"):
        torch.compile(ft.total_score, backend="aot_eager")(arguments[0], torch.zeros(2, 4), [2])


def test_a_compiled_function_leaves_the_arcs_of_a_lazy_copy_deferred():
    graph = make_random_graph(0, num_arcs=30)
    lazy_copy = inputs.copy_to_device(graph, torch.device("cpu", 0))
    arguments = torch.randn(2, 3, 4), torch.tensor([3, 2])
    counter = CompileCounterWithBackend("aot_eager")
    compute_totals = torch.compile(ft.total_score, backend=counter)
    assert_close(compute_totals(lazy_copy, *arguments), ft.total_score(graph, *arguments))
    assert counter.frame_count == 1
    assert lazy_copy.has_deferred_arcs
    lazy_copy.scores = graph.scores = graph.scores - 1
    assert_close(compute_totals(lazy_copy, *arguments), ft.total_score(graph, *arguments))


def test_the_operator_makes_no_host_read_for_a_lazy_copy():
    pytest.importorskip("triton")
    with simulate_gpu() as traffic:
        graph = inputs.copy_to_device(make_random_graph(0), META)
        scores = torch.empty(2, 3, 4, device=META)
        arguments = operators.make_operator_arguments(graph, scores, [3, 2], None, None)
        for _ in range(2):
            # On `META`, the dispatcher would select the fake implementation.
            operators.run_forward_backward._init_fn(*arguments, True)
    assert traffic.launches["fill_trellis_in_registers"] == 2
    assert traffic.host_reads == []


def test_the_compiled_backward_pass_uses_the_engine_of_its_forward_pass(monkeypatch):
    pytest.importorskip("triton")
    graph = make_random_graph(0, num_arcs=30)
    graph.scores.requires_grad_()
    backend = "fsa_train.engine.gpu.backend"
    results = torch.zeros(1, 1, dtype=torch.float64), None
    monkeypatch.setattr(f"{backend}.compute_forward_backward", lambda *_: results)
    gradient = torch.full((graph.num_arcs,), 7.0)
    monkeypatch.setattr(f"{backend}.compute_arc_gradients", lambda *_: gradient)
    with ft.use_engine("triton"):
        totals = compile_whole_function(ft.total_score)(graph, torch.zeros(1, 2, 4), [2])
    totals.backward()
    assert graph.scores.grad.unique().tolist() == [7]


def test_a_back_end_can_use_autograd_inside_the_operators(monkeypatch):
    # The k2 back end computes its gradients in this way, and in float32.
    @torch.enable_grad()
    def differentiate_square(tensor):
        leaf = tensor.detach().float().requires_grad_()
        return torch.autograd.grad(leaf.square().sum(), leaf)[0]

    backend = mock.Mock(
        compute_forward_backward=lambda batch, _: (
            torch.zeros(1, 1, dtype=torch.float64),
            differentiate_square(batch.scores)[None],
        ),
        compute_arc_gradients=lambda batch, _: differentiate_square(batch.graphs.scores),
    )
    monkeypatch.setattr(operators, "get_backend", lambda device: backend)
    graph = make_random_graph(0)
    leaves = torch.randn(1, 2, 4, dtype=torch.float64), graph.scores
    for leaf in leaves:
        leaf.requires_grad_()
    total = compile_whole_function(ft.total_score)(graph, leaves[0], [2])
    expected = tuple(differentiate_square(leaf).to(leaf.dtype) for leaf in leaves)
    assert_close(torch.autograd.grad(total, leaves), expected)
