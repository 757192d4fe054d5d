"""HMM and CTC topologies, and the expansion of unit graphs into class graphs.

A topology defines the class sequences, with one class per frame, that represent a unit. Expanding
a unit graph is equivalent to composing the topology's transducer (Kaldi's H) with it.
"""

from typing import NamedTuple

import numpy as np
import torch

from fsa_train.common.errors import InputError, make_unknown_name_error
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.jit.decorators import compile_kernel
from fsa_train.jit.hash_table import find_hash_slot

TOPOLOGIES = ("ctc", "chain", "hmm")
MAX_ARCS = 200_000_000
NO_PATH_LENGTH = 2**31 - 1  # the minimum number of frames of a graph that has no path

_SRC, _DST, _LABEL, _UNIT_ARC = range(4)  # the rows of the arc array that `_expand_graphs` fills
_FINAL_NODE = -1


class Topology(NamedTuple):
    """A left-to-right HMM of K states for each of U units, with no transition scores.

    Row 0 of each array is for epsilon, and is not used.

    Attributes:
        forward_classes: (U + 1, K) the class of the first frame in each HMM state.
        self_loop_classes: (U + 1, K) the class of that state's later frames.
        blank: The class that is optional between units and required between equal units, or -1
            if the topology has none.
    """

    forward_classes: np.ndarray
    self_loop_classes: np.ndarray
    blank: int


def make_topology(name: str, unit_names: list[str], blank: int) -> tuple[Topology, list[str]]:
    """Create a topology and name its classes.

    Args:
        name: One of `TOPOLOGIES`.
        unit_names: The names of the units, without epsilon.
        blank: The class of the blank. Only "ctc" uses it.

    Returns:
        The topology, and the name of each class.

    Raises:
        InputError: `name` is unknown, or `blank` is out of range.
    """
    unit_indices = np.arange(-1, len(unit_names))[:, None]
    match name:
        case "ctc":
            if not 0 <= blank <= len(unit_names):
                raise InputError(f"blank must be a class from 0 to {len(unit_names)}, not {blank}")
            classes = np.where(unit_indices < blank, unit_indices, unit_indices + 1)
            class_names = [*unit_names[:blank], "<blk>", *unit_names[blank:]]
            return Topology(classes, classes, blank), class_names
        case "chain":
            class_names = [f"{unit}_{number}" for unit in unit_names for number in (1, 2)]
            return Topology(2 * unit_indices, 2 * unit_indices + 1, -1), class_names
        case "hmm":
            classes = 3 * unit_indices + np.arange(3)
            class_names = [f"{unit}_{number}" for unit in unit_names for number in (1, 2, 3)]
            return Topology(classes, classes, -1), class_names
    raise make_unknown_name_error("topology", name, TOPOLOGIES)


def count_units(topology: str, num_classes: int) -> int:
    """Return the number of units that have `num_classes` classes under the named topology.

    Raises:
        InputError: No number of units has that many classes.
    """
    blank_count = len(make_topology(topology, [], 0)[1])
    classes_per_unit = len(make_topology(topology, ["unit"], 0)[1]) - blank_count
    unit_count, remainder = divmod(num_classes - blank_count, classes_per_unit)
    if remainder:
        raise InputError(
            f"with topology={topology!r}, the number of classes must be a multiple of "
            f"{classes_per_unit}, not {num_classes}"
        )
    return unit_count


class TopologyExpansion(NamedTuple):
    """The class graphs of G unit graphs.

    Attributes:
        fsa: A stack of G graphs, with A arcs in total.
        arc_map: (A,) the arc of the unit graphs that each arc derives from. It is -1 for blanks,
            self-loops and transitions within a unit.
        min_frames: (G,) each graph has a path of this many frames, and of every greater number.
            It is `NO_PATH_LENGTH` if there is no such number.
    """

    fsa: Fsa
    arc_map: np.ndarray
    min_frames: np.ndarray


def expand_topology(graph: CsrGraph, topology: Topology) -> TopologyExpansion:
    """Replace each unit of `graph` by its HMM.

    The result has only accessible states, and is deterministic if `graph` is.

    Args:
        graph: Unit graphs with no epsilons.
        topology: The HMMs of their units.

    Returns:
        The class graphs. A unit arc's score is on the arc of the unit's first frame.

    Raises:
        InputError: The result could have more than `MAX_ARCS` arcs.
    """
    arc_groups = _group_arcs(graph.dst, graph.labels)
    capacity = _compute_arc_capacity(graph, topology, arc_groups[1])
    if capacity > MAX_ARCS:
        raise InputError(f"the graph would have about {capacity:,} arcs; the limit is {MAX_ARCS:,}")
    arcs = np.empty((4, capacity), np.int32)
    arc_offsets = np.zeros(len(graph.starts) + 1, np.int64)
    state_counts = np.empty(len(graph.starts), np.int64)
    min_frames = np.full(len(graph.starts), NO_PATH_LENGTH)
    _expand_graphs(graph, topology, arc_groups, arcs, arc_offsets, state_counts, min_frames)
    src, dst, labels, arc_map = arcs[:, : arc_offsets[-1]]
    # Index -1 of `arc_map` selects the appended 0.
    scores = np.concatenate([graph.scores, [0]], dtype=np.float32).take(arc_map)
    fsa = Fsa(
        torch.from_numpy(src),
        torch.from_numpy(dst),
        torch.from_numpy(labels),
        torch.from_numpy(scores),
        arc_offsets,
        state_counts,
        stacked=True,
    )
    return TopologyExpansion(fsa, arc_map, min_frames)


def _compute_arc_capacity(graph: CsrGraph, topology: Topology, group_dst: np.ndarray) -> int:
    """Return an upper bound on the number of arcs that `_expand_graphs` writes."""
    out_degrees = graph.row_splits[1:] - graph.row_splits[:-1]
    # Without a blank, the only accessible boundary nodes are the start states.
    boundary_degrees = out_degrees if topology.blank >= 0 else out_degrees[graph.starts]
    unit_arc_count = int(out_degrees[group_dst].sum() + boundary_degrees.sum())
    hmm_arc_count = 2 * topology.forward_classes.shape[1] * len(group_dst)
    return unit_arc_count + hmm_arc_count + len(boundary_degrees)


@compile_kernel
def _group_arcs(dst: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the arc groups: the arcs with one destination and unit, which can share one HMM.

    Args:
        dst: (A,) the destination of each arc.
        labels: (A,) the unit of each arc, or -1 for a final arc, which is in no group.

    Returns:
        The group of each arc (A,), and the destination (N,) and the unit (N,) of each of the N
        groups.
    """
    group_indices, group_dst, group_units = np.empty((3, len(dst)), np.int64)
    hash_table = np.full(2 * len(dst) + 1, -1, np.int32)
    group_count = 0
    for arc in range(len(dst)):
        if labels[arc] >= 0:
            slot = find_hash_slot(hash_table, group_dst, group_units, dst[arc], labels[arc])
            if hash_table[slot] < 0:
                hash_table[slot] = group_count
                group_dst[group_count] = dst[arc]
                group_units[group_count] = labels[arc]
                group_count += 1
            group_indices[arc] = hash_table[slot]
    return group_indices, group_dst[:group_count], group_units[:group_count]


@compile_kernel
def _expand_graphs(
    graph: CsrGraph,
    topology: Topology,
    arc_groups: tuple[np.ndarray, np.ndarray, np.ndarray],
    arcs: np.ndarray,
    arc_offsets: np.ndarray,
    state_counts: np.ndarray,
    min_frames: np.ndarray,
) -> None:
    """Build the class graph of each unit graph by breadth-first search.

    The search visits nodes, each of which becomes an output state when it is first reached. With
    S unit graph states and K HMM states, node q < S is the boundary node of state q, which lies
    between two units. Node S + K g + k is HMM state k of arc group g. The arcs are:

        (g, k) -> (g, k), with the self-loop class
        (g, k) -> (g, k + 1), with the forward class
        q or (g, K - 1), where q is g's destination:
            -> q, with the blank if the topology has one
            -> (g', 0), with the forward class, for each arc from q in a group g'. If the
               topology has a blank, g and g' must have different units.
            -> the final state, for each final arc from q

    Args:
        graph: G unit graphs.
        topology: The HMMs of their units.
        arc_groups: The result of `_group_arcs`.
        arcs: (4, capacity) receives the rows `_SRC`, `_DST`, `_LABEL` and `_UNIT_ARC`.
        arc_offsets: (G + 1,) zeros, which receive the index of each graph's first arc.
        state_counts: (G,) receives each graph's number of states.
        min_frames: (G,) `NO_PATH_LENGTH`, which is lowered as in `TopologyExpansion`.
    """
    forward_classes, self_loop_classes, blank = topology
    group_indices, group_dst, group_units = arc_groups
    boundary_count = len(graph.row_splits) - 1
    hmm_size = forward_classes.shape[1]
    node_to_state = np.full(boundary_count + hmm_size * len(group_dst), -1)
    state_to_node = np.empty_like(node_to_state)  # This is also the queue of the search.
    distances = np.empty_like(node_to_state)  # in frames, from the start to each output state
    arc_count = 0

    # numba's closures cannot reassign outer variables, so the two counts are passed and returned.
    def add_arc(
        counts: tuple[int, int], src: int, dst_node: int, label: int, unit_arc: int
    ) -> tuple[int, int]:
        arc_count, state_count = counts
        if dst_node != _FINAL_NODE and node_to_state[dst_node] < 0:
            node_to_state[dst_node] = state_count
            state_to_node[state_count] = dst_node
            distances[state_count] = distances[src] + 1
            state_count += 1
        arcs[_SRC, arc_count] = src
        arcs[_DST, arc_count] = node_to_state[dst_node]  # corrected later for a final arc
        arcs[_LABEL, arc_count] = label
        arcs[_UNIT_ARC, arc_count] = unit_arc
        return arc_count + 1, state_count

    for graph_index, start in enumerate(graph.starts):
        node_to_state[start] = 0
        state_to_node[0] = start
        distances[0] = 0
        state_count = 1
        src = -1
        while src + 1 < state_count:
            src += 1
            counts = arc_count, state_count
            node = state_to_node[src]
            boundary = node
            unit = 0
            if node >= boundary_count:
                group, hmm_state = divmod(node - boundary_count, hmm_size)
                boundary = group_dst[group]
                unit = group_units[group]
                counts = add_arc(counts, src, node, self_loop_classes[unit, hmm_state], -1)
                if hmm_state + 1 < hmm_size:
                    label = forward_classes[unit, hmm_state + 1]
                    arc_count, state_count = add_arc(counts, src, node + 1, label, -1)
                    continue
            if blank >= 0:
                counts = add_arc(counts, src, boundary, blank, -1)
            for unit_arc in range(graph.row_splits[boundary], graph.row_splits[boundary + 1]):
                next_unit = graph.labels[unit_arc]
                if next_unit < 0:
                    counts = add_arc(counts, src, _FINAL_NODE, -1, unit_arc)
                    # Only a state with a self-loop also accepts every longer utterance.
                    if unit or blank >= 0:
                        frame_count = max(distances[src], 1)
                        min_frames[graph_index] = min(min_frames[graph_index], frame_count)
                elif next_unit != unit or blank < 0:
                    next_node = boundary_count + hmm_size * group_indices[unit_arc]
                    label = forward_classes[next_unit, 0]
                    counts = add_arc(counts, src, next_node, label, unit_arc)
            arc_count, state_count = counts
        # The final state has the highest number, which is only known now.
        for arc in range(arc_offsets[graph_index], arc_count):
            if arcs[_LABEL, arc] < 0:
                arcs[_DST, arc] = state_count
        arc_offsets[graph_index + 1] = arc_count
        state_counts[graph_index] = state_count + 1
