"""A split of a corpus (train, dev or test), and the order of its utterances in their sessions.

A session is a conversation or another sequence of utterances on one timeline. An utterance's
history is the utterances that precede it in its session, which some scorers receive as input.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from lhotse.cut import Cut

from fsa_train.corpus.tracks import get_speech_cut

COPY_OF_FIELD = "copy_of"  # The utterance's entry in Kaldi's `utt2uniq`.
AUDIO_GROUP_FIELD = "audio_group"  # Shared by utterances whose samples are equal or overlap.

_SPEED_AFFIXES = re.compile(r"^(sp\d+\.\d+-)+|(_sp\d+\.\d+)+$")
_SPEED_FACTOR = re.compile(r"(?:_|^|(?<=\d-))sp(\d+\.\d+)")

# The field names are stored in a feature store's `index.npz`.
_SESSION_TIME_DTYPE = np.dtype([("duration", "f8"), ("end", "f8"), ("previous", "i8")])


@dataclass(frozen=True)
class CorpusSplit:
    """N utterances, of which M are selected.

    Iteration and `len` cover only the selected utterances, but any of the N may be in a history.

    Attributes:
        cuts: All N utterances.
        times: (N,) records from `compute_session_times`.
        selected_indices: (M,) indices into `cuts`.
        features: (T, F) features for each of the N utterances, or None if they are not stored.
    """

    cuts: Sequence[Cut]
    times: np.ndarray
    selected_indices: np.ndarray
    features: Sequence[np.ndarray] | None = None

    @staticmethod
    def from_cuts(cuts: Sequence[Cut]) -> "CorpusSplit":
        """Return a split without stored features, in which all of `cuts` are selected."""
        return CorpusSplit(cuts, compute_session_times(cuts), np.arange(len(cuts)))

    def __len__(self) -> int:
        return len(self.selected_indices)

    def __iter__(self) -> Iterator[Cut]:
        return (self.cuts[index] for index in self.selected_indices)

    def select_utterances(self, mask: Iterable[bool]) -> "CorpusSplit":
        """Return a copy that selects those of the M utterances whose value in `mask` is true."""
        is_selected = np.fromiter(mask, bool, len(self))
        return dataclasses.replace(self, selected_indices=self.selected_indices[is_selected])

    @property
    def durations(self) -> np.ndarray:
        """The (M,) durations of the selected utterances, in seconds."""
        return self.times["duration"][self.selected_indices]

    def get_history_indices(self, index: int, max_count: int) -> list[int]:
        """Return the indices of the last `max_count` utterances before `cuts[index]`, oldest first.

        An utterance that starts earlier but ends later is excluded, since it contains future audio.
        """
        end_times = self.times["end"]
        previous_indices = self.times["previous"]
        history_indices: list[int] = []
        candidate_index = previous_indices[index]
        while candidate_index >= 0 and len(history_indices) < max_count:
            if end_times[candidate_index] <= end_times[index] + 1e-6:
                history_indices.append(int(candidate_index))
            candidate_index = previous_indices[candidate_index]
        return history_indices[::-1]


def get_field(cut: Cut, name: str) -> str | None:
    """Return a field of the utterance, such as "speaker", "session" or "domain", or else None.

    The supervision takes precedence over the cut, and a custom field over an attribute.
    """
    for item in (*cut.supervisions[:1], cut):
        value = (item.custom or {}).get(name, vars(item).get(name))
        if value not in (None, ""):
            return str(value)
    return None


def strip_speed_affixes(name: str) -> str:
    """Remove Kaldi's prefix `sp0.9-` and lhotse's suffix `_sp0.9` from an id."""
    return _SPEED_AFFIXES.sub("", name)


def parse_speed_factors(name: str) -> tuple[float, ...]:
    """Return the speed factors in an id's affixes."""
    return tuple(map(float, _SPEED_FACTOR.findall(name)))


def get_original_id(cut: Cut) -> str:
    """Return the id that the cut shares with its copies at other speeds."""
    return strip_speed_affixes(cut.id)


class _SessionPosition(NamedTuple):
    """An utterance's sort key. `start` and `duration` are in seconds within its file."""

    session: tuple[str, tuple[float, ...]]  # The name and the speed factors.
    file: tuple[str, str]  # The name with zero-padded numbers, and the name itself.
    start: float
    duration: float
    cut_index: int


def compute_session_times(cuts: Iterable[Cut]) -> np.ndarray:
    """Arrange N utterances on the timelines of their sessions.

    A session's recordings follow one another in the natural order of their names (r9 before r10).
    Without a `session` field, each recording is a session. Recordings with the same `file` field
    are simultaneous channels. Copies at another speed form separate sessions.

    Returns:
        (N,) records with the fields "duration" in seconds, "end" in seconds from the start of the
        session, and "previous": the index of the session's utterance that starts before, or -1.
    """
    positions = sorted(_get_session_position(cut, index) for index, cut in enumerate(cuts))
    times = np.zeros(len(positions), _SESSION_TIME_DTYPE)
    previous = None
    file_start = 0.0
    session_end = 0.0
    for position in positions:
        if previous is None or position.session != previous.session:
            previous_index = -1
            file_start = 0.0
            session_end = 0.0
        else:
            previous_index = previous.cut_index
            if position.file != previous.file:
                file_start = session_end
        end = file_start + position.start + position.duration
        times[position.cut_index] = position.duration, end, previous_index
        session_end = max(session_end, end)
        previous = position
    return times


def _get_session_position(cut: Cut, index: int) -> _SessionPosition:
    speech_cut = get_speech_cut(cut)
    file_name = get_field(cut, "file") or speech_cut.recording_id or cut.id
    speeds = parse_speed_factors(speech_cut.recording_id or "") or parse_speed_factors(cut.id)
    padded_name = re.sub(r"\d+", lambda digits: digits[0].zfill(24), file_name)
    session_name = get_field(cut, "session") or file_name
    return _SessionPosition(
        (session_name, speeds), (padded_name, file_name), speech_cut.start, cut.duration, index
    )
