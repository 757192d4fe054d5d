"""The reader for Praat TextGrids with one tier per speaker, as in the Montreal Forced Aligner."""

import re
from pathlib import Path

from lhotse import Recording
from lhotse.cut import Cut

from fsa_train.common.errors import InputError, format_name_list
from fsa_train.corpus.utterance import extract_segment, make_utterance
from fsa_train.corpus.validation_report import ValidationReport

_ALIGNMENT_TIER = re.compile(r"(.* - )?(?P<level>word|phone)s?", re.IGNORECASE)


def read_textgrid(
    path: Path, recording: Recording, speaker: str, report: ValidationReport
) -> list[Cut]:
    """Return a cut for each interval with text, whose speaker is the name of its tier.

    In a stereo recording with an even number of speaker tiers, the first half of the tiers is in
    the first channel, and the rest in the second. An aligner's output, which has only word and
    phone tiers, is one utterance by `speaker`.

    Args:
        path: The TextGrid.
        recording: The audio that it annotates.
        speaker: The speaker of an aligner's output, or "" if it is unknown.
        report: Receives an error for each interval that is outside the recording.

    Raises:
        InputError: The file is unreadable, or has neither speaker tiers nor exactly one word tier.
    """
    from praatio import textgrid

    try:
        grid = textgrid.openTextgrid(
            str(path), includeEmptyIntervals=False, reportingMode="silence"
        )
    except Exception as error:  # praatio's parser raises errors of many types.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{path}: cannot be read as a TextGrid: {cause}") from error
    tiers = [
        tier
        for tier in grid.tiers
        if isinstance(tier, textgrid.IntervalTier) and tier.name.strip().lower() != "notes"
    ]
    matches = (_ALIGNMENT_TIER.fullmatch(tier.name.strip()) for tier in tiers)
    levels = [match["level"].lower() if match else None for match in matches]
    speaker_tiers = [tier for tier, level in zip(tiers, levels, strict=True) if not level]
    if not speaker_tiers:
        if levels.count("word") != 1:
            raise InputError(
                f"{path}: expected an interval tier for each speaker; it has "
                f"{format_name_list(map(repr, grid.tierNames)) or 'no tiers'}"
            )
        text = " ".join(entry.label for entry in tiers[levels.index("word")].entries)
        return [make_utterance(recording.to_cut(), recording.id, text, {"speaker": speaker})]
    has_speaker_channels = recording.num_channels == 2 and len(speaker_tiers) % 2 == 0
    cuts = []
    for index, tier in enumerate(speaker_tiers):
        channel = 2 * index // len(speaker_tiers) if has_speaker_channels else None
        for start, end, label in tier.entries:
            with report.catch_errors(f"{path}: tier {tier.name!r}"):
                cut = extract_segment(recording, start, end, channel)
                utterance_id = (
                    f"{recording.id}-{'_'.join(tier.name.split())}-{round(1000 * start):08}"
                )
                fields = {"speaker": tier.name.strip()}
                cuts.append(make_utterance(cut, utterance_id, " ".join(label.split()), fields))
    if not any(tier.entries for tier in speaker_tiers):
        report.warnings.append(f"{path}: no interval has text")
    return cuts
