"""The reader for Kaldi data directories."""

import pytest
import soundfile
from kaldi_directory import DEFAULT_SUMMARY, summarize_cuts, write_kaldi_directory
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.corpus.audio import read_samples
from fsa_train.corpus.reading import read_corpus


def add_irregular_whitespace(text):
    """Add a byte order mark, trailing spaces, CRLF line ends, blank lines and tabs."""
    return "\ufeff" + text.replace("\n", " \r\n\r\n").replace("r1 ", "r1\t")


@pytest.mark.parametrize("transform", [str, add_irregular_whitespace])
def test_segments_are_read_with_their_transcripts_and_speakers(tmp_path, transform):
    cuts = read_corpus(write_kaldi_directory(tmp_path, transform))
    assert summarize_cuts(cuts) == DEFAULT_SUMMARY
    samples, _ = soundfile.read(tmp_path / "r1.wav", dtype="float32")
    assert_close(read_samples(cuts[1], 16000), samples[8000:20000])


def test_a_piped_recording_without_segments_is_one_utterance(tmp_path):
    wav_scp = "r1 cat {directory}/r1.wav |\n"
    write_kaldi_directory(tmp_path, wav_scp=wav_scp, text="r1 one\n", segments=None, utt2spk=None)
    assert summarize_cuts(read_corpus(tmp_path)) == [("r1", "one", None, 24000)]


def test_a_segment_selects_one_channel_or_downmixes_all(tmp_path):
    write_kaldi_directory(tmp_path, segments="a r2 0 1 0\nb r2 0 1 1\nc r2 0 1.2\n")
    left_cut, right_cut, stereo_cut = read_corpus(tmp_path)
    channels = soundfile.read(tmp_path / "r 2.flac", dtype="float32")[0].T
    assert_close(read_samples(left_cut, 8000), channels[0])
    assert_close(read_samples(right_cut, 8000), channels[1])
    assert_close(read_samples(stereo_cut, 8000), channels.mean(0))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"text": "a one\na two\n"}, "text:2: a is already on line 1"),
        ({"text": "a one\nb\nc\nd four\n"}, "text:4: segments has no utterance d"),
        ({"text": "a one\n"}, "no transcript for b, c"),
        ({"text": None}, "text: No such file"),
        ({"wav_scp": "r1 r1.wav\n"}, "segments:3: wav.scp has no recording r2"),
        ({"wav_scp": "r1 r1.wav\nr2 missing.wav\n"}, "wav.scp:2: missing.wav: no such audio file"),
        ({"wav_scp": "r1 r1.wav\nr2 text\n"}, "wav.scp:2: .*text: not audio"),
        ({"wav_scp": "r1 r1.wav\nr2 false |\n"}, "wav.scp:2: the command wrote no audio"),
        (
            {"segments": "a r1 0 1\nb r1 1 9\nc r2 0 1\n"},
            "segments:2: 1.0 to 9.0 s is not a part of r1",
        ),
        ({"segments": "a r1 0 1\nb r1 0,5 1\nc r2 0 1\n"}, "segments:2: expected UTTERANCE"),
    ],
)
def test_an_invalid_table_is_rejected_with_its_line(tmp_path, tables, message):
    write_kaldi_directory(tmp_path, **tables)
    with pytest.raises(ft.InputError, match=message):
        read_corpus(tmp_path)
