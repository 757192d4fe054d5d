"""Tests that a changed input never leaves a stale result, and an unchanged run never retrains."""

import hashlib
import json
import re
import shutil
import tomllib
from pathlib import Path

import pydantic
import pytest
from tone_corpus import run_command

from fsa_train.common.output_directory import RECORD_FILE
from fsa_train.corpus.audio_cache import clear_cache
from fsa_train.objectives.loss import SequenceLoss
from fsa_train.recipe import defaults
from fsa_train.recipe.config import flatten_tables, load_config
from fsa_train.recipe.dependencies import find_commands, hash_commands
from fsa_train.recipe.preparation import get_feature_store

pytestmark = pytest.mark.slow

STORED_RUN = Path(__file__).parents[1] / "stored" / "1" / "interrupted" / "gmm"


class SmallRun:
    """A GMM run on the first utterances of the tone corpus.

    As in the recipes of egs/, the corpus is inside the run's directory, in `corpus/`.
    """

    def __init__(self, corpus, directory):
        self.directory = directory
        self.corpus = shutil.copytree(
            corpus, directory / "corpus", ignore=shutil.ignore_patterns("out", "gmm")
        )
        for split, utterance_count in (("train", 7), ("test", 3)):
            for name in ("text", "wav.scp"):
                path = self.corpus / split / name
                lines = path.read_text().splitlines(keepends=True)
                path.write_text("".join(lines[:utterance_count]))
        self.recipe = self.corpus / "recipe.toml"
        text = re.sub(
            r"scorer = .*", 'scorer = { name = "gmm", gaussians = 1 }', self.recipe.read_text()
        )
        # With version 1's values, a test can turn the run into one of that version.
        text = text.replace("lang = {", 'lang = { g2p = false, tying = "frequency",')
        text = text.replace("train = { num", "train = { keep_best = false, num")
        self.recipe.write_text(text.replace("epochs = 8", "epochs = 2") + 'objective.name = "ml"')

    def run_stages(self, *options):
        """Return the numbers of the stages that did any work, or None after an error."""
        (self.directory / "log.txt").unlink(missing_ok=True)
        if run_command("run", self.recipe, "--out", self.directory, *options) != 0:
            return None
        stage_pattern = r"stage (\d).*\n(?!.*(?:outputs are up to date|training is skipped))"
        return "".join(re.findall(stage_pattern, self.read_text("log.txt")))

    def read_text(self, name):
        """Return the contents of a file in the run's directory."""
        return (self.directory / name).read_text()


@pytest.fixture
def run(corpus, tmp_path):
    """A SmallRun that has completed all five stages."""
    small_run = SmallRun(corpus, tmp_path / "out")
    assert small_run.run_stages() == "12345"
    return small_run


def test_stage_before_the_first_is_repeated_if_its_inputs_changed(run, tmp_path):
    other_corpus = shutil.copytree(run.corpus / "test", tmp_path / "other")
    (other_corpus / "text").write_text("test0 low\ntest1 low\ntest2 low\n")
    assert run.run_stages("--stage", 5, "--test", other_corpus) == "15"
    assert run.read_text("ref.txt") == (other_corpus / "text").read_text()
    (tmp_path / "text").write_text("mid\n")
    assert run_command("lm", tmp_path / "text", "--out", tmp_path / "lm.arpa") == 0
    shutil.copy(other_corpus / "text", run.corpus / "test")
    assert run.run_stages("--stage", 5, "--lm", tmp_path / "lm.arpa") == "145"
    assert not {"low", "high"} & set(run.read_text("hyp.txt").split())
    (run.corpus / "test" / "text").write_text("test0 mid\ntest1 mid\ntest2 mid\n")
    assert run.run_stages("--stage", 5, "--lm", tmp_path / "lm.arpa") == "15"
    # A dev corpus would return the held-out utterances to the training set, and so change it.
    assert run.run_stages("--stage", 5, "--dev", other_corpus) is None


def test_stale_results_of_later_stages_are_removed(run, capsys):
    (run.directory / "features" / "test" / "notes").write_text("user data")
    (run.corpus / "test" / "text").write_text("test0 low\ntest1 low\ntest2 low\n")
    assert run.run_stages("--stop-stage", 1) == "1"
    assert not list(run.directory.glob("*-test.txt"))
    assert (run.directory / "model.safetensors").exists()
    assert run.read_text("features/test/notes") == "user data"
    assert run.run_stages("--stop-stage", 3, "--set", "decode.word_penalties=[1.0]") == ""
    assert not (run.directory / "model.safetensors").exists()
    assert run.run_stages("--stage", 5) is None
    assert "run from --stage 4" in capsys.readouterr().err


def test_model_without_checkpoints_is_kept(run):
    shutil.rmtree(run.directory / "checkpoints")
    assert run.run_stages("--stage", 5) == ""
    assert run.run_stages("--stop-stage", 2, "--set", "train.average=1") == ""
    assert run.run_stages("--stage", 4, "--set", "train.average=1") is None
    assert (run.directory / "model.safetensors").exists()
    assert run.run_stages() == "345"


def test_edited_files_are_kept(run, capsys):
    (run.directory / "report.html").write_text("annotated")
    config_path = run.directory / "config.toml"
    edited_config = config_path.read_text() + "# my comment\n"
    config_path.write_text(edited_config)
    assert run.run_stages() == ""
    assert run.run_stages("--set", "train.average=1") is None
    assert "config.toml (modified" in capsys.readouterr().err
    assert config_path.read_text() == edited_config
    config_path.write_text(edited_config.replace("num_epochs = 2", "num_epochs = 3"))
    assert run_command("run", config_path, "--out", run.directory) == 1
    assert "train.num_epochs was 2" in capsys.readouterr().err
    config_path.unlink()
    assert run.run_stages("--set", "train.average=1") is None
    assert "report.html (modified" in capsys.readouterr().err
    assert "stage" not in run.read_text("log.txt")
    assert run.read_text("report.html") == "annotated"


def test_lang_of_a_trained_run_is_never_rebuilt(run, capsys):
    (run.directory / "lang" / "lang.safetensors").unlink()
    assert run.run_stages() is None
    assert "the run's weights depend on it" in capsys.readouterr().err


def test_changed_initial_model_is_rejected(run, tmp_path, capsys):
    arguments = (
        "run",
        run.recipe,
        "--out",
        tmp_path / "next",
        "--set",
        f"train.init={run.directory}",
    )
    assert run_command(*arguments, "--stop-stage", 3) == 0
    assert run.run_stages("--set", "train.average=1", "--set", "decode.lm_scales=[3.0]") == "45"
    assert run_command(*arguments, "--stage", 4) == 1
    assert "the initial model has changed" in capsys.readouterr().err


def test_change_in_the_audio_of_a_command_is_detected(run, tmp_path):
    audio_path = Path(shutil.copy(run.corpus / "test" / "test0.wav", tmp_path / "audio.wav"))
    (tmp_path / "read.sh").write_text(f"echo >> {tmp_path}/calls; cat {audio_path}\n")
    (run.corpus / "test" / "wav.scp").write_text(f"u sh {tmp_path}/read.sh |\n")
    (run.corpus / "test" / "text").write_text("u low\n")
    assert run.run_stages() == "15"
    assert len((tmp_path / "calls").read_text()) == 1
    assert run.run_stages() == "1"
    original_ctm = run.read_text("hyp.ctm")
    shutil.copy(run.corpus / "test" / "test1.wav", audio_path)
    assert run.run_stages("--stage", 5) == "15"
    assert run.read_text("hyp.ctm") != original_ctm

    # Like sox with dither, this command never writes the same samples twice.
    (tmp_path / "read.sh").write_text(f"head -c -16 {audio_path}; head -c 16 /dev/urandom\n")
    clear_cache()
    commands = find_commands(get_feature_store(run.directory, "test").read_split())
    previous_hashes = hash_commands(commands, {})
    clear_cache()
    assert hash_commands(commands, previous_hashes) == previous_hashes
    clear_cache()
    (tmp_path / "read.sh").write_text(f"head -c -32 {audio_path}; head -c 32 /dev/urandom\n")
    assert hash_commands(commands, previous_hashes) != previous_hashes


@pytest.mark.parametrize("is_version_1", [True, False])
def test_changed_default_does_not_affect_an_earlier_run(run, monkeypatch, is_version_1):
    assert run.run_stages("--set", "lang.unit_order=3") is None
    stored_settings = json.loads(run.read_text("stamps/settings"))
    del stored_settings["lang.unit_order"]
    (run.directory / "stamps" / "settings").write_text(json.dumps(stored_settings))
    monkeypatch.setitem(defaults.VERSION_1_DEFAULTS, "lang.unit_order", 3)
    (run.directory / "stamps" / "keys").unlink(missing_ok=True)
    if is_version_1:
        (run.directory / "stamps" / "defaults").unlink()
    for _ in range(2):
        assert "3" not in run.run_stages()
        assert "unit_order = 3" in run.read_text("config.toml")


def test_earlier_run_resumes_with_its_lattice_options(run, monkeypatch):
    lattice_options = []

    def make_loss(*arguments, **options):
        loss = SequenceLoss(*arguments, **options)
        lattice_options.append(loss.lattice_options)
        return loss

    monkeypatch.setattr("fsa_train.recipe.phases.SequenceLoss", make_loss)
    for is_version_1 in (False, True):
        (run.directory / "checkpoints" / "epoch-2.safetensors").unlink()
        (run.directory / "checkpoints" / "latest.safetensors").unlink()
        if is_version_1:
            (run.directory / "stamps" / "defaults").unlink()
        assert "3" in run.run_stages("--stop-stage", 3)
    assert [options.acoustic_scale for options in lattice_options] == [1, 0.5]


def test_new_setting_changes_no_input_hash(corpus):
    settings = defaults.get_settings(load_config(corpus / "recipe.toml", {}))
    hashed_settings = defaults.select_settings(settings, "features.")
    del settings["features.extractor"]
    assert defaults.select_settings(settings, "features.") == hashed_settings
    assert hashed_settings["features.num_bins"] == 16


def write_version_1_hashes(run_directory):
    """Replace a finished run's input hashes with those that version 1 would have stored.

    This follows version 1's code, which hashed the string forms of its pydantic tables. It shares
    no code with fsa_train.recipe.version_1.
    """

    def hash_values(*values):
        return hashlib.sha256(json.dumps(values, default=str, sort_keys=True).encode()).hexdigest()

    def make_table(name, values):
        fields = {key: (object, value) for key, value in values.items()}
        return pydantic.create_model(name, **fields)()

    tables = tomllib.loads((run_directory / "config.toml").read_text())
    feature_table = make_table("FeatureSettings", tables["features"])
    store_digests = {}
    for split in ("train", "dev", "test"):
        store_directory = run_directory / "features" / split
        lines = (store_directory / "cuts.jsonl").read_text().splitlines()
        paths = sorted(json.loads(line)["recording"]["sources"][0]["source"] for line in lines)
        audio_hashes = [hashlib.sha256(Path(path).read_bytes()).hexdigest() for path in paths]
        text = "".join([repr(([1.0], feature_table, "features")), *lines, *audio_hashes])
        store_digests[split] = hashlib.sha256(text.encode()).hexdigest()
        (store_directory / "digest").write_text(store_digests[split])

    decode_defaults = dict.fromkeys(["lm", "lm_scales", "word_penalties", "unknown_cost"])
    decode_table = make_table("DecodeSettings", decode_defaults | tables.pop("decode"))
    settings = flatten_tables(tables) | {"train.init": None}
    settings |= dict.fromkeys(["lang.units", "lang.biphone_classes", "lang.silence_probability"])
    settings |= dict.fromkeys(["experts.seed_epochs", "experts.num_epochs"])
    for key in ("device", "engine", "data.test", "data.num_workers", "data.max_utterance"):
        del settings[key]
    del settings["train.checkpoint_seconds"]
    average = settings.pop("train.average")

    cache_directory = run_directory / "stamps"
    hashes = {"lang": "any", "sources": (cache_directory / "sources").read_text()}
    hashes["model"] = hash_values(
        [*hashes.values(), settings, average, decode_table, "native", store_digests["dev"], None]
    )
    hashes["train"] = store_digests["train"]
    hashes["test"] = hash_values([hashes["model"], store_digests["test"], "native"])
    shutil.rmtree(cache_directory)
    cache_directory.mkdir()
    for key, input_hash in hashes.items():
        (cache_directory / key).write_text(input_hash)


def test_finished_version_1_run_keeps_its_results(corpus, tmp_path):
    run = SmallRun(corpus, shutil.copytree(STORED_RUN, tmp_path / "out"))
    config_text = run.read_text("config.toml").replace("CORPUS", str(run.corpus))
    for path in (run.recipe, run.directory / "config.toml"):
        path.write_text(config_text)
    # The stored run was interrupted after two of its three epochs. This makes it a finished one.
    checkpoints = run.directory / "checkpoints"
    (checkpoints / "epoch-2.safetensors").rename(checkpoints / "epoch-3.safetensors")
    assert run.run_stages() == "145"
    (run.directory / RECORD_FILE).unlink()
    (run.directory / "config.toml").write_text(config_text)
    write_version_1_hashes(run.directory)
    assert run.run_stages("--stage", 5) == "1"
    assert run.run_stages() == ""
    (run.corpus / "test" / "text").write_text("test0 low\ntest1 low\ntest2 low\n")
    assert run.run_stages() == "15"
    text_path = run.corpus / "train" / "text"
    text_path.write_text(text_path.read_text().replace("low", "mid"))
    assert run.run_stages() is None
