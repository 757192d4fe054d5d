"""Speech detection, so that the amount, position and level of silence do not affect recognition.

Speech is distinguished from silence by its modulation and not by its level, so a quiet speaker next
to a loud one is still detected. These terms are used:

- A band is a group of adjacent mel bins, and a level is a mean log energy in decibels. There are K
  bands and T frames.
- A frame's prominence is its level minus the higher of the minima before and after it.
- A margin is the part of a pause, on each side of speech, that a scorer receives.
- A splice is an abrupt change of the background, such as the start of inserted zeros. It ends a
  margin early.
- A plateau is a run of frames with a steady level, and its ripple is the range of their levels.
- A section is a part of an utterance with one background, which is normalised separately.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import avg_pool1d, max_pool1d

_DECIBELS_PER_NAT = 10 / np.log(10)
_BAND_COUNT = 4

# These durations are in frames of 10 ms.
_SMOOTHING_RADIUS = 3
_PLATEAU_RADIUS = 2  # The radius of the plateau on each side of a splice.
_SPLICE_RADIUS = 2  # Within this radius of a splice, a frame's analysis window crosses it.
_WORD_FRAMES = 50
_MARGIN_FRAMES = 50
_MIN_PAUSE_FRAMES = 15  # A shorter gap within an utterance may be the closure of a stop consonant.
_MIN_SECTION_FRAMES = 100
_REFERENCE_RADIUS = 1000  # The reference level is that of the loudest speech within this radius.

# These levels are in decibels.
_MIN_PROMINENCE = 6.0  # Speech exceeds this prominence in at least one band.
_MAX_SPEECH_DEPTH = 25.0  # A sound further below the reference level needs more prominence.
_SUFFICIENT_PROMINENCE = 15.0  # This mean prominence over all bands suffices at any level.
_MAX_RIPPLE = 4.0
_MIN_DROP = 12.0  # A fall this far below all of the last second, in every band, is a splice.
_MIN_STEP = 7.0  # Two backgrounds differ by more than this in at least one band.


class SpeechFrames(NamedTuple):
    """The frames of an utterance that a scorer receives.

    Attributes:
        mask: (T,) whether each frame is speech or a margin. It is all false if there is no speech.
        section_starts: The index, among the selected frames, at which each section after the first
            starts.
    """

    mask: np.ndarray
    section_starts: list[int]


def detect_speech(filterbanks: np.ndarray) -> SpeechFrames:
    """Find the frames that are speech or its margins, and divide them into sections.

    Args:
        filterbanks: (T, F) natural logarithms of mel energies, with F >= 4.

    Returns:
        The selected frames and their sections.
    """
    bands = np.stack([band.mean(1) for band in np.array_split(filterbanks, _BAND_COUNT, 1)])
    bands *= _DECIBELS_PER_NAT
    # Inserted zeros are removed first, so that the result for the other frames is unaffected.
    nonzero_indices = np.flatnonzero(~_find_inserted_zeros(filterbanks))
    mask = np.zeros(len(filterbanks), bool)
    if not len(nonzero_indices):
        return SpeechFrames(mask, [])
    bands = bands[:, nonzero_indices]
    is_speech = _find_prominent_frames(bands)
    if not is_speech.any():
        return SpeechFrames(mask, [])
    frame_count = len(is_speech)
    for start, end in _find_runs(~is_speech):
        is_speech[start:end] = start > 0 and end < frame_count and end - start < _MIN_PAUSE_FRAMES

    # The margin before speech is found in the same way as the one after it, in reversed time.
    forward_splices = _find_splices(bands, is_speech)
    backward_splices = _find_splices(bands[:, ::-1], is_speech[::-1])
    is_selected = np.ones_like(is_speech)
    pause_centres = []
    for start, end in _find_runs(~is_speech):
        follows_speech = start > 0
        precedes_speech = end < frame_count
        skip_start = _find_margin_end(forward_splices, start, end) if follows_speech else 0
        skip_end = frame_count
        if precedes_speech:
            skip_end -= _find_margin_end(backward_splices, frame_count - end, frame_count - start)
        is_selected[skip_start:skip_end] = False
        if follows_speech and precedes_speech:
            pause_centres.append((skip_start + skip_end) // 2)
    mask[nonzero_indices] = is_selected
    candidate_starts = np.cumsum(is_selected)[pause_centres]
    return SpeechFrames(mask, _select_section_starts(bands[:, is_selected], candidate_starts))


def compute_sliding_max(values: np.ndarray, radius: int) -> np.ndarray:
    """Return the maximum within `radius` along the last axis of `values` (..., T), as float32."""
    tensor = torch.from_numpy(values).float()
    return max_pool1d(tensor[None], 2 * radius + 1, 1, radius)[0].numpy()


def _compute_sliding_mean(bands: np.ndarray, radius: int) -> np.ndarray:
    """Return the (K, T) means of `bands` (K, T) within `radius` frames of each frame."""
    tensor = torch.from_numpy(bands)
    return avg_pool1d(tensor, 2 * radius + 1, 1, radius, count_include_pad=False).numpy()


def _find_runs(mask: np.ndarray) -> np.ndarray:
    """Return the (N, 2) start and exclusive end of each run of true values in `mask` (T,)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def _find_inserted_zeros(filterbanks: np.ndarray) -> np.ndarray:
    """Return a (T,) mask of the frames that overlap digital silence in a pause or at either end."""
    is_zero = np.zeros(len(filterbanks), bool)
    for start, end in _find_runs(np.ptp(filterbanks, axis=1) == 0):
        if end - start >= _MIN_PAUSE_FRAMES // 2 or start == 0 or end == len(is_zero):
            is_zero[max(start - 1, 0) : end + 1] = True
    return is_zero


def _find_prominent_frames(bands: np.ndarray) -> np.ndarray:
    """Return a (T,) mask of the frames of `bands` (K, T) that are prominent enough to be speech."""
    bands = _compute_sliding_mean(bands, _SMOOTHING_RADIUS)
    levels = bands.mean(0)
    # The reference is a mean over a word's duration, so that an impulse does not mask speech.
    reference_levels = compute_sliding_max(
        _compute_sliding_mean(levels[None], _WORD_FRAMES // 2)[0], _REFERENCE_RADIUS
    )
    # Speech may be cut off at either end, so each band is padded with its minimum.
    edge_padding = bands.min(1, keepdims=True).repeat(_WORD_FRAMES // 2, 1)
    minima = -compute_sliding_max(
        -np.concatenate([edge_padding, bands, edge_padding], 1), _WORD_FRAMES // 2
    )
    prominences = bands - np.maximum(minima[:, :-_WORD_FRAMES], minima[:, _WORD_FRAMES:])
    is_prominent = prominences.max(0) > _MIN_PROMINENCE
    for start, end in _find_runs(is_prominent):
        excess_depth = reference_levels[start] - levels[start:end].max() - _MAX_SPEECH_DEPTH
        required_prominence = min(_MIN_PROMINENCE + 2 * excess_depth, _SUFFICIENT_PROMINENCE)
        is_prominent[start:end] = (
            excess_depth < 0 or prominences[:, start:end].mean(0).max() > required_prominence
        )
    # A long steady sound near the maximum level has no prominence, but counts as speech.
    is_sustained = levels > max(levels.max() - _MIN_PROMINENCE, levels.min() + _MIN_PROMINENCE)
    return is_prominent | is_sustained


def _find_splices(bands: np.ndarray, is_speech: np.ndarray) -> np.ndarray:
    """Return a (T,) mask of the splices in `bands` (K, T), given the (T,) mask `is_speech`."""
    frame_count = bands.shape[1]
    # The plateaus before and after a frame are centred this many frames away from it.
    offset = _SPLICE_RADIUS + _PLATEAU_RADIUS
    padding = (offset + _WORD_FRAMES, offset)
    padded_bands = np.pad(bands, ((0, 0), padding), "edge")
    preceding_plateaus = slice(_WORD_FRAMES, _WORD_FRAMES + frame_count)
    means = _compute_sliding_mean(padded_bands, _PLATEAU_RADIUS)
    means_before = means[:, preceding_plateaus]
    means_after = means[:, -frame_count:]

    # A fricative is steady too, but it lies above the lowest level of the last second of speech.
    # Earlier pauses are excluded, since they may be inserted silence themselves.
    is_near_pause = np.pad(compute_sliding_max(~is_speech, 2 * offset), padding)
    speech_minima = -compute_sliding_max(np.where(is_near_pause, -np.inf, -means), _WORD_FRAMES)
    recent_minima = -compute_sliding_max(-means, _MIN_PAUSE_FRAMES)
    recent_minima = recent_minima[:, _WORD_FRAMES - _MIN_PAUSE_FRAMES :]
    floors = np.minimum(speech_minima[:, :frame_count], recent_minima[:, :frame_count])
    is_background = (means_before - floors).max(0) < _MAX_RIPPLE

    levels = padded_bands.mean(0)
    maxima, negated_minima = compute_sliding_max(np.stack([levels, -levels]), _PLATEAU_RADIUS)
    is_steady = (maxima + negated_minima)[preceding_plateaus] < _MAX_RIPPLE

    step_sizes = np.abs(means_before - means_after).max(0)
    is_step = is_background & is_steady & (step_sizes > _MIN_STEP)
    # A drop occurs where silence is inserted directly after speech, with no pause before it.
    is_drop = (floors - means_after).min(0) > _MIN_DROP
    is_near_splice = compute_sliding_max(is_step | is_drop, _SPLICE_RADIUS) > 0
    return is_near_splice & (step_sizes > 0.9 * compute_sliding_max(step_sizes, offset))


def _find_margin_end(is_splice: np.ndarray, start: int, end: int) -> int:
    """Return the end of the margin after speech, in the pause from frame `start` to `end`."""
    # Smoothing has widened the speech, so a splice may lie before `start`.
    search_start = max(start - _SMOOTHING_RADIUS - _SPLICE_RADIUS, 0)
    splice_indices = search_start + np.flatnonzero(is_splice[search_start:end])
    margin_end = min(start + _MARGIN_FRAMES, end)
    return min(margin_end, splice_indices[0] + 1) if len(splice_indices) else margin_end


def _select_section_starts(bands: np.ndarray, candidates: np.ndarray) -> list[int]:
    """Return the frames among `candidates` (N,) where the background of `bands` (K, T) changes."""
    starts = [0]
    for frame in candidates.tolist():
        if starts[-1] + _MIN_SECTION_FRAMES <= frame <= bands.shape[1] - _MIN_SECTION_FRAMES:
            bands_before = bands[:, frame - _MIN_SECTION_FRAMES : frame]
            bands_after = bands[:, frame : frame + _MIN_SECTION_FRAMES]
            background_before = np.quantile(bands_before, 0.1, axis=1)
            background_after = np.quantile(bands_after, 0.1, axis=1)
            if np.abs(background_before - background_after).max() > _MIN_STEP:
                starts.append(frame)
    return starts[1:]
