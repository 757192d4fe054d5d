"""Finding a plug-in (a scorer or an objective) by name, and validating its options."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pydantic

from fsa_train.common.errors import InputError, make_unknown_name_error


def is_import_path(name: str) -> bool:
    """Return whether `name` is `FILE.py:NAME` or `module:NAME`, so that loading it runs code."""
    return ":" in name


def find_plugin(kind: str, name: str, built_in: Mapping[str, Any]) -> Any:
    """Return the class or function that `name` refers to.

    Args:
        kind: "scorer" or "objective".
        name: A key of `built_in`, an entry point in the group `fsa_train.{kind}s`, `FILE.py:NAME`
            or `module:NAME`.
        built_in: The plug-ins that this package provides, by name.

    Raises:
        InputError: The name is unknown, or importing its file or module fails.
    """
    if name in built_in:
        return built_in[name]
    if not is_import_path(name):
        entry_points = importlib.metadata.entry_points(group=f"fsa_train.{kind}s")
        if name not in entry_points.names:
            raise make_unknown_name_error(kind, name, [*built_in, *entry_points.names])
        return entry_points[name].load()
    source, _, attribute = name.rpartition(":")
    try:
        module = _import_file(source) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:  # The user's code may raise any exception.
        line_numbers = [
            frame.lineno
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename.endswith(source.lstrip("./"))
        ]
        location = f" (line {line_numbers[-1]})" if line_numbers else ""
        raise InputError(
            f"cannot load the {kind} {name}: {type(error).__name__}: {error}{location}. "
            f"Expected Python code that defines {attribute}"
        ) from error
    if not hasattr(module, attribute):
        public_names = [key for key in vars(module) if not key.startswith("_")]
        raise make_unknown_name_error(f"name in {source}", attribute, public_names)
    return getattr(module, attribute)


def _import_file(path: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"fsa_train_plugin_{Path(path).stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def get_options(plugin: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the options of a plug-in, which are its parameters that have defaults, by name.

    A class that takes `**options` also has the options of its base class.
    """
    parameters = inspect.signature(plugin).parameters.values()
    options = {
        parameter.name: parameter
        for parameter in parameters
        if parameter.default is not parameter.empty
    }
    forwards_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if forwards_keywords and isinstance(plugin, type) and plugin.__base__ not in (None, object):
        return get_options(plugin.__base__) | options
    return options


def validate_options(
    plugin: Callable[..., Any], values: Mapping[str, Any], error_prefix: str
) -> dict[str, Any]:
    """Return the `values` that are options of `plugin`, converted to their annotated types.

    Args:
        plugin: A class or a function.
        values: Option values by name. Names that `plugin` does not take are ignored.
        error_prefix: Precedes the name of the option in an error message, such as "scorer.".

    Raises:
        InputError: A value does not match the annotation of its option.
    """
    validated = {}
    for name, parameter in get_options(plugin).items():
        if name not in values:
            continue
        validated[name] = values[name]
        annotation = parameter.annotation
        if annotation is parameter.empty or isinstance(annotation, str):
            continue
        try:
            validated[name] = pydantic.TypeAdapter(annotation).validate_python(values[name])
        except pydantic.ValidationError as error:
            raise InputError(
                f"{error_prefix}{name} = {values[name]!r}: {error.errors()[0]['msg']}"
            ) from None
        except pydantic.PydanticUserError:
            pass  # pydantic cannot validate a type such as Tensor, which no recipe can set.
    return validated
