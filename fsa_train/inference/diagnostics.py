"""The diagnostic tensors that a scorer returns besides its scores, collected by utterance.

A tensor whose name ends in "graph" is a relation graph: a matrix of edge weights between an
utterance and the utterances of its history. Any other tensor is a curve: K values for each frame,
such as the weights of a mixture's experts.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


def is_relation_graph(name: str) -> bool:
    """Return whether the diagnostic tensor of this name is a relation graph, and not a curve."""
    return name.endswith("graph")


@dataclass
class ScorerDiagnostics:
    """The curves and relation graphs of a set of utterances.

    Attributes:
        legend: The names of the K values of a curve.
        frame_shift: The duration of one frame of a curve, in seconds.
        curves: (T, K) arrays, by tensor name and then by utterance id.
        graphs: (N, N) edge weights, by tensor name and then by utterance id.
        nodes: For each utterance id, the ids of its graphs' N nodes: its history, then itself.
        groups: For each utterance id, its domain, or its speaker if it has no domain.
    """

    legend: Sequence[str] = ()
    frame_shift: float = 0.01
    curves: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    graphs: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    nodes: dict[str, list[str]] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)

    def add_utterance(
        self,
        utterance_id: str,
        node_ids: list[str],
        frame_count: int,
        arrays: Mapping[str, np.ndarray],
    ) -> None:
        """Store the diagnostics of one utterance.

        Args:
            utterance_id: The utterance's id.
            node_ids: The N ids of its history and of itself, oldest first.
            frame_count: Its number of frames, T.
            arrays: By name, curves (at least T, K) that are padded at the end, and graphs (at
                least N, at least N) that are padded at the start. Arrays of other shapes are
                ignored, and so are graphs if N is 1.
        """
        self.nodes[utterance_id] = node_ids
        node_count = len(node_ids)
        for name, values in arrays.items():
            if values.ndim != 2:
                continue
            if not is_relation_graph(name):
                self.curves.setdefault(name, {})[utterance_id] = values[:frame_count].copy()
            elif 1 < node_count <= min(values.shape):
                graph = values[-node_count:, -node_count:].copy()
                self.graphs.setdefault(name, {})[utterance_id] = graph

    def merge_from(self, other: "ScorerDiagnostics") -> None:
        """Add the utterances of `other` to this collection."""
        self.nodes |= other.nodes
        for name, curves in other.curves.items():
            self.curves.setdefault(name, {}).update(curves)
        for name, graphs in other.graphs.items():
            self.graphs.setdefault(name, {}).update(graphs)

    def get_column_names(self, column_count: int) -> list[str]:
        """Return the legend if it has `column_count` entries, and otherwise "1", "2" and so on."""
        if len(self.legend) == column_count:
            return list(self.legend)
        return [str(number) for number in range(1, column_count + 1)]

    def compute_group_means(self, name: str) -> dict[str, np.ndarray]:
        """Return for each group the mean (K,) of the curve `name` over all the group's frames."""
        curves_by_group = defaultdict(list)
        for utterance_id, curve in self.curves[name].items():
            curves_by_group[self.groups.get(utterance_id, "all")].append(curve)
        return {
            group: np.concatenate(curves_by_group[group]).mean(0)
            for group in sorted(curves_by_group)
        }
