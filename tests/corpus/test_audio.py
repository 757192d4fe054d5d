"""Audio formats, truncation, channels and piped commands."""

import io
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import lhotse
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal
from tone_corpus import run_command, synthesize_tones

import fsa_train as ft
from fsa_train.corpus import audio_cache
from fsa_train.corpus.audio import list_audio_files, open_recording, read_samples
from fsa_train.corpus.downmix import mix_channels
from fsa_train.corpus.reading import read_corpus
from fsa_train.data.batches import SpeechDataset
from fsa_train.data.feature_store import FeatureStore
from fsa_train.data.features import FeatureExtractor

SAMPLING_RATE = 8000
WORDS = ["low", "high", "mid", "low"]
PCM = np.round(synthesize_tones(WORDS * 3, np.random.default_rng(0)) * 32768).astype(np.int16)
SAMPLES = PCM.astype(np.float32) / 32768


def encode_audio(audio_format="WAV", subtype=None, samples=PCM):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, SAMPLING_RATE, format=audio_format, subtype=subtype)
    return buffer.getvalue()


def read_audio_file(path):
    return read_samples(open_recording(path, "a").to_cut(), SAMPLING_RATE)


def write_kaldi_tables(directory, **tables):
    """Write each keyword argument as a table. The keyword `wav_scp` names the file `wav.scp`."""
    for name, text in tables.items():
        (directory / name.replace("_", ".")).write_text(text)
    return directory


@pytest.mark.parametrize(
    "audio_format", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "NIST", "FLAC", "MP3", "OGG"]
)
def test_truncation_is_detected_on_opening_and_on_reading(tmp_path, audio_format):
    path = tmp_path / ("a.sph" if audio_format == "NIST" else f"a.{audio_format.lower()}")
    data = encode_audio(audio_format)
    path.write_bytes(data)
    cut = open_recording(path, "a").to_cut()
    if audio_format not in ("MP3", "OGG"):
        assert_array_equal(read_samples(cut, SAMPLING_RATE), SAMPLES)
    # The missing 0.3 s is within the tolerance up to which lhotse pads.
    path.write_bytes(data[: len(data) * 9 // 10])
    for read_audio in (lambda: open_recording(path, "a"), lambda: read_samples(cut, SAMPLING_RATE)):
        with pytest.raises(ft.InputError, match=f"{path.name}: the audio is truncated"):
            read_audio()


def test_a_tag_after_complete_audio_is_not_truncation(tmp_path):
    for name, data in (("a.wav", encode_audio()), ("a.ogg", encode_audio("OGG", "OPUS"))):
        (tmp_path / name).write_bytes(data + b"TAG".ljust(128, b"\0"))
        assert len(read_audio_file(tmp_path / name)) == len(SAMPLES)


def test_every_command_rejects_truncated_audio(trained, tmp_path, capsys):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    (corpus / "a.wav").write_bytes(encode_audio()[: len(PCM) // 2])
    (corpus / "a.txt").write_text("low")
    for arguments in (
        ("decode", trained, corpus, "--out", tmp_path / "decoded"),
        ("align", trained, corpus, "--out", tmp_path / "aligned"),
        ("transcribe", trained, corpus / "a.wav"),
    ):
        assert run_command(*arguments) == 1
        assert "a.wav: the audio is truncated" in capsys.readouterr().err


def test_the_error_for_an_unsupported_format_gives_a_conversion_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "a b.m4a").write_bytes(b"\0\0\0\x20ftypM4A ".ljust(4096, b"\0"))
    with pytest.raises(ft.InputError, match=r"convert with `ffmpeg -i '.*a b.m4a' OUTPUT.wav`"):
        read_audio_file(tmp_path / "a b.m4a")
    data = encode_audio("NIST").replace(b"-s3 pcm", b"-s26 pcm,embedded-shorten-v2.00")
    (tmp_path / "a.sph").write_bytes(data)
    with pytest.raises(ft.InputError, match="compressed with shorten; install sph2pipe"):
        read_audio_file(tmp_path / "a.sph")


def test_sph2pipe_gets_a_path_with_spaces_and_quotes_as_one_argument(tmp_path, monkeypatch):
    path = tmp_path / "Ann's call (1).sph"
    path.write_bytes(encode_audio("NIST").replace(b"-s3 pcm", b"-s26 pcm,embedded-shorten-v2.00"))
    path.with_suffix(".sph.wav").write_bytes(encode_audio())
    (tmp_path / "sph2pipe").write_text('#!/bin/sh\ncat "$4.wav"\n')
    (tmp_path / "sph2pipe").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert_array_equal(read_audio_file(path), SAMPLES)


def test_a_manifest_with_the_wrong_sampling_rate_is_rejected(tmp_path):
    (tmp_path / "a.wav").write_bytes(encode_audio())
    source = lhotse.AudioSource("file", [0], str(tmp_path / "a.wav"))
    cut = lhotse.Recording("a", [source], 16000, 48000, 3.0).to_cut().truncate(duration=0.5)
    with pytest.raises(ft.InputError, match="sampling rate 8000, but its manifest declares 16000"):
        read_samples(cut, 16000)


@pytest.mark.parametrize("gain", [-1, -0.9, -0.5])
@pytest.mark.parametrize("inverted_fraction", [1, 0.25])
def test_channels_that_cancel_keep_the_speech(gain, inverted_fraction):
    gains = np.where(np.arange(len(SAMPLES)) < inverted_fraction * len(SAMPLES), gain, -gain)
    hum = 0.2 + 0.4 * np.sin(2 * np.pi * 50 * np.arange(len(SAMPLES)) / SAMPLING_RATE)
    channels = (np.stack([gains * SAMPLES, SAMPLES]) + hum).astype(np.float32)
    assert np.abs(mix_channels(channels, SAMPLING_RATE) - hum) == pytest.approx(
        abs(SAMPLES), abs=1e-6
    )


def test_channels_that_do_not_cancel_are_averaged():
    noise = np.random.default_rng(1).standard_normal((2, len(SAMPLES))).astype(np.float32)
    first_half = SAMPLES * (np.arange(len(SAMPLES)) < len(SAMPLES) // 2)
    second_half = SAMPLES - first_half
    call_with_echo = [first_half - 0.1 * second_half, second_half - 0.1 * first_half]
    for channels in (noise, [SAMPLES, 0 * SAMPLES], [SAMPLES, 0.5 * SAMPLES], call_with_echo):
        channels = np.stack(channels)
        assert_array_equal(mix_channels(channels, SAMPLING_RATE), channels.mean(0))


def test_stereo_in_opposite_phase_is_transcribed(trained, tmp_path):
    samples = synthesize_tones(WORDS, np.random.default_rng(0))
    soundfile.write(tmp_path / "a.wav", np.stack([samples, -samples], 1), SAMPLING_RATE)
    recognizer = ft.Recognizer.load(trained, device="cpu")
    assert recognizer.transcribe([tmp_path / "a.wav"]) == [" ".join(WORDS)]


@pytest.mark.parametrize("source", ["{}/a.wav", "cat {}/a.wav |"])
@pytest.mark.parametrize(
    ("riff_size", "data_size"), [(0, 0), (36, 0), (2**32 - 1, 2**32 - 1), (0x7FFFF024, 0x7FFFF000)]
)
def test_a_streamed_wav_is_read_to_its_end(tmp_path, source, riff_size, data_size):
    data = bytearray(encode_audio())
    data[4:8] = riff_size.to_bytes(4, "little")
    data[40:44] = data_size.to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(data)
    (cut,) = read_corpus(
        write_kaldi_tables(tmp_path, wav_scp=f"a {source.format(tmp_path)}", text="a x")
    )
    assert_array_equal(read_samples(cut, SAMPLING_RATE), SAMPLES)


def test_kaldi_archive_entries_are_read_at_their_offsets(tmp_path):
    first_entry = b"r " + encode_audio(samples=PCM[:5000])
    archive = first_entry + b"s " + encode_audio()
    (tmp_path / "wav.ark").write_bytes(archive)
    write_kaldi_tables(
        tmp_path,
        wav_scp=f"r wav.ark:2\ns {tmp_path}/wav.ark:{len(first_entry) + 2}\n",
        segments="a r 0 -1\nb s 1 2\n",
        text="a x\nb y\n",
    )
    entire_recording, segment = read_corpus(tmp_path)
    assert_array_equal(read_samples(entire_recording, SAMPLING_RATE), SAMPLES[:5000])
    assert_array_equal(
        read_samples(segment, SAMPLING_RATE), SAMPLES[SAMPLING_RATE : 2 * SAMPLING_RATE]
    )
    assert list_audio_files(segment) == [str(tmp_path / "wav.ark")]
    (tmp_path / "wav.ark").write_bytes(archive[:-1000])
    with pytest.raises(ft.InputError, match=r"wav.scp:2: .*wav.ark:\d+: the audio is truncated"):
        read_corpus(tmp_path)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        ("head -c 9000 {}", "the audio is truncated"),
        ("head -c 44 {}", "the audio is truncated"),
        ("cat {}; echo no key >&2; exit 3", r"failed \(status 3\): no key"),
        ("echo {}", "not audio"),
    ],
)
def test_a_failed_or_truncated_command_is_reported_with_its_line(tmp_path, pipeline, message):
    (tmp_path / "a.wav").write_bytes(encode_audio())
    write_kaldi_tables(tmp_path, wav_scp=f"a {pipeline.format(tmp_path / 'a.wav')} |", text="a x")
    with pytest.raises(ft.InputError, match=f"wav.scp:1: .*{message}"):
        read_corpus(tmp_path)


@pytest.fixture
def piped_corpus(tmp_path):
    """A corpus of two piped recordings whose segments alternate in order of id.

    Each execution of a command appends its recording id to the file `log`.
    """
    directory = tmp_path / "piped"
    directory.mkdir()
    rng = np.random.default_rng(2)
    wav_scp = ""
    for recording_id in "rs":
        path = directory / f"{recording_id}.wav"
        soundfile.write(path, synthesize_tones(["low"] * 10, rng), SAMPLING_RATE)
        wav_scp += f"{recording_id} echo {recording_id} >> {tmp_path}/log; cat {path} |\n"
    segments = ""
    text = ""
    for index in range(10):
        for recording_id in "rs":
            segments += f"u{index}{recording_id} {recording_id} {index / 4} {index / 4 + 0.25}\n"
            text += f"u{index}{recording_id} low\n"
    return write_kaldi_tables(directory, wav_scp=wav_scp, segments=segments, text=text)


def test_a_run_executes_each_command_once(corpus, piped_corpus, tmp_path):
    flags = "--train", piped_corpus, "--stop-stage", 1, "--set", "augment.speeds=[0.9, 1, 1.1]"
    assert run_command("run", corpus / "recipe.toml", *flags, "--out", tmp_path / "out") == 0
    assert (tmp_path / "log").read_text().split() == ["r", "s"]


def test_a_worker_shares_the_output_of_commands(piped_corpus, tmp_path):
    store = FeatureStore(tmp_path / "store")
    store.write_split(read_corpus(piped_corpus), [1.0], None, 0, "digest")
    scorer = SimpleNamespace(input_kind="waveform", history=0)
    dataset = SpeechDataset(
        store.read_split(), FeatureExtractor(SAMPLING_RATE, 16), scorer, 1, num_workers=1
    )
    assert (
        sum(int(batch.lengths.sum()) for batch in dataset.load_longest_first()) == 5 * SAMPLING_RATE
    )
    assert (tmp_path / "log").read_text().split() == ["r", "s"]


def test_a_command_runs_again_when_its_corpus_is_read_again(piped_corpus):
    read_corpus(piped_corpus)
    (piped_corpus / "r.wav").write_bytes(encode_audio())
    assert_array_equal(read_samples(read_corpus(piped_corpus)[0], SAMPLING_RATE), SAMPLES[:2000])


def test_the_cache_keeps_one_entry_when_the_disk_fills(piped_corpus, tmp_path, monkeypatch):
    first_cut, second_cut, *_ = read_corpus(piped_corpus)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    for cut in (first_cut, first_cut, second_cut, second_cut):
        assert len(read_samples(cut, SAMPLING_RATE)) == 2000
    assert (tmp_path / "log").read_text().split() == ["r", "s", "s"]


def test_the_cache_is_removed_at_exit(tmp_path):
    program = (
        f"import os, {audio_cache.__name__} as cache\n"
        "cache.open_cached('key', lambda file: file.write(b'audio'))\n"
        "print(len(os.listdir(os.environ['TMPDIR'])))"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"1\n"
    assert list(tmp_path.iterdir()) == []
