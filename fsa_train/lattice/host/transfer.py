"""Copying lattices to the CPU, in the form that the kernels take.

B lattices with S states and A arcs become one `CsrGraph` with global state indices. Each lattice's
states are consecutive and topologically sorted, and its last state is its final state, which is
the `dst` of its final arcs. The arcs have the same indices as in the `Fsa`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsa_train.engine.acyclic import compute_state_scores, replace_nan_scores
from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import Ragged, compute_host_row_splits
from fsa_train.jit.decorators import compile_inline_without_refcount
from fsa_train.lattice.arcs import get_dag


class ArcWords(NamedTuple):
    """The words on the A arcs of a `CsrGraph`, as a ragged array without epsilons.

    Attributes:
        row_splits: (A + 1,) int64. Arc a has the words `ids[row_splits[a] : row_splits[a + 1]]`.
        ids: (W,) int64, the word ids.
    """

    row_splits: np.ndarray
    ids: np.ndarray

    def to_ragged(self) -> Ragged:
        """Return the words as a `Ragged` of A rows."""
        return Ragged(torch.from_numpy(self.row_splits), torch.from_numpy(self.ids).int())


def copy_arcs_to_host(fsa: Fsa) -> tuple[CsrGraph, ArcWords]:
    """Return the lattices `fsa` as a `CsrGraph`, with -inf for NaN scores, and their words."""
    dag = get_dag(fsa)
    out_degrees = np.bincount(to_numpy(dag.src), minlength=dag.state_offsets[-1])
    graph = CsrGraph(
        dag.state_offsets[:-1],
        compute_host_row_splits(out_degrees),
        to_numpy(dag.dst),
        to_numpy(fsa.labels.long()),
        to_numpy(replace_nan_scores(fsa.scores.detach())),
    )
    words = fsa.get_arc_words()
    return graph, ArcWords(to_numpy(words.offsets), to_numpy(words.values.long()))


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as a contiguous array, which shares its memory where possible."""
    return tensor.detach().contiguous().cpu().numpy()


def compute_host_state_scores(
    fsa: Fsa, reverse: bool = False, tropical: bool = False
) -> np.ndarray:
    """Compute the forward or backward score of each state.

    Args:
        fsa: Lattices with S states.
        reverse: Whether to compute the backward scores (betas), and not the forward ones (alphas).
        tropical: Whether to take the maximum over paths instead of the log-sum.

    Returns:
        (S,) float64.
    """
    return compute_state_scores(get_dag(fsa), fsa.scores.detach(), reverse, tropical).cpu().numpy()


@compile_inline_without_refcount
def get_state_range(graph: CsrGraph, lattice: int) -> tuple[int, int]:
    """Return the start state of lattice number `lattice`, and its final state plus 1."""
    if lattice + 1 < len(graph.starts):
        return graph.starts[lattice], graph.starts[lattice + 1]
    return graph.starts[lattice], len(graph.row_splits) - 1
