"""Tests of loading, overriding and validating the settings of a recipe."""

import re
import tomllib
from pathlib import Path

import pytest
import tomli_w

import fsa_train as ft
from fsa_train.recipe.config import Config, load_config, parse_override
from fsa_train.recipe.stages import resolve_config

ROOT = Path(__file__).parents[2]
CORPUS_SETTINGS = {"data.train": "a", "data.test": "b"}


def load_recipe_text(tmp_path, text, *assignments):
    """Return the resolved settings of the recipe `text`, with `assignments` as for `--set`."""
    (tmp_path / "recipe.toml").write_bytes(text.encode())
    overrides = CORPUS_SETTINGS | dict(map(parse_override, assignments))
    return resolve_config(load_config(tmp_path / "recipe.toml", overrides))


def test_overrides_take_precedence_and_paths_are_relative_to_the_recipe(tmp_path):
    text = '\ufeffseed = 3\r\n[data]\r\ndev = "d"\r\n[train]\r\nnum_epochs = 2\r\n'
    text += "[scorer]\r\nwidth = 8\r\n"
    config = load_recipe_text(
        tmp_path, text, "train.num_epochs=5", "lang.topology=hmm", "objective.name={mmi=1, ml=0.1}"
    )
    assert config.seed == 3
    assert config.train.num_epochs == 5
    assert config.lang.topology == "hmm"
    assert config.data.dev == tmp_path / "d"
    assert config.data.train == Path("a").resolve()  # An override is not relative to the recipe.
    assert config.scorer.width == 8
    assert config.scorer.subsampling == 3  # The scorer's default is filled in.
    assert config.objective.name == {"mmi": 1, "ml": 0.1}
    assert load_recipe_text(tmp_path, config.to_toml()).to_toml() == config.to_toml()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[train]\nlerning_rate = 1",
            "recipe.toml: unknown setting 'train.lerning_rate': did you mean 'train.learning_rate'",
        ),
        ("num-epochs = 1", "did you mean 'train.num_epochs'"),
        ("[data]\nlexicon = 'x'", "did you mean 'lang.lexicon'"),
        ("[trian]\nnum_epochs = 1", "unknown setting 'trian': did you mean 'train'"),
        ("[scorer]\nwidht = 1", "did you mean 'scorer.width'"),
        ("[scorer]\nwidth = 'wide'", "scorer.width = 'wide': Input should be a valid integer"),
        ("[scorer]\nname = 'tdn'", "did you mean 'tdnn'"),
        ("[objective]\nboost = 1", "unknown objective option 'boost'"),
        ("objective = 'ml'", "objective is a table; .*objective.name"),
        ("[train]\nnum_epochs = -1", "train.num_epochs = -1: .*greater than or equal to 0"),
        ("[lang]\ntopology = 'rnnt'", "'ctc', 'chain' or 'hmm'"),
        ("device = 'cuda:99'", "no device 'cuda:99'"),
        ("\nseed = ", "recipe.toml:2: not valid TOML"),
    ],
)
def test_error_message_names_the_invalid_setting(tmp_path, text, message):
    with pytest.raises(ft.InputError, match=message):
        load_recipe_text(tmp_path, text)


def test_error_for_a_missing_corpus_names_its_option():
    with pytest.raises(ft.InputError, match=r"data\.test is required: pass --test"):
        load_config(None, {"data.train": "a"})


@pytest.mark.parametrize("path", sorted(ROOT.glob("egs/*/conf/*.toml")), ids=lambda path: path.name)
def test_example_recipes_load(path, tmp_path):
    settings = tomllib.loads(path.read_text())
    settings.pop("runs", None)  # Only the experiment scripts read this table.
    assert load_recipe_text(tmp_path, tomli_w.dumps(settings)).train.learning_rate > 0


def test_manual_lists_every_setting():
    manual = (ROOT / "docs" / "settings.md").read_text()
    documented_keys = set(re.findall(r"^\| `([\w.]+)`", manual, re.MULTILINE))
    table_names = {key.partition(".")[0] for key in Config.list_known_keys() if "." in key}
    assert set(Config.list_known_keys()) - table_names <= documented_keys
