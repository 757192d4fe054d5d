"""Context dependency: word position and left biphones.

A biphone is a unit with the unit before it. A tied unit is a set of biphones that share an HMM.
Biphones are tied by their counts, which needs no acoustic model, or by `build_context_trees`.

With word position, each of the U units has a second label, U higher, for the end of a word. These
labels are the units of the unit n-gram and of the biphones. A biphone then also shows whether its
unit begins a word, so two labels distinguish all four of Kaldi's positions.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from fsa_train.common.errors import InputError
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.ragged import compute_host_row_splits
from fsa_train.graphs.lexicon_composition import UnitGraph
from fsa_train.graphs.topology import Topology, make_topology

_WORD_END_SUFFIX = "#"


def list_label_names(unit_names: Sequence[str], word_position: bool) -> list[str]:
    """Return the names of the labels of unit graphs. Both lists begin with epsilon."""
    if not word_position:
        return list(unit_names)
    suffix = _WORD_END_SUFFIX
    while any(name.endswith(suffix) for name in unit_names):  # The names must stay distinct.
        suffix += _WORD_END_SUFFIX
    return [*unit_names, *(name + suffix for name in unit_names[1:])]


def mark_word_ends(unit_graph: UnitGraph, unit_count: int) -> UnitGraph:
    """Add `unit_count` to the label of each arc that has the last unit of a word."""
    graph = unit_graph.graph
    is_word_end = (unit_graph.words > 0) & (graph.labels > 0)
    return unit_graph._replace(graph=graph._replace(labels=graph.labels + unit_count * is_word_end))


def tie_biphones(
    unit_sequences: Iterable[Sequence[int]], unit_count: int, tied_unit_count: int
) -> np.ndarray:
    """Assign each biphone to a tied unit.

    Tied unit u, for u up to U, has unit u's most frequent biphone and its rare ones. Each further
    tied unit has one of the most frequent remaining biphones.

    Args:
        unit_sequences: The training text, as unit ids from 1 to U.
        unit_count: U.
        tied_unit_count: The number of tied units, from U to U (U + 1).

    Returns:
        (U + 1, U + 1) the tying table: the tied unit, counted from 1, by left context and unit.
        The left context is 0 at the start of an utterance.

    Raises:
        InputError: `tied_unit_count` is out of range.
    """
    biphone_count = unit_count * (unit_count + 1)
    if not unit_count <= tied_unit_count <= biphone_count:
        raise InputError(
            f"biphone_classes requires {tied_unit_count} tied biphones, but {unit_count} units "
            f"allow only {unit_count} to {biphone_count}"
        )
    counts = np.zeros((unit_count + 1, unit_count + 1))
    for sequence in unit_sequences:
        padded_sequence = np.array([0, *sequence])
        np.add.at(counts, (padded_sequence[:-1], padded_sequence[1:]), 1)
    units = np.arange(unit_count + 1)
    # Exclude each unit's most frequent biphone, and the column of epsilon, from the ranking.
    counts[counts.argmax(0), units] = -1
    counts[:, 0] = -1
    untied_biphones = np.argsort(-counts.ravel(), kind="stable")[: tied_unit_count - unit_count]
    tying_table = np.tile(units, (unit_count + 1, 1))
    tying_table.flat[untied_biphones] = np.arange(unit_count + 1, tied_unit_count + 1)
    return tying_table


def list_tied_units(
    tying_table: np.ndarray, unit_names: Sequence[str]
) -> tuple[list[str], np.ndarray]:
    """Name the N tied units, and find the unit of each.

    Args:
        tying_table: (U + 1, U + 1) from `tie_biphones`.
        unit_names: The U + 1 unit names, beginning with epsilon.

    Returns:
        The N names, which are `LEFT-UNIT` after the first U; and (N + 1,) the unit of each tied
        unit, beginning with epsilon.
    """
    table_size = len(unit_names)
    _, first_indices = np.unique(tying_table, return_index=True)
    left_contexts, units = np.divmod(first_indices, table_size)
    units[:table_size] = range(table_size)
    context_names = ["", *unit_names[1:]]
    biphone_names = [
        f"{context_names[left_context]}-{unit_names[unit]}"
        for left_context, unit in zip(left_contexts[table_size:], units[table_size:], strict=True)
    ]
    return [*unit_names[1:], *biphone_names], units


def make_tree_topology(
    tree_leaves: np.ndarray, name: str, unit_names: Sequence[str], blank: int
) -> tuple[np.ndarray, Topology, list[str], np.ndarray]:
    """Make a tied unit for each distinct sequence of leaves, and a class for each leaf.

    Args:
        tree_leaves: (L + 1, L, R) from `build_context_trees`.
        name: The name of the topology.
        unit_names: The U + 1 unit names, beginning with epsilon.
        blank: The class of the CTC blank.

    Returns:
        The tying table (L + 1, L + 1); the topology of the N tied units; the class names, in which
        `AH_2.5` is the fifth leaf of the class `AH_2`; and (N + 1,) the unit of each tied unit.
    """
    _, label_count, root_count = tree_leaves.shape
    leaf_rows, first_indices, row_indices = np.unique(
        tree_leaves.reshape(-1, root_count), axis=0, return_index=True, return_inverse=True
    )
    tying_table = np.pad(row_indices.reshape(-1, label_count) + 1, ((0, 0), (1, 0)))
    units = np.r_[0, first_indices % label_count % (len(unit_names) - 1) + 1]
    topology, untied_names = make_topology(name, [unit_names[unit] for unit in units[1:]], blank)
    # Under "ctc" a tied unit is a leaf. The other topologies number R classes for each tied unit.
    class_map = (
        np.arange(len(untied_names)) if name == "ctc" else leaf_rows.ravel().astype(np.int64)
    )
    leaf_counts: Counter[str] = Counter()
    class_names = []
    for untied_class in np.unique(class_map, return_index=True)[1]:
        root_name = untied_names[untied_class]
        leaf_counts[root_name] += 1
        is_blank = untied_class == topology.blank
        class_names.append(root_name if is_blank else f"{root_name}.{leaf_counts[root_name]}")
    topology = topology._replace(
        forward_classes=class_map[topology.forward_classes],
        self_loop_classes=class_map[topology.self_loop_classes],
    )
    return tying_table, topology, class_names, units


def add_context(graph: CsrGraph, tying_table: np.ndarray) -> tuple[CsrGraph, np.ndarray]:
    """Relabel unit graphs with tied units, by splitting each state for each left context.

    Args:
        graph: Unit graphs with no epsilons.
        tying_table: (U + 1, U + 1) from `tie_biphones`.

    Returns:
        The new graphs, with A arcs; and (A,) the arc of `graph` that each of those copies.
    """
    # A new state is a pair of a state and a left context, encoded as one integer.
    context_count = len(tying_table)
    start_keys = graph.starts * context_count
    # The destination of a final arc is ignored, so it takes the key of an existing state.
    dst_keys = np.where(graph.labels > 0, graph.dst * context_count + graph.labels, start_keys[0])
    state_keys, new_states = np.unique(np.r_[start_keys, dst_keys], return_inverse=True)
    starts, dst = np.split(new_states, [len(graph.starts)])
    old_states, left_contexts = np.divmod(state_keys, context_count)

    out_degrees = np.diff(graph.row_splits)[old_states]
    row_splits = compute_host_row_splits(out_degrees)
    arc_shifts = np.repeat(graph.row_splits[old_states] - row_splits[:-1], out_degrees)
    arc_map = arc_shifts + np.arange(row_splits[-1])
    units = graph.labels[arc_map]
    labels = np.where(units < 0, -1, tying_table[np.repeat(left_contexts, out_degrees), units])
    return CsrGraph(starts, row_splits, dst[arc_map], labels, graph.scores[arc_map]), arc_map
