"""Explicit `state_dict` keys for module attributes whose names differ from the stored ones.

The keys of a `state_dict` are written to model and checkpoint files, so they must never change.
Optimiser states are stored by parameter index, so the order of the parameters must not change
either.
"""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn


def register_storage_keys(module: nn.Module, **keys_by_attribute: str) -> None:
    """Make `state_dict` write, and `load_state_dict` read, attributes under the given keys.

    The mapping also applies when `module` is nested in another module. `named_parameters` still
    uses the attribute names.

    Args:
        module: The module that has the attributes.
        **keys_by_attribute: The stored key of each submodule, parameter or buffer, by its
            attribute name.
    """
    attributes_by_key = {key: attribute for attribute, key in keys_by_attribute.items()}
    # Unlike closures, partial objects can be pickled with the module.
    module.register_state_dict_post_hook(functools.partial(_map_keys, keys_by_attribute))
    module.register_load_state_dict_pre_hook(functools.partial(_map_keys, attributes_by_key))


def _map_keys(
    new_names: Mapping[str, str],
    module: nn.Module,
    state_dict: dict[str, Any],
    prefix: str,
    *unused_hook_arguments: Any,
) -> None:
    """Rename, in place, the component that follows `prefix` in each key of `state_dict`."""
    # All of the module's entries are reinserted, which preserves their order.
    for key in [key for key in state_dict if key.startswith(prefix)]:
        name, dot, suffix = key.removeprefix(prefix).partition(".")
        state_dict[prefix + new_names.get(name, name) + dot + suffix] = state_dict.pop(key)
