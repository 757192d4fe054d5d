"""A parser for delimited tables (CSV or TSV) that have a header."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from fsa_train.common.errors import InputError
from fsa_train.common.files import read_text
from fsa_train.corpus.columns import (
    KNOWN_NAMES,
    PATH_NAMES,
    Row,
    Table,
    assign_columns,
    normalize_name,
)
from fsa_train.corpus.validation_report import ValidationReport

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_HEADER = re.compile(rf'(^|[\t,;|])[ "]*({"|".join(PATH_NAMES)})[ "]*($|[\t,;|])', re.IGNORECASE)
_SEPARATORS = "\t,;|"
_MAX_HEADER_LINE = 20  # The header is searched for up to this line number.
_UNCLOSED_CELL = re.compile(r'"([^"]|"")*')  # A quoted cell that continues on the next line.
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


def has_path_column(path: Path) -> bool:
    """Return whether the file has a header that names a column of audio paths."""
    try:
        return _find_header(read_text(path).split("\n", _MAX_HEADER_LINE)) is not None
    except InputError:
        return False


def _find_header(lines: list[str]) -> int | None:
    """Return the index of the header line, or None. A spreadsheet may have a title above it."""
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        if _HEADER.search(line):
            return index
    return None


def _detect_separator(header_line: str) -> str:
    """Return the separator that splits the header into the largest number of known names."""

    def count_known_names(separator: str) -> int:
        return sum(normalize_name(cell) in KNOWN_NAMES for cell in header_line.split(separator))

    return max(_SEPARATORS, key=count_known_names)


def parse_delimited_table(path: Path, transcribed: bool, report: ValidationReport) -> Table:
    """Parse a table whose cells are separated by tabs, commas, semicolons or vertical bars.

    Args:
        path: The table.
        transcribed: Whether a text column is required.
        report: Receives an error for each row with too few or too many cells.

    Returns:
        The table, without its blank and malformed rows.

    Raises:
        InputError: The header lacks a required column, or the quoting is invalid.
    """
    lines = read_text(path).split("\n")
    header_index = _find_header(lines) or 0
    separator = _detect_separator(lines[header_index])
    # The title is blanked and not removed, so that the line numbers stay correct.
    lines[:header_index] = [""] * header_index
    numbered_rows = (
        (line_number, cells)
        for line_number, cells in _split_rows(path, lines, separator)
        if any(map(str.strip, cells))
    )
    line_number, header = next(numbered_rows, (1, []))
    columns = assign_columns(header, transcribed, f"{path}:{line_number}")
    names = list(map(normalize_name, header))
    column_count = len(names)
    last_required_index = max(
        names.index(columns[role]) for role in ("path", "text") if role in columns
    )
    rows = []
    for line_number, cells in numbered_rows:
        if names[-1] == columns.get("text") and any(cells[column_count:]):
            # The text is the last column, so an unquoted separator can only be a part of it.
            text = f"{separator} ".join(cells[column_count - 1 :])
            cells = [*cells[: column_count - 1], text]
        if len(cells) <= last_required_index or any(map(str.strip, cells[column_count:])):
            report.errors.append(
                f"{path}:{line_number}: {len(cells)} cells under {column_count} headings; "
                f"put quotes around a text that contains {separator!r} or a line break"
            )
            continue
        values = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}
        rows.append(Row(f"{path}:{line_number}", values))
    return Table(columns, rows)


def _split_rows(path: Path, lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's first line, and the row's cells."""
    # In tables separated by tabs or bars, such as Common Voice's, a quotation mark is often
    # literal text. `csv` would join rows at an unmatched one, and with QUOTE_NONE it would not
    # unquote the cells that a spreadsheet has quoted, so such tables are split by line here.
    has_literal_quotes = separator in "\t|"
    if has_literal_quotes and not _has_multiline_cell(lines, separator):
        for line_number, line in enumerate(lines, 1):
            yield line_number, [_strip_quotes(cell) for cell in line.split(separator)]
        return
    trimmed_lines = (f"{line.rstrip(' ')}\n" for line in lines)
    reader = csv.reader(trimmed_lines, delimiter=separator, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            if has_literal_quotes and any(separator in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quotation mark joins this row to a later one")
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line_number}: {error}; a quoted cell must end in a quote, and each quote "
            "inside it must be doubled"
        ) from None


def _has_multiline_cell(lines: list[str], separator: str) -> bool:
    """Return whether the lines differ in their cell counts, and one ends inside a quoted cell."""
    separator_counts = {line.count(separator) for line in lines if line.strip()}
    return len(separator_counts) > 1 and any(
        _UNCLOSED_CELL.fullmatch(line.split(separator)[-1]) for line in lines
    )


def _strip_quotes(cell: str) -> str:
    """Return the content of a correctly quoted cell, and any other cell unchanged."""
    match = _QUOTED_CELL.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell
