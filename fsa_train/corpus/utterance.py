"""Construction of the lhotse cut that represents one utterance."""

import re

from lhotse import Recording, SupervisionSegment
from lhotse.cut import Cut

from fsa_train.common.errors import InputError

MAX_OVERRUN_SECONDS = 0.5  # A segment may end this long after its recording, as in Kaldi.


def make_utterance(cut: Cut, utterance_id: str, text: str | None, fields: dict[str, str]) -> Cut:
    """Give `cut` an id and one supervision that covers all of it, and return the same cut.

    Args:
        cut: The utterance's audio.
        utterance_id: The id of the cut and of its supervision.
        text: The transcript, or None if there is none.
        fields: The "speaker", and any custom fields of the supervision. Empty values are omitted.
    """
    custom_fields = {name: value for name, value in fields.items() if value and name != "speaker"}
    cut.id = utterance_id
    cut.supervisions = [
        SupervisionSegment(
            id=utterance_id,
            recording_id=cut.recording.id,
            start=0,
            duration=cut.duration,
            channel=cut.channel,
            text=text,
            speaker=fields.get("speaker") or None,
            custom=custom_fields or None,
        )
    ]
    return cut


def extract_segment(
    recording: Recording, start: float, end: float, channel: int | None = None
) -> Cut:
    """Return an interval of a recording as a cut.

    Args:
        recording: The audio.
        start: The start in seconds.
        end: The end in seconds, or -1 for the end of the recording. An end that is at most
            `MAX_OVERRUN_SECONDS` too late is clipped.
        channel: The channel's index, or None for all channels.

    Raises:
        InputError: The interval or channel is outside the recording, or it has no samples.
    """
    full_cut = select_channel(recording, channel)
    end = full_cut.duration if end == -1 else end
    if not (
        0 <= start < min(end, full_cut.duration) and end <= full_cut.duration + MAX_OVERRUN_SECONDS
    ):
        raise InputError(
            f"{start} to {end} s is not a part of {recording.id}, whose duration is "
            f"{full_cut.duration:.2f} s"
        )
    duration = min(end, full_cut.duration) - start
    if duration * recording.sampling_rate < 1:
        raise InputError(f"{start} to {end} s of {recording.id} is shorter than one sample")
    return full_cut.truncate(offset=start, duration=duration)


def select_channel(recording: Recording, channel: int | None) -> Cut:
    """Return the entire recording as a cut of one `channel`, or of all channels if it is None."""
    if channel is not None and channel not in recording.channel_ids:
        raise InputError(f"{recording.id} has no channel {channel}; channels count from 0")
    cut = recording.to_cut()
    return cut if channel is None or recording.num_channels == 1 else cut.with_channels(channel)


def make_utterance_ids(paths: list[str]) -> dict[str, str]:
    """Return an utterance id for each of `paths`.

    The ids are the file names or, if any two of those are equal, the paths. Suffixes are removed,
    and whitespace becomes underscores.
    """
    stems = {path: re.sub(r"\.\w+$", "", path) for path in paths}
    names = {path: stem.rpartition("/")[2] for path, stem in stems.items()}
    ids = names if len(set(names.values())) == len(names) else stems
    return {path: "_".join(name.split()) for path, name in ids.items()}
