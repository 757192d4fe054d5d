"""Time the objectives, forward-backward and lattice generation on a GPU.

The peers are torch and any CUDA build of k2.
"""

import argparse
import functools
import importlib.util
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.testing import assert_close

import fsa_train as ft
from benchmarks import losses, workloads
from benchmarks.denominators import measure_and_check_k2, run_forward_backward
from benchmarks.gpu_objectives import LossTask, Timer, add_target_rows, print_objective_table
from benchmarks.measure import Table, time_job

FRAMES_PER_SECOND = 50


class Sizes(NamedTuple):
    """The sizes of the workloads. A batch is given as its numbers of utterances and frames."""

    loss_batch: tuple[int, int] = 40, 467  # 14 seconds, at the frame rate of the default network.
    words_per_text: int = 35
    piece_count: int = 500
    denominator_batch: tuple[int, int] = 128, 700
    lattice_batch: tuple[int, int] = 128, 350
    vocabulary_size: int = 49_000


FULL_SIZES = Sizes()
TINY_SIZES = Sizes(
    loss_batch=(2, 16),
    words_per_text=2,
    piece_count=130,  # This bigram is large enough for the GPU's dense kernel.
    denominator_batch=(2, 8),
    lattice_batch=(2, 6),
    vocabulary_size=10,
)


class SparseForwardBackward:
    """The peer in `torch.sparse`: forward-backward on probabilities that are rescaled every frame.

    Each pass takes one sparse matrix product per frame. A row of the matrix is an arc group, that
    is, the arcs with one destination and label, so that each row has a single class.
    """

    def __init__(self, graph: ft.Fsa) -> None:
        is_emitting = graph.labels >= 0
        num_states = int(graph.num_states[0])
        num_classes = workloads.count_classes(graph)
        arc_keys = graph.dst[is_emitting].long() * num_classes + graph.labels[is_emitting]
        group_keys, arc_groups = arc_keys.unique(return_inverse=True)
        self.group_dst = group_keys // num_classes
        self.group_labels = group_keys % num_classes
        probabilities = graph.scores.exp()
        matrix = torch.sparse_coo_tensor(
            torch.stack([arc_groups, graph.src[is_emitting]]),
            probabilities[is_emitting],
            (len(group_keys), num_states),
            check_invariants=True,
        )
        self.forward_matrix = matrix.to_sparse_csr()
        self.backward_matrix = matrix.T.to_sparse_csr()
        self.final_probabilities = probabilities.new_zeros(num_states).index_add(
            0, graph.src[~is_emitting], probabilities[~is_emitting]
        )

    def __call__(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B,) totals and the (B, T, C) posteriors of utterances of equal length."""
        emissions = scores.permute(1, 2, 0).contiguous().exp()
        alphas = scores.new_zeros(len(self.final_probabilities), len(scores))
        alphas[0] = 1
        group_alphas = []
        normalizers = []
        for frame_emissions in emissions:
            unnormalized = (self.forward_matrix @ alphas) * frame_emissions[self.group_labels]
            normalizers.append(unnormalized.sum(0))
            group_alphas.append(unnormalized / normalizers[-1])
            alphas = torch.zeros_like(alphas).index_add_(0, self.group_dst, group_alphas[-1])
        final_sums = self.final_probabilities @ alphas
        betas = self.final_probabilities[:, None] / final_sums
        posteriors = torch.zeros_like(emissions)
        for t in reversed(range(len(emissions))):
            group_betas = betas[self.group_dst]
            posteriors[t].index_add_(0, self.group_labels, group_alphas[t] * group_betas)
            group_emissions = (emissions[t] / normalizers[t])[self.group_labels]
            betas = self.backward_matrix @ (group_betas * group_emissions)
        totals = torch.stack(normalizers).log().sum(0) + final_sums.log()
        return totals, posteriors.permute(2, 0, 1)


def add_sparse_peer_rows(
    table: Table, title: str, graph: ft.Fsa, batch_size: int, num_frames: int, timer: Timer
) -> None:
    """Add rows that compare `total_score` with `SparseForwardBackward` on flat and sharp scores."""
    graph = graph.to(timer.device)
    num_classes = workloads.count_classes(graph)
    lengths = [num_frames] * batch_size
    peer = SparseForwardBackward(graph)

    def compute_totals_and_posteriors(scores: Tensor) -> tuple[Tensor, Tensor | None]:
        leaf_scores = scores.detach().requires_grad_()
        totals = ft.total_score(graph, leaf_scores, lengths)
        totals.sum().backward()
        return totals.detach(), leaf_scores.grad

    for name, sharpness in workloads.SHARPNESS_BY_NAME.items():
        scores = workloads.make_random_scores(num_classes, batch_size, num_frames, sharpness)
        scores = scores.to(timer.device)
        assert_close(compute_totals_and_posteriors(scores), peer(scores), rtol=1e-4, atol=1e-3)
        peer_seconds = timer.time_job(functools.partial(peer, scores))
        seconds = timer.time_job(functools.partial(compute_totals_and_posteriors, scores))
        table.add_row(f"{title}, {name}", "torch.sparse", peer_seconds, seconds, target=5)


def add_k2_row(table: Table, graph: ft.Fsa, batch_size: int, num_frames: int, timer: Timer) -> None:
    """Add a row that compares `total_score` and its gradient with k2's on sharp scores."""
    num_classes = workloads.count_classes(graph)
    scores = workloads.make_random_scores(num_classes, batch_size, num_frames, workloads.SHARP)
    scores = scores.to(timer.device)
    k2_result = measure_and_check_k2(graph, scores)
    job = functools.partial(run_forward_backward, graph.to(timer.device), scores)
    seconds = timer.time_job(job)
    title = f"Denominator, {batch_size} utterances"
    table.add_row(title, "k2", k2_result["seconds"], seconds, target=2)


def add_lattice_rows(
    table: Table, num_words: int, batch_size: int, num_frames: int, timer: Timer
) -> None:
    """Add rows that compare lattice generation on the device with the CPU's beam search."""
    task = workloads.make_decoding_task(num_words, batch_size, num_frames)
    lengths = [num_frames] * batch_size
    device_graph = task.graph.to(timer.device)
    audio_seconds = batch_size * num_frames / FRAMES_PER_SECOND
    for name, scores in (("sharp", task.scores), ("flat", task.scores / 2)):
        cpu_job = functools.partial(ft.intersect, task.graph, scores, lengths)
        device_job = functools.partial(ft.intersect, device_graph, scores.to(timer.device), lengths)
        with ft.use_engine("native"):
            cpu_totals = cpu_job().total_score()
            cpu_seconds = time_job(cpu_job, timer.budget_seconds)
        assert_close(device_job().total_score().cpu(), cpu_totals, rtol=1e-3, atol=0.1)
        seconds = timer.time_job(device_job)
        speed = audio_seconds / seconds
        title = f"Lattices, {name}: {task.graph.num_arcs:,} arcs, {speed:,.0f} times real time"
        table.add_row(title, f"ours on {torch.get_num_threads()} CPU threads", cpu_seconds, seconds)


def print_tables(timer: Timer, sizes: Sizes, graph: ft.Fsa) -> None:
    """Print the objectives' table, and then the comparisons, with `graph` as the denominator."""
    phone_task = workloads.make_lexicon_task(42, (2, 6), sizes.words_per_text)
    piece_task = workloads.make_lexicon_task(sizes.piece_count, (1, 3), sizes.words_per_text)
    phone_batch, piece_batch = (
        LossTask(task, *sizes.loss_batch, timer.device) for task in (phone_task, piece_task)
    )
    print("Objectives on {} utterances of {} frames, with 42 phones:\n".format(*sizes.loss_batch))
    seconds_by_objective = print_objective_table(timer, phone_batch)

    print(
        "Denominators on {} utterances of {} frames;".format(*sizes.denominator_batch), graph, "\n"
    )
    table = Table()
    add_target_rows(table, timer, piece_batch, seconds_by_objective["mpe"])
    add_sparse_peer_rows(table, "Denominator", graph, *sizes.denominator_batch, timer)
    if importlib.util.find_spec("k2") and importlib.import_module("k2").with_cuda:
        # The batch is smaller because k2 stores every arc of every frame.
        batch_size, num_frames = sizes.denominator_batch
        add_k2_row(table, graph, min(batch_size, 16), num_frames, timer)
    title = f"Bigram over {sizes.piece_count} units"
    add_sparse_peer_rows(table, title, piece_task.lang.denominator, *sizes.denominator_batch, timer)
    ctc_task = losses.CtcTask(timer.device)
    torch_seconds = timer.time_job(ctc_task.run_torch_loss)
    seconds = timer.time_job(ctc_task.run_fsa_train_loss)
    table.add_row("CTC graphs, 32 utterances", "torch", torch_seconds, seconds, target=1)
    add_lattice_rows(table, sizes.vocabulary_size, *sizes.lattice_batch, timer)


def main(arguments: list[str] | None = None) -> None:
    """Print all GPU benchmarks, given the command-line `arguments`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--graph", type=Path, help="a denominator graph in OpenFst text format, with Kaldi's labels"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="use small inputs, to test the code")
    options = parser.parse_args(arguments)
    print(torch.cuda.get_device_name() if options.device == "cuda" else "CPU", end="\n\n")
    timer = Timer(options.device, budget_seconds=0 if options.tiny else 1)
    sizes = TINY_SIZES if options.tiny else FULL_SIZES
    print_tables(timer, sizes, workloads.make_denominator(options.graph))


if __name__ == "__main__":
    main()
