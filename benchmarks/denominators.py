"""The total score and its gradient on a graph that a batch shares, compared with Kaldi and k2."""

import functools
import math
import os
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.testing import assert_close

import fsa_train as ft
from benchmarks import kaldi_process, workloads
from benchmarks.k2_process import call_in_isolation, call_k2_peer
from benchmarks.measure import (
    Measurement,
    Table,
    add_memory_rows,
    measure_time_and_memory,
    time_job,
)
from benchmarks.workloads import FLAT, SHARP, count_classes
from fsa_train.fsa.fsa import from_parts

BATCH_SIZE = 32
NUM_FRAMES = 200
KALDI_BATCH_SIZES = (1, 8, 16, 32, 64, 128)
KALDI_REPEAT_COUNT = 3
KALDI_MAX_ARC_FRAMES = 4_000_000  # Kaldi gets fewer frames of a large graph, to limit its time.
KALDI_SCORE_LIMIT = 30  # Kaldi clamps the absolute value of each score to this.
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "ATEN_CPU_CAPABILITY": "avx2",
}


def run_forward_backward(graph: ft.Fsa, scores: Tensor, lengths: list[int] | None = None) -> Tensor:
    """Compute the total scores and their gradient, and return the (B,) totals.

    Args:
        graph: The graph that all utterances share.
        scores: (B, T, C) scores.
        lengths: The number of frames of each utterance. The default is T for all.
    """
    lengths = lengths or [scores.shape[1]] * len(scores)
    totals = ft.total_score(graph, scores.detach().requires_grad_(), lengths)
    totals.sum().backward()
    return totals.detach()


def time_forward_backward(graph: ft.Fsa, scores: Tensor) -> float:
    """Return the seconds of `run_forward_backward` in this process."""
    return time_job(lambda: run_forward_backward(graph, scores))


def measure_forward_backward(graph_parts: tuple, scores: Tensor) -> Measurement:
    """Measure `run_forward_backward` on one thread. Call this through `call_in_isolation`."""
    torch.set_num_threads(1)
    graph = from_parts(*graph_parts)
    run_forward_backward(graph, scores[:BATCH_SIZE, :2])  # This loads the kernels.
    return measure_time_and_memory(lambda: run_forward_backward(graph, scores))


def measure_and_check_k2(graph: ft.Fsa, scores: Tensor) -> Measurement:
    """Measure k2 on the device of the (B, T, C) `scores`, and check that its totals agree."""
    k2_result = call_k2_peer("measure_denominator", graph.replace(attributes={}).to_parts(), scores)
    # A ratio is meaningless unless both compute the same totals. The tolerance allows for the few
    # nats that k2 loses by pruning with a beam of 8.
    totals = run_forward_backward(graph.to(scores.device), scores)
    assert_close(totals.double().cpu(), k2_result["totals"], rtol=0.03, atol=0)
    return k2_result


def make_leaky_graph(graph: ft.Fsa, leak_coefficient: float, initial_probs: Tensor) -> ft.Fsa:
    """Return an epsilon-free graph whose total score is the one that Kaldi computes on `graph`.

    Kaldi starts in every state with its initial probability, and every state is final with
    probability 1. At each frame boundary, its leaky HMM also allows one transition from any state
    to any state, with `leak_coefficient` times the destination's initial probability.

    Args:
        graph: A denominator graph with S states besides its final state.
        leak_coefficient: Kaldi's leaky-HMM coefficient.
        initial_probs: (S,) Kaldi's initial probabilities, which sum to 1.
    """
    # State 0 is a new start state, so the S states are numbered from 1. A path enters `leak_state`
    # instead of an arc's destination if a leaky transition follows that arc.
    leak_state = len(initial_probs) + 1
    is_emitting = graph.labels >= 0
    src, dst, labels, scores = (
        column[is_emitting] for column in (graph.src, graph.dst, graph.labels, graph.scores)
    )
    entry_scores = scores + initial_probs.log()[src]
    sources_and_scores = (
        (torch.zeros_like(src), entry_scores + math.log1p(leak_coefficient)),
        (src + 1, scores),
        (torch.full_like(src, leak_state), entry_scores + math.log(leak_coefficient)),
    )
    arc_groups = [
        (sources, destinations, labels, arc_scores)
        for sources, arc_scores in sources_and_scores
        for destinations in (dst + 1, torch.full_like(dst, leak_state))
    ]
    states = torch.arange(1, leak_state + 1, dtype=src.dtype)
    final_scores = torch.where(states == leak_state, math.log(leak_coefficient), 0.0)
    arc_groups.append(
        (states, torch.full_like(states, leak_state + 1), torch.full_like(states, -1), final_scores)
    )
    return ft.Fsa.from_arcs(*map(torch.cat, zip(*arc_groups, strict=True)))


def measure_kaldi_seconds_per_frame(graph: ft.Fsa, scores: Tensor) -> dict[int, float]:
    """Return Kaldi's seconds per frame of one utterance, for each of `KALDI_BATCH_SIZES`.

    Kaldi requires utterances of equal length, so its time for any batch is derived from these.
    Its total score for each batch is checked against ours on the result of `make_leaky_graph`.
    """
    B, T, C = scores.shape
    num_frames = min(T, KALDI_MAX_ARC_FRAMES // graph.num_arcs)
    scores = scores[:, :num_frames]
    seconds_per_frame = {}
    kaldi_totals = []
    for batch_size in KALDI_BATCH_SIZES:
        time_major_scores = scores[torch.arange(batch_size) % B].transpose(0, 1)
        input_files = {
            "graph": kaldi_process.serialize_arcs(graph, graph.labels, graph.labels),
            "scores": time_major_scores.numpy().tobytes(),
        }
        seconds, kaldi_total, leak_coefficient, *initial_probs = kaldi_process.run_driver(
            "denominator", input_files, batch_size, num_frames, C, KALDI_REPEAT_COUNT
        )
        seconds_per_frame[batch_size] = seconds / batch_size / num_frames
        kaldi_totals.append(kaldi_total)

    leaky_graph = make_leaky_graph(graph, leak_coefficient, torch.tensor(initial_probs))
    clamped_scores = scores.clamp(-KALDI_SCORE_LIMIT, KALDI_SCORE_LIMIT)
    totals = ft.total_score(leaky_graph, clamped_scores, [num_frames] * B)
    batch_totals = [totals[torch.arange(size) % B].sum() for size in KALDI_BATCH_SIZES]
    assert_close(torch.stack(batch_totals), torch.tensor(kaldi_totals), rtol=1e-5, atol=0)
    return seconds_per_frame


def estimate_kaldi_time(
    seconds_per_frame: dict[int, float], total_frames: int
) -> tuple[str, float]:
    """Return a peer name with Kaldi's fastest batch size, and its seconds for `total_frames`."""
    batch_size = min(seconds_per_frame, key=lambda size: seconds_per_frame[size])
    return f"Kaldi, extrapolated from batch {batch_size}", seconds_per_frame[
        batch_size
    ] * total_frames


def time_kaldi(graph: ft.Fsa, scores: Tensor) -> tuple[str, float]:
    """Return the result of `estimate_kaldi_time` for all frames of the (B, T, C) `scores`."""
    B, T, _ = scores.shape
    return estimate_kaldi_time(measure_kaldi_seconds_per_frame(graph, scores), B * T)


def add_equal_length_rows(table: Table, graph: ft.Fsa) -> None:
    """Add rows for flat and sharp scores, and for the sharp ones with AVX2 and on two threads."""
    for name, sharpness, k2_target in (("flat", FLAT, 100), ("sharp", SHARP, 30)):
        title = f"Denominator, {name}"
        scores = workloads.make_random_scores(
            count_classes(graph), BATCH_SIZE, NUM_FRAMES, sharpness
        )
        result = call_in_isolation(measure_forward_backward, graph.to_parts(), scores)
        kaldi_name, kaldi_seconds = time_kaldi(graph, scores)
        table.add_row(title, kaldi_name, kaldi_seconds, result["seconds"], target=10)
        k2_result = measure_and_check_k2(graph, scores)
        table.add_row(title, "k2", k2_result["seconds"], result["seconds"], k2_target)
        add_memory_rows(table, name, k2_result, result, target=4)

    with mock.patch.dict(os.environ, AVX2_ENVIRONMENT):
        result = call_in_isolation(measure_forward_backward, graph.to_parts(), scores)
    table.add_row("The same with AVX2 only", kaldi_name, kaldi_seconds, result["seconds"], target=5)

    torch.set_num_threads(2)
    two_thread_seconds = time_forward_backward(graph, scores)
    torch.set_num_threads(1)
    one_thread_seconds = time_forward_backward(graph, scores)
    table.add_row(
        "The same on two threads", "ours on one", one_thread_seconds, two_thread_seconds, target=1.7
    )


def add_ragged_rows(table: Table, graph: ft.Fsa) -> None:
    """Add a row for each of four batch sizes, with peaked scores and unequal lengths."""
    scores = workloads.make_peaked_scores(graph, 128, NUM_FRAMES)
    seconds_per_frame = measure_kaldi_seconds_per_frame(graph, scores)
    for batch_size, target in ((128, 10), (32, 10), (8, 4), (1, 4)):
        lengths = workloads.make_ragged_lengths(batch_size, NUM_FRAMES)
        # Kaldi may use its fastest batch size for a large batch, but not for a small one.
        candidates = seconds_per_frame
        if batch_size <= 8:
            candidates = {batch_size: seconds_per_frame[batch_size]}
        kaldi_name, kaldi_seconds = estimate_kaldi_time(candidates, sum(lengths))
        job = functools.partial(run_forward_backward, graph, scores[:batch_size], lengths)
        seconds = time_job(job, budget_seconds=1)
        title = f"Denominator, peaked, {batch_size} ragged"
        table.add_row(title, kaldi_name, kaldi_seconds, seconds, target)


def add_trained_rows(table: Table, directory: Path | None) -> None:
    """Add a row for `workloads.load_trained_scores`, and one for scores that need float64."""
    graph, scores = workloads.load_trained_scores(directory)
    title = "Denominator, trained biphones"
    if directory is None:
        title += ", simulated"
    kaldi_name, kaldi_seconds = time_kaldi(graph, scores)
    seconds = time_forward_backward(graph, scores)
    table.add_row(title, kaldi_name, kaldi_seconds, seconds, target=10)
    seconds = time_forward_backward(graph, 3 * scores)
    kaldi_name += " and the unscaled scores"
    table.add_row("The same, three times as sharp", kaldi_name, kaldi_seconds, seconds)


def add_random_graph_row(table: Table) -> None:
    """Add a row for a large graph without structure."""
    num_classes = 7114
    graph = workloads.make_random_graph(24_000, 216_000, num_classes)
    scores = workloads.make_random_scores(num_classes, BATCH_SIZE, NUM_FRAMES, SHARP)
    kaldi_name, kaldi_seconds = time_kaldi(graph, scores)
    seconds = time_forward_backward(graph, scores)
    table.add_row("Random graph", kaldi_name, kaldi_seconds, seconds, target=4)


def add_expectation_rows(table: Table, graph: ft.Fsa) -> None:
    """Add rows that compare `expected_cost` with `total_score`, and with the k2 engine."""
    scores = workloads.make_random_scores(count_classes(graph), BATCH_SIZE, NUM_FRAMES, SHARP)
    costs = torch.rand(scores.shape)

    def compute_expected_costs(num_frames: int = NUM_FRAMES) -> Tensor:
        leaf_scores = scores.detach().requires_grad_()
        expected_costs = ft.expected_cost(graph, leaf_scores, [num_frames] * BATCH_SIZE, costs)
        expected_costs.sum().backward()
        return expected_costs.detach()

    seconds = time_job(compute_expected_costs)
    total_score_seconds = time_forward_backward(graph, scores)
    table.add_row("expected_cost", "our total_score", total_score_seconds, seconds, target=1 / 2.5)

    # On a graph of this size, the k2 engine processes one utterance at a time. So a quarter of one
    # utterance is timed, and the time is scaled up.
    k2_frames = NUM_FRAMES // 4
    field_names = ("src", "dst", "labels", "scores", "arc_offsets", "num_states")
    graph_fields = {name: torch.as_tensor(getattr(graph, name)) for name in field_names}
    k2_result = call_k2_peer(
        "measure_expected_cost",
        graph_fields | {"costs": None},
        scores[:1, :k2_frames],
        costs[:1, :k2_frames],
    )
    expected_costs = compute_expected_costs(k2_frames)[:1].double()
    assert_close(expected_costs, k2_result["expected_costs"], rtol=1e-3, atol=0)
    k2_seconds = k2_result["seconds"] * BATCH_SIZE * NUM_FRAMES / k2_frames
    k2_name = f"the k2 engine, extrapolated from {k2_frames} of {BATCH_SIZE * NUM_FRAMES:,} frames"
    table.add_row("expected_cost", k2_name, k2_seconds, seconds, target=20)
