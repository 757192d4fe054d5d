"""Tests of the settings that a run with no recipe chooses."""

import json
import tomllib

import pytest
from tone_corpus import run_command

from fsa_train.recipe import automatic
from fsa_train.recipe.automatic import CorpusSummary, choose_settings, find_automatic_settings
from fsa_train.recipe.config import load_config
from fsa_train.recipe.stages import resolve_config


@pytest.mark.parametrize("has_gpu", [False, True])
@pytest.mark.parametrize("has_lexicon", [False, True])
@pytest.mark.parametrize("unit_count", [30, 5000])
def test_choices_are_valid_and_the_model_grows_with_the_corpus(has_gpu, has_lexicon, unit_count):
    configs = []
    for hours in (0.01, 1, 5, 100, 10000):
        choices = choose_settings(CorpusSummary(hours, 8, 16000, unit_count, has_lexicon), has_gpu)
        configs.append(
            resolve_config(load_config(None, choices | {"data.train": "a", "data.test": "b"}))
        )
    widths = [config.scorer.width for config in configs]
    epoch_counts = [config.train.num_epochs for config in configs]
    assert widths == sorted(widths)
    assert epoch_counts == sorted(epoch_counts, reverse=True)
    assert widths[0] < widths[-1]
    assert epoch_counts[0] > epoch_counts[-1]
    assert configs[0].lang.biphone_classes is None
    assert bool(configs[2].lang.biphone_classes) == (unit_count == 30)


def find_choices(corpus, settings):
    overrides = {"data.train": corpus / "train", "data.test": corpus / "test"} | settings
    return find_automatic_settings(load_config(None, overrides), overrides, None)


def test_short_telephone_utterances_determine_the_features(corpus):
    choices = find_choices(corpus, {})
    assert (choices["features.sampling_rate"], choices["features.normalization"]) == (8000, "level")


@pytest.mark.parametrize(
    ("settings", "excluded_key"),
    [
        ({"scorer.name": "gmm"}, "train.optimizer"),
        ({"scorer.dilations": [1]}, "scorer.name"),
        ({"lang.units": "sentencepiece"}, "lang.topology"),
        ({"objective.name": "ml"}, "lang.topology"),
        ({"features.sampling_rate": 16000}, "features.num_bins"),
        ({"train.optimizer": "sgd"}, "train.learning_rate"),
    ],
)
def test_a_given_setting_excludes_the_choices_that_depend_on_it(corpus, settings, excluded_key):
    assert excluded_key in find_choices(corpus, {})
    assert excluded_key not in find_choices(corpus, settings)


@pytest.mark.slow
def test_run_with_no_recipe_learns_and_keeps_its_choices(corpus, tmp_path, monkeypatch, capsys):
    def run_without_recipe(name, *options):
        corpora = ["--train", corpus / "train", "--test", corpus / "test", "--device", "cpu"]
        assert run_command("run", *corpora, "--out", tmp_path / name, *options) == 0
        return tomllib.loads((tmp_path / name / "config.toml").read_text())

    options = ["--lexicon", corpus / "lexicon", "--num-epochs", 8]
    settings = run_without_recipe("first", *options)
    assert (settings["scorer"]["name"], settings["train"]["num_epochs"]) == ("conformer", 8)
    assert "Test %WER 0.00%" in capsys.readouterr().out
    log_text = (tmp_path / "first" / "log.txt").read_text()
    assert 'train.optimizer = "muon"' in log_text
    assert "train.num_epochs" not in log_text

    monkeypatch.setattr(automatic, "choose_settings", None)
    assert run_without_recipe("first", *options) == settings
    initial_run = f"train.init={json.dumps(str(tmp_path / 'first'))}"
    new_settings = run_without_recipe("second", "--set", initial_run, "--num-epochs", 1)
    assert new_settings["scorer"] == settings["scorer"]
    assert new_settings["train"]["learning_rate"] < settings["train"]["learning_rate"]
