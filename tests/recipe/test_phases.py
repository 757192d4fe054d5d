"""Tests of runs with every objective, with both trainers, and with several phases."""

import tomllib

import pytest
import torch
from tone_corpus import RECIPE, run_command

import fsa_train as ft
from fsa_train.common import storage
from fsa_train.corpus.reading import get_transcript, read_corpus
from fsa_train.corpus.split import CorpusSplit
from fsa_train.inference.recognizer import read_model
from fsa_train.objectives.registry import OBJECTIVES

pytestmark = pytest.mark.slow

SINGLE_POINT_GRID = ["--set", "decode.lm_scales=[1]", "--set", "decode.word_penalties=[0]"]
# An objective with a trainable parameter.
PLUGIN_SOURCE = """
import torch, fsa_train as ft

class ScaledMmi(torch.nn.Module):
    def __init__(self, initial_scale: float = 1.0):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(initial_scale))

    def forward(self, batch):
        denominator_score, numerator_score = (
            ft.total_score(graph, self.scale * batch.scores, batch.lengths)
            for graph in (batch.denominator, batch.numerator)
        )
        return denominator_score - numerator_score
"""


def run_recipe(corpus, run_directory, *options):
    """Run the corpus's recipe without a tuning grid, and return the test WER."""
    options = ["--out", run_directory, *SINGLE_POINT_GRID, *options]
    assert run_command("run", corpus / "recipe.toml", *options) == 0
    return float((run_directory / "wer-summary-test.txt").read_text().split()[-1])


def load_weights(run_directory):
    """Return the tensors of the run's model."""
    return storage.load_tensors(run_directory / "model.safetensors", "model")[0]


@pytest.fixture(scope="module")
def trained_gmm(corpus):
    """The directory of a GMM that was trained by maximum likelihood."""
    assert run_recipe(corpus, corpus / "gmm", "--scorer", "gmm", "--objective", "ml") == 0
    gaussian_counts = (load_weights(corpus / "gmm")["weights"] > 0).sum(1)
    assert gaussian_counts.max() == 8
    return corpus / "gmm"


@pytest.mark.parametrize("scorer", ["tdnn", "gmm"])
@pytest.mark.parametrize("objective", [*OBJECTIVES, "plugin"])
def test_every_objective_updates_a_trained_model_and_keeps_its_wer_low(
    corpus, trained, trained_gmm, tmp_path, scorer, objective
):
    initial_run = trained_gmm if scorer == "gmm" else trained
    run_directory = tmp_path / "out"
    options = ["--scorer", scorer, "--num-epochs", 1, "--set", f"train.init={initial_run}"]
    options += ["--set", "train.learning_rate=1e-3", "--set", "train.weight_decay=0"]
    if objective == "plugin":
        (tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
        options += ["--objective", f"{tmp_path}/plugin.py:ScaledMmi"]
        # The small scale keeps the loss well above zero, where its gradient is rounding error.
        options += ["--set", "objective.initial_scale=0.02"]
    else:
        options += ["--objective", objective]

    assert run_recipe(corpus, run_directory, *options) < 10
    weights = load_weights(run_directory)
    key = "means" if scorer == "gmm" else "output.weight"
    assert not torch.equal(weights[key], load_weights(initial_run)[key])
    assert weights["/log_priors"].any() == (objective == "ce" and scorer == "tdnn")
    if objective == "plugin":
        state_dict, _ = storage.load_tensors(run_directory / "objective.safetensors", "checkpoint")
        assert state_dict["owners.0.scale"] > 0.02


@pytest.mark.parametrize(("scorer", "pretrain_objective"), [("tdnn", "mmi"), ("gmm", "ml")])
def test_pretraining_is_added_if_the_objective_requires_it(
    corpus, tmp_path, scorer, pretrain_objective
):
    assert run_recipe(corpus, tmp_path, "--scorer", scorer, "--objective", "mpe") == 0
    config = tomllib.loads((tmp_path / "config.toml").read_text())
    assert config["pretrain"] == [
        {"objective": pretrain_objective, "num_epochs": 8, "learning_rate": 0.02, "options": {}}
    ]
    assert config["train"]["num_epochs"] == 2
    assert config["train"]["learning_rate"] == 0.002

    # The resolved settings describe the same run.
    original_model = (tmp_path / "model.safetensors").read_bytes()
    assert run_command("run", tmp_path / "config.toml", "--out", tmp_path) == 0
    assert (tmp_path / "model.safetensors").read_bytes() == original_model


def test_log_priors_carry_over_to_later_phases(corpus, tmp_path):
    phases = """
objective = { name = { mwe = 1, ml = 0.1 }, acoustic_scale = 0.3 }
pretrain = [
    { objective = "ml", num_epochs = 6, learning_rate = 0.02 },
    { objective = "ce", num_epochs = 1, options = { prior_scale = 0.5 } },
]
"""
    (corpus / "phases.toml").write_text(RECIPE + phases)
    options = [*SINGLE_POINT_GRID, "--num-epochs", 1, "--set", "train.learning_rate=1e-3"]
    assert run_command("run", corpus / "phases.toml", "--out", tmp_path, *options) == 0
    priors = (load_weights(tmp_path)["/log_priors"] / 0.5).exp()
    assert priors.sum().item() == pytest.approx(1)
    assert "Phase 3: 1 mwe + 0.1 ml" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("objective", ["ml", "mmi"])
def test_map_adaptation_with_a_large_tau_stays_near_the_prior(
    corpus, trained_gmm, tmp_path, objective
):
    def measure_mean_shift(tau):
        options = ["--scorer", "gmm", "--objective", objective, "--num-epochs", 1]
        options += ["--set", f"train.init={trained_gmm}", "--set", f"gmm.map_tau={tau}"]
        options += ["--set", "gmm.i_smoothing=1e4", "--set", "augment.speeds=[0.9]"]
        run_recipe(corpus, tmp_path / str(tau), *options)
        adapted_means = load_weights(tmp_path / str(tau))["means"]
        return (adapted_means - load_weights(trained_gmm)["means"]).abs().mean()

    assert measure_mean_shift(1) > 20 * measure_mean_shift(1e5) > 0


def test_initial_model_with_another_scorer_is_rejected(corpus, trained_gmm, tmp_path, capsys):
    options = ["--out", tmp_path, "--set", f"train.init={trained_gmm}"]
    assert run_command("run", corpus / "recipe.toml", *options) == 1
    assert "was trained with scorer.name = gmm" in capsys.readouterr().err
    assert ft.Recognizer.load(trained_gmm).lang.topology == "hmm"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("scorer", ["tdnn", "gmm"])
def test_run_on_a_gpu(corpus, tmp_path, scorer):
    options = ["--scorer", scorer, "--objective", "mpe", "--device", "cuda"]
    assert run_recipe(corpus, tmp_path, *options) < 10


@pytest.mark.parametrize("topology", ["chain", "hmm"])
def test_ml_alone_is_rejected_for_a_network_without_a_blank(corpus, tmp_path, capsys, topology):
    options = ["--objective", "ml", "--set", f"lang.topology={topology}"]
    assert run_command("run", corpus / "recipe.toml", "--out", tmp_path / "out", *options) == 1
    expected_message = f"ml alone cannot train a network under lang.topology = {topology}"
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_default_ctc_objective_gives_a_correct_greedy_output(corpus, trained):
    recognizer = ft.Recognizer.load(trained, device="cpu")
    cuts = read_corpus(corpus / "test")
    expected_phones = {
        cut.id: [word[0].upper() for word in get_transcript(cut).split()] for cut in cuts
    }
    for utterance_ids, scores, lengths in recognizer.compute_scores(CorpusSplit.from_cuts(cuts)):
        best_classes = scores.argmax(2)
        for utterance_id, classes, length in zip(utterance_ids, best_classes, lengths, strict=True):
            collapsed = classes[:length].unique_consecutive().tolist()
            symbols = [recognizer.lang.classes[class_id] for class_id in collapsed]
            phones = [symbol for symbol in symbols if symbol != "<blk>"]
            assert phones == expected_phones[utterance_id]
    assert "training with 1 mmi + 0.2 ml" in (trained / "log.txt").read_text()


@pytest.mark.parametrize("keep_best", [True, False])
def test_phase_that_damages_the_initial_model_is_discarded(corpus, trained, tmp_path, keep_best):
    settings = [f"init={trained}", "learning_rate=10", f"keep_best={str(keep_best).lower()}"]
    flags = [f"--set=train.{setting}" for setting in settings]
    assert (
        run_command("run", corpus / "recipe.toml", "--out", tmp_path, "--num-epochs=1", *flags) == 0
    )
    initial_weights, weights = (read_model(run).weights.state_dict for run in (trained, tmp_path))
    assert torch.equal(weights["output.weight"], initial_weights["output.weight"]) == keep_best
    assert ("phase 1 is discarded" in (tmp_path / "log.txt").read_text()) == keep_best


def test_phase_after_a_discarded_one_starts_from_the_earlier_model(corpus, trained, tmp_path):
    flags = [f"--set=train.init={trained}", "--set=train.learning_rate=1e-6", "--num-epochs=1"]
    flags.append('--set=pretrain=[{objective="mmi", num_epochs=1, learning_rate=10}]')
    assert run_command("run", corpus / "recipe.toml", "--out", tmp_path, *flags) == 0
    initial_weights, weights = (read_model(run).weights.state_dict for run in (trained, tmp_path))
    assert 0 < (weights["output.weight"] - initial_weights["output.weight"]).abs().max() < 1e-3
    log_text = (tmp_path / "log.txt").read_text()
    assert (log_text.count("phase 1 is discarded"), log_text.count("phase 2 is kept")) == (1, 1)


def test_lattice_phase_rescores_stored_lattices_despite_time_stretching(corpus, trained, tmp_path):
    flags = [f"--set=train.init={trained}", "--objective=mwe", "--num-epochs=2", "--stop-stage=3"]
    checkpoints = []
    for time_stretch in (0, 0.2):
        directory = tmp_path / str(time_stretch)
        arguments = [*flags, f"--set=augment.time_stretch={time_stretch}", "--out", directory]
        assert run_command("run", corpus / "recipe.toml", *arguments) == 0
        checkpoints.append((directory / "checkpoints" / "epoch-2.safetensors").read_bytes())
    assert checkpoints[0] == checkpoints[1]
