"""Backward compatibility with the files that released versions wrote, in tests/stored.

Those files are never regenerated. A new format version adds a directory.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch
from tone_corpus import run_command, synthesize_tones
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.common import storage

V1_DIRECTORY = Path(__file__).parent / "stored" / "1"
EXPECTED = json.loads((V1_DIRECTORY / "expected.json").read_text())
TENSORS = safetensors.torch.load_file(V1_DIRECTORY / "expected.safetensors")


@pytest.mark.parametrize("name", EXPECTED["transcripts"])
def test_every_scorer_gives_its_stored_scores_and_transcript(name, tmp_path):
    if name == "pretrained":
        pytest.importorskip("transformers")
    recognizer = ft.Recognizer.load(V1_DIRECTORY / name, device="cpu")
    scorer = recognizer.scorer
    context = None
    inputs = TENSORS[f"inputs/{scorer.input_kind}"]
    if scorer.history:
        context = ft.Context(TENSORS["inputs/history"], torch.tensor([[12, 7], [0, 12]]))
    scores = scorer(inputs, torch.tensor([inputs.shape[1]] * 2), context).scores
    assert_close(scores, TENSORS[f"scores/{name}"], rtol=1e-4, atol=1e-4)
    samples = synthesize_tones(["high", "low", "low", "mid"], np.random.default_rng(0))
    soundfile.write(tmp_path / "a.wav", samples, 8000)
    assert recognizer.transcribe([tmp_path / "a.wav"]) == [EXPECTED["transcripts"][name]]


@pytest.mark.parametrize("trainer", ["gradient", "gmm"])
def test_a_mid_epoch_checkpoint_resumes_to_the_stored_weights(
    trainer, corpus, tmp_path, monkeypatch
):
    monkeypatch.chdir(V1_DIRECTORY / "interrupted")  # The objective's file name is relative.
    directory = shutil.copytree(V1_DIRECTORY / "interrupted" / trainer, tmp_path / "run")
    train_directory = shutil.copytree(corpus / "train", tmp_path / "train")
    ids = [line.split()[0] for line in (train_directory / "text").read_text().splitlines()]
    speakers = (f"{id} {'pqrst'[index % 5]}\n" for index, id in enumerate(ids))
    (train_directory / "utt2spk").write_text("".join(speakers))
    settings = (directory / "config.toml").read_text().replace("CORPUS/train", str(train_directory))
    (directory / "config.toml").write_text(settings.replace("CORPUS", str(corpus)))
    recipe = shutil.copy(directory / "config.toml", tmp_path)
    assert run_command("run", recipe, "--out", directory, "--stop-stage", 4) == 0
    assert "2 of 3 epochs and 5 batches are already trained" in (directory / "log.txt").read_text()
    weights, _ = storage.load_tensors(
        directory / "checkpoints" / "epoch-3.safetensors", "checkpoint"
    )
    prefix = f"resumed/{trainer}/"
    expected = {
        key.removeprefix(prefix): tensor
        for key, tensor in TENSORS.items()
        if key.startswith(prefix)
    }
    assert_close(weights, expected, rtol=1e-3, atol=1e-3)


def test_an_objectives_parameters_load_into_its_loss(monkeypatch):
    monkeypatch.chdir(V1_DIRECTORY / "interrupted")
    loss = ft.SequenceLoss(ft.Lang.load("gradient/lang"), {"tempered.py:Tempered": 1, "ce": 0.1})
    loss.load_state_dict(
        storage.load_tensors(V1_DIRECTORY / "objective.safetensors", "checkpoint")[0]
    )
    actual = {name: tensor.tolist() for name, tensor in loss.state_dict().items()}
    assert actual == EXPECTED["objective"]


@pytest.mark.parametrize("scorer", ["tdnn", "gmm"])
def test_a_model_with_its_graph_and_lang_still_transcribes(scorer, tmp_path):
    words = ["high", "low", "low", "mid"]
    soundfile.write(tmp_path / "a.wav", synthesize_tones(words, np.random.default_rng(0)), 8000)
    recognizer = ft.Recognizer.load(V1_DIRECTORY / scorer, device="cpu")
    (hypothesis,) = recognizer.lattices([tmp_path / "a.wav"]).best_path()
    assert hypothesis.text == " ".join(words)
    assert hypothesis.score.item() == pytest.approx(EXPECTED[scorer], rel=1e-3)


def test_a_lang_of_tied_word_pieces_gives_its_stored_loss():
    lang = ft.Lang.load(V1_DIRECTORY / "pieces")
    loss = ft.SequenceLoss(lang, "mmi")(torch.zeros(1, 20, lang.num_classes), [20], ["lowmid high"])
    assert loss.item() == pytest.approx(EXPECTED["pieces"], rel=1e-5)


def test_lattices_keep_their_paths_scores_and_metadata():
    lattice = ft.Lattice.load(V1_DIRECTORY / "lattices.safetensors")
    actual = [
        [id, hypothesis.text, hypothesis.labels]
        for id, hypothesis in zip(lattice.ids, lattice.best_path(), strict=True)
    ]
    assert actual == EXPECTED["paths"]
    assert lattice.total_score().tolist() == pytest.approx(EXPECTED["totals"])
    assert lattice.frame_shift == 0.03
    assert lattice.level == "words"
    assert lattice.partial == [False, False]


def test_a_checkpoint_has_the_keys_that_training_reads():
    tensors, header = storage.load_tensors(V1_DIRECTORY / "epoch-8.safetensors", "checkpoint")
    state_dict = ft.Recognizer.load(V1_DIRECTORY / "gmm", device="cpu").scorer.state_dict()
    assert tensors.keys() == {"log_priors", *(f"scorer.{key}" for key in state_dict)}
    assert header == {"epoch": 8}
    assert torch.equal(tensors["scorer.means"], state_dict["means"])


def test_a_version_2_model_with_case_and_level_normalization_still_transcribes(tmp_path):
    directory = V1_DIRECTORY.parent / "2"
    expected = json.loads((directory / "expected.json").read_text())
    samples = synthesize_tones(["high", "low", "low", "mid"], np.random.default_rng(0))
    soundfile.write(tmp_path / "a.wav", samples, 8000)
    recognizer = ft.Recognizer.load(directory / "tdnn", device="cpu")
    (hypothesis,) = recognizer.lattices([tmp_path / "a.wav"]).best_path()
    assert hypothesis.text == expected["text"]
    assert hypothesis.score.item() == pytest.approx(expected["score"], rel=1e-3)
