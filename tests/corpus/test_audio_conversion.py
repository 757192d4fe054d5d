"""Audio that has to be converted before it is read, and the cache of the results."""

import io
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile
from tone_corpus import synthesize_tones

import fsa_train as ft
from fsa_train.corpus.audio import open_recording, read_samples

SAMPLING_RATE = 16000
SPEECH = synthesize_tones(["low", "high", "mid"] * 4, np.random.default_rng(0), SAMPLING_RATE)
ID3_TAG = b"ID3\x03\0\0\0\0\x08\0" + bytes(1024)
requires_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")


def read_audio_file(path):
    return read_samples(open_recording(path, "a").to_cut(), SAMPLING_RATE)


def assert_similar_audio(actual, expected):
    """Compare durations and energies. A codec delays and pads the signal, by less than 0.2 s."""
    assert -0.1 < (len(actual) - len(expected)) / SAMPLING_RATE < 0.2
    assert np.square(actual).sum() == pytest.approx(np.square(expected).sum(), rel=0.1)


@pytest.mark.parametrize("tag", [b"", ID3_TAG], ids=["untagged", "id3"])
@pytest.mark.parametrize("first_amplitude", [0, 0.1])
def test_a_variable_bit_rate_mp3_without_a_length_tag_is_read_to_its_end(
    tmp_path, tag, first_amplitude
):
    noise = first_amplitude * np.random.default_rng(1).standard_normal(SAMPLING_RATE // 2)
    pause = np.zeros(3 * SAMPLING_RATE if first_amplitude else 0)
    samples = np.r_[noise, SPEECH, pause, SPEECH]
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, SAMPLING_RATE, format="MP3", bitrate_mode="VARIABLE")
    data = buffer.getvalue()
    # The first frame contains the length tag, so the file is written without it.
    second_frame_offset = data.index(data[:2], data.index(b"LAME"))
    (tmp_path / "a.mp3").write_bytes(tag + data[second_frame_offset:])
    assert abs(soundfile.info(tmp_path / "a.mp3").frames - len(samples)) > SAMPLING_RATE
    assert_similar_audio(read_audio_file(tmp_path / "a.mp3"), samples)


@requires_ffmpeg
@pytest.mark.parametrize("arguments", ["a.m4a", "-movflags +faststart a.m4a", "a.webm", "a.wma"])
def test_ffmpeg_reads_a_complete_file_and_rejects_a_truncated_one(tmp_path, arguments):
    soundfile.write(tmp_path / "source.wav", SPEECH, SAMPLING_RATE)
    command = ["ffmpeg", "-nostdin", "-v", "error", "-i", "source.wav", *arguments.split()]
    subprocess.run(command, cwd=tmp_path, check=True)
    path = (tmp_path / command[-1]).rename(tmp_path / f"-Ann's call: {command[-1]}")
    assert_similar_audio(read_audio_file(path), SPEECH)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    with pytest.raises(ft.InputError, match=r"Ann's call: .*truncated"):
        read_audio_file(path)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_the_cache_is_removed_after_a_signal(tmp_path, signal_number):
    program = (
        "import os; from fsa_train.corpus.audio_cache import open_cached; "
        "open_cached('a', lambda file: file.write(b'audio')); "
        f"assert os.listdir(os.environ['TMPDIR']); os.kill(os.getpid(), {int(signal_number)})"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, check=False)
    assert result.returncode == -signal_number
    deadline = time.monotonic() + 10
    while any(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(tmp_path.iterdir())
