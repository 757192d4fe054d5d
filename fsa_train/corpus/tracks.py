"""Uniform access to the recordings of lhotse's plain and mixed cuts.

A `MixedCut` is a sum of tracks. A data cut is a cut or track that has a recording or features, as
opposed to padding.
"""

from collections.abc import Callable, Iterable
from typing import Any

from lhotse import Recording
from lhotse.cut import Cut, MixedCut, PaddingCut
from lhotse.utils import fastcopy


def get_data_cuts(cut: Cut) -> list[Cut]:
    """Return the tracks of a `MixedCut` without its padding, or else the cut itself."""
    if isinstance(cut, MixedCut):
        return [data_cut for track in cut.tracks for data_cut in get_data_cuts(track.cut)]
    return [] if isinstance(cut, PaddingCut) else [cut]


def get_speech_cut(cut: Cut) -> Cut:
    """Return the track of a `MixedCut` that has its supervision, or else the cut itself."""
    return max(get_data_cuts(cut), key=lambda data_cut: len(data_cut.supervisions))


def list_source_types(cuts: Iterable[Cut]) -> set[str]:
    """Return the types of the cuts' audio sources, such as "file", "command" and "url"."""
    return {
        source.type
        for cut in cuts
        for data_cut in get_data_cuts(cut)
        if data_cut.has_recording
        for source in data_cut.recording.sources
    }


def map_recordings(cut: Cut, function: Callable[[Recording], Recording]) -> Cut:
    """Return a copy of the cut with `function` applied to the recording of each track."""
    if isinstance(cut, MixedCut):
        tracks = [fastcopy(track, cut=map_recordings(track.cut, function)) for track in cut.tracks]
        return fastcopy(cut, tracks=tracks)
    return cut if isinstance(cut, PaddingCut) else fastcopy(cut, recording=function(cut.recording))


def get_transform_values(recording: Recording, names: tuple[str, ...], parameter: str) -> list[Any]:
    """Return the value of `parameter` in each transform whose class name is in `names`."""
    descriptions = (
        transform if isinstance(transform, dict) else transform.to_dict()
        for transform in recording.transforms or []
    )
    return [
        description["kwargs"][parameter]
        for description in descriptions
        if description["name"] in names
    ]
