"""Copies of one utterance stay in one split, and are perturbed once."""

import random
import shutil

import lhotse
import numpy as np
import pytest
import soundfile

import fsa_train as ft
from fsa_train.corpus.reading import read_corpus, split_train_dev
from fsa_train.data.feature_store import FeatureStore, hash_cuts
from fsa_train.recipe.config import load_config
from fsa_train.recipe.corpus_validation import validate_corpora
from fsa_train.recipe.stages import resolve_config

SAMPLING_RATE = 8000


def write_noise(path, seconds, seed):
    path.parent.mkdir(exist_ok=True)
    samples = np.random.default_rng(seed).integers(
        -9000, 9000, round(seconds * SAMPLING_RATE), np.int16
    )
    soundfile.write(path, samples, SAMPLING_RATE)


def write_table(path, rows, header="id,path,start,end"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"{header},text\n" + "".join(f"{row},a\n" for row in rows))
    return path


def validate_splits(**corpora):
    """Validate the corpora, which are given by split, and return their cuts and the report."""
    config = load_config(None, {"data.train": corpora["train"], "data.test": corpora["train"]})
    return validate_corpora(resolve_config(config), corpora)


def list_ids(cuts):
    return [cut.id for cut in cuts]


def list_stored_ids(cuts, directory):
    """Write `cuts` to a feature store at three speeds, and return the sorted ids in the store."""
    store = FeatureStore(directory / "store")
    store.write_split(cuts, [0.9, 1.0, 1.1], None, 0, "digest")
    return sorted(list_ids(store.read_split()))


@pytest.mark.parametrize("name", ["../audio/r.wav", "symlink.wav", "link.wav", "copy.flac"])
def test_overlapping_segments_are_detected_under_any_path(tmp_path, name):
    original = tmp_path / "audio" / "r.wav"
    write_noise(original, 6, 0)
    test = write_table(tmp_path / "test" / "t.csv", [f"t,{name},2,4"])
    (test.parent / "symlink.wav").symlink_to(original)
    (test.parent / "link.wav").hardlink_to(original)
    soundfile.write(test.parent / "copy.flac", *soundfile.read(original, dtype="int16"))
    times = {"padded": "0,2.1", "inside": "2.5,3", "partly": "3.4,6", "apart": "5,6"}
    rows = [f"{utterance_id},../audio/r.wav,{interval}" for utterance_id, interval in times.items()]
    cuts, report = validate_splits(train=write_table(tmp_path / "train" / "t.csv", rows), test=test)
    assert list_ids(cuts["train"]) == ["apart", "padded"]
    assert report.warnings == [
        "audio shared by train and test (left out of training): inside = t, partly = t"
    ]


def test_channels_of_one_file_are_different_audio(tmp_path):
    soundfile.write(
        tmp_path / "r.wav",
        np.random.default_rng(0).uniform(-1, 1, (SAMPLING_RATE, 2)),
        SAMPLING_RATE,
    )
    header = "id,path,channel"
    train = write_table(tmp_path / "train.csv", ["left,r.wav,0", "both,r.wav,"], header)
    cuts, _ = validate_splits(
        train=train, test=write_table(tmp_path / "t.csv", ["t,r.wav,1"], header)
    )
    assert list_ids(cuts["train"]) == ["left"]


def test_shared_audio_is_removed_from_all_but_the_last_split(tmp_path):
    write_noise(tmp_path / "r.wav", 3, 0)
    rows = ["a,r.wav,0,1", "b,r.wav,1,2", "c,r.wav,2,3"]
    table_a = write_table(tmp_path / "0.csv", rows[:1])
    table_bc = write_table(tmp_path / "1.csv", rows[1:])
    table_c = write_table(tmp_path / "2.csv", rows[2:])
    cuts, _ = validate_splits(train=table_a, dev=table_bc, test=table_c)
    assert [list_ids(split) for split in cuts.values()] == [["a"], ["b"], ["c"]]
    _, report = validate_splits(train=table_c, test=table_bc)
    assert "all of train shares its audio" in report.errors[0]
    # A user who passes one corpus as both splits intends to test on the training data.
    cuts, report = validate_splits(train=table_bc, test=table_bc)
    assert list_ids(cuts["train"]) == ["b", "c"]
    assert report.errors == []


def write_kaldi_copies(directory, speeds_by_prefix, speaker_count=10):
    """Write 20 utterances under each prefix, with unrelated samples, as if sox had dithered."""
    tables = {"wav.scp": "", "text": "", "utt2spk": "", "utt2uniq": ""}
    for seed, (prefix, speed) in enumerate(speeds_by_prefix.items()):
        for index in range(20):
            utterance_id = f"{prefix}u{index:02}"
            write_noise(directory / f"{utterance_id}.wav", 0.3 / speed, [seed, index])
            values = f"{utterance_id}.wav", "a", f"{prefix}s{index % speaker_count}", f"u{index:02}"
            for name, value in zip(tables, values, strict=True):
                tables[name] += f"{utterance_id} {value}\n"
    for name, text in tables.items():
        (directory / name).write_text(text)
    return directory


@pytest.mark.parametrize("speaker_count", [1, 10])
@pytest.mark.parametrize(
    ("speeds_by_prefix", "stored_count"),
    [
        ({"": 1, "sp0.9-": 0.9, "sp1.1-": 1.1}, 60),
        ({"": 1, "slow-": 0.9, "fast-": 1.1}, 60),
        ({"": 1, "rev1-": 1, "rev2-": 1}, 180),
    ],
)
def test_kaldi_copies_stay_in_one_split_and_are_perturbed_once(
    tmp_path, speeds_by_prefix, stored_count, speaker_count
):
    cuts = read_corpus(write_kaldi_copies(tmp_path, speeds_by_prefix, speaker_count))
    train, dev = ({cut.id[-3:] for cut in split} for split in split_train_dev(cuts, 0.1))
    assert (len(train), len(dev)) == (18, 2)
    assert len({int(utterance_id[1:]) % speaker_count for utterance_id in dev}) == 1
    ids = list_stored_ids(cuts, tmp_path)
    assert len(ids) == len(set(ids)) == stored_count
    (tmp_path / "utt2uniq").unlink()
    assert hash_cuts(read_corpus(tmp_path)) == hash_cuts(cuts)


def test_perturbed_copies_of_a_test_utterance_are_not_trained_on(tmp_path):
    train = write_kaldi_copies(tmp_path / "train", {"sp1.0-": 1, "slow-": 0.9})
    test = tmp_path / "test"
    test.mkdir()
    shutil.copy(train / "sp1.0-u00.wav", test / "renamed.wav")
    for seed, utterance_id in enumerate(["u01", "u02"]):
        write_noise(test / f"{utterance_id}.wav", 0.3, 100 + seed)
    for utterance_id, text in {"renamed": "a", "u01": "a", "u02": "another utterance"}.items():
        (test / f"{utterance_id}.txt").write_text(text)
    cuts, _ = validate_splits(train=train, test=test)
    removed_ids = set(list_ids(read_corpus(train))) - set(list_ids(cuts["train"]))
    assert removed_ids == {"sp1.0-u00", "slow-u00", "sp1.0-u01", "slow-u01"}


def test_icefall_cuts_are_not_perturbed_again(tmp_path):
    for seed, utterance_id in enumerate("ab"):
        write_noise(tmp_path / f"{utterance_id}.wav", 1, seed)
    first_cut, second_cut = read_corpus(write_table(tmp_path / "t.csv", ["a.wav", "b.wav"], "path"))
    manifest = lhotse.CutSet(
        [first_cut, first_cut.perturb_speed(0.9), first_cut.perturb_speed(1.1), second_cut]
    )
    manifest.to_file(tmp_path / "cuts.jsonl")
    expected = [
        f"{utterance_id}{suffix}" for utterance_id in "ab" for suffix in ("", "_sp0.9", "_sp1.1")
    ]
    assert list_stored_ids(read_corpus(tmp_path / "cuts.jsonl"), tmp_path) == expected


def test_the_dev_split_keeps_duplicate_files_together(tmp_path):
    for index in range(20):
        for speaker in (index, index + 20):
            write_noise(tmp_path / f"s{speaker}" / f"{index}.wav", 0.3, index)
            (tmp_path / f"s{speaker}" / f"{index}.txt").write_text("a")
    cuts, _ = validate_splits(train=tmp_path)
    train, dev = (
        {cut.id.split("/")[1] for cut in split} for split in split_train_dev(cuts["train"], 0.1)
    )
    assert (len(train), len(dev)) == (18, 2)


def test_the_dev_split_keeps_overlapping_segments_together(tmp_path):
    write_noise(tmp_path / "r.wav", 20, 0)
    rows = []
    for index in range(10):
        start = 2 * index
        rows.append(f"u{index:02}0,r.wav,{start},{start + 1}")
        rows.append(f"u{index:02}1,r.wav,{start},{start + 2}")
    cuts = read_corpus(write_table(tmp_path / "t.csv", rows))
    train, dev = ({cut.id[:3] for cut in split} for split in split_train_dev(cuts, 0.2))
    assert (len(train), len(dev)) == (8, 2)
    with pytest.raises(ft.InputError, match="copies of one, cannot be split"):
        split_train_dev(cuts[:2], 0.2)


def test_copies_that_do_not_cross_the_split_leave_it_unchanged(tmp_path):
    speakers = [f"s{index}" for index in range(10)]
    for seed, speaker in enumerate(speakers):
        for utterance_id in "ab":
            write_noise(tmp_path / speaker / f"{utterance_id}.wav", 0.3, seed)
            (tmp_path / speaker / f"{utterance_id}.txt").write_text("a")
    cuts = validate_splits(train=tmp_path).cuts["train"]
    assert cuts == read_corpus(tmp_path)
    (speaker,) = random.Random(0).sample(speakers, 1)
    assert list_ids(split_train_dev(cuts, 0.1)[1]) == [f"{speaker}/a", f"{speaker}/b"]
