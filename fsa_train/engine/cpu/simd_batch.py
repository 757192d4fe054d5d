"""SIMD batches: utterances that share a graph, with one utterance in each lane of a vector."""

from typing import NamedTuple

import numpy as np

from fsa_train.engine.cpu.graph_layout import GraphLayout
from fsa_train.jit.decorators import compile_inline_without_refcount
from fsa_train.jit.simd import SIMD_WIDTH, SimdVector, allocate_vectors, load, store
from fsa_train.jit.transpose import TILE_SIZE, transpose_tile

_NARROW_WIDTHS = 1, 4, 8


class SimdBatch(NamedTuple):
    """M utterances out of B, where M is at most `SIMD_WIDTH`.

    Attributes:
        scores: (B, T, C) the scores of all B utterances.
        max_scores: (B, T) the highest score of each frame.
        utterance_indices: (M,) the index of the utterance in each lane, longest first.
        lengths: (M,) the number of frames in each lane.
    """

    scores: np.ndarray
    max_scores: np.ndarray
    utterance_indices: np.ndarray
    lengths: np.ndarray


def choose_simd_width(utterance_count: int) -> int:
    """Return the narrowest supported width for `utterance_count` lanes, at most `SIMD_WIDTH`.

    With narrow vectors, more of the graph's states fit in the fastest cache.
    """
    return next((width for width in _NARROW_WIDTHS if utterance_count <= width), SIMD_WIDTH)


def allocate_batch_vectors(batch: SimdBatch, *shape: int) -> np.ndarray:
    """Allocate an uninitialised array of `shape` vectors, in the batch's width and dtype."""
    width = choose_simd_width(len(batch.utterance_indices))
    return allocate_vectors(*shape, dtype=batch.scores.dtype, width=width)


@compile_inline_without_refcount
def count_active_lanes(batch: SimdBatch, t: int) -> int:
    """Return the number of lanes whose utterances have a frame `t`. They are the first lanes."""
    lane_count = 0
    for lane in range(len(batch.lengths)):
        lane_count += batch.lengths[lane] > t
    return lane_count


@compile_inline_without_refcount
def read_max_scores(batch: SimdBatch, t: int, scratch: np.ndarray) -> SimdVector:
    """Return each lane's highest score at frame `t`. `scratch` (width,) is overwritten."""
    store(scratch, 0, 0.0)
    for lane in range(len(batch.utterance_indices)):
        scratch[lane] = batch.max_scores[batch.utterance_indices[lane], t]
    return load(scratch, 0)


@compile_inline_without_refcount
def read_frame(
    layout: GraphLayout, batch: SimdBatch, source: np.ndarray, t: int, frame: np.ndarray
) -> None:
    """Transpose one frame of the batch's utterances into vectors.

    A lane whose utterance has ended receives its padding, which cannot affect any other lane.

    Args:
        layout: The graph, with U used classes.
        batch: The utterances to read.
        source: (B, T, C) scores or costs.
        t: The frame's index.
        frame: (U,) vectors, the output.
    """
    classes = layout.classes
    if _can_use_tiles(layout, frame):
        for first_lane in range(0, len(frame[0].lanes), TILE_SIZE):
            frame_offsets = _compute_frame_offsets(batch, t, first_lane)
            for tile_start in range(0, len(classes), TILE_SIZE):
                column = min(tile_start, len(classes) - TILE_SIZE)  # The last tiles may overlap.
                source_offsets = _shift_offsets(frame_offsets, column)
                lane_offsets = _compute_lane_offsets(frame, column, first_lane)
                transpose_tile(source, source_offsets, frame, lane_offsets)
        return
    for index in range(len(classes)):
        store(frame, index, 0.0)
    for lane in range(len(batch.utterance_indices)):
        row = source[batch.utterance_indices[lane], t]
        for index in range(len(classes)):
            frame[index].lanes[lane] = row[classes[index]]


@compile_inline_without_refcount
def write_frame(
    layout: GraphLayout, batch: SimdBatch, frame: np.ndarray, t: int, target: np.ndarray
) -> None:
    """Transpose vectors into one frame of the batch's utterances, even where it is padding.

    Args:
        layout: The graph, with U used classes.
        batch: The utterances to write.
        frame: (U,) vectors.
        t: The frame's index.
        target: (B, T, C) the output.
    """
    classes = layout.classes
    if _can_use_tiles(layout, frame):
        # Unused lanes map to the last utterance. They are written first, and it overwrites them.
        last_tile_lane = (len(batch.utterance_indices) - 1) // TILE_SIZE * TILE_SIZE
        for first_lane in range(last_tile_lane, -1, -TILE_SIZE):
            frame_offsets = _compute_frame_offsets(batch, t, first_lane)
            for tile_start in range(0, len(classes), TILE_SIZE):
                column = min(tile_start, len(classes) - TILE_SIZE)
                lane_offsets = _compute_lane_offsets(frame, column, first_lane)
                transpose_tile(frame, lane_offsets, target, _shift_offsets(frame_offsets, column))
        return
    for lane in range(len(batch.utterance_indices)):
        row = target[batch.utterance_indices[lane], t]
        for index in range(len(classes)):
            row[classes[index]] = frame[index].lanes[lane]


@compile_inline_without_refcount
def _can_use_tiles(layout: GraphLayout, frame: np.ndarray) -> bool:
    """Return whether the vectors are a tile wide, and the used classes are 0 to U - 1 (U >= 8)."""
    class_count = len(layout.classes)
    return (
        len(frame[0].lanes) >= TILE_SIZE
        and class_count >= TILE_SIZE
        and layout.classes[class_count - 1] == class_count - 1
    )


@compile_inline_without_refcount
def _compute_frame_offsets(batch: SimdBatch, t: int, first_lane: int) -> tuple[int, ...]:
    """Return the flat offsets of frame `t` in (B, T, C), for 8 lanes from `first_lane`.

    Unused lanes repeat the offset of the last utterance.
    """
    _, num_frames, num_classes = batch.scores.shape
    last_lane = len(batch.utterance_indices) - 1

    def compute_offset(step: int) -> int:
        utterance = batch.utterance_indices[min(first_lane + step, last_lane)]
        return (utterance * num_frames + t) * num_classes

    # numba cannot build a tuple in a loop.
    return (
        compute_offset(0),
        compute_offset(1),
        compute_offset(2),
        compute_offset(3),
        compute_offset(4),
        compute_offset(5),
        compute_offset(6),
        compute_offset(7),
    )


@compile_inline_without_refcount
def _compute_lane_offsets(frame: np.ndarray, first_vector: int, lane: int) -> tuple[int, ...]:
    """Return the flat offsets of `lane` in 8 consecutive vectors of `frame` from `first_vector`."""
    width = len(frame[0].lanes)
    offsets = 0, width, 2 * width, 3 * width, 4 * width, 5 * width, 6 * width, 7 * width
    return _shift_offsets(offsets, first_vector * width + lane)


@compile_inline_without_refcount
def _shift_offsets(offsets: tuple[int, ...], shift: int) -> tuple[int, ...]:
    """Return the 8 `offsets` with `shift` added to each."""
    return (
        offsets[0] + shift,
        offsets[1] + shift,
        offsets[2] + shift,
        offsets[3] + shift,
        offsets[4] + shift,
        offsets[5] + shift,
        offsets[6] + shift,
        offsets[7] + shift,
    )
