"""Generation of the reference and denominator lattices that the lattice objectives use."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.lang import Lang
from fsa_train.lattice.lattice import Lattice
from fsa_train.lattice.search import intersect

_MIN_ACTIVE = 30  # This is lower than in decoding, since the reference is added after the search.


class LatticeOptions(NamedTuple):
    """The options of `SequenceLoss` that control lattice generation.

    Attributes:
        acoustic_scale: The factor on the acoustic scores in the lattices. It must be positive.
        search_beam: The beam of the search for competitors, in nats.
        output_beam: The lattice beam: arcs on no path within this many nats of the best are pruned.
        max_active: The maximum number of active states per frame in the search for competitors.
        max_density: The maximum mean number of arcs per frame, to which each search is pruned.
        store_lattices: Whether a recipe's later epochs rescore the lattices of the phase's first
            epoch. If false, or with `samples` or `all_boundaries`, each step generates lattices.
            The default is false if the objectives include `mpe`.
    """

    acoustic_scale: float = 1.0
    search_beam: float = 14.0
    output_beam: float = 8.0
    max_active: float = 2000
    max_density: float = 30.0
    store_lattices: bool = True


class LatticeInputs(Protocol):
    """The attributes of a `Batch` from which its lattices are generated."""

    @property
    def scores(self) -> Tensor: ...
    @property
    def lengths(self) -> Tensor: ...
    @property
    def words(self) -> Sequence[Sequence[int]]: ...
    @property
    def ids(self) -> list[str]: ...
    @property
    def lang(self) -> Lang: ...
    @property
    def lattice_options(self) -> LatticeOptions: ...
    @property
    def reference_lattice(self) -> Lattice: ...


def generate_reference_lattices(batch: LatticeInputs) -> Lattice:
    """Return the B lattices that `Batch.reference_lattice` describes."""
    graphs = batch.lang.compile_unigram_references(batch.words).to(batch.scores.device)
    return _search_graph(batch, graphs, search_beam=torch.inf, max_active=torch.inf)


def generate_denominator_lattices(batch: LatticeInputs) -> Lattice:
    """Return the B lattices that `Batch.lattice` describes."""
    graph = batch.lang.get_unigram_graph(batch.scores.device)
    options = batch.lattice_options
    hypotheses = _search_graph(batch, graph, options.search_beam, options.max_active)
    return hypotheses.without(batch.words).union(batch.reference_lattice)


def _search_graph(batch: LatticeInputs, graph: Fsa, search_beam: float, max_active: Any) -> Lattice:
    """Return the pruned lattices of the complete paths of `graph` under the scaled scores."""
    options = batch.lattice_options
    lattice = intersect(
        graph,
        options.acoustic_scale * batch.scores,
        batch.lengths,
        search_beam,
        options.output_beam,
        max_active,
        min_active=_MIN_ACTIVE,
        ids=batch.ids,
    )
    if graph.word_symbols is not batch.lang.words:  # The batch's table extends the graph's.
        fsa = lattice.fsa.replace(word_symbols=batch.lang.words)
        lattice = dataclasses.replace(lattice, fsa=fsa)
    if any(lattice.partial):
        # A path that reaches no final state is neither a competitor nor a reference.
        is_partial = torch.tensor(lattice.partial, device=batch.scores.device)[lattice.owners]
        lattice = lattice.add_scores(torch.where(is_partial, -torch.inf, 0))
        lattice = dataclasses.replace(lattice, partial=[False] * len(lattice))
    return lattice.prune(torch.inf, options.max_density)
