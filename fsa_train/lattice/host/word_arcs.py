"""Word lattices whose scores are divided so that they can be rescored exactly.

A word arc sums paths of the frame lattice. If the first-pass LM has several routes within one word
arc, as with back-off, that sum counts each alignment once for each route. The surplus is the
log-sum of the routes' scores minus the best route's. It belongs to the LM's score and is moved
there, so that the acoustic score is the sum over distinct alignments.
"""

import numpy as np
import torch

from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.graphs.lang import Lang
from fsa_train.jit.decorators import compile_inline_without_refcount, compile_kernel
from fsa_train.lattice.arcs import get_dag, with_scores
from fsa_train.lattice.host.alignment_keys import ALIGNMENT_KEYS, hash_units
from fsa_train.lattice.host.transfer import copy_arcs_to_host, to_numpy
from fsa_train.lattice.host.word_alignment import align_words, get_class_tables

# `align_words` sums these temporary attributes along each word arc's best alignment. The sums
# identify the frame state in which the alignment ends, and the words that it outputs.
_STATE_DELTAS = "_state_deltas"
_WORD_ID_SUMS = "_word_id_sums"


def make_word_lattices(fsa: Fsa, lang: Lang, ids: list[str], partial: list[bool]) -> Fsa:
    """Align the words of frame lattices, and move the surplus to the graph and LM scores.

    The arguments are those of `align_words`.

    Returns:
        The word lattices, with the attribute `ALIGNMENT_KEYS`.
    """
    graph, words = copy_arcs_to_host(fsa)
    word_id_sums = np.diff(np.r_[0, words.ids.cumsum()][words.row_splits])
    annotated_fsa = fsa.replace()
    annotated_fsa.attributes[_STATE_DELTAS] = (fsa.dst - fsa.src).double()
    annotated_fsa.attributes[_WORD_ID_SUMS] = torch.from_numpy(word_id_sums).to(fsa.device).double()
    result = align_words(annotated_fsa, lang, ids, partial, outline=False)

    dag = get_dag(result)
    class_splits = to_numpy(result.classes.offsets.long())
    classes = to_numpy(result.classes.values.long())
    host_surplus = _compute_surplus(
        graph,
        word_id_sums,
        graph.starts.repeat(result.num_states),
        to_numpy(dag.src),
        to_numpy(dag.dst),
        to_numpy(getattr(result, _STATE_DELTAS).long()),
        to_numpy(getattr(result, _WORD_ID_SUMS).long()),
        class_splits,
        classes,
    )
    del result.attributes[_STATE_DELTAS], result.attributes[_WORD_ID_SUMS]
    surplus = torch.from_numpy(host_surplus).to(result.scores)
    _, unit_start_types = get_class_tables(fsa, lang)
    keys = hash_units(class_splits, classes, unit_start_types)
    attributes = {ALIGNMENT_KEYS: torch.from_numpy(keys).to(fsa.device)}
    if "lm_scores" in result.attributes:
        attributes["lm_scores"] = result.lm_scores + surplus
    return with_scores(
        result, result.acoustic_scores - surplus, result.graph_scores + surplus, **attributes
    )


@compile_inline_without_refcount
def _find_unique_arc(row_splits: np.ndarray, labels: np.ndarray, state: int, label: int) -> int:
    """Return the arc out of `state` that has `label`, or -1 unless there is exactly one."""
    match_count = 0
    index_sum = 0
    for arc in range(row_splits[state], row_splits[state + 1]):
        is_match = labels[np.uint64(arc)] == label  # Arithmetic avoids an unpredictable branch.
        match_count += is_match
        index_sum += arc * is_match
    return index_sum if match_count == 1 else -1


@compile_kernel
def _compute_surplus(
    graph: CsrGraph,
    word_id_sums: np.ndarray,
    frame_states: np.ndarray,
    src: np.ndarray,
    dst: np.ndarray,
    state_deltas: np.ndarray,
    expected_id_sums: np.ndarray,
    class_splits: np.ndarray,
    classes: np.ndarray,
) -> np.ndarray:
    """Compute the surplus of each word arc, from the routes that have its best alignment.

    For each word arc, a forward pass follows the frame arcs that match its classes, frame by frame.
    A token holds the maximum and the log-sum of the routes to one state with one sum of word ids.

    Args:
        graph: The frame lattices, with A arcs.
        word_id_sums: (A,) the sum of the word ids on each frame arc.
        frame_states: (S,) the frame state of each word state. It must be given for start states,
            and is filled in for the others.
        src, dst: (W,) the states of each word arc.
        state_deltas, expected_id_sums: (W,) the `_STATE_DELTAS` and `_WORD_ID_SUMS` of each.
        class_splits, classes: The best alignment of each word arc, as a ragged array.

    Returns:
        (W,) float64, not negative.
    """
    surplus = np.zeros(len(src))
    tokens = [(0, 0, 0.0, 0.0)][:0]  # state, sum of word ids, best score and log-sum of scores
    for word_arc in range(len(src)):
        state = frame_states[src[word_arc]]
        end_state = state + state_deltas[word_arc]
        frame_states[dst[word_arc]] = end_state
        # Until the routes diverge, their scores cancel, so no tokens are needed.
        first_frame = class_splits[word_arc]
        end_frame = class_splits[word_arc + 1]
        id_sum = 0
        while first_frame < end_frame:
            arc = _find_unique_arc(graph.row_splits, graph.labels, state, classes[first_frame])
            if arc < 0:
                break
            state = graph.dst[arc]
            id_sum += word_id_sums[arc]
            first_frame += 1
        if first_frame == end_frame:
            continue
        tokens.clear()
        tokens.append((state, id_sum, 0.0, 0.0))
        first_token = 0
        for frame in range(first_frame, end_frame):
            end_token = len(tokens)
            for token in range(first_token, end_token):
                state, id_sum, best_score, total_score = tokens[token]
                for arc in range(graph.row_splits[state], graph.row_splits[state + 1]):
                    if graph.labels[arc] != classes[frame] or graph.scores[arc] == -np.inf:
                        continue
                    next_state = graph.dst[arc]
                    next_id_sum = id_sum + word_id_sums[arc]
                    next_best = best_score + graph.scores[arc]
                    next_total = total_score + graph.scores[arc]
                    index = end_token
                    while index < len(tokens) and tokens[index][:2] != (next_state, next_id_sum):
                        index += 1
                    if index == len(tokens):
                        tokens.append((next_state, next_id_sum, next_best, next_total))
                    else:
                        next_best = max(next_best, tokens[index][2])
                        next_total = np.logaddexp(next_total, tokens[index][3])
                        tokens[index] = (next_state, next_id_sum, next_best, next_total)
            first_token = end_token
        for token in range(first_token, len(tokens)):
            state, id_sum, best_score, total_score = tokens[token]
            if state == end_state and id_sum == expected_id_sums[word_arc]:
                surplus[word_arc] = total_score - best_score
    return surplus
