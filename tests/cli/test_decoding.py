"""End-to-end tests of the commands `decode`, `align` and `analyze`."""

import json
import shutil

import numpy as np
import pytest
import soundfile
from tone_corpus import PITCHES, run_command, synthesize_tones

import fsa_train as ft
from fsa_train.inference.input_files import read_labels


def read_ctm(path):
    """Return the fields of each line: id, channel, start, duration, word and any confidence."""
    return [line.split() for line in path.read_text().splitlines()]


def read_measures(directory):
    """Return the contents of the directory's measures.json."""
    return json.loads((directory / "measures.json").read_text())


@pytest.mark.parametrize("lattice_format", ["native", "kaldi", "slf"])
def test_analyze_reproduces_the_measures_of_decode(corpus, trained, tmp_path, lattice_format):
    decode_directory = tmp_path / "decoded"
    options = ["--out", decode_directory, "--lattice-format", lattice_format]
    assert run_command("decode", trained, corpus / "test", *options) == 0
    assert read_labels(decode_directory / "hyp.txt") == read_labels(corpus / "test" / "text")
    expected_recognitions = (trained / "recogs-test.txt").read_text()
    assert (decode_directory / "recogs-test.txt").read_text() == expected_recognitions
    confidences = [float(row[5]) for row in read_ctm(decode_directory / "hyp.ctm")]
    assert all(0.5 < confidence <= 1 for confidence in confidences)

    analyze_directory = tmp_path / "analyzed"
    assert run_command("analyze", decode_directory, "--out", analyze_directory) == 0
    expected_measures = read_measures(decode_directory)
    assert read_measures(analyze_directory) == pytest.approx(expected_measures, abs=0.011)


def test_decode_needs_no_transcripts_and_rejects_a_run_directory(corpus, trained, tmp_path, capsys):
    shutil.copytree(corpus / "test", tmp_path / "audio", ignore=shutil.ignore_patterns("text"))
    options = ["--out", tmp_path, "--method", "consensus"]
    assert run_command("decode", trained, tmp_path / "audio", *options) == 0
    assert read_labels(tmp_path / "hyp.txt") == read_labels(corpus / "test" / "text")
    assert not (tmp_path / "errs-test.txt").exists()
    assert run_command("decode", trained, corpus / "test", "--out", trained) == 1
    assert "holds a run" in capsys.readouterr().err


def test_decode_external_scores_with_rescoring(tmp_path, capsys):
    ft.Lang.build(["ab ba", "ba"]).save(tmp_path / "lang")
    # The scores are ambiguous between "ab" and "ba", and the two LMs prefer different words.
    for name, text in (("decoding", "ab\nab\nba"), ("rescoring", "ba\n" * 50 + "ab")):
        (tmp_path / name).write_text(text)
        lm_path = tmp_path / f"{name}.arpa"
        assert run_command("lm", tmp_path / name, "--out", lm_path, "--order", 2) == 0
    scores = np.log([[1e-4, 0.5, 0.5, 1e-4]] * 2 + [[1e-4, 1e-4, 1e-4, 1], [1, 1e-4, 1e-4, 1e-4]])
    np.savez(tmp_path / "scores.npz", u=scores)
    (tmp_path / "text").write_text("u ba")
    options = ["--scores", tmp_path / "scores.npz", "--frame-shift", 0.04]
    options += ["--lang", tmp_path / "lang", "--graph", tmp_path / "decoding.arpa"]
    options += ["--text", tmp_path / "text", "--out", tmp_path / "out"]

    assert run_command("decode", *options) == 0
    assert read_ctm(tmp_path / "out" / "hyp.ctm")[0][:5] == ["u", "1", "0.000", "0.120", "ab"]
    assert run_command("decode", *options, "--rescore-lm", tmp_path / "rescoring.arpa") == 0
    measures = read_measures(tmp_path / "out")
    assert measures["WER, before rescoring"] == 100
    assert measures["WER, best-path"] == 0

    for invalid_scores, message in (
        (scores[:, :3], "u is float64 of shape (4, 3)"),
        (scores * np.nan, "utterance u: its scores contain NaN"),
        (np.array([{}]), "cannot read u"),
    ):
        np.savez(tmp_path / "scores.npz", u=invalid_scores)
        assert run_command("decode", *options) == 1
        assert message in capsys.readouterr().err


def test_align_handles_a_long_recording_and_reports_failures(trained, tmp_path, capsys):
    textgrid = pytest.importorskip("praatio.textgrid")
    rng = np.random.default_rng(2)
    words = rng.choice(list(PITCHES), 700).tolist()
    soundfile.write(tmp_path / "long.wav", synthesize_tones(words, rng), 8000)
    soundfile.write(tmp_path / "short.wav", synthesize_tones(["low"], rng), 8000)
    # The id "../long" checks that a TextGrid cannot be written outside its directory.
    (tmp_path / "wav.scp").write_text("../long long.wav\nshort short.wav\noov short.wav\n")
    (tmp_path / "text").write_text(
        f"../long {' '.join(words).upper()}\nshort {'low ' * 30}\noov what\n"
    )

    assert run_command("align", trained, tmp_path, "--out", tmp_path / "out") == 0
    stderr = capsys.readouterr().err
    assert "short is not aligned: its 9 frames are too few" in stderr
    assert "oov is not aligned" in stderr
    rows = read_ctm(tmp_path / "out" / "words.ctm")
    assert [row[4] for row in rows] == [word.upper() for word in words]
    start_errors = [float(row[2]) - (0.25 * index + 0.1) for index, row in enumerate(rows)]
    assert max(map(abs, start_errors)) < 0.25
    (textgrid_path,) = (tmp_path / "out" / "textgrids").iterdir()
    grid = textgrid.openTextgrid(str(textgrid_path), includeEmptyIntervals=False)
    phones = [entry.label for entry in grid.getTier("phones").entries]
    assert phones == [word[0].upper() for word in words]
    assert ft.Recognizer.load(trained).transcribe([tmp_path / "long.wav"]) == [" ".join(words)]
