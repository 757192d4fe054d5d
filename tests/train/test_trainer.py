"""Tests of the training loop: the lattices that a phase stores, and the time left."""

import itertools
import logging
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.data.batches import SpeechDataset
from fsa_train.data.features import FeatureExtractor
from fsa_train.data.settings import AugmentSettings
from fsa_train.objectives import lattice_generation
from fsa_train.objectives.lattice_store import LatticeStore
from fsa_train.recipe.preparation import get_feature_store
from fsa_train.train.checkpoints import Checkpoints
from fsa_train.train.gmm_trainer import GmmTrainer, initialize_flat_start
from fsa_train.train.gradient_trainer import GradientTrainer
from fsa_train.train.settings import GmmSettings, TrainSettings

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


class Phase:
    """A phase on the tone corpus, which counts the searches in each epoch's training steps."""

    def __init__(self, run_directory, directory, objective="mwe", is_gmm=False, **options):
        torch.manual_seed(0)
        lang = ft.Lang.load(run_directory / "lang")
        split = get_feature_store(run_directory, "dev").read_split()
        if is_gmm:
            scorer = ft.Gmm(16, lang.num_classes)
        else:
            scorer = ft.Tdnn(16, lang.num_classes, width=8, channels=2)
        augment = None if is_gmm else AugmentSettings()
        batch_seconds = split.durations.sum() / 3
        self.dataset = SpeechDataset(
            split, FeatureExtractor(8000, 16), scorer, batch_seconds, augment
        )
        settings = TrainSettings(
            num_epochs=options.pop("num_epochs", 3), learning_rate=0.01, checkpoint_seconds=0
        )
        loss = ft.SequenceLoss(lang, objective, output_beam=3, max_density=8, **options)
        arguments = scorer, torch.zeros(lang.num_classes), loss, settings, CPU
        if is_gmm:
            initialize_flat_start(scorer, self.dataset.load_longest_first())
            self.trainer = GmmTrainer(
                *arguments,
                gmm=GmmSettings(),
                maximum_likelihood=False,
                prior=None,
                splits_gaussians=False,
            )
        else:
            self.trainer = GradientTrainer(*arguments)
        self.directory = directory
        self.checkpoints = Checkpoints(directory)
        self.search_counts = []
        self.stored_counts = []

    def train_model(self):
        """Train to the end of the phase, and return the weights."""
        train_epoch = self.trainer._train_epoch

        def count_searches(*arguments):
            with mock.patch.object(lattice_generation, "intersect", wraps=ft.intersect) as search:
                totals = train_epoch(*arguments)
            self.search_counts.append(search.call_count)
            self.stored_counts.append(len(list(self.directory.rglob("*.lattices"))))
            return totals

        self.trainer._train_epoch = count_searches
        self.trainer.train_epochs(self.dataset, self.dataset, 0, self.checkpoints, self.directory)
        return self.trainer.model.state_dict()


@pytest.mark.parametrize("is_gmm", [False, True], ids=["tdnn", "gmm"])
def test_only_the_first_epoch_searches_and_resuming_is_exact(trained, tmp_path, is_gmm):
    phase = Phase(trained, tmp_path / "uninterrupted", is_gmm=is_gmm)
    expected = phase.train_model()
    assert phase.search_counts[0] > 0
    assert phase.search_counts[1:] == [0, 0]
    assert not phase.checkpoints.lattice_directory.exists()

    # Each attempt saves one checkpoint and then fails at the next, after a step that is lost.
    save_latest = Checkpoints.save_latest
    for attempt in range(100):
        phase = Phase(trained, tmp_path / "interrupted", is_gmm=is_gmm)
        actions = iter([save_latest, mock.Mock(side_effect=InterruptedError)])
        phase.checkpoints.save_latest = lambda *arguments, phase=phase, actions=actions: next(
            actions
        )(phase.checkpoints, *arguments)
        try:
            actual = phase.train_model()
        except InterruptedError:
            continue
        assert attempt > 9
        break
    assert_close(actual, expected, rtol=0, atol=0)


def test_workers_load_the_stored_lattices(trained, tmp_path):
    expected = Phase(trained, tmp_path / "main", "orce", num_epochs=2).train_model()
    phase = Phase(trained, tmp_path / "worker", "orce", num_epochs=2)
    phase.dataset.num_workers = 1
    phase.trainer._evaluate_dataset = mock.Mock(return_value=mock.Mock(compute_per_frame=dict))
    with mock.patch("fsa_train.objectives.lattice_store._read_file", side_effect=AssertionError):
        assert_close(phase.train_model(), expected, rtol=0, atol=0)
    assert phase.search_counts[1] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"num_epochs": 1},
        {"num_epochs": 2, "store_lattices": False},
        {"num_epochs": 2, "objective": lambda batch: batch.lattice.total_score()},
    ],
    ids=["one-epoch", "disabled", "own-objective"],
)
def test_some_phases_store_nothing_and_search_in_every_epoch(trained, tmp_path, options):
    phase = Phase(trained, tmp_path, **options)
    phase.train_model()
    assert all(phase.search_counts)
    assert not any(phase.stored_counts)


def test_a_phase_without_a_checkpoint_deletes_earlier_lattices(trained, tmp_path):
    with mock.patch.object(LatticeStore, "clear"):
        Phase(trained, tmp_path, num_epochs=2).train_model()
    assert list(tmp_path.rglob("*.lattices"))
    (tmp_path / "latest.safetensors").unlink()
    phase = Phase(trained, tmp_path, "mmi", num_epochs=1)
    phase.train_model()
    assert phase.stored_counts == [0]


def test_the_log_gives_the_time_left_also_after_a_resume(trained, tmp_path):
    phase = Phase(trained, tmp_path, "mmi")
    batch_count = len(phase.dataset.make_epoch_requests([0, 1]))
    save_latest = phase.checkpoints.save_latest

    def save_and_stop(*arguments):
        save_latest(*arguments)
        raise InterruptedError

    phase.checkpoints.save_latest = save_and_stop
    with pytest.raises(InterruptedError):
        phase.train_model()
    # At 10 seconds a batch, the resumed first epoch is one batch shorter than the others.
    times = itertools.accumulate([0, 10 * (batch_count - 1), 0, 10 * batch_count, 0, 5])
    clock = mock.Mock(perf_counter=lambda: next(times), monotonic=lambda: 0)
    log = mock.Mock(spec=logging.Logger)
    with mock.patch.multiple("fsa_train.train.trainer", time=clock, log=log):
        Phase(trained, tmp_path, "mmi").train_model()
    _, *lines = (call.args[0] % call.args[1:] for call in log.info.call_args_list)
    for line, seconds in zip(lines, [20 * batch_count, 10 * batch_count], strict=False):
        assert line.endswith(f" s), 0:{seconds // 60:02}:{seconds % 60:02} left")
    assert lines[2].endswith("(5.0 s)")
