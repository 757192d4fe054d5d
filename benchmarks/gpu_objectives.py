"""The part of `gpu` that times each objective on one batch, beside a step of the default network.

An objective's time covers its loss and gradient, and the upload of its numerators. They are
compiled beforehand, as a DataLoader's workers do.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ctc_loss, one_hot
from torch.testing import assert_close

import fsa_train as ft
from benchmarks import workloads
from benchmarks.measure import Table, time_job
from fsa_train.objectives.registry import OBJECTIVES

FEATURE_DIM = 80
SUBSAMPLING = 3
# The targets for an H100, on 40 utterances of 14 seconds.
MMI_TARGET_SECONDS = 0.010
MPE_TARGET_SECONDS = 0.040


class Timer(NamedTuple):
    """Times jobs on the device type `device`, repeating each for `budget_seconds`."""

    device: str
    budget_seconds: float

    def time_job(self, job: Callable[[], object]) -> float:
        """Return the minimum seconds until the device has finished `job`, after a warm-up run."""

        def run_and_synchronize() -> None:
            job()
            torch.get_device_module(self.device).synchronize()

        run_and_synchronize()
        return time_job(run_and_synchronize, self.budget_seconds)


class LossTask:
    """Utterances of equal length, with scores that have a peak on a path of each transcript.

    Attributes:
        lang: The Lang of the transcripts.
        texts: The B transcripts.
        lengths: (B,) frame counts on the CPU.
        alignments: (B, T) the class of each peak, on the CPU.
        scores: (B, T, C) scores on the device.
    """

    def __init__(
        self, task: workloads.LexiconTask, batch_size: int, num_frames: int, device: str
    ) -> None:
        self.lang = task.lang
        self.texts = task.texts[:batch_size]
        self.lengths = torch.full((batch_size,), num_frames)
        num_classes = self.lang.num_classes
        noise = workloads.make_random_scores(num_classes, batch_size, num_frames, sharpness=2)
        paths = ft.best_path(self.lang.numerator(self.texts), noise, self.lengths)
        self.alignments = torch.tensor([path.labels for path in paths])
        self.scores = (noise + 10 * one_hot(self.alignments, num_classes)).log_softmax(2).to(device)

    def make_loss_job(self, objective: str) -> Callable[[], Tensor]:
        """Return a job that computes the gradient (B, T, C) of `objective`."""
        loss = ft.SequenceLoss(self.lang, objective).to(self.scores.device)
        transcripts = ft.compile_transcripts(self.lang, self.texts, for_gpu=self.scores.is_cuda)
        if self.scores.is_cuda:
            transcripts = transcripts.pin_memory()

        def compute_gradient() -> Tensor:
            scores = self.scores.detach().requires_grad_()
            return torch.autograd.grad(loss(scores, self.lengths, transcripts).sum(), scores)[0]

        return compute_gradient

    def make_ctc_job(self) -> Callable[[], Tensor]:
        """Return a job that computes the gradient (T, B, C) of torch's `ctc_loss`."""
        class_runs = [alignment.unique_consecutive() for alignment in self.alignments]
        targets = [classes[classes != self.lang.blank] for classes in class_runs]
        target_lengths = torch.tensor(list(map(len, targets)))
        arguments = torch.cat(targets).to(self.scores.device), self.lengths, target_lengths
        time_major_scores = self.scores.transpose(0, 1).contiguous()

        def compute_gradient() -> Tensor:
            scores = time_major_scores.detach().requires_grad_()
            return torch.autograd.grad(ctc_loss(scores, *arguments, reduction="sum"), scores)[0]

        return compute_gradient

    def make_network_job(self) -> Callable[[], None]:
        """Return a job that runs a `Tdnn`, its backward pass and its optimizer on such a batch."""
        B, T, C = self.scores.shape
        device = self.scores.device
        scorer = ft.Tdnn(FEATURE_DIM, C, subsampling=SUBSAMPLING).to(device)
        optimizer = torch.optim.AdamW(scorer.parameters(), lr=0, fused=True)
        features = torch.randn(B, SUBSAMPLING * T, FEATURE_DIM, device=device)

        def run_step() -> None:
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=self.scores.is_cuda):
                output = scorer(features, SUBSAMPLING * self.lengths)
            output.scores.sum().backward()
            optimizer.step()

        return run_step


def print_objective_table(timer: Timer, task: LossTask) -> dict[str, float]:
    """Print each objective's time beside the network's, and return its seconds by name."""
    network_seconds = timer.time_job(task.make_network_job())
    print("| Objective | Its time | The network's step | Ratio |\n|---|--:|--:|--:|")
    seconds_by_name = {}
    for name in OBJECTIVES:
        seconds = seconds_by_name[name] = timer.time_job(task.make_loss_job(name))
        times = f"{1000 * seconds:,.1f} ms | {1000 * network_seconds:,.1f} ms"
        print(f"| {name} | {times} | {seconds / network_seconds:.2f} |", flush=True)
    print()
    return seconds_by_name


def add_target_rows(table: Table, timer: Timer, task: LossTask, mpe_seconds: float) -> None:
    """Add the rows of `ml` and `mmi` on the word pieces of `task`, and that of `mpe`."""
    pieces = f"{task.lang.num_classes - 1} pieces"
    ml_job = task.make_loss_job("ml")
    ctc_job = task.make_ctc_job()
    # torch's gradient includes that of a log-softmax.
    assert_close(ml_job() + task.scores.exp(), ctc_job().transpose(0, 1), rtol=0, atol=1e-2)
    ctc_seconds = timer.time_job(ctc_job)
    table.add_row(f"ml, {pieces}", "torch's ctc_loss", ctc_seconds, timer.time_job(ml_job), 1)
    mmi_seconds = timer.time_job(task.make_loss_job("mmi"))
    table.add_row(f"mmi, {pieces}", "the target for an H100", MMI_TARGET_SECONDS, mmi_seconds, 1)
    table.add_row("mpe, phones", "the target for an H100", MPE_TARGET_SECONDS, mpe_seconds, 1)
