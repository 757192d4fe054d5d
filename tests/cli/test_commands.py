"""End-to-end tests of the commands on the tone corpus, and tests of their help."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
import typer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tone_corpus import run_command, synthesize_tones
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.cli.main import app
from fsa_train.common import storage
from fsa_train.objectives.registry import OBJECTIVES
from fsa_train.scorers.registry import SCORERS

# A scorer with waveform input, history, and an auxiliary loss that decreases one parameter.
PLUGIN_SOURCE = """
import torch, fsa_train as ft

class WaveformScorer(ft.Scorer):
    input_kind = "waveform"
    subsampling = 200
    history = 1

    def __init__(self, input_dim, num_classes, penalty: float = 0.0):
        super().__init__()
        self.linear = torch.nn.Linear(200, num_classes)
        self.penalty = penalty
        self.penalized = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs, lengths, context):
        assert context.lengths.shape == (len(inputs), 1)
        scores = self.linear(inputs.unfold(1, 200, 200)).log_softmax(-1)
        auxiliary_loss = self.penalty * self.penalized.expand(len(inputs))
        return ft.ScorerOutput(scores, lengths // 200, {"penalty": auxiliary_loss})
"""


def test_run_converges_and_writes_its_results(trained):
    test_summary = (trained / "wer-summary-test.txt").read_text()
    assert test_summary == "settings\tWER\nlm_scale_1.0_word_penalty_0.0\t0.0\n"
    assert len((trained / "recogs-test.txt").read_text().splitlines()) == 20
    assert len((trained / "wer-summary-dev.txt").read_text().splitlines()) == 5
    log = (trained / "log.txt").read_text()
    assert "skipping utterance train7" in log
    assert "1 utterances skipped" in log
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    dev_losses = events.Scalars("epoch/dev_objective")
    assert [point.step for point in dev_losses] == list(range(1, 9))
    assert dev_losses[-1].value < dev_losses[0].value / 2

    # The model is the average of the last two epochs.
    state_dict, _ = storage.load_tensors(trained / "model.safetensors", "model")
    checkpoints = [
        storage.load_tensors(trained / f"checkpoints/epoch-{epoch}.safetensors", "checkpoint")[0]
        for epoch in (7, 8)
    ]
    expected = sum(checkpoint["scorer.output.weight"] for checkpoint in checkpoints) / 2
    assert_close(state_dict["output.weight"], expected)


def test_transcribe_needs_only_the_model_graph_and_lang(trained, tmp_path, capsys):
    for name in ("model.safetensors", "graph.safetensors"):
        shutil.copy(trained / name, tmp_path)
    shutil.copytree(trained / "lang", tmp_path / "lang")
    rng = np.random.default_rng(1)
    mono_path = tmp_path / "[b] 1.wav"
    soundfile.write(mono_path, synthesize_tones(["mid", "mid", "low"], rng), 8000)
    stereo_path = tmp_path / "stereo.flac"
    stereo_samples = np.outer(synthesize_tones(["high", "low", "mid"], rng, 11025), [0, 2])
    soundfile.write(stereo_path, stereo_samples, 11025)
    empty_path = tmp_path / "empty.wav"
    soundfile.write(empty_path, np.zeros(0), 8000)

    assert run_command("transcribe", tmp_path, mono_path, stereo_path, empty_path, mono_path) == 0
    assert capsys.readouterr().out == (
        f"{mono_path}\tmid mid low\n"
        f"{stereo_path}\thigh low mid\n"
        f"{empty_path}\t\n"
        f"{mono_path}\tmid mid low\n"
    )
    assert run_command("transcribe", tmp_path, tmp_path / "graph.safetensors") == 1
    assert "graph.safetensors: not audio" in capsys.readouterr().err


def test_run_with_character_units_and_a_plugin_scorer(corpus, tmp_path, capsys):
    (tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    scorer_name = f"{tmp_path}/plugin.py:WaveformScorer"
    run_directory = tmp_path / "out"
    options = ["--train", corpus / "train", "--test", corpus / "test", "--out", run_directory]
    options += ["--scorer", scorer_name, "--num-epochs", 1]
    for setting in ("scorer.penalty=5", "augment.speeds=[1]", "data.num_workers=1"):
        options += ["--set", setting]
    assert run_command("run", *options) == 0
    state_dict, _ = storage.load_tensors(run_directory / "model.safetensors", "model")
    assert state_dict["penalized"] < 1
    assert "▁" in ft.Lang.load(run_directory / "lang").classes

    audio_path = corpus / "test" / "test0.wav"
    assert run_command("transcribe", run_directory, audio_path) == 1
    assert "name it with --scorer" in capsys.readouterr().err
    assert run_command("transcribe", run_directory, audio_path, "--scorer", scorer_name) == 0


def test_run_stops_when_training_diverges(corpus, tmp_path, capsys):
    (tmp_path / "plugin.py").write_text(
        "def compute_nan_loss(batch):\n    return batch.scores.sum((1, 2)) * float('nan')\n"
    )
    options = ["--out", tmp_path, "--objective", f"{tmp_path}/plugin.py:compute_nan_loss"]
    assert run_command("run", corpus / "recipe.toml", *options) == 1
    assert "training has diverged" in capsys.readouterr().err


def test_score_prints_the_wer(tmp_path, capsys):
    (tmp_path / "ref").write_bytes("\ufeffu1\ta b c\r\n\r\nu2 d\r\n".encode())
    (tmp_path / "hyp").write_text("u2\nu1 A x c e\n")
    assert run_command("score", tmp_path / "ref", tmp_path / "hyp") == 0
    assert capsys.readouterr().out.startswith("%WER 75.00% [3 / 4, 1 ins, 1 del, 1 sub ]")


def test_demo_corpus_is_complete(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_command("demo", "--stop-stage", 2) == 0
    assert "train: 416 utterances" in Path("exp/demo/log.txt").read_text()


def test_help_does_not_import_torch():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fsa_train", "--help"],
        capture_output=True,
        text=True,
    )
    assert "transcribe" in process.stdout
    assert " typer\n" in process.stderr
    assert " torch\n" not in process.stderr


def test_every_command_and_parameter_has_a_help_sentence():
    for name, command in typer.main.get_command(app).commands.items():
        for item in (command, *command.params):
            assert re.fullmatch(r"(?s)[A-Z].{15,}\.", item.help or ""), (name, item.name)


def test_help_lists_every_built_in_scorer_and_objective():
    command = typer.main.get_command(app).commands["run"]
    help_texts = {parameter.name: parameter.help for parameter in command.params}
    assert set(SCORERS) <= set(re.findall(r"[\w-]+", help_texts["scorer"]))
    assert set(OBJECTIVES) <= set(re.findall(r"[\w-]+", help_texts["objective"]))


def test_readme_training_loop_converges():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    code = readme.split("```python\n")[1].split("```")[0]
    assert len([line for line in code.splitlines() if line]) <= 10
    namespace = {}
    exec(code, namespace)
    with torch.no_grad():
        scores = namespace["model"](namespace["features"]).log_softmax(-1)
        paths = ft.best_path(namespace["lang"].decoding_graph(), scores, namespace["lengths"])
    assert [path.text for path in paths] == namespace["texts"]
