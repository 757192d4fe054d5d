"""Other toolkits' corpus layouts, segment times, and lhotse's mixed and unsupervised cuts."""

import json

import lhotse
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from tone_corpus import run_command

import fsa_train as ft
from fsa_train.corpus.audio import list_audio_files, read_samples
from fsa_train.corpus.reading import get_transcript, list_corpus_files, read_corpus
from fsa_train.corpus.split import CorpusSplit, get_field
from fsa_train.data.feature_store import FeatureStore
from fsa_train.data.features import FeatureExtractor

textgrid = pytest.importorskip("praatio.textgrid")  # It may not be installed on a GPU host.

SAMPLING_RATE = 8000
PCM = np.random.default_rng(0).integers(-9000, 9000, (3 * SAMPLING_RATE, 2), np.int16)
LEFT, RIGHT = PCM.T.astype(np.float32) / 32768
SEGMENTS = [("one", LEFT[2000:8000]), ("two three", LEFT[8000:20000])]


@pytest.fixture
def directory(tmp_path):
    """A corpus directory with `LEFT` in r.wav and `RIGHT` in s.wav. Its parent has stereo.wav."""
    directory = tmp_path / "corpus"
    directory.mkdir()
    soundfile.write(directory / "r.wav", PCM[:, 0], SAMPLING_RATE)
    soundfile.write(directory / "s.wav", PCM[:, 1], SAMPLING_RATE)
    soundfile.write(tmp_path / "stereo.wav", PCM, SAMPLING_RATE)
    return directory


def write_and_read_table(path, text, **options):
    path.write_text(text, encoding="utf-8")
    return read_corpus(path, **options)


def format_json_lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def assert_utterances(cuts, expected):
    """Compare the cuts with `expected`, a list of pairs of a transcript and its samples."""
    assert [get_transcript(cut) for cut in cuts] == [text for text, _ in expected]
    for cut, (_, samples) in zip(cuts, expected, strict=True):
        assert len(cut.supervisions) == 1
        assert_array_equal(read_samples(cut, SAMPLING_RATE), samples)


@pytest.mark.parametrize(
    ("header", "first_times", "second_times"),
    [
        ("start_time,end_time", "0.25,1", "1,2.5"),
        ("start,duration", "0.25,0.75", "1,1.5"),
        ("offset,duration", "0.25,0.75", "1,1.5"),
        ("Begin Time (s),End Time (s)", "0.25,1", "1,2.5"),
        ("start,end,duration", "0.25,1,750", "1,,1.5"),
        ("start_time,end_time,duration", "0.25,1,750", "1,2.5,3"),
        ("start_ms,duration_ms", "250,750", "1000,1500"),
        ("start_sample,end_sample", "2000,8000", "8000,20000"),
        ("start,stop", "2000,8000", "8000,20000"),
        ("start,stop", "0.25,1", "1,2.5"),
    ],
)
def test_time_columns_delimit_segments(directory, header, first_times, second_times):
    text = f"path,{header},text\nr.wav,{first_times},one\nr.wav,{second_times},two three\n"
    assert_utterances(write_and_read_table(directory / "t.csv", text), SEGMENTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,path,text\na,r.wav,x\nb,r.wav,x", r"t.csv:2, .*t.csv:3: these rows share"),
        ("id,path,text\na,r.wav,x\nb,../corpus/r.wav,y", "share the recording"),
        ("id,path,duration,text\na,r.wav,1,x\nb,r.wav,2,y", "share the recording"),
        ("path,start,text\nr.wav,0,x\nr.wav,1,y", "share the recording"),
        ("path,start,end,text\nr.wav,0,1,x\nr.wav,,,y", "share the recording"),
        ("path,start_frame,end_frame,text\nr.wav,1,2,x", "start_frame and end_frame .* unknown"),
        ("path,offset,num_frames,text\nr.wav,1,2,x", "offset and num_frames .* unknown"),
        ("path,from,to,text\nr.wav,1,2,x", "from and to .* unknown unit"),
        ("path,onset,offset,text\nr.wav,1,2,x", "onset, offset could each be"),
        ("path,start_ms,duration,text\nr.wav,1,2,x", "only one of the columns"),
        ("path,start,stop,text\nr.wav,250,2500,x", "samples or in milliseconds"),
        ("path,start_time,end_time,text\nr.wav,250,2500,x", "t.csv:2: .* end_time in seconds"),
        ("path,begin,stop,duration,text\nr.wav,0.01,0.04,1.8,x", "span 0.03 s .* duration is 1.8"),
        ("path,start,end,text\nr.wav,0:01,0:02,x", "t.csv:2: start must be in seconds"),
        ("path,start,duration,text\nr.wav,1,0,x", "t.csv:2: .* not a part of r"),
        ("wav,wrd\n$no_such_root/gone.wav,x", "set the environment variable no_such_root"),
        ("path,channel,text\n../stereo.wav,2,x", "no channel 2; channels count from 0"),
    ],
)
def test_ambiguous_rows_are_rejected(directory, text, message):
    with pytest.raises(ft.InputError, match=message):
        write_and_read_table(directory / "t.csv", text)


def test_columns_that_do_not_delimit_a_segment_stay_fields(directory):
    for fields in (
        {"duration": "1.0", "spk_id": "ann", "words": "2", "channel": "7", "utc_offset": "2"},
        {"offset": "0", "duration": "2.999"},
    ):
        text = f"path,text,{','.join(fields)}\nr.wav,x,{','.join(fields.values())}"
        (cut,) = write_and_read_table(directory / "t.csv", text)
        assert (cut.id, cut.duration, cut.supervisions[0].custom) == ("r", 3, fields)


def test_a_nemo_manifest_is_read(directory):
    text = format_json_lines(
        {"audio_filepath": "r.wav", "duration": 0.25, "text": ""},
        {"audio_filepath": "r.wav", "offset": 0.25, "duration": 0.75, "text": "one"},
        {"audio_filepath": f"{directory}/s.wav", "offset": None, "duration": 1, "text": 42},
    )
    expected = [("", LEFT[:2000]), SEGMENTS[0], ("42", RIGHT)]
    assert_utterances(write_and_read_table(directory / "cuts.json", text), expected)
    assert_utterances(read_corpus(directory), expected)


def test_nemo_transcript_files_are_listed_as_corpus_files(directory, tmp_path):
    (tmp_path / "words").write_text("one\ntwo\n")
    text = format_json_lines({"audio_filepath": "r.wav", "text_filepath": f"{tmp_path}/words"})
    assert_utterances(write_and_read_table(directory / "m.json", text), [("one two", LEFT)])
    for corpus in (directory, directory / "m.json"):
        assert tmp_path / "words" in list_corpus_files(corpus)


def test_a_wenet_list_is_read(directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = format_json_lines(
        {"key": "a", "wav": "corpus/r.wav", "txt": "one", "start": 0.25, "end": 1.0},
        {"key": "b", "wav": "corpus/r.wav", "txt": "two three", "start": 1.0, "end": 2.5},
    )
    cuts = write_and_read_table(directory / "data.list", "\ufeff" + text.replace("\n", "\r\n\r\n"))
    assert [cut.id for cut in cuts] == ["a", "b"]
    assert_utterances(cuts, SEGMENTS)
    (directory / "corpus").mkdir()
    (directory / "corpus" / "r.wav").symlink_to(directory / "s.wav")
    with pytest.raises(ft.InputError, match=r"data.list:1: corpus/r.wav could be any of"):
        read_corpus(directory / "data.list")
    with pytest.raises(ft.InputError, match=r"data.list:2: invalid JSON"):
        write_and_read_table(directory / "data.list", text[:-9])


def test_a_speechbrain_csv_is_read(directory, tmp_path, monkeypatch):
    text = (
        "ID,duration,start,stop,channel,wav,spk_id,wrd\n"
        "a,0.1,2000,2800,B,$data_root/stereo.wav,ann,one\n"
        "b,0.2,1000,2600,A,$data_root/stereo.wav,bo,two\n"
        "c,3.0,0,0,A,$data_root/r.wav,bo,three\n"
    )
    cuts = write_and_read_table(directory / "train.csv", text)
    assert_utterances(cuts, [("one", RIGHT[2000:2800]), ("two", LEFT[1000:2600]), ("three", LEFT)])
    assert [get_field(cut, "speaker") for cut in cuts] == ["ann", "bo", "bo"]
    (tmp_path / "r.wav").symlink_to(directory / "s.wav")
    with pytest.raises(ft.InputError, match=r"train.csv:4: r.wav could be any of"):
        read_corpus(directory / "train.csv")
    monkeypatch.setenv("data_root", str(tmp_path))
    assert_utterances(read_corpus(directory / "train.csv")[2:], [("three", RIGHT)])
    assert tmp_path / "r.wav" in list_corpus_files(directory / "train.csv")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_speechbrain_json_file_is_read(directory, indent):
    records = {
        "a": {"wav": {"file": "{data_root}/r.wav", "start": 2000, "stop": 8000}, "words": "one"},
        "b": {"wav": "{data_root}/s.wav", "length": 3.0, "words": "two"},
    }
    cuts = write_and_read_table(directory / "train.json", json.dumps(records, indent=indent))
    assert [cut.id for cut in cuts] == ["a", "b"]
    assert_utterances(cuts, [SEGMENTS[0], ("two", RIGHT)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", 'file_name,transcription\ns.wav,"two, three"\nr.wav,one\n'),
        (
            "metadata.jsonl",
            format_json_lines(
                {"file_name": "s.wav", "transcription": "two, three", "tags": ["x"]},
                {"file_name": "r.wav", "transcription": "one"},
            ),
        ),
    ],
)
def test_hugging_face_metadata_is_read(directory, name, text):
    (directory / name).write_text(text)
    (directory / "LICENSE.txt").write_text("CC0")
    assert_utterances(read_corpus(directory), [("one", LEFT), ("two, three", RIGHT)])


def write_textgrid(path, tiers, encoding="utf-8", textgrid_format="long_textgrid"):
    grid = textgrid.Textgrid()
    for name, entries in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, entries, 0, 3))
    grid.addTier(textgrid.PointTier("events", [(1, "cough")], 0, 3))
    grid.save(str(path), textgrid_format, True)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("textgrid_format", ["long_textgrid", "short_textgrid"])
def test_a_montreal_forced_aligner_corpus_is_read(directory, tmp_path, encoding, textgrid_format):
    tiers = {"Zoé": [(1, 2.5, 'two "three"')], "ann": [(0.25, 1, "one")], "Notes": [(0, 1, "x")]}
    (tmp_path / "stereo.wav").rename(directory / "t.wav")
    for name in "rt":
        write_textgrid(directory / f"{name}.TextGrid", tiers, encoding, textgrid_format)
    (directory / "s.lab").write_text("4 5 seconds\n")
    (directory / "speakers.csv").write_text("name,age\nann,30\n")
    cuts = read_corpus(directory)
    zoe_utterance = ('two "three"', LEFT[8000:20000])
    expected = [
        zoe_utterance,
        SEGMENTS[0],
        ("4 5 seconds", RIGHT),
        zoe_utterance,
        ("one", RIGHT[2000:8000]),
    ]
    assert_utterances(cuts, expected)
    assert [get_field(cut, "speaker") for cut in cuts] == ["Zoé", "ann", None, "Zoé", "ann"]


def test_alignments_are_not_read_as_speakers_or_words(directory):
    tiers = {"words": [(0, 1, "one"), (2, 3, "two")], "phones": [(0, 0.5, "W")]}
    for name in "rs":
        write_textgrid(directory / f"{name}.TextGrid", tiers)
    (directory / "s.txt").write_text("three")
    assert_utterances(read_corpus(directory), [("one two", LEFT), ("three", RIGHT)])
    for text in ("0 2500000 sil\n2500000 9000000 one\n", "0 24000 She had your dark suit"):
        (directory / "r.lab").write_text(text)
        with pytest.raises(ft.InputError, match=r"r.lab: its lines start with two times"):
            read_corpus(directory)


def make_cut(path, start=0.0, duration=3.0):
    """Return the file as a cut with one supervision. `start` and `duration` are in seconds."""
    cut = lhotse.Recording.from_file(path).to_cut()
    cut.supervisions = [lhotse.SupervisionSegment("a", cut.id, start, duration, text="one")]
    return cut


def write_and_read_cuts(directory, cuts, **options):
    lhotse.CutSet(list(cuts)).to_file(directory / "cuts.jsonl")
    return read_corpus(directory / "cuts.jsonl", **options)


def test_a_supervision_outside_its_cut_is_rejected_by_name(directory):
    cut = make_cut(directory / "r.wav")
    noise = lhotse.Recording.from_file(directory / "s.wav").to_cut()
    for cuts in (
        [cut.truncate(duration=2.8)],
        [cut.truncate(offset=1)],
        cut.cut_into_windows(1),
        [cut.mix(noise, snr=10).truncate(duration=1)],
        [make_cut(directory / "r.wav", 1, 0)],
    ):
        with pytest.raises(ft.InputError, match=r"cuts.jsonl: the cut .*: its supervision a spans"):
            write_and_read_cuts(directory, cuts)
    for rounded_cut in (
        make_cut(directory / "r.wav", 0, 3.1),
        make_cut(directory / "r.wav", -0.001, 3.001),
    ):
        assert_utterances(write_and_read_cuts(directory, [rounded_cut]), [("one", LEFT)])


def test_padded_and_mixed_cuts_are_read_and_stored(directory, tmp_path):
    speech = make_cut(directory / "r.wav", 0.25, 0.75)
    assert_utterances(
        write_and_read_cuts(directory, [speech.pad(5, direction="both")]), SEGMENTS[:1]
    )
    noise = lhotse.Recording.from_file(directory / "s.wav").to_cut().fill_supervision()
    (cut,) = write_and_read_cuts(directory, [speech.mix(noise)])
    assert (cut.id, get_transcript(cut), len(list_audio_files(cut))) == ("a", "one", 2)
    assert_allclose(read_samples(cut, SAMPLING_RATE), (LEFT + RIGHT)[2000:8000], atol=1e-6)
    store = FeatureStore(tmp_path / "store")
    store.write_split([cut], [1.0, 0.5], FeatureExtractor(16000, 16), 0, "digest")
    assert [round(cut.duration, 2) for cut in store.read_split()] == [0.75, 1.5]


def test_cuts_without_supervisions_are_read_unless_text_is_required(directory):
    recording = lhotse.Recording.from_file(directory / "s.wav")
    cuts = [
        make_cut(directory / "r.wav"),
        recording.to_cut(),
        recording.to_cut().pad(4).with_id("t"),
    ]
    result = write_and_read_cuts(directory, cuts, transcribed=False)
    assert_utterances(
        result, [("one", LEFT), (None, RIGHT), (None, np.pad(RIGHT, (0, SAMPLING_RATE)))]
    )
    assert CorpusSplit.from_cuts(result).durations.tolist() == [3, 3, 4]
    with pytest.raises(ft.InputError, match="the cut s: it has no supervision"):
        write_and_read_cuts(directory, cuts)
    lhotse.RecordingSet([recording]).to_file(directory / "recordings.jsonl.gz")
    assert_utterances(read_corpus(directory / "recordings.jsonl.gz", False), [(None, RIGHT)])


def test_decode_reads_plain_and_mixed_cuts_without_supervisions(corpus, trained, tmp_path):
    recordings = [
        lhotse.Recording.from_file(corpus / "test" / f"test{index}.wav") for index in (0, 1)
    ]
    plain_cut, track = (recording.to_cut() for recording in recordings)
    lhotse.CutSet([plain_cut, track.mix(track, preserve_id="left")]).to_file(
        tmp_path / "cuts.jsonl"
    )
    assert run_command("decode", trained, tmp_path / "cuts.jsonl", "--out", tmp_path / "out") == 0
    expected = (corpus / "test" / "text").read_text().splitlines()[:2]
    assert (tmp_path / "out" / "hyp.txt").read_text().splitlines() == expected
