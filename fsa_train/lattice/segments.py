"""The phones or words of frame lattices with their times, in time linear in the number of arcs.

A segment is a unit or a word, together with the blanks that follow it. `Lattice.phones` and
`Lattice.words` make an arc for every pair of states at which a segment can start and end, which is
quadratic in a lattice's density. Here a segment is instead represented by the one arc that
determines its label: the arc that starts the unit, or that outputs the word. Its times are those
that it has on the best path through that arc.

The lattices must come from graphs that a `Lang` compiled, as these output each word on the arc that
starts its last unit. Everything is tensor code on the lattices' device.
"""

import torch
from torch import Tensor

from fsa_train.engine.acyclic import compute_state_scores, replace_nan_scores
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import gather_rows
from fsa_train.graphs.lang import Lang
from fsa_train.lattice.arcs import get_dag, get_utterance_indices
from fsa_train.lattice.host.mpe_accuracy import Spans
from fsa_train.lattice.host.word_alignment import get_class_tables, mark_unit_starts


class _BestPaths:
    """The best path from the start state to each state or, if `reverse`, from it to the final one.

    Attributes:
        arcs: (S,) the arc of that path that touches the state, or A if there is none.
    """

    def __init__(self, fsa: Fsa, reverse: bool, max_length: int) -> None:
        dag = get_dag(fsa)
        near_states, far_states = (dag.src, dag.dst) if reverse else (dag.dst, dag.src)
        scores = replace_nan_scores(fsa.scores.detach())
        state_scores = compute_state_scores(dag, scores, reverse, tropical=True)
        path_scores = state_scores.index_select(0, far_states) + scores
        # A back end may round its state scores, so the maxima are taken again for the comparison.
        best_scores = torch.full_like(state_scores, -torch.inf)
        best_scores.scatter_reduce_(0, near_states, path_scores, "amax")
        is_best = path_scores == best_scores.index_select(0, near_states)
        arc_indices = torch.arange(fsa.num_arcs, device=fsa.device).where(is_best, fsa.num_arcs)
        self.arcs = arc_indices.new_full(state_scores.shape, fsa.num_arcs)
        self.arcs.scatter_reduce_(0, near_states, arc_indices, "amin")
        self._next_states = self.gather(far_states, 0)
        self._max_length = max_length

    def gather(self, arc_values: Tensor, default: int) -> Tensor:
        """Return (S,) the entry of `arc_values` (A,) for each of `arcs`, or else `default`."""
        return torch.cat([arc_values, arc_values.new_full((1,), default)]).index_select(
            0, self.arcs
        )

    def find_nearest(self, is_marked: Tensor, arc_values: Tensor, default: int) -> Tensor:
        """Return (S,) the value of the marked arc that is nearest to each state on its best path.

        Each round of pointer jumping doubles the distance that a state's pointer covers.

        Args:
            is_marked: (A,) booleans.
            arc_values: (A,) a value for each arc.
            default: The result for a path with no marked arc.
        """
        states = torch.arange(len(self.arcs), device=self.arcs.device)
        pointers = states.where(self.gather(is_marked, True), self._next_states)
        for _ in range(self._max_length.bit_length()):
            pointers = pointers.index_select(0, pointers)
        return self.gather(arc_values, default).index_select(0, pointers)


def find_segments(fsa: Fsa, lang: Lang, max_length: int, by_words: bool) -> tuple[Tensor, Spans]:
    """Find the segments of frame lattices.

    Args:
        fsa: B frame lattices.
        lang: The `Lang` that compiled their graph.
        max_length: An upper bound on the number of frames of a lattice.
        by_words: Whether a segment is a word, and not a unit.

    Returns:
        (N,) the arc that represents each segment, and the N segments. Leading blanks are a segment
        with the label 0, and so is silence among words.
    """
    dag = get_dag(fsa)
    class_units, start_types = (
        torch.from_numpy(table).to(fsa.device) for table in get_class_tables(fsa, lang)
    )
    is_final = fsa.labels < 0
    classes = fsa.labels.clamp(min=0)
    units = class_units.index_select(0, classes)
    arc_start_types = start_types.index_select(0, classes)
    # All the arcs into a state have one class wherever that decides whether a unit starts.
    previous_classes = classes.new_full((int(dag.state_offsets[-1]),), -1)
    previous_classes.scatter_reduce_(0, dag.dst, classes, "amax")
    is_new_class = classes != previous_classes.index_select(0, dag.src)
    starts_unit = ~is_final & mark_unit_starts(arc_start_types, is_new_class)
    starts_leading_blanks = (fsa.src == 0) & (units == 0) & ~is_final

    if by_words:
        words = fsa.get_arc_words()  # An arc has at most one.
        labels = gather_rows(words.values, words.offsets[:-1].where(words.offsets.diff() > 0, -1))
        is_last_unit = (labels > 0) | (starts_unit & (units == lang.silence))
        prefixes = _BestPaths(fsa, False, max_length)
        is_between_words = prefixes.find_nearest(starts_unit, is_last_unit, True)
        starts_word = starts_unit & is_between_words.index_select(0, dag.src)
        word_starts = prefixes.find_nearest(starts_word, fsa.start, 0)
        start = fsa.start.where(starts_word, word_starts.index_select(0, dag.src))
        arcs = (is_last_unit | starts_leading_blanks).nonzero()[:, 0]
    else:
        labels = units
        start = fsa.start
        arcs = (starts_unit | starts_leading_blanks).nonzero()[:, 0]

    suffixes = _BestPaths(fsa, True, max_length)
    unit_ends = suffixes.find_nearest(starts_unit | is_final, fsa.start, 0)
    end = unit_ends[dag.dst[arcs]].maximum(fsa.end[arcs])  # A final arc can output a word.
    return arcs, Spans(get_utterance_indices(fsa)[arcs], labels[arcs], start[arcs], end)
