"""Tests of the layout of a lattice as a timeline."""

import time
import timeit

import numpy as np
from reference import make_sentence_lattice

from fsa_train.report import timeline


def test_merging_arcs_matches_a_quadratic_reference():
    rng = np.random.default_rng(0)
    word_ids = rng.integers(0, 4, 300)
    starts = rng.integers(0, 200, 300)
    ends = starts + rng.integers(0, 20, 300)
    posteriors = rng.random(300)
    arcs = sorted(zip(posteriors, starts, ends, word_ids, strict=True), reverse=True)
    expected = []  # Each span is [posterior, start, end, word_id].
    for posterior, start, end, word_id in arcs:
        midpoint = (start + end) / 2
        covering_spans = [
            span for span in expected if span[3] == word_id and span[1] <= midpoint <= span[2]
        ]
        if covering_spans:
            covering_spans[0][0] += posterior
        elif word_id:
            expected.append([posterior, start, end, word_id])
    actual = timeline._merge_arcs(word_ids, starts, ends, posteriors)
    np.testing.assert_allclose(actual, sorted(expected, reverse=True))


def test_building_a_timeline_takes_linear_time():
    def measure_seconds(word_count):
        lattice = make_sentence_lattice([" ".join(["a"] * word_count)], [1.0], ["a"])
        assert len(timeline.build_timeline(lattice).bars) == word_count
        # timeit disables the garbage collector, whose time depends on what other tests allocated.
        timer = timeit.Timer(lambda: timeline.build_timeline(lattice), timer=time.process_time)
        return min(timer.repeat(repeat=3, number=1))

    assert measure_seconds(16000) < 20 * measure_seconds(2000)  # Quadratic time would give 64.
