"""The settings of a recipe, with their types and defaults, and how they are loaded.

A recipe is a TOML file. A dotted key, such as `train.num_epochs`, names a setting together with its
table. docs/settings.md describes every setting.
"""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import pydantic
import tomli_w
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fsa_train.common.errors import InputError, make_unknown_name_error
from fsa_train.common.files import read_text
from fsa_train.common.settings import AbsolutePath, Settings
from fsa_train.data.settings import AugmentSettings, FeatureSettings
from fsa_train.inference.settings import DecodeSettings
from fsa_train.train.settings import GmmSettings, TrainSettings

# In a recipe, these settings are paths relative to the recipe's directory.
_PATH_KEYS = (
    "data.train",
    "data.dev",
    "data.test",
    "lang.lexicon",
    "train.init",
    "decode.lm",
    "augment.noise",
    "augment.impulse_responses",
)


class DataSettings(Settings):
    """The `[data]` table: the corpora, and how they are divided into batches.

    Attributes:
        train: The training corpus.
        test: The test corpus.
        dev: The dev corpus. By default, it is held out from `train`.
        dev_share: The fraction of `train` that is held out in that case.
        max_duration: The maximum duration of audio in a training batch, in seconds.
        max_utterance: The maximum duration of a training utterance, in seconds.
        num_workers: The number of processes that validate audio, compute features and load batches.
    """

    train: AbsolutePath
    test: AbsolutePath
    dev: AbsolutePath | None = None
    dev_share: float = Field(0.1, gt=0, le=0.5)
    max_duration: PositiveFloat = 40.0
    max_utterance: PositiveFloat = 120.0
    num_workers: NonNegativeInt = 0


class LangSettings(Settings):
    """The `[lang]` table: the arguments of `Lang.build`. The scorer sets the default topology.

    Attributes:
        tying: How biphones are tied. With "tree", a monophone GMM is the `aligner`.
        word_position: The default is true if there are trees and a lexicon.
    """

    lexicon: AbsolutePath | None = None
    units: Literal["phones", "characters", "sentencepiece"] | None = None
    num_pieces: PositiveInt = 500
    g2p: bool = True
    spell_missing: bool = False
    keep_case: bool = False
    biphone_classes: PositiveInt | None = None
    tying: Literal["tree", "frequency"] = "tree"
    word_position: bool | None = None
    topology: Literal["ctc", "chain", "hmm"] | None = None
    silence_probability: float | None = Field(None, ge=0, lt=1)
    unit_order: PositiveInt = 2
    word_order: PositiveInt = 2


class ScorerSettings(Settings, extra="allow"):
    """The `[scorer]` table: the acoustic model. Keys other than `name` go to its constructor."""

    name: str = "tdnn"


class ExpertSettings(Settings):
    """The `[experts]` table: where the experts of a mixture come from.

    Attributes:
        runs: The directories of earlier runs, whose models become the experts. If it is empty,
            the experts are trained as the other settings specify.
        field: The corpus field that has one value for each expert.
        count: The number of speaker groups that get an expert, if the corpus has no domains.
        seed_epochs: The epochs of the seed model, which initializes every expert. The default is
            that of the first phase.
        num_epochs: The epochs of each expert. The default is half of `seed_epochs`.
        learning_rate: The peak learning rate of the seed model.
        share: The fraction of the training utterances that the gating network is trained on.
    """

    runs: list[AbsolutePath] = Field(default_factory=list)
    field: str = "domain"
    count: PositiveInt = 4
    seed_epochs: PositiveInt | None = None
    num_epochs: PositiveInt | None = None
    learning_rate: PositiveFloat = 0.003
    share: float = Field(0.25, gt=0, le=1)


class ObjectiveSettings(Settings, extra="allow"):
    """The `[objective]` table: the objective of the last phase of training.

    `name` is one objective, or a table of objectives and their weights. The other keys are the
    objectives' options.
    """

    name: str | dict[str, float] = "mmi"


class PhaseSettings(Settings):
    """A `[[pretrain]]` table: a phase of training that precedes the last one."""

    objective: str | dict[str, float]
    num_epochs: PositiveInt
    learning_rate: PositiveFloat | None = None
    options: dict[str, Any] = Field(default_factory=dict)


class Config(Settings):
    """All the settings of a run."""

    seed: int = Field(0, ge=0, lt=2**31)
    device: str = "auto"
    engine: str = "native"
    data: DataSettings
    features: FeatureSettings = FeatureSettings()
    augment: AugmentSettings = AugmentSettings()
    lang: LangSettings = LangSettings()
    scorer: ScorerSettings = ScorerSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    pretrain: list[PhaseSettings] | None = None
    train: TrainSettings = TrainSettings()
    gmm: GmmSettings = GmmSettings()
    experts: ExpertSettings = ExpertSettings()
    decode: DecodeSettings = DecodeSettings()

    def to_toml(self) -> str:
        """Return the settings as the text of a recipe, without those that are None."""
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))


def load_config(recipe_path: Path | None, overrides: Mapping[str, Any]) -> Config:
    """Read a recipe, apply overrides to it, and validate the result.

    Args:
        recipe_path: The TOML file, or None to start from the defaults.
        overrides: Values by dotted key, which take precedence over the recipe. An override that
            selects another scorer or objective also discards the recipe's options for it.

    Raises:
        InputError: With one line for each setting that is unknown, invalid or missing.
    """
    recipe_settings = _read_recipe(recipe_path) if recipe_path else {}
    for table_name, table_class in (("scorer", ScorerSettings), ("objective", ObjectiveSettings)):
        name_key = f"{table_name}.name"
        name_in_recipe = recipe_settings.get(name_key, table_class().name)
        if overrides.get(name_key, name_in_recipe) != name_in_recipe:
            recipe_settings = {
                key: value
                for key, value in recipe_settings.items()
                if not key.startswith(f"{table_name}.")
            }
    tables: dict[str, Any] = {"data": {}}
    for key, value in {**recipe_settings, **overrides}.items():
        table_name, _, name = key.partition(".")
        if name and isinstance(tables.setdefault(table_name, {}), dict):
            tables[table_name][name] = value
        else:
            tables[table_name] = value
    try:
        return Config.model_validate(tables)
    except pydantic.ValidationError as validation_error:
        recipe_keys = recipe_settings.keys() - overrides.keys()
        messages = [
            _describe_error(error, recipe_path, recipe_keys) for error in validation_error.errors()
        ]
        raise InputError("\n".join(messages)) from None


def parse_override(assignment: str) -> tuple[str, Any]:
    """Split `KEY=VALUE` into its key and its value, which is parsed as TOML or else is a string."""
    key, separator, value = assignment.partition("=")
    if not separator:
        raise InputError(f"--set takes KEY=VALUE, not {assignment!r}")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def flatten_tables(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Convert one level of tables to dotted keys, so that `{"a": {"b": 1}}` gives `{"a.b": 1}`."""
    settings: dict[str, Any] = {}
    for name, entry in tables.items():
        if isinstance(entry, dict):
            settings |= {f"{name}.{key}": value for key, value in entry.items()}
        else:
            settings[name] = entry
    return settings


def _read_recipe(path: Path) -> dict[str, Any]:
    """Return the recipe's settings by dotted key, with paths resolved against its directory."""
    try:
        settings = flatten_tables(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid TOML: {error.msg}") from None
    for key in _PATH_KEYS:
        if isinstance(settings.get(key), str):
            settings[key] = path.parent / Path(settings[key]).expanduser()
    if isinstance(runs := settings.get("experts.runs"), list):
        settings["experts.runs"] = [path.parent / Path(str(run)).expanduser() for run in runs]
    return settings


def _describe_error(error: Any, recipe_path: Path | None, recipe_keys: set[str]) -> str:
    """Return the message for one of pydantic's errors.

    It starts with `recipe_path` if the setting is among `recipe_keys`, the keys whose values come
    from the recipe and not from an override.
    """
    location = error["loc"]
    is_unknown_key = error["type"] == "extra_forbidden"
    if location[0] == "pretrain" and len(location) > 2:
        _, phase_index, name, *_ = location
        if is_unknown_key:
            known_names = PhaseSettings.model_fields
            return f"pretrain: {make_unknown_name_error('setting', name, known_names)}"
        return f"pretrain {phase_index + 1}: {name}: {error['msg']}"

    key = ".".join(map(str, location[:2]))
    if error["type"] == "missing":
        return f"{key} is required: pass --{location[-1]}, or set it in the recipe"
    is_in_recipe = any(f"{recipe_key}.".startswith(f"{key}.") for recipe_key in recipe_keys)
    prefix = f"{recipe_path}: " if is_in_recipe else ""
    known_keys = Config.list_known_keys()
    if error["type"] == "model_type":
        example = next(known_key for known_key in known_keys if known_key.startswith(f"{key}."))
        return f"{prefix}{key} is a table; set a key in it, such as {example}"
    if not is_unknown_key:
        return f"{prefix}{key} = {error['input']!r}: {error['msg']}"
    # A valid name in the wrong table is a more likely mistake than a misspelled name.
    name = location[-1].lower().replace("-", "_")
    if matches := [known_key for known_key in known_keys if known_key.endswith(f".{name}")]:
        return f"{prefix}unknown setting {key!r}: did you mean {matches[0]!r}?"
    return f"{prefix}{make_unknown_name_error('setting', key, known_keys)}"
