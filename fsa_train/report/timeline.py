"""The layout of a word lattice as a timeline, in which each word is a bar along a time axis."""

import bisect
from typing import NamedTuple

import numpy as np

from fsa_train.lattice.arcs import split_multiword_arcs
from fsa_train.lattice.lattice import Lattice

_MAX_ROWS = 8
# Every bar with at least this posterior is considered for a row, but only a limited number of the
# others are.
_LOW_POSTERIOR = 0.1
_MAX_LOW_POSTERIOR_BARS = 3000
_PIXELS_PER_CHARACTER = 7.5
_PIXELS_PER_SECOND = 260
_PIXELS_PER_ARC = 90  # The scale of a lattice that has no times.
_SECONDS_PER_TICK = 0.5


class Bar(NamedTuple):
    """One word of a timeline, which stands for all its arcs that cover about the same time.

    Attributes:
        text: The word.
        left: The position of the left edge, in pixels.
        width: The width, in pixels.
        row: The index of the row, from the top.
        posterior: The sum of the arcs' posteriors.
    """

    text: str
    left: float
    width: float
    row: int
    posterior: float


class Timeline(NamedTuple):
    """The bars and the time axis of one lattice.

    Attributes:
        bars: The bars, in order of decreasing posterior.
        ticks: The position in pixels and the label of each tick of the time axis.
        width: The total width, in pixels.
        row_count: The number of rows in use, which is at least 1.
        omitted_count: The number of bars that are omitted for lack of space.
    """

    bars: list[Bar]
    ticks: list[tuple[float, str]]
    width: float
    row_count: int
    omitted_count: int


class _WordSpan(NamedTuple):
    """Merged arcs of one word. `start` and `end` are frames, or depths in an untimed lattice."""

    posterior: float
    start: int
    end: int
    word_id: int


def build_timeline(lattice: Lattice) -> Timeline:
    """Lay out a single word lattice.

    In order of decreasing posterior, each bar goes into the top row that has space for it. If the
    lattice has no times, the depth of each state serves as its time.
    """
    lattice = Lattice(
        split_multiword_arcs(lattice.fsa), lattice.ids, lattice.partial, lattice.frame_shift
    )
    has_times = bool(lattice.lengths.any())
    if has_times:
        starts = lattice.start.cpu().numpy()
        ends = lattice.end.cpu().numpy()
        pixels_per_step = _PIXELS_PER_SECOND * lattice.frame_shift
    else:
        starts, ends = _compute_arc_depths(lattice)
        pixels_per_step = _PIXELS_PER_ARC
    word_ids = lattice.aux_labels.cpu().numpy()
    posteriors = lattice.arc_posteriors().detach().cpu().numpy()
    spans = _merge_arcs(word_ids, starts, ends, posteriors)

    word_symbols = lattice.word_symbols
    # Each row is a sorted list of the pixel ranges that its bars and their labels occupy.
    rows: list[list[tuple[float, float]]] = [[] for _ in range(_MAX_ROWS)]
    bars = []
    high_posterior_count = sum(span.posterior >= _LOW_POSTERIOR for span in spans)
    for posterior, start, end, word_id in spans[: high_posterior_count + _MAX_LOW_POSTERIOR_BARS]:
        text = str(word_id) if word_symbols is None else word_symbols[word_id]
        left = start * pixels_per_step
        right = max(end * pixels_per_step, left + _PIXELS_PER_CHARACTER * len(text) + 4)
        for row_index, row in enumerate(rows):
            if _is_range_free(row, left, right):
                bisect.insort(row, (left, right))
                bar_width = max((end - start) * pixels_per_step - 1, 2)
                bars.append(Bar(text, left, bar_width, row_index, min(posterior, 1)))
                break

    last_step = float(ends.max(initial=0))
    ticks = []
    if has_times:
        tick_seconds = np.arange(0, last_step * lattice.frame_shift + 1e-9, _SECONDS_PER_TICK)
        ticks = [(seconds * _PIXELS_PER_SECOND, f"{seconds:g} s") for seconds in tick_seconds]
    width = max([last_step * pixels_per_step, *(right for row in rows for _, right in row)]) + 40
    row_count = max(1, len([row for row in rows if row]))
    return Timeline(bars, ticks, width, row_count, omitted_count=len(spans) - len(bars))


def _compute_arc_depths(lattice: Lattice) -> tuple[np.ndarray, np.ndarray]:
    """Return the depths (A,) of the arcs' source states and of their destination states.

    A state's depth is the number of arcs on the longest path to it. One pass suffices, because the
    arcs are in topological order.
    """
    depths = np.zeros(lattice.num_states[0], np.int64)
    src_states = lattice.src.tolist()
    dst_states = lattice.dst.tolist()
    for src, dst in zip(src_states, dst_states, strict=True):
        depths[dst] = max(depths[dst], depths[src] + 1)
    return depths[src_states], depths[dst_states]


def _merge_arcs(
    word_ids: np.ndarray, starts: np.ndarray, ends: np.ndarray, posteriors: np.ndarray
) -> list[_WordSpan]:
    """Merge the arcs of each word that overlap in time, and sort by decreasing posterior.

    Repeatedly, the most probable remaining arc absorbs the arcs of its word whose midpoints lie
    within it. The arguments have shape (A,), and the times are integers.
    """
    # The sort key is the word and then twice the midpoint, so that the arcs that one arc absorbs
    # form a contiguous range.
    word_offsets = word_ids.astype(np.int64) * (2 * int(ends.max(initial=0)) + 1)
    keys = word_offsets + starts + ends
    order = np.argsort(keys)
    sorted_keys = keys[order]
    lower_bounds = sorted_keys.searchsorted(word_offsets + 2 * starts, "left")
    upper_bounds = sorted_keys.searchsorted(word_offsets + 2 * ends, "right")
    is_remaining = word_ids > 0
    spans = []
    for arc in np.argsort(-posteriors, kind="stable").tolist():
        if is_remaining[arc]:
            covered_arcs = order[lower_bounds[arc] : upper_bounds[arc]]
            posterior = float(posteriors[covered_arcs[is_remaining[covered_arcs]]].sum())
            is_remaining[covered_arcs] = False
            spans.append(_WordSpan(posterior, int(starts[arc]), int(ends[arc]), int(word_ids[arc])))
    return sorted(spans, reverse=True)


def _is_range_free(row: list[tuple[float, float]], left: float, right: float) -> bool:
    """Return whether the range overlaps no range of the sorted `row` by more than one pixel."""
    index = bisect.bisect(row, (left, right))
    neighbors = row[max(index - 1, 0) : index + 1]
    return all(right <= start + 1 or end <= left + 1 for start, end in neighbors)
