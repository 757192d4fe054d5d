"""The reader for a directory of audio files, each with a transcript file of the same name."""

import re
from pathlib import Path

from lhotse.cut import Cut

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.common.files import read_text, walk_files
from fsa_train.corpus.audio import FFMPEG_SUFFIXES, open_recording
from fsa_train.corpus.textgrids import read_textgrid
from fsa_train.corpus.utterance import make_utterance, make_utterance_ids
from fsa_train.corpus.validation_report import ValidationReport

_NATIVE_SUFFIXES = (".wav", ".flac", ".mp3", ".opus", ".ogg", ".oga", ".aif", ".aiff", ".sph")
# The ffmpeg formats are listed even if ffmpeg is missing, so that such files are reported.
AUDIO_SUFFIXES = (*_NATIVE_SUFFIXES, *FFMPEG_SUFFIXES)
_TRANSCRIPT_SUFFIXES = (".txt", ".lab", ".textgrid")  # In order of precedence.
_TIMED_LINE = re.compile(r"\s*(\d+(?:\.\d+)?)\s+(\d+(?:\.\d+)?)\s+[^\s\d].*")


def match_transcripts(directory: Path) -> tuple[dict[str, str | None], list[str]]:
    """Search a directory tree for audio files and their transcripts.

    Returns:
        A mapping from each audio file to its transcript file or None, and a list of the transcript
        files that match no audio file. All paths are relative to `directory`.
    """
    names = [path.relative_to(directory).as_posix() for path in walk_files(directory)]
    transcript_by_stem = {
        name[: -len(suffix)]: name
        for suffix in reversed(_TRANSCRIPT_SUFFIXES)
        for name in names
        if name.lower().endswith(suffix)
    }
    transcript_by_audio = {}
    matched_stems = set()
    for name in names:
        if name.lower().endswith(AUDIO_SUFFIXES):
            stems = [stem for stem in (name.rpartition(".")[0], name) if stem in transcript_by_stem]
            transcript_by_audio[name] = min(
                (transcript_by_stem[stem] for stem in stems), key=_get_precedence, default=None
            )
            matched_stems.update(stems)
    return transcript_by_audio, sorted(
        name for stem, name in transcript_by_stem.items() if stem not in matched_stems
    )


def _get_precedence(name: str) -> int:
    return _TRANSCRIPT_SUFFIXES.index(Path(name).suffix.lower())


def read_audio_directory(directory: Path, transcribed: bool, report: ValidationReport) -> list[Cut]:
    """Read the files that `match_transcripts` finds.

    Args:
        directory: The corpus. The top-level subdirectory that contains a file is its speaker.
        transcribed: Whether transcripts are required.
        report: Receives an error for each invalid file.

    Returns:
        One cut for each valid audio file, or for each non-empty interval of its TextGrid.

    Raises:
        InputError: `transcribed` is true, and no audio file has a transcript.
    """
    transcript_by_audio, unmatched_transcripts = match_transcripts(directory)
    has_transcripts = any(transcript_by_audio.values())
    if transcript_by_audio and transcribed and not has_transcripts:
        raise InputError(
            f"{directory}: no audio file has a transcript file of the same name (a.txt, a.lab or "
            "a.TextGrid for a.wav); if the transcripts are in a table, pass the table's path"
        )
    if unmatched_transcripts:
        report.warnings.append(
            f"{directory}: no audio file matches {format_name_list(unmatched_transcripts, 1000)}"
        )
    cuts = []
    for audio_name, utterance_id in make_utterance_ids(list(transcript_by_audio)).items():
        with report.catch_errors():
            recording = open_recording(directory / audio_name, utterance_id)
            transcript_name = transcript_by_audio[audio_name]
            if has_transcripts and not transcript_name:
                raise InputError(
                    f"{directory / audio_name}: there is no .txt, .lab or .TextGrid file of the "
                    "same name"
                )
            speaker = audio_name.partition("/")[0] if "/" in audio_name else ""
            if transcript_name and transcript_name.lower().endswith(".textgrid"):
                cuts += read_textgrid(directory / transcript_name, recording, speaker, report)
            else:
                text = _read_transcript(directory / transcript_name) if transcript_name else None
                cuts.append(
                    make_utterance(recording.to_cut(), utterance_id, text, {"speaker": speaker})
                )
    return cuts


def _read_transcript(path: Path) -> str:
    """Read a transcript file, and normalise its whitespace.

    The label files of HTK, TIMIT and Audacity are rejected, since their times would become words.
    """
    text = read_text(path)
    matches = [_TIMED_LINE.fullmatch(line) for line in text.split("\n") if line.strip()]
    if matches and all(matches):
        times = [float(time) for match in matches if match for time in match.groups()]
        # One line such as "4 5 seconds" is a transcript.
        has_several_lines = len(times) > 2
        is_sample_range = times[0] == 0 and times[1] >= 1000
        if times == sorted(times) and (has_several_lines or is_sample_range):
            raise InputError(
                f"{path}: its lines start with two times; keep only the words, or list the "
                "segments in a table"
            )
    return " ".join(text.split())
