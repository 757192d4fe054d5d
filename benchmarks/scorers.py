"""Time the scorers' forward and backward passes at their papers' sizes, on one thread or a GPU.

If the `sru` package can be imported, its layer is an additional peer.
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor, nn

import fsa_train as ft
from benchmarks.measure import Table, time_job

INPUT_DIM = 80
NUM_CLASSES = 9404
HISTORY = 9
STREAMING_OPTIONS = {"subsampling": 1, "bidirectional": False}
LAYER_WIDTHS = (256, 1024)


class Timer:
    """Times jobs on one type of device, either in float32 or with autocast to bfloat16."""

    def __init__(self, device: str, use_autocast: bool) -> None:
        self.device = device
        self.use_autocast = use_autocast

    def format_batch(self, batch_size: int, num_frames: int) -> str:
        """Return the part of a row's title that gives the batch's size and precision."""
        size = f"{batch_size} x {num_frames} frames"
        return f"{size}, bfloat16" if self.use_autocast else size

    def time_job(self, job: Callable[[], object]) -> float:
        """Return the minimum seconds of `job`, after one warm-up run."""

        def run_and_synchronize() -> None:
            with torch.autocast(self.device, torch.bfloat16, enabled=self.use_autocast):
                job()
            torch.get_device_module(self.device).synchronize()

        run_and_synchronize()
        return time_job(run_and_synchronize, budget_seconds=0.3 if self.device == "cuda" else 2)

    def time_forward_backward(self, module: nn.Module, *inputs: object) -> float:
        """Return the minimum seconds of `module(*inputs)` and the backward pass of its output."""
        module.to(self.device)
        grad_output: Tensor | None = None

        def run_step() -> None:
            nonlocal grad_output
            module.zero_grad()
            result = module(*inputs)
            output = result if isinstance(result, Tensor) else result[0]
            if grad_output is None:  # The warm-up run creates it.
                grad_output = torch.randn_like(output)
            output.backward(grad_output)

        return self.time_job(run_step)


def add_layer_rows(table: Table, timer: Timer, batch_size: int, num_frames: int) -> None:
    """Add rows that compare `SruLayer` with `nn.LSTM` and the `sru` package, at each width."""
    for width in LAYER_WIDTHS:
        inputs = torch.randn(batch_size, num_frames, width, device=timer.device)
        if timer.use_autocast:
            inputs = inputs.bfloat16()
        # The peers are fastest with time as the first axis.
        time_major_inputs = inputs.transpose(0, 1).contiguous().requires_grad_()
        inputs.requires_grad_()
        lengths = torch.full((batch_size,), num_frames, device=timer.device)
        seconds = timer.time_forward_backward(ft.SruLayer(width, width), inputs, lengths)
        peers: dict[str, nn.Module] = {"nn.LSTM": nn.LSTM(width, width)}
        if importlib.util.find_spec("sru") and not timer.use_autocast:
            peers["sru"] = importlib.import_module("sru").SRU(width, width, num_layers=1)
        title = f"SRU layer of {width}, {timer.format_batch(batch_size, num_frames)}"
        for name, peer in peers.items():
            peer_seconds = timer.time_forward_backward(peer, time_major_inputs)
            table.add_row(title, name, peer_seconds, seconds, target=2)


def add_rtn_rows(table: Table, timer: Timer, inputs: Tensor, lengths: Tensor) -> None:
    """Add rows that compare an `Rtn` with its paper's `Sru` baseline, and one of the same size."""
    B, T, _ = inputs.shape
    context = ft.Context(torch.randn(B, HISTORY, T, INPUT_DIM), torch.full((B, HISTORY), T))
    rtn_seconds = timer.time_forward_backward(
        ft.Rtn(INPUT_DIM, NUM_CLASSES, width=1024, depth=9, **STREAMING_OPTIONS),
        inputs,
        lengths,
        context,
    )
    title = f"rtn of 9 x 1024, {timer.format_batch(B, T)}"
    for depth, width, target in ((12, 1280, 1 / 1.25), (9, 1024, None)):
        sru = ft.Sru(INPUT_DIM, NUM_CLASSES, width=width, depth=depth, **STREAMING_OPTIONS)
        sru_seconds = timer.time_forward_backward(sru, inputs, lengths)
        table.add_row(title, f"sru of {depth} x {width}", sru_seconds, rtn_seconds, target)


def add_mixture_rows(table: Table, timer: Timer, inputs: Tensor, lengths: Tensor) -> None:
    """Add rows that compare a training step of each mixture with its experts' forward passes."""
    B, T, _ = inputs.shape
    expert_options = {"width": 512, "cells": 1024, "depth": 6, **STREAMING_OPTIONS}

    def run_experts(mixture: ft.Mixture) -> list[ft.ScorerOutput]:
        return [expert.encode(inputs, lengths, None) for expert in mixture.experts]

    for mixture_class in (ft.Radmm, ft.Lhi, ft.Hatmm):
        mixture = mixture_class(INPUT_DIM, NUM_CLASSES, expert_options=expert_options)
        expert_seconds = timer.time_job(functools.partial(run_experts, mixture))
        seconds = timer.time_forward_backward(mixture, inputs, lengths)
        title = f"Training {mixture_class.__name__.lower()}, {timer.format_batch(B, T)}"
        table.add_row(title, "its experts' forward", expert_seconds, seconds, target=1 / 1.3)


def add_model_rows(table: Table, timer: Timer, batch_size: int, num_frames: int) -> None:
    """Add the rows of the RTN and of the mixtures."""
    with torch.device(timer.device):
        inputs = torch.randn(batch_size, num_frames, INPUT_DIM)
        lengths = torch.full((batch_size,), num_frames)
        add_rtn_rows(table, timer, inputs, lengths)
        add_mixture_rows(table, timer, inputs, lengths)


def main() -> None:
    """Print the table for the device that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    table = Table()
    float32_timer = Timer(device, use_autocast=False)
    if device == "cuda":
        bfloat16_timer = Timer(device, use_autocast=True)
        add_layer_rows(table, float32_timer, batch_size=32, num_frames=500)
        add_layer_rows(table, bfloat16_timer, batch_size=32, num_frames=500)
        add_model_rows(table, bfloat16_timer, batch_size=32, num_frames=500)
    else:
        add_layer_rows(table, float32_timer, batch_size=16, num_frames=200)
        add_model_rows(table, float32_timer, batch_size=8, num_frames=100)


if __name__ == "__main__":
    main()
