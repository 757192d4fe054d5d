"""Stage 1 decodes audio once, and runs on one corpus share its results."""

import errno
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import soundfile
from tone_corpus import RECIPE, run_command, synthesize_tones

from fsa_train.common.output_directory import RECORD_FILE
from fsa_train.corpus import audio_sources
from fsa_train.data.features import FeatureExtractor
from fsa_train.recipe.preparation import get_feature_store
from fsa_train.recipe.run_directory import SAMPLE_CACHE_DIRECTORY

UTTERANCE_COUNTS = {"train": 3, "dev": 1, "test": 1}
FEATURES_FILE = "features/train/features.f32"


def write_opus(path, seed):
    samples = synthesize_tones(["low", "mid", "high"], np.random.default_rng(seed))
    soundfile.write(path, samples, 8000, "OPUS", format="OGG")


@pytest.fixture
def prepare_run(tmp_path, monkeypatch):
    """Return a function that runs stage 1 on an Opus corpus, and returns its count of decodings."""
    corpus = tmp_path / "corpus"
    for split_index, (split, count) in enumerate(UTTERANCE_COUNTS.items()):
        (corpus / split).mkdir(parents=True)
        ids = [f"{split}{index}" for index in range(count)]
        for index, utterance_id in enumerate(ids):
            write_opus(corpus / split / f"{utterance_id}.opus", [split_index, index])
        (corpus / split / "wav.scp").write_text("".join(f"{id} {id}.opus\n" for id in ids))
        (corpus / split / "text").write_text("".join(f"{id} low mid high\n" for id in ids))
    (corpus / "lexicon").write_text("low L\nmid M\nhigh H\n")
    (corpus / "recipe.toml").write_text(RECIPE.replace("[1.0], freq", "[0.9, 1.0, 1.1], freq"))
    decode_range = mock.Mock(wraps=audio_sources._decode_range)
    monkeypatch.setattr(audio_sources, "_decode_range", decode_range)

    def run_stage(name, *options):
        decode_range.reset_mock()
        arguments = "--out", tmp_path / name, "--dev", corpus / "dev", "--stop-stage", 1
        assert run_command("run", corpus / "recipe.toml", *arguments, *options) == 0
        return decode_range.call_count

    return run_stage


def assert_features_match_audio(run_directory, num_bins=16):
    split = get_feature_store(run_directory, "train").read_split()
    assert len(split) == 9
    extractor = FeatureExtractor(8000, num_bins)
    for index, cut in enumerate(split):
        assert np.array_equal(split.features[index], extractor.compute_features(cut))


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_each_file_is_decoded_once(prepare_run, tmp_path):
    assert prepare_run("a") == sum(UTTERANCE_COUNTS.values())
    assert not (tmp_path / "a" / SAMPLE_CACHE_DIRECTORY).exists()
    assert_features_match_audio(tmp_path / "a")


def test_full_sample_cache_changes_no_features(prepare_run, tmp_path, monkeypatch):
    monkeypatch.setattr("fsa_train.corpus.sample_cache._MAX_BYTES", -(1 << 50))
    assert prepare_run("a") == 4 * 3 + 2 * 2
    assert_features_match_audio(tmp_path / "a")


def test_sample_cache_of_a_killed_run_is_removed(prepare_run, tmp_path):
    prepare_run("a")
    (tmp_path / "a" / SAMPLE_CACHE_DIRECTORY).mkdir()
    prepare_run("a")
    assert not (tmp_path / "a" / SAMPLE_CACHE_DIRECTORY).exists()


def test_sibling_run_links_the_features_and_outlives_the_original(prepare_run, tmp_path):
    prepare_run("a")
    original_files = read_tree(tmp_path / "a")
    assert prepare_run("b", "--set", "lang.topology=chain") == 0
    assert (tmp_path / "b" / FEATURES_FILE).samefile(tmp_path / "a" / FEATURES_FILE)
    assert read_tree(tmp_path / "a") == original_files
    shutil.rmtree(tmp_path / "a")
    assert_features_match_audio(tmp_path / "b")
    assert prepare_run("c") == 0


def test_recomputing_shared_features_leaves_the_other_run_unchanged(prepare_run, tmp_path):
    prepare_run("a")
    prepare_run("b")
    prepare_run("a", "--set", "features.num_bins=20")
    assert_features_match_audio(tmp_path / "a", num_bins=20)
    assert_features_match_audio(tmp_path / "b")


def test_features_are_copied_without_hard_links(prepare_run, tmp_path, monkeypatch):
    prepare_run("a")
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EXDEV, "cross-device")))
    assert prepare_run("b") == 0
    assert not (tmp_path / "b" / FEATURES_FILE).samefile(tmp_path / "a" / FEATURES_FILE)
    assert_features_match_audio(tmp_path / "b")


@pytest.mark.parametrize(
    "name", [FEATURES_FILE, "features/train/index.npz", "stamps/audio-train", RECORD_FILE]
)
def test_damaged_file_is_not_reused(prepare_run, tmp_path, name):
    prepare_run("a")
    data = bytearray((tmp_path / "a" / name).read_bytes())
    data[-5 if name.startswith("stamps") else 0] ^= 1
    (tmp_path / "a" / name).write_bytes(data)
    assert prepare_run("b") >= UTTERANCE_COUNTS["train"]
    assert_features_match_audio(tmp_path / "b")


def test_changed_audio_is_not_taken_from_a_sibling(prepare_run, tmp_path):
    prepare_run("a")
    write_opus(tmp_path / "corpus" / "train" / "train0.opus", 99)
    assert prepare_run("b") == UTTERANCE_COUNTS["train"]
    assert_features_match_audio(tmp_path / "b")


def test_features_of_another_version_are_not_shared(prepare_run, tmp_path):
    with mock.patch("fsa_train.data.feature_store.FEATURES_VERSION", 0):
        prepare_run("a")
    prepare_run("b")
    assert not (tmp_path / "b" / FEATURES_FILE).samefile(tmp_path / "a" / FEATURES_FILE)
    assert_features_match_audio(tmp_path / "b")


def test_run_of_another_user_is_not_a_peer(prepare_run, monkeypatch):
    prepare_run("a")
    monkeypatch.setattr(os, "getuid", mock.Mock(return_value=os.getuid() + 1))
    assert prepare_run("b") == sum(UTTERANCE_COUNTS.values())
