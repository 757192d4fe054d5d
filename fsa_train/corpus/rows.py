"""The reader for CSV, TSV and JSON tables, in which each row is an utterance."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lhotse import Recording
from lhotse.cut import Cut

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import read_text
from fsa_train.corpus.audio import open_recording
from fsa_train.corpus.columns import Row, Table
from fsa_train.corpus.json_tables import is_json_table, parse_json_table
from fsa_train.corpus.row_times import TimeColumns, find_time_columns, get_interval, is_end_missing
from fsa_train.corpus.tables import TABLE_SUFFIXES, parse_delimited_table
from fsa_train.corpus.utterance import (
    extract_segment,
    make_utterance,
    make_utterance_ids,
    select_channel,
)
from fsa_train.corpus.validation_report import ValidationReport

_PLACEHOLDER = re.compile(r"\$?\{([\w.]+)\}|\$([\w.]+)")
_TABLE_RELATIVE_COLUMNS = ("path", "audio", "file_name", "audio_file_name")
_TEXT_FILE_COLUMN = "text_filepath"
# A table that does not match has neither transcript files nor placeholders, and is not parsed.
_FILE_REFERENCE = re.compile(rf"{_TEXT_FILE_COLUMN}|\$\w|\{{[\w.]+\}}", re.IGNORECASE)
_CHANNEL_INDEX_BY_NAME = {"a": 0, "b": 1, "left": 0, "right": 1, "l": 0, "r": 1}


def is_table(path: Path) -> bool:
    """Return whether `read_rows` is the reader for the file at `path`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix in TABLE_SUFFIXES or is_json_table(
        path
    )


def _parse_table(path: Path, transcribed: bool, report: ValidationReport) -> Table:
    parse = parse_json_table if is_json_table(path) else parse_delimited_table
    return parse(path, transcribed, report)


def read_rows(path: Path, transcribed: bool, report: ValidationReport) -> list[Cut]:
    """Read a CSV, TSV or JSON table.

    Args:
        path: The table.
        transcribed: Whether a text column is required.
        report: Receives an error for each invalid row.

    Returns:
        One cut for each valid row.

    Raises:
        InputError: The table cannot be parsed, or its columns are missing or ambiguous.
    """
    table = _parse_table(path, transcribed, report)
    path_column = table.columns["path"]
    audio_names = [row.cells.get(path_column, "").replace("\\", "/") for row in table.rows]
    recording_ids = make_utterance_ids(audio_names)
    recording_by_name: dict[str, Recording] = {}
    for row, name in zip(table.rows, audio_names, strict=True):
        with report.catch_errors(row.location):
            if name not in recording_by_name:
                audio_path = _resolve_path(path, name, path_column)
                recording_by_name[name] = open_recording(audio_path, recording_ids[name])
    recordings = [recording_by_name.get(name) for name in audio_names]
    try:
        time_columns = find_time_columns(table.rows, recordings)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None

    real_paths = {
        name: os.path.realpath(recording.sources[0].source)
        for name, recording in recording_by_name.items()
    }
    rows_by_channel = defaultdict(list)
    for row, name in zip(table.rows, audio_names, strict=True):
        if recording := recording_by_name.get(name):
            channel = _get_channel(row, recording)
            rows_by_channel[real_paths[name], channel].append((row, recording))
    cuts = []
    for channel_rows in rows_by_channel.values():
        cuts += _make_channel_cuts(path, table, channel_rows, time_columns, report)
    return cuts


def _make_channel_cuts(
    path: Path,
    table: Table,
    channel_rows: list[tuple[Row, Recording]],
    time_columns: TimeColumns,
    report: ValidationReport,
) -> list[Cut]:
    """Return the cuts of rows that share a file and channel, and report any that lack times."""
    rows = [row for row, _ in channel_rows]
    is_shared = len(rows) > 1
    cuts = []
    has_untimed_row = False
    row_starts = []
    for row, recording in channel_rows:
        with report.catch_errors(row.location):
            interval = get_interval(row.cells, time_columns, recording, is_shared)
            cuts.append(_make_cut(path, table, row, recording, time_columns, interval))
            if interval is None:
                has_untimed_row = True
            else:
                row_starts.append((row, interval[0]))
    last_start = max((start for _, start in row_starts), default=0)
    report.errors += [
        f"{row.location}: its end is empty, but a later segment of the recording follows"
        for row, start in row_starts
        if start < last_start and is_end_missing(row.cells, time_columns)
    ]
    has_one_boundary = time_columns.keys() in ({"start"}, {"end"})
    if is_shared and (has_untimed_row or has_one_boundary) and not _is_copy_group(table, rows):
        locations = format_name_list(row.location for row in rows)
        audio_name = rows[0].cells[table.columns["path"]]
        report.errors.append(
            f"{locations}: these rows share the recording {audio_name}, so each needs its "
            "segment's times in the columns start and end; the columns are "
            f"{format_name_list(rows[0].cells, 30)}"
        )
    return cuts


def _is_copy_group(table: Table, rows: list[Row]) -> bool:
    """Return whether the rows repeat one transcript under different paths to the same file."""
    texts = {row.cells.get(table.columns.get("text", "")) for row in rows}
    paths = {row.cells[table.columns["path"]] for row in rows}
    return len(texts) == 1 and len(paths) == len(rows)


def _get_channel(row: Row, recording: Recording) -> int | None:
    """Return the index of the row's audio channel, or None for all channels.

    A `channel` cell that does not name an audio channel is an ordinary field.
    """
    cell = row.cells.get("channel", row.cells.get("channel_selector", "")).lower()
    if recording.num_channels == 1:
        return None
    return int(cell) if re.fullmatch(r"\d\d?", cell) else _CHANNEL_INDEX_BY_NAME.get(cell)


def _make_cut(
    path: Path,
    table: Table,
    row: Row,
    recording: Recording,
    time_columns: TimeColumns,
    interval: tuple[float, float] | None,
) -> Cut:
    fields = {name: cell for name, cell in row.cells.items() if name not in ("start", "end")}
    value_by_role = {role: fields.pop(name, None) for role, name in table.columns.items()}
    text = value_by_role.get("text")
    if text is not None and table.columns["text"] == _TEXT_FILE_COLUMN:
        text = read_text(_resolve_path(path, text, _TEXT_FILE_COLUMN))
    channel = _get_channel(row, recording)
    default_id = recording.id if channel is None else f"{recording.id}-{channel}"
    if interval is None:
        cut = select_channel(recording, channel)
    else:
        try:
            cut = extract_segment(recording, *interval, channel)
        except InputError as error:
            units = format_name_list(
                f"{column.name} in {column.unit}" for column in time_columns.values()
            )
            raise InputError(f"{error} (reading {units})") from None
        default_id = f"{default_id}-{round(1000 * cut.start):08}"
    utterance_id = "_".join((value_by_role.get("id") or "").split()) or default_id
    fields["speaker"] = value_by_role.get("speaker") or ""
    return make_utterance(cut, utterance_id, text and " ".join(text.split()), fields)


def _resolve_path(table_path: Path, name: str, column: str) -> Path:
    """Resolve a path from the table's directory, its `clips` directory or the working directory.

    A placeholder such as `$data_root` is the environment variable of that name. If that is not set,
    a leading placeholder is one of those directories, or the parent of the table's.
    """
    if not name:
        raise InputError(f"the column {column} is empty")
    directory = table_path.parent
    base_directories = [directory, directory / "clips", Path()]
    placeholder = None
    if not any(os.path.isfile(base / name) for base in base_directories):
        name = _PLACEHOLDER.sub(lambda match: os.getenv(match[1] or match[2], match[0]), name)
        name = os.path.expanduser(name) if name.startswith("~/") else name
        if placeholder := _PLACEHOLDER.match(name):
            name = name[placeholder.end() :].lstrip("/")
            base_directories.append(directory.absolute().parent)
    matches = [base / name for base in base_directories if os.path.isfile(base / name)]
    if placeholder and not matches:
        raise InputError(
            f"cannot find {placeholder[0]}/{name}; set the environment variable "
            f"{placeholder[1] or placeholder[2]} to the directory that it stands for"
        )
    # Other toolkits resolve paths from the working directory, so in their columns no match has
    # precedence.
    has_precedence = column in _TABLE_RELATIVE_COLUMNS and not placeholder
    if not has_precedence and not all(match.samefile(matches[0]) for match in matches[1:]):
        paths = format_name_list(dict.fromkeys(map(str, matches)))
        raise InputError(f"{name} could be any of {paths}; give the full path")
    return matches[0] if matches else directory / name


def find_referenced_files(path: Path) -> Iterator[Path]:
    """Yield a table's transcript files, and the audio files that its placeholders resolve to."""
    with suppress(InputError):  # `read_rows` reports it.
        if not _FILE_REFERENCE.search(read_text(path)):
            return
        table = _parse_table(path, False, ValidationReport())
        for row in table.rows:
            for column in (table.columns["path"], _TEXT_FILE_COLUMN):
                name = row.cells.get(column, "")
                if name and (column == _TEXT_FILE_COLUMN or _PLACEHOLDER.search(name)):
                    yield _resolve_path(path, name, column)
