"""Lookup of scorer classes by name. The package's `__init__.py` registers the built-in ones."""

from collections.abc import Mapping
from typing import Any

from fsa_train.common import plugins
from fsa_train.common.errors import InputError, make_unknown_name_error
from fsa_train.scorers.interface import Scorer

SCORERS: dict[str, type[Scorer]] = {}

_SERIALIZABLE_TYPES = (bool, int, float, str, list, tuple, dict)


def register_scorers(*scorer_classes: type[Scorer]) -> None:
    """Add each class to `SCORERS` under its class name in lower case."""
    for scorer_class in scorer_classes:
        SCORERS[scorer_class.__name__.lower()] = scorer_class


def find_scorer(name: str, options: Mapping[str, Any]) -> tuple[type[Scorer], dict[str, Any]]:
    """Look up a scorer class, and validate its options against its constructor's signature.

    Args:
        name: A built-in scorer, an entry point in the group `fsa_train.scorers`, `FILE.py:NAME`
            or `module:NAME`.
        options: Keyword arguments for the constructor.

    Returns:
        The class, and its options with the defaults filled in. A value that a configuration file
        cannot hold is omitted, so that the constructor uses its default.

    Raises:
        InputError: If `name` does not refer to a subclass of `Scorer`, or if an option is unknown
            or has the wrong type.
    """
    scorer_class = plugins.find_plugin("scorer", name, SCORERS)
    if not (isinstance(scorer_class, type) and issubclass(scorer_class, Scorer)):
        raise InputError(f"the scorer {name} must be a subclass of fsa_train.Scorer")
    parameters = plugins.get_options(scorer_class)
    for key in options:
        if key not in parameters:
            known_settings = [f"scorer.{known_key}" for known_key in parameters]
            raise make_unknown_name_error("setting", f"scorer.{key}", known_settings)
    resolved_options = {key: parameter.default for key, parameter in parameters.items()}
    resolved_options |= plugins.validate_options(scorer_class, options, "scorer.")
    return scorer_class, {
        key: value
        for key, value in resolved_options.items()
        if isinstance(value, _SERIALIZABLE_TYPES)
    }
