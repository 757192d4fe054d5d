"""Missing times, changed archives, stored features and silent audio, through the commands."""

import lhotse
import numpy as np
import pytest
import soundfile
from lhotse.shar.lazy_pointer import close_all
from tone_corpus import run_command, synthesize_tones

import fsa_train as ft
from fsa_train.corpus.reading import read_corpus
from fsa_train.recipe.preparation import get_feature_store


@pytest.fixture
def audio_path(tmp_path):
    soundfile.write(
        tmp_path / "a.wav", synthesize_tones(["low"] * 12, np.random.default_rng(0)), 8000
    )
    return tmp_path / "a.wav"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,text,start,end\na.wav,x,0.5,1\na.wav,y,,2", "t.csv:3: start is empty"),
        ("path,text,offset,duration\na.wav,x,0.5,1\na.wav,y,,1", "t.csv:3: offset is empty"),
        ("path,text,start,end\na.wav,x,0,\na.wav,y,1,2", "t.csv:2: its end is empty"),
        ("id,path,text,end\n1,a.wav,x,1\n2,a.wav,y,2", "these rows share the recording"),
    ],
)
def test_a_segment_with_a_missing_time_is_rejected(audio_path, text, message):
    audio_path.with_name("t.csv").write_text(text)
    with pytest.raises(ft.InputError, match=message):
        read_corpus(audio_path.with_name("t.csv"))


def test_a_nemo_record_may_omit_its_offset_or_duration(audio_path):
    audio_path.with_name("t.jsonl").write_text(
        '{"audio_filepath": "a.wav", "text": "x", "duration": 1}\n'
        '{"audio_filepath": "a.wav", "text": "y", "offset": 1}\n'
    )
    cuts = read_corpus(audio_path.with_name("t.jsonl"))
    assert [(cut.start, cut.end) for cut in cuts] == [(0, 1), (1, 3)]


@pytest.mark.parametrize("name", ["", "cuts.000000.jsonl.gz"])
def test_features_are_recomputed_after_a_shar_archive_changes(corpus, tmp_path, name):
    archive_directory = tmp_path / "shar"
    archive_directory.mkdir()
    output_directory = tmp_path / "out"
    flags = "--test", archive_directory / name, "--out", output_directory, "--stop-stage", 1
    peak_bins = []
    for word in ("low", "high"):
        soundfile.write(
            tmp_path / "a.wav", synthesize_tones([word], np.random.default_rng(0)), 8000
        )
        (tmp_path / "t.csv").write_text("path,text\na.wav,low")
        cuts = lhotse.CutSet(read_corpus(tmp_path / "t.csv"))
        cuts.to_shar(archive_directory, {"recording": "wav"}, shard_size=1)
        close_all()
        assert run_command("run", corpus / "recipe.toml", *flags) == 0
        features = get_feature_store(output_directory, "test").read_split().features[0]
        peak_bins.append(features.max(0).argmax())
    assert peak_bins[0] < peak_bins[1]


def test_check_and_run_reject_stored_whisper_features(corpus, tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).standard_normal((100, 16)))
    features = lhotse.Features(
        type="whisper-fbank",
        num_frames=100,
        num_features=16,
        frame_shift=0.01,
        sampling_rate=8000,
        start=0,
        duration=1,
        storage_type="numpy_files",
        storage_path=str(tmp_path),
        storage_key="a.npy",
        recording_id="a",
        channels=0,
    )
    supervision = lhotse.SupervisionSegment("a", "a", 0, 1, text="low")
    manifest = tmp_path / "cuts.jsonl"
    lhotse.CutSet([lhotse.MonoCut("a", 0, 1, 0, [supervision], features)]).to_file(manifest)
    recipe = corpus / "recipe.toml"
    for arguments in (("check", manifest, "--recipe", recipe), ("run", recipe, "--out", tmp_path)):
        assert run_command(*arguments, "--test", manifest) == 1
        assert "stored features are whisper-fbank" in "".join(capsys.readouterr())


def test_saving_a_recognizer_replaces_only_a_model(trained, tmp_path):
    recognizer = ft.Recognizer.load(trained, device="cpu")
    recognizer.save(tmp_path / "saved")
    recognizer.save(tmp_path / "saved")
    (tmp_path / "model.safetensors").write_bytes(b"another program's weights")
    with pytest.raises(ft.InputError, match=r"refusing to replace .*model.safetensors"):
        recognizer.save(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == b"another program's weights"
    assert not (tmp_path / "lang").exists()


def test_align_names_a_transcribed_utterance_without_speech(trained, audio_path, tmp_path, capsys):
    for name in ("silent", "pause"):
        soundfile.write(tmp_path / f"{name}.wav", np.zeros(8000), 8000)
    (tmp_path / "t.csv").write_text("path,text\na.wav,low\nsilent.wav,low\npause.wav,\n")
    assert run_command("align", trained, tmp_path / "t.csv", "--out", tmp_path / "out") == 0
    assert "silent is not aligned: its audio has no speech" in capsys.readouterr().err
    assert {path.stem for path in (tmp_path / "out" / "textgrids").iterdir()} == {"a", "pause"}
