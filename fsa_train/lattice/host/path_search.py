"""Searching lattices for the best path, the n best word sequences, and sampled paths."""

import heapq
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fsa_train.fsa.csr_graph import CsrGraph
from fsa_train.fsa.fsa import Fsa
from fsa_train.fsa.ragged import Ragged, compute_host_row_splits
from fsa_train.jit.decorators import compile_inline, compile_kernel
from fsa_train.jit.hash_table import find_hash_slot
from fsa_train.jit.thread_pool import run_tasks
from fsa_train.lattice.arcs import mark_undefined_lattices
from fsa_train.lattice.host.transfer import (
    ArcWords,
    compute_host_state_scores,
    copy_arcs_to_host,
    get_state_range,
)
from fsa_train.lattice.host.word_sequences import WordSequences
from fsa_train.lattice.hypothesis import Hypothesis, make_hypotheses

# N paths of one lattice: (N,) the number of arcs in each, and their concatenated arc indices.
type PathList = tuple[np.ndarray, np.ndarray]

_NO_SAMPLING = -1  # the seed with which `_trace_paths` follows the best arcs


def find_shortest_paths(fsa: Fsa) -> list[np.ndarray]:
    """Return the arc indices of each lattice's best path, or an empty array if it has no path."""
    graph, _ = copy_arcs_to_host(fsa)
    return _trace_best_paths(fsa, graph)


def find_best_words(fsa: Fsa) -> list[list[int]]:
    """Return the word ids on each lattice's best path."""
    graph, words = copy_arcs_to_host(fsa)
    path_lists = list(map(_wrap_single_path, _trace_best_paths(fsa, graph)))
    _, row_splits, ids = collect_path_words(words, path_lists)
    return ArcWords(row_splits, ids).to_ragged().tolist()


def _trace_best_paths(fsa: Fsa, graph: CsrGraph) -> list[np.ndarray]:
    betas = compute_host_state_scores(fsa, reverse=True, tropical=True)
    return [_trace_paths(graph, betas, start, 1, _NO_SAMPLING)[1] for start in graph.starts]


def sample_paths(
    fsa: Fsa, graph: CsrGraph, count: int, generator: torch.Generator | None
) -> list[PathList]:
    """Return `count` samples from each lattice's posterior, or none if it has no path.

    `graph` is the result of `copy_arcs_to_host(fsa)`.
    """
    betas = compute_host_state_scores(fsa, reverse=True)
    seeds = torch.randint(2**31, (len(fsa),), generator=generator).tolist()
    return [
        _trace_paths(graph, betas, start, count, seed)
        for start, seed in zip(graph.starts, seeds, strict=True)
    ]


def find_nbest_paths(fsa: Fsa, graph: CsrGraph, words: ArcWords, count: int) -> list[PathList]:
    """Return, for each lattice, the best path of each of its `count` best word sequences.

    `graph` and `words` are the results of `copy_arcs_to_host(fsa)`.
    """
    betas = compute_host_state_scores(fsa, reverse=True, tropical=True)
    path_lists = {}

    def search_lattice(lattice: int) -> None:
        path_lists[lattice] = _search_nbest(graph, words, betas, lattice, count)

    run_tasks(search_lattice, range(len(fsa)))
    return [path_lists[lattice] for lattice in range(len(fsa))]


def collect_path_words(words: ArcWords, path_lists: list[PathList]) -> WordSequences:
    """Return the word sequence of each path, given the `words` on the arcs of B lattices."""
    row_splits, ids = _copy_path_words(words, *_concatenate_paths(path_lists))
    return WordSequences(compute_host_row_splits(_count_paths(path_lists)), row_splits, ids)


def compute_path_scores(fsa: Fsa, path_lists: list[PathList]) -> tuple[Ragged, Tensor]:
    """Sum the scores of the arcs of N paths.

    Args:
        fsa: B lattices.
        path_lists: The paths of each lattice.

    Returns:
        N rows of arc indices on the device of `fsa`, and (N,) their differentiable scores. The
        score is -inf for an empty path, and NaN in a lattice that has a NaN score.
    """
    paths = Ragged(*map(torch.from_numpy, _concatenate_paths(path_lists))).to(fsa.device)
    scores = Ragged(paths.offsets, fsa.scores[paths.values].double()).sum_rows()
    scores = scores.where(paths.offsets.diff() > 0, -torch.inf)
    lattice_indices = np.arange(len(fsa)).repeat(_count_paths(path_lists))
    return paths, (scores + mark_undefined_lattices(fsa)[lattice_indices]).to(fsa.scores.dtype)


def convert_path_lists(
    fsa: Fsa, path_lists: list[PathList], partial: Sequence[bool]
) -> list[list[Hypothesis]]:
    """Convert paths to hypotheses, whose scores are differentiable sums of `fsa.scores`.

    Args:
        fsa: B lattices.
        path_lists: The paths of each lattice. An empty path gets a score of -inf.
        partial: Whether each lattice is partial.

    Returns:
        B lists of hypotheses.
    """
    paths, scores = compute_path_scores(fsa, path_lists)
    path_counts = _count_paths(path_lists)
    is_partial = np.repeat(partial, path_counts).tolist()
    hypotheses = iter(make_hypotheses(fsa, paths, scores, is_partial))
    return [list(itertools.islice(hypotheses, count)) for count in path_counts]


def convert_single_paths(
    fsa: Fsa, paths: list[np.ndarray], partial: Sequence[bool]
) -> list[Hypothesis]:
    """Convert one array of arc indices for each lattice, as `convert_path_lists` does."""
    hypothesis_lists = convert_path_lists(fsa, list(map(_wrap_single_path, paths)), partial)
    return [hypothesis for (hypothesis,) in hypothesis_lists]


def _wrap_single_path(path: np.ndarray) -> PathList:
    return np.array([len(path)]), path


def _count_paths(path_lists: list[PathList]) -> list[int]:
    return [len(path_lengths) for path_lengths, _ in path_lists]


def _concatenate_paths(path_lists: list[PathList]) -> tuple[np.ndarray, np.ndarray]:
    """Return the row splits (N + 1,) and the arc indices of all the N paths."""
    path_lengths, arc_indices = map(np.concatenate, zip(*path_lists, strict=True))
    return compute_host_row_splits(path_lengths), arc_indices


@compile_kernel
def _copy_path_words(
    words: ArcWords, path_splits: np.ndarray, arc_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row splits (N + 1,) and the word ids of the paths from `_concatenate_paths`."""
    row_splits = np.zeros_like(path_splits)
    ids = [0][:0]
    for path in range(len(path_splits) - 1):
        for arc in arc_indices[path_splits[path] : path_splits[path + 1]]:
            for index in range(words.row_splits[arc], words.row_splits[arc + 1]):
                ids.append(words.ids[index])
        row_splits[path + 1] = len(ids)
    return row_splits, np.array(ids)


@compile_kernel
def _trace_paths(graph: CsrGraph, betas: np.ndarray, start: int, count: int, seed: int) -> PathList:
    """Follow arcs from a start state to the final state, by sampling or by taking the best.

    At state s, an arc is sampled with probability `exp(score + betas[dst] - betas[s])`. The best
    arc is the first that maximises `score + betas[dst]`.

    Args:
        graph: Lattices with S states.
        betas: (S,) backward scores: in the log semiring for sampling, and otherwise tropical.
        start: The start state of one lattice.
        count: The number of paths.
        seed: The random seed, or `_NO_SAMPLING`.

    Returns:
        `count` paths, or none if the lattice has no path.
    """
    _, row_splits, dst, _, scores = graph
    is_sampling = seed != _NO_SAMPLING
    if is_sampling:
        np.random.seed(seed)
    path_lengths = np.zeros(count if betas[start] > -np.inf else 0, np.int64)
    path_arcs = [0][:0]
    for index in range(len(path_lengths)):
        state = start
        while row_splits[state] < row_splits[state + 1]:
            selected_arc = row_splits[state]
            if row_splits[state + 1] > selected_arc + 1:
                best_score = -np.inf
                remaining_mass = np.random.random() if is_sampling else 0.0
                for arc in range(row_splits[state], row_splits[state + 1]):
                    score = scores[arc] + betas[dst[arc]]
                    if score > best_score:
                        selected_arc = arc
                        if is_sampling:
                            # If rounding leaves some mass over, the last possible arc is taken.
                            remaining_mass -= np.exp(score - betas[state])
                            if remaining_mass < 0:
                                break
                        else:
                            best_score = score
            path_arcs.append(selected_arc)
            path_lengths[index] += 1
            state = dst[selected_arc]
    return path_lengths, np.array(path_arcs)


@compile_inline
def _grow_entries(entries: np.ndarray, count: int, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a copy (4, capacity) of `count` entries, and their hash table by state and prefix."""
    new_entries = np.empty((4, capacity), np.int32)
    table = np.full(2 * capacity, -1, np.int32)
    states = new_entries[2]
    prefixes = new_entries[3]
    for entry in range(count):
        for row in range(4):
            new_entries[row, entry] = entries[row, entry]
        table[find_hash_slot(table, states, prefixes, states[entry], prefixes[entry])] = entry
    return new_entries, table


@compile_kernel
def _search_nbest(
    graph: CsrGraph, words: ArcWords, betas: np.ndarray, lattice: int, count: int
) -> PathList:
    """Find the best path of each of a lattice's `count` best word sequences, by A* search.

    The backward scores are an exact heuristic. The cost of a partial path is the amount by which
    its best completion is worse than the best path, so an arc adds
    `betas[src] - (score + betas[dst])` to it. The best arc out of a state adds 0 and is followed at
    once, and the others are queued. A state is expanded once for each of its `count` best prefixes
    of words.

    Args:
        graph: Lattices with S states.
        words: The words on their arcs.
        betas: (S,) tropical backward scores.
        lattice: The index of the lattice to search.
        count: The maximum number of paths.

    Returns:
        The paths, in descending order of score.
    """
    _, row_splits, dst, _, scores = graph
    word_splits, word_ids = words
    start, end = get_state_range(graph, lattice)
    # An entry is an expansion: the previous entry, the arc from it, and the new state and prefix.
    entries, table = _grow_entries(np.empty((4, 0), np.int32), 0, end - start)
    entry_count = 0
    prefix_trie = {(-1, -1): 0}  # It maps a prefix and a word to the longer prefix.
    expansion_counts = np.zeros(end - start, np.int64)
    queue = [(0.0, -1, -1, 0)]  # cost, entry, next arc, and prefix before that arc
    path_lengths = [0][:0]
    path_arcs = [0][:0]
    while queue and len(path_lengths) < count and betas[start] > -np.inf:
        if entry_count + end - start > entries.shape[1]:
            entries, table = _grow_entries(entries, entry_count, 4 * entries.shape[1])
        previous_entries, entry_arcs, entry_states, entry_prefixes = entries
        cost, entry, arc, prefix = heapq.heappop(queue)
        while True:
            state = start
            if arc >= 0:
                state = dst[arc]
                for index in range(word_splits[arc], word_splits[arc + 1]):
                    prefix = prefix_trie.setdefault((prefix, word_ids[index]), len(prefix_trie))
            slot = find_hash_slot(table, entry_states, entry_prefixes, state, prefix)
            if expansion_counts[state - start] >= count or table[slot] >= 0:
                break
            expansion_counts[state - start] += 1
            table[slot] = entry_count
            previous_entries[entry_count] = entry
            entry_arcs[entry_count] = arc
            entry_states[entry_count] = state
            entry_prefixes[entry_count] = prefix
            entry = entry_count
            entry_count += 1
            if state == end - 1:
                reversed_path = [0][:0]
                while entry_arcs[entry] >= 0:
                    reversed_path.append(entry_arcs[entry])
                    entry = previous_entries[entry]
                path_lengths.append(len(reversed_path))
                path_arcs.extend(reversed_path[::-1])
                break
            arc = -1
            for next_arc in range(row_splits[state], row_splits[state + 1]):
                extra_cost = betas[state] - (betas[dst[next_arc]] + scores[next_arc])
                if extra_cost == 0 and arc < 0:
                    arc = next_arc
                elif extra_cost < np.inf:
                    heapq.heappush(queue, (cost + extra_cost, entry, next_arc, prefix))
            if arc < 0:  # Only an overflow of the scores leaves a state with no best arc.
                break
    return np.array(path_lengths), np.array(path_arcs)
