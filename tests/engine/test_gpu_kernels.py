"""Tests specific to the GPU back end. Every test that takes `device` also checks its results.

Run as a script, this file compiles every kernel for sm_90, which needs no GPU.
"""

import itertools
import os
import random
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from reference import compute_forward_backward, make_random_graph
from torch.testing import assert_close

import fsa_train as ft
from benchmarks import gpu
from fsa_train.engine.fallbacks import count_fallbacks
from fsa_train.engine.inputs import IntersectionInputs, PreparedGraphs
from fsa_train.engine.search_types import BeamOptions
from fsa_train.lattice.arcs import compute_total_scores
from fsa_train.objectives.registry import OBJECTIVES

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu
EXTRA_GPU_IMPLEMENTATIONS = "sparse", "dense"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_bigram(unit_count, topology="ctc"):
    """Return the denominator of a bigram over `unit_count` units, some of which never occur."""
    rng = random.Random(0)
    units = [f"p{index}" for index in range(unit_count)]
    texts = [" ".join(rng.choices(units[3:], k=20)) for _ in range(unit_count)]
    lexicon = {unit: [[unit]] for unit in units}
    return ft.Lang.build(texts, lexicon, topology=topology).denominator


def compile_and_check_kernel(kernel, grid, *arguments, **options):
    """Stand in for `start_kernel`: compile the kernel, check its PTX, and print its name."""
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    ptx = compiled.asm["ptx"]
    for atomic in re.findall(r"\b(?:atom|red)\.\S+", ptx):
        assert re.search(r"\.(max|min)\.", atomic), f"the result of {atomic} depends on its order"
    assert "ld.global.nc" not in ptx, "a non-coherent load would miss other threads' writes"
    print(kernel.__name__, len(compiled.asm["cubin"]))
    if kernel.__name__ == "search_frames":
        # Report a finished search with no links, so that the host's loop ends.
        for name in ("token_counts", "link_splits"):
            arguments[kernel.arg_names.index(name)].zero_()


def compile_all_kernels():
    """Call every GPU function, with each launch replaced by a compilation for sm_90."""
    import triton
    from triton.backends.compiler import GPUTarget

    from fsa_train.engine.gpu import backend, beam_search, trellis
    from fsa_train.jit import triton_launch
    from fsa_train.scorers.kernels import gpu as scorer_kernels

    driver = mock.Mock(
        get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32)
    )
    triton.runtime.driver.set_active(driver)
    triton_launch.start_kernel = compile_and_check_kernel
    trellis._get_memory_budget = lambda device: 2**30

    # A graph's size is its numbers of states and arcs. The first case takes the sparse kernel's
    # smaller row block, and the others take its larger block and the register kernel.
    cases = [
        (torch.float64, (6, 5000)),
        *itertools.product((torch.float32, torch.float64), ((2000, 30), (6, 30))),
    ]
    for dtype, graph_size in cases:
        graph = make_random_graph(0, *graph_size)
        graph.scores = graph.scores.to(dtype).requires_grad_()
        scores = torch.zeros(2, 3, 4, dtype=dtype, requires_grad=True)
        with ft.use_engine("triton"):
            ft.total_score(graph, scores, [3, 2]).sum().backward()
            ft.expected_cost(graph, scores, [3, 2], scores, graph.scores).sum().backward()
            inputs = IntersectionInputs.from_arguments(graph, scores, [3, 2])
            backend.find_best_path_arcs(inputs)
            with mock.patch.object(beam_search, "join_chunks"):
                backend.run_beam_search(inputs, BeamOptions.from_arguments(20, 8, 30, 10000))

    bigram = make_bigram(500)
    for dtype in (torch.float32, torch.float64):
        with ft.use_engine("triton"):
            ft.total_score(bigram, torch.zeros(2, 3, 501, dtype=dtype), [3, 2])

    lattice = ft.intersect(graph, scores, [3, 2])
    with ft.use_engine("triton"):
        lattice.total_score().sum().backward()
        compute_total_scores(lattice.fsa, tropical=True)

    for dtype, width, tanh in ((torch.bfloat16, 64, False), (torch.float32, 5, True)):
        projected = torch.zeros(2, 3, 3, 2, width, dtype=dtype)
        gates = torch.zeros(4, 2, width)
        arguments = projected, projected[:, :, 0], gates, torch.tensor([3, 2]), 1.0, tanh
        outputs, cells = scorer_kernels.run_sru_forward(*arguments)
        scorer_kernels.run_sru_backward(*arguments, cells, grad_output=outputs)
    keys = torch.zeros(2, 3, 3, 100)
    scorer_kernels.compute_attention(keys, keys, keys[0], keys[0, 0, 0])


def test_kernels_compile_for_sm_90():
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    kernel_names = {line.split()[0] for line in result.stdout.splitlines()}
    assert kernel_names == {
        "fill_trellis_in_registers",
        "fill_trellis_by_sparse_products",
        "fill_trellis_by_dense_products",
        "accumulate_frame_posteriors",
        "accumulate_arc_gradients",
        "trace_best_paths",
        "search_frames",
        "mark_links_within_beam",
        "propagate_state_values",
        "compute_sru_outputs",
        "compute_sru_gradients",
        "compute_attention_weights",
    }


@pytest.mark.parametrize("graph_count", [1, 3], ids=["shared", "stacked"])
def test_splitting_a_batch_to_fit_memory_keeps_the_results(monkeypatch, device, graph_count):
    graphs = ft.Fsa.stack(make_random_graph(seed) for seed in range(graph_count)).to(device)
    graphs.scores.requires_grad_()
    scores = torch.randn(3, 3, 4, device=device).requires_grad_()
    lengths = [2, 3, 1]

    def compute_results():
        totals = ft.total_score(graphs, scores, lengths)
        labels = [path.labels for path in ft.best_path(graphs, scores, lengths)]
        return totals, torch.autograd.grad(totals.sum(), (scores, graphs.scores)), labels

    expected = compute_results()
    monkeypatch.setattr("fsa_train.engine.gpu.trellis._get_memory_budget", lambda device: 1)
    assert_close(compute_results(), expected)


@pytest.mark.parametrize("score_scale", [0.1, 3, 20, 80, 300, 1000])
def test_matmul_totals_are_exact_or_nan(monkeypatch, score_scale):
    from fsa_train.engine.gpu import matmul_forward_backward

    monkeypatch.setattr("fsa_train.engine.gpu.matmul_forward_backward._MIN_ARC_COUNT", 0)
    if DEVICE == "cpu":  # The interpreter's time is proportional to the number of programs.
        monkeypatch.setattr(matmul_forward_backward, "_UTTERANCE_BLOCK", 4)
    within_bound = []  # For each utterance that has a path.
    for seed in range(20):
        graph = make_random_graph(seed, num_arcs=12 + seed)
        lengths = torch.randint(1, 31, (4,))
        scores = score_scale * torch.randn(4, 30, 4, dtype=torch.float64)
        inputs = IntersectionInputs.from_arguments(graph.to(DEVICE), scores.to(DEVICE), lengths)
        implementation = matmul_forward_backward.make_matmul_forward_backward(
            inputs.graphs, scores.dtype
        )
        if implementation is None:
            continue
        totals = inputs.scores.new_empty(1, len(scores))
        posteriors = inputs.scores.new_zeros(1, *scores.shape)
        implementation.fill_results(inputs, totals, posteriors)
        for b, length in enumerate(lengths):
            total = totals[0, b].cpu()
            expected = compute_forward_backward(graph, scores[b, :length])[:2]
            if expected[0].isfinite():
                within_bound.append(not total.isnan())
            if not total.isnan():
                actual = total, posteriors[0, b, :length].cpu()
                assert_close(actual, expected, rtol=1e-12, atol=1e-9)
    assert len(within_bound) > 40
    if score_scale <= 3:
        assert all(within_bound)
    if score_scale >= 300:
        assert not all(within_bound)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("topology", ["ctc", "chain"])
def test_matmul_kernel_matches_the_reference_on_a_bigram(monkeypatch, topology, dtype):
    # These tiles divide the core and the nodes into several blocks, of which the last is partial.
    sizes = {"_MIN_ARC_COUNT": 0, "_MAX_COLUMN_BLOCK": 64, "_MAX_NODE_BLOCK": 64}
    for name, size in sizes.items():
        monkeypatch.setattr(f"fsa_train.engine.gpu.matmul_forward_backward.{name}", size)
    graph = make_bigram(70, topology)
    lengths = [2, 5, 1]
    scores = 3 * torch.randn(3, 6, int(graph.labels.max()) + 2, dtype=dtype)
    scores[0, 2:] = torch.nan
    scores.requires_grad_()
    with ft.use_engine("triton"), count_fallbacks() as counts:
        totals = ft.total_score(graph.to(DEVICE), scores.to(DEVICE), lengths).cpu()
    (posteriors,) = torch.autograd.grad(totals.sum(), scores)
    assert (counts["attempted"], counts["log domain"]) == (3, 0)
    tolerance = 50 * torch.finfo(dtype).eps
    for b, length in enumerate(lengths):
        expected = compute_forward_backward(graph, scores[b, :length].detach())[:2]
        actual = totals[b].double(), posteriors[b, :length].double()
        assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        assert not posteriors[b, length:].any()


@pytest.mark.parametrize("topology", ["ctc", "chain"])
def test_the_core_of_a_bigram_has_one_row_per_unit(topology):
    from fsa_train.engine.gpu.matmul_forward_backward import make_matmul_forward_backward

    graphs = PreparedGraphs.from_arguments(make_bigram(250, topology))
    transitions = make_matmul_forward_backward(graphs, torch.float32).transitions
    assert transitions.boundary_node > 480
    assert transitions.tables.core.shape == (2, 256, 256)


def test_a_weight_below_the_float32_range_causes_a_fallback(monkeypatch):
    monkeypatch.setattr("fsa_train.engine.gpu.matmul_forward_backward._MIN_ARC_COUNT", 0)
    graph = ft.Fsa.from_str("0 1 0 0\n0 2 1 -120\n1 3 0 0\n2 3 1 0\n3 4 -1 0\n4")
    scores = torch.tensor([[[-100.0, 0], [-100, 0]], [[0, 0], [0, 0]]])
    with ft.use_engine("triton"), count_fallbacks() as counts:
        totals = ft.total_score(graph.to(DEVICE), scores.to(DEVICE), [2, 2])
    assert totals.tolist() == pytest.approx([-120, 0])
    assert counts["log domain"] == 1


@pytest.mark.skipif(DEVICE == "cpu", reason="requires a GPU")
@pytest.mark.parametrize(
    "graph_size",
    [(3000, 50_000, 84), (12, 50_000, 84), (200, 600, 84)],
    ids=["sparse", "matmul", "register"],
)
def test_a_large_batch_is_bitwise_reproducible_and_matches_the_cpu(graph_size):
    graph = make_random_graph(0, *graph_size)
    scores = (3 * torch.randn(200, 100, 84)).log_softmax(-1)
    lengths = torch.randint(1, 101, (200,))
    gpu_graph = graph.to(DEVICE)
    runs = [ft.frame_posteriors(gpu_graph, scores.to(DEVICE), lengths) for _ in range(5)]
    assert all(torch.equal(run, runs[0]) for run in runs)
    assert_close(runs[0].cpu(), ft.frame_posteriors(graph, scores, lengths), rtol=0, atol=1e-4)


def test_sequence_loss_matches_the_cpu():
    loss = ft.SequenceLoss(ft.Lang.build(["ab b", "a"]), {"mmi": 1, "ml": 0.1})
    scores = torch.randn(3, 6, loss.lang.num_classes, requires_grad=True)
    lengths = torch.tensor([6, 1, 4])
    transcripts = ["ab b", "ab", "a"]
    expected = loss(scores, lengths, transcripts)
    with ft.use_engine("triton"):
        actual = loss(scores.to(DEVICE), lengths, transcripts).cpu()
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual.sum(), scores), torch.autograd.grad(expected.sum(), scores)
    )


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_the_gpu_benchmark_runs_and_agrees_with_its_baseline(capsys):
    with ft.use_engine("triton"):
        table = gpu.Table()
        timer = gpu.Timer(DEVICE, budget_seconds=0)
        gpu.add_sparse_peer_rows(table, "A graph", make_random_graph(0, num_arcs=40), 2, 3, timer)
        gpu.add_lattice_rows(table, 10, 1, 2, timer)
    output = capsys.readouterr().out
    assert output.count("torch.sparse") == output.count("real time") == 2


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_the_tiny_gpu_benchmark_prints_every_objective_and_target(capsys):
    gpu.main(["--tiny", "--device", DEVICE])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if " ms |" in line]
    titles = [row[0].removeprefix("| ") for row in rows]
    expected_titles = [*OBJECTIVES, "ml, 130 pieces", "mmi, 130 pieces", "mpe, phones"]
    assert titles[: len(expected_titles)] == expected_titles
    assert titles[-1].startswith("Lattices")


if __name__ == "__main__":
    compile_all_kernels()
