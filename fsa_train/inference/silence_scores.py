"""Restoring the frames of long silences, which are removed from a scorer's input, to its scores.

With those frames restored, the frame indices of lattices and alignments give times in the audio.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.graphs.lang import Lang

# The score of each non-silence class in a restored frame. It is finite, so that every transcript
# can still be aligned.
_NON_SILENCE_SCORE = -10.0


class FramePositions(NamedTuple):
    """The positions of a scorer's output frames in the utterance with its silences restored.

    Attributes:
        frame_indices: (T,) The increasing index of each output frame. It is empty if the utterance
            has no speech.
        frame_count: The number of frames of the utterance, including the restored ones.
    """

    frame_indices: np.ndarray
    frame_count: int


def make_silence_scores(lang: Lang) -> Tensor:
    """Return the scores (C,) of a frame that is known to be silent.

    They favour the blank under CTC, and otherwise the classes of the silence unit. If the Lang has
    neither, they favour the self-loop classes, which extend the current unit.
    """
    if lang.topology == "ctc":
        is_silence_class = lang.class_units == 0
    elif lang.silence:
        is_silence_class = lang.class_units == lang.silence
    else:
        is_silence_class = np.isin(
            np.arange(lang.num_classes), lang.topology_classes.self_loop_classes[1:]
        )
    return torch.where(torch.from_numpy(is_silence_class), 0.0, _NON_SILENCE_SCORE)


def find_frame_positions(speech_mask: np.ndarray, length: int, subsampling: int) -> FramePositions:
    """Map a scorer's output frames to their positions in the original utterance.

    Args:
        speech_mask: (N,) For each input frame or sample of the original utterance, whether the
            scorer received it.
        length: The number of frames that the scorer returned.
        subsampling: The number of input frames or samples per output frame.
    """
    speech_indices = np.flatnonzero(speech_mask)
    if not len(speech_indices):
        return FramePositions(speech_indices, length)
    removed_counts = speech_indices - np.arange(len(speech_indices))  # Before each speech index.
    output_frames = np.arange(length)
    shifts = removed_counts.take(output_frames * subsampling, mode="clip") // subsampling
    restored_count = (len(speech_mask) - len(speech_indices)) // subsampling
    return FramePositions(output_frames + shifts, length + restored_count)


def restore_silence(
    scores: Tensor, positions: Sequence[FramePositions], silence_scores: Tensor
) -> Tensor:
    """Move each frame of `scores` to its original position, and fill the gaps with silence.

    Args:
        scores: (B, T, C) The scorer's output.
        positions: The result of `find_frame_positions` for each of the B utterances.
        silence_scores: (C,) The scores of a restored frame.

    Returns:
        (B, T', C) The scores, where T' is the largest `frame_count`. If no frame was removed, the
        result is `scores` itself.
    """
    if all(len(frame_indices) == frame_count for frame_indices, frame_count in positions):
        return scores
    max_frame_count = max(frame_count for _, frame_count in positions)
    restored_scores = scores.new_empty(len(scores), max_frame_count, scores.shape[2])
    restored_scores[:] = silence_scores
    for target, source, (frame_indices, _) in zip(restored_scores, scores, positions, strict=True):
        target[torch.from_numpy(frame_indices)] = source[: len(frame_indices)]
    return restored_scores
