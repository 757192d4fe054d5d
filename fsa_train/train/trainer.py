"""The training loop that all trainers share: epochs, dev losses, curves and checkpoints.

A rank is one process of distributed training. In each step, every rank processes one batch.
"""

import functools
import logging
import random
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsa_train.common import distributed
from fsa_train.common.progress import track_progress
from fsa_train.common.transfers import read_lengths, upload_tensor
from fsa_train.data.batches import InputBatch, SpeechDataset
from fsa_train.engine.backends import get_engine_name
from fsa_train.engine.fallbacks import FallbackTier, count_fallbacks
from fsa_train.objectives.lattice_store import LatticeStore
from fsa_train.objectives.loss import SequenceLoss
from fsa_train.objectives.transcripts import compile_transcripts
from fsa_train.scorers.interface import Scorer, ScorerOutput
from fsa_train.train.checkpoints import Checkpoints
from fsa_train.train.curves import CurveWriter
from fsa_train.train.settings import TrainSettings
from fsa_train.train.statistics import LossTotals, Scalar, TotalsReducer
from fsa_train.train.step_log import StepLog, StepRecord

log = logging.getLogger(__name__)

_CURVE_INTERVAL_BATCHES = 10
# On a GPU, the host reads the results of this many steps at once, as each read leaves it idle.
_REPORT_INTERVAL_STEPS = 100


@dataclass(frozen=True)
class _Progress:
    """The position of a checkpoint in training.

    Attributes:
        epoch_count: The number of completed epochs.
        batch_count: The number of batches of the next epoch that all ranks have completed together.
        totals: The losses of those batches.
    """

    epoch_count: int = 0
    batch_count: int = 0
    totals: LossTotals = field(default_factory=LossTotals)

    @staticmethod
    def from_header(header: Mapping[str, Any]) -> "_Progress":
        """Return the position that `to_header` stored."""
        totals = LossTotals.from_header(header["tally"])
        return _Progress(header["epochs"], header["batches"], totals)

    def to_header(self) -> dict[str, Any]:
        """Return the position under its keys in the checkpoint format."""
        return {
            "epochs": self.epoch_count,
            "batches": self.batch_count,
            "tally": self.totals.to_header(),
        }


class Trainer:
    """The base class of trainers. A subclass implements `train_batch`, and may extend the rest.

    Args:
        scorer: The acoustic model, which is trained in place.
        log_priors: (C,) log class priors. They are subtracted from the scores, unless `loss`
            estimates new priors.
        loss: The sequence loss.
        settings: The settings of this phase of training.
        device: The device to train on.

    Attributes:
        model: The scorer, the loss and the priors, as the one module that checkpoints store.
        optimizer: The subclass's optimizer, if it has one. Checkpoints store its state.
        accumulators: The statistics that a subclass sums over an epoch. Checkpoints store them.
        totals_reducer: It sums a step's loss totals over the ranks.
    """

    optimizer: torch.optim.Optimizer | None = None

    def __init__(
        self,
        scorer: Scorer,
        log_priors: Tensor,
        loss: SequenceLoss,
        settings: TrainSettings,
        device: torch.device,
    ) -> None:
        self.scorer = scorer
        self.loss = loss
        self.settings = settings
        self.device = device
        self.model = nn.ModuleDict({"scorer": scorer, "loss": loss})
        self.model.log_priors = nn.Buffer(log_priors.clone())
        self.model.to(device)
        self.accumulators: dict[str, Tensor] = {}
        self.totals_reducer = TotalsReducer(device)
        self._utterance_losses: Tensor | None = None  # (B,) from the last `compute_loss`.

    def train_batch(
        self, batch: InputBatch, progress_fraction: float
    ) -> tuple[LossTotals, dict[str, Scalar]]:
        """Perform one training step. Every rank must call this.

        Args:
            batch: This rank's batch, which may be empty.
            progress_fraction: The completed fraction of training, from 0 to 1.

        Returns:
            The loss totals of all ranks, and metrics to plot by name. If any value in either is
            not finite, the step must have changed no state.
        """
        raise NotImplementedError

    def finish_epoch(self, epoch: int) -> None:
        """Update the model after `epoch`, which counts from 1. This copies the loss's priors."""
        log_priors = self.loss.log_priors
        if log_priors is not None:
            self.model.log_priors = log_priors

    def train_epochs(
        self,
        train_dataset: SpeechDataset,
        dev_dataset: SpeechDataset,
        seed: int,
        checkpoints: Checkpoints,
        curves_directory: Path,
    ) -> None:
        """Train until `settings.num_epochs` epochs are complete, from any latest checkpoint.

        Each step has a separate seed, so a resumed run gives bitwise the same weights as an
        uninterrupted one. Any lattices of the first epoch are stored beside the checkpoints, and
        are deleted after the last epoch.

        Args:
            train_dataset: The training batches.
            dev_dataset: The batches whose loss is reported after each epoch.
            seed: Determines the batches, their order and the seed of each step.
            checkpoints: The checkpoints to resume from and to write.
            curves_directory: The directory for TensorBoard's event files.

        Raises:
            InputError: Training diverges, or every utterance of an epoch is too short.
        """
        num_epochs = self.settings.num_epochs
        self.accumulators, header = checkpoints.restore_latest(self.model, self.optimizer)
        lattice_store = LatticeStore(checkpoints.lattice_directory)
        if not header and distributed.get_rank() == 0:
            lattice_store.clear()  # Another run may have ended before its first checkpoint.
        # Otherwise rank 0 could write a newer checkpoint before the other ranks have read this one.
        distributed.wait_for_all_ranks()
        progress = _Progress()
        if header:
            progress = _Progress.from_header(header)
            log.info(
                "%d of %d epochs and %d batches are already trained",
                progress.epoch_count,
                num_epochs,
                progress.batch_count,
            )
        curves = CurveWriter(curves_directory)
        step_log = StepLog(curves)
        for epoch in range(progress.epoch_count + 1, num_epochs + 1):
            start_time = time.perf_counter()
            with count_fallbacks() as fallback_counts:
                totals = self._train_epoch(train_dataset, seed, progress, checkpoints, step_log)
            self.finish_epoch(epoch)
            losses_by_split = {
                "train": totals.compute_per_frame(),
                "dev": self._evaluate_dataset(dev_dataset).compute_per_frame(),
            }
            log_phrases = []
            for split, losses in losses_by_split.items():
                scalars = {f"epoch/{split}_{name}": value for name, value in losses.items()}
                curves.add_scalars(scalars, epoch)
                if losses:
                    log_phrases.append(f"{split} loss {sum(losses.values()):.4f}")
            if totals.skipped_count:
                log_phrases.append(f"{totals.skipped_count} utterances skipped as too short")
            all_fallback_counts = distributed.all_gather_objects(fallback_counts)
            log_phrases += _describe_fallbacks(sum(all_fallback_counts, Counter()))
            trained_fraction = _compute_remaining_fraction(train_dataset, seed, progress)
            progress = _Progress(epoch)
            if distributed.get_rank() == 0:
                checkpoints.save_epoch(epoch, self.model)
                self._save_checkpoint(checkpoints, progress)
            seconds = time.perf_counter() - start_time
            summary = f"{', '.join(log_phrases)} ({seconds:.1f} s)"
            if epoch < num_epochs and trained_fraction > 0:
                remaining_seconds = round((num_epochs - epoch) * seconds / trained_fraction)
                summary += f", {timedelta(seconds=remaining_seconds)} left"
            log.info("epoch %d/%d: %s", epoch, num_epochs, summary)
        if distributed.get_rank() == 0:
            lattice_store.clear()
        distributed.wait_for_all_ranks()  # The other ranks may read the files of rank 0 next.

    def _train_epoch(
        self,
        dataset: SpeechDataset,
        seed: int,
        progress: _Progress,
        checkpoints: Checkpoints,
        step_log: StepLog,
    ) -> LossTotals:
        """Train from `progress` to the end of its epoch, and return the epoch's loss totals."""
        self.model.train()
        epoch = progress.epoch_count + 1
        batch_count = progress.batch_count
        step_log.start_epoch(progress.totals)
        num_epochs = self.settings.num_epochs
        world_size = distributed.get_world_size()
        all_requests = dataset.make_epoch_requests([seed, epoch])
        # A rank that has no batch for the last step receives an empty one.
        requests = distributed.shard_items_evenly(all_requests[batch_count:], ([], 0))
        is_gpu = self.device.type != "cpu"
        compile_texts = functools.partial(
            compile_transcripts,
            self.loss.lang,
            for_gpu=is_gpu and get_engine_name() != "k2",
            lattice_store=self._open_lattice_store(checkpoints, epoch),
        )
        batches = dataset.load_batches(requests, compile_texts, self.device.type == "cuda")
        report_interval = _REPORT_INTERVAL_STEPS if is_gpu else 1
        audio_seconds = dataset.split.durations.sum()
        last_save_time = time.monotonic()
        # The bar covers the whole phase, so that it shows the time left in the phase.
        phase_batch_count = num_epochs * len(all_requests)
        with track_progress(f"epoch {epoch}/{num_epochs}", phase_batch_count) as advance_progress:
            advance_progress(progress.epoch_count * len(all_requests) + batch_count)
            for step, ((_, batch_seed), batch) in enumerate(zip(requests, batches, strict=True), 1):
                self._seed_generators(batch_seed + 1)
                # A step's position is the midpoint of its batches.
                epoch_fraction = min((batch_count + world_size / 2) / len(all_requests), 1)
                elapsed_epochs = progress.epoch_count + epoch_fraction
                curve_position = None
                if batch_count % _CURVE_INTERVAL_BATCHES < world_size:
                    curve_position = round(elapsed_epochs * audio_seconds)
                step_log.add_step(self.run_step(batch, elapsed_epochs / num_epochs, curve_position))
                if step % report_interval == 0:
                    step_log.report_skipped_steps()
                batch_count += world_size
                is_save_due = time.monotonic() - last_save_time >= self.settings.checkpoint_seconds
                if is_save_due and distributed.get_rank() == 0:
                    totals = step_log.read_totals()
                    self._save_checkpoint(checkpoints, _Progress(epoch - 1, batch_count, totals))
                    last_save_time = time.monotonic()
                advance_progress(world_size)
        totals = step_log.finish_epoch(epoch)
        # `finish_epoch` must draw the same random numbers on every rank and after a resume, so all
        # ranks take the seed of the epoch's last batch, whichever rank processed it.
        _, last_batch_seed = all_requests[-1]
        self._seed_generators(last_batch_seed + 1)
        return totals

    def _open_lattice_store(self, checkpoints: Checkpoints, epoch: int) -> LatticeStore | None:
        """Return the store of the phase's lattices for `epoch`, or None if it stores none.

        Only the first epoch writes, and only later ones read. A step therefore has the same
        lattices after a resume, whatever was written after the checkpoint.
        """
        if self.settings.num_epochs == 1 or not self.loss.lattice_options.store_lattices:
            return None
        return LatticeStore(checkpoints.lattice_directory, "write" if epoch == 1 else "read")

    def run_step(
        self, batch: InputBatch, progress_fraction: float, curve_position: int | None = None
    ) -> StepRecord:
        """Call `train_batch`, and return its results in a record with `curve_position`."""
        self._utterance_losses = None
        totals, metrics = self.train_batch(batch, progress_fraction)
        return StepRecord(totals, metrics, batch.ids, self._utterance_losses, curve_position)

    def _save_checkpoint(self, checkpoints: Checkpoints, progress: _Progress) -> None:
        checkpoints.save_latest(self.model, self.optimizer, self.accumulators, progress.to_header())

    def _seed_generators(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)

    def compute_loss(self, batch: InputBatch, output: ScorerOutput) -> tuple[Tensor, LossTotals]:
        """Compute the sequence loss of a batch, and add the scorer's auxiliary losses.

        Utterances that are too short for their transcripts are left out.

        Args:
            batch: B utterances, with B > 0.
            output: The scorer's output for them, with (B, T, C) scores.

        Returns:
            The differentiable scalar sum of all losses, and this rank's totals by name.
        """
        scores = output.scores
        if self.loss.log_priors is None:
            scores = scores - self.model.get_buffer("log_priors")
        transcripts = batch.texts if batch.compiled_texts is None else batch.compiled_texts
        lengths = read_lengths(torch.as_tensor(output.lengths))
        objective = self.loss(scores, lengths, transcripts, ids=batch.ids)
        is_used = torch.tensor([cut_id not in self.loss.skipped for cut_id in batch.ids])
        losses = {"objective": objective, **output.losses}
        loss_matrix = torch.stack(list(losses.values()))  # (len(losses), B)
        loss_matrix = loss_matrix.where(upload_tensor(is_used, self.device), 0)
        detached_losses = loss_matrix.detach().double()
        self._utterance_losses = detached_losses.sum(0)
        totals = LossTotals(
            losses=dict(zip(losses, detached_losses.sum(1), strict=True)),
            frame_count=int(lengths[is_used].sum()),
            skipped_count=len(self.loss.skipped),
        )
        return loss_matrix.sum(), totals

    @torch.no_grad()
    def _evaluate_dataset(self, dataset: SpeechDataset) -> LossTotals:
        self.model.eval()
        totals = LossTotals()
        for batch in dataset.load_longest_first():
            _, batch_totals = self.compute_loss(batch, batch.run_scorer(self.scorer, self.device))
            totals += batch_totals
        return sum(distributed.all_gather_objects(totals.to_host()), LossTotals())


def _compute_remaining_fraction(dataset: SpeechDataset, seed: int, progress: _Progress) -> float:
    """Return the fraction of the next epoch's batches that come after `progress`."""
    if not progress.batch_count:
        return 1.0
    requests = dataset.make_epoch_requests([seed, progress.epoch_count + 1])
    return 1 - progress.batch_count / len(requests)


def _describe_fallbacks(counts: Counter[FallbackTier]) -> list[str]:
    """Return a phrase for the epoch's log line, or none if no utterance used a fast kernel."""
    if not counts["attempted"]:
        return []
    float64_fraction = counts["float64"] / counts["attempted"]
    log_domain_fraction = counts["log domain"] / counts["attempted"]
    return [
        f"fallbacks {float64_fraction:.1%} to float64 "
        f"and {log_domain_fraction:.1%} to the log domain"
    ]
