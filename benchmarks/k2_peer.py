"""The benchmarks' jobs, implemented directly in k2 and run on one thread.

The public functions are called by name through `k2_process.call_k2_peer`. An argument whose name
ends in `parts` is the result of `Fsa.to_parts`. This file keeps to Python 3.11.
"""

from collections.abc import Callable
from types import SimpleNamespace

import k2
import torch
from torch import Tensor

from benchmarks.k2_process import load_k2_conversion, load_k2_engine
from benchmarks.measure import Measurement, measure_time_and_memory, time_job

BEAM = 8.0
UNPRUNED_BEAM = 1e9

torch.set_num_threads(1)


def _compute_total_scores(graphs: k2.Fsa, scores: Tensor, beam: float = BEAM) -> Tensor:
    """Return the (B,) log-semiring totals of B graphs with (B, T, C) scores of equal length."""
    B, T, _ = scores.shape
    segments = torch.tensor([[b, 0, T] for b in range(B)], dtype=torch.int32)
    lattices = k2.intersect_dense(graphs, k2.DenseFsaVec(scores, segments), beam, max_arcs=2**30)
    return lattices.get_tot_scores(use_double_scores=True, log_semiring=True)


def make_graph_copies(graph: k2.Fsa, count: int) -> k2.Fsa:
    """Return an FsaVec of `count` copies of `graph`, which is an FSA or an FsaVec of one."""
    indices = torch.zeros(count, dtype=torch.int32, device=graph.device)
    return k2.index_fsa(graph if len(graph.shape) == 3 else k2.create_fsa_vec([graph]), indices)


def measure_denominator(graph_parts: tuple, scores: Tensor) -> Measurement:
    """Measure the totals and their gradient on the device of the (B, T, C) `scores`.

    Returns:
        The time and memory, and the (B,) "totals" on the CPU.
    """
    graph = k2.arc_sort(load_k2_conversion().convert_to_k2(*graph_parts)).to(scores.device)
    graphs = make_graph_copies(graph, len(scores))
    results = {}

    def run_job() -> None:
        totals = _compute_total_scores(graphs, scores.detach().requires_grad_())
        totals.sum().backward()
        results["totals"] = totals.detach().cpu()  # The copy also waits for a GPU to finish.

    return measure_time_and_memory(run_job) | results


def _build_mmi_graphs(
    unit_lm_parts: tuple, lexicon_parts: tuple
) -> tuple[k2.Fsa, Callable[[list[list[int]]], k2.Fsa]]:
    """Return the CTC denominator, and a function that compiles numerators as icefall does.

    The lexicon's input labels are words, and its output labels are units.
    """
    unit_lm = k2.arc_sort(
        k2.add_epsilon_self_loops(load_k2_conversion().convert_to_k2(*unit_lm_parts))
    )
    topology = k2.arc_sort(k2.ctc_topo(int(unit_lm.labels.max())))
    denominator = k2.arc_sort(k2.compose(topology, unit_lm, treat_epsilons_specially=False))
    lexicon = k2.arc_sort(load_k2_conversion().convert_to_k2(*lexicon_parts))

    def compile_numerators(word_ids: list[list[int]]) -> k2.Fsa:
        transcripts = k2.add_epsilon_self_loops(k2.linear_fsa(word_ids))
        units = k2.intersect(lexicon, transcripts, treat_epsilons_specially=False)
        units = k2.arc_sort(units.invert_())
        units = k2.arc_sort(k2.remove_epsilon_and_add_self_loops(units))
        return k2.arc_sort(k2.compose(denominator, units, treat_epsilons_specially=False))

    return denominator, compile_numerators


def measure_numerator_compilation(
    unit_lm_parts: tuple, lexicon_parts: tuple, word_ids: list[list[int]], scores: Tensor
) -> Measurement:
    """Measure the compilation of the numerator graphs of B transcripts.

    Returns:
        The time and memory, and the graphs' (B,) unpruned "totals" with the (B, T, C) `scores`.
    """
    _, compile_numerators = _build_mmi_graphs(unit_lm_parts, lexicon_parts)
    measurement = measure_time_and_memory(lambda: compile_numerators(word_ids))
    totals = _compute_total_scores(compile_numerators(word_ids), scores, UNPRUNED_BEAM)
    return measurement | {"totals": totals}


def measure_mmi_loss(
    unit_lm_parts: tuple, lexicon_parts: tuple, word_ids: list[list[int]], scores: Tensor
) -> Measurement:
    """Measure the MMI loss and its gradient, including the compilation of the numerators.

    Returns:
        The time and memory, and the (1,) unpruned "prefix_loss" of the first transcript's first
        word with the first 8 frames of the (B, T, C) `scores`.
    """
    denominator, compile_numerators = _build_mmi_graphs(unit_lm_parts, lexicon_parts)

    def compute_losses(word_ids: list[list[int]], scores: Tensor, beam: float) -> Tensor:
        leaf_scores = scores.detach().requires_grad_()
        denominators = make_graph_copies(denominator, len(word_ids))
        denominator_totals = _compute_total_scores(denominators, leaf_scores, beam)
        numerator_totals = _compute_total_scores(compile_numerators(word_ids), leaf_scores, beam)
        losses = denominator_totals - numerator_totals
        losses.sum().backward()
        return losses.detach()

    measurement = measure_time_and_memory(lambda: compute_losses(word_ids, scores, BEAM))
    prefix_loss = compute_losses([word_ids[0][:1]], scores[:1, :8], UNPRUNED_BEAM)
    return measurement | {"prefix_loss": prefix_loss}


def measure_expected_cost(graph_fields: dict, scores: Tensor, costs: Tensor) -> Measurement:
    """Measure the k2 engine's `expected_cost` and its gradient.

    Args:
        graph_fields: The attributes of `PreparedGraphs` that the k2 engine reads.
        scores: (B, T, C) scores of equal length.
        costs: (B, T, C) cost of each class at each frame.

    Returns:
        The time and memory, and the (B,) "expected_costs".
    """
    B, T, _ = scores.shape
    graphs = SimpleNamespace(**graph_fields)
    inputs = SimpleNamespace(graphs=graphs, scores=scores, lengths=torch.full((B,), T), costs=costs)
    results = {}

    def run_job() -> None:
        leaf_scores = scores.clone().requires_grad_()
        grad_output = torch.ones(B, dtype=torch.float64)
        # The last argument selects the expected cost instead of the total score.
        results["expected_costs"] = load_k2_engine()._compute_totals(
            inputs, leaf_scores, graphs.scores, grad_output, 1
        )

    return measure_time_and_memory(run_job) | results


def measure_lattice_generation(
    graph_path: str, batches: list[tuple[Tensor, Tensor]], beam_options: tuple
) -> Measurement:
    """Measure the pruned intersection of a decoding graph with each batch.

    Args:
        graph_path: A file with the tensors of the graph's `to_parts`.
        batches: The (B, T, C) scores and the (B,) lengths of each batch.
        beam_options: The search beam, the output beam, and the minimum and maximum numbers of
            active states.

    Returns:
        The time and memory, and the "lattices" of all utterances, each as the columns src, dst,
        word and score.
    """
    graph_tensors = torch.load(graph_path)
    graph = k2.arc_sort(load_k2_conversion().convert_to_k2(graph_tensors, {"stacked": True}))
    del graph_tensors  # They must not count in the process's peak memory.
    lattice_batches: list[k2.Fsa] = []

    def run_job() -> None:
        lattice_batches.clear()
        for scores, lengths in batches:
            start_frames = torch.zeros_like(lengths)
            segments = torch.stack([torch.arange(len(scores)), start_frames, lengths], 1).int()
            lattice_batches.append(
                k2.intersect_dense_pruned(graph, k2.DenseFsaVec(scores, segments), *beam_options)
            )

    measurement = measure_time_and_memory(run_job)
    lattice_columns = []
    for batch in lattice_batches:
        for b in range(batch.shape[0]):
            lattice = batch[b]
            src, dst = lattice.arcs.values().T[:2].clone()
            lattice_columns.append((src, dst, lattice.aux_labels.clone(), lattice.scores.clone()))
    return measurement | {"lattices": lattice_columns}


def time_lattice_operations(lattice_parts: tuple, lm_parts: tuple) -> dict[str, float]:
    """Return the seconds of "posteriors" and of "rescoring", implemented as in icefall.

    k2 has neither exact n-best lists nor MBR decoding.
    """
    lattices = load_k2_conversion().convert_to_k2(*lattice_parts)
    lm = k2.arc_sort(k2.add_epsilon_self_loops(load_k2_conversion().convert_to_k2(*lm_parts)))
    lm = k2.create_fsa_vec([lm])

    def compute_posteriors() -> None:
        # A new Fsa has no cached forward and backward scores.
        k2.Fsa(lattices.arcs).get_arc_post(use_double_scores=True, log_semiring=True).exp()

    def rescore_lattices() -> k2.Fsa:
        looped_lattices = k2.add_epsilon_self_loops(lattices)
        b_to_a_map = torch.zeros(looped_lattices.shape[0], dtype=torch.int32)
        return k2.top_sort(
            k2.connect(k2.intersect_device(lm, looped_lattices, b_to_a_map, sorted_match_a=True))
        )

    assert rescore_lattices().num_arcs >= lattices.num_arcs
    return {
        "posteriors": time_job(compute_posteriors, budget_seconds=1),
        "rescoring": time_job(rescore_lattices, budget_seconds=1),
    }
