"""The reader for lhotse's manifests and Shar archives.

A Shar corpus is divided into numbered shards. Each has a manifest `cuts.NUMBER.jsonl.gz`, whose
cuts contain placeholders for the data in `recording.NUMBER.tar` and `features.NUMBER.tar`.
"""

import itertools
import math
import tarfile
from collections import Counter
from pathlib import Path

import lhotse
from lhotse import CutSet, RecordingSet, SupervisionSegment, SupervisionSet
from lhotse.cut import Cut, MixedCut
from lhotse.serialization import deserialize_item
from lhotse.shar.utils import fill_shar_placeholder_lazy

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.corpus.json_tables import is_json_table, parse_json_values
from fsa_train.corpus.tracks import get_data_cuts
from fsa_train.corpus.utterance import MAX_OVERRUN_SECONDS
from fsa_train.corpus.validation_report import ValidationReport

_ROUNDING_SECONDS = 0.02  # The tolerance for times that a manifest has rounded.
_TAR_BLOCK_BYTES = 512


def find_manifests(directory: Path) -> list[Path]:
    """Return a directory's cut manifests or, if it has none, its supervision manifests."""
    paths = sorted(directory.glob("*cuts*.json*")) or sorted(directory.glob("*supervisions*.json*"))
    return [path for path in paths if path.suffix != ".idx" and not is_json_table(path)]


def read_manifests(path: Path, transcribed: bool, report: ValidationReport) -> list[Cut]:
    """Read a lhotse manifest, or the manifests that `find_manifests` finds in a directory.

    Args:
        path: A manifest of cuts, recordings or supervisions, or a directory.
        transcribed: Whether every cut must have a supervision.
        report: Receives an error for each invalid cut.

    Returns:
        One cut for each supervision and, unless `transcribed`, for each cut that has none.

    Raises:
        InputError: A manifest is unreadable, or the directory has several that are not shards.
    """
    manifest_paths = find_manifests(path) if path.is_dir() else [path]
    if len(manifest_paths) > 1 and not all(
        _get_shard_number(manifest_path) for manifest_path in manifest_paths
    ):
        names = format_name_list(manifest_path.name for manifest_path in manifest_paths)
        raise InputError(f"{path}: it has several lhotse manifests ({names}); pass one of them")
    cuts = []
    for manifest_path in manifest_paths:
        manifest = _load_manifest(manifest_path)
        if not isinstance(manifest, CutSet):
            manifest = _join_recordings_and_supervisions(
                manifest_path, manifest, transcribed, report
            )
        manifest_cuts = list(manifest)
        _resolve_shar_placeholders(manifest_path, manifest_cuts)
        for cut in manifest_cuts:
            with report.catch_errors(f"{manifest_path}: the cut {cut.id}"):
                try:
                    cuts += _split_into_utterances(cut, transcribed)
                except (AssertionError, TypeError) as error:  # lhotse does not validate its fields.
                    raise InputError(f"it has invalid times or channels: {error}") from error
    return cuts


def _split_into_utterances(cut: Cut, transcribed: bool) -> list[Cut]:
    if not (get_data_cuts(cut) and (cut.has_recording or cut.has_features)):
        raise InputError("it has neither audio nor features")
    if not cut.supervisions:
        if transcribed:
            raise InputError("it has no supervision")
        return [cut.fill_supervision()]
    if isinstance(cut, MixedCut) and any(map(_has_text, cut.supervisions)):
        cut = cut.filter_supervisions(_has_text)  # Noise tracks have no text.
    id_counts = Counter(supervision.id for supervision in cut.supervisions)
    repeated_ids = [supervision_id for supervision_id, count in id_counts.items() if count > 1]
    if repeated_ids:
        raise InputError(f"these supervision ids are repeated: {format_name_list(repeated_ids)}")
    for data_cut in get_data_cuts(cut):
        for supervision in data_cut.supervisions:
            _check_supervision(supervision, data_cut)
        data_cut.supervisions = [
            supervision.trim(data_cut.duration) if supervision.start < 0 else supervision
            for supervision in data_cut.supervisions
        ]
    return list(cut.trim_to_supervisions(keep_overlapping=False))


def _has_text(supervision: SupervisionSegment) -> bool:
    return supervision.text is not None


def _check_supervision(supervision: SupervisionSegment, cut: Cut) -> None:
    """Raise InputError if the supervision covers times or channels that the cut lacks."""
    reaches_end = cut.has_recording and cut.end >= cut.recording.duration - _ROUNDING_SECONDS
    max_end = cut.duration + (MAX_OVERRUN_SECONDS if reaches_end else _ROUNDING_SECONDS)
    start = supervision.start
    end = supervision.end
    if not (-_ROUNDING_SECONDS <= start < min(end, cut.duration) and end <= max_end):
        raise InputError(
            f"its supervision {supervision.id} spans {start:g} to {end:g} s, which is not inside "
            f"the cut's {cut.duration:g} s of audio"
        )
    if not _get_channels(supervision.channel) <= _get_channels(cut.channel):
        raise InputError(
            f"its supervision {supervision.id} is in channel {supervision.channel}, but the cut "
            f"has channel {cut.channel}"
        )


def _get_channels(channel: int | list[int]) -> set[int]:
    return set(channel) if isinstance(channel, list) else {channel}


def _get_shard_number(path: Path) -> str | None:
    """Return the digits in a file name `cuts.NUMBER.*`, or None for any other name."""
    kind, _, suffixes = path.name.partition(".")
    number = suffixes.partition(".")[0]
    return number if kind == "cuts" and number.isdigit() else None


def _resolve_shar_placeholders(path: Path, cuts: list[Cut]) -> None:
    """Replace the placeholders in a shard's cuts with byte ranges in its tar files.

    The data is read only when it is needed. Nothing changes if `path` is not a shard's manifest.
    """
    shard_number = _get_shard_number(path)
    if shard_number is None:
        return
    for field in ("recording", "features"):
        archive_path = path.with_name(f"{field}.{shard_number}.tar").absolute()
        pending_cuts = {cut.id: cut for cut in cuts if _is_placeholder(getattr(cut, field, None))}
        if not pending_cuts:
            continue
        try:
            with tarfile.open(archive_path, "r:") as archive:
                # Each data entry is followed by an entry with its metadata.
                for entry, _ in itertools.batched(archive, 2):
                    if cut := pending_cuts.pop(entry.name.rpartition(".")[0], None):
                        padded_size = math.ceil(entry.size / _TAR_BLOCK_BYTES) * _TAR_BLOCK_BYTES
                        fill_shar_placeholder_lazy(
                            cut,
                            field=field,
                            tar_path=str(archive_path),
                            offset=entry.offset,
                            end_offset=entry.offset_data + padded_size,
                        )
        except (OSError, tarfile.TarError, ValueError) as error:
            raise InputError(f"{archive_path}: missing, damaged or compressed: {error}") from None
        if pending_cuts:
            raise InputError(f"{archive_path}: has no data for {format_name_list(pending_cuts)}")


def _is_placeholder(data: object) -> bool:
    """Return whether a cut's recording or features still refer to unresolved Shar data."""
    sources = getattr(data, "sources", None)
    storage_type = sources[0].type if sources else getattr(data, "storage_type", None)
    return storage_type == "shar"


def _join_recordings_and_supervisions(
    path: Path,
    manifest: RecordingSet | SupervisionSet,
    transcribed: bool,
    report: ValidationReport,
) -> CutSet:
    """Make cuts from `manifest`, which was read from `path`, and the other manifest of its pair.

    The two file names differ only in the words "recordings" and "supervisions". Unless
    `transcribed`, recordings need no supervisions.
    """
    # "/" is in no file name, so any other type of manifest is rejected below.
    kind = {RecordingSet: "recordings", SupervisionSet: "supervisions"}.get(type(manifest), "/")
    recordings_path = path.with_name(path.name.replace(kind, "recordings"))
    supervisions_path = path.with_name(path.name.replace(kind, "supervisions"))
    has_supervisions = supervisions_path != path and supervisions_path.exists()
    if kind == "recordings" and not transcribed and not has_supervisions:
        return CutSet([recording.to_cut() for recording in manifest])
    if kind not in path.name:
        raise InputError(f"{path}: expected cuts, or a pair named *recordings* and *supervisions*")
    recordings = manifest if recordings_path == path else _load_manifest(recordings_path)
    supervisions = manifest if supervisions_path == path else _load_manifest(supervisions_path)
    if not (isinstance(recordings, RecordingSet) and isinstance(supervisions, SupervisionSet)):
        raise InputError(
            f"{path}: expected recordings in {recordings_path} and supervisions in "
            f"{supervisions_path}"
        )
    id_counts = Counter(recording.id for recording in recordings)
    repeated_ids = [recording_id for recording_id, count in id_counts.items() if count > 1]
    if repeated_ids:
        raise InputError(
            f"{recordings_path}: these recording ids are repeated: {format_name_list(repeated_ids)}"
        )
    cuts = CutSet.from_manifests(recordings, supervisions)
    joined_ids = {supervision.id for cut in cuts for supervision in cut.supervisions}
    for supervision in supervisions:
        if supervision.id not in joined_ids:
            has_recording = supervision.recording_id in id_counts
            cause = "extends beyond its recording's end" if has_recording else "has no recording"
            report.errors.append(f"{path}: the supervision {supervision.id} {cause}")
    return cuts.filter(lambda cut: cut.supervisions).to_eager()


def _load_manifest(path: Path) -> CutSet | RecordingSet | SupervisionSet:
    try:
        if ".jsonl" not in path.suffixes:
            return lhotse.load_manifest(path)
        # lhotse's `load_manifest` rejects blank lines and a byte order mark, and hides the cause.
        items = [deserialize_item(value) for _, value in parse_json_values(path)]
        for manifest_type, item_type in (
            (CutSet, Cut),
            (RecordingSet, lhotse.Recording),
            (SupervisionSet, SupervisionSegment),
        ):
            if all(isinstance(item, item_type) for item in items):
                return manifest_type(items)
        raise ValueError("expected only cuts, only recordings or only supervisions")
    except InputError:
        raise
    except Exception as error:  # lhotse raises AssertionError, or any error of its parsers.
        raise InputError(
            f"{path}: cannot be read as a lhotse manifest ({error}), and is not a table with a "
            "column of audio paths"
        ) from error
