"""The defaults of earlier releases, which keep a change of default from affecting existing runs.

Version 1 is the first format of the run directory. A setting's baseline is the value that it has in
a stored run that does not mention it.
"""

from collections.abc import Container, Mapping
from typing import Any

from fsa_train.recipe.config import Config, flatten_tables

# The value in version 1 of each setting whose default has changed since, and of each new setting
# whose default differs from version 1's behaviour. Values are written as in TOML, or as None.
VERSION_1_DEFAULTS: dict[str, Any] = {
    "lang.spell_missing": False,
    "lang.g2p": False,
    "lang.tying": "frequency",
    "decode.unknown_cost": None,
    "decode.open_vocabulary": False,
    "decode.method": "best-path",
    "decode.adaptation": "off",
    "objective.name": "mmi",
    "train.keep_best": False,
}
# Each key's default changed in the release that added the setting that it is mapped to.
_CHANGED_WITH = {"decode.method": "decode.adaptation"}
# The defaults of the objectives' lattice options, before the release that added "train.keep_best".
_EARLIER_LATTICE_OPTIONS = {"acoustic_scale": 0.5, "store_lattices": False}


def get_settings(config: Config) -> dict[str, Any]:
    """Return every setting by its dotted key, with values of JSON's types."""
    return flatten_tables(config.model_dump(mode="json"))


def get_baseline_settings() -> dict[str, Any]:
    """Return the baseline value of every setting, by its dotted key."""
    defaults = Config.model_validate({"data": {"train": "/", "test": "/"}})
    return get_settings(defaults) | VERSION_1_DEFAULTS


def select_settings(settings: Mapping[str, Any], *prefixes: str) -> dict[str, Any]:
    """Select the settings that go into the input hash of a stage.

    Args:
        settings: The result of `get_settings`.
        *prefixes: The prefixes of the dotted keys that the stage depends on.

    Returns:
        The matching settings, except those that have their baseline value. Omitting those keeps
        the stored hashes valid when a release adds a setting.
    """
    baseline = get_baseline_settings()
    return {
        key: value
        for key, value in settings.items()
        if key.startswith(prefixes) and value != baseline.get(key)
    }


def get_default_lattice_options(known_keys: Container[str]) -> dict[str, Any]:
    """Return the lattice options whose defaults differed when only `known_keys` existed."""
    return {} if "train.keep_best" in known_keys else dict(_EARLIER_LATTICE_OPTIONS)


def apply_version_1_defaults(config: Config, known_keys: Container[str] = ()) -> Config:
    """Give version 1's default to each setting that the user did not give.

    Args:
        config: The user's settings.
        known_keys: The settings that existed when a run of a later version was trained. Their
            defaults had already changed, and are kept.
    """
    for key, value in VERSION_1_DEFAULTS.items():
        table_name, _, name = key.rpartition(".")
        table = getattr(config, table_name) if table_name else config
        if name not in table.model_fields_set and _CHANGED_WITH.get(key, key) not in known_keys:
            table = table.model_copy(update={name: value})
            config = config.model_copy(update={table_name: table}) if table_name else table
    return config
