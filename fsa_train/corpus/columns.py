"""Corpus tables and the names of their columns.

A column's role is what the reader uses it for: "path", "text", "speaker" or "id".
"""

from collections.abc import Sequence
from typing import NamedTuple

from fsa_train.common.errors import InputError, format_name_list

_STANDARD_NAMES = {
    "path": ("path", "audio"),
    "text": ("text", "sentence", "transcript"),
    "speaker": ("speaker", "speaker_id", "client_id"),
    "id": ("id",),
}
# The names of NeMo, WeNet, SpeechBrain and Hugging Face, in order of precedence.
_TOOLKIT_NAMES = {
    "path": (
        "audio_filepath",
        "audio_filename",
        "wav",
        "wav_path",
        "audio_path",
        "file_name",
        "audio_file_name",
    ),
    "text": ("transcription", "txt", "wrd", "words", "text_filepath", "normalized_text"),
    "speaker": ("spk_id", "spk"),
    "id": ("key",),
}
PATH_NAMES = (*_STANDARD_NAMES["path"], *_TOOLKIT_NAMES["path"])
KNOWN_NAMES = frozenset().union(*_STANDARD_NAMES.values(), *_TOOLKIT_NAMES.values())


class Row(NamedTuple):
    """One row of a table.

    Attributes:
        location: The file and line or record, for error messages.
        cells: The values by normalized column name.
    """

    location: str
    cells: dict[str, str]


class Table(NamedTuple):
    """A parsed CSV, TSV or JSON table.

    Attributes:
        columns: The normalized column name for each role that the table has.
        rows: The rows that are well formed.
    """

    columns: dict[str, str]
    rows: list[Row]


def normalize_name(name: str) -> str:
    """Return a column name in lower case, without surrounding spaces and quotes."""
    return name.strip(' \t"').lower()


def assign_columns(header: Sequence[str], transcribed: bool, location: str) -> dict[str, str]:
    """Return the normalized name of the column that has each role, for the roles that exist.

    A standard name takes precedence over a toolkit's, whose column is then an ordinary field.
    Toolkit names for speakers and ids apply only if the path or the text has a toolkit's name too.

    Args:
        header: The column names as written.
        transcribed: Whether a text column is required.
        location: The file and line of the header, for error messages.

    Raises:
        InputError: A required role has no column, or a role has several.
    """
    names = list(map(normalize_name, header))
    columns: dict[str, str] = {}
    is_toolkit_table = False
    for role, standard_names in _STANDARD_NAMES.items():
        matches = [name for name in names if name in standard_names]
        if not matches and (role in ("path", "text") or is_toolkit_table):
            preferred = next((name for name in _TOOLKIT_NAMES[role] if name in names), None)
            matches = [name for name in names if name == preferred]
            is_toolkit_table = is_toolkit_table or bool(matches)
        is_required = role == "path" or (role == "text" and transcribed)
        if len(matches) > 1 or (is_required and not matches):
            actual_names = format_name_list(map(repr, header)) or "none"
            raise InputError(
                f"{location}: the header must have one column named {' or '.join(standard_names)}; "
                f"it has {actual_names} (other toolkits' names are also accepted: "
                f"{', '.join(_TOOLKIT_NAMES[role])})"
            )
        if matches:
            columns[role] = matches[0]
    return columns
