"""Output directories: only recorded files are replaced, and stale ones are removed."""

import importlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import soundfile
from tone_corpus import run_command, synthesize_tones

from fsa_train.common.errors import InputError
from fsa_train.common.files import make_file_names, write_text
from fsa_train.common.output_directory import RECORD_FILE, OutputDirectory
from fsa_train.inference.recognizer import Recognizer

ROOT = Path(__file__).parents[2]


def read_files(directory):
    """Return the contents of the visible files, by relative path."""
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def write_group(directory, files, inputs=()):
    """Replace the group "results" with `files`, which maps relative paths to their contents."""
    outputs = OutputDirectory(directory, inputs)
    with outputs.lock(), outputs.replace_group("results") as staging:
        for name, contents in files.items():
            write_text(staging / name, contents.decode())


def write_kaldi_corpus(directory, ids, text="low mid"):
    """Write a Kaldi data directory in which every id has the same audio and transcript."""
    directory.mkdir()
    samples = synthesize_tones(text.split(), np.random.default_rng(0))
    soundfile.write(directory / "a.wav", samples, 8000)
    (directory / "wav.scp").write_text("".join(f"{id} a.wav\n" for id in ids))
    (directory / "text").write_text("".join(f"{id} {text}\n" for id in ids))
    return directory


@pytest.fixture
def forbid_scoring(monkeypatch):
    """Return a function after whose call any use of the acoustic model fails the test."""

    def report_scoring(*arguments):
        pytest.fail("the command ran the scorer before it checked its output directory")

    return lambda: monkeypatch.setattr(Recognizer, "compute_scores", report_scoring)


def test_replacing_a_group_removes_its_stale_files_and_keeps_other_files(tmp_path):
    write_group(tmp_path, {"a": b"1", "stale/b": b"1", "edited": b"1", "input": b"1"})
    (tmp_path / "edited").write_text("2")
    (tmp_path / "identical").write_text("3")
    write_group(tmp_path, {"a": b"4", "identical": b"3"}, [tmp_path / "input"])
    assert read_files(tmp_path) == {"a": b"4", "edited": b"2", "input": b"1", "identical": b"3"}
    assert not (tmp_path / "stale").exists()
    write_group(tmp_path, {"a/b": b"5"})
    assert read_files(tmp_path) == {"a/b": b"5", "edited": b"2", "identical": b"3"}
    write_group(tmp_path, {"a": b"6"})
    assert (tmp_path / "a").read_text() == "6"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("user", r"user \(not recorded"),
        ("user/a", r"user \(not recorded"),
        ("directory", r"directory/a \(not recorded"),
        ("link", r"link \(not recorded"),
        ("edited", r"edited \(modified"),
        ("input", r"input \(an input"),
    ],
)
def test_a_users_file_is_never_replaced(tmp_path, name, reason):
    write_group(tmp_path, {"edited": b"1", "input": b"1", "old": b"1"})
    for user_file in ("user", "edited", "directory/a"):
        write_text(tmp_path / user_file, "2")
    (tmp_path / "link").symlink_to("missing")
    original_files = read_files(tmp_path)
    with pytest.raises(InputError, match=reason):
        write_group(tmp_path, {name: b"3", "new": b"3"}, [tmp_path / "input"])
    assert read_files(tmp_path) == original_files


def test_a_kill_at_any_step_loses_nothing_and_never_mixes_results(tmp_path):
    old_files = {"a": b"old", "stale/b": b"old", "same": b"same"}
    new_files = {"a": b"new", "fresh/c": b"new", "same": b"same"}
    for step_limit in itertools.count():
        directory = tmp_path / str(step_limit)
        write_group(directory, old_files)
        (directory / "stale" / "notes").write_text("mine")
        child_pid = os.fork()
        if child_pid == 0:
            # The child exits just before its rename or removal number `step_limit`.
            steps = itertools.count()

            def kill_at_step_limit(event, _, steps=steps, limit=step_limit):
                if event in ("os.rename", "os.remove") and next(steps) == limit:
                    os._exit(9)

            sys.addaudithook(kill_at_step_limit)
            try:
                write_group(directory, new_files)
            finally:
                os._exit(0 if sys.exception() is None else 1)
        status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        assert status in (0, 9)
        contents = {data for name, data in read_files(directory).items() if name[0] != "."}
        assert not {b"old", b"new"} <= contents
        write_group(directory, {"a": b"third"})
        assert read_files(directory) == {"a": b"third", "stale/notes": b"mine"}
        if status == 0:
            break
    assert step_limit > 8


@pytest.mark.parametrize("files", [{"../outside": []}, 7])
def test_an_invalid_record_raises_an_input_error(tmp_path, files):
    record = {"version": 1, "groups": {"results": {"stamp": "", "files": files}}}
    (tmp_path / RECORD_FILE).write_text(json.dumps(record))
    with pytest.raises(InputError, match="not a valid record"):
        OutputDirectory(tmp_path)


def test_decode_refuses_to_replace_the_users_files(
    corpus, trained, tmp_path, capsys, forbid_scoring
):
    forbid_scoring()
    shutil.copy(corpus / "test" / "text", tmp_path / "ref.txt")
    arguments = "decode", trained, corpus / "test", "--out", tmp_path
    assert run_command(*arguments) == 1
    assert "refusing to replace ref.txt" in capsys.readouterr().err
    for name in ("hyp.txt", "words.txt"):
        (tmp_path / name).write_text("mine")
    original_files = read_files(tmp_path)
    assert run_command(*arguments, "--text", tmp_path / "ref.txt") == 1
    assert "hyp.txt (not recorded as written by fsa-train), words.txt" in capsys.readouterr().err
    assert read_files(tmp_path) == original_files
    assert len(list(tmp_path.iterdir())) == 3


def test_decode_keeps_references_that_are_in_its_output_directory(corpus, trained, tmp_path):
    references = (corpus / "test" / "text").read_text().replace(" ", "\t") + "extra low\n"
    (tmp_path / "ref.txt").write_text(references)
    arguments = "decode", trained, corpus / "test", "--out", tmp_path
    for _ in range(2):
        assert run_command(*arguments, "--text", tmp_path / "ref.txt") == 0
        assert (tmp_path / "ref.txt").read_text() == references
    assert (tmp_path / "errs-test.txt").exists()


def test_a_second_decode_leaves_only_its_results(corpus, trained, tmp_path, capsys):
    output_directory = tmp_path / "out"
    untranscribed = write_kaldi_corpus(tmp_path / "second", ["only"])
    (untranscribed / "text").unlink()
    flags = "--out", output_directory
    assert run_command("decode", trained, corpus / "test", *flags, "--lattice-format=slf") == 0
    assert run_command("analyze", output_directory, *flags) == 0
    assert run_command("decode", trained, untranscribed, *flags, "--lattice-format=kaldi") == 0
    expected = {"lattices.lat.gz", "words.txt", "hyp.txt", "hyp.ctm", "measures.json"}
    assert read_files(output_directory).keys() == {*expected, "report.html"}
    shutil.copy(trained / "lattices.safetensors", output_directory)
    assert run_command("analyze", output_directory, *flags) == 0
    assert json.loads((output_directory / "measures.json").read_text())["utterances"] == 1
    (output_directory / "report.html").write_text("annotated")
    assert run_command("analyze", output_directory, *flags) == 1
    assert "report.html (modified" in capsys.readouterr().err


def test_a_second_align_leaves_only_its_results_with_readable_names(
    corpus, trained, tmp_path, capsys, forbid_scoring
):
    output_directory = tmp_path / "out"
    assert run_command("align", trained, corpus / "test", "--out", output_directory) == 0
    (output_directory / "textgrids" / "test3.TextGrid").write_text("corrected by hand")
    ids = ["ж" * 50, "会议", "ж" * 124]
    second_corpus = write_kaldi_corpus(tmp_path / "second", ids)
    assert run_command("align", trained, second_corpus, "--out", output_directory) == 0
    names = sorted(path.stem for path in (output_directory / "textgrids").iterdir())
    assert [name.partition("~")[0] for name in names] == ["test3", "ж" * 50, "ж" * 114, "会议"]
    forbid_scoring()
    assert run_command("align", trained, corpus / "test", "--out", output_directory) == 1
    assert "textgrids/test3.TextGrid" in capsys.readouterr().err


def test_file_names_are_distinct_on_every_file_system(tmp_path):
    ids = ["a", "A", "a/b", "a%2Fb", "..", "../x", "", "é", "e\u0301", "c:\\d", "nul\0", "\udcff"]
    ids += ["会" * 200 + "1", "会" * 200 + "2", "plain-é_1.5"]
    ids.append(make_file_names(ids, "")["a"])
    names = make_file_names(ids, ".TextGrid")
    assert names["plain-é_1.5"] == "plain-é_1.5.TextGrid"
    assert len({unicodedata.normalize("NFC", name).lower() for name in names.values()}) == len(ids)
    for name in names.values():
        write_text(tmp_path / name, "")
    assert len(list(tmp_path.glob("[!.]*.TextGrid"))) == len(ids)


@pytest.mark.parametrize("name", ["lm.arpa", "lm.arpa.gz"])
def test_lm_replaces_only_an_arpa_model(tmp_path, capsys, name):
    (tmp_path / "text").write_text("a b\nb a\n")
    arguments = "lm", tmp_path / "text", "--out", tmp_path / name
    assert run_command(*arguments) == 0
    assert run_command(*arguments, "--order", 2) == 0
    (tmp_path / name).write_text("notes")
    assert run_command(*arguments) == 1
    assert "not an ARPA model" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "notes"


def test_corpus_preparation_keeps_an_edited_table(tmp_path):
    for split in ("train", "dev", "test"):
        chapter = tmp_path / "libri" / split / "1" / "2"
        write_text(chapter / "1-2.trans.txt", "1-2-0 LOW\n")
        (chapter / "1-2-0.flac").touch()
    script = ROOT / "local" / "write_corpus.py"
    arguments = [sys.executable, script, "librispeech", tmp_path / "libri", tmp_path / "out"]
    subprocess.run(arguments, check=True)
    table = tmp_path / "out" / "corpus" / "test" / "text"
    assert table.read_text() == "1-2-0 LOW\n"
    table.write_text("1-2-0 MID\n")
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert "corpus/test/text (modified" in result.stderr
    assert table.read_text() == "1-2-0 MID\n"


def test_an_experiment_rebuilds_its_corpus_when_an_input_changes(corpus, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "local")
    experiment_type = importlib.import_module("experiment").Experiment
    for split in ("train", "dev", "test"):
        write_kaldi_corpus(tmp_path / split, ["a"])
    noise = tmp_path / "noise"
    outputs = OutputDirectory(tmp_path / "out")

    def make_rows(audio_directory):
        write_text(audio_directory / noise.read_text(), "")
        return [{"path": str(audio_directory / noise.read_text())}]

    for name in ("first", "the second"):
        noise.write_text(name)
        with outputs.lock():
            experiment = experiment_type(tmp_path, outputs, corpus / "recipe.toml", [], [noise])
            table = experiment.write_csv_corpus("train", make_rows)
            assert experiment.write_csv_corpus("train", None) == table
        (audio,) = (tmp_path / "out" / "audio").iterdir()
        assert table.read_text() == f"path\n{audio.with_name(name)}\n"
