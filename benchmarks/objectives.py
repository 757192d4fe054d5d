"""Time each objective on one thread, using a trained run's model and data.

The first table has the time of a step that generates any lattices. If k2 can be imported, each
lattice objective is also timed on the k2 engine. The second table has the processor time of whole
phases, on fixed subsets of the run's training and dev sets.
"""

import argparse
import copy
import functools
import importlib.util
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fsa_train as ft
from benchmarks.measure import time_job
from fsa_train.data.batches import SpeechDataset
from fsa_train.data.feature_store import FeatureStore
from fsa_train.inference.recognizer import DECODING_BATCH_SECONDS, read_model
from fsa_train.objectives.registry import LATTICE_OBJECTIVES, OBJECTIVES
from fsa_train.recipe.config import load_config
from fsa_train.recipe.stage_outputs import CONFIG_FILE
from fsa_train.train.checkpoints import Checkpoints
from fsa_train.train.gradient_trainer import GradientTrainer

BATCH_COUNT = 3
BATCH_SECONDS = 40
PHASE_EPOCH_COUNTS = (1, 4)
FINE_TUNING_RATE = 3e-4


class DiscardedCheckpoints(Checkpoints):
    """Saves no weights. On a subset, their fixed cost would make the ratios too low."""

    def save_epoch(self, *arguments: Any) -> None:
        """Do nothing."""

    def save_latest(self, *arguments: Any) -> None:
        """Do nothing."""


class PhaseTimer:
    """Times phases that start from a run's model, with its batch size and augmentation.

    Args:
        run_directory: The directory of a trained run.
        subset_seconds: The approximate duration of the training subset. It has every n-th
            utterance, and so has the dev subset.
    """

    def __init__(self, run_directory: Path, subset_seconds: float) -> None:
        self._config = config = load_config(run_directory / CONFIG_FILE, {})
        self._lang = ft.Lang.load(run_directory / "lang")
        model_config, self._weights, _ = read_model(run_directory)
        self._scorer, extractor = model_config.build_model(self._weights)
        splits = [
            FeatureStore(run_directory / "features" / name).read_split()
            for name in ("train", "dev")
        ]
        stride = math.ceil(splits[0].durations.sum() / subset_seconds)
        train_split, dev_split = (
            split.select_utterances(index % stride == 0 for index in range(len(split)))
            for split in splits
        )
        augment = config.augment.model_copy(update={"time_stretch": 0.0})  # As in such a phase.
        self._datasets = (
            SpeechDataset(train_split, extractor, self._scorer, config.data.max_duration, augment),
            SpeechDataset(dev_split, extractor, self._scorer, DECODING_BATCH_SECONDS),
        )

    def describe_subsets(self) -> str:
        """Return a sentence with the durations of the subsets."""
        train_seconds, dev_seconds = (dataset.split.durations.sum() for dataset in self._datasets)
        return (
            f"The subsets have {train_seconds:.0f} s for training and {dev_seconds:.0f} s of dev."
        )

    def time_phase(self, objective: str, num_epochs: int) -> float:
        """Return the processor seconds of a phase, including its lattices and its dev losses."""
        changes = {"num_epochs": num_epochs, "learning_rate": FINE_TUNING_RATE}
        trainer = GradientTrainer(
            copy.deepcopy(self._scorer),
            self._weights.log_priors,
            ft.SequenceLoss(self._lang, objective),
            self._config.train.model_copy(update=changes),
            torch.device("cpu"),
        )
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            start = time.process_time()
            trainer.train_epochs(*self._datasets, 0, DiscardedCheckpoints(directory), directory)
            return time.process_time() - start


def measure_step_milliseconds(job: Callable[[], None]) -> float:
    """Return the milliseconds per batch of a job that processes `BATCH_COUNT` batches."""
    return 1000 * time_job(job, budget_seconds=0.5) / BATCH_COUNT


def print_step_results(
    network_ms: float, objective_ms: dict[str, float], k2_engine_ms: dict[str, float]
) -> None:
    """Print the table, given the milliseconds per step of the network and of each objective."""
    print(f"The network and its optimiser take {network_ms:.0f} ms of a step.\n")
    print("| Objective | Its time | Step, against mmi's | On the k2 engine | Ratio |")
    print("|---|--:|--:|--:|--:|")
    for name, milliseconds in objective_ms.items():
        step_ratio = (network_ms + milliseconds) / (network_ms + objective_ms["mmi"])
        k2_cells = ["", ""]
        if name in k2_engine_ms:
            k2_cells = [f"{k2_engine_ms[name]:.0f} ms", f"{k2_engine_ms[name] / milliseconds:.1f}"]
        print(f"| {name} | {milliseconds:.1f} ms | {step_ratio:.2f} | {' | '.join(k2_cells)} |")


def print_step_table(run_directory: Path) -> None:
    """Time the network, and then each objective on the network's outputs."""
    recognizer = ft.Recognizer.load(run_directory, device="cpu")
    cuts = FeatureStore(run_directory / "features" / "train").read_split()
    scorer = recognizer.scorer.train()
    optimizer = torch.optim.AdamW(scorer.parameters(), lr=0, fused=True)
    dataset = SpeechDataset(cuts, recognizer.feature_extractor, scorer, BATCH_SECONDS)
    batches = list(dataset.load_batches(dataset.make_epoch_requests([0])[:BATCH_COUNT]))
    outputs: list[ft.ScorerOutput] = []

    def run_network() -> None:
        outputs[:] = [batch.run_scorer(scorer, recognizer.device) for batch in batches]
        for output in outputs:
            output.scores.sum().backward()
            optimizer.step()

    def run_objective(loss: ft.SequenceLoss) -> None:
        for batch, output in zip(batches, outputs, strict=True):
            leaf_scores = output.scores.detach().requires_grad_()
            loss(leaf_scores, output.lengths, batch.texts).sum().backward()

    network_ms = measure_step_milliseconds(run_network)
    objective_ms = {}
    k2_engine_ms = {}
    for name in OBJECTIVES:
        loss = ft.SequenceLoss(recognizer.lang, name)
        job = functools.partial(run_objective, loss)
        objective_ms[name] = measure_step_milliseconds(job)
        if name in LATTICE_OBJECTIVES and importlib.util.find_spec("k2"):
            with ft.use_engine("k2"):
                k2_engine_ms[name] = measure_step_milliseconds(job)
    print_step_results(network_ms, objective_ms, k2_engine_ms)


def print_phase_table(timer: PhaseTimer) -> None:
    """Print the time of each lattice objective's phases, divided by that of `mmi`'s."""
    print(f"\n{timer.describe_subsets()}\n")
    for name in ("mmi", "mpe", "mwe", "orce"):  # These load all the kernels and graphs.
        timer.time_phase(name, 1)
    print("| Objective | One epoch, against mmi's | Four epochs, against mmi's |\n|---|--:|--:|")
    for name in sorted(LATTICE_OBJECTIVES):
        # All epochs of mmi take the same time. One is timed beside each phase, as speeds vary.
        ratios = [
            timer.time_phase(name, count) / (count * timer.time_phase("mmi", 1))
            for count in PHASE_EPOCH_COUNTS
        ]
        print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)


def main() -> None:
    """Print both tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the directory of a trained run")
    parser.add_argument(
        "--subset-seconds", type=float, default=600, help="the training speech of each phase"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print_step_table(arguments.run)
    print_phase_table(PhaseTimer(arguments.run, arguments.subset_seconds))


if __name__ == "__main__":
    main()
