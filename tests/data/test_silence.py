"""Recognition does not depend on silence, on gain, or on how speech is divided into files."""

from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile
import torch
from tone_corpus import run_command, synthesize_tones
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.cli.training import DEMO_RECIPE
from fsa_train.corpus.audio import open_recording, read_samples
from fsa_train.corpus.reading import read_corpus
from fsa_train.data.features import FeatureExtractor
from fsa_train.inference.silence_scores import find_frame_positions

SAMPLING_RATE = 8000
STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
WORDS = ["high", "low", "low", "mid"]


def make_noise(seconds, amplitude):
    return amplitude * np.random.default_rng(1).standard_normal(round(seconds * SAMPLING_RATE))


def write_audio(path, *parts):
    soundfile.write(path, np.concatenate(parts), SAMPLING_RATE, "FLOAT")
    return path


def compute_speech_features(tmp_path, normalization, *parts):
    """Return the features that a scorer receives for the concatenation of the sample arrays."""
    cut = open_recording(write_audio(tmp_path / "a.wav", *parts), "a").to_cut()
    features = FeatureExtractor(SAMPLING_RATE, 32, normalization=normalization).compute_features(
        cut
    )
    return features[np.isfinite(features[:, 0])]


@pytest.fixture(scope="module")
def clips():
    """Return the samples of some utterances of the demo's noisy speech."""
    return [
        read_samples(cut, SAMPLING_RATE) for cut in read_corpus(DEMO_RECIPE.parent / "dev")[::8]
    ]


@pytest.mark.parametrize("normalization", ["level", "mean"])
@pytest.mark.parametrize(("seconds", "amplitude"), [(0.25, 0), (30, 0), (0.1, 1e-5), (3, 1e-3)])
def test_added_silence_does_not_change_the_features_of_speech(
    clips, tmp_path, normalization, seconds, amplitude
):
    silence = make_noise(seconds, amplitude)
    for clip in clips:
        expected = compute_speech_features(tmp_path, normalization, clip)
        actual = compute_speech_features(tmp_path, normalization, silence, clip, silence)
        assert abs(len(actual) - len(expected)) <= 8
        peak_frames = [features.sum(1).argmax() for features in (actual, expected)]
        assert_close(actual[peak_frames[0]], expected[peak_frames[1]], rtol=0, atol=0.3)


@pytest.mark.parametrize("normalization", ["level", "mean"])
def test_gain_changes_no_feature(clips, tmp_path, normalization):
    features = (
        compute_speech_features(tmp_path, normalization, gain * clips[0]) for gain in (1, 1e-5)
    )
    assert_close(*features, rtol=0, atol=1e-2)


def test_a_version_1_model_gets_its_old_features_for_an_ordinary_utterance(tmp_path):
    samples = synthesize_tones(WORDS, np.random.default_rng(0)).astype(np.float32)
    extractor = lhotse.Fbank(lhotse.FbankConfig(sampling_rate=SAMPLING_RATE, num_filters=32))
    filterbanks = extractor.extract(samples, SAMPLING_RATE)
    actual = compute_speech_features(tmp_path, "mean", samples)
    assert_close(actual, filterbanks - filterbanks.mean(0), rtol=0, atol=1e-3)


@pytest.mark.parametrize("normalization", ["level", "mean"])
def test_a_quiet_recording_joined_to_a_loud_one_keeps_its_features(clips, tmp_path, normalization):
    expected = compute_speech_features(tmp_path, normalization, clips[1])
    joined = compute_speech_features(tmp_path, normalization, clips[0], 0.1 * clips[1])
    assert_close(joined[-100:-10].mean(0), expected[-100:-10].mean(0), rtol=0, atol=0.4)


@pytest.fixture(params=["new", "tdnn", "gmm", "rtn"])
def recognizer(request):
    if request.param == "new":
        return ft.Recognizer.load(request.getfixturevalue("trained"), device="cpu")
    return ft.Recognizer.load(STORED_DIRECTORY / "1" / request.param, device="cpu")


@pytest.mark.parametrize("amplitude", [0, 1e-4, 0.003])
def test_silence_in_any_position_only_shifts_the_word_times(recognizer, tmp_path, amplitude):
    rng = np.random.default_rng(0)
    silence = make_noise(6, amplitude)
    halves = [
        np.r_[make_noise(0.1, 0.003), synthesize_tones(words, rng), make_noise(0.1, 0.003)]
        for words in (WORDS[:2], WORDS[2:])
    ]
    paths = [
        write_audio(tmp_path / "plain.wav", *halves),
        write_audio(tmp_path / "padded.wav", silence, halves[0], silence, halves[1], silence),
        write_audio(tmp_path / "silent.wav", silence),
    ]
    lattice = recognizer.lattices(paths)
    hypotheses = lattice.best_path()
    assert [hypothesis.text for hypothesis in hypotheses] == [" ".join(WORDS)] * 2 + [""]
    arc_midpoints = lattice.frame_shift * (lattice.start + lattice.end) / 2
    plain_times, padded_times = (
        arc_midpoints[hypothesis.arcs[lattice.labels[hypothesis.arcs] > 0]]
        for hypothesis in hypotheses[:2]
    )
    assert_close(padded_times - plain_times, torch.tensor([6.0, 6, 12, 12]), rtol=0, atol=0.1)


def test_frame_positions_match_a_hand_computed_example():
    speech_mask = np.r_[[False] * 7, [True] * 6, [False] * 4, [True] * 3, [False] * 2]
    positions, frame_count = find_frame_positions(speech_mask, 3, 3)
    assert (positions.tolist(), frame_count) == ([2, 3, 5], 7)


def test_transcribe_takes_any_iterable_of_paths(trained, corpus):
    recognizer = ft.Recognizer.load(trained, device="cpu")
    directory = corpus / "test"
    texts = dict(line.split(" ", 1) for line in (directory / "text").read_text().splitlines())
    expected = [texts[path.stem] for path in directory.glob("*.wav")]
    assert recognizer.transcribe(directory.glob("*.wav")) == expected
    with pytest.raises(ft.InputError, match="not the one path"):
        recognizer.transcribe(str(directory / "test0.wav"))


@pytest.mark.parametrize("feature_type", ["whisper-fbank", "librosa-fbank"])
def test_stored_filterbanks_of_another_type_are_rejected(feature_type):
    features = lhotse.Features(
        feature_type, 100, 32, 0.01, SAMPLING_RATE, 0, 1, "numpy_files", "none", "a.npy"
    )
    with pytest.raises(ft.InputError, match=f"stored features are {feature_type}"):
        FeatureExtractor(SAMPLING_RATE, 32).compute_features(
            lhotse.MonoCut("a", 0, 1, 0, features=features)
        )


def test_a_run_takes_the_normalization_of_its_initial_model(corpus, tmp_path):
    settings = "features.normalization=level", f"train.init={tmp_path / 'first'}"
    for name, setting in zip(("first", "second"), settings, strict=True):
        flags = "--out", tmp_path / name, "--set", setting, "--num-epochs", 1, "--stop-stage", 4
        assert run_command("run", corpus / "recipe.toml", *flags) == 0
        recognizer = ft.Recognizer.load(tmp_path / name, device="cpu")
        assert recognizer.feature_extractor.normalization == "level"
