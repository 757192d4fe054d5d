"""Tensor operations on the arcs of a stack of lattices.

Throughout, `fsa` is a stack of B lattices with A arcs in total. Its arcs are sorted by source
state, and each goes from a lower state to a higher one. An arc has a `start` and an `end` frame,
and its score is the sum of its `acoustic_scores` and `graph_scores`. A global state index numbers
the states of all the lattices consecutively.
"""

import numpy as np
import torch
from torch import Tensor

from fsa_train.common.errors import InputError
from fsa_train.common.transfers import upload_tensor
from fsa_train.engine.acyclic import compute_detached_arc_posteriors, compute_state_scores
from fsa_train.engine.inputs import Dag
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import Ragged, compute_host_row_splits, compute_row_splits, gather_rows

_BEAM_TOLERANCE = 1e-7  # Without it, rounding errors could prune the best path at a beam of 0.


def get_utterance_indices(fsa: Fsa) -> Tensor:
    """Return (A,) the index of the lattice that each arc belongs to (k2's `row_ids`)."""
    if "utterance_indices" not in fsa.cache:
        indices = np.repeat(np.arange(len(fsa)), np.diff(fsa.arc_offsets))
        fsa.cache["utterance_indices"] = upload_tensor(indices, fsa.device)
    return fsa.cache["utterance_indices"]


def get_dag(fsa: Fsa, is_sorted: bool = False) -> Dag:
    """Return the cached structure of `fsa` in the form that the engine's lattice kernels take.

    Args:
        fsa: The lattices.
        is_sorted: Whether the states are known to be topologically sorted, which saves a host read.

    Raises:
        InputError: The states are not topologically sorted.
    """
    if "dag" not in fsa.cache:
        # The kernels have no bounds checks, and rely on this one.
        src, dst = (states.numpy() if states.is_cpu else states for states in (fsa.src, fsa.dst))
        if not is_sorted and (dst <= src).any():
            arc = int((fsa.dst <= fsa.src).nonzero()[0])
            raise InputError(
                "not a lattice: each arc's dst must be greater than its src, "
                f"but arc {arc} has src={int(src[arc])} and dst={int(dst[arc])}"
            )
        state_offsets = compute_host_row_splits(fsa.num_states)
        fsa.cache["dag"] = Dag((fsa.src, fsa.dst), state_offsets, fsa.arc_offsets)
    return fsa.cache["dag"]


def sum_per_lattice(fsa: Fsa, arc_values: Tensor) -> Tensor:
    """Return (B,) the sum of `arc_values` (A,) over the arcs of each lattice."""
    return Ragged(upload_tensor(fsa.arc_offsets, fsa.device), arc_values).sum_rows()


def gather_arc_scores(
    frame_values: Tensor, utterance_indices: Tensor, frames: Tensor, labels: Tensor
) -> Tensor:
    """Look up a value for each arc.

    Args:
        frame_values: (B, T, C) a value for each utterance, frame and class.
        utterance_indices: (A,) the utterance of each arc.
        frames: (A,) the frame of each arc.
        labels: (A,) the class of each arc, or -1 for a final arc.

    Returns:
        (A,) the entries of `frame_values`, with 0 for final arcs.
    """
    _, frame_count, class_count = frame_values.shape
    flat_indices = (utterance_indices * frame_count + frames) * class_count + labels
    return gather_rows(frame_values.flatten(), flat_indices.where(labels >= 0, -1))


def mark_undefined_arcs(fsa: Fsa) -> Tensor:
    """Return (A,) NaN for the arcs whose score is NaN, and 0 for the others.

    The kernels treat such arcs as absent. Adding this to a result propagates the NaN.
    """
    return fsa.scores.detach().clamp(0, 0)


def mark_undefined_lattices(fsa: Fsa) -> Tensor:
    """Return (B,) NaN for the lattices that have a NaN score, and 0 for the others."""
    return sum_per_lattice(fsa, mark_undefined_arcs(fsa))


def compute_total_scores(fsa: Fsa, tropical: bool = False) -> Tensor:
    """Return (B,) float64: the log-sum of each lattice's paths or, if `tropical`, the maximum."""
    dag = get_dag(fsa)
    alphas = compute_state_scores(dag, fsa.scores, tropical=tropical)
    final_states = upload_tensor(dag.state_offsets[1:] - 1, fsa.device)
    return alphas[final_states] + mark_undefined_lattices(fsa)


def compute_arc_log_posteriors(fsa: Fsa, tropical: bool = False) -> Tensor:
    """Compute the score of the paths through each arc, relative to that of all paths.

    Args:
        fsa: The lattices.
        tropical: Whether a set of paths is scored by its maximum instead of its log-sum.

    Returns:
        (A,) float64: `alpha[src] + score + beta[dst] - total`, or -inf for an arc on no path.
    """
    dag = get_dag(fsa)
    scores = fsa.scores.double()
    alphas = compute_state_scores(dag, scores, reverse=False, tropical=tropical)
    betas = compute_state_scores(dag, scores, reverse=True, tropical=tropical)
    path_scores = alphas[dag.src] + scores + betas[dag.dst]
    start_states = upload_tensor(dag.state_offsets[:-1], fsa.device)
    total_scores = betas[start_states][get_utterance_indices(fsa)]
    return (path_scores - total_scores).where(path_scores > -torch.inf, -torch.inf)


def compute_arc_posteriors(fsa: Fsa) -> Tensor:
    """Return (A,) float64: the posterior of each arc, differentiable if `fsa.scores` is."""
    if fsa.scores.requires_grad and torch.is_grad_enabled():
        return compute_arc_log_posteriors(fsa).exp()
    return compute_detached_arc_posteriors(get_dag(fsa), fsa.scores)


def prune_lattice(fsa: Fsa, beam: float, max_arc_counts: Tensor | None = None) -> Fsa:
    """Keep the arcs that are on a path within `beam` of the best path.

    Args:
        fsa: The lattices.
        beam: The largest difference in score from the best path.
        max_arc_counts: (B,) limits on the number of arcs. A lattice that exceeds its limit gets a
            narrower beam. Arcs that tie are kept together, so the limit is approximate.

    Returns:
        The pruned lattices. Arcs whose score is NaN are kept, so that the NaN stays visible.
    """
    with torch.no_grad():
        relative_scores = compute_arc_log_posteriors(fsa, tropical=True)
    utterance_indices = get_utterance_indices(fsa)
    thresholds = relative_scores.new_full((len(fsa),), -beam)
    if max_arc_counts is not None:
        arc_offsets = torch.from_numpy(fsa.arc_offsets).to(fsa.device)
        exceeds_limit = arc_offsets.diff() > max_arc_counts
        if exceeds_limit.any():
            # Sort by lattice, and within a lattice by descending score.
            order = relative_scores.argsort(descending=True)
            sorted_scores = relative_scores[order[utterance_indices[order].argsort(stable=True)]]
            last_indices = (arc_offsets[:-1] + max_arc_counts - 1)[exceeds_limit]
            thresholds[exceeds_limit] = sorted_scores[last_indices].clamp(min=-beam)
    is_within_beam = relative_scores >= thresholds[utterance_indices] - _BEAM_TOLERANCE
    is_kept = (is_within_beam & (relative_scores > -torch.inf)) | fsa.scores.isnan()
    arc_map = is_kept.nonzero()[:, 0]
    dag = get_dag(fsa)
    return renumber_states(fsa, arc_map, dag.src[arc_map], dag.dst[arc_map], dag.state_offsets)


def renumber_states(
    fsa: Fsa, arc_map: Tensor, src: Tensor, dst: Tensor, state_offsets: np.ndarray
) -> Fsa:
    """Build lattices from N arcs of `fsa` and new endpoints, omitting the unused states.

    Args:
        fsa: The lattices that supply the labels, scores and attributes.
        arc_map: (N,) the arc of `fsa` that each new arc copies, or -1 for an arc of zeros.
        src: (N,) the global index of each new arc's source state, in ascending order.
        dst: (N,) the global index of each new arc's destination state.
        state_offsets: (B + 1,) the global index of each new lattice's start state.

    Returns:
        The new lattices. Each keeps its start and final states, even if it has no arcs.
    """
    offsets = torch.from_numpy(state_offsets).to(fsa.device)
    is_used = src.new_zeros(state_offsets[-1], dtype=torch.bool)
    for states in (src, dst, offsets[:-1], offsets[1:] - 1):
        is_used.index_fill_(0, states, True)
    global_indices = compute_row_splits(is_used)
    start_states = global_indices[offsets[:-1]].repeat_interleave(
        offsets.diff(), output_size=len(is_used)
    )
    local_indices = (global_indices[:-1] - start_states).int()
    return fsa.take_arcs(arc_map).replace(
        src=local_indices.index_select(0, src),
        dst=local_indices.index_select(0, dst),
        arc_offsets=torch.searchsorted(src.contiguous(), offsets).cpu().numpy(),
        num_states=global_indices[offsets].diff().cpu().numpy(),
    )


def with_scores(
    fsa: Fsa, acoustic_scores: Tensor, graph_scores: Tensor, **attributes: Tensor | Ragged
) -> Fsa:
    """Return `fsa` with these two score parts (A,), their sum as `scores`, and `attributes`."""
    score_parts = {"acoustic_scores": acoustic_scores, "graph_scores": graph_scores}
    return fsa.replace(
        scores=acoustic_scores + graph_scores,
        attributes={**fsa.attributes, **score_parts, **attributes},
    )


def split_multiword_arcs(fsa: Fsa) -> Fsa:
    """Return equivalent lattices with at most one word on an arc, and none on a final arc.

    An arc with too many words becomes a chain. The last arc of the chain is the original one. The
    others each carry a word, and have a score and a duration of 0.
    """
    if isinstance(fsa.aux_labels, Tensor) and not ((fsa.labels < 0) & (fsa.aux_labels > 0)).any():
        return fsa
    dag = get_dag(fsa)
    words = fsa.get_arc_words()
    word_counts = words.offsets.diff()
    added_counts = (word_counts - 1 + (fsa.labels < 0).long()).clamp(min=0)
    added_offsets = compute_row_splits(added_counts)
    chain_offsets = compute_row_splits(added_counts + 1)

    # These give each new arc's original arc, and its position in that arc's chain.
    arc_map = torch.repeat_interleave(added_counts + 1)
    positions = torch.arange(len(arc_map), device=fsa.device) - chain_offsets[arc_map]
    is_last = positions == added_counts[arc_map]

    # The inner states of a chain are numbered just after the original arc's source state.
    old_states = torch.arange(dag.state_offsets[-1] + 1, device=fsa.device)
    state_map = old_states + added_offsets[torch.searchsorted(dag.src, old_states)]
    inner_states = dag.src[arc_map] + added_offsets[arc_map] + positions
    src, order = inner_states.where(positions > 0, state_map[dag.src[arc_map]]).sort(stable=True)
    dst = state_map[dag.dst[arc_map]].where(is_last, inner_states + 1)[order]
    arc_map = arc_map[order]
    positions = positions[order]
    is_last = is_last[order]

    state_offsets = state_map[dag.state_offsets].cpu().numpy()
    result = renumber_states(fsa, arc_map.where(is_last, -1), src, dst, state_offsets)
    word_indices = (words.offsets[arc_map] + positions).where(positions < word_counts[arc_map], -1)
    result.aux_labels = gather_rows(words.values, word_indices).where(result.labels >= 0, -1)
    result.start = fsa.start[arc_map]
    result.end = result.end.where(is_last, result.start)
    return result
