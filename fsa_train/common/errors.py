"""The exception for invalid input, and helpers that format its messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """An argument, a setting or an input file is invalid. The message names the cause."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> InputError:
    """Return the error for an unknown name, which suggests the closest match or lists them all.

    Args:
        kind: What the name should refer to, such as "scorer".
        name: The name that was given.
        known_names: The valid names.
    """
    known_names = sorted(known_names)
    close_matches = difflib.get_close_matches(name.lower(), known_names, n=1)
    if close_matches:
        return InputError(f"unknown {kind} {name!r}: did you mean {close_matches[0]!r}?")
    return InputError(f"unknown {kind} {name!r} (known: {', '.join(known_names) or 'none'})")


def format_name_list(names: Iterable[str], limit: int = 10) -> str:
    """Return the first `limit` names, separated by commas, and the number of those omitted."""
    names = list(names)
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix
