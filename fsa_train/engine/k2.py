"""The k2 back end, which implements `backends.Backend`.

This file imports only torch, k2 and `fsa/k2_conversion.py`, and keeps to Python 3.11, so that tests
and benchmarks can load it without the rest of the package, in an environment with an old k2. The
engine's own classes are therefore typed as `Any`: `inputs` has the fields of `IntersectionInputs`,
`graphs` those of `PreparedGraphs`, `dag` those of `Dag`, and `beams` those of `BeamOptions`.

Graphs are given to k2 with an attribute `graph_arcs`, which holds each arc's index in the original
graphs. k2 propagates it to the lattices, along with each arc's frame as `frames`.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import k2
import torch
from torch import Tensor

from fsa_train.fsa.k2_conversion import convert_to_k2

_UNLIMITED_BEAM = 1e30  # A beam that prunes nothing.
_MIN_OUTPUT_BEAM = 1e-3
_LATTICE_ARCS_PER_CALL = 20_000_000  # k2 needs about 100 bytes for each.
_MAX_LATTICE_ARCS = 2**30  # k2's indices have 32 bits, and above this it narrows the beam.


@torch.inference_mode(False)
@torch.enable_grad()
def compute_forward_backward(inputs: Any, with_posteriors: bool) -> tuple[Tensor, Tensor | None]:
    """Compute each utterance's total score and, if `inputs` has costs, its expected cost.

    Args:
        inputs: the graphs and the scores (B, T, C).
        with_posteriors: whether to compute the gradients too.

    Returns:
        The totals (K, B) in float64, and their gradients (K, B, T, C) with respect to the scores,
        or None. K is 2 with costs, and otherwise 1.
    """
    grad_output = torch.ones(len(inputs.scores), dtype=torch.float64, device=inputs.scores.device)
    totals = []
    gradients = []
    for component in range(inputs.component_count):
        scores = _make_leaf(inputs.scores) if with_posteriors else inputs.scores
        totals.append(_compute_totals(inputs, scores, inputs.graphs.scores, grad_output, component))
        if with_posteriors:
            gradients.append(_get_gradient(scores))
    return torch.stack(totals), torch.stack(gradients) if with_posteriors else None


@torch.enable_grad()
def compute_arc_gradients(inputs: Any, grad_output: Tensor) -> Tensor:
    """Backpropagate to the arcs' scores from the total scores, or from any expected costs.

    Args:
        inputs: the graphs, with A arcs in total, and the scores (B, T, C).
        grad_output: (B,) float64 gradient with respect to the last component of the totals.

    Returns:
        (A,) the gradient with respect to the arcs' scores.
    """
    arc_scores = _make_leaf(inputs.graphs.scores)
    _compute_totals(inputs, inputs.scores, arc_scores, grad_output, inputs.component_count - 1)
    return _get_gradient(arc_scores)


def find_best_path_arcs(inputs: Any) -> Tensor:
    """Return (B, T + 1) the arcs of each best path, including its final arc, padded with -1."""
    B, T, _ = inputs.scores.shape
    paths = torch.full((B, T + 1), -1, device=inputs.scores.device)
    for utterances, lattices in _generate_lattices(inputs, inputs.scores, inputs.graphs.scores):
        best_paths = k2.shortest_path(lattices, use_double_scores=True)
        path_arcs = best_paths.graph_arcs.split(_count_arcs(best_paths))
        for utterance, arcs in zip(utterances, path_arcs, strict=True):
            paths[utterance, : len(arcs)] = arcs
    return paths


def run_beam_search(inputs: Any, beams: Any) -> tuple[Tensor, ...]:
    """Search each utterance with `k2.intersect_dense_pruned`.

    Args:
        inputs: the graphs and the scores (B, T, C).
        beams: the beams, and the limits on the number of active states. k2 does not enforce those
            limits: it treats them as targets, and adapts its beam to them.

    Returns:
        The fields of a `SearchResult` with B lattices, none of them empty.
    """
    graphs = inputs.graphs
    lengths = inputs.lengths.cpu()
    search_beam, output_beam, min_active, max_active = beams
    search_beam = min(search_beam, _UNLIMITED_BEAM)
    output_beam = min(max(output_beam, _MIN_OUTPUT_BEAM), _UNLIMITED_BEAM)
    # (4, arcs) for each utterance: source states, destination states, graph arcs and frames.
    lattice_arcs: dict[int, Tensor] = {}
    # An utterance that reaches no final state is searched again, with every state final.
    for all_states_final in (False, True):
        pending = [
            b for b, length in enumerate(lengths.tolist()) if length > 0 and b not in lattice_arcs
        ]
        if not pending:
            break
        fsas = graphs.get_table(_make_search_graphs, all_states_final)
        utterances = torch.tensor(pending)
        lattices = k2.intersect_dense_pruned(
            _select_graphs(fsas, utterances) if fsas.shape[0] > 1 else fsas,
            _make_dense_fsas(inputs.scores, lengths, utterances),
            *(search_beam, output_beam, min_active - 1, max_active),
            frame_idx_name="frames",
        )
        src, dst, _, _ = lattices.arcs.values().T
        columns = torch.stack([src, dst, lattices.graph_arcs, lattices.frames])
        for b, arcs in zip(pending, columns.split(_count_arcs(lattices), 1), strict=True):
            if arcs.numel():
                lattice_arcs[b] = arcs

    ordered_arcs = [
        lattice_arcs[b] if b in lattice_arcs else _make_frameless_lattice(graphs, b, length)
        for b, length in enumerate(lengths.tolist())
    ]
    arc_counts = torch.tensor([arcs.shape[1] for arcs in ordered_arcs])
    state_counts = torch.tensor([int(arcs[1].max()) + 1 for arcs in ordered_arcs])
    return *torch.cat(ordered_arcs, 1), arc_counts, state_counts


def compute_state_scores(dag: Any, scores: Tensor, reverse: bool, tropical: bool) -> Tensor:
    """Compute the forward or backward score of each state of acyclic graphs.

    Args:
        dag: the graphs, with S states and A arcs in total.
        scores: (A,) arc scores, which k2 rounds to float32.
        reverse: whether to compute backward scores.
        tropical: whether to use the tropical semiring instead of the log semiring.

    Returns:
        (S,) float64 scores.
    """
    state_offsets = torch.as_tensor(dag.state_offsets)
    arc_offsets = torch.as_tensor(dag.arc_offsets)
    graph_indices = torch.repeat_interleave(arc_offsets.diff())
    start_states = state_offsets[graph_indices].to(dag.src)
    final_states = state_offsets[graph_indices + 1].to(dag.src) - 1
    tensors = {
        "src": dag.src - start_states,
        "dst": dag.dst - start_states,
        "labels": torch.where(dag.dst == final_states, -1, 0),
        "scores": scores,
        "arc_offsets": arc_offsets,
        "num_states": state_offsets.diff(),
    }
    fsas = convert_to_k2(tensors, {"stacked": True})
    get_scores = fsas.get_backward_scores if reverse else fsas.get_forward_scores
    return get_scores(use_double_scores=True, log_semiring=not tropical)


@torch.enable_grad()
def backpropagate_state_scores(
    dag: Any, scores: Tensor, reverse: bool, state_scores: Tensor, grad_output: Tensor
) -> Tensor:
    """Backpropagate through `compute_state_scores` in the log semiring.

    Args:
        dag, scores, reverse: the arguments of that call.
        state_scores: its result. It is unused, because k2's autograd needs the call repeated.
        grad_output: (S,) the gradient with respect to the state scores.

    Returns:
        (A,) the gradient with respect to `scores`.
    """
    leaf = _make_leaf(scores)
    recomputed_scores = compute_state_scores(dag, leaf, reverse, tropical=False)
    return torch.autograd.grad(recomputed_scores, leaf, grad_output)[0].nan_to_num(0)


def _make_leaf(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` that requires a gradient."""
    return tensor.clone().requires_grad_()


def _get_gradient(leaf: Tensor) -> Tensor:
    """Return `leaf.grad`, or zeros if every lattice was empty and so nothing reached it."""
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def _count_arcs(fsas: Any) -> list[int]:
    """Return the number of arcs in each FSA of a batch."""
    return fsas.arcs.row_splits(2)[fsas.arcs.row_splits(1).long()].diff().tolist()


def _convert_graphs(graphs: Any, arc_scores: Tensor) -> Any:
    """Return `graphs` as an arc-sorted k2 batch, with `arc_scores` (A,) and `graph_arcs`."""
    names = ("src", "dst", "labels", "arc_offsets", "num_states")
    tensors = {name: torch.as_tensor(getattr(graphs, name)) for name in names}
    tensors["scores"] = arc_scores
    tensors["values/graph_arcs"] = torch.arange(len(arc_scores)).to(graphs.src)
    return k2.arc_sort(convert_to_k2(tensors, {"stacked": True}))


def _select_graphs(fsas: Any, utterances: Tensor) -> Any:
    """Return the graph of each of `utterances`, repeating a shared graph."""
    return k2.index_fsa(fsas, (utterances % fsas.shape[0]).int().to(fsas.device))


def _make_dense_fsas(scores: Tensor, lengths: Tensor, utterances: Tensor) -> Any:
    """Return the `k2.DenseFsaVec` of some `utterances` of `scores` (B, T, C)."""
    start_frames = torch.zeros_like(utterances)
    segments = torch.stack([torch.arange(len(utterances)), start_frames, lengths[utterances]], 1)
    return k2.DenseFsaVec(scores[utterances].float(), segments.int())


def _generate_lattices(
    inputs: Any, scores: Tensor, arc_scores: Tensor
) -> Iterator[tuple[Tensor, Any]]:
    """Yield the indices and the unpruned lattices of a few utterances at a time.

    `scores` (B, T, C) and `arc_scores` (A,) replace those of `inputs`, so that either can be a leaf
    for autograd.
    """
    graphs = inputs.graphs
    lengths = inputs.lengths.cpu()
    max_graph_arcs = max([1, *torch.as_tensor(graphs.arc_offsets).diff().tolist()])
    max_lattice_arcs = max_graph_arcs * (scores.shape[1] + 1)
    if max_lattice_arcs > _MAX_LATTICE_ARCS:
        raise ValueError(
            f"a graph of {max_graph_arcs:,} arcs over {scores.shape[1]:,} frames gives a lattice "
            f"of up to {max_lattice_arcs:,} arcs, but k2's limit is {_MAX_LATTICE_ARCS:,}: "
            "use the native engine"
        )
    order = lengths.argsort(descending=True)  # k2 requires this order.
    utterances_per_call = max(1, _LATTICE_ARCS_PER_CALL // max_lattice_arcs)
    for utterances in order[lengths[order] > 0].split(utterances_per_call):
        if len(utterances) == 0:
            continue
        lattices = k2.intersect_dense(
            _select_graphs(_convert_graphs(graphs, arc_scores), utterances),
            _make_dense_fsas(scores, lengths, utterances),
            _UNLIMITED_BEAM,
            max_states=_MAX_LATTICE_ARCS,
            max_arcs=_MAX_LATTICE_ARCS,
            frame_idx_name="frames",
        )
        yield utterances, lattices
    empty_utterances = order[lengths[order] == 0]
    if len(empty_utterances):
        lattices = _make_empty_utterance_lattices(graphs, arc_scores)
        yield empty_utterances, _select_graphs(lattices, empty_utterances)


def _make_empty_utterance_lattices(graphs: Any, arc_scores: Tensor) -> Any:
    """Return each graph's lattice over no frames, because k2 rejects an empty segment.

    That lattice has the graph's arcs from the start state to the final state.
    """
    arcs = ((graphs.src == 0) & (graphs.labels < 0)).nonzero()[:, 0]
    two_state_graphs = SimpleNamespace(
        src=graphs.src[arcs],
        dst=graphs.src[arcs] + 1,
        labels=graphs.labels[arcs],
        arc_offsets=torch.searchsorted(arcs.cpu(), torch.as_tensor(graphs.arc_offsets)),
        num_states=torch.full((len(graphs.num_states),), 2),
    )
    lattices = _convert_graphs(two_state_graphs, arc_scores[arcs])
    lattices.graph_arcs = arcs[lattices.graph_arcs.long()].int()
    lattices.frames = torch.zeros_like(lattices.graph_arcs)
    return lattices


def _compute_totals(
    inputs: Any, scores: Tensor, arc_scores: Tensor, grad_output: Tensor, component: int
) -> Tensor:
    """Return (B,) the total scores if `component` is 0, or the expected costs if it is 1.

    This also backpropagates `grad_output` (B,) into whichever of `scores` (B, T, C) and
    `arc_scores` (A,) requires a gradient.
    """
    totals = torch.zeros_like(grad_output)
    for utterances, lattices in _generate_lattices(inputs, scores, arc_scores):
        if component == 0:
            values = lattices.get_tot_scores(use_double_scores=True, log_semiring=True)
        else:
            values = _compute_expected_costs(inputs, utterances.to(scores.device), lattices)
        if values.requires_grad and lattices.num_arcs:
            values.backward(grad_output[utterances])
        totals[utterances] = values.detach()
    return totals


def _compute_expected_costs(inputs: Any, utterances: Tensor, lattices: Any) -> Tensor:
    """Return, for each of `utterances`, its lattice's arc costs weighted by their posteriors."""
    expected_costs = torch.zeros_like(utterances, dtype=torch.float64)
    if not lattices.num_arcs:
        return expected_costs
    lattice_indices = lattices.arcs.row_ids(1)[lattices.arcs.row_ids(2).long()].long()
    is_emitting = lattices.labels >= 0
    arc_costs = torch.zeros_like(lattices.scores, dtype=torch.float64)
    arc_costs[is_emitting] = inputs.costs[
        utterances[lattice_indices[is_emitting]],
        lattices.frames[is_emitting].long(),
        lattices.labels[is_emitting].long(),
    ].double()
    if inputs.graphs.costs is not None:
        arc_costs += inputs.graphs.costs[lattices.graph_arcs.long()]
    posteriors = lattices.get_arc_post(use_double_scores=True, log_semiring=True).exp()
    return expected_costs.index_add(0, lattice_indices, posteriors * arc_costs)


def _make_search_graphs(graphs: Any, all_states_final: bool) -> Any:
    """Return `graphs` as a k2 batch.

    With `all_states_final`, the final arcs are replaced with one from every state, which has a
    score of 0 and -1 in `graph_arcs`.
    """
    fsas = _convert_graphs(graphs, graphs.scores)
    if not all_states_final:
        return fsas
    new_fsas = []
    for index in range(fsas.shape[0]):
        fsa = fsas[index]
        final_state = max(fsa.shape[0], 2) - 1
        is_emitting = fsa.labels >= 0
        states = torch.arange(final_state).to(fsa.labels)
        zeros = torch.zeros_like(states)
        # The columns are the source state, the destination state, the label and the score's bits.
        final_arcs = torch.stack([states, zeros + final_state, zeros - 1, zeros], 1)
        arcs = torch.cat([final_arcs, fsa.arcs.values()[is_emitting]])
        _, order = arcs[:, 0].sort(stable=True)
        new_fsa = k2.Fsa(arcs[order])
        new_fsa.graph_arcs = torch.cat([zeros - 1, fsa.graph_arcs[is_emitting]])[order]
        new_fsas.append(new_fsa)
    return k2.arc_sort(k2.create_fsa_vec(new_fsas))


def _make_frameless_lattice(graphs: Any, utterance: int, length: int) -> Tensor:
    """Return (4, arcs) the two-state lattice of an utterance that the search gave none.

    With no frames, it has the graph's arcs from the start state to the final state. If there are
    none, or if no path consumes the utterance's frames, it has one final arc that the graph lacks.
    """
    arcs = []
    if length == 0:
        graph = utterance % len(graphs.num_states)
        start, end = graphs.arc_offsets[graph : graph + 2]
        is_start_to_final = (graphs.src[start:end] == 0) & (graphs.labels[start:end] < 0)
        arcs = (start + is_start_to_final.nonzero()[:, 0]).tolist()
    return graphs.src.new_tensor([[0, 1, arc, 0] for arc in arcs or [-1]]).T
