"""A parser that reads the JSON manifests of NeMo, WeNet, Hugging Face and SpeechBrain as tables."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsa_train.common.errors import InputError
from fsa_train.common.files import enumerate_lines, read_text
from fsa_train.corpus.columns import PATH_NAMES, Row, Table, assign_columns, normalize_name
from fsa_train.corpus.validation_report import ValidationReport

_PREFIX_CHARACTERS = 1 << 16
_PATH_KEY = re.compile(rf'"({"|".join(PATH_NAMES)})"\s*:', re.IGNORECASE)
_LHOTSE_KEY = re.compile(r'"(sources|supervisions|tracks)"\s*:\s*\[|"recording_id"\s*:')
_CUSTOM_KEY = re.compile(r'"custom"\s*:')


def is_json_table(path: Path) -> bool:
    """Return whether the file is JSON whose records name audio files, but not a lhotse manifest."""
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            prefix = file.read(_PREFIX_CHARACTERS)
    except (OSError, EOFError, zlib.error):
        return False
    # A lhotse manifest can have a path key only among its custom fields.
    is_lhotse = _LHOTSE_KEY.search(prefix) and _CUSTOM_KEY.search(prefix)
    is_json = prefix.lstrip().startswith(("{", "["))
    return is_json and bool(_PATH_KEY.search(prefix)) and not is_lhotse


def parse_json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Parse a JSON or JSON Lines file.

    Yields:
        The line number and value of each line, or 1 and the value of a single JSON document.

    Raises:
        InputError: The file is unreadable, or is not valid JSON.
    """
    text = read_text(path)
    try:
        yield 1, json.loads(text)
        return
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"{path}:{error.lineno}: invalid JSON: {error.msg}") from None
    for line_number, line in enumerate_lines(text):
        try:
            yield line_number, json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}:{line_number}: invalid JSON: {error.msg}") from None


def parse_json_table(path: Path, transcribed: bool, report: ValidationReport) -> Table:
    """Parse JSON Lines, an array of records, or SpeechBrain's mapping from ids to records.

    Args:
        path: The table.
        transcribed: Whether a text column is required.
        report: Receives an error for each record that is not a JSON object.

    Returns:
        A table whose columns are the union of the records' keys.
    """
    rows = []
    for location, record in _iterate_records(path):
        with report.catch_errors(location):
            rows.append(Row(location, _flatten_record(record)))
    header = list(dict.fromkeys(name for row in rows for name in row.cells))
    return Table(assign_columns(header, transcribed, str(path)), rows)


def _iterate_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each record's location, for error messages, and the record."""
    for line_number, value in parse_json_values(path):
        if isinstance(value, list):
            for record_number, record in enumerate(value, 1):
                yield f"{path}: record {record_number}", record
        elif _is_keyed_by_id(value):
            for utterance_id, record in value.items():
                yield f"{path}: {utterance_id}", record | {"id": utterance_id}
        else:
            yield f"{path}:{line_number}", value


def _is_keyed_by_id(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and all(isinstance(record, dict) for record in value.values())
        and not any(name in value for name in PATH_NAMES)
    )


def _flatten_record(record: Any) -> dict[str, str]:
    """Return the record's scalar fields as strings, by normalized column name."""
    if not isinstance(record, dict):
        raise InputError(f"expected a JSON object, not {type(record).__name__}")
    cells = {}
    for key, value in record.items():
        name = normalize_name(key)
        if name in PATH_NAMES and isinstance(value, dict):
            # SpeechBrain's {"file", "start", "stop"}, in samples, or Hugging Face's {"path"}.
            cells[name] = str(value.get("file") or value.get("path") or "")
            if "start" in value or "stop" in value:
                cells["start_sample"] = str(value.get("start", 0))
                cells["stop_sample"] = str(value.get("stop", cells["start_sample"]))
        elif isinstance(value, str | int | float):
            cells[name] = str(value).strip()
    return cells
