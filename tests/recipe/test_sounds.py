"""Noises and impulse responses as inputs of a run."""

import numpy as np
import pytest
import soundfile
from lhotse import AudioSource, Recording, RecordingSet
from tone_corpus import run_command

from fsa_train.recipe.preparation import get_feature_store
from fsa_train.recipe.stage_outputs import SPLITS

pytestmark = pytest.mark.slow


def write_noise(path, seed):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, 0.1 * np.random.default_rng(seed).standard_normal(800), 8000)


def run_stages(corpus, directory, *settings, last_stage=1):
    options = [option for setting in settings for option in ("--set", setting)]
    recipe = corpus / "recipe.toml"
    return run_command("run", recipe, "--out", directory, "--stop-stage", last_stage, *options)


def read_features(directory):
    stores = (get_feature_store(directory, split).read_split() for split in SPLITS)
    return [b"".join(store.features[index].tobytes() for index in range(5)) for store in stores]


@pytest.mark.parametrize("key", ["augment.noise", "augment.impulse_responses"])
def test_sounds_change_only_the_training_features(corpus, tmp_path, key):
    directory = tmp_path / "out"
    settings = [f"{key}={tmp_path / 'sounds'}", "augment.reverberation_probability=1"]
    assert run_stages(corpus, directory) == 0
    versions = [read_features(directory)]
    # The first file is then replaced, and a second one is added.
    for seed, name in enumerate(["a.wav", "a.wav", "b.wav"]):
        write_noise(tmp_path / "sounds" / name, seed)
        assert run_stages(corpus, directory, *settings, "augment.noise_probability=1") == 0
        versions.append(read_features(directory))
    assert [len(set(features)) for features in zip(*versions, strict=True)] == [4, 1, 1]


def test_trained_run_rejects_a_changed_noise_in_a_manifest(corpus, tmp_path, capsys):
    write_noise(tmp_path / "a.wav", 0)
    RecordingSet([Recording.from_file(tmp_path / "a.wav")]).to_file(tmp_path / "noise.jsonl")
    settings = f"augment.noise={tmp_path / 'noise.jsonl'}", "train.num_epochs=1", "augment.gain=3"
    for _ in range(2):
        assert run_stages(corpus, tmp_path / "out", *settings, last_stage=3) == 0
    assert "augment.gain has no effect" in (tmp_path / "out" / "log.txt").read_text()
    write_noise(tmp_path / "a.wav", 1)
    assert run_stages(corpus, tmp_path / "out", *settings, last_stage=3) != 0
    assert "a noise or an impulse response has changed" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "no such file or directory"),
        ("empty", "it contains no audio"),
        ("zeros.wav", "empty or all zeros"),
        ("damaged.wav", "not audio in a known format"),
        ("list.txt", "expected an audio file, a directory or a lhotse manifest"),
        ("duration.jsonl", "a has the invalid duration 'n/a'"),
        ("command.jsonl", "these have no local audio file: a"),
    ],
)
def test_invalid_sounds_are_reported(corpus, tmp_path, capsys, name, message):
    (tmp_path / "empty").mkdir()
    soundfile.write(tmp_path / "zeros.wav", np.zeros(800), 8000)
    (tmp_path / "damaged.wav").write_text("text")
    (tmp_path / "list.txt").write_text("zeros.wav")
    source = AudioSource("command", [0], "false")
    RecordingSet([Recording("a", [source], 8000, 800, 0.1)]).to_file(tmp_path / "command.jsonl")
    RecordingSet([Recording("a", [source], 8000, 800, "n/a")]).to_file(tmp_path / "duration.jsonl")
    assert run_stages(corpus, tmp_path / "out", f"augment.noise={tmp_path / name}") != 0
    error = " ".join(capsys.readouterr().err.split())
    assert "augment.noise: " in error
    assert message in error
