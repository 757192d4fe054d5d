"""A synthetic corpus in which each word is a sine tone, and a helper that runs the commands."""

import sys

import numpy as np
import pytest
import soundfile
import torch

from fsa_train.cli.main import main

CUDA_DEVICE = pytest.param(
    "cuda",
    marks=[
        pytest.mark.gpu,
        pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    ],
)
PITCHES = {"low": 300, "mid": 1100, "high": 2600}  # The frequency of each word, in hertz.
RECIPE = """
device = "cpu"
data = { train = "train", test = "test", max_duration = 5 }
features = { sampling_rate = 8000, num_bins = 16 }
augment = { speeds = [1.0], frequency_masks = 0, time_mask_share = 0 }
lang = { lexicon = "lexicon" }
scorer = { width = 32, channels = 4, dilations = [1, 2] }
train = { num_epochs = 8, learning_rate = 0.02, average = 2 }
decode = { lm_scales = [1.0, 0.5], word_penalties = [50.0, 0.0] }
"""


def synthesize_tones(words, rng, sampling_rate=8000):
    """Return noisy samples of `words`. Each is a 0.15 s tone between 0.05 s silences."""
    times = np.arange(int(0.15 * sampling_rate)) / sampling_rate
    tones = [np.sin(2 * np.pi * PITCHES[word] * times) for word in words]
    samples = np.concatenate([np.pad(tone, sampling_rate // 20) for tone in tones])
    return 0.3 * samples + 0.003 * rng.standard_normal(len(samples))


def run_command(*arguments):
    """Run `fsa-train` in this process, and return its exit status."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["fsa-train", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
    return exit_info.value.code


def write_corpus(directory):
    """Write the Kaldi data directories train and test, a lexicon and a recipe into `directory`.

    Returns:
        `directory`.
    """
    rng = np.random.default_rng(0)
    for split, utterance_count in (("train", 80), ("test", 10)):
        split_directory = directory / split
        split_directory.mkdir()
        words_by_id = {
            f"{split}{index}": rng.choice(list(PITCHES), rng.integers(2, 5))
            for index in range(utterance_count)
        }
        for utterance_id, words in words_by_id.items():
            samples = synthesize_tones(words, rng)
            soundfile.write(split_directory / f"{utterance_id}.wav", samples, 8000)
        if split == "train":
            words_by_id["train7"] = ["low"] * 40  # Its audio has too few frames for these words.
        (split_directory / "wav.scp").write_text(
            "".join(f"{utterance_id} {utterance_id}.wav\n" for utterance_id in words_by_id)
        )
        (split_directory / "text").write_text(
            "".join(
                f"{utterance_id} {' '.join(words)}\n" for utterance_id, words in words_by_id.items()
            )
        )
    (directory / "lexicon").write_text("low L\nmid M\nhigh H\n")
    (directory / "recipe.toml").write_text(RECIPE)
    return directory
