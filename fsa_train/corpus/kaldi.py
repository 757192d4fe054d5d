"""The reader for Kaldi data directories.

lhotse's own reader is not used, because it does not validate the tables, and drops the utterances
that it cannot read.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from lhotse import Recording
from lhotse.cut import Cut

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import read_table
from fsa_train.corpus.audio import open_piped_recording, open_recording
from fsa_train.corpus.audio_sources import split_archive_offset
from fsa_train.corpus.split import COPY_OF_FIELD, strip_speed_affixes
from fsa_train.corpus.utterance import extract_segment, make_utterance
from fsa_train.corpus.validation_report import ValidationReport

# Every other table `utt2NAME` gives the utterances a field NAME.
_NON_FIELD_TABLES = ("utt2dur", "utt2num_frames", "utt2uniq")

type _KaldiTable = dict[str, tuple[int, str]]  # The line number and value of each key.


class _Segment(NamedTuple):
    """The times in seconds and the optional channel on one line of `segments`."""

    start: float
    end: float
    channel: int | None


def read_kaldi(directory: Path, transcribed: bool, report: ValidationReport) -> list[Cut]:
    """Read a Kaldi data directory.

    Args:
        directory: A directory with `wav.scp`, and optionally `text`, `segments`,
            `reco2file_and_channel` and `utt2*` tables.
        transcribed: Whether `text` is required.
        report: Receives an error for each invalid line.

    Returns:
        One cut for each valid utterance.
    """
    sources = _read_optional_table(directory / "wav.scp", report)
    segments = _read_optional_table(directory / "segments", report)
    recording_files = _read_optional_table(directory / "reco2file_and_channel", report)
    field_tables = _read_field_tables(directory, report)

    # Without `segments`, each recording is one utterance.
    utterances = segments or sources
    utterance_table_name = "segments" if segments else "wav.scp"
    text_path = directory / "text"
    texts: Mapping[str, tuple[int, str | None]] = dict.fromkeys(utterances, (0, None))
    if transcribed or text_path.exists():
        texts = read_table(text_path, report.errors)
    untranscribed_ids = [utterance_id for utterance_id in utterances if utterance_id not in texts]
    if untranscribed_ids:
        report.errors.append(
            f"{text_path}: no transcript for {format_name_list(untranscribed_ids, 1000)}, "
            f"listed in {utterance_table_name}"
        )

    recordings: dict[str, Recording | None] = {}

    def get_recording(recording_id: str) -> Recording | None:
        """Open a recording on first use. If it is unreadable, report that once and return None."""
        if recording_id not in sources:
            raise InputError(f"wav.scp has no recording {recording_id}")
        if recording_id not in recordings:
            recordings[recording_id] = None
            line_number, source = sources[recording_id]
            with report.catch_errors(f"{directory / 'wav.scp'}:{line_number}"):
                recordings[recording_id] = _open_source(recording_id, source, directory)
        return recordings[recording_id]

    cuts = []
    for utterance_id, (text_line_number, text) in texts.items():
        if utterance_id not in utterances:
            report.errors.append(
                f"{text_path}:{text_line_number}: {utterance_table_name} has no utterance "
                f"{utterance_id}"
            )
            continue
        line_number, entry = utterances[utterance_id]
        with report.catch_errors(f"{directory / utterance_table_name}:{line_number}"):
            recording_id, segment = _parse_segment(entry) if segments else (utterance_id, None)
            recording = get_recording(recording_id)
            if recording is None:
                continue
            fields = {
                name: table[utterance_id][1]
                for name, table in field_tables.items()
                if utterance_id in table
            }
            _, file_and_channel = recording_files.get(recording_id, (0, ""))
            if file_and_channel:
                fields["file"] = file_and_channel.rsplit(maxsplit=1)[0]
            cut = extract_segment(recording, *segment) if segment else recording.to_cut()
            cuts.append(make_utterance(cut, utterance_id, text, fields))
    return cuts


def _read_optional_table(path: Path, report: ValidationReport) -> _KaldiTable:
    return read_table(path, report.errors) if path.exists() else {}


def _read_field_tables(directory: Path, report: ValidationReport) -> dict[str, _KaldiTable]:
    """Return the `utt2*` tables by the name of the field that each one sets."""
    tables = {}
    for path in sorted(directory.glob("utt2*")):
        is_backup = bool(path.suffix) or path.name.endswith("~")
        if not is_backup and path.name not in _NON_FIELD_TABLES:
            field_name = "speaker" if path.name == "utt2spk" else path.name.removeprefix("utt2")
            tables[field_name] = _read_optional_table(path, report)
    origins = _read_optional_table(directory / "utt2uniq", report)
    tables[COPY_OF_FIELD] = {
        utterance_id: (line_number, origin)
        for utterance_id, (line_number, origin) in origins.items()
        if origin != strip_speed_affixes(utterance_id)
    }
    return tables


def _open_source(recording_id: str, source: str, directory: Path) -> Recording:
    """Open an entry of `wav.scp`: a path, `ARCHIVE:OFFSET`, or a command that ends in `|`."""
    if source.endswith("|"):
        return open_piped_recording(source[:-1], recording_id)
    name, offset = (source, 0) if (directory / source).is_file() else split_archive_offset(source)
    # Kaldi resolves paths from the working directory, and a relocatable corpus from `directory`.
    paths = {path.resolve() for path in (Path(name), directory / name) if path.is_file()}
    if len(paths) > 1:
        raise InputError(
            f"{name} exists both in the working directory and in {directory}; give the full path"
        )
    if not paths:
        return open_recording(source, recording_id)
    (path,) = paths
    return open_recording(f"{path}:{offset}" if offset else path, recording_id)


def _parse_segment(entry: str) -> tuple[str, _Segment]:
    """Parse a line of `segments`, without its utterance id, into a recording id and a segment."""
    try:
        recording_id, start, end, *extra_fields = entry.split()
        channel = int(" ".join(extra_fields)) if extra_fields else None
        return recording_id, _Segment(float(start), float(end), channel)
    except ValueError:
        raise InputError("expected UTTERANCE RECORDING START END [CHANNEL], in seconds") from None
