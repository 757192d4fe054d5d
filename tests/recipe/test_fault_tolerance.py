"""Tests of runs that are killed, fill the disk, conflict with other runs, or use several ranks."""

import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
from tone_corpus import CUDA_DEVICE, run_command
from torch.testing import assert_close

from fsa_train.cli.training import DEMO_RECIPE
from fsa_train.common import files, storage
from fsa_train.common.errors import InputError
from fsa_train.train.checkpoints import Checkpoints

pytestmark = pytest.mark.slow

WORKER_SCRIPT = Path(__file__).with_name("process_group_worker.py")
CHECKPOINT_EVERY_BATCH = ("--set", "train.checkpoint_seconds=0")
TDNN_OPTIONS = ("--set", "augment.time_mask_share=0.1")
GMM_OPTIONS = ("--scorer", "gmm", "--objective", "mmi", "--num-epochs", 2)
BOTH_TRAINERS = pytest.mark.parametrize("options", [TDNN_OPTIONS, GMM_OPTIONS], ids=["tdnn", "gmm"])
# Its arguments are an output directory and a command. It runs the command once without
# interruption, and then repeatedly with SIGKILL after a random delay. Each run is forked from a
# process that has already run the command, so that the delay is not spent on imports.
KILL_SCRIPT = """
import os, random, signal, sys, threading, time, torch, tqdm
torch.set_num_threads(1)
from fsa_train.cli.main import app

root, *command = sys.argv[1:]

def run_in_child(name, timeout_seconds=0):
    if child_pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    # tqdm's default lock is shared across forks, so a killed child could leave it held.
    tqdm.tqdm.set_lock(threading.RLock())
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    signal.setitimer(signal.ITIMER_REAL, timeout_seconds)  # 0 disables the timer.
    app([*command, "--out", f"{root}/{name}"], standalone_mode=False)
    os._exit(0)

app([*command, "--out", f"{root}/warmup"], standalone_mode=False)
start_time = time.monotonic()
assert run_in_child("uninterrupted") == 0
run_seconds = time.monotonic() - start_time
rng = random.Random(0)
kill_count = 0
finished_count = 0
while kill_count < 20:
    status = run_in_child(f"interrupted{finished_count}", rng.uniform(0.001, run_seconds / 3))
    assert status in (0, -signal.SIGKILL)
    if status == 0:
        finished_count += 1
    else:
        kill_count += 1
assert run_in_child(f"interrupted{finished_count}") == 0
"""


def load_weights(run_directory):
    """Return the tensors of the run's model."""
    return storage.load_tensors(run_directory / "model.safetensors", "model")[0]


@BOTH_TRAINERS
def test_twenty_kills_end_in_the_same_weights(corpus, tmp_path, options):
    arguments = [tmp_path, "run", corpus / "recipe.toml", *CHECKPOINT_EVERY_BATCH, *options]
    process = subprocess.run(
        [sys.executable, "-c", KILL_SCRIPT, *map(str, arguments)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    assert re.search(r"and [1-9]\d* batches are already trained", process.stderr)
    for run_directory in tmp_path.glob("interrupted*"):
        for name in ("model.safetensors", "hyp.ctm", "wer-summary-dev.txt"):
            expected = (tmp_path / "uninterrupted" / name).read_bytes()
            assert (run_directory / name).read_bytes() == expected
        assert not list(run_directory.rglob(f"{files.TEMPORARY_PREFIX}*"))


@BOTH_TRAINERS
def test_resuming_from_every_checkpoint_gives_the_same_weights(
    corpus, tmp_path, monkeypatch, options
):
    """This covers the time between an epoch's last batch and its end, which random kills miss."""
    command = ["run", corpus / "recipe.toml", *CHECKPOINT_EVERY_BATCH, *options, "--num-epochs", 2]
    assert run_command(*command, "--out", tmp_path / "uninterrupted") == 0
    save_latest = Checkpoints.save_latest

    def save_and_stop(*arguments):
        save_latest(*arguments)
        raise InputError("stopped")

    monkeypatch.setattr(Checkpoints, "save_latest", save_and_stop)
    stop_count = 0
    while run_command(*command, "--out", tmp_path / "interrupted") != 0:
        stop_count += 1
        assert stop_count < 200
    assert stop_count > 4
    expected = load_weights(tmp_path / "uninterrupted")
    assert_close(load_weights(tmp_path / "interrupted"), expected, rtol=0, atol=0)


def test_resuming_after_a_full_disk_gives_the_same_weights(
    corpus, trained, tmp_path, capsys, monkeypatch
):
    """A full disk is simulated by limiting files to 100 bytes, from a random fsync onwards."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    rng = random.Random(0)
    original_fsync = os.fsync

    def flush_and_maybe_fill_disk(descriptor):
        original_fsync(descriptor)
        if rng.random() < 0.08:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard_limit))

    monkeypatch.setattr(os, "fsync", flush_and_maybe_fill_disk)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    command = ["run", corpus / "recipe.toml", "--out", tmp_path, *CHECKPOINT_EVERY_BATCH]
    failure_count = 0
    for _ in range(100):
        try:
            status = run_command(*command)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        if status == 0:
            break
        assert "fsa-train: error:" in capsys.readouterr().err
        failure_count += 1
    assert failure_count > 5
    assert_close(load_weights(tmp_path), load_weights(trained), rtol=0, atol=0)


@pytest.fixture
def finished_run(corpus, tmp_path):
    """A private copy of the corpus, the directory of a finished run on it, and `run_again`."""
    corpus_directory = shutil.copytree(
        corpus, tmp_path / "corpus", ignore=shutil.ignore_patterns("out")
    )
    run_directory = tmp_path / "out"
    log_path = run_directory / "log.txt"
    command = ["run", corpus_directory / "recipe.toml", "--out", run_directory, "--num-epochs", 1]

    def run_again(*options):
        """Return the numbers of the stages that did any work, or None after an error."""
        log_path.unlink(missing_ok=True)
        if run_command(*command, *options) != 0:
            return None
        return "".join(re.findall(r"stage (\d).*\n(?!.*up to date)", log_path.read_text()))

    assert run_again() == "12345"
    return corpus_directory, run_directory, run_again


def test_stage_is_repeated_only_if_its_inputs_change(finished_run, capsys):
    corpus_directory, run_directory, run_again = finished_run
    assert run_again() == ""
    assert capsys.readouterr().out.count("Test %WER") == 1
    (corpus_directory / "train" / "train0.wav").touch()
    assert run_again() == "1"
    text_path = corpus_directory / "test" / "text"
    text_path.write_text(text_path.read_text().replace("low", "mid"))
    assert run_again() == "15"
    assert run_again("--set", "decode.word_penalties=[0.5]") == "45"
    assert "word_penalty_0.5" in (run_directory / "wer-summary-test.txt").read_text()
    (run_directory / "report.html").unlink()
    assert run_again("--set", "decode.word_penalties=[0.5]") == "5"


def test_directory_of_a_different_or_active_run_is_rejected(finished_run, capsys):
    corpus_directory, run_directory, run_again = finished_run
    original_model = (run_directory / "model.safetensors").read_bytes()
    assert run_again("--objective", "ml") is None
    expected_message = "holds a different run (objective.name was {'mmi': 1.0, 'ml': 0.2})"
    assert expected_message in capsys.readouterr().err
    with filelock.FileLock(run_directory / ".lock"):
        assert run_again() is None
    assert "a live run is using it" in capsys.readouterr().err
    for name, changed_input in (("train/text", "the training corpus"), ("lexicon", "the lexicon")):
        path = corpus_directory / name
        path.write_text(path.read_text().replace("low", "mid", 1))
        assert run_again() is None
        assert changed_input in capsys.readouterr().err
    assert (run_directory / "model.safetensors").read_bytes() == original_model

    (corpus_directory / "lang").mkdir()
    assert run_command("run", corpus_directory / "recipe.toml", "--out", corpus_directory) == 1
    assert "already has lang" in capsys.readouterr().err


def run_on_two_ranks(*arguments, expected_status=0):
    """Run a script or a module under torchrun on the loopback interface, and return the process."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = subprocess.run(
        [*launcher, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=500,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert process.returncode == expected_status, process.stderr[-4000:]
    return process


def test_each_rank_of_a_user_process_group_transcribes_a_different_file(corpus, trained):
    process = run_on_two_ranks(WORKER_SCRIPT, "transcribe", trained, corpus / "test")
    expected = (corpus / "test" / "text").read_text().splitlines()[:2]
    assert sorted(process.stdout.splitlines()) == expected


def test_exception_on_one_rank_prints_a_traceback_and_ends_the_job():
    process = run_on_two_ranks(WORKER_SCRIPT, "raise", expected_status=1)
    assert re.search(r"(?s)Traceback.*ZeroDivisionError: only rank 1 fails", process.stderr)


@pytest.mark.parametrize("device_name", ["cpu", CUDA_DEVICE])
def test_two_processes_give_the_gradient_and_statistics_of_one(trained, tmp_path, device_name):
    script = Path(__file__).parents[1] / "two_ranks.py"
    process = run_on_two_ranks(script, trained, device_name, tmp_path)
    assert process.stdout.count("agreed") == 2


def test_two_processes_finish_the_demo_and_decode_as_one(tmp_path):
    run_directory = tmp_path / "demo"
    process = run_on_two_ranks("-m", "fsa_train", "demo", "--out", run_directory, "--device", "cpu")
    (wer,) = re.findall(r"Test %WER ([\d.]+)", process.stdout)
    assert float(wer) < 30
    decode_directory = tmp_path / "single_process"
    options = ["--out", decode_directory, "--device", "cpu"]
    assert run_command("decode", run_directory, DEMO_RECIPE.parent / "test", *options) == 0
    assert (decode_directory / "hyp.txt").read_text() == (run_directory / "hyp.txt").read_text()
