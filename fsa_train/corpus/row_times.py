"""The time columns of a table, which make its rows segments of recordings, and their units.

A time column's role is "start", "end" or "duration". Its unit is "seconds", "milliseconds" or
"samples".
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lhotse import Recording

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.corpus.columns import Row
from fsa_train.corpus.utterance import MAX_OVERRUN_SECONDS

_ROLE_BY_KEYWORD = {
    **dict.fromkeys(("start", "begin", "onset", "offset", "tmin", "xmin"), "start"),
    **dict.fromkeys(("end", "stop", "finish", "tmax", "xmax"), "end"),
    **dict.fromkeys(("duration", "dur", "length"), "duration"),
}
_UNIT_BY_SUFFIX = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "seconds"),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "milliseconds"),
    **dict.fromkeys(("sample", "samples"), "samples"),
}
_TIME_NAME = re.compile(
    r"(?:seg|segment|utt|utterance|clip|speech|audio|time)?"
    rf"(?P<keyword>{'|'.join(_ROLE_BY_KEYWORD)})(?:time)?(?:in)?"
    rf"(?P<unit>{'|'.join(_UNIT_BY_SUFFIX)})?"
)
# Names that suggest a time, in a unit or a convention that is not known.
_POSSIBLE_START = re.compile(r"start|begin|^(onset|offset)|^(from|t0|t1)($|[\W_])")
_POSSIBLE_END = re.compile(r"(^|[\W_])(end|stop|dur)|^(to|t1|t2)($|[\W_])|(frames|samples)$")
_RENAME_HINT = "name the unit, as in start_sec, start_ms or start_sample, and likewise the end"
_ROUNDING_SECONDS = 0.011
_DURATION_TOLERANCE_SECONDS = 0.06


class TimeColumn(NamedTuple):
    """A column that contains times.

    Attributes:
        name: The normalized column name, such as "begin_ms".
        keyword: The part of the name that determines the role, such as "begin".
        unit: The unit, or None if the name has none and it has not been inferred yet.
    """

    name: str
    keyword: str
    unit: str | None


type TimeColumns = dict[str, TimeColumn]  # By role: "start", "end" or "duration".


def find_time_columns(rows: Sequence[Row], recordings: Sequence[Recording | None]) -> TimeColumns:
    """Find the columns that delimit segments, and determine their units.

    Args:
        rows: All rows of one table.
        recordings: Each row's recording, or None if it is unreadable.

    Returns:
        The columns by role. The result is empty if the table has neither a start nor an end
        column, since a duration alone does not delimit a segment.

    Raises:
        InputError: The columns or their units are ambiguous.
    """
    names = list(dict.fromkeys(name for row in rows for name, cell in row.cells.items() if cell))
    candidates: dict[str, list[TimeColumn]] = {"start": [], "end": [], "duration": []}
    for name in names:
        if match := _TIME_NAME.fullmatch(re.sub(r"[\W_]", "", name)):
            column = TimeColumn(name, match["keyword"], _UNIT_BY_SUFFIX.get(match["unit"]))
            candidates[_ROLE_BY_KEYWORD[column.keyword]].append(column)
    _check_unknown_time_columns(rows, names, candidates)
    if not candidates["start"] and not candidates["end"]:
        return {}
    columns = {}
    for role, matches in candidates.items():
        # `length` often counts characters, and `offset` beside `start` may be the end.
        preferred = [column for column in matches if column.name == role]
        if preferred and (role != "start" or candidates["end"] or candidates["duration"]):
            matches = preferred
        if len(matches) > 1 and not (role == "duration" and "end" in columns):
            ambiguous_names = format_name_list(column.name for column in matches)
            raise InputError(
                f"the columns {ambiguous_names} could each be a segment's {role}; name the "
                "intended columns start and end, and remove the others"
            )
        if matches:
            columns[role] = matches[0]
    return _resolve_units(columns, rows, recordings)


def _check_unknown_time_columns(
    rows: Sequence[Row], names: list[str], candidates: Mapping[str, list[TimeColumn]]
) -> None:
    """Raise InputError for a pair such as `start_frame` and `end_frame`, unless both are known."""

    def find_numeric_columns(pattern: re.Pattern[str]) -> list[str]:
        return [
            name
            for name in filter(pattern.search, names)
            if re.fullmatch(r"[\d.,:]*", "".join(row.cells.get(name, "") for row in rows))
        ]

    known_starts = [column.name for column in candidates["start"]]
    known_ends = [column.name for column in (*candidates["end"], *candidates["duration"])]
    if known_starts and known_ends:
        return
    for start in known_starts or find_numeric_columns(_POSSIBLE_START):
        for end in known_ends or find_numeric_columns(_POSSIBLE_END):
            if start != end:
                raise InputError(
                    f"the columns {start} and {end} look like segment times in an unknown unit; "
                    f"{_RENAME_HINT}, or rename them if they are not times"
                )


def _resolve_units(
    columns: TimeColumns, rows: Sequence[Row], recordings: Sequence[Recording | None]
) -> TimeColumns:
    """Return `columns` with a unit for every column whose name has none."""
    boundary_columns = [columns.get("start"), columns.get("end") or columns.get("duration")]
    units = {column.unit for column in boundary_columns if column}
    if None in units and units - {None, "seconds"}:
        names = " and ".join(column.name for column in boundary_columns if column)
        raise InputError(f"only one of the columns {names} names its unit; {_RENAME_HINT}")
    unit = "seconds"
    if units == {None} and "end" in columns and columns["end"].keyword == "stop":
        unit = _infer_stop_unit(columns, zip(rows, recordings, strict=True))
    return {
        role: column._replace(unit=column.unit or ("seconds" if role == "duration" else unit))
        for role, column in columns.items()
    }


def _infer_stop_unit(columns: TimeColumns, rows: Iterable[tuple[Row, Recording | None]]) -> str:
    """Return whether a `stop` column is in "seconds" or in "samples".

    SpeechBrain's `start` and `stop` count samples, but other tables use those names too, so the
    values are compared with the durations of the recordings.
    """
    fits_seconds = True
    fits_milliseconds = True
    matches_durations = True
    for row, recording in rows:
        try:
            values = {role: _parse_number(row.cells, column) for role, column in columns.items()}
        except InputError:  # `get_interval` reports it with the row's location.
            continue
        start = values.get("start") or 0
        stop = values["end"] or start
        if recording is None:
            continue
        max_seconds = recording.duration + MAX_OVERRUN_SECONDS
        fits_seconds = fits_seconds and stop <= max_seconds
        fits_milliseconds = fits_milliseconds and stop / 1000 <= max_seconds
        seconds_if_samples = (stop - start) / recording.sampling_rate
        duration_error = abs(seconds_if_samples - (values.get("duration") or math.inf))
        if stop > start and duration_error > _DURATION_TOLERANCE_SECONDS:
            matches_durations = False
    if fits_seconds:
        return "seconds"
    if fits_milliseconds and not matches_durations:
        raise InputError(
            f"{columns['end'].name} could be in samples or in milliseconds; {_RENAME_HINT}"
        )
    return "samples"


def _parse_number(cells: Mapping[str, str], column: TimeColumn) -> float | None:
    """Return a row's number in `column`, or None if the cell is empty. A decimal comma is valid."""
    if not (cell := cells.get(column.name)):
        return None
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        value = math.nan
    # In other units than seconds, a comma is more likely to separate thousands.
    if not math.isfinite(value) or ("," in cell and column.unit not in (None, "seconds")):
        raise InputError(f"{column.name} must be in {column.unit or 'seconds'}, not {cell!r}")
    return value


def get_interval(
    cells: Mapping[str, str], columns: TimeColumns, recording: Recording, is_shared: bool
) -> tuple[float, float] | None:
    """Return a row's start and end in seconds, or None if the row is the entire recording.

    An end of -1, in the row or in the result, is the end of the recording.

    Args:
        cells: The row's values by column name.
        columns: The result of `find_time_columns`.
        recording: The row's audio.
        is_shared: Whether other rows have the same recording. Only then does a row that has a
            duration and no start become a segment.

    Raises:
        InputError: A time is not a number, the start is empty, or the duration contradicts them.
    """
    units_per_second = {"seconds": 1, "milliseconds": 1000, "samples": recording.sampling_rate}
    times = {}
    for role, column in columns.items():
        if role == "duration" and "end" in times:
            continue
        if (value := _parse_number(cells, column)) is not None:
            times[role] = (
                value if value == -1 else value / units_per_second[column.unit or "seconds"]
            )
    if not times or (times.keys() == {"duration"} and not is_shared):
        return None
    if "start" in columns and "start" not in times:
        name = columns["start"].name
        if name != "offset" or name in cells:  # A NeMo record may omit an offset of 0.
            raise InputError(f"{name} is empty; write 0 for the start of the recording")
    start = times.get("start", 0.0)
    end = times.get("end", -1.0)
    if times.get("duration", -1) != -1:
        end = start + times["duration"]
    elif end == start and "end" in columns and columns["end"].keyword == "stop":
        end = -1.0  # SpeechBrain reads to the end of the file.
    has_standard_end = "end" in times and columns["end"].name == "end"
    if "end" in times and end != -1 and not has_standard_end:
        _check_duration(cells, columns, end - start, recording)
    if not has_standard_end and abs(end - recording.duration) <= _ROUNDING_SECONDS:
        end = -1.0  # The value is the recording's duration, rounded.
    has_standard_names = any(column.name in ("start", "end") for column in columns.values())
    if (start, end) == (0, -1) and not has_standard_names and not is_shared:
        return None
    return start, end


def is_end_missing(cells: Mapping[str, str], columns: TimeColumns) -> bool:
    """Return whether the table has an end or duration column, and the row fills in neither."""
    names = [column.name for role, column in columns.items() if role != "start"]
    return bool(names) and not any(map(cells.get, names))


def _check_duration(
    cells: Mapping[str, str], columns: TimeColumns, seconds: float, recording: Recording
) -> None:
    """Raise InputError if an interval of `seconds` contradicts the row's duration in every unit.

    This detects times in an unsupported unit, such as minutes.
    """
    column = columns.get("duration")
    if column is None or column.keyword == "length":
        return
    value = _parse_number(cells, column)
    if not value:
        return
    units_per_second = (1000, recording.sampling_rate)
    # Some SpeechBrain recipes give each segment the duration of its recording.
    is_consistent = any(
        abs(value - expected) <= MAX_OVERRUN_SECONDS
        or any(math.isclose(value / rate, expected, rel_tol=0.01) for rate in units_per_second)
        for expected in (seconds, recording.duration)
    )
    if not is_consistent:
        raise InputError(
            f"its times span {seconds:g} s if {columns['end'].name} is in {columns['end'].unit}, "
            f"but {column.name} is {value:g}; {_RENAME_HINT}"
        )
