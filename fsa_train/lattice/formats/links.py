"""The records that the Kaldi and SLF parsers produce, and their conversion to an `Fsa`.

As in HTK, a node is a state as a file numbers it, and a link is an arc between two nodes.
"""

import graphlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import Ragged, compute_host_row_splits
from fsa_train.lattice.arcs import with_scores
from fsa_train.lattice.scales import UNKNOWN_SCALES, Scales

FINAL = -1  # the destination and the word of a link that stands for a final weight
MAX_INTEGER = 2**31 - 1  # Nodes, words and frames must be less than this.


class LineError(Exception):
    """An error in a lattice file. The reader adds the file's name, and raises an `InputError`."""

    def __init__(self, line_number: int, message: str) -> None:
        super().__init__(line_number, message)
        self.line_number = line_number
        self.message = message


class Link(NamedTuple):
    """One link or final weight of a lattice file.

    Attributes:
        src, dst: The source and destination nodes.
        word: The word id, or 0.
        acoustic_score, graph_score: The two parts of the score, as natural logarithms.
        classes: The class of each frame, or empty if the file has no alignment.
        line_number: The line of the file that defines the link.
        lm_score: The LM's part of `graph_score`, if the format separates it.
        unknown_score: For an open-vocabulary word, minus its unweighted `unknown_cost`.
    """

    src: int
    dst: int
    word: int
    acoustic_score: float
    graph_score: float
    classes: Sequence[int]
    line_number: int
    lm_score: float = 0.0
    unknown_score: float = 0.0


@dataclass
class ParsedLattice:
    """One lattice of a file.

    Attributes:
        id: The utterance id.
        line_number: The line of the file at which the lattice starts.
        start_node: The node at which every path starts.
        links: The links and final weights, in any order.
        node_frames: The time of each node, in frames. For a node that is absent, the time is the
            largest number of classes on a path to it.
        scales: The weights that the scores include.
    """

    id: str
    line_number: int
    start_node: int = 0
    links: list[Link] = field(default_factory=list)
    node_frames: dict[int, int] = field(default_factory=dict)
    scales: Scales = UNKNOWN_SCALES


def parse_number(line_number: int, text: str, number_type: Any = float) -> Any:
    """Parse `text` as a `number_type`, which is `float` or `int`.

    Raises:
        LineError: A float is NaN, or an integer is negative or does not fit in 32 bits.
    """
    try:
        value = number_type(text)
    except ValueError:
        value = math.nan
    if number_type is int and not 0 <= value < MAX_INTEGER:
        raise LineError(
            line_number, f"expected an integer from 0 to {MAX_INTEGER - 1}, not {text!r}"
        )
    if math.isnan(value):
        raise LineError(line_number, f"expected a number, not {text!r}")
    return value


def build_lattices(lattices: Sequence[ParsedLattice], has_lm_scores: bool) -> Fsa:
    """Convert parsed lattices to a stack of word lattices with float64 scores.

    Other toolkits' scores reach the tens of thousands, where float32 would round them.

    Args:
        lattices: The parsed lattices.
        has_lm_scores: Whether to add the attributes `lm_scores` and `unknown_scores`.

    Returns:
        The lattices, without the links that cannot be reached from their start nodes.

    Raises:
        LineError: A lattice has a cycle, a score of +inf, or links but no complete path.
    """
    links: list[Link] = []
    positions = []
    arc_counts = []
    state_counts = []
    for lattice in lattices:
        first_arc = len(links)
        final_state = 1
        for link, src_state, dst_state, start_frame, end_frame in _sort_links(lattice):
            links.append(link)
            positions.append((src_state, dst_state, start_frame, end_frame))
            final_state = max(final_state, dst_state)
        arc_counts.append(len(links) - first_arc)
        state_counts.append(final_state + 1)

    def collect_column(name: str, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.tensor([getattr(link, name) for link in links], dtype=dtype)

    position_columns = np.array(positions, np.int64).reshape(-1, 4).T
    src, dst, start, end = (torch.tensor(column, dtype=torch.int32) for column in position_columns)
    words = collect_column("word", torch.int32)
    acoustic_scores = collect_column("acoustic_score")
    arc_offsets = compute_host_row_splits(arc_counts)
    fsa = Fsa(src, dst, words, acoustic_scores, arc_offsets, np.array(state_counts), stacked=True)
    attributes: dict[str, Any] = {
        "aux_labels": words,
        "start": start,
        "end": end,
        "classes": Ragged.from_lists([link.classes for link in links]),
    }
    if has_lm_scores:
        attributes["lm_scores"] = collect_column("lm_score")
        attributes["unknown_scores"] = collect_column("unknown_score")
    return with_scores(fsa, acoustic_scores, collect_column("graph_score"), **attributes)


def _sort_links(lattice: ParsedLattice) -> Iterator[tuple[Link, int, int, int, int]]:
    """Sort the accessible links topologically.

    Yields:
        Each link with its source state, destination state, start frame and end frame.
    """
    outgoing_links = defaultdict(list)
    sorter = graphlib.TopologicalSorter[int]()
    for link in lattice.links:
        if not link.acoustic_score + link.graph_score < math.inf:
            raise LineError(link.line_number, "its score is +infinity")
        outgoing_links[link.src].append(link)
        sorter.add(link.dst, link.src)
    try:
        sorted_nodes = list(sorter.static_order())
    except graphlib.CycleError as error:
        src, dst = error.args[1][:2]
        line_number = next(link.line_number for link in outgoing_links[src] if link.dst == dst)
        raise LineError(
            line_number, "this arc is on a cycle, but a lattice must be acyclic"
        ) from None

    frames = {lattice.start_node: lattice.node_frames.get(lattice.start_node, 0)}
    accessible_nodes = []
    for node in sorted_nodes:
        if node in frames and node != FINAL:
            accessible_nodes.append(node)
            for link in outgoing_links[node]:
                end_frame = lattice.node_frames.get(link.dst, frames[node] + len(link.classes))
                frames[link.dst] = max(frames.get(link.dst, 0), end_frame)
    if lattice.links and FINAL not in frames:
        raise LineError(
            lattice.links[-1].line_number,
            f"{lattice.id} has no complete path, so the file may be truncated",
        )

    states = {node: state for state, node in enumerate([*accessible_nodes, FINAL])}
    for node in accessible_nodes:
        for link in outgoing_links[node]:
            if link.dst == FINAL:
                end_frame = frames[node] + len(link.classes)
            else:
                end_frame = max(frames[link.dst], frames[node])
            yield link, states[node], states[link.dst], frames[node], end_frame
