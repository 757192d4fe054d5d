"""End-to-end runs of the recurrent, relational and mixture scorers, and of their experiments."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import torch
from tone_corpus import CUDA_DEVICE, RECIPE, run_command
from torch.testing import assert_close

import fsa_train as ft
from fsa_train.common import storage
from fsa_train.corpus.reading import read_corpus
from fsa_train.corpus.split import CorpusSplit
from fsa_train.inference.diagnostics import ScorerDiagnostics
from fsa_train.scorers.registry import find_scorer

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RECURRENT_SETTINGS = ["scorer.width=32", "scorer.depth=2"]
RELATIONAL_SETTINGS = [*RECURRENT_SETTINGS, "scorer.node_width=8", "scorer.history=3"]
MIXTURE_SETTINGS = [
    "scorer.expert=sru",
    "scorer.expert_options={width=32, depth=2}",
    "experts.learning_rate=0.02",
    "train.learning_rate=0.002",
]
SETTINGS_BY_SCORER = {
    **dict.fromkeys(["lstm", "sru", "vsru", "rppu"], RECURRENT_SETTINGS),
    **dict.fromkeys(["rrn", "rtn"], RELATIONAL_SETTINGS),
    **dict.fromkeys(["radmm", "lhi", "hatmm"], MIXTURE_SETTINGS),
}


@pytest.fixture(scope="module")
def labeled_corpus(corpus, tmp_path_factory):
    """Return a copy of the tone corpus with a dev set, sessions, speakers and two domains."""
    root = tmp_path_factory.mktemp("labeled") / "corpus"
    shutil.copytree(corpus, root, ignore=shutil.ignore_patterns("out"))
    shutil.copytree(root / "test", root / "dev")
    for path in (root / "dev").glob("*.wav"):
        soundfile.write(path, 0.9 * soundfile.read(path)[0], 8000)
    # The domain names contain HTML and TeX markup, which the report must escape.
    labels_by_table = {"utt2session": "xy", "utt2spk": "pqrst", "utt2domain": ["<b>", "$b$"]}
    for split in ("train", "dev", "test"):
        ids = [line.split()[0] for line in (root / split / "text").read_text().splitlines()]
        for table, labels in labels_by_table.items():
            lines = (f"{id} {labels[index % len(labels)]}\n" for index, id in enumerate(ids))
            (root / split / table).write_text("".join(lines))
    return root


def run_recipe(corpus, output_directory, scorer_name, *settings, device="cpu"):
    """Run the corpus's recipe with a small scorer of the given name, and return the exit status."""
    flags = ["--out", output_directory, "--scorer", scorer_name, "--device", device]
    flags += [f"--set={setting}" for setting in (*SETTINGS_BY_SCORER[scorer_name], *settings)]
    return run_command("run", corpus / "recipe.toml", *flags)


@pytest.mark.parametrize("torch_device", ["cpu", CUDA_DEVICE])
@pytest.mark.parametrize("scorer_name", SETTINGS_BY_SCORER)
def test_scorer_trains_and_its_model_files_are_self_contained(
    labeled_corpus, tmp_path, capsys, scorer_name, torch_device
):
    run_directory = tmp_path / "out"
    assert run_recipe(labeled_corpus, run_directory, scorer_name, device=torch_device) == 0
    assert float(re.search(r"Test %WER ([\d.]+)", capsys.readouterr().out)[1]) < 10

    model_directory = tmp_path / "model"
    shutil.copytree(run_directory / "lang", model_directory / "lang")
    for file_name in ("model.safetensors", "graph.safetensors"):
        shutil.copy(run_directory / file_name, model_directory)
    recognizer = ft.Recognizer.load(model_directory, device="cpu")
    (hypothesis,) = recognizer.transcribe([labeled_corpus / "test" / "test0.wav"])
    assert f"test0 {hypothesis}\n" in (run_directory / "hyp.txt").read_text()

    report = (run_directory / "report.html").read_text()
    has_graphs = "Task-specific graph" in report and "Summary graph" in report
    assert has_graphs == (scorer_name == "rtn")
    has_expert_weights = 'class="curve"' in report and "<th><bdi>&lt;b&gt;</bdi></th>" in report
    scorer_class, _ = find_scorer(scorer_name, {})
    assert has_expert_weights == issubclass(scorer_class, ft.Mixture)


def test_conversation_uses_the_preceding_files_as_history(labeled_corpus, tmp_path):
    assert run_recipe(labeled_corpus, tmp_path, "rtn", "train.num_epochs=1") == 0
    recognizer = ft.Recognizer.load(tmp_path, device="cpu")
    diagnostics = ScorerDiagnostics()
    split = CorpusSplit.from_cuts(read_corpus(labeled_corpus / "test"))
    expected = recognizer.decoder.generate_lattices(recognizer.compute_scores(split, diagnostics))[
        4
    ].total_score()
    assert diagnostics.nodes["test4"] == ["test0", "test2", "test4"]
    paths = [labeled_corpus / "test" / f"test{index}.wav" for index in (0, 2, 4, 1)]
    assert_close(recognizer.lattices(paths, conversation=True)[2].total_score(), expected)
    assert abs(recognizer.lattices(paths)[2].total_score() - expected) > 1e-4
    assert run_command("transcribe", tmp_path, *paths, "--conversation") == 0


def test_experts_come_from_compatible_earlier_runs(corpus, trained, tmp_path, capsys):
    fine_tuned = tmp_path / "fine_tuned"
    flags = ["--out", fine_tuned, "--set", f"train.init={trained}", "--num-epochs", 1]
    assert run_command("run", corpus / "recipe.toml", *flags) == 0
    mixture_directory = tmp_path / "mixture"
    settings = [
        f"experts.runs=['{trained}', '{fine_tuned}']",
        "train.num_epochs=2",
        "objective.name=smbr",
    ]
    assert run_recipe(corpus, mixture_directory, "hatmm", *settings) == 0
    mixture_state, _ = storage.load_tensors(mixture_directory / "model.safetensors", "model")
    for index, directory in enumerate((trained, fine_tuned)):
        for name, value in ft.Recognizer.load(directory, device="cpu").scorer.state_dict().items():
            assert torch.equal(mixture_state[f"experts.{index}.{name}"], value)

    incompatible_runs = f"experts.runs=['{trained}', '{mixture_directory}']"
    assert run_recipe(corpus, tmp_path / "invalid", "lhi", incompatible_runs) == 1
    assert "all experts must have one scorer" in capsys.readouterr().err


def test_experts_are_speaker_groups_if_the_corpus_has_no_domains(corpus, tmp_path):
    assert run_recipe(corpus, tmp_path, "lhi", "train.num_epochs=1", "experts.count=3") == 0
    assert ft.Recognizer.load(tmp_path).scorer.legend == ["speakers 1", "speakers 2", "speakers 3"]


def test_missing_expert_field_is_reported(labeled_corpus, tmp_path, capsys):
    assert run_recipe(labeled_corpus, tmp_path, "lhi", "experts.field=accent") == 1
    assert "no training utterance has the field 'accent'" in capsys.readouterr().err


class ExperimentCase(NamedTuple):
    """The TOML of an experiment's runs, its flags for audio directories, and a row of its table."""

    config: str
    audio_flags: list[str]
    expected_row: str


TINY_SRU = 'scorer = { name = "sru", width = 16, depth = 1 }'
TINY_RTN = 'scorer = { name = "rtn", width = 16, depth = 1 }'
EXPERIMENT_CASES = {
    "noise": ExperimentCase(
        f"runs.sru.{TINY_SRU}\nruns.rtn.{TINY_RTN}", ["--noise"], "trained with shuffled"
    ),
    "domains": ExperimentCase(
        f"[runs]\nencoder.{TINY_SRU}\nseed = {{}}\nexpert = {{}}\nswitch = {{}}\n"
        'lhi.scorer.name = "lhi"',
        ["--noise", "--rooms"],
        "best expert for each domain",
    ),
    "relations": ExperimentCase(TINY_RTN, [], "summary graph"),
}


@pytest.mark.parametrize("name", EXPERIMENT_CASES)
def test_experiment_prints_its_results_table(labeled_corpus, tmp_path, name):
    case = EXPERIMENT_CASES[name]
    config_lines = [
        line for line in RECIPE.splitlines() if line.startswith(("device", "features", "augment"))
    ]
    config_lines += [
        "train.num_epochs = 1",
        "decode = { lm_scales = [1.0], word_penalties = [0.0] }",
        case.config,
    ]
    config_path = tmp_path / "experiment.toml"
    config_path.write_text("\n".join(config_lines))
    audio_directory = tmp_path / "audio"
    audio_directory.mkdir()
    for index, samples in enumerate(np.random.default_rng(0).normal(0, 0.1, (4, 900))):
        soundfile.write(audio_directory / f"{index}.wav", samples, 8000)
    flags = ["--corpus", labeled_corpus, "--out", tmp_path / "out", "--config", config_path]
    flags += [f"{flag}={audio_directory}" for flag in case.audio_flags]
    run_script = (ROOT / "egs" / name / "run.sh").read_text()
    driver_name = re.search(r"^run_experiment (\w+)", run_script, re.MULTILINE)[1]
    command = [sys.executable, ROOT / "local" / f"{driver_name}.py", *flags]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
    assert case.expected_row in process.stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("egs/*/conf/*.toml")), ids=str)
def test_every_scorer_in_a_recipe_configuration_can_be_built(path):
    recipe = tomllib.loads(path.read_text())
    for run_overrides in recipe.get("runs", {"": {}}).values():
        options = recipe.get("scorer", {}) | run_overrides.get("scorer", {})
        scorer_class, options = find_scorer(options.pop("name", "tdnn"), options)
        if not scorer_class.is_pretrained:
            with torch.device("meta"):
                assert scorer_class(40, 50, **options).subsampling


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "small", "quick"])
def test_librispeech_configuration_takes_training_steps(name, tmp_path):
    rng = np.random.default_rng(0)
    letters = list("abcdefghijklmnop")
    for split, utterance_count in (("train", 4), ("dev", 1)):
        (tmp_path / split).mkdir()
        for index in range(utterance_count):
            words = ["".join(rng.choice(letters, 4)) for _ in range(4)]
            (tmp_path / split / f"{split}{index}.txt").write_text(" ".join(words))
            samples = rng.normal(0, 0.1, 32000)
            soundfile.write(tmp_path / split / f"{split}{index}.wav", samples, 16000)
    # The model is the recipe's own. Only the settings that depend on the corpus's size differ.
    settings = ["data.max_duration=4", "data.num_workers=0", "lang.num_pieces=24"]
    flags = [f"--set={setting}" for setting in settings]
    flags += ["--train", tmp_path / "train", "--dev", tmp_path / "dev", "--test", tmp_path / "dev"]
    flags += ["--out", tmp_path / "out", "--num-epochs", 1, "--stop-stage", 3]
    assert run_command("run", ROOT / "egs" / "librispeech" / "conf" / f"{name}.toml", *flags) == 0
    log_text = (tmp_path / "out" / "log.txt").read_text()
    assert re.search(r"conformer: \d+ parameters", log_text)
    assert re.search(r"epoch 1/1: train loss \d+\.\d+, dev loss \d+\.\d+", log_text)
    assert "skip" not in log_text
    shutil.rmtree(tmp_path / "out")  # The checkpoints of `full` take about a gigabyte.
