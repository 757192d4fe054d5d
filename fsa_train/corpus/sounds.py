"""The reader for untranscribed sounds, such as noises and room impulse responses."""

import math
from pathlib import Path

from lhotse.cut import Cut

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import walk_files
from fsa_train.corpus.audio import has_audio, open_recording
from fsa_train.corpus.audio_directory import AUDIO_SUFFIXES
from fsa_train.corpus.manifests import read_manifests
from fsa_train.corpus.tracks import list_source_types
from fsa_train.corpus.validation_report import ValidationReport


def list_sound_files(path: Path) -> list[Path]:
    """Return the audio files under the directory `path` in order of name, or else `path` itself."""
    if not path.is_dir():
        return [path]
    return sorted(file for file in walk_files(path) if file.suffix.lower() in AUDIO_SUFFIXES)


def read_sounds(path: Path) -> list[Cut]:
    """Return a cut for each sound, without decoding it.

    Args:
        path: An audio file, a directory tree of them, or a lhotse manifest of recordings or cuts.

    Raises:
        InputError: There is no sound, or one is unreadable or is not in a local file.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    report = ValidationReport()
    if path.is_dir() or path.suffix.lower() in AUDIO_SUFFIXES:
        cuts = []
        for file in list_sound_files(path):
            with report.catch_errors():
                cuts.append(open_recording(file, str(file)).to_cut())
    elif {".json", ".jsonl"} & set(path.suffixes):
        cuts = read_manifests(path, transcribed=False, report=report)
    else:
        raise InputError(f"{path}: expected an audio file, a directory or a lhotse manifest")
    report.raise_errors()
    if not cuts:
        raise InputError(f"{path}: it contains no audio")
    for cut in cuts:
        if not (isinstance(cut.duration, int | float) and 0 < cut.duration < math.inf):
            raise InputError(f"{path}: {cut.id} has the invalid duration {cut.duration!r}")
    # Only files can be checked for changes.
    if ids := [
        cut.id for cut in cuts if list_source_types([cut]) != {"file"} or not has_audio(cut)
    ]:
        raise InputError(f"{path}: these have no local audio file: {format_name_list(ids)}")
    return cuts
