"""Tests that a training step never makes the host wait for a GPU, which `meta_device` simulates."""

import copy
import dataclasses
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from meta_device import META, simulate_gpu
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.data.batches import InputBatch
from fsa_train.engine.fallbacks import count_fallbacks
from fsa_train.objectives.lattice_store import LatticeStore
from fsa_train.objectives.registry import LATTICE_OBJECTIVES
from fsa_train.scorers.registry import SCORERS
from fsa_train.train.gradient_trainer import GradientTrainer
from fsa_train.train.settings import TrainSettings
from fsa_train.train.step_log import StepLog
from fsa_train.train.trainer import _Progress

pytest.importorskip("triton")

TEXTS = ["ab b", "a", "ab ab ab ab ab"]  # The last is too long for its utterance.
INPUT_DIM = 8
RECURRENT_OPTIONS = {"width": 8, "depth": 2}
RELATIONAL_OPTIONS = RECURRENT_OPTIONS | {"history": 2, "node_width": 4}
MIXTURE_OPTIONS = {"expert": "sru", "expert_options": RECURRENT_OPTIONS, "domains": ["a", "b"]}
SCORER_OPTIONS = {
    "tdnn": {"width": 8, "channels": 2, "recurrent": True},
    "conformer": {"width": 8, "channels": 2, "depth": 1},
    **dict.fromkeys(["lstm", "sru", "vsru", "rppu"], RECURRENT_OPTIONS),
    **dict.fromkeys(["rrn", "rtn"], RELATIONAL_OPTIONS),
    **dict.fromkeys(["radmm", "lhi", "hatmm"], MIXTURE_OPTIONS),
}
FORWARD_BACKWARD = {"fill_trellis_in_registers": 1, "accumulate_frame_posteriors": 1}
TWO_FORWARD_BACKWARDS = {"fill_trellis_in_registers": 2, "accumulate_frame_posteriors": 2}
ALIGNMENT = {"fill_trellis_in_registers": 1, "trace_best_paths": 1}
EXPECTED_LAUNCHES = {
    "ml": FORWARD_BACKWARD,
    "mmi": TWO_FORWARD_BACKWARDS,
    "ce": ALIGNMENT,
    "boosted-mmi": ALIGNMENT | TWO_FORWARD_BACKWARDS | {"fill_trellis_in_registers": 3},
    "smbr": ALIGNMENT | FORWARD_BACKWARD | {"fill_trellis_in_registers": 2},
    "mpfe": ALIGNMENT | FORWARD_BACKWARD | {"fill_trellis_in_registers": 2},
}


@pytest.fixture
def lang():
    return ft.Lang.build(TEXTS)


def make_trainer(lang, objective, scorer=None, device=META, **options):
    scorer = scorer or ft.Tdnn(INPUT_DIM, lang.num_classes, width=8, channels=2)
    loss = ft.SequenceLoss(lang, objective, **options)
    settings = TrainSettings(learning_rate=0.01, precision="float32")
    return GradientTrainer(scorer, torch.zeros(lang.num_classes), loss, settings, device)


def make_batch(frame_count=18, copy_count=1):
    lengths = torch.tensor([frame_count, 11, 9] * copy_count)
    indices = list(range(len(lengths)))
    inputs = torch.randn(len(lengths), frame_count, INPUT_DIM)
    history_lengths = torch.tensor([[0, 0], [0, 5], [6, 2]] * copy_count)
    context = ft.Context(torch.randn(len(lengths), 2, 6, INPUT_DIM), history_lengths)
    ids = [f"utterance{index}" for index in indices]
    return InputBatch(indices, ids, TEXTS * copy_count, inputs, lengths, context)


def measure_step(trainer, batch):
    """Return the traffic of a step, after a first step has built the denominator's tables."""
    step_log = StepLog(mock.Mock())
    with simulate_gpu() as traffic, count_fallbacks():
        for _ in range(2):
            traffic.clear()
            step_log.add_step(trainer.run_step(batch, 0.5, curve_position=0))
        return copy.deepcopy(traffic)  # The end of `count_fallbacks` reads its counts.


def assert_no_waiting(traffic):
    assert (traffic.host_reads, traffic.blocking_copies) == ([], [])


@pytest.mark.parametrize("objective", EXPECTED_LAUNCHES)
def test_objective_has_no_host_read_and_a_constant_number_of_launches(lang, objective):
    trainer = make_trainer(lang, objective)
    traffic = measure_step(trainer, make_batch())
    assert_no_waiting(traffic)
    assert traffic.launches == EXPECTED_LAUNCHES[objective]
    assert trainer.loss.skipped == ["utterance2"]
    assert measure_step(trainer, make_batch(frame_count=90, copy_count=4)) == traffic


@pytest.mark.parametrize("objective", EXPECTED_LAUNCHES)
def test_a_dense_denominator_takes_a_constant_number_of_launches(lang, monkeypatch, objective):
    monkeypatch.setattr("fsa_train.engine.gpu.matmul_forward_backward._MIN_ARC_COUNT", 0)
    trainer = make_trainer(lang, objective)
    traffic = measure_step(trainer, make_batch())
    assert_no_waiting(traffic)
    assert traffic.launches["fill_trellis_by_dense_products"] == ("mmi" in objective)
    assert measure_step(trainer, make_batch(frame_count=90, copy_count=4)) == traffic


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        *((name, {}) for name in sorted(LATTICE_OBJECTIVES)),
        ("lattice-mmi", {"boost": 0.1, "frame_rejection": 0.1}),
    ],
)
def test_a_step_on_stored_lattices_has_no_host_read_and_a_constant_number_of_launches(
    lang, tmp_path, monkeypatch, objective, options
):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # Pinning needs a GPU.

    def load_lattices(batch):
        compiled = ft.compile_transcripts(
            lang, batch.texts, batch.ids, for_gpu=True, lattice_store=LatticeStore(tmp_path)
        )
        return dataclasses.replace(batch, compiled_texts=compiled).pin_memory()

    traffics = []
    for batch in (make_batch(), make_batch(frame_count=45, copy_count=3)):
        cpu_trainer = make_trainer(lang, objective, device=torch.device("cpu"), **options)
        cpu_trainer.run_step(load_lattices(batch), 0.5)
        trainer = make_trainer(lang, objective, **options)
        traffics.append(measure_step(trainer, load_lattices(batch)))
    assert_no_waiting(traffics[0])
    assert traffics[0].launches.keys() == {"propagate_state_values"}
    assert traffics[0] == traffics[1]


@pytest.mark.parametrize("objective", ["ce", "smbr"])
def test_soft_targets_have_no_host_read(lang, objective):
    assert_no_waiting(measure_step(make_trainer(lang, objective, soft=True), make_batch()))


@pytest.mark.parametrize("name", sorted(SCORERS.keys() - {"gmm", "pretrained"}))
def test_scorer_has_no_host_read(lang, name):
    scorer = SCORERS[name](INPUT_DIM, lang.num_classes, **SCORER_OPTIONS[name])
    assert_no_waiting(measure_step(make_trainer(lang, "mmi", scorer), make_batch()))


@pytest.mark.parametrize(
    "threshold",
    ["register_forward_backward._MAX_TILE_SIZE", "matmul_forward_backward._MIN_ARC_COUNT"],
)
def test_kernels_for_large_graphs_have_no_host_read(lang, monkeypatch, threshold):
    register_traffic = measure_step(make_trainer(lang, "mmi"), make_batch())
    monkeypatch.setattr(f"fsa_train.engine.gpu.{threshold}", 0)
    traffic = measure_step(make_trainer(ft.Lang.build(TEXTS), "mmi"), make_batch())
    assert_no_waiting(traffic)
    assert traffic.operator_count > register_traffic.operator_count


@pytest.mark.parametrize(
    ("operation", "expected_counts"),
    [
        (lambda batch: batch.scores.sum().item(), (1, 0)),
        (lambda batch: batch.lengths.tolist(), (1, 0)),
        (lambda batch: bool(batch.mask.any()), (1, 0)),
        (lambda batch: batch.mask.nonzero(), (1, 0)),
        (lambda batch: batch.scores[batch.mask], (1, 0)),
        (lambda batch: torch.equal(batch.lengths, batch.lengths), (1, 0)),
        (lambda batch: ft.total_score(batch.numerator, batch.scores, batch.lengths + 1), (1, 0)),
        (lambda batch: torch.ones(2).to(META), (0, 1)),
        (lambda batch: torch.tensor([1, 2], device=META), (0, 1)),
        (lambda batch: batch.lengths[torch.tensor([0])], (0, 1)),
        (lambda batch: ft.total_score(batch.numerator, batch.scores, batch.lengths), (0, 0)),
    ],
)
def test_the_transfers_of_a_custom_objective_are_counted(lang, operation, expected_counts):
    def compute_loss(batch):
        operation(batch)
        return batch.scores.sum((1, 2))

    traffic = measure_step(make_trainer(lang, compute_loss), make_batch())
    assert (len(traffic.host_reads), len(traffic.blocking_copies)) == expected_counts


def test_lengths_that_were_modified_on_the_device_are_read_again(lang):
    scorer = ft.Sru(INPUT_DIM, lang.num_classes, **RECURRENT_OPTIONS).to(META)
    loss = ft.SequenceLoss(lang)
    with simulate_gpu() as traffic:
        output = scorer(torch.empty(2, 18, INPUT_DIM, device=META), torch.tensor([18, 9]))
        loss(output.scores, output.lengths, TEXTS[:2])
        assert_no_waiting(traffic)
        assert loss.skipped == []
        loss(output.scores, output.lengths.zero_(), TEXTS[:2])
        assert len(traffic.host_reads) == 1
        assert loss.skipped == [0, 1]


def test_a_step_on_compiled_transcripts_compiles_and_sorts_nothing(lang, monkeypatch):
    trainer = make_trainer(lang, {"mmi": 1, "smbr": 1})
    batch = make_batch()
    batch = dataclasses.replace(batch, texts=["ab b", "a", "b"])
    expected = measure_step(trainer, batch)
    compiled = ft.compile_transcripts(lang, batch.texts, for_gpu=True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # Pinning needs a GPU.
    batch = pickle.loads(pickle.dumps(dataclasses.replace(batch, compiled_texts=compiled)))
    for name in (
        "graphs.lang.Lang.expand_transcripts",
        "engine.inputs.validate_fsa",
        "engine.gpu.register_forward_backward._sort_arcs",
        "engine.gpu.backend.compute_host_row_splits",
    ):
        monkeypatch.setattr(f"fsa_train.{name}", None)
    assert measure_step(trainer, batch.pin_memory()) == expected


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
@pytest.mark.parametrize("objective", EXPECTED_LAUNCHES)
def test_a_step_does_not_synchronize_with_a_real_gpu(lang, objective):
    trainer = make_trainer(lang, objective, device=torch.device("cuda"))
    compiled = ft.compile_transcripts(lang, TEXTS, for_gpu=True)
    batch = dataclasses.replace(make_batch(), compiled_texts=compiled).pin_memory()
    trainer.run_step(batch, 0.5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        record = trainer.run_step(batch, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert record.metrics["loss"].isfinite()


def test_an_epoch_makes_one_host_read_for_each_report(lang, monkeypatch):
    monkeypatch.setattr("fsa_train.train.trainer._REPORT_INTERVAL_STEPS", 3)
    trainer = make_trainer(lang, "ml")
    dataset = mock.Mock(split=mock.Mock(durations=np.ones(1)))
    dataset.make_epoch_requests.return_value = [([0], 0)] * 5
    dataset.load_batches.return_value = [make_batch()] * 5
    with simulate_gpu() as traffic:
        totals = trainer._train_epoch(dataset, 0, _Progress(), mock.Mock(), StepLog(mock.Mock()))
    assert (totals.frame_count, totals.skipped_count) == (5 * (6 + 4), 5)
    assert len(traffic.host_reads) == 2  # After step 3, and at the end.
    _, compile_texts, _ = dataset.load_batches.call_args.args
    assert compile_texts(TEXTS, ["a", "b", "c"]).graphs is not None


@pytest.mark.parametrize("nonfinite_step", [0, 1])
def test_a_nonfinite_step_changes_nothing_and_is_logged_later(lang, nonfinite_step):
    batches = [make_batch(), make_batch()]
    nonfinite_batch = make_batch()
    nonfinite_batch.inputs[1, 0, 0] = torch.nan

    def train_on_batches(batches):
        torch.manual_seed(0)
        trainer = make_trainer(lang, "mmi", device=torch.device("cpu"))
        trainer.model.eval()  # This disables dropout.
        step_log = StepLog(mock.Mock())
        for batch in batches:
            step_log.add_step(trainer.run_step(batch, 0.5))
        with mock.patch("fsa_train.train.step_log.log") as log:
            totals = step_log.finish_epoch(1)
        state = trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]
        return state, totals, [call.args[1] for call in log.warning.call_args_list]

    expected_state, expected_totals, _ = train_on_batches(batches)
    batches.insert(nonfinite_step, nonfinite_batch)
    state, totals, logged_ids = train_on_batches(batches)
    assert_close(state, expected_state, rtol=0, atol=0)
    assert totals == expected_totals
    assert logged_ids == ["utterance1"]
