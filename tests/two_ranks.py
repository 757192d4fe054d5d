"""A script for `torchrun` that compares training on two ranks with training in one process.

Its arguments are a trained run directory, a device and an output directory.
"""

import sys
from pathlib import Path
from unittest import mock

import torch
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.common import distributed
from fsa_train.data.batches import SpeechDataset
from fsa_train.data.features import FeatureExtractor
from fsa_train.objectives import lattice_generation
from fsa_train.recipe.preparation import get_feature_store
from fsa_train.train.checkpoints import Checkpoints
from fsa_train.train.curves import CurveWriter
from fsa_train.train.gmm_trainer import GmmTrainer
from fsa_train.train.gradient_trainer import GradientTrainer
from fsa_train.train.settings import GmmSettings, TrainSettings
from fsa_train.train.step_log import StepLog

run_directory = Path(sys.argv[1])
device = torch.device(sys.argv[2])
output_directory = Path(sys.argv[3])
lang = ft.Lang.load(run_directory / "lang")
log_priors = torch.zeros(lang.num_classes)
split = get_feature_store(run_directory, "train").read_split()
split.times["previous"][1] = 0  # This gives a history to an utterance of rank 0 only.
too_short_index = next(index for index, cut in enumerate(split) if cut.id == "train7")

# The utterance indices of rank 0 and rank 1 in each step. The shards are first unequal, then one
# is empty, and then one has only an utterance that is too short for its transcript.
STEP_SHARDS = [[[0, 1, 2], [3]], [[4, 5], []], [[too_short_index], [6, 7]]]


class RankComparingGmmTrainer(GmmTrainer):
    """Asserts after each epoch that both ranks have identical means."""

    def finish_epoch(self, epoch):
        super().finish_epoch(epoch)
        rank_0_means, rank_1_means = distributed.all_gather_objects(
            self.scorer.means.detach().cpu()
        )
        assert_close(rank_0_means, rank_1_means, rtol=0, atol=0)


def make_dataset(scorer):
    return SpeechDataset(split, FeatureExtractor(8000, 16), scorer, max_duration=9)


def run_steps(indices_by_step):
    """Train a network by gradient descent and a GMM by Extended Baum-Welch, one batch per step.

    Returns:
        The loss totals, gradients and GMM statistics as a nested list, and the network's trainer.
    """
    torch.manual_seed(0)
    network = ft.Rrn(16, lang.num_classes, width=8, depth=1, node_width=4, dropout=0.0)
    torch.nn.init.normal_(network.embedding_input.weight)
    # The running moments follow rank 0 alone, so they are frozen.
    network.node_norm.train = lambda mode: None
    network.node_norm.training = False
    settings = TrainSettings(learning_rate=0.01, precision="float32", max_gradient_norm=1e9)
    arguments = log_priors, ft.SequenceLoss(lang, "mmi"), settings, device
    gradient_trainer = GradientTrainer(network, *arguments)
    gmm_trainer = GmmTrainer(
        ft.Gmm(16, lang.num_classes),
        *arguments,
        gmm=GmmSettings(),
        maximum_likelihood=False,
        prior=None,
        splits_gaussians=False,
    )
    results = []
    for indices in indices_by_step:
        for trainer in (gradient_trainer, gmm_trainer):
            totals, _ = trainer.train_batch(make_dataset(trainer.scorer)[indices, 0], 0)
            objective = torch.tensor(totals.to_host().losses["objective"])
            results.append((totals.frame_count, totals.skipped_count, objective))
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
            for parameter in network.parameters()
        ]
        results.append(gradients)
    return [results, gmm_trainer.accumulators], gradient_trainer


def check_nonfinite_step(trainer):
    """Check that a NaN on rank 1 makes both ranks skip the step, and that rank 0 logs its id."""
    rank = distributed.get_rank()
    initial_parameters = [parameter.clone() for parameter in trainer.scorer.parameters()]
    batch = make_dataset(trainer.scorer)[[rank], 0]
    batch.inputs[0, 0, 0] = torch.nan if rank == 1 else 0
    step_log = StepLog(CurveWriter(output_directory))
    with mock.patch("torch.distributed.all_gather_object", side_effect=AssertionError("a pickle")):
        step_log.add_step(trainer.run_step(batch, 0.5))
        if rank == 0:  # As for a checkpoint, which the other rank does not wait for.
            step_log.read_totals()
    with mock.patch("fsa_train.train.step_log.log") as log:
        step_log.report_skipped_steps()
    assert step_log.read_totals().frame_count == 0
    if rank == 0:
        assert log.warning.call_args.args[1] == split.cuts[1].id
    assert_close(list(trainer.scorer.parameters()), initial_parameters, rtol=0, atol=0)


def check_gaussian_splitting():
    """Check that both ranks draw the same random perturbations when they split Gaussians."""
    gmm = ft.Gmm(16, lang.num_classes)
    trainer = RankComparingGmmTrainer(
        gmm,
        log_priors,
        ft.SequenceLoss(lang, "ml"),
        TrainSettings(num_epochs=2),
        device,
        gmm=GmmSettings(),
        maximum_likelihood=True,
        prior=None,
        splits_gaussians=True,
    )
    dataset = make_dataset(gmm)
    trainer.train_epochs(dataset, dataset, 0, Checkpoints(output_directory), output_directory)
    assert (gmm.weights > 0).sum() > lang.num_classes


def check_stored_lattices():
    """Check that in epoch 2, each rank reads the lattices that either rank wrote in epoch 1."""
    network = ft.Tdnn(16, lang.num_classes, width=8, channels=2)
    loss = ft.SequenceLoss(lang, "mwe", output_beam=3, max_density=8)
    settings = TrainSettings(num_epochs=2, learning_rate=0.01)
    trainer = GradientTrainer(network, log_priors, loss, settings, device)
    dataset = make_dataset(network)
    empty_dataset = mock.Mock(load_longest_first=list)
    directory = output_directory / "stored"
    search_counts = []
    with mock.patch.object(lattice_generation, "intersect", wraps=ft.intersect) as search:
        trainer.finish_epoch = lambda epoch: search_counts.append(search.call_count)
        trainer.train_epochs(dataset, empty_dataset, 0, Checkpoints(directory), directory)
    assert search_counts[1] == search_counts[0] > 0
    assert not (directory / "lattices").exists()


expected, _ = run_steps([shards[0] + shards[1] for shards in STEP_SHARDS])
with distributed.open_process_group():
    actual, network_trainer = run_steps([shards[distributed.get_rank()] for shards in STEP_SHARDS])
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    check_nonfinite_step(network_trainer)
    check_gaussian_splitting()
    check_stored_lattices()
print("agreed")
