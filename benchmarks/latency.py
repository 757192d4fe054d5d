"""The latencies that a user sees: the start-up of a process, and an epoch of training."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import fsa_train as ft
from benchmarks import workloads
from benchmarks.k2_process import ROOT
from benchmarks.lattices import BATCH_SIZE, LARGE_VOCABULARY_SIZE, NUM_FRAMES
from benchmarks.measure import Table, time_job
from fsa_train.data.batches import SpeechDataset
from fsa_train.recipe.config import load_config
from fsa_train.recipe.preparation import get_feature_store
from fsa_train.train.gradient_trainer import has_fast_bfloat16

FIRST_LOSS_SCRIPT = """
import time, torch
start = time.perf_counter()
import fsa_train as ft
texts = ["hello world", "hold the door"]
lang = ft.Lang.build(texts)
scores = torch.zeros(2, 50, lang.num_classes, requires_grad=True)
ft.SequenceLoss(lang, "mmi")(scores, [42, 50], texts).sum().backward()
print(time.perf_counter() - start)
"""


def run_python(*arguments: str, **environment_variables: str) -> bytes:
    """Run this interpreter with bytecode caching enabled, and return its standard output."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment_variables
    return subprocess.check_output([sys.executable, *arguments], env=environment)


def add_startup_rows(table: Table) -> None:
    """Add rows that compare `--help`, a first loss and loading a graph with fixed time limits."""

    def add_limit_row(title: str, seconds: float, limit_seconds: float) -> None:
        table.add_row(title, "a limit", limit_seconds, seconds, target=1)

    seconds = time_job(lambda: run_python("-m", "fsa_train", "--help"), budget_seconds=1)
    add_limit_row("fsa-train --help", seconds, limit_seconds=0.3)
    with tempfile.TemporaryDirectory() as directory:
        # The first process compiles the kernels, and the others load them from its cache.
        cold_seconds, *warm_seconds = (
            float(run_python("-c", FIRST_LOSS_SCRIPT, NUMBA_CACHE_DIR=directory)) for _ in range(4)
        )
        add_limit_row("A first loss, after importing torch", min(warm_seconds), limit_seconds=1)
        add_limit_row("The same, compiling its kernels", cold_seconds, limit_seconds=20)
        graph = workloads.make_decoding_task(LARGE_VOCABULARY_SIZE, BATCH_SIZE, NUM_FRAMES).graph
        graph_path = Path(directory, "graph")
        graph.save(graph_path)
        seconds = time_job(lambda: ft.Fsa.load(graph_path), budget_seconds=1)
        add_limit_row(f"Opening a graph of {graph.num_arcs:,} arcs", seconds, limit_seconds=1)


def time_training_epoch(run_directory: Path, an4_directory: Path | None) -> float:
    """Train for three epochs on two threads, and return the seconds of the fastest epoch."""
    if an4_directory is None:
        command = [sys.executable, "-m", "fsa_train", "demo"]
    else:
        command = [str(ROOT / "egs/an4/run.sh"), "--corpus", str(an4_directory)]
    command += ["--out", str(run_directory), "--num-epochs=3", "--stop-stage=4", "--device=cpu"]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    subprocess.run(command, env=environment, check=True, capture_output=True)
    log = (run_directory / "log.txt").read_text()
    return min(float(seconds) for seconds in re.findall(r"\(([\d.]+) s\)", log))


def add_epoch_row(table: Table, an4_directory: Path | None) -> None:
    """Add a row that compares an epoch with its network's forward and backward passes alone.

    Both run on two threads. An epoch also includes augmentation, the loss, the optimiser, the dev
    losses and checkpoints.

    Args:
        table: The table of results.
        an4_directory: The AN4 corpus. If None, the demo's corpus is used.
    """
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory)
        epoch_seconds = time_training_epoch(run_directory, an4_directory)
        recognizer = ft.Recognizer.load(run_directory, device="cpu")
        max_duration = load_config(run_directory / "config.toml", {}).data.max_duration
        scorer = recognizer.scorer.train()
        cuts = get_feature_store(run_directory, "train").read_split()
        dataset = SpeechDataset(cuts, recognizer.feature_extractor, scorer, max_duration)
        batches = list(dataset.load_batches(dataset.make_epoch_requests([0])))

    def run_network() -> None:
        for batch in batches:
            scorer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, has_fast_bfloat16(recognizer.device)):
                scores = batch.run_scorer(scorer, recognizer.device).scores
            scores.sum().backward()

    torch.set_num_threads(2)
    network_seconds = time_job(run_network, budget_seconds=0)
    torch.set_num_threads(1)
    title = f"An mmi epoch of {'AN4' if an4_directory else 'the demo'}"
    table.add_row(title, "its network alone", network_seconds, epoch_seconds, target=1 / 1.3)
