"""The reader for lhotse's manifests of cuts, and of recordings with supervisions."""

import lhotse
import pytest
from kaldi_directory import DEFAULT_SUMMARY, summarize_cuts, write_kaldi_directory

import fsa_train as ft
from fsa_train.corpus.reading import read_corpus


def test_cuts_and_paired_manifests_give_the_same_utterances(tmp_path):
    write_kaldi_directory(tmp_path)
    recordings = lhotse.RecordingSet(
        [
            lhotse.Recording.from_file(tmp_path / "r1.wav", "r1"),
            lhotse.Recording.from_file(tmp_path / "r 2.flac", "r2"),
        ]
    )
    supervisions = lhotse.SupervisionSet(
        [
            lhotse.SupervisionSegment("a", "r1", 0, 0.5, text="one two", speaker="s1"),
            lhotse.SupervisionSegment("b", "r1", 0.5, 0.75, text="", speaker="s1"),
            lhotse.SupervisionSegment("c", "r2", 0.25, 0.75, text="three", speaker="s2"),
        ]
    )
    directory = tmp_path / "manifests"
    directory.mkdir()
    recordings.to_file(directory / "x_recordings_train.jsonl.gz")
    supervisions.to_file(directory / "x_supervisions_train.jsonl.gz")
    lhotse.CutSet.from_manifests(recordings, supervisions).to_file(tmp_path / "cuts.jsonl")
    for path in (directory, *directory.iterdir(), tmp_path / "cuts.jsonl"):
        assert summarize_cuts(read_corpus(path)) == DEFAULT_SUMMARY

    supervisions.to_file(directory / "x_supervisions_test.jsonl.gz")
    with pytest.raises(ft.InputError, match=r"several lhotse manifests .*; pass one of them"):
        read_corpus(directory)


def test_a_file_that_is_not_a_manifest_is_rejected(tmp_path):
    write_kaldi_directory(tmp_path)
    with pytest.raises(ft.InputError, match="cannot be read as a lhotse manifest"):
        read_corpus(tmp_path / "text")
